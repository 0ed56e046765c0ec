//! The rules for groups that read by offsets, as RocketMQ's classic clients do.
//!
//! Such members share out the queues among themselves, so they have no dispatcher. They have a
//! [`roster`], queue [`locks`], committed [`offsets`] and [`retry`] copies instead.

pub mod locks;
pub mod offsets;
pub mod retry;
pub mod roster;
#[cfg(test)]
mod tests;
