//! Messages on their way out, alone or encoded as a batch.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use apogee_proto::batch;
use bytes::Bytes;
use prost::{
    Message as _,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint},
};

use crate::{
    Codec, Error, ErrorCode, Result,
    options::{to_epoch_ms, to_ms},
    proto::{
        self,
        message::{Delay, Expiry},
    },
};

/// A message to send. Text and bytes convert into one that has only a body.
///
/// ```
/// # use apogee_client::Message;
/// let message = Message::new("order 7 paid").tag("paid").order_key("customer-1");
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Message {
    pub(crate) fields: proto::Message,
    pub(crate) queue: Option<u32>,
}

impl Message {
    /// A message with this body. `String`, `Vec<u8>` and `Bytes` are taken without a copy.
    pub fn new(body: impl Into<Self>) -> Self {
        body.into()
    }

    /// Your own id. Without one, the id is the number that the broker gives the message.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.fields.id = id.into();
        self
    }

    /// What tag filters match.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.fields.tag = tag.into();
        self
    }

    /// Adds a word by which the message can be looked up.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.fields.keys.push(key.into());
        self
    }

    /// Messages that share an order key are delivered in the order they were sent.
    pub fn order_key(mut self, key: impl Into<String>) -> Self {
        self.fields.order_key = key.into();
        self
    }

    /// Lets the message overtake those with a smaller priority. None counts as 0, and any above 9
    /// as 9. The broker refuses a message that also has an order key.
    pub fn priority(mut self, priority: u32) -> Self {
        self.fields.priority = Some(priority);
        self
    }

    /// Sets a property, which SQL filters can test.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.fields.properties.insert(name.into(), value.into());
        self
    }

    /// Holds the message back for this long after it is stored.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.fields.delay = Some(Delay::DelayMs(to_ms(delay)));
        self
    }

    /// Holds the message back until this time.
    pub fn deliver_at(mut self, time: SystemTime) -> Self {
        self.fields.delay = Some(Delay::DeliverAtMs(to_epoch_ms(time)));
        self
    }

    /// Holds the message back by one of the broker's delay levels, counted from 1.
    pub fn delay_level(mut self, level: u32) -> Self {
        self.fields.delay = Some(Delay::DelayLevel(level));
        self
    }

    /// Stops delivering the message this long after it enters its queue.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.fields.expiry = Some(Expiry::TtlMs(to_ms(ttl)));
        self
    }

    /// Stops delivering the message at this time.
    pub fn expire_at(mut self, time: SystemTime) -> Self {
        self.fields.expiry = Some(Expiry::ExpireAtMs(to_epoch_ms(time)));
        self
    }

    /// Records how you compressed the body. Neither the SDK nor the broker acts on it.
    pub fn codec(mut self, codec: Codec) -> Self {
        self.fields.codec = codec.into();
        self
    }

    /// A number for the application's own use.
    pub fn flag(mut self, flag: i32) -> Self {
        self.fields.flag = flag;
        self
    }

    /// Picks the queue, which the broker otherwise does.
    pub fn queue(mut self, queue: u32) -> Self {
        self.queue = Some(queue);
        self
    }
}

impl From<proto::Message> for Message {
    fn from(fields: proto::Message) -> Self {
        Self { fields, queue: None }
    }
}

impl From<Bytes> for Message {
    fn from(body: Bytes) -> Self {
        proto::Message { body, ..Default::default() }.into()
    }
}

impl From<Vec<u8>> for Message {
    fn from(body: Vec<u8>) -> Self {
        Bytes::from(body).into()
    }
}

impl From<String> for Message {
    fn from(body: String) -> Self {
        Bytes::from(body).into()
    }
}

impl<T: AsRef<[u8]> + ?Sized> From<&T> for Message {
    fn from(body: &T) -> Self {
        Bytes::copy_from_slice(body.as_ref()).into()
    }
}

/// Messages encoded for one request. Sending a batch does not copy it.
#[derive(Clone, Default)]
pub struct Batch {
    encoded: Vec<u8>,
    len: usize,
    queue: Option<u32>,
    mixes_queues: bool,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty batch with room for this many encoded bytes.
    pub fn with_capacity(capacity_bytes: usize) -> Self {
        Self { encoded: Vec::with_capacity(capacity_bytes), ..Self::default() }
    }

    /// Adds a message. The messages of a batch all name the same queue, or none does.
    pub fn push(&mut self, message: impl Into<Message>) {
        let message = message.into();
        batch::push(self.admit(message.queue), &message.fields);
    }

    /// Adds a message that has only a body, straight from borrowed bytes.
    pub fn push_body(&mut self, body: &[u8]) {
        let encoded = self.admit(None);
        let body_bytes = body.len() as u64;
        for length in [1 + encoded_len_varint(body_bytes) as u64 + body_bytes, body_bytes] {
            // A batch's messages and a message's body are both field 1.
            encode_key(1, WireType::LengthDelimited, encoded);
            encode_varint(length, encoded);
        }
        encoded.extend_from_slice(body);
    }

    /// Adds a message with the fields of `template` and a borrowed body, allocating nothing.
    pub fn push_like(&mut self, template: &Message, body: &[u8]) {
        let encoded = self.admit(template.queue);
        let body_bytes = body.len() as u64;
        let fields_bytes = template.fields.encoded_len() as u64;
        encode_key(1, WireType::LengthDelimited, encoded);
        encode_varint(
            fields_bytes + 1 + encoded_len_varint(body_bytes) as u64 + body_bytes,
            encoded,
        );
        if fields_bytes > 0 {
            template.fields.encode_raw(encoded);
        }
        // Written last, this body overrides the template's.
        encode_key(1, WireType::LengthDelimited, encoded);
        encode_varint(body_bytes, encoded);
        encoded.extend_from_slice(body);
    }

    /// The number of messages.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no message.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of the encoded messages.
    pub fn byte_len(&self) -> usize {
        self.encoded.len()
    }

    fn admit(&mut self, queue: Option<u32>) -> &mut Vec<u8> {
        self.mixes_queues |= self.len > 0 && self.queue != queue;
        self.queue = queue;
        self.len += 1;
        &mut self.encoded
    }

    pub(crate) fn queue(&self) -> Result<Option<u32>> {
        if self.mixes_queues {
            let why = "the messages of a batch name different queues; send a batch for each queue";
            return Err(Error::refused(ErrorCode::InvalidArgument, why));
        }
        Ok(self.queue)
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        self.encoded.into()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Batch({} messages, {} bytes)", self.len, self.byte_len())
    }
}

impl<M: Into<Message>> FromIterator<M> for Batch {
    fn from_iter<I: IntoIterator<Item = M>>(messages: I) -> Self {
        const GUESS_LIMIT_BYTES: usize = 4 << 20;
        let mut messages = messages.into_iter().map(Into::into).peekable();
        let first_bytes = messages.peek().map_or(0, |first| batch::pushed_len(&first.fields));
        let guess_bytes = first_bytes.saturating_mul(messages.size_hint().0);
        let mut batch = Self::with_capacity(guess_bytes.min(GUESS_LIMIT_BYTES));
        messages.for_each(|message| batch.push(message));
        batch
    }
}

/// What can be sent as a batch: a [`Batch`], a reference to one, or any collection of messages.
pub trait IntoBatch {
    /// Encodes the messages, unless they already are.
    fn into_batch(self) -> Batch;
}

impl IntoBatch for Batch {
    fn into_batch(self) -> Batch {
        self
    }
}

impl IntoBatch for &Batch {
    fn into_batch(self) -> Batch {
        self.clone()
    }
}

impl<I: IntoIterator<Item: Into<Message>>> IntoBatch for I {
    fn into_batch(self) -> Batch {
        self.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_borrowed_body_of_any_length_decodes_to_itself() {
        let bodies = [0, 1, 125, 126, 127, 128, 16_381, 16_384].map(|length| vec![7; length]);
        let mut batch = Batch::new();
        bodies.iter().for_each(|body| batch.push_body(body));
        let decoded = proto::Batch::decode(batch.into_bytes()).unwrap().messages;
        assert_eq!(decoded, bodies.map(|body| Message::new(body).fields));
    }

    #[test]
    fn a_message_like_a_template_has_its_fields_and_queue_and_its_own_body() {
        let with_fields = |body: &[u8]| Message::new(body).tag("t").property("p", "v").queue(3);
        let bodies = [0, 1, 120, 128, 16_384].map(|length| vec![7; length]);
        let mut batch = Batch::new();
        bodies.iter().for_each(|body| batch.push_like(&with_fields(b"unused"), body));
        assert_eq!(batch.queue(), Ok(Some(3)));
        let decoded = proto::Batch::decode(batch.into_bytes()).unwrap().messages;
        assert_eq!(decoded, bodies.map(|body| with_fields(&body).fields));
    }

    #[test]
    fn adding_to_a_batch_leaves_what_was_sent_from_it_unchanged() {
        let mut batch = ["a"].into_batch();
        let sent = (&batch).into_batch().into_bytes();
        batch.push("b");
        assert_eq!((batch::frames(&sent).count(), batch.len()), (1, 2));
    }

    #[test]
    fn a_batch_goes_to_one_queue() {
        let to = |queue| Message::new("a").queue(queue);
        assert_eq!([to(2), to(2)].into_batch().queue(), Ok(Some(2)));
        assert!([to(2), to(1), to(1)].into_batch().queue().is_err());
        assert!(["a".into(), to(0)].into_batch().queue().is_err());
    }
}
