//! One queue as one dispatcher sees it: offsets only, never bodies.
//!
//! Each unfinished message before the cursor is in exactly one place: ready, resting until a
//! back-off ends, doomed, held by a lease, or waiting behind an earlier message of its key. Every
//! change to `progress` is mirrored in `delta`, so the ledger follows once that is logged.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use apogee_proto::v1::{DeadReason, Order};
use apogee_storage::{QueueId, Timestamp};
use rangemap::RangeSet;

use super::{
    Policy,
    hold::{Hold, Offsets, Pool, Slot, SlotState},
    keys::Keys,
    scan::{Purpose, Scan},
};
use crate::engine::{
    Error, OrderKey, Result,
    clock::Now,
    ledger::{Bounds, Delta, Loan, Progress, Retry},
    push_range,
};

/// The most offsets that one scan covers.
const SCAN_SPAN: u64 = 1 << 16;
const KEY_SHARE_MAX: usize = 1024;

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
    cursor: u64,
    /// Up to here the scan only finds again what an earlier dispatcher had in hand.
    restored_at: u64,
    /// Messages that were taken in hand from their loans, so that the scan must pass them by.
    inherited: RangeSet<u64>,
    /// Every unfinished message before the cursor that has no key.
    plain: Offsets,
    keys: Keys,
    ready: Pool,
    doomed: Pool,
    resting_heads: BTreeMap<u64, OrderKey>,
    /// When each resting stretch of offsets wakes.
    alarms: BTreeSet<(Instant, u64, u64)>,
    /// The last scan was a rescan, so the cursor has the next turn.
    caught_up_last: bool,
}

/// What a dispatcher needs to know of a lane to choose among many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub ready: u64,
    pub doomed: bool,
    pub hungry: bool,
    /// It has messages to scan, and is short of ready ones.
    pub short: bool,
    /// It also has room for them.
    pub roomy: bool,
    pub dirty: bool,
    pub alarm: Option<Instant>,
    pub keys: usize,
    pub ranges: usize,
}

/// The most that one lease may take.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub messages: u64,
    /// See [`Pool::units`].
    pub units: u64,
    /// Of the taker, whose credit the keys share.
    pub prefetch: u64,
}

/// Why messages come back unfinished.
#[derive(Clone, Copy, Debug)]
pub enum Setback {
    Released,
    /// Retry after this long, or else after the group's back-off.
    Failed(Option<Duration>),
    Rejected,
}

impl Lane {
    pub fn new(progress: Progress) -> Self {
        let mut keys = Keys::default();
        progress.behind.iter().for_each(|(&key, &from)| keys.restore_behind(key, from));
        let mut inherited = RangeSet::new();
        for (&offset, loan) in &progress.loans {
            keys.restore_leased(loan.key, offset);
            inherited.insert(offset..offset + 1);
        }
        let passed_end = progress.passed.last().map_or(0, |offsets| offsets.end);
        let retries_end = progress.retries.last_range_value().map_or(0, |(offsets, _)| offsets.end);
        let mut lane = Self {
            restored_at: passed_end.max(retries_end),
            inherited,
            progress,
            delta: Delta::default(),
            failed: Vec::new(),
            bounds: Bounds::default(),
            cursor: 0,
            plain: Offsets::default(),
            keys,
            ready: Pool::default(),
            doomed: Pool::default(),
            resting_heads: BTreeMap::new(),
            alarms: BTreeSet::new(),
            caught_up_last: false,
        };
        lane.move_cursor(0);
        lane
    }

    pub fn summary(&self, context: Context<'_>) -> Summary {
        let restoring = self.cursor < self.restored_at;
        let roomy = restoring || self.keys.in_hand() < context.window / 2;
        let wanted = restoring || (self.ready.units() as usize) < context.window / 16;
        let short = self.cursor < self.bounds.end
            && wanted
            && (roomy || context.policy.order != Order::Queue);
        Summary {
            ready: self.ready.units(),
            doomed: self.doomed.units() > 0,
            hungry: self.keys.any_hungry() && !restoring && self.cursor <= self.bounds.end,
            short,
            roomy: short && roomy,
            dirty: !self.delta.is_empty(),
            alarm: self.alarms.first().map(|alarm| alarm.0),
            keys: self.keys.len(),
            ranges: self.progress.passed.len() + self.progress.retries.len(),
        }
    }

    /// Whether it can have leased the last of `offsets`.
    pub fn has_scanned(&self, offsets: &Range<u64>) -> bool {
        offsets.end <= self.cursor || self.inherited.contains(&(offsets.end - 1))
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

    /// The next scan: a rescan if `hungry`, the cursor's if `advance`, and by turns if both.
    pub fn next_scan(
        &mut self,
        queue: QueueId,
        hungry: bool,
        advance: bool,
        context: Context<'_>,
    ) -> Scan {
        let chased = self
            .keys
            .next_hungry(self.key_share(context))
            .filter(|_| hungry && !(advance && self.caught_up_last));
        self.caught_up_last = chased.is_some();
        let order = context.policy.order;
        let (offsets, purpose) = match chased {
            Some((from, key, wanted)) => {
                let end = self.cursor.min(from.max(self.bounds.low) + SCAN_SPAN);
                (from..end.max(from), Purpose::CatchUp { key, wanted })
            }
            None => {
                let span = if order == Order::Queue { context.window as u64 } else { SCAN_SPAN };
                let stretches_max = context.window / 4;
                (
                    self.cursor..self.bounds.end.min(self.cursor + span),
                    Purpose::Advance { stretches_max },
                )
            }
        };
        Scan { queue, offsets, order, purpose, stretches: Vec::new() }
    }

    pub fn scanned(&mut self, mut scan: Scan, context: Context<'_>) {
        if let Purpose::Advance { .. } = scan.purpose {
            return self.advance(&scan, context);
        }
        let low = self.bounds.low;
        scan.stretches.retain(|stretch| stretch.offsets.end > low);
        scan.stretches
            .iter_mut()
            .take(1)
            .for_each(|first| first.offsets.start = first.offsets.start.max(low));
        let (mut taken, share) = (Vec::new(), self.key_share(context));
        let refills =
            self.keys.catch_up(scan.offsets, &scan.stretches, self.cursor, share, &mut taken);
        for offsets in taken {
            self.progress.passed.remove(offsets.clone());
            self.delta.passed.insert(offsets, false);
        }
        for refill in refills {
            self.set_behind(refill.key, refill.behind_from);
            if refill.was_empty {
                self.retire(refill.key, 0, context);
            }
        }
    }

    fn advance(&mut self, scan: &Scan, context: Context<'_>) {
        let unpassed: Vec<_> = self
            .progress
            .passed
            .gaps(&(self.cursor.min(scan.offsets.end)..scan.offsets.end))
            .flat_map(|gap| self.inherited.gaps(&gap).collect::<Vec<_>>())
            .collect();
        let mut passed = Vec::new();
        let mut stretches = &scan.stretches[..];
        for gap in unpassed {
            stretches =
                &stretches[stretches.partition_point(|stretch| stretch.offsets.end <= gap.start)..];
            let mut next = gap.start;
            for stretch in stretches.iter().take_while(|stretch| stretch.offsets.start < gap.end) {
                let offsets =
                    stretch.offsets.start.max(gap.start)..stretch.offsets.end.min(gap.end);
                if next < offsets.start {
                    push_range(&mut passed, next..offsets.start);
                }
                next = self.admit(offsets, stretch.key, context);
            }
            if next < gap.end {
                push_range(&mut passed, next..gap.end);
            }
        }
        passed.into_iter().for_each(|offsets| self.finish(offsets));
        self.move_cursor(self.cursor.max(scan.offsets.end));
    }

    /// Takes `offsets` in hand, and returns the end of those that it had room for.
    #[inline]
    fn admit(&mut self, offsets: Range<u64>, key: Option<OrderKey>, context: Context<'_>) -> u64 {
        let Some(key) = key else {
            self.plain.insert(offsets.clone());
            self.schedule_plain(offsets.clone(), context);
            return offsets.end;
        };
        let restored = self.restored_at.min(offsets.end).saturating_sub(offsets.start) as usize;
        let share = match restored {
            0 => self.key_share(context),
            _ => self.keys.in_hand() + restored,
        };
        let admitted = self.keys.admit(key, offsets.clone(), share);
        if admitted.is_head {
            self.schedule_head(offsets.start, key, context);
        }
        if admitted.fell_behind {
            self.set_behind(key, Some(admitted.until));
        }
        admitted.until
    }

    /// Leases the oldest ready messages, or the oldest doomed ones.
    pub fn take(&mut self, doomed: bool, quota: &mut Quota, context: Context<'_>) -> Hold {
        let pool = if doomed { &mut self.doomed } else { &mut self.ready };
        let mut hold = Hold::default();
        let by_queue = context.policy.order == Order::Queue;
        let fair = (quota.prefetch as usize / self.keys.len().max(4)).max(1);
        while quota.messages > 0 && quota.units > 0 {
            let next_head = pool.heads.first_key_value().map_or(u64::MAX, |(&head, _)| head);
            if let Some(first) = pool.plain.first().filter(|first| first.start < next_head) {
                let count = (first.end - first.start).min(quota.messages).min(quota.units);
                pool.plain.remove(first.start..first.start + count);
                hold.plain.insert(first.start..first.start + count);
                quota.messages -= count;
                quota.units -= count;
                continue;
            }
            let Some((head, name)) = pool.heads.pop_first() else { break };
            let key = self.keys.get(name);
            let burst =
                if doomed || by_queue { usize::MAX } else { (key.streak * 2).clamp(1, fair) };
            // A message that has failed goes alone, and a doomed one only with others that are.
            let retries = &self.progress.retries;
            let troubled = |offset| {
                retries.get(&offset).is_some_and(|retry| retry.failures > 0 || retry.doom.is_some())
            };
            let follows = |&&offset: &&u64| match doomed {
                true => retries.get(&offset).is_some_and(|retry| retry.doom.is_some()),
                false => retries.is_empty() || !troubled(head) && !troubled(offset),
            };
            let followers = key
                .hand
                .iter()
                .take(burst.min(quota.messages as usize))
                .skip(1)
                .take_while(follows);
            key.leased = 1 + followers.count();
            key.streak = key.leased;
            let slot = |&offset: &u64| Slot { offset, key: name, state: SlotState::Out };
            hold.keyed.extend(key.hand.iter().take(key.leased).map(slot));
            quota.messages -= key.leased as u64;
            quota.units -= 1;
        }
        hold.keyed.sort_unstable_by_key(|slot| slot.offset);
        hold.keyed_count = hold.keyed.len() as u64;
        hold
    }

    /// Finishes `offsets`. Those that `hold` does not have count as acked late.
    pub fn ack(
        &mut self,
        hold: &mut Hold,
        offsets: Range<u64>,
        context: Context<'_>,
    ) -> Result<()> {
        let mut held = 0;
        for part in hold.plain.remove(offsets.clone()) {
            held += part.end - part.start;
            self.plain.remove(part.clone());
            self.finish(part);
        }
        let mut finished = Vec::new();
        for place in hold.slots(&offsets) {
            let Slot { offset, key: name, state } = hold.keyed[place];
            if state == SlotState::Gone {
                continue;
            }
            held += 1;
            let key = self.keys.get(name);
            if key.hand[0] != offset {
                hold.keyed[place].state = SlotState::AckedEarly;
                continue;
            }
            hold.keyed[place].state = SlotState::Gone;
            push_range(&mut finished, offset..offset + 1);
            let mut count = 1;
            // Later messages that were acked early finish with it.
            while count < key.leased
                && key.hand[count] >= offsets.end
                && *hold.state(key.hand[count]) == SlotState::AckedEarly
            {
                *hold.state(key.hand[count]) = SlotState::Gone;
                push_range(&mut finished, key.hand[count]..key.hand[count] + 1);
                count += 1;
            }
            hold.keyed_count -= count as u64;
            self.retire(name, count, context);
        }
        for offsets in finished {
            self.end_loans(offsets.clone());
            self.finish(offsets);
        }
        if held == offsets.end - offsets.start { Ok(()) } else { self.ack_late(offsets, context) }
    }

    /// An ack whose lease has ended takes effect, unless it could put a key in two consumers' hands.
    fn ack_late(&mut self, offsets: Range<u64>, context: Context<'_>) -> Result<()> {
        // Its key may be behind, and then being passed does not make a message finished.
        let mut lost =
            self.keys.any_behind_at(offsets.end - 1) && self.progress.passed.overlaps(&offsets);
        self.finish_plain(offsets.clone());
        let unscanned = offsets.start.max(self.cursor).min(offsets.end)..offsets.end;
        let unscanned: Vec<_> = self.inherited.gaps(&unscanned).collect();
        unscanned.into_iter().for_each(|offsets| self.finish(offsets));
        self.move_cursor(self.cursor);
        let keyed: Vec<_> = self.progress.passed.gaps(&offsets).collect();
        for offset in keyed.into_iter().flatten() {
            match self.remove_head(offset) {
                Some(name) => {
                    self.finish(offset..offset + 1);
                    self.retire(name, 1, context);
                }
                None => lost = true,
            }
        }
        if lost { Err(Error::LeaseLost) } else { Ok(()) }
    }

    /// Takes `offsets` back from `hold`, and with each the later messages of its key.
    pub fn give_back(
        &mut self,
        hold: &mut Hold,
        offsets: Range<u64>,
        setback: Setback,
        context: Context<'_>,
    ) {
        for part in hold.plain.remove(offsets.clone()) {
            for unfinished in self.plain.within(part) {
                self.set_back(unfinished.clone(), setback, context);
                self.schedule_plain(unfinished, context);
            }
        }
        for place in hold.slots(&offsets) {
            let Slot { offset, key: name, state } = hold.keyed[place];
            if state != SlotState::Out {
                continue;
            }
            let key = self.keys.get(name);
            let kept = key.hand.partition_point(|&earlier| earlier < offset);
            let returned: Vec<_> = key.hand.range(kept..key.leased).copied().collect();
            key.leased = kept;
            key.streak = if let Setback::Released = setback { key.streak } else { 0 };
            hold.keyed_count -= returned.len() as u64;
            for later in returned {
                *hold.state(later) = SlotState::Gone;
                self.end_loans(later..later + 1);
            }
            self.set_back(offset.max(self.bounds.low)..offset + 1, setback, context);
            self.retire(name, 0, context);
        }
    }

    /// Records that `lease` has the keyed messages of `hold` until `until`.
    pub fn lend(&mut self, hold: &Hold, lease: u64, until: Timestamp) {
        for slot in hold.keyed.iter().filter(|slot| slot.state != SlotState::Gone) {
            let loan = Loan { key: slot.key, lease, until };
            self.progress.loans.insert(slot.offset, loan);
            self.delta.loans.insert(slot.offset, Some(loan));
        }
    }

    fn end_loans(&mut self, offsets: Range<u64>) {
        let ended = self.progress.loans.extract_if(offsets, |_, _| true);
        self.delta.loans.extend(ended.map(|(offset, _)| (offset, None)));
    }

    pub fn doom(&mut self, offsets: Range<u64>, reason: DeadReason) {
        self.edit_retries(offsets, |retry| Retry { doom: Some(reason), ..retry });
    }

    /// Makes ready what has rested long enough.
    pub fn wake(&mut self, now: Instant) {
        while let Some(&(_, start, end)) = self.alarms.first().filter(|alarm| alarm.0 <= now) {
            self.alarms.pop_first();
            self.plain
                .within(start..end)
                .into_iter()
                .for_each(|offsets| self.ready.plain.insert(offsets));
            self.ready.heads.extend(self.resting_heads.extract_if(start..end, |_, _| true));
        }
    }

    fn set_back(&mut self, offsets: Range<u64>, setback: Setback, context: Context<'_>) {
        let (delay, rejected) = match setback {
            _ if offsets.is_empty() => return,
            Setback::Released => return,
            Setback::Failed(delay) => (delay, false),
            Setback::Rejected => (None, true),
        };
        self.failed.push(offsets.clone());
        self.edit_retries(offsets, |retry| {
            let failures = retry.failures.saturating_add(1);
            let spent = context.policy.is_spent(failures).then_some(DeadReason::Attempts);
            let delay = delay.unwrap_or_else(|| context.policy.backoff(failures));
            let not_before = if delay.is_zero() { Timestamp(0) } else { context.now.after(delay) };
            Retry { failures, not_before, doom: rejected.then_some(DeadReason::Rejected).or(spent) }
        });
    }

    fn edit_retries(&mut self, offsets: Range<u64>, edit: impl Fn(Retry) -> Retry) {
        let unfinished: Vec<_> = self.progress.passed.gaps(&offsets).collect();
        for offsets in unfinished {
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
                pool.plain.insert(offsets);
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
        self.plain.remove(offsets).into_iter().for_each(|offsets| self.finish(offsets));
    }

    fn finish(&mut self, offsets: Range<u64>) {
        if !offsets.is_empty() {
            self.progress.pass(offsets.clone());
            if !self.delta.retries.is_empty() {
                self.delta.retries.remove(offsets.clone());
            }
            self.delta.passed.insert(offsets, true);
        }
    }

    fn set_behind(&mut self, key: OrderKey, from: Option<u64>) {
        self.progress.set_behind(key, from);
        self.delta.behind.insert(key, from);
    }

    /// Moves the cursor to the first offset from `offset` on that is not passed.
    fn move_cursor(&mut self, offset: u64) {
        self.cursor = self.progress.passed.get(&offset).map_or(offset, |passed| passed.end);
    }

    /// How many offsets one key may keep in hand.
    #[inline]
    fn key_share(&self, context: Context<'_>) -> usize {
        match context.policy.order {
            Order::Queue => usize::MAX,
            _ => (context.window / self.keys.len().max(1)).clamp(2, KEY_SHARE_MAX),
        }
    }
}
