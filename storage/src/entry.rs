//! What the log holds. An entry is the atomic unit: after a crash it is there whole or not at all.
//!
//! Through the log, indexes have no gaps, time never goes back and message numbers ascend. Within
//! a queue, offsets are dense.

use std::ops::Range;

use bytes::Bytes;

use crate::{LogId, MessageNumber, QueueId, Timestamp, TopicId};

/// One record of the log. Cloning shares its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: LogId,
    pub time: Timestamp,
    pub payload: Payload,
}

/// What an entry says. Storage interprets none of these bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// Opens a term.
    Blank,
    /// The members of the replica set.
    Membership(Bytes),
    /// A change of topics, groups or progress.
    Control(Bytes),
    /// Messages of one topic, with a note that takes effect together with them.
    Runs { topic: TopicId, note: Bytes, runs: Vec<Run> },
}

/// Consecutive messages of one queue: the unit that is checksummed, indexed and read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub queue: QueueId,
    /// The offset of the first message.
    pub offset: u64,
    /// The number of the first message. The others follow without a jump.
    pub number: MessageNumber,
    /// How many messages there are; at least one.
    pub count: u32,
    /// The caller's own bits. Zero means plain messages, with nothing to index.
    pub traits: u16,
    /// The CRC-32 of `bytes`.
    pub crc: u32,
    pub bytes: Bytes,
}

impl Run {
    /// Checksums `bytes`. The sequencer stamps `offset` and `number` later.
    pub fn new(queue: QueueId, count: u32, traits: u16, bytes: Bytes) -> Run {
        let crc = crc32fast::hash(&bytes);
        Run { queue, offset: 0, number: MessageNumber(0), count, traits, crc, bytes }
    }

    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.count)
    }

    /// The index may keep values for each message with traits, so each of those takes a byte.
    pub(crate) fn is_possible(&self) -> bool {
        let most = if self.traits == 0 { usize::MAX } else { self.bytes.len() };
        (1..=most).contains(&(self.count as usize))
            && self.offset.max(self.number.0).checked_add(self.count.into()).is_some()
    }
}

/// A run as it was read back, with the time of its entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRun {
    pub run: Run,
    pub time: Timestamp,
}

/// A message filed under a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Posting {
    pub key: u64,
    pub queue: QueueId,
    pub offset: u64,
}

/// Consecutive messages that a scan found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span<'a> {
    pub offsets: Range<u64>,
    /// One key for each offset, where zero means none; or empty when no message has a key.
    pub order_keys: &'a [u64],
}
