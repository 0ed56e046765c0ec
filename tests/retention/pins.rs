//! What outlives retention because someone still waits for it, and pins only itself.

use apogee_proto::v1::{find_messages_request::By, found::State};

use super::*;

const BRIEF: [&str; 4] = ["--retention", "1ms", "--check-interval", "10ms"];

async fn prepare(api: &Api, messages: impl IntoIterator<Item = Message>) -> u64 {
    let transaction = Some(Transaction { producer_group: "p".into(), check_after_ms: 0 });
    let request = SendRequest { transaction, ..sending("t", messages) };
    api.try_send(request).await.unwrap().placements[0].number
}

async fn cancel(api: &Api, id: &str) {
    api.admin()
        .cancel_timer(CancelTimerRequest { id: id.into(), topic: "t".into() })
        .await
        .unwrap();
}

#[tokio::test]
async fn a_delay_longer_than_retention_survives_cleaning_and_a_cancelled_one_stays_cancelled() {
    let mut broker = small_segments(&BRIEF);
    let api = broker.api();
    subscribe(&api, "t", "g").await;
    let delay_ms = 10_000;
    let due_ms = now_ms() + delay_ms;
    api.send("t", [delayed(delay_ms, named("cancelled")), delayed(delay_ms, named("due"))]).await;
    api.send("t", [delayed(86_400_000, named("far"))]).await;
    cancel(&api, "cancelled").await;
    fill(&api, "t", 8, |message| delayed(1, message)).await;
    let (request, mut arrived) =
        (ReceiveRequest { wait_ms: 1000, ..receiving("t", "g") }, Vec::new());
    while arrived.len() < 8 * PER_MIB {
        let items = api.try_receive(&request).await.unwrap();
        if !items.is_empty() {
            api.ack(&items).await.unwrap();
        }
        arrived.extend(items);
    }
    await_space_back(&broker, 200_000).await;

    broker.restart();
    let api = broker.api();
    arrived.extend(api.drain(&request, 8 * PER_MIB + 1 - arrived.len()).await);
    arrived.retain(|item| item.body().len() < BODY_BYTES);
    assert!(bodies(&arrived) == ["due"] && arrived[0].stored_at_ms >= due_ms);
    assert_eq!(api.find("t", By::Id("far".into())).await[0].state(), State::TimerPending);
    cancel(&api, "far").await;
    let topic = api.topic("t").await;
    assert!(topic.pending_timers == 0 && topic.stored_bytes < 100, "{topic:?}");
}

#[tokio::test]
async fn an_open_transaction_survives_cleaning_and_a_forgotten_one_is_never_taken_for_committed() {
    let mut broker = small_segments(&BRIEF);
    let api = broker.api();
    subscribe(&api, "t", "g").await;
    let (open, rolled_back) =
        (prepare(&api, [named("open")]).await, prepare(&api, [named("undone")]).await);
    api.decide(rolled_back, Verdict::Rollback).await.unwrap();
    for number in 0..4 * PER_MIB {
        let verdict = [Verdict::Commit, Verdict::Rollback][number % 2];
        api.decide(prepare(&api, [large(number)]).await, verdict).await.unwrap();
    }
    finish_all(&api, "t", "g").await;
    await_space_back(&broker, 200_000).await;

    broker.restart();
    let api = broker.api();
    assert_refused(
        api.decide(rolled_back, Verdict::Commit).await,
        ErrorCode::NotFound,
        &["deleted"],
    );
    assert!(api.find("t", By::Id("undone".into())).await.is_empty());
    assert_eq!(api.find("t", By::Id("open".into())).await[0].state(), State::TransactionOpen);
    api.decide(open, Verdict::Commit).await.unwrap();
    assert_eq!(bodies(&api.drain(&receiving("t", "g"), 1).await), ["open"]);
}

#[tokio::test]
async fn retries_dead_letters_and_redriven_letters_stay_until_they_are_finished() {
    let mut broker = small_segments(&BRIEF);
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [named("redriven"), named("dead")]).await;
    api.reject(&api.take(&request, 2).await).await;
    api.dead_letters("g", 2).await;
    let letters =
        |ids: Vec<String>| DeadLettersRequest { group: "g".into(), all: ids.is_empty(), ids };
    api.admin().redrive(letters(vec!["redriven".into()])).await.unwrap();
    api.send("retried", [named("retried")]).await;
    api.nack(&api.take(&receiving("retried", "g"), 1).await, Some(1)).await;
    fill(&api, "busy", 4, |message| message).await;
    finish_all(&api, "busy", "other").await;
    await_space_back(&broker, 200_000).await;

    broker.restart();
    let api = broker.api();
    assert_eq!(api.topic("t").await.messages, 0);
    assert_eq!(bodies(&api.drain(&request, 1).await), ["redriven"]);
    assert_eq!(api.drain(&receiving("retried", "g"), 1).await[0].attempt, 2);
    assert_eq!(api.dead_letters("g", 1).await[0].id, "dead");
    api.admin().redrive(letters(Vec::new())).await.unwrap();
    api.drain(&request, 1).await;
    for topic in ["t", "%DLQ%g"] {
        eventually("it is empty", async || api.topic(topic).await.stored_bytes == 0).await;
    }
}
