//! What the storage indexes are told about a run. Its hashes and keys are part of the format.
//!
//! One sorted table of postings serves timers, cancellations, priorities and every kind of lookup.
//! The top bits of a key tell them apart.

use apogee_proto::{
    MessageView, batch,
    v1::message::{Delay, Expiry},
};
use apogee_storage::{Description, Posting, QueueId, Run, Timestamp};
use prost::Message as _;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    OrderKey, QueueKind, priority,
    record::{Event, EventKind},
};

/// A run's trait: some message has a tag, an order key, or something to be looked up by.
pub const INDEXED: u16 = 1;
/// A run's trait: some message has an expiry of its own.
pub const EXPIRING: u16 = 2;

/// Timers are filed under their due time, which lies below this.
pub const DUE_END: u64 = 1 << 62;
const CANCELLED: u64 = 1 << 62;
const HASHED: u64 = 1 << 63;

pub fn traits_of(message: &MessageView<'_>) -> u16 {
    let bare = message.id.is_empty()
        && message.tag.is_empty()
        && message.order_key.is_empty()
        && message.key_count == 0;
    let expiring = if message.expiry.is_some() { EXPIRING } else { 0 };
    (if bare { 0 } else { INDEXED }) | expiring | priority::run_trait(priority::level(message))
}

pub fn order_key(message: &MessageView<'_>) -> Option<OrderKey> {
    let key = Some(message.order_key).filter(|key| !key.is_empty())?;
    Some(OrderKey::new(xxh3_64(key.as_bytes())).unwrap_or(OrderKey::MIN))
}

/// A copy's id is mostly its original's number. Those rise, and so are cheaper to file than hashes.
pub fn id_key(id: &str) -> u64 {
    HASHED | id.parse().unwrap_or_else(|_| xxh3_64_with_seed(id.as_bytes(), 1))
}

pub fn lookup_key(key: &str) -> u64 {
    HASHED | xxh3_64_with_seed(key.as_bytes(), 2)
}

/// The key of the journal's events about one message.
pub fn event_key(queue: QueueId, offset: u64) -> u64 {
    HASHED | xxh3_64_with_seed(&offset.to_le_bytes(), 3 << 32 | u64::from(queue.0))
}

/// The posting that cancels `timer`. Cancellations sort among themselves as their timers do.
pub fn cancellation(timer: Posting) -> Posting {
    Posting { key: timer.key | CANCELLED, ..timer }
}

/// When a delayed message falls due. Never before it was stored, so that a new timer cannot land
/// among those that have fired. Delay levels were turned into plain delays at intake.
pub fn due(message: &MessageView<'_>, stored_at: Timestamp) -> Timestamp {
    let due_ms = match message.delay {
        Some(Delay::DelayMs(delay_ms)) => stored_at.0.saturating_add(delay_ms),
        Some(Delay::DeliverAtMs(due_ms)) => due_ms,
        Some(Delay::DelayLevel(_)) | None => 0,
    };
    Timestamp(due_ms.clamp(stored_at.0, DUE_END - 1))
}

/// Whether a message that entered its queue at `stored_at` has passed its own expiry.
pub fn has_expired(expiry: Option<Expiry>, stored_at: Timestamp, now: Timestamp) -> bool {
    match expiry {
        Some(Expiry::TtlMs(ttl_ms)) => ttl_ms > 0 && now.0 > stored_at.0.saturating_add(ttl_ms),
        Some(Expiry::ExpireAtMs(at_ms)) => at_ms > 0 && now.0 > at_ms,
        None => false,
    }
}

/// The encoded messages of a stored run, which was checked at intake and by its CRC since.
pub fn encodings(run: &[u8]) -> impl Iterator<Item = &[u8]> {
    batch::frames(run).map(|frame| frame.expect("a stored run is a batch").message)
}

pub fn view(stored: &[u8]) -> MessageView<'_> {
    MessageView::parse(stored).expect("a stored message was checked at intake")
}

pub fn event(stored: &[u8]) -> Event {
    Event::decode(stored).expect("the journal holds events")
}

/// See [`apogee_storage::Describe`].
pub fn describe(run: &Run, stored_at: Timestamp, out: &mut Description<'_>) {
    let kind = QueueKind::of(run.queue);
    for encoded in encodings(&run.bytes) {
        if kind == QueueKind::Journal {
            let event = event(encoded);
            let (queue, offset) = (QueueId(event.queue), event.offset);
            out.message("", 0);
            out.posting(event_key(queue, offset));
            if event.kind() == EventKind::Cancelled {
                out.file(cancellation(Posting { key: event.due_ms, queue, offset }));
            }
            continue;
        }
        let message = view(encoded);
        if kind.is_held() {
            out.message("", 0);
        } else {
            out.message(message.tag, order_key(&message).map_or(0, OrderKey::get));
            let level = priority::level(&message);
            if run.traits & priority::run_trait(level) != 0 {
                out.posting(priority::posting_key(run.queue, level));
            }
        }
        if let QueueKind::Timers(_) = kind {
            out.posting(due(&message, stored_at).0);
        }
        if !message.id.is_empty() {
            out.posting(id_key(message.id));
        }
        message.keys().for_each(|key| out.posting(lookup_key(key)));
    }
}
