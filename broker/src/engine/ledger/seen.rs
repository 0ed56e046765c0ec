//! Recent sends by their fingerprints, for producers that do not number their requests.
//!
//! When memory runs short, the oldest send is forgotten early. Its repeat would then be stored
//! again, which is the safe way to be wrong.

use std::collections::BTreeMap;

use apogee_storage::Timestamp;

use crate::engine::record::{Fingerprint, PartStart, Seen};

/// Of all remembered [`PartStart`]s. Most sends have one.
const STARTS_MAX: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeenSends {
    /// By the number of their first message, and so oldest first.
    sends: BTreeMap<u64, Seen>,
    numbers: foldhash::HashMap<Fingerprint, u64>,
    starts: usize,
}

impl SeenSends {
    pub fn recall(&self, fingerprint: Fingerprint, now: Timestamp) -> Option<&[PartStart]> {
        let seen = &self.sends[self.numbers.get(&fingerprint)?];
        (now.0 < seen.until_ms).then_some(&seen.starts)
    }

    pub fn remember(&mut self, seen: Seen) {
        let Some(&PartStart { number, .. }) = seen.starts.first() else { return };
        if let Some(&lapsed) = self.numbers.get(&seen.fingerprint) {
            self.forget(lapsed);
        }
        self.starts += seen.starts.len();
        self.numbers.insert(seen.fingerprint, number);
        self.sends.insert(number, seen);
    }

    /// Forgets the oldest sends, while they have lapsed or there are too many.
    pub fn trim(&mut self, now: Timestamp) {
        while let Some((&number, oldest)) = self.sends.first_key_value()
            && (oldest.until_ms <= now.0 || self.starts > STARTS_MAX)
        {
            self.forget(number);
        }
    }

    fn forget(&mut self, number: u64) {
        let seen = self.sends.remove(&number).expect("it is listed");
        self.numbers.remove(&seen.fingerprint);
        self.starts -= seen.starts.len();
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Seen> {
        self.sends.values().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(low: u64, number: u64, until_ms: u64) -> Seen {
        let starts = vec![PartStart { number, ..Default::default() }];
        Seen { fingerprint: Fingerprint { high: 0, low }, until_ms, starts }
    }

    fn recall(sends: &SeenSends, low: u64, now_ms: u64) -> Option<u64> {
        Some(sends.recall(Fingerprint { high: 0, low }, Timestamp(now_ms))?[0].number)
    }

    #[test]
    fn a_send_is_new_again_once_its_window_ends_even_behind_a_longer_window() {
        let mut sends = SeenSends::default();
        sends.remember(seen(1, 10, 5000));
        sends.remember(seen(2, 11, 100));
        assert_eq!([recall(&sends, 2, 99), recall(&sends, 2, 100)], [Some(11), None]);
        sends.remember(seen(2, 12, 9000));
        sends.trim(Timestamp(5000));
        assert_eq!(recall(&sends, 2, 5000), Some(12));
        sends.trim(Timestamp(9000));
        assert_eq!(sends, SeenSends::default());
    }

    #[test]
    fn past_the_limit_only_the_oldest_send_is_forgotten() {
        let mut sends = SeenSends::default();
        (0..=STARTS_MAX as u64).for_each(|number| sends.remember(seen(number, number, 1)));
        sends.trim(Timestamp(0));
        assert_eq!([recall(&sends, 0, 0), recall(&sends, 1, 0)], [None, Some(1)]);
    }
}
