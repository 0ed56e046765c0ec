//! A member of a replica set. Consensus is openraft's, and the commit log is its log.
//!
//! A request is confirmed when a majority has synced it, and this node has too. Only the leader's
//! [`Node`] takes requests; see `stage` for how nodes follow one another, [`admission`] for how a set
//! begins, and `docs/replication.md` for what an operator sees.

mod leading;
mod link;
mod log;
mod machine;
mod members;
mod network;
mod scribe;
mod service;
mod stage;
mod status;
#[cfg(test)]
mod tests;
mod transfer;
mod types;
mod upkeep;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use apogee_proto::v1::{self, peer_server::PeerServer};
use apogee_storage::{Disk, Options, Seat, StoreError};
use futures_util::future::join_all;
pub use link::{Connect, Secret};
use openraft::{
    LogIdOptionExt as _, RaftMetrics, SnapshotPolicy, async_runtime::WatchReceiver as _,
    entry::RaftEntry as _, storage::RaftLogStorageExt as _,
};
use parking_lot::Mutex;
pub use status::Figures;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::{service::interceptor::InterceptedService, transport::ClientTlsConfig};

use self::{
    link::Dialer,
    log::RaftLog,
    machine::Machine,
    network::Network,
    scribe::Chore,
    service::Service,
    stage::{Source, Stage},
    transfer::Transfers,
    types::{Entry, LeaderId, Like as _, LogId, Membership, Raft, Types, Vote, Voter},
};
use crate::{
    engine::{
        Error, Settings,
        members::{
            Member,
            admission::{self, Verdict},
        },
    },
    node::{Leader, Nodes, Whereabouts, meters::Meters},
};

const ADMISSION_INTERVAL: Duration = Duration::from_millis(100);
/// A stop does not wait longer for a disk, which may be full. The log needs no closing to be safe.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Config {
    pub node: u64,
    /// The gRPC address of each node, this one included. Once there is a set, its log has the list.
    pub peers: BTreeMap<u64, String>,
    pub secret: Option<Secret>,
    /// For peers whose address begins with `https://`.
    pub tls: ClientTlsConfig,
    pub connect: Connect,
    /// The shortest silence of a leader after which a follower may stand, once its lease is over.
    pub election_timeout: Duration,
    /// Where clients reach this node's other ports. Empty for one that is off.
    pub remoting_address: String,
    pub http_address: String,
}

impl Config {
    fn heartbeat(&self) -> Duration {
        self.election_timeout / 4
    }

    /// How long after a majority's last answer no other leader can be elected.
    fn lease(&self) -> Duration {
        self.election_timeout * 3 / 2
    }

    fn raft(&self) -> openraft::Config {
        let millis = |duration: Duration| duration.as_millis() as u64;
        openraft::Config {
            heartbeat_interval: millis(self.heartbeat()),
            election_timeout_min: millis(self.election_timeout),
            election_timeout_max: millis(self.lease()),
            enable_pre_vote: Some(true),
            // A former leader that comes back must not unseat its successor.
            enable_leader_restore: Some(false),
            // A leader that can only talk falls silent at times, so that the others may elect. A
            // follower may wait two leases before it stands, and needs the third for the votes.
            quorum_loss_probe_interval: Some(millis(self.lease() * 3)),
            backoff: Some("10ms 20ms ...100ms".into()),
            // The log bounds a request by its bytes, and `upkeep` moves the floor.
            max_payload_entries: 8192,
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            broadcast_submitted_on_append: Some(true),
            ..Default::default()
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "this data folder is node {stored}'s, and --node is {asked}; \
         pass --node {stored}, or start node {asked} on an empty folder"
    )]
    OtherNode { stored: u64, asked: u64 },
}

#[derive(Debug)]
pub struct Replica {
    config: Config,
    log: RaftLog,
    stage: Arc<Stage>,
    network: Network,
    /// The voter id that this store offers to join under.
    applicant: Voter,
    /// Set once the store belongs to a set.
    raft: OnceLock<Raft>,
    /// For the present tenure.
    orders: Mutex<Option<mpsc::Sender<leading::Order>>>,
    transfers: Transfers,
    failure: OnceLock<String>,
    ended: CancellationToken,
}

impl Replica {
    /// Recovers what `disk` holds and looks for its set. Call it within a tokio runtime.
    pub fn open(
        disk: Arc<dyn Disk>,
        options: Options,
        settings: Settings,
        config: Config,
    ) -> Result<Arc<Self>, OpenError> {
        let source = Source { disk, options };
        let (opened, ledger) = source.open()?;
        if let Some(seat) = opened.store.seat().filter(|seat| seat.node != config.node) {
            return Err(OpenError::OtherNode { stored: seat.node, asked: config.node });
        }
        let (store, time, meters) = (opened.store.clone(), ledger.time(), Arc::<Meters>::default());
        let network = Network {
            dialer: Dialer::new(config.secret.clone(), config.tls.clone(), config.connect),
            own: Member { node: config.node, address: config.peers[&config.node].clone() },
            floor: Arc::default(),
            clocks: Arc::default(),
        };
        // A backup or a salvage has the id of its original, but not the vote and the log that the
        // set counts on. A member has its seat before its first entry, so this tells them apart.
        let applicant = if opened.last.is_some() { source.disk.random() } else { store.id() };
        let replica = Arc::new(Self {
            applicant,
            log: RaftLog::start(opened, time, meters.clone()),
            stage: Arc::new(Stage::new(source, store, ledger, settings, meters)),
            raft: OnceLock::new(),
            orders: Mutex::default(),
            transfers: Transfers::default(),
            failure: OnceLock::new(),
            ended: CancellationToken::new(),
            network,
            config,
        });
        let own = replica.clone();
        tokio::spawn(async move {
            let ended = tokio::select! {
                biased;
                () = own.ended.cancelled() => Ok(()),
                ended = own.run() => ended,
                never = own.explain_absences() => never,
            };
            // A stop that comes while this task runs ends Raft under it, which is no failure.
            if let Err(failure) = ended
                && !own.ended.is_cancelled()
            {
                own.failure.get_or_init(|| failure);
                own.ended.cancel();
            }
        });
        Ok(replica)
    }

    pub fn nodes(&self) -> Nodes {
        Nodes::from(self.stage.nodes.subscribe())
    }

    /// What the other nodes call. It checks their secret itself.
    pub fn peer_service(self: &Arc<Self>) -> InterceptedService<PeerServer<Service>, Service> {
        let service = Service(self.clone());
        let server = PeerServer::new(service.clone()).max_decoding_message_size(usize::MAX);
        InterceptedService::new(server, service)
    }

    /// Resolves when this node can no longer take part.
    pub async fn failed(&self) {
        self.ended.cancelled().await;
    }

    pub fn whereabouts(&self) -> Arc<Whereabouts> {
        let Config { node, remoting_address: remoting, http_address: http, .. } =
            self.config.clone();
        Arc::new(Whereabouts { node, grpc: self.network.own.address.clone(), remoting, http })
    }

    /// A peer reads and writes everything, so rights mean nothing while anyone can pass for one.
    pub fn check_guarded(&self) -> Result<(), Error> {
        self.config.secret.as_ref().map(drop).ok_or_else(|| {
            Error::SetConflict(
                "a set with users needs a shared secret, or a client could pass for a node; make \
                 one with `openssl rand -hex 32`, and start each node with --peer-secret-file"
                    .into(),
            )
        })
    }

    /// Hands over the lead, if another node can take it, and takes part no more.
    pub async fn leave(&self) {
        if !self.ended.is_cancelled() && self.hand_over(0).await.is_err() {
            _ = self.order(leading::Task::Finish).await;
        }
        self.ended.cancel();
        self.step_down();
        if let Some(raft) = self.raft.get() {
            _ = tokio::time::timeout(CLOSE_TIMEOUT, raft.shutdown()).await;
        }
    }

    /// Writes a checkpoint and releases the disk. Call it after [`Self::leave`].
    pub async fn close(&self) -> Result<(), Error> {
        let closed = async {
            let stage = self.stage.clone();
            _ = tokio::task::spawn_blocking(move || stage.close()).await;
            _ = self.log.run(Chore::Close).await;
        };
        _ = tokio::time::timeout(CLOSE_TIMEOUT, closed).await;
        let failure = self.log.progress().borrow().failure.as_ref().map(StoreError::to_string);
        failure.or(self.failure.get().cloned()).map_or(Ok(()), |cause| Err(Error::LogFailed(cause)))
    }

    async fn run(&self) -> Result<(), String> {
        let voter = match self.seat() {
            Some(seat) => {
                self.warn_of_stale_peers();
                seat.voter
            }
            None => self.seek_admission().await.map_err(|error| error.to_string())?,
        };
        let config = Arc::new(self.config.raft());
        let machine = Machine::new(self.log.clone(), self.stage.clone());
        let raft = Raft::new(voter, config, self.network.clone(), self.log.clone(), machine).await;
        let raft = raft.map_err(|error| error.to_string())?;
        let raft = self.raft.get_or_init(|| raft);

        let mut progress = self.log.progress();
        tokio::select! {
            fatal = self.take_part(raft) => Err(fatal.to_string()),
            never = self.keep_up(raft) => never,
            // The closing reports the cause.
            _ = progress.wait_for(|it| it.failure.is_some()) => Err("its log failed".into()),
        }
    }

    /// The store's seat, unless a crash came between a founder's two writes.
    fn seat(&self) -> Option<Seat> {
        self.log.seat().filter(|seat| self.log.last().next_index() >= seat.founding_entries)
    }

    async fn seek_admission(&self) -> std::io::Result<Voter> {
        let (node, voter) = (self.config.node, self.applicant);
        loop {
            let answers = join_all(self.listed_peers().map(async |peer| {
                let answer = self.network.dialer.introduce(&peer).await;
                (peer, answer)
            }));
            match admission::decide(&self.introduction(), &answers.await) {
                Verdict::Found(others) => return self.found(others).await,
                Verdict::Join { set } => {
                    let seat = Seat { set, node, voter, ..Seat::default() };
                    self.log.run(Chore::Seat(seat)).await?;
                    tracing::info!("joined the set {set:016x}");
                    return Ok(voter);
                }
                Verdict::Wait(cause) => self.announce(Leader::Unknown(cause)),
            }
            tokio::time::sleep(ADMISSION_INTERVAL).await;
        }
    }

    /// Appends the first membership, as the leader of a term of its own. The others are empty, and
    /// cannot stand for election before they have that entry, and so all that comes before it.
    async fn found(&self, mut members: BTreeMap<Voter, Member>) -> std::io::Result<Voter> {
        // A restored backup has its original's id, which its log may name as a voter.
        let (voter, last) = (self.stage.source.disk.random(), self.log.last());
        let term = last.map_or(0, |last| last.leader_id.term) + 1;
        let vote = Option::of(Some(Vote::new(term, voter)));
        let (node, founding_entries) = (self.config.node, last.next_index() + 1);
        self.log.run(Chore::Seat(Seat { set: voter, node, voter, vote, founding_entries })).await?;

        members.insert(voter, self.network.own.clone());
        let id = LogId::new(LeaderId { term, node_id: voter }, last.next_index());
        let first = Entry::new_membership(id, Membership::from(members));
        self.log.clone().blocking_append([first]).await?;
        tracing::info!("founded the set {voter:016x}");
        Ok(voter)
    }

    fn listed_peers(&self) -> impl Iterator<Item = Member> {
        self.config.peers.iter().map(|(&node, address)| Member { node, address: address.clone() })
    }

    fn warn_of_stale_peers(&self) {
        let ledger = self.stage.ledger.read();
        let members = ledger.members().into_iter().flat_map(|it| it.membership.members.values());
        let mut members: Vec<_> = members.cloned().collect();
        members.sort_by_key(|member| member.node);
        if !members.is_empty() && !members.iter().cloned().eq(self.listed_peers()) {
            let members: Vec<_> = members.iter().map(Member::to_string).collect();
            tracing::warn!(
                "--peers differs from the set's own list, which holds: {}; \
                 change members with `apogee cluster`, and then update --peers",
                members.join(", ")
            );
        }
    }

    fn metrics(raft: &Raft) -> RaftMetrics<Types> {
        raft.metrics().borrow_watched().clone()
    }

    /// Tells clients who leads, if that has changed.
    fn announce(&self, leader: Leader) {
        self.stage.leader.send_if_modified(|known| {
            let changed = *known != leader;
            if changed && let Leader::At(leader) = &leader {
                tracing::info!("node {} leads", leader.node);
            }
            *known = leader;
            changed
        });
    }

    /// Logs why there is no leader, once that has lasted longer than an election should.
    async fn explain_absences(&self) -> Result<(), String> {
        let mut leader = self.stage.leader.subscribe();
        loop {
            let known = leader.borrow_and_update().clone();
            if tokio::time::timeout(self.config.lease() * 3, leader.changed()).await.is_ok() {
                continue;
            }
            if let (Leader::Unknown(cause), None) = (known, &*self.orders.lock()) {
                tracing::warn!("there is no leader: {cause}");
            }
            _ = leader.changed().await;
        }
    }

    fn introduction(&self) -> v1::PeerIntroduction {
        let Config { node, peers, remoting_address, http_address, .. } = self.config.clone();
        let seat = self.seat();
        let members = self.raft.get().map(|raft| Self::metrics(raft).membership_config);
        let members = members.iter().flat_map(|members| members.nodes());
        let progress = self.log.progress().borrow().clone();
        let is_full = self.stage.nodes.borrow().disk().full;
        let full = is_full.then(|| "its disk is full but for the reserve; free some space".into());
        let stalled = progress.full.map(|full| full.to_string());
        v1::PeerIntroduction {
            voter: seat.map_or(self.applicant, |seat| seat.voter),
            set: seat.map_or(0, |seat| seat.set),
            members: members.map(|(&voter, member)| (voter, member.node)).collect(),
            has_data: seat.is_none() && self.log.last().is_some(),
            entries: progress.synced_entries,
            version: env!("CARGO_PKG_VERSION").into(),
            problem: self.transfers.setback().or(stalled).or(full).unwrap_or_default(),
            node,
            peers,
            remoting_address,
            http_address,
        }
    }
}
