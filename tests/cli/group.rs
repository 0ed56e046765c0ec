use apogee_proto::v1::ReceiveRequest;
use serde_json::json;

use super::{Shell, assert_row, rows};
use crate::harness::Broker;

#[test]
fn an_added_group_keeps_its_settings_until_they_are_edited() {
    let broker = Broker::start();
    broker.run("group add billing --order none --lease 2m --max-attempts 5 --backoff 1s,1m");
    assert_row(&broker.run("group edit billing --lease 5s --dry-run"), "lease 2m 5s");
    assert_row(&broker.run("group edit billing --max-attempts 0"), "max-attempts 5 no limit");
    let expected = json!({
        "name": "billing", "order": "none", "lease_ms": 120_000, "max_attempts": 0,
        "backoff_ms": [1000, 60_000], "lag": 0, "lag_at_least": false, "dead_letters": 0,
        "subscriptions": [],
    });
    assert_eq!(broker.json("group info billing"), expected);
    assert_eq!(broker.run("group ls --names").lines(), ["billing"]);
}

#[tokio::test]
async fn info_shows_the_lag_and_who_holds_a_message() {
    let broker = Broker::start();
    broker.run("send orders a --id order-1");
    broker.feed("send orders --lines", "b\nc\n").succeeds();
    let request = ReceiveRequest {
        topic: "orders".into(),
        group: "billing".into(),
        client: "worker-1".into(),
        lease_ms: 600_000,
        wait_ms: 30_000,
        ..Default::default()
    };
    broker.grpc().await.receive(request).await.unwrap();

    let info = broker.run("group info billing");
    for row in ["topic: orders", "lag: 3", "leased: 1", "order-1 0 0 1"] {
        assert_row(&info, row);
    }
    let holder = broker.progress("billing")["oldest_held"][0]["holder"].take();
    assert!(holder.as_str().unwrap().contains("worker-1"), "{holder}");
    assert!(rows(&broker.run("group ls"))[1].ends_with(" 3 0 orders"));
}

#[test]
fn lag_counts_only_what_the_filter_matches() {
    let broker = Broker::start();
    broker.feed("send orders --lines --tag paid", "a\nb\n").succeeds();
    broker.run("consume orders --group billing --tag paid --count 1");
    broker.feed("send orders --lines --tag sent", "c\nd\n").succeeds();
    let progress = broker.progress("billing");
    assert_eq!((&progress["lag"], &progress["filter"]), (&json!(1), &json!({"tag": "paid"})));
}

#[test]
fn seek_goes_back_freely_and_asks_before_it_skips() {
    let broker = Broker::start();
    let next = || broker.run("consume log --group audit --count 1").text().to_owned();
    broker.feed("send log --lines", "a\nb\nc\nd\n").succeeds();
    broker.run("consume log --group audit --count 2");

    assert_row(&broker.run("group seek audit log --to earliest --dry-run"), "queue 0 2 0");
    broker.try_run("group seek audit log --to latest").fails_with("skip up to 2 messages");
    assert_eq!(next(), "c\n");
    broker.run("group seek audit log --to offset:1 --queue 0");
    assert_eq!(next(), "b\n");
    broker.run("group seek audit log --to '1h ago'");
    assert_eq!(next(), "a\n");
    broker.run("group seek audit log --to latest --force");
    broker.run("send log e");
    assert_eq!(next(), "e\n");
}

#[test]
fn seek_moves_one_broadcast_member_alone() {
    let broker = Broker::start();
    let next =
        |member| broker.run(&format!("consume log --group caches --member {member} --count 1"));
    broker.feed("send log --lines", "a\nb\n").succeeds();
    assert_eq!([next("east").text(), next("west").text()], ["a\n", "a\n"]);
    broker.run("group seek caches log --member west --to earliest");
    assert_eq!([next("east").text(), next("west").text()], ["b\n", "a\n"]);
}

#[test]
fn rm_deletes_one_topics_progress_or_the_whole_group() {
    let broker = Broker::start();
    for topic in ["orders", "refunds"] {
        broker.run(&format!("send {topic} a"));
        broker.run(&format!("consume {topic} --group billing --count 1"));
    }
    broker.try_run("group rm billing").fails_with("group billing with 2 subscriptions");
    broker.try_run("group rm billing --topic '' --force").fails_with("--topic");
    broker.run("group rm billing --topic orders --force");
    assert_eq!(broker.progress("billing")["topic"], "refunds");
    broker.run("group rm billing --force");
    assert_eq!(broker.json("group ls"), json!([]));
}

#[test]
fn a_bad_group_command_is_refused_with_its_cause() {
    let broker = Broker::start();
    broker.run("send log a");
    broker.run("consume log --group audit --count 1");
    for (line, cause) in [
        ("group add audit", "exists"),
        ("group add other --lease 1ms", "lease"),
        ("group add other --order random", "possible values"),
        ("group edit audit", "name a setting"),
        ("group edit audit --order queue", "order"),
        ("group info adit", "adit"),
        ("group seek adit log --to earliest", "adit"),
        ("group seek audit lgo --to earliest", "lgo"),
        ("group seek audit log --to earliest --queue 7", "queue"),
        ("group seek audit log --to 5", "offset:N"),
        ("group rm adit --force", "adit"),
    ] {
        broker.try_run(line).fails_with(cause);
    }
}
