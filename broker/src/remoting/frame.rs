//! Reads frames: `i32 length | u8 encoding | u24 header length | header | body`.
//!
//! A command borrows from its frame. Only a JSON string with escapes is copied.

use std::{borrow::Cow, fmt, str::FromStr};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};

use super::{
    codes::{outcome, request},
    reply::Refusal,
};

/// Of a whole frame. Clients hang up on a larger one, too.
pub const FRAME_BYTES_MAX: usize = 16 << 20;
const HEADER_BYTES_MAX: usize = 1 << 20;
const FIELDS_MAX: usize = 256;
pub const RESPONSE: i32 = 1;
pub const ONE_WAY: i32 = 2;

/// Why a connection's bytes are not frames. Nothing after them can be trusted.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error(
        "it announced a frame of {0} bytes, and one takes 8 to {FRAME_BYTES_MAX}; check that the \
         client speaks RocketMQ's Remoting protocol"
    )]
    Length(u64),
    #[error("a header has the unknown encoding {0}; use JSON or RocketMQ's binary encoding")]
    Encoding(u8),
    #[error("a header is over {HEADER_BYTES_MAX} bytes or {FIELDS_MAX} fields")]
    LargeHeader,
    #[error("a length points past the end of its frame")]
    Truncated,
    #[error("a header is not the JSON of a command: it breaks off at column {}", .0.column())]
    Json(#[from] serde_json::Error),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Json = 0,
    Binary = 1,
}

/// A request or a response.
#[derive(Debug, Default, Deserialize)]
pub struct Command<'a> {
    pub code: i32,
    #[serde(default, borrow)]
    pub language: Text<'a>,
    #[serde(default)]
    pub version: i32,
    #[serde(default)]
    pub opaque: i32,
    #[serde(default)]
    pub flag: i32,
    #[serde(default, borrow)]
    pub remark: Text<'a>,
    #[serde(default, borrow, rename = "extFields")]
    pub fields: Fields<'a>,
    #[serde(skip)]
    pub encoding: Encoding,
    #[serde(skip)]
    pub body: &'a [u8],
}

/// A JSON scalar as text. Some clients write numbers where the protocol has strings.
#[derive(Debug, Default)]
pub struct Text<'a>(pub Cow<'a, str>);

#[derive(Debug, Default)]
pub struct Fields<'a>(Vec<(Text<'a>, Text<'a>)>);

impl Fields<'_> {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&*name.0, &*value.0))
    }
}

/// The size of the frame that `bytes` begin with, once they tell it.
pub fn frame_bytes(bytes: &[u8]) -> Result<Option<usize>, Malformed> {
    let Some(&length) = bytes.first_chunk() else { return Ok(None) };
    match u64::from(u32::from_be_bytes(length)) + 4 {
        total if (8..=FRAME_BYTES_MAX as u64).contains(&total) => Ok(Some(total as usize)),
        total => Err(Malformed::Length(total)),
    }
}

impl<'a> Command<'a> {
    /// Reads one whole frame.
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = Cursor(frame);
        rest.i32()?;
        let [encoding, high, middle, low] = rest.array()?;
        let header_bytes = u32::from_be_bytes([0, high, middle, low]) as usize;
        if header_bytes > HEADER_BYTES_MAX {
            return Err(Malformed::LargeHeader);
        }
        let header = rest.take(header_bytes)?;
        let command = match encoding {
            // Checking the text once is quicker than having each string checked.
            0 => match str::from_utf8(header) {
                Ok(header) => serde_json::from_str(header)?,
                Err(_) => serde_json::from_slice(header)?,
            },
            1 => Self::parse_binary(Cursor(header))?,
            _ => return Err(Malformed::Encoding(encoding)),
        };
        Ok(Self { body: rest.0, ..command })
    }

    fn parse_binary(mut header: Cursor<'a>) -> Result<Self, Malformed> {
        let text = |bytes| Text(String::from_utf8_lossy(bytes));
        let code = header.i16()?.into();
        let language = match header.array()? {
            [0] => "JAVA",
            [1] => "CPP",
            [9] => "GO",
            [12] => "RUST",
            _ => "OTHER",
        };
        let (version, opaque, flag) = (header.i16()?.into(), header.i32()?, header.i32()?);
        let remark = text(header.long_bytes()?);
        let (mut rest, mut fields) = (Cursor(header.long_bytes()?), Vec::with_capacity(16));
        while !rest.0.is_empty() {
            if fields.len() == FIELDS_MAX {
                return Err(Malformed::LargeHeader);
            }
            fields.push((text(rest.short_bytes()?), text(rest.long_bytes()?)));
        }
        let (language, fields) = (Text(language.into()), Fields(fields));
        let encoding = Encoding::Binary;
        Ok(Self { code, language, version, opaque, flag, remark, fields, encoding, body: &[] })
    }

    /// Go's client discards some answers, and takes others for success whatever they say.
    pub fn is_from_go(&self) -> bool {
        self.language.0 == "GO"
    }

    /// Java's client 4 takes any refusal of an offset for "no offset", and jumps to the end of the
    /// queue. Go's commits past a message that it sends back, after any answer.
    pub fn mistakes_refusals(&self) -> bool {
        self.code == request::READ_OFFSET || self.code == request::SEND_BACK && self.is_from_go()
    }

    /// A field, unless it is absent or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.fields.0.iter().find(|(own, _)| own.0 == name)?;
        Some(&*value.0).filter(|value| !value.is_empty())
    }

    pub fn text(&self, name: &str) -> Result<&str, Refusal> {
        self.get(name).ok_or_else(|| missing(name))
    }

    pub fn optional<T: FromStr>(&self, name: &str) -> Result<Option<T>, Refusal> {
        let parse = |text: &str| {
            text.parse().map_err(|_| {
                let text = crate::engine::limits::abridged(text);
                Refusal::new(outcome::BAD_PARAMETER, format!("the field {name} cannot be {text:?}"))
            })
        };
        self.get(name).map(parse).transpose()
    }

    pub fn required<T: FromStr>(&self, name: &str) -> Result<T, Refusal> {
        self.optional(name)?.ok_or_else(|| missing(name))
    }

    pub fn json<T: Deserialize<'a>>(&self) -> Result<T, Refusal> {
        serde_json::from_slice(self.body).map_err(|error| {
            let error = crate::engine::limits::abridged(&error.to_string());
            Refusal::new(outcome::BAD_PARAMETER, format!("the body is not valid: {error}"))
        })
    }
}

fn missing(name: &str) -> Refusal {
    Refusal::new(outcome::BAD_PARAMETER, format!("the request lacks the field {name}"))
}

/// Reads big-endian fields off the front of some bytes.
#[derive(Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, bytes: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..bytes).ok_or(Malformed::Truncated)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        Ok(self.take(N)?.try_into().expect("it has that length"))
    }

    pub fn i16(&mut self) -> Result<i16, Malformed> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, Malformed> {
        self.array().map(i32::from_be_bytes)
    }

    /// Bytes behind a length of two bytes.
    pub fn short_bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = u16::from_be_bytes(self.array()?);
        self.take(length.into())
    }

    /// Bytes behind a length of four bytes.
    pub fn long_bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = u32::from_be_bytes(self.array()?);
        self.take(length as usize)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(Text(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Text(text.to_owned().into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(Text(number.to_string().into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(Text(number.to_string().into()))
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Self::Value, E> {
        Ok(Text(if truth { "true" } else { "false" }.into()))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Text::default())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Fields<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FieldsVisitor)
    }
}

struct FieldsVisitor;

impl<'de> Visitor<'de> for FieldsVisitor {
    type Value = Fields<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = Vec::with_capacity(16);
        while let Some(field) = map.next_entry()? {
            if fields.len() == FIELDS_MAX {
                return Err(de::Error::custom("too many fields"));
            }
            fields.push(field);
        }
        Ok(Fields(fields))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Fields::default())
    }
}
