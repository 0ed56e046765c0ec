//! How the set stands, for operators and for metrics.

use apogee_proto::v1::{self, NodeRole};
use futures_util::future::join_all;
use openraft::LogIndexOptionExt as _;

use super::{Replica, members::matched_entries, types::Voter};
use crate::{engine::members::Member, node::Leader};

/// What this node knows without asking another.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub leads: bool,
    pub has_leader: bool,
    pub term: u64,
    pub voters: usize,
    pub entries: u64,
    /// On the leader: each member's id, whether it answers, and how many entries it lacks.
    pub members: Vec<(u64, bool, u64)>,
}

impl Replica {
    pub fn figures(&self) -> Figures {
        let Some(metrics) = self.raft.get().map(Self::metrics) else { return Figures::default() };
        let (leads, entries) = (self.orders.lock().is_some(), metrics.last_log_index.next_index());
        let members =
            metrics.membership_config.nodes().filter(|_| leads).map(|(&voter, member)| {
                let lag = entries.saturating_sub(matched_entries(&metrics, voter));
                (member.node, self.answers(&metrics, voter), lag)
            });
        Figures {
            has_leader: leads || matches!(*self.stage.leader.borrow(), Leader::At(_)),
            term: metrics.current_term,
            voters: metrics.membership_config.voter_ids().count(),
            members: members.collect(),
            leads,
            entries,
        }
    }

    pub async fn status(&self) -> v1::ClusterStatus {
        let metrics = self.raft.get().map(Self::metrics);
        let (leader, problem) = match self.stage.leader.borrow().clone() {
            _ if self.orders.lock().is_some() => (self.config.node, String::new()),
            Leader::At(leader) => (leader.node, String::new()),
            Leader::Unknown(problem) => (0, problem),
        };
        let mut listed: Vec<(Option<Voter>, Member, NodeRole)> = Vec::new();
        for members in metrics.iter().map(|metrics| &metrics.membership_config) {
            listed.extend(members.nodes().map(|(&voter, member)| {
                let role = match members.voter_ids().any(|other| other == voter) {
                    _ if member.node == leader => NodeRole::Leader,
                    true => NodeRole::Follower,
                    false => NodeRole::Learner,
                };
                (Some(voter), member.clone(), role)
            }));
        }
        if listed.is_empty() {
            listed.extend(self.listed_peers().map(|peer| (None, peer, NodeRole::Unspecified)));
        }
        listed.sort_by_key(|(_, member, _)| member.node);

        let asked = listed.into_iter().map(|(voter, member, role)| self.ask(voter, member, role));
        let mut nodes = join_all(asked).await;
        let longest = nodes.iter().filter_map(|node| node.entries).max().unwrap_or(0);
        nodes.iter_mut().for_each(|node| node.lag_entries = node.entries.map(|own| longest - own));
        v1::ClusterStatus {
            set: self.seat().map(|seat| format!("{:016x}", seat.set)).unwrap_or_default(),
            node: self.config.node,
            term: metrics.map_or(0, |metrics| metrics.current_term),
            leader,
            nodes,
            problem,
        }
    }

    async fn ask(&self, voter: Option<Voter>, member: Member, role: NodeRole) -> v1::NodeStatus {
        let answer = self.network.dialer.introduce(&member).await.and_then(|found| {
            if voter.is_none_or(|voter| voter == found.voter) {
                return Ok(found);
            }
            let Member { node, address } = &member;
            Err(match found.set {
                0 if !found.has_data => format!(
                    "{member} has lost its store; run `apogee cluster replace {node} {node}={address}`"
                ),
                _ => format!(
                    "{member} runs on a store that is not the set's; start it on its own folder, \
                     or on an empty one and replace it"
                ),
            })
        });
        let Member { node, address } = member;
        let known = v1::NodeStatus { node, address, role: role.into(), ..Default::default() };
        match answer {
            Err(problem) => v1::NodeStatus { problem, ..known },
            Ok(found) => v1::NodeStatus {
                up: true,
                problem: found.problem,
                entries: Some(found.entries),
                remoting_address: found.remoting_address,
                http_address: found.http_address,
                version: found.version,
                ..known
            },
        }
    }
}
