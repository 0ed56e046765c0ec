//! Sequences changes to topics, groups and subscriptions.

use apogee_proto::v1::{self, Order};
use apogee_storage::TopicId;

use super::Sequencer;
use crate::engine::{
    Error, Generation, GroupId, QueueKind, Result,
    filter::Filter,
    ledger::SubscriptionName,
    limits::{self, BACKOFF_STEPS_MAX, QUEUES_MAX, SUBSCRIPTIONS_MAX},
    record::{Change, Committed, GroupSpec, QueueBounds, Subscribed, TopicSpec},
};

const LEASE_MS_DEFAULT: u64 = 30_000;
const ATTEMPTS_DEFAULT: u32 = 17;
const BACKOFF_SECONDS_DEFAULT: [u64; 16] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800];

impl Sequencer {
    /// The topic with this name, which is created if there is none.
    pub fn ensure_topic(&mut self, name: &str) -> Result<TopicId> {
        match self.ahead.find_topic(name) {
            Some(topic) => Ok(topic.id()),
            None => self.create_topic(name, v1::TopicSettings::default()),
        }
    }

    pub fn create_topic(&mut self, name: &str, settings: v1::TopicSettings) -> Result<TopicId> {
        limits::check_topic_name(name)?;
        if self.ahead.find_topic(name).is_some() {
            return Err(Error::AlreadyExists { kind: "topic", name: name.into() });
        }
        if self.ahead.topics().len() >= self.settings.topics_max {
            return Err(Error::LimitReached {
                what: "topics",
                limit: self.settings.topics_max,
                remedy: "delete some, or start it with a larger --max-topics",
            });
        }
        let mut spec = self.new_topic(name, 1);
        edit_topic(&mut spec, settings)?;
        spec.order_queues = spec.queues;
        let id = TopicId(spec.id);
        self.control([Change::Topic(spec)]);
        Ok(id)
    }

    /// Creates a topic of the broker's own, whatever the limit.
    pub(super) fn add_topic(&mut self, name: &str, queues: u32) -> TopicId {
        let spec = self.new_topic(name, queues);
        let id = TopicId(spec.id);
        self.control([Change::Topic(spec)]);
        id
    }

    fn new_topic(&self, name: &str, queues: u32) -> TopicSpec {
        let id = self.ahead.counters().last_topic + 1;
        TopicSpec { id, name: name.into(), queues, order_queues: queues, ..Default::default() }
    }

    pub fn update_topic(&mut self, name: &str, settings: v1::TopicSettings) -> Result<()> {
        let mut spec = self.ahead.topic_named(name)?.spec.clone();
        edit_topic(&mut spec, settings)?;
        self.control([Change::Topic(spec)]);
        Ok(())
    }

    /// Drops the messages in a topic's queues, and counts those of the plain ones.
    pub fn purge_topic(&mut self, name: &str) -> Result<u64> {
        let topic = self.ahead.topic_named(name)?;
        let (mut changes, mut purged) = (Vec::new(), 0);
        for (queue, bounds) in topic.used_queues().filter(|(_, bounds)| bounds.low < bounds.end) {
            match QueueKind::of(queue) {
                QueueKind::Plain(_) => purged += bounds.end - bounds.low,
                QueueKind::Redriven(_) => {}
                _ => continue,
            }
            let (low, end) = (bounds.end, bounds.end);
            changes.push(Change::Bounds(QueueBounds {
                topic: topic.spec.id,
                queue: queue.0,
                low,
                end,
                weight: None,
            }));
        }
        self.control(changes);
        Ok(purged)
    }

    pub fn delete_topic(&mut self, name: &str) -> Result<()> {
        let id = self.ahead.topic_named(name)?.id();
        self.rotation.remove(&id);
        self.control([Change::TopicDeleted(id.0)]);
        Ok(())
    }

    pub fn create_group(&mut self, name: &str, settings: v1::GroupSettings) -> Result<GroupId> {
        let spec = self.new_group(name, settings)?;
        let id = GroupId(spec.id);
        self.control([Change::Group(spec)]);
        Ok(id)
    }

    fn new_group(&self, name: &str, settings: v1::GroupSettings) -> Result<GroupSpec> {
        limits::check_group_name("group", name)?;
        if self.ahead.find_group(name).is_some() {
            return Err(Error::AlreadyExists { kind: "group", name: name.into() });
        }
        if self.ahead.groups().len() >= self.settings.groups_max {
            return Err(Error::LimitReached {
                what: "groups",
                limit: self.settings.groups_max,
                remedy: "delete some, or start it with a larger --max-groups",
            });
        }
        let mut spec = GroupSpec {
            id: self.ahead.counters().last_group + 1,
            name: name.into(),
            order: Order::Key.into(),
            lease_ms: LEASE_MS_DEFAULT,
            max_attempts: ATTEMPTS_DEFAULT,
            backoff_ms: BACKOFF_SECONDS_DEFAULT.map(|seconds| seconds * 1000).into(),
            ..Default::default()
        };
        edit_group(&mut spec, settings)?;
        Ok(spec)
    }

    pub fn update_group(&mut self, name: &str, settings: v1::GroupSettings) -> Result<()> {
        let mut spec = self.ahead.group_named(name)?.clone();
        if self.ahead.subscriptions_of(GroupId(spec.id)).next().is_some() {
            check_order(&spec, settings.order())?;
        }
        edit_group(&mut spec, settings)?;
        self.control([Change::Group(spec)]);
        Ok(())
    }

    pub fn delete_group(&mut self, name: &str) -> Result<()> {
        let id = self.ahead.group_named(name)?.id;
        self.control([Change::GroupDeleted(id)]);
        Ok(())
    }

    /// Checks that a consumer who asks for `order` may read as `name`.
    pub fn check_subscription(&self, name: SubscriptionName<'_>, order: Order) -> Result<()> {
        limits::check_topic_name(name.topic)?;
        limits::check_group_name("group", name.group)?;
        if !name.member.is_empty() {
            limits::check_group_name("member", name.member)?;
        }
        self.ahead.find_group(name.group).map_or(Ok(()), |group| check_order(group, order))
    }

    /// Starts a subscription's next generation, with `filter`, and moved to `cursors`. Whatever of
    /// the subscription, its group and its topic does not exist is created.
    pub fn subscribe(
        &mut self,
        name: SubscriptionName<'_>,
        order: Order,
        filter: Option<v1::Filter>,
        mut cursors: Vec<v1::Cursor>,
    ) -> Result<Generation> {
        self.check_subscription(name, order)?;
        let existing = self.ahead.find_subscription(name).map(|subscription| subscription.id.0);
        if existing.is_none() && self.ahead.subscription_count() >= SUBSCRIPTIONS_MAX {
            return Err(Error::LimitReached {
                what: "subscriptions",
                limit: SUBSCRIPTIONS_MAX,
                remedy: "delete groups that are no longer used",
            });
        }
        let (group, new_group) = match self.ahead.find_group(name.group) {
            Some(group) => (group.id, None),
            None => {
                let spec = self.new_group(
                    name.group,
                    v1::GroupSettings { order: order.into(), ..Default::default() },
                )?;
                (spec.id, Some(Change::Group(spec)))
            }
        };
        let topic = self.ensure_topic(name.topic)?;
        self.check_cursors(topic, &mut cursors)?;

        let counters = self.ahead.counters();
        let generation = (counters.last_generation + 1).max(self.time.0 << 16);
        let subscribed = Subscribed {
            id: existing.unwrap_or(counters.last_subscription + 1),
            generation,
            group,
            topic: topic.0,
            member: name.member.into(),
            filter,
            cursors,
            truncated: false,
        };
        self.control(new_group.into_iter().chain([Change::Subscribed(subscribed)]));
        Ok(Generation(generation))
    }

    pub fn unsubscribe(&mut self, name: SubscriptionName<'_>) -> Result<()> {
        let id = self.ahead.find_subscription(name).ok_or_else(|| name.not_found())?.id;
        self.control([Change::Unsubscribed(id.0)]);
        Ok(())
    }

    /// Replaces a subscription's progress in some queues with plain offsets, unless it has been
    /// moved since the `expected` generation.
    pub fn commit(
        &mut self,
        name: SubscriptionName<'_>,
        expected: Option<Generation>,
        filter: &Filter,
        mut cursors: Vec<v1::Cursor>,
    ) -> Result<Generation> {
        self.check_cursors(self.ahead.topic_named(name.topic)?.id(), &mut cursors)?;
        let known =
            self.ahead.find_subscription(name).map(|known| (known.generation(), known.filter()));
        if expected.is_some() && expected != known.map(|(generation, _)| generation) {
            return Err(Error::Moved);
        }
        let generation = match known {
            Some((generation, source))
                if source == filter.source() || Filter::new(source)? == *filter =>
            {
                generation
            }
            _ => self.subscribe(name, Order::Unspecified, filter.source().cloned(), Vec::new())?,
        };
        self.control([Change::Committed(Committed { generation: generation.0, cursors })]);
        Ok(generation)
    }

    /// Checks that each cursor lies in its queue, and sorts them.
    fn check_cursors(&self, topic: TopicId, cursors: &mut [v1::Cursor]) -> Result<()> {
        let topic = self.ahead.topic(topic).expect("the caller found it");
        cursors.sort_by_key(|cursor| cursor.queue);
        cursors
            .iter()
            .try_for_each(|cursor| topic.check_offset(cursor.queue, cursor.offset).map(drop))
    }
}

impl GroupSpec {
    /// Checks that an operator has not closed the group to such a member.
    pub fn check_open(&self, broadcast: bool) -> Result<()> {
        let action = match () {
            () if self.consume_disabled => "consuming",
            () if self.broadcast_disabled && broadcast => "broadcast",
            () => return Ok(()),
        };
        let name = self.name.clone();
        Err(Error::Closed { kind: "group", name, action, command: "updateSubGroup" })
    }
}

fn edit_topic(spec: &mut TopicSpec, settings: v1::TopicSettings) -> Result<()> {
    let queues = settings.queues.unwrap_or(spec.queues);
    if !(spec.queues..=QUEUES_MAX).contains(&queues) {
        return Err(Error::InvalidArgument(format!(
            "topic {:?} cannot have {queues} queues; choose from {} to {QUEUES_MAX}, as queues can \
             be added but not removed",
            spec.name, spec.queues
        )));
    }
    if queues > spec.queues {
        (spec.read_queues, spec.write_queues) = (0, 0);
    }
    spec.queues = queues;
    spec.ttl_ms = settings.ttl_ms.unwrap_or(spec.ttl_ms);
    spec.dedup_window_ms = settings.dedup_window_ms.unwrap_or(spec.dedup_window_ms);
    spec.retention_ms = settings.retention_ms.unwrap_or(spec.retention_ms);
    spec.max_age_ms = settings.max_age_ms.unwrap_or(spec.max_age_ms);
    spec.max_bytes = settings.max_bytes.unwrap_or(spec.max_bytes);
    spec.quota_bytes = settings.quota_bytes.unwrap_or(spec.quota_bytes);
    spec.dead_letter_expired = settings.dead_letter_expired.unwrap_or(spec.dead_letter_expired);
    Ok(())
}

fn edit_group(spec: &mut GroupSpec, settings: v1::GroupSettings) -> Result<()> {
    if limits::check_order(settings.order)? != Order::Unspecified {
        spec.order = settings.order;
    }
    spec.lease_ms = settings.lease_ms.unwrap_or(spec.lease_ms);
    limits::check_lease(spec.lease_ms)?;
    spec.max_attempts = settings.max_attempts.unwrap_or(spec.max_attempts);
    if settings.backoff_ms.len() > BACKOFF_STEPS_MAX {
        return Err(Error::InvalidArgument(format!(
            "the back-off has {} steps and may have {BACKOFF_STEPS_MAX}; its last step repeats",
            settings.backoff_ms.len()
        )));
    }
    settings.backoff_ms.iter().try_for_each(|&ms| limits::check_retry_delay(ms).map(drop))?;
    if !settings.backoff_ms.is_empty() {
        spec.backoff_ms = settings.backoff_ms;
    }
    Ok(())
}

fn check_order(group: &GroupSpec, asked: Order) -> Result<()> {
    let word = |order| match order {
        Order::Unspecified | Order::Key => "key",
        Order::Queue => "queue",
        Order::None => "none",
    };
    if asked == Order::Unspecified || asked == group.order() {
        return Ok(());
    }
    Err(Error::OrderConflict {
        group: group.name.clone(),
        current: word(group.order()),
        asked: word(asked),
    })
}
