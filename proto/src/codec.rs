//! The protobuf codec of the services, which counts a request's lists before it decodes them.
//!
//! An empty item takes two bytes on the wire and dozens in memory, so a limit on a request's size
//! alone would let one request take hundreds of megabytes.

use bytes::Buf;
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, skip_field},
};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use crate::{
    ITEMS_MAX,
    v1::{Error, ErrorCode},
    view::take_delimited,
};

/// A repeated field, at any depth.
pub(crate) struct List {
    pub name: &'static str,
    /// The numbers of the fields that lead to it, and its own.
    pub path: &'static [u32],
    /// Its items are varints, which may be packed into one field.
    pub numbers: bool,
}

/// `build.rs` implements it for every message. Only requests have lists that are counted.
pub(crate) trait Lists {
    const LISTS: &[List];
}

include!(concat!(env!("OUT_DIR"), "/lists.rs"));

#[derive(Default)]
pub(crate) struct Codec<T, U>(ProstCodec<T, U>);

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
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        CountingDecoder(self.0.decoder())
    }
}

pub(crate) struct CountingDecoder<U>(ProstDecoder<U>);

impl<U: Message + Lists + Default> Decoder for CountingDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        for list in U::LISTS.iter().filter(|_| bytes.remaining() > ITEMS_MAX) {
            let count = count(bytes.chunk(), list.path, list.numbers)
                .ok_or_else(|| Status::internal("it is not valid protobuf"))?;
            if count > ITEMS_MAX {
                let cause = format!(
                    "the request has {count} items in `{}` and may have {ITEMS_MAX}; split it",
                    list.name
                );
                return Err(Error::new(ErrorCode::TooLarge, cause).into());
            }
        }
        self.0.decode(bytes)
    }
}

/// The number of items at `path`, or `None` if `bytes` are malformed.
fn count(mut bytes: &[u8], path: &[u32], numbers: bool) -> Option<usize> {
    let mut items = 0;
    while !bytes.is_empty() {
        let (field, kind) = decode_key(&mut bytes).ok()?;
        if field != path[0] || kind != WireType::LengthDelimited {
            skip_field(kind, field, &mut bytes, DecodeContext::default()).ok()?;
            items += usize::from(field == path[0]);
            continue;
        }
        let value = take_delimited(&mut bytes).ok()?;
        items += match &path[1..] {
            [] if numbers => value.iter().filter(|&&byte| byte < 0x80).count(),
            [] => 1,
            inner => count(value, inner, numbers)?,
        };
    }
    Some(items)
}
