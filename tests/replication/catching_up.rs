//! Nodes that fall behind, and how they come back.

use apogee_client::Client;

use super::{
    network::Way,
    rig::{ALL, Set, SmallDisk},
    traffic::Traffic,
};
use crate::{harness::eventually, wire::*};

const BODY_BYTES: usize = 16 << 10;
const PER_MIB: u64 = 64;
const INSTALLED: &str = "the snapshot is installed";

/// Sends numbered messages of 16 KiB.
async fn send(client: &Client, topic: &str, mebibytes: std::ops::Range<u64>) {
    for first in (mebibytes.start * PER_MIB..mebibytes.end * PER_MIB).step_by(8) {
        let bodies = (first..first + 8).map(|number| format!("{number:0BODY_BYTES$}"));
        client.send_batch(topic, Vec::from_iter(bodies)).await.unwrap();
    }
}

async fn assert_holds(set: &Set, topic: &str, mebibytes: u64) {
    assert!(numbers(&set.agreed(topic).await).into_iter().eq(0..mebibytes * PER_MIB));
}

/// Starts `node`, and returns once a mebibyte has reached it, with the rest held back.
async fn begin_catching_up(set: &mut Set, node: u64) {
    let ways: Vec<_> = set.others(node).into_iter().map(|it| Way::Words(it, node)).collect();
    ways.iter().for_each(|&way| set.network.cut_after(way, 1 << 20));
    set.up(node);
    eventually("it has a part", async || ways.iter().any(|&way| set.network.is_cut(way))).await;
}

#[tokio::test]
async fn catching_up_from_the_log_survives_a_kill_of_the_follower_and_of_the_leader() {
    let mut set = Set::start(&[]).await;
    let (leader, [behind, _]) = set.roles().await;
    let client = set.client(leader).await;
    set.kill(behind);
    send(&client, "t", 0..5).await;
    begin_catching_up(&mut set, behind).await;
    set.kill(behind);
    begin_catching_up(&mut set, behind).await;
    let leader = set.leader().await;
    set.kill(leader);
    set.network.heal();
    // The majority now needs the node that was behind.
    send(&client, "t", 5..6).await;
    set.up(leader);
    assert_holds(&set, "t", 6).await;
    assert!(!set.broker(behind).stderr().contains(INSTALLED));
}

#[tokio::test]
async fn a_node_behind_the_cleaned_log_catches_up_by_snapshot_through_a_kill() {
    let mut set = Set::start(&["--segment-size=256KiB"]).await;
    let (leader, [behind, _]) = set.roles().await;
    let client = set.client(leader).await;
    let settings = Some(TopicSettings { retention_ms: Some(1), ..Default::default() });
    let brief = PutTopicRequest { name: "brief".into(), settings };
    _ = set.ask(async |api| answer(api.admin().create_topic(brief.clone()).await)).await;
    client.send("work", "done").await.unwrap();
    set.kill(behind);

    client.send("work", "left").await.unwrap();
    let mut work = client.subscribe("work", "g").limit(1).await.unwrap();
    work.next().await.unwrap().unwrap().ack_confirmed().await.unwrap();
    let open = client.prepare("paid", "tills", "open").await.unwrap();
    for mebibyte in 0..3 {
        send(&client, "brief", mebibyte..mebibyte + 1).await;
        send(&client, "kept", mebibyte..mebibyte + 1).await;
    }
    client.seek("brief", "g", apogee_client::Start::Latest).await.unwrap();
    for node in set.others(behind) {
        eventually("the log is cleaned", async || {
            set.lead(node).await;
            let status = answer(set.api(node).admin().get_status(GetStatusRequest {}).await);
            status.is_ok_and(|status| status.disk.unwrap().freed_bytes > 1 << 20)
        })
        .await;
    }

    begin_catching_up(&mut set, behind).await;
    set.kill(behind);
    assert!(!set.broker(behind).stderr().contains(INSTALLED));
    set.network.heal();
    set.up(behind);
    send(&client, "kept", 3..4).await;
    set.await_log(behind, INSTALLED).await;
    set.lead(behind).await;
    client.commit(open).await.unwrap();
    let mut work = client.subscribe("work", "g").await.unwrap();
    assert_eq!(work.next().await.unwrap().unwrap().text().unwrap(), "left");

    set.kill(behind);
    set.up(behind);
    assert_holds(&set, "kept", 4).await;
    assert_eq!(bodies(&set.agreed("paid").await), ["open"]);
}

/// Node 3 is on a small disk.
async fn start_with_small_disk() -> (SmallDisk, Set) {
    let ((disk, broker), mut set) = (SmallDisk::new("16m"), Set::plan(&["--segment-size=1MiB"]));
    set.adopt(3, broker);
    ALL.into_iter().for_each(|node| set.up(node));
    set.settle().await;
    (disk, set)
}

#[tokio::test]
async fn a_follower_with_a_full_disk_holds_up_nothing_says_so_and_catches_up_once_there_is_room() {
    let (disk, set) = start_with_small_disk().await;
    set.lead(1).await;
    let client = set.client(1).await;
    disk.fill();
    send(&client, "t", 0..4).await;
    eventually("the status names the trouble", async || {
        set.status(1).await.nodes[2].problem.contains("full")
    })
    .await;
    disk.free();
    send(&client, "t", 4..5).await;
    assert_holds(&set, "t", 5).await;
}

#[tokio::test]
async fn a_leader_whose_disk_fills_leaves_the_lead_to_a_node_with_room() {
    let (disk, set) = start_with_small_disk().await;
    set.lead(3).await;
    let client = set.client(3).await;
    disk.fill();
    // A refusal for want of room stores nothing, and is the caller's to repeat.
    for number in 0..3 * PER_MIB {
        eventually("there is room", async || {
            let sent = client.send("t", format!("{number:0BODY_BYTES$}")).await;
            sent.inspect_err(|error| assert_eq!(error.code(), Some(ErrorCode::NoRoom))).is_ok()
        })
        .await;
    }
    let mut traffic = Traffic::start(&set, 3).await;
    assert_ne!(set.leader().await, 3);
    disk.free();
    traffic.flows().await;
    traffic.verify(&set).await;
    assert_holds(&set, "t", 3).await;
}

#[tokio::test]
async fn a_node_with_no_room_for_its_snapshot_says_so_and_keeps_no_other_from_cleaning() {
    let (disk, mut set) = start_with_small_disk().await;
    let client = set.client(1).await;
    let settings = Some(TopicSettings { max_age_ms: Some(1), ..Default::default() });
    let brief = PutTopicRequest { name: "brief".into(), settings };
    _ = set.ask(async |api| answer(api.admin().create_topic(brief.clone()).await)).await;
    let has_freed = async |set: &Set, mebibytes: u64| {
        eventually("the log is cleaned", async || {
            set.lead(1).await;
            let status = answer(set.api(1).admin().get_status(GetStatusRequest {}).await);
            status.is_ok_and(|status| status.disk.unwrap().freed_bytes > mebibytes << 20)
        })
        .await;
    };
    set.kill(3);
    send(&client, "kept", 0..3).await;
    // Up to five segments are kept for the node that is down.
    send(&client, "brief", 0..8).await;
    has_freed(&set, 1).await;

    disk.fill();
    set.up(3);
    set.await_log(3, "the snapshot is held up").await;
    send(&client, "brief", 8..16).await;
    has_freed(&set, 9).await;
    eventually("the status names the remedy", async || {
        set.status(1).await.nodes[2].problem.contains("replace it")
    })
    .await;
    disk.free();
    assert_holds(&set, "kept", 3).await;
}
