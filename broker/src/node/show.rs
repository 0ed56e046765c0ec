//! Topics and groups as operators see them.
//!
//! These read what is applied and wait for no write, so they answer while the disk is stalled. A
//! long list is made a part at a time, so that it holds up neither the writer nor a connection.

use apogee_proto::v1;
use apogee_storage::Store;
use tokio::task::yield_now;

use super::{
    Node,
    lag::{Backlog, Effort},
    reads,
    trends::Subject,
};
use crate::engine::{
    Error, Generation, GroupId, Ledger, Result, Settings,
    dispatcher::OldLease,
    excerpt::Single,
    ledger::{Subscription, Topic},
    record::GroupSpec,
};

const PART_ITEMS: usize = 256;

/// A group without its lags and members, and what each subscription's lag is counted from.
type Outline = (v1::Group, Vec<Backlog>);

impl Node {
    pub(super) fn show_topic(&self, name: &str) -> Result<v1::Topic> {
        let send_rate = self.trends.newest()(Subject::topic(name)).sent_rate;
        let ledger = self.log.ledger();
        let topic = ledger.topic_named(name)?;
        let ranges = topic.plain_queues().map(|(queue, bounds)| v1::QueueRange {
            queue: queue.0,
            low_offset: bounds.low,
            end_offset: bounds.end,
        });
        Ok(v1::Topic {
            queues: ranges.collect(),
            default_retention: Some(self.settings.retention.into()),
            send_rate,
            ..show_topic(&ledger, topic, &self.settings)
        })
    }

    pub(super) async fn show_topics(&self) -> Vec<v1::Topic> {
        let ids: Vec<_> = self.log.ledger().topics().map(Topic::id).collect();
        let (mut topics, flow) = (Vec::with_capacity(ids.len()), self.trends.newest());
        for part in ids.chunks(PART_ITEMS) {
            {
                let ledger = self.log.ledger();
                topics.extend(part.iter().filter_map(|&id| ledger.topic(id)).map(|topic| {
                    let send_rate = flow(Subject::topic(&topic.spec.name)).sent_rate;
                    v1::Topic { send_rate, ..show_topic(&ledger, topic, &self.settings) }
                }));
            }
            yield_now().await;
        }
        topics
    }

    pub(super) async fn show_group(&self, name: &str) -> Result<v1::Group> {
        let outline = {
            let ledger = self.log.ledger();
            self.lags.forget_ended(&ledger);
            self.outline(&ledger, ledger.group_named(name)?, true)
        };
        Ok(self.fill_in(vec![outline], Effort::thorough(), true).await?.remove(0))
    }

    pub(super) async fn show_groups(&self, effort: Effort) -> Result<Vec<v1::Group>> {
        self.lags.forget_ended(&self.log.ledger());
        let names: Vec<_> = self.log.ledger().groups().map(|group| group.name.clone()).collect();
        let mut outlines = Vec::with_capacity(names.len());
        for part in names.chunks(PART_ITEMS) {
            {
                let ledger = self.log.ledger();
                let specs = part.iter().filter_map(|name| ledger.find_group(name));
                outlines.extend(specs.map(|spec| self.outline(&ledger, spec, false)));
            }
            yield_now().await;
        }
        self.fill_in(outlines, effort, false).await
    }

    fn outline(&self, ledger: &Ledger, spec: &GroupSpec, in_detail: bool) -> Outline {
        let settings = v1::GroupSettings {
            order: spec.order,
            lease_ms: Some(spec.lease_ms),
            max_attempts: Some(spec.max_attempts),
            backoff_ms: spec.backoff_ms.clone(),
        };
        let each = |subscription: &Subscription| {
            let mut shown = show_subscription(ledger, subscription, in_detail);
            if let Some(tally) = self.log.meters.find_tally(subscription.id) {
                (shown.delivered, shown.acked, shown.failed) =
                    (tally.delivered.get(), tally.acked.get(), tally.failed.get());
            }
            (shown, Backlog::of(ledger, subscription))
        };
        let (subscriptions, backlogs) = ledger.subscriptions_of(GroupId(spec.id)).map(each).unzip();
        let letters = ledger.dead_letters(&spec.name);
        let group = v1::Group {
            name: spec.name.clone(),
            settings: Some(settings),
            subscriptions,
            dead_letters: letters.map_or(0, Topic::letter_count),
            dead_lettered: letters.map_or(0, sent),
            ack_rate: 0.0,
        };
        (group, backlogs)
    }

    async fn fill_in(
        &self,
        outlines: Vec<Outline>,
        effort: Effort,
        in_detail: bool,
    ) -> Result<Vec<v1::Group>> {
        let (mut groups, backlogs): (Vec<_>, Vec<_>) = outlines.into_iter().unzip();
        let backlogs: Vec<_> = backlogs.into_iter().flatten().collect();
        let owners: Vec<_> = backlogs.iter().map(|own| (own.generation, own.topic)).collect();
        let mut lags = self.lags(backlogs, effort).await?.into_iter().zip(owners);
        let (now, flow) = (self.log.now().time, self.trends.newest());
        for part in groups.chunks_mut(PART_ITEMS) {
            for group in part {
                for (shown, (lag, (generation, topic))) in
                    group.subscriptions.iter_mut().zip(&mut lags)
                {
                    (shown.lag, shown.lag_at_least) = (lag.count, lag.at_least);
                    shown.oldest_age_ms =
                        lag.heads.first().map_or(0, |head| now.0.saturating_sub(head.0.0));
                    self.show_members(shown, generation, topic, in_detail).await?;
                }
                group.ack_rate = flow(Subject::group(&group.name)).acked_rate;
                self.show_pulling(group);
                group.subscriptions.sort_by(|one, other| {
                    (&one.topic, &one.member).cmp(&(&other.topic, &other.member))
                });
            }
            yield_now().await;
        }
        Ok(groups)
    }

    async fn show_members(
        &self,
        shown: &mut v1::Subscription,
        generation: Generation,
        topic: apogee_storage::TopicId,
        in_detail: bool,
    ) -> Result<()> {
        let dispatch = self.dispatches.get(generation);
        let report = dispatch
            .and_then(|dispatch| dispatch.with(|dispatcher, now| dispatcher.report(now)).ok());
        let Some(report) = report else { return Ok(()) };
        (shown.members, shown.leased, shown.stalled) =
            (report.members, report.leased, report.stalled.unwrap_or_default());
        if in_detail {
            let held =
                move |store: &Store, OldLease { queue, offset, attempt, holder, age, .. }| {
                    let id = match reads::fetch_one(store, topic, queue, offset) {
                        // A lease outlasts a message that a hard limit drops.
                        Err(Error::Deleted { .. }) => String::new(),
                        run => Single::of(&run?).id(),
                    };
                    Ok(v1::Held {
                        id,
                        queue: queue.0,
                        offset,
                        holder: holder.to_string(),
                        age_ms: age.as_millis() as u64,
                        attempt,
                    })
                };
            shown.oldest_held = self
                .log
                .read_cold(move |store| {
                    report.oldest.into_iter().map(|old| held(store, old)).collect()
                })
                .await?;
        }
        Ok(())
    }
}

/// How many messages have ever entered a topic's queues.
fn sent(topic: &Topic) -> u64 {
    topic.used_queues_from(Default::default()).map(|(_, bounds)| bounds.end).sum()
}

fn show_topic(ledger: &Ledger, topic: &Topic, settings: &Settings) -> v1::Topic {
    let spec = &topic.spec;
    let mut groups: Vec<_> =
        ledger.subscriptions_to(topic).map(|each| ledger.group_of(each).name.clone()).collect();
    groups.sort();
    groups.dedup();
    v1::Topic {
        name: spec.name.clone(),
        settings: Some(v1::TopicSettings {
            queues: Some(spec.queues),
            ttl_ms: Some(spec.ttl_ms),
            dead_letter_expired: Some(spec.dead_letter_expired),
            dedup_window_ms: Some(spec.dedup_window_ms),
            retention_ms: Some(spec.retention_ms),
            max_age_ms: Some(spec.max_age_ms),
            max_bytes: Some(spec.max_bytes),
            quota_bytes: Some(spec.quota_bytes),
        }),
        order_queues: spec.order_queues,
        messages: topic
            .used_queues_from(Default::default())
            .map(|(_, bounds)| bounds.end - bounds.low)
            .sum(),
        pending_timers: topic.timers.pending,
        open_transactions: topic.open_transactions,
        stored_bytes: topic.weights.stored_bytes(),
        dropped_unread: topic.weights.dropped,
        retention: Some(settings.retention.for_topic(spec).into()),
        default_retention: None,
        groups,
        queues: Vec::new(),
        sent: sent(topic),
        send_rate: 0.0,
    }
}

fn show_subscription(
    ledger: &Ledger,
    subscription: &Subscription,
    in_detail: bool,
) -> v1::Subscription {
    let topic = ledger.topic_of(subscription);
    let retries = subscription.queues().values().flat_map(|progress| progress.retries.iter());
    let queues =
        topic.plain_queues().take_while(|_| in_detail).map(|(queue, bounds)| v1::QueueProgress {
            queue: queue.0,
            offset: subscription.floor(queue).max(bounds.low),
            end_offset: bounds.end,
        });
    v1::Subscription {
        topic: topic.spec.name.clone(),
        member: subscription.member.clone(),
        filter: subscription.filter().cloned(),
        retrying: retries
            .filter(|(_, retry)| retry.failures > 0)
            .map(|(offsets, _)| offsets.end - offsets.start)
            .sum(),
        expired: subscription.expired,
        dropped_unread: subscription.dropped,
        queues: queues.collect(),
        ..Default::default()
    }
}
