//! Gives back the space of runs that nobody wants, and of everything in the log that is not a run.
//!
//! A segment is cleaned only if it is sealed and not the last, and lies wholly below both
//! checkpoints and the floor. No start replays it, then, and no follower asks for its entries.
//! Estimates choose the segments; what stays of them is decided run by run.
//!
//! | A segment that is | Is |
//! |---|---|
//! | Dead | Removed unread |
//! | At least half dead, and not dying fast | Rewritten, together with small neighbours |
//! | One of four or more small ones in a row | Merged with them |
//! | The last one, and half dead | Ended, so that it can be cleaned |

mod keep;
mod rewrite;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use foldhash::HashMap;
pub use keep::{Claim, Keep, Pins};
use parking_lot::Mutex;
pub use rewrite::Pace;

use self::keep::Samples;
use crate::error::Result;
use crate::index::Sheet;
use crate::log::manifest::Listing;
use crate::log::segment::FRAMES_START;
use crate::{LogId, LogIndex, Options, Store, StoreError};

/// A segment that has lost an eighth of its live bytes within this time will soon be dead anyway.
const SETTLE: Duration = Duration::from_secs(3);
const SETTLE_WHEN_SHORT: Duration = Duration::from_millis(500);
/// How long segments are left alone after they could not be cleaned.
const REST: Duration = Duration::from_secs(60);
const REST_WHEN_FULL: Duration = Duration::from_secs(2);
/// A gain that is always worth two checkpoints and a new segment.
const GAIN_BYTES_AMPLE: u64 = 16 << 20;
const MERGED_MIN: usize = 4;

/// What the cleaner has done since the store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cleaned {
    pub freed_bytes: u64,
    pub rewritten_bytes: u64,
    pub segments: u64,
    pub failures: u64,
    /// It is copying runs now.
    pub is_rewriting: bool,
}

/// What the store shares with its cleaner.
#[derive(Debug)]
pub(crate) struct Cleaning {
    pub segment_bytes: u64,
    /// Held during a step, so that a cleaner may start before the last one has left off.
    turn: Mutex<()>,
    /// Entries from this index on stay whole. Held during a swap.
    floor: Mutex<u64>,
    /// Goes up after the index has changed, and before the old files are removed.
    swaps: AtomicU64,
    /// A change of the manifest failed, so which one the disk holds is unknown until a restart.
    halted: AtomicBool,
    totals: Mutex<Cleaned>,
}

impl Cleaning {
    pub fn new(options: &Options) -> Cleaning {
        Cleaning {
            segment_bytes: options.segment_bytes,
            turn: Mutex::default(),
            floor: Mutex::new(u64::MAX),
            swaps: AtomicU64::new(0),
            halted: AtomicBool::new(false),
            totals: Mutex::default(),
        }
    }
}

impl Store {
    /// From now on, the entries from `index` on that are whole stay so. At first there is no floor.
    pub fn keep_from(&self, index: LogIndex) {
        *self.cleaning.floor.lock() = index.0;
    }

    /// The last entry that the cleaner has touched. Every later one is whole.
    pub fn last_cleaned(&self) -> Option<LogId> {
        self.manifest.lock().purged().last()
    }

    pub fn cleaned(&self) -> Cleaned {
        *self.cleaning.totals.lock()
    }

    /// Runs a read of the log, and again if the cleaner has removed a file from under it.
    pub(crate) fn despite_cleaning<T>(&self, read: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            let swaps = self.cleaning.swaps.load(Ordering::SeqCst);
            let result = read();
            if self.cleaning.swaps.load(Ordering::SeqCst) == swaps {
                return result;
            }
            // It may have mapped such a file, which would keep its space.
            self.reader.forget();
            if !matches!(result, Err(StoreError::Missing { .. })) {
                return result;
            }
        }
    }
}

/// What came of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There may be more to do at once.
    Cleaned,
    /// It waits for the last segment to end or for checkpoints, which take one more entry each.
    WantsEntry,
    Idle,
}

/// Cleans one store.
#[derive(Debug)]
pub struct Cleaner {
    store: Arc<Store>,
    /// By the name of their index file.
    samples: HashMap<String, Samples>,
    /// By sequence number.
    histories: HashMap<u64, History>,
    seen_entries: u64,
}

#[derive(Clone, Copy, Debug)]
struct History {
    /// A segment's live bytes, and since when they have been about that.
    live_bytes: u64,
    since: Instant,
    rests_until: Option<Instant>,
}

/// A segment at one moment.
#[derive(Debug)]
struct Standing {
    listing: Listing,
    sheets: Range<usize>,
    live_bytes: u64,
    dead_bytes: u64,
    /// It may be cleaned once both checkpoints are past it.
    is_free: bool,
    is_small: bool,
    /// Cleaning it would pay.
    is_ripe: bool,
}

impl Cleaner {
    pub fn new(store: Arc<Store>) -> Cleaner {
        Cleaner {
            store,
            samples: HashMap::default(),
            histories: HashMap::default(),
            seen_entries: 0,
        }
    }

    /// Removes the dead segments, and rewrites the one that pays best. After an error the store is
    /// as sound as before, and the next step turns to other segments.
    pub fn step(
        &mut self,
        keep: &dyn Keep,
        now: Instant,
        pace: Pace<'_>,
    ) -> Result<Step, StoreError> {
        let store = self.store.clone();
        let _turn = store.cleaning.turn.lock();
        if store.cleaning.halted.load(Ordering::Relaxed) {
            return Ok(Step::Idle);
        }
        let step = self.try_step(&store, keep, now, pace);
        store.cleaning.totals.lock().failures += u64::from(step.is_err());
        step
    }

    fn try_step(
        &mut self,
        store: &Store,
        keep: &dyn Keep,
        now: Instant,
        pace: Pace<'_>,
    ) -> Result<Step> {
        let (folder, covered) = (store.index.folder(), store.checkpoints.covered_twice());
        let sheets = store.index.sheets();
        let segments = self.survey(&sheets, keep, now)?;
        let is_covered = |job: &Range<usize>| segments[job.end - 1].listing.end_index <= covered;
        let (ready, waiting): (Vec<_>, Vec<_>) =
            self.jobs(&segments).into_iter().partition(is_covered);
        let is_ending = self.end_last(&segments);
        if !waiting.is_empty() || self.is_index_stale() {
            store.checkpoints.hasten();
        }

        let mut step = if is_ending || !waiting.is_empty() { Step::WantsEntry } else { Step::Idle };
        let mut is_done = vec![false; segments.len()];
        for range in ready {
            if is_done[range.clone()].contains(&true) {
                continue;
            }
            let job = &segments[range.clone()];
            let live_bytes: u64 = job.iter().map(|segment| segment.live_bytes).sum();
            if live_bytes > 0 && folder.check_lendable("", live_bytes).is_err() {
                continue;
            }
            let sources: Vec<_> =
                job.iter().map(|it| (it.listing, &sheets[it.sheets.clone()])).collect();
            let freed_bytes = store.cleaned().freed_bytes;
            store.cleaning.totals.lock().is_rewriting = live_bytes > 0;
            let replaced = rewrite::replace(store, &sources, keep, pace);
            store.cleaning.totals.lock().is_rewriting = false;
            // An estimate that was wrong would be wrong again.
            let is_vain = job.len() == 1
                && (store.cleaned().freed_bytes - freed_bytes) * 4 < job[0].dead_bytes;
            if replaced.is_err() || is_vain && matches!(replaced, Ok(true)) {
                let is_full = matches!(replaced, Err(StoreError::DiskFull { .. }));
                self.rest(job, now + if is_full { REST_WHEN_FULL } else { REST });
            }
            if !replaced? {
                break;
            }
            step = Step::Cleaned;
            is_done[range].fill(true);
            store.measure_room()?;
            if live_bytes > 0 {
                break;
            }
        }
        Ok(step)
    }

    fn rest(&mut self, job: &[Standing], until: Instant) {
        for Standing { listing, .. } in job {
            self.histories.entry(listing.id.sequence).and_modify(|it| it.rests_until = Some(until));
        }
    }

    fn segment_bytes(&self) -> u64 {
        self.store.index.folder().space.segment_bytes()
    }

    /// The least that is worth cleaning a segment for while it is whole.
    fn gain_bytes_min(&self) -> u64 {
        let usual = (self.segment_bytes() / 8).min(GAIN_BYTES_AMPLE);
        match self.store.room().shortfall_bytes() {
            0 => usual,
            _ => usual.min(self.store.index.folder().space.ballast_bytes() / 16),
        }
    }

    /// Every segment, in order.
    fn survey(&mut self, sheets: &[Sheet], keep: &dyn Keep, now: Instant) -> Result<Vec<Standing>> {
        let (index, room) = (&self.store.index, self.store.room());
        let listings = self.store.manifest.lock().segments.clone();
        let floor = *self.store.cleaning.floor.lock();
        let settle = if room.shortfall_bytes() > 0 { SETTLE_WHEN_SHORT } else { SETTLE };
        let dead_share = if room.spare_bytes() < self.segment_bytes() { 4 } else { 2 };
        let gain_bytes_min = self.gain_bytes_min();

        let (mut samples, mut histories) = (HashMap::default(), HashMap::default());
        let mut segments = Vec::with_capacity(listings.len());
        for (at, &listing) in listings.iter().enumerate() {
            let sequence = listing.id.sequence;
            let own = sheets.partition_point(|it| it.extent.segment.sequence < sequence)
                ..sheets.partition_point(|it| it.extent.segment.sequence <= sequence);
            let (mut live_bytes, mut indexed_end, mut has_runs) = (0, FRAMES_START, false);
            for sheet in &sheets[own.clone()] {
                let name = sheet.extent.name();
                let known = self.samples.remove(&name);
                let known = known.map_or_else(|| Samples::take(index, sheet, keep), Ok)?;
                live_bytes += known.live_bytes(index, sheet, keep)?;
                (indexed_end, has_runs) = (sheet.extent.end, has_runs || !known.is_empty());
                samples.insert(name, known);
            }
            let dead_bytes = (indexed_end - FRAMES_START).saturating_sub(live_bytes);
            if listing.sealed {
                live_bytes += listing.length_bytes.saturating_sub(indexed_end);
            }

            let fresh = History { live_bytes, since: now, rests_until: None };
            let mut history = self.histories.get(&sequence).copied().unwrap_or(fresh);
            if live_bytes.abs_diff(history.live_bytes) > history.live_bytes / 8 {
                history = History { rests_until: history.rests_until, ..fresh };
            }
            histories.insert(sequence, history);
            let pays = dead_bytes >= gain_bytes_min
                || listing.sealed && (listing.id.is_cleaned() || has_runs && live_bytes == 0);
            segments.push(Standing {
                listing,
                sheets: own,
                live_bytes,
                dead_bytes,
                is_free: at + 1 < listings.len()
                    && listing.end_index <= floor
                    && history.rests_until.is_none_or(|until| now >= until),
                is_small: listing.length_bytes < self.segment_bytes() / 8 + FRAMES_START * 2,
                is_ripe: pays
                    && dead_bytes * dead_share >= dead_bytes + live_bytes
                    && (live_bytes <= dead_bytes / 32 || now >= history.since + settle),
            });
        }
        (self.samples, self.histories) = (samples, histories);
        Ok(segments)
    }

    /// Which segments to replace together: the dead first, then by what pays best.
    fn jobs(&self, segments: &[Standing]) -> Vec<Range<usize>> {
        let free = || (0..segments.len()).filter(|&at| segments[at].is_free);
        let mut ripe: Vec<_> = free().filter(|&at| segments[at].is_ripe).collect();
        ripe.sort_by_key(|&at| (segments[at].live_bytes << 10) / (segments[at].dead_bytes + 1));
        let (dead, dying): (Vec<_>, Vec<_>) =
            ripe.iter().partition(|&&at| segments[at].live_bytes == 0);
        let mut jobs: Vec<_> = dead.into_iter().map(|at: usize| at..at + 1).collect();
        jobs.extend(dying.into_iter().flat_map(|at: usize| [self.widen(segments, at), at..at + 1]));

        let mut next = 0;
        for at in free().filter(|&at| segments[at].is_small) {
            if at < next {
                continue;
            }
            let job = self.widen(segments, at);
            let live = || segments[job.clone()].iter().map(|segment| segment.live_bytes);
            // Copying a large one to be rid of a few crumbs would repeat with each few crumbs.
            let largest = live().max().unwrap_or(0);
            let is_even = largest <= self.crumb_bytes() || largest * 3 <= live().sum::<u64>() * 2;
            if job.len() >= MERGED_MIN && is_even {
                next = job.end;
                jobs.push(job);
            }
        }
        jobs
    }

    fn crumb_bytes(&self) -> u64 {
        (self.segment_bytes() / 256).max(FRAMES_START)
    }

    /// A segment, and the neighbours that cost little more to copy than it does.
    fn widen(&self, segments: &[Standing], at: usize) -> Range<usize> {
        let (mut job, mut live_bytes) = (at..at + 1, segments[at].live_bytes);
        loop {
            let joins = |at: &usize| {
                segments.get(*at).is_some_and(|it| {
                    // A dead one has a job of its own, which needs no space.
                    (it.is_free && if it.is_ripe { it.live_bytes > 0 } else { it.is_small })
                        && it.live_bytes <= self.crumb_bytes().max(live_bytes * 2)
                        && live_bytes + it.live_bytes <= self.segment_bytes() / 2
                })
            };
            let Some(joined) = [job.start.wrapping_sub(1), job.end].into_iter().find(joins) else {
                return job;
            };
            job = job.start.min(joined)..job.end.max(joined + 1);
            live_bytes += segments[joined].live_bytes;
        }
    }

    /// Ends the last segment if it is worth cleaning, or holds space that the disk now lacks.
    fn end_last(&self, segments: &[Standing]) -> bool {
        let space = &self.store.index.folder().space;
        let hoards = self.store.room().shortfall_bytes() > 0
            && space.unused_bytes() / 2 > self.segment_bytes();
        let last = segments.last().filter(|last| last.is_ripe || hoards);
        last.inspect(|last| space.end_segment(last.listing.id.sequence)).is_some()
    }

    /// Whether much of the log has no index file yet to judge it by, and none is on its way.
    fn is_index_stale(&mut self) -> bool {
        let entries = self.store.index.tip().next_index;
        let is_quiet = std::mem::replace(&mut self.seen_entries, entries) == entries;
        self.store.index.since_cut().log_bytes >= self.gain_bytes_min()
            && (is_quiet || self.store.room().shortfall_bytes() > 0)
    }
}
