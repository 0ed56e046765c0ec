//! The ledger of a log that has lost entries.
//!
//! Where the truth cannot be known, a message is delivered again rather than never, and no offset
//! or id that may have been in use is given out a second time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use apogee_proto::v1::Order;
use apogee_storage::{Entry, MessageNumber, Payload, QueueId, Replay, Run, TopicId};

use super::{Bounds, Delta, Ledger, Subscription, Touched, add, check_ranges, decode};
use crate::engine::{
    Generation, GroupId, QueueKind, SubscriptionId, index,
    record::{self, Change, TopicSpec},
};

#[derive(Debug, Default)]
pub struct Mender {
    pub ledger: Ledger,
    /// Topics whose creation is lost, and which have a made-up name.
    pub nameless: BTreeSet<TopicId>,
    /// Subscriptions whose later progress was left out.
    pub rewound: BTreeSet<SubscriptionId>,
    /// How many changes named something that is lost.
    pub dropped_changes: u64,
    /// Whether entries are lost that no checkpoint includes.
    pub has_missed: bool,
    /// Topics with order keys.
    keyed: BTreeSet<TopicId>,
}

impl Mender {
    pub fn restore(&mut self, state: &[u8]) -> Result<(), String> {
        self.ledger.restore(state).inspect_err(|_| self.ledger = Ledger::default())
    }

    /// Takes each entry that is left. Only those that are new change the ledger.
    pub fn see(&mut self, entry: &Entry, is_new: bool) {
        if let Payload::Runs { topic, runs, .. } = &entry.payload
            && !self.keyed.contains(topic)
            && runs.iter().any(has_order_keys)
        {
            self.keyed.insert(*topic);
        }
        let record = match &entry.payload {
            _ if !is_new => return,
            Payload::Blank | Payload::Membership(_) => return self.apply(entry),
            Payload::Control(record) => record,
            Payload::Runs { topic, note, runs } => {
                runs.iter().for_each(|run| self.extend(entry, *topic, run));
                note
            }
        };
        self.ledger.counters.time_ms = entry.time.0;
        for item in decode(record).unwrap_or_default().changes {
            item.change.into_iter().for_each(|change| self.change(change));
        }
    }

    fn apply(&mut self, entry: &Entry) {
        add(&mut self.dropped_changes, Replay::apply(&mut self.ledger, entry).is_err().into());
    }

    fn make(&mut self, change: Change) {
        let is_dropped = self.ledger.change(change, &mut Touched::default()).is_err();
        add(&mut self.dropped_changes, is_dropped.into());
    }

    /// Adds a run at its own offset and number, whatever came before it.
    fn extend(&mut self, entry: &Entry, id: TopicId, run: &Run) {
        self.provide(id);
        let counters = &mut self.ledger.counters;
        let topic = self.ledger.topics.get_mut(&id).expect("it was provided");
        counters.next_number = run.number.0;
        let bounds = topic.queues.entry(run.queue).or_default();
        *bounds = Bounds { low: bounds.low.min(run.offset), end: run.offset };
        match QueueKind::of(run.queue) {
            QueueKind::Plain(queue) | QueueKind::Timers(queue) | QueueKind::Halves(queue) => {
                topic.spec.queues = topic.spec.queues.max(queue + 1);
            }
            QueueKind::Redriven(SubscriptionId(id)) => {
                counters.last_subscription = counters.last_subscription.max(id);
            }
            QueueKind::Journal => {}
        }
        let payload =
            Payload::Runs { topic: id, note: Default::default(), runs: vec![run.clone()] };
        self.apply(&Entry { id: entry.id, time: entry.time, payload });
    }

    fn provide(&mut self, id: TopicId) {
        if !self.ledger.topics.contains_key(&id) {
            let mut name = format!("salvaged-{id}");
            while self.ledger.topic_names.contains_key(&name) {
                name.push('_');
            }
            let spec =
                TopicSpec { id: id.0, name, queues: 1, order_queues: 1, ..Default::default() };
            self.make(Change::Topic(spec));
            self.nameless.insert(id);
        }
    }

    fn change(&mut self, change: Change) {
        // A name that comes back under a new id proves a lost deletion.
        match &change {
            Change::Topic(spec) => {
                let earlier = self.ledger.topic_names.get(&spec.name).filter(|id| id.0 != spec.id);
                earlier.copied().into_iter().for_each(|id| self.make(Change::TopicDeleted(id.0)));
                if self.nameless.remove(&TopicId(spec.id)) {
                    self.rename(TopicId(spec.id), &spec.name);
                }
            }
            Change::Group(spec) => {
                let earlier = self.ledger.group_names.get(&spec.name).filter(|id| id.0 != spec.id);
                earlier.copied().into_iter().for_each(|id| self.make(Change::GroupDeleted(id.0)));
            }
            Change::Subscribed(new) if self.ledger.groups.contains_key(&GroupId(new.group)) => {
                self.provide(TopicId(new.topic));
                let name = (GroupId(new.group), TopicId(new.topic), new.member.clone());
                let earlier = self.ledger.subscription_names.get(&name).filter(|id| id.0 != new.id);
                earlier.copied().into_iter().for_each(|id| self.ledger.unsubscribe(id));
            }
            Change::Advanced(advanced) if self.has_missed => {
                let found = self.ledger.generation(Generation(advanced.generation)).ok();
                if let Some(subscription) = found.filter(|found| self.may_fall_behind(found)) {
                    self.rewound.insert(subscription.id);
                    return;
                }
            }
            Change::Decided(decided) if check_ranges(&change).is_ok() => {
                for Range { start, end } in record::unpack(&decided.numbers) {
                    let open =
                        self.ledger.transactions.range(MessageNumber(start)..MessageNumber(end));
                    let open: Vec<_> = open.map(|(&number, _)| number).collect();
                    add(&mut self.dropped_changes, end - start - open.len() as u64);
                    open.into_iter().for_each(|number| self.close_transaction(number));
                }
                return;
            }
            _ => {}
        }
        self.make(change);
    }

    fn rename(&mut self, id: TopicId, name: &str) {
        if let Some(topic) = self.ledger.topics.get_mut(&id) {
            self.ledger.topic_names.remove(&std::mem::replace(&mut topic.spec.name, name.into()));
        }
    }

    /// A lost record may have said that a key is behind. Later progress passes that key's messages,
    /// and would then seem to finish them.
    fn may_fall_behind(&self, subscription: &Subscription) -> bool {
        match self.ledger.group_of(subscription).order() {
            Order::None => false,
            Order::Queue => true,
            Order::Key | Order::Unspecified => self.keyed.contains(&subscription.topic),
        }
    }

    pub fn close_transaction(&mut self, MessageNumber(number): MessageNumber) {
        let numbers = record::pack(std::iter::once(number..number + 1));
        self.make(Change::Decided(record::Decided { numbers }));
    }

    /// Moves each queue's end past all progress in it. Otherwise new messages would take the
    /// offsets of lost ones, and count as finished.
    pub fn cover_progress(&mut self) {
        let mut ends = BTreeMap::<_, u64>::new();
        let mut reach = |topic: TopicId, queue: QueueId, end: Option<u64>| {
            let known = ends.entry((topic, queue)).or_default();
            *known = end.unwrap_or(0).max(*known);
        };
        for subscription in self.ledger.subscriptions.values() {
            for (&queue, progress) in subscription.queues() {
                let passed = progress.passed.ranges().last().map(|offsets| offsets.end);
                let retried = progress.retries.iter().next_back().map(|(offsets, _)| offsets.end);
                let lent = progress.loans.keys().next_back().map(|offset| offset.saturating_add(1));
                reach(subscription.topic, queue, passed.max(retried).max(lent));
            }
        }
        for (&id, topic) in &self.ledger.topics {
            reach(id, QueueId(0), topic.cleared.iter().next_back().map(|offsets| offsets.end));
        }
        for ((id, queue), end) in ends.into_iter().filter(|&(_, end)| end > 0) {
            let topic = self.ledger.topics.get_mut(&id).expect("a subscription has its topic");
            let bounds = topic.queues.entry(queue).or_default();
            bounds.end = bounds.end.max(end);
            if let QueueKind::Plain(queue) = QueueKind::of(queue) {
                topic.spec.queues = topic.spec.queues.max(queue + 1);
            }
        }
    }

    /// Finishes lost messages for every group, so that none waits for them.
    pub fn pass_holes(&mut self, id: TopicId, queue: QueueId, holes: &[Range<u64>]) {
        let topic = &self.ledger.topics[&id];
        let mut changes = Vec::new();
        for subscription in self.ledger.subscriptions_to(topic) {
            let Some(progress) = subscription.queues().get(&queue) else { continue };
            let mut delta = Delta::default();
            for hole in holes {
                delta.pass(hole.clone());
                delta.loans.extend(progress.loans.range(hole.clone()).map(|(&at, _)| (at, None)));
            }
            changes.push(delta.into_record(subscription.generation(), queue));
        }
        if topic.spec.name.starts_with(crate::engine::limits::DEAD_LETTER_PREFIX) && queue.0 == 0 {
            let offsets = record::pack(holes.iter().cloned());
            changes.push(Change::Cleared(record::Cleared { topic: id.0, offsets }));
        }
        changes.into_iter().for_each(|change| self.make(change));
    }

    pub fn set_pending_timers(&mut self, id: TopicId, pending: u64) {
        self.ledger.topics.get_mut(&id).expect("the caller found it").timers.pending = pending;
    }
}

fn has_order_keys(run: &Run) -> bool {
    run.traits & index::INDEXED != 0
        && QueueKind::of(run.queue) != QueueKind::Journal
        && index::encodings(&run.bytes).any(|encoded| !index::view(encoded).order_key.is_empty())
}
