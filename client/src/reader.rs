//! Following a topic without a group.
//!
//! The cursors always lie just past what has been buffered, so a new stream repeats and skips
//! nothing. The stream is read only when the buffer is empty, which leaves pacing to HTTP/2.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use apogee_proto::wire::{self, Incoming};
use futures_util::{
    Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};

use crate::{
    Client, Error, Filter, Received, Result, Start,
    connection::{Backoff, Connection, Route},
    proto,
};

impl Client {
    /// Follows `topic` and leaves nothing behind in the broker. Every reader gets every message.
    /// Await the builder to begin.
    pub fn read(&self, topic: &str) -> ReadBuilder {
        let request = proto::ReadRequest { topic: topic.into(), ..Default::default() };
        ReadBuilder { connection: self.0.connection.clone(), request }
    }
}

/// The settings of a [`Reader`].
#[derive(Clone, Debug)]
#[must_use = "await it to begin reading"]
pub struct ReadBuilder {
    connection: Arc<Connection>,
    request: proto::ReadRequest,
}

impl ReadBuilder {
    /// Which messages to read.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.request.filter = filter.0;
        self
    }

    /// Where to begin in each queue. By default, at the oldest message.
    pub fn start(mut self, start: Start) -> Self {
        self.request.start = Some(start.into());
        self
    }

    /// Reads only the queues named this way, each from its own offset.
    pub fn queue(mut self, queue: u32, offset: u64) -> Self {
        self.request.cursors.push(proto::Cursor { queue, offset });
        self.request.only_cursors = true;
        self
    }
}

impl IntoFuture for ReadBuilder {
    type Output = Result<Reader>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (connection, request) = (self.connection.separate(), self.request);
            let opened = connection.retry(Duration::ZERO, |route| open(route, request.clone()));
            let (first, stream) = opened.await.map_err(|error| connection.unreachable(error))?;
            let mut follower = Follower {
                topic: request.topic.as_str().into(),
                cursors: request.cursors.iter().map(|at| (at.queue, at.offset)).collect(),
                request: proto::ReadRequest { start: None, ..request },
                stream: Some(stream),
                connection: connection.clone(),
            };
            let buffer = follower.accept(first)?.into();
            let pages = stream::try_unfold(follower, |mut follower| async {
                Ok(Some((follower.next_page().await?, follower)))
            });
            let pages = pages.take_until(async move { connection.closed().await });
            Ok(Reader { buffer, pages: pages.fuse().boxed() })
        })
    }
}

type Responses = (Route, Incoming<proto::ReadResponse>);

async fn open(
    route: Route,
    request: proto::ReadRequest,
) -> Result<(proto::ReadResponse, Responses)> {
    let mut responses = route.open(wire::READ, stream::iter([request])).await?;
    Ok((responses.message().await?.ok_or_else(Error::stream_ended)?, (route, responses)))
}

struct Follower {
    connection: Arc<Connection>,
    topic: Arc<str>,
    request: proto::ReadRequest,
    cursors: BTreeMap<u32, u64>,
    stream: Option<Responses>,
}

impl Follower {
    async fn next_page(&mut self) -> Result<Vec<Received>> {
        let mut backoff = Backoff::default();
        loop {
            match self.next_response().await {
                Ok(response) => return self.accept(response),
                Err(error) if error.is_transient() => {
                    tracing::debug!(topic = &*self.topic, %error, "the reader's stream broke");
                    self.stream = None;
                    backoff.wait().await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn next_response(&mut self) -> Result<proto::ReadResponse> {
        if let Some((route, responses)) = &mut self.stream {
            let next = async { responses.message().await?.ok_or_else(Error::stream_ended) };
            return self.connection.on(route, next).await;
        }
        let cursors = self.cursors.iter().map(|(&queue, &offset)| proto::Cursor { queue, offset });
        let request = proto::ReadRequest { cursors: cursors.collect(), ..self.request.clone() };
        let route = self.connection.route().await;
        let (first, stream) = self.connection.on(&route, open(route.clone(), request)).await?;
        self.stream = Some(stream);
        Ok(first)
    }

    fn accept(&mut self, response: proto::ReadResponse) -> Result<Vec<Received>> {
        self.cursors.extend(response.cursors.iter().map(|at| (at.queue, at.offset)));
        Received::unpack(&self.topic, response.runs)
    }
}

/// A [`Stream`] of a topic's messages, in order within each queue.
///
/// It resumes where it was after a reconnection. An error, such as a deleted topic, is its last
/// item. It has a socket of its own, so leaving it unread holds up nothing else.
pub struct Reader {
    buffer: VecDeque<Received>,
    pages: BoxStream<'static, Result<Vec<Received>>>,
}

impl Reader {
    /// Waits for the next message. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Option<Result<Received>> {
        StreamExt::next(self).await
    }

    /// Waits for one message, then takes up to `max` of those that came with it. Cancelling the
    /// call loses nothing.
    pub async fn next_batch(&mut self, max: usize) -> Option<Result<Vec<Received>>> {
        let filled = poll_fn(|context| self.poll_fill(context)).await?;
        Some(filled.map(|()| match max.max(1) {
            max if max < self.buffer.len() => self.buffer.drain(..max).collect(),
            _ => std::mem::take(&mut self.buffer).into(),
        }))
    }

    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<()>>> {
        while self.buffer.is_empty() {
            match ready!(self.pages.poll_next_unpin(context)?) {
                Some(page) => self.buffer = page.into(),
                None => return Poll::Ready(None),
            }
        }
        Poll::Ready(Some(Ok(())))
    }
}

impl Stream for Reader {
    type Item = Result<Received>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let filled = ready!(self.poll_fill(context)?);
        Poll::Ready(filled.and_then(|()| self.buffer.pop_front()).map(Ok))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Reader").field("buffered", &self.buffer.len()).finish()
    }
}
