//! Where the broker listens, and what it tells clients to connect to.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    num::NonZeroU16,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use apogee_broker::{
    remoting::Advertised,
    transport::{Budget, Certificate, Listener, Protocol},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Listeners")]
pub struct Flags {
    /// Where to listen for gRPC. Port 0 picks a free one [default: 127.0.0.1:8081, or as in --peers]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub grpc: Option<SocketAddr>,
    /// Where to listen for RocketMQ's classic clients, as both name server and broker, or `off`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9876", value_parser = listening)]
    pub remoting: Listening,
    /// The Remoting address to hand to clients [default: the one that each connected to]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = advertised)]
    pub advertise: Option<Advertised>,
}

pub const GRPC_DEFAULT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8081);

/// The address of a listener that can be turned off.
#[derive(Clone, Copy, Debug)]
pub struct Listening(pub Option<SocketAddr>);

pub fn address(text: &str) -> Result<SocketAddr> {
    let found = text.to_socket_addrs().map(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.ok().flatten().context("write HOST:PORT, as in 127.0.0.1:8081")
}

pub fn listening(text: &str) -> Result<Listening> {
    (text != "off").then(|| address(text)).transpose().map(Listening)
}

/// A name need not resolve here: it is the clients who must reach it.
fn advertised(text: &str) -> Result<Advertised> {
    const REMEDY: &str = "write the HOST or HOST:PORT that clients can reach, as in 10.0.0.5:9876";
    let (host, port) = match text.rsplit_once(':') {
        _ if text.parse::<IpAddr>().is_ok() || text.ends_with(']') => (text, None),
        Some((host, port)) => (host, Some(port.parse::<NonZeroU16>().ok().context(REMEDY)?.get())),
        None => (text, None),
    };
    let (host, ip) = match host.trim_matches(['[', ']']).parse() {
        Ok(ip @ IpAddr::V4(_)) => (ip.to_string(), Some(ip)),
        Ok(ip @ IpAddr::V6(_)) => (format!("[{ip}]"), Some(ip)),
        Err(_) => {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
            ensure!(!host.is_empty() && host.bytes().all(allowed), REMEDY);
            (host.into(), address(&format!("{host}:0")).ok().map(|found| found.ip()))
        }
    };
    ensure!(ip.is_none_or(|ip| !ip.is_unspecified()), REMEDY);
    Ok(Advertised { host, ip, port })
}

/// Each connection takes a file, and most shells and containers allow 1,024 until asked for more.
pub fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    // Where this is refused the old limit stands, and a port says so when it meets that.
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

pub async fn listen(
    address: SocketAddr,
    protocol: Protocol,
    certificate: Arc<Certificate>,
    budget: Arc<Budget>,
) -> Result<Listener> {
    let flag = match protocol {
        Protocol::Grpc => "--grpc",
        Protocol::Remoting => "--remoting, or pass --remoting off",
        Protocol::Http => "--http, or pass --http off",
    };
    let socket = TcpListener::bind(address).await.map_err(|cause| {
        let remedy = match cause.kind() {
            ErrorKind::AddrInUse => "stop what is using it, or choose another address",
            ErrorKind::PermissionDenied => "choose a port from 1024 up",
            _ => "choose an address that this machine has",
        };
        anyhow!("cannot listen on {address}: {cause}; {remedy} with {flag}")
    })?;
    Ok(Listener::new(socket, protocol, certificate, budget))
}
