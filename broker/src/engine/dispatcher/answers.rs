//! What consumers say of their deliveries: acks, nacks and renewals.
//!
//! An ack may be for a delivery of an earlier dispatcher, and so for a message whose key this one
//! does not know yet. It is refused unless the caller first runs the scans that tell.

use std::time::Duration;

use apogee_proto::v1::{self, Outcome};
use apogee_storage::QueueId;

use super::{
    Dispatcher, LeaseId, Scan,
    hold::Hold,
    lane::{Context, Lane, Standing},
    scan::Purpose,
};
use crate::engine::{Error, Offsets, Result, clock::Now};

impl Dispatcher {
    /// The scans to run before [`Self::answer`], if `answers` ack an earlier dispatcher's deliveries.
    /// Each of their queues then needs its [`Self::restoring_scan`]s.
    pub fn identifying_scans(&self, answers: &[v1::Answer]) -> Vec<Scan> {
        let mut acked = std::collections::BTreeMap::<_, Offsets>::new();
        for answer in answers.iter().filter(|answer| answer.lease < self.issued.start) {
            let (id, queue) = (LeaseId(answer.lease), QueueId(answer.queue));
            if answer.outcome() == Outcome::Ack && self.standing(id, queue) == Standing::Inherited {
                let end = answer.offset.saturating_add(answer.count.into());
                let stored_end = self.lanes.get(queue).map_or(0, |lane| lane.bounds.end);
                acked.entry(queue).or_default().insert(answer.offset..end.min(stored_end));
            }
        }
        let mut scans = Vec::new();
        for (queue, acked) in acked {
            let Some(lane) = self.lanes.get(queue) else { continue };
            let unmet = acked.ranges().flat_map(|offsets| lane.unmet(offsets));
            let scan = |offsets| Scan::new(queue, offsets, self.policy().order, Purpose::Identify);
            scans.extend(unmet.map(scan));
        }
        scans
    }

    /// The next scan for what an earlier dispatcher had in hand in `queue`, until all is found.
    pub fn restoring_scan(&mut self, queue: QueueId, now: Now) -> Option<Scan> {
        self.lanes.edit(queue, now, |lane, context| {
            lane.is_restoring().then(|| lane.next_scan(queue, false, true, context))
        })
    }

    /// Applies a consumer's answers to deliveries of this generation, in order, and returns the
    /// place and the error of each that was refused.
    pub fn answer(&mut self, answers: &[v1::Answer], now: Now) -> Vec<(u32, Error)> {
        let (mut refusals, mut places) = (Vec::new(), 0..);
        for answers in
            answers.chunk_by(|one, next| (one.lease, one.queue) == (next.lease, next.queue))
        {
            let (id, queue) = (LeaseId(answers[0].lease), QueueId(answers[0].queue));
            let answers = answers.iter().zip(&mut places);
            let standing = self.standing(id, queue);
            if standing == Standing::Unknown || self.lanes.get(queue).is_none() {
                refusals.extend(answers.map(|(_, place)| (place, Error::UnknownReceipt)));
                continue;
            }
            let apply = |lane: &mut Lane, hold: &mut Hold, context: Context<'_>| {
                let refuse = |(answer, place)| {
                    Some((place, lane.answer(hold, standing, answer, context).err()?))
                };
                refusals.extend(answers.filter_map(refuse));
            };
            match standing {
                Standing::Live => _ = self.edit_lease(id, now, apply),
                _ => self
                    .lanes
                    .edit(queue, now, |lane, context| apply(lane, &mut Hold::default(), context)),
            }
        }
        let acks =
            |own: &v1::Answer| u64::from(own.count) * u64::from(own.outcome() == Outcome::Ack);
        let refused: u64 = refusals.iter().map(|&(place, _)| acks(&answers[place as usize])).sum();
        self.acked += answers.iter().map(acks).sum::<u64>() - refused;
        refusals
    }

    /// How many messages were acked since the last call.
    pub fn take_acked(&mut self) -> u64 {
        std::mem::take(&mut self.acked)
    }

    /// Makes a lease last `duration` from now.
    pub fn renew(&mut self, id: LeaseId, duration: Duration, now: Now) -> Result<()> {
        if !(self.generation.0..self.issued.end).contains(&id.0) {
            return Err(Error::UnknownReceipt);
        }
        self.leases.get(&id).and_then(|lease| lease.deadline).ok_or(Error::LeaseLost)?;
        self.extend(id, duration, now);
        Ok(())
    }

    fn standing(&self, id: LeaseId, queue: QueueId) -> Standing {
        match self.leases.get(&id) {
            Some(lease) if lease.queue == queue && lease.deadline.is_some() => Standing::Live,
            None if self.issued.contains(&id.0) => Standing::Ended,
            None if (self.generation.0..self.issued.start).contains(&id.0) => Standing::Inherited,
            _ => Standing::Unknown,
        }
    }
}
