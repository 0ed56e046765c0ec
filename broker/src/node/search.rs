//! Finds messages by id, lookup key, offset or time, and says what happened to each.

use std::{cmp::Reverse, collections::BinaryHeap};

use apogee_proto::v1::{self, find_messages_request::By, found::State, history::Fate, start::At};
use apogee_storage::{MessageNumber, Posting, QueueId, Store, Timestamp, TopicId};

use super::{Node, reads, timers, transactions};
use crate::engine::{
    Error, Ledger, QueueKind, Result,
    excerpt::Single,
    filter::Filter,
    index,
    ledger::{Bounds, Ending, Subscription},
    limits::{self, LISTED_BYTES_MAX, LISTED_DEFAULT, LISTED_MAX},
    record::{Event, EventKind},
};

/// A message, as a run of one, with its topic.
type Match = (TopicId, v1::Run);

impl Node {
    pub async fn find_messages(
        self: &std::sync::Arc<Self>,
        request: v1::FindMessagesRequest,
    ) -> Result<Vec<v1::Found>> {
        let limit =
            limits::check_count("the limit", request.limit.into(), LISTED_DEFAULT, LISTED_MAX)?
                as usize;
        let by = request.by.ok_or_else(|| {
            Error::InvalidArgument("a search needs an id, a key, an offset or a time".into())
        })?;
        let starts = match &by {
            By::Id(_) | By::Key(_) => Vec::new(),
            _ if request.topic.is_empty() => {
                return Err(Error::InvalidArgument(
                    "a search by offset or time needs a topic".into(),
                ));
            }
            By::Offset(at) => {
                self.resolve(
                    &request.topic,
                    Some(v1::Start { at: Some(At::Offset(at.offset)) }),
                    Some(at.queue),
                )
                .await?
            }
            By::TimeMs(time_ms) => {
                self.resolve(
                    &request.topic,
                    Some(v1::Start { at: Some(At::TimeMs(*time_ms)) }),
                    None,
                )
                .await?
            }
        };
        self.log.catch_up().await?;
        let topics: Vec<_> = self
            .log
            .ledger()
            .topics_named(&request.topic)?
            .iter()
            .map(|topic| topic.id())
            .collect();

        let node = self.clone();
        let job = move |store: &Store| {
            let is_kept = |topic, queue, offset| {
                let bounds = node.log.ledger().topic(topic).map(|topic| topic.bounds(queue));
                // A held message may be pinned below the low mark.
                bounds
                    .is_some_and(|bounds| bounds.contains(offset) || QueueKind::of(queue).is_held())
            };
            let matches = match by {
                By::Id(id) => first(with_id(store, &topics, &id, &is_kept), limit)?,
                By::Key(key) => {
                    let has_key = |message: Single<'_>| message.view().keys().any(|own| own == key);
                    first(filed(store, &topics, index::lookup_key(&key), &is_kept, has_key), limit)?
                }
                By::Offset(_) | By::TimeMs(_) => {
                    let bounds = |queue| {
                        node.log
                            .ledger()
                            .topic(topics[0])
                            .map(|topic| topic.bounds(queue))
                            .unwrap_or_default()
                    };
                    onwards(store, topics[0], &starts, bounds, limit)?
                }
            };
            let mut found = Vec::new();
            for (topic, run) in &matches {
                found.extend(node.explain(store, *topic, Single::of(run))?);
            }
            Ok(found)
        };
        self.log.read_cold(job).await
    }

    /// What became of a message. `None` if it or its topic has just been deleted.
    fn explain(
        &self,
        store: &Store,
        id: TopicId,
        message: Single<'_>,
    ) -> Result<Option<v1::Found>> {
        let queue = QueueId(message.run.queue);
        // The ledger is read before the journal, which has an event by the time that it counts.
        let (mut found, cleared, next_timer, open, endings) = {
            let ledger = self.log.ledger();
            let Some(topic) = ledger.topic(id) else { return Ok(None) };
            let readers =
                ledger.subscriptions_to(topic).filter(|subscription| match QueueKind::of(queue) {
                    QueueKind::Plain(_) => true,
                    kind => kind == QueueKind::Redriven(subscription.id),
                });
            let endings: Vec<_> = readers
                .map(|subscription| Standing::of(&ledger, subscription, message))
                .collect::<Result<_>>()?;
            let found =
                v1::Found { message: Some(message.stored(&topic.spec.name)), ..Default::default() };
            (
                found,
                topic.cleared.contains(&message.offset),
                topic.timers.next,
                ledger.transactions().get(&MessageNumber(message.number)).cloned(),
                endings,
            )
        };
        let state = match (QueueKind::of(queue), open) {
            (QueueKind::Timers(_), _) => {
                let (timer, cancelled) = timers::timer_of(store, id, message)?;
                found.due_at_ms = timer.key;
                match () {
                    () if cancelled => State::TimerCancelled,
                    () if timer < next_timer => State::TimerFired,
                    () => State::TimerPending,
                }
            }
            (_, Some(open)) if open.is_parked(&self.settings, self.log.now().time) => {
                State::TransactionParked
            }
            (_, Some(_)) => State::TransactionOpen,
            (QueueKind::Halves(_), None) => {
                match transactions::was_committed(store, id, queue, message.offset)? {
                    true => State::TransactionCommitted,
                    false => State::TransactionRolledBack,
                }
            }
            (QueueKind::Redriven(_), None) => State::Redriven,
            _ if cleared => State::Cleared,
            _ => State::Queued,
        };
        found.set_state(state);
        let is_pinned = matches!(
            state,
            State::TimerPending | State::TransactionOpen | State::TransactionParked
        );
        let low = self.log.ledger().topic(id).map_or(u64::MAX, |topic| topic.bounds(queue).low);
        if message.offset < low && !is_pinned {
            return Ok(None);
        }

        let events = reads::events(store, id, queue, message.offset)?;
        for standing in endings {
            let dispatch = self.dispatches.get(standing.current);
            let holder = |dispatcher: &mut crate::engine::Dispatcher, _| {
                dispatcher.holder(queue, message.offset).map(ToString::to_string)
            };
            found.groups.push(
                standing
                    .history(&events, dispatch.and_then(|dispatch| dispatch.with(holder).ok()?)),
            );
        }
        found
            .groups
            .sort_by(|one, other| (&one.group, &one.member).cmp(&(&other.group, &other.member)));
        Ok(Some(found))
    }
}

/// What the ledger alone says of one message in one subscription.
struct Standing {
    history: v1::History,
    subscription: u32,
    current: crate::engine::Generation,
    /// The generation in which the group finished it.
    met_in: Option<u64>,
}

impl Standing {
    fn of(ledger: &Ledger, subscription: &Subscription, message: Single<'_>) -> Result<Self> {
        let (queue, view) = (QueueId(message.run.queue), message.view());
        let redriven = matches!(QueueKind::of(queue), QueueKind::Redriven(_));
        let wanted = |filter| Filter::new(filter).map(|filter| redriven || filter.matches(&view));
        let failed = || {
            subscription
                .queues()
                .get(&queue)
                .is_some_and(|progress| progress.retry(message.offset).failures > 0)
        };
        let (fate, met_in) =
            match subscription.ending(queue, message.offset, index::order_key(&view)) {
                None if failed() => (Fate::Retrying, None),
                None if !wanted(subscription.filter())? => (Fate::Filtered, None),
                None => (Fate::Waiting, None),
                Some(Ending::Skipped) => (Fate::Skipped, None),
                Some(Ending::Forgotten) => (Fate::Finished, None),
                Some(Ending::Met(generation, filter)) => {
                    (if wanted(filter)? { Fate::Acked } else { Fate::Filtered }, Some(generation.0))
                }
            };
        let (group, member) =
            (ledger.group_of(subscription).name.clone(), subscription.member.clone());
        let history = v1::History { group, member, fate: fate.into(), ..Default::default() };
        Ok(Self {
            history,
            subscription: subscription.id.0,
            current: subscription.generation(),
            met_in,
        })
    }

    fn history(self, events: &[(Timestamp, Event)], holder: Option<String>) -> v1::History {
        let mut history = self.history;
        for (time, event) in
            events.iter().filter(|(_, event)| event.subscription == self.subscription)
        {
            match event.kind() {
                EventKind::Failed => history.failed_at_ms.push(time.0),
                _ if self.met_in != Some(event.generation) => {}
                EventKind::Expired => history.set_fate(Fate::Expired),
                EventKind::DeadLettered => history.set_fate(Fate::DeadLettered),
                EventKind::Cancelled | EventKind::RolledBack => {}
            }
        }
        if let Some(holder) = holder.filter(|_| self.met_in.is_none()) {
            (history.fate, history.holder) = (Fate::Leased.into(), holder);
        }
        history
    }
}

/// Every message of `topics` that has this id or number and whose place is `wanted`, each once.
pub(super) fn with_id<'a>(
    store: &'a Store,
    topics: &'a [TopicId],
    id: &'a str,
    wanted: &'a impl Fn(TopicId, QueueId, u64) -> bool,
) -> impl Iterator<Item = Result<Match>> {
    let number = id.parse().ok().map(MessageNumber).filter(|number| number.to_string() == id);
    let numbered = || {
        let place = number.map(|number| store.locate(number)).transpose()?.flatten();
        let place = place.filter(|&(topic, queue, offset)| {
            topics.contains(&topic)
                && QueueKind::of(queue) != QueueKind::Journal
                && wanted(topic, queue, offset)
        });
        let Some((topic, queue, offset)) = place else { return Ok(None) };
        let run = reads::fetch_one(store, topic, queue, offset)?;
        Ok((Single::of(&run).view().id != id).then_some((topic, run)))
    };
    let has_id = move |message: Single<'_>| message.view().id == id;
    numbered().transpose().into_iter().chain(filed(
        store,
        topics,
        index::id_key(id),
        wanted,
        has_id,
    ))
}

/// The messages filed under `key` that pass `verify`, as hashes may collide.
fn filed<'a>(
    store: &'a Store,
    topics: &'a [TopicId],
    key: u64,
    wanted: &'a impl Fn(TopicId, QueueId, u64) -> bool,
    verify: impl Fn(Single<'_>) -> bool,
) -> impl Iterator<Item = Result<Match>> {
    let postings = topics.iter().flat_map(move |&topic| {
        reads::filed_under(store, topic, key).map(move |posting| (topic, posting))
    });
    let load = move |topic, posting: Result<Posting>| {
        let Posting { queue, offset, .. } = posting?;
        if QueueKind::of(queue) == QueueKind::Journal || !wanted(topic, queue, offset) {
            return Ok(None);
        }
        let run = reads::fetch_one(store, topic, queue, offset)?;
        Ok(verify(Single::of(&run)).then_some((topic, run)))
    };
    postings.filter_map(move |(topic, posting)| load(topic, posting).transpose())
}

/// As many of `matches` as one answer holds, oldest first.
fn first(matches: impl Iterator<Item = Result<Match>>, limit: usize) -> Result<Vec<Match>> {
    let (mut first, mut bytes) = (Vec::new(), 0);
    for found in matches.take(limit) {
        bytes += first.push_mut(found?).1.batch.len();
        if bytes >= LISTED_BYTES_MAX {
            break;
        }
    }
    first.sort_by_key(|(_, run)| run.number);
    Ok(first)
}

/// The messages from `starts` on, merged in the order in which they were stored.
fn onwards(
    store: &Store,
    topic: TopicId,
    starts: &[v1::Cursor],
    bounds: impl Fn(QueueId) -> Bounds,
    limit: usize,
) -> Result<Vec<Match>> {
    let next = |queue, offset| {
        let Bounds { low, end } = bounds(queue);
        let mut stored =
            reads::first_stored(store, topic, queue, u64::clamp(offset, low, end)..end, 1)?;
        let run = stored
            .next()
            .map(|offset| reads::fetch_one(store, topic, queue, offset))
            .transpose()?;
        Ok::<_, Error>(run.map(|run| Reverse((run.number, queue, run.offset))))
    };
    let heads =
        starts.iter().filter_map(|start| next(QueueId(start.queue), start.offset).transpose());
    let mut heads: BinaryHeap<_> = heads.collect::<Result<_>>()?;
    let matches = std::iter::from_fn(|| {
        let Reverse((_, queue, offset)) = heads.pop()?;
        Some(next(queue, offset + 1).and_then(|head| {
            heads.extend(head);
            Ok((topic, reads::fetch_one(store, topic, queue, offset)?))
        }))
    });
    first(matches, limit)
}
