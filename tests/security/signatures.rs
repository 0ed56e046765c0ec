//! Remoting's signatures and rights, request by request. `rocketmq::java` has the real client.

use base64::{Engine as _, engine::general_purpose::STANDARD};
use ring::hmac;
use serde_json::{Value, json};

use super::{Secured, secret_of};
use crate::remoting_wire::{Frame, Socket, pulling, queue, with};

fn signed(user: &str, fields: Value, body: &[u8]) -> Value {
    let fields = with(fields, json!({"AccessKey": user}));
    let sorted: std::collections::BTreeMap<_, _> = fields.as_object().unwrap().iter().collect();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let text: String = sorted.into_values().map(text).collect();
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret_of(user).as_bytes());
    let signature = hmac::sign(&key, &[text.as_bytes(), body].concat());
    with(fields, json!({"Signature": STANDARD.encode(signature)}))
}

fn call(socket: &mut Socket, user: &str, code: i32, fields: Value, body: &str) -> Frame {
    socket.call(code, signed(user, fields, body.as_bytes()), body.as_bytes())
}

/// `topics` are separated by commas.
fn heartbeat(group: &str, topics: &str) -> String {
    let subscriptions: Vec<_> =
        topics.split(',').map(|topic| json!({"topic": topic, "subString": "*"})).collect();
    let consumers = [json!({"groupName": group, "subscriptionDataSet": subscriptions})];
    json!({"clientID": "one", "consumerDataSet": consumers}).to_string()
}

#[test]
fn each_request_needs_a_signature_of_its_own_fields_and_body() {
    let own = Secured::start(&[]);
    let (mut socket, send) = (Socket::to(&own.broker), json!({"a": "p", "b": "t", "e": "0"}));
    socket.call(310, send.clone(), b"x").ended(16, &["needs credentials"]);
    let good = signed("ada", send.clone(), b"x");
    socket.call(310, good.clone(), b"x").succeeded();
    socket.call(310, send.clone(), b"x").ended(16, &["needs credentials"]);
    socket.call(310, good.clone(), b"y").ended(16, &["is wrong"]);
    socket.call(310, with(good, json!({"b": "u"})), b"x").ended(16, &["is wrong"]);
    assert_eq!(own.cli("ada", "topic ls --json").json()[0]["messages"], 1);

    // A connection's groups and locks are one user's.
    own.add("bo", "--send t");
    socket.post(310, 0, signed("bo", send, b"x"), b"x");
    socket.assert_closed();
    // A refusal would make a client skip to the end of its queue.
    let mut socket = Socket::to(&own.broker);
    socket.post(14, 0, queue("t"), b"");
    socket.assert_closed();
}

#[test]
fn no_request_reaches_a_topic_or_a_group_around_its_users_rights() {
    let own = Secured::start(&[]);
    own.add("bo", "--send t --consume t --group g");
    let (mut ada, mut bo) = (Socket::to(&own.broker), Socket::to(&own.broker));
    let send = |topic| json!({"a": "p", "b": topic, "e": "0", "i": "KEYS\u{1}k\u{2}"});
    let sent = call(&mut ada, "ada", 310, send("pay"), "salary").succeeded();
    let number = u64::from_str_radix(&sent.field("msgId")[16..], 16).unwrap();
    call(&mut ada, "ada", 34, json!({}), &heartbeat("payroll", "pay")).succeeded();
    call(&mut bo, "bo", 310, send("t"), "x").succeeded();
    call(&mut bo, "bo", 11, pulling("t", 0), "").succeeded();

    let topic = json!({"topic": "pay", "queueId": "0", "key": "k", "timestamp": "0"});
    let topic = with(topic, json!({"readQueueNums": "1", "writeQueueNums": "1"}));
    let group = json!({"consumerGroup": "payroll", "group": "payroll", "groupName": "payroll"});
    let group = with(with(pulling("t", 0), group), json!({"commitOffset": "1", "clientId": "one"}));
    let queues = [json!({"brokerName": "apogee", "queueId": 0, "topic": "pay"})];
    let lock = json!({"consumerGroup": "g", "clientId": "one", "mqSet": queues}).to_string();
    let mut refused = vec![
        (310, send("pay"), "x".into()),
        (310, send("new"), "x".into()),
        (310, send("%RETRY%payroll"), "x".into()),
        (325, with(send("pay"), json!({"i": "REPLY_TO_CLIENT\u{1}one\u{2}"})), "x".into()),
        (11, pulling("pay", 0), String::new()),
        (11, pulling("%RETRY%payroll", 0), String::new()),
        (34, json!({}), heartbeat("g", "pay")),
        (34, json!({}), heartbeat("payroll", "t")),
        (41, json!({}), lock.clone()),
        (42, json!({}), lock),
        (200, json!({}), json!({"groupName": "g"}).to_string()),
        (28, json!({}), String::new()),
    ];
    let of_topic = [105, 12, 17, 29, 30, 31, 32, 202, 215, 216, 300, 351];
    refused.extend(of_topic.map(|code| (code, topic.clone(), String::new())));
    let of_group = [11, 15, 38, 203, 207, 208, 222, 307, 352];
    refused.extend(of_group.map(|code| (code, group.clone(), String::new())));
    for (code, fields, body) in refused {
        println!("request {code}");
        call(&mut bo, "bo", code, fields, &body).ended(16, &["may not"]);
    }
    for code in [33, 36] {
        call(&mut bo, "bo", code, json!({"offset": number, "group": "g"}), "")
            .ended(1, &["no message"]);
    }
    for code in [206, 201] {
        let shows = |socket, user| String::from_utf8(call(socket, user, code, json!({}), "").body);
        assert!(shows(&mut ada, "ada").unwrap().contains("pay"));
        assert!(!shows(&mut bo, "bo").unwrap().contains("pay"));
    }
    assert_eq!(own.cli("ada", "topic ls --names").lines(), ["%RETRY%payroll", "pay", "t"]);
}

#[test]
fn a_connection_ends_when_its_user_loses_a_right_and_not_when_it_gains_one() {
    let own = Secured::start(&[]);
    own.add("bo", "--consume t --group g");
    own.cli("ada", "topic add t").succeeds();
    let mut bo = Socket::to(&own.broker);
    call(&mut bo, "bo", 34, json!({}), &heartbeat("g", "t")).succeeded();
    own.cli("ada", "user edit bo --consume t*").succeeds();
    call(&mut bo, "bo", 38, queue("t"), "").succeeded();
    own.cli("ada", "user edit bo --group other").succeeds();
    std::io::copy(&mut bo.stream, &mut std::io::sink()).unwrap();
    crate::harness::wait_for("the member to leave", || {
        own.cli("ada", "group info g --json").json()["subscriptions"][0]["members"] == json!([])
    });
}

#[test]
fn strangers_hold_bounded_memory_and_keep_no_signed_in_client_out() {
    use std::io::Write;
    let own = Secured::start(&[]);
    let (before, most) = (own.broker.anonymous_memory_bytes(), vec![0; 15 << 20]);
    let stall = |_| {
        let mut stranger = Socket::to(&own.broker);
        let length = (most.len() as u32 + 1).to_be_bytes();
        let taken = stranger.stream.write_all(&length).and(stranger.stream.write_all(&most));
        taken.ok().map(|()| stranger)
    };
    let stalled: Vec<_> = (0..40).filter_map(stall).collect();
    assert_eq!(stalled.len(), 8);
    assert!(own.broker.anonymous_memory_bytes() < before + (400 << 20));
    let mut ada = Socket::to(&own.broker);
    call(&mut ada, "ada", 105, json!({"topic": "TBW102"}), "").succeeded();
    call(&mut ada, "ada", 310, json!({"a": "p", "b": "t"}), &"x".repeat(1 << 20)).succeeded();
}

#[test]
fn a_conflict_in_a_group_names_no_topic_to_a_user_without_a_right_to_it() {
    let own = Secured::start(&[]);
    own.add("bo", "--consume t,news --group g");
    own.add("cy", "--consume news --group g");
    let (mut ada, mut bo) = (Socket::to(&own.broker), Socket::to(&own.broker));
    call(&mut ada, "ada", 34, json!({}), &heartbeat("g", "t,pay")).succeeded();
    let other = heartbeat("g", "t,news").replace("one", "two");
    call(&mut bo, "bo", 34, json!({}), &other).ended(1, &["\"t\"", "other topics"]);

    let shown = |user| own.cli(user, "group info g").succeeds().text().to_owned();
    let (to_bo, to_cy) = (shown("bo"), shown("cy"));
    assert!(to_bo.contains("other topics") && !to_bo.contains("pay"), "{to_bo}");
    assert!(to_cy.contains("waits") && !to_cy.contains("\"t\""), "{to_cy}");
}
