//! Changing who belongs to the set, and who leads it.
//!
//! A node is added as a learner, and `upkeep` gives it its vote once it has caught up. No change is
//! made that would leave the set without a majority that answers.

use std::collections::BTreeSet;

use apogee_proto::v1;
use futures_util::{
    StreamExt as _,
    future::{join_all, ready},
    stream::FuturesUnordered,
};
use openraft::{
    ChangeMembers, Instant as _, LogIdOptionExt as _, RaftMetrics,
    async_runtime::WatchReceiver as _,
};
use tokio::time::timeout;

use super::{
    Replica,
    leading::Task,
    types::{Raft, Types, Voter},
};
use crate::{
    engine::{
        Error, Result,
        members::{
            Member,
            changes::{self, Addition},
        },
    },
    node::Leader,
};

impl Replica {
    pub async fn add_node(&self, request: v1::AddNodeRequest) -> Result<()> {
        let v1::AddNodeRequest { node, address, replaces } = request;
        let (newcomer, metrics) =
            (Member::checked(node, &address)?, Self::metrics(self.leading()?));
        let members = &metrics.membership_config;
        if !newcomer.is_local() && self.config.secret.is_none() {
            return Err(Error::SetConflict(format!(
                "{newcomer} is beyond loopback; restart each node with --peer-secret-file first"
            )));
        }
        let found = self.network.dialer.introduce(&newcomer).await.map_err(Error::SetConflict)?;
        let members = members.nodes().map(|(&voter, member)| (voter, member.clone())).collect();
        let set = self.seat().map_or(0, |seat| seat.set);
        let change = match changes::check_addition(set, &members, &newcomer, &found, replaces)? {
            Addition::Done => return Ok(()),
            Addition::Moved => ChangeMembers::SetNodes([(found.voter, newcomer)].into()),
            Addition::New => {
                if replaces != 0 {
                    self.remove_node(replaces).await?;
                }
                tracing::info!("adding {newcomer}");
                ChangeMembers::AddNodes([(found.voter, newcomer)].into())
            }
        };
        self.order(Task::Change(change)).await
    }

    pub async fn remove_node(&self, node: u64) -> Result<()> {
        let metrics = Self::metrics(self.leading()?);
        let leaving = voter_of(&metrics, node)?;
        let staying: Vec<_> =
            metrics.membership_config.voter_ids().filter(|&voter| voter != leaving).collect();
        let asked = staying.iter().map(|&voter| self.ask_now(&metrics, voter));
        let answering = join_all(asked).await.into_iter().flatten().count();
        changes::check_removal(node, staying.len(), answering)?;
        if leaving == metrics.id {
            self.hand_over(0).await?;
            return Err(self.stage.leader.borrow().refusal());
        }
        tracing::info!("removing node {node}");
        let leaving = BTreeSet::from([leaving]);
        let change = match staying.len() == metrics.membership_config.voter_ids().count() {
            true => ChangeMembers::RemoveNodes(leaving),
            false => ChangeMembers::RemoveVoters(leaving),
        };
        self.order(Task::Change(change)).await
    }

    /// Returns once `node` leads, or with 0, whichever other voter is the first to be ready.
    pub async fn hand_over(&self, node: u64) -> Result<()> {
        let metrics = Self::metrics(self.leading()?);
        let asked = (node != 0).then(|| voter_of(&metrics, node)).transpose()?;
        if asked == Some(metrics.id) {
            return Ok(());
        }
        let wanted = |voter| asked.is_none_or(|it| it == voter);
        let Some(successor) = self.successor(&metrics, |voter, _| wanted(voter)).await else {
            let who =
                if node == 0 { "no other voter is".into() } else { format!("node {node} is not") };
            return Err(Error::SetConflict(format!(
                "{who} up, voting and caught up, so the lead stays; see `apogee cluster status`"
            )));
        };
        self.hand_over_to(successor).await
    }

    /// What `voter` says now. One that answered a moment ago may have died since, and a change that
    /// counted on it would leave the set without a leader.
    async fn ask_now(
        &self,
        metrics: &RaftMetrics<Types>,
        voter: Voter,
    ) -> Option<v1::PeerIntroduction> {
        if voter == metrics.id {
            return Some(self.introduction());
        }
        let member = metrics.membership_config.get_node(&voter);
        let member = member.filter(|_| self.answers(metrics, voter))?;
        self.network.dialer.introduce(member).await.ok().filter(|found| found.voter == voter)
    }

    /// The first other voter that answers now, is `wanted`, and has caught up.
    pub(super) async fn successor(
        &self,
        metrics: &RaftMetrics<Types>,
        wanted: impl Fn(Voter, &v1::PeerIntroduction) -> bool,
    ) -> Option<Voter> {
        let others = metrics.membership_config.voter_ids().filter(|&voter| voter != metrics.id);
        let wanted = &wanted;
        let fit = |voter| async move {
            let is_fit = wanted(voter, &self.ask_now(metrics, voter).await?);
            self.close_behind(is_fit.then_some(voter)).await
        };
        FuturesUnordered::from_iter(others.map(fit)).filter_map(ready).next().await
    }

    pub(super) async fn hand_over_to(&self, successor: Voter) -> Result<()> {
        let mut leader = self.stage.leader.subscribe();
        self.order(Task::HandOver(successor)).await?;
        let elected = leader.wait_for(|leader| matches!(leader, Leader::At(_)));
        timeout(self.config.lease() * 4, elected).await.map(drop).map_err(|_| Error::Deposed)
    }

    /// `voter`, if within a lease it gets all that is committed now.
    pub(super) async fn close_behind(&self, voter: Option<Voter>) -> Option<Voter> {
        let (voter, mut all) = (voter?, self.raft.get()?.metrics());
        let goal = all.borrow_watched().local_committed.next_index();
        let arrives = async {
            while matched_entries(&all.borrow_watched(), voter) < goal {
                all.changed().await.ok()?;
            }
            Some(voter)
        };
        timeout(self.config.lease(), arrives).await.ok()?
    }

    fn leading(&self) -> Result<&Raft> {
        let raft = self.raft.get().filter(|_| self.orders.lock().is_some());
        raft.ok_or_else(|| self.stage.leader.borrow().refusal())
    }

    /// On the leader: whether `voter` has answered within a lease.
    pub(super) fn answers(&self, metrics: &RaftMetrics<Types>, voter: Voter) -> bool {
        let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&voter)?);
        voter == metrics.id || heard.is_some_and(|at| at.elapsed() < self.config.lease())
    }
}

/// On the leader: how many entries `voter` is known to have synced.
pub(super) fn matched_entries(metrics: &RaftMetrics<Types>, voter: Voter) -> u64 {
    metrics.replication.as_ref().and_then(|all| *all.get(&voter)?).next_index()
}

fn voter_of(metrics: &RaftMetrics<Types>, node: u64) -> Result<Voter> {
    let found = metrics.membership_config.nodes().find(|(_, member)| member.node == node);
    found.map(|(&voter, _)| voter).ok_or(Error::NoNode(node))
}
