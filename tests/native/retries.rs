//! Back-off, dead letters and expiry.

use crate::{
    harness::{Broker, eventually},
    wire::*,
};

fn letters(ids: &[&str]) -> DeadLettersRequest {
    let all = ids.is_empty();
    DeadLettersRequest { group: "g".into(), ids: ids.iter().map(|&id| id.into()).collect(), all }
}

async fn redrive(api: &Api, ids: &[&str]) -> RedriveResponse {
    answer(api.admin().redrive(letters(ids)).await).unwrap()
}

fn keeping_expired() -> TopicSettings {
    TopicSettings { dead_letter_expired: Some(true), ..Default::default() }
}

#[tokio::test]
async fn retries_back_off_step_by_step_and_end_in_a_dead_letter() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.add_group("g", 4, &[50, 200]).await;
    api.send("t", [named("bad")]).await;
    let mut not_before_ms = 0;
    for (attempt, backoff_ms) in (1..).zip([50, 200, 200, 0]) {
        let held = api.take(&request, 1).await;
        assert_eq!(held[0].attempt, attempt);
        assert!(now_ms() + 1 >= not_before_ms, "attempt {attempt} came early");
        not_before_ms = now_ms() + backoff_ms;
        api.nack(&held, None).await;
    }

    let letter = api.dead_letters("g", 1).await.remove(0);
    let origin = letter.origin.unwrap();
    assert_eq!((&*letter.id, &*origin.topic, &*origin.group), ("bad", "t", "g"));
    assert_eq!((origin.attempts, origin.reason()), (4, DeadReason::Attempts));
    api.assert_dry(&request).await;
    assert_eq!(api.progress("g").await.lag, 0);
}

#[tokio::test]
async fn a_retry_count_and_a_back_off_survive_a_kill() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [text("soon"), keyed("a", "soon"), text("late"), keyed("b", "late")]).await;
    let held = api.take(&request, 4).await;
    api.nack(&held[..2], Some(0)).await;
    api.nack(&held[2..], Some(LONG_MS)).await;

    broker.restart();
    let api = broker.api();
    assert_eq!(api.progress("g").await.retrying, 4);
    let again = api.drain(&request, 2).await;
    assert!(again.iter().all(|item| (item.body(), item.attempt) == ("soon", 2)), "{again:?}");
}

#[tokio::test]
async fn a_redrive_returns_letters_intact_to_their_group_alone_and_names_the_expired() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.add_topic("t", keeping_expired()).await;
    let message = |number: u64| Message {
        tag: "paid".into(),
        keys: vec![format!("key-{number}")],
        order_key: format!("customer-{number}"),
        properties: [("region".into(), "eu".into())].into(),
        ..named(number)
    };
    api.send("t", (0..97).map(message).chain((97..100).map(|n| expiring(1, message(n))))).await;
    pass(now_ms() + 1).await;
    api.drain(&receiving("t", "other"), 97).await;
    api.reject(&api.take(&request, 97).await).await;
    api.dead_letters("g", 100).await;

    let response = redrive(&api, &[]).await;
    assert_eq!((response.redriven, response.skipped_count), (97, 3));
    assert_eq!(sorted(response.skipped.iter().map(|each| &*each.id)), ["97", "98", "99"]);
    assert!(response.skipped.iter().all(|each| each.reason.contains("expired")));

    broker.restart();
    let api = broker.api();
    assert_eq!(redrive(&api, &[]).await.redriven, 0);
    assert_eq!(api.progress("g").await.lag, 97);
    let back = api.drain(&request, 97).await;
    assert!(sorted(numbers(&back)).into_iter().eq(0..97));
    for item in back {
        let sent = message(item.number());
        assert_eq!((item.attempt, Message { origin: None, ..item.message }), (1, sent));
    }
    api.assert_dry(&receiving("t", "other")).await;
    api.drain(&receiving("t", "newcomer"), 97).await;
    api.dead_letters("g", 3).await;
}

#[tokio::test]
async fn a_redriven_letter_is_outside_its_keys_order_and_may_die_again() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [Message { order_key: "a".into(), ..named("first") }, keyed("a", "second")])
        .await;
    api.reject(&api.take(&request, 1).await).await;
    assert_eq!(bodies(&api.take(&request, 1).await), ["second"]);
    api.dead_letters("g", 1).await;

    assert_eq!(redrive(&api, &["first"]).await.redriven, 1);
    api.reject(&api.take(&request, 1).await).await;
    let letter = api.dead_letters("g", 1).await.remove(0);
    assert_eq!((&*letter.id, letter.origin.unwrap().reason()), ("first", DeadReason::Rejected));
    assert_eq!(redrive(&api, &["first"]).await.redriven, 1);
    assert_eq!(bodies(&api.drain(&request, 1).await), ["first"]);
}

#[tokio::test]
async fn dead_letters_are_paged_and_purged_by_id_or_all_at_once() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", ["a", "b", "c", "d"].map(named)).await;
    api.reject(&api.take(&receiving("t", "g"), 4).await).await;
    api.dead_letters("g", 4).await;
    let purge = async |ids| answer(api.admin().purge_dead_letters(letters(ids)).await);
    assert_refused(purge(&["a", "x"]).await, ErrorCode::NotFound, &["\"x\""]);
    assert_eq!(purge(&["b"]).await.unwrap().messages, 1);
    assert_eq!(redrive(&api, &["b"]).await.skipped[0].id, "b");

    let page = async |from_offset| {
        let request = ListDeadLettersRequest { group: "g".into(), from_offset, limit: 2 };
        let page = answer(api.admin().list_dead_letters(request).await).unwrap();
        (page.letters.into_iter().map(|letter| letter.id).collect::<String>(), page.next_offset)
    };
    assert_eq!(page(0).await, ("ac".into(), Some(3)));
    assert_eq!(page(3).await, ("d".into(), None));
    assert_eq!(purge(&[]).await.unwrap().messages, 3);
    assert_eq!(page(0).await, (String::new(), None));
}

#[tokio::test]
async fn an_expired_message_is_counted_and_reaches_no_reader() {
    let mut broker = Broker::start();
    let api = broker.api();
    let past = Message { expiry: Some(message::Expiry::ExpireAtMs(1)), ..text("stale") };
    let ordered = [expiring(1, keyed("a", "stale")), keyed("a", "fresh")];
    let shared = [expiring(1, text("stale")), past, expiring(LONG_MS, text("fresh"))];
    api.send("t", ordered.into_iter().chain(shared)).await;
    pass(now_ms() + 1).await;

    assert_eq!(bodies(&api.stored("t").await), ["fresh"; 2]);
    assert_eq!(bodies(&api.drain(&receiving("t", "g"), 2).await), ["fresh"; 2]);
    api.await_lag("g", 0).await;
    broker.restart();
    let group = broker.api().group("g").await;
    assert_eq!((group.subscriptions[0].expired, group.dead_letters), (3, 0));
}

#[tokio::test]
async fn a_topics_expiry_counts_or_dead_letters_as_the_topic_says() {
    let broker = Broker::start();
    let api = broker.api();
    for (name, settings, kept) in [("count", Default::default(), 0), ("keep", keeping_expired(), 5)]
    {
        api.add_topic(name, TopicSettings { ttl_ms: Some(1), ..settings }).await;
        api.send(name, (0..5).map(|number| expiring(LONG_MS, keyed(number % 2, number)))).await;
        pass(now_ms() + 1).await;
        let _member = api.join(joining(name, name)).await.unwrap();
        eventually("all expire", async || api.progress(name).await.expired == 5).await;
        assert_eq!(api.progress(name).await.lag, 0);
        for letter in api.dead_letters(name, kept).await {
            assert_eq!(letter.origin.unwrap().reason(), DeadReason::Expired);
        }
    }
    assert_eq!(api.stored("%DLQ%keep").await.len(), 5);
}

#[tokio::test]
async fn a_letter_that_expired_by_its_own_time_can_still_be_read() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_topic("t", keeping_expired()).await;
    api.send("t", [expiring(1, text("stale"))]).await;
    pass(now_ms() + 1).await;
    api.assert_dry(&receiving("t", "g")).await;
    api.dead_letters("g", 1).await;
    pass(now_ms() + 1).await;
    assert_eq!(bodies(&api.drain(&receiving("%DLQ%g", "auditor"), 1).await), ["stale"]);
}

#[tokio::test]
async fn a_redriven_or_purged_letter_is_found_as_cleared_and_only_a_group_still_reads_it() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", ["a", "purged", "b", "redriven", "c"].map(named)).await;
    api.reject(&api.take(&receiving("t", "g"), 5).await).await;
    api.dead_letters("g", 5).await;
    api.admin().purge_dead_letters(letters(&["purged"])).await.unwrap();
    redrive(&api, &["redriven"]).await;

    let printed = broker.cli(&["consume", "%DLQ%g", "--count", "3"]).succeeds();
    assert_eq!(printed.lines(), ["a", "b", "c"]);
    for (id, state) in [("a", "queued"), ("purged", "cleared"), ("redriven", "cleared")] {
        let found = broker.cli(&["message", "find", "%DLQ%g", "--id", id, "--json"]).succeeds();
        assert_eq!(found.json()[0]["state"], state);
    }
    api.drain(&receiving("%DLQ%g", "audit"), 5).await;
}
