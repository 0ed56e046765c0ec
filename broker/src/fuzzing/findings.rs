//! Inputs that once caused a panic, a hang or an allocation without bound.

use apogee_proto::v1;
use prost::Message as _;

use super::{Parser, ledger, store};
use crate::engine::record::*;

/// Puts a seed to each use that it has, with `bytes` written at `position`.
fn accepts(parser: &Parser, nth: usize, position: usize, bytes: &[u8]) -> Vec<bool> {
    let seeds = (parser.seeds)();
    let edit = |(variant, seed): &(u8, Vec<u8>)| {
        let mut input = seed.clone();
        input[position..][..bytes.len()].copy_from_slice(bytes);
        parser.accepts(*variant, &input)
    };
    seeds.iter().filter(|(_, seed)| *seed == seeds[nth].1).map(edit).collect()
}

#[test]
fn a_segment_whose_numbers_cannot_be_true_is_refused() {
    const OPEN: usize = 3;
    // The second frame, which holds runs, follows the segment's header and a frame of 72 bytes.
    let (first_index, frame) = (44, 72 + 72);
    let (index, payload_bytes, run) = (frame + 32, frame + 48, frame + 64 + 8);
    for (position, bytes) in [
        (first_index, &[99][..]),
        (index, &[0xFF; 8]),
        (payload_bytes, &[0xF0, 0xFF, 0xFF, 0xFF]),
        (run, &[0xFF; 8]),
        (run + 20, &[0xFF; 4]),
    ] {
        assert!(!accepts(&store::SEGMENTS, OPEN, position, bytes)[0], "at {position}");
    }
}

#[test]
fn no_number_in_an_index_leads_out_of_it_or_of_its_segment() {
    let length = (store::INDEXES.seeds)()[0].1.len();
    let refused =
        |position: &usize| accepts(&store::INDEXES, 0, *position, &[0xFF; 4]).contains(&false);
    // The ends of the sections, the first row, and the landmark.
    let positions = (40..120).step_by(4).chain([length - 4]);
    assert!(positions.filter(refused).count() >= 8);

    let mut footer = (store::INDEXES.seeds)().remove(0).1;
    footer.truncate(72);
    footer[40..].fill(0xF8);
    assert!(!store::INDEXES.accepts(0, &footer));
}

#[test]
fn a_catalog_that_overstates_a_file_is_refused() {
    let (_, catalog) = (store::CATALOGS.seeds)().remove(0);
    // The checkpoint's length, which overrides the earlier one.
    for length in [&b"\x20\xFF\x7F"[..], b"\x20\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x01"] {
        let input = [&catalog, length].concat();
        assert!((0..3).all(|variant| !store::CATALOGS.accepts(variant, &input)));
    }
}

#[test]
fn a_record_that_contradicts_the_ledger_is_refused_and_an_extreme_one_is_taken() {
    const MAX: u64 = u64::MAX;
    let topic =
        |id, name: &str| Change::Topic(TopicSpec { id, name: name.into(), ..Default::default() });
    let group =
        |id, name: &str| Change::Group(GroupSpec { id, name: name.into(), ..Default::default() });
    let subscribed = |id, generation, group, topic| {
        Change::Subscribed(Subscribed { id, generation, group, topic, ..Default::default() })
    };
    let opened = |topic, number, count| {
        let start = PartStart { number, ..Default::default() };
        Change::Opened(Opened { topic, start, count, ..Default::default() })
    };
    let advanced = |passed: &[u64], retries| {
        let passed = passed.into();
        Change::Advanced(Advanced {
            generation: 1,
            passed,
            retries,
            expired: MAX,
            ..Default::default()
        })
    };
    let sent = |digest| Change::Sent(Sent { sequence: 1, digest, ..Default::default() });
    let tally = Change::Tally(Tally {
        topic: 1,
        dropped: MAX,
        timer_bytes: MAX,
        half_bytes: MAX,
        subscription: 0,
    });
    let retrying = Retrying { offset: 9, count: MAX, failures: 1, ..Default::default() };
    let cursors = vec![v1::Cursor { queue: 0, offset: MAX }];
    let base =
        [topic(1, "t"), topic(2, "u"), group(1, "g"), subscribed(1, 1, 1, 1), opened(1, 5, 1)];
    for (change, is_taken) in [
        (topic(1, "renamed"), false),
        (topic(3, "t"), false),
        (group(2, "g"), false),
        (subscribed(2, 2, 9, 1), false),
        (subscribed(2, 2, 1, 1), false),
        (subscribed(1, 2, 1, 2), false),
        (subscribed(2, 1, 1, 2), false),
        (opened(1, 9, u32::MAX), false),
        (opened(1, MAX, 2), false),
        (opened(2, 5, 1), false),
        (advanced(&[MAX, 2], vec![]), false),
        (Change::Decided(Decided { numbers: vec![0, MAX] }), false),
        (Change::Bounds(QueueBounds { topic: 1, low: 2, end: 1, ..Default::default() }), false),
        (advanced(&[0, MAX], vec![]), true),
        (advanced(&[], vec![retrying]), true),
        (Change::Committed(Committed { generation: 1, cursors }), true),
        (Change::Cleared(Cleared { topic: 1, offsets: vec![3, 0] }), true),
        (tally, true),
        (sent(2), true),
    ] {
        let changes = base.iter().cloned().chain([sent(1), change.clone(), change.clone()]);
        let record: Record = changes.collect();
        assert_eq!(ledger::STATE.accepts(0, &record.encode_to_vec()), is_taken, "{change:?}");
        assert!(ledger::RECORDS.accepts(1, &ledger::log_of(record)), "a salvage takes anything");
    }
}
