//! How members come and go, and what becomes of their leases.

use super::{Dispatcher, Lease, MemberId, Terms, lane::Setback};
use crate::engine::{Error, Offsets, Result, clock::Now};

const MEMBERS_MAX: usize = 65_536;

impl Dispatcher {
    pub fn join(&mut self, terms: Terms) -> Result<MemberId> {
        if self.members.len() >= MEMBERS_MAX {
            return Err(Error::LimitReached {
                what: "members in this group",
                limit: MEMBERS_MAX,
                remedy: "use fewer consumers, each with more workers",
            });
        }
        Ok(self.members.join(terms))
    }

    /// Ends a member's leases, but for those that a detached one was sent. That counts no attempt:
    /// most of what a member has prefetched, it has never seen.
    pub fn leave(&mut self, id: MemberId, now: Now) {
        for id in self.members.leave(id).into_iter().flat_map(|member| member.leases) {
            let lease = self.leases.get_mut(&id).expect("a member's leases exist");
            lease.member = None;
            if !lease.detached || lease.deadline.is_none() {
                self.give_back(id, Offsets::EVERY, Setback::Released, now);
            }
        }
    }

    /// As [`Self::leave`], for a member whose stream broke, as it does when its program crashes.
    pub fn lose(&mut self, id: MemberId, now: Now) {
        let Some(member) = self.members.get(id) else { return };
        let (leases, alone) = (member.leases.clone(), member.held == 1);
        for id in leases {
            let Lease { queue, hold, deadline: Some(_), .. } = &self.leases[&id] else { continue };
            self.last_break = Some(now.instant);
            let held = hold.ranges();
            let guilty = self.lanes.edit(*queue, now, |lane, _| {
                let guilty = alone && lane.suspects.contains(held[0].start);
                held.into_iter().for_each(|offsets| lane.suspects.count_break(offsets));
                guilty
            });
            if guilty {
                self.give_back(id, Offsets::EVERY, Setback::Failed(None), now);
            }
        }
        self.leave(id, now);
    }
}
