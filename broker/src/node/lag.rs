//! Counts a subscription's unfinished messages that match its filter.
//!
//! Without a filter that is arithmetic, and under tags the index has the counts. SQL needs the
//! messages, so those are counted in blocks, which are remembered: a first answer says "at least",
//! the count goes on in the background, and later answers read only what is new.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::{QueueId, Store, TopicId};
use parking_lot::Mutex;

use super::{Node, reads};
use crate::engine::{
    Generation, Ledger, Offsets, OrderKey, QueueKind, Result,
    filter::{Filter, Test},
    ledger::Subscription,
};

/// How long one step of a SQL count may read.
const STEP: Duration = Duration::from_millis(50);
/// A count of fewer messages is not worth remembering, unless they took a whole read.
const BLOCK_MESSAGES_MIN: u64 = 1024;

/// What a subscription had not finished at one moment.
#[derive(Debug)]
pub struct Backlog {
    pub generation: Generation,
    pub topic: TopicId,
    filter: Option<v1::Filter>,
    queues: Vec<QueueBacklog>,
}

#[derive(Debug)]
struct QueueBacklog {
    queue: QueueId,
    unpassed: Vec<Range<u64>>,
    /// The keys that are behind, and the passed offsets among which their messages lie.
    behind: BTreeMap<OrderKey, u64>,
    passed: Offsets,
    low: u64,
}

/// Counted blocks of each generation: by queue and first offset, their end and their matches.
#[derive(Debug, Default)]
pub struct SqlCounts(Mutex<BTreeMap<Generation, Arc<Counted>>>);

#[derive(Debug, Default)]
struct Counted {
    blocks: Mutex<BTreeMap<(QueueId, u64), (u64, u64)>>,
    /// Held by the background count.
    running: Arc<tokio::sync::Mutex<()>>,
}

impl SqlCounts {
    pub fn forget_ended(&self, ledger: &Ledger) {
        self.0.lock().retain(|&generation, _| ledger.generation(generation).is_ok());
    }
}

impl Node {
    /// The lag, and whether it is only a lower bound so far.
    pub(super) async fn lag(&self, backlog: Backlog) -> Result<(u64, bool)> {
        let filter = Filter::new(backlog.filter.as_ref())?;
        let plain = *filter.test() == Test::Nothing
            && backlog.queues.iter().all(|queue| queue.behind.is_empty());
        let counted = match filter.test() {
            Test::Message(_) => {
                self.sql_counts.forget_ended(&self.log.ledger());
                self.sql_counts.0.lock().entry(backlog.generation).or_default().clone()
            }
            _ => Arc::default(),
        };
        let running = counted.running.clone();
        let count = Arc::new(move |store: &Store| backlog.count(store, &filter, &counted));
        let step = count.clone();
        let (lag, unfinished) = self.log.read(plain, move |store| step(store)).await?;

        if unfinished && let Ok(running) = running.try_lock_owned() {
            let log = self.log.clone();
            tokio::spawn(async move {
                let step = || {
                    let count = count.clone();
                    log.read_cold(move |store| count(store))
                };
                while let Ok((_, true)) = step().await {}
                drop(running);
            });
        }
        Ok((lag, unfinished))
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
                }
            });
        let filter = subscription.filter().cloned();
        Self {
            generation: subscription.generation(),
            topic: subscription.topic,
            filter,
            queues: queues.collect(),
        }
    }

    fn count(&self, store: &Store, filter: &Filter, counted: &Counted) -> Result<(u64, bool)> {
        let mut counter = Counter {
            store,
            topic: self.topic,
            filter,
            counted,
            reads_until: Instant::now() + STEP,
            unfinished: false,
        };
        let mut lag = 0;
        for backlog in &self.queues {
            let redriven = matches!(QueueKind::of(backlog.queue), QueueKind::Redriven(_));
            for offsets in backlog.unpassed.iter().cloned() {
                lag += match filter.test() {
                    Test::Tag(tags) if !redriven => {
                        store.count(self.topic, backlog.queue, offsets, &|tag| tags.matches(tag))?
                    }
                    Test::Message(_) if !redriven => counter.count_sql(backlog.queue, offsets)?,
                    _ => offsets.end - offsets.start,
                };
            }
            lag += counter.count_behind(backlog)?;
        }
        Ok((lag, counter.unfinished))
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
    fn count_sql(&mut self, queue: QueueId, offsets: Range<u64>) -> Result<u64> {
        let (mut next, mut lag) = (offsets.start, 0);
        while next < offsets.end {
            let blocks = self.counted.blocks.lock();
            let block = blocks
                .range((queue, next)..(queue, offsets.end))
                .next()
                .filter(|(_, block)| block.0 <= offsets.end);
            let (start, (end, matches)) = block
                .map_or((offsets.end, (offsets.end, 0)), |(&(_, start), &block)| (start, block));
            drop(blocks);
            // Small leftovers are not remembered, so they are counted whatever the time.
            if start > next
                && (start - next < BLOCK_MESSAGES_MIN || Instant::now() < self.reads_until)
            {
                let mut matches = 0;
                let until = reads::select(
                    self.store,
                    self.topic,
                    queue,
                    next..start,
                    self.filter,
                    |_, _| {
                        matches += 1;
                        ControlFlow::Continue(())
                    },
                )?;
                if until < start || until - next >= BLOCK_MESSAGES_MIN {
                    self.counted.blocks.lock().insert((queue, next), (until, matches));
                }
                (next, lag) = (until, lag + matches);
            } else {
                self.unfinished |= start > next;
                (next, lag) = (end, lag + matches);
            }
        }
        Ok(lag)
    }

    /// Counts the passed messages of keys that are behind.
    fn count_behind(&mut self, backlog: &QueueBacklog) -> Result<u64> {
        let Some(&from) = backlog.behind.values().min() else {
            return Ok(0);
        };
        let mut lag = 0;
        let mut next = from.max(backlog.low);
        while next < backlog.passed.end() {
            next = reads::select(
                self.store,
                self.topic,
                backlog.queue,
                next..backlog.passed.end(),
                self.filter,
                |offsets, keys| {
                    let unfinished = |&(offset, &key): &(u64, &u64)| {
                        let from = OrderKey::new(key).and_then(|key| backlog.behind.get(&key));
                        from.is_some_and(|from| offset >= *from) && backlog.passed.contains(offset)
                    };
                    lag += offsets.zip(keys).filter(unfinished).count() as u64;
                    ControlFlow::Continue(())
                },
            )?;
        }
        Ok(lag)
    }
}
