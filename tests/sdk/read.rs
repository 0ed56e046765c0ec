//! The SDK's readers and pullers, which hold no leases.

use std::time::{Duration, UNIX_EPOCH};

use apogee_client::{Batch, ErrorCode, Filter, Message, Puller, Reader, Start};
use futures_util::FutureExt;

use crate::{
    harness::{DEADLINE, in_time},
    sdk_support::*,
};

async fn read(reader: &mut Reader, count: usize) -> Vec<String> {
    let mut seen = Vec::new();
    while seen.len() < count {
        let batch = in_time("messages", reader.next_batch(count - seen.len())).await;
        seen.extend(texts(&batch.unwrap().unwrap()));
    }
    seen
}

async fn poll(puller: &mut Puller) -> Vec<String> {
    texts(&puller.poll().await.unwrap())
}

#[tokio::test]
async fn a_reader_resumes_after_a_kill_with_no_gap_and_no_repeat() {
    let (mut broker, client) = start().await;
    client.send(TOPIC, "before its start").await.unwrap();
    let mut reader = client.read(TOPIC).start(Start::Latest).await.unwrap();
    broker.restart();
    client.send_batch(TOPIC, numbers(0..100)).await.unwrap();
    assert_eq!(read(&mut reader, 40).await, numbers(0..40));
    broker.restart();
    client.send_batch(TOPIC, numbers(100..200)).await.unwrap();
    assert_eq!(read(&mut reader, 160).await, numbers(40..200));

    client.close().await;
    assert!(in_time("the end", reader.next()).await.is_none());
}

#[tokio::test]
async fn a_reader_waits_for_its_topic_and_keeps_its_filter_across_a_restart() {
    let (mut broker, client) = start().await;
    let mut reader = client.read(TOPIC).filter(Filter::tags("wanted")).await.unwrap();
    for body in ["a", "b"] {
        client.send_batch(TOPIC, ["other".into(), Message::new(body).tag("wanted")]).await.unwrap();
        assert_eq!(read(&mut reader, 1).await, [body]);
        broker.restart();
    }
}

#[tokio::test]
async fn readers_that_nobody_polls_hold_up_no_send() {
    let (_broker, client) = start().await;
    let mut readers = Vec::new();
    for _ in 0..4 {
        readers.push(client.read(TOPIC).await.unwrap());
    }
    let batch: Batch = std::iter::repeat_n("x".repeat(64 << 10), 16).collect();
    for _ in 0..24 {
        client.send_batch(TOPIC, &batch).await.unwrap();
    }
    assert_eq!(read(&mut readers[0], 24 * 16).await.len(), 24 * 16);
}

#[tokio::test]
async fn a_pull_waits_for_a_message_and_tells_where_to_go_on() {
    let (_broker, client) = start().await;
    client.send(TOPIC, "a").await.unwrap();
    let waiting = client.pull(TOPIC, 0, 1).wait(DEADLINE).into_future();
    let (page, sent) = tokio::join!(waiting, client.send(TOPIC, "b"));
    let page = page.unwrap();
    assert_eq!(
        (page.messages[0].number(), page.next_offset, page.end_offset),
        (sent.unwrap().number, 2, 2)
    );
    assert_eq!(
        client.pull(TOPIC, 0, 9).await.unwrap_err().code(),
        Some(ErrorCode::OffsetOutOfRange)
    );
}

#[tokio::test]
async fn a_puller_commits_only_what_it_returned_and_a_new_one_begins_there() {
    let (mut broker, client) = start().await;
    client.send_batch(TOPIC, numbers(0..6)).await.unwrap();
    let builder = client.puller(TOPIC, GROUP).max_messages(2).wait(DEADLINE);
    let mut puller = builder.clone().await.unwrap();
    assert_eq!(poll(&mut puller).await, numbers(0..2));
    assert!(puller.poll().now_or_never().is_none());
    puller.commit().await.unwrap();
    broker.restart();
    assert_eq!(poll(&mut puller).await, numbers(2..4));
    assert_eq!(poll(&mut builder.await.unwrap()).await, numbers(2..4));
}

#[tokio::test]
async fn a_puller_goes_where_it_or_its_group_is_moved() {
    let (_broker, client) = start().await;
    client.send_batch(TOPIC, numbers(0..4)).await.unwrap();
    let mut puller = client.puller(TOPIC, GROUP).wait(DEADLINE).await.unwrap();
    assert!(puller.poll().now_or_never().is_none());
    puller.seek(0, 3).unwrap();
    assert_eq!(poll(&mut puller).await, numbers(3..4));
    puller.seek_time(UNIX_EPOCH).await.unwrap();
    assert_eq!(poll(&mut puller).await, numbers(0..4));
    puller.commit().await.unwrap();

    client.seek(TOPIC, GROUP, Start::Offset(2)).await.unwrap();
    assert_eq!(puller.commit().await.unwrap_err().code(), Some(ErrorCode::Moved));
    assert_eq!(poll(&mut puller).await, numbers(2..4));
    puller.commit().await.unwrap();
}

#[tokio::test]
async fn a_puller_reaches_the_last_of_many_queues_and_keeps_to_those_it_names() {
    let (_broker, client) = start().await;
    create_topic(&client, 200).await;
    client.send(TOPIC, Message::new("far").queue(199)).await.unwrap();
    let builder = client.puller(TOPIC, GROUP);
    assert_eq!(poll(&mut builder.clone().wait(DEADLINE).await.unwrap()).await, ["far"]);

    let mut some = builder.clone().queues([1, 2]).wait(Duration::from_millis(10)).await.unwrap();
    assert!(poll(&mut some).await.is_empty());
    assert_eq!(some.positions().collect::<Vec<_>>(), [(1, 0), (2, 0)]);
    assert_eq!(builder.queues([200]).await.unwrap_err().code(), Some(ErrorCode::NotFound));
}
