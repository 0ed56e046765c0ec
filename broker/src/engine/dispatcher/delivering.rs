//! Whose turn it is, and what one delivery holds.

use std::time::Duration;

use apogee_proto::v1::{self, DeadReason, Order};

use super::{
    Dispatcher, Grant, LeaseId, MemberId, Offer,
    lane::{Quota, Setback},
};
use crate::engine::{
    clock::Now,
    excerpt::{Excerpt, Freshness, Room},
};

/// A delivery is cut at about this size.
const DELIVERY_BYTES: u64 = 1 << 20;
/// Deliveries that are out together share no key, so each takes scattered messages, with an envelope
/// and an ack for every stretch. Fewer and larger ones have longer stretches. With their envelopes,
/// these stay under the 4 MiB that gRPC clients take by default.
const KEYED_DELIVERY_BYTES: u64 = 3 << 20;
const KEYED_DELIVERY_MESSAGES: u64 = 16_384;
/// How many deliveries the keys of a queue are spread over. More would overlap better with their
/// acks, but each has to read the same stretch of the log.
const KEYED_DELIVERIES: u64 = 4;
/// An expired backlog is crossed this many messages at a time, however little credit a member has.
const SWEEP_MESSAGES: u64 = 1024;

impl Dispatcher {
    /// A member that should call [`Self::take`] now.
    pub fn poll_call(&mut self) -> Option<MemberId> {
        let floor = self.lanes.floor();
        self.members.call(self.ready_units(floor)).inspect(|_| self.called_floor = floor)
    }

    /// Leases messages to a member. After `None` it waits until [`Self::poll_call`] names it.
    pub fn take(&mut self, id: MemberId, now: Now) -> Option<Offer> {
        // What arrived after its call does not hold a member up. Otherwise a stream of urgent
        // messages that the filter leaves out could keep it waiting for scans for ever.
        let called = self.members.is_called(id).then_some(self.called_floor);
        let floor = called.into_iter().fold(self.lanes.floor(), usize::min);
        let units =
            Some(self.members.share(id, self.ready_units(floor))).filter(|&units| units > 0)?;
        let by_key = self.policy().order == Order::Key && self.lanes.has_keys();
        let member = self.members.get(id)?;
        let (bytes_max, messages_max) = match by_key && !member.terms.detached {
            true => (KEYED_DELIVERY_BYTES, KEYED_DELIVERY_MESSAGES),
            false => (DELIVERY_BYTES, u64::MAX),
        };
        let mut room_bytes = (member.terms.prefetch_bytes - member.held_bytes).min(bytes_max);
        let mut messages =
            member.credit().min(messages_max).min(room_bytes.div_ceil(self.bytes_per_message));
        let mut keyed_messages =
            (KEYED_DELIVERIES * bytes_max / self.bytes_per_message).min(member.terms.prefetch);
        if self.all_expired && messages < SWEEP_MESSAGES {
            // Expired messages take no room, and no room still holds one message.
            (messages, keyed_messages, room_bytes) = (SWEEP_MESSAGES, 4 * SWEEP_MESSAGES, 0);
        }
        let mut quota =
            Quota { messages, units, keyed_messages, packing: member.terms.packing, trial: false };
        let (holder, detached) = (member.terms.identity.clone(), member.terms.detached);

        let mut grants = Vec::new();
        while !quota.is_spent()
            && let Some((level, queue)) = self.lanes.next_ready(floor)
        {
            let hold = self.lanes.edit(queue, now, |lane, context| match level {
                0 => lane.take(false, &mut quota, context),
                _ => lane.take_level(level, &mut quota),
            });
            let lease = self.lease(queue, hold, Some(id), holder.clone(), detached, now);
            grants.push(Grant { lease, queue, portions: self.portions(lease) });
        }
        let member = self.members.get(id)?;
        member.held += messages - quota.messages;
        member.trial = grants.last().filter(|_| quota.trial).map(|grant| grant.lease);
        member.leases.extend(grants.iter().map(|grant| grant.lease));
        let freshness = Freshness { now: now.time, ttl_ms: self.policy().ttl_ms };
        Some(Offer { grants, room: Room::new(room_bytes as usize), freshness })
    }

    /// Starts a lease on what `excerpt` holds, and takes back the rest of its grant.
    pub fn loaded(&mut self, id: LeaseId, mut excerpt: Excerpt, now: Now) -> Option<v1::Delivery> {
        self.all_expired = excerpt.runs.is_empty() && !excerpt.expired.is_empty();
        self.edit_lease(id, now, |lane, hold, context| {
            excerpt
                .expired
                .iter()
                .for_each(|offsets| lane.doom(offsets.clone(), DeadReason::Expired));
            for offsets in excerpt.expired.iter().cloned().chain(Some(excerpt.until..u64::MAX)) {
                lane.give_back(hold, offsets, Setback::Released, context);
            }
        });
        let lease = self.leases.get_mut(&id)?;
        if !excerpt.expired.is_empty() {
            // The later messages of an expired one's key went back with it.
            excerpt.retain(|offset| lease.hold.contains(offset));
        }
        let member =
            lease.member.and_then(|member| self.members.get(member)).expect("it awaits its grant");
        lease.bytes_per_message = (excerpt.bytes as u64).div_ceil(lease.hold.count());
        self.bytes_per_message = lease.bytes_per_message;
        member.held_bytes += lease.bytes_per_message * lease.hold.count();
        member.terms.limit -= lease.hold.count();
        let duration = member.terms.lease;
        self.extend(id, duration, now);
        Some(v1::Delivery { lease: id.0, runs: excerpt.runs })
    }

    /// Keeps a lease from running out while its delivery waits for the disk.
    pub fn hold_back(&mut self, id: LeaseId) {
        let deadline = self.leases.get_mut(&id).and_then(|lease| lease.deadline.take());
        deadline.map(|deadline| self.deadlines.remove(&(deadline, id)));
    }

    /// Gives a lease that was held back its whole `duration`. False if it has ended all the same.
    pub fn hand_out(&mut self, id: LeaseId, duration: Duration, now: Now) -> bool {
        let Some(lease) = self.leases.get_mut(&id) else { return false };
        self.deadlines.insert((*lease.deadline.insert(now.instant + duration), id))
    }
}
