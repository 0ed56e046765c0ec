//! The broker's time, which a step of the system clock cannot hurry.
//!
//! It is the earlier of the system clock and a steady clock that was set from it, and it never goes
//! back. So a step forward fires no timer and expires no message, and after a step back time waits.
//! Only a difference that lasts is taken for a correction, and the steady clock is then set again.
//!
//! In a replica set the system clock counts only as far as those of a majority bear it out.

use std::time::{Duration, Instant};

use apogee_storage::Timestamp;

/// How long the two clocks must disagree before the system clock is believed.
const STEP_PROBATION: Duration = Duration::from_mins(10);
const STEP_MIN_MS: u64 = 5;
/// How far a leader's clock may be ahead of its witness's. It covers the way of a reading, too.
const LEAD_MAX: Duration = Duration::from_secs(1);

/// One reading of the time. Leases and back-offs run on `instant`; what is logged uses `time`.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub time: Timestamp,
    pub instant: Instant,
}

impl Now {
    /// The logged time by which `duration` will have passed.
    pub fn after(self, duration: Duration) -> Timestamp {
        later(self.time, duration)
    }

    /// What the clock that gave this reading shows at `instant`.
    fn at(self, instant: Instant) -> Timestamp {
        self.after(instant.saturating_duration_since(self.instant))
    }

    /// This reading of the system clock, unless it is far ahead of `witness`'s.
    fn borne_out(self, witness: Option<Now>) -> Self {
        let witnessed = witness.map(|witness| witness.at(self.instant));
        let time = witnessed.filter(|&time| self.time > later(time, LEAD_MAX)).unwrap_or(self.time);
        Self { time, ..self }
    }
}

pub fn later(time: Timestamp, duration: Duration) -> Timestamp {
    Timestamp(time.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
}

/// Of the other voters' clocks, the latest that makes a majority with the leader's own.
pub fn witness(mut readings: Vec<Now>, voters: usize, now: Instant) -> Option<Now> {
    readings.sort_by_key(|reading| std::cmp::Reverse(reading.at(now)));
    readings.into_iter().take(voters / 2).next_back()
}

#[derive(Debug)]
pub struct Clock {
    /// See [`witness`].
    pub witness: Option<Now>,
    anchor: Now,
    latest: Timestamp,
    disagreeing_since: Option<Instant>,
}

impl Clock {
    /// `logged` is the latest time in the log, which the clock will not go back from.
    pub fn new(system: Now, witness: Option<Now>, logged: Timestamp) -> Self {
        Self { witness, anchor: system.borne_out(witness), latest: logged, disagreeing_since: None }
    }

    pub fn read(&mut self, system: Now) -> Now {
        let system = system.borne_out(self.witness);
        // The anchor's time was rounded down to a millisecond.
        let elapsed = system.instant.saturating_duration_since(self.anchor.instant);
        let mut steady = self.anchor.after(elapsed + Duration::from_millis(1));
        if steady.0.abs_diff(system.time.0) < STEP_MIN_MS {
            self.disagreeing_since = None;
        } else if system.instant
            >= *self.disagreeing_since.get_or_insert(system.instant) + STEP_PROBATION
        {
            (self.anchor, steady) = (system, system.time);
        }
        self.latest = self.latest.max(steady.min(system.time));
        Now { time: self.latest, instant: system.instant }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_MS: u64 = 3_600_000;

    /// Reads a clock that started at hour 10, given `(real ms elapsed, system time)` pairs.
    fn readings<const N: usize>(steps: [(u64, u64); N]) -> [u64; N] {
        let start = Now { time: Timestamp(10 * HOUR_MS), instant: Instant::now() };
        let mut clock = Clock::new(start, None, Timestamp(0));
        steps.map(|(elapsed_ms, system_ms)| {
            let instant = start.instant + Duration::from_millis(elapsed_ms);
            clock.read(Now { time: Timestamp(system_ms), instant }).time.0
        })
    }

    #[test]
    fn a_passing_step_forward_leaves_no_trace() {
        let seen = readings([(1000, 99 * HOUR_MS), (2000, 10 * HOUR_MS + 2000)]);
        assert_eq!(seen, [10 * HOUR_MS + 1001, 10 * HOUR_MS + 2000]);
    }

    #[test]
    fn a_lasting_step_forward_is_believed_after_its_probation() {
        let seen = readings([
            (0, 11 * HOUR_MS),
            (599_999, 11 * HOUR_MS + 599_999),
            (600_000, 11 * HOUR_MS + 600_000),
        ]);
        assert_eq!(seen, [10 * HOUR_MS + 1, 10 * HOUR_MS + 600_000, 11 * HOUR_MS + 600_000]);
    }

    #[test]
    fn a_leaders_clock_counts_only_as_far_as_a_majority_bears_it_out() {
        let instant = Instant::now();
        let believed = |own_ms, others_ms: &[u64], voters| {
            let reading = |ms: u64| Now { time: Timestamp(ms), instant };
            let witness =
                witness(others_ms.iter().copied().map(reading).collect(), voters, instant);
            Clock::new(reading(own_ms), witness, Timestamp(0)).read(reading(own_ms)).time.0
        };
        assert_eq!(believed(HOUR_MS, &[5000, 5010], 3), 5010);
        assert_eq!(believed(HOUR_MS, &[10, HOUR_MS - 900], 3), HOUR_MS);
        assert_eq!(believed(HOUR_MS, &[HOUR_MS, 5000, 10], 5), 5000);
        assert_eq!(believed(5000, &[HOUR_MS, HOUR_MS], 3), 5000);
        assert_eq!(believed(HOUR_MS, &[], 1), HOUR_MS);
    }

    #[test]
    fn time_waits_after_a_step_back() {
        let seen = readings([
            (500, 10 * HOUR_MS + 500),
            (1000, 10 * HOUR_MS - 2000),
            (4000, 10 * HOUR_MS + 1000),
        ]);
        assert_eq!(seen, [10 * HOUR_MS + 500, 10 * HOUR_MS + 500, 10 * HOUR_MS + 1000]);
    }
}
