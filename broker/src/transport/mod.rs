//! How every port accepts connections: TLS or plaintext, as the client's first byte says.
//!
//! A connection waits for that byte, and shakes hands, in a task of its own, so a slow one holds up
//! no other. Those that wait are bounded in time and in number. At the bound the oldest gives way,
//! so sockets that stay silent cannot shut out a client that speaks.

mod budget;
mod certificate;
mod counts;
mod stream;
mod switch;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

pub use budget::{Account, Budget, Reservation, Slot, Stalled, memory_bytes};
pub use certificate::{Certificate, CertificateError};
use rustls::ServerConfig;
pub use stream::Stream;
pub use switch::Switch;
use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

pub use crate::engine::access::Ends;

/// A TLS handshake starts with this byte. HTTP starts with a letter, and Remoting with 0 to 8.
const HANDSHAKE: u8 = 0x16;
/// RocketMQ's clients open connections that they may not use for a while.
const SILENCE_MAX: Duration = Duration::from_secs(120);
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
const WAITING_MAX: usize = 16_384;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What a port speaks, with or without TLS around it.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Grpc,
    Remoting,
    Http,
}

#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    protocol: Protocol,
    tls: Arc<ServerConfig>,
    budget: Arc<Budget>,
    /// Whether the last connection was refused, so that a crowd is logged once.
    is_refusing: bool,
    greetings: JoinSet<(u64, io::Result<Stream>)>,
    /// The same tasks, by the order of their arrival.
    waiting: BTreeMap<u64, AbortHandle>,
    waiting_max: usize,
    arrivals: u64,
}

impl Listener {
    pub fn new(
        socket: TcpListener,
        protocol: Protocol,
        certificate: Arc<Certificate>,
        budget: Arc<Budget>,
    ) -> Self {
        let mut tls = ServerConfig::builder_with_provider(certificate::provider().into())
            .with_safe_default_protocol_versions()
            .expect("ring serves the default versions")
            .with_no_client_auth()
            .with_cert_resolver(certificate);
        tls.ignore_client_order = true;
        // Connections last long, so resuming one saves too little to keep sessions for.
        tls.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        tls.alpn_protocols = match protocol {
            Protocol::Grpc => vec![b"h2".into()],
            Protocol::Remoting => Vec::new(),
            Protocol::Http => vec![b"http/1.1".into()],
        };
        Self {
            socket,
            protocol,
            tls: tls.into(),
            budget,
            is_refusing: false,
            greetings: JoinSet::new(),
            waiting: BTreeMap::new(),
            waiting_max: WAITING_MAX,
            arrivals: 0,
        }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// The next connection that is ready for its protocol. Dropping the future loses none.
    pub async fn accept(&mut self) -> Stream {
        loop {
            tokio::select! {
                biased;
                Some(greeted) = self.greetings.join_next() => {
                    // A task that gave way has left `waiting` already.
                    let Ok((arrival, greeted)) = greeted else { continue };
                    self.waiting.remove(&arrival);
                    match greeted {
                        Ok(mut stream) => {
                            stream.presence = Some(counts::Presence::new(self.protocol));
                            return stream;
                        }
                        Err(error) => tracing::debug!("a connection ended unused: {error}"),
                    }
                }
                accepted = self.socket.accept() => match accepted {
                    Ok((socket, peer)) => self.admit(socket, peer),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    // Most likely the process is out of files, of which a waiting socket holds one.
                    Err(_) if self.drop_oldest() => tokio::task::yield_now().await,
                    Err(error) => {
                        tracing::warn!("a connection cannot be accepted: {error}");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
    }

    fn admit(&mut self, socket: TcpStream, peer: SocketAddr) {
        if self.waiting.len() >= self.waiting_max {
            self.drop_oldest();
        }
        let account = self.budget.open(self.protocol).or_else(|| {
            // One that is still silent gives way, which makes room for the next.
            self.drop_oldest();
            None
        });
        if !std::mem::replace(&mut self.is_refusing, account.is_none()) && account.is_none() {
            tracing::warn!(
                %peer,
                "refusing connections, as the broker has no memory for more than these {}; close some, \
                 or give it more memory",
                self.budget.connections()
            );
        }
        let Some(account) = account else { return };
        self.arrivals += 1;
        let (arrival, tls) = (self.arrivals, self.tls.clone());
        let task =
            self.greetings.spawn(async move { (arrival, greet(socket, peer, tls, account).await) });
        self.waiting.insert(arrival, task);
    }

    fn drop_oldest(&mut self) -> bool {
        self.waiting.pop_first().map(|(_, task)| task.abort()).is_some()
    }
}

async fn greet(
    socket: TcpStream,
    peer: SocketAddr,
    tls: Arc<ServerConfig>,
    account: Arc<Account>,
) -> io::Result<Stream> {
    apogee_proto::socket::tune((&socket).into())?;
    let local = socket.local_addr()?;
    let mut first = [0];
    if timeout(SILENCE_MAX, socket.peek(&mut first)).await?? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if first != [HANDSHAKE] {
        return Ok(Stream::plain(socket, peer, local, account));
    }
    // Boxed, so that a silent connection does not pay for the state of a handshake.
    let handshake = Box::pin(timeout(HANDSHAKE_TIME_MAX, TlsAcceptor::from(tls).accept(socket)));
    Ok(Stream::tls(handshake.await??, peer, local, account))
}
