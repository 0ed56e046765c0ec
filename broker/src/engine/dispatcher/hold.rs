//! Sets of messages in one queue: those that wait their turn, and those that one lease holds.

use std::{collections::BTreeMap, ops::Range};

use rangemap::RangeSet;

use crate::engine::{OrderKey, push_range};

/// Offsets that know their count.
#[derive(Debug, Default)]
pub struct Offsets {
    set: RangeSet<u64>,
    count: u64,
}

impl Offsets {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn first(&self) -> Option<Range<u64>> {
        self.set.first().cloned()
    }

    /// `offsets` must not be in the set.
    pub fn insert(&mut self, offsets: Range<u64>) {
        debug_assert!(!self.set.overlaps(&offsets));
        self.count += offsets.end - offsets.start;
        self.set.insert(offsets);
    }

    /// The parts of `offsets` that are in the set.
    pub fn within(&self, offsets: Range<u64>) -> Vec<Range<u64>> {
        if self.count == 0 || offsets.is_empty() {
            return Vec::new();
        }
        let clip = |range: &Range<u64>| range.start.max(offsets.start)..range.end.min(offsets.end);
        self.set.overlapping(&offsets).map(clip).collect()
    }

    /// Removes `offsets`, and returns the parts that were in the set.
    pub fn remove(&mut self, offsets: Range<u64>) -> Vec<Range<u64>> {
        let removed = self.within(offsets.clone());
        if !removed.is_empty() {
            self.count -= removed.iter().map(|range| range.end - range.start).sum::<u64>();
            self.set.remove(offsets);
        }
        removed
    }
}

/// Messages that can be taken: those without a key, and the oldest of each key that is free.
#[derive(Debug, Default)]
pub struct Pool {
    pub plain: Offsets,
    pub heads: BTreeMap<u64, OrderKey>,
}

impl Pool {
    /// How many consumers could each take something.
    pub fn units(&self) -> u64 {
        self.plain.count() + self.heads.len() as u64
    }
}

/// The messages of one lease.
#[derive(Debug, Default)]
pub struct Hold {
    pub plain: Offsets,
    /// Ascending by offset.
    pub keyed: Vec<Slot>,
    /// Those of `keyed` that are not [`SlotState::Gone`].
    pub keyed_count: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub offset: u64,
    pub key: OrderKey,
    pub state: SlotState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotState {
    Out,
    /// Acked before an earlier message of its key, whose outcome it shares.
    AckedEarly,
    Gone,
}

impl Hold {
    pub fn count(&self) -> u64 {
        self.plain.count() + self.keyed_count
    }

    /// The places in `keyed` of the slots within `offsets`.
    pub fn slots(&self, offsets: &Range<u64>) -> Range<usize> {
        let place = |offset| self.keyed.partition_point(|slot| slot.offset < offset);
        place(offsets.start)..place(offsets.end)
    }

    /// The state of the keyed message at `offset`, which the lease was given.
    pub fn state(&mut self, offset: u64) -> &mut SlotState {
        let place = self.keyed.binary_search_by_key(&offset, |slot| slot.offset);
        &mut self.keyed[place.expect("a leased message has a slot")].state
    }

    pub fn contains(&self, offset: u64) -> bool {
        let slots = &self.keyed[self.slots(&(offset..offset + 1))];
        self.plain.set.contains(&offset) || slots.iter().any(|slot| slot.state != SlotState::Gone)
    }

    fn keyed_ranges(&self) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        for slot in self.keyed.iter().filter(|slot| slot.state != SlotState::Gone) {
            push_range(&mut ranges, slot.offset..slot.offset + 1);
        }
        ranges
    }

    /// Every offset that it still holds, ascending.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let mut parts = self.keyed_ranges();
        parts.extend(self.plain.set.iter().cloned());
        parts.sort_by_key(|range| range.start);
        let mut ranges = Vec::with_capacity(parts.len());
        parts.into_iter().for_each(|part| push_range(&mut ranges, part));
        ranges
    }
}
