//! A small store with one of its files replaced, put to each of its uses.
//!
//! What such a file says may be untrue, and its checksums cannot tell. So the store need not give
//! the right answers, but each use must end, in a result or in an error that blames a file.

use std::{
    ops::ControlFlow,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use apogee_storage::*;
use bytes::Bytes;

use super::{Parser, SMALL_HEAP_BYTES, in_variants, sealing};

pub const PACKED_ENTRIES: Parser = Parser {
    name: "entries from a leader",
    seeds: || {
        super::plain_seeds([Entry::pack(history().iter().filter(|it| it.frame_bytes() < 999))])
    },
    check: check_packed,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const SEGMENTS: Parser = Parser {
    name: "segments",
    seeds: || seeds(".log", sealing::segment_content),
    check: |variant, content| check_with(".log", variant, &sealing::segment(content)),
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const MANIFEST: Parser = Parser {
    name: "the manifest",
    seeds: || seeds("manifest", sealing::document_content),
    check: |variant, it| check_with("manifest", variant, &sealing::document(b"ApogeeMf", it)),
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const CHECKPOINTS: Parser = Parser {
    name: "checkpoints",
    seeds: || seeds(".checkpoint", sealing::document_content),
    check: |variant, it| check_with(".checkpoint", variant, &sealing::document(b"ApogeeCp", it)),
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const INDEXES: Parser = Parser {
    name: "index files",
    seeds: || seeds(".index", sealing::index_content),
    check: |variant, content| check_with(".index", variant, &sealing::index(content)),
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const CATALOGS: Parser = Parser {
    name: "catalogs",
    seeds: || in_variants(3, &[start(&SAMPLE.crash()).unwrap().snapshot().catalog().into()]),
    check: check_catalog,
    heap_bytes: SMALL_HEAP_BYTES,
};

type Outcome<T = ()> = Result<T, StoreError>;

const USES: [fn(&FaultyDisk) -> Outcome; 5] = [serve, clean, copy, check, save];
const TOPIC: TopicId = TopicId(1);
const QUEUES: [QueueId; 2] = [QueueId(0), QueueId(1)];

/// Each byte of a run is a message, whose bits choose its tag, order key and posting.
fn describe(run: &Run, _: Timestamp, out: &mut Description<'_>) {
    for &byte in &run.bytes {
        out.message(["", "paid", "größe", "sent"][usize::from(byte & 3)], (byte >> 2 & 3).into());
        out.posting((byte >> 4).into());
    }
}

fn history() -> Vec<Entry> {
    let (mut ends, mut number) = ([0; 2], 10);
    let mut run = |queue: usize, traits, bytes: &'static [u8]| {
        let run = Run::new(QUEUES[queue], bytes.len() as u32, traits, bytes.into());
        let run = Run { offset: ends[queue], number: MessageNumber(number), ..run };
        (ends[queue], number) = (run.offsets().end, number + u64::from(run.count));
        run
    };
    let payload = |index: u64| match index % 6 {
        0 if index == 0 => Payload::Control(vec![1; 4000].into()),
        0 => Payload::Blank,
        3 if index == 3 => Payload::Membership("members".into()),
        3 => Payload::Control("control".into()),
        nth => {
            let bytes: &[u8] = [&b"\x11\x22\x10"[..], b"\x14\x28", b"\x37"][nth as usize % 3];
            let runs = vec![run(0, 1, bytes), run(1, nth as u16 % 2, b"ab")];
            Payload::Runs { topic: TOPIC, note: "note".into(), runs }
        }
    };
    let entry = |(payload, index)| {
        let id = LogId { term: 1, leader: 1, index: LogIndex(index) };
        Entry { id, time: Timestamp(1000 + index), payload }
    };
    (0..18).map(payload).zip(0..).map(entry).collect()
}

/// A cleaned segment, one with two index files and checkpoints, one after those, and an open one.
static SAMPLE: LazyLock<FaultyDisk> = LazyLock::new(|| {
    let (disk, entries) = (FaultyDisk::new(), history());
    let build = || {
        for (nth, segment) in [0..6, 6..12, 12..15, 15..18].into_iter().enumerate() {
            let mut running = start(&disk)?;
            for three in entries[segment].chunks(3) {
                running.write(three.to_vec())?;
                (nth < 2).then(|| running.checkpoint()).transpose()?;
            }
            (nth == 1).then(|| running.clean(2)).transpose()?;
        }
        Outcome::Ok(())
    };
    build().unwrap();
    assert_eq!(names(&disk, "-1.log").len(), 1, "the first segment is cleaned");
    disk
});

fn names(disk: &FaultyDisk, ending: &str) -> Vec<String> {
    disk.list().unwrap().into_iter().filter(|name| name.ends_with(ending)).collect()
}

fn put(disk: &FaultyDisk, name: &str, bytes: &[u8]) {
    disk.remove(name).ok();
    let file = disk.create(name).unwrap();
    file.write(0, bytes).and_then(|()| file.sync()).and_then(|()| disk.sync_names()).unwrap();
}

fn seeds(ending: &str, content: fn(&[u8]) -> Vec<u8>) -> Vec<(u8, Vec<u8>)> {
    let read = |name: &String| {
        let file = SAMPLE.open(name).unwrap();
        let mut bytes = vec![0; file.length().unwrap() as usize];
        file.read(0, &mut bytes).unwrap();
        content(&bytes)
    };
    let files = names(&SAMPLE, ending);
    (0..).zip(files.iter().cycle().take(files.len() * USES.len()).map(read)).collect()
}

/// The variant chooses a file of one kind to replace, and a use.
fn check_with(ending: &str, variant: u8, bytes: &[u8]) -> bool {
    let (disk, variant) = (SAMPLE.crash(), usize::from(variant));
    let files = names(&disk, ending);
    let name = &files[variant % files.len()];
    let length = disk.open(name).unwrap().length().unwrap();
    put(&disk, name, bytes);
    if ending == ".log" && (bytes.len() as u64) < length {
        disk.open(name).unwrap().truncate(length).unwrap();
    }
    is_accepted(USES[variant / files.len() % USES.len()](&disk))
}

fn is_accepted(outcome: Outcome) -> bool {
    use StoreError::*;
    match outcome {
        Ok(()) => true,
        Err(Damaged { .. } | Missing { .. } | UnknownVersion { .. } | NoCheckpoint { .. }) => false,
        Err(DamagedCopy { .. } | BadSnapshot { .. } | UnknownOffset { .. }) => false,
        Err(error) => panic!("{error}"),
    }
}

/// Takes whatever it is given.
struct Indifferent;

impl Replay for Indifferent {
    fn restore(&mut self, _: &[u8]) -> Result<(), String> {
        Ok(())
    }

    fn apply(&mut self, _: &Entry) -> Result<(), String> {
        Ok(())
    }
}

impl Salvager for Indifferent {
    fn restore(&mut self, _: &[u8]) -> Result<(), String> {
        Ok(())
    }

    fn see(&mut self, _: &Entry, _: bool) {}

    fn miss(&mut self) {}

    fn finish(&mut self, _: &Store) -> Outcome<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// Wants each queue from this offset on.
struct From(u64);

impl Keep for From {
    fn claim(&self, _: TopicId, queue: QueueId) -> Claim {
        let from = Posting { key: 3, ..Posting::default() };
        let pins = if queue.0 == 0 { Pins::Filed { from, until_key: 3 } } else { Pins::None };
        Claim { low: self.0, pins }
    }

    fn count_pinned(&self, _: std::ops::Range<u64>, _: u64) -> u64 {
        0
    }
}

struct Running(Opened);

fn start(disk: &FaultyDisk) -> Outcome<Running> {
    let (options, segments) =
        (Options { segment_bytes: 16 << 10, ..Options::default() }, names(disk, ".log"));
    let opened = open(Arc::new(disk.clone()), options, describe, &mut Indifferent);
    let opened = opened.inspect_err(|_| assert_eq!(names(disk, ".log"), segments))?;
    opened.store.publish(&opened.unpublished);
    Ok(Running(opened))
}

impl Running {
    fn write(&mut self, entries: Vec<Entry>) -> Outcome {
        self.0.writer.append(entries)?;
        self.0.flusher.flush().map(|flushed| self.0.store.publish(&flushed))
    }

    /// One more entry, and a checkpoint, which merges index files.
    fn advance(&mut self) -> Outcome {
        let last = self.0.store.last_published();
        let index = LogIndex(last.map_or(0, |last| last.index.0 + 1));
        let id = LogId { index, ..last.unwrap_or_default() };
        self.write(vec![Entry { id, time: Timestamp(u64::MAX), payload: Payload::Blank }])?;
        self.checkpoint()
    }

    fn checkpoint(&self) -> Outcome {
        self.0.store.checkpoint(self.0.store.cut().expect("there is a new entry"), b"state")
    }

    fn clean(&self, low: u64) -> Outcome {
        let (mut cleaner, now) = (Cleaner::new(self.0.store.clone()), Instant::now());
        (0..3).try_for_each(|minutes| {
            let now = now + Duration::from_mins(minutes);
            cleaner.step(&From(low), now, &mut || ControlFlow::Continue(())).map(drop)
        })
    }

    fn snapshot(&self) -> Snapshot {
        self.0.store.snapshot().unwrap()
    }

    fn query(&self) -> Outcome {
        let (store, is_paid) = (&self.0.store, |tag: &str| tag == "paid");
        for (queue, offsets) in QUEUES.into_iter().flat_map(|it| [(it, 0..u64::MAX), (it, 7..9)]) {
            store.scan(TOPIC, queue, offsets.clone(), Some(&is_paid), &mut |_| {
                ControlFlow::Continue(())
            })?;
            store.count(TOPIC, queue, offsets.clone(), &is_paid)?;
            store.offset_at(TOPIC, queue, Timestamp(1001 + offsets.start))?;
            store.time_of(TOPIC, queue, offsets.start)?;
            let mut found = Vec::new();
            store.scan(TOPIC, queue, offsets.clone(), None, &mut |span| {
                let Span { offsets: own, order_keys } = span;
                assert!(
                    offsets.start <= own.start && own.start < own.end && own.end <= offsets.end
                );
                assert!([0, own.end - own.start].contains(&(order_keys.len() as u64)));
                found.push(own);
                ControlFlow::Continue(())
            })?;
            assert!(found.is_sorted_by(|one, next| one.end <= next.start), "{found:?}");
            for StoredRun { run, .. } in store.read(TOPIC, queue, &found, 1 << 16)? {
                assert!(run.crc == crc32fast::hash(&run.bytes) && !run.offsets().is_empty());
            }
        }
        store.postings(TOPIC, Posting::default(), u64::MAX, 100)?;
        [16, 30, 45]
            .into_iter()
            .try_for_each(|number| store.locate(MessageNumber(number)).map(drop))
    }
}

/// Whatever starts takes more entries, and then starts again with them.
fn serve(disk: &FaultyDisk) -> Outcome {
    let mut running = start(disk)?;
    running.query()?;
    running.0.store.entries(10..12, 1000)?;
    running.advance()?;
    let again = start(&disk.crash())?;
    assert_eq!(again.0.last, running.0.store.last_published());
    again.query()?;
    expect_untouched(&running)
}

/// An input that a start had to work around counts as refused.
fn expect_untouched(running: &Running) -> Outcome {
    match running.0.notices.is_empty() {
        true => Ok(()),
        false => Err(StoreError::Missing { file: "a sound file".into() }),
    }
}

fn clean(disk: &FaultyDisk) -> Outcome {
    let mut running = start(disk)?;
    running.clean(0)?;
    (0..2).try_for_each(|_| running.advance())?;
    running.clean(14)?;
    start(&disk.crash())?.query()
}

fn copy(disk: &FaultyDisk) -> Outcome {
    let snapshot = start(disk)?.0.store.snapshot()?;
    receive(&snapshot, &snapshot.catalog(), FaultyDisk::new(), Purpose::Restore)
}

fn receive(from: &Snapshot, catalog: &[u8], to: FaultyDisk, purpose: Purpose) -> Outcome {
    let mut receiver = Receiver::begin(Arc::new(to.clone()), catalog, purpose)?;
    receiver.summary();
    while let Some(Wanted { name, range }) = receiver.wanted()? {
        receiver.write(&from.read(&name, range)?)?;
    }
    receiver.install()?;
    start(&to)?.query()
}

fn harm(disk: &FaultyDisk) -> Outcome<Option<Finding>> {
    let verified = verify(Arc::new(disk.clone()), &mut Indifferent, &mut |_| {})?;
    Ok(verified.findings.into_iter().find(|finding| !finding.is_harmless))
}

fn check(disk: &FaultyDisk) -> Outcome {
    harm(disk)?.map_or(Ok(()), |harm| Err(StoreError::Missing { file: harm.file.into() }))
}

/// Whatever is wrong with a store, a salvage makes a sound one.
fn save(disk: &FaultyDisk) -> Outcome {
    let saved = FaultyDisk::new();
    saved.set_capacity(1 << 20);
    let (from, to) = (Arc::new(disk.clone()), Arc::new(saved.clone()));
    match salvage(from, to, describe, &mut Indifferent, &mut |_| {}) {
        Err(later @ StoreError::UnknownVersion { .. }) => return Err(later),
        salvaged => salvaged.unwrap(),
    };
    assert_eq!(harm(&saved).unwrap(), None);
    start(&saved).unwrap();
    Ok(())
}

fn check_catalog(variant: u8, catalog: &[u8]) -> bool {
    static SNAPSHOT: LazyLock<Snapshot> =
        LazyLock::new(|| start(&SAMPLE.crash()).unwrap().snapshot());
    is_accepted(match variant % 3 {
        0 => receive(&SNAPSHOT, catalog, FaultyDisk::new(), Purpose::Restore),
        1 => receive(&SNAPSHOT, catalog, SAMPLE.crash(), Purpose::Replace),
        _ => {
            let backup = SAMPLE.crash();
            put(&backup, "backup", &sealing::document(b"ApogeeSn", catalog));
            harm(&backup).and(Snapshot::of_backup(Arc::new(backup))).and_then(|backup| {
                receive(&backup, &backup.catalog(), FaultyDisk::new(), Purpose::Restore)
            })
        }
    })
}

fn check_packed(_: u8, packed: &[u8]) -> bool {
    let mut packed = packed.to_vec();
    sealing::frames(&mut packed, None);
    let Some(entries) = Entry::unpack(Bytes::from(packed.clone())) else { return false };
    let again = Entry::pack(entries.iter());
    assert!(again.len() <= packed.len());
    assert_eq!(Entry::unpack(again), Some(entries));
    true
}
