//! The state that the log builds: topics, groups, progress, timers and transactions.
//!
//! The ledger changes only in [`Ledger::apply`], and reads no disk, clock or setting. So the same
//! entries always give the same ledger, and a checkpoint plus the tail equals a full replay.

mod mending;
mod producers;
mod progress;
mod seen;
mod snapshot;
mod subscription;
mod topic;
mod users;
mod weights;

use std::{collections::BTreeMap, sync::Arc};

use apogee_storage::{Entry, MessageNumber, Payload, QueueId, Timestamp, TopicId};
pub use mending::Mender;
pub use producers::Recall;
pub use progress::{Delta, Loan, Progress, Retry};
use prost::Message as _;
pub use subscription::{Ending, Subscription};
pub use topic::{Bounds, TimerState, Topic};
pub use users::owner;
pub use weights::Weights;

use self::{producers::Producers, seen::SeenSends};
use super::{
    Error, Generation, GroupId, Result, Settings, SubscriptionId,
    limits::{BATCH_MESSAGES_MAX, DEAD_LETTER_PREFIX, abridged},
    members::Members,
    record::{self, Change, Counters, Fingerprint, GroupSpec, PartStart, Record},
};

/// Message numbers jump by this much with each term. It is more than can be unsynced, so a number
/// that an asynchronous reply gave out before a power cut is never given out again.
const NUMBER_JUMP: u64 = 1 << 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    counters: Counters,
    topics: BTreeMap<TopicId, Topic>,
    topic_names: BTreeMap<String, TopicId>,
    groups: BTreeMap<GroupId, GroupSpec>,
    group_names: BTreeMap<String, GroupId>,
    subscriptions: BTreeMap<SubscriptionId, Subscription>,
    subscription_names: BTreeMap<(GroupId, TopicId, String), SubscriptionId>,
    generations: BTreeMap<Generation, SubscriptionId>,
    transactions: BTreeMap<MessageNumber, OpenTransaction>,
    producers: Producers,
    seen: SeenSends,
    members: Option<Members>,
    users: BTreeMap<String, Arc<record::UserSpec>>,
}

/// A half message that awaits its decision.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenTransaction {
    pub topic: TopicId,
    pub queue: QueueId,
    pub offset: u64,
    pub producer_group: Arc<str>,
    /// Who sent it, if that client had signed in.
    pub user: Arc<str>,
    pub checks: u32,
    pub check_at: Timestamp,
}

impl OpenTransaction {
    pub fn wants_check(&self, settings: &Settings, now: Timestamp) -> bool {
        now >= self.check_at && self.checks < settings.checks_max
    }

    /// Its last check went unanswered. It stays hidden until someone decides it.
    pub fn is_parked(&self, settings: &Settings, now: Timestamp) -> bool {
        now >= self.check_at && self.checks >= settings.checks_max
    }
}

/// Whose readers should look again after some entries were applied.
#[derive(Debug, Default)]
pub struct Touched {
    pub topics: Vec<TopicId>,
    pub created_topic: bool,
}

/// An entry that does not follow from the ledger: damage, or a later version's work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(String);

type Applied = std::result::Result<(), Mismatch>;

impl Ledger {
    pub fn apply(&mut self, entry: &Entry, touched: &mut Touched) -> Applied {
        let record = match &entry.payload {
            Payload::Control(record) | Payload::Runs { note: record, .. } => decode(record)?,
            Payload::Blank | Payload::Membership(_) => Record::default(),
        };
        self.apply_decoded(entry, record, touched)
    }

    /// As [`Self::apply`], for the maker of `entry`, who still has its `record`.
    pub(super) fn apply_decoded(
        &mut self,
        entry: &Entry,
        record: Record,
        touched: &mut Touched,
    ) -> Applied {
        self.counters.time_ms = entry.time.0;
        self.seen.trim(entry.time);
        match &entry.payload {
            Payload::Blank if self.counters.next_number == 0 => {
                self.counters.next_number = NUMBER_JUMP
            }
            Payload::Blank => {
                let jumped = (self.counters.next_number / NUMBER_JUMP + 2).checked_mul(NUMBER_JUMP);
                self.counters.next_number =
                    jumped.ok_or_else(|| Mismatch("it follows the last message number".into()))?;
            }
            Payload::Runs { topic: id, runs, .. } => {
                let topic = self.topics.get_mut(id).ok_or_else(|| unknown("topic", id.0))?;
                for run in runs {
                    if run.number.0 != self.counters.next_number || !topic.extend(run, entry.time) {
                        let (queue, offset) = (run.queue, run.offset);
                        return Err(Mismatch(format!(
                            "offset {offset} of queue {queue} in topic {id} is out of sequence"
                        )));
                    }
                    self.counters.next_number += u64::from(run.count);
                }
                if touched.topics.last() != Some(id) {
                    touched.topics.push(*id);
                }
            }
            Payload::Membership(_) => self.members = Members::of(entry),
            Payload::Control(_) => {}
        }
        self.change_all(record, touched)
    }

    fn change_all(&mut self, record: Record, touched: &mut Touched) -> Applied {
        record.changes.into_iter().try_for_each(|item| {
            let later =
                || Mismatch("it holds a record that only a later version of Apogee knows".into());
            self.change(item.change.ok_or_else(later)?, touched)
        })
    }

    fn change(&mut self, change: Change, touched: &mut Touched) -> Applied {
        check_ranges(&change)?;
        self.note_past_sources(&change);
        match change {
            Change::User(spec) => _ = self.users.insert(spec.name.clone(), spec.into()),
            Change::UserDeleted(name) => _ = self.users.remove(&name),
            Change::Sent(sent) => self.producers.remember(sent),
            Change::Seen(seen) => self.seen.remember(seen),
            Change::Advanced(advanced) => {
                self.generation_mut(advanced.generation)?.advance(&advanced)
            }
            Change::Committed(committed) => {
                self.generation_mut(committed.generation)?.reposition(&committed.cursors)
            }
            Change::Topic(spec) => {
                let id = TopicId(spec.id);
                let earlier = self.topics.get(&id).map(|topic| &*topic.spec.name);
                check_name(&self.topic_names, &spec.name, id, earlier)?;
                self.counters.last_topic = self.counters.last_topic.max(spec.id);
                touched.created_topic |= self.topic_names.insert(spec.name.clone(), id).is_none();
                touched.topics.push(id);
                self.topics.entry(id).or_default().spec = spec;
            }
            Change::TopicDeleted(id) => {
                let topic = self.topics.remove(&TopicId(id)).ok_or_else(|| unknown("topic", id))?;
                self.topic_names.remove(&topic.spec.name);
                touched.topics.push(TopicId(id));
                topic.subscriptions.iter().for_each(|&subscription| self.unsubscribe(subscription));
                if topic.open_transactions > 0 {
                    self.transactions.retain(|_, transaction| transaction.topic.0 != id);
                }
            }
            Change::Bounds(bounds) => {
                let queue = QueueId(bounds.queue);
                let topic = self
                    .topics
                    .get_mut(&TopicId(bounds.topic))
                    .ok_or_else(|| unknown("topic", bounds.topic))?;
                if bounds.low > bounds.end {
                    return Err(Mismatch(format!("it ends queue {queue} before its low mark")));
                }
                topic.set_bounds(&bounds);
                for id in &topic.subscriptions {
                    self.subscriptions.get_mut(id).expect("it is listed").purge(queue, bounds.low);
                }
                touched.topics.push(TopicId(bounds.topic));
            }
            Change::Group(spec) => {
                let earlier = self.groups.get(&GroupId(spec.id)).map(|group| &*group.name);
                check_name(&self.group_names, &spec.name, GroupId(spec.id), earlier)?;
                self.counters.last_group = self.counters.last_group.max(spec.id);
                self.group_names.insert(spec.name.clone(), GroupId(spec.id));
                touched
                    .topics
                    .extend(self.subscriptions_of(GroupId(spec.id)).map(|each| each.topic));
                self.groups.insert(GroupId(spec.id), spec);
            }
            Change::GroupDeleted(id) => {
                let group = self.groups.remove(&GroupId(id)).ok_or_else(|| unknown("group", id))?;
                self.group_names.remove(&group.name);
                let ids: Vec<_> = self.subscriptions_of(GroupId(id)).map(|each| each.id).collect();
                ids.into_iter().for_each(|subscription| self.unsubscribe(subscription));
            }
            Change::Subscribed(subscribed) => self.subscribe(subscribed)?,
            Change::Unsubscribed(id) => self.unsubscribe(SubscriptionId(id)),
            Change::Timers(timers) => {
                self.topic_mut(timers.topic)?.set_timers(TimerState::from(&timers))
            }
            Change::Opened(opened) => self.open(opened)?,
            Change::Decided(decided) => {
                for number in record::unpack(&decided.numbers).flatten() {
                    let closed = self.transactions.remove(&MessageNumber(number));
                    let closed = closed.ok_or_else(|| unknown("transaction", number))?;
                    self.topic_mut(closed.topic.0)?.close_transaction();
                }
            }
            Change::Cleared(cleared) => {
                let offsets = record::unpack(&cleared.offsets).filter(|it| !it.is_empty());
                self.topic_mut(cleared.topic)?.cleared.extend(offsets);
            }
            Change::Tally(tally) if tally.subscription == 0 => {
                self.topic_mut(tally.topic)?.weights.count(&tally)
            }
            Change::Tally(record::Tally { subscription: id, dropped, .. }) => {
                let subscription = self.subscriptions.get_mut(&SubscriptionId(id));
                add(&mut subscription.ok_or_else(|| unknown("subscription", id))?.dropped, dropped);
            }
            Change::Levels(record::Levels { topic, queue, ends }) => {
                let ends =
                    ends.try_into().map_err(|_| unknown("priority level of queue", queue))?;
                self.topic_mut(topic)?.level_ends.insert(QueueId(queue), ends);
            }
            Change::Members(members) => self.members = Some(members),
            Change::Counters(counters) => self.counters = counters,
            Change::Locked(locked) => self
                .subscriptions
                .get_mut(&SubscriptionId(locked.subscription))
                .ok_or_else(|| unknown("subscription", locked.subscription))?
                .hand(locked),
        }
        Ok(())
    }

    fn subscribe(&mut self, subscribed: record::Subscribed) -> Applied {
        let (id, generation) = (SubscriptionId(subscribed.id), Generation(subscribed.generation));
        let name =
            (GroupId(subscribed.group), TopicId(subscribed.topic), subscribed.member.clone());
        if !self.groups.contains_key(&name.0) {
            return Err(unknown("group", subscribed.group));
        }
        let known = self.subscriptions.contains_key(&id).then_some(&id);
        if self.subscription_names.get(&name) != known || self.generations.contains_key(&generation)
        {
            return Err(Mismatch(format!("subscription {} takes the place of another", id.0)));
        }
        self.counters.last_subscription = self.counters.last_subscription.max(id.0);
        self.counters.last_generation = self.counters.last_generation.max(generation.0);
        self.topic_mut(subscribed.topic)?.subscriptions.insert(id);
        self.generations.insert(generation, id);
        if let Some(subscription) = self.subscriptions.get_mut(&id) {
            self.generations.remove(&subscription.generation());
            subscription.begin_era(subscribed);
        } else {
            let subscription = Subscription::new(subscribed);
            self.subscription_names.insert(name, id);
            self.subscriptions.insert(id, subscription);
        }
        Ok(())
    }

    fn unsubscribe(&mut self, id: SubscriptionId) {
        let Some(subscription) = self.subscriptions.remove(&id) else { return };
        self.generations.remove(&subscription.generation());
        self.subscription_names.remove(&subscription.name());
        if let Some(topic) = self.topics.get_mut(&subscription.topic) {
            topic.subscriptions.remove(&id);
        }
    }

    fn open(&mut self, opened: record::Opened) -> Applied {
        let record::Opened { topic, start, count, .. } = opened;
        if count as usize > BATCH_MESSAGES_MAX
            || start.offset.max(start.number).checked_add(count.into()).is_none()
        {
            return Err(Mismatch(format!(
                "no batch opens {count} transactions at {}",
                start.number
            )));
        }
        self.topic_mut(topic)?;
        let numbers = MessageNumber(start.number)..MessageNumber(start.number + u64::from(count));
        if self.transactions.range(numbers).any(|(_, open)| open.topic.0 != topic) {
            return Err(Mismatch(format!("transaction {} is another topic's", start.number)));
        }
        let producer_group: Arc<str> = opened.producer_group.into();
        let user: Arc<str> = opened.user.into();
        let mut added = 0;
        for nth in 0..u64::from(opened.count) {
            let transaction = OpenTransaction {
                topic: TopicId(opened.topic),
                queue: QueueId(opened.start.queue),
                offset: opened.start.offset + nth,
                producer_group: producer_group.clone(),
                user: user.clone(),
                checks: opened.checks,
                check_at: Timestamp(opened.check_at_ms),
            };
            let number = MessageNumber(opened.start.number + nth);
            added += u64::from(self.transactions.insert(number, transaction).is_none());
        }
        self.topic_mut(opened.topic)?.open_transactions += added;
        Ok(())
    }

    fn topic_mut(&mut self, id: u32) -> std::result::Result<&mut Topic, Mismatch> {
        self.topics.get_mut(&TopicId(id)).ok_or_else(|| unknown("topic", id))
    }

    fn generation_mut(
        &mut self,
        generation: u64,
    ) -> std::result::Result<&mut Subscription, Mismatch> {
        let id = self.generations.get(&Generation(generation));
        id.and_then(|id| self.subscriptions.get_mut(id))
            .ok_or_else(|| unknown("generation", generation))
    }

    pub(super) fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The number of the latest message.
    pub fn last_number(&self) -> u64 {
        self.counters.next_number.saturating_sub(1)
    }

    /// Rises with each start of a broker and each new leader, whatever their clocks show.
    pub fn epoch(&self) -> u64 {
        self.counters.next_number / NUMBER_JUMP
    }

    /// Those of the replica set that last held this log, if any did.
    pub fn members(&self) -> Option<&Members> {
        self.members.as_ref()
    }

    /// The time of the latest entry.
    pub fn time(&self) -> Timestamp {
        Timestamp(self.counters.time_ms)
    }

    /// Every topic, by name.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = &Topic> {
        self.topic_names.values().map(|id| &self.topics[id])
    }

    pub fn topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.get(&id)
    }

    pub fn find_topic(&self, name: &str) -> Option<&Topic> {
        self.topic_names.get(name).map(|id| &self.topics[id])
    }

    pub fn topic_named(&self, name: &str) -> Result<&Topic> {
        self.find_topic(name).ok_or_else(|| Error::NoTopic(abridged(name)))
    }

    /// The topic with this name, or every topic if the name is empty.
    pub fn topics_named(&self, name: &str) -> Result<Vec<&Topic>> {
        Ok(if name.is_empty() { self.topics().collect() } else { vec![self.topic_named(name)?] })
    }

    /// The topic of a group's dead letters, once there has been one.
    pub fn dead_letters(&self, group: &str) -> Option<&Topic> {
        self.find_topic(&format!("{DEAD_LETTER_PREFIX}{group}"))
    }

    /// Every group, by name.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = &GroupSpec> {
        self.group_names.values().map(|id| &self.groups[id])
    }

    /// The group of a subscription, which cannot outlive it.
    pub fn group_of(&self, subscription: &Subscription) -> &GroupSpec {
        &self.groups[&subscription.group]
    }

    /// The topic of a subscription, which cannot outlive it.
    pub fn topic_of(&self, subscription: &Subscription) -> &Topic {
        &self.topics[&subscription.topic]
    }

    pub fn find_group(&self, name: &str) -> Option<&GroupSpec> {
        self.group_names.get(name).map(|id| &self.groups[id])
    }

    pub fn group_named(&self, name: &str) -> Result<&GroupSpec> {
        self.find_group(name).ok_or_else(|| Error::NoGroup(abridged(name)))
    }

    pub fn subscription_count(&self) -> usize {
        self.subscriptions.len()
    }

    /// The subscription that is in `generation` now.
    pub fn generation(&self, generation: Generation) -> Result<&Subscription> {
        self.generations.get(&generation).map(|id| &self.subscriptions[id]).ok_or(Error::Moved)
    }

    pub fn subscription(&self, id: SubscriptionId) -> Option<&Subscription> {
        self.subscriptions.get(&id)
    }

    pub fn find_subscription(&self, name: SubscriptionName<'_>) -> Option<&Subscription> {
        let (group, topic) = (self.group_names.get(name.group)?, self.topic_names.get(name.topic)?);
        let id = self.subscription_names.get(&(*group, *topic, name.member.into()))?;
        Some(&self.subscriptions[id])
    }

    pub fn subscriptions_of(&self, group: GroupId) -> impl Iterator<Item = &Subscription> {
        let from = self.subscription_names.range((group, TopicId(0), String::new())..);
        from.take_while(move |(name, _)| name.0 == group).map(|(_, id)| &self.subscriptions[id])
    }

    pub fn subscriptions_to<'a>(
        &'a self,
        topic: &'a Topic,
    ) -> impl Iterator<Item = &'a Subscription> {
        topic.subscriptions.iter().map(|id| &self.subscriptions[id])
    }

    pub fn transactions(&self) -> &BTreeMap<MessageNumber, OpenTransaction> {
        &self.transactions
    }

    /// Where the send with this fingerprint went, if its window is still open.
    pub fn recall_seen(&self, fingerprint: Fingerprint, now: Timestamp) -> Option<&[PartStart]> {
        self.seen.recall(fingerprint, now)
    }

    /// What is known of a producer's sequence number.
    pub fn recall(&self, producer: &str, sequence: u64) -> Recall<'_> {
        self.producers.recall(producer, sequence)
    }
}

/// A subscription as users name it. `member` is empty unless it is a broadcast member's.
#[derive(Clone, Copy, Debug)]
pub struct SubscriptionName<'a> {
    pub group: &'a str,
    pub topic: &'a str,
    pub member: &'a str,
}

impl SubscriptionName<'_> {
    pub fn not_found(self) -> Error {
        Error::NoSubscription { group: abridged(self.group), topic: abridged(self.topic) }
    }
}

fn decode(record: &[u8]) -> std::result::Result<Record, Mismatch> {
    Record::decode(record).map_err(|error| Mismatch(error.to_string()))
}

/// Checks that each packed range ends at a number that there is.
fn check_ranges(change: &Change) -> Applied {
    let packed: [&[u64]; 2] = match change {
        Change::Advanced(advanced) => [&advanced.passed, &advanced.reopened],
        Change::Decided(decided) => [&decided.numbers, &[]],
        Change::Cleared(cleared) => [&cleared.offsets, &[]],
        _ => return Ok(()),
    };
    let ends = |packed: &[u64]| packed.iter().try_fold(0, |end, &step| step.checked_add(end));
    match packed.map(ends) {
        [Some(_), Some(_)] => Ok(()),
        _ => Err(Mismatch("it holds a range that has no end".into())),
    }
}

/// A name stays with its id, and an id with its name, until they are deleted.
fn check_name<Id: PartialEq>(
    ids: &BTreeMap<String, Id>,
    name: &str,
    id: Id,
    earlier: Option<&str>,
) -> Applied {
    if ids.get(name).is_some_and(|own| *own != id) || earlier.is_some_and(|own| own != name) {
        return Err(Mismatch(format!("it gives the name {:?} to another id", abridged(name))));
    }
    Ok(())
}

/// For a count that a record may have set to anything.
fn add(count: &mut u64, more: u64) {
    *count = count.saturating_add(more);
}

fn unknown(kind: &str, id: impl std::fmt::Display) -> Mismatch {
    Mismatch(format!("it names {kind} {id}, which does not exist"))
}
