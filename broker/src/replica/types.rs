//! Our entries, votes and members as openraft sees them, and as they travel.
//!
//! Consensus knows a node by its store's random *voter* id, never by the id that operators give it.
//! So a node that has lost its disk is a stranger, whatever it is called, and cannot vote twice.

use std::{collections::BTreeMap, fmt, sync::Arc};

use apogee_proto::v1;
use apogee_storage::{self as storage, LogIndex, Payload, Timestamp};
use openraft::{EntryPayload, entry::RaftEntry, type_config::alias};
use prost::Message as _;

pub use crate::engine::members::Voter;
use crate::engine::members::{self, Member};

openraft::declare_raft_types!(pub Types: D = Proposal, R = (), Node = Member, Entry = Entry);

pub type Raft = openraft::Raft<Types, super::machine::Machine>;
pub type LeaderId = alias::LeaderIdOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = alias::MembershipOf<Types>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

/// What the sequencer made. Consensus gives it its place in the log.
#[derive(Debug)]
pub struct Proposal {
    pub time: Timestamp,
    pub payload: Payload,
}

/// The disk, the ledger and every follower's stream share one copy.
#[derive(Clone, Debug)]
pub struct Entry {
    leader: LeaderId,
    pub stored: Arc<storage::Entry>,
}

impl From<storage::Entry> for Entry {
    fn from(stored: storage::Entry) -> Self {
        Self { leader: log_id(stored.id).leader_id, stored: Arc::new(stored) }
    }
}

impl Entry {
    /// Whether a sequencer of `leader` made it, and not consensus itself.
    pub fn is_proposal_of(&self, leader: &LeaderId) -> bool {
        self.leader == *leader
            && matches!(self.stored.payload, Payload::Control(_) | Payload::Runs { .. })
    }
}

impl RaftEntry for Entry {
    type CommittedLeaderId = LeaderId;
    type Payload = alias::PayloadOf<Types>;

    /// Consensus reads no clock, so the log gives its own entries the time of the one before.
    fn new(id: LogId, payload: Self::Payload) -> Self {
        let (time, payload) = match payload {
            EntryPayload::Normal(Proposal { time, payload }) => (time, payload),
            EntryPayload::Blank => (Timestamp(0), Payload::Blank),
            EntryPayload::Membership(members) => {
                (Timestamp(0), Payload::Membership(stored_members(&members).encode_to_vec().into()))
            }
        };
        let LeaderId { term, node_id: leader } = id.leader_id;
        let id = storage::LogId { term, leader, index: LogIndex(id.index) };
        storage::Entry { id, time, payload }.into()
    }

    fn log_id_parts(&self) -> (&LeaderId, u64) {
        (&self.leader, self.stored.id.index.0)
    }

    fn get_membership(&self) -> Option<Membership> {
        members::Members::of(&self.stored).map(|found| membership(&found.membership))
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.log_id().fmt(formatter)
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "an entry of time {}", self.time)
    }
}

pub fn log_id(id: storage::LogId) -> LogId {
    LogId::new(LeaderId { term: id.term, node_id: id.leader }, id.index.0)
}

fn stored_members(members: &Membership) -> members::Membership {
    let electorate = |voters: &std::collections::BTreeSet<Voter>| members::Electorate {
        voters: voters.iter().copied().collect(),
    };
    members::Membership {
        electorates: members.get_joint_config().iter().map(electorate).collect(),
        members: members.nodes().map(|(&voter, member)| (voter, member.clone())).collect(),
        ..Default::default()
    }
}

fn membership(stored: &members::Membership) -> Membership {
    let electorates = stored.electorates.iter().map(|it| it.voters.iter().copied().collect());
    let members: BTreeMap<Voter, Member> = stored.members.clone();
    Membership::new(electorates.collect(), members).expect("consensus lists every voter")
}

pub fn stored_membership(members: Option<&members::Members>) -> StoredMembership {
    members.map_or_else(Default::default, |members| {
        let id =
            LogId::new(LeaderId { term: members.term, node_id: members.leader }, members.index);
        StoredMembership::new(Some(id), membership(&members.membership))
    })
}

/// Converts between openraft's types and their likenesses on the wire or on the disk.
pub trait Like<T> {
    fn of(value: T) -> Self;
    fn get(self) -> T;
}

impl Like<LogId> for v1::PeerLogId {
    fn of(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }

    fn get(self) -> LogId {
        LogId::new(LeaderId { term: self.term, node_id: self.leader }, self.index)
    }
}

macro_rules! like_a_vote {
    ($($likeness:ty),*) => {$(
        impl Like<Vote> for $likeness {
            fn of(Vote { leader_id, committed }: Vote) -> Self {
                Self { term: leader_id.term, leader: leader_id.node_id, committed }
            }

            fn get(self) -> Vote {
                let leader_id = LeaderId { term: self.term, node_id: self.leader };
                Vote { leader_id, committed: self.committed }
            }
        }
    )*};
}

like_a_vote!(v1::PeerVote, storage::Vote);

impl<T, L: Like<T>> Like<Option<T>> for Option<L> {
    fn of(value: Option<T>) -> Self {
        value.map(L::of)
    }

    fn get(self) -> Option<T> {
        self.map(L::get)
    }
}
