//! Keeps a push consumer's cache from filling.
//!
//! These SDKs poll until they hold 1,024 messages, and then rest for a whole second however soon
//! they run dry. Holding a poll until there is room keeps their handlers busy. The count is only an
//! estimate, so it never holds a poll longer than that rest would have lasted.

use std::time::Duration;

use tokio::sync::watch;

/// Leaves room for the polls that are out, as the cache is divided among them.
const HELD_MAX: usize = 512;
const PATIENCE: Duration = Duration::from_secs(1);

/// How many messages a client has been sent and has not answered.
#[derive(Debug, Default)]
pub struct Pacing(watch::Sender<usize>);

impl Pacing {
    /// Waits for room, for at most `wait`. Returns how much of that is left.
    pub async fn room(&self, wait: Duration) -> Duration {
        let (began, mut held) = (tokio::time::Instant::now(), self.0.subscribe());
        let has_room = held.wait_for(|&held| held < HELD_MAX);
        if tokio::time::timeout(wait.min(PATIENCE), has_room).await.is_err() {
            self.0.send_replace(0);
        }
        wait.saturating_sub(began.elapsed())
    }

    pub fn sent(&self, messages: usize) {
        self.0.send_if_modified(|held| {
            *held += messages;
            false
        });
    }

    pub fn answered(&self) {
        self.0.send_if_modified(|held| {
            *held = held.saturating_sub(1);
            *held == HELD_MAX - 1
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    const POLL: Duration = Duration::from_secs(20);

    #[tokio::test]
    async fn a_poll_waits_until_an_answer_makes_room() {
        let pacing = Pacing::default();
        pacing.sent(HELD_MAX + 1);
        let mut room = std::pin::pin!(pacing.room(POLL));
        pacing.answered();
        assert!((&mut room).now_or_never().is_none());
        pacing.answered();
        assert!(room.now_or_never().is_some());
    }

    #[tokio::test]
    async fn answers_that_never_come_hold_up_one_poll_only() {
        let pacing = Pacing::default();
        pacing.sent(2 * HELD_MAX);
        assert_eq!(pacing.room(Duration::from_millis(1)).await, Duration::ZERO);
        assert!(pacing.room(POLL).now_or_never().is_some());
    }
}
