//! What a snapshot holds. Names are made from numbers here, so a sender cannot choose a path.

use crate::LogId;
use crate::checkpoint::Checkpoint;
use crate::document::Document;
use crate::folder::is_ours;
use crate::index::Extent;
use crate::log::manifest::{Listing, Manifest};
use crate::log::{FILE_BYTES_END, Tip};

/// The catalog of a finished backup.
pub(crate) const BACKUP: &str = "backup";
const PART: &str = ".part";

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Catalog {
    /// Every segment in it is sealed.
    #[prost(message, required, tag = "1")]
    pub manifest: Manifest,
    #[prost(message, required, tag = "2")]
    pub tip: Tip,
    #[prost(message, optional, tag = "3")]
    pub checkpoint: Option<Tip>,
    #[prost(uint64, tag = "4")]
    pub checkpoint_bytes: u64,
    #[prost(message, repeated, tag = "5")]
    pub indexes: Vec<IndexFile>,
    /// Set by the receiver.
    #[prost(bool, tag = "6")]
    pub is_backup: bool,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(super) struct IndexFile {
    #[prost(message, required, tag = "1")]
    pub extent: Extent,
    #[prost(uint64, tag = "2")]
    pub length_bytes: u64,
}

impl Document for Catalog {
    const MAGIC: [u8; 8] = *b"ApogeeSn";

    fn is_coherent(&self) -> bool {
        self.manifest.is_coherent()
            && self.manifest.segments.iter().all(|listing| listing.sealed)
            && self.indexes.iter().all(|index| index.extent.is_possible())
            && self.items().all(|item| item.length_bytes < FILE_BYTES_END)
    }
}

/// A snapshot in figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// It holds the log up to this entry, and nothing after it.
    pub last: Option<LogId>,
    /// When that entry was written.
    pub time: crate::Timestamp,
    pub files: usize,
    pub bytes: u64,
}

/// One file.
#[derive(Clone, Debug)]
pub(super) struct Item {
    pub name: String,
    pub length_bytes: u64,
    pub kind: Kind,
    /// Tells it from a file of another store or history that has the same name.
    salt: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Segment(Listing),
    Index(Extent),
    Checkpoint,
}

impl Item {
    /// Its name until it is installed. No store looks at such a file.
    pub fn part_name(&self) -> String {
        format!("{}.{:016x}{PART}", self.name, self.salt)
    }
}

pub(super) fn is_part(name: &str) -> bool {
    let stem = name.strip_suffix(PART).and_then(|name| name.rsplit_once('.'));
    stem.is_some_and(|(stem, _salt)| is_ours(stem))
}

impl Catalog {
    pub fn items(&self) -> impl Iterator<Item = Item> {
        let segments = self.manifest.segments.iter().map(|&listing| Item {
            name: listing.id.name(),
            length_bytes: listing.length_bytes,
            kind: Kind::Segment(listing),
            salt: listing.id.salt,
        });
        let indexes = self.indexes.iter().map(|&IndexFile { extent, length_bytes }| Item {
            name: extent.name(),
            length_bytes,
            kind: Kind::Index(extent),
            salt: extent.segment.salt,
        });
        let checkpoint = self.checkpoint.map(|tip| Item {
            name: Checkpoint { tip, ..Checkpoint::default() }.name(),
            length_bytes: self.checkpoint_bytes,
            kind: Kind::Checkpoint,
            salt: self.manifest.segments.last().map_or(0, |last| last.id.salt),
        });
        segments.chain(indexes).chain(checkpoint)
    }

    pub fn summary(&self) -> Summary {
        Summary {
            last: self.tip.last(),
            time: crate::Timestamp(self.tip.time_ms),
            files: self.items().count(),
            bytes: self.items().map(|item| item.length_bytes).sum(),
        }
    }
}
