//! A node in a replica set, where it lasts for one role.
//!
//! A leader's node has no writer: its [`Tenure`] hands out what is sequenced, and is told when that
//! is applied. A follower's node sequences nothing, and answers by naming the leader.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use apogee_storage::{Entry, FlushMode, LogIndex, Store};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{
    Node,
    log::{Log, system_now},
    meters::Meters,
    writer::Threads,
};
use crate::engine::{
    Error, Ledger, Result, Sequencer, Settings,
    clock::{Clock, Now},
    ledger::Touched,
};

/// How long a request waits for an election to end before it is refused.
const ELECTION_PATIENCE: Duration = Duration::from_millis(1500);

/// What a replica's nodes share, one after the other.
#[derive(Clone, Debug)]
pub struct Basis {
    pub settings: Arc<Settings>,
    pub store: Arc<Store>,
    pub ledger: Arc<RwLock<Ledger>>,
    pub meters: Arc<Meters>,
    pub leader: watch::Receiver<Leader>,
}

#[derive(Debug)]
pub(super) enum Role {
    /// With its writer, until it is closed.
    Lone(Mutex<Option<Threads>>),
    Leader,
    Follower(watch::Receiver<Leader>),
}

/// Who leads, as far as a node that does not can tell.
#[derive(Clone, Debug, PartialEq)]
pub enum Leader {
    At(Arc<Whereabouts>),
    /// With the cause and the remedy.
    Unknown(String),
}

/// Where clients reach a node. An address is empty if that port is off or not yet known.
#[derive(Debug, PartialEq)]
pub struct Whereabouts {
    pub node: u64,
    pub grpc: String,
    pub remoting: String,
    pub http: String,
}

impl Leader {
    pub fn refusal(&self) -> Error {
        match self {
            Self::At(leader) => {
                Error::NotLeader { node: leader.node, address: leader.grpc.clone() }
            }
            Self::Unknown(cause) => Error::NoLeader(cause.clone()),
        }
    }
}

/// The node that serves now. A lone broker's never changes.
#[derive(Clone, Debug)]
pub struct Nodes(watch::Receiver<Arc<Node>>);

impl From<watch::Receiver<Arc<Node>>> for Nodes {
    fn from(nodes: watch::Receiver<Arc<Node>>) -> Self {
        Self(nodes)
    }
}

impl From<Arc<Node>> for Nodes {
    fn from(node: Arc<Node>) -> Self {
        Self(watch::channel(node).1)
    }
}

impl Nodes {
    pub fn now(&self) -> Arc<Node> {
        self.0.borrow().clone()
    }

    pub async fn replaced(&self, node: &Arc<Node>) {
        _ = self.0.clone().wait_for(|now| !Arc::ptr_eq(now, node)).await;
    }

    /// The node once it leads or can name the leader, or once that has taken too long.
    pub async fn settled(&self) -> Arc<Node> {
        let deadline = tokio::time::Instant::now() + ELECTION_PATIENCE;
        loop {
            let node = self.now();
            let Role::Follower(leader) = &node.role else { return node };
            let mut leader = leader.clone();
            tokio::select! {
                biased;
                _ = node.stopping() => if Arc::ptr_eq(&node, &self.now()) { return node },
                _ = leader.wait_for(|leader| matches!(leader, Leader::At(_))) => return node.clone(),
                () = tokio::time::sleep_until(deadline) => return node,
            }
        }
    }
}

/// What a leader has from its majority.
#[derive(Clone, Copy, Debug)]
pub struct Mandate {
    /// Until then no other node can lead.
    pub lease_end: Instant,
    /// The clock that the leader's may not run ahead of.
    pub witness: Option<Now>,
}

#[derive(Debug)]
pub struct Tenure {
    log: Arc<Log>,
    /// The last entry of each group that is not yet applied, and what it took from the budget.
    groups: Mutex<VecDeque<(LogIndex, usize)>>,
}

impl Node {
    pub fn leading(basis: &Basis, mandate: Mandate) -> (Arc<Self>, Arc<Tenure>) {
        // Apart, as a second read of the ledger would queue behind a writer that waits for the first.
        let ahead = basis.ledger.read().clone();
        let log = basis.log(ahead, mandate.witness);
        log.sending_alone.store(true, Ordering::Relaxed);
        log.inbox.lock().lease_end = Some(mandate.lease_end);
        let tenure = Tenure { log: log.clone(), groups: Mutex::default() };
        (Self::on(log, basis.settings.clone(), FlushMode::Sync, Role::Leader), Arc::new(tenure))
    }

    pub fn following(basis: &Basis) -> Arc<Self> {
        let log = basis.log(Ledger::default(), None);
        log.inbox.lock().closed = Some(Error::NoLeader("this node does not lead".into()));
        Self::on(log, basis.settings.clone(), FlushMode::Sync, Role::Follower(basis.leader.clone()))
    }

    /// `None` if this node takes requests itself. Otherwise the node that does, if there is one.
    pub fn leader_elsewhere(&self) -> Result<Option<Arc<Whereabouts>>> {
        let Role::Follower(leader) = &self.role else { return Ok(None) };
        match &*leader.borrow() {
            Leader::At(leader) => Ok(Some(leader.clone())),
            unknown => Err(unknown.refusal()),
        }
    }

    /// Refuses, naming the leader, unless this node takes requests itself.
    pub fn check_leads(&self) -> Result<()> {
        match &self.role {
            Role::Lone(_) => Ok(()),
            // It may have been paused, or be handing over.
            Role::Leader => self.log.inbox.lock().check_open(Instant::now),
            Role::Follower(leader) => Err(leader.borrow().refusal()),
        }
    }

    /// Sequences the progress that nobody has waited for, and ends every consumer.
    pub fn wind_down(&self) {
        self.log_commits();
        self.dispatches.close_all(&self.parting());
    }

    /// Ends a node whose successor is ready. Its cleaner leaves off a little later.
    pub fn retire(&self) {
        self.log.end(Error::Deposed);
        self.stop();
        self.dispatches.close_all(&Error::Deposed);
    }

    /// Blocks until nothing of a retired node writes to the store.
    pub fn await_rest(&self) {
        self.upkeep.finish();
    }

    /// What a client is told whose call ends with this node.
    pub(super) fn parting(&self) -> Error {
        if matches!(self.role, Role::Lone(_)) { Error::Stopping } else { Error::Deposed }
    }
}

impl Basis {
    fn log(&self, ahead: Ledger, witness: Option<Now>) -> Arc<Log> {
        let logged = self.ledger.read().time();
        let mut clock = Clock::new(system_now(), witness, logged);
        let sequencer =
            Sequencer::resume(self.settings.clone(), ahead, clock.read(system_now()).time);
        let Self { store, ledger, meters, .. } = self.clone();
        Arc::new(Log::new(store, ledger, meters, sequencer, clock))
    }
}

impl Tenure {
    /// Waits for entries, and takes all that there are. Safe to cancel.
    pub async fn next_group(&self) -> Vec<Entry> {
        self.log.lone_request.notified().await;
        self.take_group()
    }

    /// Takes what is left, and refuses all that comes later.
    pub fn last_group(&self) -> Vec<Entry> {
        let refusal = Error::NoLeader("the lead is being handed over; try again".into());
        self.log.inbox.lock().closed.get_or_insert(refusal);
        self.take_group()
    }

    fn take_group(&self) -> Vec<Entry> {
        let (entries, cost_bytes) = self.log.inbox.lock().take_group();
        self.groups.lock().extend(entries.last().map(|last| (last.id.index, cost_bytes)));
        entries
    }

    /// Confirms the next `count` of its entries.
    pub fn applied(&self, count: u64, touched: Touched) {
        let last = LogIndex(self.log.marks.borrow().applied.0 + count);
        let mut groups = self.groups.lock();
        while let Some((_, cost_bytes)) = groups.pop_front_if(|(end, _)| *end <= last) {
            self.log.budget.add_permits(cost_bytes);
        }
        drop(groups);
        self.log.marks.send_modify(|marks| (marks.accepted, marks.applied) = (last, last));
        self.log.tell_watchers(touched);
    }

    /// False if it is too late.
    pub fn renew(&self, mandate: Mandate) -> bool {
        self.log.clock.lock().witness = mandate.witness;
        let mut inbox = self.log.inbox.lock();
        inbox.lease_end = Some(mandate.lease_end);
        !inbox.lapsed
    }
}
