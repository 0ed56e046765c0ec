//! Checks every byte of a store, and then replays it as a start would.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::survey::{self, Piece, Seen, Survey};
use crate::checkpoint::Checkpoint;
use crate::document::Document;
use crate::error::Result;
use crate::folder::{CHECKPOINT, Folder, MANIFEST, is_kind};
use crate::index::check_index_file;
use crate::log::manifest::Manifest;
use crate::log::segment::Segment;
use crate::recovery::load_checkpoint;
use crate::snapshot::{BACKUP, checkpoint_of_backup};
use crate::{Disk, Entry, Replay, StoreError};

#[derive(Debug, Default)]
pub struct Verified {
    pub segments: u64,
    pub entries: u64,
    pub log_bytes: u64,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub file: String,
    pub problem: String,
    /// A start mends it, and nothing is lost.
    pub is_harmless: bool,
}

struct Verifier<'a> {
    folder: Folder,
    verified: Verified,
    /// Until the log is found to be damaged, what follows the checkpoint is applied to it.
    replay: Option<&'a mut dyn Replay>,
    replay_from: u64,
    next_index: u64,
    /// The first bytes without a frame in an unsealed segment: its file, position and entry.
    stop: Option<(String, u64, u64)>,
    highest_mark: u64,
    progress: &'a mut dyn FnMut(u64),
}

/// Reports all that is wrong with a store. `progress` is told of each stretch of bytes checked.
pub fn verify(
    disk: Arc<dyn Disk>,
    replay: &mut dyn Replay,
    progress: &mut dyn FnMut(u64),
) -> Result<Verified, StoreError> {
    let folder = Folder::new(disk);
    let names = folder.list()?;
    super::check_is_store(&folder, &names)?;
    let mut verifier = Verifier {
        folder: folder.clone(),
        verified: Verified::default(),
        replay: Some(replay),
        replay_from: 0,
        next_index: 0,
        stop: None,
        highest_mark: 0,
        progress,
    };
    let manifest = verifier.note(MANIFEST, false, Manifest::load(&folder, MANIFEST))?;
    let needed = verifier.note(BACKUP, false, checkpoint_of_backup(&folder, &names))?.flatten();
    let checkpoints = names.iter().filter(|name| is_kind(name, CHECKPOINT));
    for name in BTreeSet::from_iter(checkpoints.chain(&needed)) {
        verifier.note(
            name,
            needed.as_ref() != Some(name),
            Checkpoint::load_named(&folder, name),
        )?;
    }
    let pieces = match &manifest {
        Some(manifest) => {
            verifier.restore(load_checkpoint(&folder, &names, manifest, &mut Vec::new()))?;
            survey::listed_pieces(&folder, manifest)?
        }
        None => survey::found_pieces(&folder, &names).into_iter().map(|it| it.0).collect(),
    };
    for piece in pieces {
        verifier.check_segment(piece, manifest.is_some())?;
        for extent in survey::indexed_extents(&names, piece.id) {
            let checked = folder.open(&extent.name()).and_then(|it| check_index_file(&it, extent));
            verifier.note(&extent.name(), true, checked)?;
        }
    }
    if let Some((file, position, index)) = verifier.stop.take()
        && verifier.highest_mark > index
    {
        verifier.report(
            &file,
            false,
            format!("a record that was synced is damaged, at byte {position}"),
        );
    }
    Ok(verifier.verified)
}

impl Verifier<'_> {
    fn report(&mut self, file: &str, is_harmless: bool, problem: String) {
        self.replay.take_if(|_| !is_harmless);
        self.verified.findings.push(Finding { file: file.into(), problem, is_harmless });
    }

    /// Turns damage into a finding. Any other error ends the check.
    fn note<T>(&mut self, file: &str, is_harmless: bool, result: Result<T>) -> Result<Option<T>> {
        let problem = match result {
            Ok(value) => return Ok(Some(value)),
            Err(StoreError::Missing { .. }) => "it is missing".into(),
            Err(StoreError::Damaged { position: 0, problem, .. }) => problem.into(),
            Err(StoreError::Damaged { position, problem, .. }) => {
                format!("{problem}, at byte {position}")
            }
            Err(StoreError::Io { action: "read", cause, .. }) => {
                format!("it cannot be read: {cause}")
            }
            Err(StoreError::NoCheckpoint { .. }) => "no sound checkpoint goes with it".into(),
            Err(error) => return Err(error),
        };
        self.report(file, is_harmless, problem);
        Ok(None)
    }

    fn restore(&mut self, checkpoint: Result<Checkpoint>) -> Result<()> {
        let Some(checkpoint) = self.note(MANIFEST, false, checkpoint)? else { return Ok(()) };
        self.replay_from = checkpoint.tip.next_index;
        if let Some(replay) = self.replay.as_mut().filter(|_| self.replay_from > 0)
            && let Err(reason) = replay.restore(&checkpoint.state)
        {
            self.report(&checkpoint.name(), false, format!("its state cannot be read: {reason}"));
        }
        Ok(())
    }

    fn check_segment(&mut self, piece: Piece, is_known: bool) -> Result<()> {
        let (name, listing) = (piece.id.name(), piece.listing);
        let least_bytes = listing.map_or(0, |listing| listing.length_bytes);
        self.note(&name, false, Segment::open(&self.folder, piece.id, least_bytes))?;
        let mut survey = match Survey::new(&self.folder, piece.id, piece.end) {
            Err(StoreError::Missing { .. }) => return Ok(()),
            survey => survey?,
        };
        self.verified.segments += 1;
        // Without a manifest, only an entry after them shows that some bytes should hold a frame.
        let mut void = None;
        while let Some(seen) = survey.next()? {
            match seen {
                Seen::Entry(entry) => {
                    if let Some(start) = void.take() {
                        self.report(&name, false, format!("a record is damaged, at byte {start}"));
                    }
                    self.accept(&name, &entry);
                }
                Seen::Remnant(_, bytes) | Seen::Void(bytes) if piece.end.is_some() => {
                    let (start, end) = (bytes.start, bytes.end);
                    self.report(&name, false, format!("bytes {start} to {end} are damaged"));
                }
                Seen::Remnant(_, bytes) | Seen::Void(bytes) if is_known => {
                    self.stop.get_or_insert((name.clone(), bytes.start, self.next_index));
                }
                Seen::Remnant(_, bytes) | Seen::Void(bytes) => _ = void.get_or_insert(bytes.start),
            }
        }
        let listed_mark = listing.filter(|it| !it.sealed).map_or(0, |it| it.end_index);
        self.highest_mark = self.highest_mark.max(survey.highest_mark).max(listed_mark);
        Ok(())
    }

    fn accept(&mut self, name: &str, entry: &Entry) {
        let index = entry.id.index.0;
        // An unsealed segment ends in unused space, and the log may go on in the next.
        self.stop.take_if(|(file, _, missing)| *missing == index && file != name);
        self.next_index = index + 1;
        self.verified.entries += 1;
        let bytes = crate::log::frame::frame_bytes(entry);
        self.verified.log_bytes += bytes;
        (self.progress)(bytes);
        if let Some(replay) = self.replay.as_mut()
            && self.stop.is_none()
            && index >= self.replay_from
            && let Err(reason) = replay.apply(entry)
        {
            self.report(name, false, format!("entry {index} cannot be applied: {reason}"));
        }
    }
}
