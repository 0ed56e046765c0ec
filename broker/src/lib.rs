//! Apogee, a durable message broker.
//!
//! Data moves one way: a front end ([`grpc`], [`rocketmq`], [`remoting`]) translates a request for
//! the [`node`], which runs the rules of the [`engine`] against the clock and the disk.
//! `docs/architecture.md` has the picture.

mod codecs;
pub mod engine;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod grpc;
pub mod http;
pub mod node;
pub mod remoting;
pub mod replica;
pub mod rocketmq;
pub mod transport;
