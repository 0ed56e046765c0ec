//! Where a group that reads by offsets begins, and the commits that it has made but nobody awaits.

use std::{collections::BTreeMap, time::Duration};

use apogee_storage::Timestamp;

use crate::engine::{clock::later, ledger::Subscription};

/// How long a queue counts as young after its first message.
const YOUNG: Duration = Duration::from_hours(24);
/// Commits are logged at once when this many queues have one waiting.
const WAITING_MAX: usize = 4096;

/// Whether a group with no offset in a queue reads it from its first message, which is still there
/// and was stored at `first`. If not, the client chooses where to begin.
///
/// Programs start a consumer and a producer together and expect every message, whichever was first.
pub fn begins_at_first(first: Timestamp, reader: Option<&Subscription>, now: Timestamp) -> bool {
    now < later(first, YOUNG) || reader.is_some_and(|reader| reader.generation().time() <= first)
}

/// The latest unlogged offset of each queue, by group and topic. Clients repeat their offsets with
/// every pull, and losing the last few only repeats messages.
#[derive(Debug, Default)]
pub struct Commits {
    groups: BTreeMap<String, BTreeMap<String, BTreeMap<u32, u64>>>,
    waiting: usize,
}

impl Commits {
    pub fn note(&mut self, group: &str, topic: &str, queue: u32, offset: u64) {
        let queues = match self.groups.get_mut(group).and_then(|topics| topics.get_mut(topic)) {
            Some(queues) => queues,
            None => self.groups.entry(group.into()).or_default().entry(topic.into()).or_default(),
        };
        self.waiting += usize::from(queues.insert(queue, offset).is_none());
    }

    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    pub fn is_full(&self) -> bool {
        self.waiting >= WAITING_MAX
    }

    /// Each group and topic, with the offsets of its queues.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, &BTreeMap<u32, u64>)> {
        self.groups.iter().flat_map(|(group, topics)| {
            topics.iter().map(move |(topic, queues)| (&**group, &**topic, queues))
        })
    }
}
