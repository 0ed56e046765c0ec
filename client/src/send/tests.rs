//! The rules of the [`Outbox`], with the test as broker and clock.

use std::time::Duration;

use prost::Message as _;
use tokio::time::Instant;

use super::outbox::{Outbox, Target};
use crate::{Message, proto};

fn outbox() -> Outbox {
    let limits = proto::DescribeResponse {
        max_request_bytes: 1000,
        max_batch_messages: 3,
        takes_queues: true,
        ..Default::default()
    };
    Outbox::new("producer".into(), &limits)
}

fn push(outbox: &mut Outbox, topic: &str, queue: Option<u32>, body: &str) -> bool {
    let target = Target { topic, queue, transaction: None };
    outbox.push(target, &Message::new(body).fields, false).unwrap().is_some()
}

fn write_all(outbox: &mut Outbox) -> Vec<proto::SendRequest> {
    std::iter::from_fn(|| Some(outbox.write(Instant::now())?.0)).collect()
}

/// Each request's bodies, joined.
fn bodies(requests: Vec<proto::SendRequest>) -> Vec<String> {
    let joined = |request: proto::SendRequest| {
        let messages = proto::Batch::decode(request.batch).unwrap().messages;
        messages.iter().map(|message| str::from_utf8(&message.body).unwrap()).collect()
    };
    requests.into_iter().map(joined).collect()
}

#[test]
fn messages_share_a_request_unless_that_could_reorder_a_queue() {
    let mut outbox = outbox();
    let (any, first, second) = (None, Some(0), Some(1));
    for (topic, queue, body) in [
        ("t", first, "a"),
        ("u", any, "b"),
        ("t", second, "c"),
        ("t", first, "d"),
        ("t", any, "e"),
        ("t", first, "f"),
        ("u", any, "g"),
    ] {
        push(&mut outbox, topic, queue, body);
    }
    let requests = write_all(&mut outbox);
    assert_eq!((requests[0].queue, &requests[0].queues[..]), (None, &[0, 1, 0][..]));
    assert_eq!((requests[3].queue, &requests[3].queues[..]), (Some(0), &[][..]));
    assert_eq!(bodies(requests), ["acd", "bg", "e", "f"]);
}

#[test]
fn automatic_batches_stay_within_the_brokers_limits() {
    let mut outbox = outbox();
    let large = "x".repeat(450);
    for body in ["a", "b", "c", "d", &large, &large] {
        push(&mut outbox, "t", None, body);
    }
    let requests = write_all(&mut outbox);
    assert!(requests.iter().all(|request| request.encoded_len() <= 1000));
    assert_eq!(bodies(requests), ["abc".into(), format!("d{large}"), large]);
}

#[test]
fn a_request_that_has_left_is_repeated_unchanged() {
    let mut outbox = outbox();
    push(&mut outbox, "t", None, "a");
    let first = write_all(&mut outbox).remove(0);
    outbox.rewind();
    push(&mut outbox, "t", None, "b");
    let again = write_all(&mut outbox);
    assert_eq!(again[0], first);
    let sequence = again[1].sequence.as_ref().unwrap();
    assert_eq!((sequence.number, sequence.oldest_unconfirmed), (2, 1));
}

#[test]
fn no_more_requests_are_unconfirmed_than_the_broker_remembers() {
    let mut outbox = outbox();
    let accepted = (0..2000).take_while(|n| push(&mut outbox, &n.to_string(), None, "a"));
    assert_eq!(accepted.count(), 1024);
}

#[test]
fn a_late_message_gets_a_whole_timeout_of_its_own() {
    let (mut outbox, start, timeout) = (outbox(), Instant::now(), Duration::from_secs(30));
    push(&mut outbox, "t", None, "early");
    outbox.seal_all(start);
    push(&mut outbox, "t", None, "late");
    outbox.seal_all(start + timeout / 2);
    let given_up = outbox.give_up("down", |outbox| outbox.is_overdue(start + timeout, timeout));
    assert_eq!(given_up.len(), 1);
    assert_eq!(bodies(write_all(&mut outbox)), ["late"]);
}

#[test]
fn a_request_is_in_doubt_only_if_some_stream_may_have_stored_it() {
    let mut outbox = outbox();
    push(&mut outbox, "t", None, "cut off, and then refused");
    write_all(&mut outbox);
    outbox.rewind();
    push(&mut outbox, "t", None, "only refused");
    write_all(&mut outbox);
    outbox.take_back();
    assert_eq!(outbox.give_up("no leader", Outbox::oldest_has_left).len(), 1);
    assert!(!outbox.is_empty());
}

#[test]
fn an_older_broker_is_never_left_to_choose_the_queues_that_a_request_names() {
    let mut outbox = outbox();
    push(&mut outbox, "t", Some(0), "a");
    push(&mut outbox, "t", Some(1), "b");
    outbox.set_limits(&proto::DescribeResponse::default());
    assert_eq!(write_all(&mut outbox)[0].queue, Some(u32::MAX));
}
