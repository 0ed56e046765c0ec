//! Fires, lists and cancels delayed messages.
//!
//! Pending timers live in the index, sorted by due time. Memory holds one hint a topic: a time
//! before which none of its timers is due. A hint that is too early costs one look at the index.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use apogee_proto::v1;
use apogee_storage::{MessageNumber, Posting, QueueId, Run, Store, Timestamp, TopicId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Node, log::Log, reads, search};
use crate::engine::{
    Error, QueueKind, Result, Sequencer,
    copies::Copies,
    excerpt::{Room, Single, singles},
    index::{self, DUE_END},
    limits::{self, LISTED_MAX},
};

const FIRED_AT_ONCE_MAX: usize = 8192;
const FIRED_BYTES_MAX: usize = 4 << 20;
const PAUSE_FOR_ROOM_MS: u64 = 200;
const TOPICS_AT_ONCE_MAX: usize = 16;
/// The longest sleep, so that a corrected clock is noticed.
const SLEEP_MAX: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Timers {
    hints: Mutex<Hints>,
    hinted: Notify,
    /// Held while firing or cancelling, since each must see what the other did in the index.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct Hints {
    by_topic: BTreeMap<TopicId, Timestamp>,
    by_time: BTreeSet<(Timestamp, TopicId)>,
}

/// Timers of one topic that are ready to fire.
struct Salvo {
    next: Posting,
    copies: Vec<Run>,
    /// When the first of the rest is due.
    next_due: Option<Timestamp>,
}

impl Timers {
    pub fn start(log: Arc<Log>) -> Arc<Self> {
        let timers = Arc::new(Self::default());
        // Cancelled timers keep their space until their turn has come, so those count too.
        let is_timers = |(queue, _)| matches!(QueueKind::of(queue), QueueKind::Timers(_));
        for topic in log.ledger().topics().filter(|topic| topic.used_queues().any(is_timers)) {
            timers.expect(topic.id(), Timestamp(0));
        }
        let own = timers.clone();
        tokio::spawn(async move {
            log.ended
                .run_until_cancelled(async { while own.fire_next(&log).await.is_ok() {} })
                .await
        });
        timers
    }

    /// Notes that a timer of `topic`, already sequenced, may be due at `due`.
    pub fn expect(&self, topic: TopicId, due: Timestamp) {
        let Hints { by_topic, by_time } = &mut *self.hints.lock();
        if by_topic.get(&topic).is_none_or(|&hint| due < hint) {
            by_topic.insert(topic, due).map(|hint| by_time.remove(&(hint, topic)));
            by_time.insert((due, topic));
            self.hinted.notify_one();
        }
    }

    /// Waits for timers to fall due, and fires some. Fails once the log has ended.
    async fn fire_next(&self, log: &Log) -> Result<()> {
        let topics = self.due_topics(log).await;
        let _turn = self.turn.lock().await;
        // Every timer sequenced after this is due at `time` or later, and every earlier one is indexed.
        let time = log.perform(|sequencer| Ok(sequencer.time())).await?;
        let bytes_max = FIRED_BYTES_MAX.min(log.room_for_copies() / topics.len());
        for topic in topics {
            if bytes_max == 0 {
                self.expect(topic, Timestamp(time.0 + PAUSE_FOR_ROOM_MS));
                continue;
            }
            let Some(from) = log.ledger().topic(topic).map(|topic| topic.timers.next) else {
                continue;
            };
            match log
                .read_cold(move |store| Salvo::gather(store, topic, from, time, bytes_max))
                .await
            {
                Ok(Salvo { next, copies, next_due }) => {
                    if next != from {
                        let _ = log
                            .sequence(|sequencer| Ok(sequencer.fire(topic, from, next, copies)))?;
                    }
                    next_due.inspect(|&due| self.expect(topic, due));
                }
                // The topic has just been deleted.
                Err(Error::Deleted { .. }) => self.expect(topic, time),
                Err(Error::Stopping) => return Err(Error::Stopping),
                Err(error) => {
                    tracing::error!(
                        "delayed messages cannot be released, and wait a minute: {error}"
                    );
                    self.expect(topic, Timestamp(time.0 + 60_000));
                }
            }
        }
        Ok(())
    }

    /// Waits until some hints have passed, and takes them.
    async fn due_topics(&self, log: &Log) -> Vec<TopicId> {
        loop {
            let now = log.now().time;
            let first = {
                let Hints { by_topic, by_time } = &mut *self.hints.lock();
                let passed =
                    by_time.extract_if(..(now, TopicId(0)), |_| true).take(TOPICS_AT_ONCE_MAX);
                let topics: Vec<_> = passed.map(|(_, topic)| topic).collect();
                if !topics.is_empty() {
                    for topic in &topics {
                        by_topic.remove(topic);
                    }
                    return topics;
                }
                by_time.first().map(|&(due, _)| due)
            };
            match first {
                // The sleep is rounded up, which takes it past the due millisecond.
                Some(due) => drop(
                    tokio::time::timeout(
                        Duration::from_millis(due.0 - now.0)
                            .clamp(Duration::from_micros(100), SLEEP_MAX),
                        self.hinted.notified(),
                    )
                    .await,
                ),
                None => self.hinted.notified().await,
            }
        }
    }
}

impl Salvo {
    /// Copies the timers from `from` on that are due before `time`, as many as fit.
    fn gather(
        store: &Store,
        topic: TopicId,
        from: Posting,
        time: Timestamp,
        bytes_max: usize,
    ) -> Result<Self> {
        let timers = timers(store, topic, from, time.0.saturating_sub(1))
            .take(FIRED_AT_ONCE_MAX)
            .collect::<Result<Vec<_>>>()?;
        let pending: Vec<_> =
            timers.iter().filter(|(_, cancelled)| !cancelled).map(|&(timer, _)| timer).collect();
        let places = pending.iter().map(|timer| (timer.queue, timer.offset));
        let runs = reads::fetch(store, topic, places, &mut Room::new(bytes_max))?;
        let (mut copies, mut fired) = (Copies::default(), 0);
        for message in singles(&runs) {
            copies.release(
                QueueId(message.run.queue),
                MessageNumber(message.number),
                &message.view(),
            );
            fired += 1;
        }
        let handled = if fired < pending.len() {
            Some(pending[fired - 1])
        } else {
            timers.last().map(|&(last, _)| last)
        };
        let next = handled.map_or(from, |last| Posting { offset: last.offset + 1, ..last });
        let next_due =
            store.postings(topic, next, DUE_END - 1, 1)?.first().map(|timer| Timestamp(timer.key));
        Ok(Self { next, copies: copies.into_runs(), next_due })
    }
}

/// A topic's timers from `from` up to the due time `until_ms`, each with whether it is cancelled.
pub(super) fn timers(
    store: &Store,
    topic: TopicId,
    from: Posting,
    until_ms: u64,
) -> impl Iterator<Item = Result<(Posting, bool)>> {
    let until = index::cancellation(Posting { key: until_ms, ..from }).key;
    let mut cancellations =
        reads::postings(store, topic, index::cancellation(from), until).peekable();
    reads::postings(store, topic, from, until_ms).map(move |timer| {
        let timer = timer?;
        let own = index::cancellation(timer);
        // A cancellation can outlive its timer.
        while cancellations.next_if(|next| next.as_ref().is_ok_and(|&next| next < own)).is_some() {}
        let cancellation =
            cancellations.next_if(|next| next.as_ref().map_or(true, |&next| next == own));
        Ok((timer, cancellation.transpose()?.is_some()))
    })
}

/// The posting of a delayed message, and whether it is cancelled.
pub(super) fn timer_of(
    store: &Store,
    topic: TopicId,
    message: Single<'_>,
) -> Result<(Posting, bool)> {
    let due = index::due(&message.view(), Timestamp(message.run.stored_at_ms));
    let timer = Posting { key: due.0, queue: QueueId(message.run.queue), offset: message.offset };
    Ok((timer, is_cancelled(store, topic, timer)?))
}

fn is_cancelled(store: &Store, topic: TopicId, timer: Posting) -> Result<bool> {
    let cancellation = index::cancellation(timer);
    Ok(store.postings(topic, cancellation, cancellation.key, 1)?.contains(&cancellation))
}

impl Node {
    pub async fn list_timers(
        &self,
        request: v1::ListTimersRequest,
    ) -> Result<v1::ListTimersResponse> {
        let limit = limits::check_count("the limit", request.limit.into(), 0, LISTED_MAX)? as usize;
        self.log.catch_up().await?;
        let topics: Vec<_> = {
            let ledger = self.log.ledger();
            let waiting = ledger
                .topics_named(&request.topic)?
                .into_iter()
                .filter(|topic| topic.timers.pending > 0);
            waiting.map(|topic| (topic.id(), topic.spec.name.clone(), topic.timers)).collect()
        };
        let job = move |store: &Store| {
            let mut soonest = BTreeSet::new();
            for (topic, name, state) in &topics {
                let pending = timers(store, *topic, state.next, DUE_END - 1)
                    .filter(|timer| !matches!(timer, Ok((_, true))));
                for timer in pending.take(limit) {
                    let entry = (timer?.0, *topic, name);
                    soonest.insert(entry);
                    if soonest.len() > limit && soonest.pop_last() == Some(entry) {
                        break;
                    }
                }
            }
            let show = |(timer, topic, name): (Posting, TopicId, &String)| {
                let message = reads::fetch_head(store, topic, name, timer.queue, timer.offset)?;
                Ok(v1::Timer { message: Some(message), due_at_ms: timer.key })
            };
            Ok(v1::ListTimersResponse {
                pending: topics.iter().map(|(_, _, state)| state.pending).sum(),
                timers: soonest.into_iter().map(show).collect::<Result<_>>()?,
            })
        };
        self.log.read_cold(job).await
    }

    /// Cancels every pending timer whose message has this id.
    pub async fn cancel_timer(&self, request: v1::CancelTimerRequest) -> Result<()> {
        self.log.catch_up().await?;
        let topics: Vec<_> = {
            let ledger = self.log.ledger();
            ledger.topics_named(&request.topic)?.iter().map(|topic| topic.id()).collect()
        };
        // An id may have been used many times, so timers go on firing during this search.
        let id = request.id.clone();
        let job = move |store: &Store| {
            let is_timer = |_, queue, _| matches!(QueueKind::of(queue), QueueKind::Timers(_));
            let (mut found, mut any_cancelled) = (BTreeSet::new(), false);
            for held in search::with_id(store, &topics, &id, &is_timer) {
                let (topic, run) = held?;
                match timer_of(store, topic, Single::of(&run))? {
                    (timer, false) => _ = found.insert((topic, timer)),
                    (_, true) => any_cancelled = true,
                }
            }
            Ok((found, any_cancelled))
        };
        let (mut found, mut any_cancelled) = self.log.read_cold(job).await?;
        if found.is_empty() && !any_cancelled {
            return Err(Error::NoTimer(limits::abridged(&request.id)));
        }

        let turn = self.timers.turn.lock().await;
        let drop_fired = |sequencer: &mut Sequencer| {
            let next = |topic| sequencer.ledger().topic(topic).map(|topic| topic.timers.next);
            found.retain(|&(topic, timer)| next(topic).is_some_and(|next| next <= timer));
            Ok(())
        };
        self.log.perform(drop_fired).await?;
        let job = move |store: &Store| {
            let look = |(topic, timer)| Ok((topic, timer, is_cancelled(store, topic, timer)?));
            found.into_iter().map(look).collect::<Result<Vec<_>>>()
        };
        let found = self.log.read_cold(job).await?;
        let cancelled = self.log.sequence(|sequencer| {
            for (topic, timer, cancelled) in found {
                any_cancelled |= cancelled || sequencer.cancel(topic, timer);
            }
            any_cancelled
                .then_some(())
                .ok_or_else(|| Error::AlreadyDue(limits::abridged(&request.id)))
        });
        drop(turn);
        self.confirm(cancelled?).await
    }
}
