//! What an operator can see of a dispatcher.

use std::{ops::Range, sync::Arc, time::Duration};

use apogee_proto::v1;
use apogee_storage::QueueId;

use super::{Dispatcher, Identity, Lease};
use crate::engine::clock::Now;

const OLDEST_MAX: usize = 20;

#[derive(Debug, Default)]
pub struct Report {
    pub members: Vec<v1::Member>,
    pub leased: u64,
    pub stalled: Option<String>,
    pub oldest: Vec<OldLease>,
}

/// The first message that a lease still holds.
#[derive(Debug)]
pub struct OldLease {
    pub queue: QueueId,
    pub offset: u64,
    pub attempt: u32,
    /// All that the lease holds.
    pub offsets: Vec<Range<u64>>,
    pub holder: Arc<Identity>,
    pub age: Duration,
}

impl Dispatcher {
    pub fn report(&self, now: Now) -> Report {
        let member = |member: &super::members::Member| v1::Member {
            client: member.terms.identity.client.clone(),
            address: member.terms.identity.address.clone(),
            leased: member.held,
        };
        let oldest = self.delivered().take(OLDEST_MAX).map(|(id, lease)| {
            let portions = self.portions(id);
            let first = &portions[0];
            OldLease {
                queue: lease.queue,
                offset: first.offsets.start,
                attempt: first.attempt,
                offsets: portions.iter().map(|portion| portion.offsets.clone()).collect(),
                holder: lease.holder.clone(),
                age: now.instant.saturating_duration_since(lease.since),
            }
        });
        Report {
            members: self.members.iter().map(member).collect(),
            leased: self.delivered().map(|(_, lease)| lease.hold.count()).sum(),
            stalled: self.lanes.hindrance(),
            oldest: oldest.collect(),
        }
    }

    /// Who holds a message now, if anyone does.
    pub fn holder(&self, queue: QueueId, offset: u64) -> Option<&Identity> {
        let holds = |(_, lease): &(_, &Lease)| lease.queue == queue && lease.hold.contains(offset);
        self.delivered().find(holds).map(|(_, lease)| &*lease.holder)
    }

    /// Someone who is a member or holds a lease, if there is anyone.
    pub fn any_consumer(&self) -> Option<&Identity> {
        let members = self.members.iter().map(|member| &*member.terms.identity);
        members.chain(self.delivered().map(|(_, lease)| &*lease.holder)).next()
    }

    /// The leases whose messages were sent to a consumer, oldest first.
    fn delivered(&self) -> impl Iterator<Item = (super::LeaseId, &Lease)> {
        self.leases
            .iter()
            .filter(|(_, lease)| lease.deadline.is_some())
            .map(|(&id, lease)| (id, lease))
    }
}
