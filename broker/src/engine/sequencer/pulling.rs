//! Sequences what groups that read by offsets do, and the settings that RocketMQ's tools change.

use apogee_proto::v1;
use apogee_storage::{QueueId, TopicId};

use super::Sequencer;
use crate::engine::{
    Error, Result, SubscriptionId,
    filter::Filter,
    ledger::SubscriptionName,
    limits::{ATTRIBUTE_BYTES_MAX, DEAD_LETTER_PREFIX, QUEUES_MAX, RETRY_PREFIX},
    pulling::retry::Fate,
    record::{Change, GroupSpec, Locked, TopicSpec},
};

impl Sequencer {
    /// The group with this name, which is created if there is none.
    pub fn ensure_group(&mut self, name: &str) -> Result<&GroupSpec> {
        if self.ahead.find_group(name).is_none() {
            self.create_group(name, v1::GroupSettings::default())?;
        }
        self.ahead.group_named(name)
    }

    /// A group's retry topic. It and the group are created if need be.
    pub fn ensure_retry_topic(&mut self, group: &str) -> Result<TopicId> {
        self.ensure_group(group)?;
        Ok(self.own_topic(&format!("{RETRY_PREFIX}{group}")))
    }

    fn own_topic(&mut self, name: &str) -> TopicId {
        let known = self.ahead.find_topic(name).map(|topic| topic.id());
        known.unwrap_or_else(|| self.add_topic(name, 1))
    }

    /// Makes a subscription exist, with `filter` if one is given, and at these offsets of its
    /// queues. It logs nothing if all that is so already.
    pub fn follow(
        &mut self,
        name: SubscriptionName<'_>,
        filter: Option<&Filter>,
        offsets: impl IntoIterator<Item = (u32, u64)>,
    ) -> Result<()> {
        let topic = self.ahead.topic_named(name.topic)?;
        let known = self.ahead.find_subscription(name);
        let moved = offsets.into_iter().filter_map(|(queue, offset)| {
            let id = topic.check_queue(queue).ok()?;
            let offset = offset.min(topic.bounds(id).end);
            let stored = known.and_then(|known| known.offset(id));
            (stored != Some(offset)).then_some(v1::Cursor { queue, offset })
        });
        let cursors: Vec<_> = moved.collect();
        let current = Filter::new(known.and_then(|known| known.filter()))?;
        let filter = filter.unwrap_or(&current);
        if known.is_none() || *filter != current || !cursors.is_empty() {
            self.commit(name, None, filter, cursors)?;
        }
        Ok(())
    }

    /// Records who holds a queue's lock: with an empty name, nobody.
    pub fn hand_queue(&mut self, subscription: SubscriptionId, queue: QueueId, client: &str) {
        let locked = Locked { subscription: subscription.0, queue: queue.0, client: client.into() };
        self.control([Change::Locked(locked)]);
    }

    /// Logs the copy of a message that `group` sent back, and returns the topic that it went to.
    pub fn send_back(&mut self, group: &str, fate: Fate) -> Result<TopicId> {
        let retries = self.ensure_retry_topic(group)?;
        let (topic, runs) = match fate {
            Fate::Retry { runs, .. } => (retries, runs),
            Fate::Dead { runs } => (self.own_topic(&format!("{DEAD_LETTER_PREFIX}{group}")), runs),
        };
        self.log(topic, runs, []);
        Ok(topic)
    }

    /// Creates or changes a topic. It keeps its queues, and grows to those that `edit` opens.
    pub fn put_topic(&mut self, name: &str, edit: impl FnOnce(&mut TopicSpec)) -> Result<()> {
        let known = self.ahead.find_topic(name).map(|topic| topic.spec.clone());
        let mut spec = known.clone().unwrap_or_default();
        edit(&mut spec);
        spec.queues = spec.queues.max(spec.read_queues).max(spec.write_queues);
        if !(1..=QUEUES_MAX).contains(&spec.queues) {
            return Err(Error::InvalidArgument(format!(
                "topic {name:?} cannot have {} queues; choose from 1 to {QUEUES_MAX}",
                spec.queues
            )));
        }
        let attributes = spec.attributes.iter().map(|(name, value)| name.len() + value.len() + 2);
        if attributes.sum::<usize>() > ATTRIBUTE_BYTES_MAX {
            return Err(Error::InvalidArgument(format!(
                "a topic's attributes may take {ATTRIBUTE_BYTES_MAX} bytes; remove some"
            )));
        }
        if known.is_none() {
            let settings = v1::TopicSettings { queues: Some(spec.queues), ..Default::default() };
            let id = self.create_topic(name, settings)?.0;
            spec = TopicSpec { id, name: name.into(), order_queues: spec.queues, ..spec };
        }
        if spec != self.ahead.topic_named(name)?.spec {
            self.control([Change::Topic(spec)]);
        }
        Ok(())
    }

    /// Creates or changes a group.
    pub fn put_group(&mut self, name: &str, edit: impl FnOnce(&mut GroupSpec)) -> Result<()> {
        let mut spec = self.ensure_group(name)?.clone();
        edit(&mut spec);
        self.control([Change::Group(spec)]);
        Ok(())
    }
}
