//! All of a dispatcher's lanes, indexed so that choosing one costs the same with 10,000 as with one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use apogee_storage::QueueId;

use super::{
    Policy,
    lane::{Context, Lane, Summary},
    scan::Scan,
};
use crate::engine::{clock::Now, ledger::Progress};

/// About how many keyed offsets all lanes together keep in hand. Tests make keys fall behind.
const WINDOW: usize = if cfg!(test) { 32 } else { 1 << 16 };
const LANE_WINDOW_MIN: usize = if cfg!(test) { 16 } else { 64 };
/// The cursor stops while this many keys have unfinished messages.
const KEYS_MAX: usize = 250_000;
/// The cursor stops while unfinished messages lie in this many separate stretches.
pub const RANGES_MAX: usize = if cfg!(test) { 5000 } else { 500_000 };
const SCANS_AT_ONCE_MAX: usize = 256;

#[derive(Debug)]
pub struct Lanes {
    pub policy: Policy,
    lanes: BTreeMap<QueueId, (Lane, Summary)>,
    /// The sum of the lanes' ready units.
    pub ready_units: u64,
    keys: usize,
    ranges: usize,
    pub ready: Rota,
    pub doomed: Rota,
    pub dirty: Rota,
    hungry: Rota,
    short: Rota,
    roomy: Rota,
    /// These go on at a cap, as only their messages can bring the counts down.
    restoring: Rota,
    alarms: BTreeSet<(Instant, QueueId)>,
}

/// Queues that take turns.
#[derive(Debug, Default)]
pub struct Rota {
    queues: BTreeSet<QueueId>,
    from: QueueId,
}

impl Rota {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn next(&mut self) -> Option<QueueId> {
        let queue = *self.queues.range(self.from..).next().or(self.queues.first())?;
        self.from = QueueId(queue.0 + 1);
        Some(queue)
    }

    fn update(&mut self, queue: QueueId, was: bool, is: bool) {
        match (was, is) {
            (false, true) => drop(self.queues.insert(queue)),
            (true, false) => drop(self.queues.remove(&queue)),
            _ => {}
        }
    }

    fn turns(&mut self) -> impl Iterator<Item = QueueId> {
        (0..self.queues.len().min(SCANS_AT_ONCE_MAX)).map_while(|_| self.next())
    }
}

impl Lanes {
    pub fn new(policy: Policy, progress: &BTreeMap<QueueId, Progress>) -> Self {
        let lane = |(&queue, progress): (_, &Progress)| {
            (queue, (Lane::new(progress.clone()), Summary::default()))
        };
        Self {
            policy,
            lanes: progress.iter().map(lane).collect(),
            ready_units: 0,
            keys: 0,
            ranges: 0,
            ready: Rota::default(),
            doomed: Rota::default(),
            dirty: Rota::default(),
            hungry: Rota::default(),
            short: Rota::default(),
            roomy: Rota::default(),
            restoring: Rota::default(),
            alarms: BTreeSet::new(),
        }
    }

    pub fn get(&self, queue: QueueId) -> Option<&Lane> {
        self.lanes.get(&queue).map(|(lane, _)| lane)
    }

    /// Every lane, ascending by queue.
    pub fn iter(&self) -> impl Iterator<Item = (QueueId, &Lane)> {
        self.lanes.iter().map(|(&queue, (lane, _))| (queue, lane))
    }

    /// Changes a lane, which is made if need be, and brings the indexes up to date.
    pub fn edit<T>(
        &mut self,
        queue: QueueId,
        now: Now,
        edit: impl FnOnce(&mut Lane, Context<'_>) -> T,
    ) -> T {
        let window = (WINDOW / self.lanes.len().max(1)).max(LANE_WINDOW_MIN);
        let context = Context { policy: &self.policy, now, window };
        let new = || (Lane::new(Progress::default()), Summary::default());
        let (lane, summary) = self.lanes.entry(queue).or_insert_with(new);
        let result = edit(lane, context);

        let is = lane.summary(context);
        let was = std::mem::replace(summary, is);
        self.ready_units = self.ready_units + is.ready - was.ready;
        self.keys = self.keys + is.keys - was.keys;
        self.ranges = self.ranges + is.ranges - was.ranges;
        self.ready.update(queue, was.ready > 0, is.ready > 0);
        self.doomed.update(queue, was.doomed, is.doomed);
        self.dirty.update(queue, was.dirty, is.dirty);
        self.hungry.update(queue, was.hungry, is.hungry);
        self.short.update(queue, was.short, is.short);
        self.roomy.update(queue, was.roomy, is.roomy);
        self.restoring.update(queue, was.restoring, is.restoring);
        if was.alarm != is.alarm {
            was.alarm.map(|alarm| self.alarms.remove(&(alarm, queue)));
            self.alarms.extend(is.alarm.map(|alarm| (alarm, queue)));
        }
        result
    }

    pub fn next_alarm(&self) -> Option<(Instant, QueueId)> {
        self.alarms.first().copied()
    }

    /// Why the cursors have stopped, if they have.
    pub fn stalled(&self) -> Option<String> {
        let (count, what) = match () {
            () if self.keys >= KEYS_MAX => (KEYS_MAX, "order keys are blocked"),
            () if self.ranges >= RANGES_MAX => (RANGES_MAX, "stretches of messages are unfinished"),
            () => return None,
        };
        Some(format!("{count} {what}; newer messages wait until some are acked or dead-lettered"))
    }

    /// Whether there is anything to scan. A lane with no room is scanned only for a `starving` member.
    pub fn wants_scan(&self, starving: bool) -> bool {
        let advancing = if starving { &self.short } else { &self.roomy };
        !self.hungry.is_empty()
            || !self.restoring.is_empty()
            || !advancing.is_empty() && self.stalled().is_none()
    }

    pub fn next_scans(&mut self, starving: bool, now: Now) -> Vec<Scan> {
        let mut turns: BTreeMap<_, _> =
            self.hungry.turns().map(|queue| (queue, (true, false))).collect();
        let advancing = match self.stalled() {
            Some(_) => &mut self.restoring,
            None if starving => &mut self.short,
            None => &mut self.roomy,
        };
        advancing.turns().for_each(|queue| turns.entry(queue).or_default().1 = true);
        let scan = |(queue, (hungry, advance))| {
            self.edit(queue, now, |lane, context| lane.next_scan(queue, hungry, advance, context))
        };
        turns.into_iter().map(scan).collect()
    }
}
