//! The ledger as a checkpoint holds it: the changes that build it from nothing.

use apogee_storage::{Entry, MessageNumber, Replay};

use super::{Ledger, OpenTransaction, Touched, decode};
use crate::engine::record::{self, Change, Record};

impl Ledger {
    pub fn snapshot(&self) -> Record {
        let mut changes = Vec::new();
        for (&id, topic) in &self.topics {
            changes.push(Change::Topic(topic.spec.clone()));
            changes.extend(topic.used_queues().map(|(queue, bounds)| {
                Change::Bounds(record::QueueBounds {
                    topic: id.0,
                    queue: queue.0,
                    low: bounds.low,
                    end: bounds.end,
                    weight: topic.weights.of(queue),
                })
            }));
            changes.extend(topic.level_ends.iter().map(|(queue, ends)| {
                Change::Levels(record::Levels { topic: id.0, queue: queue.0, ends: ends.into() })
            }));
            if topic.timers != Default::default() {
                changes.push(topic.timers.record(id));
            }
            changes.extend(topic.weights.tally(id.0).map(Change::Tally));
            if !topic.cleared.is_empty() {
                let offsets = record::pack(topic.cleared.iter().cloned());
                changes.push(Change::Cleared(record::Cleared { topic: id.0, offsets }));
            }
        }
        changes.extend(self.groups.values().cloned().map(Change::Group));
        self.subscriptions.values().for_each(|subscription| subscription.snapshot(&mut changes));
        changes.extend(
            self.transactions.iter().map(|(&number, transaction)| transaction.record(number)),
        );
        changes.extend(self.producers.snapshot().map(Change::Sent));
        changes.extend(self.seen.snapshot().map(Change::Seen));
        changes.extend(self.members.clone().map(Change::Members));
        changes.extend(self.users.values().map(|user| Change::User((**user).clone())));
        changes.push(Change::Counters(self.counters));
        changes.into_iter().collect()
    }
}

impl OpenTransaction {
    pub fn record(&self, number: MessageNumber) -> Change {
        Change::Opened(record::Opened {
            topic: self.topic.0,
            start: record::PartStart { queue: self.queue.0, offset: self.offset, number: number.0 },
            count: 1,
            producer_group: self.producer_group.to_string(),
            user: self.user.to_string(),
            checks: self.checks,
            check_at_ms: self.check_at.0,
        })
    }
}

impl Replay for Ledger {
    fn restore(&mut self, state: &[u8]) -> Result<(), String> {
        *self = Self::default();
        let restored =
            decode(state).and_then(|record| self.change_all(record, &mut Touched::default()));
        restored.map_err(|mismatch| mismatch.to_string())
    }

    fn apply(&mut self, entry: &Entry) -> Result<(), String> {
        Ledger::apply(self, entry, &mut Touched::default()).map_err(|mismatch| mismatch.to_string())
    }
}
