//! The unfinished messages of each order key in one queue.
//!
//! A key keeps only its oldest few offsets in hand. Past its share it falls *behind*: the cursor
//! passes the rest, and the key remembers where they begin. When it has worked off half of its hand
//! it is *hungry*, and one rescan of the key column refills every key that is behind in that region.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
};

use super::scan::Stretch;
use crate::engine::OrderKey;

#[derive(Debug, Default)]
pub struct Keys {
    keys: foldhash::HashMap<OrderKey, Key>,
    /// The offsets in all hands.
    in_hand: usize,
    /// By the offset that they are behind from.
    behind: BTreeSet<(u64, OrderKey)>,
    hungry: BTreeSet<(u64, OrderKey)>,
    /// Rescans sweep upwards from here and wrap around, so that no key starves the others.
    sweep: u64,
}

#[derive(Debug, Default)]
pub struct Key {
    /// Ascending. The first `leased` are out, all in one delivery.
    pub hand: VecDeque<u64>,
    pub leased: usize,
    /// The most that its last delivery was allowed. It doubles while deliveries succeed, so a key
    /// that hangs or fails at once ties up one message of its consumer's credit.
    pub burst: usize,
    behind_from: Option<u64>,
}

/// What one rescan gave a key.
#[derive(Debug)]
pub struct Refill {
    pub key: OrderKey,
    pub was_empty: bool,
    pub behind_from: Option<u64>,
}

impl Keys {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn in_hand(&self) -> usize {
        self.in_hand
    }

    pub fn names(&self) -> Vec<OrderKey> {
        let mut names: Vec<_> = self.keys.keys().copied().collect();
        names.sort_unstable();
        names
    }

    pub fn get(&mut self, name: OrderKey) -> &mut Key {
        self.keys.get_mut(&name).expect("a key lives while it has messages")
    }

    /// Whether some key is behind from `offset` or earlier.
    pub fn any_behind_at(&self, offset: u64) -> bool {
        self.behind.first().is_some_and(|&(from, _)| from <= offset)
    }

    pub fn restore_behind(&mut self, name: OrderKey, from: u64) {
        self.keys.entry(name).or_default().behind_from = Some(from);
        self.behind.insert((from, name));
        self.hungry.insert((from, name));
    }

    /// Takes in hand a key's next message, which an earlier dispatcher leased.
    pub fn restore_leased(&mut self, name: OrderKey, offset: u64) {
        let key = self.keys.entry(name).or_default();
        key.hand.push_back(offset);
        key.leased += 1;
        self.in_hand += 1;
    }

    /// Takes newly scanned `offsets` in hand, as far as `share` allows.
    #[inline]
    pub fn admit(&mut self, name: OrderKey, offsets: Range<u64>, share: usize) -> Admitted {
        let key = self.keys.entry(name).or_default();
        let room = share.saturating_sub(key.hand.len()) as u64;
        let until = key
            .behind_from
            .unwrap_or(offsets.start.saturating_add(room))
            .clamp(offsets.start, offsets.end);
        let is_head = key.hand.is_empty() && until > offsets.start;
        key.hand.extend(offsets.start..until);
        self.in_hand += (until - offsets.start) as usize;
        let fell_behind = until < offsets.end && key.behind_from.is_none();
        if fell_behind {
            key.behind_from = Some(until);
            self.behind.insert((until, name));
        }
        Admitted { until, is_head, fell_behind }
    }

    /// Drops the first `count` offsets of a key's hand, and returns its head if that is not leased.
    #[inline]
    pub fn retire(&mut self, name: OrderKey, count: usize, share: usize) -> Option<u64> {
        let key = self.keys.get_mut(&name).expect("a key lives while it has messages");
        key.hand.drain(..count);
        key.leased = key.leased.saturating_sub(count);
        self.in_hand -= count;
        let head = key.hand.front().copied().filter(|_| key.leased == 0);
        match key.behind_from {
            Some(from) if key.hand.len() <= share / 2 => drop(self.hungry.insert((from, name))),
            None if key.hand.is_empty() => drop(self.keys.remove(&name)),
            _ => {}
        }
        head
    }

    pub fn any_hungry(&self) -> bool {
        !self.hungry.is_empty()
    }

    /// Where the next rescan begins, for which key, and how many messages that key has room for.
    pub fn next_hungry(&self, share: usize) -> Option<(u64, OrderKey, u64)> {
        let &(from, name) =
            self.hungry.range((self.sweep, OrderKey::MIN)..).next().or(self.hungry.first())?;
        Some((from, name, share.saturating_sub(self.keys[&name].hand.len()).max(1) as u64))
    }

    /// Refills every key that is behind within `offsets` from the `stretches` found there, and adds
    /// what they take to `taken`. A key that gets as far as `cursor` has caught up.
    pub fn catch_up(
        &mut self,
        offsets: Range<u64>,
        stretches: &[Stretch],
        cursor: u64,
        share: usize,
        taken: &mut Vec<Range<u64>>,
    ) -> Vec<Refill> {
        self.sweep = offsets.end;
        let region = (offsets.start, OrderKey::MIN)..=(offsets.end, OrderKey::MAX);
        let chasers: Vec<_> = self.behind.extract_if(region, |_| true).collect();
        // For each: where it is behind from, what it had in hand, and the first offset it left.
        let mut chase: foldhash::HashMap<_, _> = chasers
            .iter()
            .map(|&(from, name)| (name, (from, self.keys[&name].hand.len(), None)))
            .collect();

        for Stretch { offsets, key } in stretches {
            let Some((name, (from, _, left @ None))) =
                key.and_then(|name| Some((name, chase.get_mut(&name)?)))
            else {
                continue;
            };
            let hand = &mut self.get(name).hand;
            let start = offsets.start.max(*from);
            let until =
                start.saturating_add(share.saturating_sub(hand.len()) as u64).min(offsets.end);
            if start < until {
                hand.extend(start..until);
                crate::engine::push_range(taken, start..until);
            }
            *left = Some(until).filter(|_| until < offsets.end);
        }

        let mut refills = Vec::new();
        for (from, name) in chasers {
            let (_, had, left) = chase[&name];
            let behind_from = left.or(Some(offsets.end).filter(|&end| end < cursor));
            self.hungry.remove(&(from, name));
            self.behind.extend(behind_from.map(|from| (from, name)));
            let key = self.get(name);
            key.behind_from = behind_from;
            let gained = key.hand.len() - had;
            self.in_hand += gained;
            self.retire(name, 0, share);
            if gained > 0 || behind_from.is_none() {
                refills.push(Refill { key: name, was_empty: had == 0 && gained > 0, behind_from });
            }
        }
        refills
    }
}

/// What [`Keys::admit`] did.
#[derive(Clone, Copy, Debug)]
pub struct Admitted {
    /// The offsets from here on were not taken.
    pub until: u64,
    /// The first offset is now the key's oldest.
    pub is_head: bool,
    pub fell_behind: bool,
}
