//! One group's progress on one topic, with enough of its past to say how a message was finished.
//!
//! Progress alone does not tell an ack from a filtered or skipped message. So each seek or new
//! filter begins an era, and the last few are kept with the progress that they ended on.

use std::collections::{BTreeMap, VecDeque};

use apogee_proto::v1;
use apogee_storage::{QueueId, TopicId};

use super::{Progress, add};
use crate::engine::{
    Generation, GroupId, OrderKey, SubscriptionId,
    record::{Advanced, Change, Locked, Subscribed, Tally},
};

const ERAS_MAX: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Subscription {
    pub id: SubscriptionId,
    pub group: GroupId,
    pub topic: TopicId,
    pub member: String,
    pub expired: u64,
    /// How many messages were deleted before it had passed them.
    pub dropped: u64,
    /// The client that last locked each queue and has not unlocked it.
    pub holders: BTreeMap<QueueId, String>,
    /// Oldest first, and never empty.
    eras: VecDeque<Era>,
}

#[derive(Clone, Debug, PartialEq)]
struct Era {
    start: Subscribed,
    queues: BTreeMap<QueueId, Progress>,
}

/// How a finished message came to be so.
#[derive(Clone, Copy, Debug)]
pub enum Ending<'a> {
    /// The group met it in this generation and under this filter.
    Met(Generation, Option<&'a v1::Filter>),
    /// The group started or was moved beyond it.
    Skipped,
    /// Before the oldest era that is remembered.
    Forgotten,
}

impl Subscription {
    pub(super) fn new(start: Subscribed) -> Self {
        let mut subscription = Self {
            id: SubscriptionId(start.id),
            group: GroupId(start.group),
            topic: TopicId(start.topic),
            member: start.member.clone(),
            expired: 0,
            dropped: 0,
            holders: BTreeMap::new(),
            eras: VecDeque::with_capacity(1),
        };
        subscription.begin_era(start);
        subscription
    }

    pub(super) fn name(&self) -> (GroupId, TopicId, String) {
        (self.group, self.topic, self.member.clone())
    }

    pub fn generation(&self) -> Generation {
        Generation(self.era().start.generation)
    }

    pub fn filter(&self) -> Option<&v1::Filter> {
        self.era().start.filter.as_ref()
    }

    /// The progress in each queue that has any.
    pub fn queues(&self) -> &BTreeMap<QueueId, Progress> {
        &self.era().queues
    }

    /// Every message of `queue` before this offset is finished.
    pub fn floor(&self, queue: QueueId) -> u64 {
        self.queues().get(&queue).map_or(0, Progress::floor)
    }

    /// As [`Self::floor`], or `None` if the subscription has no progress in `queue`.
    pub fn offset(&self, queue: QueueId) -> Option<u64> {
        self.queues().get(&queue).map(Progress::floor)
    }

    /// How a message was finished, or `None` if it is not.
    pub fn ending(&self, queue: QueueId, offset: u64, key: Option<OrderKey>) -> Option<Ending<'_>> {
        let finished =
            |era: &Era| era.queues.get(&queue).is_some_and(|at| at.is_finished(offset, key));
        let mut eras = self.eras.iter().rev().peekable();
        eras.peek().filter(|era| finished(era))?;
        while let Some(Era { start, .. }) = eras.next() {
            let cursor = start.cursors.binary_search_by_key(&queue.0, |cursor| cursor.queue);
            let beyond = cursor.ok().map(|place| start.cursors[place].offset > offset);
            let inherited = eras.peek().map_or(start.truncated, |earlier| finished(earlier));
            match (beyond, inherited) {
                (Some(true) | None, true) => {}
                (Some(true), false) => return Some(Ending::Skipped),
                (Some(false), _) | (None, false) => {
                    return Some(Ending::Met(Generation(start.generation), start.filter.as_ref()));
                }
            }
        }
        Some(Ending::Forgotten)
    }

    pub(super) fn begin_era(&mut self, start: Subscribed) {
        let mut queues = self.eras.back().map(|era| era.queues.clone()).unwrap_or_default();
        // Leases end with their generation.
        queues.values_mut().for_each(|progress| progress.loans.clear());
        let cursors = start.cursors.clone();
        self.eras.push_back(Era { start, queues });
        self.reposition(&cursors);
        if self.eras.len() > ERAS_MAX {
            self.eras.pop_front();
            self.eras[0].start.truncated = true;
        }
    }

    pub(super) fn reposition(&mut self, cursors: &[v1::Cursor]) {
        for cursor in cursors {
            *self.progress_mut(QueueId(cursor.queue)) = Progress::at(cursor.offset);
        }
    }

    pub(super) fn hand(&mut self, locked: Locked) {
        match locked.client.is_empty() {
            true => self.holders.remove(&QueueId(locked.queue)),
            false => self.holders.insert(QueueId(locked.queue), locked.client),
        };
    }

    pub(super) fn advance(&mut self, advanced: &Advanced) {
        add(&mut self.expired, advanced.expired);
        self.progress_mut(QueueId(advanced.queue)).apply(advanced);
    }

    /// Forgets what was unfinished below a queue's new low mark.
    pub(super) fn purge(&mut self, queue: QueueId, low: u64) {
        if self.queues().contains_key(&queue) {
            self.progress_mut(queue).pass(0..low);
        }
    }

    /// The changes that build this subscription.
    pub(super) fn snapshot(&self, changes: &mut Vec<Change>) {
        let mut rebuilt: Option<Self> = None;
        let mut expired = self.expired;
        for era in &self.eras {
            changes.push(Change::Subscribed(era.start.clone()));
            let rebuilt = match &mut rebuilt {
                Some(rebuilt) => {
                    rebuilt.begin_era(era.start.clone());
                    rebuilt
                }
                None => rebuilt.insert(Self::new(era.start.clone())),
            };
            for (&queue, progress) in &era.queues {
                let before = std::mem::replace(rebuilt.progress_mut(queue), progress.clone());
                let mut delta = progress.since(&before);
                delta.expired = std::mem::take(&mut expired);
                changes.push(delta.into_record(Generation(era.start.generation), queue));
            }
        }
        if self.dropped > 0 {
            let (topic, subscription, dropped) = (self.topic.0, self.id.0, self.dropped);
            changes.push(Change::Tally(Tally { topic, subscription, dropped, ..Tally::default() }));
        }
        changes.extend(self.holders.iter().map(|(queue, client)| {
            Change::Locked(Locked {
                subscription: self.id.0,
                queue: queue.0,
                client: client.clone(),
            })
        }));
    }

    fn era(&self) -> &Era {
        self.eras.back().expect("a subscription has an era")
    }

    fn progress_mut(&mut self, queue: QueueId) -> &mut Progress {
        self.eras.back_mut().expect("a subscription has an era").queues.entry(queue).or_default()
    }
}
