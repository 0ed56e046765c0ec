//! The Remoting port, over bare sockets: bad input, and the mistakes that clients would not report.

use std::{io::Write, net::Shutdown};

use serde_json::json;

use crate::{
    harness::{Broker, apogee, run, wait_for},
    remoting_wire::{Socket, frame, pulling, queue, with},
    wire::{self, ErrorCode, assert_refused},
};

fn start_with(bodies: &[(&str, &str)]) -> (Broker, Socket) {
    let broker = Broker::start_with(&["--delay-levels=1ms", "--check-after=1ms"]);
    let mut socket = Socket::to(&broker);
    for (body, properties) in bodies {
        socket.send("t", body, properties);
    }
    (broker, socket)
}

#[test]
fn a_bad_request_is_refused_with_its_cause_and_the_connection_lives_on() {
    let (broker, mut socket) = start_with(&[("first", "")]);
    let send = |more| with(json!({"b": "t", "e": "0"}), more);
    let huge = vec![0; (4 << 20) + 1];
    for (code, fields, body, outcome, word) in [
        (9999, json!({}), &b""[..], 3, "9999"),
        (11, queue("t"), b"", 29, "queueOffset"),
        (11, with(pulling("t", 0), json!({"queueId": "x"})), b"", 29, "queueId"),
        (11, pulling("absent", 0), b"", 17, "absent"),
        (34, json!({}), b"{", 29, "body"),
        (33, json!({"offset": "7"}), b"", 1, "number 7"),
        (310, send(json!({})), &huge, 13, "--max-message-size"),
        (310, send(json!({"e": "9"})), b"x", 1, "no queue 9"),
        (310, send(json!({"b": "a b"})), b"x", 29, "topic name"),
        (310, send(json!({"b": "%DLQ%g"})), b"x", 29, "only the broker"),
        (310, send(json!({"i": "TIMER_DELAY_MS\u{1}soon"})), b"x", 13, "whole number"),
        (310, send(json!({"i": format!("big\u{1}{}", "v".repeat(32_000))})), b"x", 13, "30720"),
        (320, send(json!({})), &[0xFF; 30], 13, "message 0"),
    ] {
        socket.call(code, fields, body).ended(outcome, &[word]);
    }
    assert_eq!(socket.call(11, pulling("t", 0), b"").bodies(), ["first"]);
    assert_eq!(broker.cli(&["topic", "ls", "--names"]).succeeds().lines(), ["t"]);
}

#[test]
fn bytes_that_are_no_frame_close_only_their_own_connection_with_one_line_in_the_log() {
    let (broker, mut innocent) = start_with(&[]);
    let cases: [(&[u8], &str); 6] = [
        (b"GET / HTTP/1.1\r\n\r\n", "announced a frame of 1195725860 bytes"),
        (b"\0\0\0\0", "a frame of 4 bytes"),
        (b"\0\0\0\x04\x09\0\0\0", "unknown encoding 9"),
        (b"\0\0\0\x05\0\0\0\x09{", "past the end"),
        (b"\0\0\0\x06\0\0\0\x02[]", "not the JSON"),
        (b"\0\xFF\xFF\x00half", "middle of a frame"),
    ];
    for (bytes, cause) in cases {
        let mut socket = Socket::to(&broker);
        socket.stream.write_all(bytes).unwrap();
        socket.stream.shutdown(Shutdown::Write).ok();
        socket.assert_closed();
        wait_for(cause, || broker.stderr().contains(cause));
    }
    assert_eq!(broker.stderr().matches("closed a Remoting connection").count(), cases.len());
    innocent.send("t", "still served", "");
}

#[test]
fn announced_frames_and_unread_answers_take_little_memory() {
    let (broker, mut reader) = start_with(&[(&"x".repeat(1 << 20), "")]);
    let before = broker.anonymous_memory_bytes();
    let announce = |_| {
        let mut socket = Socket::to(&broker);
        socket.call(106, json!({}), b"");
        socket.stream.write_all(b"\0\xFF\xFF\x00").unwrap();
        socket
    };
    let _announced: Vec<_> = (0..100).map(announce).collect();
    let pulls: Vec<_> = (0..300).map(|_| reader.post(11, 0, pulling("t", 0), b"")).collect();
    for pull in pulls {
        assert!(reader.response(pull).succeeded().body.len() > 1 << 20);
        assert!(broker.anonymous_memory_bytes() < before + (64 << 20));
    }
}

#[test]
fn sends_are_stored_in_the_order_of_their_arrival_and_one_way_ones_outlive_their_connection() {
    let (broker, mut socket) = start_with(&[]);
    let send = |nth: usize| {
        let header = json!({"code": 310, "flag": 2, "extFields": {"b": "t", "e": "0"}});
        frame(&header, nth.to_string().as_bytes())
    };
    socket.stream.write_all(&(0..5000).flat_map(send).collect::<Vec<_>>()).unwrap();
    socket.stream.shutdown(Shutdown::Write).unwrap();
    socket.assert_closed();

    let (mut socket, mut bodies) = (Socket::to(&broker), Vec::new());
    while bodies.len() < 5000 {
        let pulled = socket.call(11, pulling("t", bodies.len() as u64), b"").succeeded();
        bodies.extend(pulled.bodies());
        assert_eq!(pulled.field("nextBeginOffset"), bodies.len().to_string());
    }
    assert!(bodies.into_iter().eq((0..5000).map(|nth| nth.to_string())));
}

#[test]
fn every_outcome_of_a_pull_says_where_to_go_on_and_skips_only_what_the_filter_left_out() {
    let large = "x".repeat(1000);
    let (_broker, mut socket) =
        start_with(&[(&large, "TAGS=a"), (&large, "TAGS=a"), ("", "TAGS=b")]);
    for (offset, more, code, records, next) in [
        (0, json!({"maxMsgBytes": "10"}), 0, 1, "1"),
        (1, json!({"subscription": "b"}), 0, 1, "3"),
        (0, json!({"subscription": "a"}), 0, 2, "3"),
        (0, json!({"subscription": "c"}), 20, 0, "3"),
        (3, json!({}), 19, 0, "3"),
        (3, json!({"sysFlag": "6", "suspendTimeoutMillis": "20"}), 19, 0, "3"),
        (4, json!({}), 21, 0, "3"),
        (0, json!({"queueOffset": "-1"}), 21, 0, "0"),
    ] {
        let pulled = socket.call(11, with(pulling("t", offset), more), b"").ended(code, &[]);
        let fields = ["nextBeginOffset", "minOffset", "maxOffset", "suggestWhichBrokerId"];
        assert_eq!(fields.map(|name| pulled.field(name)), [next, "0", "3", "0"]);
        assert_eq!(pulled.records().len(), records);
    }
}

#[test]
fn a_held_pull_blocks_nothing_and_does_not_commit_again_when_it_wakes() {
    let (mut broker, mut socket) = start_with(&[("0", ""), ("1", "")]);
    let held = json!({"sysFlag": "7", "commitOffset": "1", "suspendTimeoutMillis": "25000"});
    let pull = socket.post(11, 0, with(pulling("t", 2), held), b"");
    assert_eq!(socket.offset("t"), "1");
    socket.post(15, 2, with(queue("t"), json!({"commitOffset": "2"})), b"");
    socket.post(15, 2, with(queue("t"), json!({"commitOffset": "-1"})), b"");
    socket.send("t", "2", "");
    assert_eq!(socket.response(pull).bodies(), ["2"]);
    assert_eq!(socket.offset("t"), "2");

    socket.call(15, with(queue("t"), json!({"commitOffset": "1"})), b"").succeeded();
    broker.restart();
    assert_eq!(Socket::to(&broker).offset("t"), "1");
}

#[test]
fn a_new_group_reads_a_young_queue_from_its_start_and_chooses_for_itself_in_any_other() {
    let (broker, mut socket) = start_with(&[("0", "")]);
    assert_eq!([socket.offset("t"), socket.offset("absent")], ["0", "0"]);
    socket.call(14, with(queue("t"), json!({"setZeroIfNotFound": "false"})), b"").ended(22, &[]);
    broker.cli(&["topic", "purge", "t", "--force"]).succeeds();
    socket.call(14, queue("t"), b"").ended(22, &[]);
}

#[test]
fn a_pull_never_reads_under_a_filter_that_may_be_outdated() {
    let (_broker, mut socket) = start_with(&[("eu", "region=eu"), ("us", "region=us")]);
    let pull = |version: u64, kind: &str| {
        with(
            pulling("t", 0),
            json!({"sysFlag": "0", "subVersion": version, "expressionType": kind}),
        )
    };
    socket.call(11, pull(0, "TAG"), b"").ended(24, &["heartbeat"]);
    let heartbeat = socket.heartbeat("c", &[("t", "region = 'us'")]).succeeded();
    assert_eq!(heartbeat.header["version"], 479);
    assert_eq!(socket.call(11, pull(0, "TAG"), b"").bodies(), ["us"]);
    socket.call(11, pull(101, "SQL92"), b"").ended(25, &[]);
    assert_eq!(socket.call(11, pull(101, "TAG"), b"").bodies(), ["eu", "us"]);
}

#[test]
fn a_member_with_another_filter_waits_until_the_earlier_ones_have_left() {
    let (broker, mut old) = start_with(&[("a", "TAGS=A"), ("b", "TAGS=B"), ("b", "TAGS=B")]);
    let mut new = Socket::to(&broker);
    old.heartbeat("old", &[("t", "A")]).succeeded();
    new.heartbeat("new", &[("t", "B")]).ended(1, &["\"A\"", "\"B\"", "old at"]);
    assert_eq!(old.members(), json!(["old"]));
    assert_ne!(new.members()[0], "new");
    new.call(11, pulling("t", 0), b"").ended(1, &["\"A\"", "\"B\""]);
    let shown = || broker.cli(&["group", "info", "g", "--json"]).succeeds().json();
    assert_eq!(shown()["lag"], 1);

    new.request(40);
    drop(old);
    new.request(40);
    assert_eq!(new.members(), json!(["new"]));
    new.heartbeat("new", &[("t", "B")]).succeeded();
    assert_eq!(shown()["lag"], 2);
}

#[test]
fn members_with_no_topic_in_common_each_get_all_their_queues() {
    let broker = Broker::start();
    let [mut one, mut two, mut both] = [(); 3].map(|()| Socket::to(&broker));
    one.heartbeat("one", &[("t1", "*"), ("%RETRY%g", "*")]).succeeded();
    two.heartbeat("two", &[("t2", "*"), ("%RETRY%g", "*")]).succeeded();
    assert_eq!([one.members(), two.members()], [json!(["one"]), json!(["two"])]);
    both.heartbeat("both", &[("t1", "*"), ("t2", "*")])
        .ended(1, &["one at", "\"t1\"", "other topics"]);
    one.call(11, pulling("%RETRY%g", 0), b"").ended(19, &[]);
    two.call(11, pulling("%RETRY%g", 0), b"").ended(1, &["one at"]);
}

#[test]
fn of_two_connections_with_one_client_id_only_the_newer_reads() {
    let (broker, mut older) = start_with(&[("0", "")]);
    let mut newer = Socket::to(&broker);
    older.heartbeat("twin", &[("t", "*")]).succeeded();
    newer.heartbeat("twin", &[("t", "*")]).succeeded();
    older.heartbeat("twin", &[("t", "*")]).ended(1, &["\"twin\"", "instance name"]);
    assert_ne!(older.members()[0], "twin");
    assert_eq!([older.lock(41, "twin"), newer.lock(41, "twin")], [false, true]);
    newer.request(40);
    drop(older);
    newer.request(40);
    assert_eq!(newer.members(), json!(["twin"]));
}

#[tokio::test]
async fn a_group_reads_a_topic_by_offsets_or_by_acks_and_switches_only_without_members() {
    let (broker, mut socket) = start_with(&[("0", ""), ("1", "")]);
    let api = broker.api();
    socket.heartbeat("classic", &[("t", "*")]).succeeded();
    let joined = api.join(wire::joining("t", "g")).await;
    assert_refused(joined, ErrorCode::GroupConflict, &["by offsets", "classic at"]);
    assert_eq!(api.progress("g").await.members[0].client, "classic");

    socket.post(15, 2, with(queue("t"), json!({"commitOffset": "1"})), b"");
    socket.call(35, json!({"consumerGroup": "g"}), b"").succeeded();
    let mut member = api.join(wire::joining("t", "g")).await.unwrap();
    assert_eq!(wire::bodies(&member.take(1).await), ["1"]);
    socket.heartbeat("classic", &[("t", "*")]).ended(1, &["by acks"]);
    socket.call(15, with(queue("t"), json!({"commitOffset": "2"})), b"").ended(1, &["by acks"]);
}

#[test]
fn a_seek_wakes_a_held_pull_and_is_not_undone_by_a_late_commit() {
    let (broker, mut socket) = start_with(&[("0", ""), ("1", "")]);
    socket.heartbeat("c", &[("t", "*")]).succeeded();
    let commit = with(queue("t"), json!({"commitOffset": "2"}));
    let reset = json!({"group": "g", "topic": "t", "queueId": "0", "offset": "1"});
    socket.call(222, reset, b"").succeeded();
    socket.call(15, commit, b"").succeeded();
    assert_eq!(socket.offset("t"), "1");
    assert_eq!(socket.call(11, pulling("t", 2), b"").ended(21, &[]).field("nextBeginOffset"), "1");

    let held = json!({"sysFlag": "6", "suspendTimeoutMillis": "25000"});
    let pull = socket.post(11, 0, with(pulling("t", 2), held), b"");
    socket.offset("t");
    broker.cli(&["group", "seek", "g", "t", "--to", "earliest", "--force"]).succeeds();
    assert_eq!(socket.response(pull).ended(21, &[]).field("nextBeginOffset"), "0");
}

#[test]
fn a_queue_lock_outlives_its_connection_and_the_broker() {
    let (mut broker, mut socket) = start_with(&[("0", "")]);
    assert!(socket.lock(41, "a"));
    drop(socket);
    assert!(!Socket::to(&broker).lock(41, "b"));
    broker.restart();
    let mut socket = Socket::to(&broker);
    socket.lock(42, "b");
    assert_eq!([socket.lock(41, "b"), socket.lock(41, "a")], [false, true]);
    socket.lock(42, "a");
    assert!(socket.lock(41, "b"));
}

#[test]
fn each_retry_is_a_copy_with_its_own_count_and_a_redrive_starts_it_over() {
    let (mut broker, mut socket) = start_with(&[]);
    let first = socket.send("t", "order", "UNIQ_KEY=o-7;__SHARDINGKEY=k;TAGS=paid");
    socket.heartbeat("c", &[("t", "*"), ("%RETRY%g", "*")]).succeeded();
    let back = |number: u64| json!({"offset": number, "group": "g", "maxReconsumeTimes": "2"});
    let mut number = first;
    for (topic, offset, retries) in [("%RETRY%g", 0, 1), ("%RETRY%g", 1, 2), ("%DLQ%g", 0, 3)] {
        socket.call(36, back(number), b"").succeeded();
        broker.restart();
        socket = Socket::to(&broker);
        let copy = socket.await_records(topic, offset).remove(0);
        let names = ["UNIQ_KEY", "__SHARDINGKEY", "TAGS", "RETRY_TOPIC"];
        assert_eq!(names.map(|name| &*copy.properties[name]), ["o-7", "k", "paid", "t"]);
        assert!(copy.properties["ORIGIN_MESSAGE_ID"].ends_with(&format!("{first:016X}")));
        assert_eq!((copy.retries, &*copy.body), (retries, "order"));
        number = copy.number;
    }
    assert!(broker.cli(&["dlq", "ls", "g"]).succeeds().text().contains("o-7"));
    broker.cli(&["dlq", "redrive", "g", "o-7"]).succeeds();
    let redriven = socket.await_records("%RETRY%g", 2).remove(0);
    assert_eq!((redriven.retries, &*redriven.properties["RETRY_TOPIC"]), (0, "t"));
}

#[test]
fn a_clients_own_retry_copy_is_a_dead_letter_past_the_limit_or_while_its_group_holds_a_lock() {
    let (_broker, mut socket) = start_with(&[("0", "")]);
    let copy = |socket: &mut Socket, body: &str, retries: u32| {
        let properties = "DELAY\u{1}3\u{2}__SHARDINGKEY\u{1}k\u{2}TRAN_MSG\u{1}true";
        let fields = json!({"b": "%RETRY%g", "e": "0", "i": properties, "j": retries, "l": "2"});
        socket.call(310, fields, body.as_bytes()).succeeded();
    };
    copy(&mut socket, "again", 2);
    copy(&mut socket, "spent", 3);
    assert!(socket.lock(41, "c"));
    copy(&mut socket, "given up", 1);
    assert_eq!(socket.await_records("%RETRY%g", 0)[0].body, "again");
    assert_eq!(socket.call(11, pulling("%DLQ%g", 0), b"").bodies(), ["spent", "given up"]);
}

#[test]
fn a_send_back_that_fails_is_not_answered_to_a_client_that_would_take_that_for_success() {
    let (_broker, mut socket) = start_with(&[]);
    let back = json!({"offset": "7", "group": "g"});
    socket.call(36, back.clone(), b"").ended(1, &["no message"]);
    socket.language = "GO";
    socket.post(36, 0, back, b"");
    socket.assert_closed();
}

#[test]
fn a_half_message_is_checked_with_its_producer_and_its_first_decision_is_final() {
    let (_broker, mut socket) = start_with(&[]);
    let number = socket.send("t", "half", "UNIQ_KEY=h;TRAN_MSG=true;PGROUP=shop");
    let check = socket.request(39);
    assert_eq!(check.field("commitLogOffset"), number.to_string());
    assert_eq!(check.records()[0].properties["PGROUP"], "shop");
    socket.call(11, pulling("t", 0), b"").ended(19, &[]);
    for (group, verdict, code) in
        [("other", 12, 1), ("shop", 0, 0), ("shop", 8, 0), ("shop", 8, 0), ("shop", 12, 1)]
    {
        let end =
            json!({"producerGroup": group, "commitLogOffset": number, "commitOrRollback": verdict});
        socket.call(37, end, b"").ended(code, &[]);
    }
    assert_eq!(socket.call(11, pulling("t", 0), b"").bodies(), ["half"]);
}

#[test]
fn a_message_too_large_for_a_frame_is_named_and_not_skipped() {
    let broker = Broker::start_with(&["--max-message-size=20MiB", "--segment-size=64MiB"]);
    broker.cli(&["send", "t", "small"]).succeeds();
    broker.cli_with_input(&["send", "t"], vec![b'x'; 16 << 20]).succeeds();
    let mut socket = Socket::to(&broker);
    assert_eq!(socket.call(11, pulling("t", 0), b"").field("nextBeginOffset"), "1");
    socket.call(11, pulling("t", 1), b"").ended(1, &["16777216 bytes", "gRPC"]);
}

#[test]
fn what_tools_set_on_topics_and_groups_takes_effect_and_survives_a_restart() {
    let (mut broker, mut socket) = start_with(&[]);
    let topic = json!({
        "topic": "t", "readQueueNums": "8", "writeQueueNums": "2", "perm": "4",
        "attributes": "+message.type=FIFO",
    });
    socket.call(17, topic, b"").succeeded();
    socket.call(200, json!({}), br#"{"groupName":"g","consumeEnable":false}"#).succeeded();
    broker.restart();
    let mut socket = Socket::to(&broker);
    let shown = socket.call(351, json!({"topic": "t"}), b"").json();
    assert_eq!([&shown["readQueueNums"], &shown["writeQueueNums"], &shown["perm"]], [8, 2, 4]);
    assert_eq!(shown["attributes"], json!({"message.type": "FIFO"}));
    socket.call(310, json!({"b": "t"}), b"x").ended(16, &["closed for sending"]);
    socket.call(11, pulling("t", 0), b"").ended(16, &["closed for consuming"]);
}

#[test]
fn a_tool_that_looks_at_messages_leaves_no_group_behind() {
    let (broker, mut socket) = start_with(&[("seen", "")]);
    let subscriptions = json!([{"topic": "t", "subString": "*"}]);
    let tool = json!({"groupName": "TOOLS_CONSUMER", "subscriptionDataSet": subscriptions});
    let heartbeat = json!({"clientID": "tool", "consumerDataSet": [tool]});
    socket.call(34, json!({}), heartbeat.to_string().as_bytes()).succeeded();
    let pull = with(pulling("t", 0), json!({"consumerGroup": "TOOLS_CONSUMER"}));
    assert_eq!(socket.call(11, pull, b"").bodies(), ["seen"]);
    assert_eq!(broker.cli(&["group", "ls", "--names"]).succeeds().text(), "");
    assert_eq!(broker.cli(&["topic", "ls", "--names"]).succeeds().lines(), ["t"]);
}

#[test]
fn only_an_ordered_topic_has_a_value_that_pins_its_queues() {
    let (_broker, mut socket) = start_with(&[("plain", "")]);
    let topic = json!({"topic": "o", "readQueueNums": "8", "writeQueueNums": "2", "order": "true"});
    socket.call(17, topic, b"").succeeded();
    let mut get = |space, key| socket.call(101, json!({"namespace": space, "key": key}), b"");
    assert_eq!(get("ORDER_TOPIC_CONFIG", "o").succeeded().field("value"), "apogee:2");
    get("ORDER_TOPIC_CONFIG", "t").ended(22, &["no value"]);
    get("other", "o").ended(22, &["no value"]);
}

#[test]
fn routes_and_message_ids_name_the_advertised_address_or_else_the_one_connected_to() {
    let mut broker = Broker::start();
    let route = |broker: &Broker| {
        let route = Socket::to(broker).call(105, json!({"topic": "TBW102"}), b"").json();
        route["brokerDatas"][0]["brokerAddrs"]["0"].clone()
    };
    assert_eq!(route(&broker), broker.remoting_address());
    broker.restart_with(&["--advertise", "127.0.0.9:19876"]);
    assert_eq!(route(&broker), "127.0.0.9:19876");
    assert!(broker.stderr().contains("routes to 127.0.0.9:19876"));
    let sent = Socket::to(&broker).call(310, json!({"b": "t"}), b"x");
    assert!(sent.field("msgId").starts_with("7F00000900004DA4"));
}

#[test]
fn serve_refuses_a_remoting_address_that_is_busy_or_beyond_loopback() {
    let (broker, data) = (Broker::start(), tempfile::tempdir().unwrap());
    for (flag, value, cause) in [
        ("--remoting", broker.remoting_address(), "--remoting off"),
        ("--remoting", "0.0.0.0:0", "--allow-anonymous"),
        ("--advertise", "0.0.0.0", "clients can reach"),
    ] {
        let mut serve =
            apogee(&["serve", "--grpc=127.0.0.1:0", "--http=off", flag, value, "--data"]);
        run(serve.arg(data.path()), "").fails_with(cause);
    }
}

#[test]
fn a_repeated_id_and_body_is_stored_once_if_the_topic_opts_in_also_after_a_restart() {
    let (mut broker, mut socket) = start_with(&[]);
    let (one, other) = ("UNIQ_KEY\u{1}A", "UNIQ_KEY=B");
    broker.cli(&["topic", "add", "t", "--queues=2", "--dedup-window=1h"]).succeeds();
    assert_ne!(socket.send("plain", "paid", one), socket.send("plain", "paid", one));

    let first = socket.send("t", "paid", one);
    assert_eq!(socket.send("t", "paid", one), first);
    let elsewhere = socket.call(310, json!({"b": "t", "e": "1", "i": one}), b"paid").succeeded();
    assert_eq!([elsewhere.field("queueId"), elsewhere.field("queueOffset")], ["0", "0"]);
    for (body, properties) in [("new body", one), ("paid", other), ("no id", ""), ("no id", "")] {
        socket.send("t", body, properties);
    }
    socket.call(310, json!({"b": "t", "e": "0", "i": one, "j": "1"}), b"paid").succeeded();
    let half = format!("{one};TRAN_MSG=true;PGROUP=p");
    assert_ne!(socket.send("t", "paid", &half), socket.send("t", "paid", &half));

    // From the log's tail, and then from a checkpoint.
    for end in [Broker::kill, Broker::stop] {
        end(&mut broker);
        broker.restart();
        socket = Socket::to(&broker);
        assert_eq!(socket.send("t", "paid", one), first);
    }
    let stored = socket.call(11, pulling("t", 0), b"").bodies();
    assert_eq!(stored, ["paid", "new body", "paid", "no id", "no id", "paid"]);

    broker.cli(&["topic", "edit", "t", "--dedup-window=off"]).succeeds();
    assert_ne!(socket.send("t", "paid", one), first);
}
