//! This front end's share of [`crate::fuzzing`].

use apogee_proto::{batch, rocketmq, v1};
use bytes::Bytes;
use prost::Message as _;

use super::{
    handles::{self, Kind, Receipt},
    inbound,
    outbound::{self, Outbound, Place},
    signature,
    wire::{self, Budget, Frames},
};
use crate::{
    engine::excerpt::Single,
    fuzzing::{
        INFLATING_HEAP_BYTES, Parser, SMALL_HEAP_BYTES, check_stored, in_pieces, in_variants,
        plain_seeds,
    },
};

pub const FRAMING: Parser = Parser {
    name: "gRPC's framing",
    seeds: || in_variants(8, &[b"\0\0\0\0\x03one\0\0\0\0\0\0\0\0\0\x05three".into()]),
    check: check_framing,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const MESSAGES: Parser = Parser {
    name: "RocketMQ 5's messages",
    seeds: message_seeds,
    check: check_message,
    heap_bytes: INFLATING_HEAP_BYTES,
};

pub const HANDLES: Parser = Parser {
    name: "RocketMQ 5's handles",
    seeds: || {
        let texts = [handles::write_transaction("t", 7), handles::write_recall("t", "id")];
        let mut seeds = plain_seeds(texts);
        seeds.extend([(1, vec![3; 33]), (2, vec![3; 8]), (3, "größe".into())]);
        seeds
    },
    check: check_handle,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const SIGNATURES: Parser = Parser {
    name: "RocketMQ 5's signatures",
    seeds: || {
        let fields = "Credential=ann/eu/mq, SignedHeaders=x-mq-date-time, Signature=";
        plain_seeds([format!("MQv2-HMAC-SHA1 {fields}{}\n20270104T160000Z", "9aF0".repeat(10))])
    },
    check: check_signature,
    heap_bytes: SMALL_HEAP_BYTES,
};

/// A request holds the same messages, and ends alike, however it is cut into pieces.
fn check_framing(variant: u8, request: &[u8]) -> bool {
    thread_local! {
        static RUNTIME: tokio::runtime::Runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    }
    let read = async |piece_bytes: usize| {
        let body = in_pieces(request, piece_bytes);
        let (mut frames, mut again) = (Frames::new(body, Budget::for_sends(100)), Vec::new());
        loop {
            match frames.next().await {
                Ok(Some(message)) => again.extend(
                    [0].into_iter().chain((message.len() as u32).to_be_bytes()).chain(message),
                ),
                end => return (again, end.map_err(|refusal| refusal.code)),
            }
        }
    };
    let [whole, cut] = [usize::MAX, usize::from(variant) + 1]
        .map(|it| RUNTIME.with(|runtime| runtime.block_on(read(it))));
    assert!(whole == cut && request.starts_with(&whole.0));
    assert_eq!(whole.1.is_ok(), whole.0 == request);
    whole.1.is_ok()
}

fn message_seeds() -> Vec<(u8, Vec<u8>)> {
    let plain = rocketmq::SystemProperties {
        message_id: "01AB".into(),
        tag: Some("paid".into()),
        keys: vec!["7".into()],
        born_timestamp: Some(outbound::time(1_700_000_000_123)),
        born_host: "shop".into(),
        trace_context: Some("00-1".into()),
        ..Default::default()
    };
    let kinds = [
        rocketmq::SystemProperties { message_group: Some("g".into()), ..plain.clone() },
        rocketmq::SystemProperties {
            delivery_timestamp: Some(outbound::time(5001)),
            ..plain.clone()
        },
        rocketmq::SystemProperties { priority: Some(2), ..plain.clone() },
        rocketmq::SystemProperties {
            message_type: rocketmq::MessageType::Transaction.into(),
            orphaned_transaction_recovery_duration: Some(outbound::span(1500)),
            ..plain
        },
    ];
    plain_seeds(kinds.map(|system| {
        let message = rocketmq::Message {
            topic: Some(rocketmq::Resource { name: "t".into(), ..Default::default() }),
            user_properties: [("region".into(), "eu".into())].into(),
            system_properties: Some(system),
            body: "order 7 paid".into(),
        };
        message.encode_to_vec()
    }))
}

/// A consumer gets what its producer sent.
fn check_message(_: u8, encoded: &[u8]) -> bool {
    let Ok(inbound) = inbound::read(Bytes::copy_from_slice(encoded)) else { return false };
    let mut batch = Vec::new();
    batch::push(&mut batch, &inbound.message);
    let Some(runs) = check_stored(batch) else { return false };
    crate::remoting::fuzzing::consume_runs(&runs);
    let (sent, got) =
        (rocketmq::Message::decode(encoded).unwrap(), consume(Single::of(&runs[0]).decode()));
    let names = |message: &rocketmq::Message| {
        let system = message.system_properties.clone().unwrap();
        (system.tag().to_owned(), system.message_group().to_owned(), system.message_id, system.keys)
    };
    assert_eq!(names(&got), names(&sent));
    assert!(inbound.message.codec != 0 || got.body == sent.body);
    true
}

/// What an SDK reads of a stored message.
pub fn consume(message: v1::Message) -> rocketmq::Message {
    let outbound =
        Outbound { topic: Default::default(), store_host: String::new(), body_bytes_max: 1 << 16 };
    let written =
        outbound.write(message, Place { queue: 0, offset: 0, number: 1, stored_at_ms: 1 });
    wire::decode(wire::frame(&written).slice(5..)).unwrap()
}

/// The first variant is a text, and the others are the fields of one kind of handle.
fn check_handle(variant: u8, input: &[u8]) -> bool {
    let kind = [None, Some(Kind::Receipt), Some(Kind::Transaction), Some(Kind::Recall)];
    let text = match kind[usize::from(variant) % kind.len()] {
        None => String::from_utf8_lossy(input).into(),
        Some(kind) => handles::seal(kind, "t", input.into()),
    };
    let read = |topic| {
        (
            Receipt::read(topic, &text),
            handles::read_transaction(topic, &text),
            handles::read_recall(topic, &text),
        )
    };
    assert_eq!(read("another"), (None, None, None));
    match read("t") {
        (None, None, None) => return false,
        (Some(receipt), None, None) => {
            assert_eq!(Receipt::read("t", &receipt.write("t")), Some(receipt))
        }
        (None, Some(number), None) => assert_eq!(handles::write_transaction("t", number), text),
        (None, None, Some(id)) => assert_eq!(handles::write_recall("t", &id), text),
        several => panic!("{several:?}"),
    }
    true
}

/// The input is a header, then a line feed and a date.
fn check_signature(_: u8, input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (header, date) = text.split_once('\n').unwrap_or((&text, ""));
    let Some((user, Some(signature))) = signature::read(header, date) else { return false };
    let hex: String = signature.iter().map(|byte| format!("{byte:02x}")).collect();
    assert!(header.contains(&format!("Credential={user}")) && !user.is_empty());
    assert!(header.to_ascii_lowercase().contains(&format!("signature={hex}")));
    assert!(date.is_ascii() && !date.contains(|letter: char| letter.is_ascii_lowercase()));
    true
}
