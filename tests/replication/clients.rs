//! Other clients than the SDK.

use std::process::Command;

use super::rig::{ALL, Set};
use crate::{
    harness::{Process, eventually, run, wait_for},
    rocketmq::java::{FLAGS, Java},
};

#[tokio::test]
async fn grpcurl_at_a_follower_is_told_the_leader_where_its_call_then_works() {
    let set = Set::start(&[]).await;
    let call = |node, method| {
        let mut command = Command::new("grpcurl");
        run(command.args(["-plaintext", &set.address(node), method]), "")
    };
    eventually("a follower names the leader", async || {
        let (leader, [follower, _]) = set.roles().await;
        assert!(call(follower, "list").succeeds().lines().contains(&"apogee.v1.Cluster"));
        assert_eq!(
            call(follower, "apogee.v1.Cluster/GetCluster").json()["node"],
            follower.to_string()
        );
        let refusal = call(follower, "apogee.v1.Admin/ListTopics").stderr;
        refusal.contains(&format!("ask node {leader} at {}", set.address(leader)))
            && call(leader, "apogee.v1.Admin/ListTopics").status.success()
    })
    .await;
}

#[tokio::test]
async fn the_command_line_takes_any_node_and_a_running_consume_follows_the_leader() {
    let mut set = Set::start(&[]).await;
    let (leader, [one, another]) = set.roles().await;
    let mut consume = Process::spawn(&mut set.command(leader, "consume t --group g --count 2"));
    set.cli(one, "send t before").succeeds();
    assert!(consume.read_line().unwrap().contains("before"));
    set.kill(leader);
    set.cli(another, "send t after").succeeds();
    assert!(consume.wait().succeeds().text().contains("after"));
    assert_eq!(set.cli(one, "topic ls --names").succeeds().lines(), ["t"]);
}

/// The two share one failover, as each looks at its routes only every 30 seconds.
#[tokio::test]
async fn the_java_clients_of_both_protocols_go_on_in_order_through_a_kill_of_the_leader() {
    let mut set = Set::start(&[&FLAGS[..], &["--election-timeout=2s"]].concat()).await;
    let name_servers = ALL.map(|node| set.broker(node).remoting_address()).join(";");
    let endpoints = format!("-Dendpoints={}", ALL.map(|node| set.address(node)).join(";"));
    let mut classic = Java::start(&name_servers, &[], &["restart"]);
    let mut grpc = Java::start(&name_servers, &[&endpoints], &["sdk-restart"]);
    classic.serve("restart", |_| {
        grpc.serve("restart", |_| {
            let leader = || set.cli(1, "cluster status --json").json()["leader"].as_u64();
            set.kill(wait_for("a leader", leader));
        });
    });
    classic.passes();
    grpc.passes();
}
