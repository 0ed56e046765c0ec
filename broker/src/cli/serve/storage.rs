//! Where the log lies, how it is written, and how long it keeps messages.

use std::path::PathBuf;

use anyhow::Result;
use apogee_broker::engine::retention::Retention;
use apogee_storage::{FlushMode, Options};

use crate::cli::{retention, values};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Storage")]
pub struct Flags {
    /// The folder that holds the log
    #[arg(long, value_name = "DIR", default_value = "./apogee-data")]
    pub data: PathBuf,
    /// When a send or an ack is confirmed
    #[arg(long, value_name = "MODE", default_value = "sync")]
    pub flush: Flush,
    /// The size of each log file
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = segment_size)]
    pub segment_size: u64,
    /// How long messages stay once every group has finished them, unless a topic says [default: 72h]
    #[arg(long, value_name = "DURATION", value_parser = retention::age_ms)]
    retention: Option<u64>,
    /// Drop older messages even if they are unread, unless a topic says [default: none]
    #[arg(long, value_name = "DURATION", value_parser = retention::age_limit_ms)]
    topic_max_age: Option<u64>,
    /// Drop each topic's oldest messages beyond this size even if they are unread [default: none]
    #[arg(long, value_name = "SIZE", value_parser = retention::limit_bytes)]
    topic_max_size: Option<u64>,
    /// Refuse sends to a topic whose unfinished messages take this much [default: none]
    #[arg(long, value_name = "SIZE", value_parser = retention::limit_bytes)]
    topic_quota: Option<u64>,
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
    pub fn retention(&self) -> Retention {
        let defaults = Retention::default();
        Retention {
            retention_ms: self.retention.unwrap_or(defaults.retention_ms),
            max_age_ms: self.topic_max_age.unwrap_or(defaults.max_age_ms),
            max_bytes: self.topic_max_size.unwrap_or(defaults.max_bytes),
            quota_bytes: self.topic_quota.unwrap_or(defaults.quota_bytes),
        }
    }

    /// The names in the data folder that are some of `files`, or folders that hold them.
    pub fn neighbours<'a>(&self, files: impl Iterator<Item = &'a PathBuf>) -> Vec<String> {
        let name = |file: &PathBuf| {
            let file = std::path::absolute(file).ok()?;
            let path = file.parent()?.canonicalize().ok()?.join(file.file_name()?);
            let name = path.strip_prefix(self.data.canonicalize().ok()?).ok()?.iter().next()?;
            Some(name.to_string_lossy().into_owned())
        };
        files.filter_map(name).collect()
    }

    pub fn options(&self) -> Options {
        let flush = match self.flush {
            Flush::Sync => FlushMode::Sync,
            Flush::Async => FlushMode::Async,
        };
        Options { segment_bytes: self.segment_size, flush, ..Options::default() }
    }
}
