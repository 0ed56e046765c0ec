//! The broker's answer to a request, shared by everyone who has a message in it.

use std::{
    borrow::Cow,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker, ready},
};

use apogee_proto::batch;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::{Error, Result, proto, received};

/// Where the broker put a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sent {
    /// Its queue.
    pub queue: u32,
    /// Its place in the queue. A delayed message gets one only when it falls due.
    pub offset: Option<u64>,
    /// Identifies it across the whole broker.
    pub number: u64,
    own_id: String,
}

impl Sent {
    /// The id that consumers see: the message's own, or else its number in decimal.
    pub fn id(&self) -> Cow<'_, str> {
        apogee_proto::message_id(&self.own_id, self.number)
    }

    fn new(placement: &proto::Placement, nth: u32, own_id: String) -> Self {
        let offset = placement.offset.map(|first| first + u64::from(nth));
        Self { queue: placement.queue, offset, number: placement.number + u64::from(nth), own_id }
    }
}

/// Where the broker put the messages of a batch.
#[derive(Clone, Debug)]
pub struct SentBatch {
    placements: Vec<proto::Placement>,
    encoded: Bytes,
}

impl SentBatch {
    /// The number of messages.
    pub fn len(&self) -> usize {
        self.placements.iter().map(|placement| placement.count as usize).sum()
    }

    /// Whether the batch was empty.
    pub fn is_empty(&self) -> bool {
        self.placements.is_empty()
    }

    /// Each message's place, in the order of the batch.
    pub fn iter(&self) -> impl Iterator<Item = Sent> {
        let places = self.placements.iter().flat_map(|at| (0..at.count).map(move |nth| (at, nth)));
        places.zip(batch::frames(&self.encoded).flatten()).map(|((placement, nth), frame)| {
            let own_id = String::from_utf8_lossy(received::field(frame.message, received::ID));
            Sent::new(placement, nth, own_id.into_owned())
        })
    }
}

/// A `SendResponse` that is known to cover its request, indexed for finding one message.
#[derive(Debug, Default)]
pub(super) struct Stored {
    response: proto::SendResponse,
    /// How many messages were stored before each placement.
    starts: Vec<u32>,
}

impl Stored {
    pub fn new(mut response: proto::SendResponse, count: u32) -> Result<Self> {
        response.refusals.sort_unstable_by_key(|refusal| refusal.index);
        response.refusals.dedup_by_key(|refusal| refusal.index);
        response.refusals.retain(|refusal| refusal.index < count);
        let mut starts = Vec::with_capacity(response.placements.len());
        let mut placed = 0u32;
        for placement in &response.placements {
            starts.push(placed);
            placed = placed.saturating_add(placement.count);
        }
        if placed != count - response.refusals.len() as u32 {
            return Err(Error::Protocol(format!("{placed} places for {count} messages")));
        }
        Ok(Self { response, starts })
    }

    /// How many messages before `index` were stored, unless that one was refused.
    pub fn rank(&self, index: u32) -> Result<u32> {
        let refusals = &self.response.refusals;
        match refusals.binary_search_by_key(&index, |refusal| refusal.index) {
            Ok(at) => Err(refusals[at].error.clone().unwrap_or_default().into()),
            Err(refused_before) => Ok(index - refused_before as u32),
        }
    }

    fn sent(&self, index: u32, own_id: String) -> Result<Sent> {
        let rank = self.rank(index)?;
        let at = self.starts.partition_point(|&start| start <= rank) - 1;
        Ok(Sent::new(&self.response.placements[at], rank - self.starts[at], own_id))
    }
}

/// Set once, when a request is answered or given up.
#[derive(Debug, Default)]
pub(super) struct Completion {
    outcome: OnceLock<Result<Stored>>,
    wakers: Mutex<Vec<Waker>>,
}

impl Completion {
    pub fn complete(&self, outcome: Result<Stored>) {
        _ = self.outcome.set(outcome);
        let wakers = std::mem::take(&mut *self.wakers.lock());
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// One waiter's interest in a [`Completion`].
#[derive(Debug)]
pub(super) struct Watch {
    completion: Arc<Completion>,
    waker_slot: Option<usize>,
}

impl Watch {
    pub fn new(completion: Arc<Completion>) -> Self {
        Self { completion, waker_slot: None }
    }

    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<&Stored>> {
        let Completion { outcome, wakers } = &*self.completion;
        if outcome.get().is_none() {
            let mut wakers = wakers.lock();
            // Checked again under the lock, which `complete` takes after it sets the outcome.
            if outcome.get().is_none() {
                match self.waker_slot {
                    Some(slot) => wakers[slot].clone_from(context.waker()),
                    None => {
                        self.waker_slot = Some(wakers.len());
                        wakers.push(context.waker().clone());
                    }
                }
            }
        }
        outcome.get().map_or(Poll::Pending, |set| Poll::Ready(set.as_ref().map_err(Error::clone)))
    }
}

/// A message that is on its way. Await it for the broker's answer; it is sent either way.
#[derive(Debug)]
#[must_use = "await it to learn whether the message was stored, or use send_one_way"]
pub struct Pending {
    pub(super) watch: Watch,
    pub(super) index: u32,
    pub(super) own_id: String,
}

impl Future for Pending {
    type Output = Result<Sent>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let stored = ready!(this.watch.poll(context))?;
        Poll::Ready(stored.sent(this.index, std::mem::take(&mut this.own_id)))
    }
}

/// A batch that is on its way. Await it for the broker's answer; it is sent either way.
#[derive(Debug)]
#[must_use = "await it to learn whether the batch was stored"]
pub struct PendingBatch {
    pub(super) watch: Watch,
    pub(super) encoded: Bytes,
}

impl Future for PendingBatch {
    type Output = Result<SentBatch>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let placements = ready!(this.watch.poll(context))?.response.placements.clone();
        Poll::Ready(Ok(SentBatch { placements, encoded: std::mem::take(&mut this.encoded) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorCode;

    fn response() -> proto::SendResponse {
        let error = Some(proto::Error::new(ErrorCode::TooLarge, "too large"));
        proto::SendResponse {
            placements: vec![
                proto::Placement { queue: 1, offset: Some(10), number: 100, count: 2 },
                proto::Placement { queue: 0, offset: None, number: 200, count: 1 },
            ],
            refusals: vec![proto::Refusal { index: 1, error }],
        }
    }

    #[test]
    fn places_pass_over_refused_messages() {
        let stored = Stored::new(response(), 4).unwrap();
        let found = [0, 1, 2, 3].map(|index| {
            let sent = stored.sent(index, String::new()).map_err(|error| error.code())?;
            Ok((sent.queue, sent.offset, sent.number))
        });
        let refused = Err(Some(ErrorCode::TooLarge));
        assert_eq!(
            found,
            [Ok((1, Some(10), 100)), refused, Ok((1, Some(11), 101)), Ok((0, None, 200))]
        );
    }

    #[test]
    fn an_answer_that_leaves_out_a_message_confirms_none() {
        assert!(Stored::new(response(), 5).unwrap_err().is_outcome_unknown());
    }
}
