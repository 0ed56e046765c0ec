//! The engine's limits and periods.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use apogee_broker::{engine::Settings, transport};
use bytesize::ByteSize;

use crate::cli::values;

const MEMORY_BYTES_MIN: u64 = 64 << 20;
const MESSAGE_BYTES_MAX: u64 = 128 << 20;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Limits")]
pub struct Flags {
    /// The memory that limits on clients are sized for [default: the machine's or container's]
    #[arg(long, value_name = "SIZE", value_parser = memory_size)]
    memory: Option<u64>,
    /// The largest message body [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = message_size)]
    max_message_size: Option<u64>,
    /// The most topics [default: 100000]
    #[arg(long, value_name = "N", value_parser = most)]
    max_topics: Option<usize>,
    /// The most groups [default: 100000]
    #[arg(long, value_name = "N", value_parser = most)]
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
}

/// Refuses 0, which other brokers take for no limit.
fn most(text: &str) -> Result<usize> {
    let most = text.parse().ok().context("write a whole number, such as 100000")?;
    ensure!(most > 0, "0 would allow none; for no limit, write a large number");
    Ok(most)
}

fn message_size(text: &str) -> Result<u64> {
    let bytes = values::size_within(text, 1..=u64::MAX)?;
    ensure!(
        bytes <= MESSAGE_BYTES_MAX,
        "it may be {} at most; keep larger data elsewhere and send its address",
        ByteSize(MESSAGE_BYTES_MAX)
    );
    Ok(bytes)
}

fn memory_size(text: &str) -> Result<u64> {
    values::size_within(text, MEMORY_BYTES_MIN..=u64::MAX)
}

impl Flags {
    pub fn memory_bytes(&self) -> usize {
        self.memory.map_or_else(transport::memory_bytes, |bytes| bytes as usize)
    }

    pub fn settings(&self) -> Settings {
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
            ..defaults
        }
    }
}
