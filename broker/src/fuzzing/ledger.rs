//! Any records, as a checkpoint's state and as entries of the log.
//!
//! A ledger that takes them can be looked through, and its own checkpoint brings it back.

use std::collections::BTreeSet;

use apogee_proto::v1;
use apogee_storage::{
    Entry, LogId, MessageNumber, Payload, QueueId, Replay, Run, Timestamp, TopicId,
};
use prost::Message;

use super::{Parser, SMALL_HEAP_BYTES, in_variants, plain_seeds};
use crate::engine::{
    Ledger, QueueKind,
    ledger::Mender,
    limits::BATCH_MESSAGES_MAX,
    members::{Electorate, Member, Members, Membership},
    record::{self, *},
};

pub const STATE: Parser = Parser {
    name: "a checkpoint's state",
    seeds: || {
        let (mut ledger, log) = (Ledger::default(), history());
        let state = |step: &Step| {
            let entry = step.entry(&ledger);
            Replay::apply(&mut ledger, &entry).unwrap();
            ledger.snapshot().encode_to_vec()
        };
        plain_seeds(log.steps.iter().map(state))
    },
    check: check_state,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const RECORDS: Parser = Parser {
    name: "the broker's records",
    seeds: || in_variants(2, &[history().encode_to_vec()]),
    check: check_log,
    heap_bytes: SMALL_HEAP_BYTES,
};

#[derive(Clone, PartialEq, Message)]
struct Log {
    #[prost(message, repeated, tag = "1")]
    steps: Vec<Step>,
}

/// An entry. With none of these it is blank.
#[derive(Clone, PartialEq, Message)]
struct Step {
    #[prost(message, optional, tag = "1")]
    record: Option<Record>,
    #[prost(message, optional, tag = "2")]
    membership: Option<Membership>,
    /// With a count, it holds a run that continues its queue.
    #[prost(uint32, tag = "3")]
    count: u32,
    #[prost(uint32, tag = "4")]
    topic: u32,
    #[prost(uint32, tag = "5")]
    queue: u32,
    #[prost(uint32, tag = "6")]
    traits: u32,
    #[prost(uint64, tag = "7")]
    time_ms: u64,
}

impl Step {
    fn entry(&self, ledger: &Ledger) -> Entry {
        let note = self.record.as_ref().map(Message::encode_to_vec).unwrap_or_default().into();
        let (topic, queue) = (TopicId(self.topic), QueueId(self.queue));
        let payload = match &self.membership {
            Some(membership) => Payload::Membership(membership.encode_to_vec().into()),
            None if self.count > 0 => {
                // The log holds no run that ends past the largest offset or number.
                let fitting = |first: u64| first.min(u64::MAX - u64::from(self.count));
                let run = Run {
                    offset: fitting(ledger.topic(topic).map_or(0, |topic| topic.bounds(queue).end)),
                    number: MessageNumber(fitting(ledger.last_number().wrapping_add(1))),
                    ..Run::new(queue, self.count, self.traits as u16, "\n\x02\n\0".into())
                };
                Payload::Runs { topic, note, runs: vec![run] }
            }
            None if self.record.is_some() => Payload::Control(note),
            None => Payload::Blank,
        };
        Entry { id: LogId::default(), time: Timestamp(self.time_ms), payload }
    }
}

#[cfg(test)]
pub fn log_of(record: Record) -> Vec<u8> {
    Log { steps: vec![Step { record: Some(record), ..Step::default() }] }.encode_to_vec()
}

/// Every kind of change.
fn history() -> Log {
    let topic = |id, name: &str| {
        Change::Topic(TopicSpec {
            id,
            name: name.into(),
            queues: 2,
            order_queues: 2,
            ..Default::default()
        })
    };
    let group =
        |id, name: &str| Change::Group(GroupSpec { id, name: name.into(), ..Default::default() });
    let cursors = vec![v1::Cursor { queue: 0, offset: 2 }];
    let subscribed = |id, generation, group, topic| {
        let cursors = cursors.clone();
        Change::Subscribed(Subscribed {
            id,
            generation,
            group,
            topic,
            cursors,
            ..Default::default()
        })
    };
    let advanced = Change::Advanced(Advanced {
        generation: 1,
        passed: record::pack([3..5, 70..200]),
        reopened: record::pack(Some(1..2)),
        behind: vec![Behind { key: 9, from: Some(3) }],
        retries: vec![Retrying { offset: 5, count: 2, failures: 1, not_before_ms: 9, doom: 1 }],
        loans: vec![Lent { offset: 8, key: 9, lease: 1, until_ms: 99 }],
        expired: 1,
        scanned: Some(9),
        queue: 0,
    });
    let (halves, timers) = (QueueKind::Halves(1).id().0, QueueKind::Timers(1).id().0);
    let start = PartStart { queue: halves, offset: 0, number: 50 };
    let sent = |sequence| {
        let (producer, starts) = ("p".into(), vec![start]);
        Change::Sent(Sent { producer, sequence, oldest_unconfirmed: 1, digest: 1, starts })
    };
    let membership = Membership {
        voters: Vec::new(),
        electorates: vec![Electorate { voters: vec![1] }],
        members: [(1, Member { node: 1, address: "a:1".into() })].into(),
    };
    let weight = Some(Weight { bytes: 3, oldest_ms: 1, unweighed_end: 0 });
    let control = |changes: Vec<Change>| Step {
        record: Some(changes.into_iter().collect()),
        ..Step::default()
    };
    let run = |topic, queue, count, changes| Step {
        topic,
        queue,
        count,
        traits: 9,
        time_ms: 5,
        ..control(changes)
    };
    let steps = vec![
        Step { membership: Some(membership.clone()), ..Step::default() },
        Step::default(),
        control(vec![
            topic(1, "t"),
            topic(2, "%DLQ%g"),
            topic(3, "u"),
            group(1, "g"),
            group(2, "h"),
        ]),
        control(vec![subscribed(1, 1, 1, 1), subscribed(2, 2, 1, 3), subscribed(3, 3, 2, 1)]),
        run(
            1,
            0,
            300,
            vec![
                sent(1),
                sent(2),
                Change::Seen(Seen { until_ms: 9, starts: vec![start], ..Default::default() }),
            ],
        ),
        run(
            2,
            0,
            4,
            vec![
                advanced,
                Change::Cleared(Cleared { topic: 2, offsets: record::pack(Some(1..3)) }),
            ],
        ),
        run(
            1,
            halves,
            3,
            vec![Change::Opened(Opened { topic: 1, start, count: 3, ..Default::default() })],
        ),
        run(
            1,
            timers,
            3,
            vec![Change::Timers(Timers { topic: 1, pending: 2, ..Default::default() })],
        ),
        control(vec![
            Change::Decided(Decided { numbers: record::pack(Some(50..52)) }),
            Change::Bounds(QueueBounds { topic: 1, queue: 0, low: 1, end: 300, weight }),
            Change::Tally(Tally { topic: 1, dropped: 1, ..Default::default() }),
            Change::Tally(Tally { topic: 1, subscription: 1, dropped: 1, ..Default::default() }),
            Change::Locked(Locked { subscription: 1, queue: 1, client: "c".into() }),
            Change::User(UserSpec { name: "ann".into(), ..Default::default() }),
            subscribed(1, 4, 1, 1),
            Change::Committed(Committed { generation: 3, cursors: cursors.clone() }),
        ]),
        control(vec![
            Change::Levels(Levels { topic: 1, queue: 1, ends: vec![1; 10] }),
            Change::Members(Members { membership, ..Default::default() }),
            Change::Counters(Counters { next_number: 9, last_topic: 3, ..Default::default() }),
        ]),
        control(vec![
            Change::TopicDeleted(3),
            Change::Unsubscribed(1),
            Change::GroupDeleted(2),
            Change::UserDeleted("ann".into()),
        ]),
    ];
    Log { steps }
}

/// A record may open a whole batch of transactions, which takes long and shows nothing new.
fn is_slow(record: &Record) -> bool {
    record.changes.iter().any(|item| match &item.change {
        Some(Change::Opened(opened)) => {
            (100..=BATCH_MESSAGES_MAX).contains(&(opened.count as usize))
        }
        _ => false,
    })
}

fn check_state(_: u8, state: &[u8]) -> bool {
    let mut ledger = Ledger::default();
    let is_accepted =
        !Record::decode(state).is_ok_and(|it| is_slow(&it)) && ledger.restore(state).is_ok();
    is_accepted.then(|| inspect(&ledger)).is_some()
}

/// The second variant salvages the log, which takes whatever it can of each entry.
fn check_log(variant: u8, log: &[u8]) -> bool {
    let Ok(Log { steps }) = Log::decode(log) else { return false };
    if steps.iter().flat_map(|step| &step.record).any(is_slow) {
        return false;
    }
    let mut mender = Mender::default();
    mender.has_missed = variant % 4 == 3;
    for step in &steps {
        let entry = step.entry(&mender.ledger);
        if variant % 2 == 1 {
            mender.see(&entry, true);
        } else if Replay::apply(&mut mender.ledger, &entry).is_err() {
            return false;
        }
    }
    if variant % 2 == 1 {
        mender.cover_progress();
        let state = mender.ledger.snapshot_without_weights().encode_to_vec();
        look_through(&mender.ledger);
        if !repeats_a_generation(&mender.ledger) {
            mender.restore(&state).unwrap();
        }
    }
    inspect(&mender.ledger);
    true
}

fn inspect(ledger: &Ledger) {
    look_through(ledger);
    if !repeats_a_generation(ledger) {
        let (state, mut restored) = (ledger.snapshot(), Ledger::default());
        restored.restore(&state.encode_to_vec()).unwrap();
        assert_eq!(restored.snapshot(), state);
    }
}

/// A ledger cannot tell that a generation was in use before, and no sequencer repeats one.
fn repeats_a_generation(ledger: &Ledger) -> bool {
    let mut seen = BTreeSet::new();
    ledger.snapshot().changes.iter().any(|item| match &item.change {
        Some(Change::Subscribed(subscribed)) => !seen.insert(subscribed.generation),
        _ => false,
    })
}

fn look_through(ledger: &Ledger) {
    for topic in ledger.topics() {
        assert_eq!(ledger.find_topic(&topic.spec.name).map(|it| it.id()), Some(topic.id()));
        topic.weights.stored_bytes();
        topic.letter_count();
        for subscription in ledger.subscriptions_to(topic) {
            assert_eq!(ledger.topic_of(subscription).id(), topic.id());
            assert_eq!(ledger.generation(subscription.generation()).unwrap().id, subscription.id);
            ledger.sources(&ledger.group_of(subscription).name).count();
            for (&queue, progress) in subscription.queues() {
                assert!(progress.floor() <= progress.end());
                subscription.ending(queue, 3, None);
            }
        }
    }
    let subscriptions =
        ledger.groups().flat_map(|it| ledger.subscriptions_of(crate::engine::GroupId(it.id)));
    assert_eq!(subscriptions.count(), ledger.subscription_count());
}
