//! What the broker has done since it started, counted once a batch.
//!
//! Nothing here is logged, and no rule reads it. Whatever the ledger already knows, such as how
//! many messages a topic has had, is read from there when someone asks.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use apogee_proto::v1::ErrorCode;
use apogee_storage::QueueId;
use parking_lot::Mutex;

use crate::engine::{Error, Ledger, SubscriptionId, ledger::SubscriptionName};

/// The upper bounds of a [`Histogram`]'s buckets. One more holds what is longer.
pub const BOUNDS_US: [u64; 17] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

#[derive(Debug)]
pub struct Meters {
    pub started: Instant,
    /// The messages of the sends that were accepted, and the bytes of their batches.
    pub sent: Counter,
    pub sent_bytes: Counter,
    /// From a send's arrival to its confirmation.
    pub sends: Histogram,
    /// How long each group of entries took to reach the disk.
    pub syncs: Histogram,
    refusals: Mutex<BTreeMap<ErrorCode, u64>>,
    tallies: Mutex<BTreeMap<SubscriptionId, Arc<Tally>>>,
}

/// The messages of one subscription.
#[derive(Debug, Default)]
pub struct Tally {
    pub delivered: Counter,
    pub acked: Counter,
    pub failed: Counter,
}

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

#[derive(Debug, Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS_US.len() + 1],
    sum_us: Counter,
}

/// A [`Histogram`] at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spread {
    pub buckets: [u64; BOUNDS_US.len() + 1],
    pub sum_us: u64,
}

impl Default for Meters {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            sent: Counter::default(),
            sent_bytes: Counter::default(),
            sends: Histogram::default(),
            syncs: Histogram::default(),
            refusals: Mutex::default(),
            tallies: Mutex::default(),
        }
    }
}

impl Meters {
    /// How many sends were refused whole, by cause.
    pub fn refusals(&self) -> BTreeMap<ErrorCode, u64> {
        self.refusals.lock().clone()
    }

    pub(super) fn count_refusal(&self, error: &Error) {
        *self.refusals.lock().entry(error.code()).or_default() += 1;
    }

    pub(super) fn tally(&self, subscription: SubscriptionId) -> Arc<Tally> {
        self.tallies.lock().entry(subscription).or_default().clone()
    }

    pub(super) fn find_tally(&self, subscription: SubscriptionId) -> Option<Arc<Tally>> {
        self.tallies.lock().get(&subscription).cloned()
    }

    /// `ledger` must be the sequencer's, which knows a subscription before anything counts for it.
    pub(super) fn forget_ended(&self, ledger: &Ledger) {
        self.tallies.lock().retain(|&id, _| ledger.subscription(id).is_some());
    }

    /// Notes how far `offsets` would move a group on, and returns what counts that as acked. A
    /// queue's first offset says where the group begins, not what it has done.
    pub(super) fn gauge_commit<Offsets: Iterator<Item = (u32, u64)>>(
        &self,
        ledger: &Ledger,
        name: SubscriptionName<'_>,
        offsets: Offsets,
    ) -> impl FnOnce() + use<Offsets> {
        let gained = ledger.find_subscription(name).map(|subscription| {
            let gain = |(queue, offset): (u32, u64)| {
                let end = ledger.topic_of(subscription).bounds(QueueId(queue)).end;
                offset.min(end).checked_sub(subscription.offset(QueueId(queue))?)
            };
            (self.tally(subscription.id), offsets.filter_map(gain).sum())
        });
        move || gained.into_iter().for_each(|(tally, count)| tally.acked.add(count))
    }
}

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        let duration_us = duration.as_micros() as u64;
        self.buckets[BOUNDS_US.partition_point(|&bound| bound < duration_us)].add(1);
        self.sum_us.add(duration_us);
    }

    pub fn read(&self) -> Spread {
        Spread { buckets: self.buckets.each_ref().map(Counter::get), sum_us: self.sum_us.get() }
    }
}

impl Spread {
    /// The time that `share` of what was observed after `earlier` stayed under, if anything was.
    /// Within a bucket, times are taken to be evenly spread.
    pub fn quantile_since(&self, earlier: &Self, share: f64) -> Option<Duration> {
        let counts = || self.buckets.iter().zip(earlier.buckets).map(|(now, then)| now - then);
        let mut rank = share * counts().sum::<u64>() as f64;
        let mut low = 0;
        for (place, count) in counts().enumerate() {
            let high = BOUNDS_US.get(place).copied().unwrap_or(low);
            if count > 0 && rank <= count as f64 {
                let within = (high - low) as f64 * rank / count as f64;
                return Some(Duration::from_micros(low + within.round() as u64));
            }
            (rank, low) = (rank - count as f64, high);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_covers_only_what_came_after_the_earlier_reading() {
        let histogram = Histogram::default();
        histogram.observe(Duration::from_secs(60));
        let earlier = histogram.read();
        let longest = earlier.quantile_since(&Spread::default(), 0.99);
        assert_eq!(longest, Some(Duration::from_secs(10)));
        assert_eq!(earlier.quantile_since(&earlier, 0.99), None);

        (0..98).for_each(|_| histogram.observe(Duration::from_micros(100)));
        (0..2).for_each(|_| histogram.observe(Duration::from_millis(7)));
        let quantile = |share| histogram.read().quantile_since(&earlier, share).unwrap();
        assert_eq!(quantile(0.49), Duration::from_micros(75));
        assert_eq!(quantile(0.99), Duration::from_micros(7500));
    }
}
