//! Turns what a producer sent into the broker's own message.
//!
//! RocketMQ is stricter with these SDKs than the engine is, and has a code for each fault. Programs
//! match those codes, so its checks are made here first.

use apogee_proto::{
    rocketmq::{self, Code, Encoding, SystemProperties},
    v1::{self, Codec, message::Delay},
};
use bytes::Bytes;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use super::{
    status::{Answer, Refusal},
    wire,
};
use crate::{
    engine::{
        limits::{
            BORN_HOST_BYTES_MAX, ENVELOPE_BYTES_MAX, ID_BYTES_MAX, PROPERTIES_MAX, abridged,
            check_tag,
        },
        message_type::MessageType,
    },
    remoting::property,
};

const BODY_FIELD: u32 = 4;
const MESSAGE_GROUP_BYTES_MAX: usize = 63;
/// Of the properties, the tag and the keys together.
const PROPERTY_BYTES_MAX: usize = 16 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];

/// The properties in which RocketMQ keeps its own facts, in ascending order.
#[rustfmt::skip]
const RESERVED: [&str; 55] = [
    "1ST_POP_TIME", "ARRIVE_TIME", "BORN_TIMESTAMP", "BUYER_ID", "CLUSTER", "CONSUME_START_TIME",
    "CORRECTION_FLAG", "CORRELATION_ID", "DELAY", "DLQ_ORIGIN_MESSAGE_ID", "DLQ_ORIGIN_TOPIC",
    "DUP_INFO", "EXTEND_UNIQ_INFO", "INNER_MULTI_QUEUE_OFFSET", "INSTANCE_ID", "KEYS", "MAX_OFFSET",
    "MAX_RECONSUME_TIMES", "MIN_OFFSET", "MQ2_FLAG", "MSG_REGION", "MSG_TYPE", "ORIGIN_GROUP",
    "ORIGIN_MESSAGE_ID", "PGROUP", "POP_CK", "POP_CK_OFFSET", "PUSH_REPLY_TIME", "REAL_QID",
    "REAL_TOPIC", "RECONSUME_TIME", "REPLY_TO_CLIENT", "RETRY_TOPIC", "TAGS", "TIMER_DELAY_LEVEL",
    "TIMER_DELAY_MS", "TIMER_DELAY_SEC", "TIMER_DELIVER_MS", "TIMER_DEL_UNIQKEY", "TIMER_DEQUEUE_MS",
    "TIMER_ENQUEUE_MS", "TIMER_OUT_MS", "TIMER_ROLL_TIMES", "TRACE_ON", "TRANSFER_FLAG", "TRAN_MSG",
    "TRAN_PREPARED_QUEUE_OFFSET", "TTL", "UNIQ_KEY", "WAIT", "_SYS_MSG_PRIORITY_", "__BORNHOST",
    "__CRC32#", "__LITE_TOPIC", "__SHARDINGKEY",
];

/// A message that has passed RocketMQ's checks.
#[derive(Debug)]
pub struct Inbound {
    pub topic: Option<rocketmq::Resource>,
    pub message: v1::Message,
    pub kind: MessageType,
    /// When to first ask about its transaction, or 0.
    pub check_after_ms: u64,
}

impl Inbound {
    /// `accepted` says whether a topic takes a type.
    pub fn suits(&self, accepted: &[MessageType]) -> bool {
        // Node's SDK calls a message of priority 0 a normal one.
        let unranked = self.kind == MessageType::Priority && self.message.priority == Some(0);
        accepted.contains(&self.kind) || unranked && accepted.contains(&MessageType::Normal)
    }
}

pub fn wire_type(kind: MessageType) -> rocketmq::MessageType {
    match kind {
        MessageType::Normal => rocketmq::MessageType::Normal,
        MessageType::Fifo => rocketmq::MessageType::Fifo,
        MessageType::Delay => rocketmq::MessageType::Delay,
        MessageType::Transaction => rocketmq::MessageType::Transaction,
        MessageType::Priority => rocketmq::MessageType::Priority,
    }
}

pub fn read(encoded: Bytes) -> Answer<Inbound> {
    check_envelope(&encoded)?;
    let rocketmq::Message { topic, user_properties: mut properties, system_properties, body } =
        wire::decode(encoded)?;
    let system = system_properties.unwrap_or_default();
    if !system.lite_topic().is_empty() || system.message_type() == rocketmq::MessageType::Lite {
        return Err(Refusal::lite());
    }
    if body.is_empty() {
        return Err(Refusal::new(
            Code::MessageBodyEmpty,
            "the body is empty; give it a byte at least",
        ));
    }
    check_fields(&system)?;
    check_properties(&system, &properties)?;
    let priority = system.priority.map(u32::try_from).transpose();
    let priority = priority.map_err(|_| Refusal::bad("the priority is negative; use 0 or more"))?;

    let transactional = system.message_type() == rocketmq::MessageType::Transaction;
    if transactional {
        properties.insert(property::HALF.into(), "true".into());
    }
    let codec = match system.body_encoding() {
        Encoding::Gzip if body.starts_with(&GZIP_MAGIC) => Codec::Gzip,
        Encoding::Gzip => Codec::Zlib,
        Encoding::Identity | Encoding::Unspecified => Codec::None,
    };
    if let Some(context) = system.trace_context.filter(|context| !context.is_empty()) {
        properties.insert(property::TRACE_CONTEXT.into(), context);
    }
    let mut born_host = system.born_host;
    born_host.truncate(born_host.floor_char_boundary(BORN_HOST_BYTES_MAX));
    let due_ms = system.delivery_timestamp.map(|due| millis(due.seconds, due.nanos).max(1));
    let order_key = system.message_group.unwrap_or_default();
    let message = v1::Message {
        body,
        id: system.message_id,
        tag: system.tag.unwrap_or_default(),
        keys: system.keys,
        priority: priority.filter(|&own| own > 0 || order_key.is_empty()),
        order_key,
        properties,
        delay: due_ms.map(Delay::DeliverAtMs),
        codec: codec.into(),
        born_at_ms: system.born_timestamp.map_or(0, |born| millis(born.seconds, born.nanos)),
        born_host,
        ..Default::default()
    };
    let kind =
        MessageType::of(transactional, due_ms.is_some(), &message.order_key, message.priority);
    let check_after = system.orphaned_transaction_recovery_duration;
    let check_after_ms = check_after.map_or(0, |after| millis(after.seconds, after.nanos));
    Ok(Inbound { topic, message, kind, check_after_ms })
}

/// Rounded up, so that nothing falls due early. A negative time counts as 0.
pub fn millis(seconds: i64, nanos: i32) -> u64 {
    let nanos = i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
    (nanos.max(0) as u128).div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// An empty key takes two bytes on the wire and dozens in memory, so this comes before decoding.
fn check_envelope(mut encoded: &[u8]) -> Answer<()> {
    let mut envelope_bytes = 0;
    while encoded.len() > ENVELOPE_BYTES_MAX - envelope_bytes {
        let before = encoded.len();
        let (field, kind) = decode_key(&mut encoded).map_err(wire::unreadable)?;
        skip_field(kind, field, &mut encoded, DecodeContext::default())
            .map_err(wire::unreadable)?;
        envelope_bytes += if field == BODY_FIELD { 1 } else { before - encoded.len() };
        if envelope_bytes > ENVELOPE_BYTES_MAX {
            return Err(too_large());
        }
    }
    Ok(())
}

fn check_fields(system: &SystemProperties) -> Answer<()> {
    check_word(Code::IllegalMessageId, "the message id", &system.message_id, ID_BYTES_MAX)?;
    for key in &system.keys {
        check_word(Code::IllegalMessageKey, "a key", key, usize::MAX)?;
    }
    if !system.message_group().is_empty() {
        let (code, what) = (Code::IllegalMessageGroup, "the message group");
        check_word(code, what, system.message_group(), MESSAGE_GROUP_BYTES_MAX)?;
    }
    let tag = system.tag();
    if !tag.is_empty() {
        check_word(Code::IllegalMessageTag, "the tag", tag, usize::MAX)?;
    }
    check_tag(tag).map_err(|cause| Refusal::new(Code::IllegalMessageTag, cause))
}

fn check_properties(
    system: &SystemProperties,
    properties: &std::collections::BTreeMap<String, String>,
) -> Answer<()> {
    let code = Code::IllegalMessagePropertyKey;
    let mut bytes = system.tag().len() + system.keys.iter().map(String::len).sum::<usize>();
    for (name, value) in properties {
        if RESERVED.binary_search(&name.as_str()).is_ok() {
            let cause =
                format!("the property name {name:?} is reserved by RocketMQ; choose another");
            return Err(Refusal::new(code, cause));
        }
        check_word(code, "a property's name", name, usize::MAX)?;
        check_plain(code, "a property's value", value)?;
        bytes += name.len() + value.len();
    }
    if properties.len() > PROPERTIES_MAX || bytes > PROPERTY_BYTES_MAX {
        Err(too_large())
    } else {
        Ok(())
    }
}

fn too_large() -> Refusal {
    let cause = format!(
        "a message may have {PROPERTIES_MAX} properties, of {PROPERTY_BYTES_MAX} bytes together with \
         its tag and keys, and this one has more; move some into the body"
    );
    Refusal::new(Code::MessagePropertiesTooLarge, cause)
}

fn check_word(code: Code, what: &str, text: &str, bytes_max: usize) -> Answer<()> {
    if text.trim().is_empty() {
        return Err(Refusal::new(code, format!("{what} is blank; give it some text")));
    }
    if text.len() > bytes_max {
        let cause = format!("{what} is {} bytes and may be {bytes_max}; shorten it", text.len());
        return Err(Refusal::new(code, cause));
    }
    check_plain(code, what, text)
}

fn check_plain(code: Code, what: &str, text: &str) -> Answer<()> {
    if text.bytes().any(|byte| byte.is_ascii_control()) {
        let text = abridged(text);
        let cause = format!("{what}, {text:?}, holds a control character; remove or encode it");
        return Err(Refusal::new(code, cause));
    }
    Ok(())
}
