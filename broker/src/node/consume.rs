//! Consuming by acks: joining a group, and answering its deliveries on a stream or by receipt.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use apogee_proto::v1;

use super::{Consumer, Node, Pending, send::refusal};
use crate::engine::{
    Dispatcher, Error, Generation, Result,
    clock::Now,
    dispatcher::{Identity, LeaseId, Packing, Terms},
    filter::Filter,
    ledger::SubscriptionName,
    limits::{self, CLIENT_NAME_BYTES_MAX},
};

const PREFETCH_DEFAULT: u64 = 256;
const PREFETCH_MAX: u64 = 65_536;
const PREFETCH_BYTES_DEFAULT: u64 = 16 << 20;
const PREFETCH_BYTES_MAX: u64 = 256 << 20;
/// How long a receive goes on past its wait while the dispatcher is still looking.
const LOOKING_MAX: Duration = Duration::from_secs(1);

/// Names the delivery of one message, apart from any connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub generation: Generation,
    pub lease: LeaseId,
    pub queue: u32,
    pub offset: u64,
}

impl Receipt {
    /// The answer that gives its message the outcome of `like`.
    fn answer(self, like: v1::Answer) -> v1::Answer {
        v1::Answer { lease: self.lease.0, queue: self.queue, offset: self.offset, count: 1, ..like }
    }
}

impl Node {
    /// Joins a group for as long as the consumer lives. `address` is the peer's.
    pub async fn subscribe(&self, join: &v1::Join, address: String) -> Result<Consumer> {
        self.join(join, address, false, Packing::Paced).await
    }

    /// Leases up to `join.prefetch` messages beyond the call, waiting up to `wait_ms` for a first.
    pub async fn receive(
        &self,
        join: &v1::Join,
        address: String,
        wait_ms: u64,
    ) -> Result<(Generation, Vec<v1::Delivery>)> {
        self.receive_packed(join, address, wait_ms, Packing::Paced).await
    }

    /// As [`Self::receive`], for a consumer that works through a delivery as `packing` says.
    pub async fn receive_packed(
        &self,
        join: &v1::Join,
        address: String,
        wait_ms: u64,
        packing: Packing,
    ) -> Result<(Generation, Vec<v1::Delivery>)> {
        let deadline = tokio::time::Instant::now() + limits::check_wait(wait_ms)?;
        let consumer = self.join(join, address, true, packing).await?;
        let generation = consumer.dispatch.generation;
        loop {
            let given_up = async {
                if tokio::time::Instant::now() < deadline {
                    tokio::time::sleep_until(deadline).await;
                }
                tokio::time::timeout(LOOKING_MAX, consumer.quiet()).await
            };
            let offer = tokio::select! {
                biased;
                offer = self.unless_stopping(consumer.offer()) => offer?,
                _ = given_up => return Ok((generation, Vec::new())),
            };
            let deliveries = consumer.load(offer).await?;
            if !deliveries.is_empty() {
                return Ok((generation, deliveries));
            }
        }
    }

    /// Gives each receipt the outcome of `answer`. Fails if any is refused, once the rest are durable.
    pub async fn answer(&self, receipts: Vec<Receipt>, answer: v1::Answer) -> Result<()> {
        self.for_each_receipt(receipts, Some(answer), |dispatcher, receipt, now| {
            dispatcher
                .answer(&[receipt.answer(answer)], now)
                .pop()
                .map_or(Ok(()), |(_, error)| Err(error))
        })
        .await
    }

    /// Makes the leases of `receipts` last `lease_ms` from now, or with 0 the group's lease time.
    pub async fn renew(&self, mut receipts: Vec<Receipt>, lease_ms: u64) -> Result<()> {
        let duration = lease_time(lease_ms)?;
        receipts.dedup_by_key(|receipt| (receipt.generation, receipt.lease));
        self.for_each_receipt(receipts, None, |dispatcher, receipt, now| {
            dispatcher.renew(receipt.lease, duration.unwrap_or(dispatcher.policy().lease), now)
        })
        .await
    }

    async fn for_each_receipt(
        &self,
        receipts: Vec<Receipt>,
        answer: Option<v1::Answer>,
        apply: impl Fn(&mut Dispatcher, Receipt, Now) -> Result<()>,
    ) -> Result<()> {
        if receipts.is_empty() {
            return Err(Error::InvalidArgument(
                "there are no receipts; pass those that Receive returned".into(),
            ));
        }
        let mut generations = BTreeMap::<_, Vec<_>>::new();
        receipts
            .into_iter()
            .for_each(|receipt| generations.entry(receipt.generation).or_default().push(receipt));
        let mut outcome = Ok(());
        for (generation, receipts) in generations {
            let applied = async {
                let dispatch = self.dispatches.lock().open(&self.log, generation)?;
                dispatch.catch_up().await?;
                if let Some(answer) = answer {
                    let answers: Vec<_> = receipts.iter().map(|each| each.answer(answer)).collect();
                    dispatch.prepare_for(&answers).await?;
                }
                let each = |dispatcher: &mut Dispatcher, now| {
                    receipts
                        .iter()
                        .map(|&receipt| apply(dispatcher, receipt, now))
                        .reduce(Result::and)
                        .unwrap_or(Ok(()))
                };
                self.confirm(dispatch.with_logged(each)?).await?
            };
            outcome = outcome.and(applied.await);
        }
        outcome
    }

    async fn join(
        &self,
        join: &v1::Join,
        address: String,
        detached: bool,
        packing: Packing,
    ) -> Result<Consumer> {
        let name =
            SubscriptionName { group: &join.group, topic: &join.topic, member: &join.member };
        let filter = Filter::new(join.filter.as_ref())?;
        let lease = lease_time(join.lease_ms)?;
        limits::check_order(join.order)?;
        if join.client.len() > CLIENT_NAME_BYTES_MAX {
            return Err(Error::InvalidArgument(format!(
                "the client's name is over {CLIENT_NAME_BYTES_MAX} bytes; shorten it"
            )));
        }
        let mut terms = Terms {
            identity: Arc::new(Identity { client: join.client.clone(), address }),
            lease: Duration::ZERO,
            prefetch: limits::check_count(
                "the number of messages",
                join.prefetch.into(),
                PREFETCH_DEFAULT,
                PREFETCH_MAX,
            )?,
            prefetch_bytes: limits::check_count(
                "the number of bytes",
                join.prefetch_bytes,
                PREFETCH_BYTES_DEFAULT,
                PREFETCH_BYTES_MAX,
            )?,
            limit: limits::check_count("the limit", join.limit, u64::MAX, u64::MAX)?,
            detached,
            packing,
        };

        self.log_commits();
        let mut start = None;
        let consumer = loop {
            let mut registry = self.dispatches.lock();
            if name.member.is_empty() {
                self.pulling.lock().rosters.check_vacant(name.group, name.topic)?;
            }
            let known = self.log.sequence(|sequencer| {
                sequencer.check_subscription(name, join.order())?;
                Ok(sequencer
                    .ledger()
                    .find_subscription(name)
                    .map(|known| (known.generation(), known.filter().cloned())))
            });
            let subscribe = |cursors| {
                let source = filter.source().cloned();
                Ok::<_, Error>(
                    self.log
                        .sequence(|sequencer| {
                            sequencer.subscribe(name, join.order(), source, cursors)
                        })?
                        .split()
                        .0,
                )
            };
            let generation = match (known?.split().0, start.take()) {
                (Some((generation, source)), _) if source == join.filter => generation,
                (Some((generation, source)), _) => match Filter::new(source.as_ref())? {
                    current if current == filter => generation,
                    current => {
                        if let Some(dispatch) = registry.get(generation) {
                            let own = |caller: &Identity| {
                                !caller.client.is_empty() && *caller == *terms.identity
                            };
                            dispatch.forget_caller(own);
                        }
                        registry.vacate(&self.log, generation).map_err(|members| {
                            Error::FilterConflict {
                                group: join.group.clone(),
                                topic: join.topic.clone(),
                                current: current.to_string(),
                                asked: filter.to_string(),
                                members,
                            }
                        })?;
                        subscribe(Vec::new())?
                    }
                },
                (None, Some(cursors)) => subscribe(cursors)?,
                (None, None) => {
                    drop(registry);
                    start = Some(self.resolve_moves(&join.topic, join.start, None).await?);
                    continue;
                }
            };
            let dispatch = registry.open(&self.log, generation)?;
            terms.lease = lease
                .map_or_else(|| dispatch.with(|dispatcher, _| dispatcher.policy().lease), Ok)?;
            break Consumer::join(dispatch, terms)?;
        };
        consumer.dispatch.catch_up().await?;
        Ok(consumer)
    }
}

impl Consumer {
    pub fn joined(&self) -> Result<v1::Joined> {
        Ok(v1::Joined {
            generation: self.dispatch.generation.0,
            lease_ms: self.terms.lease.as_millis() as u64,
            order: self.dispatch.with(|dispatcher, _| dispatcher.policy().order)?.into(),
        })
    }

    /// Applies answers and renewals that came on this consumer's stream.
    pub async fn settle(&self, settle: &v1::Settle) -> Result<Pending<v1::Settled>> {
        let current = settle.generation == self.dispatch.generation.0;
        if current {
            self.dispatch.prepare_for(&settle.answers).await?;
        }
        self.dispatch.with_logged(|dispatcher, now| {
            let refused = match current {
                true => dispatcher.answer(&settle.answers, now),
                false => {
                    (0..settle.answers.len() as u32).map(|place| (place, Error::Moved)).collect()
                }
            };
            let refusals = refused.into_iter().map(refusal).collect();
            for &lease in settle.renew.iter().filter(|_| current) {
                // The client learns that a lease has ended when it answers.
                let _ = dispatcher.renew(LeaseId(lease), self.terms.lease, now);
            }
            v1::Settled { id: settle.id, refusals }
        })
    }
}

fn lease_time(lease_ms: u64) -> Result<Option<Duration>> {
    (lease_ms != 0).then(|| limits::check_lease(lease_ms)).transpose()
}
