//! All that a subscription knows. It is told the time and what arrives, and does no I/O.
//!
//! A subscription outlives its streams. A stream's leases end with it, so its buffered messages are
//! dropped; those that the application holds keep their keys until it answers them, and their acks
//! still count unless the group was moved meanwhile.

use std::{collections::hash_map::Entry, hash::BuildHasher, task::Poll, time::Duration};

use foldhash::{HashMap, fast::RandomState};
use tokio::time::Instant;

use super::{
    answers::{Answers, Confirmation},
    gate::{Gate, Item, Role},
};
use crate::{
    Error, ErrorCode, Order, Received, Result,
    proto::{self, Outcome},
    received::{ORDER_KEY, field},
};

/// What the application says of a delivery.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub outcome: Outcome,
    pub delay_ms: Option<u64>,
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, delay_ms: None }
    }
}

/// Consecutive messages of one lease that are with the application.
#[derive(Clone, Copy, Debug)]
struct Claim {
    lease: u64,
    offset: u64,
    queue: u32,
    count: u32,
    role: Role,
}

impl Claim {
    fn of(Item { message, lease, role, .. }: &Item) -> Self {
        Self {
            lease: *lease,
            offset: message.offset(),
            queue: message.queue(),
            count: 1,
            role: *role,
        }
    }

    fn absorb(&mut self, next: Self) -> bool {
        let follows = (self.lease, self.queue, self.role) == (next.lease, next.queue, next.role)
            && self.offset + u64::from(self.count) == next.offset;
        self.count += u32::from(follows);
        follows
    }
}

/// One delivery or batch that is with the application.
#[derive(Debug)]
struct Hold {
    first: Claim,
    rest: Vec<Claim>,
    stream: u64,
    since: Instant,
    /// It was nacked for its age, and stays only to keep its key.
    overdue: bool,
}

impl Hold {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        std::iter::once(&self.first).chain(&self.rest)
    }
}

/// The current stream, once the broker has accepted it.
#[derive(Debug)]
struct Membership {
    order: Order,
    lease: Duration,
    renewed_at: Instant,
}

/// What the background task does next.
#[derive(Debug)]
pub(super) enum Step {
    Join(Box<proto::Join>),
    End,
}

#[derive(Debug, Default)]
pub(super) struct State {
    join: proto::Join,
    max_age: Duration,
    /// How many more messages the application may take.
    remaining: Option<u64>,
    gate: Gate,
    hasher: RandomState,
    holds: HashMap<u64, Hold>,
    last_hold: u64,
    pub answers: Answers,
    /// The first ack that was lost since the last flush.
    pub ack_failure: Option<Error>,

    /// Counts streams.
    pub stream: u64,
    membership: Option<Membership>,
    /// The stream is to end once its answers are written.
    leaving: bool,
    /// How many more messages the broker will put on this stream.
    stream_remaining: Option<u64>,
    /// The number of unanswered messages in each lease of this stream.
    leases: HashMap<u64, u32>,
    renewal_due: bool,
    pub generation: Option<u64>,
    /// Earlier streams delivered before the group was moved.
    first_valid_stream: u64,

    /// Since when the application has left ready messages alone.
    ignored_since: Option<Instant>,
    /// It did so for `max_age`, and gets no more until it asks.
    resting: bool,
    /// A worker pool runs the handlers, and cancels those that reach `max_age`.
    pooled: bool,
    /// The application takes no more messages, but may answer those that it has.
    stopped: bool,
    /// Close as soon as it has answered them.
    abandoned: bool,
    pub closing: bool,
    pub ended: Option<Error>,
    /// Something changed that a task other than the taker and the writer may be waiting for.
    pub changed: bool,
}

impl State {
    pub fn new(join: proto::Join, max_age: Duration, limit: Option<u64>) -> Self {
        Self { join, max_age, remaining: limit, ..Self::default() }
    }

    pub fn is_joined(&self) -> bool {
        self.membership.is_some()
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving
    }

    fn is_exhausted(&self) -> bool {
        self.stopped || self.remaining == Some(0)
    }

    /// Whether an attempt to take a message would finish.
    pub fn can_take(&self) -> bool {
        self.gate.has_ready() || self.is_exhausted()
    }

    /// Hands the application one message, and the number of its hold.
    pub fn take(&mut self, now: Instant) -> Poll<Option<(Received, u64)>> {
        self.prepare_take(now).map(|allowed| {
            let item = allowed.and_then(|_| self.gate.pop())?;
            let hold = self.hold(Claim::of(&item), Vec::new(), 1, now);
            Some((item.message, hold))
        })
    }

    pub fn take_batch(&mut self, max: usize, now: Instant) -> Poll<Option<(Vec<Received>, u64)>> {
        self.prepare_take(now).map(|allowed| {
            let items = self.gate.pop_batch(max.clamp(1, allowed?));
            let (mut first, mut rest) = (Claim::of(items.first()?), Vec::new());
            for claim in items[1..].iter().map(Claim::of) {
                if !rest.last_mut().unwrap_or(&mut first).absorb(claim) {
                    rest.push(claim);
                }
            }
            let hold = self.hold(first, rest, items.len(), now);
            Some((items.into_iter().map(|item| item.message).collect(), hold))
        })
    }

    /// How many messages may be taken, once there is one.
    fn prepare_take(&mut self, now: Instant) -> Poll<Option<usize>> {
        if self.is_exhausted() {
            return Poll::Ready(None);
        }
        self.changed |= std::mem::take(&mut self.resting);
        self.ignored_since = None;
        self.leave_if_stalled(now);
        if !self.gate.has_ready() {
            return Poll::Pending;
        }
        Poll::Ready(Some(self.remaining.and_then(|n| n.try_into().ok()).unwrap_or(usize::MAX)))
    }

    fn hold(&mut self, first: Claim, rest: Vec<Claim>, count: usize, now: Instant) -> u64 {
        self.remaining = self.remaining.map(|remaining| remaining - count as u64);
        self.ignored_since = self.gate.has_ready().then_some(now);
        self.last_hold += 1;
        let hold = Hold { first, rest, stream: self.stream, since: now, overdue: false };
        self.holds.insert(self.last_hold, hold);
        self.last_hold
    }

    /// Answers a hold. An ack that cannot count is an error only for a caller who gives
    /// `confirmations` to fill: the others carry on, and get the message again.
    pub fn answer(
        &mut self,
        hold: u64,
        reply: Reply,
        confirmations: Option<&mut Vec<Confirmation>>,
    ) -> Result<()> {
        if let Some(error) = self.ended.clone().or_else(|| self.closing.then_some(Error::Closed)) {
            return Err(error);
        }
        let wants_confirmation = confirmations.is_some();
        let hold = self.holds.remove(&hold);
        let result = match &hold {
            Some(hold) if hold.stream < self.first_valid_stream => Err(moved()),
            Some(hold) if !hold.overdue => {
                self.record(hold, reply, confirmations);
                Ok(())
            }
            _ => Err(self.too_old()),
        };
        hold.iter().for_each(|hold| self.free_keys(hold));
        self.review();
        match result {
            Err(error) if !wants_confirmation => {
                if reply.outcome == Outcome::Ack {
                    self.note_lost_ack(error);
                }
                Ok(())
            }
            result => result,
        }
    }

    fn record(&mut self, hold: &Hold, reply: Reply, mut watch: Option<&mut Vec<Confirmation>>) {
        let (is_ack, is_current) = (reply.outcome == Outcome::Ack, hold.stream == self.stream);
        let mut watched = 0;
        for &Claim { lease, offset, queue, count, role } in hold.claims() {
            if is_ack || (is_current && role != Role::Follower) {
                let (outcome, delay_ms) = (reply.outcome.into(), reply.delay_ms);
                let answer = proto::Answer { lease, queue, offset, count, outcome, delay_ms };
                let serial = self.answers.push(answer);
                if let Some(confirmations) = watch.as_mut().filter(|_| serial != watched) {
                    confirmations.push(self.answers.watch_newest());
                    watched = serial;
                }
            }
            if is_current && let Entry::Occupied(mut unanswered) = self.leases.entry(lease) {
                let dropped = match role {
                    Role::Head(key) if !is_ack => self.gate.drop_followers(key, lease, queue),
                    _ => 0,
                };
                *unanswered.get_mut() -= count + dropped;
                if *unanswered.get() == 0 {
                    unanswered.remove();
                }
            }
        }
        self.changed |= !self.is_joined();
    }

    fn free_keys(&mut self, hold: &Hold) {
        for claim in hold.claims() {
            if let Role::Head(key) = claim.role {
                self.gate.free(key);
            }
        }
    }

    fn too_old(&self) -> Error {
        let why = format!(
            "the message was held for more than {:?}, so it was nacked and will come again; \
             answer sooner, or raise max_age",
            self.max_age
        );
        Error::refused(ErrorCode::LeaseLost, why)
    }

    fn note_lost_ack(&mut self, error: Error) {
        // A seek replaces the group's progress on purpose, so what it voids is no loss.
        if error.code() != Some(ErrorCode::Moved) && self.ack_failure.is_none() {
            tracing::warn!(topic = self.join.topic, group = self.join.group, %error, "an ack was lost");
            self.ack_failure = Some(error);
        }
    }

    /// Does what had to wait until the application held nothing.
    fn review(&mut self) {
        if !self.holds.is_empty() {
            return;
        }
        if self.abandoned {
            self.close();
        } else if self.stream_remaining == Some(0) && self.leases.is_empty() && !self.is_exhausted()
        {
            // The broker counted messages towards the limit that were dropped behind a nack.
            self.leave();
        }
    }

    /// Ends the stream in good order. That hands back what is buffered, and counts no attempt.
    fn leave(&mut self) {
        self.leaving = true;
        self.gate.clear();
    }

    /// After a pause as long as the lease, others may have been given what is buffered here.
    fn leave_if_stalled(&mut self, now: Instant) {
        if self.membership.as_ref().is_some_and(|own| now - own.renewed_at > own.lease) {
            self.leave();
        }
    }

    pub fn start_pool(&mut self, prefetch: Option<u32>) {
        self.pooled = true;
        if let Some(prefetch) = prefetch.filter(|&wanted| wanted > self.join.prefetch) {
            self.join.prefetch = prefetch;
            self.leave();
        }
    }

    pub fn stop(&mut self) {
        self.stopped = true;
    }

    pub fn abandon(&mut self) {
        (self.stopped, self.abandoned) = (true, true);
        self.review();
    }

    pub fn close(&mut self) {
        (self.stopped, self.closing, self.changed) = (true, true, true);
        self.leave();
    }

    /// Ends the subscription for good. The first reason counts.
    pub fn end(&mut self, reason: Error) {
        self.close();
        let lost = match &reason {
            Error::Closed => Error::OutcomeUnknown("closed before the broker confirmed".into()),
            other => other.clone(),
        };
        if self.answers.void(&lost) {
            self.note_lost_ack(lost);
        }
        self.ended.get_or_insert(reason);
        self.holds.clear();
        self.disconnected();
    }

    /// What to do while there is no stream, or `None` to wait.
    pub fn next_step(&mut self) -> Option<Step> {
        let wants_messages = !self.resting && !self.is_exhausted();
        let is_needed = wants_messages || !self.answers.is_empty();
        if self.closing && !is_needed {
            return Some(Step::End);
        }
        if !is_needed && (self.generation.is_some() || self.stream > 0) {
            return None;
        }
        // A stream that only carries acks cannot ask for no messages. It asks for one, and leaves.
        self.leaving = !wants_messages;
        self.stream_remaining = if wants_messages { self.remaining } else { Some(1) };
        let resume = self.generation.filter(|_| !self.answers.is_empty());
        Some(Step::Join(Box::new(proto::Join {
            limit: self.stream_remaining.unwrap_or(0),
            resume: resume.map(|generation| self.answers.write(generation)),
            ..self.join.clone()
        })))
    }

    /// Returns how often to call [`tick`](Self::tick).
    pub fn joined(&mut self, joined: proto::Joined, now: Instant) -> Duration {
        if self.generation.is_some_and(|known| known != joined.generation) {
            self.moved(self.stream);
        }
        let lease = Duration::from_millis(joined.lease_ms);
        self.membership = Some(Membership { order: joined.order(), lease, renewed_at: now });
        self.generation = Some(joined.generation);
        self.changed = true;
        (lease / 3).min(self.max_age / 4).max(Duration::from_millis(1))
    }

    /// The group was moved: nothing delivered before `first_valid_stream` can be answered.
    pub fn moved(&mut self, first_valid_stream: u64) {
        self.first_valid_stream = first_valid_stream;
        self.answers.void(&moved());
        self.changed = true;
    }

    pub fn deliver(&mut self, lease: u64, messages: Vec<Received>, now: Instant) {
        let Some(&Membership { order, .. }) = self.membership.as_ref() else { return };
        if self.leaving || messages.is_empty() {
            return;
        }
        let count = messages.len() as u32;
        *self.leases.entry(lease).or_default() += count;
        self.stream_remaining = self.stream_remaining.map(|n| n.saturating_sub(count.into()));
        for message in messages {
            let key = match order {
                Order::None => None,
                Order::Queue => Some(message.queue().into()),
                Order::Key | Order::Unspecified => Some(field(message.encoded(), ORDER_KEY))
                    .filter(|key| !key.is_empty())
                    .map(|key| self.hasher.hash_one(key)),
            };
            self.gate.push(message, lease, key);
        }
        self.note_ready(now);
    }

    fn note_ready(&mut self, now: Instant) {
        if self.gate.has_ready() {
            self.ignored_since.get_or_insert(now);
        }
    }

    pub fn settled(&mut self, settled: proto::Settled) -> Result<()> {
        if let Some(error) = self.answers.settled(settled)? {
            self.note_lost_ack(error);
        }
        self.changed = true;
        Ok(())
    }

    /// Renews the leases, and lets go of what the application has neglected.
    pub fn tick(&mut self, now: Instant) {
        self.leave_if_stalled(now);
        let max_age = self.max_age;
        let is_old = |since: Instant| now - since >= max_age;
        let old = self.holds.extract_if(|_, hold| !hold.overdue && is_old(hold.since));
        for (number, hold) in old.collect::<Vec<_>>() {
            let (topic, offset) = (&self.join.topic, hold.first.offset);
            tracing::warn!(topic, offset, ?max_age, "nacking a message that was never answered");
            self.record(&hold, Outcome::Nack.into(), None);
            if self.pooled {
                self.holds.insert(number, Hold { overdue: true, ..hold });
            } else {
                self.free_keys(&hold);
            }
        }
        self.note_ready(now);
        if self.ignored_since.take_if(|since| is_old(*since)).is_some() {
            self.resting = true;
            self.leave();
        }
        self.review();
        self.renewal_due = !self.leases.is_empty();
        if let Some(membership) = &mut self.membership {
            membership.renewed_at = now;
        }
    }

    /// Whether [`write`](Self::write) has a request, or the end of the stream, to give.
    pub fn can_write(&self) -> bool {
        self.is_joined() && (self.answers.has_unwritten() || self.renewal_due || self.leaving)
    }

    /// The next request, or `None` to end the stream.
    pub fn write(&mut self) -> Option<proto::Settle> {
        if self.leaving && !self.answers.has_unwritten() {
            return None;
        }
        let mut settle = self.answers.write(self.generation?);
        if std::mem::take(&mut self.renewal_due) {
            settle.renew = self.leases.keys().copied().collect();
        }
        Some(settle)
    }

    pub fn disconnected(&mut self) {
        self.stream += 1;
        self.gate.clear();
        self.leases.clear();
        self.answers.rewind();
        (self.membership, self.stream_remaining, self.ignored_since) = (None, None, None);
        (self.renewal_due, self.changed) = (false, true);
    }
}

fn moved() -> Error {
    let why = "the group was moved after this message was delivered; carry on with the next one";
    Error::refused(ErrorCode::Moved, why)
}
