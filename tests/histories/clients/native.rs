//! The Rust SDK, which finds the leader and repeats its requests by itself.

use std::time::{Duration, UNIX_EPOCH};

use apogee_client::{self as sdk, Check, Client, ErrorCode, Message, Sent, TransactionProducer};
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::{Producer, Receipt, Ruling, Scene, TIMEOUT, fetch_limit, intent};
use crate::{
    harness::DEADLINE,
    histories::history::{Draft, Event, Kind, Outcome, Place, Protocol, Reader},
    wire::Verdict,
};

const GROUP: Protocol = Protocol::Native;

pub struct Sender {
    client: Client,
    scene: Scene,
    _checker: TransactionProducer,
}

async fn connect(scene: &Scene, timeout: Duration) -> Client {
    loop {
        let builder = Client::builder(scene.grpc_addresses.join(",")).timeout(timeout);
        match builder.connect().await {
            Ok(client) => return client,
            Err(_) => tokio::time::sleep(super::RETRY_PAUSE).await,
        }
    }
}

fn message(draft: &Draft) -> Message {
    let message = Message::new(draft.body()).id(draft.id.to_string());
    match (draft.kind, draft.order_key()) {
        (Kind::Timer { due_ms }, _) => {
            message.deliver_at(UNIX_EPOCH + Duration::from_millis(due_ms))
        }
        (_, Some(key)) => message.order_key(key),
        _ => message,
    }
}

impl Sender {
    pub async fn new(scene: Scene) -> Self {
        let history = scene.history.clone();
        let checker = move |check: Check| {
            let id = check.id.parse().unwrap();
            history.record(Event::Deciding { id, verdict: intent(id) });
            let commits = intent(id) == Verdict::Commit;
            async move { if commits { sdk::Verdict::Commit } else { sdk::Verdict::Rollback } }
        };
        let checking = connect(&scene, DEADLINE).await;
        let _checker = checking.transactions(&scene.producer_group(), checker).await.unwrap();
        let client = connect(&scene, if scene.is_patient { DEADLINE } else { TIMEOUT }).await;
        Self { client, scene, _checker }
    }

    async fn try_send(&self, drafts: &[Draft]) -> Vec<sdk::Result<Receipt>> {
        let (client, topic) = (&self.client, self.scene.topic);
        let stored = |sent: Sent| Receipt { offset: sent.offset, transaction: String::new() };
        if drafts[0].kind == Kind::Half {
            let group = self.scene.producer_group();
            let halves = drafts.iter().map(|draft| client.prepare(topic, &group, message(draft)));
            let opened = |number: u64| Receipt { offset: None, transaction: number.to_string() };
            return join_all(halves).await.into_iter().map(|half| half.map(opened)).collect();
        }
        if drafts[0].id.is_multiple_of(2) {
            let batch: Vec<_> = drafts.iter().map(message).collect();
            return match client.send_batch(topic, batch).await {
                Ok(sent) => sent.iter().map(stored).map(Ok).collect(),
                Err(error) => vec![Err(error); drafts.len()],
            };
        }
        let mut pending = Vec::new();
        for draft in drafts {
            let submitted = client.submit(topic, message(draft)).await;
            pending.push(async move { submitted?.await.map(stored) });
            // Each leaves in a request of its own, while the earlier ones are unanswered.
            tokio::task::yield_now().await;
        }
        join_all(pending).await
    }
}

impl Producer for Sender {
    const PROTOCOL: Protocol = Protocol::Native;
    const BURST_MAX: usize = 4;

    async fn send(&mut self, drafts: &[Draft]) -> Vec<Outcome<Receipt>> {
        let outcome = |sent: sdk::Result<Receipt>| match sent {
            Ok(receipt) => Outcome::Ok(receipt),
            Err(error) if self.scene.is_patient => panic!("a patient send failed: {error}"),
            Err(error) if error.is_outcome_unknown() => Outcome::Unknown,
            Err(_) => Outcome::Failed,
        };
        self.try_send(drafts).await.into_iter().map(outcome).collect()
    }

    async fn decide(&mut self, transaction: &str, verdict: Verdict) -> Ruling {
        let transaction = transaction.parse().unwrap();
        let decided = match verdict {
            Verdict::Commit => self.client.commit(transaction).await,
            _ => self.client.rollback(transaction).await,
        };
        match decided.map_err(|error| error.code()) {
            Ok(()) => Ruling::Taken,
            Err(Some(ErrorCode::DecisionConflict)) => Ruling::Overruled,
            Err(_) => Ruling::Unknown,
        }
    }
}

/// A subscription may have prefetched a message at any time since it began. So only a later one
/// can show that an ack was undone, and this subscribes anew now and then.
pub async fn consume(scene: Scene, mut random: Rng) {
    let (client, history) = (connect(&scene, DEADLINE).await, &scene.history);
    loop {
        let (began, mut acks) = (history.now(), JoinSet::new());
        let subscribing = client.subscribe(scene.topic, &scene.group(GROUP));
        let prefetch = fetch_limit(&mut random);
        let mut subscription = subscribing.prefetch(prefetch).await.unwrap();
        for _ in 0..random.u32(1..5 * prefetch) {
            let delivery = subscription.next().await.unwrap().unwrap();
            let place = Place { queue: delivery.queue(), offset: delivery.offset() };
            history.read(Reader::Group(GROUP), began, place, &delivery.id(), delivery.body());
            if delivery.body().starts_with(Draft::POISON.as_bytes()) {
                delivery.reject().await.unwrap();
            } else if random.u8(..16) == 0 {
                delivery.nack().await.unwrap();
            } else {
                let began = history.record(Event::Acking { group: GROUP, place });
                let history = history.clone();
                acks.spawn(async move {
                    if delivery.ack_confirmed().await.is_ok() {
                        history.record(Event::Acked { group: GROUP, began, place });
                    }
                });
            }
        }
        acks.join_all().await;
        // It reports the acks that came too late, which are unconfirmed in the history too.
        subscription.close().await.ok();
    }
}
