//! Single queues, for front ends whose clients name a queue and an offset in every request.

use std::sync::Arc;

use apogee_proto::v1::{self, start::At};
use apogee_storage::{MessageNumber, QueueId, Store, Timestamp, TopicId};

use super::{GroupQueue, Node, Watcher, reads};
use crate::engine::{
    Error, Ledger, QueueKind, Result, Sequencer,
    excerpt::{Room, Single, singles},
    filter::Filter,
    index,
    ledger::Bounds,
    limits::LISTED_BYTES_MAX,
    pulling::{
        offsets,
        roster::{Interest, Link},
    },
};

/// How many copies of one id or key a search looks at.
const CANDIDATES_MAX: usize = 100_000;

/// One queue at one moment.
#[derive(Clone, Copy, Debug)]
pub struct QueueState {
    pub topic: TopicId,
    pub queue: QueueId,
    pub bounds: Bounds,
    ttl_ms: u64,
}

/// What a pull by a group may do.
#[derive(Debug)]
pub struct PullTerms {
    pub state: QueueState,
    /// From the member's heartbeat.
    pub interest: Option<Interest>,
    /// Where a seek has moved the group. Only this pull learns of it.
    pub moved_to: Option<u64>,
}

/// What a search looks for.
#[derive(Debug)]
pub enum Sought {
    Id(String),
    Key(String),
}

impl Node {
    /// Looks at what has been applied. Call [`Self::settle`] first to see all that was confirmed.
    pub fn look<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        look(&self.log.ledger())
    }

    /// Looks at what has been sequenced, which must not be shown to a client.
    pub fn look_ahead<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        self.log.peek(look)
    }

    /// Sequences a request, and waits until it is visible.
    pub async fn perform<T>(&self, request: impl FnOnce(&mut Sequencer) -> Result<T>) -> Result<T> {
        self.log.perform(request).await
    }

    pub fn time(&self) -> Timestamp {
        self.log.now().time
    }

    pub fn watch_topic(&self, topic: TopicId) -> Watcher {
        self.log.watch(Some(topic))
    }

    pub fn pull_terms(&self, link: Link, at: GroupQueue<'_>) -> Result<PullTerms> {
        let state = {
            let ledger = self.log.ledger();
            let topic = ledger.topic_named(at.topic)?;
            topic.check_readable()?;
            ledger.find_group(at.group).map_or(Ok(()), |group| group.check_open(false))?;
            let queue = topic.check_queue(at.queue)?;
            let (bounds, ttl_ms) = (topic.bounds(queue), topic.spec.ttl_ms);
            QueueState { topic: topic.id(), queue, bounds, ttl_ms }
        };
        let rosters = &mut self.pulling.lock().rosters;
        let interest = rosters.interest(at.group, at.topic, link)?.cloned();
        let moved_to = rosters.take_move(at.group, at.topic, at.queue);
        Ok(PullTerms { state, interest, moved_to })
    }

    /// The messages from `offset` on that pass `filter`, and where to go on.
    pub async fn read_queue(
        &self,
        state: QueueState,
        offset: u64,
        filter: &Arc<Filter>,
        messages_max: u64,
        bytes_max: usize,
    ) -> Result<(Vec<v1::Run>, u64)> {
        let (spans, room) = (vec![(state.queue, offset..state.bounds.end)], Room::new(bytes_max));
        let page =
            self.read_page(state.topic, spans, filter, messages_max, room, state.ttl_ms).await?;
        Ok((page.runs, page.cursors[0].offset))
    }

    /// A group's offset in a queue. If it has none, `or_first` applies the rule for young queues.
    pub async fn group_offset(&self, at: GroupQueue<'_>, or_first: bool) -> Result<Option<u64>> {
        self.settle().await?;
        let queue = QueueId(at.queue);
        let (stored, bounds) = self.look(|ledger| {
            let stored = ledger.find_subscription(at.name()).and_then(|own| own.offset(queue));
            (stored, ledger.find_topic(at.topic).map(|topic| topic.bounds(queue)))
        });
        let Bounds { low, end } = bounds.unwrap_or_default();
        if stored.is_some() || !or_first || low > 0 {
            return Ok(stored.map(|offset| offset.max(low)));
        }
        if end == 0 {
            return Ok(Some(0));
        }
        let (first, now) = (self.stored_times(at.topic, vec![(queue, 0)]).await?[0], self.time());
        Ok(self.look(|ledger| {
            offsets::begins_at_first(first?, ledger.find_subscription(at.name()), now).then_some(0)
        }))
    }

    /// The offset of the first message stored at or after `time_ms`, or else the queue's end.
    pub async fn offset_at(&self, topic: &str, queue: u32, time_ms: u64) -> Result<u64> {
        let start = v1::Start { at: Some(At::TimeMs(time_ms)) };
        Ok(self.resolve(topic, Some(start), Some(queue)).await?.first().map_or(0, |at| at.offset))
    }

    /// When the message at each place in a queue was stored, or the next if a salvage lost that.
    pub async fn stored_times(
        &self,
        topic: &str,
        places: Vec<(QueueId, u64)>,
    ) -> Result<Vec<Option<Timestamp>>> {
        let (id, places) = self.look(|ledger| {
            let topic = ledger.topic_named(topic)?;
            let kept = |&(queue, offset): &(QueueId, u64)| topic.bounds(queue).contains(offset);
            let places: Vec<_> = places.into_iter().map(|at| Some(at).filter(kept)).collect();
            Ok::<_, Error>((topic.id(), places))
        })?;
        let job = move |store: &Store| {
            let time = |(queue, offset)| Ok(store.time_of(id, queue, offset)?);
            places.into_iter().map(|place| place.map_or(Ok(None), time)).collect()
        };
        self.log.read_cold(job).await
    }

    /// The stored copy with this number, as a run of one, and the name of its topic.
    pub async fn message_numbered(&self, number: u64) -> Result<(String, v1::Run)> {
        self.log.catch_up().await?;
        let log = self.log.clone();
        let job = move |store: &Store| {
            let found = store.locate(MessageNumber(number))?.and_then(|(id, queue, offset)| {
                let ledger = log.ledger();
                let topic = ledger.topic(id).filter(|topic| {
                    topic.bounds(queue).contains(offset) || QueueKind::of(queue).is_held()
                })?;
                let is_message = QueueKind::of(queue) != QueueKind::Journal;
                is_message.then(|| (topic.spec.name.clone(), id, queue, offset))
            });
            let (name, topic, queue, offset) = found.ok_or(Error::NoMessage(number))?;
            Ok((name, reads::fetch_one(store, topic, queue, offset)?))
        };
        self.log.read_cold(job).await
    }

    /// The newest messages in a topic's queues that have this id or key and were stored within
    /// `times_ms`, each as a run of one.
    pub async fn search_queues(
        &self,
        topic: &str,
        sought: Sought,
        times_ms: std::ops::RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<v1::Run>> {
        self.log.catch_up().await?;
        let id = self.log.ledger().topic_named(topic)?.id();
        let log = self.log.clone();
        let job = move |store: &Store| {
            let (key, numbered) = match &sought {
                Sought::Id(text) => (index::id_key(text), text.parse().ok().map(MessageNumber)),
                Sought::Key(text) => (index::lookup_key(text), None),
            };
            let filed = reads::filed_under(store, id, key).take(CANDIDATES_MAX);
            let mut places =
                filed.map(|at| at.map(|at| (at.queue, at.offset))).collect::<Result<Vec<_>>>()?;
            let numbered = numbered.map(|number| store.locate(number)).transpose()?.flatten();
            places.extend(numbered.filter(|at| at.0 == id).map(|at| (at.1, at.2)));
            let matches = |message: Single<'_>| match &sought {
                Sought::Id(text) => message.id() == *text,
                Sought::Key(text) => message.view().keys().any(|key| key == text),
            };
            let mut found = Vec::new();
            for (queue, offset) in places {
                let is_kept = log.ledger().topic(id).is_some_and(|topic| {
                    queue.0 < topic.spec.queues && topic.bounds(queue).contains(offset)
                });
                if !is_kept {
                    continue;
                }
                let run = reads::fetch_one(store, id, queue, offset)?;
                let place = found.binary_search_by(|own: &v1::Run| run.number.cmp(&own.number));
                if let Err(place) = place
                    && times_ms.contains(&run.stored_at_ms)
                    && singles(std::slice::from_ref(&run)).all(matches)
                {
                    found.insert(place, run);
                    let bytes: usize = found.iter().map(|run| run.batch.len()).sum();
                    if found.len() > limit || (bytes > LISTED_BYTES_MAX && found.len() > 1) {
                        found.pop();
                    }
                }
            }
            Ok(found)
        };
        self.log.read_cold(job).await
    }
}
