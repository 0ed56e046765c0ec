//! Messages on their way in. Each is a place in the bytes that the broker sent: nothing is copied
//! or decoded until it is asked for.

use std::{
    borrow::Cow,
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use apogee_proto::{MessageView, batch};
use bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::{Error, Result, proto};

pub(crate) const BODY: u32 = 1;
pub(crate) const ID: u32 = 2;
const TAG: u32 = 3;
pub(crate) const ORDER_KEY: u32 = 5;

/// A message from the broker. It is cheap to clone.
///
/// It shares memory with the messages that arrived with it, so copy what you keep for long.
#[derive(Clone)]
pub struct Received {
    envelope: Arc<Envelope>,
    index: u32,
    /// Where the encoded message lies in its run. gRPC frames are under 4 GiB.
    span: Range<u32>,
}

struct Envelope {
    topic: Arc<str>,
    run: proto::Run,
}

impl Received {
    /// Cuts runs into their messages.
    pub(crate) fn unpack(topic: &Arc<str>, runs: Vec<proto::Run>) -> Result<Vec<Self>> {
        let expected = |run: &proto::Run| run.batch.len().min(run.count as usize);
        let mut messages = Vec::with_capacity(runs.iter().map(expected).sum());
        for run in runs {
            let envelope = Arc::new(Envelope { topic: topic.clone(), run });
            for (frame, index) in batch::frames(&envelope.run.batch).zip(0..) {
                let frame = frame.map_err(|error| Error::Protocol(error.to_string()))?;
                let span = (frame.span.end - frame.message.len()) as u32..frame.span.end as u32;
                messages.push(Self { envelope: envelope.clone(), index, span });
            }
        }
        Ok(messages)
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        field(self.encoded(), BODY)
    }

    /// The body, shared without a copy.
    pub fn bytes(&self) -> Bytes {
        self.envelope.run.batch.slice_ref(self.body())
    }

    /// The body as text.
    pub fn text(&self) -> Result<&str> {
        Ok(str::from_utf8(self.body())?)
    }

    /// The producer's own id, or else the message's number in decimal.
    pub fn id(&self) -> Cow<'_, str> {
        apogee_proto::message_id(self.text_field(ID).unwrap_or_default(), self.number())
    }

    /// The topic that it was read from.
    pub fn topic(&self) -> &str {
        &self.envelope.topic
    }

    /// The queue that it was read from.
    pub fn queue(&self) -> u32 {
        self.envelope.run.queue
    }

    /// Its place in its queue.
    pub fn offset(&self) -> u64 {
        self.envelope.run.offset + u64::from(self.index)
    }

    /// Identifies this stored copy across the whole broker.
    pub fn number(&self) -> u64 {
        self.envelope.run.number + u64::from(self.index)
    }

    /// When the broker stored it.
    pub fn stored_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.stored_at_ms())
    }

    /// When the broker stored it, in milliseconds since the Unix epoch.
    pub fn stored_at_ms(&self) -> u64 {
        self.envelope.run.stored_at_ms
    }

    /// 1 on a first delivery, plus one for each nack or expired lease. 0 outside a group.
    pub fn attempt(&self) -> u32 {
        self.envelope.run.attempt
    }

    /// The tag, if it has one.
    pub fn tag(&self) -> Option<&str> {
        self.text_field(TAG)
    }

    /// The order key, if it has one.
    pub fn order_key(&self) -> Option<&str> {
        self.text_field(ORDER_KEY)
    }

    /// The priority that it was sent with, if any.
    pub fn priority(&self) -> Option<u32> {
        self.view().priority
    }

    /// The lookup keys.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.view().keys()
    }

    /// The properties, as names and values.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.view().properties()
    }

    /// The value of one property.
    pub fn property(&self, name: &str) -> Option<&str> {
        self.view().property(name)
    }

    /// Every field at once. The broker stores only messages that parse.
    pub fn view(&self) -> MessageView<'_> {
        MessageView::parse(self.encoded()).unwrap_or_default()
    }

    /// The encoded [`proto::Message`].
    pub fn encoded(&self) -> &[u8] {
        &self.envelope.run.batch[self.span.start as usize..self.span.end as usize]
    }

    fn text_field(&self, number: u32) -> Option<&str> {
        str::from_utf8(field(self.encoded(), number)).ok().filter(|text| !text.is_empty())
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Received")
            .field("topic", &self.topic())
            .field("queue", &self.queue())
            .field("offset", &self.offset())
            .field("attempt", &self.attempt())
            .field("body_bytes", &self.body().len())
            .finish_non_exhaustive()
    }
}

/// One text or bytes field of an encoded message. Unlike a view, this checks no other field, and
/// passes over those that a newer broker may know.
#[inline]
pub(crate) fn field(mut encoded: &[u8], wanted: u32) -> &[u8] {
    let mut value = &encoded[..0];
    while !encoded.is_empty()
        && let Ok((number, kind)) = decode_key(&mut encoded)
    {
        if number == wanted && kind == WireType::LengthDelimited {
            let length = decode_varint(&mut encoded).ok();
            let Some(bytes) = length.and_then(|n| encoded.split_off(..n as usize)) else { break };
            value = bytes;
        } else if skip_field(kind, number, &mut encoded, DecodeContext::default()).is_err() {
            break;
        }
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{IntoBatch, Message};

    #[test]
    fn each_message_of_a_run_has_its_own_place_and_fields() {
        let full = Message::new("b").id("own").tag("t").order_key("k").key("x").property("p", "v");
        let batch = [Message::new(""), full].into_batch().into_bytes();
        let run = proto::Run { offset: 10, number: 70, count: 2, batch, ..Default::default() };
        let messages = Received::unpack(&"orders".into(), vec![run]).unwrap();
        let [bare, full] = &messages[..] else { panic!("{messages:?}") };
        assert_eq!((bare.offset(), &*bare.id(), bare.tag()), (10, "70", None));
        assert_eq!((full.offset(), &*full.id(), full.tag()), (11, "own", Some("t")));
        assert_eq!((bare.bytes(), full.bytes()), ("".into(), "b".into()));
        assert_eq!((full.order_key(), full.property("p")), (Some("k"), Some("v")));
        assert_eq!(full.keys().collect::<Vec<_>>(), ["x"]);
    }

    #[test]
    fn a_field_from_a_newer_broker_does_not_hide_the_body() {
        assert_eq!(field(b"\xF8\x07\x01\x0A\x02hi", BODY), b"hi");
    }
}
