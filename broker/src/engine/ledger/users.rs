//! Users, and what the ledger must remember for their rights to hold.

use std::{collections::BTreeMap, sync::Arc};

use super::{Ledger, Topic};
use crate::engine::{
    GroupId, SubscriptionId,
    limits::{DEAD_LETTER_PREFIX, RETRY_PREFIX},
    record::{Change, UserSpec},
};

/// Past this many, a group is taken to have read every topic.
const PAST_SOURCES_MAX: usize = 256;

impl Ledger {
    pub fn users(&self) -> &BTreeMap<String, Arc<UserSpec>> {
        &self.users
    }

    /// Those of a group's retries and of its dead letters, if they exist.
    pub fn topics_of_group(&self, group: &str) -> impl Iterator<Item = &Topic> + use<'_> {
        let find = |prefix| self.find_topic(&format!("{prefix}{group}"));
        [RETRY_PREFIX, DEAD_LETTER_PREFIX].map(find).into_iter().flatten()
    }

    /// A group's failed messages outlive its subscriptions. So before `change` ends some, the
    /// topics that hold those messages note where they may have come from.
    pub(super) fn note_past_sources(&mut self, change: &Change) {
        let ending: Vec<_> = match *change {
            Change::Unsubscribed(id) => self.subscription(SubscriptionId(id)).into_iter().collect(),
            Change::GroupDeleted(id) => self.subscriptions_of(GroupId(id)).collect(),
            Change::TopicDeleted(id) => {
                let topic = self.topic(apogee_storage::TopicId(id));
                topic.into_iter().flat_map(|topic| self.subscriptions_to(topic)).collect()
            }
            _ => return,
        };
        let notes = ending.into_iter().flat_map(|subscription| {
            let source = &self.topic_of(subscription).spec.name;
            let holders = self.topics_of_group(&self.group_of(subscription).name);
            holders.map(|holder| (holder.id(), source.clone()))
        });
        for (holder, source) in notes.collect::<Vec<_>>() {
            let sources =
                &mut self.topics.get_mut(&holder).expect("it was found").spec.past_sources;
            let source = if sources.len() < PAST_SOURCES_MAX { source } else { "*".into() };
            if !sources.contains(&source) {
                sources.push(source);
            }
        }
    }
}
