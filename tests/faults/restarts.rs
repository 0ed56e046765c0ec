//! What a dispatcher knows of its predecessor's deliveries, and of consumers that crash.

use crate::{harness::Broker, sdk_support::Proxy, wire::*};

#[tokio::test]
async fn an_ack_from_before_a_restart_keeps_its_keys_order() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.send("t", (0..4).map(text)).await;
    let join = Join { order: Order::Queue.into(), ..joining("t", "g") };
    let mut member = api.join(join.clone()).await.unwrap();
    let held = member.take(4).await;
    broker.restart();

    // The second and the fourth are acked ahead of their turn.
    let answers = [1, 0, 3].map(|nth| held[nth].answer(Outcome::Ack)).into();
    let resume = Settle { generation: member.joined.generation, answers, ..Default::default() };
    let api = broker.api();
    let mut member = api.join(Join { resume: Some(resume), ..join }).await.unwrap();
    assert_eq!(api.progress("g").await.lag, 3);
    assert_eq!(numbers(&member.drain(3).await), [1, 2, 3]);
}

#[tokio::test]
async fn a_receipt_whose_lease_ended_before_a_restart_keeps_its_keys_order() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", (0..3).map(|nth| keyed("k", nth))).await;
    api.ack(&api.take(&request, 1).await).await.unwrap();
    let held = api.take(&request, 2).await;
    api.nack(&held[..1], Some(0)).await;
    broker.restart();

    let api = broker.api();
    assert_refused(api.ack(&held[1..]).await, ErrorCode::LeaseLost, &["delivered again"]);
    api.ack(&held).await.unwrap();
    assert_eq!(api.progress("g").await.lag, 0);
}

#[tokio::test]
async fn a_lease_that_outlasts_a_restart_still_bars_a_commit_and_a_new_filter() {
    let mut broker = Broker::start();
    let request = receiving("t", "g");
    broker.api().send("t", [keyed("k", "held")]).await;
    let held = broker.api().take(&request, 1).await;
    broker.restart();

    let api = broker.api();
    let cursors = vec![Cursor { queue: 0, offset: 0 }];
    let commit =
        CommitRequest { topic: "t".into(), group: "g".into(), cursors, ..Default::default() };
    let holder = ["from before the restart"];
    assert_refused(
        answer(api.broker().commit(commit.clone()).await),
        ErrorCode::GroupConflict,
        &holder,
    );
    let refiltered = ReceiveRequest { filter: tags("new"), ..request };
    assert_refused(api.try_receive(&refiltered).await, ErrorCode::GroupConflict, &holder);
    api.ack(&held).await.unwrap();
    api.broker().commit(commit).await.unwrap();
}

#[tokio::test]
async fn a_message_that_crashes_its_consumer_is_dead_lettered_and_its_neighbours_are_unharmed() {
    let broker = Broker::start();
    let (api, proxy) = (broker.api(), Proxy::to(&broker).await);
    api.add_group("g", 2, &[0]).await;
    api.send("t", (0..20).map(text)).await;

    // It crashes on message 7, with its acks of that delivery unsent.
    let (mut crashes, mut done) = (0, Vec::new());
    while done.len() < 19 {
        let mut member = Api::to(&proxy.address).join(joining("t", "g")).await.unwrap();
        while done.len() < 19 {
            let delivery = member.next().await.unwrap();
            if numbers(&delivery).contains(&7) {
                crashes += 1;
                assert!(crashes <= 5, "three crashes find the suspects, and two are its attempts");
                proxy.reset().await;
                api.await_empty("g").await;
                break;
            }
            member.answer(&delivery, Outcome::Ack).await.unwrap();
            done.extend(delivery);
        }
    }
    assert!(done.iter().all(|item| item.attempt == 1));
    assert_eq!(api.dead_letters("g", 1).await[0].body, "7");
}

#[tokio::test]
async fn a_consumer_that_closes_its_stream_counts_nothing_however_often() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_group("g", 1, &[0]).await;
    api.send("t", (0..3).map(text)).await;
    for _ in 0..8 {
        let delivery = api.join(joining("t", "g")).await.unwrap().next().await.unwrap();
        assert_eq!(numbers(&delivery), [0, 1, 2]);
        api.await_empty("g").await;
    }
}
