//! A replica set of real processes, and the faults that can be done to it.
//!
//! Peers and clients reach a node through its proxy, at [`Set::address`]. The rig itself goes past
//! the proxies, so it sees through every partition. A loaded machine can depose a leader at any
//! moment, so no test may count on one staying.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::{SocketAddr, TcpListener},
    ops::Range,
    path::PathBuf,
    process::Command,
    time::Duration,
};

use apogee_client::Client;
use apogee_proto::v1::cluster_client::ClusterClient;
use futures_util::future::select_all;

use super::network::Network;
use crate::{
    harness::{Broker, DEADLINE, Finished, Process, Signal, apogee, eventually, own_loopback, run},
    wire::*,
};

pub const ALL: [u64; 3] = [1, 2, 3];
/// Twice the default, so that few leaders fall to the load of other tests.
const ELECTION_TIMEOUT: &str = "--election-timeout=1s";

#[derive(Debug)]
pub struct Set {
    pub network: Network,
    /// The flags of each node that starts from now on, beside `--node` and `--peers`.
    pub flags: Vec<String>,
    /// The nodes in their `--peers`, and what stands before each address there.
    pub peers: Vec<u64>,
    pub scheme: &'static str,
    is_lone: bool,
    /// Of the proxies, for gRPC and for Remoting.
    addresses: BTreeMap<u64, [SocketAddr; 2]>,
    brokers: BTreeMap<u64, Broker>,
    running: BTreeSet<u64>,
}

impl Set {
    /// Starts three nodes, and waits until they are a set.
    pub async fn start(flags: &[&str]) -> Self {
        let mut set = Self::plan(flags);
        ALL.into_iter().for_each(|node| set.up(node));
        set.settle().await;
        set
    }

    /// Has addresses for nodes 1 to 5, and starts none.
    pub fn plan(flags: &[&str]) -> Self {
        let free = || TcpListener::bind((own_loopback(), 0)).unwrap().local_addr().unwrap();
        Self {
            network: Network::default(),
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            peers: ALL.into(),
            scheme: "",
            is_lone: false,
            addresses: (1..=5).map(|node| (node, [free(), free()])).collect(),
            brokers: BTreeMap::new(),
            running: BTreeSet::new(),
        }
    }

    /// The same for a broker that is in no set, as node 1.
    pub fn plan_lone(flags: &[&str]) -> Self {
        Self { peers: vec![1], is_lone: true, ..Self::plan(flags) }
    }

    pub fn address(&self, node: u64) -> String {
        self.addresses[&node][0].to_string()
    }

    pub fn remoting_address(&self, node: u64) -> String {
        self.addresses[&node][1].to_string()
    }

    /// `ID=ADDR`.
    pub fn member(&self, node: u64) -> String {
        format!("{node}={}{}", self.scheme, self.address(node))
    }

    pub fn broker(&self, node: u64) -> &Broker {
        &self.brokers[&node]
    }

    /// The peers but for `node`.
    pub fn others(&self, node: u64) -> Vec<u64> {
        self.peers.iter().copied().filter(|&other| other != node).collect()
    }

    /// Starts a node on the folder that it had, or else on an empty one.
    pub fn up(&mut self, node: u64) {
        let peers: Vec<_> = self.peers.iter().map(|&peer| self.member(peer)).collect();
        let own = [format!("--node={node}"), format!("--peers={}", peers.join(","))];
        let own = own.iter().filter(|_| !self.is_lone);
        let mut flags: Vec<&str> = own.chain(&self.flags).map(String::as_str).collect();
        if !self.is_lone && !flags.iter().any(|flag| flag.starts_with("--election-timeout")) {
            flags.push(ELECTION_TIMEOUT);
        }
        match self.brokers.get_mut(&node) {
            Some(broker) => broker.restart_with(&flags),
            None => _ = self.brokers.insert(node, Broker::start_with(&flags)),
        }
        self.replug(node);
        self.running.insert(node);
    }

    /// Breaks the connections to a node, with whatever they hold back, and takes new ones.
    pub fn replug(&mut self, node: u64) {
        let (broker, [grpc, remoting]) = (&self.brokers[&node], self.addresses[&node]);
        let ports = [(grpc, broker.address()), (remoting, broker.remoting_address())];
        let ports = ports.map(|(outside, inside)| (outside, inside.parse().unwrap()));
        self.network.plug(node, broker.pid(), ports);
    }

    /// Gives a node the folder of `broker`, which is killed.
    pub fn adopt(&mut self, node: u64, mut broker: Broker) {
        broker.kill();
        self.brokers.insert(node, broker);
    }

    /// Kills a node, and takes its folder away.
    pub fn wipe(&mut self, node: u64) -> Broker {
        self.kill(node);
        self.brokers.remove(&node).unwrap()
    }

    pub fn kill(&mut self, node: u64) {
        self.end(node, Broker::kill);
    }

    /// With SIGTERM. It must exit with 0.
    pub fn stop(&mut self, node: u64) {
        self.end(node, Broker::stop);
    }

    fn end(&mut self, node: u64, end: fn(&mut Broker)) {
        end(self.brokers.get_mut(&node).unwrap());
        self.network.unplug(node);
        self.running.remove(&node);
    }

    pub fn pause(&self, node: u64) {
        self.broker(node).process().signal(Signal::STOP);
    }

    pub fn resume(&self, node: u64) {
        self.broker(node).process().signal(Signal::CONT);
    }

    pub async fn await_log(&self, node: u64, words: &str) {
        let what = format!("node {node} logs {words:?}");
        eventually(&what, async || self.broker(node).stderr().contains(words)).await;
    }

    pub fn api(&self, node: u64) -> Api {
        self.broker(node).api()
    }

    /// An SDK client that is given this node's address alone.
    pub async fn client(&self, node: u64) -> Client {
        Client::builder(self.address(node)).timeout(DEADLINE).connect().await.unwrap()
    }

    /// A client command that is given this node's address alone.
    pub fn command(&self, node: u64, words: &str) -> Command {
        let mut command = apogee(&words.split_whitespace().collect::<Vec<_>>());
        command.env("APOGEE_SERVER", self.address(node));
        command
    }

    pub fn cli(&self, node: u64, words: &str) -> Finished {
        run(&mut self.command(node, words), "")
    }

    /// The set as `node` sees it.
    pub async fn status(&self, node: u64) -> ClusterStatus {
        let mut cluster = ClusterClient::new(self.broker(node).channel().await);
        cluster.get_cluster(GetClusterRequest {}).await.unwrap().into_inner()
    }

    pub async fn leader(&self) -> u64 {
        self.leader_among(&Vec::from_iter(self.running.iter().copied())).await
    }

    /// Waits until one of `nodes` takes requests.
    pub async fn leader_among(&self, nodes: &[u64]) -> u64 {
        let leads = async |node| {
            let api = self.api(node);
            eventually(&format!("one of {nodes:?} leads"), async || {
                let answer = api.broker().describe(DescribeRequest {}).await;
                tokio::time::sleep(Duration::from_millis(20 * u64::from(answer.is_err()))).await;
                answer.is_ok()
            })
            .await;
            node
        };
        select_all(nodes.iter().map(|&node| Box::pin(leads(node)))).await.0
    }

    /// The leader, and the two others.
    pub async fn roles(&self) -> (u64, [u64; 2]) {
        let leader = self.leader().await;
        (leader, self.others(leader).try_into().unwrap())
    }

    /// Repeats `call` at the leader until it is answered or refused for good.
    pub async fn ask<T>(&self, call: impl AsyncFn(Api) -> Reply<T>) -> Reply<T> {
        eventually("the leader answers", async || {
            Some(call(self.api(self.leader().await)).await).filter(|reply| !is_outage(reply))
        })
        .await
    }

    /// Waits until the set's voters are the peers, and each has all that the leader had at first.
    pub async fn settle(&self) {
        if self.is_lone {
            return;
        }
        let mut goal = None;
        eventually("every node votes and has caught up", async || {
            let ClusterStatus { nodes, .. } = self.status(self.leader().await).await;
            let goal = *goal.get_or_insert(nodes.iter().filter_map(|it| it.entries).max());
            let is_sound = |node: &NodeStatus| {
                matches!(node.role(), NodeRole::Leader | NodeRole::Follower) && node.entries >= goal
            };
            nodes.iter().map(|it| it.node).eq(self.peers.iter().copied())
                && nodes.iter().all(|node| node.up && is_sound(node))
        })
        .await;
    }

    /// Hands the lead to `node`.
    pub async fn lead(&self, node: u64) {
        eventually(&format!("node {node} takes the lead"), async || {
            let leader = self.leader().await;
            if leader != node {
                let mut cluster = ClusterClient::new(self.broker(leader).channel().await);
                _ = cluster.hand_over(NodeRequest { node }).await;
            }
            leader == node
        })
        .await;
    }

    /// What the first queue of `topic` holds. Each node leads in turn, and must serve the same.
    pub async fn agreed(&self, topic: &str) -> Vec<Item> {
        self.settle().await;
        let mut agreed: Option<Vec<Item>> = None;
        for &node in &self.peers {
            let what = format!("node {node} serves {topic}");
            let own = eventually(&what, async || {
                self.lead(node).await;
                let stored = read_through(&self.api(node), topic, 0).await;
                (!is_outage(&stored)).then(|| stored.unwrap().0)
            });
            let own = own.await;
            let first = agreed.get_or_insert_with(|| own.clone());
            assert_eq!(own.len(), first.len(), "node {node} holds more or less than the first");
            for (own, first) in own.iter().zip(first) {
                let facts = |it: &Item| (it.offset, it.stored_at_ms, it.message.clone());
                assert_eq!(facts(own), facts(first), "node {node} differs from the first");
            }
        }
        agreed.unwrap()
    }
}

pub fn is_outage<T>(reply: &Reply<T>) -> bool {
    use ErrorCode::*;
    reply.as_ref().is_err_and(|error| matches!(error.code(), Unspecified | Unavailable | NotLeader))
}

/// The messages of a queue, and the offsets that the last page said it holds.
pub async fn read_through(api: &Api, topic: &str, queue: u32) -> Reply<(Vec<Item>, Range<u64>)> {
    let (mut found, mut offset) = (Vec::new(), 0);
    loop {
        let page = api.pull(PullRequest { queue, ..pulling(topic, offset) }).await?;
        found.extend(items(page.runs));
        offset = page.next_offset;
        if offset == page.end_offset {
            return Ok((found, page.low_offset..offset));
        }
    }
}

/// Every file of a broker's folder.
pub fn files(broker: &Broker) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(broker.data_dir()).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// Puts `data`, in the mount namespace of `holder`, in the place of a broker's folder.
pub fn move_folder(broker: &Broker, holder: &Process, data: &str) {
    fs::remove_dir_all(broker.data_dir()).unwrap();
    std::os::unix::fs::symlink(seen_by(holder, data), broker.data_dir()).unwrap();
}

/// The way from here to what `holder` finds at `path`.
pub fn seen_by(holder: &Process, path: &str) -> PathBuf {
    format!("/proc/{}/root{path}", holder.pid()).into()
}

/// A small file system in the place of a broker's folder. It is mounted in a namespace of its own,
/// so it needs no root, and goes when this is dropped.
#[derive(Debug)]
pub struct SmallDisk {
    _holder: Process,
    filler: PathBuf,
}

impl SmallDisk {
    /// Returns it with a broker that is not running and has no data yet.
    pub fn new(size: &str) -> (Self, Broker) {
        let mut broker = Broker::start();
        broker.kill();
        let script = "mount -t tmpfs -o size=$0 small /mnt && mkdir /mnt/data && echo && read _";
        let mut holder =
            Process::spawn(Command::new("unshare").args(["-Urm", "sh", "-c", script, size]));
        holder.read_line().expect("this test needs user namespaces, to mount a small disk");
        move_folder(&broker, &holder, "/mnt/data");
        (Self { filler: seen_by(&holder, "/mnt/filler"), _holder: holder }, broker)
    }

    /// Takes all that is free, as another program might.
    pub fn fill(&self) {
        let mut filler = fs::File::options().create(true).append(true).open(&self.filler).unwrap();
        let error = std::io::copy(&mut std::io::repeat(0), &mut filler).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        fs::remove_file(&self.filler).unwrap();
    }
}
