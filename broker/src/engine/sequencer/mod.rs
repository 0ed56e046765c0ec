//! Puts requests in one order, and turns those that it accepts into log entries.
//!
//! The sequencer keeps a ledger of its own that is *ahead*: it applies each entry as it makes it.
//! Duplicates, decisions and names are settled against that ledger, so an entry that reaches the log
//! always applies. Nothing that it knows may be shown to a client until the entry is committed.

mod catalog;
mod held;
mod pulling;
mod room;
mod sends;
mod users;

use std::sync::Arc;

use apogee_storage::{Entry, LogId, LogIndex, MessageNumber, Payload, Run, Timestamp, TopicId};
use prost::Message as _;

use super::{
    Generation, Ledger, Result, Settings,
    copies::Copies,
    ledger::Touched,
    limits::DEAD_LETTER_PREFIX,
    members::Membership,
    record::{Change, Event, PartStart, Record},
};

/// A lone broker is the one voter of its own replica set.
const NODE: u64 = 1;

#[derive(Debug)]
pub struct Sequencer {
    settings: Arc<Settings>,
    ahead: Ledger,
    term: u64,
    next_index: u64,
    time: Timestamp,
    entries: Vec<Entry>,
    /// Spreads batches that may go to any queue.
    rotation: foldhash::HashMap<TopicId, u32>,
    shortage: room::Shortage,
}

/// What a dispatcher wants logged, as one entry.
#[derive(Debug, Default)]
pub struct Proposal {
    pub changes: Vec<Change>,
    pub events: Vec<Event>,
}

impl Sequencer {
    /// Begins a new term on `ledger`, which has every entry up to `last` applied.
    pub fn new(
        settings: Arc<Settings>,
        ledger: Ledger,
        last: Option<LogId>,
        now: Timestamp,
    ) -> Self {
        let mut sequencer = Self {
            term: last.map_or(0, |last| last.term),
            next_index: last.map_or(0, |last| last.index.0 + 1),
            ..Self::resume(settings, ledger, now)
        };
        if last.is_none() {
            let membership =
                Membership { voters: vec![NODE], ..Default::default() }.encode_to_vec();
            sequencer.push(Payload::Membership(membership.into()), Record::default());
        }
        sequencer.term += 1;
        sequencer.push(Payload::Blank, Record::default());
        sequencer
    }

    /// Goes on from `ledger` in a term that consensus has begun. Its entries are merely counted, from
    /// one, and get their ids from consensus.
    pub fn resume(settings: Arc<Settings>, ledger: Ledger, now: Timestamp) -> Self {
        Self {
            settings,
            time: ledger.time().max(now),
            ahead: ledger,
            term: 0,
            next_index: 1,
            entries: Vec::new(),
            rotation: Default::default(),
            shortage: Default::default(),
        }
    }

    /// The ledger as it will be once every entry made so far is applied.
    pub fn ledger(&self) -> &Ledger {
        &self.ahead
    }

    pub fn last_index(&self) -> LogIndex {
        LogIndex(self.next_index - 1)
    }

    /// No later entry will carry an earlier time.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.time = self.time.max(now);
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The entries made since the last call, to be appended in this order.
    pub fn take_entries(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.entries)
    }

    /// Logs a dispatcher's progress. `letters` go to the group's dead letters in the same entry, so
    /// that a crash can neither lose one nor store it twice.
    pub fn advance(
        &mut self,
        generation: Generation,
        proposal: Proposal,
        letters: Vec<Run>,
    ) -> Result<()> {
        let subscription = self.ahead.generation(generation)?;
        let topic = subscription.topic;
        let mut journal = Copies::default();
        proposal.events.into_iter().for_each(|event| journal.event(event));
        if letters.is_empty() {
            self.log(topic, journal.into_runs(), proposal.changes);
            return Ok(());
        }
        let name = format!("{DEAD_LETTER_PREFIX}{}", self.ahead.group_of(subscription).name);
        let dead_letters = match self.ahead.find_topic(&name) {
            Some(topic) => topic.id(),
            None => self.add_topic(&name, 1),
        };
        // The events come first: they count only once the message is finished.
        self.log(topic, journal.into_runs(), []);
        self.log(dead_letters, letters, proposal.changes);
        Ok(())
    }

    /// Gives `runs`, which are ascending by queue, their offsets and numbers.
    fn stamp(&self, topic: TopicId, runs: &mut [Run]) -> Vec<PartStart> {
        let topic = self.ahead.topic(topic).expect("the caller found it");
        let mut number = self.ahead.counters().next_number;
        let parts = runs.chunk_by_mut(|one, next| one.queue == next.queue).map(|part| {
            let queue = part[0].queue;
            let mut offset = topic.bounds(queue).end;
            let start = PartStart { queue: queue.0, offset, number };
            for run in part {
                (run.offset, run.number) = (offset, MessageNumber(number));
                offset += u64::from(run.count);
                number += u64::from(run.count);
            }
            start
        });
        parts.collect()
    }

    /// Logs `runs` and `changes` as one entry, if there are any.
    fn log(
        &mut self,
        topic: TopicId,
        mut runs: Vec<Run>,
        changes: impl IntoIterator<Item = Change>,
    ) {
        if runs.is_empty() {
            return self.control(changes);
        }
        self.stamp(topic, &mut runs);
        self.log_stamped(topic, runs, changes.into_iter().collect());
    }

    fn log_stamped(&mut self, topic: TopicId, runs: Vec<Run>, record: Record) {
        self.push(Payload::Runs { topic, note: record.encode_to_vec().into(), runs }, record);
    }

    fn control(&mut self, changes: impl IntoIterator<Item = Change>) {
        let record: Record = changes.into_iter().collect();
        if !record.changes.is_empty() {
            self.push(Payload::Control(record.encode_to_vec().into()), record);
        }
    }

    fn push(&mut self, payload: Payload, record: Record) {
        let id = LogId { term: self.term, leader: NODE, index: LogIndex(self.next_index) };
        let entry = Entry { id, time: self.time, payload };
        let applied = self.ahead.apply_decoded(&entry, record, &mut Touched::default());
        applied.expect("the sequencer makes only entries that apply");
        self.next_index += 1;
        self.entries.push(entry);
    }
}
