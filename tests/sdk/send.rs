//! The SDK's ways to send, and what they promise when the broker or the network fails.

use std::time::Duration;

use apogee_client::{Batch, Client, Error, ErrorCode, Message};
use futures_util::{
    FutureExt,
    future::{join_all, try_join_all},
};
use tokio::task::{JoinSet, unconstrained};

use crate::{
    harness::{Broker, eventually, in_time},
    sdk_support::*,
};

async fn impatient(address: &str) -> Client {
    let builder = Client::builder(address).timeout(Duration::from_millis(500));
    eventually("a connection", async || builder.clone().connect().await.ok()).await
}

#[tokio::test]
async fn every_send_mode_stores_its_messages_in_call_order() {
    let (_broker, client) = start().await;
    assert_eq!(client.send(TOPIC, "0").await.unwrap().offset, Some(0));
    let single = client.submit(TOPIC, b"1".to_vec()).await.unwrap();
    client.send_one_way(TOPIC, b"2").await.unwrap();
    let batch =
        client.submit_batch(TOPIC, ["3".into(), Message::new("4").id("own")]).await.unwrap();
    client.send_one_way(TOPIC, String::from("5")).await.unwrap();
    client.flush().await.unwrap();

    assert_eq!(stored(&client, 0).await, numbers(0..6));
    assert_eq!(single.await.unwrap().offset, Some(1));
    let sent = batch.await.unwrap();
    let sent: Vec<_> =
        sent.iter().map(|sent| (sent.offset.unwrap(), sent.id().into_owned())).collect();
    let read = client.pull(TOPIC, 0, 3).await.unwrap().messages;
    assert_eq!(sent, [(3, read[0].id().into_owned()), (4, "own".into())]);
}

#[tokio::test]
async fn a_message_arrives_with_every_field_in_the_queue_it_names() {
    let (_broker, client) = start().await;
    create_topic(&client, 3).await;
    let message = Message::new([0xFF, 0].as_slice()).id("o-7").tag("paid").key("a").key("b");
    let message = message.order_key("k").property("region", "eu").flag(-4).queue(2);
    let sent = client.send(TOPIC, message).await.unwrap();
    assert_eq!((sent.queue, &*sent.id()), (2, "o-7"));

    let read = client.pull(TOPIC, 2, 0).await.unwrap().messages.remove(0);
    assert_eq!((read.body(), &*read.id(), read.topic()), (&[0xFF, 0][..], "o-7", TOPIC));
    assert_eq!((read.tag(), read.order_key(), read.view().flag), (Some("paid"), Some("k"), -4));
    assert_eq!((read.keys().collect(), read.property("region")), (vec!["a", "b"], Some("eu")));
    assert!(matches!(read.text(), Err(Error::NotText(_))));
}

#[tokio::test]
async fn a_prepared_batch_can_be_sent_again_and_an_empty_one_stores_nothing() {
    let (_broker, client) = start().await;
    let mut batch = Batch::new();
    assert!(client.send_batch(TOPIC, &batch).await.unwrap().is_empty());
    batch.push("a");
    batch.push_body(b"b");
    assert_eq!(client.send_batch(TOPIC, &batch).await.unwrap().len(), 2);
    client.send_batch(TOPIC, batch).await.unwrap();
    assert_eq!(stored(&client, 0).await, ["a", "b", "a", "b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_tasks_each_learn_where_their_own_message_went() {
    let (_broker, client) = start().await;
    create_topic(&client, 2).await;
    let send_some = |task: usize| {
        let client = client.clone();
        async move {
            let mut places = Vec::new();
            for body in numbers(task * 50..task * 50 + 50) {
                let message = Message::new(&body).order_key(task.to_string());
                places.push((client.send(TOPIC, message).await.unwrap(), body));
            }
            places
        }
    };
    let places = (0..64).map(send_some).collect::<JoinSet<_>>().join_all().await.concat();
    let queues = [stored(&client, 0).await, stored(&client, 1).await];
    assert_eq!(queues[0].len() + queues[1].len(), 64 * 50);
    for (sent, body) in places {
        assert_eq!(queues[sent.queue as usize][sent.offset.unwrap() as usize], body);
    }
}

#[tokio::test]
async fn a_bad_message_fails_alone_in_an_automatic_batch_and_fails_all_of_an_explicit_one() {
    let (_broker, client) = start().await;
    let messages = || ["a".into(), Message::new("bad").id("x".repeat(200)), "b".into()];
    let answers = join_all(messages().map(|message| client.send(TOPIC, message))).await;
    let answers: Vec<_> = answers
        .into_iter()
        .map(|sent| sent.map(|sent| sent.offset).map_err(|e| e.code()))
        .collect();
    assert_eq!(answers, [Ok(Some(0)), Err(Some(ErrorCode::InvalidMessage)), Ok(Some(1))]);

    let refused = client.send_batch(TOPIC, messages()).await.unwrap_err();
    assert_eq!(refused.code(), Some(ErrorCode::InvalidMessage));
    assert_eq!(stored(&client, 0).await, ["a", "b"]);
}

#[tokio::test]
async fn messages_that_share_a_request_each_go_to_their_own_queue_or_fail_alone() {
    let (_broker, client) = start().await;
    create_topic(&client, 3).await;
    let sends = [("a", 2), ("b", 0), ("c", 3), ("d", 2), ("e", 1)]
        .map(|(body, queue)| client.send(TOPIC, keyed(body).queue(queue)));
    let places: Vec<_> = (join_all(sends).await.into_iter())
        .map(|sent| sent.map(|sent| (sent.queue, sent.offset.unwrap())).map_err(|e| e.code()))
        .collect();
    let missing = Err(Some(ErrorCode::NotFound));
    assert_eq!(places, [Ok((2, 0)), Ok((0, 0)), missing, Ok((2, 1)), Ok((1, 0))]);
    assert_eq!(stored(&client, 2).await, ["a", "d"]);
}

#[tokio::test]
async fn under_async_flush_large_and_small_sends_in_any_mix_survive_a_kill() {
    let mut broker = Broker::start_with(&["--flush", "async"]);
    let client = connect(broker.address()).await;
    // Large ones go past the page cache, and share their first and last blocks with small ones.
    let sizes = [[3_000_001; 2].as_slice(), &[7; 12], &[20_001]].concat().repeat(3);
    let bodies =
        sizes.iter().zip(b'A'..).map(|(&size, letter)| char::from(letter).to_string().repeat(size));
    let bodies: Vec<_> = bodies.collect();
    for body in &bodies {
        client.send(TOPIC, body).await.unwrap();
    }
    broker.restart();
    assert!(stored(&client, 0).await == bodies);
}

#[tokio::test]
async fn a_failed_one_way_send_is_reported_by_one_flush() {
    let (_broker, client) = start().await;
    client.send_one_way("no spaces allowed", "a").await.unwrap();
    assert_eq!(client.flush().await.unwrap_err().code(), Some(ErrorCode::InvalidName));
    client.flush().await.unwrap();
}

#[tokio::test]
async fn the_largest_message_arrives_and_a_larger_request_harms_no_other() {
    let (_broker, client) = start().await;
    let limits = client.description().clone();
    let largest = vec![b'x'; limits.max_message_bytes as usize];
    let pending = client.submit(TOPIC, &largest).await.unwrap();
    let too_many = std::iter::repeat_n("", limits.max_batch_messages as usize + 1);
    for refused in [
        client.send(TOPIC, vec![0; limits.max_request_bytes as usize]).await.unwrap_err(),
        client.send(TOPIC, vec![0; largest.len() + 1]).await.unwrap_err(),
        client.send_batch(TOPIC, too_many).await.unwrap_err(),
    ] {
        assert_eq!(refused.code(), Some(ErrorCode::TooLarge), "{refused}");
    }
    pending.await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    assert!(next(&mut orders).await.body() == largest);
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_across_kills_are_stored_once_and_in_order() {
    let (mut broker, client) = start().await;
    let mut pending = Vec::new();
    for (n, body) in numbers(0..20_000).into_iter().enumerate() {
        pending.push(client.submit(TOPIC, body).await.unwrap());
        if n % 5000 == 1000 {
            client.flush().await.unwrap();
        } else if n % 5000 == 4000 {
            broker.restart();
        }
    }
    let sent = try_join_all(pending).await.unwrap();
    assert!(sent.iter().map(|sent| sent.offset.unwrap()).eq(0..20_000));
    assert_eq!(stored(&client, 0).await, numbers(0..20_000));
}

#[tokio::test]
async fn a_send_whose_reply_was_lost_is_stored_once_even_across_a_kill() {
    let (mut broker, direct) = start().await;
    let proxy = Proxy::to(&broker).await;
    let client = connect(&proxy.address).await;
    client.send(TOPIC, "0").await.unwrap();
    for (n, kill) in [(1, false), (4, true)] {
        proxy.drop_replies();
        let single = client.submit(TOPIC, n.to_string()).await.unwrap();
        let batch = client.submit_batch(TOPIC, numbers(n + 1..n + 3)).await.unwrap();
        eventually("they are stored", async || stored(&direct, 0).await.len() == n + 3).await;
        if kill {
            broker.restart();
        }
        proxy.reset().await;
        assert_eq!(single.await.unwrap().offset, Some(n as u64));
        assert_eq!(batch.await.unwrap().iter().next().unwrap().offset, Some(n as u64 + 1));
    }
    assert_eq!(stored(&direct, 0).await, numbers(0..7));
}

#[tokio::test]
async fn a_timeout_tells_a_message_that_left_from_one_that_did_not() {
    let mut broker = Broker::start();
    let proxy = Proxy::to(&broker).await;
    let (unheard, fresh) = (impatient(&proxy.address).await, impatient(broker.address()).await);
    proxy.drop_replies();
    let error = unheard.send("elsewhere", "left").await.unwrap_err();
    assert!(matches!(error, Error::OutcomeUnknown(_)), "{error}");

    broker.kill();
    eventually("the client notices", async || {
        matches!(fresh.send(TOPIC, "stayed").await, Err(Error::NotSent(_)))
    })
    .await;

    broker.restart();
    eventually("it recovers", async || fresh.send(TOPIC, "later").await.is_ok()).await;
    assert!(stored(&connect(broker.address()).await, 0).await.iter().all(|body| body == "later"));
}

#[tokio::test]
async fn senders_wait_for_room_while_the_broker_is_down_and_then_all_get_through() {
    let (mut broker, client) = start().await;
    broker.kill();
    let body = vec![b'x'; 1 << 20];
    let submit = || unconstrained(client.submit(TOPIC, &body)).now_or_never();
    let queued: Vec<_> = std::iter::from_fn(submit).take(100).map(Result::unwrap).collect();
    assert_eq!(queued.len(), 31, "32 MiB holds 31 such messages with their framing");

    let mut waiting = Box::pin(client.send(TOPIC, &body));
    assert!((&mut waiting).now_or_never().is_none());
    let small = client.send(TOPIC, "would fit, but came later");
    broker.restart();
    let (small, waiting) = tokio::join!(biased; small, waiting);
    assert_eq!((waiting.unwrap().offset, small.unwrap().offset), (Some(31), Some(32)));
    try_join_all(queued).await.unwrap();
}

#[tokio::test]
async fn a_client_finds_the_address_that_answers_and_moves_on_when_it_fails() {
    let (mut first, second) = (Broker::start(), Broker::start());
    let mut gone = Broker::start();
    gone.kill();
    let nobody = gone.address();
    let client = connect(&format!("{nobody},{},{}", first.address(), second.address())).await;
    client.send(TOPIC, "to the first").await.unwrap();
    first.kill();
    client.send(TOPIC, "to the second").await.unwrap();
    assert_eq!(stored(&connect(second.address()).await, 0).await, ["to the second"]);
}

#[tokio::test]
async fn connecting_to_nobody_names_the_address_the_cause_and_the_remedy() {
    let mut broker = Broker::start();
    broker.kill();
    let error = apogee_client::connect(broker.address()).await.unwrap_err().to_string();
    for part in [broker.address(), "refused", "apogee serve"] {
        assert!(error.contains(part), "{error}");
    }
}

#[tokio::test]
async fn closing_or_dropping_a_client_lets_its_queued_sends_finish() {
    let (broker, closed) = start().await;
    closed.send_one_way(TOPIC, "0").await.unwrap();
    closed.close().await;
    assert_eq!(closed.send(TOPIC, "late").await, Err(Error::Closed));

    let dropped = connect(broker.address()).await;
    let pending = dropped.submit(TOPIC, "1").await.unwrap();
    drop(dropped);
    assert_eq!(in_time("the answer", pending).await.unwrap().offset, Some(1));
}

#[test]
fn handles_that_outlive_their_runtime_fail_and_drop_without_a_panic() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (_broker, client, mut orders, held, pending) = runtime().block_on(async {
        let (broker, client) = start().await;
        client.send_batch(TOPIC, ["a", "b"]).await.unwrap();
        let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
        let held = [next(&mut orders).await, next(&mut orders).await];
        let pending = client.submit(TOPIC, "c").await.unwrap();
        (broker, client, orders, held, pending)
    });
    let [acked, dropped] = held;
    runtime().block_on(async {
        assert!(matches!(pending.await, Err(Error::NotSent(_))));
        assert_eq!(client.send(TOPIC, "d").await, Err(Error::Closed));
        assert_eq!(acked.ack().await, Err(Error::Closed));
        assert!(orders.next().await.is_none());
        client.close().await;
    });
    drop((client, orders, dropped));
}
