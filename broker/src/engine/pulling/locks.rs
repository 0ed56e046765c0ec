//! Queue locks, with which members that read by offsets keep a queue to one of them.
//!
//! A client trusts its lock for a while without asking, even with its connection down. So a lock
//! outlives both the connection and the broker: its holder is logged, and only renewals are not.
//! Once its connection is gone it lasts no longer than that trust, so that others can take over.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use apogee_storage::QueueId;

use super::roster::Link;
use crate::engine::{
    GroupId, Ledger, Result, Sequencer, SubscriptionId,
    ledger::{Subscription, SubscriptionName},
};

const LEASE: Duration = Duration::from_mins(1);
/// Clients trust a lock for 30 s from the reply that grants it, which they await for 1 s.
const TRUST: Duration = Duration::from_secs(32);

#[derive(Debug)]
pub struct QueueLocks {
    started: Instant,
    /// The locks that were granted or renewed since the start.
    grants: foldhash::HashMap<(SubscriptionId, QueueId), Grant>,
}

#[derive(Debug)]
struct Grant {
    renewed: Instant,
    /// The connection that renewed it, while that is open.
    link: Option<Link>,
}

impl Grant {
    fn end(&self) -> Instant {
        self.renewed + if self.link.is_some() { LEASE } else { TRUST }
    }
}

impl QueueLocks {
    pub fn new(now: Instant) -> Self {
        Self { started: now, grants: Default::default() }
    }

    /// Grants or renews a lock, unless another client holds it.
    pub fn lock(
        &mut self,
        sequencer: &mut Sequencer,
        name: SubscriptionName<'_>,
        queue: u32,
        client: &str,
        link: Link,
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
        self.grants.insert((id, queue), Grant { renewed: now, link: Some(link) });
        Ok(true)
    }

    /// Frees a lock. False if `client` does not hold it, or if its twin on another open link does.
    pub fn unlock(
        &mut self,
        sequencer: &mut Sequencer,
        name: SubscriptionName<'_>,
        queue: u32,
        client: &str,
        link: Link,
    ) -> bool {
        let queue = QueueId(queue);
        let holds = |own: &&Subscription| own.holders.get(&queue).is_some_and(|own| own == client);
        let Some(id) = sequencer.ledger().find_subscription(name).filter(holds).map(|own| own.id)
        else {
            return false;
        };
        if self.grants.get(&(id, queue)).and_then(|grant| grant.link).is_some_and(|own| own != link)
        {
            return false;
        }
        sequencer.hand_queue(id, queue, "");
        self.grants.remove(&(id, queue));
        true
    }

    /// Whether a group holds any lock, which marks it as one that consumes in order.
    pub fn any_held(&self, ledger: &Ledger, group: GroupId, now: Instant) -> bool {
        ledger.subscriptions_of(group).any(|subscription| {
            subscription.holders.keys().any(|&queue| self.is_held(subscription, queue, now))
        })
    }

    pub fn handle_disconnect(&mut self, link: Link) {
        let own = self.grants.values_mut().filter(|grant| grant.link == Some(link));
        own.for_each(|grant| grant.link = None);
    }

    /// Forgets the locks that have run out, and returns their subscriptions.
    pub fn take_expired(&mut self, now: Instant) -> BTreeSet<SubscriptionId> {
        self.grants.extract_if(|_, grant| grant.end() <= now).map(|((id, _), _)| id).collect()
    }

    fn is_held(&self, subscription: &Subscription, queue: QueueId, now: Instant) -> bool {
        let end = self.grants.get(&(subscription.id, queue)).map(Grant::end);
        subscription.holders.contains_key(&queue) && now < end.unwrap_or(self.started + TRUST)
    }
}
