//! Seeded property tests of the decoders and encoders.

use std::io::Write;

use apogee_proto::{
    batch,
    v1::{self, Codec, message::Delay},
};
use fastrand::Rng;

use super::{
    frame::{Command, Encoding},
    fuzzing::{Consumed, consume, decode, send, text},
    reply::Head,
};
use crate::engine::limits::*;

fn consume_one(message: &v1::Message) -> Option<Consumed> {
    let mut bytes = Vec::new();
    batch::push(&mut bytes, message);
    consume(bytes)?.pop()
}

#[test]
fn a_header_reads_back_as_it_was_written_in_both_encodings() {
    let mut random = Rng::with_seed(1);
    for encoding in [Encoding::Json, Encoding::Binary].repeat(500) {
        let (remark, value, opaque) = (text(&mut random), text(&mut random), random.i32(..));
        let mut frame = Vec::new();
        let head = Head { encoding, code: 310, opaque, flag: 2, remark: &remark };
        head.write(&mut frame, |out| out.text("name", &value), b"body");
        let read = Command::parse(&frame).unwrap();
        assert_eq!((read.encoding, read.code, read.opaque, read.flag), (encoding, 310, opaque, 2));
        assert_eq!((&*read.remark.0, read.get("name")), (&*remark, Some(&*value)));
        assert_eq!(read.body, b"body");
    }
}

#[test]
fn a_consumer_gets_back_every_property_however_odd_its_value() {
    let mut random = Rng::with_seed(2);
    for _ in 0..3000 {
        let (frame, sent) = send(&mut random);
        let mut got = decode(&frame).unwrap_or_else(|| panic!("refused: {sent:?}")).remove(0);
        let added = ["CLUSTER", "MSG_REGION", "TRACE_ON", "UNIQ_KEY"];
        assert!(added.iter().all(|name| got.properties.contains_key(*name)));
        got.properties
            .retain(|name, _| sent.properties.contains_key(name) || !added.contains(&&**name));
        assert_eq!(got, sent);
    }
}

#[test]
fn the_fullest_message_that_intake_allows_still_makes_a_record() {
    let with_keys = |count| v1::Message {
        id: "i".repeat(ID_BYTES_MAX),
        born_host: "h".repeat(BORN_HOST_BYTES_MAX),
        keys: vec!["k".into(); count],
        delay: Some(Delay::DelayMs(1)),
        codec: 99,
        ..Default::default()
    };
    let got = consume_one(&with_keys(PROPERTY_BYTES_MAX / 2)).unwrap();
    assert_eq!(got.properties["KEYS"].len(), PROPERTY_BYTES_MAX - 1);
    assert_eq!(consume_one(&with_keys(PROPERTY_BYTES_MAX / 2 + 1)), None);
}

#[test]
fn a_body_is_inflated_or_else_passed_on_with_the_name_of_its_codec() {
    let gzip = |plain: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };
    let bomb = gzip(&[0; 1 << 20]).repeat(17);
    for (codec, body, expected, named) in [
        (Codec::Gzip, gzip(b"plain"), &b"plain"[..], None),
        (Codec::Gzip, bomb.clone(), &bomb, Some("gzip")),
        (Codec::Gzip, b"not so".into(), b"not so", Some("gzip")),
        (Codec::Zlib, b"not so".into(), b"not so", Some("zlib")),
        (Codec::Zstd, b"not so".into(), b"not so", Some("zstd")),
    ] {
        let message = v1::Message { body: body.into(), codec: codec.into(), ..Default::default() };
        let got = consume_one(&message).unwrap();
        assert!(got.body == expected, "{codec:?}");
        assert_eq!(got.properties.get("APOGEE_CODEC").map(String::as_str), named);
    }
}
