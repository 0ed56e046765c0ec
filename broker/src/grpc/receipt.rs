//! Receipts as text. A checksum makes one that was cut short or mistyped unknown, rather than the
//! receipt of some other message.

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};

use crate::{
    engine::{Error, Generation, Result, dispatcher::LeaseId},
    node::Receipt,
};

const FIELDS_BYTES: usize = 28;

pub fn write(receipt: Receipt) -> String {
    let mut bytes = Vec::with_capacity(FIELDS_BYTES + 4);
    bytes.put_u64(receipt.generation.0);
    bytes.put_u64(receipt.lease.0);
    bytes.put_u32(receipt.queue);
    bytes.put_u64(receipt.offset);
    bytes.put_u32(checksum(&bytes));
    URL_SAFE_NO_PAD.encode(bytes)
}

pub fn read(text: &str) -> Result<Receipt> {
    let bytes = URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
    match bytes.split_at_checked(FIELDS_BYTES) {
        Some((mut fields, sum)) if sum == checksum(fields).to_be_bytes() => Ok(Receipt {
            generation: Generation(fields.get_u64()),
            lease: LeaseId(fields.get_u64()),
            queue: fields.get_u32(),
            offset: fields.get_u64(),
        }),
        _ => Err(Error::UnknownReceipt),
    }
}

fn checksum(fields: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(fields) as u32
}
