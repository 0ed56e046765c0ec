//! The protobuf codec of the services, which counts a request's lists before it decodes them.
//!
//! An empty item takes two bytes on the wire and dozens in memory, so a limit on a request's size
//! alone would let one request take hundreds of megabytes.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, skip_field},
};
use tonic::{
    Status,
    codec::{BufferSettings, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::{
    ITEMS_MAX,
    v1::{Error, ErrorCode},
};

/// A repeated field, at any depth.
#[derive(Debug)]
pub struct List {
    pub name: &'static str,
    /// The numbers of the fields that lead to it, and its own.
    pub path: &'static [u32],
    /// Its items are varints, which may be packed into one field.
    pub numbers: bool,
}

/// `build.rs` implements it for every message. Only requests have lists that are counted.
pub trait Lists {
    const LISTS: &[List];
}

include!(concat!(env!("OUT_DIR"), "/lists.rs"));

#[derive(Default)]
pub(crate) struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> tonic::codec::Codec for Codec<T, U>
where
    T: Message + 'static,
    U: Message + Lists + Default + 'static,
{
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = CountingDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffer_settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        CountingDecoder(PhantomData)
    }
}

/// Every open call has two buffers, and most messages are small. They grow for larger ones.
fn buffer_settings() -> BufferSettings {
    BufferSettings::new(512, 32 << 10)
}

pub(crate) struct CountingDecoder<U>(PhantomData<U>);

impl<U: Message + Lists + Default> Decoder for CountingDecoder<U> {
    type Item = U;
    type Error = Status;

    fn buffer_settings(&self) -> BufferSettings {
        buffer_settings()
    }

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        decode(bytes.copy_to_bytes(bytes.remaining())).map(Some)
    }
}

pub(crate) fn decode<U: Message + Lists + Default>(bytes: impl Buf + Clone) -> Result<U, Status> {
    for list in U::LISTS.iter().filter(|_| bytes.remaining() > ITEMS_MAX) {
        let count = count(bytes.clone(), list.path, list.numbers)
            .ok_or_else(|| Status::internal("it is not valid protobuf"))?;
        if count > ITEMS_MAX {
            let cause = format!(
                "the request has {count} items in `{}` and may have {ITEMS_MAX}; split it",
                list.name
            );
            return Err(Error::new(ErrorCode::TooLarge, cause).into());
        }
    }
    U::decode(bytes).map_err(|error| Status::internal(error.to_string()))
}

/// The number of items at `path`, or `None` if `bytes` are malformed.
fn count(mut bytes: impl Buf, path: &[u32], numbers: bool) -> Option<usize> {
    let mut items = 0;
    while bytes.has_remaining() {
        let (field, kind) = decode_key(&mut bytes).ok()?;
        if field != path[0] || kind != WireType::LengthDelimited {
            skip_field(kind, field, &mut bytes, DecodeContext::default()).ok()?;
            items += usize::from(field == path[0]);
            continue;
        }
        let length = prost::decode_length_delimiter(&mut bytes).ok()?;
        let value = (length <= bytes.remaining()).then(|| bytes.copy_to_bytes(length))?;
        items += match &path[1..] {
            [] if numbers => value.iter().filter(|&&byte| byte < 0x80).count(),
            [] => 1,
            inner => count(value, inner, numbers)?,
        };
    }
    Some(items)
}
