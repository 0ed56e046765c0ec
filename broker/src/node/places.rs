//! Places in a topic: finding one, and a group's offsets, commits and seeks.

use apogee_proto::v1::{self, Cursor, start::At};
use apogee_storage::{QueueId, Store, Timestamp};

use super::Node;
use crate::engine::{
    Error, Generation, Result,
    filter::Filter,
    ledger::{Bounds, SubscriptionName},
};

impl Node {
    pub async fn offsets(&self, request: v1::GetOffsetsRequest) -> Result<v1::GetOffsetsResponse> {
        let name = SubscriptionName { group: &request.group, topic: &request.topic, member: "" };
        self.settle().await?;
        let known = self.log.ledger().find_subscription(name).is_some();
        let starts = self.resolve(name.topic, request.start.filter(|_| !known), None).await?;
        let ledger = self.log.ledger();
        let subscription = ledger.find_subscription(name);
        let offsets = |(queue, bounds): (QueueId, Bounds)| {
            let start = || starts.get(queue.0 as usize).map_or(0, |cursor| cursor.offset);
            let offset = subscription
                .map_or_else(start, |subscription| subscription.floor(queue))
                .max(bounds.low);
            v1::QueueOffsets {
                queue: queue.0,
                low_offset: bounds.low,
                end_offset: bounds.end,
                offset,
            }
        };
        Ok(v1::GetOffsetsResponse {
            queues: ledger.topic_named(name.topic)?.plain_queues().map(offsets).collect(),
            generation: subscription.map_or(0, |subscription| subscription.generation().0),
        })
    }

    pub async fn commit(&self, request: v1::CommitRequest) -> Result<Generation> {
        let name = SubscriptionName { group: &request.group, topic: &request.topic, member: "" };
        let filter = Filter::new(request.filter.as_ref())?;
        self.log_commits();
        let committed = {
            let mut registry = self.dispatches.lock();
            self.pulling.lock().rosters.check_vacant(name.group, name.topic)?;
            self.end_acks(&mut registry, name)?;
            let expected =
                Some(Generation(request.generation)).filter(|generation| generation.0 != 0);
            self.log.sequence(|sequencer| {
                let offsets = request.cursors.iter().map(|cursor| (cursor.queue, cursor.offset));
                let count = self.log.meters.gauge_commit(sequencer.ledger(), name, offsets);
                sequencer
                    .commit(name, expected, &filter, request.cursors.clone())
                    .inspect(|_| count())
            })?
        };
        self.confirm(committed).await
    }

    pub async fn move_group(&self, request: &v1::SeekRequest) -> Result<()> {
        let name = SubscriptionName {
            group: &request.group,
            topic: &request.topic,
            member: &request.member,
        };
        if request.to.and_then(|to| to.at).is_none() {
            return Err(Error::InvalidArgument(
                "a seek needs a place to go to: earliest, latest, a time or an offset".into(),
            ));
        }
        let cursors = self.resolve_moves(name.topic, request.to, request.queue).await?;
        if name.member.is_empty() {
            self.pulling.lock().rosters.handle_seek(name.group, name.topic, &cursors);
        }
        self.perform_and_close(|sequencer| {
            let ledger = sequencer.ledger();
            ledger.topic_named(name.topic)?;
            let filter = ledger
                .find_subscription(name)
                .and_then(|subscription| subscription.filter().cloned());
            sequencer.subscribe(name, v1::Order::Unspecified, filter, cursors).map(drop)
        })
        .await
    }

    /// As [`Self::resolve`], leaving out the queues that have never held a message.
    pub(super) async fn resolve_moves(
        &self,
        topic: &str,
        start: Option<v1::Start>,
        only: Option<u32>,
    ) -> Result<Vec<Cursor>> {
        let mut cursors = self.resolve(topic, start, only).await?;
        let ledger = self.log.ledger();
        let topic = ledger.find_topic(topic);
        cursors.retain(|cursor| {
            topic.is_some_and(|topic| topic.bounds(QueueId(cursor.queue)).end > 0)
        });
        Ok(cursors)
    }

    /// Where `start` lies in each queue of a topic, or in `only` one. Nowhere if there is no topic.
    pub(super) async fn resolve(
        &self,
        topic: &str,
        start: Option<v1::Start>,
        only: Option<u32>,
    ) -> Result<Vec<Cursor>> {
        self.log.catch_up().await?;
        let at = start.and_then(|start| start.at).unwrap_or(At::Earliest(true));
        let (id, queues) = {
            let ledger = self.log.ledger();
            let Some(topic) = ledger.find_topic(topic) else { return Ok(Vec::new()) };
            let only = only.map(|queue| topic.check_queue(queue)).transpose()?;
            let queues: Vec<_> = topic
                .plain_queues()
                .filter(|&(queue, _)| only.is_none_or(|only| only == queue))
                .collect();
            // An offset may be past the end of some queues, but it must lie in one.
            if let (At::Offset(offset), Some((longest, _))) =
                (at, queues.iter().max_by_key(|(_, bounds)| bounds.end))
            {
                topic.check_offset(longest.0, offset)?;
            }
            (topic.id(), queues)
        };
        let job = move |store: &Store| {
            let cursor = |(queue, Bounds { low, end })| {
                let offset = match at {
                    At::Earliest(_) => low,
                    At::Latest(_) => end,
                    At::Offset(offset) => offset,
                    At::TimeMs(time_ms) => {
                        store.offset_at(id, queue, Timestamp(time_ms))?.unwrap_or(end)
                    }
                };
                Ok(Cursor { queue: queue.0, offset: offset.clamp(low, end) })
            };
            queues.into_iter().map(cursor).collect()
        };
        self.log.read(!matches!(at, At::TimeMs(_)), job).await
    }
}
