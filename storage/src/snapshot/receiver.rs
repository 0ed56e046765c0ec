//! Writing a snapshot into a folder, so that the work can be cut short and taken up again.
//!
//! Whatever the folder holds stays whole until [`Receiver::install`]. New files come under names of
//! their own. A segment that the folder lists already is only extended, past the end that its
//! manifest knows. Every byte is synced and read back from the device before it counts.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::catalog::{BACKUP, Catalog, Item, Kind, Summary, is_part};
use super::install;
use crate::checkpoint::Checkpoint;
use crate::disk::BLOCK_BYTES;
use crate::document::Document;
use crate::error::Result;
use crate::folder::{File, Folder, INSTALL, MANIFEST, is_harmless, is_unfinished};
use crate::index::{check_index_file, is_index_file};
use crate::log::manifest::{Listing, Manifest};
use crate::log::segment::{FRAMES_START, Segment, SegmentId};
use crate::log::walk::Walk;
use crate::{Disk, StoreError};

/// How much is written between syncs. A broker on the same device waits for no more than this.
const SYNC_BYTES: u64 = 4 << 20;

/// What a snapshot is received for, which decides what it may replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A backup, in place of nothing or of an earlier backup of the same store.
    Backup,
    /// A store, in place of nothing.
    Restore,
    /// A store, in place of any. That one may stay open until the installation, and its node id and
    /// vote carry over.
    Replace,
}

/// The bytes that must come next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub name: String,
    pub range: Range<u64>,
}

/// After an error, begin again: what was received is kept.
#[derive(Debug)]
pub struct Receiver {
    folder: Folder,
    catalog: Catalog,
    /// Where each segment ends that the folder's own manifest lists as sealed.
    listed: HashMap<SegmentId, u64>,
    waiting: VecDeque<Item>,
    current: Option<Incoming>,
}

#[derive(Debug)]
struct Incoming {
    item: Item,
    file: File,
    written: u64,
    synced: u64,
    /// Of a segment: the end of the last frame that was read back.
    checked: u64,
}

impl Receiver {
    /// Starts or resumes the copy of the snapshot that gave `catalog`.
    pub fn begin(
        disk: Arc<dyn Disk>,
        catalog: &[u8],
        purpose: Purpose,
    ) -> Result<Self, StoreError> {
        let unreadable = StoreError::BadSnapshot { problem: "its catalog cannot be read" };
        let mut catalog = Catalog::parse(catalog).ok_or(unreadable)?;
        catalog.is_backup = purpose == Purpose::Backup;
        let folder = Folder::new(disk);
        install::finish(&folder)?;
        let earlier = earlier_manifest(&folder, &catalog, purpose)?;
        let sealed = earlier.iter().flat_map(|it| &it.segments).filter(|listing| listing.sealed);
        let listed = sealed.map(|listing| (listing.id, listing.length_bytes)).collect();

        let waiting: VecDeque<_> = catalog.items().collect();
        let parts: foldhash::HashSet<_> = waiting.iter().map(Item::part_name).collect();
        let names = folder.list()?;
        let mut stale = names.iter().filter(|name| is_part(name) && !parts.contains(*name));
        stale.try_for_each(|name| folder.remove(name))?;
        Ok(Receiver { folder, catalog, listed, waiting, current: None })
    }

    pub fn summary(&self) -> Summary {
        self.catalog.summary()
    }

    /// The rest of the file that is being received, or `None` once all are there.
    pub fn wanted(&mut self) -> Result<Option<Wanted>, StoreError> {
        loop {
            if let Some(Incoming { item, written, .. }) = &self.current {
                let range = *written..item.length_bytes;
                return Ok(Some(Wanted { name: item.name.clone(), range }));
            }
            let Some(item) = self.waiting.front().cloned() else { return Ok(None) };
            self.current = self.resume(item)?;
            self.waiting.pop_front();
        }
    }

    /// Takes the first bytes of what is wanted, or all of it.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), StoreError> {
        let fits = |it: &&mut Incoming| bytes.len() as u64 <= it.item.length_bytes - it.written;
        let Some(incoming) = self.current.as_mut().filter(fits) else {
            return Err(StoreError::BadSnapshot { problem: "more bytes came than were asked for" });
        };
        incoming.file.write(incoming.written, bytes)?;
        incoming.written += bytes.len() as u64;
        let is_whole = incoming.written == incoming.item.length_bytes;
        if is_whole || incoming.written - incoming.synced >= SYNC_BYTES {
            incoming.sync()?;
        }
        if is_whole {
            let Incoming { item, file, .. } = self.current.take().expect("it is there");
            self.accept(item, &file)?;
        }
        Ok(())
    }

    /// Makes the folder hold the snapshot and nothing else. No store may be open on it.
    pub fn install(mut self) -> Result<(), StoreError> {
        if self.wanted()?.is_some() {
            return Err(StoreError::BadSnapshot { problem: "some of its files have not come" });
        }
        match Manifest::load(&self.folder, MANIFEST) {
            Ok(own) => self.catalog.manifest.take_node_of(&own),
            Err(StoreError::Missing { .. }) => {}
            Err(StoreError::Damaged { .. }) if self.catalog.is_backup => {}
            Err(error) => return Err(error),
        }
        // A store that stayed open may have removed a segment that was counted on.
        let names = self.folder.list()?;
        for item in self.catalog.items() {
            if let Kind::Segment(Listing { id, length_bytes, .. }) = item.kind
                && names.binary_search(&item.part_name()).is_err()
            {
                Segment::open(&self.folder, id, length_bytes)?;
            }
        }
        self.catalog.save(&self.folder, INSTALL)?;
        install::finish(&self.folder)
    }

    /// Finds out how much of a file is there already. `None` if that is all of it.
    fn resume(&self, item: Item) -> Result<Option<Incoming>> {
        let (folder, part) = (&self.folder, item.part_name());
        let is_whole = match item.kind {
            Kind::Segment(listing) => return self.resume_segment(item, &listing),
            Kind::Index(extent) if is_index_file(folder, extent) => {
                folder.remove(&part)?;
                true
            }
            Kind::Index(extent) => {
                let whole = |file: File| check_index_file(&file, extent).and_then(|()| file.sync());
                folder.open(&part).and_then(whole).is_ok()
            }
            // It is small, and nothing in it says which history it belongs to.
            Kind::Checkpoint => false,
        };
        if is_whole || item.length_bytes == 0 {
            return Ok(None);
        }
        Ok(Some(Incoming { item, file: folder.create(&part)?, written: 0, synced: 0, checked: 0 }))
    }

    fn resume_segment(&self, item: Item, listing: &Listing) -> Result<Option<Incoming>> {
        let (folder, part, id) = (&self.folder, item.part_name(), listing.id);
        let listed =
            self.listed.get(&id).and_then(|&end| Some((Segment::open(folder, id, end).ok()?, end)));
        let begun = || Some((Segment::open_as(folder, &part, id, 0).ok()?, FRAMES_START));
        if listed.is_some() {
            folder.remove(&part)?;
        }
        let Some((segment, start)) = listed.or_else(begun) else {
            let file = folder.create(&part)?;
            return Ok(Some(Incoming { item, file, written: 0, synced: 0, checked: FRAMES_START }));
        };
        if start >= item.length_bytes {
            return Ok(None);
        }
        segment.file.sync()?;
        let end = sound_end(&segment, start..item.length_bytes)?;
        let incoming =
            Incoming { item, file: segment.file, written: end, synced: end, checked: end };
        Ok((end < listing.length_bytes).then_some(incoming))
    }

    fn accept(&mut self, item: Item, file: &File) -> Result<()> {
        let checked = match item.kind {
            Kind::Segment(_) => Ok(()),
            Kind::Index(extent) => check_index_file(file, extent),
            Kind::Checkpoint => Checkpoint::load(&self.folder, &file.name).map(drop),
        };
        match (checked, item.kind) {
            // The sender's own copy may be damaged, and a start rebuilds it.
            (Err(StoreError::Damaged { .. }), Kind::Index(extent)) => {
                self.catalog.indexes.retain(|index| index.extent != extent);
                Ok(())
            }
            (checked, _) => checked.map_err(|error| arrived(&item, error)),
        }
    }
}

impl Incoming {
    /// Makes what was written durable, and checks the frames that it completes.
    fn sync(&mut self) -> Result<()> {
        let (item, file, written) = (&self.item, &self.file, self.written);
        let is_whole = written == item.length_bytes;
        if is_whole && matches!(item.kind, Kind::Segment(_)) {
            let padding = [0; BLOCK_BYTES as usize];
            file.write(written, &padding[..(written.wrapping_neg() % BLOCK_BYTES) as usize])?;
        }
        file.sync()?;
        file.evict(self.synced - self.synced % BLOCK_BYTES..written);
        if let Kind::Segment(listing) = item.kind {
            let segment = Segment::open_as(&file.folder, &file.name, listing.id, 0);
            let segment = segment.map_err(|error| arrived(item, error))?;
            self.checked = sound_end(&segment, self.checked..written)?;
            if is_whole && self.checked < written {
                return Err(arrived(
                    item,
                    file.damaged(self.checked, "a record fails its checksum"),
                ));
            }
        }
        self.synced = written;
        Ok(())
    }
}

/// Where the good frames at the start of `range` end.
fn sound_end(segment: &Segment, range: Range<u64>) -> Result<u64> {
    let mut walk = Walk::new(segment, range);
    while walk.next_entry()?.is_some() {}
    Ok(walk.position)
}

/// Damage in a copy is most likely the original's.
fn arrived(item: &Item, error: StoreError) -> StoreError {
    match error {
        StoreError::Damaged { position, problem, .. } => {
            StoreError::DamagedCopy { name: item.name.clone(), position, problem }
        }
        other => other,
    }
}

/// The manifest of what the folder holds, if the snapshot may replace that.
fn earlier_manifest(folder: &Folder, new: &Catalog, purpose: Purpose) -> Result<Option<Manifest>> {
    let names = folder.list()?;
    let occupied = |holds| Err(StoreError::Occupied { folder: folder.disk.path().into(), holds });
    let has = |wanted| names.iter().any(|name| name == wanted);
    if purpose == Purpose::Backup && has(BACKUP) {
        let Catalog { manifest, tip, .. } = Catalog::load(folder, BACKUP)?;
        return match manifest.chain().cluster == new.manifest.chain().cluster {
            false => occupied("a backup of another store"),
            true if tip.next_index > new.tip.next_index => occupied("a later backup of this store"),
            true => Ok(Some(manifest)),
        };
    }
    let is_unused = |name: &String| is_harmless(name) || is_part(name) || is_unfinished(name);
    match purpose {
        _ if names.iter().all(is_unused) => Ok(None),
        _ if !has(MANIFEST) => occupied("other files"),
        _ if has(BACKUP) => occupied("a backup"),
        Purpose::Replace => Manifest::load(folder, MANIFEST).map(Some),
        Purpose::Backup | Purpose::Restore => occupied("a broker's data"),
    }
}
