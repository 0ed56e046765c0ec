//! Replica sets of real processes, under faults.

mod admission;
mod catching_up;
mod clients;
mod failover;
mod members;
mod mixed;
pub mod network;
mod partitions;
pub mod rig;
pub mod traffic;
