//! The network of a replica set: a proxy before each node, which can hold back what passes.
//!
//! A cut is silent, as a real one is. Nothing is reset, and what was held back arrives after the
//! healing, however stale it is. The proxies learn from `/proc` which node is calling.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    runtime::Runtime,
    sync::{OnceCell, watch},
    task::{JoinHandle, JoinSet, block_in_place},
};

use crate::harness::wait_for;

/// Stands for every caller that is not a node.
pub const CLIENTS: u64 = 0;

/// Finding out who calls is slow, so a client that connects often says it by calling from here.
pub const CLIENT_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

/// For what must go on while a test's own thread waits for a process.
pub static BACKGROUND: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// What the first says to the second, whoever called.
    Words(u64, u64),
    /// The connections that the first opens to the second, as behind a firewall.
    Calls(u64, u64),
}

#[derive(Debug, Default)]
pub struct Network {
    shared: Arc<Shared>,
    proxies: BTreeMap<u64, JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Shared {
    /// How many more bytes may go each way that is not open.
    allowances: watch::Sender<BTreeMap<Way, usize>>,
    pids: Mutex<BTreeMap<u64, u32>>,
}

impl Network {
    /// Passes connections on to the process of `node`, from the first address of each pair to the
    /// second: for gRPC, and for Remoting. Its earlier connections are broken.
    pub fn plug(&mut self, node: u64, pid: u32, ports: [(SocketAddr, SocketAddr); 2]) {
        self.unplug(node);
        self.shared.pids.lock().insert(node, pid);
        let (_runtime, shared) = (BACKGROUND.enter(), self.shared.clone());
        let ports = ports.map(|(outside, inside)| {
            let listener = std::net::TcpListener::bind(outside).unwrap();
            listener.set_nonblocking(true).unwrap();
            (TcpListener::from_std(listener).unwrap(), inside)
        });
        let proxy = BACKGROUND.spawn(async move {
            let mut relays = JoinSet::new();
            loop {
                let (accepted, inside, caller) = tokio::select! {
                    accepted = ports[0].0.accept() => (accepted, ports[0].1, None),
                    accepted = ports[1].0.accept() => (accepted, ports[1].1, Some(CLIENTS)),
                };
                let (outer, from) = accepted.unwrap();
                let caller = caller.or((from.ip() == CLIENT_HOST).then_some(CLIENTS));
                relays.spawn(relay(shared.clone(), outer, caller, node, inside));
                while relays.try_join_next().is_some() {}
            }
        });
        self.proxies.insert(node, proxy);
    }

    /// From now on, connections to the node are refused.
    pub fn unplug(&mut self, node: u64) {
        if let Some(proxy) = self.proxies.remove(&node) {
            proxy.abort();
            wait_for("the proxy ends", || proxy.is_finished());
        }
    }

    pub fn cut(&self, way: Way) {
        self.cut_after(way, 0);
    }

    pub fn cut_after(&self, way: Way, bytes: usize) {
        self.shared.allowances.send_modify(|allowances| _ = allowances.insert(way, bytes));
    }

    pub fn is_cut(&self, way: Way) -> bool {
        self.shared.allowances.borrow().get(&way) == Some(&0)
    }

    /// Cuts both ways between `node` and each of `others`.
    pub fn part(&self, node: u64, others: &[u64]) {
        for &other in others {
            self.cut(Way::Words(node, other));
            self.cut(Way::Words(other, node));
        }
    }

    pub fn heal(&self) {
        self.shared.allowances.send_modify(BTreeMap::clear);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.proxies.values().for_each(JoinHandle::abort);
    }
}

async fn relay(
    shared: Arc<Shared>,
    mut outer: TcpStream,
    caller: Option<u64>,
    callee: u64,
    inside: SocketAddr,
) {
    let (Ok(mut inner), Ok(from), Ok(to)) =
        (TcpStream::connect(inside).await, outer.peer_addr(), outer.local_addr())
    else {
        return;
    };
    _ = (outer.set_nodelay(true), inner.set_nodelay(true));
    let caller = OnceCell::new_with(caller);
    let copy = async |mut source: ReadHalf<'_>, mut sink: WriteHalf<'_>, is_inbound: bool| {
        let (mut buffer, mut allowances) = (vec![0; 64 << 10], shared.allowances.subscribe());
        loop {
            let length = source.read(&mut buffer).await.unwrap_or(0);
            // Finding the caller is slow, so it is left until it matters.
            if !allowances.borrow().is_empty() {
                let owner = async || block_in_place(|| shared.owner(from, to));
                let caller = *caller.get_or_init(owner).await;
                let (speaker, hearer) =
                    if is_inbound { (caller, callee) } else { (callee, caller) };
                let ways = [Way::Words(speaker, hearer), Way::Calls(caller, callee)];
                _ = allowances.wait_for(|all| ways.iter().all(|it| all.get(it) != Some(&0))).await;
                shared.allowances.send_if_modified(|all| {
                    for way in ways {
                        all.entry(way).and_modify(|left| *left = left.saturating_sub(length));
                    }
                    false
                });
            }
            if length == 0 || sink.write_all(&buffer[..length]).await.is_err() {
                return;
            }
        }
    };
    let ((from_caller, to_caller), (from_node, to_node)) = (outer.split(), inner.split());
    tokio::select! {
        () = copy(from_caller, to_node, true) => {}
        () = copy(from_node, to_caller, false) => {}
    }
}

impl Shared {
    /// The node whose socket at `from` is connected to `to`. If it has closed that socket, its last
    /// words count as a client's.
    fn owner(&self, from: SocketAddr, to: SocketAddr) -> u64 {
        let written = |address| match address {
            SocketAddr::V4(at) => {
                format!("{:08X}:{:04X}", u32::from_ne_bytes(at.ip().octets()), at.port())
            }
            SocketAddr::V6(_) => unreachable!("the rig uses IPv4"),
        };
        let ends = format!("{} {}", written(from), written(to));
        // The table can skip a row when sockets come and go while it is read.
        let socket = (0..3).find_map(|_| {
            let table = fs::read_to_string("/proc/net/tcp").unwrap();
            let row = table.lines().find(|row| row.contains(&ends))?;
            Some(format!("socket:[{}]", row.split_whitespace().nth(9)?))
        });
        let holds = |pid: u32| {
            let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            let mut targets = files.filter_map(|file| fs::read_link(file.path()).ok());
            targets.any(|target| target.to_str() == socket.as_deref())
        };
        let pids = self.pids.lock().clone();
        pids.into_iter().find(|&(_, pid)| holds(pid)).map_or(CLIENTS, |(node, _)| node)
    }
}
