//! RocketMQ's own clients, unchanged, against the real broker.

mod java;
mod mqadmin;
mod sdks;
mod wire;
