//! The broker's time, which a step of the system clock cannot hurry.
//!
//! It is the earlier of the system clock and a steady clock that was set from it, and it never goes
//! back. So a step forward fires no timer and expires no message, and after a step back time waits.
//! Only a difference that lasts is taken for a correction, and the steady clock is then set again.

use std::time::{Duration, Instant};

use apogee_storage::Timestamp;

/// How long the two clocks must disagree before the system clock is believed.
const STEP_PROBATION: Duration = Duration::from_mins(10);
const STEP_MIN_MS: u64 = 5;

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
}

pub fn later(time: Timestamp, duration: Duration) -> Timestamp {
    Timestamp(time.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
}

#[derive(Debug)]
pub struct Clock {
    anchor: Now,
    latest: Timestamp,
    disagreeing_since: Option<Instant>,
}

impl Clock {
    /// `logged` is the latest time in the log, which the clock will not go back from.
    pub fn new(system: Now, logged: Timestamp) -> Self {
        Self { anchor: system, latest: logged, disagreeing_since: None }
    }

    pub fn read(&mut self, system: Now) -> Now {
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
        let mut clock = Clock::new(start, Timestamp(0));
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
    fn time_waits_after_a_step_back() {
        let seen = readings([
            (500, 10 * HOUR_MS + 500),
            (1000, 10 * HOUR_MS - 2000),
            (4000, 10 * HOUR_MS + 1000),
        ]);
        assert_eq!(seen, [10 * HOUR_MS + 500, 10 * HOUR_MS + 500, 10 * HOUR_MS + 1000]);
    }
}
