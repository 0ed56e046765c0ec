//! Records of how far groups have come.

use apogee_proto::v1;
use prost::Message;

/// A change to one subscription's progress in one queue. See [`crate::engine::ledger::Progress`].
#[derive(Clone, PartialEq, Message)]
pub struct Advanced {
    #[prost(fixed64, tag = "1")]
    pub generation: u64,
    #[prost(uint32, tag = "2")]
    pub queue: u32,
    /// As [`super::pack`] writes ranges.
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

/// Replaces a subscription's progress in some queues with plain offsets.
#[derive(Clone, PartialEq, Message)]
pub struct Committed {
    #[prost(fixed64, tag = "1")]
    pub generation: u64,
    #[prost(message, repeated, tag = "2")]
    pub cursors: Vec<v1::Cursor>,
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

/// Marks letters of a dead-letter topic as redriven or purged.
#[derive(Clone, PartialEq, Message)]
pub struct Cleared {
    #[prost(uint32, tag = "1")]
    pub topic: u32,
    /// As [`super::pack`] writes ranges.
    #[prost(uint64, repeated, tag = "2")]
    pub offsets: Vec<u64>,
}
