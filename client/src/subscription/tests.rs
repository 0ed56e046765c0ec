//! The rules of [`State`], with the test as broker and clock.

use std::{task::Poll, time::Duration};

use tokio::time::Instant;

use super::state::{State, Step};
use crate::{
    ErrorCode, IntoBatch, Message, Order, Received,
    proto::{self, Outcome},
};

const LEASE: Duration = Duration::from_secs(30);

struct Rig {
    state: State,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let state = State::new(proto::Join::default(), Duration::from_secs(900), None);
        let mut rig = Self { state, now: Instant::now() };
        rig.join(1);
        rig
    }

    fn join(&mut self, generation: u64) -> proto::Join {
        let Some(Step::Join(join)) = self.state.next_step() else { panic!("it does not join") };
        let (lease_ms, order) = (LEASE.as_millis() as u64, Order::Key.into());
        self.state.joined(proto::Joined { generation, lease_ms, order }, self.now);
        *join
    }

    /// Delivers one message for each letter, which is its key. A dot has no key.
    fn deliver(&mut self, lease: u64, offset: u64, keys: &str) {
        let message = |key: char| Message::new("").order_key(key.to_string().replace('.', ""));
        let batch = keys.chars().map(message).into_batch().into_bytes();
        let run = proto::Run { offset, batch, ..Default::default() };
        self.state.deliver(lease, Received::unpack(&"t".into(), vec![run]).unwrap(), self.now);
    }

    /// The offsets and the hold of the next batch.
    fn take(&mut self, max: usize) -> (Vec<u64>, u64) {
        match self.state.take_batch(max, self.now) {
            Poll::Ready(Some((batch, hold))) => {
                (batch.iter().map(Received::offset).collect(), hold)
            }
            _ => (Vec::new(), 0),
        }
    }

    fn answer(&mut self, hold: u64, outcome: Outcome) {
        self.state.answer(hold, outcome.into(), None).unwrap();
    }
}

fn ranges(settle: Option<proto::Settle>) -> Vec<(u64, u32, Outcome)> {
    settle.unwrap().answers.iter().map(|it| (it.offset, it.count, it.outcome())).collect()
}

#[test]
fn neighbouring_acks_travel_as_one_range_within_a_lease() {
    let mut rig = Rig::new();
    rig.deliver(1, 0, "aab.");
    rig.deliver(2, 4, "..");
    for offset in 0..6 {
        let (offsets, hold) = rig.take(1);
        assert_eq!(offsets, [offset]);
        rig.answer(hold, Outcome::Ack);
    }
    assert_eq!(ranges(rig.state.write()), [(0, 4, Outcome::Ack), (4, 2, Outcome::Ack)]);
}

#[test]
fn a_failed_batch_nacks_the_first_of_each_key_and_drops_the_rest_unanswered() {
    let mut rig = Rig::new();
    rig.deliver(1, 0, "aaba.c");
    let (offsets, hold) = rig.take(3);
    assert_eq!(offsets, [0, 1, 2]);
    rig.answer(hold, Outcome::Nack);
    assert_eq!(ranges(rig.state.write()), [(0, 1, Outcome::Nack), (2, 1, Outcome::Nack)]);
    assert_eq!(rig.take(9).0, [4, 5]);
}

#[test]
fn only_leases_with_unanswered_messages_are_renewed() {
    let mut rig = Rig::new();
    rig.deliver(1, 0, "aa");
    rig.deliver(2, 2, "b");
    let (_, hold) = rig.take(1);
    rig.answer(hold, Outcome::Nack);
    rig.state.tick(rig.now + LEASE / 3);
    assert_eq!(rig.state.write().unwrap().renew, [2]);
}

#[test]
fn a_process_that_stalled_for_a_whole_lease_hands_out_nothing_stale() {
    let mut rig = Rig::new();
    rig.deliver(1, 0, "ab");
    rig.now += LEASE * 2;
    assert!(rig.take(9).0.is_empty());
    assert!(rig.state.can_write() && rig.state.write().is_none(), "it ends the stream");
}

#[test]
fn a_new_stream_repeats_unconfirmed_acks_and_nothing_else() {
    let mut rig = Rig::new();
    rig.deliver(1, 0, "...");
    let holds = [(); 3].map(|()| rig.take(1).1);
    rig.answer(holds[0], Outcome::Ack);
    let id = rig.state.write().unwrap().id;
    rig.answer(holds[1], Outcome::Ack);
    rig.answer(holds[2], Outcome::Nack);
    rig.state.write();
    rig.state.settled(proto::Settled { id, refusals: Vec::new() }).unwrap();
    rig.state.disconnected();
    assert_eq!(ranges(rig.join(1).resume), [(1, 1, Outcome::Ack)]);
}

#[test]
fn a_seek_during_an_outage_voids_the_ack_of_a_held_message() {
    let mut rig = Rig::new();
    rig.deliver(1, 0, "a");
    let (_, hold) = rig.take(1);
    rig.state.disconnected();
    rig.join(2);
    rig.deliver(1, 0, "a");
    assert!(rig.take(1).0.is_empty());
    let void = rig.state.answer(hold, Outcome::Ack.into(), Some(&mut Vec::new()));
    assert_eq!(void.unwrap_err().code(), Some(ErrorCode::Moved));
    assert_eq!(rig.take(1).0, [0]);
}

#[test]
fn whatever_order_batches_are_acked_in_each_key_leaves_in_order_and_in_one_batch_at_a_time() {
    for seed in 0..200 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let keys: Vec<_> = (0..60).map(|_| random.char('a'..='e')).collect();
        rig.deliver(1, 0, &String::from_iter(&keys));
        let (mut out, mut acked) = (Vec::new(), [false; 60]);
        while acked.contains(&false) {
            let (offsets, hold) = rig.take(random.usize(1..6));
            for (at, &offset) in offsets.iter().enumerate() {
                let mut earlier =
                    (0..offset).filter(|&n| keys[n as usize] == keys[offset as usize]);
                assert!(earlier.all(|n| acked[n as usize] || offsets[..at].contains(&n)), "{seed}");
            }
            if offsets.is_empty() {
                let (offsets, hold): (Vec<u64>, _) = out.swap_remove(random.usize(..out.len()));
                offsets.iter().for_each(|&offset| acked[offset as usize] = true);
                rig.answer(hold, Outcome::Ack);
            } else {
                out.push((offsets, hold));
            }
        }
        let answered: u32 = ranges(rig.state.write()).iter().map(|(_, count, _)| count).sum();
        assert_eq!(answered, 60, "{seed}");
    }
}
