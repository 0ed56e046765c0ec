//! Why a group is behind: its oldest unfinished messages, and the keys that hold others up.

use std::{
    collections::BTreeMap,
    ops::ControlFlow,
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::{QueueId, Store};

use super::{
    Node,
    lag::{Backlog, Effort, HEADS_MAX},
    reads,
};
use crate::engine::{
    Result,
    filter::Filter,
    ledger::{Retry, SubscriptionName},
};

/// How many failed messages, and how many that are long held, are looked at for their keys.
const SUSPECTS_MAX: usize = 200;
const STUCK_KEYS_MAX: usize = 50;
/// A key whose message has been out for this long counts as stuck, though it has not failed.
const HELD_MIN: Duration = Duration::from_secs(5);
/// How long the messages behind stuck keys are counted for, and in what steps.
const COUNTING_MAX: Duration = Duration::from_millis(50);
const STEP_MESSAGES: u64 = 1 << 18;

type Place = (QueueId, u64);

impl Node {
    pub async fn list_unacked(
        &self,
        request: &v1::ListUnackedRequest,
    ) -> Result<v1::ListUnackedResponse> {
        let name = SubscriptionName {
            group: &request.group,
            topic: &request.topic,
            member: &request.member,
        };
        self.settle().await?;
        let (backlog, by_key, mut suspects) = {
            let ledger = self.log.ledger();
            let by_key = ledger.group_named(name.group)?.order() == v1::Order::Key;
            let subscription = ledger.find_subscription(name).ok_or_else(|| name.not_found())?;
            let failed = subscription.queues().iter().flat_map(|(&queue, progress)| {
                let failed = progress.retries.iter().filter(|(_, retry)| retry.failures > 0);
                failed.flat_map(|(offsets, _)| offsets.clone()).map(move |offset| (queue, offset))
            });
            let failed: Vec<Place> = failed.take(SUSPECTS_MAX).collect();
            (Backlog::of(&ledger, subscription), by_key, failed)
        };
        let (generation, topic) = (backlog.generation, request.topic.clone());
        let dispatch = self.dispatches.get(generation);
        let report = dispatch.as_ref().and_then(|own| own.with(|own, now| own.report(now)).ok());
        let held = report.into_iter().flat_map(|report| report.oldest);
        let held = held.filter(|old| old.age >= HELD_MIN).flat_map(|old| {
            old.offsets.into_iter().flatten().map(move |offset| (old.queue, offset))
        });
        suspects.extend(held.take(SUSPECTS_MAX));
        suspects.retain(|_| by_key);

        let heads = self.lags(vec![backlog.clone()], Effort::thorough()).await?.remove(0).heads;
        let job = move |store: &Store| {
            let mut places = Vec::new();
            for &(_, queue, offset) in heads.iter() {
                for offset in backlog.unfinished_from(store, queue, offset, HEADS_MAX)? {
                    let time = store.time_of(backlog.topic, queue, offset)?;
                    places.extend(time.map(|time| (time, queue, offset)));
                }
            }
            places.sort_unstable();
            let show = |(queue, offset)| {
                Ok((
                    (queue, offset),
                    reads::fetch_head(store, backlog.topic, &topic, queue, offset)?,
                ))
            };
            let oldest =
                places.iter().take(HEADS_MAX).map(|&(_, queue, offset)| show((queue, offset)));
            let stuck = stuck_keys(store, &backlog, suspects)?.into_iter();
            let stuck = stuck.map(|(place, waiting)| Ok((show(place)?, waiting)));
            Ok((oldest.collect::<Result<Vec<_>>>()?, stuck.collect::<Result<Vec<_>>>()?))
        };
        let (oldest, stuck) = self.log.read_cold(job).await?;

        let show = |((queue, offset), message): (Place, v1::StoredMessage)| {
            let holder = dispatch.as_ref().and_then(|dispatch| {
                dispatch.with(|own, _| own.holder(queue, offset).map(ToString::to_string)).ok()?
            });
            let ledger = self.log.ledger();
            let progress =
                ledger.generation(generation).ok().and_then(|own| own.queues().get(&queue));
            let retry = progress.map_or_else(Retry::default, |progress| progress.retry(offset));
            v1::Unacked {
                message: Some(message),
                failures: retry.failures,
                retry_at_ms: retry.not_before.0,
                holder: holder.unwrap_or_default(),
            }
        };
        let stuck_keys = stuck.into_iter().map(|(first, (waiting, waiting_at_least))| {
            v1::StuckKey { first: Some(show(first)), waiting, waiting_at_least }
        });
        Ok(v1::ListUnackedResponse {
            stuck_keys: stuck_keys.collect(),
            oldest: oldest.into_iter().map(show).collect(),
        })
    }
}

/// The first of `suspects` for each order key, with the number of that key's later messages and
/// whether time ran out while counting them. Those that hold up the most come first.
fn stuck_keys(
    store: &Store,
    backlog: &Backlog,
    mut suspects: Vec<Place>,
) -> Result<Vec<(Place, (u64, bool))>> {
    suspects.sort_unstable();
    let filter = Filter::new(backlog.filter.as_ref())?;
    let (mut stuck, until) = (Vec::new(), Instant::now() + COUNTING_MAX);
    for places in suspects.chunk_by(|one, next| one.0 == next.0) {
        let (queue, mut next) = places[0];
        let mut keys = BTreeMap::new();
        for &(_, offset) in places {
            store.scan(backlog.topic, queue, offset..offset + 1, None, &mut |span| {
                if let Some(&key) = span.order_keys.first().filter(|&&key| key != 0) {
                    keys.entry(key).or_insert((offset, 0));
                }
                ControlFlow::Continue(())
            })?;
        }
        let end = if keys.is_empty() { next } else { backlog.end(queue) };
        while next < end {
            let step = next..end.min(next + STEP_MESSAGES);
            next = reads::select(store, backlog.topic, queue, step, &filter, |offsets, found| {
                for (offset, key) in offsets.zip(found) {
                    if let Some((first, waiting)) = keys.get_mut(key) {
                        *waiting += u64::from(offset > *first);
                    }
                }
                ControlFlow::Continue(())
            })?;
            if Instant::now() >= until {
                break;
            }
        }
        stuck
            .extend(keys.values().map(|&(first, waiting)| ((queue, first), (waiting, next < end))));
    }
    stuck.sort_by_key(|&(place, (waiting, _))| (std::cmp::Reverse(waiting), place));
    stuck.truncate(STUCK_KEYS_MAX);
    Ok(stuck)
}
