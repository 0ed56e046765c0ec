//! What a replica needs of its store: a seat, whole entries by index, and a tail that can be cut.
//!
//! On a replica an entry is synced before anyone knows whether it stays. It is published only once
//! it is committed, and until then the caller holds it in a [`Flushed`]. So a cut never touches the
//! index or a byte that a reader can see.

use std::ops::Range;

use bytes::Bytes;

use crate::folder::MANIFEST;
use crate::log::frame::{self, Header, Site};
use crate::log::segment::Segment;
use crate::log::walk::Walk;
use crate::{Entry, LogId, Store, StoreError};

/// Frames that travel lie in no segment.
const IN_TRANSIT: Site = Site { salt: 0, position: 0 };

/// A store's place in a replica set. It is the node's own, and no snapshot carries it.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Seat {
    /// Tells the set from every other.
    #[prost(fixed64, tag = "1")]
    pub set: u64,
    /// What operators call the node.
    #[prost(uint64, tag = "2")]
    pub node: u64,
    /// What consensus calls it. It is random, so a store that replaces a lost one has another.
    #[prost(fixed64, tag = "3")]
    pub voter: u64,
    #[prost(message, optional, tag = "4")]
    pub vote: Option<Vote>,
    /// On the node that founds the set: the seat is void until the log has this many entries.
    #[prost(uint64, tag = "5")]
    pub founding_entries: u64,
}

/// The latest leader or candidate that a node has accepted.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Vote {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    #[prost(fixed64, tag = "2")]
    pub leader: u64,
    /// A majority has accepted it too.
    #[prost(bool, tag = "3")]
    pub committed: bool,
}

impl Store {
    /// A random number that stays with the store until a snapshot replaces it.
    pub fn id(&self) -> u64 {
        self.manifest.lock().chain().cluster as u64
    }

    /// `None` for a lone broker's store.
    pub fn seat(&self) -> Option<Seat> {
        self.manifest.lock().seat
    }

    /// Makes `seat` durable. From then on, opening the store publishes no more than a checkpoint.
    pub fn save_seat(&self, seat: Seat) -> Result<(), StoreError> {
        self.manifest.update(|manifest| manifest.seat = Some(seat))
    }

    pub fn last_published(&self) -> Option<LogId> {
        self.index.tip().last()
    }

    /// The first of the published entries in `indexes`: one at least, and no more once they reach
    /// `max_bytes`. The cleaner must have left them whole. Always reads the disk.
    pub fn entries(&self, indexes: Range<u64>, max_bytes: u64) -> Result<Vec<Entry>, StoreError> {
        let missing = || self.index.folder().damaged(MANIFEST, 0, "entries are missing");
        let (extent, position) = self.index.seek_entry(indexes.start)?.ok_or_else(missing)?;
        let segment = Segment::open(self.index.folder(), extent.segment, extent.end)?;
        let mut walk = Walk::new(&segment, position..extent.end);
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while let Some((entry, place)) = walk.next_synced()? {
            let index = entry.id.index.0;
            if index >= indexes.start {
                entries.push(entry);
                bytes += place.length();
                if bytes >= max_bytes || index + 1 >= indexes.end {
                    break;
                }
            }
        }
        let is_whole = entries.first().is_some_and(|first| first.id.index.0 == indexes.start);
        is_whole.then_some(entries).ok_or_else(missing)
    }

    /// About how much log there is from the entry `index` on, to the nearest segment.
    pub fn bytes_from(&self, index: u64) -> u64 {
        let manifest = self.manifest.lock();
        let before = manifest.segments.iter().filter(|it| it.sealed && it.end_index <= index);
        self.usage().log_bytes.saturating_sub(before.map(|listing| listing.length_bytes).sum())
    }
}

impl Entry {
    /// What it takes in the log, and on its way to another node.
    pub fn frame_bytes(&self) -> u64 {
        frame::frame_bytes(self)
    }

    /// Entries as another node takes them: the log's own frames, with every byte under a checksum.
    pub fn pack<'a>(entries: impl Iterator<Item = &'a Entry> + Clone) -> Bytes {
        let mut packed = vec![0; entries.clone().map(Entry::frame_bytes).sum::<u64>() as usize];
        let mut rest = packed.as_mut_slice();
        for entry in entries {
            let out = rest.split_off_mut(..entry.frame_bytes() as usize).expect("it was counted");
            frame::encode(entry, IN_TRANSIT, 0, out);
        }
        packed.into()
    }

    /// The entries that [`Entry::pack`] took, unless they are damaged or a later version's.
    pub fn unpack(mut packed: Bytes) -> Option<Vec<Entry>> {
        let mut entries = Vec::new();
        while !packed.is_empty() {
            let header = Header::parse(&packed, IN_TRANSIT).filter(Header::is_understood)?;
            let length = Some(header.frame_bytes() as usize).filter(|&it| it <= packed.len())?;
            entries.push(header.decode(&packed.split_to(length))?);
        }
        Some(entries)
    }
}
