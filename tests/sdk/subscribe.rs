//! What a subscription adds to the protocol: renewal, the order gate, and life across streams.

use std::time::{Duration, SystemTime};

use apogee_client::{Client, Error, ErrorCode, Filter, Message, Order, Start, proto};
use futures_util::{StreamExt, TryStreamExt};

use crate::{
    harness::{eventually, in_time},
    sdk_support::*,
};

#[tokio::test]
async fn a_subscription_is_a_stream_that_takes_no_more_than_its_limit() {
    let (_broker, client) = start().await;
    client.send_batch(TOPIC, numbers(0..5000)).await.unwrap();
    let orders = client.subscribe(TOPIC, GROUP).limit(4000).await.unwrap();
    let acked = orders.and_then(async |delivery| {
        let text = delivery.text()?.to_owned();
        delivery.ack().await.map(|()| text)
    });
    assert_eq!(acked.try_collect::<Vec<_>>().await.unwrap(), numbers(0..4000));
    wait_for_progress(&client, |group| group.lag == 1000 && group.members.is_empty()).await;
}

#[tokio::test]
async fn each_answer_has_its_effect_and_dropping_a_delivery_is_a_nack() {
    let (_broker, client) = start().await;
    create_hasty_group(&client).await;
    client.send(TOPIC, "a").await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    drop(expect(&mut orders, "a", 1).await);
    expect(&mut orders, "a", 2).await.release().await.unwrap();
    expect(&mut orders, "a", 2).await.nack().await.unwrap();
    expect(&mut orders, "a", 3).await.nack_after(Duration::from_millis(5)).await.unwrap();
    expect(&mut orders, "a", 4).await.reject().await.unwrap();

    let mut dead = client.read(&format!("%DLQ%{GROUP}")).await.unwrap();
    assert_eq!(in_time("the dead letter", dead.next()).await.unwrap().unwrap().body(), b"a");
}

#[tokio::test]
async fn held_and_buffered_messages_outlast_many_leases() {
    // A busy machine can freeze either side for a short lease. Without renewal, every length fails.
    for lease_ms in [500, 2000, 8000] {
        let (_broker, client) = start().await;
        client.send_batch(TOPIC, ["held", "buffered"]).await.unwrap();
        let lease = Duration::from_millis(lease_ms);
        let mut orders = client.subscribe(TOPIC, GROUP).lease(lease).await.unwrap();
        let held = next(&mut orders).await;
        let outlasted = eventually("two leases pass", async || {
            let group = progress(&client).await;
            let is_old = group.oldest_held.iter().any(|held| held.age_ms > 2 * lease_ms);
            (is_old || group.retrying > 0).then_some(group.retrying == 0)
        });
        if outlasted.await {
            let buffered = next(&mut orders).await;
            if [&held, &buffered].map(|it| (it.offset(), it.attempt())) == [(0, 1), (1, 1)] {
                return;
            }
        }
    }
    panic!("the leases ran out");
}

#[tokio::test]
async fn a_message_held_past_max_age_comes_again_and_its_late_ack_is_never_confirmed() {
    let (_broker, client) = start().await;
    create_hasty_group(&client).await;
    client.send(TOPIC, keyed("a1")).await.unwrap();
    let max_age = Duration::from_millis(300);
    let mut orders = client.subscribe(TOPIC, GROUP).max_age(max_age).await.unwrap();
    let first = expect(&mut orders, "a1", 1).await;
    let second = expect(&mut orders, "a1", 2).await;
    expect(&mut orders, "a1", 3).await.ack().await.unwrap();
    orders.flush().await.unwrap();

    assert_eq!(first.ack_confirmed().await.unwrap_err().code(), Some(ErrorCode::LeaseLost));
    second.ack().await.unwrap();
    assert_eq!(orders.flush().await.unwrap_err().code(), Some(ErrorCode::LeaseLost));
}

#[tokio::test]
async fn an_unpolled_subscription_hands_back_its_buffer_and_joins_again_when_polled() {
    let (_broker, client) = start().await;
    client.send(TOPIC, "a").await.unwrap();
    let max_age = Duration::from_millis(300);
    let mut orders = client.subscribe(TOPIC, GROUP).max_age(max_age).await.unwrap();
    wait_for_progress(&client, |group| group.members.is_empty() && group.leased == 0).await;
    expect(&mut orders, "a", 1).await.ack().await.unwrap();
}

#[tokio::test]
async fn an_unpolled_subscription_holds_no_more_than_its_prefetch() {
    let (_broker, client) = start().await;
    let _orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    client.send_batch(TOPIC, numbers(0..3000)).await.unwrap();
    wait_for_progress(&client, |group| group.leased == 1024).await;
    client.send_batch(TOPIC, numbers(0..3000)).await.unwrap();
    assert_eq!(progress(&client).await.leased, 1024);
}

#[tokio::test]
async fn after_a_nack_the_prefetched_messages_of_its_key_wait_and_other_keys_go_on() {
    let (_broker, client) = start().await;
    create_hasty_group(&client).await;
    client.send_batch(TOPIC, ["a0", "a1", "a2", "b1", "a3", "b2"].map(keyed)).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    // The broker sends several messages of a key at once only after one has succeeded.
    let a0 = expect(&mut orders, "a0", 1).await;
    let b1 = expect(&mut orders, "b1", 1).await;
    a0.ack().await.unwrap();
    let a1 = expect(&mut orders, "a1", 1).await;
    assert!(progress(&client).await.leased > 2, "nothing is prefetched behind a1");
    a1.nack().await.unwrap();
    let a1 = expect(&mut orders, "a1", 2).await;
    b1.ack().await.unwrap();
    expect(&mut orders, "b2", 1).await.ack().await.unwrap();
    a1.ack().await.unwrap();
    expect(&mut orders, "a2", 1).await.reject().await.unwrap();
    expect(&mut orders, "a3", 1).await.ack().await.unwrap();
    orders.close().await.unwrap();
    assert_eq!(progress(&client).await.lag, 0);
}

#[tokio::test]
async fn under_queue_order_a_nack_holds_back_its_queue_alone() {
    let (_broker, client) = start().await;
    create_topic(&client, 2).await;
    client.send_batch(TOPIC, ["a1", "a2"].map(|body| Message::new(body).queue(0))).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).order(Order::Queue).await.unwrap();
    let a1 = expect(&mut orders, "a1", 1).await;
    client.send(TOPIC, Message::new("b1").queue(1)).await.unwrap();
    expect(&mut orders, "b1", 1).await.ack().await.unwrap();
    a1.nack_after(Duration::ZERO).await.unwrap();
    expect(&mut orders, "a1", 2).await.ack().await.unwrap();
    expect(&mut orders, "a2", 1).await.ack().await.unwrap();
}

#[tokio::test]
async fn batches_are_answered_each_by_itself_in_any_order() {
    let (_broker, client) = start().await;
    create_hasty_group(&client).await;
    client.send_batch(TOPIC, numbers(0..9)).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    let mut batch = async || in_time("a batch", orders.next_batch(3)).await.unwrap().unwrap();
    let (first, second, third) = (batch().await, batch().await, batch().await);
    assert_eq!([texts(&first), texts(&second), texts(&third)].concat(), numbers(0..9));
    third.ack_confirmed().await.unwrap();
    second.nack().await.unwrap();
    first.ack().await.unwrap();
    for body in numbers(3..6) {
        expect(&mut orders, &body, 2).await.ack().await.unwrap();
    }
    orders.close().await.unwrap();
    assert_eq!(progress(&client).await.lag, 0);
}

#[tokio::test]
async fn a_limit_counts_what_the_application_took_across_nacks_and_restarts() {
    let (mut broker, client) = start().await;
    client.send_batch(TOPIC, ["a1", "a2", "a3", "a4", "a5"]).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).order(Order::Queue).limit(4).await.unwrap();
    expect(&mut orders, "a1", 1).await.nack_after(Duration::ZERO).await.unwrap();
    expect(&mut orders, "a1", 2).await.ack_confirmed().await.unwrap();
    broker.restart();
    let mut last = None;
    while let Some(delivery) = in_time("a delivery", orders.next()).await {
        let delivery = delivery.unwrap();
        last = Some(delivery.text().unwrap().to_owned());
        delivery.ack().await.unwrap();
    }
    orders.close().await.unwrap();
    assert_eq!((last.as_deref(), progress(&client).await.lag), (Some("a3"), 2));
}

#[tokio::test]
async fn acks_that_the_network_lost_are_applied_before_anything_is_delivered_again() {
    let (mut broker, direct) = start().await;
    let proxy = Proxy::to(&broker).await;
    let mut orders = connect(&proxy.address).await.subscribe(TOPIC, GROUP).await.unwrap();
    for kill in [false, true] {
        direct.send_batch(TOPIC, ["acked", "buffered"]).await.unwrap();
        let acked = expect(&mut orders, "acked", 1).await;
        proxy.drop_requests();
        acked.ack().await.unwrap();
        if kill {
            broker.restart();
        }
        proxy.reset().await;
        orders.flush().await.unwrap();
        expect(&mut orders, "buffered", 1).await.ack_confirmed().await.unwrap();
        assert_eq!(progress(&direct).await.lag, 0);
    }
}

#[tokio::test]
async fn a_key_held_across_a_restart_is_not_handed_out_again_until_it_is_answered() {
    let (mut broker, client) = start().await;
    client.send(TOPIC, keyed("a1")).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    let held = expect(&mut orders, "a1", 1).await;
    broker.restart();
    client.send(TOPIC, keyed("b1")).await.unwrap();
    expect(&mut orders, "b1", 1).await.ack().await.unwrap();
    // The broker has leased it anew, so only the new delivery can finish it.
    assert_eq!(held.ack_confirmed().await.unwrap_err().code(), Some(ErrorCode::LeaseLost));
    expect(&mut orders, "a1", 1).await.ack_confirmed().await.unwrap();
    assert_eq!(progress(&client).await.lag, 0);
}

#[tokio::test]
async fn a_batch_consumer_follows_a_seek_and_a_restart_and_then_stops_on_request() {
    let (mut broker, client) = start().await;
    client.send_batch(TOPIC, numbers(0..100)).await.unwrap();
    let first_stamp = client.pull(TOPIC, 0, 99).await.unwrap().messages[0].stored_at();
    let time = first_stamp + Duration::from_millis(1);
    eventually("the clock moves on", async || SystemTime::now() > time + Duration::from_millis(2))
        .await;
    client.send_batch(TOPIC, numbers(100..200)).await.unwrap();

    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    let mut drain = async |count| {
        let mut seen = Vec::new();
        while seen.len() < count {
            let batch = in_time("a batch", orders.next_batch(32)).await.unwrap().unwrap();
            seen.extend(texts(&batch));
            batch.ack().await.unwrap();
        }
        orders.flush().await.unwrap();
        seen
    };
    assert_eq!(drain(200).await, numbers(0..200));
    client.seek(TOPIC, GROUP, Start::Time(time)).await.unwrap();
    assert_eq!(drain(100).await, numbers(100..200));
    broker.restart();
    client.send_batch(TOPIC, numbers(200..300)).await.unwrap();
    assert_eq!(drain(100).await, numbers(200..300));

    // The client's timeout is as long as the deadline, so a close that waited for it would fail.
    broker.kill();
    let (ended, ()) =
        in_time("the end", async { tokio::join!(orders.next(), client.close()) }).await;
    assert!(ended.is_none());
}

#[tokio::test]
async fn an_ack_from_before_a_seek_is_void() {
    let (_broker, client) = start().await;
    client.send(TOPIC, "a").await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    let before = expect(&mut orders, "a", 1).await;
    client.seek(TOPIC, GROUP, Start::Earliest).await.unwrap();
    assert_eq!(before.ack_confirmed().await.unwrap_err().code(), Some(ErrorCode::Moved));
    let _again = expect(&mut orders, "a", 1).await;
    assert_eq!(progress(&client).await.lag, 1);
}

#[tokio::test]
async fn closing_makes_acks_durable_and_hands_back_the_rest_without_an_attempt() {
    let (mut broker, client) = start().await;
    client.send_batch(TOPIC, ["acked", "held", "buffered"]).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    expect(&mut orders, "acked", 1).await.ack().await.unwrap();
    let held = expect(&mut orders, "held", 1).await;
    client.close().await;
    assert_eq!(held.ack().await, Err(Error::Closed));

    broker.restart();
    let mut orders = connect(broker.address()).await.subscribe(TOPIC, GROUP).await.unwrap();
    let _held = expect(&mut orders, "held", 1).await;
    let _buffered = expect(&mut orders, "buffered", 1).await;
}

#[tokio::test]
async fn a_delivery_can_be_acked_after_its_subscription_is_dropped() {
    let (_broker, client) = start().await;
    client.send_batch(TOPIC, ["a", "b"]).await.unwrap();
    let mut first: Vec<_> = client.subscribe(TOPIC, GROUP).await.unwrap().take(1).collect().await;
    first.remove(0).unwrap().ack_confirmed().await.unwrap();
    wait_for_progress(&client, |group| (group.lag, group.leased, group.members.len()) == (1, 0, 0))
        .await;
}

#[tokio::test]
async fn closing_with_an_ack_that_cannot_be_confirmed_says_so() {
    let (mut broker, patient) = start().await;
    patient.send(TOPIC, "a").await.unwrap();
    let builder = Client::builder(broker.address()).timeout(Duration::from_millis(500));
    let subscribe =
        async || builder.clone().connect().await.ok()?.subscribe(TOPIC, GROUP).await.ok();
    let mut orders = eventually("a subscription", subscribe).await;
    let held = next(&mut orders).await;
    broker.kill();
    held.ack().await.unwrap();
    assert!(in_time("the close", orders.close()).await.unwrap_err().is_outcome_unknown());
}

#[tokio::test]
async fn what_retrying_cannot_mend_refuses_or_ends_the_subscription() {
    let (_broker, client) = start().await;
    let refused = client.subscribe(TOPIC, GROUP).filter(Filter::sql("qty >")).await.unwrap_err();
    assert_eq!(refused.code(), Some(ErrorCode::InvalidFilter));
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    let refused = client.subscribe(TOPIC, GROUP).filter(Filter::tags("a")).await.unwrap_err();
    assert_eq!(refused.code(), Some(ErrorCode::GroupConflict));

    client.admin().delete_topic(proto::TopicRequest { name: TOPIC.into() }).await.unwrap();
    let last = in_time("the error", orders.next()).await.unwrap().unwrap_err();
    assert_eq!(last.code(), Some(ErrorCode::NotFound));
    assert!(orders.next().await.is_none());
}
