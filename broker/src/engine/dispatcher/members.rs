//! A dispatcher's members: their credit, and whose turn it is.
//!
//! Members fetch their own deliveries, so one whose connection is blocked takes nothing. Those who
//! found nothing wait in line, and are *called* in that order when messages are ready.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{LeaseId, Packing};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(u64);

/// Who a member is, as operators see it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub client: String,
    pub address: String,
}

impl std::fmt::Display for Identity {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &*self.client {
            "" => formatter.write_str(&self.address),
            client => write!(formatter, "{client} at {}", self.address),
        }
    }
}

/// What a member asks for when it joins.
#[derive(Clone, Debug)]
pub struct Terms {
    pub identity: Arc<Identity>,
    pub lease: Duration,
    pub prefetch: u64,
    pub prefetch_bytes: u64,
    /// The most messages that it takes in all.
    pub limit: u64,
    /// It is one call, and its leases outlive it.
    pub detached: bool,
    pub packing: Packing,
}

#[derive(Debug)]
pub struct Member {
    pub terms: Terms,
    pub leases: BTreeSet<LeaseId>,
    pub held: u64,
    pub held_bytes: u64,
    /// Its lease that holds a suspect. It has no credit until that ends.
    pub trial: Option<LeaseId>,
    turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    /// Busy with a delivery; it will ask again by itself.
    Away,
    OutOfCredit,
    InLine,
    Called,
}

impl Member {
    pub fn credit(&self) -> u64 {
        let has_bytes = self.held_bytes < self.terms.prefetch_bytes;
        if has_bytes && self.trial.is_none() {
            self.terms.prefetch.saturating_sub(self.held).min(self.terms.limit)
        } else {
            0
        }
    }
}

#[derive(Debug, Default)]
pub struct Members {
    members: BTreeMap<MemberId, Member>,
    line: VecDeque<MemberId>,
    called: u64,
    joined: u64,
}

impl Members {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    pub fn get(&mut self, id: MemberId) -> Option<&mut Member> {
        self.members.get_mut(&id)
    }

    pub fn any_in_line(&self) -> bool {
        !self.line.is_empty()
    }

    pub fn is_called(&self, id: MemberId) -> bool {
        self.members.get(&id).is_some_and(|member| member.turn == Turn::Called)
    }

    pub fn join(&mut self, terms: Terms) -> MemberId {
        self.joined += 1;
        let member = Member {
            terms,
            leases: BTreeSet::new(),
            held: 0,
            held_bytes: 0,
            trial: None,
            turn: Turn::Away,
        };
        self.members.insert(MemberId(self.joined), member);
        MemberId(self.joined)
    }

    pub fn leave(&mut self, id: MemberId) -> Option<Member> {
        let member = self.members.remove(&id)?;
        match member.turn {
            Turn::InLine => self.line.retain(|&waiting| waiting != id),
            Turn::Called => self.called -= 1,
            Turn::Away | Turn::OutOfCredit => {}
        }
        Some(member)
    }

    /// How many of `ready` units a member may take now. With 0, it must wait to be called.
    pub fn share(&mut self, id: MemberId, ready: u64) -> u64 {
        let Some(member) = self.members.get_mut(&id) else { return 0 };
        let share = match member.turn {
            Turn::InLine => return 0,
            Turn::Called => {
                self.called -= 1;
                ready.div_ceil(self.called + 1)
            }
            Turn::Away | Turn::OutOfCredit if self.called == 0 && self.line.is_empty() => ready,
            Turn::Away | Turn::OutOfCredit => 0,
        };
        member.turn = match (member.credit(), share) {
            (0, _) => Turn::OutOfCredit,
            (_, 0) => {
                self.line.push_back(id);
                Turn::InLine
            }
            _ => Turn::Away,
        };
        if member.turn == Turn::Away { share } else { 0 }
    }

    /// Puts a member back in line if it was out of credit and no longer is.
    pub fn credited(&mut self, id: MemberId) {
        if let Some(member) = self.members.get_mut(&id)
            && member.turn == Turn::OutOfCredit
            && member.credit() > 0
        {
            member.turn = Turn::InLine;
            self.line.push_back(id);
        }
    }

    /// The next member to call, while `ready` units can give each something.
    pub fn call(&mut self, ready: u64) -> Option<MemberId> {
        let id = self.line.pop_front_if(|_| self.called < ready)?;
        self.members.get_mut(&id).expect("those in line are members").turn = Turn::Called;
        self.called += 1;
        Some(id)
    }
}
