//! RocketMQ's own clients, unchanged, against the real broker.

pub mod java;
mod mqadmin;
mod remoting;
mod sdks;
pub mod wire;
