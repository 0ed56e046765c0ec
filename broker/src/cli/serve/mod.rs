//! `apogee serve`: runs the broker until a signal stops it.
//!
//! Each group of flags has a file of its own, with the checks and conversions that belong to it.

pub mod configuration;
mod limits;
mod listeners;
mod monitoring;
mod security;
mod set;
mod storage;

use std::{io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use apogee_broker::{
    grpc, http,
    node::{Gates, Node},
    remoting,
    replica::{self, Replica},
    transport::{Budget, Protocol},
};
use apogee_storage::FileDisk;

use super::signals;

/// Threads for cold reads and SQL scans.
const READ_THREADS_MAX: usize = 8;
/// How long a stop waits for clients to take their last answers.
const STOP_GRACE: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  apogee serve
  apogee serve --data /var/lib/apogee --grpc 10.0.0.5:8081 --root-secret-file root.secret \\
    --tls-cert cert.pem --tls-key key.pem
  apogee serve --remoting 0.0.0.0:9876 --advertise mq.example.com:19876 --allow-anonymous
  apogee serve --config /etc/apogee/apogee.toml

Every flag is also a variable and a key of the configuration file: --segment-size 64MiB is
APOGEE_SEGMENT_SIZE=64MiB and segment-size = \"64MiB\". Flags win, then variables, then the file.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A TOML file of settings, whose keys are these flags without their dashes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    storage: storage::Flags,
    #[command(flatten)]
    listeners: listeners::Flags,
    #[command(flatten)]
    security: security::Flags,
    #[command(flatten)]
    set: set::Flags,
    #[command(flatten)]
    limits: limits::Flags,
    #[command(flatten)]
    monitoring: monitoring::Flags,
    /// Threads that serve connections [default: one less than the cores]
    #[arg(long, value_name = "N", help_heading = None)]
    threads: Option<std::num::NonZeroUsize>,
}

impl Args {
    pub fn run(self, unknown_variables: &[String]) -> Result<()> {
        let log = self.monitoring.start_logging();
        if !unknown_variables.is_empty() {
            tracing::warn!("these variables are no settings: {}", unknown_variables.join(", "));
        }
        self.start().map_err(|error| log.report(error))
    }

    fn start(self) -> Result<()> {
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
        let grpc = match self.listeners.grpc {
            Some(address) => address,
            None => self.set.grpc()?.unwrap_or(listeners::GRPC_DEFAULT),
        };
        let set = self.set.config(grpc, self.storage.options().flush)?;
        let certificate = self.security.certificate()?;
        listeners::allow_many_connections();
        let memory_bytes = self.limits.memory_bytes();
        let budget = Budget::new(memory_bytes);
        let listen = |address, protocol| {
            // The broker can be watched even when clients have taken every connection.
            let is_apart = matches!(protocol, Protocol::Http);
            let budget = if is_apart { Budget::new(memory_bytes) } else { budget.clone() };
            listeners::listen(address, protocol, certificate.clone(), budget)
        };
        let listener = listen(grpc, Protocol::Grpc).await?;
        let classic = match self.listeners.remoting.0 {
            Some(address) => Some(listen(address, Protocol::Remoting).await?),
            None => None,
        };
        let web = match self.monitoring.http.0 {
            Some(address) => Some(listen(address, Protocol::Http).await?),
            None => None,
        };
        let address = listener.local_addr()?;
        let disk = Arc::new(FileDisk::open(&self.storage.data)?);
        let mut settings = self.limits.settings();
        settings.retention = self.storage.retention();
        let (mut options, policy) = (self.storage.options(), self.security.policy()?);
        let files = self.config.iter().chain(self.security.files()).chain(self.set.files());
        options.neighbours = self.storage.neighbours(files);
        let [remoting_address, http_address] =
            [&classic, &web].map(|port| port.as_ref().and_then(|port| port.local_addr().ok()));
        let gates = match set {
            None => Gates::lone(Node::open(disk, options, settings)?, policy),
            Some(config) => {
                let reachable = |address| self.set.reachable(address);
                let advertised = |address| match &self.listeners.advertise {
                    Some(advertised) => advertised.address(address),
                    None => reachable(address),
                };
                let config = replica::Config {
                    remoting_address: remoting_address.map(advertised).unwrap_or_default(),
                    http_address: http_address.map(reachable).unwrap_or_default(),
                    ..config
                };
                Gates::of_set(Replica::open(disk, options, settings, config)?, policy)
            }
        };
        self.security
            .check(&gates, [grpc].into_iter().chain(remoting_address).chain(http_address))?;
        let mut ready = format!("ready grpc={address}");
        if let Some(listener) = &classic {
            let address = listener.local_addr()?;
            ready += &format!(" remoting={address}");
            let advertised = match &self.listeners.advertise {
                Some(advertised) => advertised.address(address),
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
            tokio::spawn(http::serve(gates.clone(), listener, self.monitoring.options()));
        }
        let classic = classic.map(|listener| {
            tokio::spawn(remoting::serve(gates.clone(), listener, self.listeners.advertise.clone()))
        });
        let mut server = tokio::spawn(grpc::serve(gates.clone(), listener));
        if let Some(file) = &self.config {
            tracing::info!(?file, "read the configuration");
        }
        let memory = bytesize::ByteSize(memory_bytes as u64);
        tracing::info!(%address, %memory, data = ?self.storage.data, flush = ?self.storage.flush, "serving");
        // The broker serves whether or not anyone reads its output.
        writeln!(std::io::stdout(), "{ready}").ok();

        let served = tokio::select! {
            served = &mut server => Some(served),
            () = gates.failed() => None,
            () = stop.cancelled() => None,
        };
        gates.stop().await;
        let served = match served {
            Some(served) => served,
            None => tokio::time::timeout(STOP_GRACE, server).await.unwrap_or(Ok(())),
        };
        if let Some(classic) = classic {
            // Clients that have not taken their answers by now go without.
            let _ = tokio::time::timeout(STOP_GRACE, classic).await;
        }
        gates.close().await?;
        tracing::info!("stopped");
        Ok(served?)
    }
}
