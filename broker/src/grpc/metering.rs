//! Charges the bodies of a call to its connection's [`Account`], whichever service reads them.
//!
//! A request's message states its length first, so it gets its room before the rest is read. One
//! that must wait leaves its bytes to HTTP/2, whose flow control then holds the client back.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, future::BoxFuture};
use hyper::body::{Body, Frame, Incoming};
use parking_lot::Mutex;
use tonic::Status;

use crate::{
    engine::Error,
    transport::{Account, Reservation, Slot},
};

/// A message follows a flag byte and its length.
const PREFIX_BYTES: usize = 5;
/// Pings go unheard while a connection waits, so this is well within their timeout.
const WAIT_MAX: Duration = Duration::from_secs(10);

/// One call, as its two bodies and its handler share it.
#[derive(Debug)]
pub struct Call {
    account: Arc<Account>,
    slot: Option<Slot>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Set while the handler has taken all of the request that has come.
    reader: Option<Waker>,
    was_woken: bool,
    /// A unary handler keeps its request until it answers. A streaming one answers first, and is
    /// done with a message when it asks for the next.
    has_answered: bool,
    reservation: Option<Reservation>,
}

impl Call {
    pub fn begin(account: &Arc<Account>) -> Arc<Self> {
        let slot = account.begin_call();
        Arc::new(Self { account: account.clone(), slot, state: Mutex::default() })
    }

    pub fn is_one_too_many(&self) -> bool {
        self.slot.is_none()
    }

    /// Messages of up to `free_bytes` need no room, and those over `refused_bytes` are not read.
    pub fn request(
        self: &Arc<Self>,
        body: Incoming,
        free_bytes: usize,
        refused_bytes: usize,
    ) -> Request {
        self.account.note_busy();
        Request {
            call: self.clone(),
            body,
            charged_bytes: (free_bytes, refused_bytes),
            frame: Bytes::new(),
            cursor: Cursor::default(),
            reserving: None,
        }
    }

    /// Answers that may be `large` wait while the connections together hold too much.
    pub fn answer<B>(self: Arc<Self>, body: B, large: bool) -> Answer<B> {
        let mut state = self.state.lock();
        state.has_answered = true;
        state.reservation.take_if(|reservation| reservation.is_whole());
        drop(state);
        Answer { call: self, body, large, room: None }
    }
}

/// HTTP/2 wakes a call when more of its request has come, which is then unread until it is polled.
impl Wake for Call {
    fn wake(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.was_woken = true;
        if let Some(reader) = state.reader.take() {
            self.account.note_busy();
            drop(state);
            reader.wake();
        }
    }
}

/// A place in a series of messages.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    /// Of the next message's prefix: how much has passed, and the length so far.
    prefix_bytes: usize,
    length: u32,
    /// Of the present message, once its prefix has passed.
    missing_bytes: usize,
}

impl Cursor {
    /// Passes `bytes`, and adds up the lengths of the messages that they begin.
    fn pass(&mut self, mut bytes: &[u8]) -> usize {
        let mut announced = 0;
        loop {
            let passed = self.missing_bytes.min(bytes.len());
            self.missing_bytes -= passed;
            let Some((&byte, rest)) = bytes[passed..].split_first() else { return announced };
            // The flag is shifted out by the four bytes after it.
            (bytes, self.length) = (rest, self.length << 8 | u32::from(byte));
            self.prefix_bytes = (self.prefix_bytes + 1) % PREFIX_BYTES;
            if self.prefix_bytes == 0 {
                self.missing_bytes = self.length as usize;
                announced += self.missing_bytes;
            }
        }
    }
}

/// The body of a request.
pub struct Request {
    call: Arc<Call>,
    body: Incoming,
    charged_bytes: (usize, usize),
    /// What has come and is not yet handed on.
    frame: Bytes,
    cursor: Cursor,
    /// Room for the messages that `frame` begins. `cursor` is already past it.
    reserving: Option<BoxFuture<'static, Option<Reservation>>>,
}

impl Request {
    fn poll_body(&mut self, context: &Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Call { account, state, .. } = &*self.call;
        let mut before = state.lock();
        before.was_woken = false;
        if before.reader.take().is_some() {
            account.note_busy();
        }
        if before.has_answered && self.cursor.missing_bytes == 0 {
            before.reservation = None;
        }
        drop(before);
        let waker = Waker::from(self.call.clone());
        let frame = Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(&waker));
        if !matches!(frame, Poll::Ready(Some(_))) {
            let mut after = state.lock();
            if after.was_woken && frame.is_pending() {
                context.waker().wake_by_ref();
            } else {
                after.reader = Some(context.waker().clone());
                account.note_ready();
            }
        }
        frame
    }

    /// Finds room for the messages that the frame begins, or starts to wait for it.
    fn admit(&mut self) {
        let (bytes, account) = (self.cursor.pass(&self.frame), &self.call.account);
        let (mut state, (free_bytes, refused_bytes)) = (self.call.state.lock(), self.charged_bytes);
        // Nobody waits for room while holding some, or they could all wait for each other.
        state.reservation = None;
        if bytes <= free_bytes || self.cursor.missing_bytes > refused_bytes {
            return;
        }
        state.reservation = account.try_reserve(bytes);
        if state.reservation.is_none() {
            let account = account.clone();
            self.reserving = Some(Box::pin(async move {
                tokio::select! {
                    biased;
                    reservation = account.clone().reserve(bytes) => Some(reservation),
                    // The bytes of one that waits would fill the connection ahead of the other's.
                    () = account.is_receiving() => None,
                    () = tokio::time::sleep(WAIT_MAX) => None,
                }
            }));
        }
    }

    fn hand_on(&mut self, bytes: usize) -> Frame<Bytes> {
        self.call.account.note_taken(bytes);
        if let Some(reservation) = &mut self.call.state.lock().reservation {
            reservation.note_arrived(bytes, self.cursor.missing_bytes == 0);
        }
        // Even an empty slice would keep the frame's buffer.
        let is_all = bytes == self.frame.len();
        Frame::data(if is_all {
            std::mem::take(&mut self.frame)
        } else {
            self.frame.split_to(bytes)
        })
    }
}

impl Body for Request {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = self.get_mut();
        if this.frame.is_empty() {
            this.frame = match ready!(this.poll_body(context)) {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) if data.is_empty() => return Poll::Ready(Some(Ok(Frame::data(data)))),
                    Ok(data) => data,
                    Err(trailers) => return Poll::Ready(Some(Ok(trailers))),
                },
                Some(Err(error)) => {
                    return Poll::Ready(Some(Err(Status::from_error(error.into()))));
                }
                None => return Poll::Ready(None),
            };
        }
        if this.reserving.is_none() {
            let rest_bytes = this.cursor.missing_bytes.min(this.frame.len());
            if rest_bytes > 0 {
                this.cursor.missing_bytes -= rest_bytes;
                return Poll::Ready(Some(Ok(this.hand_on(rest_bytes))));
            }
            this.admit();
        }
        if let Some(reserving) = &mut this.reserving {
            let reservation = ready!(reserving.poll_unpin(context));
            this.reserving = None;
            if reservation.is_none() {
                this.frame = Bytes::new();
                return Poll::Ready(Some(Err(Error::Overloaded.into())));
            }
            this.call.state.lock().reservation = reservation;
        }
        Poll::Ready(Some(Ok(this.hand_on(this.frame.len()))))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let mut state = self.call.state.lock();
        // A message that was cut short, or a stream's last, is nobody's now.
        if state.has_answered || self.cursor.missing_bytes > 0 {
            state.reservation = None;
        }
        if state.reader.take().is_none() {
            self.call.account.note_ready();
        }
    }
}

/// The body of an answer. Services encode as they are polled, so it waits for room before that.
pub struct Answer<B> {
    call: Arc<Call>,
    body: B,
    large: bool,
    room: Option<BoxFuture<'static, ()>>,
}

impl<B: Body<Data = Bytes> + Unpin> Body for Answer<B> {
    type Data = Unsent;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Unsent>, B::Error>>> {
        let Self { call, body, large, room } = self.get_mut();
        if room.is_none() && !call.account.has_room(*large) {
            let (account, large) = (call.account.clone(), *large);
            *room = Some(Box::pin(async move { account.room(large).await }));
        }
        if let Some(waiting) = room {
            ready!(waiting.poll_unpin(context));
            *room = None;
        }
        Pin::new(body).poll_frame(context).map_ok(|frame| {
            frame.map_data(|bytes| {
                call.account.note_unsent(bytes.len());
                Unsent { bytes, call: call.clone() }
            })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

/// Bytes that are charged until HTTP/2 has written them. Their call counts for as long.
#[derive(Debug)]
pub struct Unsent {
    bytes: Bytes,
    call: Arc<Call>,
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, bytes: usize) {
        self.bytes.advance(bytes);
        self.call.account.note_sent(bytes);
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        if !self.bytes.is_empty() {
            self.call.account.note_sent(self.bytes.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_announced_once_however_the_bytes_are_cut_up() {
        let message =
            |length: u32| [&[1][..], &length.to_be_bytes(), &vec![9; length as usize]].concat();
        let bytes = [message(3), message(0), message(300), message(1)].concat();
        for size in 1..=bytes.len() {
            let mut cursor = Cursor::default();
            assert_eq!(bytes.chunks(size).map(|piece| cursor.pass(piece)).sum::<usize>(), 304);
            assert_eq!((cursor.prefix_bytes, cursor.missing_bytes), (0, 0));
        }
    }
}
