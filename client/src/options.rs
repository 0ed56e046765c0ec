//! What every kind of reader can choose: which messages, and from where.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::proto::{self, filter::Kind, start::At};

/// Which messages a reader wants. The default matches all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter(pub(crate) Option<proto::Filter>);

impl Filter {
    /// Messages with one of these tags: `"paid || sent"`, or `"*"` for all.
    pub fn tags(tags: impl Into<String>) -> Self {
        Self::of(Kind::Tags(tags.into()))
    }

    /// Dotted tags, where `*` is one word and `#` is any number: `"order.*.paid || audit.#"`.
    pub fn tag_pattern(pattern: impl Into<String>) -> Self {
        Self::of(Kind::TagPattern(pattern.into()))
    }

    /// SQL92 over `TAGS` and the properties: `"region = 'eu' AND qty > 10"`.
    pub fn sql(expression: impl Into<String>) -> Self {
        Self::of(Kind::Sql(expression.into()))
    }

    fn of(kind: Kind) -> Self {
        proto::Filter { kind: Some(kind) }.into()
    }
}

impl From<proto::Filter> for Filter {
    fn from(filter: proto::Filter) -> Self {
        Self(filter.kind.is_some().then_some(filter))
    }
}

/// A place in each queue of a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// The oldest message.
    #[default]
    Earliest,
    /// The next message to be stored.
    Latest,
    /// The first message stored at or after this time.
    Time(SystemTime),
    /// This offset.
    Offset(u64),
}

impl From<Start> for proto::Start {
    fn from(start: Start) -> Self {
        let at = match start {
            Start::Earliest => At::Earliest(true),
            Start::Latest => At::Latest(true),
            Start::Time(time) => {
                // Rounded down as the broker's stamps are, so that no later message is missed.
                let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
                At::TimeMs(since_epoch.as_millis().try_into().unwrap_or(u64::MAX))
            }
            Start::Offset(offset) => At::Offset(offset),
        };
        Self { at: Some(at) }
    }
}

/// Rounded up, so that nothing happens early and a short time never becomes the protocol's "unset".
pub(crate) fn to_ms(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

pub(crate) fn to_epoch_ms(time: SystemTime) -> u64 {
    to_ms(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}
