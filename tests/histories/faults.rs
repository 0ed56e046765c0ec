//! The faults, and the run that strikes with them in a seeded order.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::{
    drive::{Drive, Volume},
    history::{Event, Tick},
    workload::{Tally, Workload},
};
use crate::{
    harness::{Process, Signal, eventually, setting, wait_for},
    replication::{
        members::insist,
        network::{CLIENTS, Way},
        rig::Set,
    },
    wire::{Disk, GetStatusRequest, answer},
};

/// A longer run is cut into histories of this many rounds, each with the next seed and a new store.
const ROUNDS_OF_A_HISTORY: u64 = 5;
/// Segments are the smallest allowed, and each one's worth of log also makes a checkpoint due.
const FLAGS: [&str; 4] =
    ["--segment-size=64KiB", "--check-after=300ms", "--check-interval=300ms", "--max-checks=1000"];
const VOLUME_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Calm,
    /// The cleaner starts only after some seconds, which few lives last. This one waits for it.
    KillWhileCleaning,
    Kill,
    /// A kill, and another while the node recovers.
    KillTwice,
    KillAll,
    Stop,
    Pause,
    /// Requests take effect, and their answers are lost with their connections.
    DropReplies,
    /// Requests arrive after their clients have given up on them.
    DelayRequests,
    PowerCut,
    PowerCutWhileCleaning,
    PowerCutAll,
    /// A kill, and a power cut while the node recovers from what the page cache kept.
    KillThenPowerCut,
    // The rest need a replica set.
    Isolate,
    Deafen,
    Firewall,
    Split,
    HandOver,
    Wipe,
}

use Fault::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Lone,
    LoneWithAsyncFlush,
    Three,
}

/// Runs `FAULT_ROUNDS` rounds of `faults`, and judges what the clients saw.
pub async fn run(shape: Shape, faults: &[Fault]) {
    let (first_seed, rounds) = (setting("FAULT_SEED", 1), setting("FAULT_ROUNDS", 1));
    let mut tally = Tally::new();
    for (seed, done) in (first_seed..).zip((0..rounds).step_by(ROUNDS_OF_A_HISTORY as usize)) {
        let has_volumes = faults.contains(&PowerCut);
        let mut trial = Trial::start(shape, has_volumes, seed, &mut tally).await;
        for _ in 0..ROUNDS_OF_A_HISTORY.min(rounds - done) {
            let mut faults = faults.to_vec();
            trial.random.shuffle(&mut faults);
            for fault in faults {
                trial.strike(fault).await;
            }
        }
        trial.finish(seed).await;
        println!("seed {seed} passed; so far {tally:#?}");
    }
}

struct Trial<'a> {
    // Clients end first, and no broker can end while it waits for a drive.
    workloads: [Workload; 2],
    volumes: BTreeMap<u64, Volume>,
    set: Set,
    shape: Shape,
    random: Rng,
    tally: &'a mut Tally,
}

impl<'a> Trial<'a> {
    async fn start(shape: Shape, has_volumes: bool, seed: u64, tally: &'a mut Tally) -> Self {
        let mut set = match shape {
            Shape::Lone => Set::plan_lone(&FLAGS),
            Shape::LoneWithAsyncFlush => Set::plan_lone(&[&FLAGS[..], &["--flush=async"]].concat()),
            Shape::Three => Set::plan(&FLAGS),
        };
        let (mut volumes, mut random) = (BTreeMap::new(), Rng::with_seed(seed));
        for node in set.peers.clone() {
            if has_volumes {
                let (volume, broker) = Volume::with_broker(VOLUME_BYTES);
                volumes.insert(node, volume);
                set.adopt(node, broker);
            }
            set.up(node);
        }
        set.settle().await;
        let kept = Workload::start(&set, true, &mut random).await;
        let brief = Workload::start(&set, false, &mut random).await;
        Self { workloads: [kept, brief], set, volumes, shape, random, tally }
    }

    /// Mending does not wait for the node to catch up, so the next fault may strike while it does.
    async fn strike(&mut self, fault: Fault) {
        self.flows().await;
        self.rest(0..150).await;
        let (leader, all) = (self.set.leader().await, self.set.peers.clone());
        let node = if self.random.u8(..3) == 0 {
            self.random.choice(all.clone()).unwrap()
        } else {
            leader
        };
        let others = self.set.others(node);
        println!("{fault:?} node {node}, while node {leader} leads, at ticks {:?}", self.now());
        self.count(format!("fault {fault:?}"), 1);
        self.inflict(fault, node, &others).await;
        match fault {
            DropReplies | DelayRequests => self.doubts().await,
            Pause if others.is_empty() => self.doubts().await,
            _ if others.is_empty() => {}
            _ => self.flows().await,
        }
        match fault {
            Kill | KillTwice | KillAll | Stop | PowerCut | PowerCutAll | KillThenPowerCut => {
                self.set.up(node)
            }
            KillWhileCleaning | PowerCutWhileCleaning => self.set.up(node),
            Pause => self.set.resume(node),
            DropReplies => all.into_iter().for_each(|node| self.set.replug(node)),
            Wipe => {
                let replace = format!("cluster replace {node} --force");
                insist(&self.set, others[0], &replace).await.succeeds();
            }
            Calm | DelayRequests | Isolate | Deafen | Firewall | Split | HandOver => {}
        }
        self.set.network.heal();
    }

    /// Leaves `others` running.
    async fn inflict(&mut self, fault: Fault, node: u64, others: &[u64]) {
        let all = self.set.peers.clone();
        let cut = |ways: &[u64], way: &dyn Fn(u64) -> Way| {
            ways.iter().for_each(|&other| self.set.network.cut(way(other)));
        };
        match fault {
            Calm => self.rest(1000..1500).await,
            Kill => self.kill(&[node]).await,
            KillWhileCleaning => {
                self.await_cleaning(node).await;
                self.kill(&[node]).await;
            }
            KillTwice => {
                self.kill(&[node]).await;
                let recovering = Process::spawn(&mut self.set.broker(node).serve_command());
                self.rest(0..80).await;
                drop(recovering);
                self.count("kills", 1);
            }
            KillAll => self.kill(&all).await,
            Stop => self.set.stop(node),
            Pause => self.set.pause(node),
            DropReplies => cut(&all, &|node| Way::Words(node, CLIENTS)),
            DelayRequests => cut(&all, &|node| Way::Words(CLIENTS, node)),
            PowerCut => self.cut_power(&[node]).await,
            PowerCutWhileCleaning => {
                self.await_cleaning(node).await;
                self.cut_power(&[node]).await;
            }
            PowerCutAll => self.cut_power(&all).await,
            KillThenPowerCut => {
                self.kill(&[node]).await;
                let drive = self.volumes[&node].drive();
                drive.cut_after(self.random.u64(..60));
                let recovering = Process::spawn(&mut self.set.broker(node).serve_command());
                wait_for("the power fails, or the node is up", || {
                    drive.is_dark() || recovering.stderr().contains("serving")
                });
                recovering.signal(Signal::KILL);
                drive.abandon();
                drop(recovering);
                self.restore_power(node);
            }
            Isolate => self.set.network.part(node, &[others[0], others[1], CLIENTS]),
            Deafen => cut(others, &|other| Way::Words(other, node)),
            Firewall => cut(others, &|other| Way::Calls(node, other)),
            Split => self.set.network.part(node, &others[..1]),
            HandOver => self.set.lead(others[0]).await,
            Wipe => {
                self.set.settle().await;
                self.set.wipe(node);
                self.set.up(node);
                self.count("kills", 1);
            }
        }
        if matches!(fault, KillAll | PowerCutAll) {
            others.iter().for_each(|&other| self.set.up(other));
        }
    }

    async fn kill(&mut self, nodes: &[u64]) {
        self.count_cleaning(nodes).await;
        nodes.iter().for_each(|&node| self.set.kill(node));
        self.count("kills", nodes.len() as u64);
    }

    /// The first drive picks the moment, in the midst of its work.
    async fn cut_power(&mut self, nodes: &[u64]) {
        self.count_cleaning(nodes).await;
        let drives: Vec<_> = nodes.iter().map(|node| self.volumes[node].drive().clone()).collect();
        drives[0].cut_after(self.random.u64(..100));
        eventually("the power fails", async || drives[0].is_dark()).await;
        drives.iter().for_each(|drive| drive.cut_after(0));
        // Whatever a node confirms or delivers from here on, it has not synced since.
        self.rest(100..200).await;
        nodes.iter().for_each(|&node| self.set.broker(node).process().signal(Signal::KILL));
        drives.iter().for_each(Drive::abandon);
        nodes.iter().for_each(|&node| self.restore_power(node));
    }

    /// Gives a node what is left on its drive.
    fn restore_power(&mut self, node: u64) {
        self.set.kill(node);
        let volume = self.volumes.get_mut(&node).unwrap();
        let lost_blocks = volume.remount(self.set.broker(node), &mut self.random);
        self.count("power cuts", 1);
        self.count("power cuts that lost blocks in the drive's cache", u64::from(lost_blocks > 0));
        if self.shape == Shape::LoneWithAsyncFlush {
            self.workloads.iter().for_each(|own| _ = own.history().record(Event::Amnesty));
        }
    }

    /// A follower does not tell.
    async fn disk(&self, node: u64) -> Disk {
        let status = answer(self.set.api(node).admin().get_status(GetStatusRequest {}).await);
        status.ok().and_then(|status| status.disk).unwrap_or_default()
    }

    async fn await_cleaning(&self, node: u64) {
        let before = self.disk(node).await.cleaned_segments;
        let is_busy = |disk: Disk| disk.rewriting || disk.cleaned_segments > before;
        eventually("the cleaner works", async || is_busy(self.disk(node).await)).await;
    }

    async fn count_cleaning(&mut self, nodes: &[u64]) {
        for &node in nodes {
            let disk = self.disk(node).await;
            self.count("segments cleaned", disk.cleaned_segments);
        }
    }

    fn count(&mut self, name: impl Into<String>, times: u64) {
        *self.tally.entry(name.into()).or_default() += times;
    }

    async fn rest(&mut self, milliseconds: std::ops::Range<u64>) {
        tokio::time::sleep(Duration::from_millis(self.random.u64(milliseconds))).await;
    }

    fn now(&self) -> [Tick; 2] {
        self.workloads.each_ref().map(|workload| workload.history().now())
    }

    async fn flows(&mut self) {
        for (start, workload) in self.now().into_iter().zip(&mut self.workloads) {
            workload.flows(start).await;
        }
    }

    async fn doubts(&mut self) {
        for (start, workload) in self.now().into_iter().zip(&mut self.workloads) {
            workload.doubts(start).await;
        }
    }

    async fn finish(mut self, seed: u64) {
        self.flows().await;
        for workload in &mut self.workloads {
            workload.stop_sending().await;
        }
        for workload in &mut self.workloads {
            workload.drain(&self.set).await;
        }
        self.set.settle().await;
        for &node in &self.set.peers {
            for workload in &self.workloads {
                workload.audit(&self.set, node).await;
            }
        }
        self.workloads.into_iter().for_each(|workload| workload.judge(seed, self.tally));
    }
}
