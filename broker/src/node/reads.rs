//! Reading stored messages for the engine.
//!
//! The functions here may wait for the disk. [`Log::read`] runs them where that does no harm.

use std::ops::{ControlFlow, Range};

use apogee_proto::v1;
use apogee_storage::{Posting, QueueId, Store, StoreError, Timestamp, TopicId};

use super::log::Log;
use crate::engine::{
    Error, OrderKey, QueueKind, Result,
    excerpt::{Excerpt, Freshness, Portion, Room, excerpt, singles},
    filter::{Filter, Test},
    index, push_range,
    record::Event,
};

/// Scattered messages bring whole runs along. One load reads at most this many times its room.
const SCATTER_MAX: usize = 16;
/// How much one step of a SQL scan reads.
const SQL_STEP_BYTES: usize = 4 << 20;
const SQL_STEP_MESSAGES: u64 = 1 << 16;
/// Expired messages take no room, so a load reads this far even when it has none.
const LOAD_BYTES_MIN: usize = 64 << 10;

impl Log {
    /// Runs `job` at once if all that it reads is `recent`, and otherwise on the blocking pool.
    pub async fn read<T: Send + 'static>(
        &self,
        recent: bool,
        job: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let read = if recent {
            job(&self.store)
        } else {
            let store = self.store.clone();
            tokio::task::spawn_blocking(move || job(&store)).await.unwrap_or(Err(Error::Stopping))
        };
        read.map_err(|error| self.unless_kept(error))
    }

    /// Callers pass over what was deleted, so a message that should be there must not pass for that.
    fn unless_kept(&self, error: Error) -> Error {
        let Error::Deleted { topic, queue, offset } = error else { return error };
        match self.ledger().topic(topic).is_some_and(|topic| offset >= topic.bounds(queue).low) {
            true => Error::Storage(StoreError::UnknownOffset { topic, queue, offset }.to_string()),
            false => error,
        }
    }

    pub async fn read_cold<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read(false, job).await
    }

    /// Whether reading on from each of `starts` under `filter` is quick enough for an async thread.
    pub fn is_recent(
        &self,
        topic: TopicId,
        filter: &Filter,
        starts: impl IntoIterator<Item = (QueueId, u64)>,
    ) -> bool {
        !matches!(filter.test(), Test::Message(_))
            && starts.into_iter().all(|(queue, offset)| self.store.is_recent(topic, queue, offset))
    }
}

/// Visits the messages of `offsets` that pass `filter`, with their order keys as [`apogee_storage::Span`]
/// has them. Returns how far it got, if `visit` did not stop it: under SQL that may be short of the end.
pub fn select(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    offsets: Range<u64>,
    filter: &Filter,
    mut visit: impl FnMut(Range<u64>, &[u64]) -> ControlFlow<()>,
) -> Result<u64> {
    let mut scan = |tags: Option<&dyn Fn(&str) -> bool>| {
        store.scan(topic, queue, offsets.clone(), tags, &mut |span| {
            visit(span.offsets, span.order_keys)
        })?;
        Ok(offsets.end)
    };
    // A redriven message was meant for its group, whatever the filter is now.
    let sql = match filter.test() {
        _ if matches!(QueueKind::of(queue), QueueKind::Redriven(_)) => return scan(None),
        Test::Nothing => return scan(None),
        Test::Tag(tags) => return scan(Some(&|tag| tags.matches(tag))),
        Test::Message(sql) => sql,
    };
    let offsets = first_stored(store, topic, queue, offsets.clone(), SQL_STEP_MESSAGES)?;
    let runs = store.read(topic, queue, std::slice::from_ref(&offsets), SQL_STEP_BYTES)?;
    let messages = runs
        .iter()
        .flat_map(|stored| stored.run.offsets().zip(index::encodings(&stored.run.bytes)));
    let _ = messages.filter(|(offset, _)| offsets.contains(offset)).try_for_each(
        |(offset, encoded)| {
            let message = index::view(encoded);
            match sql.matches(&message) {
                true => visit(
                    offset..offset + 1,
                    &[index::order_key(&message).map_or(0, OrderKey::get)],
                ),
                false => ControlFlow::Continue(()),
            }
        },
    );
    Ok(runs.last().map_or(offsets.end, |last| last.run.offsets().end.min(offsets.end)))
}

/// The first consecutive messages among `offsets`, up to `most`; a salvaged queue has holes. If
/// there are none, the empty range at their end.
pub fn first_stored(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    offsets: Range<u64>,
    most: u64,
) -> Result<Range<u64>> {
    let mut found = offsets.end..offsets.end;
    store.scan(topic, queue, offsets, None, &mut |span| {
        match () {
            () if found.is_empty() => found = span.offsets,
            () if found.end == span.offsets.start => found.end = span.offsets.end,
            () => return ControlFlow::Break(()),
        }
        if found.end - found.start < most {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    })?;
    Ok(found.start..found.end.min(found.start + most))
}

/// Loads `wanted`, which is not empty, as far as `room` allows.
pub fn load(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    wanted: &[Portion],
    room: &mut Room,
    freshness: Freshness,
) -> Result<Excerpt> {
    let read_bytes = room.bytes.saturating_mul(if wanted.len() > 1 { SCATTER_MAX } else { 1 });
    let ranges: Vec<_> = wanted.iter().map(|portion| portion.offsets.clone()).collect();
    let stored = store.read(topic, queue, &ranges, read_bytes.max(LOAD_BYTES_MIN))?;
    Ok(excerpt(&stored, wanted, room, freshness))
}

/// Loads messages in the order given, expired or not, until `room` is used up.
pub fn fetch(
    store: &Store,
    topic: TopicId,
    places: impl IntoIterator<Item = (QueueId, u64)>,
    room: &mut Room,
) -> Result<Vec<v1::Run>> {
    let mut runs = Vec::new();
    let mut places = places.into_iter().peekable();
    while let Some((queue, offset)) = places.next().filter(|_| !room.is_full()) {
        let mut ascending = Vec::new();
        push_range(&mut ascending, offset..offset + 1);
        let mut end = offset + 1;
        while let Some((_, next)) = places.next_if(|&(own, next)| own == queue && next >= end) {
            end = next + 1;
            push_range(&mut ascending, next..end);
        }
        let wanted: Vec<_> = ascending.into_iter().map(Portion::from).collect();
        let loaded = load(store, topic, queue, &wanted, room, Freshness::ANY)?;
        runs.extend(loaded.runs);
        if loaded.until < end {
            break;
        }
    }
    Ok(runs)
}

/// Loads one message, as a run of one.
pub fn fetch_one(store: &Store, topic: TopicId, queue: QueueId, offset: u64) -> Result<v1::Run> {
    Ok(fetch(store, topic, [(queue, offset)], &mut Room::new(0))?.remove(0))
}

/// One message without its body, for a list.
pub fn fetch_head(
    store: &Store,
    topic: TopicId,
    name: &str,
    queue: QueueId,
    offset: u64,
) -> Result<v1::StoredMessage> {
    let run = fetch_one(store, topic, queue, offset)?;
    let mut stored = crate::engine::excerpt::Single::of(&run).stored(name);
    stored.message.iter_mut().for_each(|message| message.body = Default::default());
    Ok(stored)
}

/// A topic's postings from `from` up to the key `until_key`, read a page at a time.
pub fn postings(
    store: &Store,
    topic: TopicId,
    from: Posting,
    until_key: u64,
) -> impl Iterator<Item = Result<Posting>> {
    let (mut next, mut page_size) = (Some(from), 16);
    let pages = std::iter::from_fn(move || {
        let page = match store.postings(topic, next.take()?, until_key, page_size) {
            Ok(page) => page,
            Err(error) => return Some(vec![Err(error.into())]),
        };
        next = page.get(page_size - 1).map(|&last| Posting { offset: last.offset + 1, ..last });
        page_size = (page_size * 4).min(1024);
        Some(page.into_iter().map(Ok).collect())
    });
    pages.flatten()
}

/// The messages of a topic that are filed under `key`.
pub fn filed_under(
    store: &Store,
    topic: TopicId,
    key: u64,
) -> impl Iterator<Item = Result<Posting>> {
    postings(store, topic, Posting { key, queue: QueueId(0), offset: 0 }, key)
}

/// What the journal says of one message, oldest first, up to a number that no answer needs.
pub fn events(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    offset: u64,
) -> Result<Vec<(Timestamp, Event)>> {
    let filed = filed_under(store, topic, index::event_key(queue, offset)).take(100_000);
    let places =
        filed.map(|posting| posting.map(|at| (at.queue, at.offset))).collect::<Result<Vec<_>>>()?;
    let journal =
        places.into_iter().filter(|&(queue, _)| QueueKind::of(queue) == QueueKind::Journal);
    let runs = fetch(store, topic, journal, &mut Room::new(usize::MAX))?;
    let events = singles(&runs)
        .map(|single| (Timestamp(single.run.stored_at_ms), index::event(single.encoded)));
    Ok(events.filter(|(_, event)| (event.queue, event.offset) == (queue.0, offset)).collect())
}
