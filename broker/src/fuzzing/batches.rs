//! What producers send. Whatever intake lets in, every kind of consumer can be given.

use std::{convert::Infallible, io::Read};

use apogee_proto::{
    MessageView, batch,
    v1::{
        self,
        message::{Delay, Expiry},
    },
    wire::Incoming,
};
use apogee_storage::{StoredRun, Timestamp};
use bytes::{Buf as _, Bytes};
use futures_util::{FutureExt as _, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message as _;

use super::{INFLATING_HEAP_BYTES, Parser, SMALL_HEAP_BYTES, in_variants, plain_seeds};
use crate::engine::{
    Error, Settings,
    excerpt::{self, Freshness, Room},
    index, intake,
};

// These two belong to the binary.
#[allow(dead_code)]
#[path = "../cli/topic/import/line.rs"]
mod line;
#[path = "../cli/lines.rs"]
mod lines;

pub const MESSAGES: Parser = Parser {
    name: "messages",
    seeds: || plain_seeds(messages().iter().map(v1::Message::encode_to_vec)),
    check: check_message,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const INTAKE: Parser = Parser {
    name: "batches",
    seeds: || {
        let batch = |messages: &[_]| v1::Batch { messages: messages.to_vec() }.encode_to_vec();
        let mut seeds = in_variants(16, &[batch(&messages()[..3])]);
        seeds.extend(in_variants(8, &messages()[3..].chunks(2).map(batch).collect::<Vec<_>>()));
        seeds.extend([16, 20].map(|variant| (variant, batch(&messages()[..4]))));
        seeds
    },
    check: check_batch,
    heap_bytes: INFLATING_HEAP_BYTES,
};

pub const STREAMS: Parser = Parser {
    name: "streams of sends",
    seeds: || {
        let batch = v1::Batch { messages: messages()[..2].into() }.encode_to_vec().into();
        let request =
            v1::SendRequest { topic: "t".into(), batch, ..Default::default() }.encode_to_vec();
        let framed = [&[0][..], &(request.len() as u32).to_be_bytes(), &request].concat();
        in_variants(8, &[[&framed[..], &[0; 5], &framed].concat()])
    },
    check: check_stream,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const IMPORTS: Parser = Parser {
    name: "lines of an import",
    seeds: || {
        let lines = [
            r#"{"body":"cGFpZA==","id":"7","tag":"t","keys":["k"],"properties":{"a":"b"},"queue":1}"#,
            r#"{"body_base64":"AP8=","codec":"zstd","delay_ms":5,"ttl_ms":9,"flag":-1,"offset":[{}]}"#,
        ];
        in_variants(2, &lines.map(Vec::from))
    },
    check: check_import,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const LINES: Parser = Parser {
    name: "lines",
    seeds: || in_variants(4, &["\u{FEFF}one\r\n\ntwo\rthree and more\nlast".into()]),
    check: check_lines,
    heap_bytes: SMALL_HEAP_BYTES,
};

fn messages() -> Vec<v1::Message> {
    let text = v1::Message { body: "order 7 paid".into(), ..Default::default() };
    let full = v1::Message {
        id: "o-7".into(),
        tag: "paid".into(),
        keys: vec!["7".into(), "café".into()],
        order_key: "customer-1".into(),
        properties: [("region".into(), "eu".into()), ("empty".into(), String::new())].into(),
        expiry: Some(Expiry::TtlMs(60_000)),
        flag: -4,
        born_at_ms: 1_700_000_000_000,
        born_host: "10.0.0.1:4000".into(),
        retries: 2,
        ..text.clone()
    };
    let urgent =
        v1::Message { priority: Some(3), expiry: Some(Expiry::ExpireAtMs(9)), ..text.clone() };
    let delays = [Delay::DelayLevel(3), Delay::DelayMs(5), Delay::DeliverAtMs(9)];
    let delayed = delays.map(|delay| v1::Message { delay: Some(delay), ..text.clone() });
    let mut zipped = Vec::new();
    flate2::read::GzEncoder::new(&text.body[..], Default::default())
        .read_to_end(&mut zipped)
        .unwrap();
    let zstd = ruzstd::encoding::compress_to_vec(
        &text.body[..],
        ruzstd::encoding::CompressionLevel::Fastest,
    );
    let compressed = [(v1::Codec::Gzip, zipped), (v1::Codec::Zstd, zstd)].map(|(codec, body)| {
        v1::Message { codec: codec.into(), body: body.into(), ..Default::default() }
    });
    [text, full, urgent].into_iter().chain(delayed).chain(compressed).collect()
}

/// A view and prost agree on what is a message, and on its values.
fn check_message(_: u8, encoded: &[u8]) -> bool {
    let decoded = v1::Message::decode(encoded);
    if let Ok(message) = &decoded {
        let again = message.encode_to_vec();
        assert_eq!(owned(&MessageView::parse(&again).unwrap()), *message);
    }
    let Ok(view) = MessageView::parse(encoded) else { return false };
    if view.origin.is_some() || view.unknown_field.is_some() {
        return false;
    }
    let message = decoded.unwrap();
    assert!(message.properties.iter().all(|(name, value)| view.property(name) == Some(value)));
    assert_eq!(owned(&view), message);
    true
}

fn owned(view: &MessageView<'_>) -> v1::Message {
    v1::Message {
        body: view.body.to_vec().into(),
        id: view.id.into(),
        tag: view.tag.into(),
        keys: view.keys().map(Into::into).collect(),
        order_key: view.order_key.into(),
        properties: view.properties().map(|(name, value)| (name.into(), value.into())).collect(),
        delay: view.delay,
        expiry: view.expiry,
        codec: view.codec,
        flag: view.flag,
        born_at_ms: view.born_at_ms,
        born_host: view.born_host.into(),
        retries: view.retries,
        priority: view.priority,
        origin: view.origin.map(|origin| v1::Origin::decode(origin).unwrap()),
    }
}

/// Each message that is not refused is stored once, as it came, in order within its queue.
fn check_batch(variant: u8, bytes: &[u8]) -> bool {
    let Some(intake) = take_in(variant, bytes.to_vec()) else { return false };
    let is_refused = |place| intake.refusals.iter().any(|refusal| refusal.0 == place);
    let sent = (0..).zip(index::encodings(bytes)).filter(|(place, _)| !is_refused(*place));
    let sent: Vec<_> = sent.map(|(_, encoded)| v1::Message::decode(encoded).unwrap()).collect();
    assert_eq!(intake.runs.iter().map(|run| run.count as usize).sum::<usize>(), sent.len());
    for runs in intake.runs.chunk_by(|one, next| one.queue == next.queue) {
        let mut sent = sent.iter();
        for stored in
            runs.iter().flat_map(|run| v1::Batch::decode(&run.bytes[..]).unwrap().messages)
        {
            assert!(sent.any(|sent| match sent.delay {
                Some(Delay::DelayLevel(1..)) =>
                    v1::Message { delay: sent.delay, ..stored.clone() } == *sent,
                _ => stored == *sent,
            }));
        }
    }
    let runs = slices(intake);
    crate::remoting::fuzzing::consume_runs(&runs);
    excerpt::singles(&runs)
        .for_each(|single| _ = crate::rocketmq::fuzzing::consume(single.decode()));
    true
}

fn take_in(variant: u8, batch: Vec<u8>) -> Option<intake::Intake> {
    let terms = intake::Terms {
        settings: &Settings::default(),
        now: Timestamp(1),
        order_queues: if variant & 1 == 0 { 1 } else { 5 },
        queue: (variant & 2 != 0).then_some(1),
        independent: variant & 4 != 0,
        transactional: variant & 8 != 0,
    };
    let choice = |nth: u32| if nth % 5 < 4 { Ok(nth % 3) } else { Err(Error::Stopping) };
    let chosen = if variant & 16 == 0 { 0 } else { batch::frames(&batch).count() as u32 };
    intake::check_each(Bytes::from(batch), terms, &Vec::from_iter((0..chosen).map(choice))).ok()
}

/// What a consumer would be given of `batch`, if the broker would store it.
pub fn check_stored(batch: Vec<u8>) -> Option<Vec<v1::Run>> {
    take_in(0, batch).map(slices)
}

fn slices(intake: intake::Intake) -> Vec<v1::Run> {
    let mut slices = Vec::new();
    for run in intake.runs {
        let traits = index::encodings(&run.bytes).map(|it| index::traits_of(&index::view(it)));
        assert_eq!(traits.fold(run.traits, |all, own| all | own), run.traits);
        assert_eq!(batch::frames(&run.bytes).count(), run.count as usize);
        let (wanted, bytes) = ([run.offsets().into()], run.bytes.len());
        let (stored, room) = ([StoredRun { run, time: Timestamp(1) }], &mut Room::new(usize::MAX));
        let excerpt = excerpt::excerpt(&stored, &wanted, room, Freshness::ANY);
        assert_eq!(excerpt.bytes, bytes);
        slices.extend(excerpt.runs);
    }
    slices
}

/// The body of a request whose bytes have all arrived, in pieces of one size.
pub fn in_pieces(request: &[u8], piece_bytes: usize) -> tonic::body::Body {
    let piece = |bytes| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(bytes)));
    let pieces: Vec<_> = request.chunks(piece_bytes).map(piece).collect();
    tonic::body::Body::new(StreamBody::new(stream::iter(pieces)))
}

/// However a stream is cut, it holds the requests that prost finds between its prefixes.
fn check_stream(variant: u8, bytes: &[u8]) -> bool {
    let ends_well = [usize::MAX, usize::from(variant) + 1].map(|piece_bytes| {
        let mut incoming =
            Incoming::<v1::SendRequest>::requests(in_pieces(bytes, piece_bytes), 1000);
        let mut rest = bytes;
        loop {
            let request = match incoming.message().now_or_never().expect("all has arrived") {
                Ok(Some(request)) => request,
                end => return end.inspect(|_| assert!(rest.is_empty())).is_ok(),
            };
            assert_eq!(rest.get_u8(), 0);
            let length = rest.get_u32() as usize;
            assert_eq!(v1::SendRequest::decode(rest.split_off(..length).unwrap()), Ok(request));
        }
    });
    assert_eq!(ends_well[0], ends_well[1]);
    ends_well[0]
}

fn check_import(variant: u8, text: &[u8]) -> bool {
    let Ok(line::Line { message, .. }) = line::Line::parse(text, variant % 2 == 1) else {
        return false;
    };
    // Fields that are passed over may hold what no value can, such as 1e999.
    if let Ok(json) = serde_json::from_slice::<serde_json::Value>(text) {
        assert_eq!(json["tag"].as_str().unwrap_or_default(), message.tag);
        let is_plain = variant.is_multiple_of(2) && json["body_base64"].is_null();
        assert!(!is_plain || json["body"].as_str().unwrap() == message.body);
    }
    check_message(0, &message.encode_to_vec())
}

/// Lines are the same however the input is cut.
fn check_lines(variant: u8, text: &[u8]) -> bool {
    let split = |input: Box<dyn Read + '_>| {
        let (mut lines, mut found) = (lines::Lines::new(input, 20), Vec::new());
        while lines.read(|_, line| found.push(line.to_vec())).ok()? {}
        Some(found)
    };
    let (first, rest) = text.split_at(text.len().min(variant.into()));
    let (second, third) = rest.split_at(rest.len() / 2);
    let lines = split(Box::new(text));
    assert_eq!(split(Box::new(Read::chain(first, second).chain(third))), lines);
    lines
        .inspect(|lines| assert!(lines.iter().all(|it| it.len() <= 20 && !it.contains(&b'\n'))))
        .is_some()
}
