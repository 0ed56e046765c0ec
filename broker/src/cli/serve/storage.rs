//! Where the log lies, and how it is written.

use std::path::PathBuf;

use anyhow::Result;
use apogee_storage::{FlushMode, Options};

use crate::cli::values;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Storage")]
pub struct Flags {
    /// The folder that holds the log
    #[arg(long, value_name = "DIR", default_value = "./apogee-data", env = "APOGEE_DATA")]
    pub data: PathBuf,
    /// When a send or an ack is confirmed
    #[arg(long, value_name = "MODE", default_value = "sync")]
    pub flush: Flush,
    /// The size of each log file
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = segment_size)]
    pub segment_size: u64,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Flush {
    /// Once it is safe from power loss
    Sync,
    /// Once it is safe from a kill of the process
    Async,
}

fn segment_size(text: &str) -> Result<u64> {
    values::size_within(text, 64 << 10..=1 << 30)
}

impl Flags {
    pub fn options(&self) -> Options {
        let flush = match self.flush {
            Flush::Sync => FlushMode::Sync,
            Flush::Async => FlushMode::Async,
        };
        Options { segment_bytes: self.segment_size, flush, ..Options::default() }
    }
}
