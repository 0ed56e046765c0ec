//! Who may connect, and how.

use std::{fs::File, net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use apogee_broker::{
    engine::access::{Plaintext, Policy},
    node::Gates,
    transport::Certificate,
};

use crate::cli::secret;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Security")]
pub struct Flags {
    /// The certificate chain, as PEM. Changes are picked up [default: one that the broker makes]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Refuse every request without TLS, but for health checks
    #[arg(long)]
    require_tls: bool,
    /// The secret of the admin `root`. If there is no such file, a new secret is written there
    #[arg(long, value_name = "FILE")]
    root_secret_file: Option<PathBuf>,
    /// Let anyone who can connect send, read and delete without credentials
    #[arg(long)]
    allow_anonymous: bool,
    /// Take credentials from other machines without TLS, where anyone who sees them can use them
    #[arg(long)]
    allow_plaintext_credentials: bool,
}

impl Flags {
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.tls_cert, &self.tls_key, &self.root_secret_file].into_iter().flatten()
    }

    pub fn certificate(&self) -> Result<Arc<Certificate>> {
        let (Some(chain), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            return Ok(Arc::default());
        };
        if File::open(key).and_then(|file| secret::is_public(&file)).unwrap_or(false) {
            tracing::warn!("anyone on this machine can use the key {key:?}; run `chmod 600` on it");
        }
        Ok(Certificate::from_files(chain, key)?)
    }

    pub fn policy(&self) -> Result<Policy> {
        let root_secret = self.root_secret_file.as_deref().map(|file| {
            let (secret, is_new) = secret::read_or_make(file)?;
            if is_new {
                tracing::info!(?file, "wrote a new secret for the user root");
            }
            anyhow::Ok(secret)
        });
        Ok(Policy {
            allow_anonymous: self.allow_anonymous,
            plaintext: match (self.require_tls, self.allow_plaintext_credentials) {
                (true, _) => Plaintext::Nothing,
                (false, false) => Plaintext::LocalCredentials,
                (false, true) => Plaintext::Anything,
            },
            root_secret: root_secret.transpose()?,
        })
    }

    /// Fails if one of `addresses` is beyond loopback and no client from there could get in.
    pub fn check(
        &self,
        gates: &Gates,
        mut addresses: impl Iterator<Item = SocketAddr>,
    ) -> Result<()> {
        let gate = gates.now();
        if let Some(replica) = gates.replica().filter(|_| gate.has_users()) {
            replica.check_guarded()?;
        }
        let own = gates.replica().map(|replica| replica.whereabouts());
        ensure!(
            !self.require_tls || own.is_none_or(|own| own.grpc.starts_with("https://")),
            "with --require-tls the nodes must use it too; write each of --peers as ID=https://HOST:PORT"
        );
        // A node that joins a set learns its users there, and lets no stranger in until then.
        if let Some(address) = addresses.find(|own| !own.ip().to_canonical().is_loopback()) {
            ensure!(
                gate.has_users() || self.allow_anonymous || gates.replica().is_some(),
                "{address} is beyond loopback, and the broker has no users; listen on 127.0.0.1, \
                 pass --root-secret-file to have clients sign in, or pass --allow-anonymous if the \
                 network is trusted",
            );
        }
        if gate.has_users() && self.allow_anonymous {
            tracing::warn!("with --allow-anonymous, a client can pass by the users' rights");
        }
        Ok(())
    }
}
