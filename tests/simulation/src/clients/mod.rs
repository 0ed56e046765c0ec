//! Clients, which call a broker as its front ends do, and tell the model all that they learn.
//!
//! Each attempt runs within the broker's process, so the model hears of an answer at the first
//! moment that any client could. What waits for the attempt, and retries, outlives that process.

mod consumers;
mod producers;

use std::time::Duration;

use apogee_broker::{
    engine::{Error, Result, access::Ends},
    node::{Caller, Gate},
};
use apogee_proto::v1::{self, ErrorCode};
pub use producers::produce;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::info;

use crate::{
    plan::ORDERS,
    scheduler::dice,
    world::{millis, world},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// Keeps to one node while that answers.
#[derive(Debug, Default)]
pub struct Client {
    host: usize,
}

impl Client {
    /// One attempt, for as long as it lasts. A broker that is gone is [`Error::Stopping`].
    async fn session<T, F>(
        &mut self,
        work: impl FnOnce(Gate, Caller) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let host = std::mem::replace(&mut self.host, dice().usize(..world().plan.nodes));
        let serving = world().hosts[host].serving().ok_or(Error::NoLeader("it is down".into()))?;
        let (gates, mut attempt) = (serving.gates.clone(), JoinSet::new());
        let signed_in = async move {
            gates.settle().await;
            let (gate, address) = (gates.now(), ([127, 0, 0, 1], 0).into());
            gate.check_leads()?;
            let caller = gate.sign_in(Ends { peer: address, local: address, tls: false }, None)?;
            tokio::select! {
                biased;
                result = work(gate, caller.clone()) => result,
                error = caller.ended() => Err(error),
            }
        };
        attempt.spawn_on(signed_in, &serving.runtime);
        let result = serving.gone.run_until_cancelled(attempt.join_next()).await;
        let result =
            result.flatten().and_then(|joined| joined.ok()).unwrap_or(Err(Error::Stopping));
        match &result {
            Err(Error::NotLeader { node, .. }) => self.host = *node as usize - 1,
            Err(error) => assert_ne!(error.code(), ErrorCode::Storage, "a read failed: {error}"),
            Ok(_) => self.host = host,
        }
        result
    }

    pub async fn call<T, F>(&mut self, work: impl FnOnce(Caller) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let attempt = self.session(|_, caller| work(caller));
        timeout(CALL_TIMEOUT, attempt).await.unwrap_or(Err(Error::Stopping))
    }

    /// Repeats a call until a broker has taken it or refused it for good.
    pub async fn insist<T, F>(
        &mut self,
        work: impl FnOnce(Caller) -> F + Clone + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        loop {
            match self.call(work.clone()).await {
                Err(error) if is_passing(&error) => rest().await,
                result => return result,
            }
        }
    }

    /// Whether the set counts the store that `node` has now.
    pub async fn is_member(&mut self, node: u64) -> bool {
        let set = self.call(async |caller: Caller| caller.cluster().await).await;
        set.is_ok_and(|set| set.nodes.iter().any(|it| it.node == node && it.up))
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::Unavailable | ErrorCode::NotLeader | ErrorCode::NoRoom)
}

async fn rest() {
    sleep(millis(20..200)).await;
}

/// Whether to misbehave, which no client does once the storm is over.
fn by_chance(chance: f64) -> bool {
    dice().f64() < chance && !world().is_calm()
}

/// Makes the topics and groups, in the storm like everything else.
pub async fn set_up() {
    let (plan, mut client) = (&world().plan, Client::default());
    let made = |result: Result<()>| match result {
        Ok(()) | Err(Error::AlreadyExists { .. }) => {}
        Err(error) => panic!("the set-up was refused: {error}"),
    };
    for topic in plan.topics() {
        let other = v1::TopicSettings { queues: plan.orders.queues, ..Default::default() };
        let settings = if topic == ORDERS { plan.orders } else { other };
        made(
            client
                .insist(move |it| async move { it.create_topic(topic, settings).await.map(drop) })
                .await,
        );
    }
    for reader in &plan.readers {
        let settings = v1::GroupSettings {
            order: reader.order().into(),
            lease_ms: Some(reader.lease.as_millis() as u64),
            max_attempts: Some(reader.max_attempts),
            backoff_ms: vec![10, 100],
        };
        made(
            client
                .insist(move |it| async move {
                    it.create_group(&reader.group, settings).await.map(drop)
                })
                .await,
        );
        let seek = v1::SeekRequest {
            group: reader.group.clone(),
            topic: reader.topic.into(),
            member: reader.member.clone(),
            to: Some(v1::Start { at: Some(v1::start::At::Earliest(true)) }),
            queue: None,
        };
        made(client.insist(|it| async move { it.move_group(&seek).await }).await);
    }
    info!("the topics and groups are made");
}

/// Starts every consumer, a checker of transactions, and a watcher of retention.
pub fn start_readers(tasks: &mut JoinSet<()>) {
    for (nth, reader) in world().plan.readers.iter().enumerate() {
        (0..reader.consumers).for_each(|_| _ = tasks.spawn(consumers::consume(nth)));
    }
    tasks.spawn(producers::answer_checks());
    tasks.spawn(async {
        let mut client = Client::default();
        loop {
            sleep(millis(200..1200)).await;
            let orders = client.call(async |it: Caller| it.topic(ORDERS).await).await;
            for queue in orders.iter().flat_map(|orders| &orders.queues) {
                world().model().check_deleted(queue);
            }
        }
    });
}
