//! Counts a subscription's unfinished messages that match its filter, and finds the oldest.
//!
//! Without a filter that is arithmetic, and under tags the index has the counts. SQL needs the
//! messages, so those are counted in blocks, which are remembered: a first answer says "at least",
//! the count goes on in the background, and later answers read only what is new. A backlog that has
//! not changed since it was last counted is not looked at again.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::{QueueId, Store, Timestamp, TopicId};
use parking_lot::Mutex;

use super::{Node, reads};
use crate::engine::{
    Generation, Ledger, Offsets, OrderKey, QueueKind, Result,
    filter::{Filter, Test},
    ledger::Subscription,
};

pub const HEADS_MAX: usize = 20;
/// How long one step of a SQL count may read.
const STEP: Duration = Duration::from_millis(50);
/// A count of fewer messages is not worth remembering, unless they took a whole read.
const BLOCK_MESSAGES_MIN: u64 = 1024;

/// What a subscription had not finished at one moment.
#[derive(Clone, Debug)]
pub struct Backlog {
    pub generation: Generation,
    pub topic: TopicId,
    pub filter: Option<v1::Filter>,
    /// Only those with something unfinished.
    queues: Vec<QueueBacklog>,
}

#[derive(Clone, Debug)]
struct QueueBacklog {
    queue: QueueId,
    unpassed: Vec<Range<u64>>,
    /// The keys that are behind, and the passed offsets among which their messages lie.
    behind: BTreeMap<OrderKey, u64>,
    passed: Offsets,
    low: u64,
    end: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Lag {
    pub count: u64,
    /// The count is not finished.
    pub at_least: bool,
    /// The first unfinished message of the queues that have the oldest ones, oldest first.
    pub heads: Arc<[(Timestamp, QueueId, u64)]>,
}

/// How much reading of messages the counts of one answer may cause.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    reads_until: Instant,
    /// What is left then goes on in the background.
    goes_on: bool,
}

/// What is remembered of each generation that has had a backlog.
#[derive(Debug, Default)]
pub struct Lags(Mutex<BTreeMap<Generation, Arc<Counted>>>);

#[derive(Debug, Default)]
struct Counted {
    /// By queue and first offset. Those that the group has passed are dropped.
    blocks: Mutex<BTreeMap<(QueueId, u64), Block>>,
    /// The last finished count, and the fingerprint of its backlog.
    last: Mutex<Option<(u64, Lag)>>,
    /// Held by the background count.
    running: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    end: u64,
    matches: Matches,
}

#[derive(Clone, Copy, Debug, Default)]
struct Matches {
    count: u64,
    first: Option<u64>,
}

impl Effort {
    /// For someone who asked.
    pub fn thorough() -> Self {
        Self { reads_until: Instant::now() + STEP, goes_on: true }
    }

    /// For a sample that nobody may ever look at.
    pub fn glance() -> Self {
        Self { reads_until: Instant::now() + STEP / 10, goes_on: false }
    }
}

impl Lags {
    pub fn forget_ended(&self, ledger: &Ledger) {
        self.0.lock().retain(|&generation, _| ledger.generation(generation).is_ok());
    }
}

impl Node {
    /// The lag of each backlog. Those that need the index share one trip to the blocking pool.
    pub(super) async fn lags(&self, backlogs: Vec<Backlog>, effort: Effort) -> Result<Vec<Lag>> {
        let (mut lags, mut changed) = (vec![Lag::default(); backlogs.len()], Vec::new());
        for (place, backlog) in backlogs.into_iter().enumerate() {
            if backlog.queues.is_empty() {
                continue;
            }
            let counted = self.lags.0.lock().entry(backlog.generation).or_default().clone();
            let last = counted.last.lock().clone();
            match last.filter(|last| last.0 == backlog.fingerprint()) {
                Some((_, lag)) => lags[place] = lag,
                None => changed.push((place, backlog, counted)),
            }
        }
        if changed.is_empty() {
            return Ok(lags);
        }
        let log = self.log.clone();
        let job = move |store: &Store| {
            for (place, backlog, counted) in changed {
                lags[place] = backlog.count(store, &counted, effort.reads_until)?;
                if lags[place].at_least
                    && effort.goes_on
                    && let Ok(running) = counted.running.clone().try_lock_owned()
                {
                    let (log, shared) = (log.clone(), Arc::new((backlog, counted)));
                    tokio::spawn(async move {
                        let step = || {
                            let own = shared.clone();
                            log.read_cold(move |store| {
                                own.0.count(store, &own.1, Instant::now() + STEP)
                            })
                        };
                        while !log.ended.is_cancelled()
                            && step().await.is_ok_and(|lag| lag.at_least)
                        {}
                        drop(running);
                    });
                }
            }
            Ok(lags)
        };
        self.log.read_cold(job).await
    }
}

impl Backlog {
    pub fn of(ledger: &Ledger, subscription: &Subscription) -> Self {
        let none = Default::default();
        let queues =
            ledger.topic_of(subscription).queues_for(subscription.id).map(|(queue, bounds)| {
                let progress = subscription.queues().get(&queue).unwrap_or(&none);
                QueueBacklog {
                    queue,
                    unpassed: progress.passed.gaps(bounds.low..bounds.end),
                    behind: progress.behind.clone(),
                    passed: if progress.behind.is_empty() {
                        Offsets::default()
                    } else {
                        progress.passed.clone()
                    },
                    low: bounds.low,
                    end: bounds.end,
                }
            });
        let unfinished = |own: &QueueBacklog| !own.unpassed.is_empty() || !own.behind.is_empty();
        Self {
            generation: subscription.generation(),
            topic: subscription.topic,
            filter: subscription.filter().cloned(),
            queues: queues.filter(unfinished).collect(),
        }
    }

    /// Nothing of `queue` is unfinished from this offset on.
    pub fn end(&self, queue: QueueId) -> u64 {
        self.queue(queue).map_or(0, |backlog| backlog.end)
    }

    /// Up to `limit` unfinished messages of `queue` from `offset` on, as far as one read finds them.
    pub fn unfinished_from(
        &self,
        store: &Store,
        queue: QueueId,
        offset: u64,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let Some(backlog) = self.queue(queue) else { return Ok(Vec::new()) };
        let (filter, mut found) = (Filter::new(self.filter.as_ref())?, Vec::new());
        reads::select(store, self.topic, queue, offset..backlog.end, &filter, |offsets, keys| {
            let keys = keys.iter().copied().chain(std::iter::repeat(0));
            let unfinished = offsets.zip(keys).filter(|&(offset, key)| {
                backlog.is_unpassed(offset) || backlog.is_behind(offset, key)
            });
            found.extend(unfinished.take(limit - found.len()).map(|(offset, _)| offset));
            if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(found)
    }

    fn queue(&self, queue: QueueId) -> Option<&QueueBacklog> {
        self.queues.binary_search_by_key(&queue, |own| own.queue).ok().map(|at| &self.queues[at])
    }

    /// Within one generation, the same fingerprint means the same unfinished messages.
    fn fingerprint(&self) -> u64 {
        let parts = self
            .queues
            .iter()
            .map(|own| (own.queue.0, &own.unpassed, &own.behind, own.low, own.end));
        foldhash::quality::FixedState::default().hash_one(parts.collect::<Vec<_>>())
    }

    fn count(&self, store: &Store, counted: &Counted, reads_until: Instant) -> Result<Lag> {
        let filter = &Filter::new(self.filter.as_ref())?;
        let mut counter =
            Counter { store, topic: self.topic, filter, counted, reads_until, unfinished: false };
        counted.blocks.lock().retain(|&(queue, start), _| {
            self.queue(queue).is_some_and(|own| start >= own.end || own.is_unpassed(start))
        });
        let known =
            counted.last.lock().as_ref().map(|last| last.1.heads.clone()).unwrap_or_default();
        let (mut count, mut heads) = (0, Vec::new());
        for backlog in &self.queues {
            let queue = backlog.queue;
            let redriven = matches!(QueueKind::of(queue), QueueKind::Redriven(_));
            let mut matches = Matches::default();
            for offsets in backlog.unpassed.iter().cloned() {
                matches.add(match filter.test() {
                    Test::Tag(tags) if !redriven => {
                        let count = store
                            .count(self.topic, queue, offsets.clone(), &|tag| tags.matches(tag))?;
                        let wanted = count > 0 && matches.first.is_none();
                        Matches {
                            count,
                            first: if wanted { counter.first(queue, offsets)? } else { None },
                        }
                    }
                    Test::Message(_) if !redriven => counter.count_sql(queue, offsets)?,
                    _ => Matches::of(offsets),
                });
            }
            matches.add(counter.count_behind(backlog)?);
            count += matches.count;
            let Some(offset) = matches.first else { continue };
            let time = match known.iter().find(|head| (head.1, head.2) == (queue, offset)) {
                Some(head) => Some(head.0),
                None => store.time_of(self.topic, queue, offset)?,
            };
            heads.extend(time.map(|time| (time, queue, offset)));
        }
        heads.sort_unstable();
        heads.truncate(HEADS_MAX);
        let lag = Lag { count, at_least: counter.unfinished, heads: heads.into() };
        *counted.last.lock() = (!lag.at_least).then(|| (self.fingerprint(), lag.clone()));
        Ok(lag)
    }
}

impl QueueBacklog {
    fn is_unpassed(&self, offset: u64) -> bool {
        let place = self.unpassed.partition_point(|offsets| offsets.end <= offset);
        self.unpassed.get(place).is_some_and(|offsets| offsets.contains(&offset))
    }

    /// Whether the cursor passed this message, which has this key, without finishing it.
    fn is_behind(&self, offset: u64, key: u64) -> bool {
        let from = OrderKey::new(key).and_then(|key| self.behind.get(&key));
        from.is_some_and(|&from| offset >= from) && self.passed.contains(offset)
    }
}

impl Matches {
    fn of(offsets: Range<u64>) -> Self {
        Self { count: offsets.end - offsets.start, first: Some(offsets.start) }
    }

    fn add(&mut self, more: Self) {
        self.count += more.count;
        self.first = self.first.into_iter().chain(more.first).min();
    }
}

struct Counter<'a> {
    store: &'a Store,
    topic: TopicId,
    filter: &'a Filter,
    counted: &'a Counted,
    reads_until: Instant,
    unfinished: bool,
}

impl Counter<'_> {
    /// The first match of a filter that the index can answer.
    fn first(&self, queue: QueueId, offsets: Range<u64>) -> Result<Option<u64>> {
        let mut first = None;
        reads::select(self.store, self.topic, queue, offsets, self.filter, |found, _| {
            first = Some(found.start);
            ControlFlow::Break(())
        })?;
        Ok(first)
    }

    fn count_sql(&mut self, queue: QueueId, offsets: Range<u64>) -> Result<Matches> {
        let (mut next, mut all) = (offsets.start, Matches::default());
        while next < offsets.end {
            let blocks = self.counted.blocks.lock();
            let block = blocks
                .range((queue, next)..(queue, offsets.end))
                .next()
                .filter(|(_, block)| block.end <= offsets.end);
            let none = (offsets.end, Block { end: offsets.end, matches: Matches::default() });
            let (start, block) = block.map_or(none, |(&(_, start), &block)| (start, block));
            drop(blocks);
            // Small leftovers are not remembered, so they are counted whatever the time.
            if start > next
                && (start - next < BLOCK_MESSAGES_MIN || Instant::now() < self.reads_until)
            {
                let mut matches = Matches::default();
                let end = reads::select(
                    self.store,
                    self.topic,
                    queue,
                    next..start,
                    self.filter,
                    |found, _| {
                        matches.add(Matches::of(found));
                        ControlFlow::Continue(())
                    },
                )?;
                if end < start || end - next >= BLOCK_MESSAGES_MIN {
                    self.counted.blocks.lock().insert((queue, next), Block { end, matches });
                }
                all.add(matches);
                next = end;
            } else {
                self.unfinished |= start > next;
                all.add(block.matches);
                next = block.end;
            }
        }
        Ok(all)
    }

    /// Counts the passed messages of keys that are behind.
    fn count_behind(&mut self, backlog: &QueueBacklog) -> Result<Matches> {
        let mut matches = Matches::default();
        let Some(&from) = backlog.behind.values().min() else { return Ok(matches) };
        let mut next = from.max(backlog.low);
        while next < backlog.passed.end() {
            let rest = next..backlog.passed.end();
            next = reads::select(
                self.store,
                self.topic,
                backlog.queue,
                rest,
                self.filter,
                |offsets, keys| {
                    let mut behind =
                        offsets.zip(keys).filter(|&(offset, &key)| backlog.is_behind(offset, key));
                    if let Some((first, _)) = behind.next() {
                        matches
                            .add(Matches { count: 1 + behind.count() as u64, first: Some(first) });
                    }
                    ControlFlow::Continue(())
                },
            )?;
        }
        Ok(matches)
    }
}
