//! Following and leading, one after the other.
//!
//! A tenure begins with a blank entry. Once that is applied, so is all before it, and the sequencer
//! starts from the ledger. Each group of its entries names the one that it must follow, so Raft
//! takes them without a gap or not at all. A refusal, a higher vote or a lapsed lease ends the tenure.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_storage::Entry;
use futures_util::{StreamExt as _, stream::FuturesUnordered};
use openraft::{
    ChangeMembers, Instant as _, RaftMetrics,
    async_runtime::WatchReceiver as _,
    errors::Fatal,
    impls::ProgressResponder,
    raft::{ClientWriteResult, WriteOption},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{
    Replica,
    members::matched_entries,
    types::{LogId, Proposal, Raft, Types, Voter},
};
use crate::{
    engine::{Error, Result, clock, members::Member},
    node::{Leader, Mandate, Tenure, Whereabouts},
};

/// How often the lease and the leader's silence are looked at.
const TICK: Duration = Duration::from_millis(25);
/// A follower names no leader that it has not heard for this many heartbeats.
const HEARTBEATS_MISSED_MAX: u32 = 3;

/// Work that must fall between two groups of proposals.
#[derive(Debug)]
pub enum Task {
    Change(ChangeMembers<Voter, Member>),
    HandOver(Voter),
    /// Confirms what was begun, before a stop without a successor.
    Finish,
}

pub type Order = (Task, oneshot::Sender<Result<()>>);

impl Replica {
    /// Returns once Raft has stopped.
    pub(super) async fn take_part(&self, raft: &Raft) -> Fatal<Types> {
        loop {
            if let Err(fatal) = self.follow(raft).await {
                return fatal;
            }
            let deposed = self.deposed(raft);
            tokio::select! {
                () = self.lead(raft) => {}
                cause = deposed => tracing::info!("this node's lead ends, as {cause}"),
            }
            self.step_down();
        }
    }

    pub(super) fn step_down(&self) {
        self.orders.lock().take();
        self.stage.follow();
    }

    /// Has the leader's loop do `task`.
    pub(super) async fn order(&self, task: Task) -> Result<()> {
        let orders = self.orders.lock().clone();
        let (done, outcome) = oneshot::channel();
        let refusal = || self.stage.leader.borrow().refusal();
        orders.ok_or_else(refusal)?.send((task, done)).await.map_err(|_| refusal())?;
        outcome.await.unwrap_or(Err(Error::Deposed))
    }

    /// Keeps naming the leader until this node is that, with a majority behind it.
    async fn follow(&self, raft: &Raft) -> std::result::Result<(), Fatal<Types>> {
        let (mut roles, mut all) = (raft.server_metrics(), raft.metrics());
        let mut introduced = None;
        loop {
            let metrics = Self::metrics(raft);
            metrics.running_state.clone()?;
            if self.mandate(&metrics).is_some() {
                return Ok(());
            }
            let leader = self.find_leader(&metrics, &mut introduced).await;
            let is_settled = matches!(leader, Leader::At(_));
            self.announce(leader);
            tokio::select! {
                _ = roles.changed() => {}
                _ = all.changed(), if !is_settled => {}
                () = sleep(TICK) => {}
            }
        }
    }

    async fn find_leader(
        &self,
        metrics: &RaftMetrics<Types>,
        introduced: &mut Option<(u64, Arc<Whereabouts>)>,
    ) -> Leader {
        let members = &metrics.membership_config;
        let silence_max = self.config.heartbeat() * HEARTBEATS_MISSED_MAX;
        let heard = metrics.last_leader_contact.is_some_and(|at| at.elapsed() < silence_max);
        let leader = metrics.current_leader.filter(|&leader| heard && leader != metrics.id);
        let Some(member) = leader.and_then(|leader| members.get_node(&leader)) else {
            let voters = members.voter_ids().count();
            return Leader::Unknown(match members.get_node(&metrics.id) {
                Some(_) => format!(
                    "node {} is not in touch with a majority of the set's {voters} voters, or an \
                     election is under way; see `apogee cluster status`",
                    self.config.node
                ),
                None => format!(
                    "node {} has yet to catch up, or was removed from its set; ask another node",
                    self.config.node
                ),
            });
        };
        if let Some((_, known)) = introduced.as_ref().filter(|it| it.0 == metrics.current_term) {
            return Leader::At(known.clone());
        }
        let answer = timeout(self.config.heartbeat(), self.network.dialer.introduce(member)).await;
        let answer = answer.ok().and_then(std::result::Result::ok);
        let is_whole = answer.is_some();
        let answer = answer.unwrap_or_default();
        let leader = Arc::new(Whereabouts {
            node: member.node,
            grpc: member.address.clone(),
            remoting: answer.remoting_address,
            http: answer.http_address,
        });
        *introduced = is_whole.then(|| (metrics.current_term, leader.clone()));
        Leader::At(leader)
    }

    /// `None` unless this node leads, with a majority behind it.
    fn mandate(&self, metrics: &RaftMetrics<Types>) -> Option<Mandate> {
        let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
        let now = Instant::now();
        let silence = if is_alone { Duration::ZERO } else { metrics.last_quorum_acked?.elapsed() };
        let left = self.config.lease().checked_sub(silence)?;
        let (clocks, voters) =
            (self.network.clocks.lock(), || metrics.membership_config.voter_ids());
        let readings = voters().filter_map(|voter| clocks.get(&voter).copied()).collect();
        let witness = clock::witness(readings, voters().count(), now);
        metrics.state.is_leader().then(|| Mandate { lease_end: now + left, witness })
    }

    /// Renews the tenure's lease until it cannot, and says why.
    async fn deposed(&self, raft: &Raft) -> &'static str {
        let mut roles = raft.server_metrics();
        let vote = Self::metrics(raft).vote;
        loop {
            let metrics = Self::metrics(raft);
            if metrics.vote != vote || metrics.running_state.is_err() {
                return "another is being elected";
            }
            if !self.mandate(&metrics).is_some_and(|it| self.stage.renew(it)) {
                return "no majority answers";
            }
            _ = timeout(TICK, roles.changed()).await;
        }
    }

    async fn lead(&self, raft: &Raft) {
        let cause = format!("node {} is taking the lead; try again", self.config.node);
        self.stage.leader.send_replace(Leader::Unknown(cause));
        let Ok(blank) = raft.write_blank().await else { return sleep(TICK).await };
        let mandate = self.mandate(&Self::metrics(raft));
        let Some(tenure) = mandate.and_then(|it| self.stage.lead(blank.log_id.leader_id, it))
        else {
            return sleep(TICK).await;
        };
        tracing::info!(term = blank.log_id.leader_id.term, "this node leads");
        let cause = format!("node {} has just given up the lead; try again", self.config.node);
        self.stage.leader.send_replace(Leader::Unknown(cause));
        let (sender, mut orders) = mpsc::channel(1);
        *self.orders.lock() = Some(sender);

        let (mut last, mut verdicts) = (blank.log_id, FuturesUnordered::new());
        loop {
            tokio::select! {
                biased;
                Some(verdict) = verdicts.next() => if !matches!(verdict, Ok(Ok(_))) {
                    return;
                },
                Some((task, done)) = orders.recv() => match task {
                    Task::Change(change) => {
                        let changed = raft.change_membership(change, false).await;
                        let changed = changed.map(|written| last = written.log_id);
                        let goes_on = changed.is_ok();
                        _ = done.send(changed.map_err(|_| Error::Deposed));
                        if !goes_on {
                            return;
                        }
                    }
                    Task::Finish => {
                        self.resign(raft, &tenure, last, None).await;
                        _ = done.send(Ok(()));
                        return;
                    }
                    Task::HandOver(successor) => {
                        // The tenure ends as soon as the successor stands, and this loop with it.
                        _ = done.send(Ok(()));
                        return self.resign(raft, &tenure, last, Some(successor)).await;
                    }
                },
                entries = tenure.next_group() => verdicts.extend(propose(raft, entries, &mut last).await),
            }
        }
    }

    /// Finishes what was begun, so that no outcome is left unknown, and has `successor` elected.
    async fn resign(
        &self,
        raft: &Raft,
        tenure: &Tenure,
        mut last: LogId,
        successor: Option<Voter>,
    ) {
        self.stage.nodes.borrow().clone().wind_down();
        _ = propose(raft, tenure.last_group(), &mut last).await;
        let (mut all, patience) = (raft.metrics(), self.config.lease());
        let has_all = |metrics: &RaftMetrics<Types>| {
            let has_come = successor.is_none_or(|it| matched_entries(metrics, it) > last.index);
            let stalled = self.log.progress().borrow().full.is_some();
            has_come && (stalled || metrics.last_applied >= Some(last))
        };
        _ = timeout(patience, async {
            while !has_all(&all.borrow_watched()) && all.changed().await.is_ok() {}
        })
        .await;
        self.step_down();
        if let Some(successor) = successor
            && raft.trigger().transfer_leader(successor).await.is_ok()
        {
            sleep(patience).await;
        }
    }
}

/// Hands `entries` to Raft, to follow `last`. The verdict on the last of them is that on all.
async fn propose(
    raft: &Raft,
    entries: Vec<Entry>,
    last: &mut LogId,
) -> Option<
    impl Future<Output = std::result::Result<ClientWriteResult<Types>, impl Sized + use<>>> + use<>,
> {
    let count = entries.len();
    let (responder, verdict) = (count > 0).then(ProgressResponder::complete_only)?;
    let mut responder = Some(responder);
    let writes = entries.into_iter().enumerate().map(|(nth, Entry { time, payload, .. })| {
        (Proposal { time, payload }, responder.take_if(|_| nth + 1 == count))
    });
    let option = WriteOption::expect_last_log_id(*last).with_leader(last.leader_id);
    // If Raft has stopped, the responder is dropped, which is a verdict too.
    _ = raft.write_many(writes).with_option(option).await;
    last.index += count as u64;
    Some(verdict)
}
