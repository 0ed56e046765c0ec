//! `apogee serve`: runs the broker until a signal stops it.

use std::{
    io::Write,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    num::NonZeroU16,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use apogee_broker::{
    engine::Settings,
    grpc, http,
    node::Node,
    remoting::{self, Advertised},
};
use apogee_storage::{FileDisk, FlushMode, Options};
use bytesize::ByteSize;
use tokio::net::TcpListener;

use super::{monitoring, signals, values};

/// Threads for cold reads and SQL scans.
const READ_THREADS_MAX: usize = 8;
/// How long a stop waits for clients to take their last answers.
const STOP_GRACE: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  apogee serve
  apogee serve --data /var/lib/apogee --grpc 10.0.0.5:8081 --allow-anonymous
  apogee serve --remoting 0.0.0.0:9876 --advertise mq.example.com:19876 --allow-anonymous";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The folder that holds the log
    #[arg(long, value_name = "DIR", default_value = "./apogee-data", env = "APOGEE_DATA")]
    data: PathBuf,
    /// Where to listen for gRPC. Port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081", value_parser = address)]
    grpc: SocketAddr,
    /// Where to listen for RocketMQ's classic clients, as both name server and broker, or `off`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9876", value_parser = listening)]
    remoting: Listening,
    #[command(flatten)]
    monitoring: monitoring::Args,
    /// The Remoting address to hand to clients [default: the one that each connected to]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = advertised)]
    advertise: Option<Advertised>,
    /// Listen beyond loopback, where anyone who can connect may send, read and delete
    #[arg(long)]
    allow_anonymous: bool,
    /// When a send or an ack is confirmed
    #[arg(long, value_name = "MODE", default_value = "sync")]
    flush: Flush,
    /// The size of each log file
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size::<{ 64 << 10 }>)]
    segment_size: u64,
    /// The largest message body [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = size::<1>)]
    max_message_size: Option<u64>,
    /// The most topics [default: 100000]
    #[arg(long, value_name = "N")]
    max_topics: Option<usize>,
    /// The most groups [default: 100000]
    #[arg(long, value_name = "N")]
    max_groups: Option<usize>,
    /// The longest delay [default: 400days]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    max_delay: Option<Duration>,
    /// The delay of each level [default: 1s,5s,10s,30s, 1m to 10m by minutes, 20m,30m,1h,2h]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = values::positive_duration)]
    delay_levels: Option<Vec<Duration>>,
    /// When to first ask a producer about an undecided transaction [default: 6s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    check_after: Option<Duration>,
    /// How often to ask again [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::positive_duration)]
    check_interval: Option<Duration>,
    /// How many checks may go unanswered before a transaction is parked [default: 15]
    #[arg(long, value_name = "N")]
    max_checks: Option<u32>,
    /// Threads that serve connections [default: one less than the cores]
    #[arg(long, value_name = "N")]
    threads: Option<std::num::NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Flush {
    /// Once it is safe from power loss
    Sync,
    /// Once it is safe from a kill of the process
    Async,
}

/// The address of a listener that can be turned off.
#[derive(Clone, Copy, Debug)]
pub struct Listening(pub Option<SocketAddr>);

const SEGMENT_BYTES_MAX: u64 = 1 << 30;
const MESSAGE_BYTES_MAX: u64 = 128 << 20;

fn address(text: &str) -> Result<SocketAddr> {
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

async fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address}; stop what is using it, or choose another address with {flag}")
    })
}

fn size<const MIN_BYTES: u64>(text: &str) -> Result<u64> {
    let size: ByteSize = text.parse().ok().context("write a size such as 64MiB")?;
    let (min, max) = (ByteSize(MIN_BYTES), ByteSize(SEGMENT_BYTES_MAX));
    ensure!((min..=max).contains(&size), "choose a size from {min} to {max}");
    Ok(size.0)
}

impl Args {
    pub fn run(self) -> Result<()> {
        for address in [self.grpc].into_iter().chain(self.remoting.0).chain(self.monitoring.http.0)
        {
            ensure!(
                address.ip().to_canonical().is_loopback() || self.allow_anonymous,
                "{address} is beyond loopback, where anyone who can connect could send, read and \
                 delete; listen on 127.0.0.1, or pass --allow-anonymous if the network is trusted",
            );
        }
        ensure!(
            self.max_message_size.is_none_or(|bytes| bytes <= MESSAGE_BYTES_MAX),
            "--max-message-size may be {} at most; keep larger data elsewhere and send its address",
            ByteSize(MESSAGE_BYTES_MAX)
        );
        self.monitoring.start_logging();
        // One core is left to the writer, as each hop between threads costs as much as a request.
        let spare_cores =
            || std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(self.threads.map_or_else(spare_cores, Into::into))
            .max_blocking_threads(READ_THREADS_MAX)
            .enable_all()
            .build()?;
        let result = runtime.block_on(self.serve());
        runtime.shutdown_background();
        result
    }

    async fn serve(self) -> Result<()> {
        let stop = signals::stop_token()?;
        let listener = listen(self.grpc, "--grpc").await?;
        let classic = match self.remoting.0 {
            Some(address) => Some(listen(address, "--remoting, or pass --remoting off").await?),
            None => None,
        };
        let web = match self.monitoring.http.0 {
            Some(address) => Some(listen(address, "--http, or pass --http off").await?),
            None => None,
        };
        let address = listener.local_addr()?;
        let flush = match self.flush {
            Flush::Sync => FlushMode::Sync,
            Flush::Async => FlushMode::Async,
        };
        let options = Options { segment_bytes: self.segment_size, flush, ..Options::default() };
        let node = Node::open(Arc::new(FileDisk::open(&self.data)?), options, self.settings())?;
        let mut ready = format!("ready grpc={address}");
        if let Some(listener) = &classic {
            let address = listener.local_addr()?;
            ready += &format!(" remoting={address}");
            let advertised = match &self.advertise {
                Some(Advertised { host, port, .. }) => {
                    format!("{host}:{}", port.unwrap_or(address.port()))
                }
                None if address.ip().is_unspecified() => {
                    "the address that each client connects to".into()
                }
                None => address.to_string(),
            };
            tracing::info!(%address, "serving Remoting, with routes to {advertised}");
        }
        if let Some(listener) = web {
            let address = listener.local_addr()?;
            ready += &format!(" http={address}");
            tracing::info!(%address, "serving the console and metrics");
            tokio::spawn(http::serve(node.clone(), listener));
        }
        let classic = classic.map(|listener| {
            tokio::spawn(remoting::serve(node.clone(), listener, self.advertise.clone()))
        });
        let mut server = tokio::spawn(grpc::serve(node.clone(), listener));
        tracing::info!(%address, data = ?self.data, ?flush, "serving");
        // The broker serves whether or not anyone reads its output.
        writeln!(std::io::stdout(), "{ready}").ok();

        let served = tokio::select! {
            served = &mut server => Some(served),
            _ = node.failed() => None,
            () = stop.cancelled() => None,
        };
        node.stop();
        let served = match served {
            Some(served) => served,
            None => tokio::time::timeout(STOP_GRACE, server).await.unwrap_or(Ok(Ok(()))),
        };
        if let Some(classic) = classic {
            // Clients that have not taken their answers by now go without.
            let _ = tokio::time::timeout(STOP_GRACE, classic).await;
        }
        node.close()?;
        tracing::info!("stopped");
        Ok(served??)
    }

    fn settings(&self) -> Settings {
        let defaults = Settings::default();
        Settings {
            message_bytes_max: self
                .max_message_size
                .map_or(defaults.message_bytes_max, |bytes| bytes as usize),
            topics_max: self.max_topics.unwrap_or(defaults.topics_max),
            groups_max: self.max_groups.unwrap_or(defaults.groups_max),
            delay_max: self.max_delay.unwrap_or(defaults.delay_max),
            delay_levels: self.delay_levels.clone().unwrap_or(defaults.delay_levels),
            check_after: self.check_after.unwrap_or(defaults.check_after),
            check_interval: self.check_interval.unwrap_or(defaults.check_interval),
            checks_max: self.max_checks.unwrap_or(defaults.checks_max),
        }
    }
}
