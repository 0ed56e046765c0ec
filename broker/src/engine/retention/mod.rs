//! When a message is deleted.
//!
//! Deleting is moving a queue's low mark, which is a logged change; each node's cleaner then frees
//! what lies below the marks. A mark never moves back, so what is dead stays dead.
//!
//! | Queue | Its mark passes a message | Stays below the mark |
//! |---|---|---|
//! | Plain | That every group has finished, once it is old or room is short; or by a hard limit | Nothing |
//! | Redriven | That its subscription has finished or left, likewise | Nothing |
//! | Timers | Once it is old or room is short | A timer whose time has not come |
//! | Halves | Likewise, together with the journal's | An open transaction |
//! | Journal | Likewise | The cancellation of a timer that stays |

mod review;
#[cfg(test)]
mod tests;

use apogee_proto::v1;
use apogee_storage::{Claim, Pins, Posting, QueueId, TopicId};
pub use review::{Mark, Marks, Pressure, Review};

use super::{
    Ledger, QueueKind, index,
    ledger::{Subscription, Topic},
    limits::DEAD_LETTER_PREFIX,
    record::TopicSpec,
};

/// A limit that never applies.
pub const UNLIMITED: u64 = u64::MAX;

/// What holds for a topic, or as the broker's default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    /// How long a message stays although every group has finished it.
    pub retention_ms: u64,
    /// Older messages are dropped, read or not.
    pub max_age_ms: u64,
    /// The oldest messages beyond this are dropped, read or not.
    pub max_bytes: u64,
    /// Sends beyond this are refused.
    pub quota_bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            retention_ms: 72 * 3_600_000,
            max_age_ms: UNLIMITED,
            max_bytes: UNLIMITED,
            quota_bytes: UNLIMITED,
        }
    }
}

impl Retention {
    /// A topic's own settings, and these for the rest.
    pub fn for_topic(self, spec: &TopicSpec) -> Self {
        let or = |own, default| if own == 0 { default } else { own };
        Self {
            retention_ms: or(spec.retention_ms, self.retention_ms),
            max_age_ms: or(spec.max_age_ms, self.max_age_ms),
            max_bytes: or(spec.max_bytes, self.max_bytes),
            quota_bytes: or(spec.quota_bytes, self.quota_bytes),
        }
    }
}

impl From<Retention> for v1::Retention {
    fn from(retention: Retention) -> Self {
        let limit = |value| Some(value).filter(|&value| value != UNLIMITED);
        Self {
            retention_ms: retention.retention_ms,
            max_age_ms: limit(retention.max_age_ms),
            max_bytes: limit(retention.max_bytes),
            quota_bytes: limit(retention.quota_bytes),
        }
    }
}

/// No timer is due later than this, and the keys of their cancellations reach no other kind.
const DUE_MS_MAX: u64 = index::DUE_END / 2 - 1;

/// The subscriptions that hold a topic's messages back. Broadcast members may never return.
pub fn groups_of<'a>(
    ledger: &'a Ledger,
    topic: &'a Topic,
) -> impl Iterator<Item = &'a Subscription> {
    ledger.subscriptions_to(topic).filter(|subscription| subscription.member.is_empty())
}

/// Nobody waits for a message of `queue` before this offset, but for those that are pinned.
pub fn finished(ledger: &Ledger, topic: &Topic, queue: QueueId) -> u64 {
    let end = topic.bounds(queue).end;
    match QueueKind::of(queue) {
        QueueKind::Plain(_) => {
            let slowest = groups_of(ledger, topic).map(|group| group.floor(queue)).min();
            if queue == QueueId(0) && topic.spec.name.starts_with(DEAD_LETTER_PREFIX) {
                let letters = topic.cleared.gaps(&(topic.bounds(queue).low..end)).next();
                return slowest.unwrap_or(letters.map_or(end, |letters| letters.start));
            }
            // A topic that nobody reads yet keeps everything for whoever will.
            slowest.unwrap_or(ledger.subscriptions_to(topic).next().map_or(0, |_| end))
        }
        QueueKind::Redriven(id) => ledger.subscription(id).map_or(end, |own| own.floor(queue)),
        QueueKind::Timers(_) | QueueKind::Halves(_) | QueueKind::Journal => end,
    }
}

/// What the cleaner must keep of a queue.
pub fn claim(ledger: &Ledger, topic: TopicId, queue: QueueId) -> Claim {
    let Some(topic) = ledger.topic(topic) else { return Claim::NOTHING };
    let (next, last) = (topic.timers.next, Posting { key: DUE_MS_MAX, ..topic.timers.next });
    let pins = match QueueKind::of(queue) {
        QueueKind::Plain(_) | QueueKind::Redriven(_) => Pins::None,
        QueueKind::Timers(_) => Pins::Filed { from: next, until_key: index::DUE_END - 1 },
        QueueKind::Halves(_) => Pins::Numbered,
        QueueKind::Journal => Pins::Filed {
            from: index::cancellation(next),
            until_key: index::cancellation(last).key,
        },
    };
    Claim { low: topic.bounds(queue).low, pins }
}
