//! Retention, hard limits and quotas.

use serde_json::json;

use super::*;

#[tokio::test]
async fn a_message_goes_once_it_is_old_and_every_group_has_finished_it() {
    let broker = Broker::start_with(&["--retention", "1ms"]);
    let api = broker.api();
    api.add_topic("young", keeping(3_600_000)).await;
    for topic in ["young", "ungrouped", "t"] {
        for number in 0..10 {
            api.send(topic, [text(number)]).await;
        }
    }
    finish_all(&api, "young", "fast").await;
    let one = ReceiveRequest { max_messages: 1, ..receiving("t", "slow") };
    let mut taken = Vec::new();
    for _ in 0..7 {
        taken.extend(api.take(&one, 1).await);
    }
    let unacked = taken.remove(4);
    api.ack(&taken).await.unwrap();
    api.drain(&receiving("t", "fast"), 10).await;

    await_messages(&api, "t", 6).await;
    assert!(numbers(&api.stored("t").await).into_iter().eq(4..10));
    api.ack(&[unacked]).await.unwrap();
    await_messages(&api, "t", 3).await;
    assert_eq!(numbers(&api.drain(&receiving("t", "new"), 3).await), [7, 8, 9]);
    for (topic, messages) in [("young", 10), ("ungrouped", 10), ("t", 3)] {
        let topic = api.topic(topic).await;
        assert_eq!(
            (topic.messages, topic.stored_bytes, topic.dropped_unread),
            (messages, messages * 5, 0)
        );
    }
}

#[tokio::test]
async fn a_broadcast_member_pins_nothing_and_learns_what_it_missed() {
    let broker = Broker::start_with(&["--retention", "1ms"]);
    let api = broker.api();
    drop(api.join(Join { member: "away".into(), ..joining("t", "g") }).await.unwrap());
    api.await_empty("g").await;
    api.send("t", (0..10).map(text)).await;
    await_messages(&api, "t", 0).await;
    let progress = api.progress("g").await;
    assert_eq!((progress.lag, progress.dropped_unread), (0, 10));
}

#[tokio::test]
async fn what_a_hard_limit_drops_unread_is_counted_and_outlasts_a_restart() {
    let mut broker = Broker::start();
    let api = broker.api();
    for number in 0..10 {
        api.send("t", [large(number)]).await;
    }
    api.seek("t", "behind", start::At::Offset(2)).await;
    finish_all(&api, "t", "done").await;
    broker.cli(&["topic", "edit", "t", "--max-size", "50KiB"]).fails_with("unread messages beyond");
    broker.cli(&["topic", "edit", "t", "--max-size", "50KiB", "--force"]).succeeds();
    await_messages(&api, "t", 3).await;
    assert_eq!(numbers(&api.stored("t").await), [7, 8, 9]);

    broker.cli(&["topic", "edit", "t", "--max-age", "1ms", "--force"]).succeeds();
    await_messages(&api, "t", 0).await;
    broker.cli(&["topic", "edit", "t", "--max-age", "none"]).succeeds();
    broker.stop();
    broker.restart();
    let topic = broker.cli(&["topic", "info", "t", "--json"]).succeeds().json();
    let shown = ["dropped_unread", "stored_bytes", "max_bytes", "max_age_ms"].map(|it| &topic[it]);
    assert_eq!(json!(shown), json!([8, 0, 51_200, null]));
    let api = broker.api();
    assert_eq!(api.progress("behind").await.dropped_unread, 8);
    assert_eq!(api.progress("done").await.dropped_unread, 0);
}

#[test]
fn a_limit_of_zero_or_without_a_unit_is_refused() {
    let broker = Broker::start();
    broker.cli(&["topic", "add", "t", "--max-age", "0s"]).fails_with("more than 0");
    broker.cli(&["topic", "add", "t", "--max-size", "100"]).fails_with("at least");
    broker.cli(&["topic", "add", "t", "--quota", "0"]).fails_with("at least");
}

#[tokio::test]
async fn a_quota_refuses_only_its_own_sends_and_only_for_unfinished_messages() {
    let broker = Broker::start_with(&["--topic-quota", "1MiB"]);
    let api = broker.api();
    api.add_topic("free", TopicSettings { quota_bytes: Some(u64::MAX), ..Default::default() })
        .await;
    subscribe(&api, "t", "billing").await;
    let sequence = Some(Sequence { producer: "p".into(), number: 1, oldest_unconfirmed: 1 });
    let first = SendRequest { sequence, ..sending("t", (0..60).map(large)) };
    let placed = api.try_send(first.clone()).await.unwrap();

    let more = sending("t", (60..70).map(large));
    let words = ["topic \"t\"", "quota is 1.0 MiB", "group \"billing\""];
    assert_refused(api.try_send(more.clone()).await, ErrorCode::NoRoom, &words);
    let later = sending("t", (60..70).map(|number| delayed(60_000, large(number))));
    assert_refused(api.try_send(later).await, ErrorCode::NoRoom, &words);
    assert_eq!(api.try_send(first).await.unwrap(), placed, "a repeat gets its first answer");
    fill(&api, "free", 2, |message| message).await;

    api.drain(&receiving("t", "billing"), 60).await;
    for _ in 0..30 {
        api.try_send(more.clone()).await.unwrap();
        api.drain(&receiving("t", "billing"), 10).await;
    }
    let topic = api.topic("t").await;
    assert!(topic.stored_bytes <= MIB && topic.dropped_unread == 0, "{topic:?}");
}

#[tokio::test]
async fn pending_timers_count_towards_a_quota_however_old_they_are() {
    let broker = Broker::start_with(&["--topic-quota", "1MiB", "--retention", "1ms"]);
    let api = broker.api();
    let timers = || sending("t", (0..40).map(|number| delayed(3_600_000, large(number))));
    api.try_send(timers()).await.unwrap();
    api.send("t", [text("shows when the marks have moved")]).await;
    finish_all(&api, "t", "g").await;
    await_messages(&api, "t", 0).await;
    assert_refused(api.try_send(timers()).await, ErrorCode::NoRoom, &["waits for timers"]);
}

#[tokio::test]
async fn leases_on_messages_that_are_gone_end_cleanly_and_block_no_key() {
    let broker = small_segments(&[]);
    let api = broker.api();
    api.add_group("g", 2, &[1]).await;
    let with_key = |nth: u8| move |message| Message { order_key: nth.to_string(), ..message };
    for key in 0..3 {
        fill(&api, "t", 1, with_key(key)).await;
    }
    let request = ReceiveRequest { max_messages: 1, ..receiving("t", "g") };
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(api.take(&request, 1).await);
    }
    broker.cli(&["topic", "edit", "t", "--max-size", "1KiB", "--force"]).succeeds();
    await_space_back(&broker, 100_000).await;
    broker.cli(&["topic", "edit", "t", "--max-size", "none"]).succeeds();
    assert_eq!(api.progress("g").await.dropped_unread, 3 * PER_MIB as u64);

    api.ack(&held[0]).await.unwrap();
    api.nack(&held[1], None).await;
    api.reject(&held[2]).await;
    api.send("t", (0..3).map(|key| keyed(key, key))).await;
    assert_eq!(sorted(numbers(&api.drain(&receiving("t", "g"), 3).await)), [0, 1, 2]);
    api.await_lag("g", 0).await;
}

#[tokio::test]
async fn readers_that_race_a_hard_limit_meet_no_error_and_reach_the_end() {
    const LAST: usize = 96 * PER_MIB;
    let broker = small_segments(&["--topic-max-size", "1MiB"]);
    let api = broker.api();
    let with_key =
        |message: Message| Message { order_key: fastrand::u8(..4).to_string(), ..message };
    api.add_topic("t", TopicSettings::default()).await;
    let produce = async {
        fill(&api, "t", 96, with_key).await;
        api.send("t", [text(LAST)]).await;
    };
    let consume = async |group, filter| {
        let request =
            ReceiveRequest { filter, max_messages: 3, wait_ms: 1000, ..receiving("t", group) };
        loop {
            let items = api.try_receive(&request).await.unwrap();
            if !items.is_empty() {
                api.ack(&items).await.unwrap();
            }
            if numbers(&items).contains(&(LAST as u64)) {
                return;
            }
        }
    };
    let pull = async {
        let mut offset = 0;
        while offset <= LAST as u64 {
            let request = PullRequest { max_messages: 3, wait_ms: 1000, ..pulling("t", offset) };
            let page = api.pull(request).await.unwrap();
            items(page.runs).iter().for_each(|item| assert_eq!(item.number(), item.offset));
            offset = page.next_offset;
        }
    };
    let all = async {
        tokio::join!(produce, consume("all", None), consume("sql", sql("a IS NULL")), pull)
    };
    crate::harness::in_time("all reach the end", all).await;
    assert!(!broker.stderr().contains("ERROR"), "{}", broker.stderr());
}
