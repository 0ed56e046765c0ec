//! This front end's share of [`crate::fuzzing`], and what its property tests have in common with it.

use std::{collections::BTreeMap, net::SocketAddr};

use apogee_proto::v1;
use bytes::BufMut;
use fastrand::Rng;

use super::{
    codes::{request, system_flag},
    frame::{self, Command, Cursor, Encoding, Malformed},
    message::{self, Encoder, Shared},
    record::Records,
    reply::{FieldWriter, Head},
    send::Names,
    shapes::Subscription,
};
use crate::{
    engine::excerpt::singles,
    fuzzing::{INFLATING_HEAP_BYTES, Parser, SMALL_HEAP_BYTES, check_stored},
};

pub const HEADERS: Parser =
    Parser { name: "Remoting's headers", seeds, check: check_header, heap_bytes: SMALL_HEAP_BYTES };

pub const SENDS: Parser = Parser {
    name: "Remoting's sends",
    seeds,
    check: |variant, input| decode(&frame_of(variant, input)).is_some(),
    heap_bytes: INFLATING_HEAP_BYTES,
};

/// Parts a header from its body in the second variant of an input.
const DIVIDER: &[u8] = b"\xFF\xFEbody";

fn seeds() -> Vec<(u8, Vec<u8>)> {
    let seed = |seed| {
        let (frame, _) = send(&mut Rng::with_seed(seed));
        let header_end = frame.len() - Command::parse(&frame).unwrap().body.len();
        let divided = [&frame[4..5], &frame[8..header_end], DIVIDER, &frame[header_end..]].concat();
        [(0, frame), (1, divided)]
    };
    (0..12).flat_map(seed).collect()
}

/// The first variant is a frame. The second lacks the lengths, so that it can grow and shrink.
fn frame_of(variant: u8, input: &[u8]) -> Vec<u8> {
    let at = memchr::memmem::find(input, DIVIDER).filter(|&at| at > 0 && variant % 2 == 1);
    let Some(at) = at else { return input.into() };
    let (header, body) = (&input[1..at], &input[at + DIVIDER.len()..]);
    let mut frame = Vec::new();
    frame.put_u32((4 + header.len() + body.len()) as u32);
    frame.put_u32(u32::from(input[0]) << 24 | header.len() as u32);
    [&frame, header, body].concat()
}

fn parse(bytes: &[u8]) -> Option<Command<'_>> {
    Command::parse(bytes.get(..frame::frame_bytes(bytes).ok()??)?).ok()
}

/// Whatever a header held can be written in an answer, and read from that.
fn check_header(variant: u8, input: &[u8]) -> bool {
    let frame = frame_of(variant, input);
    let Some(command) = parse(&frame) else { return false };
    let _ = command.json::<Subscription>().map(|subscription| subscription.filter());
    let Command { encoding, code, opaque, flag, ref remark, ref fields, body, .. } = command;
    let (values, mut written) = (
        |it: &Command<'_>| it.fields.iter().map(|it| it.1.to_owned()).collect::<Vec<_>>(),
        Vec::new(),
    );
    let put =
        |out: &mut FieldWriter<'_>| fields.iter().for_each(|(_, value)| out.text("name", value));
    Head { encoding, code, opaque, flag, remark: &remark.0 }.write(&mut written, put, body);
    let read = parse(&written).unwrap();
    assert_eq!((read.code, read.opaque, read.flag, read.body), (code, opaque, flag, body));
    assert_eq!((&read.remark.0, values(&read)), (&remark.0, values(&command)));
    true
}

pub fn text(random: &mut Rng) -> String {
    let letters = ['a', 'Z', '7', ' ', '|', '"', '\\', '\n', '\0', 'é', '华', '🙂'];
    (0..random.usize(1..12)).map(|_| random.choice(letters).unwrap()).collect()
}

fn properties(random: &mut Rng) -> BTreeMap<String, String> {
    let names = ["UNIQ_KEY", "TAGS", "KEYS", "__SHARDINGKEY", "DELAY", "region", "区"];
    let mut pair = |name: &str| {
        let value = if name == "DELAY" { random.i32(-1..30).to_string() } else { text(random) };
        random.bool().then(|| (name.to_owned(), value))
    };
    names.into_iter().filter_map(&mut pair).collect()
}

/// A send of one message, alone or as a batch, in either encoding.
pub fn send(random: &mut Rng) -> (Vec<u8>, Consumed) {
    let body = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
    let sent = Consumed { flag: random.i32(..), body, properties: properties(random) };
    let text: String =
        sent.properties.iter().map(|(name, value)| format!("{name}\u{1}{value}\u{2}")).collect();
    let (mut code, mut body) = (request::SEND_SHORT, sent.body.clone());
    if random.bool() {
        (code, body) = (request::SEND_BATCH, vec![0; 12]);
        body.put_i32(sent.flag);
        body.put_u32(sent.body.len() as u32);
        body.put_slice(&sent.body);
        body.put_u16(text.len() as u16);
        body.put_slice(text.as_bytes());
    }
    let fields = |out: &mut FieldWriter<'_>| {
        out.text("b", "t");
        out.number("h", sent.flag);
        out.text("i", &text);
    };
    let encoding = if random.bool() { Encoding::Json } else { Encoding::Binary };
    let mut frame = Vec::new();
    Head { encoding, code, opaque: 1, flag: 0, remark: "" }.write(&mut frame, fields, &body);
    (frame, sent)
}

/// What a consumer reads from a record.
#[derive(Debug, PartialEq, Eq)]
pub struct Consumed {
    pub flag: i32,
    pub body: Vec<u8>,
    pub properties: BTreeMap<String, String>,
}

/// Reads `bytes` as a frame. If that is a send which the broker would store, returns what consumers
/// would get.
///
/// # Panics
///
/// If a consumer could not decode it.
pub fn decode(bytes: &[u8]) -> Option<Vec<Consumed>> {
    let command = parse(bytes)?;
    let (names, mut batch) = (Names::of(&command), Vec::new());
    let system_flag = command.optional(names.system_flag).ok()?.unwrap_or(0);
    let shared = Shared { system_flag, born_host: "[::1]:4000", ..Shared::default() };
    if command.code == request::SEND_BATCH {
        Encoder::default().push_all(&mut batch, shared, command.body).ok()?;
    } else {
        let flag = command.optional(names.flag).ok()?.unwrap_or(0);
        let properties = command.get(names.properties).unwrap_or_default();
        Encoder::default().push(&mut batch, shared, flag, command.body, properties).ok()?;
    }
    consume(batch)
}

/// What consumers would get of a batch, if the broker would store it.
pub fn consume(batch: Vec<u8>) -> Option<Vec<Consumed>> {
    check_stored(batch).map(|runs| consume_runs(&runs))
}

pub fn consume_runs(runs: &[v1::Run]) -> Vec<Consumed> {
    let mut records = Records::new("t", SocketAddr::from(([127, 0, 0, 1], 9876)));
    let consumed = singles(runs).map(|stored| {
        let mut record = Vec::new();
        records.put(&mut record, stored, &[]).expect("it fits in a frame");
        read_record(&record).expect("a record is whole")
    });
    consumed.collect()
}

/// Walks a record field by field, as clients do.
fn read_record(record: &[u8]) -> Result<Consumed, Malformed> {
    let mut rest = Cursor(record);
    assert_eq!(rest.i32()? as usize, record.len());
    rest.take(12)?;
    let flag = rest.i32()?;
    rest.take(16)?;
    let flags = rest.i32()?;
    for is_v6 in [system_flag::BORN_HOST_V6, system_flag::STORE_HOST_V6] {
        rest.take(8 + if flags & is_v6 == 0 { 8 } else { 20 })?;
    }
    rest.take(12)?;
    let body = rest.long_bytes()?.to_vec();
    assert_eq!(rest.take(2)?, b"\x01t");
    let text = str::from_utf8(rest.short_bytes()?).expect("properties are text");
    assert!(rest.0.is_empty() && i16::try_from(text.len()).is_ok());
    let properties = message::properties(text).map(|(name, value)| (name.into(), value.into()));
    Ok(Consumed { flag, body, properties: properties.collect() })
}
