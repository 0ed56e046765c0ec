//! What one subscription has finished in one queue.
//!
//! A message is unfinished if it is not `passed`, or if its order key is `behind` from an offset at
//! or before it. The second rule lets the cursor pass a stuck key's backlog and remember only one
//! offset for it. So memory grows with the messages in hand and the blocked keys, not the backlog.

use std::{collections::BTreeMap, ops::Range};

use apogee_proto::v1::DeadReason;
use apogee_storage::{QueueId, Timestamp};
use rangemap::RangeMap;

use crate::engine::{
    Generation, Offsets, OrderKey,
    record::{self, Advanced},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub passed: Offsets,
    pub behind: BTreeMap<OrderKey, u64>,
    /// Only of messages that are not `passed`, and never the default.
    pub retries: RangeMap<u64, Retry>,
    /// By offset. A purge leaves them, as the holder may still be at work.
    pub loans: BTreeMap<u64, Loan>,
    /// Where the dispatcher's cursor stood, if messages beyond it are passed or retried. Those have
    /// no order key: they overtook the others by their priority.
    pub scanned: Option<u64>,
}

/// An ordered message under a lease that outlives its call, and so must outlast a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loan {
    pub key: OrderKey,
    pub lease: u64,
    pub until: Timestamp,
}

/// What stands between an unfinished message and its next delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retry {
    pub failures: u32,
    /// The end of a back-off.
    pub not_before: Timestamp,
    /// Why it will not be delivered again, but dead-lettered or dropped.
    pub doom: Option<DeadReason>,
}

impl Progress {
    /// Everything before `offset` is finished, and nothing else.
    pub fn at(offset: u64) -> Self {
        let mut progress = Self::default();
        progress.pass(0..offset);
        progress
    }

    /// Every message before this offset is finished.
    pub fn floor(&self) -> u64 {
        let passed = self.passed.first_gap(0);
        self.behind.values().copied().fold(passed, u64::min)
    }

    /// No message from this offset on is passed or retried.
    pub fn end(&self) -> u64 {
        self.passed.end().max(self.retries.last_range_value().map_or(0, |(offsets, _)| offsets.end))
    }

    pub fn is_finished(&self, offset: u64, key: Option<OrderKey>) -> bool {
        let behind = key.and_then(|key| self.behind.get(&key));
        self.passed.contains(offset) && behind.is_none_or(|&from| offset < from)
    }

    pub fn retry(&self, offset: u64) -> Retry {
        self.retries.get(&offset).copied().unwrap_or_default()
    }

    /// Splits `offsets` into stretches that have the same [`Retry`].
    pub fn retries_in(&self, offsets: Range<u64>) -> Vec<(Range<u64>, Retry)> {
        let mut stretches = Vec::new();
        let mut next = offsets.start;
        for (range, &retry) in self.retries.overlapping(&offsets) {
            if next < range.start {
                stretches.push((next..range.start, Retry::default()));
            }
            let end = range.end.min(offsets.end);
            stretches.push((next.max(range.start)..end, retry));
            next = end;
        }
        if next < offsets.end {
            stretches.push((next..offsets.end, Retry::default()));
        }
        stretches
    }

    pub fn pass(&mut self, offsets: Range<u64>) {
        if offsets.is_empty() {
            return;
        }
        if !self.retries.is_empty() {
            self.retries.remove(offsets.clone());
        }
        self.passed.insert(offsets);
    }

    pub fn set_retry(&mut self, offsets: Range<u64>, retry: Retry) {
        if retry == Retry::default() {
            self.retries.remove(offsets);
        } else {
            self.retries.insert(offsets, retry);
        }
    }

    pub fn set_behind(&mut self, key: OrderKey, from: Option<u64>) {
        match from {
            Some(from) => self.behind.insert(key, from),
            None => self.behind.remove(&key),
        };
    }

    pub(super) fn apply(&mut self, advanced: &Advanced) {
        self.scanned = advanced.scanned;
        record::unpack(&advanced.reopened).for_each(|offsets| self.passed.remove(offsets));
        for retrying in &advanced.retries {
            let retry = Retry {
                failures: retrying.failures,
                not_before: Timestamp(retrying.not_before_ms),
                doom: Some(retrying.doom()).filter(|&doom| doom != DeadReason::Unspecified),
            };
            // A purge may have passed them while this record was on its way.
            let offsets = retrying.offset..retrying.offset.saturating_add(retrying.count);
            self.passed
                .gaps(offsets)
                .into_iter()
                .for_each(|offsets| self.set_retry(offsets, retry));
        }
        record::unpack(&advanced.passed).for_each(|offsets| self.pass(offsets));
        for behind in &advanced.behind {
            self.set_behind(OrderKey::new(behind.key).unwrap_or(OrderKey::MIN), behind.from);
        }
        for &record::Lent { offset, key, lease, until_ms } in &advanced.loans {
            match OrderKey::new(key) {
                Some(key) => {
                    self.loans.insert(offset, Loan { key, lease, until: Timestamp(until_ms) })
                }
                None => self.loans.remove(&offset),
            };
        }
    }

    /// The change that turns `earlier` into this.
    pub(super) fn since(&self, earlier: &Self) -> Delta {
        let mut delta = Delta { scanned: self.scanned, ..Delta::default() };
        earlier.passed.ranges().for_each(|offsets| delta.reopen(offsets));
        self.passed.ranges().for_each(|offsets| delta.pass(offsets));
        delta.behind.extend(earlier.behind.keys().map(|&key| (key, None)));
        delta.behind.extend(self.behind.iter().map(|(&key, &from)| (key, Some(from))));
        delta
            .retries
            .extend(earlier.retries.iter().map(|(offsets, _)| (offsets.clone(), Retry::default())));
        delta.retries.extend(self.retries.iter().map(|(offsets, &retry)| (offsets.clone(), retry)));
        delta.loans.extend(earlier.loans.keys().map(|&offset| (offset, None)));
        delta.loans.extend(self.loans.iter().map(|(&offset, &loan)| (offset, Some(loan))));
        delta
    }
}

/// Changes to a [`Progress`] that are not yet logged. For each offset or key the last one counts.
#[derive(Debug, Default)]
pub struct Delta {
    passed: Offsets,
    reopened: Offsets,
    pub behind: BTreeMap<OrderKey, Option<u64>>,
    pub retries: RangeMap<u64, Retry>,
    pub loans: BTreeMap<u64, Option<Loan>>,
    pub expired: u64,
    /// Replaces [`Progress::scanned`].
    pub scanned: Option<u64>,
}

impl Delta {
    pub fn pass(&mut self, offsets: Range<u64>) {
        if !self.retries.is_empty() {
            self.retries.remove(offsets.clone());
        }
        self.reopened.remove(offsets.clone());
        self.passed.insert(offsets);
    }

    pub fn reopen(&mut self, offsets: Range<u64>) {
        self.passed.remove(offsets.clone());
        self.reopened.insert(offsets);
    }

    pub fn is_empty(&self) -> bool {
        self.passed.is_empty()
            && self.reopened.is_empty()
            && self.behind.is_empty()
            && self.retries.is_empty()
            && self.loans.is_empty()
            && self.expired == 0
    }

    pub fn into_record(self, generation: Generation, queue: QueueId) -> record::Change {
        let retrying = |(offsets, retry): (&Range<u64>, &Retry)| record::Retrying {
            offset: offsets.start,
            count: offsets.end - offsets.start,
            failures: retry.failures,
            not_before_ms: retry.not_before.0,
            doom: retry.doom.unwrap_or_default().into(),
        };
        let lent = |(&offset, loan): (&u64, &Option<Loan>)| match *loan {
            Some(Loan { key, lease, until }) => {
                record::Lent { offset, key: key.get(), lease, until_ms: until.0 }
            }
            None => record::Lent { offset, ..Default::default() },
        };
        record::Change::Advanced(Advanced {
            generation: generation.0,
            queue: queue.0,
            passed: record::pack(self.passed.ranges()),
            reopened: record::pack(self.reopened.ranges()),
            behind: self
                .behind
                .iter()
                .map(|(key, &from)| record::Behind { key: key.get(), from })
                .collect(),
            retries: self.retries.iter().map(retrying).collect(),
            expired: self.expired,
            scanned: self.scanned,
            loans: self.loans.iter().map(lent).collect(),
        })
    }
}
