//! The SDK's transactional sends and its checker.

use std::time::Duration;

use apogee_client::{Check, Error, ErrorCode, Message, Verdict};
use futures_util::future::{join_all, try_join_all};

use crate::{harness::eventually, sdk_support::*};

#[tokio::test]
async fn overlapping_transactions_each_get_their_own_verdict() {
    let (_broker, client) = start().await;
    let producer = client.transactions("checkout", async |_| Verdict::Unknown).await.unwrap();
    let sends = (0..200).map(|n| {
        let verdict = if n < 100 { Verdict::Commit } else { Verdict::Rollback };
        producer.send(TOPIC, n.to_string(), async move |_| verdict)
    });
    try_join_all(sends).await.unwrap();
    let mut delivered = stored(&client, 0).await;
    delivered.sort_by_key(|body| body.parse::<u32>().unwrap());
    assert_eq!(delivered, numbers(0..100));
}

#[tokio::test]
async fn a_contradicting_decision_fails_alone_among_those_sent_with_it() {
    let (_broker, client) = start().await;
    let prepared = ["a", "b", "c"].map(|body| client.prepare(TOPIC, "checkout", body));
    let ids = try_join_all(prepared).await.unwrap();
    client.rollback(ids[1]).await.unwrap();
    let answers = join_all(ids.iter().map(|&id| client.commit(id))).await;
    let codes: Vec<_> = answers.into_iter().map(|answer| answer.map_err(|e| e.code())).collect();
    assert_eq!(codes, [Ok(()), Err(Some(ErrorCode::DecisionConflict)), Ok(())]);
    assert_eq!(stored(&client, 0).await, ["a", "c"]);
}

#[tokio::test]
async fn the_local_transaction_does_not_run_if_the_half_message_is_refused() {
    let (_broker, client) = start().await;
    let producer = client.transactions("checkout", async |_| Verdict::Unknown).await.unwrap();
    let delayed = Message::new("a").delay(Duration::from_secs(1));
    let refused = producer.send(TOPIC, delayed, async |_| unreachable!()).await.unwrap_err();
    assert_eq!(refused.code(), Some(ErrorCode::DelayInTransaction));
}

#[tokio::test]
async fn the_checker_settles_undecided_transactions_after_a_restart_and_a_panic() {
    let (mut broker, client) = start().await;
    let checker = async |check: Check| match &check.body()[..] {
        b"paid" if check.topic == TOPIC => Verdict::Commit,
        _ => std::panic::resume_unwind(Box::new("a bug")),
    };
    let producer = client.transactions("checkout", checker).await.unwrap();
    let producer = producer.check_after(Duration::from_secs(1));
    broker.restart();
    for body in ["poison", "paid"] {
        let sent = producer.send(TOPIC, body, async |_| Verdict::Unknown).await.unwrap();
        assert_eq!(sent.verdict, Verdict::Unknown);
    }
    eventually("the check", async || stored(&client, 0).await == ["paid"]).await;
}

#[tokio::test]
async fn a_decision_whose_reply_was_lost_is_repeated_and_delivers_once() {
    let (broker, direct) = start().await;
    let proxy = Proxy::to(&broker).await;
    let client = connect(&proxy.address).await;
    let id = client.prepare(TOPIC, "checkout", "paid").await.unwrap();
    proxy.drop_replies();
    let (committed, ()) = tokio::join!(client.commit(id), async {
        eventually("the commit", async || !stored(&direct, 0).await.is_empty()).await;
        proxy.reset().await;
    });
    committed.unwrap();
    assert_eq!(stored(&direct, 0).await, ["paid"]);
}

#[tokio::test]
async fn a_decision_cut_off_by_closing_the_client_has_an_unknown_outcome() {
    let (broker, direct) = start().await;
    let proxy = Proxy::to(&broker).await;
    let client = connect(&proxy.address).await;
    let id = client.prepare(TOPIC, "checkout", "paid").await.unwrap();
    proxy.drop_replies();
    let (committed, ()) = tokio::join!(client.commit(id), async {
        eventually("the commit", async || !stored(&direct, 0).await.is_empty()).await;
        client.close().await;
    });
    assert!(committed.unwrap_err().is_outcome_unknown());
    assert_eq!(client.commit(id).await, Err(Error::Closed));
}
