//! The gRPC protocol of the Apogee message broker.
//!
//! [`v1`] is generated from the `.proto` files. Fields of type `Batch` appear there as raw bytes,
//! which [`batch`] writes and walks, and [`MessageView`] reads, all without allocating.

pub mod batch;
mod codec;
mod error;
pub mod socket;
mod view;
pub mod wire;

pub use view::{Malformed, MessageView};

/// The package `apogee.v1`.
#[allow(clippy::large_enum_variant, clippy::doc_markdown)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/apogee.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/servers/apogee.v1.rs"));
}

/// The package `apache.rocketmq.v2`, which RocketMQ 5's SDKs speak, as far as the broker serves it.
#[allow(clippy::large_enum_variant, clippy::doc_markdown)]
pub mod rocketmq {
    include!(concat!(env!("OUT_DIR"), "/apache.rocketmq.v2.rs"));
}

impl std::fmt::Debug for v1::Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Secret").finish_non_exhaustive()
    }
}

/// The most messages in a batch, and the most items in any list of a request.
pub const ITEMS_MAX: usize = 100_000;

/// The encoded `FileDescriptorSet` of [`v1`], for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The id of a message: the producer's own if it gave one, else the message's number in decimal.
pub fn message_id(own: &str, number: u64) -> std::borrow::Cow<'_, str> {
    if own.is_empty() { number.to_string().into() } else { own.into() }
}
