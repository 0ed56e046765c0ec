//! The result of one timed phase.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::output::Table;

const MAX_SAMPLES: usize = 1 << 20;

/// A uniform sample of latencies, exact up to `MAX_SAMPLES`.
#[derive(Debug, Default)]
pub struct Latencies {
    samples: Vec<Duration>,
    recorded: usize,
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.recorded += 1;
        if self.samples.len() < MAX_SAMPLES {
            self.samples.push(latency);
        } else if let Some(sample) = self.samples.get_mut(fastrand::usize(..self.recorded)) {
            *sample = latency;
        }
    }

    /// Records the sample of `other`.
    pub fn append(&mut self, other: Self) {
        other.samples.into_iter().for_each(|latency| self.record(latency));
    }

    /// By nearest rank.
    fn percentile_us(&mut self, percent: usize) -> Option<f64> {
        let index = (self.samples.len() * percent).div_ceil(100).checked_sub(1)?;
        Some(self.samples.select_nth_unstable(index).1.as_nanos() as f64 / 1e3)
    }
}

/// What a phase did.
#[derive(Debug, Default)]
pub struct Work {
    /// Sent, received, or crossed by a filter.
    pub messages: u64,
    pub sent_bytes: u64,
    pub latencies: Latencies,
    /// The mean time in a handler, as measured.
    pub handler: Option<Duration>,
}

impl Work {
    pub fn of(messages: u64) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Counts one confirmed send, batch or transaction.
    pub fn confirm(&mut self, messages: u64, size_bytes: usize, latency: Duration) {
        self.latencies.record(latency);
        self.messages += messages;
        self.sent_bytes += messages * size_bytes as u64;
    }
}

#[derive(Debug)]
pub struct Figures {
    name: String,
    pub messages: u64,
    sent_bytes: u64,
    seconds: f64,
    pub median_us: Option<f64>,
    p99_us: Option<f64>,
    max_us: Option<f64>,
    handler_ms: Option<f64>,
}

impl Figures {
    pub fn new(name: &str, mut work: Work, elapsed: Duration) -> Self {
        Self {
            name: name.into(),
            messages: work.messages,
            sent_bytes: work.sent_bytes,
            seconds: elapsed.as_secs_f64(),
            median_us: work.latencies.percentile_us(50),
            p99_us: work.latencies.percentile_us(99),
            max_us: work.latencies.percentile_us(100),
            handler_ms: work.handler.map(|mean| mean.as_secs_f64() * 1e3),
        }
    }

    /// Two steps taken one after the other. Only their medians are added up.
    pub fn sum(name: &str, first: &Self, second: &Self) -> Self {
        Self {
            seconds: first.seconds + second.seconds,
            median_us: first.median_us.zip(second.median_us).map(|(a, b)| a + b),
            ..Self::new(name, Work::of(first.messages), Duration::ZERO)
        }
    }

    fn rate(&self) -> f64 {
        self.messages as f64 / self.seconds
    }

    pub fn to_json(&self) -> Value {
        json!({
            "workload": self.name,
            "messages": self.messages,
            "sent_bytes": self.sent_bytes,
            "seconds": self.seconds,
            "rate": self.rate(),
            "median_us": self.median_us,
            "p99_us": self.p99_us,
            "max_us": self.max_us,
            "handler_ms": self.handler_ms,
        })
    }

    pub fn print_table(results: &[Self]) -> Result<()> {
        let header = ["WORKLOAD", "MESSAGES", "SECONDS", "PER SECOND", "MEDIAN", "P99", "HANDLER"];
        let mut table = Table::with_header(&header);
        let microseconds = |value: Option<f64>| value.map(|us| format!("{us:.0} µs"));
        for figures in results {
            table.row(&[
                &figures.name,
                &figures.messages,
                &format_args!("{:.2}", figures.seconds),
                &format_args!("{:.0}", figures.rate()),
                &microseconds(figures.median_us).unwrap_or_default(),
                &microseconds(figures.p99_us).unwrap_or_default(),
                &figures.handler_ms.map(|ms| format!("{ms:.2} ms")).unwrap_or_default(),
            ]);
        }
        table.print()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_at_their_nearest_rank() {
        let mut latencies = Latencies::default();
        assert_eq!(latencies.percentile_us(50), None);
        (1..=200).rev().for_each(|us| latencies.record(Duration::from_micros(us)));
        assert_eq!(latencies.percentile_us(50), Some(100.0));
        assert_eq!(latencies.percentile_us(99), Some(198.0));
    }
}
