//! RocketMQ's own clients, unchanged, against the real broker.

pub mod java;
mod mqadmin;
mod sdks;
pub mod wire;
