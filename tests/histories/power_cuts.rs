//! Power cuts under ext4, which a kill cannot stand in for, as it spares the page cache.

use super::faults::{Fault, Fault::*, Shape, run};

const OF_ONE_NODE: [Fault; 7] =
    [PowerCut, PowerCut, PowerCut, PowerCut, KillThenPowerCut, Kill, PowerCutWhileCleaning];

#[tokio::test]
async fn one_node_keeps_every_promise_through_power_cuts() {
    run(Shape::Lone, &OF_ONE_NODE).await;
}

#[tokio::test]
async fn async_flush_loses_nothing_that_a_consumer_saw_in_a_power_cut() {
    run(Shape::LoneWithAsyncFlush, &OF_ONE_NODE).await;
}

#[tokio::test]
async fn three_nodes_keep_every_promise_when_one_or_all_lose_power() {
    run(Shape::Three, &[PowerCut, PowerCutAll, PowerCutAll, KillThenPowerCut]).await;
}
