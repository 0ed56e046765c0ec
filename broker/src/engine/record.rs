//! The stored form of every change to the ledger.
//!
//! A [`Record`] is the payload of a control entry, or the note on an entry of runs. A checkpoint is
//! a record too: the changes that build the whole ledger from nothing. These are protobuf messages,
//! and their tags are the format: add new ones, and never reuse one.

use std::ops::Range;

use apogee_proto::v1;
use prost::{Enumeration, Message, Oneof};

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

/// Creates or replaces a user. The secret is kept as it is, since RocketMQ's signatures need it so.
#[derive(Clone, PartialEq, Message)]
pub struct UserSpec {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub rights: v1::Rights,
    #[prost(message, required, tag = "3")]
    pub secret: v1::Secret,
    #[prost(uint64, tag = "4")]
    pub secret_set_at_ms: u64,
}

/// A request that a producer may send again.
#[derive(Clone, PartialEq, Message)]
pub struct Sent {
    #[prost(string, tag = "1")]
    pub producer: String,
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    #[prost(uint64, tag = "3")]
    pub oldest_unconfirmed: u64,
    /// Tells a retry from other messages under the same sequence.
    #[prost(fixed32, tag = "4")]
    pub digest: u32,
    #[prost(message, repeated, tag = "5")]
    pub starts: Vec<PartStart>,
}

/// A send whose repeats are not to be stored.
#[derive(Clone, PartialEq, Message)]
pub struct Seen {
    #[prost(message, required, tag = "1")]
    pub fingerprint: Fingerprint,
    #[prost(uint64, tag = "2")]
    pub until_ms: u64,
    /// Never empty.
    #[prost(message, repeated, tag = "3")]
    pub starts: Vec<PartStart>,
}

/// Tells sends apart by their topic, ids and bodies.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct Fingerprint {
    #[prost(fixed64, tag = "1")]
    pub high: u64,
    #[prost(fixed64, tag = "2")]
    pub low: u64,
}

/// Where the first of a batch's messages for one queue went.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct PartStart {
    #[prost(uint32, tag = "1")]
    pub queue: u32,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(uint64, tag = "3")]
    pub number: u64,
}

/// A change to one subscription's progress in one queue. See [`super::ledger::Progress`].
#[derive(Clone, PartialEq, Message)]
pub struct Advanced {
    #[prost(fixed64, tag = "1")]
    pub generation: u64,
    #[prost(uint32, tag = "2")]
    pub queue: u32,
    /// As [`pack`] writes ranges.
    #[prost(uint64, repeated, tag = "3")]
    pub passed: Vec<u64>,
    #[prost(uint64, repeated, tag = "4")]
    pub reopened: Vec<u64>,
    #[prost(message, repeated, tag = "5")]
    pub behind: Vec<Behind>,
    #[prost(message, repeated, tag = "6")]
    pub retries: Vec<Retrying>,
    /// How many more messages expired.
    #[prost(uint64, tag = "7")]
    pub expired: u64,
    #[prost(message, repeated, tag = "8")]
    pub loans: Vec<Lent>,
    #[prost(uint64, optional, tag = "9")]
    pub scanned: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Lent {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    /// 0 once the message has left its lease.
    #[prost(fixed64, tag = "2")]
    pub key: u64,
    #[prost(fixed64, tag = "3")]
    pub lease: u64,
    #[prost(uint64, tag = "4")]
    pub until_ms: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Behind {
    #[prost(fixed64, tag = "1")]
    pub key: u64,
    /// `None` once the key has caught up.
    #[prost(uint64, optional, tag = "2")]
    pub from: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Retrying {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub count: u64,
    #[prost(uint32, tag = "3")]
    pub failures: u32,
    #[prost(uint64, tag = "4")]
    pub not_before_ms: u64,
    #[prost(enumeration = "v1::DeadReason", tag = "5")]
    pub doom: i32,
}

/// Creates a topic or replaces its settings.
#[derive(Clone, PartialEq, Message)]
pub struct TopicSpec {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(uint32, tag = "3")]
    pub queues: u32,
    /// The queue count at creation, which order keys hash over.
    #[prost(uint32, tag = "4")]
    pub order_queues: u32,
    #[prost(uint64, tag = "5")]
    pub ttl_ms: u64,
    #[prost(bool, tag = "6")]
    pub dead_letter_expired: bool,
    /// How many of the queues RocketMQ's clients are offered to read. 0 means all.
    #[prost(uint32, tag = "7")]
    pub read_queues: u32,
    /// How many take messages that may go to any queue. 0 means all.
    #[prost(uint32, tag = "8")]
    pub write_queues: u32,
    #[prost(bool, tag = "9")]
    pub unreadable: bool,
    #[prost(bool, tag = "10")]
    pub unwritable: bool,
    /// As RocketMQ's tools set them, such as `message.type`.
    #[prost(btree_map = "string, string", tag = "11")]
    pub attributes: std::collections::BTreeMap<String, String>,
    /// RocketMQ's tools have marked it as ordered.
    #[prost(bool, tag = "12")]
    pub ordered: bool,
    #[prost(uint64, tag = "13")]
    pub dedup_window_ms: u64,
    /// This and the next three are those of [`super::retention::Retention`]. 0 means the broker's.
    #[prost(uint64, tag = "20")]
    pub retention_ms: u64,
    #[prost(uint64, tag = "21")]
    pub max_age_ms: u64,
    #[prost(uint64, tag = "22")]
    pub max_bytes: u64,
    #[prost(uint64, tag = "23")]
    pub quota_bytes: u64,
    /// For a group's retries or dead letters: topics that the group has read, and reads no longer.
    #[prost(string, repeated, tag = "30")]
    pub past_sources: Vec<String>,
}

/// Sets the low mark and the end of a queue.
#[derive(Clone, PartialEq, Message)]
pub struct QueueBounds {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    #[prost(uint32, tag = "2")]
    pub queue: u32,
    #[prost(uint64, tag = "3")]
    pub low: u64,
    #[prost(uint64, tag = "4")]
    pub end: u64,
    /// Absent if the queue is empty, and in the checkpoints of releases that weighed nothing.
    #[prost(message, optional, tag = "5")]
    pub weight: Option<Weight>,
}

/// What a queue holds from its low mark on.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Weight {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    /// No message is older.
    #[prost(uint64, tag = "2")]
    pub oldest_ms: u64,
    /// `bytes` leaves out the messages before this offset.
    #[prost(uint64, tag = "3")]
    pub unweighed_end: u64,
}

/// Adds to the counts of a topic, or of one subscription to it. See [`super::ledger::Weights`].
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Tally {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    /// 0 for the topic itself.
    #[prost(uint32, tag = "2")]
    pub subscription: u32,
    #[prost(uint64, tag = "3")]
    pub dropped: u64,
    #[prost(uint64, tag = "4")]
    pub timer_bytes: u64,
    #[prost(uint64, tag = "5")]
    pub half_bytes: u64,
}

/// In a checkpoint: where the messages of each priority level end in a queue.
#[derive(Clone, PartialEq, Message)]
pub struct Levels {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    #[prost(uint32, tag = "2")]
    pub queue: u32,
    #[prost(uint64, repeated, tag = "3")]
    pub ends: Vec<u64>,
}

/// Creates a group or replaces its settings.
#[derive(Clone, PartialEq, Message)]
pub struct GroupSpec {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(enumeration = "v1::Order", tag = "3")]
    pub order: i32,
    #[prost(uint64, tag = "4")]
    pub lease_ms: u64,
    /// 0 means no limit.
    #[prost(uint32, tag = "5")]
    pub max_attempts: u32,
    #[prost(uint64, repeated, tag = "6")]
    pub backoff_ms: Vec<u64>,
    #[prost(bool, tag = "7")]
    pub consume_disabled: bool,
    #[prost(bool, tag = "8")]
    pub broadcast_disabled: bool,
    /// RocketMQ's tools have marked it as one that consumes in order.
    #[prost(bool, tag = "9")]
    pub orderly: bool,
}

impl GroupSpec {
    /// Checks that an operator has not closed the group to such a member.
    pub fn check_open(&self, broadcast: bool) -> super::Result<()> {
        let action = match () {
            () if self.consume_disabled => "consuming",
            () if self.broadcast_disabled && broadcast => "broadcast",
            () => return Ok(()),
        };
        let name = self.name.clone();
        Err(super::Error::Closed { kind: "group", name, action, command: "updateSubGroup" })
    }
}

/// Gives the lock on one queue of a subscription to a client, or with an empty name frees it.
#[derive(Clone, PartialEq, Message)]
pub struct Locked {
    #[prost(uint32, tag = "1")]
    pub subscription: u32,
    #[prost(uint32, tag = "2")]
    pub queue: u32,
    #[prost(string, tag = "3")]
    pub client: String,
}

/// Creates a subscription, or starts its next generation.
#[derive(Clone, PartialEq, Message)]
pub struct Subscribed {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(fixed64, tag = "2")]
    pub generation: u64,
    #[prost(uint32, tag = "3")]
    pub group: u32,
    #[prost(uint32, tag = "4")]
    pub topic: u32,
    #[prost(string, tag = "5")]
    pub member: String,
    #[prost(message, optional, tag = "6")]
    pub filter: Option<v1::Filter>,
    /// The queues that it moves, ascending. The others keep their progress.
    #[prost(message, repeated, tag = "7")]
    pub cursors: Vec<v1::Cursor>,
    /// In a checkpoint: earlier generations are no longer remembered.
    #[prost(bool, tag = "8")]
    pub truncated: bool,
}

/// Replaces a subscription's progress in some queues with plain offsets.
#[derive(Clone, PartialEq, Message)]
pub struct Committed {
    #[prost(fixed64, tag = "1")]
    pub generation: u64,
    #[prost(message, repeated, tag = "2")]
    pub cursors: Vec<v1::Cursor>,
}

/// Sets a topic's timer state. See [`super::ledger::TimerState`].
#[derive(Clone, PartialEq, Message)]
pub struct Timers {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    #[prost(uint64, tag = "2")]
    pub pending: u64,
    #[prost(uint64, tag = "3")]
    pub next_due_ms: u64,
    #[prost(uint32, tag = "4")]
    pub next_queue: u32,
    #[prost(uint64, tag = "5")]
    pub next_offset: u64,
}

/// Opens a transaction for each of `count` consecutive half messages, or replaces its checks.
#[derive(Clone, PartialEq, Message)]
pub struct Opened {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    #[prost(message, required, tag = "2")]
    pub start: PartStart,
    #[prost(uint32, tag = "3")]
    pub count: u32,
    #[prost(string, tag = "4")]
    pub producer_group: String,
    #[prost(uint32, tag = "5")]
    pub checks: u32,
    #[prost(uint64, tag = "6")]
    pub check_at_ms: u64,
    /// Who sent them, if that client had signed in.
    #[prost(string, tag = "7")]
    pub user: String,
}

/// Closes transactions. The same entry holds their copies, or the events of their rollback.
#[derive(Clone, PartialEq, Message)]
pub struct Decided {
    /// As [`pack`] writes ranges.
    #[prost(uint64, repeated, tag = "1")]
    pub numbers: Vec<u64>,
}

/// Marks letters of a dead-letter topic as redriven or purged.
#[derive(Clone, PartialEq, Message)]
pub struct Cleared {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    /// As [`pack`] writes ranges.
    #[prost(uint64, repeated, tag = "2")]
    pub offsets: Vec<u64>,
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

/// Something that happened to one message. A topic's journal queue holds these in place of messages.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Event {
    #[prost(enumeration = "EventKind", tag = "1")]
    pub kind: i32,
    #[prost(uint32, tag = "2")]
    pub queue: u32,
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    /// Of the subscription that it happened in, if any.
    #[prost(fixed64, tag = "4")]
    pub generation: u64,
    #[prost(uint32, tag = "5")]
    pub subscription: u32,
    /// Of a cancelled timer.
    #[prost(uint64, tag = "6")]
    pub due_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum EventKind {
    Failed = 0,
    Expired = 1,
    DeadLettered = 2,
    Cancelled = 3,
    RolledBack = 4,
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
