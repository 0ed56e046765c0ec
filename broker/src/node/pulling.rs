//! Groups whose members read by offsets: heartbeats, commits and queue locks.
//!
//! Locks are taken in this order: the dispatchers' registry, [`Pulling`], then the sequencer or the
//! ledger. A member joins under the first two, whether it reads by offsets or by acks, so that each
//! kind sees the other.

use std::{collections::BTreeSet, time::Instant};

use apogee_proto::v1;

use super::{Node, Pending, dispatch::Registry};
use crate::engine::{
    Error, Result,
    ledger::SubscriptionName,
    limits::{self, CLIENT_NAME_BYTES_MAX},
    pulling::{
        locks::QueueLocks,
        offsets::Commits,
        roster::{Heartbeat, Link, Notice, Rosters},
    },
};

#[derive(Debug)]
pub(super) struct Pulling {
    pub rosters: Rosters,
    pub commits: Commits,
    pub locks: QueueLocks,
}

impl Pulling {
    pub fn new(now: Instant) -> Self {
        let locks = QueueLocks::new(now);
        Self { rosters: Rosters::default(), commits: Commits::default(), locks }
    }
}

/// One queue of a topic, as one group reads it.
#[derive(Clone, Copy, Debug)]
pub struct GroupQueue<'a> {
    pub group: &'a str,
    pub topic: &'a str,
    pub queue: u32,
}

impl<'a> GroupQueue<'a> {
    pub(super) fn name(self) -> SubscriptionName<'a> {
        SubscriptionName { group: self.group, topic: self.topic, member: "" }
    }
}

impl Node {
    /// Joins a group or stays in it, which creates the group and its retry topic. With `barred`, or
    /// if it disagrees with other members, the client is a member that reads nothing, and this fails.
    pub fn heartbeat(
        &self,
        group: &str,
        link: Link,
        heartbeat: Heartbeat,
        mut barred: Option<Error>,
    ) -> Result<()> {
        heartbeat.check(group)?;
        let name = |topic| SubscriptionName { group, topic, member: "" };
        let topics: Vec<_> = heartbeat.topics.keys().cloned().collect();
        let shares = !heartbeat.broadcast;
        let mut registry = self.dispatches.lock();
        let mut pulling = self.pulling.lock();
        for topic in topics.iter().filter(|_| shares) {
            barred = barred.or_else(|| self.end_acks(&mut registry, name(topic)).err());
        }
        let joined = self.log.sequence(|sequencer| {
            let spec = sequencer.ensure_group(group)?;
            barred = barred.take().or(spec.check_open(heartbeat.broadcast).err());
            if shares {
                sequencer.ensure_retry_topic(group)?;
            }
            let exists = |topic: &String| sequencer.ledger().find_topic(topic).is_some();
            let missing: BTreeSet<_> = topics.iter().filter(|own| !exists(own)).cloned().collect();
            let now = self.log.now().instant;
            pulling.rosters.handle_heartbeat(
                group,
                link,
                heartbeat,
                barred,
                missing.clone(),
                now,
            )?;
            for topic in topics.iter().filter(|topic| shares && !missing.contains(*topic)) {
                sequencer.follow(name(topic), pulling.rosters.filter(group, topic), [])?;
            }
            Ok(())
        });
        joined.map(drop)
    }

    /// Takes a connection out of one group, or out of all once it has closed.
    pub fn leave(&self, link: Link, group: Option<&str>) {
        self.log_commits();
        let mut pulling = self.pulling.lock();
        pulling.rosters.leave(link, group);
        if group.is_none() {
            pulling.locks.handle_disconnect(link);
        }
    }

    pub fn rosters<T>(&self, look: impl FnOnce(&Rosters) -> T) -> T {
        look(&self.pulling.lock().rosters)
    }

    /// What members are to be told, since the last call.
    pub fn take_notices(&self) -> Vec<(Link, Notice)> {
        self.pulling.lock().rosters.take_notices()
    }

    /// Logs commits, and ends silent members and old locks. Call it a few times a second.
    pub fn tend_pulling(&self) {
        self.log_commits();
        let now = self.log.now().instant;
        let mut pulling = self.pulling.lock();
        for id in pulling.locks.take_expired(now) {
            let ledger = self.log.ledger();
            if let Some(subscription) = ledger.subscription(id) {
                pulling.rosters.rebalance(&ledger.group_of(subscription).name);
            }
        }
        pulling.rosters.handle_tick(now, |topic| self.log.ledger().find_topic(topic).is_some());
    }

    /// Takes a group's offset, to be logged soon or by [`Self::settle`].
    pub fn note_offset(&self, link: Link, at: GroupQueue<'_>, offset: u64) -> Result<()> {
        limits::check_group_name("group", at.group)?;
        self.log.ledger().topic_named(at.topic)?.check_queue(at.queue)?;
        let mut pulling = self.pulling.lock();
        pulling.rosters.interest(at.group, at.topic, link)?;
        if !pulling.rosters.is_moved(at.group, at.topic, at.queue) {
            pulling.commits.note(at.group, at.topic, at.queue, offset);
        }
        if pulling.commits.is_full() {
            drop(pulling);
            self.log_commits();
        }
        Ok(())
    }

    /// Stores a group's offset, and answers once that is durable.
    pub async fn commit_offset(&self, link: Link, at: GroupQueue<'_>, offset: u64) -> Result<()> {
        self.note_offset(link, at, offset)?;
        let refusals = self.log_commits();
        let own = |(group, topic, _): &(String, String, _)| group == at.group && topic == at.topic;
        match refusals.into_iter().find(own) {
            Some((_, _, error)) => Err(error),
            None => self.confirm(self.log.sequence(|_| Ok(()))?).await,
        }
    }

    /// Waits until every offset that was noted, and all else that was sequenced, is visible.
    pub async fn settle(&self) -> Result<()> {
        self.log_commits();
        self.log.perform(|_| Ok(())).await
    }

    /// Sequences the offsets that were noted. Returns the groups and topics that were refused.
    pub(super) fn log_commits(&self) -> Vec<(String, String, Error)> {
        if self.pulling.lock().commits.is_empty() {
            return Vec::new();
        }
        let mut registry = self.dispatches.lock();
        let mut pulling = self.pulling.lock();
        let commits = std::mem::take(&mut pulling.commits);
        let refusals = commits.iter().filter_map(|(group, topic, queues)| {
            let name = SubscriptionName { group, topic, member: "" };
            let filter = pulling.rosters.filter(group, topic);
            let offsets = queues.iter().map(|(&queue, &offset)| (queue, offset));
            let logged = self.end_acks(&mut registry, name).and_then(|()| {
                self.log.sequence(|sequencer| {
                    let count =
                        self.log.meters.gauge_commit(sequencer.ledger(), name, offsets.clone());
                    sequencer.follow(name, filter, offsets).inspect(|()| count())
                })
            });
            logged.err().map(|error| (group.into(), topic.into(), error))
        });
        refusals.collect()
    }

    /// Ends a subscription's dispatcher so that offsets can take over, unless it has members.
    pub(super) fn end_acks(
        &self,
        registry: &mut Registry<'_>,
        name: SubscriptionName<'_>,
    ) -> Result<()> {
        let known = self.log.peek(|ledger| Some(ledger.find_subscription(name)?.generation()));
        known.map_or(Ok(()), |generation| registry.vacate(&self.log, generation)).map_err(
            |members| Error::CommitConflict {
                group: name.group.into(),
                topic: name.topic.into(),
                members,
            },
        )
    }

    /// Locks queues for `client`, and says of each whether it was granted.
    pub fn lock_queues<'a>(
        &self,
        link: Link,
        client: &str,
        queues: impl Iterator<Item = GroupQueue<'a>>,
    ) -> Result<Pending<Vec<bool>>> {
        if !(1..=CLIENT_NAME_BYTES_MAX).contains(&client.len()) {
            return Err(Error::InvalidArgument(format!(
                "a lock needs a client id of 1 to {CLIENT_NAME_BYTES_MAX} bytes"
            )));
        }
        let now = self.log.now().instant;
        let Pulling { rosters, locks, .. } = &mut *self.pulling.lock();
        self.log.sequence(|sequencer| {
            let lock = |at: GroupQueue<'_>| {
                rosters.interest(at.group, at.topic, link).is_ok()
                    && locks.lock(sequencer, at.name(), at.queue, client, link, now) == Ok(true)
            };
            Ok(queues.map(lock).collect())
        })
    }

    /// Frees those of the queues that `client` holds, for members that may be waiting for them.
    pub fn unlock_queues<'a>(
        &self,
        link: Link,
        client: &str,
        queues: impl Iterator<Item = GroupQueue<'a>>,
    ) -> Result<Pending<()>> {
        self.log_commits();
        let Pulling { rosters, locks, .. } = &mut *self.pulling.lock();
        self.log.sequence(|sequencer| {
            let freed =
                queues.filter(|at| locks.unlock(sequencer, at.name(), at.queue, client, link));
            let groups: BTreeSet<_> = freed.map(|at| at.group).collect();
            groups.into_iter().for_each(|group| rosters.rebalance(group));
            Ok(())
        })
    }

    /// Adds the members that read by offsets to what is shown of a group.
    pub(super) fn show_pulling(&self, group: &mut v1::Group) {
        let pulling = self.pulling.lock();
        for (_, member, waits) in pulling.rosters.members(&group.name) {
            let identity = &member.identity;
            let own = if member.broadcast { identity.client.as_str() } else { "" };
            for (topic, interest) in &member.topics {
                let all = &mut group.subscriptions;
                let known = all.iter().position(|each| each.topic == *topic && each.member == own);
                let shown = match known {
                    Some(place) => &mut all[place],
                    None => all.push_mut(v1::Subscription {
                        topic: topic.clone(),
                        member: own.into(),
                        filter: interest.filter.source().cloned(),
                        ..Default::default()
                    }),
                };
                shown.members.push(v1::Member {
                    client: identity.client.clone(),
                    address: identity.address.clone(),
                    leased: 0,
                });
                if let Some(reason) = waits {
                    // Whoever is shown this topic may have no right to the member's others.
                    shown.stalled = match reason.contested_topic() {
                        Some(other) if other != topic => {
                            format!("{identity} waits, for a conflict on another of its topics")
                        }
                        _ => format!("{identity} waits: {reason}"),
                    };
                }
            }
        }
    }
}
