//! Opening a store: restore the newest sound checkpoint, replay the log after it, seal the log.
//!
//! | Found | Meaning | Action |
//! |---|---|---|
//! | No manifest, nothing else | A new store | Create it |
//! | No manifest, other files | Another program's folder, or a loss | Refuse |
//! | A listed segment is missing, short or another | Damage | Refuse |
//! | A checkpoint is unsound | Damage | Use the older one, or replay everything |
//! | No sound checkpoint is past all that was cleaned | A loss | Refuse |
//! | A checkpoint reaches beyond the listed log | The manifest is stale | Refuse |
//! | An index file is missing or unsound | Damage | Rebuild it from the log |
//! | A bad frame in a sealed segment | Damage | Refuse |
//! | A bad frame that a mark covers | Damage | Refuse |
//! | A bad frame above all marks | A torn write | Cut the log there |
//! | An unlisted segment that continues the log | Appended, not flushed | Replay and list it, unless the store has a seat |
//! | Any other unlisted segment, an unfinished file | Never confirmed | Remove it |
//!
//! A refusal removes nothing and changes no segment. Everything replayed is synced first, and each
//! step may be cut short by another crash.

use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::cleaner::Cleaning;
use crate::document::Document;
use crate::error::Result;
use crate::folder::{
    CHECKPOINT, Folder, MANIFEST, SEGMENT, is_harmless, is_kind, is_ours, is_unfinished,
};
use crate::index::Index;
use crate::log::manifest::{Listing, Manifest, SharedManifest};
use crate::log::segment::{Chain, FRAMES_START, Segment};
use crate::log::walk::{BAD_FRAME, Remains, Walk};
use crate::log::{self, Place, Reader, Tail, Tip};
use crate::{
    Describe, Disk, Entry, Flushed, Flusher, LogId, Options, Store, StoreError, Writer, snapshot,
};

const MISPLACED: &str = "its header names another first entry than it has";

/// Receives the past when a store is opened. An error stops the opening.
pub trait Replay {
    /// Gives the state of a checkpoint: at most once, before any entry.
    fn restore(&mut self, state: &[u8]) -> Result<(), String>;
    /// Gives each later entry, in order.
    fn apply(&mut self, entry: &Entry) -> Result<(), String>;
}

#[derive(Debug)]
pub struct Opened {
    pub store: Arc<Store>,
    pub writer: Writer,
    pub flusher: Flusher,
    /// The last entry of the log.
    pub last: Option<LogId>,
    /// Of a store with a seat: the entries after the checkpoint, which may not be committed. They
    /// were not replayed.
    pub unpublished: Flushed,
    /// What recovery mended, for the operator.
    pub notices: Vec<String>,
}

/// Opens the store on `disk`, or creates one if the folder is empty.
pub fn open(
    disk: Arc<dyn Disk>,
    options: Options,
    describe: Describe,
    replay: &mut dyn Replay,
) -> Result<Opened, StoreError> {
    let folder = Folder::new(disk);
    snapshot::prepare_to_open(&folder)?;
    open_folder(folder, options, describe, replay)
}

pub(crate) fn open_folder(
    folder: Folder,
    options: Options,
    describe: Describe,
    replay: &mut dyn Replay,
) -> Result<Opened> {
    let names = folder.list()?;
    let mut manifest = load_manifest(&folder, &names, &options)?;
    let cluster = manifest.chain().cluster;
    let mut notices = Vec::new();

    let checkpoint = load_checkpoint(&folder, &names, &manifest, &mut notices)?;
    let index =
        Index::new(folder.clone(), describe, options.checkpoint_index_bytes, checkpoint.tip);
    if let Some(LogId { index, .. }) = checkpoint.tip.last() {
        replay.restore(&checkpoint.state).map_err(|reason| StoreError::Rejected {
            file: folder.path(&checkpoint.name()),
            index,
            reason,
        })?;
    }
    index.load(&manifest.extents(&checkpoint.extents), &mut notices)?;

    let mut recovery = Recovery {
        folder: &folder,
        checkpoint: &checkpoint,
        index: &index,
        replay,
        tip: checkpoint.tip,
        unpublished: manifest.seat.map(|_| Flushed::default()),
    };
    for listing in manifest.segments.iter().filter(|listing| listing.sealed) {
        recovery.replay_sealed(listing)?;
    }
    let ends = recovery.replay_unsealed(&manifest, &mut notices)?;
    seal(&folder, &names, &mut manifest, &ends)?;

    let (tip, unpublished) = (recovery.tip, recovery.unpublished.unwrap_or_default());
    let tail = Tail::new(options.tail_cache_bytes, &manifest);
    let manifest = Arc::new(SharedManifest::new(folder.clone(), manifest));
    let store = Arc::new(Store {
        index,
        tail,
        manifest: manifest.clone(),
        reader: Reader::new(folder.clone()),
        cleaning: Cleaning::new(&options),
        checkpoints: Checkpoints::new(folder.clone(), &options, cluster, &checkpoint),
    });
    store.measure_room()?;
    let (writer, flusher) = log::start(folder, &options, manifest, tip);
    Ok(Opened { store, writer, flusher, last: tip.last(), unpublished, notices })
}

fn load_manifest(folder: &Folder, names: &[String], options: &Options) -> Result<Manifest> {
    if names.iter().any(|name| is_ours(name)) {
        // A killed process may have left names that a power cut could still take back.
        folder.sync_names()?;
        return Manifest::load(folder, MANIFEST);
    }
    let mut strangers = names.iter().filter(|name| !options.neighbours.contains(name));
    if let Some(name) = strangers.find(|name| !is_harmless(name) && !is_unfinished(name)) {
        let folder = folder.disk.path().to_owned();
        return Err(StoreError::ForeignFolder { folder, example: name.clone() });
    }
    let manifest = Manifest::new(folder);
    manifest.store(folder)?;
    Ok(manifest)
}

/// The newest sound checkpoint, or else, if the whole log can be replayed, an empty one.
pub(crate) fn load_checkpoint(
    folder: &Folder,
    names: &[String],
    manifest: &Manifest,
    notices: &mut Vec<String>,
) -> Result<Checkpoint> {
    let (cluster, purged) = (manifest.chain().cluster.to_le_bytes(), manifest.purged());
    let names: Vec<_> = names.iter().filter(|name| is_kind(name, CHECKPOINT)).cloned().collect();
    for name in names.iter().rev() {
        let problem = match Checkpoint::load_named(folder, name) {
            Ok(found) if found.cluster != cluster => "it belongs to another store",
            Ok(found) if found.tip.next_index < purged.next_index => "the log after it was cleaned",
            Ok(found) => {
                if !found.extents.iter().all(|extent| manifest.accounts_for(extent)) {
                    return Err(folder.damaged(MANIFEST, 0, "it is older than a checkpoint"));
                }
                return Ok(found);
            }
            Err(StoreError::Damaged { problem, .. }) => problem,
            Err(error) => return Err(error),
        };
        let file = folder.path(name);
        notices.push(format!("skipped {}, as {problem}; replaying more log", file.display()));
    }
    match purged.last() {
        Some(LogId { index, .. }) => {
            Err(StoreError::NoCheckpoint { folder: folder.disk.path().into(), index, tried: names })
        }
        None => Ok(Checkpoint::default()),
    }
}

struct Recovery<'a> {
    folder: &'a Folder,
    checkpoint: &'a Checkpoint,
    index: &'a Index,
    replay: &'a mut dyn Replay,
    tip: Tip,
    /// `None` on a lone broker, where all that is found counts.
    unpublished: Option<Flushed>,
}

impl Recovery<'_> {
    /// Where replay begins in `segment`; `None` if the checkpoint is in a later one.
    fn start(&self, segment: &Segment) -> Option<u64> {
        match self.checkpoint.extents.last() {
            _ if segment.id.is_cleaned() => None,
            Some(last) if last.segment.sequence > segment.id.sequence => None,
            Some(last) if last.segment == segment.id => Some(last.end),
            _ => Some(FRAMES_START),
        }
    }

    fn next_index(&self) -> u64 {
        self.tip.next_index
    }

    /// A replica confirms nothing in a segment before it is listed, and unlists those that it cuts.
    fn open_next(&self, chain: Chain) -> Result<Option<Segment>> {
        if self.unpublished.is_some() { Ok(None) } else { Segment::open_next(self.folder, chain) }
    }

    fn apply(&mut self, segment: &Segment, entry: &Entry, place: Place) -> Result<()> {
        if entry.id.index.0 < segment.first_index {
            return Err(segment.file.damaged(0, MISPLACED));
        }
        self.tip = self.tip.after(entry).map_err(|why| segment.file.damaged(place.start, why))?;
        if let Some(unpublished) = &mut self.unpublished {
            unpublished.push(entry.clone(), place);
            return Ok(());
        }
        self.index.replay(segment, entry, place)?;
        self.replay.apply(entry).map_err(|reason| {
            let file = self.folder.path(&segment.file.name);
            StoreError::Rejected { file, index: entry.id.index, reason }
        })
    }

    fn replay_sealed(&mut self, listing: &Listing) -> Result<()> {
        let segment = Segment::open(self.folder, listing.id, listing.length_bytes)?;
        if let Some(start) = self.start(&segment) {
            let mut walk = Walk::new(&segment, start..listing.length_bytes);
            while let Some((entry, place)) = walk.next_synced()? {
                self.apply(&segment, &entry, place)?;
            }
            if self.next_index() != listing.end_index {
                return Err(segment.file.damaged(walk.position, "entries are missing"));
            }
        }
        // A crash may have come between sealing and trimming.
        segment.trim(listing.length_bytes)
    }

    /// Applies the tail rule. Returns the segments that stay, each with the listing that seals it.
    fn replay_unsealed(
        &mut self,
        manifest: &Manifest,
        notices: &mut Vec<String>,
    ) -> Result<Vec<(Segment, Listing)>> {
        let mut remains = Remains::default();
        let mut chain = manifest.chain();
        let mut next = match manifest.segments.last().filter(|last| !last.sealed) {
            Some(listing) => {
                remains.highest_mark = listing.end_index;
                let segment = Segment::open(self.folder, listing.id, listing.length_bytes)?;
                if segment.first_index != listing.first_index {
                    return Err(segment.file.damaged(0, MISPLACED));
                }
                segment.file.sync()?;
                Some(segment)
            }
            None => self.open_next(chain)?,
        };

        let mut ends = Vec::new();
        // The first place where no good frame follows, once no later segment can continue the log.
        let mut stop: Option<(String, u64)> = None;
        while let Some(segment) = next {
            chain = Chain { previous: segment.id, ..chain };
            next = self.open_next(chain)?;
            let start = self.start(&segment).unwrap_or(FRAMES_START);
            let mut walk = Walk::new(&segment, start..segment.file_bytes);
            while stop.is_none()
                && let Some((entry, place)) = walk.next_entry()?
            {
                self.apply(&segment, &entry, place)?;
            }
            let (end, end_index) = (walk.position, self.next_index());
            let stays = stop.is_none() && end_index > segment.first_index;
            if !stays || next.as_ref().is_none_or(|next| next.first_index != end_index) {
                stop.get_or_insert((segment.file.name.clone(), end));
                walk.survey(&mut remains)?;
            }
            if stays {
                let listing = Listing::sealed(&segment, end_index, end);
                ends.push((segment, listing));
            }
        }

        if let Some((name, position)) = stop {
            if remains.highest_mark > self.next_index() {
                return Err(self.folder.damaged(&name, position, BAD_FRAME));
            }
            if remains.any_bytes {
                let file = self.folder.path(&name);
                let file = file.display();
                notices.push(format!("cut an unfinished write from {file} at byte {position}"));
            }
        }
        Ok(ends)
    }
}

/// Records where the log ends, and gives back all space beyond.
fn seal(
    folder: &Folder,
    names: &[String],
    manifest: &mut Manifest,
    ends: &[(Segment, Listing)],
) -> Result<()> {
    ends.iter().for_each(|&(_, listing)| manifest.list(listing));
    let listed: foldhash::HashSet<_> = manifest.segments.iter().map(|it| it.id.name()).collect();
    let is_stray =
        |name: &&String| is_unfinished(name) || is_kind(name, SEGMENT) && !listed.contains(*name);
    let strays: Vec<_> = names.iter().filter(is_stray).collect();
    strays.iter().try_for_each(|name| folder.remove(name))?;
    // Storing the manifest also makes the removals durable, before any new segment takes a name.
    if !ends.is_empty() || !strays.is_empty() {
        manifest.store(folder)?;
    }
    ends.iter().try_for_each(|(segment, listing)| segment.trim(listing.length_bytes))
}
