//! Messages in the application's hands. Each is answered exactly once, if only by being dropped.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use super::{driver::Shared, state::Reply};
use crate::{Error, Received, Result, options::to_ms, proto::Outcome};

/// The duty to answer one hold.
pub(super) struct Ticket {
    shared: Arc<Shared>,
    /// `None` once it is answered.
    hold: Option<u64>,
}

impl Ticket {
    pub fn new(shared: &Arc<Shared>, hold: u64) -> Self {
        Self { shared: shared.clone(), hold: Some(hold) }
    }

    pub fn answer(&mut self, reply: impl Into<Reply>) -> Result<()> {
        let Some(hold) = self.hold.take() else { return Ok(()) };
        self.shared.update(|state| state.answer(hold, reply.into(), None))
    }

    async fn ack_confirmed(mut self) -> Result<()> {
        let Some(hold) = self.hold.take() else { return Ok(()) };
        let mut confirmations = Vec::new();
        let ack = Outcome::Ack.into();
        self.shared.update(|state| state.answer(hold, ack, Some(&mut confirmations)))?;
        let confirmed = async {
            for confirmation in confirmations {
                confirmation.await.map_err(|_| Error::Closed)??;
            }
            Ok(())
        };
        self.shared.in_time(confirmed).await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        _ = self.answer(Outcome::Nack);
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Ticket").field(&self.hold).finish()
    }
}

/// A message that awaits its answer. Dropping it unanswered is a [`nack`](Self::nack).
#[derive(Debug)]
#[must_use = "a delivery that is dropped unanswered is nacked"]
pub struct Delivery {
    pub(super) message: Received,
    pub(super) ticket: Ticket,
}

/// Messages that are answered together. Dropping them unanswered is a [`nack`](Self::nack).
///
/// The batch may hold several messages of one key, oldest first. If it fails, the first of each key
/// counts the attempt, and the others come again after it.
#[derive(Debug)]
#[must_use = "a batch that is dropped unanswered is nacked"]
pub struct DeliveryBatch {
    pub(super) messages: Vec<Received>,
    pub(super) ticket: Ticket,
}

macro_rules! answers {
    ($delivery:ty) => {
        impl $delivery {
            /// Says that the work is done, without waiting for the broker. It fails only if the
            /// subscription has ended; [`Subscription::flush`](crate::Subscription::flush) reports
            /// an ack that came too late.
            pub async fn ack(mut self) -> Result<()> {
                self.ticket.answer(Outcome::Ack)
            }

            /// Acks, and succeeds only once the broker has made that durable.
            pub async fn ack_confirmed(self) -> Result<()> {
                self.ticket.ack_confirmed().await
            }

            /// Counts a failed attempt. A retry follows the group's back-off, and a dead letter
            /// follows its last attempt.
            pub async fn nack(mut self) -> Result<()> {
                self.ticket.answer(Outcome::Nack)
            }

            /// Nacks with a wait of your own in place of the group's back-off.
            pub async fn nack_after(mut self, delay: Duration) -> Result<()> {
                self.ticket.answer(Reply { outcome: Outcome::Nack, delay_ms: Some(to_ms(delay)) })
            }

            /// Gives up at once, making a dead letter.
            pub async fn reject(mut self) -> Result<()> {
                self.ticket.answer(Outcome::Reject)
            }

            /// Hands back what was not tried. That counts no attempt.
            pub async fn release(mut self) -> Result<()> {
                self.ticket.answer(Outcome::Release)
            }
        }
    };
}

answers!(Delivery);
answers!(DeliveryBatch);

impl Deref for Delivery {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.message
    }
}

impl Deref for DeliveryBatch {
    type Target = [Received];

    fn deref(&self) -> &[Received] {
        &self.messages
    }
}

impl<'a> IntoIterator for &'a DeliveryBatch {
    type Item = &'a Received;
    type IntoIter = std::slice::Iter<'a, Received>;

    fn into_iter(self) -> Self::IntoIter {
        self.messages.iter()
    }
}
