//! Push: a group's messages as a stream that renews its leases and reconnects by itself.

mod answers;
mod delivery;
mod driver;
mod gate;
mod pool;
mod state;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    Stream,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{delivery::Ticket, driver::Shared, state::State};
pub use self::{
    delivery::{Delivery, DeliveryBatch},
    pool::WorkerPool,
};
use crate::{Client, Error, Filter, Order, Result, Start, options::to_ms, proto};

const DEFAULT_PREFETCH: u32 = 1024;
const DEFAULT_MAX_AGE: Duration = Duration::from_secs(15 * 60);
/// How long the application may go from message to message before acks get a turn on its thread.
const TURN: Duration = Duration::from_millis(1);

impl Client {
    /// Joins `group` on `topic`, creating either if need be. Await the builder to subscribe.
    pub fn subscribe(&self, topic: &str, group: &str) -> SubscribeBuilder {
        let (topic, group, client) = (topic.into(), group.into(), self.0.connection.name.clone());
        SubscribeBuilder {
            client: self.clone(),
            join: proto::Join { topic, group, client, ..Default::default() },
            max_age: DEFAULT_MAX_AGE,
            limit: None,
        }
    }
}

/// The settings of a [`Subscription`].
#[derive(Clone, Debug)]
#[must_use = "await it to subscribe"]
pub struct SubscribeBuilder {
    client: Client,
    join: proto::Join,
    max_age: Duration,
    limit: Option<u64>,
}

impl SubscribeBuilder {
    /// Which messages the group wants. All its members must agree.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.join.filter = filter.0;
        self
    }

    /// Where to begin if the group has never read this topic. By default, at the oldest message.
    pub fn start(mut self, start: Start) -> Self {
        self.join.start = Some(start.into());
        self
    }

    /// The order of a new group, [`Order::Key`] by default. An existing group must already have it.
    pub fn order(mut self, order: Order) -> Self {
        self.join.order = order.into();
        self
    }

    /// Broadcast: each name has its own progress in the broker, and so gets every message.
    pub fn member(mut self, name: impl Into<String>) -> Self {
        self.join.member = name.into();
        self
    }

    /// The most messages that may be unanswered, buffered ones included. 1,024 by default.
    pub fn prefetch(mut self, messages: u32) -> Self {
        self.join.prefetch = messages;
        self
    }

    /// The same in bytes. 16 MiB by default.
    pub fn prefetch_bytes(mut self, bytes: u64) -> Self {
        self.join.prefetch_bytes = bytes;
        self
    }

    /// How long messages stay with this consumer if it freezes. By default, the group's setting.
    /// Leases are renewed in the background, so this does not limit a handler.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.join.lease_ms = to_ms(lease);
        self
    }

    /// How long the application may hold a message before it is nacked, or leave the subscription
    /// unpolled before the buffer goes back to the group. 15 minutes by default.
    pub fn max_age(mut self, max_age: Duration) -> Self {
        self.max_age = max_age;
        self
    }

    /// Ends the stream after this many deliveries, and asks the broker for no more than that.
    pub fn limit(mut self, deliveries: u64) -> Self {
        self.limit = Some(deliveries);
        self
    }
}

impl IntoFuture for SubscribeBuilder {
    type Output = Result<Subscription>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, mut join, max_age, limit } = self;
        Box::pin(async move {
            let connection = client.0.connection.clone();
            if connection.is_closed() {
                return Err(Error::Closed);
            }
            let chose_prefetch = join.prefetch != 0;
            if !chose_prefetch {
                join.prefetch = DEFAULT_PREFETCH;
            }
            let topic = join.topic.as_str().into();
            let shared = Shared::start(connection, topic, State::new(join, max_age, limit));
            client.0.subscriptions.add(&shared);
            let subscription =
                Subscription { shared, max_age, chose_prefetch, turn_began: None, failed: false };
            subscription.shared.joined().await?;
            Ok(subscription)
        })
    }
}

/// A member of a group, and a [`Stream`] of its deliveries.
///
/// A message with an order key is handed out only after the previous one of its key is acked. The
/// subscription outlasts broker restarts and seeks. An error, such as a deleted topic, is its last
/// item. Once it is dropped, it leaves the group when its last delivery is answered.
pub struct Subscription {
    shared: Arc<Shared>,
    max_age: Duration,
    chose_prefetch: bool,
    turn_began: Option<Instant>,
    failed: bool,
}

impl Subscription {
    /// Waits for the next message. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Option<Result<Delivery>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Waits for one message, then takes up to `max` of those that are there. Several batches may
    /// be out at once. Cancelling the call loses nothing.
    pub async fn next_batch(&mut self, max: usize) -> Option<Result<DeliveryBatch>> {
        let taken = poll_fn(|context| self.poll(context, |state, now| state.take_batch(max, now)));
        Some(taken.await?.map(|(messages, ticket)| DeliveryBatch { messages, ticket }))
    }

    /// Waits until every answer so far is durable. Fails if an ack since the last flush did not
    /// count, unless a seek had moved the group away from its message.
    pub async fn flush(&self) -> Result<()> {
        self.shared.flush().await
    }

    /// Flushes, and hands back every unanswered message without counting an attempt.
    pub async fn close(self) -> Result<()> {
        self.shared.close().await
    }

    fn poll<T>(
        &mut self,
        context: &Context<'_>,
        take: impl FnOnce(&mut State, Instant) -> Poll<Option<(T, u64)>>,
    ) -> Poll<Option<Result<(T, Ticket)>>> {
        let now = Instant::now();
        let began = self.turn_began.take().unwrap_or(now);
        if now - began > TURN {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.shared.poll_take(context, |state| take(state, now)).map(|taken| match taken {
            Some((messages, hold)) => {
                self.turn_began = Some(began);
                Some(Ok((messages, Ticket::new(&self.shared, hold))))
            }
            None if std::mem::replace(&mut self.failed, true) => None,
            None => self.shared.failure().map(Err),
        })
    }
}

impl Stream for Subscription {
    type Item = Result<Delivery>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut()
            .poll(context, State::take)
            .map_ok(|(message, ticket)| Delivery { message, ticket })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.update(State::abandon);
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Subscription").finish_non_exhaustive()
    }
}

/// A client's subscriptions, so that closing it can wait for their acks.
#[derive(Debug, Default)]
pub(crate) struct Subscriptions(Mutex<Vec<Weak<Shared>>>);

impl Subscriptions {
    fn add(&self, shared: &Arc<Shared>) {
        let mut all = self.0.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(shared));
    }

    pub async fn close(&self) {
        let all: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        join_all(all.iter().map(|shared| shared.close())).await;
    }
}
