//! Replica sets of real processes, under faults.

mod admission;
mod catching_up;
mod clients;
mod failover;
pub mod members;
pub mod network;
mod partitions;
pub mod rig;
pub mod traffic;
