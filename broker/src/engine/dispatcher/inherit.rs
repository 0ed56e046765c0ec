//! Rebuilds the leases that outlast a restart: the ordered ones that outlive their call.
//!
//! Their holders do not know of the restart, so their receipts must mean what they did before it.

use std::{sync::Arc, time::Duration};

use super::{
    Dispatcher, Identity, Lease, LeaseId,
    hold::{Hold, Slot, SlotState},
};
use crate::engine::{clock::Now, ledger::Subscription};

impl Dispatcher {
    /// Who consumes from a subscription that has no dispatcher yet, if a logged lease still runs.
    pub fn logged_holder(subscription: &Subscription, now: Now) -> Option<Identity> {
        let mut loans = subscription.queues().values().flat_map(|progress| progress.loans.values());
        loans.any(|loan| loan.until > now.time).then(earlier_caller)
    }

    pub(super) fn inherit_leases(&mut self, subscription: &Subscription, now: Now) {
        let holder = Arc::new(earlier_caller());
        for (&queue, progress) in subscription.queues() {
            for (&offset, loan) in &progress.loans {
                let id = LeaseId(loan.lease);
                let left = Duration::from_millis(loan.until.0.saturating_sub(now.time.0));
                let lease = self.leases.entry(id).or_insert_with(|| {
                    self.deadlines.insert((now.instant + left, id));
                    Lease {
                        queue,
                        hold: Hold::default(),
                        member: None,
                        holder: holder.clone(),
                        detached: true,
                        since: now.instant,
                        deadline: Some(now.instant + left),
                        own_deadlines: Default::default(),
                        bytes_per_message: 0,
                    }
                });
                lease.hold.keyed.push(Slot { offset, key: loan.key, state: SlotState::Out });
                lease.hold.keyed_count += 1;
                let first = self.issued.start.max(id.0 + 1);
                self.issued = first..first;
            }
        }
    }
}

fn earlier_caller() -> Identity {
    Identity { client: String::new(), address: "a caller from before the restart".into() }
}
