//! Writes stored messages as the records that consumers decode.
//!
//! Java's client drops a record that it cannot decode, and the rest of the pull with it, without a
//! word. So every stored message must make a sound record: the engine's limits keep topics and
//! properties short enough, and a body is marked compressed only if it begins as its codec says.

use std::{
    borrow::Cow,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use apogee_proto::{
    MessageView,
    v1::{self, Codec, message::Delay},
};
use apogee_storage::QueueId;
use bytes::BufMut;
use prost::Message as _;

use super::{
    CLUSTER, REGION,
    codes::{outcome, property, system_flag},
    reply::{BODY_BYTES_MAX, Refusal},
};
use crate::{
    codecs,
    engine::{QueueKind, excerpt::Single},
};

const MAGIC: u32 = 0xDAA3_20A7;
/// The largest body whose record surely fits in a frame.
const MESSAGE_BYTES_MAX: usize = BODY_BYTES_MAX - (33 << 10);
const NO_HOST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// Writes records of one topic.
#[derive(Debug)]
pub struct Records<'a> {
    topic: &'a str,
    store_host: SocketAddr,
    /// The last born host, as neighbours mostly share theirs.
    born: (String, Option<SocketAddr>),
}

/// Appends the id by which clients name a stored copy: its store host and number, in hexadecimal.
pub fn put_copy_id(out: &mut Vec<u8>, store_host: SocketAddr, number: u64) {
    let mut put = |bytes: &[u8]| {
        let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        out.extend(digits.map(|digit| b"0123456789ABCDEF"[usize::from(digit)]));
    };
    match store_host.ip() {
        IpAddr::V4(ip) => put(&ip.octets()),
        IpAddr::V6(ip) => put(&ip.octets()),
    }
    put(&u32::from(store_host.port()).to_be_bytes());
    put(&number.to_be_bytes());
}

pub fn copy_id(store_host: SocketAddr, number: u64) -> String {
    let mut id = Vec::new();
    put_copy_id(&mut id, store_host, number);
    String::from_utf8(id).expect("digits are text")
}

impl<'a> Records<'a> {
    pub fn new(topic: &'a str, store_host: SocketAddr) -> Self {
        Self { topic, store_host, born: Default::default() }
    }

    /// Appends the record of `stored`, with `extra` properties. Fails if no frame could hold it.
    pub fn put(
        &mut self,
        out: &mut Vec<u8>,
        stored: Single<'_>,
        extra: &[(&str, &str)],
    ) -> Result<(), Refusal> {
        let message = stored.view();
        let (body, mut flags, foreign_codec) = body(&message);
        if body.len() > MESSAGE_BYTES_MAX {
            return Err(Refusal::new(
                outcome::FAILED,
                format!(
                    "message {} of topic {:?} is {} bytes, which is more than a Remoting client \
                     can take; read it over gRPC, and move the group past it",
                    stored.id(),
                    self.topic,
                    body.len()
                ),
            ));
        }
        if self.born.0 != message.born_host {
            self.born.0.replace_range(.., message.born_host);
            self.born.1 = message.born_host.parse().ok();
        }
        let born_host = self.born.1.unwrap_or(NO_HOST);
        flags |= if born_host.is_ipv6() { system_flag::BORN_HOST_V6 } else { 0 };
        flags |= if self.store_host.is_ipv6() { system_flag::STORE_HOST_V6 } else { 0 };
        let (queue, stored_at_ms) = (QueueId(stored.run.queue), stored.run.stored_at_ms);

        let start = out.len();
        out.reserve(body.len() + 512);
        out.put_u32(0);
        out.put_u32(MAGIC);
        out.put_u32(crc32fast::hash(&body) & 0x7FFF_FFFF);
        out.put_u32(QueueKind::destination(queue).0);
        out.put_i32(message.flag);
        out.put_u64(stored.offset);
        out.put_u64(stored.number);
        let flags_at = out.len();
        out.put_i32(0);
        out.put_u64(if message.born_at_ms == 0 { stored_at_ms } else { message.born_at_ms });
        put_host(out, born_host);
        out.put_u64(stored_at_ms);
        put_host(out, self.store_host);
        out.put_u32(message.retries.min(i32::MAX as u32));
        out.put_u64(0);
        out.put_u32(body.len() as u32);
        out.put_slice(&body);
        out.put_u8(self.topic.len() as u8);
        out.put_slice(self.topic.as_bytes());
        let properties_at = out.len();
        out.put_u16(0);
        if put_properties(out, &message, stored.number) {
            let half = matches!(QueueKind::of(queue), QueueKind::Halves(_));
            flags |= if half { system_flag::PREPARED } else { system_flag::COMMIT };
        }
        if self.born.1.is_none() {
            put_property(out, property::BORN_HOST, message.born_host);
        }
        put_property(out, property::CODEC, foreign_codec);
        extra.iter().for_each(|(name, value)| put_property(out, name, value));

        let properties = i16::try_from(out.len() - properties_at - 2).expect("intake limits them");
        out[properties_at..][..2].copy_from_slice(&properties.to_be_bytes());
        out[flags_at..][..4].copy_from_slice(&flags.to_be_bytes());
        let size = (out.len() - start) as u32;
        out[start..][..4].copy_from_slice(&size.to_be_bytes());
        Ok(())
    }
}

/// The body as clients can take it, its system flags, and the name of a codec that they cannot undo.
fn body<'a>(message: &MessageView<'a>) -> (Cow<'a, [u8]>, i32, &'static str) {
    let body = message.body;
    let marked = |codec| (body.into(), system_flag::COMPRESSED | codec, "");
    let foreign = |name| (body.into(), 0, name);
    match (Codec::try_from(message.codec), body) {
        (Ok(Codec::None), _) => (body.into(), 0, ""),
        (Ok(Codec::Zlib), &[method, flags, ..])
            if method & 15 == 8 && u16::from_be_bytes([method, flags]) % 31 == 0 =>
        {
            marked(system_flag::ZLIB)
        }
        (Ok(Codec::Lz4), [0x04, 0x22, 0x4D, 0x18, ..]) => marked(system_flag::LZ4),
        (Ok(Codec::Zstd), [0x28, 0xB5, 0x2F, 0xFD, ..]) => marked(system_flag::ZSTD),
        (Ok(Codec::Gzip), _) => match codecs::inflate(message.codec, body, MESSAGE_BYTES_MAX) {
            Ok(plain) => (plain.map_or(body.into(), Cow::Owned), 0, ""),
            Err(name) => foreign(name),
        },
        (Ok(Codec::Zlib), _) => foreign("zlib"),
        (Ok(Codec::Lz4), _) => foreign("lz4"),
        (Ok(Codec::Zstd), _) => foreign("zstd"),
        (Err(_), _) => foreign("unknown"),
    }
}

/// Where a name repeats, clients keep the last value. Returns whether it was sent in a transaction.
fn put_properties(out: &mut Vec<u8>, message: &MessageView<'_>, number: u64) -> bool {
    let mut digits = itoa::Buffer::new();
    if message.id.is_empty() {
        put_property(out, property::ID, digits.format(number));
    }
    if message.key_count > 0 {
        out.put_slice(property::KEYS.as_bytes());
        for (nth, key) in message.keys().enumerate() {
            out.put_u8(if nth == 0 { 1 } else { b' ' });
            out.put_slice(key.as_bytes());
        }
        out.put_u8(2);
    }
    let (mut transactional, mut shows_delay) = (false, false);
    for (name, value) in message.properties() {
        match name {
            property::HALF => transactional = value == "true",
            property::DELAY_LEVEL
            | property::DELAY_SECONDS
            | property::DELAY_MS
            | property::DELIVER_AT_MS => shows_delay = true,
            _ => {}
        }
        put_property(out, name, value);
    }
    match message.delay.filter(|_| !shows_delay && message.origin.is_none()) {
        Some(Delay::DelayMs(ms @ 1..)) => put_property(out, property::DELAY_MS, digits.format(ms)),
        Some(Delay::DeliverAtMs(ms @ 1..)) => {
            put_property(out, property::DELIVER_AT_MS, digits.format(ms))
        }
        _ => {}
    }
    if let Some(origin) = message.origin.and_then(|origin| v1::Origin::decode(origin).ok()) {
        put_property(out, property::FIRST_TOPIC, &origin.topic);
    }
    if let Some(priority) = message.priority {
        put_property(out, property::PRIORITY, digits.format(priority));
    }
    put_property(out, property::ID, message.id);
    put_property(out, property::TAG, message.tag);
    put_property(out, property::ORDER_KEY, message.order_key);
    put_property(out, property::CLUSTER, CLUSTER);
    put_property(out, property::REGION, REGION);
    put_property(out, property::TRACE, "true");
    transactional
}

#[inline]
fn put_property(out: &mut Vec<u8>, name: &str, value: &str) {
    if !value.is_empty() {
        out.extend_from_slice(name.as_bytes());
        out.push(1);
        out.extend_from_slice(value.as_bytes());
        out.push(2);
    }
}

fn put_host(out: &mut Vec<u8>, host: SocketAddr) {
    match host.ip() {
        IpAddr::V4(ip) => out.put_slice(&ip.octets()),
        IpAddr::V6(ip) => out.put_slice(&ip.octets()),
    }
    out.put_u32(host.port().into());
}
