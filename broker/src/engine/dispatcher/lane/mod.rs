//! One queue as one dispatcher sees it: offsets only, never bodies.
//!
//! Each unfinished message before the cursor is in exactly one place: ready, resting until a
//! back-off ends, doomed, held by a lease, or waiting behind an earlier message of its key. So are
//! those beyond the cursor that were looked for, such as the ones with a priority. Every
//! change to `progress` is mirrored in `delta`, so the ledger follows once that is logged.

mod leasing;
mod levels;
mod scanning;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use apogee_proto::v1::{DeadReason, Order};
pub use leasing::{Quota, Setback, Standing};

use self::levels::{Level, LevelSummary};
use super::{Policy, hold::Pool, keys::Keys, suspects::Suspects};
use crate::engine::{
    Offsets, OrderKey,
    clock::Now,
    ledger::{Bounds, Delta, Progress, Retry},
};

/// How long a lane waits for its keys to make room before it looks beyond them. Looking makes keys
/// fall behind, which is wasted work if they are only busy.
const PATIENCE: Duration = Duration::from_millis(50);
const KEY_SHARE_MAX: usize = 1024;
/// How far beyond its logged progress an earlier dispatcher is believed to have delivered keyed
/// messages. To check an ack of one, all before it are taken in hand.
const UNLOGGED_SPAN_MAX: u64 = 1 << 20;

/// What a lane is told with every call.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub policy: &'a Policy,
    pub now: Now,
    /// About how many keyed offsets this lane may keep in hand.
    pub window: usize,
}

#[derive(Debug)]
pub struct Lane {
    pub progress: Progress,
    pub delta: Delta,
    /// Messages whose delivery failed since the last proposal.
    pub failed: Vec<Range<u64>>,
    pub bounds: Bounds,
    pub suspects: Suspects,
    cursor: u64,
    /// Up to here the scan only finds again what an earlier dispatcher had in hand.
    restored_at: u64,
    restored_at_max: u64,
    /// The end of the messages that were taken in hand ahead of the cursor.
    met_end: u64,
    /// Messages that were taken in hand from their loans, so that the scan must pass them by.
    inherited: Offsets,
    /// Every unfinished message in hand that has no key.
    plain: Offsets,
    keys: Keys,
    /// Of level 0.
    ready: Pool,
    /// Empty until the queue has a message with a priority.
    levels: Vec<Level>,
    doomed: Pool,
    /// The latest dead letters.
    buried: Offsets,
    resting_heads: BTreeMap<u64, OrderKey>,
    /// When each resting stretch of offsets wakes.
    alarms: BTreeSet<(Instant, u64, u64)>,
    /// A key's delivery stops short of this offset, which the oldest key sets. That keeps the keys
    /// in step, so that a delivery's messages lie in few runs.
    horizon: u64,
    /// While it has no room for more keyed offsets: when its [`PATIENCE`] ends.
    crowded_until: Option<Instant>,
    /// The last scan was a rescan, so the cursor has the next turn.
    caught_up_last: bool,
}

/// What a dispatcher needs to know of a lane to choose among many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// In all levels.
    pub ready: u64,
    pub levels: LevelSummary,
    pub doomed: bool,
    pub hungry: bool,
    /// It has messages to scan, and is short of ready ones.
    pub short: bool,
    /// It also has room for them.
    pub roomy: bool,
    /// It has yet to find again what an earlier dispatcher had in hand.
    pub restoring: bool,
    pub dirty: bool,
    pub alarm: Option<Instant>,
    pub keys: usize,
    pub ranges: usize,
}

impl Lane {
    pub fn new(progress: Progress) -> Self {
        let mut keys = Keys::default();
        progress.behind.iter().for_each(|(&key, &from)| keys.restore_behind(key, from));
        let mut inherited = Offsets::default();
        for (&offset, loan) in &progress.loans {
            keys.restore_leased(loan.key, offset);
            inherited.insert(offset..offset + 1);
        }
        let restored_at = progress.scanned.unwrap_or(progress.end());
        let mut lane = Self {
            restored_at,
            restored_at_max: restored_at + UNLOGGED_SPAN_MAX,
            met_end: inherited.end(),
            inherited,
            progress,
            delta: Delta::default(),
            failed: Vec::new(),
            bounds: Bounds::default(),
            suspects: Suspects::default(),
            cursor: 0,
            plain: Offsets::default(),
            keys,
            ready: Pool::default(),
            levels: Vec::new(),
            doomed: Pool::default(),
            buried: Offsets::default(),
            resting_heads: BTreeMap::new(),
            alarms: BTreeSet::new(),
            horizon: 0,
            crowded_until: None,
            caught_up_last: false,
        };
        lane.move_cursor(0);
        lane
    }

    pub fn summary(&mut self, context: Context<'_>) -> Summary {
        let restoring = self.cursor < self.restored_at;
        let roomy = restoring || self.keys.in_hand() < context.window / 2;
        let now = context.now.instant;
        self.crowded_until = if roomy { None } else { self.crowded_until.or(Some(now + PATIENCE)) };
        let patient_until = self.crowded_until.filter(|&until| until > now);
        let wanted = restoring || (self.ready.units() as usize) < context.window / 16;
        let allowed = roomy || patient_until.is_none() && context.policy.order != Order::Queue;
        let short = self.cursor < self.bounds.end && wanted && allowed;
        let levels = self.level_summary(context);
        Summary {
            ready: self.ready.units() + levels.ready,
            levels,
            doomed: self.doomed.units() > 0,
            hungry: self.keys.any_hungry() && !restoring && self.cursor <= self.bounds.end,
            short,
            roomy: short && roomy,
            restoring: short && restoring,
            dirty: !self.delta.is_empty(),
            alarm: self.alarms.first().map(|alarm| alarm.0).into_iter().chain(patient_until).min(),
            keys: self.keys.len(),
            ranges: self.progress.passed.pieces() + self.progress.retries.len(),
        }
    }

    /// Follows the queue as it grows or is purged. A key whose message is out stays held.
    pub fn set_bounds(&mut self, bounds: Bounds, context: Context<'_>) {
        let purged = bounds.low > self.bounds.low;
        self.bounds = bounds;
        if !purged {
            return;
        }
        self.finish_plain(0..bounds.low);
        self.finish(0..bounds.low);
        self.move_cursor(self.cursor);
        for name in self.keys.names() {
            let key = self.keys.get(name);
            if let Some(&head) =
                key.hand.front().filter(|&&head| key.leased == 0 && head < bounds.low)
            {
                self.remove_head(head);
                self.retire(name, 0, context);
            }
        }
    }

    /// Whether it has yet to find again what an earlier dispatcher had in hand.
    pub fn is_restoring(&self) -> bool {
        self.cursor < self.restored_at.min(self.bounds.end)
    }

    /// What has changed since the last call.
    pub fn take_delta(&mut self) -> Delta {
        let scanned = self.cursor.max(self.restored_at).max(self.inherited.end());
        self.progress.scanned = Some(scanned).filter(|&scanned| scanned < self.progress.end());
        self.delta.scanned = self.progress.scanned;
        std::mem::take(&mut self.delta)
    }

    pub fn doom(&mut self, offsets: Range<u64>, reason: DeadReason) {
        self.edit_retries(offsets, |retry| Retry { doom: Some(reason), ..retry });
    }

    /// Makes ready what has rested long enough.
    pub fn wake(&mut self, now: Instant) {
        while let Some(&(_, start, end)) = self.alarms.first().filter(|alarm| alarm.0 <= now) {
            self.alarms.pop_first();
            self.ready.plain.extend(self.plain.within(start..end));
            self.promote(start..end);
            self.ready.heads.extend(self.resting_heads.extract_if(start..end, |_, _| true));
        }
    }

    fn edit_retries(&mut self, offsets: Range<u64>, edit: impl Fn(Retry) -> Retry) {
        for offsets in self.progress.passed.gaps(offsets) {
            for (offsets, retry) in self.progress.retries_in(offsets) {
                if edit(retry) != retry {
                    self.progress.set_retry(offsets.clone(), edit(retry));
                    self.delta.retries.insert(offsets, edit(retry));
                }
            }
        }
    }

    fn schedule_plain(&mut self, offsets: Range<u64>, context: Context<'_>) {
        for (offsets, retry) in self.progress.retries_in(offsets) {
            if let Some(pool) = self.pool_for(&offsets, retry, context.now) {
                pool.plain.insert(offsets.clone());
                self.promote(offsets);
            }
        }
    }

    #[inline]
    fn schedule_head(&mut self, head: u64, key: OrderKey, context: Context<'_>) {
        match self.pool_for(&(head..head + 1), self.progress.retry(head), context.now) {
            Some(pool) => pool.heads.insert(head, key),
            None => self.resting_heads.insert(head, key),
        };
    }

    /// The pool that `offsets` belong in, or `None` if they must rest, and then it sets their alarm.
    #[inline]
    fn pool_for(&mut self, offsets: &Range<u64>, retry: Retry, now: Now) -> Option<&mut Pool> {
        if retry.doom.is_some() {
            return Some(&mut self.doomed);
        }
        if retry.not_before <= now.time {
            return Some(&mut self.ready);
        }
        let rest = Duration::from_millis(retry.not_before.0 - now.time.0);
        self.alarms.insert((now.instant + rest, offsets.start, offsets.end));
        None
    }

    /// Drops the first `count` of a key's hand. If none is out then, its next message gets its turn.
    #[inline]
    fn retire(&mut self, name: OrderKey, count: usize, context: Context<'_>) {
        let share = self.key_share(context);
        let mut head = self.keys.retire(name, count, share);
        if head.is_some_and(|head| head < self.bounds.low) {
            let purged =
                self.keys.get(name).hand.partition_point(|&offset| offset < self.bounds.low);
            head = self.keys.retire(name, purged, share);
        }
        if let Some(head) = head {
            self.schedule_head(head, name, context);
        }
    }

    fn remove_head(&mut self, offset: u64) -> Option<OrderKey> {
        let places = [&mut self.ready.heads, &mut self.resting_heads, &mut self.doomed.heads];
        places.into_iter().find_map(|heads| heads.remove(&offset))
    }

    /// Finishes those of `offsets` that have no key, wherever they are.
    fn finish_plain(&mut self, offsets: Range<u64>) {
        self.ready.plain.remove(offsets.clone());
        self.doomed.plain.remove(offsets.clone());
        self.plain.take(offsets).into_iter().for_each(|offsets| self.finish(offsets));
    }

    fn finish(&mut self, offsets: Range<u64>) {
        if !offsets.is_empty() {
            self.finish_in_levels(&offsets);
            self.suspects.forget(offsets.clone());
            self.progress.pass(offsets.clone());
            self.delta.pass(offsets);
        }
    }

    fn set_behind(&mut self, key: OrderKey, from: Option<u64>) {
        self.progress.set_behind(key, from);
        self.delta.behind.insert(key, from);
    }

    /// Moves the cursor to the first offset from `offset` on that is not passed.
    fn move_cursor(&mut self, offset: u64) {
        self.cursor = self.progress.passed.first_gap(offset);
    }

    /// How many offsets one key may keep in hand.
    #[inline]
    fn key_share(&self, context: Context<'_>) -> usize {
        match context.policy.order {
            Order::Queue => usize::MAX,
            _ => (2 * context.window / self.keys.len().max(1)).clamp(2, KEY_SHARE_MAX),
        }
    }
}
