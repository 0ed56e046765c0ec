//! How many bytes a topic holds, so that a quota costs a send one comparison.
//!
//! A queue's weight is that of its runs from the low mark on. A low mark lies between two runs, and
//! the record that moves it says what remains.

use std::collections::BTreeMap;

use apogee_storage::{QueueId, Run, Timestamp, TopicId};

use super::{Ledger, Topic, add};
use crate::engine::{
    QueueKind,
    record::{Change, QueueBounds, Record, Tally, Weight},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    /// Only queues that hold a message now.
    queues: BTreeMap<QueueId, Weight>,
    /// Of the queues that groups read.
    queued_bytes: u64,
    /// Timers and halves leave in any order, so each takes an equal share of these with it.
    timer_bytes: u64,
    half_bytes: u64,
    /// How many messages a hard limit dropped before every group had finished them.
    pub dropped: u64,
}

fn share(bytes: u64, part: u64, whole: u64) -> u64 {
    if part < whole {
        (u128::from(bytes) * u128::from(part) / u128::from(whole)) as u64
    } else {
        bytes
    }
}

impl Weights {
    /// The messages in the topic's queues, its pending timers and its open transactions.
    pub fn stored_bytes(&self) -> u64 {
        self.queued_bytes.saturating_add(self.held_bytes())
    }

    pub fn held_bytes(&self) -> u64 {
        self.timer_bytes.saturating_add(self.half_bytes)
    }

    pub fn of(&self, queue: QueueId) -> Option<Weight> {
        self.queues.get(&queue).copied()
    }

    /// The queues that hold a message, ascending.
    pub fn queues(&self) -> impl Iterator<Item = (QueueId, Weight)> {
        self.queues.iter().map(|(&queue, &weight)| (queue, weight))
    }

    pub(super) fn add(&mut self, run: &Run, time: Timestamp) {
        let (bytes, first) =
            (run.bytes.len() as u64, Weight { oldest_ms: time.0, ..Weight::default() });
        add(&mut self.queues.entry(run.queue).or_insert(first).bytes, bytes);
        match QueueKind::of(run.queue) {
            QueueKind::Plain(_) | QueueKind::Redriven(_) => add(&mut self.queued_bytes, bytes),
            QueueKind::Timers(_) => add(&mut self.timer_bytes, bytes),
            QueueKind::Halves(_) => add(&mut self.half_bytes, bytes),
            QueueKind::Journal => {}
        }
    }

    pub(super) fn set(&mut self, bounds: &QueueBounds) {
        let queue = QueueId(bounds.queue);
        let unknown = Weight { unweighed_end: bounds.end, ..Weight::default() };
        let new = (bounds.low < bounds.end).then(|| bounds.weight.unwrap_or(unknown));
        let old = match new {
            Some(weight) => self.queues.insert(queue, weight),
            None => self.queues.remove(&queue),
        };
        if QueueKind::of(queue).is_read() {
            let [old, new] = [old, new].map(|weight| weight.map_or(0, |weight| weight.bytes));
            self.queued_bytes = self.queued_bytes.saturating_sub(old).saturating_add(new);
        }
    }

    pub(super) fn keep_timers(&mut self, pending: u64, before: u64) {
        self.timer_bytes = share(self.timer_bytes, pending, before);
    }

    pub(super) fn keep_halves(&mut self, open: u64, before: u64) {
        self.half_bytes = share(self.half_bytes, open, before);
    }

    pub(super) fn count(&mut self, tally: &Tally) {
        add(&mut self.dropped, tally.dropped);
        add(&mut self.timer_bytes, tally.timer_bytes);
        add(&mut self.half_bytes, tally.half_bytes);
    }

    /// What a checkpoint needs besides the weight of each queue.
    pub(super) fn tally(&self, topic: u32) -> Option<Tally> {
        let Self { dropped, timer_bytes, half_bytes, .. } = *self;
        let tally = Tally { topic, subscription: 0, dropped, timer_bytes, half_bytes };
        (dropped > 0 || self.held_bytes() > 0).then_some(tally)
    }
}

impl Ledger {
    /// A snapshot whose queues are weighed from the index once a broker runs on it.
    pub fn snapshot_without_weights(&self) -> Record {
        let mut state = self.snapshot();
        for item in &mut state.changes {
            if let Some(Change::Bounds(bounds)) = &mut item.change {
                bounds.weight = None;
            }
        }
        state
    }

    /// The topics from `first` on, by id, for a caller that visits them a few at a time.
    pub fn topics_from(&self, first: TopicId) -> impl Iterator<Item = &Topic> {
        self.topics.range(first..).map(|(_, topic)| topic)
    }
}
