//! An accepted connection. Plaintext goes straight to the socket, with no buffer between.

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::server::TlsStream;

use super::{Account, Ends, counts::Presence};

impl Ends {
    /// A gRPC or HTTP request carries them as an extension.
    ///
    /// # Panics
    /// If `request` did not come through a [`super::Listener`].
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        *request.extensions().get().expect("every connection comes from a listener")
    }

    /// An IPv4 client of an IPv6 socket gets its IPv4 address back.
    fn new(peer: SocketAddr, local: SocketAddr, tls: bool) -> Self {
        let canonical = |at: SocketAddr| SocketAddr::new(at.ip().to_canonical(), at.port());
        Self { peer: canonical(peer), local: canonical(local), tls }
    }
}

/// Written bytes may stay in a TLS stream until it is flushed.
#[derive(Debug)]
pub struct Stream {
    io: Io,
    ends: Ends,
    account: Arc<Account>,
    pub(super) presence: Option<Presence>,
}

#[derive(Debug)]
enum Io {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Stream {
    pub(super) fn plain(
        socket: TcpStream,
        peer: SocketAddr,
        local: SocketAddr,
        account: Arc<Account>,
    ) -> Self {
        Self { account, io: Io::Plain(socket), ends: Ends::new(peer, local, false), presence: None }
    }

    pub(super) fn tls(
        tls: TlsStream<TcpStream>,
        peer: SocketAddr,
        local: SocketAddr,
        account: Arc<Account>,
    ) -> Self {
        Self {
            account,
            io: Io::Tls(tls.into()),
            ends: Ends::new(peer, local, true),
            presence: None,
        }
    }

    pub fn ends(&self) -> Ends {
        self.ends
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        Pin::new(match &mut self.io {
            Io::Plain(socket) => socket,
            Io::Tls(tls) => tls,
        })
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.io {
            Io::Plain(socket) => Pin::new(socket).poll_read(context, buffer),
            Io::Tls(tls) => Pin::new(tls).poll_read(context, buffer).map(|read| match read {
                // Many clients close without TLS's farewell. Each protocol sees a cut frame itself.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                read => read,
            }),
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_shutdown(context)
    }
}
