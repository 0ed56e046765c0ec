//! How messages leave a lane under a lease, and how they finish or come back.

use std::{ops::Range, time::Duration};

use apogee_proto::v1::{self, DeadReason, Order, Outcome};
use apogee_storage::Timestamp;

use super::{Context, Lane};
use crate::engine::{
    Error, Offsets, Result,
    dispatcher::{
        Packing,
        hold::{Hold, Slot, SlotState},
        suspects::Suspects,
    },
    ledger::{Loan, Retry},
    limits,
};

/// Past this, a lane forgets the older half of its dead letters.
const BURIED_PIECES_MAX: usize = 4096;

/// The most that one lease may take.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub messages: u64,
    /// See [`Pool::units`].
    pub units: u64,
    /// About how many messages all keys together should have out.
    pub keyed_messages: u64,
    pub packing: Packing,
    /// A suspect was taken, and nothing may follow it.
    pub trial: bool,
}

impl Quota {
    pub fn is_spent(&self) -> bool {
        self.messages == 0 || self.units == 0 || self.trial
    }

    /// Removes from `ready` as much of its range `first` as it allows.
    fn take(&mut self, ready: &mut Offsets, first: Range<u64>, suspects: &Suspects) -> Range<u64> {
        let mut count = (first.end - first.start).min(self.messages).min(self.units);
        if let Some(suspect) = suspects.first_in(first.start..first.start + count) {
            (count, self.trial) = (suspect + 1 - first.start, true);
        }
        ready.remove(first.start..first.start + count);
        self.messages -= count;
        self.units = if self.packing == Packing::OneKey { 0 } else { self.units - count };
        first.start..first.start + count
    }
}

/// Why messages come back unfinished.
#[derive(Clone, Copy, Debug)]
pub enum Setback {
    Released,
    /// Retry after this long, or else after the group's back-off.
    Failed(Option<Duration>),
    Rejected,
}

/// What a dispatcher knows of the lease that an answer names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    Ended,
    /// An earlier dispatcher may have given it out, so its messages may lie beyond the cursor.
    Inherited,
    Unknown,
}

impl Lane {
    /// Leases the oldest ready messages of a priority level above 0.
    pub fn take_level(&mut self, level: usize, quota: &mut Quota) -> Hold {
        let (ready, mut hold) = (&mut self.levels[level].ready, Hold::default());
        while !quota.is_spent()
            && let Some(first) = { ready.ranges().next() }
        {
            hold.plain.insert(quota.take(ready, first, &self.suspects));
        }
        hold
    }

    /// Leases the oldest ready messages of level 0, or the oldest doomed ones.
    pub fn take(&mut self, doomed: bool, quota: &mut Quota, context: Context<'_>) -> Hold {
        let pool = if doomed { &mut self.doomed } else { &mut self.ready };
        let mut hold = Hold::default();
        let whole =
            doomed || context.policy.order == Order::Queue || quota.packing == Packing::Stretches;
        let one_key = quota.packing == Packing::OneKey;
        let fair = match one_key {
            true => quota.messages as usize,
            false => (quota.keyed_messages as usize / self.keys.len().max(8)).max(1),
        };
        while !quota.is_spent() {
            let next_head = pool.heads.first_key_value().map_or(u64::MAX, |(&head, _)| head);
            let first = if pool.plain.is_empty() { None } else { pool.plain.ranges().next() };
            if let Some(first) = first.filter(|first| first.start < next_head) {
                hold.plain.insert(quota.take(&mut pool.plain, first, &self.suspects));
                continue;
            }
            let Some((head, name)) = pool.heads.pop_first() else { break };
            let key = self.keys.get(name);
            if hold.keyed.is_empty() {
                self.horizon =
                    key.hand.get(fair).map_or(self.horizon, |&next| next.max(self.horizon));
            }
            key.burst = match quota.packing {
                Packing::Heads => 1,
                _ if whole => usize::MAX,
                _ => key.burst.saturating_mul(2).clamp(1, 2 * fair),
            };
            let horizon = if whole || key.hand.len() <= fair { u64::MAX } else { self.horizon };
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
                .take(key.burst.min(quota.messages as usize))
                .skip(1)
                .take_while(|&&offset| offset < horizon)
                .take_while(|&&offset| !self.suspects.contains(offset))
                .take_while(follows);
            quota.trial = self.suspects.contains(head);
            key.leased = 1 + if quota.trial { 0 } else { followers.count() };
            let slot = |&offset: &u64| Slot { offset, key: name, state: SlotState::Out };
            hold.keyed.extend(key.hand.iter().take(key.leased).map(slot));
            quota.messages -= key.leased as u64;
            quota.units = if one_key { 0 } else { quota.units - 1 };
        }
        hold.keyed.sort_unstable_by_key(|slot| slot.offset);
        hold.keyed_count = hold.keyed.len() as u64;
        hold
    }

    /// Applies an answer. Unless its lease is live, `hold` is empty.
    #[inline]
    pub fn answer(
        &mut self,
        hold: &mut Hold,
        standing: Standing,
        answer: &v1::Answer,
        context: Context<'_>,
    ) -> Result<()> {
        let offsets = answer.offset..answer.offset.saturating_add(answer.count.into());
        let delivered_end = match standing {
            Standing::Inherited => self.bounds.end,
            _ => self.cursor.max(self.met_end),
        };
        if offsets.is_empty() || offsets.end > delivered_end {
            return Err(Error::UnknownReceipt);
        }
        let setback = match Outcome::try_from(answer.outcome) {
            Ok(Outcome::Ack) => return self.ack(hold, offsets, context),
            // A message whose lease has ended is coming back anyway, so these two cannot fail.
            Ok(Outcome::Nack) => {
                Setback::Failed(answer.delay_ms.map(limits::check_retry_delay).transpose()?)
            }
            Ok(Outcome::Release) => Setback::Released,
            Ok(Outcome::Reject) if hold.contains(offsets.start) => Setback::Rejected,
            Ok(Outcome::Reject) => return Err(Error::LeaseLost),
            Err(unknown) => {
                return Err(Error::InvalidArgument(format!("the outcome has an {unknown}")));
            }
        };
        self.give_back(hold, offsets, setback, context);
        Ok(())
    }

    /// Finishes `offsets`. Those that `hold` does not have count as acked late.
    pub fn ack(
        &mut self,
        hold: &mut Hold,
        offsets: Range<u64>,
        context: Context<'_>,
    ) -> Result<()> {
        let mut held = 0;
        for part in hold.plain.take(offsets.clone()) {
            held += part.end - part.start;
            self.plain.remove(part.clone());
            self.finish(part);
        }
        let mut finished = 0..0;
        for place in hold.seek(&offsets) {
            let Slot { offset, key: name, state } = hold.keyed[place];
            if state == SlotState::Gone {
                continue;
            }
            held += 1;
            let key = self.keys.get(name);
            if key.hand[0] != offset {
                (hold.keyed[place].state, hold.any_acked_early) = (SlotState::AckedEarly, true);
                continue;
            }
            hold.keyed[place].state = SlotState::Gone;
            // Later messages that were acked early finish with it.
            let mut early = Vec::new();
            for &later in key.hand.range(1..if hold.any_acked_early { key.leased } else { 1 }) {
                if later < offsets.end || *hold.state(later) != SlotState::AckedEarly {
                    break;
                }
                *hold.state(later) = SlotState::Gone;
                early.push(later);
            }
            hold.keyed_count -= 1 + early.len() as u64;
            self.retire(name, 1 + early.len(), context);
            early.into_iter().for_each(|later| self.finish_keyed(later..later + 1));
            if finished.end != offset {
                self.finish_keyed(std::mem::replace(&mut finished, offset..offset));
            }
            finished.end += 1;
        }
        self.finish_keyed(finished);
        if held == offsets.end - offsets.start { Ok(()) } else { self.ack_late(offsets, context) }
    }

    /// An ack whose lease has ended takes effect, unless it could put a key in two consumers' hands.
    fn ack_late(&mut self, offsets: Range<u64>, context: Context<'_>) -> Result<()> {
        // Its key may be behind, and then being passed does not make a message finished.
        let mut lost = self.keys.any_behind_at(offsets.end - 1)
            && self.progress.passed.within(offsets.clone()).next().is_some();
        let buried = self.buried.within(offsets.clone()).next().is_some();
        self.finish_plain(offsets.clone());
        self.move_cursor(self.cursor);
        // A message that no scan has met may have a key, and the key earlier messages.
        lost |= !self.unmet(offsets.clone()).is_empty();
        let met = offsets.start..offsets.end.min(self.cursor.max(self.inherited.end()));
        for offset in self.progress.passed.gaps(met).into_iter().flatten() {
            match self.remove_head(offset) {
                Some(name) => {
                    self.finish(offset..offset + 1);
                    self.retire(name, 1, context);
                }
                None => lost = true,
            }
        }
        match () {
            () if buried => Err(Error::DeadLettered),
            () if lost => Err(Error::LeaseLost),
            () => Ok(()),
        }
    }

    /// Remembers that `offsets` became dead letters, so that a late ack is told.
    pub fn note_buried(&mut self, offsets: Range<u64>) {
        if self.buried.pieces() >= BURIED_PIECES_MAX {
            let middle = self.buried.ranges().nth(self.buried.ranges().count() / 2);
            self.buried.remove(0..middle.map_or(0, |middle| middle.end));
        }
        self.buried.insert(offsets);
    }

    /// Takes `offsets` back from `hold`, and with each the later messages of its key.
    pub fn give_back(
        &mut self,
        hold: &mut Hold,
        offsets: Range<u64>,
        setback: Setback,
        context: Context<'_>,
    ) {
        for part in hold.plain.take(offsets.clone()) {
            for unfinished in self.plain.within(part).collect::<Vec<_>>() {
                self.set_back(unfinished.clone(), setback, context);
                self.schedule_plain(unfinished, context);
            }
        }
        for place in hold.seek(&offsets) {
            let Slot { offset, key: name, state } = hold.keyed[place];
            if state != SlotState::Out {
                continue;
            }
            let key = self.keys.get(name);
            let kept = key.hand.partition_point(|&earlier| earlier < offset);
            let returned: Vec<_> = key.hand.range(kept..key.leased).copied().collect();
            key.leased = kept;
            key.burst = if let Setback::Released = setback { key.burst / 2 } else { 0 };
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

    fn finish_keyed(&mut self, offsets: Range<u64>) {
        if !self.progress.loans.is_empty() {
            self.end_loans(offsets.clone());
        }
        self.finish(offsets);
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
}
