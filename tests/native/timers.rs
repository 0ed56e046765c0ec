//! Delayed messages.

use crate::{
    harness::{Broker, eventually},
    wire::{message::Delay, *},
};

/// A message whose body is the time at which it is due.
fn due_at(time_ms: u64, id: impl ToString) -> Message {
    Message { id: id.to_string(), delay: Some(Delay::DeliverAtMs(time_ms)), ..text(time_ms) }
}

async fn list(api: &Api, limit: u32) -> ListTimersResponse {
    let request = ListTimersRequest { topic: String::new(), limit };
    answer(api.admin().list_timers(request).await).unwrap()
}

async fn cancel(api: &Api, id: &str) -> Reply<CancelTimerResponse> {
    let request = CancelTimerRequest { id: id.into(), topic: String::new() };
    answer(api.admin().cancel_timer(request).await)
}

#[tokio::test]
async fn timers_arrive_in_the_order_they_fall_due_and_never_early() {
    let broker = Broker::start();
    let api = broker.api();
    let mut member = api.join(joining("t", "g")).await.unwrap();
    api.send("t", [300, 100, 200].map(|delay_ms| delayed(delay_ms, named(delay_ms)))).await;
    for delay_ms in [100, 200, 300] {
        let by_id = find_messages_request::By::Id(delay_ms.to_string());
        let timer = api.find("t", by_id).await.remove(0);
        assert_eq!(timer.due_at_ms, timer.message.unwrap().stored_at_ms + delay_ms);
    }
    let sent_ms =
        api.find("t", find_messages_request::By::Id("100".into())).await[0].due_at_ms - 100;
    let mut seen = Vec::new();
    while seen.len() < 3 {
        seen.extend(member.next().await.unwrap());
        assert!(seen.iter().all(|item| now_ms() >= sent_ms + item.number()));
    }
    assert_eq!(numbers(&seen), [100, 200, 300]);
}

#[tokio::test]
async fn stops_and_kills_while_timers_fire_lose_none_double_none_and_hurry_none() {
    let mut broker = Broker::start();
    let (count, first_ms) = (20_000, now_ms() + 1000);
    broker.api().send("t", (0..count).map(|id| due_at(first_ms + id * 7 % 3000, id))).await;
    for round in 1..=4 {
        let api = broker.api();
        eventually("more fire", async || api.topic("t").await.messages >= round * count / 6).await;
        if round % 2 == 0 {
            broker.stop();
        }
        broker.restart();
    }
    let api = broker.api();
    eventually("all fire", async || list(&api, 0).await.pending == 0).await;
    let fired = api.stored("t").await;
    assert!(fired.iter().all(|item| item.stored_at_ms >= item.number()));
    let ids = fired.iter().map(|item| item.message.id.parse::<u64>().unwrap());
    assert!(sorted(ids).into_iter().eq(0..count));
}

#[tokio::test]
async fn a_timer_that_falls_due_during_an_outage_fires_at_the_start() {
    let mut broker = Broker::start();
    broker.api().send("t", [delayed(300, text("due")), delayed(LONG_MS, text("later"))]).await;
    broker.kill();
    pass(now_ms() + 300).await;
    broker.restart();
    assert_eq!(bodies(&broker.api().drain(&receiving("t", "g"), 1).await), ["due"]);
}

#[tokio::test]
async fn among_many_timers_a_new_one_fires_and_a_cancelled_one_does_not_across_a_kill() {
    let mut broker = Broker::start();
    let (api, far_ms) = (broker.api(), now_ms() + 86_400_000);
    api.send("t", (0..50_000).rev().map(|step| due_at(far_ms + step, format!("far-{step}")))).await;
    cancel(&api, "far-1").await.unwrap();
    let mut tries = 0;
    let due_ms = eventually("a timer is cancelled in time", async || {
        tries += 1;
        let (due_ms, id) = (now_ms() + 1000, format!("cancelled-{tries}"));
        api.send("t", [due_at(due_ms, &id)]).await;
        cancel(&api, &id).await.is_ok().then_some(due_ms)
    });
    let due_ms = due_ms.await + 1;
    api.send("t", [due_at(due_ms, "kept")]).await;

    broker.restart();
    let api = broker.api();
    let fired = api.drain(&receiving("t", "g"), tries).await;
    assert!(now_ms() >= due_ms);
    assert_eq!(fired[tries - 1].message.id, "kept");
    let listed = list(&api, 3).await;
    let soonest: Vec<_> = listed.timers.iter().map(|timer| timer.due_at_ms - far_ms).collect();
    assert_eq!((listed.pending, soonest), (49_999, vec![0, 2, 3]));
}

#[tokio::test]
async fn cancelling_twice_succeeds_and_cancelling_too_late_says_so() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", [delayed(1, named("fired")), named("plain")]).await;
    let anonymous = api.try_send(sending("t", [delayed(LONG_MS, text("x"))])).await.unwrap();
    assert_eq!(anonymous.placements[0].offset, None);
    api.drain(&receiving("t", "g"), 2).await;

    for _ in 0..2 {
        cancel(&api, &anonymous.placements[0].number.to_string()).await.unwrap();
        assert_eq!(list(&api, 10).await, ListTimersResponse::default());
    }
    assert_refused(cancel(&api, "fired").await, ErrorCode::AlreadyDue, &["too late"]);
    assert_refused(cancel(&api, "plain").await, ErrorCode::NotFound, &["timer ls"]);
}

#[tokio::test]
async fn delay_levels_are_rocketmqs_unless_set_and_a_pending_timer_keeps_its_delay() {
    let mut broker = Broker::start();
    let level = |level: u32| Message { delay: Some(Delay::DelayLevel(level)), ..named(level) };
    let delay_s = async |api: Api, topic, level: u32| {
        let timer =
            api.find(topic, find_messages_request::By::Id(level.to_string())).await.remove(0);
        (timer.due_at_ms - timer.message.unwrap().stored_at_ms) / 1000
    };
    broker.api().send("default", (1..=19).map(level)).await;
    broker.restart_with(&["--delay-levels", "7s,9h"]);
    broker.api().send("set", (1..=3).map(level)).await;

    let minutes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 30, 60, 120, 120].map(|minutes| minutes * 60);
    for (level, expected_s) in (1..).zip([1, 5, 10, 30].into_iter().chain(minutes)) {
        assert_eq!(delay_s(broker.api(), "default", level).await, expected_s);
    }
    for (level, expected_s) in (1..).zip([7, 9 * 3600, 9 * 3600]) {
        assert_eq!(delay_s(broker.api(), "set", level).await, expected_s);
    }
}

#[tokio::test]
async fn a_timer_outlives_a_purge_and_keeps_its_id_and_queue() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 4).await;
    api.send("t", [delayed(LONG_MS, text("pending"))]).await;
    api.purge("t").await;
    assert_eq!(list(&api, 1).await.timers.len(), 1);

    let request = SendRequest { queue: Some(2), ..sending("t", [delayed(1, text("x"))]) };
    let id = api.try_send(request).await.unwrap().placements[0].number.to_string();
    let fired = api.drain(&receiving("t", "g"), 1).await.remove(0);
    assert_eq!((fired.queue, fired.message.id), (2, id));
}

#[tokio::test]
async fn each_misuse_of_a_delay_has_its_own_error() {
    let mut broker = Broker::start();
    let (api, limit_ms) = (broker.api(), 400 * 86_400_000);
    let send = async |message| api.try_send(sending("t", [text("innocent"), message])).await;
    for too_late in
        [delayed(limit_ms + 1, text("x")), delayed(u64::MAX, text("x")), due_at(u64::MAX, 0)]
    {
        assert_refused(send(too_late).await, ErrorCode::DelayTooLong, &["--max-delay"]);
    }
    assert_refused(
        send(delayed(1, keyed("a", "x"))).await,
        ErrorCode::DelayWithOrderKey,
        &["drop"],
    );
    let transaction = Some(Transaction { producer_group: "p".into(), check_after_ms: 0 });
    let half = SendRequest { transaction, ..sending("t", [delayed(1, text("x"))]) };
    assert_refused(api.try_send(half).await, ErrorCode::DelayInTransaction, &["drop"]);

    api.send("t", [delayed(limit_ms, text("x"))]).await;
    let topic = api.topic("t").await;
    assert_eq!((topic.messages, topic.pending_timers, topic.open_transactions), (0, 1, 0));
    broker.restart_with(&["--max-delay", "1h"]);
    let refused = broker.api().try_send(sending("t", [delayed(3_600_001, text("x"))])).await;
    assert_refused(refused, ErrorCode::DelayTooLong, &["at most 1h"]);
}

#[tokio::test]
async fn a_timer_is_cancelled_however_many_earlier_ones_had_its_id() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", [delayed(LONG_MS, named("debounce"))]).await;
    cancel(&api, "debounce").await.unwrap();
    api.send("t", vec![delayed(1, named("debounce")); 1200]).await;
    api.drain(&receiving("t", "g"), 1200).await;

    api.send("t", vec![delayed(LONG_MS, named("debounce")); 1200]).await;
    cancel(&api, "debounce").await.unwrap();
    assert_eq!(list(&api, 0).await.pending, 0);
}

#[tokio::test]
async fn the_sdk_cancels_a_timer_of_one_topic_and_may_repeat_that() {
    let broker = Broker::start();
    let (api, client) = (broker.api(), broker.client().await);
    for topic in ["t", "other"] {
        api.send(topic, [due_at(now_ms() + 3_600_000, "call-7")]).await;
    }
    client.cancel_timer("t", "call-7").await.unwrap();
    client.cancel_timer("t", "call-7").await.unwrap();
    let left = list(&api, 10).await.timers.into_iter().map(|timer| timer.message.unwrap().topic);
    assert_eq!(left.collect::<Vec<_>>(), ["other"]);
}
