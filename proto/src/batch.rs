//! The bytes of a `Batch`: messages laid end to end, each behind a key byte and a length.
//!
//! So cutting a batch between two messages gives two batches, and joining batches gives one.

use std::ops::Range;

use bytes::BufMut;
use prost::encoding::{encode_varint, message};

use crate::{Malformed, v1::Message, view::take_delimited};

/// Field 1, length-delimited.
const MESSAGE_KEY: u8 = 0x0A;

/// Appends `message` to a batch.
pub fn push(batch: &mut impl BufMut, message: &Message) {
    message::encode(1, message, batch);
}

/// The bytes that [`push`] would append.
pub fn pushed_len(message: &Message) -> usize {
    message::encoded_len(1, message)
}

/// Appends one message whose encoding is `parts` joined. Later fields override earlier ones.
pub fn push_encoded(batch: &mut impl BufMut, parts: &[&[u8]]) {
    batch.put_u8(MESSAGE_KEY);
    encode_varint(parts.iter().map(|part| part.len() as u64).sum(), batch);
    parts.iter().for_each(|part| batch.put_slice(part));
}

/// One message within a batch.
#[derive(Clone, Debug)]
pub struct Frame<'a> {
    /// Where it lies in the batch, with its key and length.
    pub span: Range<usize>,
    /// The encoded `Message`.
    pub message: &'a [u8],
}

/// Walks a batch without looking inside its messages. Ends after the first error.
pub fn frames(batch: &[u8]) -> Frames<'_> {
    Frames { rest: batch, total_bytes: batch.len() }
}

/// See [`frames`].
#[derive(Clone, Debug)]
pub struct Frames<'a> {
    rest: &'a [u8],
    total_bytes: usize,
}

impl<'a> Iterator for Frames<'a> {
    type Item = Result<Frame<'a>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let start = self.total_bytes - self.rest.len();
        let (&key, mut rest) = std::mem::take(&mut self.rest).split_first()?;
        if key != MESSAGE_KEY {
            return Some(Err(Malformed::NotABatch));
        }
        Some(take_delimited(&mut rest).map(|message| {
            self.rest = rest;
            Frame { span: start..self.total_bytes - rest.len(), message }
        }))
    }
}
