//! Priority levels. A message with a priority lies in its queue like any other, under an ordinary
//! offset, so no reader, count or low mark can miss it. It is also filed in the index under its
//! level, which is how a dispatcher finds it behind a backlog.

use apogee_proto::MessageView;
use apogee_storage::{QueueId, Run};

/// Level 0 is that of ordinary messages, for which nothing is filed or remembered.
pub const LEVELS: usize = 10;

/// A run has the trait `LEVEL_0_TRAIT << level` for each level above 0 among its messages.
const LEVEL_0_TRAIT: u16 = super::index::EXPIRING;

/// Where the cancellation of a timer due in 70 million years would be filed.
const KEYS_START: u64 = 3 << 61;

/// For each level of one queue, an offset past its last message. That of level 0 stays 0.
pub type LevelEnds = [u64; LEVELS];

#[inline]
pub fn level(message: &MessageView<'_>) -> usize {
    (message.priority.unwrap_or(0) as usize).min(LEVELS - 1)
}

#[inline]
pub fn run_trait(level: usize) -> u16 {
    if level == 0 { 0 } else { LEVEL_0_TRAIT << level }
}

/// The levels above 0 that have a message in `run`.
pub fn levels_in(run: &Run) -> impl Iterator<Item = usize> {
    (1..LEVELS).filter(|&level| run.traits & run_trait(level) != 0)
}

/// The key under which a queue's messages of one level are filed.
pub fn posting_key(queue: QueueId, level: usize) -> u64 {
    KEYS_START | u64::from(queue.0) << 4 | level as u64
}
