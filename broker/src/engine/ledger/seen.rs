//! Recent sends by their fingerprints, for producers that do not number their requests.
//!
//! When memory runs short, the oldest send is forgotten early. Its repeat would then be stored
//! again, which is the safe way to be wrong.

use std::collections::{VecDeque, hash_map::Entry};

use apogee_storage::Timestamp;

use crate::engine::record::{Fingerprint, PartStart, Seen};

/// Of all remembered [`PartStart`]s. Most sends have one.
const STARTS_MAX: usize = 100_000;

#[derive(Clone, Debug, Default)]
pub struct SeenSends {
    /// Oldest first. One whose fingerprint came again after its window stays until it is the oldest.
    sends: VecDeque<Seen>,
    /// How many sends were forgotten, which is the place of the first.
    forgotten: usize,
    places: foldhash::HashMap<Fingerprint, usize>,
    starts: usize,
}

impl PartialEq for SeenSends {
    fn eq(&self, other: &Self) -> bool {
        self.sends == other.sends
    }
}

impl SeenSends {
    pub fn recall(&self, fingerprint: Fingerprint, now: Timestamp) -> Option<&[PartStart]> {
        let seen = &self.sends[self.places.get(&fingerprint)? - self.forgotten];
        (now.0 < seen.until_ms).then_some(&seen.starts)
    }

    pub fn remember(&mut self, seen: Seen) {
        self.starts += seen.starts.len();
        self.places.insert(seen.fingerprint, self.forgotten + self.sends.len());
        self.sends.push_back(seen);
    }

    /// Forgets the oldest sends, while they have lapsed or there are too many.
    pub fn trim(&mut self, now: Timestamp) {
        while let Some(oldest) =
            self.sends.pop_front_if(|oldest| oldest.until_ms <= now.0 || self.starts > STARTS_MAX)
        {
            if let Entry::Occupied(place) = self.places.entry(oldest.fingerprint)
                && *place.get() == self.forgotten
            {
                place.remove();
            }
            self.forgotten += 1;
            self.starts -= oldest.starts.len();
        }
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Seen> {
        self.sends.iter().cloned()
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
