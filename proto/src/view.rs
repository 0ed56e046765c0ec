//! Reads an encoded `Message` in place.
//!
//! Whatever parses with no unknown field, a protobuf library decodes to the same values, so a
//! message that the broker has checked can never break a consumer's decoder.

use prost::encoding::decode_varint;

use crate::v1::message::{Delay, Expiry};

/// Why some bytes are not a batch or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a batch may hold only field 1, its messages")]
    NotABatch,
    #[error("a field is cut short")]
    Truncated,
    #[error("a text field is not UTF-8")]
    NotUtf8,
    #[error("field {0} is unknown or has the wrong type")]
    UnknownField(u64),
}

/// The fields of a `Message`, borrowed from its encoding. See `message.proto` for their meaning.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageView<'a> {
    pub body: &'a [u8],
    pub id: &'a str,
    pub tag: &'a str,
    pub order_key: &'a str,
    pub delay: Option<Delay>,
    pub expiry: Option<Expiry>,
    pub codec: i32,
    pub flag: i32,
    pub born_at_ms: u64,
    pub born_host: &'a str,
    /// The encoded `Origin`, which only the broker writes.
    pub origin: Option<&'a [u8]>,
    pub retries: u32,
    pub priority: Option<u32>,
    /// A field that this version does not know. Readers pass over it. The broker refuses it, as
    /// ignoring one could drop a promise that its sender relies on.
    pub unknown_field: Option<u64>,
    pub key_count: usize,
    pub property_count: usize,
    encoded: &'a [u8],
}

const KEYS: u64 = 4;
const PROPERTIES: u64 = 6;

impl<'a> MessageView<'a> {
    /// Checks `encoded` and borrows its fields.
    #[inline]
    pub fn parse(encoded: &'a [u8]) -> Result<Self, Malformed> {
        let mut view = Self { encoded, ..Self::default() };
        let mut rest = encoded;
        while !rest.is_empty() {
            match take_field(&mut rest)? {
                (1, Value::Bytes(body)) => view.body = body,
                (2, Value::Bytes(id)) => view.id = text(id)?,
                (3, Value::Bytes(tag)) => view.tag = text(tag)?,
                (KEYS, Value::Bytes(key)) => {
                    text(key)?;
                    view.key_count += 1;
                }
                (5, Value::Bytes(key)) => view.order_key = text(key)?,
                (PROPERTIES, Value::Bytes(entry)) => {
                    let (name, value) = property(entry)?;
                    text(name).and(text(value))?;
                    view.property_count += 1;
                }
                (7, Value::Number(ms)) => view.delay = Some(Delay::DelayMs(ms)),
                (8, Value::Number(ms)) => view.delay = Some(Delay::DeliverAtMs(ms)),
                (9, Value::Number(level)) => view.delay = Some(Delay::DelayLevel(level as u32)),
                (10, Value::Number(ms)) => view.expiry = Some(Expiry::TtlMs(ms)),
                (11, Value::Number(ms)) => view.expiry = Some(Expiry::ExpireAtMs(ms)),
                (12, Value::Number(codec)) => view.codec = codec as i32,
                (13, Value::Number(flag)) => view.flag = flag as i32,
                (14, Value::Number(ms)) => view.born_at_ms = ms,
                (15, Value::Bytes(host)) => view.born_host = text(host)?,
                (16, Value::Bytes(origin)) => view.origin = Some(origin),
                (17, Value::Number(retries)) => view.retries = retries as u32,
                (18, Value::Number(priority)) => view.priority = Some(priority as u32),
                (field, _) => view.unknown_field = Some(field),
            }
        }
        Ok(view)
    }

    /// The bytes that were parsed.
    pub fn encoded(&self) -> &'a [u8] {
        self.encoded
    }

    /// The lookup keys.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.repeated(KEYS, self.key_count).filter_map(|key| text(key).ok())
    }

    /// The properties as they were written. Should a name repeat, its last value counts.
    pub fn properties(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.raw_properties().filter_map(|(name, value)| text(name).ok().zip(text(value).ok()))
    }

    /// The value of one property.
    pub fn property(&self, name: &str) -> Option<&'a str> {
        let (_, value) = self.raw_properties().filter(|(own, _)| *own == name.as_bytes()).last()?;
        text(value).ok()
    }

    fn raw_properties(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        self.repeated(PROPERTIES, self.property_count).filter_map(|entry| property(entry).ok())
    }

    fn repeated(&self, wanted: u64, count: usize) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.encoded;
        std::iter::from_fn(move || take_field(&mut rest).ok())
            .filter_map(move |field| match field {
                (number, Value::Bytes(bytes)) if number == wanted => Some(bytes),
                _ => None,
            })
            .take(count)
    }
}

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Fixed,
}

#[inline]
fn take_field<'a>(rest: &mut &'a [u8]) -> Result<(u64, Value<'a>), Malformed> {
    let key = take_varint(rest)?;
    let value = match key & 7 {
        0 => Value::Number(take_varint(rest)?),
        2 => Value::Bytes(take_delimited(rest)?),
        1 => rest.split_off(..8).map(|_| Value::Fixed).ok_or(Malformed::Truncated)?,
        5 => rest.split_off(..4).map(|_| Value::Fixed).ok_or(Malformed::Truncated)?,
        _ => return Err(Malformed::UnknownField(key >> 3)),
    };
    Ok((key >> 3, value))
}

#[inline]
pub(crate) fn take_delimited<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = usize::try_from(take_varint(rest)?).map_err(|_| Malformed::Truncated)?;
    rest.split_off(..length).ok_or(Malformed::Truncated)
}

#[inline]
fn take_varint(rest: &mut &[u8]) -> Result<u64, Malformed> {
    decode_varint(rest).map_err(|_| Malformed::Truncated)
}

#[inline]
fn property(mut entry: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let (mut name, mut value) = (None, None);
    while !entry.is_empty() {
        match take_field(&mut entry)? {
            (1, Value::Bytes(bytes)) if name.is_none() => name = Some(bytes),
            (2, Value::Bytes(bytes)) if value.is_none() => value = Some(bytes),
            _ => return Err(Malformed::UnknownField(PROPERTIES)),
        }
    }
    Ok((name.unwrap_or_default(), value.unwrap_or_default()))
}

#[inline]
fn text(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed::NotUtf8)
}

#[cfg(test)]
mod tests {
    use prost::Message as _;

    use super::*;
    use crate::{batch, v1};

    fn full_message() -> v1::Message {
        v1::Message {
            body: "order 7 paid".into(),
            id: "o-7".into(),
            tag: "paid".into(),
            keys: vec!["7".into(), "café".into()],
            order_key: "customer-1".into(),
            properties: [("region".into(), "eu".into()), ("empty".into(), String::new())].into(),
            delay: Some(Delay::DelayLevel(3)),
            expiry: Some(Expiry::TtlMs(60_000)),
            codec: v1::Codec::Zstd.into(),
            flag: -4,
            born_at_ms: 1_700_000_000_000,
            born_host: "shop:4000".into(),
            retries: 2,
            priority: Some(0),
            origin: None,
        }
    }

    fn owned(view: &MessageView<'_>) -> v1::Message {
        v1::Message {
            body: view.body.to_vec().into(),
            id: view.id.into(),
            tag: view.tag.into(),
            keys: view.keys().map(Into::into).collect(),
            order_key: view.order_key.into(),
            properties: view.properties().map(|(k, v)| (k.into(), v.into())).collect(),
            delay: view.delay,
            expiry: view.expiry,
            codec: view.codec,
            flag: view.flag,
            born_at_ms: view.born_at_ms,
            born_host: view.born_host.into(),
            retries: view.retries,
            priority: view.priority,
            origin: None,
        }
    }

    #[test]
    fn a_view_shows_every_field_of_each_message_in_a_batch() {
        let messages = vec![full_message(), v1::Message::default(), full_message()];
        let bytes = v1::Batch { messages: messages.clone() }.encode_to_vec();
        let seen: Vec<_> = batch::frames(&bytes)
            .map(|frame| owned(&MessageView::parse(frame.unwrap().message).unwrap()))
            .collect();
        assert_eq!(seen, messages);
    }

    #[test]
    fn a_field_from_a_later_version_is_named_and_hides_no_other() {
        let bytes = [&b"\xF8\x07\x01\xFD\x07four"[..], &full_message().encode_to_vec()].concat();
        let view = MessageView::parse(&bytes).unwrap();
        assert_eq!((view.unknown_field, owned(&view)), (Some(127), full_message()));
    }

    #[test]
    fn whatever_a_view_accepts_prost_decodes_to_the_same_values() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut accepted, mut refused) = (0, 0);
        for _ in 0..20_000 {
            let mut bytes = full_message().encode_to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
            match MessageView::parse(&bytes) {
                Ok(view) if view.origin.is_none() && view.unknown_field.is_none() => {
                    assert_eq!(v1::Message::decode(&bytes[..]).unwrap(), owned(&view));
                    accepted += 1;
                }
                _ => refused += 1,
            }
        }
        assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
    }
}
