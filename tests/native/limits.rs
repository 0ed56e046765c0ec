//! Counts and memory stay within their bounds, whatever clients do or leave undone.

use futures_util::{StreamExt, stream};
use tonic::transport::Endpoint;

use crate::{
    harness::{Broker, eventually, in_time},
    wire::*,
};

const MIB: u64 = 1 << 20;

/// Sends `megabytes` requests of 1 MiB, in 16 messages each.
async fn fill(api: &Api, topic: &str, megabytes: u64) {
    let request = sending(topic, vec![text("x".repeat(64 << 10)); 16]);
    for _ in 0..megabytes {
        api.try_send(request.clone()).await.unwrap();
    }
}

/// Acks `count` messages, and keeps none of them.
async fn consume(broker: &Broker, group: &str, count: usize) {
    let (mut member, mut left) = (broker.api().join(joining("t", group)).await.unwrap(), count);
    while left > 0 {
        let delivery = member.next().await.unwrap();
        let answers = delivery.iter().map(|item| item.answer(Outcome::Ack)).collect();
        member.request(Settle {
            generation: member.joined.generation,
            answers,
            ..Default::default()
        });
        left -= delivery.len();
    }
    broker.api().await_lag(group, 0).await;
}

#[track_caller]
fn assert_heap_under(broker: &Broker, limit_bytes: u64) {
    let heap_bytes = broker.anonymous_memory_bytes();
    assert!(heap_bytes < limit_bytes, "the broker takes {} MiB", heap_bytes / MIB);
}

#[tokio::test]
async fn a_backlog_of_several_times_the_heap_over_thousands_of_queues_restarts_and_drains() {
    let mut broker = Broker::start_with(&["--segment-size", "64MiB"]);
    let api = broker.api();
    api.add_queues("t", 4000).await;
    let body = text("x".repeat(32 << 10));
    for request in 0..384 {
        let message = |index| Message { order_key: format!("{request}-{index}"), ..body.clone() };
        api.send("t", (0..32).map(message)).await;
    }
    assert!(api.topic("t").await.queues.iter().filter(|queue| queue.end_offset > 0).count() > 3000);
    assert_heap_under(&broker, 128 * MIB);

    broker.restart();
    assert_heap_under(&broker, 128 * MIB);
    consume(&broker, "g", 384 * 32).await;
    assert_heap_under(&broker, 128 * MIB);
}

#[tokio::test]
async fn consumers_that_never_read_or_never_ack_cost_bounded_memory_and_hold_up_nobody() {
    let mut broker = Broker::start_with(&["--segment-size", "64MiB"]);
    fill(&broker.api(), "t", 128).await;
    broker.restart();

    let greedy =
        |group| Join { prefetch: 65_536, prefetch_bytes: 256 * MIB, ..joining("t", group) };
    let _deaf = broker.api().join(greedy("deaf")).await.unwrap();
    let request = ReadRequest { topic: "t".into(), ..Default::default() };
    let _deaf_reader = broker.api().broker().read(request).await.unwrap();
    let mut mute = broker.api().join(greedy("mute")).await.unwrap();
    let mut unacked = 0;
    while unacked < 2048 {
        unacked += mute.next().await.unwrap().len();
    }
    consume(&broker, "healthy", 2048).await;

    let api = broker.api();
    assert_eq!(api.progress("mute").await.leased, 2048);
    let leased = api.progress("deaf").await.leased;
    assert!(leased < 256, "{leased} are leased to a member that reads nothing");
    assert_heap_under(&broker, 64 * MIB);
}

#[tokio::test]
async fn a_producer_that_reads_no_reply_is_made_to_wait() {
    let broker = Broker::start();
    let api = broker.api();
    // Each refusal is some twenty times the size of its message.
    let messages = [text("stored")].into_iter().chain(vec![tagged("|", ""); 20_000]);
    let request = SendRequest { independent: true, ..sending("t", messages) };
    let endpoint = Endpoint::from_shared(format!("http://{}", broker.address())).unwrap();
    let channel = endpoint.initial_stream_window_size(64 << 10).connect_lazy();
    let mut client = broker_client::BrokerClient::new(channel);
    let mut replies = answer(client.send_stream(stream::repeat(request)).await).unwrap();

    // Each reply that is read lets the broker look at the stream again.
    for _ in 0..5 {
        in_time("a reply", replies.next()).await.unwrap().unwrap();
    }
    let mut offset = 0;
    eventually("the broker stops reading", async || {
        let page = api.pull(PullRequest { wait_ms: 500, ..pulling("t", offset) }).await.unwrap();
        offset = page.next_offset;
        assert!(offset < 20, "{offset} requests were taken, and 5 replies read");
        page.runs.is_empty()
    })
    .await;
    assert_heap_under(&broker, 96 * MIB);
}

#[tokio::test]
async fn more_answers_than_one_request_may_hold_are_refused() {
    let broker = Broker::start();
    let api = broker.api();
    let mut member = api.join(joining("t", "g")).await.unwrap();
    let refused = member.settle(vec![Answer::default(); 100_001], Vec::new()).await;
    assert_refused(refused, ErrorCode::TooLarge, &["100000", "split"]);
}

#[tokio::test]
async fn topics_and_groups_past_their_limit_are_refused_until_some_are_deleted() {
    let broker = Broker::start_with(&["--max-topics", "2", "--max-groups", "1"]);
    let api = broker.api();
    api.send("a", [text("x")]).await;
    let held = api.take(&receiving("a", "g"), 1).await;
    assert_refused(api.join(joining("b", "h")).await, ErrorCode::LimitReached, &["--max-groups"]);
    api.send("c", [text("x")]).await;
    let third = sending("d", [text("x")]);
    assert_refused(api.try_send(third.clone()).await, ErrorCode::LimitReached, &["--max-topics"]);

    api.admin().delete_topic(TopicRequest { name: "c".into() }).await.unwrap();
    api.try_send(third).await.unwrap();
    // A dead letter is never refused for want of a topic.
    api.reject(&held).await;
    api.dead_letters("g", 1).await;
}

#[tokio::test]
async fn a_retry_older_than_the_broker_remembers_is_refused_and_not_stored_again() {
    let broker = Broker::start();
    let api = broker.api();
    let request = |number| SendRequest {
        sequence: Some(Sequence { producer: "p".into(), number, oldest_unconfirmed: 0 }),
        ..sending("t", [text(number)])
    };
    let replies = api.broker().send_stream(stream::iter((1..=1025).map(request))).await;
    assert_eq!(in_time("the replies", answer(replies).unwrap().count()).await, 1025);
    assert_refused(api.try_send(request(1)).await, ErrorCode::SequenceConflict, &["older"]);
    assert_eq!(api.try_send(request(2)).await.unwrap().placements[0].offset, Some(1));
    assert_eq!(api.topic("t").await.messages, 1025);
}

#[tokio::test]
async fn a_list_of_millions_of_empty_items_is_refused_before_it_takes_memory() {
    let broker = Broker::start();
    let api = broker.api();
    let count = 4_000_000;
    let before = broker.process().memory_bytes("VmHWM");

    let resume = Some(Settle { answers: vec![Answer::default(); count], ..Default::default() });
    let joined = api.join(Join { resume, ..joining("t", "g") }).await.map(drop);
    let acked = api.broker().ack(AckRequest { receipts: vec![String::new(); count] }).await;
    let mut member = api.join(joining("t", "g")).await.unwrap();
    let renewed = member.settle(Vec::new(), vec![0; count]).await;

    let grown = broker.process().memory_bytes("VmHWM") - before;
    assert!(grown < 96 * MIB, "it grew by {} MiB", grown / MIB);
    for (result, list) in
        [(joined, "answers"), (answer(acked).map(drop), "receipts"), (renewed, "renew")]
    {
        assert_refused(result, ErrorCode::TooLarge, &["100000", list]);
    }
}
