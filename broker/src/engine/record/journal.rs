//! The events in a topic's journal queue. They answer searches, and change no ledger.

use prost::{Enumeration, Message};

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
