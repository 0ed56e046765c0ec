//! Lets the answers that one sync confirms leave in one write.
//!
//! Each call is a task, and the runtime runs a connection's task right after whichever woke it. So
//! a crowd of small answers would cost a write each, on both sides. Here a small write that closely
//! follows another first lets every other ready task run. A lone answer is never held back.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

/// Shorter than any round trip with a sync in it.
const CLOSELY: Duration = Duration::from_micros(50);
const SMALL_BYTES: usize = 1 << 10;

#[derive(Debug)]
pub struct Gathering<T> {
    io: T,
    /// `None` once the next write has waited its turn.
    last_write: Option<Instant>,
}

impl<T> Gathering<T> {
    pub fn new(io: T) -> Self {
        Self { io, last_write: None }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Gathering<T> {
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

impl<T: AsyncRead + Unpin> AsyncRead for Gathering<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<T: Connected> Connected for Gathering<T> {
    type ConnectInfo = T::ConnectInfo;

    fn connect_info(&self) -> T::ConnectInfo {
        self.io.connect_info()
    }
}
