//! Records that come with sends: their repeats, timers and transactions.

use prost::Message;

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

/// Sets a topic's timer state. See [`crate::engine::ledger::TimerState`].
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
    /// As [`super::pack`] writes ranges.
    #[prost(uint64, repeated, tag = "1")]
    pub numbers: Vec<u64>,
}
