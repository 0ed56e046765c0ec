//! One run: set up, send and consume through a storm, and then see that everything finishes.

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    runtime::{self, Handle},
    task::JoinSet,
    time::timeout,
};
use tracing::info;

use crate::{
    audit, clients, faults,
    host::{Blow, Host},
    model::Model,
    network::Network,
    plan::Plan,
    scheduler::{self, dice},
    trace::{self, tally},
};

/// How long any stage may take once the faults are over.
const PATIENCE: Duration = Duration::from_secs(90);

static WORLD: OnceLock<World> = OnceLock::new();

#[derive(Debug)]
pub struct World {
    pub plan: Plan,
    pub hosts: Vec<Host>,
    pub network: Network,
    /// That of host 0, which has the clients, the wires and the faults.
    pub runtime: Handle,
    model: Mutex<Model>,
    is_set_up: AtomicBool,
    is_calm: AtomicBool,
}

pub fn world() -> &'static World {
    WORLD.get().expect("the run has begun")
}

/// A time drawn from `range`.
pub fn millis(range: Range<u64>) -> Duration {
    Duration::from_millis(dice().u64(range))
}

impl World {
    pub fn host(&self, id: usize) -> &Host {
        &self.hosts[id - 1]
    }

    pub fn leader(&self) -> Option<&Host> {
        let leads =
            |host: &&Host| host.serving().is_some_and(|it| it.gates.now().check_leads().is_ok());
        self.hosts.iter().find(leads)
    }

    pub fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock()
    }

    pub fn is_set_up(&self) -> bool {
        self.is_set_up.load(Relaxed)
    }

    /// Whether the storm is over, and clients behave.
    pub fn is_calm(&self) -> bool {
        self.is_calm.load(Relaxed)
    }

    pub async fn strike_all(&self, blow: Blow, downtime: Duration) {
        join_all(self.hosts.iter().map(|host| host.strike(blow, downtime))).await;
    }
}

pub fn run(nodes: usize) -> ! {
    let runtime = runtime::Builder::new_current_thread().enable_time().build();
    let runtime = runtime.expect("it needs nothing of the system");
    let plan = Plan::draw(nodes);
    info!("{plan:?}");
    WORLD.get_or_init(|| World {
        hosts: (1..=nodes).map(Host::new).collect(),
        network: Network::default(),
        runtime: runtime.handle().clone(),
        model: Model::new(plan.readers.len()).into(),
        is_set_up: false.into(),
        is_calm: false.into(),
        plan,
    });
    runtime.block_on(live());
    tally("simulated milliseconds", scheduler::elapsed().as_millis() as u64);
    trace::end(None)
}

async fn live() {
    let world = world();
    for host in &world.hosts {
        tokio::spawn(host.supervise());
    }
    let producing = tokio::spawn(async {
        clients::set_up().await;
        world.is_set_up.store(true, Relaxed);
        let mut readers = JoinSet::new();
        clients::start_readers(&mut readers);
        join_all((0..world.plan.producers).map(clients::produce)).await;
        readers
    });
    within("the faults to end", faults::storm()).await;
    world.is_calm.store(true, Relaxed);
    let mut readers = within("every send to be confirmed", producing).await.expect("no panic");
    within("every group to finish", audit::await_drained()).await;

    world.strike_all(Blow::PowerCut, Duration::ZERO).await;
    within("the same after a last power cut", audit::await_drained()).await;
    within("the accounts", audit::settle_accounts()).await;
    within("retention and cleaning", audit::await_cleaned()).await;
    readers.shutdown().await;
    within("every node to stop", world.strike_all(Blow::Stop, PATIENCE)).await;
    world.hosts.iter().for_each(audit::verify_store);
}

async fn within<T>(stage: &str, work: impl Future<Output = T>) -> T {
    info!("waiting for {stage}");
    let finished = timeout(PATIENCE, work).await;
    finished.unwrap_or_else(|_| panic!("no progress: waited {PATIENCE:?} for {stage}"))
}
