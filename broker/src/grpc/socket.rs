//! A connection as HTTP/2 sees it. It is read only as fast as its account allows, and the answers
//! that one sync confirms leave in one write.
//!
//! Each call is a task, and the runtime runs a connection's task right after whichever woke it. So
//! a crowd of small answers would cost a write each, on both sides. Here a small write that closely
//! follows another first lets every other ready task run. A lone answer is never held back.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::transport::Stream;

/// Shorter than any round trip with a sync in it.
const CLOSELY: Duration = Duration::from_micros(50);
const SMALL_BYTES: usize = 1 << 10;

#[derive(Debug)]
pub struct Socket {
    io: Stream,
    /// `None` once the next write has waited its turn.
    last_write: Option<Instant>,
}

impl Socket {
    pub fn new(io: Stream) -> Self {
        Self { io, last_write: None }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let small = slices.iter().map(|slice| slice.len()).sum::<usize>() < SMALL_BYTES;
        if self.last_write.take().is_some_and(|last| small && last.elapsed() < CLOSELY) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let written = Pin::new(&mut self.io).poll_write_vectored(context, slices);
        self.last_write = written.is_ready().then(Instant::now);
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.io.account().poll_readable(context));
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(context, buffer))?;
        self.io.account().note_read(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}
