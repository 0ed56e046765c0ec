//! Leases, acks and receipts.

use crate::{
    harness::{Broker, Signal, eventually},
    wire::*,
};

#[tokio::test]
async fn one_unacked_message_is_visible_and_alone_comes_again() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.send("t", [named("first")].into_iter().chain((2..=10_000).map(text))).await;
    let join = Join { client: "slow-worker".into(), prefetch: 2000, ..joining("t", "g") };
    let mut member = api.join(join).await.unwrap();
    let first = member.next().await.unwrap();
    let held_since_ms = now_ms();
    member.answer(&first[1..], Outcome::Ack).await.unwrap();
    member.drain(10_000 - first.len()).await;

    let age_ms = now_ms() - held_since_ms;
    let progress = api.progress("g").await;
    let [held] = &progress.oldest_held[..] else { panic!("{progress:?}") };
    assert_eq!((progress.lag, progress.leased, &*held.id), (1, 1, "first"));
    assert!(
        held.holder.starts_with("slow-worker at 127.") && held.age_ms + 1 >= age_ms,
        "{held:?}"
    );

    drop(member);
    let again = api.take(&receiving("t", "g"), 1).await;
    assert_eq!((again[0].body(), again[0].attempt), ("first", 1));
    broker.stop();
    broker.restart();
    assert_eq!(bodies(&broker.api().drain(&receiving("t", "g"), 1).await), ["first"]);
}

#[tokio::test]
async fn a_renewed_lease_outlasts_its_first_term_and_its_ack_is_final() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [text("long job")]).await;
    let held = eventually("a short lease is renewed in time", async || {
        let held = api.take(&ReceiveRequest { lease_ms: 300, ..request.clone() }, 1).await;
        api.renew(&held, LONG_MS).await.is_ok().then_some(held)
    });
    let held = held.await;
    for _ in 0..3 {
        api.assert_dry(&ReceiveRequest { wait_ms: 200, ..request.clone() }).await;
        api.renew(&held, LONG_MS).await.unwrap();
    }
    api.ack(&held).await.unwrap();
    broker.restart();
    broker.api().assert_dry(&request).await;
    assert_eq!(broker.api().progress("g").await.lag, 0);
}

#[tokio::test]
async fn a_forgotten_ack_ends_with_its_lease_and_counts_an_attempt() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_group("g", 3, &[LONG_MS]).await;
    api.send("t", [text("forgotten"), text("next")]).await;
    let join = Join { lease_ms: 20, prefetch: 1, limit: 3, ..joining("t", "g") };
    let seen = api.join(join).await.unwrap().take(3).await;
    assert_eq!(bodies(&seen), ["forgotten"; 3]);
    assert_eq!(seen.iter().map(|item| item.attempt).collect::<Vec<_>>(), [1, 2, 3]);
}

#[tokio::test]
async fn an_outdated_ack_takes_effect_or_fails() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    let brief = ReceiveRequest { lease_ms: 10, ..request.clone() };
    let lapse = async || {
        eventually("the lease ends", async || api.progress("g").await.leased == 0).await;
    };

    // Nobody else has it yet.
    for message in [text("shared"), keyed("a", "ordered")] {
        api.send("t", [message]).await;
        let outdated = api.take(&brief, 1).await;
        lapse().await;
        assert_refused(api.renew(&outdated, 0).await, ErrorCode::LeaseLost, &["renew"]);
        api.ack(&outdated).await.unwrap();
        api.assert_dry(&request).await;
    }

    // Another consumer has it.
    api.send("t", [text("shared")]).await;
    let outdated = api.take(&brief, 1).await;
    let current = api.take(&request, 1).await;
    api.ack(&outdated).await.unwrap();
    api.nack(&current, Some(0)).await;
    api.assert_dry(&request).await;
    assert_eq!(api.progress("g").await.lag, 0);

    // Finishing this one would put its key in two consumers' hands.
    api.send("t", [keyed("a", "ordered")]).await;
    let outdated = api.take(&brief, 1).await;
    let current = api.take(&request, 1).await;
    assert_refused(api.ack(&outdated).await, ErrorCode::LeaseLost, &["delivered again"]);
    api.ack(&current).await.unwrap();
    api.ack(&current).await.unwrap();
    assert_eq!(api.progress("g").await.lag, 0);
}

#[tokio::test]
async fn a_receipt_works_after_a_kill() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", (0..3).map(text)).await;
    let held = api.take(&request, 3).await;
    broker.restart();
    let api = broker.api();
    api.ack(&held[1..2]).await.unwrap();
    assert_eq!(numbers(&api.drain(&request, 2).await), [0, 2]);
}

#[tokio::test]
async fn batches_are_acked_or_rolled_back_each_by_itself_in_any_order() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", (0..30).map(text)).await;
    let ten = ReceiveRequest { max_messages: 10, ..request.clone() };
    let batches = [api.take(&ten, 10).await, api.take(&ten, 10).await, api.take(&ten, 10).await];

    api.ack(&batches[2]).await.unwrap();
    api.nack(&batches[1], Some(0)).await;
    api.ack(&batches[0]).await.unwrap();
    let again = api.drain(&request, 10).await;
    assert_eq!(numbers(&again), numbers(&batches[1]));
    assert!(again.iter().all(|item| item.attempt == 2));
}

#[tokio::test]
async fn a_release_counts_no_attempt_and_a_nack_counts_one() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_group("g", 0, &[0]).await;
    api.send("t", [text("x")]).await;
    let mut member = api.join(joining("t", "g")).await.unwrap();
    for (attempt, outcome) in [(1, Outcome::Release), (1, Outcome::Nack), (2, Outcome::Ack)] {
        let delivery = member.take(1).await;
        assert_eq!(delivery[0].attempt, attempt);
        member.answer(&delivery, outcome).await.unwrap();
    }
}

#[tokio::test]
async fn a_member_gets_no_more_than_its_credit_and_the_rest_go_to_others() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", (0..30).map(|number| text(format!("{number:01000}")))).await;
    let mut by_count = api.join(Join { prefetch: 5, ..joining("t", "g") }).await.unwrap();
    let held = by_count.take(5).await;
    let mut by_bytes = api.join(Join { prefetch_bytes: 2500, ..joining("t", "g") }).await.unwrap();
    by_bytes.take(3).await;
    let mut by_limit = api.join(Join { limit: 4, ..joining("t", "g") }).await.unwrap();
    by_limit.drain(4).await;

    by_count.answer(&held[..2], Outcome::Ack).await.unwrap();
    assert_eq!(numbers(&by_count.take(2).await), [12, 13]);
    assert!(numbers(&api.drain(&receiving("t", "g"), 16).await).into_iter().eq(14..30));
}

#[tokio::test]
async fn answers_that_a_broken_stream_left_unconfirmed_apply_before_any_delivery() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.send("t", [keyed("a", "done"), text("also done"), text("not done")]).await;
    let mut member = api.join(joining("t", "g")).await.unwrap();
    let held = member.take(3).await;

    broker.restart();
    let answers = held[..2].iter().map(|item| item.answer(Outcome::Ack)).collect();
    let resume = Settle { generation: member.joined.generation, answers, ..Default::default() };
    let api = broker.api();
    let mut member = api.join(Join { resume: Some(resume), ..joining("t", "g") }).await.unwrap();
    assert_eq!(bodies(&member.drain(1).await), ["not done"]);
    assert_eq!(api.progress("g").await.lag, 0);
}

#[tokio::test]
async fn a_renewal_sent_while_the_broker_is_stalled_keeps_its_lease() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", [text("slow")]).await;
    let (mut paused, mut attempt) = (0, 0);
    while paused < 3 {
        let held = api.take(&receiving("t", "g"), 1).await;
        attempt += 1;
        assert_eq!(held[0].attempt, attempt);
        let asked_ms = now_ms();
        api.renew(&held, 300).await.unwrap();
        broker.process().signal(Signal::STOP);
        let stopped_ms = now_ms();
        let (renewed, ()) = tokio::join!(api.renew(&held, LONG_MS), async {
            pass(stopped_ms + 600).await;
            broker.process().signal(Signal::CONT);
        });
        // On a busy machine the lease may have ended before the stall began.
        if stopped_ms < asked_ms + 200 {
            renewed.unwrap();
            paused += 1;
        }
        api.nack(&held, Some(0)).await;
    }
}
