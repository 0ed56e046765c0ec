//! Membership, starting points and broadcast.

use crate::{
    harness::{Broker, eventually, in_time},
    wire::{start::At, *},
};

#[tokio::test]
async fn a_member_with_another_filter_is_refused_with_both_named_until_the_group_is_empty() {
    let broker = Broker::start();
    let api = broker.api();
    let with = |text| Join { filter: tags(text), client: "old".into(), ..joining("t", "g") };
    let mut old = api.join(with("a || c")).await.unwrap();
    assert_refused(
        api.join(with("b")).await,
        ErrorCode::GroupConflict,
        &["a || c", "\"b\"", "old"],
    );
    assert_refused(api.join(joining("t", "g")).await, ErrorCode::GroupConflict, &["no filter"]);
    api.send("t", [tagged("a", "a1")]).await;
    old.drain(1).await;
    drop((old, api.join(with("c||a")).await.unwrap()));
    api.await_empty("g").await;

    api.send("t", [tagged("b", "sent while nobody read")]).await;
    let mut new = api.join(with("b")).await.unwrap();
    assert_eq!(bodies(&new.drain(1).await), ["sent while nobody read"]);
}

#[tokio::test]
async fn a_recent_caller_counts_as_a_member_for_the_filter() {
    let broker = Broker::start();
    let api = broker.api();
    let with = |text| ReceiveRequest { filter: tags(text), ..receiving("t", "g") };
    api.assert_dry(&with("a")).await;
    assert_refused(api.try_receive(&with("b")).await, ErrorCode::GroupConflict, &["10 s"]);
}

#[tokio::test]
async fn members_of_one_group_drain_different_topics_in_full() {
    let broker = Broker::start();
    let api = broker.api();
    let mut members = Vec::new();
    for topic in ["t", "u"] {
        api.add_queues(topic, 4).await;
        members.push(api.join(joining(topic, "g")).await.unwrap());
        api.send(topic, (0..100).map(|number| keyed(number, number))).await;
    }
    for member in &mut members {
        assert!(sorted(numbers(&member.drain(100).await)).into_iter().eq(0..100));
    }
    let subscriptions = api.group("g").await.subscriptions;
    let lags: Vec<_> = subscriptions.iter().map(|each| (&*each.topic, each.lag)).collect();
    assert_eq!(lags, [("t", 0), ("u", 0)]);
}

#[tokio::test]
async fn two_members_with_one_client_name_never_read_the_same_queue() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 2).await;
    for queue in 0..2 {
        let request = SendRequest { queue: Some(queue), ..sending("t", (0..10).map(text)) };
        api.try_send(request).await.unwrap();
    }
    let order = Order::Queue.into();
    let twin = Join { client: "twin".into(), order, prefetch: 5, ..joining("t", "g") };
    let mut one = broker.api().join(twin.clone()).await.unwrap();
    let first = one.take(5).await;
    let mut other = broker.api().join(twin.clone()).await.unwrap();
    assert!(other.take(5).await.iter().all(|item| item.queue != first[0].queue));
    let members = api.progress("g").await.members;
    assert!(members.len() == 2 && members[0].address != members[1].address, "{members:?}");

    let mut reconnected = broker.api().join(twin).await.unwrap();
    drop(one);
    assert!(numbers(&reconnected.drain(10).await).into_iter().eq(0..10));
}

#[tokio::test]
async fn a_group_that_starts_from_latest_gets_no_old_message_cached_or_not() {
    let mut broker = Broker::start();
    broker.api().send("t", (0..100).map(text)).await;
    let latest = |group| ReceiveRequest { start: at(At::Latest(true)), ..receiving("t", group) };
    broker.api().assert_dry(&latest("warm")).await;
    broker.restart();
    broker.api().assert_dry(&latest("cold")).await;

    broker.api().send("t", [text("new")]).await;
    broker.restart();
    for group in ["warm", "cold"] {
        assert_eq!(bodies(&broker.api().drain(&latest(group), 1).await), ["new"]);
    }
    assert_eq!(broker.api().drain(&receiving("t", "default"), 101).await[0].body(), "0");
}

#[tokio::test]
async fn a_group_that_came_before_its_topic_gets_the_first_message() {
    let broker = Broker::start();
    let api = broker.api();
    let join = Join { start: at(At::Latest(true)), ..joining("t", "g") };
    let mut member = api.join(join).await.unwrap();
    let settings = Some(TopicSettings { queues: Some(2), ..Default::default() });
    api.admin().update_topic(PutTopicRequest { name: "t".into(), settings }).await.unwrap();
    for queue in 0..2 {
        let request = SendRequest { queue: Some(queue), ..sending("t", [text("first")]) };
        api.try_send(request).await.unwrap();
        assert_eq!(member.drain(1).await[0].queue, queue);
    }
}

#[tokio::test]
async fn every_named_member_gets_every_message_even_after_an_absence_and_a_kill() {
    let mut broker = Broker::start();
    let api = broker.api();
    let member = |name: &str| ReceiveRequest { member: name.into(), ..receiving("t", "g") };
    api.send("t", (0..5).map(text)).await;
    api.drain(&member("east"), 5).await;
    api.ack(&api.take(&member("west"), 5).await[..2]).await.unwrap();
    api.send("t", (5..8).map(text)).await;

    broker.restart();
    let api = broker.api();
    assert_eq!(numbers(&api.drain(&member("east"), 3).await), [5, 6, 7]);
    assert_eq!(numbers(&api.drain(&member("west"), 6).await), [2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn every_connected_reader_gets_every_message_and_leaves_nothing_behind() {
    let broker = Broker::start();
    let api = broker.api();
    let mut readers = Vec::new();
    for _ in 0..3 {
        let request = ReadRequest { topic: "t".into(), ..Default::default() };
        readers.push(answer(api.broker().read(request).await).unwrap());
    }
    api.send("t", (0..50).map(text)).await;
    for reader in &mut readers {
        let mut seen = Vec::new();
        while seen.len() < 50 {
            seen.extend(items(in_time("a page", reader.message()).await.unwrap().unwrap().runs));
        }
        assert!(numbers(&seen).into_iter().eq(0..50));
    }
    assert_eq!(answer(api.admin().list_groups(ListGroupsRequest {}).await).unwrap().groups, []);
}

#[tokio::test]
async fn deleting_a_topic_ends_its_streams_and_its_name_starts_afresh() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [text("old"), delayed(LONG_MS, text("timer"))]).await;
    let held = api.take(&request, 1).await;
    let mut member = api.join(joining("t", "g")).await.unwrap();
    api.admin().delete_topic(TopicRequest { name: "t".into() }).await.unwrap();
    assert_refused(member.next().await, ErrorCode::NotFound, &["\"t\""]);

    api.send("t", [text("new")]).await;
    assert_refused(api.ack(&held).await, ErrorCode::Moved, &["deleted"]);
    let new = api.drain(&request, 1).await;
    assert_eq!((new[0].body(), new[0].offset, api.topic("t").await.pending_timers), ("new", 0, 0));
}

#[tokio::test]
async fn a_waiting_receive_returns_with_the_next_message() {
    let broker = Broker::start();
    let api = broker.api();
    api.assert_dry(&receiving("t", "g")).await;
    let send = async {
        eventually("it waits", async || !api.progress("g").await.members.is_empty()).await;
        api.send("t", [text("awaited")]).await;
    };
    let request = ReceiveRequest { wait_ms: LONG_MS, ..receiving("t", "g") };
    let (received, ()) = tokio::join!(api.try_receive(&request), send);
    assert_eq!(bodies(&received.unwrap()), ["awaited"]);
}
