//! Messages as the frames of a body. Large fields are passed on, and all else is gathered.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, BufMut, Bytes, buf::UninitSlice};
use http_body::Frame;
use prost::Message;
use tonic::{Status, codegen::tokio_stream::Stream};

use super::HEADER_BYTES;

/// A frame costs a system call at each end, which is more than copying a field smaller than this.
const PASSED_BYTES_MIN: usize = 128 << 10;
/// Messages that are ready together share a frame, until it is this large.
const GATHERED_BYTES: usize = 32 << 10;
/// Room for what surrounds a passed field.
const ENVELOPE_BYTES: usize = 2 << 10;

pub(super) struct Outgoing<S> {
    /// `None` once they have ended.
    messages: Option<Pin<Box<S>>>,
    frames: Frames,
    /// What the trailers are to say. Requests have none.
    status: Option<Status>,
}

impl<S> Outgoing<S> {
    pub fn requests(messages: S) -> Self {
        Self { messages: Some(Box::pin(messages)), frames: Frames::default(), status: None }
    }

    pub fn responses(messages: S) -> Self {
        Self { status: Some(Status::ok("")), ..Self::requests(messages) }
    }
}

impl<T: Message, S: Stream<Item = Result<T, Status>>> http_body::Body for Outgoing<S> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { messages, frames, status } = self.get_mut();
        while frames.finished.is_empty()
            && frames.gathered.len() < GATHERED_BYTES
            && let Some(open) = messages
            && let Poll::Ready(next) = open.as_mut().poll_next(context)
        {
            match next.map(|message| frames.push(&message?)) {
                Some(Ok(())) => {}
                Some(Err(error)) => (*messages, *status) = (None, Some(error)),
                None => *messages = None,
            }
        }
        match frames.pop() {
            Some(frame) => Poll::Ready(Some(Ok(Frame::data(frame)))),
            None if messages.is_some() => Poll::Pending,
            None => Poll::Ready(status.take().map(|status| {
                let mut trailers = Default::default();
                status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
            })),
        }
    }
}

/// What prost encodes into.
#[derive(Default)]
struct Frames {
    finished: VecDeque<Bytes>,
    gathered: Vec<u8>,
    /// The length of `gathered` at the end of this message, unless another field is passed on.
    expected_bytes: usize,
}

impl Frames {
    fn push(&mut self, message: &impl Message) -> Result<(), Status> {
        let length = message.encoded_len();
        let stated = u32::try_from(length)
            .map_err(|_| Status::resource_exhausted("a gRPC message must be under 4 GiB"))?;
        self.expected_bytes = self.gathered.len() + HEADER_BYTES + length;
        self.gathered.reserve(HEADER_BYTES + length.min(ENVELOPE_BYTES));
        self.put_u8(0);
        self.put_u32(stated);
        message.encode_raw(self);
        Ok(())
    }

    fn pop(&mut self) -> Option<Bytes> {
        self.finished.pop_front().or_else(|| self.take_gathered())
    }

    fn take_gathered(&mut self) -> Option<Bytes> {
        (!self.gathered.is_empty()).then(|| std::mem::take(&mut self.gathered).into())
    }
}

// SAFETY: the required methods are those of the vector.
unsafe impl BufMut for Frames {
    fn remaining_mut(&self) -> usize {
        self.gathered.remaining_mut()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has filled that much of the vector's own chunk.
        unsafe { self.gathered.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.gathered.chunk_mut()
    }

    #[inline]
    fn put_u8(&mut self, byte: u8) {
        self.gathered.push(byte);
    }

    #[inline]
    fn put_slice(&mut self, bytes: &[u8]) {
        self.gathered.extend_from_slice(bytes);
    }

    /// Prost hands over each `bytes` field here, as a `Bytes`.
    #[inline]
    fn put<B: Buf>(&mut self, mut field: B) {
        let rest_bytes = self.expected_bytes - self.gathered.len();
        if field.remaining() < PASSED_BYTES_MIN {
            self.gathered.reserve(rest_bytes);
            return self.gathered.put(field);
        }
        self.expected_bytes = rest_bytes - field.remaining();
        let before = self.take_gathered();
        self.finished.extend(before.into_iter().chain([field.copy_to_bytes(field.remaining())]));
    }
}
