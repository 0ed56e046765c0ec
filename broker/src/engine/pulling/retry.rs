//! Retries for groups that read by offsets.
//!
//! Such a group cannot leave one message unfinished and go on. So its member *sends the message
//! back*, and commits past it: a delayed copy goes to the group's retry topic, which the group reads
//! like any other. Each copy carries its own count, and the last goes to the group's dead letters.

use apogee_proto::v1::{
    self, DeadReason,
    message::{Delay, Expiry},
};
use apogee_storage::{QueueId, Run};
use prost::Message as _;

use crate::engine::{
    QueueKind, Settings, copies::Copies, index, limits::RETRY_PREFIX, record::GroupSpec,
};

/// The delay level of a first retry. Each later one waits a level longer.
const FIRST_LEVEL: u32 = 3;

/// What a member asks for a message that it could not handle.
#[derive(Clone, Debug)]
pub struct SendBack {
    pub group: String,
    pub wish: Wish,
    /// In place of the group's own limit.
    pub retries_max: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    BackOff,
    Level(u32),
    Reject,
}

/// The copy of a message that was sent back.
#[derive(Debug)]
pub enum Fate {
    Retry { runs: Vec<Run>, delay_ms: u64 },
    Dead { runs: Vec<Run> },
}

impl SendBack {
    /// Whether a message may not have its `nth` retry.
    pub fn is_spent(&self, group: &GroupSpec, nth: u32) -> bool {
        self.retries_max.or(group.max_attempts.checked_sub(1)).is_some_and(|limit| nth > limit)
    }

    /// Makes the next copy of `stored`, whose `message` keeps its id and its first origin.
    pub fn fate(&self, stored: v1::StoredMessage, group: &GroupSpec, settings: &Settings) -> Fate {
        let mut message = stored.message.unwrap_or_default();
        let is_retry = stored.topic.strip_prefix(RETRY_PREFIX) == Some(&self.group);
        let origin = message.origin.take().filter(|_| is_retry).unwrap_or_else(|| v1::Origin {
            topic: (message.properties.get(FIRST_TOPIC).filter(|_| is_retry))
                .map_or(stored.topic, |first| crate::engine::limits::abridged(first)),
            queue: stored.queue,
            offset: stored.offset,
            stored_at_ms: stored.stored_at_ms,
            group: self.group.clone(),
            ..Default::default()
        });
        if let Some(Expiry::TtlMs(ttl_ms @ 1..)) = message.expiry {
            message.expiry = Some(Expiry::ExpireAtMs(origin.stored_at_ms.saturating_add(ttl_ms)));
        }
        let level = match self.wish {
            Wish::Level(level) => level,
            Wish::BackOff | Wish::Reject => FIRST_LEVEL.saturating_add(message.retries),
        };
        message.id = stored.id;
        message.retries = message.retries.saturating_add(1);
        let reason = match self.wish {
            _ if self.is_spent(group, message.retries) => DeadReason::Attempts,
            Wish::Reject => DeadReason::Rejected,
            Wish::BackOff | Wish::Level(_) => DeadReason::Unspecified,
        };
        message.origin =
            Some(v1::Origin { attempts: message.retries, reason: reason.into(), ..origin });
        if reason != DeadReason::Unspecified {
            return Fate::Dead { runs: runs_of(QueueId(0), &message) };
        }
        let levels = &settings.delay_levels;
        let delay = levels.get(level.saturating_sub(1) as usize).or(levels.last());
        let delay_ms = delay.map_or(0, |delay| delay.as_millis() as u64);
        message.delay = Some(Delay::DelayMs(delay_ms));
        Fate::Retry { runs: runs_of(QueueKind::Timers(0).id(), &message), delay_ms }
    }
}

/// The property in which a client that makes its own retry copy names the message's topic.
pub const FIRST_TOPIC: &str = "RETRY_TOPIC";

/// Makes a dead letter's encoding, when appended to it, that of a message with no retries yet.
pub const FRESH_COUNT: &[u8] = &[0x88, 0x01, 0];

fn runs_of(queue: QueueId, message: &v1::Message) -> Vec<Run> {
    let mut copies = Copies::default();
    copies.push(queue, &[&message.encode_to_vec()], index::INDEXED);
    copies.into_runs()
}
