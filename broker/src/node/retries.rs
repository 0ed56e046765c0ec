//! Takes back messages from groups that read by offsets. See [`crate::engine::pulling::retry`].

use apogee_proto::v1;
use apogee_storage::Timestamp;
use bytes::Bytes;

use super::Node;
use crate::engine::{
    Error, GroupId, Result,
    excerpt::Single,
    intake::{self, Terms},
    ledger::SubscriptionName,
    limits::RETRY_PREFIX,
    pulling::retry::{Fate, SendBack, Wish},
    record::GroupSpec,
};

impl Node {
    /// Stores the next copy of a message that was found by its number, and answers once that is durable.
    /// The copy gets the property `mark`, unless it has one of that name.
    pub async fn send_back(
        &self,
        (topic, run): (String, v1::Run),
        request: &SendBack,
        mark: (String, String),
    ) -> Result<()> {
        let mut stored = Single::of(&run).stored(&topic);
        stored.message.get_or_insert_default().properties.entry(mark.0).or_insert(mark.1);
        self.store_copy(stored, request).await.map(drop)
    }

    /// Whether a client's own copy for its `nth` retry is a dead letter. That of an ordered consumer
    /// always is, as it retries in place and sends a message only to give it up.
    pub fn is_last_copy(&self, request: &SendBack, nth: u32) -> bool {
        let now = self.log.now().instant;
        let pulling = self.pulling.lock();
        self.log.peek(|ledger| match ledger.find_group(&request.group) {
            Some(group) => {
                request.is_spent(group, nth)
                    || pulling.locks.any_held(ledger, GroupId(group.id), now)
            }
            None => request.is_spent(&GroupSpec::default(), nth),
        })
    }

    /// Stores a client's own copy, a batch of one, as a dead letter.
    pub async fn bury_copy(&self, batch: Bytes, request: &SendBack) -> Result<v1::Placement> {
        let terms = Terms {
            settings: &self.settings,
            now: self.time(),
            order_queues: 1,
            queue: Some(0),
            independent: false,
            transactional: false,
        };
        intake::check(batch.clone(), terms)?;
        let run = v1::Run { batch, stored_at_ms: terms.now.0, ..Default::default() };
        let mut stored = Single::of(&run).stored(&format!("{RETRY_PREFIX}{}", request.group));
        let message = stored.message.get_or_insert_default();
        // The client has counted this failure already.
        message.retries = message.retries.saturating_sub(1);
        stored.id = message.id.clone();
        self.store_copy(stored, &SendBack { wish: Wish::Reject, ..request.clone() }).await
    }

    async fn store_copy(
        &self,
        stored: v1::StoredMessage,
        request: &SendBack,
    ) -> Result<v1::Placement> {
        let group = self.log.sequence(|sequencer| sequencer.ensure_group(&request.group).cloned());
        let name = SubscriptionName { group: &request.group, topic: &stored.topic, member: "" };
        let failing = self.log.peek(|ledger| Some(ledger.find_subscription(name)?.id));
        let fate = request.fate(stored, &group?.split().0, &self.settings);
        let (runs, delay_ms) = match &fate {
            Fate::Retry { runs, delay_ms } => (runs, Some(*delay_ms)),
            Fate::Dead { runs } => (runs, None),
        };
        let bytes = runs.iter().map(|run| run.bytes.len()).sum();
        self.log.check_room_for_copies(bytes)?;
        let mut permit = Some(self.log.admit(bytes).await?);
        let pending = self.log.sequence_with(&mut permit, |sequencer| {
            let topic = sequencer.send_back(&request.group, fate)?;
            if let Some(delay_ms) = delay_ms {
                self.timers.expect(topic, Timestamp(sequencer.time().0 + delay_ms));
            }
            let ledger = sequencer.ledger();
            let end = ledger.topic(topic).map(|topic| topic.bounds(Default::default()).end);
            let offset = end.filter(|_| delay_ms.is_none()).map(|end| end - 1);
            Ok::<_, Error>(v1::Placement {
                queue: 0,
                offset,
                number: ledger.last_number(),
                count: 1,
            })
        });
        let placement = self.confirm(pending?).await?;
        failing.inspect(|&id| self.log.meters.tally(id).failed.add(1));
        Ok(placement)
    }
}
