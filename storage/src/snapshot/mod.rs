//! A store frozen at one entry, to be copied while it goes on: a backup, or a replica's catch-up.
//!
//! A snapshot is what a start needs: a checkpoint with its index files, and the log up to the last
//! published entry, sealed there. Taking one writes nothing, so it works on a full disk. Its files
//! are held by mappings, which cost no descriptor and outlive the cleaner's removals; the space of
//! a removed file comes back when the snapshot is dropped.

mod catalog;
mod install;
mod receiver;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use prost::Message as _;

pub(crate) use catalog::BACKUP;
pub use catalog::Summary;
pub use install::open_to_inspect;
pub(crate) use install::{checkpoint_of_backup, prepare_to_open};
pub use receiver::{Purpose, Receiver, Wanted};

use crate::checkpoint::Checkpoint;
use crate::disk::{Access, BLOCK_BYTES, Mapping};
use crate::document::Document;
use crate::error::Result;
use crate::folder::Folder;
use crate::log::manifest::Listing;
use crate::log::segment::{FRAMES_START, Segment};
use crate::recovery::load_checkpoint;
use crate::{Disk, Store, StoreError};
use catalog::{Catalog, IndexFile, Item, Kind};

/// Any thread may read it, and each read may wait for the disk.
#[derive(Debug)]
pub struct Snapshot {
    folder: Folder,
    catalog: Catalog,
    files: HashMap<String, (Item, Arc<dyn Mapping>)>,
}

impl Store {
    /// Freezes everything that is published. It waits for a checkpoint or a cleaning in progress,
    /// and holds up no append.
    pub fn snapshot(&self) -> Result<Snapshot, StoreError> {
        let folder = self.index.folder();
        let _files = self.index.lock_files();
        // Each of these three covers the one before: a segment is listed before it is published.
        let names = folder.list()?;
        let (tip, end) = self.index.end();
        let mut manifest = self.manifest.lock().clone();
        let checkpoint = load_checkpoint(folder, &names, &manifest, &mut Vec::new())?;

        manifest.forget_node();
        cut(&mut manifest.segments, tip.next_index, end.unwrap_or(FRAMES_START));
        let mut catalog = Catalog { manifest, tip, ..Catalog::default() };
        catalog.add_checkpoint(folder, &checkpoint)?;
        Snapshot::hold(folder.clone(), catalog)
    }
}

/// Makes the log end before `end_index`, whose entry would begin at `end` if it were in the same
/// segment as the one before it.
fn cut(listings: &mut Vec<Listing>, end_index: u64, mut end: u64) {
    let mut kept = listings.partition_point(|listing| listing.first_index < end_index);
    let holds_tip = |it: &Listing| !it.id.is_cleaned() && (!it.sealed || it.end_index >= end_index);
    // The last segment carries the chain on. If the cleaner has taken it, the next does so, empty.
    if end_index > 0 && !listings[..kept].last().is_some_and(holds_tip) {
        (kept, end) = (kept + 1, FRAMES_START);
    }
    listings.truncate(kept);
    if let Some(last) = listings.last_mut().filter(|it| !it.sealed || it.end_index > end_index) {
        *last = Listing { end_index, length_bytes: end, sealed: true, ..*last };
    }
}

impl Catalog {
    fn add_checkpoint(&mut self, folder: &Folder, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.tip.last().is_some() {
            self.checkpoint = Some(checkpoint.tip);
            self.checkpoint_bytes = folder.open(&checkpoint.name())?.length()?;
        }
        for extent in self.manifest.extents(&checkpoint.extents) {
            match folder.open(&extent.name()).and_then(|file| file.length()) {
                Ok(length_bytes) => self.indexes.push(IndexFile { extent, length_bytes }),
                // A start rebuilds it.
                Err(StoreError::Missing { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Snapshot {
    /// The snapshot that a backup holds.
    pub fn of_backup(disk: Arc<dyn Disk>) -> Result<Snapshot, StoreError> {
        let folder = Folder::new(disk);
        let mut catalog = match Catalog::load(&folder, catalog::BACKUP) {
            Err(StoreError::Missing { .. }) => return Err(install::no_backup(&folder)?),
            loaded => loaded?,
        };
        // A start rebuilds the others.
        catalog.indexes.retain(|index| {
            let length = folder.open(&index.extent.name()).and_then(|file| file.length());
            length.is_ok_and(|length| length == index.length_bytes)
        });
        Snapshot::hold(folder, catalog)
    }

    fn hold(folder: Folder, catalog: Catalog) -> Result<Snapshot> {
        let hold = |item: Item| {
            let file = match item.kind {
                Kind::Segment(listing) => {
                    Segment::open(&folder, listing.id, listing.length_bytes)?.file
                }
                _ => folder.open(&item.name)?,
            };
            if file.length()? < item.length_bytes {
                return Err(file.shortened());
            }
            let mapping = file.run("map", |file| file.map(Access::Sparse))?;
            Ok((item.name.clone(), (item, mapping)))
        };
        let files = catalog.items().map(hold).collect::<Result<_>>()?;
        Ok(Snapshot { folder, catalog, files })
    }

    pub fn summary(&self) -> Summary {
        self.catalog.summary()
    }

    /// The manifest for this point and the list of files, for [`Receiver::begin`].
    pub fn catalog(&self) -> Bytes {
        self.catalog.encode_to_vec().into()
    }

    /// The bytes of a file in `range`, which may not pass its end.
    pub fn read(&self, name: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        let within =
            |(item, _): &&(Item, _)| range.start < range.end && range.end <= item.length_bytes;
        let Some((item, mapping)) = self.files.get(name).filter(within) else {
            return Err(StoreError::BadSnapshot { problem: "it has no such file or range" });
        };
        if let Kind::Segment(listing) = item.kind {
            match self.read_segment(&listing, &range) {
                Err(StoreError::Missing { .. }) => {}
                read => return read,
            }
        }
        mapping.prefetch(range.clone());
        let view = mapping.load(range.clone()).and_then(|()| mapping.clone().view(range));
        let bytes = view.map(|view| Bytes::copy_from_slice(&view));
        mapping.unload();
        bytes.map_err(|cause| StoreError::io("read", self.folder.path(name), cause))
    }

    /// Reads past the page cache, which belongs to the consumers. That takes the file's name.
    fn read_segment(&self, listing: &Listing, range: &Range<u64>) -> Result<Bytes> {
        let file = self.folder.open(&listing.id.name())?;
        let from = range.start - range.start % BLOCK_BYTES;
        let size = (range.end.next_multiple_of(BLOCK_BYTES) - from) as usize;
        let mut buffer = self.folder.buffers.take(size);
        file.run("read", |file| file.read_direct(from, &mut buffer.as_mut()[..size]))?;
        Ok(Bytes::from_owner(buffer)
            .slice((range.start - from) as usize..(range.end - from) as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::segment::SegmentId;

    #[test]
    fn a_cut_log_ends_in_a_segment_that_was_never_cleaned() {
        let listing = |sequence, generation, first_index, end_index| Listing {
            id: SegmentId { sequence, generation, salt: 0 },
            first_index,
            end_index,
            length_bytes: 9000,
            sealed: true,
            ..Listing::default()
        };
        let next = listing(3, 0, 20, 25);
        let empty = Listing { end_index: 20, length_bytes: FRAMES_START, ..next };
        for (before, is_enough) in [
            (listing(2, 0, 10, 20), true),
            (listing(2, 1, 10, 20), false),
            (listing(1, 0, 0, 10), false),
        ] {
            let mut listings = vec![before, next];
            cut(&mut listings, 20, 8000);
            assert_eq!(listings, [before, empty][..if is_enough { 1 } else { 2 }]);
        }
    }
}
