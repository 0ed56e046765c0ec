//! Creating, showing and deleting topics and groups.

use apogee_proto::v1;
use apogee_storage::Store;

use super::{Node, lag::Backlog, reads};
use crate::engine::{
    Generation, GroupId, Ledger, Result, Sequencer, Settings,
    dispatcher::OldLease,
    excerpt::Single,
    ledger::{Subscription, SubscriptionName, Topic},
};

impl Node {
    pub async fn create_topic(&self, name: &str, settings: v1::TopicSettings) -> Result<v1::Topic> {
        self.log.perform(|sequencer| sequencer.create_topic(name, settings)).await?;
        self.topic(name).await
    }

    pub async fn update_topic(&self, name: &str, settings: v1::TopicSettings) -> Result<v1::Topic> {
        self.log.perform(|sequencer| sequencer.update_topic(name, settings)).await?;
        self.topic(name).await
    }

    pub async fn topic(&self, name: &str) -> Result<v1::Topic> {
        self.log.catch_up().await?;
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
            ..show_topic(&ledger, topic, &self.settings)
        })
    }

    pub async fn topics(&self) -> Result<Vec<v1::Topic>> {
        self.log.catch_up().await?;
        let ledger = self.log.ledger();
        Ok(ledger.topics().map(|topic| show_topic(&ledger, topic, &self.settings)).collect())
    }

    pub async fn purge_topic(&self, name: &str) -> Result<u64> {
        self.log.perform(|sequencer| sequencer.purge_topic(name)).await
    }

    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        self.perform_and_close(|sequencer| sequencer.delete_topic(name)).await
    }

    pub async fn create_group(&self, name: &str, settings: v1::GroupSettings) -> Result<v1::Group> {
        self.log.perform(|sequencer| sequencer.create_group(name, settings)).await?;
        self.group(name).await
    }

    pub async fn update_group(&self, name: &str, settings: v1::GroupSettings) -> Result<v1::Group> {
        self.log.perform(|sequencer| sequencer.update_group(name, settings)).await?;
        self.group(name).await
    }

    pub async fn group(&self, name: &str) -> Result<v1::Group> {
        self.settle().await?;
        self.show_group(name, true).await
    }

    pub async fn groups(&self) -> Result<Vec<v1::Group>> {
        self.settle().await?;
        let names: Vec<_> = self.log.ledger().groups().map(|group| group.name.clone()).collect();
        let mut groups = Vec::new();
        for name in names {
            match self.show_group(&name, false).await {
                Err(crate::engine::Error::NoGroup(_)) => {}
                group => groups.push(group?),
            }
        }
        Ok(groups)
    }

    pub async fn seek(&self, request: &v1::SeekRequest) -> Result<v1::Group> {
        self.move_group(request).await?;
        self.group(&request.group).await
    }

    pub async fn delete_group(&self, request: &v1::DeleteGroupRequest) -> Result<()> {
        let name = SubscriptionName {
            group: &request.name,
            topic: &request.topic,
            member: &request.member,
        };
        self.perform_and_close(|sequencer| match (name.topic, name.member) {
            ("", "") => sequencer.delete_group(name.group),
            _ => sequencer.unsubscribe(name),
        })
        .await
    }

    /// Performs a request that may end generations, and closes their dispatchers.
    pub(super) async fn perform_and_close(
        &self,
        request: impl FnOnce(&mut Sequencer) -> Result<()>,
    ) -> Result<()> {
        self.log_commits();
        let pending = {
            let mut registry = self.dispatches.lock();
            let pending = self.log.sequence(request)?;
            registry.close_orphans(&self.log);
            pending
        };
        self.log.applied(pending).await?;
        self.sql_counts.forget_ended(&self.log.ledger());
        Ok(())
    }

    async fn show_group(&self, name: &str, in_detail: bool) -> Result<v1::Group> {
        let (mut group, subscriptions) = {
            let ledger = self.log.ledger();
            let spec = ledger.group_named(name)?;
            let settings = v1::GroupSettings {
                order: spec.order,
                lease_ms: Some(spec.lease_ms),
                max_attempts: Some(spec.max_attempts),
                backoff_ms: spec.backoff_ms.clone(),
            };
            let dead_letters = ledger.dead_letters(name).map_or(0, Topic::letter_count);
            let each = |subscription| {
                (
                    show_subscription(&ledger, subscription, in_detail),
                    Backlog::of(&ledger, subscription),
                )
            };
            let subscriptions: Vec<_> =
                ledger.subscriptions_of(GroupId(spec.id)).map(each).collect();
            (
                v1::Group {
                    name: name.into(),
                    settings: Some(settings),
                    subscriptions: Vec::new(),
                    dead_letters,
                },
                subscriptions,
            )
        };
        for (mut subscription, backlog) in subscriptions {
            self.show_members(&mut subscription, backlog.generation, backlog.topic, in_detail)
                .await?;
            (subscription.lag, subscription.lag_at_least) = self.lag(backlog).await?;
            group.subscriptions.push(subscription);
        }
        self.show_pulling(&mut group);
        group
            .subscriptions
            .sort_by(|one, other| (&one.topic, &one.member).cmp(&(&other.topic, &other.member)));
        Ok(group)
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
            let held = move |store: &Store, OldLease { queue, offset, attempt, holder, age }| {
                let id = Single::of(&reads::fetch_one(store, topic, queue, offset)?).id();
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
