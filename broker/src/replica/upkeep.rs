//! What a replica sees to now and then: the floor of the log, learners, and a leader's own disk.

use std::{sync::atomic::Ordering, time::Duration};

use apogee_storage::Room;
use openraft::{ChangeMembers, LogIdOptionExt as _, RaftMetrics};
use tokio::time::{Instant, sleep};

use super::{
    Replica,
    leading::Task,
    members::matched_entries,
    types::{Raft, Types},
};

const INTERVAL: Duration = Duration::from_millis(250);
/// The log is kept whole for a member that lacks up to this many segments, or a quarter of the log
/// if that is more. Beyond that, a snapshot costs it at most four times as much.
const HELD_SEGMENTS_MIN: u64 = 4;
/// A leader whose disk takes no sends for this long, while a follower's does, hands over.
const STALL_MAX: Duration = Duration::from_secs(2);

impl Replica {
    pub(super) async fn keep_up(&self, raft: &Raft) -> Result<(), String> {
        let mut stalled: Option<(u64, Instant)> = None;
        loop {
            sleep(INTERVAL).await;
            self.stage.try_checkpoint();
            let metrics = Self::metrics(raft);
            if metrics.state.is_leader() {
                self.raise_floor(&metrics);
                self.promote_learner(&metrics).await;
                self.yield_if_stalled(raft, &metrics, &mut stalled).await;
            }
            self.purge(raft, &metrics).await.map_err(|fatal| fatal.to_string())?;
        }
    }

    fn raise_floor(&self, metrics: &RaftMetrics<Types>) {
        let store = self.log.store();
        let floor = self.network.floor.load(Ordering::Relaxed).max(metrics.purged.next_index());
        let least_bytes = self.stage.source.options.segment_bytes * HELD_SEGMENTS_MIN;
        let held_bytes_max = least_bytes.max(store.usage().log_bytes / 4);
        let is_pressed = is_pressed(store.room());
        let needs = metrics.membership_config.nodes().filter_map(|(&voter, _)| {
            // Of a member that this leader has never heard, the last one knew this much.
            let needed = matched_entries(metrics, voter).max(floor);
            let is_worth_it = !is_pressed && store.bytes_from(needed) <= held_bytes_max;
            (is_worth_it || self.answers(metrics, voter)).then_some(needed)
        });
        if let Some(needed) = needs.min().filter(|_| !self.transfers.is_offering()) {
            self.network.floor.fetch_max(needed, Ordering::Relaxed);
        }
    }

    /// Raft lets go only of what a snapshot covers, so that is noted first.
    async fn purge(
        &self,
        raft: &Raft,
        metrics: &RaftMetrics<Types>,
    ) -> Result<(), openraft::errors::Fatal<Types>> {
        let floor =
            self.network.floor.load(Ordering::Relaxed).min(metrics.last_applied.next_index());
        if floor <= metrics.purged.next_index() || self.transfers.is_offering() {
            return Ok(());
        }
        if metrics.snapshot.next_index() < floor {
            raft.trigger().snapshot().await?;
        }
        match floor.min(metrics.snapshot.next_index()).checked_sub(1) {
            Some(last) => raft.trigger().purge_log(last).await,
            None => Ok(()),
        }
    }

    async fn promote_learner(&self, metrics: &RaftMetrics<Types>) {
        let members = metrics.membership_config.membership();
        // A leader that fell between the two steps of a change leaves its successor the second.
        if members.get_joint_config().len() > 1 {
            _ = self.order(Task::Change(ChangeMembers::AddVoterIds([].into()))).await;
            return;
        }
        for learner in
            members.non_write_voter_ids().filter(|&learner| self.answers(metrics, learner))
        {
            if self.close_behind(Some(learner)).await.is_some() {
                tracing::info!(
                    "{} has caught up, and gets its vote",
                    members.get_node(&learner).expect("it is listed")
                );
                _ = self.order(Task::Change(ChangeMembers::AddVoterIds([learner].into()))).await;
                return;
            }
        }
    }

    async fn yield_if_stalled(
        &self,
        raft: &Raft,
        metrics: &RaftMetrics<Types>,
        stalled: &mut Option<(u64, Instant)>,
    ) {
        let synced = self.log.progress().borrow().synced_entries;
        let mut voters = metrics.membership_config.voter_ids();
        let is_behind = voters.any(|voter| matched_entries(metrics, voter) > synced);
        // A full disk still takes acks, and so moves on, while every send is refused.
        let is_full = self.stage.nodes.borrow().disk().full;
        let goes_on = |&(at, _): &(u64, Instant)| is_full || at == synced;
        *stalled = (is_behind || is_full)
            .then(|| stalled.filter(goes_on).unwrap_or((synced, Instant::now())));
        if stalled.take_if(|(_, since)| since.elapsed() >= STALL_MAX).is_some()
            && let Some(successor) = self.successor(metrics, |_, it| it.problem.is_empty()).await
        {
            tracing::warn!(
                "this node's disk is full or takes no writes, so it hands over the lead"
            );
            // A tenure begins with a write, so there may be none to end.
            if self.orders.lock().is_some() {
                _ = self.hand_over_to(successor).await;
            } else {
                _ = raft.trigger().transfer_leader(successor).await;
            }
        }
    }
}

/// Whether room is so scarce that no log is kept for a member that is down.
///
/// A busy broker is short of room again and again, as that is what deletes its finished messages.
/// Letting go then would cost each restart a snapshot, for which such a disk has no room.
fn is_pressed(room: Room) -> bool {
    room.shortfall_bytes() > room.spare_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_kept_for_an_absent_member_on_a_short_disk_but_not_on_one_that_is_nearly_full() {
        let room =
            |free_bytes| Room { free_bytes, stored_bytes: 800 - free_bytes, reserve_bytes: 20 };
        assert!(room(110).shortfall_bytes() > 0 && !is_pressed(room(110)));
        assert!(is_pressed(room(60)) && is_pressed(room(0)));
    }
}
