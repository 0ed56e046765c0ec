//! Leases that last as long as their client does, for clients that never renew one themselves.
//!
//! Each sign of life renews them. A broken connection shortens them, and the next sign of life
//! undoes that, so a client that was only cut off for a moment keeps its messages.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{Generation, dispatcher::LeaseId};

/// Twice the longest pause between the heartbeats of any known client.
pub const LEASE: Duration = Duration::from_secs(60);
/// What is left of a lease once a connection has broken. A live client calls again well within it.
const DOUBTED_LEASE: Duration = Duration::from_secs(15);
/// A handler that takes longer than this is taken for hung.
const AGE_MAX: Duration = Duration::from_hours(3);
const RENEWAL_PAUSE: Duration = Duration::from_secs(5);
/// A call is repeated before this many later ones have been answered.
const REPEATABLE_MAX: usize = 256;

/// The leases of one client, oldest first. Some may have ended since the last renewal.
#[derive(Debug, Default)]
pub struct Attendance {
    leases: VecDeque<Attended>,
    /// `None` while the client is in doubt.
    renewed_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attended {
    pub generation: Generation,
    pub lease: LeaseId,
    /// Names the call that took it. A client repeats the name if it never got the answer.
    pub call: Option<u64>,
    pub since: Instant,
}

impl Attendance {
    pub fn add(&mut self, lease: Attended) {
        self.leases.push_back(lease);
    }

    /// Takes the leases of an earlier answer to `call`, which the client never saw.
    pub fn take_unseen(&mut self, call: u64) -> Vec<Attended> {
        let recent = self.leases.len().saturating_sub(REPEATABLE_MAX)..self.leases.len();
        let places: Vec<_> =
            recent.rev().filter(|&place| self.leases[place].call == Some(call)).collect();
        places.into_iter().filter_map(|place| self.leases.remove(place)).collect()
    }

    pub fn take_all(&mut self) -> VecDeque<Attended> {
        std::mem::take(&mut self.leases)
    }

    /// Notes a sign of life. `renew` says whether the lease that it is given still exists.
    pub fn hear(&mut self, now: Instant, mut renew: impl FnMut(Attended, Duration) -> bool) {
        if self.renewed_at.is_none_or(|renewed| now >= renewed + RENEWAL_PAUSE) {
            self.renewed_at = Some(now);
            self.leases.retain(|&lease| now < lease.since + AGE_MAX && renew(lease, LEASE));
        }
    }

    /// Notes that a connection of the client has broken.
    pub fn doubt(&mut self, mut renew: impl FnMut(Attended, Duration) -> bool) {
        if self.renewed_at.take().is_some() {
            self.leases.retain(|&lease| renew(lease, DOUBTED_LEASE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attended(lease: u64, call: u64, since: Instant) -> Attended {
        Attended { generation: Generation(1), lease: LeaseId(lease), call: Some(call), since }
    }

    fn renewals(attendance: &mut Attendance, now: Instant) -> Vec<(u64, Duration)> {
        let mut renewed = Vec::new();
        attendance.hear(now, |attended, duration| {
            renewed.push((attended.lease.0, duration));
            true
        });
        renewed
    }

    #[test]
    fn a_lease_is_renewed_at_intervals_until_its_handler_counts_as_hung() {
        let (mut attendance, start) = (Attendance::default(), Instant::now());
        attendance.add(attended(7, 1, start));
        assert_eq!(renewals(&mut attendance, start), [(7, LEASE)]);
        assert_eq!(renewals(&mut attendance, start + RENEWAL_PAUSE / 2), []);
        assert_eq!(renewals(&mut attendance, start + AGE_MAX - LEASE), [(7, LEASE)]);
        assert_eq!(renewals(&mut attendance, start + AGE_MAX), []);
    }

    #[test]
    fn the_first_sign_of_life_after_a_doubt_restores_the_whole_lease() {
        let (mut attendance, start) = (Attendance::default(), Instant::now());
        attendance.add(attended(7, 1, start));
        renewals(&mut attendance, start);
        let mut shortened = Vec::new();
        for _ in 0..2 {
            attendance.doubt(|_, duration| {
                shortened.push(duration);
                true
            });
        }
        assert_eq!(shortened, [DOUBTED_LEASE]);
        assert_eq!(renewals(&mut attendance, start), [(7, LEASE)]);
    }

    #[test]
    fn a_repeated_call_takes_back_its_own_leases_and_no_others() {
        let (mut attendance, start) = (Attendance::default(), Instant::now());
        for (lease, call) in [(1, 10), (2, 20), (3, 10)] {
            attendance.add(attended(lease, call, start));
        }
        assert_eq!(attendance.take_unseen(10), [attended(3, 10, start), attended(1, 10, start)]);
        assert_eq!(attendance.take_all(), [attended(2, 20, start)]);
    }
}
