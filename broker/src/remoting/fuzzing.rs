//! Takes any bytes through every decoder, for the fuzz target and the property tests.

use std::{collections::BTreeMap, net::SocketAddr};

use apogee_proto::v1;
use apogee_storage::Timestamp;

use super::{
    codes::{request, system_flag},
    frame::{self, Command, Cursor, Malformed},
    message::{self, Encoder, Shared},
    record::Records,
    send::Names,
    shapes::Subscription,
};
use crate::engine::{Settings, excerpt::singles, intake};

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
    let command = Command::parse(bytes.get(..frame::frame_bytes(bytes).ok()??)?).ok()?;
    let _ = command.json::<Subscription>().map(|subscription| subscription.filter());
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
    let terms = intake::Terms {
        settings: &Settings::default(),
        now: Timestamp(1),
        order_queues: 1,
        queue: None,
        independent: false,
        transactional: false,
    };
    let runs = intake::check(batch.into(), terms).ok()?.runs.into_iter();
    let runs: Vec<_> = runs.map(|run| v1::Run { batch: run.bytes, ..Default::default() }).collect();
    let mut records = Records::new("t", SocketAddr::from(([127, 0, 0, 1], 9876)));
    let consumed = singles(&runs).map(|stored| {
        let mut record = Vec::new();
        records.put(&mut record, stored, &[]).expect("it fits in a frame");
        read_record(&record).expect("a record is whole")
    });
    Some(consumed.collect())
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
