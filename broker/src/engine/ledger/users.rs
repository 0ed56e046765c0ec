//! Users, and what the ledger must remember for their rights to hold.

use std::{collections::BTreeMap, sync::Arc};

use apogee_storage::TopicId;

use super::{Ledger, Topic};
use crate::engine::{
    GroupId, SubscriptionId,
    limits::{DEAD_LETTER_PREFIX, RETRY_PREFIX},
    record::{Change, UserSpec},
};

/// Past this many, a group is taken to have read every topic.
const PAST_SOURCES_MAX: usize = 256;

/// The group whose retries or dead letters a topic holds.
pub fn owner(topic: &str) -> Option<&str> {
    topic.strip_prefix(DEAD_LETTER_PREFIX).or_else(|| topic.strip_prefix(RETRY_PREFIX))
}

impl Ledger {
    pub fn users(&self) -> &BTreeMap<String, Arc<UserSpec>> {
        &self.users
    }

    /// The topics whose messages may lie among a group's retries and dead letters.
    pub fn sources(&self, group: &str) -> impl Iterator<Item = &str> + use<'_> {
        let id = self.find_group(group).map(|own| GroupId(own.id));
        let subscriptions = id.into_iter().flat_map(|id| self.subscriptions_of(id));
        let present = subscriptions.map(|own| &self.topic_of(own).spec.name);
        let past = self.topics_of_group(group).flat_map(|own| &own.spec.past_sources);
        present.chain(past).map(String::as_str)
    }

    /// Those of a group's retries and of its dead letters, if they exist.
    fn topics_of_group(&self, group: &str) -> impl Iterator<Item = &Topic> + use<'_> {
        let find = |prefix| self.find_topic(&format!("{prefix}{group}"));
        [RETRY_PREFIX, DEAD_LETTER_PREFIX].map(find).into_iter().flatten()
    }

    /// A group's failed messages outlive its subscriptions. So before `change` ends some, the
    /// topics that hold those messages note where they may have come from.
    pub(super) fn note_past_sources(&mut self, change: &Change) {
        let deleted = match *change {
            Change::TopicDeleted(id) => self.topic(TopicId(id)),
            Change::Unsubscribed(_) | Change::GroupDeleted(_) => None,
            _ => return,
        };
        let ending: Vec<_> = match *change {
            Change::Unsubscribed(id) => self.subscription(SubscriptionId(id)).into_iter().collect(),
            Change::GroupDeleted(id) => self.subscriptions_of(GroupId(id)).collect(),
            _ => deleted.into_iter().flat_map(|topic| self.subscriptions_to(topic)).collect(),
        };
        let ending = ending.into_iter().map(|own| (&*self.group_of(own).name, self.topic_of(own)));
        // Messages also pass between a group's two topics, with no subscription.
        let sibling = deleted.and_then(|topic| Some((owner(&topic.spec.name)?, topic)));
        let mut notes = Vec::new();
        for (group, topic) in ending.chain(sibling) {
            let name = &*topic.spec.name;
            for holder in self.topics_of_group(group) {
                let earlier = owner(name).into_iter().flat_map(|group| self.sources(group));
                notes.extend(earlier.chain([name]).map(|source| (holder.id(), source.to_owned())));
            }
        }
        for (holder, source) in notes {
            let sources =
                &mut self.topics.get_mut(&holder).expect("it was found").spec.past_sources;
            let source = if sources.len() < PAST_SOURCES_MAX { source } else { "*".into() };
            if !sources.contains(&source) {
                sources.push(source);
            }
        }
    }
}
