//! Messages from the frames of a body. A field that lies within one frame is a slice of it.

use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use bytes_utils::SegmentedBuf;
use http_body_util::BodyExt as _;
use prost::Message;
use tonic::{Code, Status, body::Body};

use super::{HEADER_BYTES, Lists};
use crate::codec::decode;

/// A frame that is kept holds on to the buffer that it was read into. Smaller ones are joined, so a
/// message that trickles in takes about its own size. Most libraries send 16 KiB at a time.
const KEPT_BYTES_MIN: usize = 32 << 10;

/// The requests or the responses of one call. Nothing follows an error.
#[derive(Debug)]
pub struct Incoming<T> {
    body: Body,
    are_requests: bool,
    limit_bytes: usize,
    /// The part of the newest frame that has not been looked at.
    frame: Bytes,
    /// Of the next message, once its header is read.
    length: Option<usize>,
    /// What has come of the next header or message: first these, and then `joined`.
    kept: SegmentedBuf<Bytes>,
    joined: Vec<u8>,
    kind: PhantomData<fn() -> T>,
}

impl<T> Incoming<T> {
    /// A request over `limit_bytes` is refused by its header, as `OUT_OF_RANGE`. One that cannot be
    /// read is `INTERNAL`.
    pub fn requests(body: Body, limit_bytes: usize) -> Self {
        Self { are_requests: true, limit_bytes, ..Self::responses(body) }
    }

    pub(super) fn responses(body: Body) -> Self {
        Self {
            body,
            are_requests: false,
            limit_bytes: usize::MAX,
            frame: Bytes::new(),
            length: None,
            kept: SegmentedBuf::new(),
            joined: Vec::new(),
            kind: PhantomData,
        }
    }
}

impl<T: Message + Lists + Default> Incoming<T> {
    /// The next message, or `None` if the stream has ended well. Cancelling the call loses nothing.
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        let next = self.next().await;
        if !matches!(next, Ok(Some(_))) {
            *self = Self::responses(Body::empty());
        }
        next
    }

    async fn next(&mut self) -> Result<Option<T>, Status> {
        loop {
            let wanted = self.length.unwrap_or(HEADER_BYTES);
            let missing = wanted - self.held_bytes();
            let part = self.frame.split_to(missing.min(self.frame.len()));
            let is_last = part.len() == missing;
            if part.len() == wanted {
                if let Some(message) = self.accept(part)? {
                    return Ok(Some(message));
                }
                continue;
            }
            self.hold(part, missing);
            if is_last {
                self.keep_joined();
                let whole = std::mem::take(&mut self.kept);
                if let Some(message) = self.accept(whole)? {
                    return Ok(Some(message));
                }
            } else if !self.read_frame().await? {
                return Ok(None);
            }
        }
    }

    fn held_bytes(&self) -> usize {
        self.kept.remaining() + self.joined.len()
    }

    fn hold(&mut self, part: Bytes, missing_bytes: usize) {
        if part.len() >= KEPT_BYTES_MIN {
            self.keep_joined();
            return self.kept.push(part);
        }
        // Past a mere envelope, the rest is likely to come in small frames too.
        if self.kept.remaining() == 0 && part.len() >= KEPT_BYTES_MIN / 8 {
            self.joined.reserve(missing_bytes);
        }
        self.joined.extend_from_slice(&part);
    }

    fn keep_joined(&mut self) {
        if !self.joined.is_empty() {
            self.kept.push(std::mem::take(&mut self.joined).into());
        }
    }

    /// Takes a whole header or a whole message, whichever is due.
    fn accept(&mut self, mut bytes: impl Buf + Clone) -> Result<Option<T>, Status> {
        if self.length.take().is_some() {
            return decode(bytes).map(Some);
        }
        let (is_compressed, length) = (bytes.get_u8() != 0, bytes.get_u32() as usize);
        if is_compressed {
            return Err(Status::unimplemented(
                "compressed gRPC messages are not taken; turn that off",
            ));
        }
        if length > self.limit_bytes {
            return Err(Status::out_of_range(format!("a message of {length} bytes is too large")));
        }
        self.length = Some(length);
        Ok(None)
    }

    /// False if the stream has ended well.
    async fn read_frame(&mut self) -> Result<bool, Status> {
        // An empty slice would hold on to the last frame while the stream is idle.
        self.frame = Bytes::new();
        let status = match self.body.frame().await {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => {
                    self.frame = data;
                    return Ok(true);
                }
                Err(frame) => frame.trailers_ref().and_then(Status::from_header_map),
            },
            Some(Err(status)) if self.are_requests && status.code() == Code::Cancelled => {
                return Ok(false);
            }
            Some(Err(status)) => return Err(status),
            None => None,
        };
        match status {
            Some(status) if !self.are_requests && status.code() != Code::Ok => Err(status),
            _ if self.length.is_some() || self.held_bytes() > 0 => {
                Err(Status::internal("the stream ends within a message"))
            }
            _ => Ok(false),
        }
    }
}
