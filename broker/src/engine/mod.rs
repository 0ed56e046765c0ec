//! Every rule of the broker, with no socket, thread, disk or clock.
//!
//! The engine is told the time and answers with work:
//!
//! - [`intake`] checks a producer's batch once and cuts it into runs.
//! - The [`Sequencer`] settles each request against all that came before, and makes log entries.
//! - The [`Ledger`] is the state that those entries build.
//! - A [`Dispatcher`] decides which member of a group gets which message of a topic.
//! - [`pulling`] has the rules for groups that read by offsets instead.
//! - [`access`] says who a client is, and what it may do.
//! - [`members`] says who belongs to a replica set.

pub mod access;
pub mod attendance;
pub mod clock;
pub mod copies;
pub mod dispatcher;
mod error;
pub mod excerpt;
pub mod filter;
pub mod index;
pub mod intake;
pub mod ledger;
pub mod limits;
pub mod members;
pub mod message_type;
mod offset_set;
pub mod priority;
pub mod pulling;
mod queues;
pub mod record;
pub mod retention;
pub mod sequencer;

pub use dispatcher::Dispatcher;
pub use error::{Error, Result};
pub use ledger::Ledger;
pub use limits::Settings;
pub use offset_set::Offsets;
pub use queues::QueueKind;
pub use sequencer::Sequencer;

/// Names a group for as long as it exists. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u32);

/// Names one group's (or broadcast member's) progress on one topic. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubscriptionId(pub u32);

/// Names a subscription between two seeks or filter changes. Receipts carry it, so a seek voids
/// them. It derives from the time, so that a receipt means nothing to another data folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Generation(pub u64);

impl Generation {
    /// About when it began.
    pub fn time(self) -> apogee_storage::Timestamp {
        apogee_storage::Timestamp(self.0 >> 16)
    }
}

/// The hash of an order key. Two keys that collide are merely kept in order together.
pub type OrderKey = std::num::NonZeroU64;

/// Appends `offsets` to ascending `ranges`, extending the last one where they touch.
pub fn push_range(ranges: &mut Vec<std::ops::Range<u64>>, offsets: std::ops::Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == offsets.start => last.end = offsets.end,
        _ => ranges.push(offsets),
    }
}
