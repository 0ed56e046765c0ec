//! How a lane finds the messages that have a priority, however far beyond its cursor they lie.
//!
//! Each level has a cursor of its own over the index's postings. What it finds is taken in hand
//! like any message without a key, and only waits its turn in another place. The lane's own cursor
//! still crosses every offset, so a level that stops looking delays messages and loses none.

use std::ops::Range;

use apogee_proto::v1::Order;
use apogee_storage::QueueId;

use super::{Context, Lane};
use crate::engine::{
    Offsets,
    dispatcher::scan::{Purpose, Scan},
    priority::{LEVELS, LevelEnds},
};

#[derive(Debug, Default)]
pub(super) struct Level {
    /// Its messages here have yet to be looked for.
    unscanned: Range<u64>,
    /// Those that were found and are unfinished.
    found: Offsets,
    pub ready: Offsets,
}

impl Level {
    fn is_short(&self, context: Context<'_>) -> bool {
        !self.unscanned.is_empty() && (self.ready.count() as usize) < context.window / 16
    }
}

/// What a dispatcher needs to know of a lane's levels above 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LevelSummary {
    pub ready: u64,
    pub found: usize,
    /// The highest level that has a message ready.
    pub top_ready: usize,
    /// The highest level that has messages to scan.
    pub top_unscanned: usize,
    /// Some level has messages to scan, and is short of ready ones.
    pub short: bool,
}

impl Lane {
    /// Learns where each level's messages end. Order by queue lets no message overtake another.
    pub fn set_level_ends(&mut self, ends: &LevelEnds, context: Context<'_>) {
        if context.policy.order == Order::Queue {
            return;
        }
        self.levels.resize_with(LEVELS, Level::default);
        for (level, &end) in self.levels.iter_mut().zip(ends) {
            level.unscanned = self.progress.passed.first_gap(level.unscanned.start)..end;
        }
    }

    /// A scan for each level that is short of ready messages.
    pub fn level_scans(&self, queue: QueueId, context: Context<'_>) -> Vec<Scan> {
        let short = self.levels.iter().enumerate().filter(|(_, level)| level.is_short(context));
        let scan = |(level, Level { unscanned, .. }): (usize, &Level)| {
            let offsets = unscanned.start.max(self.bounds.low)..unscanned.end;
            Scan::new(
                queue,
                offsets,
                Order::None,
                Purpose::Level { level, wanted: context.window / 8 },
            )
        };
        short.map(scan).collect()
    }

    pub(super) fn level_scanned(&mut self, level: usize, scan: &Scan, context: Context<'_>) {
        for stretch in &scan.stretches {
            for offsets in self.progress.passed.gaps(stretch.offsets.clone()) {
                let Level { found, ready, .. } = &mut self.levels[level];
                found.insert(offsets.clone());
                ready.extend(self.ready.plain.take(offsets.clone()));
                self.admit_ahead(offsets, level, context);
            }
        }
        self.levels[level].unscanned.start = self.progress.passed.first_gap(scan.offsets.end);
    }

    /// Moves the ready messages among `offsets` to the levels that they are known to have.
    pub(super) fn promote(&mut self, offsets: Range<u64>) {
        for Level { found, ready, .. } in self.levels.iter_mut().filter(|it| !it.found.is_empty()) {
            for offsets in found.within(offsets.clone()) {
                ready.extend(self.ready.plain.take(offsets));
            }
        }
    }

    pub(super) fn finish_in_levels(&mut self, offsets: &Range<u64>) {
        // They are mostly of the highest level that has any.
        let mut left = offsets.end - offsets.start;
        for Level { found, ready, .. } in self.levels.iter_mut().rev() {
            let before = found.count();
            found.remove(offsets.clone());
            ready.remove(offsets.clone());
            left -= before - found.count();
            if left == 0 {
                return;
            }
        }
    }

    pub(super) fn level_summary(&self, context: Context<'_>) -> LevelSummary {
        let mut summary = LevelSummary::default();
        for (number, level) in self.levels.iter().enumerate() {
            summary.ready += level.ready.count();
            summary.found += level.found.count() as usize;
            summary.short |= level.is_short(context);
            if !level.ready.is_empty() {
                summary.top_ready = number;
            }
            if !level.unscanned.is_empty() {
                summary.top_unscanned = number;
            }
        }
        summary
    }
}
