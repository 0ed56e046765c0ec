//! Decides which member of a group gets which message of a topic, and when.
//!
//! A dispatcher works on offsets. It asks its caller for [`Scan`]s of the index, leases what they
//! find as [`Grant`]s whose bodies the caller loads, and turns answers into a [`Proposal`] for the
//! log. Its own state is never stored: a new one starts from the ledger's progress.
//!
//! After any call, the caller should wake each member that [`Dispatcher::poll_call`] names.

mod answers;
mod burial;
mod delivering;
mod hold;
mod inherit;
mod joining;
mod keys;
mod lane;
mod lanes;
mod members;
mod report;
mod scan;
mod singly;
mod suspects;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1::Order;
use apogee_storage::{QueueId, Timestamp};
pub use burial::Burial;
pub use members::{Identity, MemberId, Terms};
pub use report::{OldLease, Report};
pub use scan::Scan;
pub use singly::{Packing, Tenure, Ticket};

use self::{
    hold::Hold,
    lane::{Context, Lane, Setback},
    lanes::Lanes,
    members::Members,
};
use super::{
    Generation, Ledger, SubscriptionId,
    clock::Now,
    excerpt::{Freshness, Portion, Room},
    ledger::Subscription,
    limits::LEASE_MAX,
    record::{Event, EventKind},
    sequencer::Proposal,
};

/// Nothing more is delivered while this many leases are out.
const LEASES_MAX: usize = 250_000;
/// A lease that is seen to have run out lasts as long again as it was seen late, within these
/// bounds. After a stall of the broker, its renewal may be waiting to be read.
const GRACE_MIN: Duration = Duration::from_millis(10);
const GRACE_MAX: Duration = Duration::from_millis(250);

/// Each epoch lifts lease ids as 37 hours would, as far as there is room for that.
const EPOCH_LEASES: u64 = 1 << 43;
const EPOCHS_MAX: u64 = 1 << 20;

/// Names one delivery. Ids start from the time and the ledger's epoch, so they rise across
/// dispatchers, and across restarts even if the clock was set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(pub u64);

/// The settings of the group and the topic that bear on delivery.
#[derive(Clone, Debug)]
pub struct Policy {
    pub order: Order,
    pub lease: Duration,
    max_attempts: u32,
    backoff_ms: Vec<u64>,
    ttl_ms: u64,
    dead_letter_expired: bool,
}

impl Policy {
    fn of(ledger: &Ledger, subscription: &Subscription) -> Self {
        let (group, topic) = (ledger.group_of(subscription), &ledger.topic_of(subscription).spec);
        Self {
            order: group.order(),
            lease: Duration::from_millis(group.lease_ms),
            max_attempts: group.max_attempts,
            backoff_ms: group.backoff_ms.clone(),
            ttl_ms: topic.ttl_ms,
            dead_letter_expired: topic.dead_letter_expired,
        }
    }

    fn is_spent(&self, failures: u32) -> bool {
        self.max_attempts != 0 && failures >= self.max_attempts
    }

    fn backoff(&self, failures: u32) -> Duration {
        let step = self.backoff_ms.get(failures as usize - 1).or(self.backoff_ms.last());
        Duration::from_millis(step.copied().unwrap_or(0))
    }
}

/// Messages leased to a member. The caller loads them, in order and as far as `room` allows, and
/// reports each grant to [`Dispatcher::loaded`].
#[derive(Debug)]
pub struct Offer {
    pub grants: Vec<Grant>,
    pub room: Room,
    pub freshness: Freshness,
}

#[derive(Debug)]
pub struct Grant {
    pub lease: LeaseId,
    pub queue: QueueId,
    pub portions: Vec<Portion>,
}

#[derive(Debug)]
struct Lease {
    queue: QueueId,
    hold: Hold,
    /// Whose credit it takes. `None` once a detached member has left, and for a burial.
    member: Option<MemberId>,
    holder: Arc<Identity>,
    detached: bool,
    since: Instant,
    /// `None` until its messages are loaded.
    deadline: Option<Instant>,
    /// Of each offset, once one was extended by itself. `deadline` is then the first of them.
    own_deadlines: BTreeMap<u64, Instant>,
    bytes_per_message: u64,
}

#[derive(Debug)]
pub struct Dispatcher {
    subscription: SubscriptionId,
    generation: Generation,
    lanes: Lanes,
    members: Members,
    leases: BTreeMap<LeaseId, Lease>,
    deadlines: BTreeSet<(Instant, LeaseId)>,
    /// From when some leases were seen to have run out, until they are ended.
    grace: Option<Range<Instant>>,
    /// The lease ids that this dispatcher has given out.
    issued: Range<u64>,
    /// Of the latest delivery, to guess how many messages fit in the next.
    bytes_per_message: u64,
    /// The latest grant held only expired messages.
    all_expired: bool,
    /// The lowest level that could be delivered when a member was last called.
    called_floor: usize,
    /// When a member's stream last broke with messages out, if that was not long ago.
    last_break: Option<Instant>,
    events: Vec<Event>,
    /// Messages acked since [`Self::take_acked`].
    acked: u64,
}

impl Dispatcher {
    /// Starts from the progress in `ledger`. It delivers nothing before [`Self::refresh`].
    pub fn new(ledger: &Ledger, subscription: &Subscription, now: Now) -> Self {
        let first_lease = (now.time.0 << 16).max(subscription.generation().0)
            + ledger.epoch().min(EPOCHS_MAX) * EPOCH_LEASES;
        let mut dispatcher = Self {
            subscription: subscription.id,
            generation: subscription.generation(),
            lanes: Lanes::new(Policy::of(ledger, subscription), subscription.queues()),
            members: Members::default(),
            leases: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            grace: None,
            issued: first_lease..first_lease,
            bytes_per_message: 1024,
            all_expired: false,
            called_floor: 0,
            last_break: None,
            events: Vec::new(),
            acked: 0,
        };
        dispatcher.inherit_leases(subscription, now);
        dispatcher
    }

    /// The id of its next lease.
    pub fn next_lease(&self) -> LeaseId {
        LeaseId(self.issued.end)
    }

    /// Makes a new dispatcher's ids follow an earlier one's, as the time may have stood still since.
    pub fn issue_from(&mut self, first: LeaseId) {
        let first = first.0.max(self.issued.end);
        self.issued = first..first;
    }

    pub fn policy(&self) -> &Policy {
        &self.lanes.policy
    }

    /// Learns of new messages, purges and settings from the *committed* ledger.
    pub fn refresh(&mut self, ledger: &Ledger, now: Now) {
        let Ok(subscription) = ledger.generation(self.generation) else { return };
        self.lanes.policy = Policy::of(ledger, subscription);
        let mut lanes = self.lanes.iter().peekable();
        let topic = ledger.topic_of(subscription);
        let mut changed: Vec<_> = topic.queues_for(self.subscription).collect();
        changed.retain(|&(queue, bounds)| {
            while lanes.next_if(|&(earlier, _)| earlier < queue).is_some() {}
            lanes.peek().is_none_or(|&(own, lane)| own != queue || lane.bounds != bounds)
        });
        drop(lanes);
        for (queue, bounds) in changed {
            self.lanes.edit(queue, now, |lane, context| {
                lane.set_bounds(bounds, context);
                if let Some(ends) = topic.level_ends.get(&queue) {
                    lane.set_level_ends(ends, context);
                }
            });
        }
    }

    /// Ends the back-offs that have run out by `now`, and the leases that had run out when the caller
    /// last looked, if it has since had time to read their renewals. Says whether a lease ended.
    pub fn handle_timeouts(&mut self, now: Now) -> bool {
        let leases = self.leases.len();
        self.last_break.take_if(|at| *at + suspects::BREAK_MEMORY <= now.instant);
        let over = self.grace.take_if(|grace| grace.end <= now.instant);
        let noticed = over.as_ref().map(|grace| grace.start);
        while let Some(noticed) = noticed
            && let Some(&(_, id)) = self.deadlines.first().filter(|&&(at, _)| at <= noticed)
        {
            self.expire(id, noticed, now);
        }
        if let Some(deadline) = self.next_deadline().filter(|&at| at <= now.instant) {
            let late = now.instant - over.map_or(deadline, |grace| grace.end.max(deadline));
            self.grace.get_or_insert(now.instant..now.instant + late.clamp(GRACE_MIN, GRACE_MAX));
        }
        while let Some((_, queue)) =
            self.lanes.next_alarm().filter(|&(alarm, _)| alarm <= now.instant)
        {
            self.lanes.edit(queue, now, |lane, _| lane.wake(now.instant));
        }
        self.leases.len() < leases
    }

    /// When to call [`Self::handle_timeouts`].
    pub fn next_timeout(&self) -> Option<Instant> {
        let deadline = self.grace.as_ref().map(|grace| grace.end).or(self.next_deadline());
        deadline.into_iter().chain(self.lanes.next_alarm().map(|(alarm, _)| alarm)).min()
    }

    /// Whether [`Self::poll_scans`] or [`Self::poll_burial`] has work.
    pub fn has_chores(&self) -> bool {
        !self.lanes.doomed.is_empty()
            || self.members.len() > 0 && self.lanes.wants_scan(self.is_starving())
    }

    /// Scans to run and hand to [`Self::scanned`] before asking again. There are none without a
    /// member, so that an absent group passes over nothing that its next filter may want.
    pub fn poll_scans(&mut self, now: Now) -> Vec<Scan> {
        if self.members.len() == 0 {
            Vec::new()
        } else {
            self.lanes.next_scans(self.is_starving(), now)
        }
    }

    pub fn scanned(&mut self, scan: Scan, now: Now) {
        self.lanes.edit(scan.queue, now, |lane, context| lane.scanned(scan, context));
    }

    pub fn has_proposal(&self) -> bool {
        !self.lanes.dirty.is_empty()
    }

    /// Everything that has changed since the last call. Proposals must be logged in order.
    pub fn take_proposal(&mut self, now: Now) -> Proposal {
        let mut changes = Vec::new();
        while let Some(queue) = self.lanes.dirty.next() {
            let take = |lane: &mut Lane, _: Context<'_>| {
                (lane.take_delta(), std::mem::take(&mut lane.failed))
            };
            let (delta, failed) = self.lanes.edit(queue, now, take);
            changes.push(delta.into_record(self.generation, queue));
            failed.into_iter().for_each(|offsets| self.note(EventKind::Failed, queue, offsets));
        }
        Proposal { changes, events: std::mem::take(&mut self.events) }
    }

    /// Whether it has no member, lease, dead letter or suspect in hand, so that dropping it loses nothing.
    pub fn is_idle(&self) -> bool {
        self.members.len() == 0
            && self.leases.is_empty()
            && self.lanes.doomed.is_empty()
            && self.last_break.is_none()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    fn ready_units(&self, floor: usize) -> u64 {
        if self.leases.len() < LEASES_MAX { self.lanes.ready_units(floor) } else { 0 }
    }

    fn is_starving(&self) -> bool {
        self.lanes.ready_units(0) == 0 && self.members.any_in_line()
    }

    fn lease(
        &mut self,
        queue: QueueId,
        hold: Hold,
        member: Option<MemberId>,
        holder: Arc<Identity>,
        detached: bool,
        now: Now,
    ) -> LeaseId {
        let id = LeaseId(self.issued.end);
        self.issued.end += 1;
        let since = now.instant;
        self.leases.insert(
            id,
            Lease {
                queue,
                hold,
                member,
                holder,
                detached,
                since,
                deadline: None,
                own_deadlines: BTreeMap::new(),
                bytes_per_message: 0,
            },
        );
        id
    }

    fn portions(&self, id: LeaseId) -> Vec<Portion> {
        let lease = &self.leases[&id];
        let progress = &self.lanes.get(lease.queue).expect("a lease has a lane").progress;
        let ranges = lease.hold.ranges().into_iter();
        if progress.retries.is_empty() {
            return ranges.map(|offsets| Portion { offsets, attempt: 1 }).collect();
        }
        let stretches = ranges.flat_map(|offsets| progress.retries_in(offsets));
        stretches
            .map(|(offsets, retry)| Portion { offsets, attempt: retry.failures.saturating_add(1) })
            .collect()
    }

    fn extend(&mut self, id: LeaseId, duration: Duration, now: Now) {
        let lease = self.leases.get_mut(&id).expect("the caller found it");
        let deadline = (now.instant + duration).min(lease.since + LEASE_MAX);
        lease.own_deadlines.clear();
        lease.deadline.replace(deadline).map(|earlier| self.deadlines.remove(&(earlier, id)));
        self.deadlines.insert((deadline, id));
        // No stream's end will tell its holder of a restart, so its keys must stay held across one.
        if lease.detached {
            let until = Timestamp(now.after(deadline.saturating_duration_since(now.instant)).0 + 1);
            self.lanes.edit(lease.queue, now, |lane, _| lane.lend(&lease.hold, id.0, until));
        }
    }

    fn give_back(&mut self, id: LeaseId, offsets: Range<u64>, setback: Setback, now: Now) {
        self.edit_lease(id, now, |lane, hold, context| {
            lane.give_back(hold, offsets, setback, context)
        });
    }

    /// Changes what a lease holds, returns the credit, and ends the lease if nothing is left.
    fn edit_lease<T>(
        &mut self,
        id: LeaseId,
        now: Now,
        edit: impl FnOnce(&mut Lane, &mut Hold, Context<'_>) -> T,
    ) -> Option<T> {
        let lease = self.leases.get_mut(&id)?;
        let before = lease.hold.count();
        let result =
            self.lanes.edit(lease.queue, now, |lane, context| edit(lane, &mut lease.hold, context));
        let (freed, ended) = (before - lease.hold.count(), lease.hold.count() == 0);
        if let Some(member_id) = lease.member {
            let member = self.members.get(member_id).expect("a lease's member exists");
            member.held -= freed;
            member.held_bytes -= freed * lease.bytes_per_message;
            if ended {
                member.leases.remove(&id);
                member.trial.take_if(|trial| *trial == id);
            }
            self.members.credited(member_id);
        }
        if ended {
            lease.deadline.map(|deadline| self.deadlines.remove(&(deadline, id)));
            self.leases.remove(&id);
        }
        Some(result)
    }

    fn note(&mut self, kind: EventKind, queue: QueueId, offsets: Range<u64>) {
        let (generation, subscription) = (self.generation.0, self.subscription.0);
        let event = |offset| Event {
            kind: kind.into(),
            queue: queue.0,
            offset,
            generation,
            subscription,
            due_ms: 0,
        };
        self.events.extend(offsets.map(event));
    }
}
