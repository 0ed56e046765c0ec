//! Records of what exists: users, topics, groups and subscriptions.

use apogee_proto::v1;
use prost::Message;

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
    /// This and the next three are those of [`crate::engine::retention::Retention`]. 0 means the broker's.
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
