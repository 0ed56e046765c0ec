use apogee_proto::v1::{NackRequest, ReceiveRequest};
use serde_json::json;

use super::{Shell, assert_row, numbered_lines};
use crate::harness::Broker;

/// Makes dead letters of the next `count` messages of `orders`, for the group `billing`.
async fn reject(broker: &Broker, mut count: u32) {
    let mut grpc = broker.grpc().await;
    while count > 0 {
        let request = ReceiveRequest {
            topic: "orders".into(),
            group: "billing".into(),
            max_messages: count.min(500),
            wait_ms: 30_000,
            ..Default::default()
        };
        let messages = grpc.receive(request).await.unwrap().into_inner().messages;
        assert!(!messages.is_empty(), "{count} messages never came");
        count -= messages.len() as u32;
        let receipts = messages.into_iter().map(|message| message.receipt).collect();
        grpc.nack(NackRequest { receipts, reject: true, delay_ms: None }).await.unwrap();
    }
}

async fn broker_with_three_letters() -> Broker {
    let broker = Broker::start();
    for name in ["a", "b", "c"] {
        broker.run(&format!("send orders 'order {name}' --id {name} --tag paid"));
        reject(&broker, 1).await;
    }
    broker
}

#[tokio::test]
async fn dead_letters_are_listed_and_shown_with_their_origin() {
    let broker = broker_with_three_letters().await;
    assert_eq!(broker.run("dlq ls billing --names").lines(), ["a", "b", "c"]);
    assert_row(&broker.run("dlq ls billing"), "b orders rejected 1");
    let origin = broker.json("dlq ls billing")[2]["origin"].take();
    assert_eq!((&origin["offset"], &origin["group"]), (&json!(2), &json!("billing")));

    let letter = broker.run("dlq info billing b");
    for row in ["body: order b", "came from: orders, queue 0, offset 1", "reason: rejected"] {
        assert_row(&letter, row);
    }
    assert_eq!(broker.json("dlq info billing b")["body"], "order b");
    broker.try_run("dlq info billing d").fails_with("no dead letter d");
    broker.run("group add spotless");
    broker.try_run("dlq info spotless a").fails_with("no dead letter a");
    broker.try_run("dlq ls biling").fails_with("biling");
}

#[tokio::test]
async fn a_list_goes_on_past_one_page() {
    let broker = Broker::start();
    broker.feed("send orders --lines", numbered_lines(1200, 1)).succeeds();
    reject(&broker, 1200).await;
    let listed = broker.run("dlq ls billing --names --limit 1100");
    assert_eq!(listed.lines().into_iter().collect::<std::collections::HashSet<_>>().len(), 1100);
    assert!(listed.stderr.contains("listed 1100 of 1200"), "{}", listed.stderr);
}

#[tokio::test]
async fn redriven_letters_return_to_their_group() {
    let broker = broker_with_three_letters().await;
    broker.try_run("dlq redrive billing").fails_with("<ID>");
    assert_eq!(broker.json("dlq redrive billing b")["redriven"], 1);
    assert_eq!(broker.run("consume orders --group billing --count 1").lines(), ["order b"]);

    let partly =
        broker.try_run("dlq redrive billing a unknown").fails_with("skipped 1 dead letter");
    assert_row(&partly, "redrove 1 dead letter");
    assert_row(&partly, "unknown");
    broker.run("dlq redrive billing --all");
    let rest = broker.run("consume orders --group billing --count 2");
    assert_eq!(rest.lines(), ["order a", "order c"]);
    assert_eq!(broker.json("dlq ls billing"), json!([]));
}

#[tokio::test]
async fn purge_names_what_it_would_drop() {
    let broker = broker_with_three_letters().await;
    broker.try_run("dlq purge billing --all").fails_with("3 dead letters of group billing");
    assert_eq!(broker.json("dlq purge billing b --force"), json!({"purged": 1}));
    assert_eq!(broker.run("dlq ls billing --names").lines(), ["a", "c"]);
    broker.try_run("dlq info billing b").fails_with("no dead letter b");
    assert_eq!(broker.json("dlq purge billing --all --force"), json!({"purged": 2}));
    assert_eq!(broker.json("group info billing")["dead_letters"], 0);
}
