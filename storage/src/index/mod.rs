//! The index: where each run lies, its tags and order keys, and which messages are filed under a key.
//!
//! Invariant: the chunks cover the published log in order, each entry exactly once, and no chunk
//! spans two segments. The oldest are files, then come frozen ones in memory, then the open one.
//! Everything here derives from the log, so a chunk that is lost or damaged is built again.
//!
//! One lock guards the list of chunks. Nobody touches the disk while holding it.

mod cleaning;
mod file;
mod memory;
mod outside;
mod pages;
mod part;
mod query;
mod upkeep;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, ReentrantMutex, RwLock};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use cleaning::Sheet;
pub(crate) use memory::is_filed;
pub use memory::{Describe, Description};
pub(crate) use outside::{check_index_file, is_index_file, rows_within};
pub(crate) use part::{Need, Row, Seek};
pub(crate) use query::HeldPart;

use crate::folder::{Folder, INDEX};
use crate::log::segment::{FRAMES_START, SegmentId};
use crate::log::{FILE_BYTES_END, Place, Tip};
use crate::{Entry, Posting, TopicId};
use file::FileChunk;
use memory::MemoryChunk;
use pages::Residency;

/// A topic and one of its queues.
pub(crate) type QueueKey = (u32, u32);

/// The frames that a chunk covers.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub(crate) struct Extent {
    #[prost(message, required, tag = "1")]
    pub segment: SegmentId,
    #[prost(uint64, tag = "2")]
    pub start: u64,
    #[prost(uint64, tag = "3")]
    pub end: u64,
    /// The tip of the log before the first of them.
    #[prost(message, required, tag = "4")]
    pub before: Tip,
}

impl Extent {
    pub fn is_possible(&self) -> bool {
        FRAMES_START <= self.start
            && self.start < self.end
            && self.end < FILE_BYTES_END
            && self.before.is_possible()
    }

    pub fn name(&self) -> String {
        let Extent { segment, start, end, .. } = self;
        format!("{}{start:010}-{end:010}{INDEX}", segment.index_prefix())
    }
}

/// A posting as it is stored. Records sort by their fields in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Filed {
    topic: u32,
    key: u64,
    queue: u32,
    offset: u64,
}

impl Filed {
    fn new(topic: u32, key: u64, queue: u32, offset: u64) -> Filed {
        Filed { topic, key, queue, offset }
    }

    /// The first and the last of a topic's postings from `from` up to the key `until_key`.
    fn bounds(topic: TopicId, from: Posting, until_key: u64) -> (Filed, Filed) {
        let first = Filed::new(topic.0, from.key, from.queue.0, from.offset);
        (first, Filed::new(topic.0, until_key, u32::MAX, u64::MAX))
    }
}

/// Every frame starts less than this far after a landmark.
const LANDMARK_GAP_BYTES: u64 = 64 << 10;

/// A line of the sparse map from log index and message number to position.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Landmark {
    index: u64,
    /// Messages before this frame have lower numbers, and all others do not.
    number: u64,
    position: u64,
}

#[derive(Debug)]
pub(crate) struct Index {
    folder: Folder,
    describe: Describe,
    /// The size at which a chunk in memory should become a file.
    chunk_bytes: usize,
    chunks: RwLock<Chunks>,
    residency: Arc<Residency>,
    /// Held while index files are made or removed. A merge may find damage and rebuild within it.
    upkeep: ReentrantMutex<()>,
    /// How the names begin of the files that the cleaner is making.
    spared: Mutex<Option<String>>,
}

#[derive(Debug, Default)]
struct Chunks {
    files: Arc<Vec<Arc<FileChunk>>>,
    /// The chunk that last became a file, kept so that readers near the tail stay off the disk.
    retired: Option<Arc<MemoryChunk>>,
    frozen: VecDeque<Arc<MemoryChunk>>,
    open: Option<MemoryChunk>,
    tip: Tip,
    since_cut: Growth,
}

impl Chunks {
    fn freeze(&mut self) {
        self.frozen.extend(self.open.take().map(Arc::new));
    }

    /// The chunks that have no file yet, oldest first.
    fn unwritten(&self) -> impl DoubleEndedIterator<Item = &MemoryChunk> {
        self.frozen.iter().map(Arc::as_ref).chain(&self.open)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Growth {
    pub log_bytes: u64,
    pub heap_bytes: usize,
}

impl Index {
    /// An index of nothing, for a log that goes on after `tip`.
    pub fn new(folder: Folder, describe: Describe, chunk_bytes: usize, tip: Tip) -> Index {
        Index {
            folder,
            describe,
            chunk_bytes,
            chunks: RwLock::new(Chunks { tip, ..Chunks::default() }),
            residency: Arc::default(),
            upkeep: ReentrantMutex::new(()),
            spared: Mutex::default(),
        }
    }

    /// Indexes the next entry, or says why it cannot be the next.
    pub fn add(&self, entry: &Entry, place: Place) -> Result<(), &'static str> {
        let chunks = &mut *self.chunks.write();
        let before = chunks.tip;
        let skipped_to = if place.segment.is_cleaned() { entry.id.index.0 } else { 0 };
        chunks.tip =
            Tip { next_index: before.next_index.max(skipped_to), ..before }.after(entry)?;
        if chunks.open.as_ref().is_some_and(|open| open.extent.segment != place.segment) {
            chunks.freeze();
        }
        let open = chunks.open.get_or_insert_with(|| MemoryChunk::new(place, before));
        let heap_before = open.heap_bytes;
        open.add(entry, place, before, self.describe);
        chunks.since_cut.heap_bytes += open.heap_bytes - heap_before;
        chunks.since_cut.log_bytes += place.length();
        Ok(())
    }

    pub fn tip(&self) -> Tip {
        self.chunks.read().tip
    }

    /// About how much heap the chunks without a file take.
    pub fn unwritten_bytes(&self) -> usize {
        self.chunks.read().unwritten().map(|chunk| chunk.heap_bytes).sum()
    }

    pub fn since_cut(&self) -> Growth {
        self.chunks.read().since_cut
    }

    /// Ends the open chunk, and says where.
    pub fn cut(&self) -> Tip {
        let mut chunks = self.chunks.write();
        chunks.freeze();
        chunks.since_cut = Growth::default();
        chunks.tip
    }
}
