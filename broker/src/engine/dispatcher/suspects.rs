//! Finds the message that crashes its consumers, among the many that they had only prefetched.
//!
//! A broken stream cannot tell which of its messages was being handled, so it counts no attempt.
//! But a message that was out on several broken streams is a *suspect*, and goes on trial: its
//! member gets nothing more until it answers. A stream that breaks with nothing but a suspect
//! in hand counts an attempt, so the message rests, and in the end becomes a dead letter.

use std::{ops::Range, time::Duration};

use rangemap::RangeMap;

/// Enough that a rolling deploy which kills its consumers seldom makes a suspect.
const BREAKS_OF_A_SUSPECT: u8 = 3;
/// How long after a break its dispatcher is kept for the count. Supervisors wait minutes before
/// they restart a program that keeps crashing.
pub const BREAK_MEMORY: Duration = Duration::from_hours(1);

/// On how many broken streams each unfinished message of one queue was out.
#[derive(Debug, Default)]
pub struct Suspects(RangeMap<u64, u8>);

impl Suspects {
    pub fn count_break(&mut self, offsets: Range<u64>) {
        let more = |(known, &breaks): (&Range<u64>, &u8)| {
            let shared = known.start.max(offsets.start)..known.end.min(offsets.end);
            (shared, (breaks + 1).min(BREAKS_OF_A_SUSPECT))
        };
        let again: Vec<_> = self.0.overlapping(&offsets).map(more).collect();
        self.0.insert(offsets, 1);
        self.0.extend(again);
    }

    #[inline]
    pub fn first_in(&self, offsets: Range<u64>) -> Option<u64> {
        if self.0.is_empty() {
            return None;
        }
        let mut known = self.0.overlapping(&offsets);
        let (first, _) = known.find(|&(_, &breaks)| breaks == BREAKS_OF_A_SUSPECT)?;
        Some(first.start.max(offsets.start))
    }

    #[inline]
    pub fn contains(&self, offset: u64) -> bool {
        self.first_in(offset..offset + 1).is_some()
    }

    #[inline]
    pub fn forget(&mut self, offsets: Range<u64>) {
        if !self.0.is_empty() {
            self.0.remove(offsets);
        }
    }
}
