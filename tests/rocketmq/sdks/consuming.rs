//! Simple consumers and push consumers. Rust's SDK has only the first kind.

use serde_json::{Value, json};

use super::{
    GROUP, TOPIC, await_finish, bodies,
    driver::{Driver, Sdk, delivery, message, subscription},
    start, stored, with_sdks,
};
use crate::{
    harness::{Broker, wait_for},
    remoting_wire::{Socket, with},
};

const DEAD_LETTERS: &str = "%DLQ%billing";
/// Python's SDK drops the fractions of a second, and Node's reads seconds as milliseconds.
const BACKOFF_MS: [u64; 2] = [400, 800];

/// A broker whose group makes three attempts, as `mqadmin updateSubGroup` sets it up.
fn start_retrying(fifo: bool) -> Broker {
    let broker = start(&[]);
    let policy = json!({"type": "CUSTOMIZED", "customizedRetryPolicy": {"next": BACKOFF_MS}});
    let group = json!({
        "groupName": GROUP, "consumeMessageOrderly": fifo,
        "retryMaxTimes": 2, "groupRetryPolicy": policy,
    });
    Socket::to(&broker).call(200, json!({}), group.to_string().as_bytes()).succeeded();
    broker
}

#[track_caller]
fn assert_backed_off(attempts: &[Value]) {
    let times: Vec<_> = attempts.iter().map(|own| own["seen_ms"].as_u64().unwrap()).collect();
    for (pair, pause_ms) in times.windows(2).zip(BACKOFF_MS) {
        // Node's timers may fire a moment early.
        assert!(pair[1] - pair[0] >= pause_ms * 9 / 10, "attempts at {times:?}");
    }
}

with_sdks!(filters_select_by_tag_and_by_sql: python node go rust);
fn filters_select_by_tag_and_by_sql(sdk: Sdk) {
    let broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    for (tag, quantity) in [("new", "1"), ("paid", "2"), ("new", "30"), ("sent", "40")] {
        driver.send(quantity, json!({"tag": tag, "properties": {"qty": quantity}}));
    }
    driver.start_simple(json!({"group": "by-tag", "expression": "paid || sent"}));
    assert_eq!(bodies(&driver.take(2)), ["2", "40"]);
    driver.start_simple(json!({"group": "by-sql", "expression": "qty > 10", "sql": true}));
    assert_eq!(bodies(&driver.take(2)), ["30", "40"]);
    driver.start_simple(json!({"group": "by-nonsense", "expression": "qty != 3", "sql": true}));
    driver.is_refused("receive", json!({"count": 1, "invisible_s": 10}), "<>");
}

with_sdks!(a_message_group_waits_for_its_ack_and_no_other_does: python node go rust);
fn a_message_group_waits_for_its_ack_and_no_other_does(sdk: Sdk) {
    let broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    for body in ["a1", "a2", "b1", "b2"] {
        driver.send(body, json!({"group": body[..1]}));
    }
    // Rust's deadline is its poll time, so the broker has to answer sooner than it was asked to.
    driver.start_simple(json!({"wait_s": 3}));
    let held = wait_for("a message", || driver.receive(1, 600).pop());
    assert_eq!(held["body"], "a1");
    assert_eq!(bodies(&driver.take(2)), ["b1", "b2"]);
    assert!(driver.receive(16, 600).is_empty());
    driver.call("ack", delivery(&held));
    assert_eq!(bodies(&driver.take(1)), ["a2"]);
    await_finish(&broker);
}

with_sdks!(a_late_ack_settles_nothing_and_the_last_lease_ends_in_dead_letters: python node go rust);
fn a_late_ack_settles_nothing_and_the_last_lease_ends_in_dead_letters(sdk: Sdk) {
    let broker = start(&[]);
    broker.cli(&["group", "add", GROUP, "--max-attempts=2", "--backoff=1ms"]).succeeds();
    broker.cli(&["send", TOPIC, "unlucky"]).succeeds();
    let mut driver = Driver::start(sdk, &broker);
    driver.start_simple(json!({"wait_s": 3}));
    let [first, second] = [1, 2].map(|attempt| {
        let message = wait_for("a message", || driver.receive(1, 10).pop());
        assert_eq!(message["attempt"], attempt);
        // Rust's SDK cannot change a lease.
        if sdk != Sdk::Rust {
            driver.call("hide", with(delivery(&message), json!({"invisible_s": 1})));
        }
        message
    });
    match sdk {
        // It reports no refusal of an ack.
        Sdk::Go => drop(driver.call("ack", delivery(&first))),
        _ => driver.is_refused("ack", delivery(&first), "INVALID_RECEIPT_HANDLE"),
    }
    assert_eq!(stored(&broker, DEAD_LETTERS, 1)[0]["id"], second["id"]);
    driver.start_simple(json!({"group": "undertaker", "topics": [DEAD_LETTERS]}));
    let letter = driver.take(1).remove(0);
    assert_eq!((&letter["body"], &letter["attempt"]), (&json!("unlucky"), &json!(1)));
}

with_sdks!(a_push_consumer_retries_at_the_groups_pace_into_dead_letters: python node go);
fn a_push_consumer_retries_at_the_groups_pace_into_dead_letters(sdk: Sdk) {
    let broker = start_retrying(false);
    for (body, tag) in [("fail", "paid"), ("unwanted", "new"), ("fine", "paid")] {
        broker.cli(&["send", TOPIC, body, "--tag", tag]).succeeds();
    }
    let mut driver = Driver::start(sdk, &broker);
    driver.call("start_push", subscription(json!({"expression": "paid"})));
    let (failed, rest): (Vec<_>, Vec<_>) =
        driver.hear(4).into_iter().partition(|own| own["body"] == "fail");
    assert_eq!(bodies(&rest), ["fine"]);
    assert_eq!(failed.iter().map(|own| &own["attempt"]).collect::<Vec<_>>(), [1, 2, 3]);
    assert_backed_off(&failed);
    assert_eq!(bodies(&stored(&broker, DEAD_LETTERS, 1)), ["fail"]);
    await_finish(&broker);
}

// Go's SDK would let a later message of the same batch overtake the one that fails.
with_sdks!(a_fifo_push_consumer_retries_in_place_while_other_groups_go_on: python node go);
fn a_fifo_push_consumer_retries_in_place_while_other_groups_go_on(sdk: Sdk) {
    let broker = start_retrying(true);
    let mut driver = Driver::producing(sdk, &broker);
    for (body, group) in [("hang", "b"), ("b2", "b"), ("a1", "a"), ("fail", "a"), ("a3", "a")] {
        driver.send(body, json!({"group": group}));
    }
    driver.call("start_push", subscription(json!({})));
    let (a, b): (Vec<_>, Vec<_>) = driver.hear(6).into_iter().partition(|own| own["group"] == "a");
    assert_eq!(bodies(&a), ["a1", "fail", "fail", "fail", "a3"]);
    assert_eq!(bodies(&b), ["hang"]);
    assert_backed_off(&a[1..4]);
    assert_eq!(bodies(&stored(&broker, DEAD_LETTERS, 1)), ["fail"]);
}

// Node's SDK misses settings that come before its last route.
with_sdks!(a_push_consumer_of_several_topics_starts_and_hears_each: python node go);
fn a_push_consumer_of_several_topics_starts_and_hears_each(sdk: Sdk) {
    let (broker, topics) = (start(&[]), ["a", "b", "c", "d", "e", "f"]);
    for topic in topics {
        broker.cli(&["send", topic, topic, "--property=qty=12"]).succeeds();
    }
    let mut driver = Driver::start(sdk, &broker);
    let terms = json!({"topics": topics, "expression": "qty = 12", "sql": true});
    driver.call("start_push", subscription(terms));
    let mut heard = driver.hear(topics.len());
    heard.sort_by_key(|own| own["topic"].to_string());
    assert_eq!(bodies(&heard), topics);
    await_finish(&broker);
}

with_sdks!(a_push_consumer_that_is_killed_gives_its_message_back: python node go);
fn a_push_consumer_that_is_killed_gives_its_message_back(sdk: Sdk) {
    let broker = start(&[]);
    broker.cli(&["send", TOPIC, "hang"]).succeeds();
    let mut driver = Driver::start(sdk, &broker);
    driver.call("start_push", subscription(json!({})));
    assert_eq!(bodies(&driver.hear(1)), ["hang"]);
    drop(driver);
    let heir = broker.cli(&["consume", TOPIC, "--group", GROUP, "--count=1", "--idle=40s"]);
    assert_eq!(heir.succeeds().lines(), ["hang"]);
}

// Only Node's SDK opens a new Telemetry stream within minutes.
with_sdks!(clients_carry_on_after_the_broker_is_killed: python node go rust);
fn clients_carry_on_after_the_broker_is_killed(sdk: Sdk) {
    let mut broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    driver.start_simple(json!({"group": "simple"}));
    driver.send("before", json!({}));
    assert_eq!(bodies(&driver.take(1)), ["before"]);
    let pushes = sdk != Sdk::Rust;
    if pushes {
        driver.call("start_push", subscription(json!({})));
        assert_eq!(bodies(&driver.hear(1)), ["before"]);
        await_finish(&broker);
    }
    broker.restart();

    wait_for("a send", || driver.attempt("send", message("after", json!({}))).is_ok());
    let poll = json!({"count": 1, "invisible_s": 600});
    let batch = wait_for("a message", || {
        driver.attempt("receive", poll.clone()).ok().filter(|batch| batch[0].is_object())
    });
    assert_eq!(batch[0]["body"], "after");
    if pushes {
        assert_eq!(bodies(&driver.hear(1)), ["after"]);
        await_finish(&broker);
    }
}
