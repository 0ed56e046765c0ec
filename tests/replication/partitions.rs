//! Partitions, and sets without a majority.

use std::time::Duration;

use apogee_client::{Client, Error};

use super::{
    network::{CLIENTS, Way},
    rig::{ALL, Set, files, is_outage},
    traffic::Traffic,
};
use crate::{
    harness::{Process, eventually},
    wire::*,
};

#[tokio::test]
async fn a_client_leaves_a_leader_that_is_cut_off_from_everyone_in_silence() {
    let set = Set::start(&[]).await;
    let (leader, [one, another]) = set.roles().await;
    let mut traffic = Traffic::start(&set, leader).await;
    set.network.part(leader, &[one, another, CLIENTS]);
    set.leader_among(&[one, another]).await;
    traffic.flows().await;
    set.network.heal();
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_leader_that_cannot_hear_speak_or_call_is_replaced() {
    let ways: [fn(u64, u64) -> Way; 3] =
        [|leader, it| Way::Words(it, leader), Way::Words, Way::Calls];
    let set = Set::start(&[]).await;
    let mut traffic = Traffic::start(&set, 1).await;
    for way in ways {
        let (leader, followers) = set.roles().await;
        followers.into_iter().for_each(|follower| set.network.cut(way(leader, follower)));
        set.leader_among(&followers).await;
        traffic.flows().await;
        set.network.heal();
        set.settle().await;
    }
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_follower_that_is_cut_off_from_the_leader_alone_holds_up_nothing() {
    let set = Set::start(&[]).await;
    let (leader, [follower, _]) = set.roles().await;
    let mut traffic = Traffic::start(&set, follower).await;
    set.network.part(follower, &[leader]);
    eventually("the follower finds itself alone", async || {
        let status = set.status(follower).await;
        status.leader != leader && status.nodes.iter().any(|it| it.node == leader && !it.up)
    })
    .await;
    traffic.flows().await;
    set.client(follower).await.send("t", "through a node that knows no leader").await.unwrap();
    set.network.heal();
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_deposed_leader_confirms_and_shows_nothing_and_its_tail_is_cut() {
    let mut set = Set::start(&["--segment-size=128KiB"]).await;
    let client = set.client(1).await;
    client.send("t", "before").await.unwrap();
    // On a loaded machine the lease can end before the send arrives, and then there is no tail.
    let (old, others) = eventually("a leader writes what it cannot confirm", async || {
        set.network.heal();
        set.settle().await;
        let (old, others) = set.roles().await;
        let api = set.api(old);
        set.network.part(old, &others);
        let waiting = PullRequest { wait_ms: LONG_MS, ..pulling("t", 1) };
        let (sent, pulled) =
            tokio::join!(api.try_send(sending("t", [text("never confirmed")])), api.pull(waiting));
        assert!(is_outage(&pulled), "{pulled:?}");
        let error = sent.unwrap_err();
        if error.code() == ErrorCode::NotLeader {
            return None;
        }
        assert_refused::<()>(Err(error), ErrorCode::Unavailable, &["unknown"]);
        Some((old, others))
    })
    .await;

    set.leader_among(&others).await;
    client.send("t", "after").await.unwrap();
    assert_refused(set.api(old).pull(pulling("t", 0)).await, ErrorCode::NotLeader, &["no leader"]);
    let holds = |file: &Vec<u8>| file.windows(15).any(|bytes| bytes == b"never confirmed");
    set.kill(old);
    assert!(files(set.broker(old)).values().any(holds), "it wrote no tail");
    set.network.heal();
    set.up(old);
    assert_eq!(bodies(&set.agreed("t").await), ["before", "after"]);
}

#[tokio::test]
async fn without_a_majority_errors_tell_failed_from_unknown_and_name_the_cause() {
    let mut set = Set::start(&[]).await;
    set.client(1).await.send("t", "before").await.unwrap();
    let builder = Client::builder(set.address(1)).timeout(Duration::from_secs(5));
    let client = eventually("it connects", async || builder.clone().connect().await.ok()).await;
    let (last, followers) = set.roles().await;
    followers.into_iter().for_each(|node| set.kill(node));

    // Only a send that came within the lease may have been stored, and the client must say which.
    let early = client.send("t", "early").await.unwrap_err();
    assert!(matches!(early, Error::OutcomeUnknown(_) | Error::NotSent(_)), "{early}");
    eventually("the lease ends", async || set.status(last).await.leader == 0).await;
    let mut command = Process::spawn(&mut set.command(last, "send t cli --timeout 5s"));
    let (mut admin, topic) = (client.admin(), PutTopicRequest { name: "u".into(), settings: None });
    let (sent, decided, created, pulled) = tokio::join!(
        client.send("t", "late"),
        client.commit(7),
        admin.create_topic(topic),
        client.pull("t", 0, 0),
    );
    let (sent, decided) = (sent.unwrap_err(), decided.unwrap_err());
    assert!(
        matches!((&sent, &decided), (Error::NotSent(_), Error::NotSent(_))),
        "{sent} {decided}"
    );
    for error in [sent, decided, created.unwrap_err().into(), pulled.unwrap_err()] {
        assert!(!error.is_outcome_unknown() && error.to_string().contains("majority"), "{error}");
    }
    drop(command.take_stdin());
    command.wait().fails_with("nothing was done");
    let status = set.cli(last, "cluster status").succeeds();
    assert!(status.text().contains("majority"), "{}", status.text());
    assert_eq!(status.text().matches(" down ").count(), 2, "{}", status.text());

    followers.into_iter().for_each(|node| set.up(node));
    set.settle().await;
    let stored = set.agreed("t").await;
    let may_be_stored = early.is_outcome_unknown() && bodies(&stored) == ["before", "early"];
    assert!(may_be_stored || bodies(&stored) == ["before"], "{:?}", bodies(&stored));
    eventually("it recovers", async || client.send("t", "after").await.is_ok()).await;
}

#[tokio::test]
async fn a_send_whose_answer_never_came_is_unknown_however_often_it_is_refused_afterwards() {
    let mut set = Set::start(&[]).await;
    let builder = Client::builder(set.address(1)).timeout(Duration::from_secs(5));
    let client = eventually("it connects", async || builder.clone().connect().await.ok()).await;
    ALL.into_iter().for_each(|node| set.network.cut(Way::Words(node, CLIENTS)));
    let pending = client.submit("t", "unheard").await.unwrap();
    eventually("it is stored", async || {
        set.ask(async |api| api.pull(pulling("t", 0)).await)
            .await
            .is_ok_and(|it| it.end_offset == 1)
    })
    .await;
    let (leader, [follower, _]) = set.roles().await;
    set.kill(leader);
    set.kill(follower);
    set.network.heal();
    let error = pending.await.unwrap_err();
    assert!(matches!(error, Error::OutcomeUnknown(_)), "{error}");
}
