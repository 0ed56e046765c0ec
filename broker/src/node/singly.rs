//! Consumers that make a call for everything: each receive, and each answer to a single message.

use std::{sync::Arc, time::Duration};

use apogee_proto::v1::{self, Outcome};
use parking_lot::Mutex;

use super::{Node, Pending, dispatch::Dispatch};
use crate::engine::{
    Dispatcher, Error, Generation, GroupId, Result,
    attendance::{self, Attendance, Attended},
    clock::Now,
    dispatcher::{LeaseId, Packing, Tenure, Ticket},
    ledger::SubscriptionName,
    limits,
};

/// A client whose leases last as long as it shows signs of life. Lock it before any dispatcher.
#[derive(Debug, Default)]
pub struct Attendee(Mutex<Attendance>);

/// What a consumer makes of one message.
#[derive(Clone, Copy, Debug)]
pub enum Settlement {
    Ack,
    /// An ack whose consumer works on without waiting for it.
    UnhurriedAck,
    /// Retry after this long, or else after the group's back-off.
    Nack(Option<Duration>),
    /// Keep it for this long from now.
    Extend(Duration),
    /// Dead-letter it. The later messages of its key stay with the consumer.
    Bury,
}

impl Node {
    /// Checks that no operator has closed the group or the topic to its readers.
    pub fn check_consumable(&self, group: &str, topic: &str) -> Result<()> {
        let ledger = self.log.ledger();
        ledger.topic_named(topic)?.check_readable()?;
        ledger.find_group(group).map_or(Ok(()), |group| group.check_open(false))
    }

    /// As [`Self::receive`], with leases that last as long as `attendee`. If it repeats a `call`,
    /// it never got the first answer, whose messages are handed back first.
    pub async fn receive_attended(
        &self,
        mut join: v1::Join,
        address: String,
        wait_ms: u64,
        packing: Packing,
        attendee: &Attendee,
        call: Option<u64>,
    ) -> Result<(Generation, Vec<v1::Delivery>)> {
        self.hear(attendee);
        let unseen = call.map(|call| attendee.0.lock().take_unseen(call));
        self.release(unseen.into_iter().flatten());
        join.lease_ms = attendance::LEASE.as_millis() as u64;
        let (generation, deliveries) =
            self.receive_packed(&join, address, wait_ms, packing).await?;
        let (mut attendance, since) = (attendee.0.lock(), self.log.now().instant);
        for delivery in &deliveries {
            attendance.add(Attended { generation, lease: LeaseId(delivery.lease), call, since });
        }
        Ok((generation, deliveries))
    }

    /// Notes a sign of life.
    pub fn hear(&self, attendee: &Attendee) {
        let now = self.log.now().instant;
        attendee.0.lock().hear(now, |lease, duration| self.renew_attended(lease, duration));
    }

    /// Notes that one of its connections has broken.
    pub fn doubt(&self, attendee: &Attendee) {
        attendee.0.lock().doubt(|lease, duration| self.renew_attended(lease, duration));
    }

    /// Notes that `client` has shut down. Its messages go to others at once, and it no longer
    /// stands in the way of a new filter for `group`.
    pub fn dismiss(&self, attendee: &Attendee, client: &str, group: &str) {
        let leases = attendee.0.lock().take_all();
        self.release(leases);
        let running = self.dispatches_of(group).into_iter();
        running.for_each(|dispatch| dispatch.forget_caller(|caller| caller.client == client));
    }

    /// Applies `settlement` if the ticket's own delivery still holds its message, and returns what
    /// had become of that delivery. Only an ack also counts after a restart.
    pub async fn settle_one(
        &self,
        name: SubscriptionName<'_>,
        generation: Generation,
        ticket: Ticket,
        settlement: Settlement,
    ) -> Result<Pending<Tenure>> {
        let dispatch = self.dispatches.lock().open(&self.log, generation)?;
        if (dispatch.name().group, dispatch.name().topic) != (name.group, name.topic) {
            return Err(Error::UnknownReceipt);
        }
        if !dispatch.with(|dispatcher, _| dispatcher.holds(ticket))? {
            Box::pin(dispatch.catch_up()).await?;
            Box::pin(dispatch.prepare_for(&[answer(ticket, Outcome::Ack, None)])).await?;
        }
        let settle = |dispatcher: &mut Dispatcher, now| {
            let tenure = dispatcher.tenure(ticket)?;
            let mut burial = None;
            match (tenure, settlement) {
                (
                    Tenure::Held | Tenure::Interrupted,
                    Settlement::Ack | Settlement::UnhurriedAck,
                ) => apply(dispatcher, answer(ticket, Outcome::Ack, None), now)?,
                (Tenure::Held, Settlement::Nack(delay)) => {
                    apply(dispatcher, answer(ticket, Outcome::Nack, delay), now)?
                }
                (Tenure::Held, Settlement::Extend(duration)) => {
                    limits::check_lease(duration.as_millis() as u64)?;
                    dispatcher.extend_one(ticket, duration, now)
                }
                (Tenure::Held, Settlement::Bury) => burial = Some(dispatcher.condemn(ticket)),
                _ => {}
            }
            Ok::<_, Error>((tenure, burial))
        };
        let settled = match settlement {
            Settlement::UnhurriedAck => dispatch.with_gathered(settle).await,
            _ => dispatch.with_logged(settle),
        };
        let (outcome, pending) = settled?.split();
        let (tenure, burial) = outcome?;
        if let Some(burial) = burial {
            Box::pin(dispatch.bury(burial)).await?;
        }
        Ok(pending.map(|()| tenure))
    }

    /// The dispatchers that are running for a group.
    pub(super) fn dispatches_of(&self, group: &str) -> Vec<Arc<Dispatch>> {
        let generations: Vec<_> = self.look(|ledger| {
            let id = ledger.find_group(group).map(|group| GroupId(group.id));
            let subscriptions = id.into_iter().flat_map(|id| ledger.subscriptions_of(id));
            subscriptions.map(|subscription| subscription.generation()).collect()
        });
        generations.into_iter().filter_map(|own| self.dispatches.get(own)).collect()
    }

    /// False if the lease has ended.
    fn renew_attended(&self, attended: Attended, duration: Duration) -> bool {
        let renew =
            |dispatcher: &mut Dispatcher, now| dispatcher.renew(attended.lease, duration, now);
        let dispatch = self.dispatches.get(attended.generation);
        dispatch.is_some_and(|dispatch| dispatch.with(renew).flatten().is_ok())
    }

    fn release(&self, leases: impl IntoIterator<Item = Attended>) {
        for Attended { generation, lease, .. } in leases {
            if let Some(dispatch) = self.dispatches.get(generation) {
                // A dispatcher that has closed has no leases to end.
                let _ = dispatch.with(|dispatcher, now| dispatcher.release(lease, now));
            }
        }
    }
}

fn answer(
    Ticket { lease, queue, offset, .. }: Ticket,
    outcome: Outcome,
    delay: Option<Duration>,
) -> v1::Answer {
    v1::Answer {
        lease: lease.0,
        queue: queue.0,
        offset,
        count: 1,
        outcome: outcome.into(),
        delay_ms: delay.map(|delay| delay.as_millis() as u64),
    }
}

fn apply(dispatcher: &mut Dispatcher, answer: v1::Answer, now: Now) -> Result<()> {
    dispatcher.answer(&[answer], now).pop().map_or(Ok(()), |(_, error)| Err(error))
}
