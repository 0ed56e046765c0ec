//! Every kind of fault in a seeded order, under the SDK's traffic and the mixed load.
//!
//! For a longer run, set `FAULT_SEED` and `FAULT_ROUNDS`.

use std::{cell::Cell, time::Duration};

use fastrand::Rng;

use super::{
    members::insist,
    network::{CLIENTS, Way},
    rig::{ALL, Set},
    traffic::Traffic,
};
use crate::{
    harness::{eventually, setting},
    load::Load,
    wire::{Api, DescribeRequest},
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Stop,
    Pause,
    Isolate,
    Deafen,
    Firewall,
    Split,
    HandOver,
    KillAll,
    Wipe,
}

use Fault::*;

const FAULTS: [Fault; 10] =
    [Kill, Stop, Pause, Isolate, Deafen, Firewall, Split, HandOver, KillAll, Wipe];

/// Mending does not wait for the node to catch up, so the next fault may strike while it does.
async fn strike(set: &mut Set, traffic: &mut Traffic, fault: Fault, node: u64) {
    let others = set.others(node);
    match fault {
        Kill => set.kill(node),
        Stop => set.stop(node),
        Pause => set.pause(node),
        Isolate => set.network.part(node, &[others[0], others[1], CLIENTS]),
        Deafen => others.iter().for_each(|&other| set.network.cut(Way::Words(other, node))),
        Firewall => others.iter().for_each(|&other| set.network.cut(Way::Calls(node, other))),
        Split => set.network.part(node, &others[..1]),
        HandOver => set.lead(others[0]).await,
        KillAll => {
            ALL.into_iter().for_each(|node| set.kill(node));
            others.iter().for_each(|&other| set.up(other));
        }
        Wipe => {
            set.settle().await;
            set.wipe(node);
            set.up(node);
        }
    }
    traffic.flows().await;
    match fault {
        Kill | Stop | KillAll => set.up(node),
        Pause => set.resume(node),
        Isolate | Deafen | Firewall | Split | HandOver => set.network.heal(),
        Wipe => {
            _ = insist(set, others[0], &format!("cluster replace {node} --force")).await.succeeds()
        }
    }
}

/// Keeps the load on whichever node leads. It leaves a leader only when that has fallen, as a
/// consumer that leaves a live one would use up its messages' attempts.
async fn press(load: &mut Load, nodes: &[Api; 3], sends: &Cell<u64>) {
    let first_to_lead = async |but: Option<usize>| {
        let leads = async |nth: usize| {
            while nodes[nth].broker().describe(DescribeRequest {}).await.is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            nth
        };
        let asked = (0..3).filter(|&nth| Some(nth) != but).map(|nth| Box::pin(leads(nth)));
        futures_util::future::select_all(asked).await.0
    };
    loop {
        let leader = first_to_lead(None).await;
        tokio::select! {
            () = load.run(&nodes[leader], u64::MAX, sends) => {}
            _ = first_to_lead(Some(leader)) => {}
        }
    }
}

#[tokio::test]
async fn through_any_mix_of_faults_nothing_confirmed_is_lost_doubled_or_reordered() {
    let seed = setting("FAULT_SEED", 1);
    let mut random = Rng::with_seed(seed);
    let mut set = Set::start(&["--segment-size=512KiB"]).await;
    let mut load = Load::new(&set.api(set.leader().await), seed).await;
    let mut traffic = Traffic::start(&set, 1).await;
    let (sends, nodes) = (Cell::new(0), ALL.map(|node| Api::to(&set.address(node))));

    let faults = async {
        for _ in 0..setting("FAULT_ROUNDS", 1) {
            let mut faults = FAULTS;
            random.shuffle(&mut faults);
            for fault in faults {
                let enough = sends.get() + random.u64(1..40);
                eventually("the load goes on", async || sends.get() >= enough).await;
                let (leader, followers) = set.roles().await;
                let node = [leader, leader, followers[0], followers[1]][random.usize(..4)];
                println!("{fault:?} node {node}, while node {leader} leads");
                strike(&mut set, &mut traffic, fault, node).await;
            }
        }
    };
    tokio::select! {
        () = faults => {}
        () = press(&mut load, &nodes, &sends) => {}
    }

    traffic.verify(&set).await;
    load.verify(&set.api(set.leader().await)).await;
    assert!(set.agreed("t").await.len() as u64 > sends.get() / 2);
}
