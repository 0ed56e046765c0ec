//! gRPC's framing: each message follows a flag byte and its length, and trailers end a response.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use apogee_proto::rocketmq::{Code, HeartbeatResponse, Status};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream::BoxStream};
use hyper::{
    HeaderMap, Response,
    body::{Body, Frame},
    header::{CONTENT_TYPE, HeaderName, HeaderValue},
};
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

use super::status::{Answer, Refusal};
use crate::engine::Error;

const PREFIX_BYTES: usize = 5;
const OTHER_BYTES_MAX: usize = 256 << 10;
const OTHERS_BYTES_MAX: usize = 64 << 20;
/// How long a request may take to arrive. The SDKs give up after 3 s.
const ARRIVAL_MAX: Duration = Duration::from_secs(30);
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// Bounds one kind of request.
#[derive(Clone, Debug)]
pub struct Budget {
    each_bytes_max: usize,
    /// For all that are partly read.
    left: Option<Arc<Semaphore>>,
}

impl Budget {
    /// The port bounds them together, with the sends of every other service.
    pub fn for_sends(each_bytes_max: usize) -> Self {
        Self { each_bytes_max, left: None }
    }

    /// These are read even from strangers, who must not take the room of sends. Those that come in
    /// one piece take nothing from it, so acks flow whatever else has stalled.
    pub fn for_others() -> Self {
        Self {
            each_bytes_max: OTHER_BYTES_MAX,
            left: Some(Semaphore::new(OTHERS_BYTES_MAX).into()),
        }
    }
}

/// The messages of a request. One that is partly read counts against a budget.
#[derive(Debug)]
pub struct Frames {
    body: tonic::body::Body,
    /// What has arrived and is not yet part of a message.
    unread: Bytes,
    /// The start of a message that comes in pieces.
    partial: BytesMut,
    /// By when the awaited message must be whole. A stream may be silent between messages.
    deadline: Option<Instant>,
    budget: Budget,
    charged: Option<OwnedSemaphorePermit>,
}

impl Frames {
    pub fn new(body: tonic::body::Body, budget: Budget) -> Self {
        let (unread, partial) = Default::default();
        Self { body, unread, partial, deadline: None, budget, charged: None }
    }

    /// The message of a unary call.
    pub async fn only(mut self) -> Answer<Bytes> {
        self.deadline = Some(Instant::now() + ARRIVAL_MAX);
        self.next().await?.ok_or_else(|| unreadable("it is empty"))
    }

    /// The next message, or `None` once the client has ended the request. Safe to cancel.
    pub async fn next(&mut self) -> Answer<Option<Bytes>> {
        loop {
            if let Some(message) = self.take_message()? {
                (self.deadline, self.charged) = (None, None);
                return Ok(Some(message));
            }
            if !self.partial.is_empty() {
                self.deadline.get_or_insert_with(|| Instant::now() + ARRIVAL_MAX);
                self.charge(self.partial.len())?;
            }
            let frame = poll_fn(|context| Pin::new(&mut self.body).poll_frame(context));
            let frame = match self.deadline {
                Some(deadline) => timeout_at(deadline, frame).await.map_err(|_| too_slow())?,
                None => frame.await,
            };
            match frame {
                Some(frame) => self.unread = frame.map_err(broken)?.into_data().unwrap_or_default(),
                None if self.partial.is_empty() => return Ok(None),
                None => return Err(unreadable("it is cut short")),
            }
        }
    }

    /// Raises what it has taken from the budget to `bytes`.
    fn charge(&mut self, bytes: usize) -> Answer<()> {
        let taken = self.charged.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if let Some(left) = self.budget.left.clone().filter(|_| bytes > taken) {
            let more = left.try_acquire_many_owned((bytes - taken) as u32);
            let mut more = more.map_err(|_| Error::Overloaded)?;
            self.charged.take().into_iter().for_each(|earlier| more.merge(earlier));
            self.charged = Some(more);
        }
        Ok(())
    }

    /// A message that came in one piece is not copied.
    fn take_message(&mut self) -> Answer<Option<Bytes>> {
        let mut size = self.framed_size(&self.unread).filter(|_| self.partial.is_empty());
        if let Some(Ok(size)) = size
            && size <= self.unread.len()
        {
            return Ok(Some(self.unread.split_to(size).slice(PREFIX_BYTES..)));
        }
        while !self.unread.is_empty() {
            let wanted = self.framed_size(&self.partial).unwrap_or(Ok(PREFIX_BYTES))?;
            self.partial.reserve(if self.budget.left.is_none() {
                wanted - self.partial.len()
            } else {
                0
            });
            let piece = (wanted - self.partial.len()).min(self.unread.len());
            self.partial.put(self.unread.split_to(piece));
            size = self.framed_size(&self.partial);
            if size.transpose()? == Some(self.partial.len()) {
                return Ok(Some(std::mem::take(&mut self.partial).freeze().slice(PREFIX_BYTES..)));
            }
        }
        Ok(None)
    }

    /// The size of the message that `bytes` begin, with its prefix, once that has arrived.
    fn framed_size(&self, bytes: &[u8]) -> Option<Answer<usize>> {
        let (mut prefix, bytes_max) = (bytes.get(..PREFIX_BYTES)?, self.budget.each_bytes_max);
        Some(match (prefix.get_u8(), prefix.get_u32() as usize) {
            (0, size) if size <= bytes_max => Ok(PREFIX_BYTES + size),
            (0, size) => Err(Refusal::new(
                Code::PayloadTooLarge,
                format!("the request is {size} bytes and may be {bytes_max}; split it"),
            )),
            _ => Err(Refusal::new(Code::Unsupported, "turn off gRPC's compression of requests")),
        })
    }
}

fn broken(status: tonic::Status) -> Refusal {
    match apogee_proto::v1::Error::from_status(&status) {
        // The only error of the broker's own that a body can end with.
        Some(_) => Error::Overloaded.into(),
        None => unreadable(status),
    }
}

fn too_slow() -> Refusal {
    let cause = format!("the request did not arrive within {ARRIVAL_MAX:?}; send it again");
    Refusal::new(Code::RequestTimeout, cause)
}

pub fn decode<T: Message + Default>(bytes: Bytes) -> Answer<T> {
    T::decode(bytes).map_err(unreadable)
}

pub fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::bad(format!("the request cannot be read ({cause}); encode it as apache.rocketmq.v2"))
}

/// Appends `message` with its prefix.
pub fn put(out: &mut Vec<u8>, message: &impl Message) {
    let size = message.encoded_len();
    out.reserve(PREFIX_BYTES + size);
    out.put_u8(0);
    out.put_u32(size as u32);
    message.encode_raw(out);
}

pub fn frame(message: &impl Message) -> Bytes {
    let mut out = Vec::new();
    put(&mut out, message);
    out.into()
}

/// The body of a response: framed messages, and then gRPC's OK.
pub struct Reply {
    first: Option<Bytes>,
    rest: Option<BoxStream<'static, Bytes>>,
    ended: bool,
}

impl Reply {
    pub fn of(message: &impl Message) -> Self {
        Self { first: Some(frame(message)), rest: None, ended: false }
    }

    /// Every response has its status in the same field, so this suits any call.
    pub fn status(status: Status) -> Self {
        Self::of(&HeartbeatResponse { status: Some(status) })
    }

    pub fn stream(frames: impl Stream<Item = Bytes> + Send + 'static) -> Self {
        Self { first: None, rest: Some(frames.boxed()), ended: false }
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Reply").field("ended", &self.ended).finish_non_exhaustive()
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::status(refusal.into())
    }
}

impl From<Reply> for Response<Reply> {
    fn from(reply: Reply) -> Self {
        let mut response = Response::new(reply);
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let next = match &mut self.rest {
            Some(rest) => ready!(rest.poll_next_unpin(context)),
            None => self.first.take(),
        };
        self.ended = next.is_none();
        let trailers = || HeaderMap::from_iter([(GRPC_STATUS, HeaderValue::from_static("0"))]);
        Poll::Ready(Some(Ok(next.map_or_else(|| Frame::trailers(trailers()), Frame::data))))
    }

    fn is_end_stream(&self) -> bool {
        self.ended
    }
}
