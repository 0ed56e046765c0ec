//! The stored form of every change to the ledger.
//!
//! A [`Record`] is the payload of a control entry, or the note on an entry of runs. A checkpoint is
//! a record too: the changes that build the whole ledger from nothing. These are protobuf messages,
//! and their tags are the format: add new ones, and never reuse one.

mod catalog;
mod journal;
mod progress;
mod queues;
mod sends;

use std::ops::Range;

use prost::{Message, Oneof};

pub use self::{catalog::*, journal::*, progress::*, queues::*, sends::*};

#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(message, repeated, tag = "1")]
    pub changes: Vec<Item>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Item {
    /// `None` only for a change that a later version wrote.
    #[prost(oneof = "Change", tags = "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22")]
    pub change: Option<Change>,
}

impl FromIterator<Change> for Record {
    fn from_iter<I: IntoIterator<Item = Change>>(changes: I) -> Self {
        Self { changes: changes.into_iter().map(|change| Item { change: Some(change) }).collect() }
    }
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Change {
    #[prost(message, tag = "1")]
    Sent(Sent),
    #[prost(message, tag = "2")]
    Advanced(Advanced),
    #[prost(message, tag = "3")]
    Topic(TopicSpec),
    #[prost(uint32, tag = "4")]
    TopicDeleted(u32),
    #[prost(message, tag = "5")]
    Bounds(QueueBounds),
    #[prost(message, tag = "6")]
    Group(GroupSpec),
    #[prost(uint32, tag = "7")]
    GroupDeleted(u32),
    #[prost(message, tag = "8")]
    Subscribed(Subscribed),
    #[prost(uint32, tag = "9")]
    Unsubscribed(u32),
    #[prost(message, tag = "10")]
    Committed(Committed),
    #[prost(message, tag = "11")]
    Timers(Timers),
    #[prost(message, tag = "12")]
    Opened(Opened),
    #[prost(message, tag = "13")]
    Decided(Decided),
    #[prost(message, tag = "14")]
    Cleared(Cleared),
    #[prost(message, tag = "15")]
    Counters(Counters),
    #[prost(message, tag = "16")]
    Locked(Locked),
    #[prost(message, tag = "17")]
    Seen(Seen),
    #[prost(message, tag = "18")]
    Levels(Levels),
    #[prost(message, tag = "19")]
    Tally(Tally),
    #[prost(message, tag = "20")]
    User(UserSpec),
    #[prost(string, tag = "21")]
    UserDeleted(String),
    /// Only in a checkpoint.
    #[prost(message, tag = "22")]
    Members(super::members::Members),
}

/// In a checkpoint: what the ledger otherwise learns from the entries themselves.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Counters {
    #[prost(uint64, tag = "1")]
    pub time_ms: u64,
    #[prost(uint64, tag = "2")]
    pub next_number: u64,
    #[prost(uint32, tag = "3")]
    pub last_topic: u32,
    #[prost(uint32, tag = "4")]
    pub last_group: u32,
    #[prost(uint32, tag = "5")]
    pub last_subscription: u32,
    #[prost(fixed64, tag = "6")]
    pub last_generation: u64,
}

/// Writes ascending ranges as pairs of small numbers: the gap since the last one, and the length.
pub fn pack(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<u64> {
    let mut end = 0;
    let pair = |range: Range<u64>| {
        [range.start - std::mem::replace(&mut end, range.end), range.end - range.start]
    };
    ranges.into_iter().flat_map(pair).collect()
}

pub fn unpack(packed: &[u64]) -> impl Iterator<Item = Range<u64>> {
    packed.chunks_exact(2).scan(0, |end, pair| {
        let start = *end + pair[0];
        *end = start + pair[1];
        Some(start..*end)
    })
}
