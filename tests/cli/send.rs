use std::{io::Write, process::Stdio};

use serde_json::json;

use super::{Shell, numbered_lines, words};
use crate::harness::{Broker, Process, Signal, file_with, wait_for};

fn wait_until_stored(broker: &Broker, topic: &str, count: u64) {
    wait_for("the lines are stored", || {
        broker.json(&format!("topic info {topic}"))["messages"] == count
    });
}

#[test]
fn every_field_that_is_sent_comes_back() {
    let broker = Broker::start();
    broker.run("topic add orders --queues 3");
    let sent = broker.json(
        "send orders 'café 7' --id o-7 --tag paid --key 7 --key shop --queue 2 \
         --property region=eu --property rule=a=b",
    );
    assert_eq!(sent, json!({"id": "o-7", "topic": "orders", "queue": 2, "offset": 0}));

    let mut received = broker.json("consume orders --count 1");
    assert!(received["stored_at_ms"].take().is_u64());
    let expected = json!({
        "id": "o-7", "topic": "orders", "queue": 2, "offset": 0, "stored_at_ms": null,
        "body": "café 7", "tag": "paid", "keys": ["7", "shop"],
        "properties": {"region": "eu", "rule": "a=b"},
    });
    assert_eq!(received, expected);
}

#[test]
fn send_prints_the_id_that_consumers_see() {
    let broker = Broker::start();
    let sent = broker.run("send orders first --order-key customer-1");
    let received = broker.json("consume orders --count 1");
    assert_eq!(sent.lines(), [received["id"].as_str().unwrap()]);
    assert_eq!(received["order_key"], "customer-1");
}

#[test]
fn a_body_from_standard_input_keeps_every_byte() {
    let broker = Broker::start();
    let body = b"\xEF\xBB\xBFone\r\n\xff\0two\n";
    broker.feed("send raw", body).succeeds();
    assert_eq!(broker.contents("raw"), [&body[..], b"\n"].concat());
}

#[test]
fn a_body_at_the_limit_is_stored_and_a_larger_one_is_refused() {
    let broker = Broker::start();
    let limit_bytes = 4 << 20;
    broker.feed("send big", vec![b'x'; limit_bytes]).succeeds();
    broker.feed("send big --lines", vec![b'y'; limit_bytes]).succeeds();
    broker.feed("send big", vec![b'x'; limit_bytes + 1]).fails_with("--max-message-size");
    assert_eq!(broker.contents("big").len(), 2 * (limit_bytes + 1));
}

#[test]
fn a_large_file_of_lines_arrives_whole_and_in_order() {
    let broker = Broker::start();
    let lines = numbered_lines(150_000, 30);
    let mut command = broker.command(&words("send log --lines --json"));
    let sender = Process::spawn_with(&mut command, file_with(&lines).into(), Stdio::piped());
    assert_eq!(sender.wait().succeeds().json(), json!({"topic": "log", "sent": 150_000}));
    assert!(broker.contents("log") == lines.as_bytes());
}

#[test]
fn more_short_lines_than_fit_in_a_batch_are_all_sent() {
    let broker = Broker::start();
    let mut command = broker.command(&words("send log --lines"));
    let input = file_with("\n".repeat(200_000));
    Process::spawn_with(&mut command, input.into(), Stdio::piped()).wait().succeeds();
    assert_eq!(broker.json("topic info log")["messages"], 200_000);
}

#[test]
fn a_file_from_windows_gives_the_same_messages_as_a_clean_one() {
    let broker = Broker::start();
    broker.feed("send windows --lines", "\u{feff}one\r\n\r\ncafé").succeeds();
    assert_eq!(broker.contents("windows"), "one\n\ncafé\n".as_bytes());

    let utf16: Vec<u8> = "\u{feff}one\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    broker.feed("send windows --lines", utf16).fails_with("UTF-16");
    assert_eq!(broker.json("topic info windows")["messages"], 3);
}

#[test]
fn blank_lines_can_be_skipped_and_flags_apply_to_every_line() {
    let broker = Broker::start();
    broker.run("topic add log --queues 2");
    broker.feed("send log --lines --skip-blank --tag web --queue 1", "a\n\n \t\nb\n").succeeds();
    assert_eq!(broker.json("topic info log")["offsets"][1]["end_offset"], 2);
    assert_eq!(broker.run("consume log --tag web --count 2").lines(), ["a", "b"]);
}

#[test]
fn a_line_from_a_slow_pipe_is_sent_at_once() {
    let broker = Broker::start();
    broker.run("topic add log");
    let mut sender = Process::spawn(&mut broker.command(&words("send log --lines")));
    let mut pipe = sender.take_stdin();
    pipe.write_all(b"first\nsec").unwrap();
    wait_until_stored(&broker, "log", 1);
    pipe.write_all(b"ond\n").unwrap();
    drop(pipe);
    sender.wait().succeeds();
    assert_eq!(broker.contents("log"), b"first\nsecond\n");
}

#[test]
fn an_over_long_line_is_named_and_the_lines_before_it_are_confirmed() {
    let broker = Broker::start();
    let input = format!("one\ntwo\n{}\nfour\n", "x".repeat(5 << 20));
    let refused = broker.feed("send log --lines", input);
    refused.fails_with("line 3 is longer").fails_with("2 messages confirmed, through line 2");
    assert_eq!(broker.contents("log"), b"one\ntwo\n");
}

#[test]
fn a_refusal_ends_send_even_while_its_input_stays_open() {
    let broker = Broker::start();
    let mut sender = Process::spawn(&mut broker.command(&words("send 'no spaces' --lines")));
    let mut pipe = sender.take_stdin();
    pipe.write_all(b"first\n").unwrap();
    sender.wait().fails_with("no spaces").fails_with("0 messages confirmed");
}

#[test]
fn send_says_how_many_were_confirmed_when_the_broker_goes_away() {
    let mut broker = Broker::start();
    broker.run("topic add log");
    let mut sender = Process::spawn(&mut broker.command(&words("send log --lines --timeout 3s")));
    let mut pipe = sender.take_stdin();
    pipe.write_all(b"one\ntwo\n").unwrap();
    wait_until_stored(&broker, "log", 2);
    broker.stop();
    pipe.write_all(b"three\n").unwrap();
    drop(pipe);
    sender.wait().fails_with("2 messages confirmed, through line 2");
}

#[test]
fn lines_are_stored_once_across_a_kill_of_the_broker() {
    let mut broker = Broker::start();
    broker.run("topic add log");
    let lines = numbered_lines(40_000, 50);
    let (before, after) = lines.as_bytes().split_at(lines.len() / 2);
    let mut sender = Process::spawn(&mut broker.command(&words("send log --lines")));
    let mut pipe = sender.take_stdin();
    pipe.write_all(before).unwrap();
    broker.restart();
    pipe.write_all(after).unwrap();
    drop(pipe);
    sender.wait().succeeds();
    assert!(broker.contents("log") == lines.as_bytes());
}

#[test]
fn a_signal_stops_send_with_a_count_and_without_a_success() {
    let broker = Broker::start();
    broker.run("topic add log");
    let mut sender = Process::spawn(&mut broker.command(&words("send log --lines")));
    let mut pipe = sender.take_stdin();
    pipe.write_all(b"one\ntwo\nunfinish").unwrap();
    wait_until_stored(&broker, "log", 2);
    sender.signal(Signal::TERM);
    sender.wait().fails_with("signal").fails_with("2 messages confirmed, through line 2");
    assert_eq!(broker.contents("log"), b"one\ntwo\n");
}

#[test]
fn an_expired_message_is_not_delivered() {
    let broker = Broker::start();
    broker.run("send orders stale --ttl 1ms");
    broker.run("send orders fresh --ttl 1h --delay 50ms");
    wait_until_stored(&broker, "orders", 2);
    assert_eq!(broker.run("consume orders --group billing --count 1").lines(), ["fresh"]);
}

#[test]
fn a_bad_send_is_refused_with_its_cause_and_stores_nothing() {
    let broker = Broker::start();
    broker.run("topic add orders");
    for (flags, cause) in [
        ("--delay 10", "unit"),
        ("--delay 1s --deliver-at now", "cannot be used with"),
        ("--deliver-at 2030-05-17T09:30:00", "offset"),
        ("--delay 1s --order-key a", "order key"),
        ("--delay 1s --transaction checkout", "transaction"),
        ("--delay 500d", "500days and the broker accepts at most 400days"),
        ("--order-key ''", "--order-key"),
        ("--property region", "NAME=VALUE"),
        ("--property a=1 --property a=2", "more than once"),
        ("--queue 1", "queue"),
        ("--lines", "cannot be used with"),
    ] {
        broker.try_run(&format!("send orders body {flags}")).fails_with(cause);
    }
    let topic = broker.json("topic info orders");
    assert_eq!([&topic["messages"], &topic["pending_timers"], &topic["open_transactions"]], [0; 3]);
}

#[test]
fn lines_follow_the_message_size_that_the_broker_was_started_with() {
    let broker = Broker::start_with(&["--max-message-size", "100B"]);
    let input = numbered_lines(20_000, 100) + &numbered_lines(1, 101);
    broker
        .feed("send log --lines", input)
        .fails_with("line 20001 is longer than the broker's limit of 100");
    assert_eq!(broker.json("topic info log")["messages"], 20_000);
}
