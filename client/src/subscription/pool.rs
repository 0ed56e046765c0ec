//! A fixed number of tasks that each take a message, run the handler and answer.
//!
//! The pool needs no order of its own: the gate lets out one message of a key at a time.

use std::{
    fmt::{self, Debug},
    future::poll_fn,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{self, Instant},
};

use super::{Subscription, delivery::Ticket, driver::Shared, state::State};
use crate::{Received, Result, proto::Outcome};

/// Enough that a worker finds a message of a free key while acks and deliveries are under way.
const PREFETCH_PER_WORKER: usize = 4;
/// The broker's limit on prefetch, so more workers could never all be busy.
const MAX_WORKERS: usize = 65_536;

/// See [`Subscription::run`]. Await it to run the pool.
#[must_use = "the pool runs only when it is awaited"]
pub struct WorkerPool<'a, H> {
    subscription: Subscription,
    concurrency: usize,
    handler: H,
    stop: BoxFuture<'a, ()>,
}

impl Subscription {
    /// Runs `handler` on up to `concurrency` messages at once, but never on two of one key.
    ///
    /// `Ok` acks. `Err` or a panic nacks, as does reaching `max_age`, which cancels the handler.
    /// Unless a prefetch was chosen, it is raised to four times `concurrency`. The pool ends with
    /// the subscription, or as [`WorkerPool::until`] says.
    pub fn run<H, F, E>(self, concurrency: usize, handler: H) -> WorkerPool<'static, H>
    where
        H: Fn(Received) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Debug + 'static,
    {
        let concurrency = concurrency.clamp(1, MAX_WORKERS);
        WorkerPool {
            subscription: self,
            concurrency,
            handler,
            stop: std::future::pending().boxed(),
        }
    }
}

impl<H> WorkerPool<'_, H> {
    /// Stops gracefully when `signal` finishes: running handlers end and are answered, and what is
    /// buffered goes back to the group. Dropping the pool cancels and nacks them instead.
    pub fn until<'a>(self, signal: impl Future + Send + 'a) -> WorkerPool<'a, H> {
        let Self { subscription, concurrency, handler, .. } = self;
        WorkerPool { subscription, concurrency, handler, stop: signal.map(drop).boxed() }
    }
}

impl<'a, H, F, E> IntoFuture for WorkerPool<'a, H>
where
    H: Fn(Received) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: Debug + 'static,
{
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'a, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { subscription, concurrency, handler, stop } = self;
        Box::pin(async move {
            let shared = subscription.shared.clone();
            let prefetch = (concurrency * PREFETCH_PER_WORKER).min(MAX_WORKERS) as u32;
            shared.update(|state| {
                state.start_pool((!subscription.chose_prefetch).then_some(prefetch))
            });
            let max_age = subscription.max_age;
            let crew =
                Arc::new(Crew { shared: shared.clone(), handler, max_age, line: Mutex::new(()) });
            let mut workers: JoinSet<()> = (0..concurrency).map(|_| crew.clone().work()).collect();
            tokio::select! {
                () = stop => shared.update(State::stop),
                _ = workers.join_next() => {}
            }
            while workers.join_next().await.is_some() {}
            // Lost acks were logged as they happened, and their messages were handled again.
            shared.update(|state| state.ack_failure = None);
            let closed = subscription.close().await;
            shared.failure().map_or(closed, Err)
        })
    }
}

impl<H> Debug for WorkerPool<'_, H> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = formatter.debug_struct("WorkerPool");
        pool.field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}

struct Crew<H> {
    shared: Arc<Shared>,
    handler: H,
    max_age: Duration,
    /// Idle workers line up here, since the subscription wakes only one taker.
    line: Mutex<()>,
}

impl<H, F, E> Crew<H>
where
    H: Fn(Received) -> F,
    F: Future<Output = Result<(), E>>,
    E: Debug,
{
    async fn work(self: Arc<Self>) {
        while let Some((message, hold)) = self.take().await {
            let mut ticket = Ticket::new(&self.shared, hold);
            let (queue, offset) = (message.queue(), message.offset());
            let handled = AssertUnwindSafe(async { (self.handler)(message).await }).catch_unwind();
            let failure = match time::timeout(self.max_age, handled).await {
                Ok(Ok(Ok(()))) => None,
                Ok(Ok(Err(error))) => Some(format!("{error:?}")),
                Ok(Err(_)) => Some("it panicked".into()),
                Err(_) => Some("it reached max_age".into()),
            };
            if let Some(cause) = &failure {
                tracing::warn!(queue, offset, cause, "a handler failed");
            }
            _ = ticket.answer(if failure.is_none() { Outcome::Ack } else { Outcome::Nack });
            tokio::task::consume_budget().await;
        }
    }

    async fn take(&self) -> Option<(Received, u64)> {
        let take = |state: &mut State| state.take(Instant::now());
        if let Poll::Ready(taken) = self.shared.update(take) {
            return taken;
        }
        let _head = self.line.lock().await;
        poll_fn(|context| self.shared.poll_take(context, take)).await
    }
}
