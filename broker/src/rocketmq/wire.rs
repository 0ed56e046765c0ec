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
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    REQUESTS_BYTES_MAX,
    status::{Answer, Refusal},
};
use crate::engine::Error;

const PREFIX_BYTES: usize = 5;
/// How long a request may take to arrive. The SDKs give up after 3 s.
const ARRIVAL_MAX: Duration = Duration::from_secs(30);
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// The messages of a request. What it has read counts against a budget until it reads on.
#[derive(Debug)]
pub struct Frames {
    body: tonic::body::Body,
    bytes_max: usize,
    /// What has arrived and is not yet part of a message.
    unread: Bytes,
    /// The start of a message that came in pieces.
    partial: BytesMut,
    budget: Arc<Semaphore>,
    charged: Option<OwnedSemaphorePermit>,
}

impl Frames {
    pub fn new(body: tonic::body::Body, bytes_max: usize, budget: Arc<Semaphore>) -> Self {
        let (unread, partial) = Default::default();
        Self { body, bytes_max, unread, partial, budget, charged: None }
    }

    /// The message of a unary call.
    pub async fn only(&mut self) -> Answer<Bytes> {
        let Ok(message) = tokio::time::timeout(ARRIVAL_MAX, self.next()).await else {
            let cause = format!("the request did not arrive within {ARRIVAL_MAX:?}; send it again");
            return Err(Refusal::new(Code::RequestTimeout, cause));
        };
        message?.ok_or_else(|| unreadable("it is empty"))
    }

    /// The next message, or `None` once the client has ended the request. Safe to cancel.
    pub async fn next(&mut self) -> Answer<Option<Bytes>> {
        if self.unread.is_empty() && self.partial.is_empty() {
            self.charged = None;
        }
        loop {
            if let Some(message) = self.take_message()? {
                return Ok(Some(message));
            }
            let Some(frame) = poll_fn(|context| Pin::new(&mut self.body).poll_frame(context)).await
            else {
                return if self.partial.is_empty() {
                    Ok(None)
                } else {
                    Err(unreadable("it is cut short"))
                };
            };
            self.unread = frame.map_err(unreadable)?.into_data().unwrap_or_default();
            let more = self.budget.clone().try_acquire_many_owned(self.unread.len() as u32);
            let more = more.map_err(|_| Error::Overloaded { limit_bytes: REQUESTS_BYTES_MAX })?;
            match &mut self.charged {
                Some(charged) if !self.partial.is_empty() => charged.merge(more),
                charged => *charged = Some(more),
            }
        }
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
        let mut prefix = bytes.get(..PREFIX_BYTES)?;
        Some(match (prefix.get_u8(), prefix.get_u32() as usize) {
            (0, size) if size <= self.bytes_max => Ok(PREFIX_BYTES + size),
            (0, size) => Err(Refusal::new(
                Code::PayloadTooLarge,
                format!("the request is {size} bytes and may be {}; split it", self.bytes_max),
            )),
            _ => Err(Refusal::new(Code::Unsupported, "turn off gRPC's compression of requests")),
        })
    }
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
