use std::{ops::Range, sync::Arc};

use apogee_storage::{MessageNumber, Outline, Replay, Run, Timestamp};
use prost::Message as _;

use super::*;
use crate::engine::{Sequencer, Settings, ledger::SubscriptionName, record::Record};

const NAME: SubscriptionName<'_> = SubscriptionName { group: "g", topic: "t", member: "" };
const QUEUE: QueueId = QueueId(0);
const RUN_BYTES: u64 = 100;
const HOUR_MS: u64 = 3_600_000;

/// Ten runs of two messages, one an hour from hour 1 on, in a topic with these settings.
fn filled(settings: v1::TopicSettings) -> (Sequencer, TopicId) {
    let mut sequencer = Sequencer::new(Arc::default(), Ledger::default(), None, Timestamp(0));
    let topic = sequencer.create_topic("t", settings).unwrap();
    for hour in 1..=10 {
        sequencer.set_time(Timestamp(hour * HOUR_MS));
        let run = Run::new(QUEUE, 2, 0, vec![0; RUN_BYTES as usize].into());
        sequencer.send(topic, vec![run], false, None, None).unwrap();
    }
    (sequencer, topic)
}

fn seek(sequencer: &mut Sequencer, name: SubscriptionName<'_>, offset: u64) {
    let cursors = vec![v1::Cursor { queue: 0, offset }];
    sequencer.subscribe(name, v1::Order::Unspecified, None, cursors).unwrap();
}

fn marks(sequencer: &Sequencer, hour: u64, pressure: Pressure) -> Option<Marks> {
    let outlines = |_, _, offsets: Range<u64>| {
        offsets.step_by(2).map(|offset| {
            let (number, time) = (MessageNumber(offset), Timestamp((offset / 2 + 1) * HOUR_MS));
            Ok(Outline { offsets: offset..offset + 2, number, time, body_bytes: RUN_BYTES })
        })
    };
    let (ledger, now) = (sequencer.ledger(), Timestamp(hour * HOUR_MS));
    let review = Review::of(ledger, ledger.find_topic("t")?, &Settings::default(), now, pressure)?;
    Some(review.marks(outlines).unwrap())
}

/// The low mark and the stored bytes after a review at this hour.
fn trim(sequencer: &mut Sequencer, hour: u64, pressure: Pressure) -> (u64, u64) {
    if let Some(marks) = marks(sequencer, hour, pressure) {
        sequencer.trim(marks);
    }
    let topic = sequencer.ledger().find_topic("t").unwrap();
    (topic.bounds(QUEUE).low, topic.weights.stored_bytes())
}

fn restored(state: &Record) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.restore(&state.encode_to_vec()).unwrap();
    ledger
}

#[test]
fn by_default_a_run_goes_once_all_of_it_is_finished_and_72_hours_old() {
    let ((mut sequencer, _), calm) = (filled(Default::default()), Pressure::default());
    assert!(marks(&sequencer, 1000, calm).is_none(), "without a group all stays");
    seek(&mut sequencer, NAME, 7);
    assert!(marks(&sequencer, 73, calm).is_none());
    assert_eq!(trim(&mut sequencer, 75, calm), (4, 800));
    assert_eq!(trim(&mut sequencer, 1000, calm), (6, 700));
}

#[test]
fn a_short_disk_takes_only_finished_messages_and_the_oldest_first() {
    let (mut sequencer, _) = filled(Default::default());
    let before = |hour| Pressure { before: Timestamp(hour * HOUR_MS + 1), incoming_bytes: 0 };
    assert_eq!(trim(&mut sequencer, 10, before(10)), (0, 1000));
    seek(&mut sequencer, NAME, 10);
    assert_eq!(trim(&mut sequencer, 10, before(2)), (4, 800));
    assert_eq!(trim(&mut sequencer, 10, before(10)), (10, 500));
}

#[test]
fn marks_are_void_once_a_seek_a_new_group_or_new_settings_want_their_messages() {
    let overtakers: [fn(&mut Sequencer); 3] = [
        |sequencer| seek(sequencer, NAME, 0),
        |sequencer| seek(sequencer, SubscriptionName { group: "new", ..NAME }, 0),
        |sequencer| {
            let longer = v1::TopicSettings { retention_ms: Some(UNLIMITED), ..Default::default() };
            sequencer.update_topic("t", longer).unwrap();
        },
    ];
    for overtake in overtakers {
        let (mut sequencer, topic) = filled(Default::default());
        seek(&mut sequencer, NAME, 20);
        let marks = marks(&sequencer, 1000, Pressure::default()).unwrap();
        overtake(&mut sequencer);
        sequencer.trim(marks);
        assert_eq!(claim(sequencer.ledger(), topic, QUEUE).low, 0);
    }
}

#[test]
fn a_checkpoint_keeps_weights_and_counts() {
    let (mut sequencer, topic) =
        filled(v1::TopicSettings { max_bytes: Some(450), ..Default::default() });
    seek(&mut sequencer, NAME, 3);
    assert_eq!(trim(&mut sequencer, 10, Pressure::default()), (12, 400));
    let timers = Run::new(QueueKind::Timers(0).id(), 2, 0, vec![0; 50].into());
    sequencer.send(topic, vec![timers], false, None, None).unwrap();
    let ledger = sequencer.ledger();
    let weights = &ledger.topic(topic).unwrap().weights;
    assert_eq!((weights.stored_bytes(), weights.dropped), (450, 9));
    assert_eq!(restored(&ledger.snapshot()), *ledger);
}

#[test]
fn queues_of_a_checkpoint_without_weights_are_weighed_once() {
    let (sequencer, topic) = filled(Default::default());
    let state = sequencer.ledger().snapshot_without_weights();
    let mut sequencer = Sequencer::resume(Arc::default(), restored(&state), Timestamp(0));
    sequencer
        .send(topic, vec![Run::new(QUEUE, 2, 0, vec![0; 7].into())], false, None, None)
        .unwrap();
    let [first, second] = [(); 2].map(|()| marks(&sequencer, 10, Pressure::default()).unwrap());
    sequencer.trim(first);
    sequencer.trim(second);
    assert_eq!(trim(&mut sequencer, 10, Pressure::default()), (0, 1007));
    assert!(marks(&sequencer, 10, Pressure::default()).is_none());
}

#[test]
fn a_small_send_does_not_overtake_one_that_was_just_refused() {
    let send = |sequencer: &mut Sequencer, topic, bytes| {
        let runs = vec![Run::new(QUEUE, 1, 0, vec![0; bytes].into())];
        sequencer.send(topic, runs, false, None, None).map(drop).map_err(|error| error.code())
    };
    for quota_bytes in [Some(1100), None] {
        let (mut sequencer, topic) =
            filled(v1::TopicSettings { quota_bytes, ..Default::default() });
        sequencer.set_disk_full(quota_bytes.is_none().then(Default::default));
        assert_eq!(send(&mut sequencer, topic, 200), Err(v1::ErrorCode::NoRoom));
        sequencer.set_disk_full(None);
        assert_eq!(send(&mut sequencer, topic, 1), Err(v1::ErrorCode::NoRoom));
        sequencer.set_time(Timestamp(10 * HOUR_MS + 1000));
        assert_eq!(send(&mut sequencer, topic, 1), Ok(()));
    }
}
