//! Priorities: what overtakes what, and that no reader misses a message for it.

use crate::{
    harness::Broker,
    remoting_wire::{self, Socket},
    sdk_support,
    wire::{find_messages_request::By, start::At, *},
};

fn urgent(priority: u32, message: Message) -> Message {
    Message { priority: Some(priority), ..message }
}

fn few(max_messages: u32) -> ReceiveRequest {
    ReceiveRequest { max_messages, ..receiving("t", "g") }
}

#[tokio::test]
async fn larger_goes_first_across_queues_and_each_shows_the_number_sent() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 3).await;
    let sent = [None, Some(3), Some(u32::MAX), Some(0), Some(1), Some(8), Some(9), Some(3)];
    for (nth, priority) in sent.into_iter().enumerate() {
        api.send("t", [Message { priority, ..text(nth) }]).await;
    }
    let got = api.drain(&few(100), sent.len()).await;
    assert!(got.iter().all(|item| item.message.priority == sent[item.number() as usize]));
    let levels = got.iter().map(|item| item.message.priority.unwrap_or(0).min(9));
    assert_eq!(levels.collect::<Vec<_>>(), [9, 9, 8, 3, 3, 1, 0, 0]);
}

#[tokio::test]
async fn an_urgent_message_overtakes_a_backlog_before_and_after_restarts() {
    let mut broker = Broker::start();
    let mut api = broker.api();
    let mixed = |nth: u32| if nth.is_multiple_of(9) { keyed(nth % 7, nth) } else { text(nth) };
    api.send("t", (0..150_000).map(mixed)).await;
    let mut member = api.join(Join { prefetch: 1, ..joining("t", "g") }).await.unwrap();
    let first = member.take(1).await;
    api.send("t", ["a", "b", "c"].map(|body| urgent(5, text(body)))).await;
    api.send("t", [urgent(6, text("top"))]).await;
    assert_eq!(bodies(&api.take(&few(1), 1).await), ["top"]);
    member.answer(&first, Outcome::Ack).await.unwrap();
    assert_eq!(bodies(&member.take(1).await), ["a"]);
    assert_eq!(api.progress("g").await.lag, 150_003);

    // From the log's tail, then from a checkpoint. An ack counts although its lease is gone.
    for (restart, expected) in
        [(Broker::kill as fn(&mut Broker), ["top", "a"]), (Broker::stop, ["b", "c"])]
    {
        restart(&mut broker);
        broker.restart();
        api = broker.api();
        let held = api.take(&few(2), 2).await;
        assert_eq!(bodies(&held), expected);
        broker.restart();
        broker.api().ack(&held).await.unwrap();
    }
    let rest = broker.api().drain(&few(10_000), 149_999).await;
    assert!(sorted(numbers(&rest)).into_iter().eq(1..150_000));
}

#[tokio::test]
async fn every_level_of_a_long_mixed_backlog_comes_in_turn_under_each_filter() {
    let broker = Broker::start();
    let api = broker.api();
    let (level, wanted) = (|nth: u32| [0, 4, 9][nth as usize % 3], |nth: &u32| nth % 5 < 4);
    let message = |nth| urgent(level(nth), tagged(if wanted(&nth) { "yes" } else { "no" }, nth));
    api.send("t", (0..30_000).map(message)).await;
    for (group, filter) in [("all", None), ("tag", tags("yes")), ("sql", sql("TAGS = 'yes'"))] {
        let mut expected: Vec<_> =
            (0..30_000).filter(|nth| filter.is_none() || wanted(nth)).collect();
        expected.sort_by_key(|&nth| 9 - level(nth));
        let request = ReceiveRequest { filter, ..receiving("t", group) };
        let got = numbers(&api.drain(&request, expected.len()).await);
        assert!(got.into_iter().eq(expected.into_iter().map(u64::from)), "under {group}");
        api.await_lag(group, 0).await;
    }
}

#[tokio::test]
async fn a_priority_lasts_through_a_delay_a_transaction_a_retry_and_a_redrive() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", (0..100).map(text)).await;
    api.send("t", [delayed(1, urgent(2, named("delayed")))]).await;
    let transaction = Some(Transaction { producer_group: "p".into(), check_after_ms: 0 });
    let half = SendRequest { transaction, ..sending("t", [urgent(7, named("committed"))]) };
    let half = api.try_send(half).await.unwrap().placements[0].number;
    api.decide(half, Verdict::Commit).await.unwrap();
    crate::harness::eventually("the timer fires", async || api.topic("t").await.messages == 102)
        .await;

    let first = api.take(&few(2), 2).await;
    assert_eq!(bodies(&first), ["committed", "delayed"]);
    api.nack(&first[1..], Some(0)).await;
    api.reject(&first[..1]).await;
    assert_eq!(api.dead_letters("g", 1).await[0].priority, Some(7));
    broker.cli(&["dlq", "redrive", "g", "committed"]).succeeds();
    assert_eq!(bodies(&api.drain(&few(100), 102).await)[..3], ["committed", "delayed", "0"]);
}

#[tokio::test]
async fn readers_by_offset_see_every_message_in_its_stored_place() {
    let broker = Broker::start();
    let (api, mut socket) = (broker.api(), Socket::to(&broker));
    api.send("t", [text("plain"), urgent(77, text("native"))]).await;
    socket.send("t", "remoting", "_SYS_MSG_PRIORITY_=0");
    socket.send("t", "keyed", "_SYS_MSG_PRIORITY_=4;__SHARDINGKEY=k");
    let all = ["plain", "native", "remoting", "keyed"];

    let stored = api.stored("t").await;
    assert_eq!(bodies(&stored), all);
    let priorities: Vec<_> = stored.iter().map(|item| item.message.priority).collect();
    assert_eq!(priorities, [None, Some(77), Some(0), None]);
    let records = socket.call(11, remoting_wire::pulling("t", 0), b"").records();
    let shown =
        records.iter().map(|it| it.properties.get("_SYS_MSG_PRIORITY_").map(String::as_str));
    assert_eq!(shown.collect::<Vec<_>>(), [None, Some("77"), Some("0"), Some("4")]);
    assert_eq!(broker.cli(&["consume", "t", "--count", "4"]).succeeds().lines(), all);
    let in_order = ReceiveRequest { order: Order::Queue.into(), ..receiving("t", "in-order") };
    assert_eq!(bodies(&api.drain(&in_order, 4).await), all);

    // A group that turns to offsets starts at its oldest unfinished message.
    api.ack(&api.take(&few(1), 1).await).await.unwrap();
    let offsets = GetOffsetsRequest { topic: "t".into(), group: "g".into(), start: None };
    assert_eq!(answer(api.broker().get_offsets(offsets).await).unwrap().queues[0].offset, 0);
}

#[tokio::test]
async fn search_seek_and_purge_treat_it_as_any_message() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", [named("slow"), urgent(1, named("quick")), urgent(1, named("next"))]).await;
    api.ack(&api.take(&few(1), 1).await).await.unwrap();
    for (id, fate) in [("slow", history::Fate::Waiting), ("quick", history::Fate::Acked)] {
        assert_eq!(api.find("t", By::Id(id.into())).await[0].groups[0].fate(), fate);
    }
    api.seek("t", "g", At::Offset(2)).await;
    assert_eq!(bodies(&api.drain(&few(9), 1).await), ["next"]);
    api.seek("t", "g", At::Earliest(true)).await;
    assert_eq!(bodies(&api.take(&few(1), 1).await), ["quick"]);

    assert_eq!(api.purge("t").await, 3);
    api.send("t", [text("later"), urgent(1, text("latest"))]).await;
    assert_eq!(bodies(&api.drain(&few(9), 2).await), ["latest", "later"]);
    assert_eq!(api.progress("g").await.lag, 0);
}

#[tokio::test]
async fn the_command_line_and_the_sdk_send_and_show_it_but_not_with_an_order_key() {
    let (broker, client) = sdk_support::start().await;
    broker.cli(&["send", "t", "plain"]).succeeds();
    broker.cli(&["send", "t", "high", "--priority", "12"]).succeeds();
    client.send("t", apogee_client::Message::new("low").priority(2)).await.unwrap();
    let both = ["send", "t", "x", "--priority", "1", "--order-key", "k"];
    broker.cli(&both).fails_with("leave out the priority or the order key");

    let printed =
        broker.cli(&["consume", "t", "--group", "g", "--count", "3", "--json"]).succeeds();
    let shown = |line: &serde_json::Value| line["priority"].as_u64();
    assert_eq!(
        printed.json_values().iter().map(shown).collect::<Vec<_>>(),
        [Some(12), Some(2), None]
    );
    let mut subscription = client.subscribe("t", "sdk").await.unwrap();
    assert_eq!(sdk_support::expect(&mut subscription, "high", 1).await.priority(), Some(12));
}
