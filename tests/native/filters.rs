//! Tag, pattern and SQL filters, and the lag under them.

use crate::{harness::Broker, wire::*};

fn order(body: impl ToString, tag: &str, properties: &[(&str, &str)]) -> Message {
    let properties = properties.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Message { properties, ..tagged(tag, body) }
}

#[tokio::test]
async fn a_filter_selects_the_same_for_push_and_pull_cached_or_not() {
    let mut broker = Broker::start();
    let messages = [
        order("a", "order.eu.paid", &[("region", "eu"), ("qty", "20")]),
        order("b", "order.us.paid", &[("region", "us"), ("qty", "5")]),
        order("c", "order.eu.west.paid", &[("region", "eu"), ("qty", "many")]),
        order("d", "audit", &[("qty", "10"), ("gift", "true")]),
        Message { keys: vec!["k1".into(), "k2".into()], ..text("e") },
    ];
    broker.api().send("t", messages).await;
    let cases = [
        (tags("*"), "abcde"),
        (tags("audit || order.us.paid"), "bd"),
        (tags("order.*.paid"), ""),
        (pattern("order.*.paid"), "ab"),
        (pattern("order.eu.# || audit.#"), "acd"),
        (pattern("#"), "abcde"),
        (sql("region = 'eu' AND qty > 10"), "a"),
        (sql("qty BETWEEN 5 AND 10"), "bd"),
        (sql("region <> 'eu'"), "b"),
        (sql("NOT (region IN ('eu'))"), "b"),
        (sql("region IS NULL"), "de"),
        (sql("qty > 1 OR region = 'eu'"), "abd"),
        (sql("region = 'eu' OR qty > 1"), "abcd"),
        (sql("TAGS STARTSWITH 'order.eu' or gift = TRUE"), "acd"),
        (sql("KEYS CONTAINS 'k2'"), "e"),
    ];
    for life in ["warm", "cold"] {
        let api = broker.api();
        for (index, (filter, expected)) in cases.iter().enumerate() {
            let pulled = api.matching("t", filter.clone()).await;
            assert_eq!(bodies(&pulled).concat(), *expected, "{filter:?}");
            let group = format!("{life}{index}");
            let request = ReceiveRequest { filter: filter.clone(), ..receiving("t", &group) };
            let pushed = api.drain(&request, expected.len()).await;
            assert_eq!(bodies(&pushed).concat(), *expected, "{filter:?}");
        }
        broker.restart();
    }
}

#[tokio::test]
async fn the_lag_of_an_offline_group_counts_only_what_matches_its_filter() {
    let mut broker = Broker::start();
    let api = broker.api();
    let groups = [("tag", tags("rare")), ("pattern", pattern("rare.#")), ("sql", sql("n = 999"))];
    for (group, filter) in groups.clone() {
        api.join(Join { filter, ..joining("t", group) }).await.unwrap();
        api.await_empty(group).await;
    }
    let message = |number: u64| {
        let tag = if number % 1000 == 999 { "rare" } else { "common" };
        order(number, tag, &[("n", &(number % 1000).to_string())])
    };
    api.send("t", (0..10_000).map(message)).await;
    let exact = api.progress("tag").await;
    assert_eq!((exact.lag, exact.lag_at_least), (10, false));

    broker.restart();
    let api = broker.api();
    for (group, filter) in groups {
        api.await_lag(group, 10).await;
        let handled = api.drain(&ReceiveRequest { filter, ..receiving("t", group) }, 10).await;
        assert!(numbers(&handled).into_iter().eq((999..10_000).step_by(1000)));
        api.await_lag(group, 0).await;
    }
}

#[tokio::test]
async fn a_bad_filter_is_refused_with_its_place_and_creates_nothing() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 1).await;
    let nested = |depth| format!("{}a = 1{}", "(".repeat(depth), ")".repeat(depth));
    for (filter, words) in [
        (sql("region = 'eu' AND"), ["character 18", "expected"]),
        (sql("région == 1"), ["character 2", "letters"]),
        (sql("a LIKE 'x%'"), ["character 3", "CONTAINS"]),
        (sql("a = 'open"), ["character 5", "close it"]),
        (sql(""), ["character 1", "expected"]),
        (sql(&nested(20_000)), ["character 65", "more than 64 deep"]),
        (sql(&"NOT ".repeat(10_000)), ["character 257", "more than 64 deep"]),
        (sql(&"a = 1 OR ".repeat(10_000)), ["character 65537", "65536 bytes"]),
        (tags("a | b"), ["character 3", "||"]),
        (pattern("order*"), ["character 6", "whole words"]),
        (pattern(&"#.".repeat(2000)), ["character 2049", "1024 words"]),
    ] {
        let join = Join { filter: filter.clone(), ..joining("t", "g") };
        assert_refused(api.join(join).await, ErrorCode::InvalidFilter, &words);
        let pull = PullRequest { filter, ..pulling("t", 0) };
        assert_refused(api.pull(pull).await, ErrorCode::InvalidFilter, &words);
    }
    assert_eq!(api.topic("t").await.groups, [""; 0]);

    api.send("t", [order("x", "", &[("a", "1")])]).await;
    for at_the_limit in [nested(63), "a = 2 OR ".repeat(7000) + "a = 1"] {
        assert_eq!(api.matching("t", sql(&at_the_limit)).await.len(), 1);
    }
}
