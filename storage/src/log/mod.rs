//! The commit log: the entries of every topic, as one append-only sequence of frames in segments.
//!
//! Invariant: `published <= synced <= written`, each on a frame boundary. A byte that belongs to a
//! frame never gets another value, and no segment is written to again after a restart, so nothing
//! that recovery has cut can come back.

mod flusher;
pub(crate) mod frame;
pub(crate) mod manifest;
mod reader;
pub(crate) mod segment;
mod tail;
mod truncation;
pub(crate) mod walk;
mod windows;
mod writer;

use std::ops::Range;

pub use flusher::{Flushed, Flusher};
pub(crate) use reader::Reader;
pub(crate) use tail::Tail;
pub use tail::Usage;
pub use truncation::Truncation;
pub use writer::Writer;
pub(crate) use writer::start;

use crate::{Entry, LogId, LogIndex, Payload};
use segment::SegmentId;

/// No log reaches this many entries or segments, so counting on from below it cannot overflow.
pub(crate) const COUNT_END: u64 = 1 << 62;
/// Likewise for the bytes of one file.
pub(crate) const FILE_BYTES_END: u64 = 1 << 40;

/// Where some bytes lie in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub segment: SegmentId,
    pub start: u64,
    pub end: u64,
}

impl Place {
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    pub fn is_before(&self, other: &Place) -> bool {
        (self.segment.sequence, self.start) < (other.segment.sequence, other.start)
    }

    pub fn length(&self) -> u64 {
        self.end - self.start
    }
}

/// How far a sequence of entries has come, which decides what may follow.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub(crate) struct Tip {
    #[prost(uint64, tag = "1")]
    pub next_index: u64,
    #[prost(uint64, tag = "2")]
    pub term: u64,
    #[prost(uint64, tag = "3")]
    pub leader: u64,
    #[prost(uint64, tag = "4")]
    pub time_ms: u64,
    #[prost(uint64, tag = "5")]
    pub next_number: u64,
}

impl Tip {
    pub fn is_possible(&self) -> bool {
        self.next_index < COUNT_END / 2
    }

    pub fn last(&self) -> Option<LogId> {
        let index = LogIndex(self.next_index.checked_sub(1)?);
        Some(LogId { term: self.term, leader: self.leader, index })
    }

    /// The tip after `entry`, or why it cannot follow.
    pub fn after(&self, entry: &Entry) -> Result<Tip, &'static str> {
        if entry.id.index.0 != self.next_index {
            return Err("its index is not the next one");
        }
        if entry.time.0 < self.time_ms {
            return Err("its time is before that of the previous entry");
        }
        let mut next_number = self.next_number;
        if let Payload::Runs { runs, .. } = &entry.payload {
            for run in runs {
                if !run.is_possible() {
                    return Err("a run's count does not fit its bytes, offset or number");
                }
                if run.number.0 < next_number {
                    return Err("its message numbers do not ascend");
                }
                next_number = run.number.0 + u64::from(run.count);
            }
        }
        let LogId { term, leader, .. } = entry.id;
        let next_index = self.next_index + 1;
        Ok(Tip { next_index, term, leader, time_ms: entry.time.0, next_number })
    }
}
