//! Half messages, decisions and checks.

use futures_util::future::join_all;
use tonic::Streaming;

use crate::{
    harness::{Broker, eventually, in_time},
    wire::{
        Verdict::{Commit, Rollback},
        *,
    },
};

const QUICK_CHECKS: [&str; 4] = ["--check-after", "1ms", "--check-interval", "10ms"];

async fn prepare(api: &Api, message: Message) -> u64 {
    let transaction = Some(Transaction { producer_group: "p".into(), check_after_ms: 0 });
    let request = SendRequest { transaction, ..sending("t", [message]) };
    api.try_send(request).await.unwrap().placements[0].number
}

async fn checks(api: &Api, producer_group: &str) -> Streaming<Check> {
    let request = ChecksRequest { producer_group: producer_group.into() };
    answer(api.broker().checks(request).await).unwrap()
}

async fn next(checks: &mut Streaming<Check>) -> Check {
    in_time("a check", checks.message()).await.unwrap().unwrap()
}

async fn list(api: &Api) -> ListTransactionsResponse {
    let request = ListTransactionsRequest { limit: 10, ..Default::default() };
    answer(api.admin().list_transactions(request).await).unwrap()
}

#[tokio::test]
async fn a_half_message_is_hidden_until_its_commit_also_across_a_kill() {
    let mut broker = Broker::start();
    let request = receiving("t", "g");
    let transaction = prepare(&broker.api(), Message { tag: "paid".into(), ..named("half") }).await;
    broker.restart();
    let api = broker.api();
    api.assert_dry(&request).await;
    assert!(api.stored("t").await.is_empty());
    assert_eq!(api.progress("g").await.lag, 0);

    api.decide(transaction, Commit).await.unwrap();
    let committed =
        api.drain(&ReceiveRequest { filter: tags("paid"), ..receiving("t", "h") }, 1).await;
    assert_eq!(committed[0].message, Message { tag: "paid".into(), ..named("half") });
}

#[tokio::test]
async fn the_first_decision_stands_also_across_a_kill() {
    let mut broker = Broker::start();
    let api = broker.api();
    let (kept, dropped) = (prepare(&api, text("kept")).await, prepare(&api, text("dropped")).await);
    for _ in 0..2 {
        let api = broker.api();
        api.decide(kept, Commit).await.unwrap();
        api.decide(dropped, Rollback).await.unwrap();
        let conflict = ErrorCode::DecisionConflict;
        assert_refused(api.decide(kept, Rollback).await, conflict, &["already committed"]);
        assert_refused(api.decide(dropped, Commit).await, conflict, &["already rolled back"]);
        assert_eq!(bodies(&api.stored("t").await), ["kept"]);
        broker.restart();
    }
    let api = broker.api();
    let plain = api.try_send(sending("t", [text("plain")])).await.unwrap().placements[0].number;
    for unknown in [plain, plain + 1, u64::MAX] {
        assert_refused(api.decide(unknown, Commit).await, ErrorCode::NotFound, &["no transaction"]);
    }
    assert_refused(api.decide(kept, Verdict::Unspecified).await, ErrorCode::InvalidArgument, &[]);
}

#[tokio::test]
async fn of_racing_decisions_one_kind_wins_and_a_commit_gives_one_copy() {
    let broker = Broker::start();
    let (api, mut committed) = (broker.api(), Vec::new());
    for round in 0..30 {
        let transaction = prepare(&api, text(round)).await;
        let mut verdicts = [Commit, Commit, Rollback, Rollback];
        fastrand::Rng::with_seed(round).shuffle(&mut verdicts);
        let results = join_all(verdicts.map(|verdict| api.decide(transaction, verdict))).await;
        let won: Vec<_> = verdicts.iter().zip(results).filter(|(_, it)| it.is_ok()).collect();
        assert!(won.len() == 2 && won[0].0 == won[1].0, "{won:?}");
        committed.extend((*won[0].0 == Commit).then_some(round));
    }
    assert_eq!(numbers(&api.stored("t").await), committed);
}

#[tokio::test]
async fn checks_stop_with_the_decision() {
    let broker = Broker::start_with(&[&QUICK_CHECKS[..], &["--max-checks", "100000"]].concat());
    let api = broker.api();
    let mut checks = checks(&api, "p").await;
    let decided = prepare(&api, named("order-7")).await;
    let check = next(&mut checks).await;
    let half = check.message.unwrap();
    assert_eq!((check.transaction, check.count), (decided, 1));
    assert_eq!((&*half.topic, half.message), ("t", Some(named("order-7"))));
    api.decide(decided, Commit).await.unwrap();
    api.decide(decided, Commit).await.unwrap();

    let open = prepare(&api, text("open")).await;
    while next(&mut checks).await.transaction != open {}
    for _ in 0..3 {
        assert_eq!(next(&mut checks).await.transaction, open);
    }
    assert_eq!(bodies(&api.stored("t").await), ["order-7"]);
}

#[tokio::test]
async fn after_fifteen_unanswered_checks_a_half_is_parked_until_an_operator_restarts_them() {
    let mut broker = Broker::start_with(&QUICK_CHECKS);
    let (api, request) = (broker.api(), receiving("t", "g"));
    let transaction = prepare(&api, named("undecided")).await;
    let mut unanswered = checks(&api, "p").await;
    for count in 1..=15 {
        assert_eq!(next(&mut unanswered).await.count, count);
    }
    eventually("it is parked", async || list(&api).await.parked == 1).await;

    broker.restart();
    let api = broker.api();
    let mut answered = checks(&api, "p").await;
    api.assert_dry(&ReceiveRequest { wait_ms: 300, ..request.clone() }).await;
    let parked = list(&api).await.transactions.remove(0);
    assert_eq!((parked.transaction, parked.checks, parked.parked), (transaction, 15, true));
    assert_eq!(parked.message.unwrap().id, "undecided");

    api.admin().recheck(RecheckRequest { transaction }).await.unwrap();
    assert_eq!(next(&mut answered).await.count, 1);
    api.decide(transaction, Commit).await.unwrap();
    assert_eq!(bodies(&api.drain(&request, 1).await), ["undecided"]);
    assert_eq!(list(&api).await, ListTransactionsResponse::default());
}

#[tokio::test]
async fn no_check_is_counted_while_no_producer_of_the_group_is_live() {
    let broker = Broker::start_with(&QUICK_CHECKS);
    let api = broker.api();
    prepare(&api, text("x")).await;
    let _stranger = checks(&api, "another").await;
    api.assert_dry(&ReceiveRequest { wait_ms: 400, ..receiving("t", "g") }).await;
    assert_eq!(list(&api).await.transactions[0].checks, 0);
    assert_eq!(next(&mut checks(&api, "p").await).await.count, 1);
}

#[tokio::test]
async fn messages_of_one_key_are_ordered_by_their_commits() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 8).await;
    let (first, second) = (prepare(&api, keyed("a", 2)).await, prepare(&api, keyed("a", 0)).await);
    api.decide(second, Commit).await.unwrap();
    api.send("t", [keyed("a", 1)]).await;
    api.decide(first, Commit).await.unwrap();
    let drained = api.drain(&receiving("t", "g"), 3).await;
    assert_eq!(numbers(&drained), [0, 1, 2]);
    assert!(drained.iter().all(|item| item.queue == drained[0].queue));
}
