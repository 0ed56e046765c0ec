//! Turns a stored message into one that every SDK can read.

use std::collections::BTreeMap;

use apogee_proto::{
    message_id,
    rocketmq::{self, DeadLetterQueue, Digest, DigestType, Encoding, Resource, SystemProperties},
    v1::{self, message::Delay},
};
use md5::{Digest as _, Md5};

use super::inbound::wire_type;
use crate::{codecs, engine::message_type::MessageType, remoting::property};

/// The properties in which a classic producer asks for what has a field of its own here.
const TRANSLATED: [&str; 6] = [
    property::PRODUCER_GROUP,
    property::CHECK_AFTER_SECONDS,
    property::DELAY_LEVEL,
    property::DELAY_SECONDS,
    property::DELAY_MS,
    property::DELIVER_AT_MS,
];

/// Where a message lies.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub queue: u32,
    pub offset: u64,
    pub number: u64,
    pub stored_at_ms: u64,
}

/// What is the same for every message of an answer.
#[derive(Debug)]
pub struct Outbound {
    /// As the client names it.
    pub topic: Resource,
    pub store_host: String,
    pub body_bytes_max: usize,
}

impl Outbound {
    /// The message, but for its lease.
    pub fn write(&self, message: v1::Message, place: Place) -> rocketmq::Message {
        let (codec, mut properties) = (message.codec, message.properties);
        // The SDKs agree on no compression.
        let body = match codecs::inflate(codec, &message.body, self.body_bytes_max) {
            Ok(None) => message.body,
            Ok(Some(plain)) => plain.into(),
            Err(name) => {
                properties.insert(property::CODEC.into(), name.into());
                message.body
            }
        };
        let due_ms = match message.delay {
            Some(Delay::DeliverAtMs(due_ms @ 1..)) => Some(due_ms),
            Some(Delay::DelayMs(1..)) => Some(place.stored_at_ms),
            _ => None,
        };
        let transactional = properties.remove(property::HALF).is_some_and(|own| own == "true");
        let kind =
            MessageType::of(transactional, due_ms.is_some(), &message.order_key, message.priority);
        let id = match message.id.is_empty() {
            true => message_id("", place.number).into_owned(),
            false => message.id,
        };
        hide_translated(&mut properties, &message.keys);
        let born_at_ms =
            if message.born_at_ms == 0 { place.stored_at_ms } else { message.born_at_ms };
        let system = SystemProperties {
            tag: Some(message.tag).filter(|tag| !tag.is_empty()),
            keys: message.keys,
            dead_letter_queue: (message.origin)
                .map(|origin| DeadLetterQueue { topic: origin.topic, message_id: id.clone() }),
            message_id: id,
            body_digest: Some(digest(&body)),
            body_encoding: Encoding::Identity.into(),
            message_type: wire_type(kind).into(),
            born_timestamp: Some(time(born_at_ms)),
            born_host: message.born_host,
            store_timestamp: Some(time(place.stored_at_ms)),
            store_host: self.store_host.clone(),
            delivery_timestamp: due_ms.map(time),
            queue_id: place.queue as i32,
            queue_offset: Some(place.offset as i64),
            delivery_attempt: Some(1),
            message_group: Some(message.order_key)
                .filter(|key| !key.is_empty())
                .or_else(|| properties.remove(property::ORDER_KEY)),
            trace_context: properties.get(property::TRACE_CONTEXT).cloned(),
            priority: message.priority.map(|priority| priority.min(i32::MAX as u32) as i32),
            ..Default::default()
        };
        rocketmq::Message {
            topic: Some(self.topic.clone()),
            user_properties: properties,
            system_properties: Some(system),
            body,
        }
    }
}

fn hide_translated(properties: &mut BTreeMap<String, String>, keys: &[String]) {
    properties.retain(|name, _| {
        !TRANSLATED.contains(&name.as_str()) && (name != property::KEYS || keys.is_empty())
    });
}

/// MD5 in capitals is the one form that every SDK checks alike.
fn digest(body: &[u8]) -> Digest {
    let digits = Md5::digest(body).into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let mut checksum = String::with_capacity(32);
    checksum.extend(digits.map(|digit| char::from(b"0123456789ABCDEF"[usize::from(digit)])));
    Digest { r#type: DigestType::Md5.into(), checksum }
}

/// Java's SDK fails a whole batch for a time past the year 9999.
pub fn time(ms: u64) -> prost_types::Timestamp {
    const LAST_MS: u64 = 253_402_300_799_999;
    let prost_types::Duration { seconds, nanos } = span(ms.min(LAST_MS));
    prost_types::Timestamp { seconds, nanos }
}

pub fn span(ms: u64) -> prost_types::Duration {
    prost_types::Duration { seconds: (ms / 1000) as i64, nanos: (ms % 1000) as i32 * 1_000_000 }
}
