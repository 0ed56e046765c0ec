//! Consumers that answer, extend and give up on each message by itself, with a call for each.
//!
//! Their receipts are strict: one settles a message only while its own delivery still holds it. The
//! messages of a delivery share a lease until one is extended, and then each has its own deadline.

use std::time::{Duration, Instant};

use apogee_storage::{QueueId, Timestamp};

use super::{Dispatcher, LeaseId, lane::Setback};
use crate::engine::{Error, Offsets, Result, clock::Now, limits::LEASE_MAX};

/// How a consumer works through one delivery, and so what the delivery may hold of each order key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Packing {
    /// It keeps each key in order by itself. A key's share grows while its deliveries succeed.
    #[default]
    Paced,
    /// It takes the messages in any order, so it gets one of each key.
    Heads,
    /// It takes them in order, and gets as many of each key as it asks for.
    Stretches,
    /// It takes them in order, and deliveries side by side. Each holds one key, so that a slow key
    /// delays no other.
    OneKey,
}

/// One message of one delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub lease: LeaseId,
    pub queue: QueueId,
    pub offset: u64,
    pub attempt: u32,
}

/// What has become of a [`Ticket`]'s delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    Held,
    /// A restart ended its lease, and the message has been neither failed nor leased since.
    Interrupted,
    Finished,
    Lost,
}

impl Dispatcher {
    pub fn holds(&self, ticket: Ticket) -> bool {
        self.leases.get(&ticket.lease).is_some_and(|lease| {
            lease.queue == ticket.queue
                && lease.deadline.is_some()
                && lease.hold.contains(ticket.offset)
        })
    }

    pub fn tenure(&self, ticket: Ticket) -> Result<Tenure> {
        let Ticket { lease, queue, offset, attempt } = ticket;
        let issued = (self.generation.0..self.issued.end).contains(&lease.0);
        let lane = self.lanes.get(queue).filter(|lane| issued && offset < lane.bounds.end);
        let progress = &lane.ok_or(Error::UnknownReceipt)?.progress;
        Ok(match () {
            () if self.holds(ticket) => Tenure::Held,
            () if progress.passed.contains(offset) => Tenure::Finished,
            () if lease.0 < self.issued.start
                && progress.retry(offset).failures < attempt
                && self.holder(queue, offset).is_none() =>
            {
                Tenure::Interrupted
            }
            () => Tenure::Lost,
        })
    }

    /// Makes the lease of one held message last `duration` from now.
    pub fn extend_one(&mut self, ticket: Ticket, duration: Duration, now: Now) {
        let lease = self.leases.get_mut(&ticket.lease).expect("the caller found it");
        if lease.own_deadlines.is_empty() {
            let shared = lease.deadline.expect("it was delivered");
            let offsets = lease.hold.ranges().into_iter().flatten();
            lease.own_deadlines = offsets.map(|offset| (offset, shared)).collect();
        }
        let deadline = (now.instant + duration).min(lease.since + LEASE_MAX);
        lease.own_deadlines.insert(ticket.offset, deadline);
        let last = lease.own_deadlines.values().copied().fold(deadline, Instant::max);
        let until = Timestamp(now.after(last.saturating_duration_since(now.instant)).0 + 1);
        self.lanes.edit(lease.queue, now, |lane, _| lane.lend(&lease.hold, ticket.lease.0, until));
        self.follow_own_deadlines(ticket.lease);
    }

    /// Ends a lease whose holder will not answer it. That counts no attempt.
    pub fn release(&mut self, id: LeaseId, now: Now) {
        self.give_back(id, Offsets::EVERY, Setback::Released, now);
    }

    /// Takes back those of a lease's messages whose time had run out at `noticed`.
    pub(super) fn expire(&mut self, id: LeaseId, noticed: Instant, now: Now) {
        let failed = Setback::Failed(Some(Duration::ZERO));
        let own = &mut self.leases.get_mut(&id).expect("a deadline has a lease").own_deadlines;
        let over: Vec<_> = own.extract_if(.., |_, deadline| *deadline <= noticed).collect();
        if own.is_empty() {
            return self.give_back(id, Offsets::EVERY, failed, now);
        }
        over.into_iter()
            .for_each(|(offset, _)| self.give_back(id, offset..offset + 1, failed, now));
        self.follow_own_deadlines(id);
    }

    fn follow_own_deadlines(&mut self, id: LeaseId) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        let first = *lease.own_deadlines.values().min().expect("each held message has one");
        lease.deadline.replace(first).map(|earlier| self.deadlines.remove(&(earlier, id)));
        self.deadlines.insert((first, id));
    }
}
