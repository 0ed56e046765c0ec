//! A timer fires once the sequencer's time has passed its due time. These step the system clock
//! under a sequencer, which a test cannot do to a real process.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_broker::engine::{
    Ledger, Sequencer,
    clock::{Clock, Now},
};
use apogee_storage::Timestamp;

const HOUR_MS: u64 = 3_600_000;
const START_MS: u64 = 1000 * HOUR_MS;
const DELAY_MS: u64 = 60_000;

#[test]
fn no_delay_is_cut_short_by_passing_steps_of_the_clock_or_a_restart_behind_the_log() {
    for seed in 0..50 {
        let (mut random, origin) = (fastrand::Rng::with_seed(seed), Instant::now());
        let system = |real_ms: u64, step_ms: i64| Now {
            time: Timestamp((START_MS + real_ms).strict_add_signed(step_ms)),
            instant: origin + Duration::from_millis(real_ms),
        };
        let mut clock = Clock::new(system(0, 0), None, Timestamp(0));
        let mut sequencer =
            Sequencer::new(Arc::default(), Ledger::default(), None, system(0, 0).time);
        let due = Timestamp(sequencer.time().0 + DELAY_MS);

        for real_ms in (0..DELAY_MS).step_by(500) {
            let step_ms = random.i64(-2..=2) * HOUR_MS as i64;
            let before = sequencer.time();
            sequencer.set_time(clock.read(system(real_ms, step_ms)).time);
            assert!((before..due).contains(&sequencer.time()), "seed {seed} at {real_ms} ms");
        }
        sequencer.set_time(clock.read(system(DELAY_MS + 1, 0)).time);
        assert!(sequencer.time() > due, "with the clock right again, it is not late");

        // Were time to go back, a new timer could fall among those that have fired, and be lost.
        sequencer.ensure_topic("t").unwrap();
        let last = sequencer.take_entries().last().map(|entry| entry.id);
        let behind = system(DELAY_MS + 2, -(HOUR_MS as i64)).time;
        assert!(
            Sequencer::new(Arc::default(), sequencer.ledger().clone(), last, behind).time() > due
        );
    }
}
