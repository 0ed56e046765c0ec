//! Sequences what becomes of held messages: timers, transactions and dead letters.
//!
//! Each is released as a copy, in the same entry as the record that says so. A crash therefore
//! keeps both or neither. The caller reads the originals and makes the copies beforehand; a method
//! returns false if the ledger has moved since, and the caller then starts over.

use std::ops::Range;

use apogee_storage::{MessageNumber, Posting, Run, TopicId};

use super::Sequencer;
use crate::engine::{
    Error, Result,
    clock::later,
    copies::Copies,
    ledger::TimerState,
    push_range,
    record::{self, Change, Event, EventKind},
};

impl Sequencer {
    /// Fires a topic's timers from `from` up to `next`. `copies` are those that were not cancelled.
    pub fn fire(&mut self, topic: TopicId, from: Posting, next: Posting, copies: Vec<Run>) -> bool {
        let timers = self.ahead.topic(topic).map(|topic| topic.timers);
        let Some(timers) = timers.filter(|timers| timers.next == from) else { return false };
        assert!(next.key < self.time.0, "a timer never fires early");
        let fired: u64 = copies.iter().map(|run| u64::from(run.count)).sum();
        self.log(
            topic,
            copies,
            [TimerState { next, pending: timers.pending - fired }.record(topic)],
        );
        true
    }

    /// Cancels a timer that the caller knows is not yet cancelled. False if it has fired.
    pub fn cancel(&mut self, topic: TopicId, timer: Posting) -> bool {
        let timers = self.ahead.topic(topic).map(|topic| topic.timers);
        let Some(timers) = timers.filter(|timers| timers.next <= timer) else { return false };
        let mut journal = Copies::default();
        journal.event(Event {
            kind: EventKind::Cancelled.into(),
            queue: timer.queue.0,
            offset: timer.offset,
            due_ms: timer.key,
            ..Default::default()
        });
        let timers = TimerState { pending: timers.pending - 1, ..timers };
        self.log(topic, journal.into_runs(), [timers.record(topic)]);
        true
    }

    /// Closes transactions of `topic`, ascending. `runs` are the copies of those that commit and the
    /// events of those that roll back. False if any of them is no longer open.
    pub fn decide(
        &mut self,
        topic: TopicId,
        transactions: &[MessageNumber],
        runs: Vec<Run>,
    ) -> bool {
        if !transactions.iter().all(|number| self.ahead.transactions().contains_key(number)) {
            return false;
        }
        let mut numbers = Vec::new();
        transactions.iter().for_each(|number| push_range(&mut numbers, number.0..number.0 + 1));
        self.log(
            topic,
            runs,
            [Change::Decided(record::Decided { numbers: record::pack(numbers) })],
        );
        true
    }

    /// Counts a check of a transaction and returns its count, if the transaction is due one.
    pub fn check(&mut self, number: MessageNumber) -> Option<u32> {
        let transaction = self.ahead.transactions().get(&number);
        let mut transaction =
            transaction.filter(|open| open.wants_check(&self.settings, self.time))?.clone();
        transaction.checks += 1;
        transaction.check_at = later(self.time, self.settings.check_interval);
        self.control([transaction.record(number)]);
        Some(transaction.checks)
    }

    /// Starts a transaction's checks over.
    pub fn recheck(&mut self, number: MessageNumber) -> Result<()> {
        let mut transaction =
            self.ahead.transactions().get(&number).ok_or(Error::NoTransaction(number))?.clone();
        (transaction.checks, transaction.check_at) = (0, self.time);
        self.control([transaction.record(number)]);
        Ok(())
    }

    /// Clears `offsets` from the dead-letter topic `letters`. If they are redriven, `copies` names
    /// their own topic and holds them.
    pub fn clear_letters(
        &mut self,
        letters: TopicId,
        offsets: Vec<Range<u64>>,
        copies: Option<(TopicId, Vec<Run>)>,
    ) {
        let (target, runs) = copies.unwrap_or((letters, Vec::new()));
        let cleared = record::Cleared { topic: letters.0, offsets: record::pack(offsets) };
        self.log(target, runs, [Change::Cleared(cleared)]);
    }
}
