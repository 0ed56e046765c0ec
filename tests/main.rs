//! End-to-end tests: the real `apogee` binary, driven by real clients.
//!
//! They form one test binary, so that the SDK and its dependencies are linked once.

mod cli;
mod damage;
mod faults;
mod format_1;
pub mod harness;
mod histories;
mod load;
mod monitoring;
mod native;
mod overload;
pub mod remoting_wire;
mod replication;
mod retention;
mod rocketmq;
mod sdk;
mod sdk_support;
mod security;
mod soak;
pub mod wire;
