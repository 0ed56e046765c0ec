//! The broker as a whole: its totals, and whether it is fit for work.

use std::time::Duration;

use apogee_proto::v1;
use apogee_storage::{FlushMode, Timestamp};

use super::{Node, lag::Effort, meters::Meters};
use crate::engine::Result;

/// A broker is not ready while an entry takes longer than this to reach the disk.
const STALL: Duration = Duration::from_secs(5);
const OVERDUE_MS: u64 = 60_000;

/// Everything that a monitor asks for.
#[derive(Debug, Default)]
pub struct Survey {
    pub status: v1::BrokerStatus,
    /// False on a follower, which leaves topics and groups to the leader.
    pub leads: bool,
    pub topics: Vec<v1::Topic>,
    pub groups: Vec<v1::Group>,
}

impl Node {
    pub fn meters(&self) -> &Meters {
        &self.log.meters
    }

    pub fn status(&self) -> v1::BrokerStatus {
        let (now, disk) = (self.log.now().time, self.disk());
        let ledger = self.log.ledger();
        let long_ago = Timestamp(now.0.saturating_sub(OVERDUE_MS));
        let open = ledger.transactions().values();
        v1::BrokerStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            now_ms: now.0,
            uptime_ms: self.log.meters.started.elapsed().as_millis() as u64,
            sync_flush: self.flush == FlushMode::Sync,
            topics: ledger.topics().len() as u64,
            groups: ledger.groups().len() as u64,
            pending_timers: ledger.topics().map(|topic| topic.timers.pending).sum(),
            open_transactions: open.len() as u64,
            parked_transactions: open
                .clone()
                .filter(|own| own.is_parked(&self.settings, now))
                .count() as u64,
            overdue_transactions: open
                .filter(|own| own.wants_check(&self.settings, long_ago))
                .count() as u64,
            disk: Some(disk),
        }
    }

    /// A leader that refuses requests for a moment is no follower, and its figures still count.
    pub(super) fn follows(&self) -> bool {
        !matches!(self.leader_elsewhere(), Ok(None))
    }

    /// Waits for no write, as a monitor is needed most when the disk is stalled.
    pub async fn survey(&self) -> Result<Survey> {
        if self.follows() {
            return Ok(Survey { status: self.status(), ..Survey::default() });
        }
        let groups = self.show_groups(Effort::thorough()).await?;
        Ok(Survey { status: self.status(), leads: true, topics: self.show_topics().await, groups })
    }

    /// Says why requests should go elsewhere, if they should. It writes nothing of its own.
    pub async fn check_ready(&self) -> std::result::Result<(), String> {
        if self.leader_elsewhere().map_err(|error| error.to_string())?.is_some() {
            return Ok(());
        }
        let settled = async {
            tokio::select! {
                biased;
                error = self.stopping() => Err(error),
                settled = self.log.perform(|_| Ok(())) => settled,
            }
        };
        match tokio::time::timeout(STALL, settled).await {
            Ok(settled) => settled.map_err(|error| error.to_string()),
            Err(_) => Err(format!("a write has waited over {} s for the disk", STALL.as_secs())),
        }
    }
}
