//! Finding a message, and what happened to it.

use crate::{
    harness::{Broker, eventually},
    wire::{find_messages_request::By, found::State, history::Fate, start::At, *},
};

fn ids(found: &[Found]) -> Vec<&str> {
    found.iter().map(|found| &*found.message.as_ref().unwrap().id).collect()
}

/// Each group's name, what became of the message there, and how often it failed.
async fn fates(api: &Api, id: &str) -> Vec<(String, Fate, usize)> {
    let groups = api.find("t", By::Id(id.into())).await.remove(0).groups;
    groups.iter().map(|it| (it.group.clone(), it.fate(), it.failed_at_ms.len())).collect()
}

#[tokio::test]
async fn a_message_is_found_by_id_key_offset_or_time_cached_or_not() {
    let mut broker = Broker::start();
    let api = broker.api();
    let message =
        |n: u64| Message { keys: vec![format!("k{}", n % 500)], ..named(format!("m{n}")) };
    api.send("t", (0..998).map(message)).await;
    let time_ms = now_ms() + 10;
    pass(time_ms + 10).await;
    api.send("t", (998..1000).map(message)).await;
    let sent = api.try_send(sending("u", [text("anonymous")])).await.unwrap();
    let number = sent.placements[0].number.to_string();

    for _ in 0..2 {
        let api = broker.api();
        assert_eq!(ids(&api.find("", By::Id("m7".into())).await), ["m7"]);
        assert_eq!(ids(&api.find("", By::Id(number.clone())).await), [&number]);
        assert_eq!(api.find("u", By::Id("m7".into())).await, []);
        assert_eq!(ids(&api.find("t", By::Key("k7".into())).await), ["m7", "m507"]);
        assert_eq!(
            ids(&api.find("t", By::Offset(Cursor { queue: 0, offset: 999 })).await),
            ["m999"]
        );
        assert_eq!(ids(&api.find("t", By::TimeMs(time_ms)).await), ["m998", "m999"]);
        broker.stop();
        broker.restart();
    }
}

#[tokio::test]
async fn a_messages_history_is_unchanged_by_a_later_filter_and_a_kill() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.send("t", [Message { tag: "a".into(), ..named("m") }, tagged("b", "other")]).await;
    let picky = |text| Join { filter: tags(text), ..joining("t", "picky") };
    api.join(picky("b")).await.unwrap().drain(1).await;
    let request = ReceiveRequest { filter: tags("a"), ..receiving("t", "retrier") };
    api.nack(&api.take(&request, 1).await, Some(0)).await;
    api.drain(&request, 1).await;
    let expected = [("picky".into(), Fate::Filtered, 0), ("retrier".into(), Fate::Acked, 1)];
    assert_eq!(fates(&api, "m").await, expected);

    api.await_empty("picky").await;
    let _member = api.join(picky("a")).await.unwrap();
    assert_eq!(fates(&api, "m").await, expected);
    broker.restart();
    assert_eq!(fates(&broker.api(), "m").await, expected);
}

#[tokio::test]
async fn every_fate_of_a_message_is_told_apart() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", [named("m")]).await;
    let take = async |group| {
        api.take(&ReceiveRequest { client: "worker".into(), ..receiving("t", group) }, 1).await
    };
    api.ack(&take("acked").await).await.unwrap();
    api.reject(&take("dead").await).await;
    api.dead_letters("dead", 1).await;
    take("leased").await;
    api.nack(&take("retrying").await, Some(LONG_MS)).await;
    api.seek("t", "skipped", At::Latest(true)).await;
    api.seek("t", "waiting", At::Earliest(true)).await;

    let seen: Vec<_> = fates(&api, "m").await.into_iter().map(|(_, fate, _)| fate).collect();
    use Fate::*;
    assert_eq!(seen, [Acked, DeadLettered, Leased, Retrying, Skipped, Waiting]);
    let copies = api.find("", By::Id("m".into())).await;
    assert!(copies[0].groups[2].holder.starts_with("worker at "));
    assert_eq!(copies[1].message.as_ref().unwrap().topic, "%DLQ%dead");

    api.send("t", [expiring(1, named("stale"))]).await;
    pass(now_ms() + 1).await;
    api.assert_dry(&receiving("t", "acked")).await;
    eventually("it is seen to expire", async || fates(&api, "stale").await[0].1 == Expired).await;
}

#[tokio::test]
async fn timers_and_transactions_are_found_with_their_state() {
    let broker = Broker::start();
    let api = broker.api();
    let timers = [(1, "fired"), (LONG_MS, "pending"), (LONG_MS, "cancelled")];
    api.send("t", timers.map(|(delay_ms, id)| delayed(delay_ms, named(id)))).await;
    let cancel = CancelTimerRequest { id: "cancelled".into(), topic: "t".into() };
    api.admin().cancel_timer(cancel).await.unwrap();
    let transaction = Some(Transaction { producer_group: "p".into(), check_after_ms: 0 });
    let halves = sending("t", ["committed", "rolled-back", "open"].map(named));
    let first =
        api.try_send(SendRequest { transaction, ..halves }).await.unwrap().placements[0].number;
    api.decide(first, Verdict::Commit).await.unwrap();
    api.decide(first + 1, Verdict::Rollback).await.unwrap();
    api.drain(&receiving("t", "g"), 2).await;

    for (id, expected) in [
        ("fired", &[State::TimerFired, State::Queued][..]),
        ("pending", &[State::TimerPending]),
        ("cancelled", &[State::TimerCancelled]),
        ("committed", &[State::TransactionCommitted, State::Queued]),
        ("rolled-back", &[State::TransactionRolledBack]),
        ("open", &[State::TransactionOpen]),
    ] {
        let found = api.find("t", By::Id(id.into())).await;
        assert_eq!(found.iter().map(Found::state).collect::<Vec<_>>(), expected, "{id}");
    }
}
