//! Sets of messages in one queue: those that wait their turn, and those that one lease holds.

use std::{collections::BTreeMap, ops::Range};

use crate::engine::{Offsets, OrderKey, push_range};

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
    pub any_acked_early: bool,
    /// The place after the slots that were last sought.
    next: usize,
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

    /// The places in `keyed` of the slots within `offsets`. It is quickest if calls go in order.
    pub fn seek(&mut self, offsets: &Range<u64>) -> Range<usize> {
        let start = match self.keyed.get(self.next) {
            Some(slot) if slot.offset == offsets.start => self.next,
            _ => self.keyed.partition_point(|slot| slot.offset < offsets.start),
        };
        self.next =
            start + self.keyed[start..].iter().take_while(|slot| slot.offset < offsets.end).count();
        start..self.next
    }

    /// The state of the keyed message at `offset`, which the lease was given.
    pub fn state(&mut self, offset: u64) -> &mut SlotState {
        let place = self.keyed.binary_search_by_key(&offset, |slot| slot.offset);
        &mut self.keyed[place.expect("a leased message has a slot")].state
    }

    pub fn contains(&self, offset: u64) -> bool {
        let place = self.keyed.binary_search_by_key(&offset, |slot| slot.offset);
        self.plain.contains(offset)
            || place.is_ok_and(|place| self.keyed[place].state != SlotState::Gone)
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
        parts.extend(self.plain.ranges());
        parts.sort_by_key(|range| range.start);
        let mut ranges = Vec::with_capacity(parts.len());
        parts.into_iter().for_each(|part| push_range(&mut ranges, part));
        ranges
    }
}
