//! The list of segments, and what else a node must remember outside the log.
//!
//! No entry is reported durable before its segment is listed here, so a listed file that is
//! missing or short is an error, never an empty log. Only the last segment may be unsealed.

use std::ops::RangeInclusive;

use parking_lot::{Mutex, MutexGuard};

use super::segment::{Chain, FRAMES_START, Segment, SegmentId};
use super::{COUNT_END, FILE_BYTES_END, Tip};
use crate::Seat;
use crate::document::Document;
use crate::error::Result;
use crate::folder::{Folder, MANIFEST};
use crate::index::Extent;

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Manifest {
    #[prost(fixed64, tag = "1")]
    cluster_low: u64,
    #[prost(fixed64, tag = "2")]
    cluster_high: u64,
    /// The end of the last segment that was cleaned. No replay may begin before it.
    #[prost(message, optional, tag = "5")]
    purged: Option<Tip>,
    #[prost(message, repeated, tag = "6")]
    pub segments: Vec<Listing>,
    #[prost(message, optional, tag = "7")]
    pub seat: Option<Seat>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Listing {
    #[prost(message, required, tag = "1")]
    pub id: SegmentId,
    #[prost(uint64, tag = "2")]
    pub first_index: u64,
    /// Every entry before this index is synced. A sealed segment holds no others.
    #[prost(uint64, tag = "3")]
    pub end_index: u64,
    /// Where the frames end if the segment is sealed; otherwise the allocated length.
    #[prost(uint64, tag = "4")]
    pub length_bytes: u64,
    #[prost(bool, tag = "5")]
    pub sealed: bool,
    /// Of a cleaned segment: the tip of the log before it, which its one index file begins from.
    #[prost(message, optional, tag = "6")]
    pub before: Option<Tip>,
}

impl Listing {
    pub fn unsealed(segment: &Segment, end_index: u64) -> Listing {
        let Segment { id, first_index, file_bytes, .. } = *segment;
        Listing {
            id,
            first_index,
            end_index,
            length_bytes: file_bytes,
            sealed: false,
            before: None,
        }
    }

    pub fn sealed(segment: &Segment, end_index: u64, end: u64) -> Listing {
        Listing { length_bytes: end, sealed: true, ..Listing::unsealed(segment, end_index) }
    }
}

impl Document for Manifest {
    const MAGIC: [u8; 8] = *b"ApogeeMf";

    fn is_coherent(&self) -> bool {
        let is_coherent = |it: &Listing| {
            it.id.sequence.max(it.id.generation).max(it.end_index) < COUNT_END
                && (FRAMES_START..FILE_BYTES_END).contains(&it.length_bytes)
                && it.first_index <= it.end_index
                && it.id.is_cleaned() == it.before.is_some()
                && it.before.is_none_or(|before| it.sealed && before.is_possible())
        };
        self.segments.iter().all(is_coherent)
            && self
                .segments
                .is_sorted_by(|one, next| one.sealed && one.id.sequence < next.id.sequence)
            && self.purged().is_possible()
    }
}

impl Manifest {
    pub fn new(folder: &Folder) -> Manifest {
        let (cluster_low, cluster_high) = (folder.disk.random(), folder.disk.random());
        Manifest { cluster_low, cluster_high, ..Manifest::default() }
    }

    pub fn chain(&self) -> Chain {
        Chain {
            cluster: u128::from(self.cluster_high) << 64 | u128::from(self.cluster_low),
            previous: self.segments.last().map(|last| last.id).unwrap_or_default(),
        }
    }

    /// Drops what belongs to one node and not to its log.
    pub fn forget_node(&mut self) {
        self.take_node_of(&Manifest::default());
    }

    pub fn take_node_of(&mut self, other: &Manifest) {
        self.seat = other.seat;
    }

    /// Adds a segment at the end, or updates the last one.
    pub fn list(&mut self, listing: Listing) {
        self.segments.pop_if(|last| last.id == listing.id);
        self.segments.push(listing);
    }

    pub fn purged(&self) -> Tip {
        self.purged.unwrap_or_default()
    }

    /// Replaces the segments of `sequences`, after which the log had come to `tip`.
    pub fn swap(&mut self, sequences: &RangeInclusive<u64>, with: Option<Listing>, tip: Tip) {
        let start = self.segments.partition_point(|it| it.id.sequence < *sequences.start());
        let end = self.segments.partition_point(|it| it.id.sequence <= *sequences.end());
        assert!(end < self.segments.len(), "the last segment carries the chain on");
        self.segments.splice(start..end, with);
        self.purge(tip);
    }

    /// Forbids any replay from before `tip`.
    pub fn purge(&mut self, tip: Tip) {
        if tip.next_index > self.purged().next_index {
            self.purged = Some(tip);
        }
    }

    /// Whether the frames of `extent` are listed, or were cleaned since.
    pub fn accounts_for(&self, extent: &Extent) -> bool {
        let at = self.segments.binary_search_by_key(&extent.segment.sequence, |it| it.id.sequence);
        match at.map(|at| self.segments[at]) {
            Ok(it) if it.id.generation <= extent.segment.generation => {
                it.id == extent.segment && extent.end <= it.length_bytes
            }
            _ => extent.before.next_index < self.purged().next_index,
        }
    }

    /// The index files in force, given those that a checkpoint names. The cleaner may have replaced
    /// segments since, and each that it wrote has one file.
    pub fn extents(&self, named: &[Extent]) -> Vec<Extent> {
        let mut extents = Vec::with_capacity(named.len());
        for &Listing { id: segment, length_bytes: end, before, .. } in &self.segments {
            if let Some(before) = before {
                extents.push(Extent { segment, start: FRAMES_START, end, before });
                continue;
            }
            let from = named.partition_point(|it| it.segment.sequence < segment.sequence);
            extents.extend(named[from..].iter().take_while(|it| it.segment == segment));
        }
        extents
    }

    pub fn store(&self, folder: &Folder) -> Result<()> {
        self.save(folder, MANIFEST)
    }
}

/// The manifest of an open store, behind the one lock that all who change it share.
///
/// A change holds the lock while it syncs, so nothing on the path of a message takes it but the
/// flush that begins a segment.
#[derive(Debug)]
pub(crate) struct SharedManifest {
    folder: Folder,
    stored: Mutex<Manifest>,
}

impl SharedManifest {
    pub fn new(folder: Folder, stored: Manifest) -> SharedManifest {
        SharedManifest { folder, stored: Mutex::new(stored) }
    }

    /// What the disk holds. It stays so while the guard lives.
    pub fn lock(&self) -> MutexGuard<'_, Manifest> {
        self.stored.lock()
    }

    /// Makes a change durable. After a failure the disk holds the old manifest or the new one, and
    /// the next change starts from the old.
    pub fn update(&self, edit: impl FnOnce(&mut Manifest)) -> Result<()> {
        let mut stored = self.lock();
        let mut edited = stored.clone();
        edit(&mut edited);
        edited.store(&self.folder)?;
        *stored = edited;
        Ok(())
    }
}
