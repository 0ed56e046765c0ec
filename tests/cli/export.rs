//! A topic as JSON lines, out and in again.

use apogee_proto::v1::{self, message::Expiry};
use prost::Message as _;
use serde_json::{Value, json};

use super::{Shell, numbered_lines};
use crate::harness::Broker;

/// What must be the same in a copy.
fn exported(broker: &Broker, topic: &str) -> Vec<Value> {
    let mut lines = broker.run(&format!("topic export {topic}")).json_values();
    for line in &mut lines {
        let line = line.as_object_mut().unwrap();
        let stored_at = line.remove("stored_at_ms").unwrap();
        line.entry("born_at_ms").or_insert(stored_at);
        line.remove("topic");
    }
    lines
}

#[tokio::test(flavor = "multi_thread")]
async fn every_field_and_every_byte_comes_back_at_the_same_queue_and_offset() {
    let (source, target) = (Broker::start(), Broker::start());
    source.run("topic add orders --queues 2");
    source.run("topic edit orders --queues 5");
    // No default fills this in, so a new field must be added here, and so to the export.
    let full = v1::Message {
        body: (0..=255).collect::<Vec<u8>>().into(),
        id: "order-7".into(),
        tag: "größe".into(),
        keys: vec!["b".into(), "a".into()],
        order_key: String::new(),
        properties: [("note".into(), "two\nlines \"\u{202e}".into())].into(),
        delay: None,
        expiry: Some(Expiry::ExpireAtMs(4_000_000_000_000)),
        codec: 77,
        flag: -3,
        born_at_ms: 1234,
        born_host: "10.0.0.1:5".into(),
        origin: None,
        retries: 2,
        priority: Some(0),
    };
    let keyed = v1::Message {
        body: "\r\n\0\u{feff}".into(),
        order_key: "customer".into(),
        expiry: Some(Expiry::TtlMs(86_400_000)),
        codec: v1::Codec::Zstd.into(),
        priority: None,
        ..full.clone()
    };
    let client = source.client().await;
    for message in [&full, &keyed] {
        client
            .send("orders", apogee_client::Message::from(message.clone()).queue(4))
            .await
            .unwrap();
    }
    source.run("send orders '' --queue 0");
    source.feed("send orders --lines --queue 1", numbered_lines(70_000, 10)).succeeds();

    let lines = source.run("topic export orders").stdout;
    assert_eq!(
        target.feed("topic import copy --json", lines).succeeds().json()["imported"],
        70_003
    );
    assert!(exported(&target, "copy") == exported(&source, "orders"));
    let request = v1::PullRequest { topic: "copy".into(), queue: 4, ..Default::default() };
    let runs = target.grpc().await.pull(request).await.unwrap().into_inner().runs;
    let stored = runs.into_iter().flat_map(|run| v1::Batch::decode(run.batch).unwrap().messages);
    assert_eq!(stored.collect::<Vec<_>>(), [full, keyed]);
}

#[test]
fn a_topic_with_other_queues_gets_each_key_where_its_later_sends_go() {
    let broker = Broker::start();
    broker.run("topic add wide --queues 7");
    (0..5).for_each(|key| drop(broker.run(&format!("send narrow a --order-key {key}"))));
    broker.feed("topic import wide", broker.run("topic export narrow").stdout).succeeds();
    // These lines do not say over how many queues their keys were hashed.
    broker.feed("topic import new", broker.run("consume wide --count 5 --json").stdout).succeeds();
    for topic in ["wide", "new"] {
        for line in exported(&broker, topic) {
            let key = line["order_key"].as_str().unwrap();
            let sent = broker.json(&format!("send {topic} b --order-key {key}"));
            assert_eq!(sent["queue"], line["queue"], "{topic}");
        }
    }
}

#[test]
fn what_consume_prints_can_be_imported_however_it_was_saved() {
    let broker = Broker::start();
    broker.feed("send log --lines", b"gr\xc3\xb6\xc3\x9fe\n\xff\n").succeeds();
    let text = broker.run("consume log --group audit --count 2 --json").text().to_owned();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n \r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let saved: [(&str, Vec<u8>); 5] = [
        ("", text.trim_end().into()),
        ("", windows.clone().into()),
        ("", utf16(u16::to_le_bytes)),
        ("", utf16(u16::to_be_bytes)),
        ("--base64", broker.run("consume log --count 2 --json --base64").stdout),
    ];
    for (number, (flags, contents)) in saved.into_iter().enumerate() {
        broker.feed(&format!("topic import copy{number} {flags}"), contents).succeeds();
        assert_eq!(broker.contents(&format!("copy{number}")), broker.contents("log"));
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause_and_the_import_can_go_on_from_it() {
    let broker = Broker::start_with(&["--max-message-size", "1KiB"]);
    let large = json!({"body": "x".repeat(1025)}).to_string();
    for (number, (line, cause)) in [
        (&b"plain text"[..], "not a JSON object"),
        (br#"["a"]"#, "not a JSON object"),
        (br#"{"body": "a""#, "one JSON object a line"),
        (b"{\"body\": \"caf\xe9\"}", "in UTF-8"),
        (br#"{"body": "a", "orderKey": "k"}"#, "unknown field `orderKey`"),
        (br#"{"body": {"qty": 1}}"#, "expected a string"),
        (br#"{"tag": "paid"}"#, "it has no body"),
        (br#"{"body_base64": "?"}"#, "not Base64"),
        (br#"{"body": "a", "tag": "a|b"}"#, "no tag filter could match"),
        (br#"{"body": "a", "queue": 3}"#, "--queues 4"),
        (br#"{"body": "a", "ttl_ms": 1, "expire_at_ms": 1}"#, "keep one"),
        (br#"{"body": "a", "expire_at_ms": 1905240600}"#, "not seconds"),
        (large.as_bytes(), "accepts at most 1024"),
    ]
    .into_iter()
    .enumerate()
    {
        let topic = format!("t{number}");
        broker.run(&format!("topic add {topic}"));
        let input =
            |middle: &[u8]| [b"{\"body\": \"1\"}\n\n", middle, b"\n{\"body\": \"3\"}\n"].concat();
        (broker.feed(&format!("topic import {topic}"), input(line)))
            .fails_with("1 message confirmed, through line 1: line 3 is refused")
            .fails_with(cause);
        broker
            .feed(&format!("topic import {topic} --from-line 3"), input(br#"{"body": "2"}"#))
            .succeeds();
        assert_eq!(broker.contents(&topic), b"1\n2\n3\n");
    }
}

#[test]
fn an_export_says_what_it_leaves_out_and_a_fired_timer_is_not_held_back_again() {
    let broker = Broker::start();
    broker.run("send later fired --delay 1ms");
    broker.run("consume later --count 1");
    broker.run("send later pending --delay 1h");
    let export = broker.run("topic export later");
    assert_eq!(export.stderr, "the export leaves out 1 pending timer\n");
    broker.feed("topic import copy", export.stdout).succeeds();
    assert_eq!(broker.contents("copy"), b"fired\n");
    broker.try_run("topic export absent").fails_with("there is no topic");
}

#[test]
fn an_import_whose_first_line_is_refused_makes_no_topic() {
    let broker = Broker::start_with(&["--max-delay", "1s"]);
    for (line, cause) in [
        (r#"{"body": "a", "queue": 70000}"#, "may have 65536"),
        (r#"{"body": "a", "order_queues": 70000}"#, "may have 65536"),
        (r#"{"body": "a", "delay_ms": 5000}"#, "--max-delay"),
    ] {
        broker.feed("topic import new", line).fails_with(cause);
        assert_eq!(broker.run("topic ls --names").text(), "");
    }
}

#[tokio::test]
async fn an_imported_dead_letter_still_says_where_and_when_it_died() {
    let broker = Broker::start();
    broker.run("send orders a");
    let mut orders = broker.client().await.subscribe("orders", "billing").await.unwrap();
    orders.next().await.unwrap().unwrap().reject().await.unwrap();
    orders.close().await.unwrap();
    let letter = broker.run("consume %DLQ%billing --count 1 --json");
    broker.feed("topic import copy", &letter.stdout).succeeds();

    let (letter, copy) = (letter.json(), broker.json("consume copy --count 1"));
    let origin = copy["properties"]["APOGEE_ORIGIN"].as_str().unwrap();
    assert_eq!(origin.parse::<Value>().unwrap(), letter["origin"]);
    assert_eq!(copy["born_at_ms"], letter["stored_at_ms"]);
}
