//! What goes wrong during the storm. Faults overlap, and each mends itself after a while.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use apogee_proto::v1;
use apogee_storage::Disk as _;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::info;

use crate::{
    clients::Client,
    host::{Blow, Host},
    network,
    plan::one_of,
    scheduler::{self, dice},
    trace::tally,
    world::{millis, world},
};

pub const STEP_MS_MAX: i64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    PowerCut,
    Kill,
    Stop,
    Pause,
    FailedSync,
    FailedWrite,
    FullDisk,
    SlowDisk,
    ClockStep,
    /// The first node's clock is an hour ahead from now on.
    WildClock,
    /// Every node loses its power at once.
    Blackout,
    Partition,
    BrokenConnections,
    Handover,
    Wipe,
}

impl Fault {
    pub const ALL: [Self; 15] = [
        Self::PowerCut,
        Self::Kill,
        Self::Stop,
        Self::Pause,
        Self::FailedSync,
        Self::FailedWrite,
        Self::FullDisk,
        Self::SlowDisk,
        Self::ClockStep,
        Self::WildClock,
        Self::Blackout,
        Self::Partition,
        Self::BrokenConnections,
        Self::Handover,
        Self::Wipe,
    ];

    pub fn needs_set(self) -> bool {
        matches!(
            self,
            Self::WildClock
                | Self::Partition
                | Self::BrokenConnections
                | Self::Handover
                | Self::Wipe
        )
    }

    fn counted_as(self) -> &'static str {
        match self {
            Self::PowerCut | Self::Blackout => "faults: power cuts",
            Self::Kill | Self::Stop => "faults: kills and stops",
            Self::Pause | Self::SlowDisk => "faults: pauses and slow disks",
            Self::FailedSync | Self::FailedWrite => "faults: failed syncs and writes",
            Self::FullDisk => "faults: full disks",
            Self::ClockStep | Self::WildClock => "faults: clock steps",
            Self::Partition | Self::BrokenConnections => "faults: partitions and resets",
            Self::Handover => "faults: handovers",
            Self::Wipe => "faults: wiped nodes",
        }
    }

    async fn happen(self, host: &'static Host) {
        info!("fault: {self:?} on host {}", host.id);
        let (plan, network) = (&world().plan, &world().network);
        let span = if plan.nodes == 1 { millis(1..600) } else { millis(1..2500) };
        match self {
            Self::PowerCut => amid_writes(host).await.strike(Blow::PowerCut, span).await,
            Self::Kill => amid_writes(host).await.strike(Blow::Kill, span).await,
            Self::Stop => host.strike(Blow::Stop, span).await,
            Self::Pause => amid_writes(host).await.pause(span).await,
            Self::FailedSync => host.failing_disk().fail_nth_sync(dice().u64(1..8)),
            Self::FailedWrite => host.failing_disk().fail_nth_write(dice().u64(1..8)),
            Self::FullDisk => {
                let disk = host.disk();
                disk.set_capacity(plan.disk_bytes);
                let used = plan.disk_bytes - disk.free_bytes().expect("it never fails");
                disk.set_capacity(used + one_of(&[0, 200 << 10, 400 << 10]) - one_of(&[0, used]));
                sleep(span * 2).await;
                host.disk().set_capacity(plan.disk_bytes);
            }
            Self::SlowDisk => {
                host.device.sync_us_max.store(400_000, Relaxed);
                sleep(span).await;
                host.device.sync_us_max.store(plan.sync_us_max, Relaxed);
            }
            Self::ClockStep => {
                scheduler::skew_clock(host.id, dice().i64(-STEP_MS_MAX..STEP_MS_MAX));
                sleep(span * 2).await;
                scheduler::skew_clock(host.id, 0);
            }
            Self::WildClock => scheduler::skew_clock(1, scheduler::WILD_SKEW_MS),
            Self::Blackout => {
                amid_writes(host).await;
                world().strike_all(Blow::PowerCut, span).await;
            }
            Self::Partition => {
                let others = (1..=plan.nodes).filter(|&other| other != host.id);
                let mut pairs: Vec<_> =
                    others.flat_map(|it| [(host.id, it), (it, host.id)]).collect();
                // The host is cut off, or only some of its ways are.
                if dice().bool() {
                    pairs.retain(|_| dice().bool());
                }
                info!("nothing passes {pairs:?}");
                network.cut(pairs);
                sleep(span * 2).await;
                network.cut(Vec::new());
            }
            Self::BrokenConnections => network.break_connections(),
            Self::Handover => {
                let to = host.id as u64;
                _ = Client::default()
                    .call(move |it| async move { it.replica()?.hand_over(to).await })
                    .await;
            }
            Self::Wipe => return replace(host, span).await,
        }
        tally(self.counted_as(), 1);
    }
}

/// Waits until the host's disk is a few operations further on, if that is soon.
async fn amid_writes(host: &Host) -> &Host {
    host.device.fuse.store(dice().u64(1..24), Relaxed);
    _ = timeout(Duration::from_millis(300), host.device.blown.notified()).await;
    host
}

/// A set survives the loss of one disk, once it is founded, and its operator then replaces the node.
async fn replace(host: &'static Host, downtime: Duration) {
    static HAS_HAPPENED: AtomicBool = AtomicBool::new(false);
    if !world().is_set_up() || HAS_HAPPENED.swap(true, Relaxed) {
        return;
    }
    host.strike(Blow::Wipe, downtime).await;
    host.disk().set_capacity(world().plan.disk_bytes);
    tally(Fault::Wipe.counted_as(), 1);
    let (node, address) = (host.id as u64, network::address(host.id));
    let request = v1::AddNodeRequest { node, address, replaces: node };
    world().runtime.spawn(async move {
        let mut client = Client::default();
        while !client.is_member(node).await {
            let request = request.clone();
            _ = client.call(|it| async move { it.replica()?.add_node(request).await }).await;
            sleep(millis(100..300)).await;
        }
    });
}

/// Returns once the last fault is over.
pub async fn storm() {
    let (plan, mut faults) = (&world().plan, JoinSet::new());
    let gap_ms_max = plan.storm.as_millis() as u64 / one_of(&[1, 2, 5]);
    let blow = async {
        while !plan.faults.is_empty() {
            sleep(millis(0..gap_ms_max)).await;
            // A fault of the leader's has more to break.
            let host = world().leader().filter(|_| dice().bool());
            let host = host.unwrap_or(world().host(dice().usize(1..=plan.nodes)));
            faults.spawn(one_of(&plan.faults).happen(host));
        }
        std::future::pending::<()>().await
    };
    _ = timeout(plan.storm, blow).await;
    faults.join_all().await;
    world().hosts.iter().for_each(|host| host.disk().heal());
}
