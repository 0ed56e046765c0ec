//! `apogee cluster`: sets that grow, shrink and replace their nodes.

use std::fs;

use serde_json::json;

use super::{
    rig::{ALL, Set, files, is_outage},
    traffic::Traffic,
};
use crate::{
    harness::{Broker, Finished, eventually, run},
    sdk_support::expect,
    wire::*,
};

/// Repeats a command for as long as a change of leader, or a node that is slow to answer, fails it.
pub async fn insist(set: &Set, node: u64, words: &str) -> Finished {
    let passing = ["unknown", "does not answer", "so the lead stays", "no majority"];
    eventually(words, async || {
        let finished = set.cli(node, words);
        let may_pass = passing.iter().any(|cause| finished.stderr.contains(cause));
        (finished.status.success() || !may_pass).then_some(finished)
    })
    .await
}

#[tokio::test]
async fn status_shows_roles_and_lag_through_any_node_and_lead_moves_the_lead() {
    let mut set = Set::start(&[]).await;
    for node in ALL {
        let shown = eventually("all are shown up", async || {
            let shown = set.cli(node, "cluster status --json").succeeds().json();
            let nodes = shown["nodes"].as_array().unwrap();
            let is_whole = nodes.iter().all(|it| it["up"] == true && it["lag_entries"] == 0);
            (is_whole && !shown["leader"].is_null()).then_some(shown)
        });
        let shown = shown.await;
        assert_eq!(shown["node"], node);
        for (nth, id) in ALL.into_iter().enumerate() {
            let role = if shown["leader"] == id { "leader" } else { "follower" };
            let own = &shown["nodes"][nth];
            assert_eq!((&own["address"], &own["role"]), (&json!(set.address(id)), &json!(role)));
        }
        let moved = insist(&set, 2, &format!("cluster lead {node}")).await.succeeds();
        assert_eq!(moved.lines(), [format!("node {node} leads")]);
    }
    insist(&set, 1, "cluster lead 9").await.fails_with("no node 9");

    set.lead(2).await;
    set.kill(1);
    set.cli(2, "cluster lead 1").fails_with("so the lead stays");
    let table = set.cli(2, "cluster status").succeeds();
    let row = table.lines().into_iter().find(|line| line.starts_with("1 ")).unwrap();
    assert!(row.contains(" down ") && table.text().contains("cannot be reached"), "{row}");
}

#[test]
fn on_a_lone_broker_the_commands_say_that_there_is_no_set() {
    let broker = Broker::start();
    assert!(broker.cli(&["cluster", "status"]).succeeds().text().contains("lone broker"));
    assert_eq!(broker.cli(&["cluster", "status", "--json"]).succeeds().json()["nodes"], json!([]));
    broker.cli(&["cluster", "lead"]).fails_with("--node and --peers");
    broker.cli(&["cluster", "remove", "1", "--force"]).fails_with("--node and --peers");
    broker.cli(&["cluster", "add", "2"]).fails_with("ID=HOST:PORT");
}

#[tokio::test]
async fn a_fourth_node_is_added_and_the_leader_removed_under_traffic() {
    let mut set = Set::start(&[]).await;
    let mut traffic = Traffic::start(&set, 1).await;
    let add = format!("cluster add {}", set.member(4));
    set.cli(2, &add).fails_with("cannot be reached");
    set.peers.push(4);
    set.up(4);
    set.await_log(4, &format!("apogee {add}")).await;
    let added = insist(&set, 2, &format!("{add} --json")).await.succeeds().json();
    assert_ne!(added["nodes"][3]["role"], "learner");

    set.lead(1).await;
    set.cli(1, "cluster remove 1").fails_with(&format!("remove node 1 at {}", set.address(1)));
    let removed = insist(&set, 1, "cluster remove 1 --force").await;
    assert!(removed.status.success() || removed.stderr.contains("no node 1"), "{removed:?}");
    set.peers.remove(0);
    traffic.flows().await;
    set.kill(1);
    set.settle().await;

    // The client was given only the node that has gone, and has learned of the one that came.
    set.lead(4).await;
    traffic.flows().await;
    set.kill(2);
    set.cli(4, "cluster remove 3 --force").fails_with("no majority");
    traffic.flows().await;
    set.up(2);
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_wiped_node_gets_no_vote_until_it_is_replaced() {
    let mut set = Set::start(&[]).await;
    let mut traffic = Traffic::start(&set, 1).await;
    let (leader, [wiped, other]) = set.roles().await;
    set.wipe(wiped);
    set.up(wiped);
    set.await_log(wiped, &format!("apogee cluster replace {wiped}")).await;
    let add = format!("cluster add {}", set.member(wiped));
    insist(&set, other, &add).await.fails_with("the set already has");

    // With the wiped node's vote, there would be a majority.
    set.kill(leader);
    let refused = set.api(other).try_send(sending("t", [text("alone")])).await;
    assert!(is_outage(&refused));
    eventually("the status names the remedy", async || {
        let shown = set.cli(other, "cluster status").succeeds();
        shown.text().contains("has lost its store") && shown.text().contains("majority")
    })
    .await;
    set.up(leader);

    let replace = format!("cluster replace {wiped}");
    set.cli(other, &replace).fails_with(&format!("give up the store of node {wiped}"));
    insist(&set, other, &format!("{replace} --force")).await.succeeds();
    set.kill(leader);
    traffic.flows().await;
    set.up(leader);
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_damaged_node_refuses_to_start_and_another_takes_its_place() {
    let mut set = Set::start(&["--segment-size=128KiB"]).await;
    let client = set.client(1).await;
    for body in ["to be damaged", "after it"] {
        client.send("t", body).await.unwrap();
        set.settle().await;
    }
    set.kill(3);
    let place = |bytes: &[u8]| bytes.windows(13).position(|it| it == b"to be damaged");
    let mut logs = files(set.broker(3)).into_iter();
    let (path, mut bytes) = logs.find(|(_, bytes)| place(bytes).is_some()).unwrap();
    let at = place(&bytes).unwrap();
    bytes[at] ^= 1;
    fs::write(&path, bytes).unwrap();
    let name = path.file_name().unwrap().to_str().unwrap();
    run(&mut set.broker(3).serve_command(), "").fails_with(name);

    set.peers = vec![1, 2, 5];
    set.up(5);
    insist(&set, 1, &format!("cluster replace 3 {} --force", set.member(5))).await.succeeds();
    assert_eq!(bodies(&set.agreed("t").await), ["to be damaged", "after it"]);
}

/// A lone broker with two messages, of which a group has finished the first.
async fn lone_with_data() -> Broker {
    let mut broker = Broker::start();
    let api = broker.api();
    api.send("t", [text("done"), text("left")]).await;
    api.ack(&api.take(&receiving("t", "g"), 2).await[..1]).await.unwrap();
    broker.stop();
    broker
}

async fn assert_grown(mut set: Set, once_lone: u64) {
    set.settle().await;
    let client = set.client(once_lone).await;
    client.send("t", "new").await.unwrap();
    assert_eq!(bodies(&set.agreed("t").await), ["done", "left", "new"]);
    set.kill(once_lone);
    expect(&mut client.subscribe("t", "g").await.unwrap(), "left", 1).await.ack().await.unwrap();
}

#[tokio::test]
async fn a_lone_broker_with_data_grows_into_a_set_by_a_restart_with_three_peers() {
    let mut set = Set::plan(&[]);
    set.adopt(2, lone_with_data().await);
    ALL.into_iter().for_each(|node| set.up(node));
    assert_grown(set, 2).await;
}

#[tokio::test]
async fn a_lone_broker_with_data_grows_into_a_set_one_node_at_a_time() {
    let mut set = Set::plan(&[]);
    set.adopt(1, lone_with_data().await);
    set.peers = vec![1];
    set.up(1);
    let mut traffic = Traffic::start(&set, 1).await;
    set.cli(1, "cluster remove 1 --force").fails_with("no majority");
    for node in [2, 3] {
        set.peers.push(node);
        set.up(node);
        insist(&set, 1, &format!("cluster add {}", set.member(node))).await.succeeds();
        traffic.flows().await;
    }
    traffic.verify(&set).await;
    assert_grown(set, 1).await;
}

#[tokio::test]
async fn a_restored_backup_neither_passes_for_its_node_nor_sends_clients_to_the_set() {
    let (mut set, backup) = (Set::start(&[]).await, tempfile::tempdir().unwrap());
    let backup = backup.path().to_str().unwrap();
    set.lead(2).await;
    insist(&set, 2, &format!("store backup {backup}")).await.succeeds();
    set.wipe(2);

    let mut copy = Broker::start();
    copy.kill();
    fs::remove_dir_all(copy.data_dir()).unwrap();
    copy.cli(&["store", "restore", backup, copy.data_dir().to_str().unwrap()]).succeeds();
    copy.restart();
    let described = copy.api().broker().describe(DescribeRequest {}).await.unwrap();
    assert_eq!(described.into_inner().nodes, [""; 0]);

    set.adopt(2, copy);
    set.up(2);
    set.await_log(2, "holds a lone broker's data").await;
    let add = format!("cluster add {}", set.member(2));
    insist(&set, 1, &add).await.fails_with("start it on an empty folder");
}
