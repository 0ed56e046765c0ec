//! Checks a producer's batch, once, and cuts it into runs.
//!
//! A batch whose messages all go to one queue keeps its bytes. Any other is regrouped with one copy.
//! The same request always gives the same runs, which is how a retry gets the first one's answer.

use std::time::Duration;

use apogee_proto::{
    Malformed, MessageView, batch,
    v1::{
        self,
        message::{Delay, Expiry},
    },
};
use apogee_storage::{QueueId, Run, Timestamp};
use bytes::Bytes;
use prost::Message as _;

use super::{
    Error, QueueKind, Result, Settings,
    copies::{Copies, RunCutter},
    index,
    limits::*,
    record::PartStart,
};

/// The years 2001 to 2286, counted in seconds.
const TIMES_IN_SECONDS: std::ops::Range<u64> = 1_000_000_000..10_000_000_000;

/// What intake needs to know besides the batch.
#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    /// Of the topic.
    pub order_queues: u32,
    /// The queue that the producer chose.
    pub queue: Option<u32>,
    /// Refuse bad messages one by one, rather than the batch.
    pub independent: bool,
    pub transactional: bool,
}

/// A checked batch.
#[derive(Debug, Default)]
pub struct Intake {
    /// Ascending by queue.
    pub runs: Vec<Run>,
    /// Nothing chose a queue. The runs are made for queue 0, and the sequencer may move them all.
    pub any_queue: bool,
    /// No message of the batch falls due before this.
    pub first_due: Option<Timestamp>,
    pub routes: Routes,
    pub refusals: Vec<(u32, Error)>,
}

/// The queue of each accepted message, in the order of the batch, as stretches of one queue.
#[derive(Debug, Default)]
pub struct Routes(Vec<(QueueId, u32)>);

impl Routes {
    #[inline]
    fn push(&mut self, queue: QueueId) {
        match self.0.last_mut() {
            Some((last, count)) if *last == queue => *count += 1,
            _ => self.0.push((queue, 1)),
        }
    }

    /// Where each message went, given where the runs of each queue began, ascending.
    pub fn placements(&self, mut starts: Vec<PartStart>) -> Vec<v1::Placement> {
        let mut queues: Vec<_> = self.0.iter().map(|&(queue, _)| queue).collect();
        queues.sort_unstable();
        queues.dedup();
        let place = |&(queue, count): &(QueueId, u32)| {
            let next = &mut starts[queues.binary_search(&queue).expect("it is listed")];
            let placement = v1::Placement {
                queue: QueueKind::destination(QueueId(next.queue)).0,
                offset: (!QueueKind::of(queue).is_held()).then_some(next.offset),
                number: next.number,
                count,
            };
            next.offset += u64::from(count);
            next.number += u64::from(count);
            placement
        };
        self.0.iter().map(place).collect()
    }
}

/// The queue that a producer chose for one message, or why the topic has none such.
pub type Choice = Result<u32>;

pub fn check(bytes: Bytes, terms: Terms<'_>) -> Result<Intake> {
    check_each(bytes, terms, &[])
}

/// As [`check`]. If there are `choices`, each message has one, in place of the queue of `terms`.
pub fn check_each(bytes: Bytes, mut terms: Terms<'_>, choices: &[Choice]) -> Result<Intake> {
    if !choices.is_empty()
        && (terms.queue.is_some() || batch::frames(&bytes).count() != choices.len())
    {
        return Err(Error::InvalidArgument(
            "`queues` must name one queue for each message, and `queue` none; leave one out".into(),
        ));
    }
    let mut intake = Intake::default();
    let mut cutter = None;
    let mut rewritten = false;
    // Messages without an order key travel with the batch's first key, or else wherever it goes.
    let mut home = terms.queue;
    let mut accepted = 0;

    for (place, frame) in batch::frames(&bytes).enumerate() {
        if place == BATCH_MESSAGES_MAX {
            return Err(Error::BatchTooLarge { limit: BATCH_MESSAGES_MAX });
        }
        let malformed = |cause| Error::MalformedBatch { index: place, cause };
        let frame = frame.map_err(malformed)?;
        let message = MessageView::parse(frame.message).map_err(malformed)?;
        if let Some(field) = message.unknown_field {
            return Err(malformed(Malformed::UnknownField(field)));
        }
        let checked = check_message(&message, &terms).and_then(|()| {
            if let Some(choice) = choices.get(place) {
                home = Some(choice.clone()?);
                terms.queue = home;
            }
            Ok(())
        });
        if let Err(error) = checked {
            if !terms.independent {
                return Err(error);
            }
            intake.refusals.push((place as u32, error));
            continue;
        }
        accepted += 1;
        let keyed_queue = keyed_queue(&message, &terms);
        if home.is_none() && keyed_queue.is_some() {
            home = keyed_queue;
            rewritten |= accepted > 1 && home != Some(0);
        }
        let queue = route(&message, keyed_queue.or(home), &terms);
        if let Some(delay) = delay_of(&message, &terms) {
            let due = super::clock::later(terms.now, delay);
            intake.first_due = Some(intake.first_due.map_or(due, |first| first.min(due)));
            rewritten |= matches!(message.delay, Some(Delay::DelayLevel(_)));
        }
        intake.routes.push(queue);
        let cutter = cutter.get_or_insert_with(|| RunCutter::new(queue));
        cutter.add(frame.span.len(), traits(&message, queue));
    }

    intake.any_queue = home.is_none();
    match (cutter, &intake.routes.0[..]) {
        (None, _) if intake.refusals.is_empty() => {
            return Err(Error::InvalidArgument(
                "the batch is empty; send at least one message".into(),
            ));
        }
        (Some(cutter), &[(queue, _)]) if !rewritten && intake.refusals.is_empty() => {
            intake.runs = cutter.cut(queue, bytes).collect();
        }
        _ => regroup(&bytes, home, choices, &terms, &mut intake),
    }
    Ok(intake)
}

fn regroup(
    bytes: &[u8],
    home: Option<u32>,
    choices: &[Choice],
    terms: &Terms<'_>,
    intake: &mut Intake,
) {
    let mut copies = Copies::default();
    let mut refused = intake.refusals.iter().map(|&(place, _)| place as usize).peekable();
    intake.routes.0.clear();
    for (place, encoded) in index::encodings(bytes).enumerate() {
        if refused.next_if_eq(&place).is_some() {
            continue;
        }
        let message = index::view(encoded);
        let chosen = choices.get(place).and_then(|choice| choice.as_ref().ok().copied());
        let queue =
            route(&message, chosen.or_else(|| keyed_queue(&message, terms)).or(home), terms);
        // The levels are a setting, so what is stored is the delay that the level meant.
        let delay = match (message.delay, delay_of(&message, terms)) {
            (Some(Delay::DelayLevel(_)), Some(delay)) => {
                let delay = Some(Delay::DelayMs(delay.as_millis() as u64));
                v1::Message { delay, ..Default::default() }.encode_to_vec()
            }
            _ => Vec::new(),
        };
        copies.push(queue, &[encoded, &delay], traits(&message, queue));
        intake.routes.push(queue);
    }
    intake.runs = copies.into_runs();
}

#[inline]
fn keyed_queue(message: &MessageView<'_>, terms: &Terms<'_>) -> Option<u32> {
    if message.order_key.is_empty() || terms.queue.is_some() {
        return None;
    }
    if terms.order_queues == 1 {
        return Some(0);
    }
    index::order_key(message).map(|key| (key.get() % u64::from(terms.order_queues)) as u32)
}

#[inline]
fn route(message: &MessageView<'_>, queue: Option<u32>, terms: &Terms<'_>) -> QueueId {
    let queue = queue.unwrap_or(0);
    let kind = if terms.transactional {
        QueueKind::Halves(queue)
    } else if delay_of(message, terms).is_some() {
        QueueKind::Timers(queue)
    } else {
        QueueKind::Plain(queue)
    };
    kind.id()
}

#[inline]
fn traits(message: &MessageView<'_>, queue: QueueId) -> u16 {
    let timer = matches!(QueueKind::of(queue), QueueKind::Timers(_));
    index::traits_of(message) | if timer { index::INDEXED } else { 0 }
}

/// How long the message is to wait, if it is a delayed one. A time that has passed still counts.
#[inline]
fn delay_of(message: &MessageView<'_>, terms: &Terms<'_>) -> Option<Duration> {
    match message.delay? {
        Delay::DelayMs(0) | Delay::DeliverAtMs(0) | Delay::DelayLevel(0) => None,
        Delay::DelayMs(ms) => Some(Duration::from_millis(ms)),
        Delay::DeliverAtMs(ms) => Some(Duration::from_millis(ms.saturating_sub(terms.now.0))),
        Delay::DelayLevel(level) => {
            let levels = &terms.settings.delay_levels;
            levels.get(level as usize - 1).or(levels.last()).copied()
        }
    }
}

#[inline]
fn check_message(message: &MessageView<'_>, terms: &Terms<'_>) -> Result<()> {
    let limit_bytes = terms.settings.message_bytes_max;
    if message.body.len() > limit_bytes {
        return Err(Error::MessageTooLarge { size_bytes: message.body.len(), limit_bytes });
    }
    // Anything but a body takes more than the bytes of the body's own key and length.
    let body_field_bytes = prost::length_delimiter_len(message.body.len()) + 1 + message.body.len();
    if message.encoded().len() == body_field_bytes && !message.body.is_empty() {
        return Ok(());
    }
    check_fields(message).map_err(Error::InvalidMessage)?;
    if message.priority.is_some() && !message.order_key.is_empty() {
        return Err(Error::InvalidMessage(
            "a priority would let the message overtake earlier ones of its order key; leave out \
             the priority or the order key"
                .into(),
        ));
    }
    match delay_of(message, terms) {
        Some(_) if terms.transactional => Err(Error::DelayInTransaction),
        Some(_) if !message.order_key.is_empty() => Err(Error::DelayWithOrderKey),
        Some(delay) if delay > terms.settings.delay_max => {
            Err(Error::DelayTooLong { delay, limit: terms.settings.delay_max })
        }
        _ => Ok(()),
    }
}

fn check_fields(message: &MessageView<'_>) -> std::result::Result<(), String> {
    if message.origin.is_some() {
        return Err("only the broker sets a message's origin; send it without one".into());
    }
    if let Some(Expiry::ExpireAtMs(at)) = message.expiry
        && TIMES_IN_SECONDS.contains(&at)
    {
        return Err(format!(
            "the expiry {at} lies in 1970, so nobody would get the message; give it in \
             milliseconds, not seconds"
        ));
    }
    check_text("the id", message.id, ID_BYTES_MAX)?;
    check_text("the order key", message.order_key, ORDER_KEY_BYTES_MAX)?;
    check_text("the born host", message.born_host, BORN_HOST_BYTES_MAX)?;
    check_text("the tag", message.tag, PROPERTY_BYTES_MAX)?;
    check_tag(message.tag)?;
    if message.property_count > PROPERTIES_MAX {
        let count = message.property_count;
        return Err(format!(
            "the message has {count} properties and may have {PROPERTIES_MAX}; move some into the body"
        ));
    }
    let mut bytes = message.tag.len();
    for key in message.keys() {
        check_word("a lookup key", key)?;
        bytes += key.len() + 1;
    }
    for (name, value) in message.properties() {
        check_word("a property's name", name)?;
        check_value(value)?;
        bytes += name.len() + value.len() + 2;
    }
    if bytes > PROPERTY_BYTES_MAX
        || message.encoded().len() - message.body.len() > ENVELOPE_BYTES_MAX
    {
        return Err(format!(
            "the tag, keys and properties may take {PROPERTY_BYTES_MAX} bytes together, and take \
             more; move some into the body"
        ));
    }
    Ok(())
}

/// A value may hold any text but the two separators of Remoting's properties.
fn check_value(value: &str) -> std::result::Result<(), String> {
    if memchr::memchr2(1, 2, value.as_bytes()).is_some() {
        let value = abridged(value);
        return Err(format!(
            "a property's value, {value:?}, holds the control character 1 or 2; remove or encode it"
        ));
    }
    Ok(())
}

fn check_word(what: &str, text: &str) -> std::result::Result<(), String> {
    if text.is_empty() {
        return Err(format!("{what} is empty; give it some text, or leave it out"));
    }
    check_text(what, text, PROPERTY_BYTES_MAX)
}

#[inline]
fn check_text(what: &str, text: &str, bytes_max: usize) -> std::result::Result<(), String> {
    if text.len() > bytes_max {
        return Err(format!("{what} is {} bytes and may be {bytes_max}; shorten it", text.len()));
    }
    if text.bytes().any(|byte| byte.is_ascii_control()) {
        let text = abridged(text);
        return Err(format!("{what}, {text:?}, holds a control character; remove or encode it"));
    }
    Ok(())
}
