//! A machine with a disk, on which a broker is started again whenever it has ended.

use std::{
    fmt::Display,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use apogee_broker::{
    engine::access::Policy,
    node::{Gates, Node},
    replica::{self, Replica},
};
use apogee_storage::FaultyDisk;
use parking_lot::Mutex;
use tokio::{
    io::DuplexStream,
    runtime::{self, Handle},
    sync::{mpsc, oneshot, watch},
    time::sleep,
};
use tokio_stream::{StreamExt as _, wrappers::UnboundedReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tracing::info;

use crate::{
    disk::{Device, Timed},
    network,
    scheduler::{Process, dice},
    trace::tally,
    world::{millis, world},
};

/// How a broker is ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blow {
    /// As by `SIGTERM`.
    Stop,
    /// As by `SIGKILL`, which leaves the page cache.
    Kill,
    PowerCut,
    /// The host comes back with an empty disk.
    Wipe,
}

#[derive(Debug)]
pub struct Host {
    pub id: usize,
    pub device: Arc<Device>,
    state: Mutex<State>,
    /// The blow that the present process is to get, and for how long the host is then down.
    orders: watch::Sender<Option<(Blow, Duration)>>,
}

#[derive(Debug, Default)]
struct State {
    disk: FaultyDisk,
    process: Option<Process>,
    serving: Option<Arc<Serving>>,
    gone: CancellationToken,
    /// The disk was told to fail, which is a reason for the broker to end and for writes to be lost.
    is_failing: bool,
}

/// A broker that has started.
#[derive(Debug)]
pub struct Serving {
    pub gates: Gates,
    pub runtime: Handle,
    /// Cancelled once others can tell that it has ended.
    pub gone: CancellationToken,
    connections: mpsc::UnboundedSender<DuplexStream>,
}

impl Serving {
    pub fn accept(&self, connection: DuplexStream) {
        _ = self.connections.send(connection);
    }
}

impl Host {
    pub fn new(id: usize) -> Self {
        Self { id, device: Arc::default(), state: Mutex::default(), orders: <_>::default() }
    }

    pub fn disk(&self) -> FaultyDisk {
        self.state.lock().disk.clone()
    }

    pub fn serving(&self) -> Option<Arc<Serving>> {
        self.state.lock().serving.clone()
    }

    pub fn gone(&self) -> CancellationToken {
        self.state.lock().gone.clone()
    }

    /// The disk, to make it fail. That lasts until the broker next ends.
    pub fn failing_disk(&self) -> FaultyDisk {
        self.state.lock().is_failing = true;
        self.disk()
    }

    /// Ends the broker, and waits for that. It starts again after `downtime`.
    pub async fn strike(&self, blow: Blow, downtime: Duration) {
        self.orders.send_replace(Some((blow, downtime)));
        _ = self.orders.subscribe().wait_for(Option::is_none).await;
    }

    pub async fn pause(&self, duration: Duration) {
        let Some(process) = self.state.lock().process else { return };
        process.freeze();
        sleep(duration).await;
        if self.state.lock().process == Some(process) {
            process.thaw();
        }
    }

    pub async fn supervise(&'static self) {
        self.device.sync_us_max.store(world().plan.sync_us_max, Ordering::Relaxed);
        self.disk().set_capacity(world().plan.disk_bytes);
        let mut orders = self.orders.subscribe();
        loop {
            let (stop, (exit, exited)) = (CancellationToken::new(), oneshot::channel());
            let own_stop = stop.clone();
            let process = Process::spawn(self.id, move || self.main(own_stop, exit));
            self.state.lock().process = Some(process);
            tally("starts", 1);

            let ordered = async {
                loop {
                    let order = *orders.borrow_and_update();
                    match order {
                        Some((Blow::Stop, _)) => stop.cancel(),
                        Some(_) => return,
                        None => {}
                    }
                    _ = orders.changed().await;
                }
            };
            tokio::select! {
                () = ordered => {}
                _ = exited => {}
            }
            process.freeze();
            let (blow, downtime) = self.orders.borrow().unwrap_or((Blow::Kill, millis(50..400)));
            let gone = self.bury(blow);
            self.orders.send_replace(None);
            // Nobody closes the connections of a host without power.
            if blow != Blow::PowerCut {
                gone.cancel();
            }
            sleep(downtime).await;
            gone.cancel();
        }
    }

    fn bury(&self, blow: Blow) -> CancellationToken {
        info!("host {} is down after {blow:?}", self.id);
        let mut state = self.state.lock();
        let State { disk, gone, is_failing, serving, .. } = std::mem::take(&mut *state);
        // Its threads never run again, so nothing of it may be dropped either.
        std::mem::forget(serving);
        disk.heal();
        state.disk = match blow {
            Blow::Stop | Blow::Kill => disk,
            Blow::PowerCut if dice().bool() => disk.crash(),
            Blow::PowerCut => disk.crash_with_seed(dice().u64(..)),
            Blow::Wipe => FaultyDisk::new(),
        };
        if blow == Blow::PowerCut || is_failing {
            world().model().lose_unsynced();
        }
        gone
    }

    fn main(&'static self, stop: CancellationToken, exit: oneshot::Sender<()>) {
        let mut runtime = runtime::Builder::new_multi_thread();
        runtime.worker_threads(world().plan.workers).max_blocking_threads(2).enable_time();
        let runtime = runtime.build().expect("it needs nothing of the system");
        runtime.block_on(async {
            if let Some(gates) = self.open() {
                self.serve(gates, stop).await;
            }
            _ = exit.send(());
            std::future::pending().await
        })
    }

    fn open(&self) -> Option<Gates> {
        let plan = &world().plan;
        let disk = Arc::new(Timed(self.disk(), self.device.clone()));
        let (options, settings) = (plan.options.clone(), plan.settings.clone());
        if plan.nodes == 1 {
            let node = self.excuse(Node::open(disk, options, settings))?;
            return Some(Gates::lone(node, Policy::default()));
        }
        let config = replica::Config {
            node: self.id as u64,
            peers: (1..=plan.nodes).map(|host| (host as u64, network::address(host))).collect(),
            secret: None,
            tls: Default::default(),
            connect: network::connect,
            election_timeout: plan.election_timeout,
            remoting_address: String::new(),
            http_address: String::new(),
        };
        let replica = self.excuse(Replica::open(disk, options, settings, config))?;
        Some(Gates::of_set(replica, Policy::default()))
    }

    async fn serve(&self, gates: Gates, stop: CancellationToken) {
        let (connections, incoming) = mpsc::unbounded_channel();
        if let Some(replica) = gates.replica() {
            let incoming = UnboundedReceiverStream::new(incoming).map(std::io::Result::Ok);
            tokio::spawn(Server::builder().serve_with_incoming(replica.peer_service(), incoming));
        }
        let (runtime, gone) = (Handle::current(), self.gone());
        let serving = Serving { gates: gates.clone(), runtime, gone, connections };
        self.state.lock().serving = Some(Arc::new(serving));
        stop.run_until_cancelled(gates.failed()).await;
        gates.stop().await;
        self.excuse(gates.close().await);
    }

    /// A broker may refuse to start, or give up, only for a disk that fails or is full.
    fn excuse<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        let gave_up = |error: &dyn Display| {
            let error = error.to_string();
            info!("the broker ends: {error}");
            tally("ends for a failed or full disk", 1);
            let has_failed = self.state.lock().is_failing && error.contains("os error 5");
            let is_full = world().plan.may_fill() && error.contains("full");
            assert!(has_failed || is_full, "host {} cannot go on: {error}", self.id);
        };
        result.inspect_err(|error| gave_up(error)).ok()
    }
}
