//! End-to-end tests: the real `apogee` binary, driven by real clients.
//!
//! They form one test binary, so that the SDK and its dependencies are linked once.

mod bench;
mod cli;
mod grpcurl;
pub mod harness;
mod sdk_pool;
mod sdk_read;
mod sdk_send;
mod sdk_subscribe;
mod sdk_support;
mod sdk_transactions;
