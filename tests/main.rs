//! End-to-end tests: the real `apogee` binary, driven by real clients.
//!
//! They form one test binary, so that the SDK and its dependencies are linked once.

mod bad_input;
mod bench;
mod cli;
mod clock_steps;
mod crashes;
mod disk_faults;
mod filters;
mod format_1;
mod groups;
mod grpcurl;
pub mod harness;
mod leases;
mod limits;
mod load;
mod monitoring;
mod order;
mod priorities;
mod pull;
mod remoting;
pub mod remoting_wire;
mod replication;
mod restarts;
mod retention;
mod retries;
mod rocketmq;
mod sdk_pool;
mod sdk_read;
mod sdk_send;
mod sdk_subscribe;
mod sdk_support;
mod sdk_transactions;
mod search;
mod security;
mod soak;
mod timers;
mod transactions;
pub mod wire;
