//! How a lane learns of messages: by moving its cursor on, and by rescans for keys that are behind.

use std::ops::Range;

use apogee_proto::v1::Order;
use apogee_storage::QueueId;

use super::{Context, Lane};
use crate::engine::{
    OrderKey,
    dispatcher::scan::{Purpose, Scan, Stretch},
    push_range,
};

/// The most offsets that one scan covers.
const SCAN_SPAN: u64 = 1 << 16;

impl Lane {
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
        Scan::new(queue, offsets, order, purpose)
    }

    /// The parts of `offsets` that are unfinished, and that no scan has met.
    pub fn unmet(&self, offsets: Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = self.progress.passed.gaps(offsets.start.max(self.cursor)..offsets.end);
        if offsets.start < self.met_end {
            for met in [&self.inherited, &self.plain].into_iter().filter(|met| !met.is_empty()) {
                gaps = gaps.into_iter().flat_map(|gap| met.gaps(gap)).collect();
            }
        }
        gaps
    }

    pub fn scanned(&mut self, scan: Scan, context: Context<'_>) {
        match scan.purpose {
            Purpose::Advance { .. } => self.advance(&scan, context),
            Purpose::CatchUp { .. } => self.catch_up(scan, context),
            Purpose::Level { level, .. } => self.level_scanned(level, &scan, context),
            Purpose::Identify => self.identify(&scan, context),
        }
    }

    /// Takes in hand those of `offsets` that no scan has met. They must have no key.
    pub(super) fn admit_ahead(&mut self, offsets: Range<u64>, level: usize, context: Context<'_>) {
        for offsets in self.unmet(offsets) {
            self.met_end = self.met_end.max(offsets.end);
            if level > 0 && !self.progress.retries.overlaps(&offsets) {
                self.plain.insert(offsets.clone());
                self.levels[level].ready.insert(offsets);
            } else {
                self.admit(offsets, None, context);
            }
        }
    }

    /// A message with a key can be acked only once the cursor has found the key's earlier ones.
    fn identify(&mut self, scan: &Scan, context: Context<'_>) {
        for Stretch { offsets, key } in &scan.stretches {
            if key.is_none() {
                self.admit_ahead(offsets.clone(), 0, context);
            } else if offsets.end <= self.restored_at_max {
                self.restored_at = self.restored_at.max(offsets.end);
            }
        }
    }

    fn catch_up(&mut self, mut scan: Scan, context: Context<'_>) {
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
            self.delta.reopen(offsets);
        }
        for refill in refills {
            self.set_behind(refill.key, refill.behind_from);
            if refill.was_empty {
                self.retire(refill.key, 0, context);
            }
        }
    }

    fn advance(&mut self, scan: &Scan, context: Context<'_>) {
        let mut passed = Vec::new();
        let mut stretches = &scan.stretches[..];
        for gap in self.unmet(self.cursor..scan.offsets.end) {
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
        let owed = if restored == 0 { 0 } else { self.keys.in_hand() + restored };
        let share = self.key_share(context).max(owed);
        let admitted = self.keys.admit(key, offsets.clone(), share);
        if admitted.is_head {
            self.schedule_head(offsets.start, key, context);
        }
        if admitted.fell_behind {
            self.set_behind(key, Some(admitted.until));
        }
        admitted.until
    }
}
