//! Queue locks, with which members that read by offsets keep a queue to one of them.
//!
//! A client trusts its lock for a while without asking, even with its connection down. So a lock
//! outlives both the connection and the broker: its holder is logged, and only renewals are not.

use std::time::{Duration, Instant};

use apogee_storage::QueueId;

use super::{
    GroupId, Ledger, Result, Sequencer, SubscriptionId,
    ledger::{Subscription, SubscriptionName},
};

const LEASE: Duration = Duration::from_mins(1);
/// How long clients trust a lock, and so how long one from before a restart is honoured.
const RESTART_GRACE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct QueueLocks {
    started: Instant,
    /// When each lock ends that was granted since the start.
    ends: foldhash::HashMap<(SubscriptionId, QueueId), Instant>,
}

impl QueueLocks {
    pub fn new(now: Instant) -> Self {
        Self { started: now, ends: Default::default() }
    }

    /// Grants or renews a lock, unless another client holds it.
    pub fn lock(
        &mut self,
        sequencer: &mut Sequencer,
        name: SubscriptionName<'_>,
        queue: u32,
        client: &str,
        now: Instant,
    ) -> Result<bool> {
        let queue = sequencer.ledger().topic_named(name.topic)?.check_queue(queue)?;
        sequencer.follow(name, None, [])?;
        let subscription = sequencer.ledger().find_subscription(name).expect("it was just made");
        let id = subscription.id;
        if subscription.holders.get(&queue).is_none_or(|holder| holder != client) {
            if self.is_held(subscription, queue, now) {
                return Ok(false);
            }
            sequencer.hand_queue(id, queue, client);
        }
        self.ends.insert((id, queue), now + LEASE);
        Ok(true)
    }

    /// Frees a lock. False if `client` does not hold it.
    pub fn unlock(
        &mut self,
        sequencer: &mut Sequencer,
        name: SubscriptionName<'_>,
        queue: u32,
        client: &str,
    ) -> bool {
        let queue = QueueId(queue);
        let holds = |own: &&Subscription| own.holders.get(&queue).is_some_and(|own| own == client);
        let Some(id) = sequencer.ledger().find_subscription(name).filter(holds).map(|own| own.id)
        else {
            return false;
        };
        sequencer.hand_queue(id, queue, "");
        self.ends.remove(&(id, queue));
        true
    }

    /// Whether a group holds any lock, which marks it as one that consumes in order.
    pub fn any_held(&self, ledger: &Ledger, group: GroupId, now: Instant) -> bool {
        ledger.subscriptions_of(group).any(|subscription| {
            subscription.holders.keys().any(|&queue| self.is_held(subscription, queue, now))
        })
    }

    /// Forgets the locks that have run out.
    pub fn handle_tick(&mut self, now: Instant) {
        self.ends.retain(|_, end| now < *end);
    }

    fn is_held(&self, subscription: &Subscription, queue: QueueId, now: Instant) -> bool {
        let end = self.ends.get(&(subscription.id, queue)).copied();
        subscription.holders.contains_key(&queue)
            && now < end.unwrap_or(self.started + RESTART_GRACE)
    }
}
