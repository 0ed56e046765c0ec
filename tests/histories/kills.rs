//! Faults of processes and of the network.

use super::faults::{Fault, Fault::*, Shape, run};

const OF_ONE_NODE: [Fault; 14] = [
    Kill,
    Kill,
    Kill,
    Kill,
    Kill,
    Kill,
    Kill,
    Kill,
    KillTwice,
    Stop,
    Pause,
    DropReplies,
    DelayRequests,
    KillWhileCleaning,
];
const OF_A_SET: [Fault; 14] = [
    Kill,
    Kill,
    KillTwice,
    KillAll,
    Stop,
    Pause,
    DropReplies,
    DelayRequests,
    Isolate,
    Deafen,
    Firewall,
    Split,
    HandOver,
    Wipe,
];

#[tokio::test]
async fn without_faults_every_promise_holds() {
    run(Shape::Lone, &[Calm, Calm]).await;
}

#[tokio::test]
async fn one_node_keeps_every_promise_through_kills_pauses_and_lost_replies() {
    run(Shape::Lone, &OF_ONE_NODE).await;
}

#[tokio::test]
async fn async_flush_keeps_every_promise_through_kills_pauses_and_lost_replies() {
    run(Shape::LoneWithAsyncFlush, &OF_ONE_NODE).await;
}

#[tokio::test]
async fn three_nodes_keep_every_promise_through_kills_pauses_partitions_and_a_wiped_node() {
    run(Shape::Three, &OF_A_SET).await;
}
