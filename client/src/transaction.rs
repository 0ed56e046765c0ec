//! Half messages: stored at once, hidden until a decision, and asked about when none comes.
//!
//! The first decision is final and repeating it succeeds, so decisions are simply retried.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{self, Instant},
};
use tonic::Streaming;

use crate::{
    Client, Error, Message, Result,
    connection::{Backoff, Connection, Route},
    options::to_ms,
    proto,
};

const MAX_DECISIONS_PER_CALL: usize = 1024;
/// Decisions that come while this many calls are under way share the next one.
const MAX_DECIDE_CALLS: usize = 4;
const MAX_RUNNING_CHECKS: usize = 64;
/// A stream of checks that lasted this long was sound, even if no check came.
const SOUND_AFTER: Duration = Duration::from_secs(1);

/// What became of the local transaction that a message belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It succeeded: deliver the message.
    Commit,
    /// It failed: never deliver the message.
    Rollback,
    /// It is too soon to say: ask the checker later.
    Unknown,
}

/// How a transactional send ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// Names the transaction in decisions and checks.
    pub id: u64,
    /// The verdict. Unless it is unknown, the broker has made it durable.
    pub verdict: Verdict,
}

/// The broker's question about a transaction that has no decision.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The transaction's id.
    pub transaction: u64,
    /// 1 for the first check.
    pub count: u32,
    /// Where the message is bound.
    pub topic: String,
    /// The message's id.
    pub id: String,
    /// The message as it was sent.
    pub message: proto::Message,
}

impl Check {
    /// The message's body.
    pub fn body(&self) -> &Bytes {
        &self.message.body
    }
}

impl From<proto::Check> for Check {
    fn from(proto::Check { transaction, count, message }: proto::Check) -> Self {
        let proto::StoredMessage { topic, id, message, .. } = message.unwrap_or_default();
        Self { transaction, count, topic, id, message: message.unwrap_or_default() }
    }
}

impl Client {
    /// A producer of transactional messages. For as long as it lives, `checker` answers the
    /// broker's questions about any undecided transaction of `producer_group`, whichever process
    /// began it. A checker that panics has said [`Verdict::Unknown`].
    pub async fn transactions<C, F>(
        &self,
        producer_group: &str,
        checker: C,
    ) -> Result<TransactionProducer>
    where
        C: Fn(Check) -> F + Send + Sync + 'static,
        F: Future<Output = Verdict> + Send + 'static,
    {
        // Checks wait unread while checkers are slow, so they get a socket of their own.
        let (connection, group) = (self.0.connection.separate(), producer_group.to_owned());
        let checks = open_checks(&connection, &group).await?;
        let decider = self.0.decider.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            tokio::select! {
                () = connection.closed() => {}
                () = answer_checks(&connection, &group, checks, &decider, &checker) => {}
            }
        });
        Ok(TransactionProducer {
            client: self.clone(),
            half: half(producer_group),
            _task: Arc::new(task),
        })
    }

    /// Stores a half message and returns the id of its transaction. Nobody sees the message until
    /// it is committed.
    pub async fn prepare(
        &self,
        topic: &str,
        producer_group: &str,
        message: impl Into<Message>,
    ) -> Result<u64> {
        self.store_half(topic, &half(producer_group), message.into()).await
    }

    /// Delivers a prepared message.
    pub async fn commit(&self, transaction: u64) -> Result<()> {
        self.0.decider.decide(transaction, Verdict::Commit).await
    }

    /// Discards a prepared message.
    pub async fn rollback(&self, transaction: u64) -> Result<()> {
        self.0.decider.decide(transaction, Verdict::Rollback).await
    }

    async fn store_half(
        &self,
        topic: &str,
        half: &proto::Transaction,
        message: Message,
    ) -> Result<u64> {
        Ok(self.0.sender.submit(topic, Some(half), message).await?.await?.number)
    }
}

fn half(producer_group: &str) -> proto::Transaction {
    proto::Transaction { producer_group: producer_group.into(), check_after_ms: 0 }
}

/// See [`Client::transactions`]. Checks are answered until its last clone is dropped.
#[derive(Clone, Debug)]
pub struct TransactionProducer {
    client: Client,
    half: proto::Transaction,
    _task: Arc<JoinSet<()>>,
}

impl TransactionProducer {
    /// How long the broker waits for a decision before its first check. By default, its setting.
    #[must_use]
    pub fn check_after(mut self, wait: Duration) -> Self {
        self.half.check_after_ms = to_ms(wait);
        self
    }

    /// Stores a half message, runs `local` with the transaction's id, and sends its verdict.
    ///
    /// If the half message cannot be stored, `local` does not run. If the verdict cannot be sent,
    /// the call fails and a checker settles the transaction later.
    pub async fn send<F: Future<Output = Verdict>>(
        &self,
        topic: &str,
        message: impl Into<Message>,
        local: impl FnOnce(u64) -> F,
    ) -> Result<Transaction> {
        let id = self.client.store_half(topic, &self.half, message.into()).await?;
        let verdict = local(id).await;
        self.client.0.decider.decide(id, verdict).await?;
        Ok(Transaction { id, verdict })
    }
}

type Checks = (Streaming<proto::Check>, Route);

async fn open_checks(connection: &Connection, group: &str) -> Result<Checks> {
    let opened = connection.retry(Duration::ZERO, |route| async move {
        let request = proto::ChecksRequest { producer_group: group.into() };
        Ok((route.broker().checks(request).await?.into_inner(), route))
    });
    opened.await.map_err(|error| connection.unreachable(error))
}

async fn answer_checks<F: Future<Output = Verdict>>(
    connection: &Connection,
    group: &str,
    first: Checks,
    decider: &Decider,
    checker: &impl Fn(Check) -> F,
) {
    let answer = |check: proto::Check| async move {
        let transaction = check.transaction;
        let verdict = AssertUnwindSafe(async { checker(check.into()).await }).catch_unwind().await;
        if let Err(error) = decider.decide(transaction, verdict.unwrap_or(Verdict::Unknown)).await {
            tracing::warn!(transaction, %error, "the answer to a check did not count");
        }
    };
    let mut opened = Ok(first);
    let mut backoff = Backoff::default();
    loop {
        match opened {
            Ok((checks, route)) => {
                let (checks, since) =
                    (checks.take_until(connection.replaced(&route)), Instant::now());
                let checks = checks.inspect_ok(|_| backoff.reset());
                let checks = checks.take_while(|check| std::future::ready(check.is_ok()));
                let checks = checks.filter_map(|check| std::future::ready(check.ok()));
                checks.for_each_concurrent(MAX_RUNNING_CHECKS, answer).await;
                if since.elapsed() >= SOUND_AFTER {
                    backoff.reset();
                }
            }
            Err(error) => tracing::warn!(group, %error, "cannot listen for transaction checks"),
        }
        backoff.wait().await;
        opened = open_checks(connection, group).await;
    }
}

type Queued = (proto::Decision, oneshot::Sender<Result<()>>);

/// Joins overlapping decisions into one call.
#[derive(Clone, Debug)]
pub(crate) struct Decider {
    queue: mpsc::Sender<Queued>,
    timeout: Duration,
}

impl Decider {
    pub fn start(connection: Arc<Connection>) -> Self {
        let (queue, queued) = mpsc::channel(MAX_DECISIONS_PER_CALL);
        let timeout = connection.timeout;
        let calls = stream::unfold(queued, |mut queued| async {
            let mut decisions = vec![queued.recv().await?];
            // Lets the tasks that were woken together all add theirs.
            tokio::task::yield_now().await;
            let more = std::iter::from_fn(|| queued.try_recv().ok());
            decisions.extend(more.take(MAX_DECISIONS_PER_CALL - 1));
            Some((decisions, queued))
        });
        tokio::spawn(calls.for_each_concurrent(MAX_DECIDE_CALLS, move |decisions| {
            Self::call(connection.clone(), decisions)
        }));
        Self { queue, timeout }
    }

    async fn decide(&self, transaction: u64, verdict: Verdict) -> Result<()> {
        let verdict = match verdict {
            Verdict::Commit => proto::Verdict::Commit.into(),
            Verdict::Rollback => proto::Verdict::Rollback.into(),
            Verdict::Unknown => return Ok(()),
        };
        let (reply, answer) = oneshot::channel();
        let queued = (proto::Decision { transaction, verdict }, reply);
        // A call ends within the timeout, so only the wait for room needs one of its own.
        if let Err(mpsc::error::TrySendError::Full(queued)) = self.queue.try_send(queued) {
            let sent = time::timeout(self.timeout, self.queue.send(queued)).await;
            sent.map_err(|_| Error::no_answer())?.map_err(|_| Error::Closed)?;
        }
        answer.await.map_err(|_| Error::OutcomeUnknown("the client's runtime stopped".into()))?
    }

    async fn call(connection: Arc<Connection>, queued: Vec<Queued>) {
        let (decisions, replies): (Vec<_>, Vec<_>) = queued.into_iter().unzip();
        let response = connection.retry(Duration::ZERO, |route| {
            let mut broker = route.broker();
            let request = proto::DecideRequest { decisions: decisions.clone() };
            async move {
                let response = broker.decide(request).await?.into_inner();
                // Others may have counted, so the call as a whole is in doubt.
                let errors = response.refusals.iter().filter_map(|refusal| refusal.error.clone());
                let cut_short = errors.map(Error::from).find(Error::is_transient);
                cut_short.map_or(Ok(response), |error| Err(Error::OutcomeUnknown(error.cause())))
            }
        });
        let response = response.await;
        let mut results = vec![response.as_ref().map(drop).map_err(Error::clone); replies.len()];
        for refusal in response.map(|response| response.refusals).unwrap_or_default() {
            if let Some(result) = results.get_mut(refusal.index as usize) {
                *result = Err(refusal.error.unwrap_or_default().into());
            }
        }
        replies.into_iter().zip(results).for_each(|(reply, result)| _ = reply.send(result));
    }
}
