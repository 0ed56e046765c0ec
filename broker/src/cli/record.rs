//! A message as JSON. Every command prints the same fields under the same names.

use std::{borrow::Cow, collections::BTreeMap};

use apogee_client::proto::{Codec, Origin, StoredMessage, message::Expiry};
use apogee_proto::MessageView;
use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message as _;
use serde::Serialize;
use serde_json::{Value, json};

use super::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyForm {
    Text,
    Base64,
    /// As text if it is text, and otherwise in Base64 alone.
    Exact,
    Omitted,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct BodyFlag {
    /// Print bodies in Base64, which keeps any bytes exact and on one line
    #[arg(long)]
    base64: bool,
}

impl BodyFlag {
    pub fn form(self) -> BodyForm {
        if self.base64 { BodyForm::Base64 } else { BodyForm::Text }
    }
}

/// What the broker knows of a message, beside what its producer wrote.
#[derive(Debug, Serialize)]
pub struct Envelope<'a> {
    pub id: &'a str,
    pub topic: &'a str,
    pub queue: u32,
    /// Absent until the message enters its queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    pub stored_at_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct Record<'a> {
    #[serde(flatten)]
    envelope: Envelope<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    tag: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keys: Vec<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    order_key: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    properties: BTreeMap<&'a str, &'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    codec: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expire_at_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_zero")]
    flag: i32,
    #[serde(skip_serializing_if = "is_zero")]
    born_at_ms: u64,
    #[serde(skip_serializing_if = "str::is_empty")]
    born_host: &'a str,
    #[serde(skip_serializing_if = "is_zero")]
    retries: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Cow<'a, str>>,
    /// Set when `body` could not hold the bytes as text, so that acking it loses nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

impl<'a> Record<'a> {
    pub fn new(envelope: Envelope<'a>, message: &MessageView<'a>, form: BodyForm) -> Self {
        let base64 = || BASE64_STANDARD.encode(message.body);
        let (body, body_base64) = match form {
            BodyForm::Omitted => (None, None),
            BodyForm::Base64 => (Some(base64().into()), None),
            BodyForm::Text | BodyForm::Exact => match str::from_utf8(message.body) {
                Ok(text) => (Some(text.into()), None),
                Err(_) if form == BodyForm::Exact => (None, Some(base64())),
                Err(_) => (Some(String::from_utf8_lossy(message.body)), Some(base64())),
            },
        };
        let origin = message.origin.and_then(|encoded| Origin::decode(encoded).ok());
        let (ttl_ms, expire_at_ms) = match message.expiry {
            Some(Expiry::TtlMs(ttl_ms)) => (Some(ttl_ms), None),
            Some(Expiry::ExpireAtMs(at_ms)) => (None, Some(at_ms)),
            None => (None, None),
        };
        Self {
            envelope,
            tag: message.tag,
            keys: message.keys().collect(),
            order_key: message.order_key,
            priority: message.priority,
            properties: message.properties().collect(),
            codec: codec(message.codec),
            ttl_ms,
            expire_at_ms,
            flag: message.flag,
            born_at_ms: message.born_at_ms,
            born_host: message.born_host,
            retries: message.retries,
            origin: origin.as_ref().map(origin_json),
            body,
            body_base64,
        }
    }
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

/// A message that has its place in a queue.
pub fn queued(stored: &StoredMessage, form: BodyForm) -> Value {
    stored_json(stored, Some(stored.offset), form)
}

/// A delayed or transactional message, which has no offset.
pub fn unqueued(stored: &StoredMessage, form: BodyForm) -> Value {
    stored_json(stored, None, form)
}

fn stored_json(stored: &StoredMessage, offset: Option<u64>, form: BodyForm) -> Value {
    let StoredMessage { ref id, ref topic, queue, stored_at_ms, .. } = *stored;
    let encoded =
        stored.message.as_ref().map(|message| message.encode_to_vec()).unwrap_or_default();
    let message = MessageView::parse(&encoded).expect("a view reads whatever prost writes");
    let envelope = Envelope { id, topic, queue, offset, stored_at_ms, attempt: None };
    json!(Record::new(envelope, &message, form))
}

/// How the producer compressed the body, if it did.
pub fn codec(number: i32) -> Option<String> {
    match Codec::try_from(number) {
        Ok(Codec::None) => None,
        Ok(codec) => Some(output::word(codec.as_str_name(), "CODEC_")),
        Err(_) => Some(number.to_string()),
    }
}

/// Why a message became a dead letter.
pub fn reason(origin: &Origin) -> String {
    output::word(origin.reason().as_str_name(), "DEAD_REASON_")
}

fn origin_json(origin: &Origin) -> Value {
    json!({
        "topic": origin.topic,
        "queue": origin.queue,
        "offset": origin.offset,
        "stored_at_ms": origin.stored_at_ms,
        "group": origin.group,
        "member": Some(&origin.member).filter(|member| !member.is_empty()),
        "attempts": origin.attempts,
        "reason": reason(origin),
    })
}
