//! When a message is deleted.
//!
//! Deleting is moving a queue's low mark, which is a logged change; each node's cleaner then frees
//! what lies below the marks. A mark never moves back, so what is dead stays dead.
//!
//! | Queue | Its mark passes a message | Stays below the mark |
//! |---|---|---|
//! | Plain | That every group has finished, once it is old or room is short; or by a hard limit | Nothing |
//! | Redriven | That its subscription has finished, likewise | Nothing |
//! | Timers | Once it is old or room is short | A timer whose time has not come |
//! | Halves | Likewise, and never after the journal's | An open transaction |
//! | Journal | Likewise | The cancellation of a timer that stays |

use apogee_proto::v1;

use super::record::TopicSpec;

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
