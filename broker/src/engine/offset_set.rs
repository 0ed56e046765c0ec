//! A set of queue offsets that is quick both for long ranges and for scattered single ones.
//!
//! Acks come in both shapes: whole deliveries from a shared drain, and every third message or so
//! when deliveries are split by order key. So offsets are grouped in words of 64. Whole words are
//! kept as ranges, and only the others as bits. A set has just one such form.

use std::{collections::BTreeMap, ops::Range};

use rangemap::RangeSet;

const WORD: u64 = 64;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Offsets {
    /// The words whose offsets are all in the set.
    whole: RangeSet<u64>,
    /// The words with some offsets in the set, but not all.
    partial: BTreeMap<u64, u64>,
    count: u64,
}

impl Offsets {
    pub const EVERY: Range<u64> = 0..u64::MAX;

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// How many pieces it takes in memory.
    pub fn pieces(&self) -> usize {
        self.whole.len() + self.partial.len()
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.word(offset / WORD) >> (offset % WORD) & 1 == 1
    }

    /// One past its highest offset, or 0.
    pub fn end(&self) -> u64 {
        let partial = self.partial.last_key_value();
        let partial = partial.map_or(0, |(word, bits)| word * WORD + u64::from(bits.ilog2()) + 1);
        partial.max(self.whole.last().map_or(0, |words| words.end * WORD))
    }

    pub fn insert(&mut self, offsets: Range<u64>) {
        self.set(offsets, true);
    }

    pub fn remove(&mut self, offsets: Range<u64>) {
        if !self.is_empty() {
            self.set(offsets, false);
        }
    }

    /// Removes `offsets`, and returns the parts that were in the set.
    pub fn take(&mut self, offsets: Range<u64>) -> Vec<Range<u64>> {
        if self.is_empty() {
            return Vec::new();
        }
        let taken = self.within(offsets.clone()).collect();
        self.set(offsets, false);
        taken
    }

    /// Its ranges, ascending.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.within(Self::EVERY)
    }

    /// The parts of `offsets` that are in the set, ascending and as long as can be.
    pub fn within(&self, offsets: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = offsets;
        let words = start / WORD..end.max(start).div_ceil(WORD);
        let whole = self.whole.overlapping(words.clone());
        let mut whole = whole.map(|words| words.start * WORD..words.end * WORD).peekable();
        let mut partial =
            self.partial.range(words).flat_map(|(&word, &bits)| ones(word, bits)).peekable();
        let merged = std::iter::from_fn(move || {
            let next_partial = partial.peek().map_or(u64::MAX, |next| next.start);
            let mut range =
                whole.next_if(|next| next.start < next_partial).or_else(|| partial.next())?;
            while let Some(next) = whole
                .next_if(|next| next.start == range.end)
                .or_else(|| partial.next_if(|next| next.start == range.end))
            {
                range.end = next.end;
            }
            Some(range.start.max(start)..range.end.min(end))
        });
        merged.filter(|range| !range.is_empty())
    }

    /// The parts of `offsets` that are not in the set, ascending.
    pub fn gaps(&self, offsets: Range<u64>) -> Vec<Range<u64>> {
        let mut next = offsets.start;
        let parts = self.within(offsets.clone()).chain(Some(offsets.end..offsets.end));
        parts
            .map(|part| std::mem::replace(&mut next, part.end)..part.start)
            .filter(|gap| !gap.is_empty())
            .collect()
    }

    /// The first offset from `offset` on that is not in the set.
    pub fn first_gap(&self, offset: u64) -> u64 {
        self.within(offset..u64::MAX)
            .next()
            .filter(|first| first.start == offset)
            .map_or(offset, |first| first.end)
    }

    fn word(&self, word: u64) -> u64 {
        self.partial
            .get(&word)
            .copied()
            .unwrap_or_else(|| if self.whole.contains(&word) { u64::MAX } else { 0 })
    }

    fn set(&mut self, Range { start, end }: Range<u64>, present: bool) {
        if start >= end {
            return;
        }
        let (first, last) = (start / WORD, (end - 1) / WORD);
        let (from, until) = (u64::MAX << (start % WORD), u64::MAX >> (WORD - 1 - (end - 1) % WORD));
        if first == last {
            return self.set_bits(first, from & until, present);
        }
        self.set_bits(first, from, present);
        self.set_bits(last, until, present);
        let words = first + 1..last;
        if words.is_empty() {
            return;
        }
        let whole = self
            .whole
            .overlapping(&words)
            .map(|own| own.end.min(words.end) - own.start.max(words.start));
        self.count -= whole.sum::<u64>() * WORD;
        let partial = self.partial.extract_if(words.clone(), |_, _| true);
        self.count -= partial.map(|(_, bits)| u64::from(bits.count_ones())).sum::<u64>();
        if present {
            self.count += (words.end - words.start) * WORD;
            self.whole.insert(words);
        } else {
            self.whole.remove(words);
        }
    }

    #[inline]
    fn set_bits(&mut self, word: u64, mask: u64, present: bool) {
        let partial = self.partial.get_mut(&word);
        let before = partial
            .as_deref()
            .copied()
            .unwrap_or_else(|| if self.whole.contains(&word) { u64::MAX } else { 0 });
        let after = if present { before | mask } else { before & !mask };
        self.count = self.count - u64::from(before.count_ones()) + u64::from(after.count_ones());
        match (partial, after) {
            _ if after == before => {}
            (Some(bits), _) if after != 0 && after != u64::MAX => *bits = after,
            _ => {
                match before {
                    0 => {}
                    u64::MAX => self.whole.remove(word..word + 1),
                    _ => _ = self.partial.remove(&word),
                }
                match after {
                    0 => {}
                    u64::MAX => self.whole.insert(word..word + 1),
                    _ => _ = self.partial.insert(word, after),
                }
            }
        }
    }
}

/// The stretches of ones in a word, as offsets.
fn ones(word: u64, mut bits: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = Some(bits.trailing_zeros()).filter(|_| bits != 0)?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u64::MAX.unbounded_shl(end);
        Some(word * WORD + u64::from(start)..word * WORD + u64::from(end))
    })
}

impl Extend<Range<u64>> for Offsets {
    fn extend<I: IntoIterator<Item = Range<u64>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|offsets| self.insert(offsets));
    }
}

impl std::fmt::Debug for Offsets {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.ranges()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set_of_ranges() {
        let mut random = fastrand::Rng::with_seed(11);
        let mut range = || {
            let (start, longest) = (random.u64(..1000), [2, 70, 400][random.usize(..3)]);
            start..start + random.u64(1..longest)
        };
        let (mut offsets, mut model) = (Offsets::default(), RangeSet::new());
        for step in 0..5000 {
            let (edited, asked) = (range(), range());
            if step % 2 == 0 {
                offsets.insert(edited.clone());
                model.insert(edited);
            } else {
                let expected: Vec<_> =
                    model.intersection(&RangeSet::from([edited.clone()])).collect();
                assert_eq!(offsets.take(edited.clone()), expected);
                model.remove(edited);
            }
            assert!(offsets.ranges().eq(model.iter().cloned()));
            assert_eq!(
                offsets.count(),
                model.iter().map(|range| range.end - range.start).sum::<u64>()
            );
            assert_eq!(offsets.end(), model.last().map_or(0, |last| last.end));
            assert_eq!(offsets.contains(asked.start), model.contains(&asked.start));
            assert_eq!(
                offsets.first_gap(asked.start),
                model.get(&asked.start).map_or(asked.start, |own| own.end)
            );
            assert_eq!(offsets.gaps(asked.clone()), model.gaps(&asked).collect::<Vec<_>>());
        }
        offsets.remove(Offsets::EVERY);
        assert_eq!(offsets, Offsets::default());
    }
}
