//! The list of segments, and what else a node must remember outside the log.
//!
//! No entry is reported durable before its segment is listed here, so a listed file that is
//! missing or short is an error, never an empty log. Only the last segment may be unsealed.

use parking_lot::{Mutex, MutexGuard};

use super::Tip;
use super::segment::{Chain, Segment, SegmentId};
use crate::document::Document;
use crate::error::Result;
use crate::folder::{Folder, MANIFEST};

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Manifest {
    #[prost(fixed64, tag = "1")]
    cluster_low: u64,
    #[prost(fixed64, tag = "2")]
    cluster_high: u64,
    /// This node's id in its replica set.
    #[prost(uint64, tag = "3")]
    node: u64,
    #[prost(message, optional, tag = "4")]
    vote: Option<Vote>,
    /// The end of the entries that are hidden from replication.
    #[prost(message, optional, tag = "5")]
    purged: Option<Tip>,
    #[prost(message, repeated, tag = "6")]
    pub segments: Vec<Listing>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
struct Vote {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    leader: u64,
    #[prost(bool, tag = "3")]
    committed: bool,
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
}

impl Listing {
    pub fn unsealed(segment: &Segment, end_index: u64) -> Listing {
        let Segment { id, first_index, file_bytes, .. } = *segment;
        Listing { id, first_index, end_index, length_bytes: file_bytes, sealed: false }
    }

    pub fn sealed(segment: &Segment, end_index: u64, end: u64) -> Listing {
        Listing { length_bytes: end, sealed: true, ..Listing::unsealed(segment, end_index) }
    }
}

impl Document for Manifest {
    const MAGIC: [u8; 8] = *b"ApogeeMf";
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

    /// Adds a segment at the end, or updates the last one.
    pub fn list(&mut self, listing: Listing) {
        self.segments.pop_if(|last| last.id == listing.id);
        self.segments.push(listing);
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
