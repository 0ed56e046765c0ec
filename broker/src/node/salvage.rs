//! Checks a closed store, and saves what is left of a damaged one, in the terms that users know.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use apogee_storage::{
    Disk, Entry, MessageNumber, QueueId, Salvaged, Salvager, Store, StoreError, TopicId, Verified,
};
use prost::Message as _;

use super::timers;
use crate::engine::{
    Ledger, QueueKind,
    index::{self, DUE_END},
    ledger::{Bounds, Mender, Topic},
};

/// What a salvage kept, and all that it knows to be lost.
#[derive(Debug, Default)]
pub struct Salvage {
    pub log: Salvaged,
    pub topics: u64,
    pub messages: u64,
    pub lost_messages: Vec<LostMessages>,
    /// By topic, how many pending timers are lost.
    pub lost_timers: Vec<(String, u64)>,
    /// The topic and id of each open transaction that lost its message.
    pub lost_transactions: Vec<(String, u64)>,
    /// Topics that lost their name and settings, by the name that they have now.
    pub renamed_topics: Vec<String>,
    /// The groups and topics whose progress was set back to the first damage.
    pub rewound_groups: Vec<(String, String)>,
    /// Whether changes may be lost, such as acks, seeks, and edits of topics, groups and users.
    pub lost_changes: bool,
}

#[derive(Debug)]
pub struct LostMessages {
    pub topic: String,
    /// `None` for dead letters that were on their way back to a group.
    pub queue: Option<u32>,
    pub offsets: Range<u64>,
    /// The groups that had not finished all of them.
    pub unfinished_by: Vec<String>,
}

pub fn verify(disk: Arc<dyn Disk>, progress: &mut dyn FnMut(u64)) -> Result<Verified, StoreError> {
    apogee_storage::verify(disk, &mut Ledger::default(), progress)
}

pub fn salvage(
    from: Arc<dyn Disk>,
    to: Arc<dyn Disk>,
    progress: &mut dyn FnMut(u64),
) -> Result<Salvage, StoreError> {
    let mut work = Work::default();
    let log = apogee_storage::salvage(from, to, index::describe, &mut work, progress)?;
    Ok(Salvage { log, ..work.report })
}

#[derive(Default)]
struct Work {
    mender: Mender,
    report: Salvage,
}

impl Salvager for Work {
    fn restore(&mut self, state: &[u8]) -> Result<(), String> {
        self.mender.restore(state)
    }

    fn see(&mut self, entry: &Entry, is_new: bool) {
        self.mender.see(entry, is_new);
    }

    fn miss(&mut self) {
        self.mender.has_missed = true;
    }

    fn finish(&mut self, store: &Store) -> Result<Vec<u8>, StoreError> {
        self.mender.cover_progress();
        let topics: Vec<_> = self.mender.ledger.topics().cloned().collect();
        for topic in &topics {
            self.find_lost_messages(store, topic)?;
            self.count_timers(store, topic)?;
        }
        self.close_lost_transactions(store)?;

        let Mender { ledger, nameless, rewound, .. } = &self.mender;
        let renamed = nameless.iter().filter_map(|&id| ledger.topic(id));
        self.report.renamed_topics = renamed.map(|topic| topic.spec.name.clone()).collect();
        self.report.rewound_groups = (rewound.iter().filter_map(|&id| ledger.subscription(id)))
            .map(|it| (ledger.group_of(it).name.clone(), ledger.topic_of(it).spec.name.clone()))
            .collect();
        self.report.lost_changes = self.mender.has_missed || self.mender.dropped_changes > 0;
        self.report.topics = topics.len() as u64;
        // What is left of each queue is weighed afresh, or a size limit would drop too much.
        Ok(ledger.snapshot_without_weights().encode_to_vec())
    }
}

impl Work {
    fn find_lost_messages(&mut self, store: &Store, topic: &Topic) -> Result<(), StoreError> {
        for (queue, bounds) in topic.used_queues() {
            let plain = match QueueKind::of(queue) {
                QueueKind::Plain(number) => Some(number),
                QueueKind::Redriven(_) => None,
                _ => continue,
            };
            let holes = holes(store, topic.id(), queue, bounds)?;
            let lost: u64 = holes.iter().map(|hole| hole.end - hole.start).sum();
            self.report.messages += plain.map_or(0, |_| bounds.end - bounds.low - lost);
            for offsets in holes.iter().cloned() {
                let ledger = &self.mender.ledger;
                let readers = ledger.subscriptions_to(topic).filter(|it| {
                    plain.is_some() || QueueKind::of(queue) == QueueKind::Redriven(it.id)
                });
                let waiting = readers.filter(|it| {
                    it.queues().get(&queue).is_none_or(|progress| {
                        !progress.passed.gaps(offsets.clone()).is_empty()
                            || progress.behind.values().any(|&from| from < offsets.end)
                    })
                });
                let mut unfinished_by: Vec<_> =
                    waiting.map(|it| ledger.group_of(it).name.clone()).collect();
                unfinished_by.sort();
                unfinished_by.dedup();
                if plain.is_some() || !unfinished_by.is_empty() {
                    let topic = topic.spec.name.clone();
                    self.report.lost_messages.push(LostMessages {
                        topic,
                        queue: plain,
                        offsets,
                        unfinished_by,
                    });
                }
            }
            if lost > 0 {
                self.mender.pass_holes(topic.id(), queue, &holes);
            }
        }
        Ok(())
    }

    fn count_timers(&mut self, store: &Store, topic: &Topic) -> Result<(), StoreError> {
        let mut pending = 0;
        if topic
            .used_queues()
            .any(|(queue, _)| matches!(QueueKind::of(queue), QueueKind::Timers(_)))
        {
            for timer in timers::timers(store, topic.id(), topic.timers.next, DUE_END - 1) {
                // The engine's error holds the store's only as text.
                let (_, cancelled) = timer.map_err(|error| StoreError::Io {
                    action: "count the timers of",
                    file: topic.spec.name.clone().into(),
                    cause: Arc::new(std::io::Error::other(error)),
                })?;
                pending += u64::from(!cancelled);
            }
        }
        if pending < topic.timers.pending {
            self.report.lost_timers.push((topic.spec.name.clone(), topic.timers.pending - pending));
        }
        self.mender.set_pending_timers(topic.id(), pending);
        Ok(())
    }

    fn close_lost_transactions(&mut self, store: &Store) -> Result<(), StoreError> {
        let ledger = &self.mender.ledger;
        let mut lost = Vec::new();
        for (&number, open) in ledger.transactions() {
            let bounds = Bounds { low: open.offset, end: open.offset + 1 };
            if !holes(store, open.topic, open.queue, bounds)?.is_empty() {
                let topic = ledger.topic(open.topic).expect("a transaction has its topic");
                lost.push((topic.spec.name.clone(), number.0));
            }
        }
        lost.iter().for_each(|&(_, number)| self.mender.close_transaction(MessageNumber(number)));
        self.report.lost_transactions = lost;
        Ok(())
    }
}

/// The offsets within `bounds` that the store lacks.
fn holes(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    Bounds { low, end }: Bounds,
) -> Result<Vec<Range<u64>>, StoreError> {
    let (mut holes, mut next) = (Vec::new(), low);
    store.scan(topic, queue, low..end, None, &mut |span| {
        holes.extend(Some(next..span.offsets.start).filter(|hole| !hole.is_empty()));
        next = span.offsets.end;
        ControlFlow::Continue(())
    })?;
    holes.extend(Some(next..end).filter(|hole| !hole.is_empty()));
    Ok(holes)
}
