//! Reading by offset: pulls, commits and seeks.

use crate::{
    harness::Broker,
    wire::{start::At, *},
};

async fn commit(api: &Api, offset: u64, generation: u64) -> Reply<u64> {
    let (topic, group, cursors) = ("t".into(), "g".into(), vec![Cursor { queue: 0, offset }]);
    let request = CommitRequest { topic, group, cursors, generation, filter: None };
    Ok(answer(api.broker().commit(request).await)?.generation)
}

async fn committed(api: &Api) -> u64 {
    let request = GetOffsetsRequest { topic: "t".into(), group: "g".into(), start: None };
    answer(api.broker().get_offsets(request).await).unwrap().queues[0].offset
}

#[tokio::test]
async fn a_pull_keeps_to_its_limits_and_says_where_to_go_on() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", (0..100).map(|number| text(format!("{number:01000}")))).await;

    let page = api.pull(PullRequest { max_messages: 3, ..pulling("t", 40) }).await.unwrap();
    assert_eq!((page.low_offset, page.next_offset, page.end_offset), (0, 43, 100));
    assert_eq!(numbers(&items(page.runs)), [40, 41, 42]);
    let page = api.pull(PullRequest { max_bytes: 1, ..pulling("t", 99) }).await.unwrap();
    assert_eq!((page.next_offset, numbers(&items(page.runs))), (100, vec![99]));
    let page = api.pull(PullRequest { max_bytes: 2500, ..pulling("t", 0) }).await.unwrap();
    assert!((2..=3).contains(&page.next_offset), "the bytes are passed by one message at most");
    assert!(numbers(&items(page.runs)).into_iter().eq(0..page.next_offset));

    assert_refused(api.pull(pulling("t", 101)).await, ErrorCode::OffsetOutOfRange, &["101", "100"]);
    let other_queue = PullRequest { queue: 1, ..pulling("t", 0) };
    assert_refused(api.pull(other_queue).await, ErrorCode::NotFound, &["queue 1"]);
    assert_refused(api.pull(pulling("u", 0)).await, ErrorCode::NotFound, &["topic ls"]);
}

#[tokio::test]
async fn a_pull_of_a_purged_offset_gets_the_oldest_message_left() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", (0..10).map(text)).await;
    api.purge("t").await;
    api.send("t", [text(10)]).await;
    let page = api.pull(pulling("t", 3)).await.unwrap();
    assert_eq!((page.low_offset, numbers(&items(page.runs))), (10, vec![10]));
}

#[tokio::test]
async fn a_long_poll_waits_for_a_message_that_matches() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 1).await;
    let waiting = |wait_ms| PullRequest { wait_ms, filter: tags("wanted"), ..pulling("t", 0) };
    let send = async {
        api.send("t", [tagged("other", "passed over")]).await;
        let started_ms = now_ms();
        let page = api.pull(waiting(100)).await.unwrap();
        assert!(now_ms() >= started_ms + 100);
        assert_eq!((page.runs.len(), page.next_offset), (0, 1));
        api.send("t", [tagged("wanted", "awaited")]).await;
    };
    let (page, ()) = tokio::join!(api.pull(waiting(LONG_MS)), send);
    assert_eq!(bodies(&items(page.unwrap().runs)), ["awaited"]);
}

#[tokio::test]
async fn a_commit_survives_a_kill_and_may_move_back() {
    let mut broker = Broker::start();
    broker.api().send("t", (0..10).map(text)).await;
    for offset in [7, 10, 4] {
        commit(&broker.api(), offset, 0).await.unwrap();
        broker.restart();
        let api = broker.api();
        assert_eq!((committed(&api).await, api.progress("g").await.lag), (offset, 10 - offset));
    }
    assert_refused(commit(&broker.api(), 11, 0).await, ErrorCode::OffsetOutOfRange, &["11"]);
}

#[tokio::test]
async fn a_group_switches_between_offsets_and_acks_only_without_members() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", (0..10).map(text)).await;
    commit(&api, 8, 0).await.unwrap();
    let mut member = api.join(Join { client: "pusher".into(), ..joining("t", "g") }).await.unwrap();
    assert_eq!(numbers(&member.drain(2).await), [8, 9]);
    assert_refused(commit(&api, 0, 0).await, ErrorCode::GroupConflict, &["pusher"]);

    drop(member);
    api.await_empty("g").await;
    assert_eq!(committed(&api).await, 10);
    commit(&api, 9, 0).await.unwrap();
    assert_eq!(numbers(&api.drain(&receiving("t", "g"), 1).await), [9]);
}

#[tokio::test]
async fn a_seek_voids_streams_receipts_and_stale_commits() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", (0..10).map(text)).await;
    let generation = commit(&api, 8, 0).await.unwrap();
    let held = api.take(&request, 2).await;
    let mut member = api.join(joining("t", "g")).await.unwrap();

    api.seek("t", "g", At::Offset(6)).await;
    assert_refused(member.next().await, ErrorCode::Moved, &["seek"]);
    assert_refused(api.ack(&held).await, ErrorCode::Moved, &["seek"]);
    assert_refused(commit(&api, 10, generation).await, ErrorCode::Moved, &["seek"]);
    assert_eq!(numbers(&api.drain(&request, 4).await), [6, 7, 8, 9]);
}

#[tokio::test]
async fn a_seek_to_a_time_lands_on_the_first_message_since_then_in_every_queue() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.add_queues("t", 4).await;
    api.send("t", (0..40).map(|number| keyed(number, number))).await;
    let time_ms = now_ms() + 10;
    pass(time_ms + 10).await;
    api.send("t", (40..60).map(|number| keyed(number, number))).await;
    api.drain(&request, 60).await;

    api.seek("t", "g", At::TimeMs(time_ms)).await;
    broker.restart();
    let api = broker.api();
    assert!(sorted(numbers(&api.drain(&request, 20).await)).into_iter().eq(40..60));
    for (to, lag) in [
        (At::TimeMs(1), 60),
        (At::TimeMs(u64::MAX), 0),
        (At::Earliest(true), 60),
        (At::Latest(true), 0),
    ] {
        api.seek("t", "g", to).await;
        assert_eq!(api.progress("g").await.lag, lag, "{to:?}");
    }
}
