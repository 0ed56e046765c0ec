//! Records of what queues hold.

use prost::Message;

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

/// Adds to the counts of a topic, or of one subscription to it. See [`crate::engine::ledger::Weights`].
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
