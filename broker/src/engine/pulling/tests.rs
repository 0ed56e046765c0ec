//! The rules for groups that read by offsets, where they depend on the time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_storage::{Replay, Timestamp};
use prost::Message as _;

use super::{
    locks::QueueLocks,
    offsets::begins_at_first,
    roster::{Heartbeat, Link, Rosters},
};
use crate::engine::{Ledger, Sequencer, dispatcher::Identity, ledger::SubscriptionName};

const NAME: SubscriptionName<'_> = SubscriptionName { group: "g", topic: "t", member: "" };
const DAY_MS: u64 = 86_400_000;

fn sequencer(ledger: Ledger) -> Sequencer {
    let mut sequencer = Sequencer::new(Arc::default(), ledger, None, Timestamp(10 * DAY_MS));
    sequencer.ensure_topic("t").unwrap();
    sequencer
}

/// Whether each client is granted the lock at its second, counted from the start of the broker.
fn grants<const N: usize>(sequencer: &mut Sequencer, asks: [(&str, u64); N]) -> [bool; N] {
    let start = Instant::now();
    let mut locks = QueueLocks::new(start);
    asks.map(|(client, seconds)| {
        let now = start + Duration::from_secs(seconds);
        locks.take_expired(now);
        locks.lock(sequencer, NAME, 0, client, Link(1), now).unwrap()
    })
}

#[test]
fn a_queue_lock_lasts_a_minute_from_its_last_renewal() {
    let asks = [("a", 0), ("b", 59), ("a", 59), ("b", 118), ("b", 119), ("a", 119)];
    let granted = grants(&mut sequencer(Ledger::default()), asks);
    assert_eq!(granted, [true, false, true, false, true, false]);
}

#[test]
fn a_lock_whose_connection_closed_lasts_only_as_long_as_clients_trust_one() {
    let (mut sequencer, start) = (sequencer(Ledger::default()), Instant::now());
    let at = |seconds| start + Duration::from_secs(seconds);
    let mut locks = QueueLocks::new(start);
    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "a", Link(1), at(10)), Ok(true));
    locks.handle_disconnect(Link(2));
    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "b", Link(3), at(50)), Ok(false));

    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "a", Link(1), at(50)), Ok(true));
    locks.handle_disconnect(Link(1));
    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "b", Link(3), at(81)), Ok(false));
    let subscription = sequencer.ledger().find_subscription(NAME).unwrap().id;
    assert_eq!(locks.take_expired(at(82)), [subscription].into());
    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "b", Link(3), at(82)), Ok(true));
}

#[test]
fn of_two_clients_with_one_id_only_the_holder_can_unlock() {
    let (mut sequencer, now) = (sequencer(Ledger::default()), Instant::now());
    let mut locks = QueueLocks::new(now);
    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "a", Link(2), now), Ok(true));
    assert!(!locks.unlock(&mut sequencer, NAME, 0, "a", Link(1)));
    assert_eq!(locks.lock(&mut sequencer, NAME, 0, "b", Link(3), now), Ok(false));
    locks.handle_disconnect(Link(2));
    assert!(locks.unlock(&mut sequencer, NAME, 0, "a", Link(4)));
}

#[test]
fn after_a_restart_a_lock_is_its_holders_alone_for_as_long_as_clients_trust_one() {
    let mut before = sequencer(Ledger::default());
    grants(&mut before, [("a", 0)]);
    let mut ledger = Ledger::default();
    ledger.restore(&before.ledger().snapshot().encode_to_vec()).unwrap();
    assert_eq!(grants(&mut sequencer(ledger.clone()), [("b", 0), ("a", 0)]), [false, true]);
    assert_eq!(grants(&mut sequencer(ledger), [("b", 31), ("b", 32)]), [false, true]);
}

#[test]
fn a_member_leaves_two_minutes_after_its_last_heartbeat() {
    let (mut rosters, start) = (Rosters::default(), Instant::now());
    let at = |seconds| start + Duration::from_secs(seconds);
    for (link, client, seconds) in [(1, "a", 0), (2, "b", 0), (2, "b", 100)] {
        let identity = Arc::new(Identity { client: client.into(), address: link.to_string() });
        let heartbeat = Heartbeat { identity, ..Default::default() };
        let missing = Default::default();
        rosters.handle_heartbeat("g", Link(link), heartbeat, None, missing, at(seconds)).unwrap();
    }
    for (seconds, expected) in [(119, &["a", "b"][..]), (120, &["b"]), (220, &[])] {
        rosters.handle_tick(at(seconds), |_| true);
        assert_eq!(rosters.peers("g", Link(2)).unwrap(), expected);
    }
}

#[test]
fn a_member_that_came_before_its_topic_is_reminded_of_it_until_its_client_has_looked_it_up() {
    let (mut rosters, start) = (Rosters::default(), Instant::now());
    let missing = ["t".into()].into();
    rosters.handle_heartbeat("g", Link(1), Heartbeat::default(), None, missing, start).unwrap();
    rosters.take_notices();
    let reminded = [(1, false), (2, true), (33, true), (37, true)].map(|(seconds, exists)| {
        rosters.handle_tick(start + Duration::from_secs(seconds), |_| exists);
        !rosters.take_notices().is_empty()
    });
    assert_eq!(reminded, [false, true, true, false]);
}

#[test]
fn a_group_begins_at_a_first_message_that_is_under_a_day_old_or_younger_than_its_subscription() {
    let mut sequencer = sequencer(Ledger::default());
    sequencer.follow(NAME, None, []).unwrap();
    let reader = sequencer.ledger().find_subscription(NAME);
    let now = Timestamp(20 * DAY_MS);
    assert!(begins_at_first(Timestamp(19 * DAY_MS + 1), None, now));
    assert!(!begins_at_first(Timestamp(19 * DAY_MS), None, now));
    assert!(begins_at_first(Timestamp(10 * DAY_MS), reader, now));
    assert!(!begins_at_first(Timestamp(10 * DAY_MS - 1), reader, now));
}
