//! The task that owns a subscription's stream, so that acks and renewals flow while the application
//! is busy. It reads whatever arrives: the broker's credit is what bounds the buffer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use apogee_proto::wire;
use futures_util::Stream;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{self, Instant},
};

use super::state::{State, Step};
use crate::{
    Error, ErrorCode, Received, Result,
    connection::{Backoff, Connection, Route},
    proto::{self, subscribe_request, subscribe_response::Kind},
};

/// How long `close` waits for the broker to take back the buffer, once every ack is confirmed.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// The state, and the tasks that wait on it.
#[derive(Debug)]
pub(super) struct Shared {
    pub connection: Arc<Connection>,
    topic: Arc<str>,
    locked: Mutex<Locked>,
    changed: Notify,
    ended: Notify,
}

#[derive(Debug)]
struct Locked {
    state: State,
    /// Waits for a message.
    taker: Option<Waker>,
    /// Waits for something to write, with the number of its stream.
    writer: Option<(u64, Waker)>,
    /// Why the last stream failed.
    failure: Option<Error>,
}

impl Shared {
    pub fn start(connection: Arc<Connection>, topic: Arc<str>, state: State) -> Arc<Self> {
        let locked = Mutex::new(Locked { state, taker: None, writer: None, failure: None });
        let (changed, ended) = (Notify::new(), Notify::new());
        let shared = Arc::new(Self { connection, topic, locked, changed, ended });
        tokio::spawn(Driver(shared.clone()).run());
        shared
    }

    /// Changes the state, then wakes whoever can now go on.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.update_locked(|locked| change(&mut locked.state))
    }

    fn update_locked<T>(&self, change: impl FnOnce(&mut Locked) -> T) -> T {
        let mut locked = self.locked.lock();
        let result = change(&mut locked);
        let Locked { state, taker, writer, .. } = &mut *locked;
        let taker = taker.take_if(|_| state.can_take());
        let writer = writer.take_if(|(stream, _)| state.can_write() || *stream != state.stream);
        let changed = std::mem::take(&mut state.changed);
        drop(locked);
        taker.into_iter().chain(writer.map(|(_, waker)| waker)).for_each(Waker::wake);
        if changed {
            self.changed.notify_waiters();
        }
        result
    }

    /// Tries to take messages. Only the latest caller to be left waiting is woken.
    pub fn poll_take<T>(
        &self,
        context: &Context<'_>,
        take: impl FnOnce(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        self.update_locked(|locked| {
            let taken = take(&mut locked.state);
            if taken.is_pending() {
                locked.taker = Some(context.waker().clone());
            }
            taken
        })
    }

    async fn wait_for<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = self.update(&mut check) {
                return found;
            }
            changed.await;
        }
    }

    /// Gives `answer` the client's timeout.
    pub async fn in_time<T>(&self, answer: impl Future<Output = Result<T>>) -> Result<T> {
        time::timeout(self.connection.timeout, answer).await.unwrap_or_else(|_| {
            // An answer may have gone out on an earlier stream than the one that failed last.
            let failure = self.locked.lock().failure.clone();
            Err(Error::OutcomeUnknown(self.connection.explain(failure).cause()))
        })
    }

    /// Waits until the broker has accepted the first stream.
    pub async fn joined(&self) -> Result<()> {
        let joined = self.wait_for(|state| match state.generation {
            Some(_) => Some(Ok(())),
            None => state.ended.clone().map(Err),
        });
        self.in_time(joined).await.map_err(|error| self.connection.unreachable(error))
    }

    pub async fn flush(&self) -> Result<()> {
        let serial = self.update(|state| state.answers.last_serial());
        self.in_time(self.wait_for(|state| {
            let finished = state.answers.is_finished_through(serial);
            finished.then(|| state.ack_failure.take().map_or(Ok(()), Err))
        }))
        .await
    }

    pub async fn close(&self) -> Result<()> {
        self.update(State::close);
        let flushed = self.flush().await;
        let left = self.wait_for(|state| (!state.is_joined()).then_some(()));
        _ = time::timeout(LEAVE_TIMEOUT, left).await;
        self.end(Error::Closed);
        flushed
    }

    fn end(&self, reason: Error) {
        self.update(|state| state.end(reason));
        self.ended.notify_one();
    }

    /// Why the subscription ended, unless it was closed.
    pub fn failure(&self) -> Option<Error> {
        self.locked.lock().state.ended.clone().filter(|reason| *reason != Error::Closed)
    }
}

/// The background task. However it ends, nobody is left waiting.
struct Driver(Arc<Shared>);

impl Driver {
    async fn run(self) {
        tokio::select! {
            biased;
            () = self.0.ended.notified() => {}
            () = self.0.connection.closed() => {}
            reason = self.stay_subscribed() => self.0.end(reason),
        }
    }

    async fn stay_subscribed(&self) -> Error {
        let shared = &self.0;
        let mut backoff = Backoff::default();
        let mut closing_since = None;
        loop {
            // The join is made last, as it carries the answers that were given meanwhile.
            let route =
                match time::timeout(shared.connection.timeout, shared.connection.route()).await {
                    Ok(route) => route,
                    Err(_) => shared.connection.latest_route(),
                };
            let Step::Join(join) = shared.wait_for(State::next_step).await else { break };
            let result = self.stream(&route, *join, &mut backoff);
            let result = shared.connection.on(&route, result).await;
            let is_moved = result.as_ref().is_err_and(|e| e.code() == Some(ErrorCode::Moved));
            let closing = shared.update(|state| {
                state.disconnected();
                if is_moved {
                    state.moved(state.stream);
                }
                state.closing
            });
            let Err(error) = result else { continue };
            if error.is_transient() {
                tracing::debug!(topic = &*shared.topic, %error, "the subscription's stream broke");
                shared.locked.lock().failure = Some(error);
            } else if !is_moved {
                return error;
            }
            let timeout = shared.connection.timeout;
            if closing && closing_since.get_or_insert_with(Instant::now).elapsed() >= timeout {
                break;
            }
            backoff.wait().await;
        }
        Error::Closed
    }

    /// Runs one stream. It succeeds if the stream ended because this side left.
    async fn stream(&self, route: &Route, join: proto::Join, backoff: &mut Backoff) -> Result<()> {
        let shared = &self.0;
        let stream = shared.update(|state| state.stream);
        let requests =
            Requests { shared: shared.clone(), stream, join: Some(join), yielded: false };
        let mut responses =
            route.open::<_, proto::SubscribeResponse>(wire::SUBSCRIBE, requests).await?;
        let mut ticks: Option<time::Interval> = None;
        loop {
            let response = tokio::select! {
                biased;
                Some(_) = async { Some(ticks.as_mut()?.tick().await) } => {
                    shared.update(|state| state.tick(Instant::now()));
                    continue;
                }
                response = responses.message() => response?,
            };
            let Some(response) = response else {
                let left = shared.update(|state| state.is_leaving() && state.is_joined());
                return if left { Ok(()) } else { Err(Error::stream_ended()) };
            };
            match response.kind {
                Some(Kind::Joined(joined)) => {
                    let period = shared.update_locked(|locked| {
                        locked.failure = None;
                        locked.state.joined(joined, Instant::now())
                    });
                    let ticks = ticks.insert(time::interval_at(Instant::now() + period, period));
                    ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
                    backoff.reset();
                }
                Some(Kind::Delivery(delivery)) => {
                    let messages = Received::unpack(&shared.topic, delivery.runs)?;
                    shared.update(|state| state.deliver(delivery.lease, messages, Instant::now()));
                }
                Some(Kind::Settled(settled)) => shared.update(|state| state.settled(settled))?,
                None => {}
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.end(Error::Closed);
    }
}

/// The request side of one stream. Answers gather until the transport asks for them.
struct Requests {
    shared: Arc<Shared>,
    stream: u64,
    join: Option<proto::Join>,
    yielded: bool,
}

impl Stream for Requests {
    type Item = proto::SubscribeRequest;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let request = |kind| proto::SubscribeRequest { kind: Some(kind) };
        if let Some(join) = this.join.take() {
            return Poll::Ready(Some(request(subscribe_request::Kind::Join(join))));
        }
        let mut locked = this.shared.locked.lock();
        if locked.state.stream != this.stream {
            return Poll::Ready(None);
        }
        if !locked.state.can_write() {
            locked.writer = Some((this.stream, context.waker().clone()));
            return Poll::Pending;
        }
        // Go to the back of the run queue once, so that tasks about to answer share this request.
        this.yielded = !this.yielded;
        if this.yielded {
            drop(locked);
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(locked.state.write().map(subscribe_request::Kind::Settle).map(request))
    }
}
