//! Texts that a client hands in: native receipts, credentials and the addresses of nodes.

use base64::{Engine as _, engine::general_purpose::STANDARD};
use bytes::Buf;

use super::{Parser, SMALL_HEAP_BYTES, plain_seeds};
use crate::{
    engine::{
        Generation,
        access::Credentials,
        dispatcher::LeaseId,
        members::{Member, host_and_port},
    },
    grpc::receipt,
    node::Receipt,
};

pub const RECEIPTS: Parser = Parser {
    name: "receipts",
    seeds: || plain_seeds([receipt::write(receipt_of(b"twenty-eight bytes of fields").unwrap())]),
    check: check_receipt,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const BASIC: Parser = Parser {
    name: "Basic credentials",
    seeds: || plain_seeds([format!("Basic {}", STANDARD.encode("ann:open:sesame"))]),
    check: check_basic,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const ADDRESSES: Parser = Parser {
    name: "addresses",
    seeds: || plain_seeds(["https://node-2.example:8081", "http://[::1]:1", "localhost:65535"]),
    check: check_address,
    heap_bytes: SMALL_HEAP_BYTES,
};

fn receipt_of(mut fields: &[u8]) -> Option<Receipt> {
    Some(Receipt {
        generation: Generation(fields.try_get_u64().ok()?),
        lease: LeaseId(fields.try_get_u64().ok()?),
        queue: fields.try_get_u32().ok()?,
        offset: fields.try_get_u64().ok()?,
    })
}

/// Each receipt has a text, and only one.
fn check_receipt(_: u8, input: &[u8]) -> bool {
    if let Some(given) = receipt_of(input) {
        let read = receipt::read(&receipt::write(given)).unwrap();
        let fields = |it: Receipt| (it.generation, it.lease, it.queue, it.offset);
        assert_eq!(fields(read), fields(given));
    }
    let text = String::from_utf8_lossy(input);
    receipt::read(&text).inspect(|&read| assert_eq!(receipt::write(read), text)).is_ok()
}

fn check_basic(_: u8, input: &[u8]) -> bool {
    if let Some((user, _)) = str::from_utf8(input).ok().and_then(|pair| pair.split_once(':')) {
        let header = format!("Basic {}", STANDARD.encode(input));
        assert_eq!(Credentials::from_basic(header.as_bytes()).user(), user);
    }
    let is_named = !Credentials::from_basic(input).user().is_empty();
    assert!(!is_named || input[..6].eq_ignore_ascii_case(b"basic "));
    is_named
}

/// An address that is stored is one that a node can be asked at.
fn check_address(_: u8, input: &[u8]) -> bool {
    let Ok(member) = Member::checked(1, &String::from_utf8_lossy(input)) else { return false };
    assert_eq!(Member::checked(1, &member.address).unwrap(), member);
    let (host, port) = host_and_port(&member.address);
    assert!(!host.is_empty() && port > 0);
    member.is_local();
    true
}
