//! The opaque texts that clients hand back: receipts, transaction ids and recall handles.
//!
//! Each ends in a checksum of its kind and its topic as well as its fields. So one that was cut
//! short, mistyped or brought to another topic is unknown, rather than that of some other message.

use apogee_storage::QueueId;
use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::engine::{
    Generation,
    dispatcher::{LeaseId, Ticket},
};

const RECEIPT_BYTES: usize = 33;
const CHECKSUM_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub enum Kind {
    Receipt,
    Transaction,
    Recall,
}

/// Names the delivery of one message. It stays the same however often its lease is extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub generation: Generation,
    pub ticket: Ticket,
    /// It went to a push consumer.
    pub pushed: bool,
    /// Its consumer handles a batch in order.
    pub fifo: bool,
}

impl Receipt {
    pub fn write(self, topic: &str) -> String {
        let mut fields = Vec::with_capacity(RECEIPT_BYTES + CHECKSUM_BYTES);
        fields.put_u64(self.generation.0);
        fields.put_u64(self.ticket.lease.0);
        fields.put_u32(self.ticket.queue.0);
        fields.put_u64(self.ticket.offset);
        fields.put_u32(self.ticket.attempt);
        fields.put_u8(u8::from(self.pushed) | u8::from(self.fifo) << 1);
        seal(Kind::Receipt, topic, fields)
    }

    pub fn read(topic: &str, text: &str) -> Option<Self> {
        let fields = unseal(Kind::Receipt, topic, text).filter(|own| own.len() == RECEIPT_BYTES)?;
        let mut fields = &fields[..];
        let generation = Generation(fields.get_u64());
        let ticket = Ticket {
            lease: LeaseId(fields.get_u64()),
            queue: QueueId(fields.get_u32()),
            offset: fields.get_u64(),
            attempt: fields.get_u32(),
        };
        let flags = fields.get_u8();
        Some(Self { generation, ticket, pushed: flags & 1 != 0, fifo: flags & 2 != 0 })
    }
}

pub fn write_transaction(topic: &str, number: u64) -> String {
    seal(Kind::Transaction, topic, number.to_be_bytes().into())
}

pub fn read_transaction(topic: &str, text: &str) -> Option<u64> {
    Some(u64::from_be_bytes(unseal(Kind::Transaction, topic, text)?.try_into().ok()?))
}

pub fn write_recall(topic: &str, id: &str) -> String {
    seal(Kind::Recall, topic, id.into())
}

/// The id of the delayed message.
pub fn read_recall(topic: &str, text: &str) -> Option<String> {
    String::from_utf8(unseal(Kind::Recall, topic, text)?).ok()
}

pub fn seal(kind: Kind, topic: &str, mut fields: Vec<u8>) -> String {
    fields.extend(checksum(kind, topic, &fields));
    URL_SAFE_NO_PAD.encode(fields)
}

fn unseal(kind: Kind, topic: &str, text: &str) -> Option<Vec<u8>> {
    let mut bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
    let (fields, sum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    let size = (*sum == checksum(kind, topic, fields)).then_some(fields.len())?;
    bytes.truncate(size);
    Some(bytes)
}

fn checksum(kind: Kind, topic: &str, fields: &[u8]) -> [u8; CHECKSUM_BYTES] {
    xxh3_64_with_seed(fields, xxh3_64_with_seed(topic.as_bytes(), kind as u64)).to_be_bytes()
}
