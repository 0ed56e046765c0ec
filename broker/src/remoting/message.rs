//! Turns what a producer sent into the broker's own messages.
//!
//! The id, tag, keys, order key and priority move from the properties into their fields. One that
//! its field does not allow stays a property, so a Remoting consumer still gets it back as it was sent.

use apogee_proto::{batch, v1::Codec};
use bytes::BufMut;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};

use super::{
    codes::{outcome, property, system_flag},
    frame::{Cursor, Malformed},
    reply::Refusal,
};
use crate::engine::limits::{self, BATCH_MESSAGES_MAX, ID_BYTES_MAX, ORDER_KEY_BYTES_MAX};

/// Keys with odd spacing are also kept as they were written, up to this size.
const ODD_KEYS_BYTES_MAX: usize = 4 << 10;

/// The numbers of the fields of `apogee.v1.Message`.
mod field {
    pub const BODY: u32 = 1;
    pub const ID: u32 = 2;
    pub const TAG: u32 = 3;
    pub const KEYS: u32 = 4;
    pub const ORDER_KEY: u32 = 5;
    pub const PROPERTIES: u32 = 6;
    pub const DELAY_MS: u32 = 7;
    pub const DELIVER_AT_MS: u32 = 8;
    pub const DELAY_LEVEL: u32 = 9;
    pub const CODEC: u32 = 12;
    pub const FLAG: u32 = 13;
    pub const BORN_AT_MS: u32 = 14;
    pub const BORN_HOST: u32 = 15;
    pub const RETRIES: u32 = 17;
    pub const PRIORITY: u32 = 18;
}

/// What a request's header says of all its messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shared<'a> {
    pub system_flag: i32,
    pub born_at_ms: u64,
    pub born_host: &'a str,
    pub retries: u32,
}

/// What a message's properties ask of the broker, besides what the message itself holds.
#[derive(Debug, Default)]
pub struct Wishes<'a> {
    pub id: &'a str,
    pub delayed: bool,
    pub half: bool,
    pub producer_group: Option<&'a str>,
    pub check_after_seconds: Option<u64>,
    pub reply_to: Option<&'a str>,
}

/// Builds batches. It keeps a buffer from one message to the next.
#[derive(Debug, Default)]
pub struct Encoder {
    envelope: Vec<u8>,
}

/// The pairs of `name 0x01 value 0x02`, but for empty ones, which clients drop too.
pub fn properties(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = text.split('\u{2}').filter_map(|pair| pair.split_once('\u{1}'));
    pairs.filter(|(name, value)| !name.is_empty() && !value.is_empty())
}

impl Encoder {
    /// Appends the messages of a batch send's body to `batch`.
    pub fn push_all(
        &mut self,
        batch: &mut Vec<u8>,
        shared: Shared<'_>,
        body: &[u8],
    ) -> Result<(), Refusal> {
        let mut rest = Cursor(body);
        for place in 0..=BATCH_MESSAGES_MAX {
            if rest.0.is_empty() {
                break;
            }
            let (flag, body, properties) = entry(&mut rest).map_err(|_| {
                illegal(format!("message {place} of the batch runs past the end of the request"))
            })?;
            self.push(batch, shared, flag, body, &String::from_utf8_lossy(properties))?;
        }
        Ok(())
    }

    /// Appends one message to `batch`.
    pub fn push<'a>(
        &mut self,
        batch: &mut Vec<u8>,
        shared: Shared<'_>,
        flag: i32,
        body: &[u8],
        text: &'a str,
    ) -> Result<Wishes<'a>, Refusal> {
        let out = &mut self.envelope;
        out.clear();
        let (mut wishes, mut order_key, mut delays) = (Wishes::default(), None, [0; 4]);
        let mut priority = None;
        for (name, value) in properties(text) {
            match name {
                property::ID if is_plain(value, ID_BYTES_MAX) => {
                    wishes.id = value;
                    put_text(out, field::ID, value);
                    continue;
                }
                property::TAG if is_tag(value) => {
                    put_text(out, field::TAG, value);
                    continue;
                }
                property::KEYS if is_plain(value, usize::MAX) => {
                    let keys = value.split(' ');
                    let words = keys.clone().filter(|key| !key.is_empty());
                    words.for_each(|key| put_text(out, field::KEYS, key));
                    if value.len() > ODD_KEYS_BYTES_MAX || !{ keys }.any(str::is_empty) {
                        continue;
                    }
                }
                property::ORDER_KEY => {
                    order_key = Some(value);
                    continue;
                }
                property::PRIORITY => {
                    priority = Some(value);
                    continue;
                }
                property::WAIT => continue,
                property::DELAY_LEVEL => delays[0] = count(name, value)?.min(u32::MAX.into()),
                property::DELAY_SECONDS => delays[1] = count(name, value)?.saturating_mul(1000),
                property::DELAY_MS => delays[2] = count(name, value)?,
                property::DELIVER_AT_MS => delays[3] = count(name, value)?,
                property::HALF => wishes.half = value.eq_ignore_ascii_case("true"),
                property::PRODUCER_GROUP => wishes.producer_group = Some(value),
                property::CHECK_AFTER_SECONDS => wishes.check_after_seconds = value.parse().ok(),
                property::REPLY_TO => wishes.reply_to = Some(value),
                _ => {}
            }
            put_property(out, name, value);
        }
        let kinds = [field::DELAY_LEVEL, field::DELAY_MS, field::DELAY_MS, field::DELIVER_AT_MS];
        if let Some((kind, amount)) = kinds.into_iter().zip(delays).find(|&(_, own)| own > 0) {
            put_number(out, kind, amount);
            wishes.delayed = true;
        }
        match order_key {
            Some(key) if !wishes.delayed && is_plain(key, ORDER_KEY_BYTES_MAX) => {
                put_text(out, field::ORDER_KEY, key)
            }
            Some(key) => put_property(out, property::ORDER_KEY, key),
            None => {}
        }
        match priority.map(|text| (text, text.parse::<u32>())) {
            Some((_, Ok(number))) if order_key.is_none() => {
                encode_key(field::PRIORITY, WireType::Varint, out);
                encode_varint(number.into(), out);
            }
            Some((text, _)) => put_property(out, property::PRIORITY, text),
            None => {}
        }
        put_number(out, field::CODEC, codec(shared.system_flag)? as u64);
        put_number(out, field::FLAG, i64::from(flag) as u64);
        put_number(out, field::BORN_AT_MS, shared.born_at_ms);
        put_text(out, field::BORN_HOST, shared.born_host);
        put_number(out, field::RETRIES, shared.retries.into());
        put_length(out, field::BODY, body.len());
        batch::push_encoded(batch, &[out, body]);
        Ok(wishes)
    }
}

/// The flag, body and properties of a batch's next message.
fn entry<'a>(rest: &mut Cursor<'a>) -> Result<(i32, &'a [u8], &'a [u8]), Malformed> {
    // Its size, magic and checksum, which clients fill in differently.
    rest.take(12)?;
    Ok((rest.i32()?, rest.long_bytes()?, rest.short_bytes()?))
}

fn codec(flags: i32) -> Result<Codec, Refusal> {
    match flags & system_flag::CODEC {
        _ if flags & system_flag::COMPRESSED == 0 => Ok(Codec::None),
        0 | system_flag::ZLIB => Ok(Codec::Zlib),
        system_flag::LZ4 => Ok(Codec::Lz4),
        system_flag::ZSTD => Ok(Codec::Zstd),
        _ => Err(illegal("the body's compression is unknown; use zlib, LZ4 or zstd".into())),
    }
}

/// A property that is a number, where any below zero means none.
fn count(name: &str, value: &str) -> Result<u64, Refusal> {
    let number: i64 = value.parse().map_err(|_| {
        illegal(format!("{name} is {:?}; set it to a whole number", limits::abridged(value)))
    })?;
    Ok(number.max(0) as u64)
}

fn is_plain(text: &str, bytes_max: usize) -> bool {
    text.len() <= bytes_max && !text.bytes().any(|byte| byte.is_ascii_control())
}

fn is_tag(text: &str) -> bool {
    is_plain(text, usize::MAX) && limits::check_tag(text).is_ok()
}

fn illegal(remark: String) -> Refusal {
    Refusal::new(outcome::ILLEGAL_MESSAGE, remark)
}

fn put_number(out: &mut Vec<u8>, field: u32, number: u64) {
    if number != 0 {
        encode_key(field, WireType::Varint, out);
        encode_varint(number, out);
    }
}

fn put_length(out: &mut Vec<u8>, field: u32, bytes: usize) {
    encode_key(field, WireType::LengthDelimited, out);
    encode_varint(bytes as u64, out);
}

fn put_text(out: &mut Vec<u8>, field: u32, text: &str) {
    put_length(out, field, text.len());
    out.put_slice(text.as_bytes());
}

fn put_property(out: &mut Vec<u8>, name: &str, value: &str) {
    let bytes = |text: &str| 1 + encoded_len_varint(text.len() as u64) + text.len();
    put_length(out, field::PROPERTIES, bytes(name) + bytes(value));
    put_text(out, 1, name);
    put_text(out, 2, value);
}
