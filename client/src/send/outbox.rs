//! Every request that the broker has not answered, oldest first.
//!
//! Invariant: the first `written` requests are on the current stream, whose replies come in the
//! same order. A request is open to more messages until it is sealed, and from then on its bytes
//! and sequence number never change, which is what lets the broker store a repeat only once.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use apogee_proto::batch;
use bytes::Bytes;
use tokio::time::Instant;

use super::receipt::{Completion, Stored};
use crate::{Error, ErrorCode, Result, proto};

/// As many as the broker remembers of one producer.
const MAX_REQUESTS: usize = 1024;
const MAX_BUFFERED_BYTES: usize = 32 << 20;
/// An automatic batch takes at most half of the unconfirmed bytes, within these bounds. With two or
/// more under way, one is on the network while another is synced.
const AUTOMATIC_BATCH_BYTES: Range<usize> = 56 << 10..1 << 20;
/// With this many requests unanswered, an open batch goes on filling until one is answered.
const MAX_WRITTEN_BEFORE_FILLING: usize = 16;
/// How far back a message looks for a batch to join.
const SEARCH_DEPTH: usize = 64;
/// More than a request needs besides its batch and its names.
const ENVELOPE_BYTES: usize = 128;
/// The most that it takes to name one message's queue.
const QUEUE_BYTES: usize = 5;

/// Where a message or a batch is to go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target<'a> {
    pub topic: &'a str,
    pub queue: Option<u32>,
    pub transaction: Option<&'a proto::Transaction>,
}

#[derive(Debug)]
pub(super) struct Request {
    wire: proto::SendRequest,
    /// The batch, while the request is open.
    filling: Vec<u8>,
    sealed_at: Option<Instant>,
    count: u32,
    number: u64,
    /// How often it was written to a stream that may have stored it.
    writes: u32,
    /// The messages for which nobody waits.
    one_way: Vec<u32>,
    completion: Arc<Completion>,
}

impl Request {
    fn seal(&mut self, now: Instant) {
        if self.sealed_at.is_none() {
            self.sealed_at = Some(now);
            self.wire.batch = std::mem::take(&mut self.filling).into();
        }
    }

    /// Whether a message for `target` could share a queue with these, and so must not pass them.
    fn precedes(&self, target: Target<'_>) -> bool {
        self.wire.topic == target.topic && self.wire.transaction.as_ref() == target.transaction
    }

    /// Whether a message for `queue` may join. If `mixing`, each may name another queue.
    fn takes(&self, queue: Option<u32>, mixing: bool) -> bool {
        let named = self.wire.queues.last().copied().or(self.wire.queue);
        self.sealed_at.is_none() && (named == queue || mixing && named.and(queue).is_some())
    }

    fn note_queue(&mut self, queue: u32) {
        if let Some(own) = self.wire.queue.take_if(|own| *own != queue) {
            self.wire.queues = vec![own; self.count as usize];
        }
        if self.wire.queue.is_none() {
            self.wire.queues.push(queue);
        }
    }
}

/// A request that has left the outbox. Waking its waiters is left until the lock is released.
#[derive(Debug)]
#[must_use]
pub(super) struct Finished(Arc<Completion>, Result<Stored>);

impl Finished {
    pub fn announce(self) {
        self.0.complete(self.1);
    }
}

#[derive(Debug)]
pub(super) struct Outbox {
    producer: String,
    max_request_bytes: usize,
    max_batch_messages: usize,
    takes_queues: bool,
    requests: VecDeque<Request>,
    written: usize,
    buffered_bytes: usize,
    next_number: u64,
    /// The first failure of a one-way send since it was last taken.
    pub one_way_failure: Option<Error>,
}

impl Outbox {
    pub fn new(producer: String, limits: &proto::DescribeResponse) -> Self {
        let mut outbox = Self {
            producer,
            max_request_bytes: 0,
            max_batch_messages: 0,
            takes_queues: false,
            requests: VecDeque::new(),
            written: 0,
            buffered_bytes: 0,
            next_number: 1,
            one_way_failure: None,
        };
        outbox.set_limits(limits);
        outbox
    }

    pub fn set_limits(&mut self, limits: &proto::DescribeResponse) {
        self.max_request_bytes = limits.max_request_bytes.try_into().unwrap_or(usize::MAX);
        self.max_batch_messages = limits.max_batch_messages as usize;
        self.takes_queues = limits.takes_queues;
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The completion that is set after all others.
    pub fn newest(&self) -> Option<Arc<Completion>> {
        self.requests.back().map(|request| request.completion.clone())
    }

    fn batch_limit_bytes(&self, target: Target<'_>) -> usize {
        let group_bytes = target.transaction.map_or(0, |half| half.producer_group.len());
        self.max_request_bytes.saturating_sub(ENVELOPE_BYTES + target.topic.len() + group_bytes)
    }

    /// Refuses what would fail the whole stream, and every other request on it.
    fn check(&self, target: Target<'_>, size_bytes: usize, count: usize) -> Result<()> {
        let (limit_bytes, limit) = (self.batch_limit_bytes(target), self.max_batch_messages);
        let why = if size_bytes > limit_bytes {
            format!(
                "the request is {size_bytes} bytes and the broker accepts at most {limit_bytes}; \
                 split it, or start the broker with a larger --max-message-size"
            )
        } else if count > limit {
            format!(
                "the batch has {count} messages and the broker accepts at most {limit}; split it"
            )
        } else {
            return Ok(());
        };
        Err(Error::refused(ErrorCode::TooLarge, why))
    }

    fn has_room(&self, size_bytes: usize) -> bool {
        self.is_empty() || self.buffered_bytes + size_bytes <= MAX_BUFFERED_BYTES
    }

    fn open(&mut self, target: Target<'_>) -> Option<&mut Request> {
        if self.requests.len() == MAX_REQUESTS {
            return None;
        }
        self.next_number += 1;
        Some(self.requests.push_back_mut(Request {
            wire: proto::SendRequest {
                topic: target.topic.into(),
                queue: target.queue,
                transaction: target.transaction.cloned(),
                ..Default::default()
            },
            filling: Vec::new(),
            sealed_at: None,
            count: 0,
            number: self.next_number - 1,
            writes: 0,
            one_way: Vec::new(),
            completion: Arc::default(),
        }))
    }

    /// Adds a message to an automatic batch. Returns the batch's completion and the message's
    /// index, or `None` if there is no room.
    pub fn push(
        &mut self,
        target: Target<'_>,
        message: &proto::Message,
        one_way: bool,
    ) -> Result<Option<(&Arc<Completion>, u32)>> {
        let size_bytes = batch::pushed_len(message);
        self.check(target, size_bytes, 1)?;
        if !self.has_room(size_bytes) {
            return Ok(None);
        }
        let half_bytes =
            (self.buffered_bytes / 2).clamp(AUTOMATIC_BATCH_BYTES.start, AUTOMATIC_BATCH_BYTES.end);
        let limit_bytes = self.batch_limit_bytes(target).min(half_bytes);
        let mut unwritten = (self.written..self.requests.len()).rev().take(SEARCH_DEPTH);
        let mut joined = unwritten
            .find(|&at| self.requests[at].precedes(target))
            .filter(|&at| self.requests[at].takes(target.queue, self.takes_queues));
        let mut capacity_bytes = size_bytes;
        let queue_bytes = target.queue.map_or(0, |_| QUEUE_BYTES);
        if let Some(request) = joined.map(|at| &mut self.requests[at])
            && (request.filling.len() + size_bytes + queue_bytes * (request.count as usize + 1)
                > limit_bytes
                || request.count as usize >= self.max_batch_messages)
        {
            // A caller that filled one batch is likely to fill the next.
            capacity_bytes = capacity_bytes.max(request.filling.len());
            request.seal(Instant::now());
            joined = None;
        }
        let at = match joined {
            Some(at) => at,
            None => {
                let Some(request) = self.open(target) else { return Ok(None) };
                request.wire.independent = true;
                request.filling.reserve(capacity_bytes);
                self.requests.len() - 1
            }
        };
        self.buffered_bytes += size_bytes;
        let request = &mut self.requests[at];
        batch::push(&mut request.filling, message);
        target.queue.inspect(|&queue| request.note_queue(queue));
        if one_way {
            request.one_way.push(request.count);
        }
        request.count += 1;
        Ok(Some((&request.completion, request.count - 1)))
    }

    /// Adds a batch as a request of its own, if there is room.
    pub fn push_batch(
        &mut self,
        target: Target<'_>,
        encoded: &Bytes,
        count: usize,
    ) -> Result<Option<Arc<Completion>>> {
        self.check(target, encoded.len(), count)?;
        if !self.has_room(encoded.len()) {
            return Ok(None);
        }
        let Some(request) = self.open(target) else { return Ok(None) };
        request.wire.batch = encoded.clone();
        request.sealed_at = Some(Instant::now());
        request.count = count as u32;
        let completion = request.completion.clone();
        self.buffered_bytes += encoded.len();
        Ok(Some(completion))
    }

    pub fn can_write(&self) -> bool {
        self.requests.get(self.written).is_some_and(|next| {
            next.sealed_at.is_some()
                || self.written < MAX_WRITTEN_BEFORE_FILLING
                || self.requests.len() - self.written > SEARCH_DEPTH
                || self.requests.back().is_some_and(|newest| newest.sealed_at.is_some())
        })
    }

    /// Whether the next request could still take more messages.
    pub fn next_is_open(&self) -> bool {
        self.requests.get(self.written).is_some_and(|next| next.sealed_at.is_none())
    }

    pub fn is_awaiting_reply(&self) -> bool {
        self.written > 0
    }

    /// The next request for the stream, with the number of its messages.
    pub fn write(&mut self, now: Instant) -> Option<(proto::SendRequest, u32)> {
        let oldest_unconfirmed = self.requests.front()?.number;
        let request = self.requests.get_mut(self.written)?;
        self.written += 1;
        request.seal(now);
        request.writes = request.writes.saturating_add(1);
        let (producer, number) = (self.producer.clone(), request.number);
        let sequence = Some(proto::Sequence { producer, number, oldest_unconfirmed });
        // After a failover to an older broker, which would ignore `queues`, a queue that no
        // topic has makes it refuse the request.
        let is_understood = self.takes_queues || request.wire.queues.is_empty();
        let queue = if is_understood { request.wire.queue } else { Some(u32::MAX) };
        Some((proto::SendRequest { sequence, queue, ..request.wire.clone() }, request.count))
    }

    /// The stream led to no leader, so nothing that is unanswered on it was stored.
    pub fn take_back(&mut self) {
        self.requests.range_mut(..self.written).for_each(|request| request.writes -= 1);
        self.rewind();
    }

    /// The stream broke: everything is to be written again.
    pub fn rewind(&mut self) {
        self.written = 0;
    }

    /// Applies a reply to the oldest request. An error means that the stream must be replaced.
    pub fn reply(&mut self, reply: proto::SendReply) -> Result<Finished> {
        let (Some(result), true) = (reply.result, self.written > 0) else {
            return Err(Error::Protocol("a reply that answers no request".into()));
        };
        let outcome = match result {
            proto::send_reply::Result::Stored(response) => {
                Stored::new(response, self.requests[0].count)
            }
            proto::send_reply::Result::Error(error) => match Error::from(error) {
                error if error.is_transient() => return Err(error),
                error => Err(error),
            },
        };
        self.written -= 1;
        Ok(self.finish_oldest(outcome))
    }

    /// Starts the clock of every open request. Done often, so that no message joins a request
    /// whose time is nearly up.
    pub fn seal_all(&mut self, now: Instant) {
        self.requests.range_mut(self.written..).for_each(|request| request.seal(now));
    }

    pub fn is_overdue(&self, now: Instant, timeout: Duration) -> bool {
        let sealed_at = self.requests.front().and_then(|oldest| oldest.sealed_at);
        sealed_at.is_some_and(|sealed_at| now.duration_since(sealed_at) >= timeout)
    }

    pub fn oldest_has_left(&self) -> bool {
        self.requests.front().is_some_and(|oldest| oldest.writes > 0)
    }

    /// Gives up the oldest requests for as long as `condition` holds. No stream may be open.
    pub fn give_up(&mut self, cause: &str, condition: impl Fn(&Self) -> bool) -> Vec<Finished> {
        assert_eq!(self.written, 0, "a reply would be matched with the wrong request");
        let mut finished = Vec::new();
        while !self.is_empty() && condition(self) {
            let error = if self.oldest_has_left() { Error::OutcomeUnknown } else { Error::NotSent };
            finished.push(self.finish_oldest(Err(error(cause.into()))));
        }
        finished
    }

    fn finish_oldest(&mut self, outcome: Result<Stored>) -> Finished {
        let request = self.requests.pop_front().expect("the caller saw a request");
        self.buffered_bytes -= request.wire.batch.len() + request.filling.len();
        let mut failures = request.one_way.iter().filter_map(|&index| match &outcome {
            Ok(stored) => stored.rank(index).err(),
            Err(error) => Some(error.clone()),
        });
        if let Some(error) = failures.next() {
            let (topic, count) = (&request.wire.topic, 1 + failures.count());
            tracing::warn!(topic, count, %error, "one-way sends failed");
            self.one_way_failure.get_or_insert(error);
        }
        Finished(request.completion, outcome)
    }
}
