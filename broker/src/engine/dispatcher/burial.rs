//! Finishes doomed messages: those out of attempts, rejected or expired.
//!
//! The dispatcher leases them to itself, so a key stays blocked until its letter is safely copied.

use std::ops::Range;

use apogee_proto::v1::{self, DeadReason};
use apogee_storage::{MessageNumber, QueueId, Run, StoredRun};

use super::{
    Dispatcher, LeaseId, Packing, Ticket,
    lane::{Quota, Setback},
};
use crate::engine::{
    Offsets,
    clock::Now,
    copies::Copies,
    excerpt::{Freshness, Portion, Room, excerpt, singles},
    ledger::{Retry, SubscriptionName},
    record::EventKind,
};

const MESSAGES_AT_ONCE_MAX: u64 = 4096;

/// The caller reads [`Self::wanted`], makes [`Self::letters`], and logs them together with the
/// proposal that follows [`Dispatcher::buried`], unless that calls the burial off.
#[derive(Debug)]
pub struct Burial {
    pub queue: QueueId,
    lease: LeaseId,
    doomed: Vec<(Range<u64>, Retry)>,
    keep_expired: bool,
    /// The messages from here on were not read, and wait for the next burial.
    until: u64,
}

impl Burial {
    /// The messages that become dead letters. The others are only counted.
    pub fn wanted(&self) -> Vec<Range<u64>> {
        self.doomed
            .iter()
            .filter(|(_, retry)| self.keeps(retry))
            .map(|(offsets, _)| offsets.clone())
            .collect()
    }

    /// Copies as many of the wanted messages as `stored` holds.
    pub fn letters(&mut self, stored: &[StoredRun], name: SubscriptionName<'_>) -> Vec<Run> {
        let wanted: Vec<_> = self.wanted().into_iter().map(Portion::from).collect();
        let read = excerpt(stored, &wanted, &mut Room::new(usize::MAX), Freshness::ANY);
        if wanted.last().is_some_and(|last| read.until < last.offsets.end) {
            self.until = read.until;
        }
        let mut letters = Copies::default();
        for message in singles(&read.runs) {
            let (_, retry) = &self.doomed
                [self.doomed.partition_point(|(offsets, _)| offsets.end <= message.offset)];
            let origin = v1::Origin {
                topic: name.topic.into(),
                queue: self.queue.0,
                offset: message.offset,
                stored_at_ms: message.run.stored_at_ms,
                group: name.group.into(),
                member: name.member.into(),
                attempts: retry.failures,
                reason: retry.doom.unwrap_or_default().into(),
            };
            letters.bury(MessageNumber(message.number), message.encoded, origin);
        }
        letters.into_runs()
    }

    fn keeps(&self, retry: &Retry) -> bool {
        self.keep_expired || retry.doom != Some(DeadReason::Expired)
    }
}

impl Dispatcher {
    pub fn poll_burial(&mut self, now: Now) -> Option<Burial> {
        let queue = self.lanes.doomed.next()?;
        let mut quota = Quota {
            messages: MESSAGES_AT_ONCE_MAX,
            units: u64::MAX,
            keyed_messages: 0,
            packing: Packing::Paced,
            trial: false,
        };
        let (hold, doomed) = self.lanes.edit(queue, now, |lane, context| {
            let hold = lane.take(true, &mut quota, context);
            let doomed = hold
                .ranges()
                .into_iter()
                .flat_map(|offsets| lane.progress.retries_in(offsets))
                .collect();
            (hold, doomed)
        });
        let lease = self.lease(queue, hold, None, Default::default(), false, now);
        Some(Burial {
            queue,
            lease,
            doomed,
            keep_expired: self.policy().dead_letter_expired,
            until: u64::MAX,
        })
    }

    /// The burial of a message that a consumer holds. Unlike a rejection, it leaves the later
    /// messages of its key with that consumer.
    pub fn condemn(&self, Ticket { lease, queue, offset, .. }: Ticket) -> Burial {
        let retry = self.lanes.get(queue).expect("a lease has a lane").progress.retry(offset);
        let failures = retry.failures.saturating_add(1);
        let retry = Retry { failures, doom: Some(DeadReason::Rejected), ..retry };
        let doomed = vec![(offset..offset + 1, retry)];
        Burial { queue, lease, doomed, keep_expired: false, until: u64::MAX }
    }

    /// Finishes a burial's messages. False if one of them was settled meanwhile, by its consumer or
    /// by a late ack: then the letters must be dropped, and the rest wait for the next burial.
    #[must_use]
    pub fn buried(&mut self, burial: Burial, now: Now) -> bool {
        let held = |lease: &super::Lease| {
            burial.doomed.iter().all(|(offsets, _)| lease.hold.contains(offsets.start))
        };
        if !self.leases.get(&burial.lease).is_some_and(held) {
            return false;
        }
        let passed = &self.lanes.get(burial.queue).expect("a lease has a lane").progress.passed;
        if burial.doomed.iter().any(|(offsets, _)| passed.within(offsets.clone()).next().is_some())
        {
            self.give_back(burial.lease, Offsets::EVERY, Setback::Released, now);
            return false;
        }
        self.give_back(burial.lease, burial.until..u64::MAX, Setback::Released, now);
        for (offsets, retry) in
            burial.doomed.iter().take_while(|(offsets, _)| offsets.start < burial.until)
        {
            let offsets = offsets.start..offsets.end.min(burial.until);
            let expired = retry.doom == Some(DeadReason::Expired);
            self.edit_lease(burial.lease, now, |lane, hold, context| {
                lane.delta.expired += if expired { offsets.end - offsets.start } else { 0 };
                lane.ack(hold, offsets.clone(), context).expect("the burial holds them");
                if burial.keeps(retry) {
                    lane.note_buried(offsets.clone());
                }
            });
            let kind =
                if burial.keeps(retry) { EventKind::DeadLettered } else { EventKind::Expired };
            self.note(kind, burial.queue, offsets);
        }
        true
    }
}
