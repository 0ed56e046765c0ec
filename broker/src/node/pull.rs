//! Reading by offsets: pulls, and readers without a group.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::Duration,
};

use apogee_proto::v1::{self, Cursor};
use apogee_storage::{QueueId, Store, TopicId};
use tokio::time::Instant;

use super::{Node, log::Watcher, reads};
use crate::engine::{
    Error, Result,
    excerpt::{Freshness, Portion, Room},
    filter::{Filter, Test},
    ledger::Bounds,
    limits, push_range,
};

const PULL_MESSAGES_DEFAULT: u64 = 256;
const PAGE_MESSAGES_MAX: u64 = 65_536;
const PAGE_BYTES_DEFAULT: u64 = 1 << 20;
const PAGE_BYTES_MAX: u64 = 16 << 20;
const PAGE_QUEUES_MAX: usize = 1024;
/// The most offsets that one page looks through for a tag.
const TAG_SPAN: u64 = 1 << 22;
/// How long a pull goes on past its wait while messages keep failing its filter.
const LOOKING_MAX: Duration = Duration::from_millis(200);

/// What to read from some queues of a topic, in this order.
struct Page {
    topic: TopicId,
    spans: Vec<(QueueId, Range<u64>)>,
    filter: Arc<Filter>,
    messages_max: u64,
    room: Room,
    freshness: Freshness,
}

impl Page {
    /// The messages, and where each queue that was read is to go on.
    fn read(mut self, store: &Store) -> Result<v1::ReadResponse> {
        let mut response = v1::ReadResponse::default();
        for (queue, offsets) in std::mem::take(&mut self.spans) {
            if self.room.is_full() || self.messages_max == 0 {
                break;
            }
            let (wanted, mut next) = self.select(store, queue, offsets)?;
            if let Some(last) = wanted.last() {
                let loaded =
                    reads::load(store, self.topic, queue, &wanted, &mut self.room, self.freshness)?;
                if loaded.until < last.offsets.end {
                    next = loaded.until;
                }
                self.messages_max -=
                    loaded.runs.iter().map(|run| u64::from(run.count)).sum::<u64>();
                response.runs.extend(loaded.runs);
            }
            response.cursors.push(Cursor { queue: queue.0, offset: next });
        }
        Ok(response)
    }

    /// The first matches among `offsets`, and how far it looked.
    fn select(
        &self,
        store: &Store,
        queue: QueueId,
        offsets: Range<u64>,
    ) -> Result<(Vec<Portion>, u64)> {
        if *self.filter.test() == Test::Nothing {
            let found = reads::first_stored(store, self.topic, queue, offsets, self.messages_max)?;
            let end = found.end;
            return Ok((Vec::from_iter((!found.is_empty()).then(|| found.into())), end));
        }
        let (mut wanted, mut left) = (Vec::new(), self.messages_max);
        let span = offsets.start..offsets.end.min(offsets.start + TAG_SPAN);
        let until = reads::select(store, self.topic, queue, span, &self.filter, |found, _| {
            let count = left.min(found.end - found.start);
            push_range(&mut wanted, found.start..found.start + count);
            left -= count;
            if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        let next = wanted.last().filter(|_| left == 0).map_or(until, |last| last.end);
        Ok((wanted.into_iter().map(Portion::from).collect(), next))
    }
}

impl Node {
    pub async fn pull(&self, request: v1::PullRequest) -> Result<v1::PullResponse> {
        let filter = Arc::new(Filter::new(request.filter.as_ref())?);
        let messages_max = limits::check_count(
            "max_messages",
            request.max_messages.into(),
            PULL_MESSAGES_DEFAULT,
            PAGE_MESSAGES_MAX,
        )?;
        let bytes_max = limits::check_count(
            "max_bytes",
            request.max_bytes,
            PAGE_BYTES_DEFAULT,
            PAGE_BYTES_MAX,
        )?;
        let deadline = Instant::now() + limits::check_wait(request.wait_ms)?;
        self.log.catch_up().await?;
        let id = self.log.ledger().topic_named(&request.topic)?.id();
        let (queue, mut watcher) = (QueueId(request.queue), self.log.watch(Some(id)));

        let mut next_offset = request.offset;
        loop {
            let (Bounds { low, end }, unread, ttl_ms) = {
                let ledger = self.log.ledger();
                let topic =
                    ledger.topic(id).ok_or_else(|| Error::NoTopic(request.topic.clone()))?;
                next_offset = topic.check_offset(queue.0, next_offset)?;
                let bounds = topic.bounds(queue);
                // Letters that were redriven or purged are passed over.
                let unread = topic.cleared.gaps(&(next_offset..bounds.end)).next();
                next_offset = unread.as_ref().map_or(bounds.end, |unread| unread.start);
                (bounds, unread, topic.spec.ttl_ms)
            };
            let mut runs = Vec::new();
            let done = if let Some(unread) = unread {
                let (spans, room) = (vec![(queue, unread)], Room::new(bytes_max as usize));
                let page = self.read_page(id, spans, &filter, messages_max, room, ttl_ms).await?;
                (runs, next_offset) = (page.runs, page.cursors[0].offset);
                !runs.is_empty() || Instant::now() >= deadline + LOOKING_MAX
            } else {
                let changed =
                    async { Ok(tokio::time::timeout_at(deadline, watcher.changed()).await) };
                Instant::now() >= deadline || self.unless_stopping(changed).await?.is_err()
            };
            if done {
                return Ok(v1::PullResponse {
                    runs,
                    next_offset,
                    low_offset: low,
                    end_offset: end,
                });
            }
        }
    }

    /// Starts following a topic. The response names where it begins.
    pub async fn reader(
        self: &Arc<Self>,
        request: v1::ReadRequest,
    ) -> Result<(Reader, v1::ReadResponse)> {
        limits::check_topic_name(&request.topic)?;
        let filter = Arc::new(Filter::new(request.filter.as_ref())?);
        self.log.catch_up().await?;
        let topic = self.log.ledger().find_topic(&request.topic).map(|topic| topic.id());
        let watcher = self.log.watch(topic);
        let starts = match (topic, request.only_cursors) {
            (Some(_), false) => self.resolve(&request.topic, request.start, None).await?,
            _ => Vec::new(),
        };
        let mut cursors: BTreeMap<_, _> =
            starts.iter().map(|cursor| (QueueId(cursor.queue), cursor.offset)).collect();
        for cursor in &request.cursors {
            let offset = self
                .log
                .ledger()
                .topic_named(&request.topic)?
                .check_offset(cursor.queue, cursor.offset)?;
            cursors.insert(QueueId(cursor.queue), offset);
        }
        let first =
            cursors.iter().map(|(queue, &offset)| Cursor { queue: queue.0, offset }).collect();
        let reader = Reader {
            node: self.clone(),
            name: request.topic,
            topic,
            watcher,
            filter,
            cursors,
            only_cursors: request.only_cursors,
            turn: QueueId(0),
        };
        Ok((reader, v1::ReadResponse { runs: Vec::new(), cursors: first }))
    }

    pub(super) async fn read_page(
        &self,
        topic: TopicId,
        spans: Vec<(QueueId, Range<u64>)>,
        filter: &Arc<Filter>,
        messages_max: u64,
        room: Room,
        ttl_ms: u64,
    ) -> Result<v1::ReadResponse> {
        let load = self.log.begin_load(room).await;
        let recent = self.log.is_recent(
            topic,
            filter,
            spans.iter().map(|(queue, offsets)| (*queue, offsets.start)),
        );
        let freshness = Freshness { now: self.log.now().time, ttl_ms };
        let first = Cursor { queue: spans[0].0.0, offset: spans[0].1.start };
        let page = Page { topic, spans, filter: filter.clone(), messages_max, room, freshness };
        tokio::task::consume_budget().await;
        match self.log.read(recent, |store| page.read(store)).await {
            // The caller looks at the low marks again before it reads on.
            Err(Error::Deleted { .. }) => {
                Ok(v1::ReadResponse { runs: Vec::new(), cursors: vec![first] })
            }
            Err(error) => Err(error),
            Ok(mut page) => {
                load.keep_for(page.runs.iter_mut());
                Ok(page)
            }
        }
    }
}

/// Follows a topic without a group.
#[derive(Debug)]
pub struct Reader {
    node: Arc<Node>,
    name: String,
    /// `None` until the topic is created.
    topic: Option<TopicId>,
    watcher: Watcher,
    filter: Arc<Filter>,
    /// A queue that has none is read from its beginning, unless `only_cursors`.
    cursors: BTreeMap<QueueId, u64>,
    only_cursors: bool,
    /// The next page begins with this queue, so that a long one does not starve the others.
    turn: QueueId,
}

impl Reader {
    /// Waits until some cursor moves.
    pub async fn next(&mut self) -> Result<v1::ReadResponse> {
        loop {
            let Some((topic, spans, ttl_ms)) = self.unread()? else {
                self.watcher.changed().await;
                continue;
            };
            let room = Room::new(PAGE_BYTES_DEFAULT as usize);
            let page = self
                .node
                .read_page(topic, spans, &self.filter, PAGE_MESSAGES_MAX, room, ttl_ms)
                .await?;
            for cursor in &page.cursors {
                self.cursors.insert(QueueId(cursor.queue), cursor.offset);
            }
            // The last queue of a full page may have got nothing, so it is the first of the next.
            self.turn = QueueId(page.cursors[page.cursors.len().saturating_sub(2)].queue + 1);
            return Ok(page);
        }
    }

    #[expect(clippy::type_complexity)]
    fn unread(&mut self) -> Result<Option<(TopicId, Vec<(QueueId, Range<u64>)>, u64)>> {
        let log = &self.node.log;
        if self.topic.is_none() {
            self.topic = log.ledger().find_topic(&self.name).map(|topic| topic.id());
            self.watcher =
                if self.topic.is_some() { log.watch(self.topic) } else { return Ok(None) };
        }
        let ledger = log.ledger();
        let topic = self
            .topic
            .and_then(|id| ledger.topic(id))
            .ok_or_else(|| Error::NoTopic(self.name.clone()))?;
        let unread = topic.used_queues_from(self.turn).filter_map(|(queue, bounds)| {
            let from = self
                .cursors
                .get(&queue)
                .copied()
                .or((!self.only_cursors).then_some(0))?
                .max(bounds.low);
            let unread = (from < bounds.end).then_some(from..bounds.end)?;
            // Letters that were redriven or purged are passed over.
            Some((queue, topic.cleared.gaps(&unread).next()?))
        });
        let spans: Vec<_> = unread.take(PAGE_QUEUES_MAX).collect();
        Ok((!spans.is_empty()).then_some((topic.id(), spans, topic.spec.ttl_ms)))
    }
}
