//! Works out how far one topic's low marks may move.
//!
//! The ledger alone says whether there is anything to do, so a topic at rest costs no read. If there
//! is, the caller supplies the outlines of its runs, and the sequencer checks the result once more.

use std::{cmp::Reverse, collections::BinaryHeap, iter::Peekable, ops::Range};

use apogee_storage::{Outline, QueueId, StoreError, Timestamp, TopicId};

use super::{Retention, finished};
use crate::engine::{
    Ledger, QueueKind, Result, Settings,
    ledger::{Bounds, Topic},
    record::Weight,
};

/// A mark waits until it is behind by a sixteenth of its age or by this, and so moves in steps.
const SLACK_MS_MAX: u64 = 60_000;

/// What calls for deleting finished messages before their time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    /// The disk is short of room, so those stored before this go.
    pub before: Timestamp,
    /// A send of this size waits for room in the topic's quota.
    pub incoming_bytes: u64,
}

#[derive(Debug)]
pub struct Review {
    topic: TopicId,
    retention: Retention,
    cutoffs: Cutoffs,
    /// Finished messages go while the queues that groups read hold more than this.
    comfortable_bytes: u64,
    /// No message that came after the review is older.
    time: Timestamp,
    queues: Vec<Standing>,
}

/// What was stored before each of these times goes.
#[derive(Clone, Copy, Debug)]
struct Cutoffs {
    finished: u64,
    unfinished: u64,
    /// How transactions ended is known for this long in any case, as decisions are repeated.
    decided: u64,
}

#[derive(Clone, Copy, Debug)]
struct Standing {
    queue: QueueId,
    bounds: Bounds,
    weight: Weight,
    finished: u64,
}

/// The new low marks of a topic, which hold only if its retention is still this.
#[derive(Debug)]
pub struct Marks {
    pub topic: TopicId,
    pub retention: Retention,
    pub queues: Vec<Mark>,
}

#[derive(Clone, Debug)]
pub struct Mark {
    pub queue: QueueId,
    /// From the old mark to the new.
    pub passed: Range<u64>,
    /// Up to here a hard limit demands it, whatever the groups have finished.
    pub forced: u64,
    pub freed_bytes: u64,
    /// Of messages that the queue's weight left out until now.
    pub found_bytes: u64,
    pub oldest_ms: u64,
}

impl Cutoffs {
    fn of(
        settings: &Settings,
        retention: Retention,
        now: Timestamp,
        pressed: Timestamp,
        slack: bool,
    ) -> Self {
        let before = |age_ms: u64| {
            let slack_ms = if slack { (age_ms / 16).min(SLACK_MS_MAX) } else { 0 };
            now.0.saturating_sub(age_ms).saturating_sub(slack_ms)
        };
        let unfinished = before(retention.max_age_ms);
        Self {
            finished: before(retention.retention_ms).max(pressed.0).max(unfinished),
            unfinished,
            decided: before(2 * settings.check_interval.as_millis() as u64),
        }
    }

    fn finished_in(self, queue: QueueId) -> u64 {
        match QueueKind::of(queue) {
            QueueKind::Halves(_) | QueueKind::Journal => self.finished.min(self.decided),
            _ => self.finished,
        }
    }

    fn unfinished_in(self, queue: QueueId) -> u64 {
        if is_plain(queue) { self.unfinished } else { 0 }
    }
}

fn is_plain(queue: QueueId) -> bool {
    matches!(QueueKind::of(queue), QueueKind::Plain(_))
}

impl Review {
    /// `None` if no mark of `topic` can move.
    pub fn of(
        ledger: &Ledger,
        topic: &Topic,
        settings: &Settings,
        now: Timestamp,
        pressure: Pressure,
    ) -> Option<Self> {
        let (retention, weights) = (settings.retention.for_topic(&topic.spec), &topic.weights);
        // A quarter of the quota is kept clear, so that sends rarely wait for the marks.
        let clear_bytes = (retention.quota_bytes / 4).max(pressure.incoming_bytes);
        let comfortable_bytes = (retention.quota_bytes.saturating_sub(clear_bytes))
            .saturating_sub(weights.held_bytes())
            .min(retention.max_bytes);
        let is_crowded = weights.stored_bytes() - weights.held_bytes() > comfortable_bytes;

        let due = Cutoffs::of(settings, retention, now, pressure.before, true);
        let is_due = |(queue, weight): (QueueId, Weight)| {
            let has_finished = || finished(ledger, topic, queue) > topic.bounds(queue).low;
            weight.unweighed_end > 0
                || weight.oldest_ms < due.unfinished_in(queue)
                || (weight.oldest_ms < due.finished_in(queue)
                    || is_crowded && QueueKind::of(queue).is_read())
                    && has_finished()
        };
        let plain_bytes =
            || weights.queues().filter(|it| is_plain(it.0)).map(|it| it.1.bytes).sum::<u64>();
        let is_oversized = is_crowded && plain_bytes() > retention.max_bytes;
        if !is_oversized && !weights.queues().any(is_due) {
            return None;
        }
        let standing = |(queue, weight)| Standing {
            queue,
            bounds: topic.bounds(queue),
            weight,
            finished: finished(ledger, topic, queue),
        };
        Some(Self {
            topic: topic.id(),
            retention,
            cutoffs: Cutoffs::of(settings, retention, now, pressure.before, false),
            comfortable_bytes,
            time: ledger.time(),
            queues: weights.queues().map(standing).collect(),
        })
    }

    /// `outlines` lists the runs among some offsets of one of the topic's queues.
    pub fn marks<I: Iterator<Item = std::result::Result<Outline, StoreError>>>(
        mut self,
        outlines: impl Fn(TopicId, QueueId, Range<u64>) -> I,
    ) -> Result<Marks> {
        let (mut read, mut hidden) = (Vec::new(), Vec::new());
        for &standing @ Standing { queue, bounds, weight, .. } in &self.queues {
            let unweighed = outlines(self.topic, queue, bounds.low..weight.unweighed_end);
            let mark = Mark {
                queue,
                passed: bounds.low..bounds.low,
                forced: 0,
                freed_bytes: 0,
                found_bytes: unweighed.map(|run| Ok(run?.body_bytes)).sum::<Result<_>>()?,
                oldest_ms: weight.oldest_ms,
            };
            let runs = outlines(self.topic, queue, bounds.low..bounds.end).peekable();
            let cursor = Cursor { standing, mark, runs, later_ms: self.time.0 };
            if QueueKind::of(queue).is_read() { read.push(cursor) } else { hidden.push(cursor) }
        }

        read.iter_mut().try_for_each(|cursor| cursor.pass_old(self.cutoffs))?;
        let shed_ms = shed(&mut read, self.comfortable_bytes, false)?;
        let plain = read.partition_point(|cursor| is_plain(cursor.mark.queue));
        let dropped_ms = shed(&mut read[..plain], self.retention.max_bytes, true)?;
        // What the hidden queues hold goes with the messages of its time.
        self.cutoffs.finished = self.cutoffs.finished.max(shed_ms).max(dropped_ms);
        hidden.iter_mut().try_for_each(|cursor| cursor.pass_old(self.cutoffs))?;

        let changed = read.into_iter().chain(hidden).filter(|Cursor { standing, mark, .. }| {
            let Weight { oldest_ms, unweighed_end, .. } = standing.weight;
            !mark.passed.is_empty() || mark.oldest_ms != oldest_ms || unweighed_end > 0
        });
        let queues = changed.map(|cursor| cursor.mark).collect();
        Ok(Marks { topic: self.topic, retention: self.retention, queues })
    }
}

/// A mark on its way through a queue, a whole run at a time.
struct Cursor<I: Iterator> {
    standing: Standing,
    mark: Mark,
    runs: Peekable<I>,
    later_ms: u64,
}

impl<I: Iterator<Item = std::result::Result<Outline, StoreError>>> Cursor<I> {
    fn bytes(&self) -> u64 {
        (self.standing.weight.bytes + self.mark.found_bytes).saturating_sub(self.mark.freed_bytes)
    }

    /// The run after the mark, if it is finished or may be `forced` out.
    fn next(&mut self, forced: bool) -> Result<Option<Outline>> {
        let next = self.runs.peek().cloned().transpose()?;
        self.mark.oldest_ms = next.as_ref().map_or(self.later_ms, |run| run.time.0);
        Ok(next.filter(|run| forced || run.offsets.end <= self.standing.finished))
    }

    fn pass(&mut self, run: &Outline, forced: bool) {
        self.runs.next();
        self.mark.passed.end = run.offsets.end;
        self.mark.freed_bytes += run.body_bytes;
        self.mark.forced = if forced { run.offsets.end } else { self.mark.forced };
    }

    fn pass_old(&mut self, cutoffs: Cutoffs) -> Result<()> {
        let queue = self.mark.queue;
        for (before, forced) in
            [(cutoffs.unfinished_in(queue), true), (cutoffs.finished_in(queue), false)]
        {
            while self.mark.oldest_ms < before
                && let Some(run) = self.next(forced)?.filter(|run| run.time.0 < before)
            {
                self.pass(&run, forced);
            }
        }
        Ok(())
    }
}

/// Passes the oldest runs of all `cursors` until `bytes_max` remain, and says when the last was stored.
fn shed<I: Iterator<Item = std::result::Result<Outline, StoreError>>>(
    cursors: &mut [Cursor<I>],
    bytes_max: u64,
    forced: bool,
) -> Result<u64> {
    let (mut bytes, mut last_ms) = (cursors.iter().map(Cursor::bytes).sum::<u64>(), 0);
    let mut heads = BinaryHeap::new();
    for (at, cursor) in cursors.iter_mut().enumerate().filter(|_| bytes > bytes_max) {
        heads.extend(cursor.next(forced)?.map(|run| Reverse((run.number, at))));
    }
    while bytes > bytes_max
        && let Some(Reverse((_, at))) = heads.pop()
    {
        let run = cursors[at].next(forced)?.expect("it was the head");
        cursors[at].pass(&run, forced);
        (bytes, last_ms) = (bytes.saturating_sub(run.body_bytes), run.time.0);
        heads.extend(cursors[at].next(forced)?.map(|run| Reverse((run.number, at))));
    }
    Ok(last_ms)
}
