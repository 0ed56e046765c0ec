use serde_json::json;

use super::{Shell, assert_row, rows};
use crate::harness::Broker;

#[test]
fn an_added_topic_is_listed_and_described() {
    let broker = Broker::start();
    assert_eq!(broker.json("topic ls"), json!([]));
    broker.run("topic add orders --queues 2 --ttl 90m --dead-letter-expired");
    broker.run("send orders a --queue 1");
    broker.run("topic add audit");

    assert_eq!(broker.run("topic ls --names").lines(), ["audit", "orders"]);
    assert_eq!(
        rows(&broker.run("topic ls")),
        [
            "TOPIC QUEUES MESSAGES TIMERS TRANSACTIONS GROUPS TTL",
            "audit 1 0 0 0 0 never",
            "orders 2 1 0 0 0 1h 30m",
        ]
    );
    let info = broker.run("topic info orders");
    assert_row(&info, "dead-letter-expired: true");
    assert_row(&info, "1 0 1 1");
    let expected = json!({
        "name": "orders", "queues": 2, "order_queues": 2, "ttl_ms": 5_400_000,
        "dead_letter_expired": true, "messages": 1, "pending_timers": 0, "open_transactions": 0,
        "dedup_window_ms": 0, "groups": [], "stored_bytes": 5, "dropped_unread": 0,
        "retention_ms": 259_200_000, "max_age_ms": null, "max_bytes": null, "quota_bytes": null,
        "offsets": [
            {"queue": 0, "low_offset": 0, "end_offset": 0},
            {"queue": 1, "low_offset": 0, "end_offset": 1},
        ],
    });
    assert_eq!(broker.json("topic info orders"), expected);
}

#[test]
fn edit_shows_old_against_new_and_a_dry_run_stops_there() {
    let broker = Broker::start();
    broker.run("topic add orders --ttl 1h");
    assert_row(&broker.run("topic edit orders --queues 4 --dry-run"), "queues 1 4");
    assert_eq!(broker.json("topic info orders")["queues"], 1);

    let edit = broker.json("topic edit orders --queues 4");
    let changes = json!([{"name": "queues", "old": "1", "new": "4"}]);
    assert_eq!(edit, json!({"applied": true, "changes": changes}));
    let topic = broker.json("topic info orders");
    assert_eq!([&topic["queues"], &topic["ttl_ms"]], [4, 3_600_000]);
}

#[test]
fn edit_asks_only_when_it_could_drop_messages() {
    let broker = Broker::start();
    broker.run("topic add orders");
    broker.run("topic edit orders --ttl 2h");
    broker.run("send orders a");
    broker.run("topic edit orders --ttl 3h --queues 2");
    broker.try_run("topic edit orders --ttl 1h").fails_with("--force");
    broker.run("topic edit orders --ttl never");
    broker.try_run("topic edit orders --ttl 1h").fails_with("--force");
    assert_eq!(broker.json("topic info orders")["ttl_ms"], 0);
    broker.run("topic edit orders --ttl 1h --force");
    assert_eq!(broker.json("topic info orders")["ttl_ms"], 3_600_000);
}

#[test]
fn purge_and_rm_need_force_without_a_terminal() {
    let broker = Broker::start();
    broker.feed("send orders --lines", "a\nb\n").succeeds();
    broker.feed("topic purge orders", "y\n").fails_with("2 messages of topic orders");
    broker.feed("topic rm orders", "y\n").fails_with("--force");
    assert_eq!(broker.contents("orders"), b"a\nb\n");

    assert_eq!(broker.json("topic purge orders --force"), json!({"purged": 2}));
    broker.run("send orders c");
    assert_eq!(broker.contents("orders"), b"c\n");
    broker.run("topic rm orders --force");
    assert_eq!(broker.json("topic ls"), json!([]));
}

#[test]
fn a_bad_topic_command_is_refused_with_its_cause() {
    let broker = Broker::start();
    broker.run("topic add orders --queues 2");
    for (line, cause) in [
        ("topic add orders", "exists"),
        ("topic add 'no spaces'", "no spaces"),
        ("topic add none --queues 0", "queues"),
        ("topic edit orders --queues 1", "queues"),
        ("topic edit orders", "name a setting"),
        ("topic edit ordres --queues 3", "ordres"),
        ("topic info ordres", "ordres"),
        ("topic purge ordres --force", "ordres"),
        ("topic rm ordres --force", "ordres"),
    ] {
        broker.try_run(line).fails_with(cause);
    }
    assert_eq!(rows(&broker.run("topic ls"))[1..], ["orders 2 0 0 0 0 never"]);
}
