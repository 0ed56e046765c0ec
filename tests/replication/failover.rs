//! Leaders that die, stand still or step down.

use std::time::Duration;

use apogee_client::{Check, Client, Verdict};

use super::{
    rig::{ALL, Set},
    traffic::Traffic,
};
use crate::{
    harness::{DEADLINE, eventually, in_time, run},
    sdk_support::{expect, next},
    security::{secret_of, write_private},
    wire::{self, *},
};

#[tokio::test]
async fn a_client_that_knows_only_the_leader_goes_on_through_its_kill_and_a_pause_of_the_next() {
    let mut set = Set::start(&[]).await;
    let first = set.leader().await;
    let mut traffic = Traffic::start(&set, first).await;
    set.kill(first);
    traffic.flows().await;
    set.up(first);
    set.settle().await;

    let second = set.leader().await;
    set.pause(second);
    traffic.flows().await;
    set.resume(second);
    traffic.flows().await;
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_rolling_restart_hands_over_and_drops_nothing() {
    let mut set = Set::start(&[]).await;
    let mut traffic = Traffic::start(&set, 2).await;
    for node in ALL {
        set.lead(node).await;
        set.stop(node);
        traffic.flows().await;
        set.up(node);
        set.settle().await;
    }
    traffic.verify(&set).await;
}

#[tokio::test]
async fn a_kill_of_all_nodes_at_once_loses_nothing_and_two_are_enough_to_go_on() {
    let mut set = Set::start(&[]).await;
    let mut traffic = Traffic::start(&set, 1).await;
    let (leader, followers) = set.roles().await;
    ALL.into_iter().for_each(|node| set.pause(node));
    ALL.into_iter().for_each(|node| set.kill(node));
    followers.into_iter().for_each(|node| set.up(node));
    traffic.flows().await;
    set.up(leader);
    traffic.verify(&set).await;
}

#[tokio::test]
async fn topics_progress_key_order_retries_timers_transactions_and_sequences_all_fail_over() {
    let mut set = Set::start(&["--check-interval=100ms", "--max-checks=1000"]).await;
    let client = set.client(1).await;
    let settings = Some(TopicSettings { queues: Some(3), ..Default::default() });
    let topic = PutTopicRequest { name: "wide".into(), settings };
    _ = set.ask(async |api| answer(api.admin().create_topic(topic.clone()).await)).await;
    let sequence = Some(Sequence { producer: "p".into(), number: 1, oldest_unconfirmed: 1 });
    let once = SendRequest { sequence, ..sending("once", [text("once")]) };
    let first_answer = set.ask(async |api| api.try_send(once.clone()).await).await.unwrap();

    let bodies = ["a-done", "b-failed", "b-behind"].map(crate::sdk_support::keyed);
    client.send_batch("work", bodies).await.unwrap();
    let mut work = client.subscribe("work", "g").prefetch(1).await.unwrap();
    expect(&mut work, "a-done", 1).await.ack_confirmed().await.unwrap();
    let failed = expect(&mut work, "b-failed", 1).await;
    // It falls due no sooner than the old leader can be replaced.
    let delay = Duration::from_secs(3);
    failed.nack_after(delay).await.unwrap();
    work.close().await.unwrap();
    let timed = |body, delay| apogee_client::Message::new(body).delay(delay);
    let timers = [timed("soon", delay), timed("late", Duration::from_millis(LONG_MS))];
    client.send_batch("timed", timers).await.unwrap();
    let open = client.prepare("paid", "tills", "open").await.unwrap();
    let dropped = client.prepare("paid", "tills", "dropped").await.unwrap();
    client.rollback(dropped).await.unwrap();

    let leader = set.leader().await;
    set.kill(leader);
    let again = set.ask(async |api| api.try_send(once.clone()).await).await.unwrap();
    assert_eq!(again, first_answer);
    let topic = async |name: &str| {
        let request = TopicRequest { name: name.into() };
        set.ask(async |api| answer(api.admin().get_topic(request.clone()).await)).await.unwrap()
    };
    assert_eq!(topic("wide").await.settings.unwrap().queues, Some(3));
    let mut work = client.subscribe("work", "g").await.unwrap();
    expect(&mut work, "b-failed", 2).await.ack_confirmed().await.unwrap();
    expect(&mut work, "b-behind", 1).await.ack_confirmed().await.unwrap();
    expect(&mut client.subscribe("timed", "g").await.unwrap(), "soon", 1)
        .await
        .ack()
        .await
        .unwrap();
    assert_eq!(topic("timed").await.pending_timers, 1);
    assert_eq!(topic("paid").await.open_transactions, 1);
    client.commit(open).await.unwrap();
    assert_eq!(client.commit(dropped).await.unwrap_err().code(), Some(ErrorCode::DecisionConflict));

    set.up(leader);
    for (topic, held) in [("once", "once"), ("timed", "soon"), ("paid", "open")] {
        assert_eq!(wire::bodies(&set.agreed(topic).await), [held]);
    }
}

#[tokio::test]
async fn a_checker_and_a_waiting_pull_leave_a_paused_leader_for_the_next() {
    let set = Set::start(&[]).await;
    let (leader, followers) = set.roles().await;
    let client = set.client(leader).await;
    client.send("paid", "first").await.unwrap();
    let producer = client.transactions("tills", async |_: Check| Verdict::Commit).await.unwrap();
    let pull = tokio::spawn(client.pull("paid", 0, 1).wait(DEADLINE).into_future());
    let mut puller = client.puller("paid", "g").await.unwrap();
    eventually("the first is pulled", async || !puller.poll().await.unwrap().is_empty()).await;

    set.pause(leader);
    puller.commit().await.unwrap();
    assert!(followers.contains(&set.leader().await));
    let producer = producer.check_after(Duration::from_millis(1));
    producer.send("paid", "checked", async |_| Verdict::Unknown).await.unwrap();
    let page = in_time("the pull", pull).await.unwrap().unwrap();
    assert_eq!(page.messages[0].text().unwrap(), "checked");
}

#[tokio::test]
async fn users_fail_over_and_a_client_signs_in_at_each_leader() {
    let folder = tempfile::tempdir().unwrap();
    let shared = folder.path().join("peers");
    write_private(&shared, secret_of("peers"));
    let mut set = Set::start(&[&format!("--peer-secret-file={}", shared.display())]).await;
    let (leader, [follower, _]) = set.roles().await;
    let (file, secret) = (folder.path().join("ada"), secret_of("ada"));
    write_private(&file, &secret);
    let add = format!("user add ada --admin --new-secret-file {}", file.display());
    set.cli(follower, &add).succeeds();
    let builder = || Client::builder(set.address(follower)).timeout(DEADLINE);
    let client = builder().credentials("ada", &secret).connect().await.unwrap();
    let mut orders = client.subscribe("orders", "g").await.unwrap();
    let stranger = builder().credentials("ada", "wrong");

    set.kill(leader);
    client.send("orders", "after").await.unwrap();
    assert_eq!(next(&mut orders).await.text().unwrap(), "after");
    assert_eq!(stranger.connect().await.unwrap_err().code(), Some(ErrorCode::Unauthenticated));
    for words in ["topic ls", "cluster status", "cluster lead"] {
        let mut command = set.command(follower, words);
        assert!(!run(&mut command, "").status.success(), "{words} needs no user");
    }
    let mut command = set.command(follower, "cluster status --json");
    let status = run(command.env("APOGEE_USER", "ada").env("APOGEE_SECRET", &secret), "");
    assert_eq!(status.succeeds().json()["node"], follower);
}

/// Run it alone: `tests/run --release sends_resume -- --ignored --nocapture`.
#[tokio::test]
#[ignore = "it measures time, so it needs a quiet machine"]
async fn sends_resume_within_2_s_of_a_kill_and_200_ms_of_a_handover() {
    let mut set = Set::start(&["--election-timeout=500ms"]).await;
    let mut traffic = Traffic::start(&set, 1).await;
    let mut waits = Vec::new();
    for _ in 0..5 {
        for (fault, limit_ms) in [("kill", 2000), ("stop", 200), ("lead", 200), ("pause", 3000)] {
            let (leader, [follower, _]) = set.roles().await;
            traffic.longest_wait();
            match fault {
                "kill" => set.kill(leader),
                "stop" => set.stop(leader),
                "lead" => set.lead(follower).await,
                _ => set.pause(leader),
            }
            traffic.flows().await;
            waits.push((fault, traffic.longest_wait().as_millis(), limit_ms));
            match fault {
                "kill" | "stop" => set.up(leader),
                _ => set.resume(leader),
            }
            set.settle().await;
        }
    }
    waits.sort();
    waits.iter().for_each(|(fault, wait_ms, _)| println!("{fault}: {wait_ms} ms"));
    assert!(waits.iter().all(|(_, wait_ms, limit_ms)| wait_ms <= limit_ms));
    traffic.verify(&set).await;
}
