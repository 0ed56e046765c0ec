//! Sending: callers encode into the outbox, and one stream at a time carries it to the broker.
//!
//! The transport takes a request only when it can write one, so whatever callers add meanwhile
//! joins a batch. No timer is involved, and a lone send leaves at once.

mod outbox;
mod receipt;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    future::poll_fn,
    hash::{BuildHasher, RandomState},
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, SystemTime},
};

use apogee_proto::wire;
use futures_util::Stream;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{self, Instant},
};

pub use self::receipt::{Pending, PendingBatch, Sent, SentBatch};
use self::{
    outbox::{Finished, Outbox, Target},
    receipt::{Completion, Stored, Watch},
};
use crate::{
    Batch, Error, Message, Result,
    connection::{Backoff, Connection, Route},
    proto,
};

/// The callers' side. Dropping it lets the stream end once the outbox is empty.
#[derive(Debug)]
pub(crate) struct Sender(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    connection: Arc<Connection>,
    state: Mutex<State>,
    /// Callers that found no room line up here, so that they keep their order.
    line: tokio::sync::Mutex<()>,
    /// Wakes the head of the line.
    room: Notify,
    /// Wakes the background task when it has a first request, or may end.
    work: Notify,
}

#[derive(Debug)]
struct State {
    outbox: Outbox,
    /// Counts streams. The transport may still poll one that was given up.
    stream: u64,
    writer: Option<Waker>,
    /// The background task has no stream, and waits for a request.
    idle: bool,
    /// Why the last stream failed, until a reply comes on a new one.
    failure: Option<Error>,
    in_line: usize,
    closed: bool,
}

impl Sender {
    pub fn start(connection: Arc<Connection>, limits: &proto::DescribeResponse) -> Self {
        // Two producers with one id would lose messages. `RandomState` is seeded by the system,
        // where `fastrand` would repeat itself for an application that seeds it.
        let random = || RandomState::new().hash_one(SystemTime::now());
        let outbox = Outbox::new(format!("{:016x}{:016x}", random(), random()), limits);
        let state = State {
            outbox,
            stream: 0,
            writer: None,
            idle: true,
            failure: None,
            in_line: 0,
            closed: false,
        };
        let shared = Arc::new(Shared {
            connection,
            state: Mutex::new(state),
            line: tokio::sync::Mutex::default(),
            room: Notify::new(),
            work: Notify::new(),
        });
        tokio::spawn(Driver(shared.clone()).run());
        Self(shared)
    }

    pub async fn submit(
        &self,
        topic: &str,
        transaction: Option<&proto::Transaction>,
        message: Message,
    ) -> Result<Pending> {
        let target = Target { topic, queue: message.queue, transaction };
        let push = |outbox: &mut Outbox| {
            let place = outbox.push(target, &message.fields, false)?;
            Ok(place.map(|(completion, index)| (completion.clone(), index)))
        };
        let (completion, index) = self.0.enqueue(push).await?;
        Ok(Pending { watch: Watch::new(completion), index, own_id: message.fields.id })
    }

    pub async fn submit_one_way(&self, topic: &str, message: Message) -> Result<()> {
        let target = Target { topic, queue: message.queue, transaction: None };
        self.0.enqueue(|outbox| Ok(outbox.push(target, &message.fields, true)?.map(drop))).await
    }

    pub async fn submit_batch(&self, topic: &str, batch: Batch) -> Result<PendingBatch> {
        let target = Target { topic, queue: batch.queue()?, transaction: None };
        let (count, encoded) = (batch.len(), batch.into_bytes());
        let completion = if count == 0 {
            let completion = Arc::new(Completion::default());
            completion.complete(Ok(Stored::default()));
            completion
        } else {
            self.0.enqueue(|outbox| outbox.push_batch(target, &encoded, count)).await?
        };
        Ok(PendingBatch { watch: Watch::new(completion), encoded })
    }

    pub async fn flush(&self) -> Result<()> {
        self.drain().await;
        self.0.state.lock().outbox.one_way_failure.take().map_or(Ok(()), Err)
    }

    pub async fn close(&self) {
        self.0.close();
        self.drain().await;
    }

    async fn drain(&self) {
        let newest = self.0.state.lock().outbox.newest();
        if let Some(mut watch) = newest.map(Watch::new) {
            poll_fn(|context| watch.poll(context).map(drop)).await;
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Shared {
    /// Calls `push` until it finds room.
    async fn enqueue<T>(&self, push: impl Fn(&mut Outbox) -> Result<Option<T>>) -> Result<T> {
        // A caller that always finds room must still let the transport run.
        tokio::task::consume_budget().await;
        match self.try_enqueue(false, &push)? {
            Some(pushed) => Ok(pushed),
            // Boxed to keep the future of every send small.
            None => Box::pin(self.enqueue_in_line(push)).await,
        }
    }

    async fn enqueue_in_line<T>(
        &self,
        push: impl Fn(&mut Outbox) -> Result<Option<T>>,
    ) -> Result<T> {
        struct InLine<'a>(&'a Mutex<State>);
        impl Drop for InLine<'_> {
            fn drop(&mut self) {
                self.0.lock().in_line -= 1;
            }
        }
        self.state.lock().in_line += 1;
        let _in_line = InLine(&self.state);
        let pushed = time::timeout(self.connection.timeout, async {
            let _head = self.line.lock().await;
            loop {
                let room = self.room.notified();
                if let Some(pushed) = self.try_enqueue(true, &push)? {
                    return Ok(pushed);
                }
                room.await;
            }
        });
        pushed.await.unwrap_or_else(|_| Err(Error::NotSent("the send buffer stayed full".into())))
    }

    fn try_enqueue<T>(
        &self,
        is_head: bool,
        push: &impl Fn(&mut Outbox) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.update(|state| match state {
            State { closed: true, .. } => Err(Error::Closed),
            State { in_line: 1.., .. } if !is_head => Ok(None),
            State { outbox, .. } => push(outbox),
        })
    }

    /// Changes the state, then wakes whoever has something to write.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let result = change(state);
        let writer = state.writer.take_if(|_| state.outbox.can_write());
        let has_work = state.idle && !state.outbox.is_empty();
        state.idle &= !has_work;
        drop(guard);
        if let Some(writer) = writer {
            writer.wake();
        }
        if has_work {
            self.work.notify_one();
        }
        result
    }

    fn close(&self) {
        self.state.lock().closed = true;
        self.room.notify_waiters();
        self.work.notify_one();
    }

    fn announce(&self, finished: impl IntoIterator<Item = Finished>) {
        finished.into_iter().for_each(Finished::announce);
        self.room.notify_waiters();
    }

    /// Ends the current stream, and gives up the oldest requests while `condition` holds.
    fn rewind(&self, error: &Error, condition: impl Fn(&Outbox) -> bool) {
        let cause = self.connection.explain(Some(error.clone())).cause();
        let (writer, finished) = self.update(|state| {
            state.stream += 1;
            if error.did_nothing_yet() {
                state.outbox.take_back();
            }
            state.outbox.rewind();
            (state.writer.take(), state.outbox.give_up(&cause, condition))
        });
        writer.into_iter().for_each(Waker::wake);
        self.announce(finished);
    }

    fn is_done(&self) -> bool {
        let state = self.state.lock();
        state.closed && state.outbox.is_empty()
    }
}

/// The background task. However it ends, nobody is left waiting.
struct Driver(Arc<Shared>);

impl Driver {
    async fn run(self) {
        let Shared { connection, state, work, .. } = &*self.0;
        let mut backoff = Backoff::default();
        let period =
            (connection.timeout / 16).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let mut ticks = time::interval_at(Instant::now() + period, period);
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        while !self.0.is_done() {
            if self.0.update(|state| {
                state.idle = state.outbox.is_empty();
                state.idle
            }) {
                work.notified().await;
                continue;
            }
            let mut route = None;
            let error = tokio::select! {
                Err(error) = self.stream(&mut route, &mut backoff) => error,
                () = self.watch_deadlines(&mut ticks) => Error::no_answer(),
            };
            tracing::debug!(%error, "the send stream ended");
            // What the broker will never take must not be repeated until the timeout.
            let (now, hopeless) = (Instant::now(), !error.is_transient());
            let shut_out = error.code() == Some(crate::ErrorCode::Unauthenticated);
            self.0.rewind(&error, |outbox| {
                shut_out
                    || outbox.is_overdue(now, connection.timeout)
                    || (hopeless && outbox.oldest_has_left())
            });
            if let Some(route) = route.filter(|_| !self.0.is_done()) {
                connection.lose(&route, &error);
            }
            state.lock().failure = Some(error);
        }
    }

    /// Runs one stream until it fails, and notes the `route` that it takes.
    async fn stream(&self, route: &mut Option<Route>, backoff: &mut Backoff) -> Result<Infallible> {
        let shared = &self.0;
        if shared.state.lock().failure.is_some() {
            backoff.wait().await;
        }
        let route = route.insert(shared.connection.route().await);
        shared.state.lock().outbox.set_limits(route.description());
        shared.connection.on(route, self.exchange(route, backoff)).await
    }

    async fn exchange(&self, route: &Route, backoff: &mut Backoff) -> Result<Infallible> {
        let shared = &self.0;
        let stream = shared.state.lock().stream;
        let requests = Requests { shared: shared.clone(), stream, busy: false, yielded: false };
        let mut replies = route.open(wire::SEND_STREAM, requests).await?;
        while let Some(reply) = replies.message().await? {
            let (finished, closed) = shared.update(|state| {
                state.failure = None;
                (state.outbox.reply(reply), state.closed)
            });
            shared.announce([finished?]);
            backoff.reset();
            if closed {
                shared.work.notify_one();
            }
        }
        Err(Error::stream_ended())
    }

    /// Gives up overdue requests. Returns when one of them is on the stream, which must then be
    /// replaced, or when there will never be another request.
    async fn watch_deadlines(&self, ticks: &mut time::Interval) {
        let shared = &self.0;
        while !shared.is_done() {
            futures_util::future::select(pin!(ticks.tick()), pin!(shared.work.notified())).await;
            let now = Instant::now();
            let is_overdue = |outbox: &Outbox| outbox.is_overdue(now, shared.connection.timeout);
            let (finished, is_stuck) = shared.update(|State { outbox, failure, .. }| {
                outbox.seal_all(now);
                if outbox.is_awaiting_reply() {
                    return (Vec::new(), is_overdue(outbox));
                }
                let failure = shared.connection.explain(failure.clone());
                (outbox.give_up(&failure.cause(), is_overdue), false)
            });
            shared.announce(finished);
            if is_stuck {
                return;
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.close();
        self.0.rewind(&Error::OutcomeUnknown("the client's runtime stopped".into()), |_| true);
    }
}

/// The request side of one stream.
struct Requests {
    shared: Arc<Shared>,
    stream: u64,
    /// The last request held several messages.
    busy: bool,
    yielded: bool,
}

impl Stream for Requests {
    type Item = proto::SendRequest;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let mut state = this.shared.state.lock();
        if state.stream != this.stream {
            return Poll::Ready(None);
        }
        if !state.outbox.can_write() {
            state.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        // Tokio runs a woken task next, which would give each of many callers a request of its
        // own. When calls overlap, go to the back of the run queue once, behind the others.
        let overlapping = this.busy || state.outbox.is_awaiting_reply();
        if overlapping && state.outbox.next_is_open() && !this.yielded {
            drop(state);
            this.yielded = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let written = state.outbox.write(Instant::now());
        Poll::Ready(written.map(|(request, count)| {
            (this.busy, this.yielded) = (count > 1, false);
            request
        }))
    }
}
