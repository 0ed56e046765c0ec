//! Numbers that mean different things have different types.
//!
//! Queue offsets are plain `u64`, and positions in files never leave this crate.

use std::fmt;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

number! {
    /// A topic, for as long as it exists.
    TopicId(u32)
}
number! {
    /// A queue within a topic. Any value will do.
    QueueId(u32)
}
number! {
    /// An entry's place in the log, counted from zero without gaps.
    LogIndex(u64)
}
number! {
    /// A message's name in the whole log. Numbers ascend, with jumps.
    MessageNumber(u64)
}
number! {
    /// Milliseconds since the Unix epoch.
    Timestamp(u64)
}

/// Names an entry as Raft does: by who wrote it and where.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogId {
    pub term: u64,
    pub leader: u64,
    pub index: LogIndex,
}
