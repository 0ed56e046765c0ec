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
use crate::engine::{clock::Now, ledger::Progress, priority::LEVELS};

/// About how many keyed offsets all lanes together keep in hand. Tests make keys fall behind.
const WINDOW: usize = if cfg!(test) { 32 } else { 1 << 16 };
const LANE_WINDOW_MIN: usize = if cfg!(test) { 16 } else { 64 };
/// The cursor stops while this many keys have unfinished messages.
const KEYS_MAX: usize = 250_000;
/// The cursor stops while unfinished messages lie in this many separate stretches.
pub const RANGES_MAX: usize = if cfg!(test) { 5000 } else { 500_000 };
/// Priority levels stop looking ahead at this many stretches and messages in hand. What they finish
/// leaves gaps that only the cursor can close, so they must leave it room.
const AHEAD_MAX: usize = RANGES_MAX / 2;
const SCANS_AT_ONCE_MAX: usize = 256;

#[derive(Debug)]
pub struct Lanes {
    pub policy: Policy,
    lanes: BTreeMap<QueueId, (Lane, Summary)>,
    /// The sum of the lanes' ready units, each lane under its highest level that has any.
    ready_units: [u64; LEVELS],
    ready: [Rota; LEVELS],
    /// How many lanes have each level as their highest with messages to scan.
    unscanned: [usize; LEVELS],
    /// The messages with a priority that are in hand.
    found: usize,
    keys: usize,
    ranges: usize,
    pub doomed: Rota,
    pub dirty: Rota,
    hungry: Rota,
    short: Rota,
    roomy: Rota,
    level_short: Rota,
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
            ready_units: [0; LEVELS],
            ready: Default::default(),
            unscanned: [0; LEVELS],
            found: 0,
            keys: 0,
            ranges: 0,
            doomed: Rota::default(),
            dirty: Rota::default(),
            hungry: Rota::default(),
            short: Rota::default(),
            roomy: Rota::default(),
            level_short: Rota::default(),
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
        let (was_top, top) = (was.levels.top_ready, is.levels.top_ready);
        self.ready_units[was_top] -= was.ready;
        self.ready_units[top] += is.ready;
        if (was_top, was.ready > 0) != (top, is.ready > 0) {
            self.ready[was_top].update(queue, was.ready > 0, false);
            self.ready[top].update(queue, false, is.ready > 0);
        }
        self.unscanned[was.levels.top_unscanned] -= usize::from(was.levels.top_unscanned > 0);
        self.unscanned[is.levels.top_unscanned] += usize::from(is.levels.top_unscanned > 0);
        self.found = self.found + is.levels.found - was.levels.found;
        self.level_short.update(queue, was.levels.short, is.levels.short);
        self.keys = self.keys + is.keys - was.keys;
        self.ranges = self.ranges + is.ranges - was.ranges;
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

    pub fn has_keys(&self) -> bool {
        self.keys > 0
    }

    /// The lowest level that may be delivered, as none above it has messages yet to be found.
    pub fn floor(&self) -> usize {
        let unscanned = self.unscanned.iter().rposition(|&lanes| lanes > 0);
        unscanned.filter(|_| self.looks_ahead()).unwrap_or(0)
    }

    /// The ready units of the lanes that have any from the level `floor` up.
    pub fn ready_units(&self, floor: usize) -> u64 {
        self.ready_units[floor..].iter().sum()
    }

    /// The highest level from `floor` up that has ready messages, and the queue whose turn it is.
    pub fn next_ready(&mut self, floor: usize) -> Option<(usize, QueueId)> {
        (floor..LEVELS).rev().find_map(|level| Some((level, self.ready[level].next()?)))
    }

    fn looks_ahead(&self) -> bool {
        self.ranges + self.found < AHEAD_MAX
    }

    pub fn next_alarm(&self) -> Option<(Instant, QueueId)> {
        self.alarms.first().copied()
    }

    /// Why the cursors or the priority levels have stopped, if they have.
    pub fn hindrance(&self) -> Option<String> {
        let waiting = self.unscanned.iter().any(|&lanes| lanes > 0) && !self.looks_ahead();
        self.stalled().or(waiting.then(|| {
            format!(
                "{AHEAD_MAX} stretches of messages are unfinished; a priority overtakes nothing \
                 until older messages are acked"
            )
        }))
    }

    fn stalled(&self) -> Option<String> {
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
            || !self.level_short.is_empty() && self.looks_ahead()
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
        let mut scans: Vec<_> = turns.into_iter().map(scan).collect();
        if self.looks_ahead() {
            for queue in self.level_short.turns().collect::<Vec<_>>() {
                scans.extend(
                    self.edit(queue, now, |lane, context| lane.level_scans(queue, context)),
                );
            }
        }
        scans
    }
}
