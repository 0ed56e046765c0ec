//! The flags that make a broker a node of a replica set.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use apogee_broker::{
    engine::members::{Member, changes, host_and_port},
    replica::{Config, Secret},
};
use apogee_storage::FlushMode;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::listeners;
use crate::cli::{secret, values};

const SECRET_BYTES_MIN: usize = 16;
const ELECTION_TIMEOUT_MIN: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Replica set")]
pub struct Flags {
    /// This node's id in its replica set
    #[arg(long, value_name = "ID")]
    node: Option<u64>,
    /// The gRPC address of each node, this one's included. Write https://HOST:PORT for TLS
    #[arg(long, value_name = "ID=ADDR", value_delimiter = ',', value_parser = values::member)]
    peers: Vec<Member>,
    /// A file with the secret that all nodes share. Peers beyond loopback need one
    #[arg(long, value_name = "FILE")]
    peer_secret_file: Option<PathBuf>,
    /// Who signs the certificates of https:// peers [default: the system's authorities]
    #[arg(long, value_name = "FILE")]
    peer_ca: Option<PathBuf>,
    /// A silent leader is replaced after two and a half to three times this. Use one value on all nodes
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = election_timeout)]
    election_timeout: Duration,
}

fn election_timeout(text: &str) -> Result<Duration> {
    let timeout = values::duration(text)?;
    ensure!(
        (ELECTION_TIMEOUT_MIN..=Duration::from_mins(1)).contains(&timeout),
        "choose a time from 100ms to 1m"
    );
    Ok(timeout)
}

impl Flags {
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.peer_secret_file, &self.peer_ca].into_iter().flatten()
    }

    /// This node as its peers know it. `None` for a lone broker.
    pub fn own(&self) -> Result<Option<&Member>> {
        let Some(node) = self.node else {
            ensure!(
                self.peers.is_empty(),
                "--peers needs --node, to say which of them this one is"
            );
            return Ok(None);
        };
        let own = self.peers.iter().find(|peer| peer.node == node).with_context(|| {
            format!("--peers must list this node too, as in --peers {node}=10.0.0.5:8081,...")
        })?;
        Ok(Some(own))
    }

    /// Where this node listens for gRPC unless it is told otherwise.
    pub fn grpc(&self) -> Result<Option<SocketAddr>> {
        let resolve = |own: &Member| {
            let (host, port) = host_and_port(&own.address);
            listeners::address(&format!("{host}:{port}")).ok().with_context(|| {
                format!("the address of {own} is not known here; say where to listen with --grpc")
            })
        };
        self.own()?.map(resolve).transpose()
    }

    /// Checks all that can be checked before the data folder is touched.
    pub fn config(&self, grpc: SocketAddr, flush: FlushMode) -> Result<Option<Config>> {
        let Some(own) = self.own()? else { return Ok(None) };
        ensure!(
            flush == FlushMode::Sync,
            "a replica set confirms only what a majority has synced; leave out --flush async"
        );
        changes::check_list(&self.peers)?;
        let is_local =
            grpc.ip().to_canonical().is_loopback() && self.peers.iter().all(Member::is_local);
        ensure!(
            is_local || self.peer_secret_file.is_some(),
            "the set reaches beyond loopback, where anyone who can connect could act as a node; \
             make a secret, as with `(umask 077; openssl rand -hex 32 > peer-secret)`, and give each node a copy \
             with --peer-secret-file"
        );
        let peers = self.peers.iter().map(|peer| (peer.node, peer.address.clone()));
        Ok(Some(Config {
            node: own.node,
            peers: BTreeMap::from_iter(peers),
            secret: self.peer_secret_file.as_deref().map(read_secret).transpose()?,
            tls: self.tls()?,
            connect: Endpoint::connect_lazy,
            election_timeout: self.election_timeout,
            remoting_address: String::new(),
            http_address: String::new(),
        }))
    }

    /// Where clients reach a port of this node: on its peers' host for it, if it listens on all.
    pub fn reachable(&self, listening: SocketAddr) -> String {
        let own = self.own().ok().flatten().filter(|_| listening.ip().is_unspecified());
        own.map_or(listening.to_string(), |own| {
            format!("{}:{}", host_and_port(&own.address).0, listening.port())
        })
    }

    fn tls(&self) -> Result<ClientTlsConfig> {
        let Some(path) = &self.peer_ca else {
            return Ok(ClientTlsConfig::new().with_native_roots());
        };
        let pem = secret::read_authority(path)?;
        Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
    }
}

fn read_secret(path: &Path) -> Result<Secret> {
    let secret = secret::read(path)?.text;
    ensure!(
        secret.len() >= SECRET_BYTES_MIN,
        "the secret in {path:?} is shorter than {SECRET_BYTES_MIN} characters; \
         make one with `openssl rand -hex 32`"
    );
    Ok(Secret::new(secret.as_bytes()))
}
