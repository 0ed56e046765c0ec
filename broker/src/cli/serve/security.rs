//! Who may connect, and how.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use apogee_broker::transport::Certificate;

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
}

impl Flags {
    pub fn certificate(&self) -> Result<Arc<Certificate>> {
        Ok(match (&self.tls_cert, &self.tls_key) {
            (Some(chain), Some(key)) => Certificate::from_files(chain, key)?,
            _ => Arc::default(),
        })
    }
}
