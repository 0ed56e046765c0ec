//! A topic: its settings, the extent of its queues, and the state of its timers.

use std::collections::{BTreeMap, BTreeSet};

use apogee_storage::{Posting, QueueId, Run, Timestamp, TopicId};
use rangemap::RangeSet;

use super::{Weights, add};
use crate::engine::{
    Error, QueueKind, Result, SubscriptionId,
    priority::{self, LevelEnds},
    record::{self, TopicSpec},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topic {
    pub spec: TopicSpec,
    /// Only queues that have held a message, hidden ones included.
    pub(super) queues: BTreeMap<QueueId, Bounds>,
    pub(super) subscriptions: BTreeSet<SubscriptionId>,
    /// Only of queues that have held a message with a priority.
    pub level_ends: BTreeMap<QueueId, LevelEnds>,
    pub timers: TimerState,
    pub open_transactions: u64,
    /// Of a dead-letter topic: the letters that were redriven or purged one by one.
    pub cleared: RangeSet<u64>,
    pub weights: Weights,
}

/// A queue holds the offsets `low..end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub low: u64,
    pub end: u64,
}

impl Bounds {
    pub fn contains(self, offset: u64) -> bool {
        (self.low..self.end).contains(&offset)
    }
}

/// Timers fire in the order of their postings, so one posting says which have fired.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimerState {
    /// Every timer before this has fired or was cancelled, and no later one has fired.
    pub next: Posting,
    pub pending: u64,
}

impl Default for TimerState {
    fn default() -> Self {
        Self::from(&record::Timers::default())
    }
}

impl From<&record::Timers> for TimerState {
    fn from(timers: &record::Timers) -> Self {
        let (key, queue) = (timers.next_due_ms, QueueId(timers.next_queue));
        Self { next: Posting { key, queue, offset: timers.next_offset }, pending: timers.pending }
    }
}

impl TimerState {
    pub fn record(self, topic: TopicId) -> record::Change {
        record::Change::Timers(record::Timers {
            topic: topic.0,
            pending: self.pending,
            next_due_ms: self.next.key,
            next_queue: self.next.queue.0,
            next_offset: self.next.offset,
        })
    }
}

impl Topic {
    pub fn id(&self) -> TopicId {
        TopicId(self.spec.id)
    }

    pub fn bounds(&self, queue: QueueId) -> Bounds {
        self.queues.get(&queue).copied().unwrap_or_default()
    }

    /// Every queue that users know, whether or not it has held a message.
    pub fn plain_queues(&self) -> impl Iterator<Item = (QueueId, Bounds)> {
        (0..self.spec.queues).map(|queue| (QueueId(queue), self.bounds(QueueId(queue))))
    }

    /// The queues that have held a message, hidden ones included, ascending.
    pub fn used_queues(&self) -> impl Iterator<Item = (QueueId, Bounds)> {
        self.queues.iter().map(|(&queue, &bounds)| (queue, bounds))
    }

    /// The plain queues that have held a message, from `first` on and then those before it.
    pub fn used_queues_from(&self, first: QueueId) -> impl Iterator<Item = (QueueId, Bounds)> {
        let end = QueueId(self.spec.queues);
        let queues =
            self.queues.range(first.min(end)..end).chain(self.queues.range(..first.min(end)));
        queues.map(|(&queue, &bounds)| (queue, bounds))
    }

    /// The queues that have held a message for `subscription`, ascending.
    pub fn queues_for(
        &self,
        subscription: SubscriptionId,
    ) -> impl Iterator<Item = (QueueId, Bounds)> {
        let redriven = QueueKind::Redriven(subscription).id();
        let plain = self.queues.range(..QueueId(self.spec.queues));
        plain.chain(self.queues.get_key_value(&redriven)).map(|(&queue, &bounds)| (queue, bounds))
    }

    /// How many queues RocketMQ's clients are offered to read.
    pub fn read_queues(&self) -> u32 {
        if self.spec.read_queues == 0 { self.spec.queues } else { self.spec.read_queues }
    }

    /// How many queues take messages that may go to any.
    pub fn write_queues(&self) -> u32 {
        if self.spec.write_queues == 0 { self.spec.queues } else { self.spec.write_queues }
    }

    pub fn check_readable(&self) -> Result<()> {
        self.check_open(self.spec.unreadable, "reading")
    }

    pub fn check_writable(&self) -> Result<()> {
        self.check_open(self.spec.unwritable, "sending")
    }

    fn check_open(&self, closed: bool, action: &'static str) -> Result<()> {
        if !closed {
            return Ok(());
        }
        Err(Error::Closed {
            kind: "topic",
            name: self.spec.name.clone(),
            action,
            command: "updateTopicPerm",
        })
    }

    /// The plain queue that a user names.
    pub fn check_queue(&self, queue: u32) -> Result<QueueId> {
        if queue < self.spec.queues {
            return Ok(QueueId(queue));
        }
        Err(Error::NoQueue { topic: self.spec.name.clone(), queue, queues: self.spec.queues })
    }

    /// Where reading begins for a user who names `offset` of `queue`.
    pub fn check_offset(&self, queue: u32, offset: u64) -> Result<u64> {
        let Bounds { low, end } = self.bounds(self.check_queue(queue)?);
        if offset > end {
            Err(Error::OffsetOutOfRange { queue, offset, end })
        } else {
            Ok(offset.max(low))
        }
    }

    /// Of a dead-letter topic: the offsets that are still dead letters, from `offset` on.
    pub fn letters_from(&self, offset: u64) -> Vec<std::ops::Range<u64>> {
        let Bounds { low, end } = self.bounds(QueueId(0));
        self.cleared.gaps(&(offset.clamp(low, end)..end)).collect()
    }

    pub fn is_letter(&self, offset: u64) -> bool {
        let Bounds { low, end } = self.bounds(QueueId(0));
        (low..end).contains(&offset) && !self.cleared.contains(&offset)
    }

    pub fn letter_count(&self) -> u64 {
        self.letters_from(0).iter().map(|offsets| offsets.end - offsets.start).sum()
    }

    /// Adds `run` to its queue. False if it does not begin at the queue's end.
    pub(super) fn extend(&mut self, run: &Run, time: Timestamp) -> bool {
        self.weights.add(run, time);
        for level in priority::levels_in(run).filter(|_| !QueueKind::of(run.queue).is_held()) {
            self.level_ends.entry(run.queue).or_default()[level] = run.offsets().end;
        }
        let bounds = self.queues.entry(run.queue).or_default();
        if let QueueKind::Timers(_) = QueueKind::of(run.queue) {
            add(&mut self.timers.pending, run.count.into());
        }
        std::mem::replace(&mut bounds.end, run.offsets().end) == run.offset
    }

    pub(super) fn set_timers(&mut self, timers: TimerState) {
        self.weights.keep_timers(timers.pending, self.timers.pending);
        self.timers = timers;
    }

    pub(super) fn close_transaction(&mut self) {
        self.weights.keep_halves(self.open_transactions - 1, self.open_transactions);
        self.open_transactions -= 1;
    }

    pub(super) fn set_bounds(&mut self, bounds: &record::QueueBounds) {
        let (queue, low, end) = (QueueId(bounds.queue), bounds.low, bounds.end);
        self.weights.set(bounds);
        self.queues.insert(queue, Bounds { low, end });
        if queue == QueueId(0) && low > 0 {
            self.cleared.remove(0..low);
        }
    }
}
