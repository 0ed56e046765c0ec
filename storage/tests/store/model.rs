//! Random entries, and what a plain list of them says each query should return.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use apogee_storage::*;
use bytes::Bytes;
use fastrand::Rng;

const TAGS: [&str; 5] = ["", "paid", "sent", "lost", "größe"];
const QUEUES: [(u32, u32); 5] = [(0, 0), (0, 1), (0, u32::MAX), (7, 0), (u32::MAX, 3)];

/// A described run begins with three bytes for each message: tag, order key and posting key.
pub fn describe(run: &Run, _: Timestamp, out: &mut Description<'_>) {
    for message in run.bytes.chunks(3).take(run.count as usize) {
        out.message(TAGS[usize::from(message[0])], message[1].into());
        if message[2] != 0 {
            out.posting(message[2].into());
        }
    }
}

struct Message {
    offset: u64,
    tag: &'static str,
    order_key: u64,
    posting: u64,
}

fn messages(run: &Run) -> impl Iterator<Item = Message> {
    run.offsets().enumerate().map(|(at, offset)| {
        let bytes = if run.traits == 0 { &[0; 3] } else { &run.bytes[at * 3..][..3] };
        let tag = TAGS[usize::from(bytes[0])];
        Message { offset, tag, order_key: bytes[1].into(), posting: bytes[2].into() }
    })
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub entries: Vec<Entry>,
    queues: BTreeMap<(TopicId, QueueId), Vec<StoredRun>>,
    next_number: u64,
}

impl Model {
    pub fn of(entries: &[Entry]) -> Model {
        let mut model = Model::default();
        entries.iter().for_each(|entry| model.push(entry.clone()));
        model
    }

    fn push(&mut self, entry: Entry) {
        if let Payload::Runs { topic, runs, .. } = &entry.payload {
            for run in runs {
                let stored = StoredRun { run: run.clone(), time: entry.time };
                self.queues.entry((*topic, run.queue)).or_default().push(stored);
                self.next_number = run.number.0 + u64::from(run.count);
            }
        }
        self.entries.push(entry);
    }

    fn end(&self, topic: TopicId, queue: QueueId) -> u64 {
        self.queues.get(&(topic, queue)).map_or(0, |runs| runs[runs.len() - 1].run.offsets().end)
    }

    /// Stamps an entry as the sequencer would, and remembers it.
    pub fn add(&mut self, mut payload: Payload, delay_ms: u64, jump: u64) -> Entry {
        if let Payload::Runs { topic, runs, .. } = &mut payload {
            let (mut ends, mut number) = (BTreeMap::new(), self.next_number + jump);
            for run in runs {
                let end = ends.entry(run.queue).or_insert_with(|| self.end(*topic, run.queue));
                (run.offset, run.number) = (*end, MessageNumber(number));
                *end += u64::from(run.count);
                number += u64::from(run.count);
            }
        }
        let index = self.entries.len() as u64;
        let time = Timestamp(self.entries.last().map_or(1000, |last| last.time.0) + delay_ms);
        let id = LogId { term: index / 10, leader: 3, index: LogIndex(index) };
        let entry = Entry { id, time, payload };
        self.push(entry.clone());
        entry
    }

    /// One plain message for queue 0 of topic 0.
    pub fn plain(&mut self, body: impl Into<Bytes>) -> Entry {
        let runs = vec![Run::new(QueueId(0), 1, 0, body.into())];
        self.add(Payload::Runs { topic: TopicId(0), note: Bytes::new(), runs }, 1, 0)
    }

    pub fn random(&mut self, random: &mut Rng, body_bytes_max: usize) -> Entry {
        let noise = |random: &mut Rng, most: usize| {
            let mut bytes = vec![0; random.usize(..=most)];
            random.fill(&mut bytes);
            bytes
        };
        let payload = match random.u8(..12) {
            0 => Payload::Blank,
            1 => Payload::Membership(noise(random, 20).into()),
            2 => Payload::Control(noise(random, body_bytes_max).into()),
            _ => {
                let topic = QUEUES[random.usize(..QUEUES.len())].0;
                let queues: Vec<_> = QUEUES.iter().filter(|it| it.0 == topic).collect();
                let mut runs = Vec::new();
                for _ in 0..random.usize(..5) {
                    let (count, traits) = (random.u32(1..8), random.u16(..8));
                    let mut bytes = Vec::new();
                    for _ in 0..count {
                        let values = [random.u8(..5), random.u8(..4), random.u8(..40)];
                        bytes.extend((0..3).map(|at| values[at] * (traits >> at & 1) as u8));
                    }
                    bytes.extend(noise(random, body_bytes_max));
                    let queue = QueueId(queues[random.usize(..queues.len())].1);
                    runs.push(Run::new(queue, count, traits, bytes.into()));
                }
                Payload::Runs { topic: TopicId(topic), note: noise(random, 30).into(), runs }
            }
        };
        self.add(payload, random.u64(..3), random.u64(..8) / 7 * 1000)
    }

    /// Asks the store for everything, and some random questions. Panics at a wrong answer.
    pub fn check(&self, store: &Store, random: &mut Rng) -> Result<(), StoreError> {
        for (topic, queue) in QUEUES.map(|(topic, queue)| (TopicId(topic), QueueId(queue))) {
            let runs = self.queues.get(&(topic, queue)).map_or(&[][..], Vec::as_slice);
            let end = self.end(topic, queue);
            let whole = 0..end;
            assert_eq!(store.read(topic, queue, &[whole], usize::MAX)?, runs);
            check_scan(store, topic, queue, runs, 0..u64::MAX, None)?;

            let mut bounds = [0; 6].map(|_| random.u64(..=end));
            bounds.sort_unstable();
            let ranges: Vec<_> = bounds.chunks(2).map(|pair| pair[0]..pair[1]).collect();
            check_read(store, topic, queue, runs, &ranges, random.usize(..5000))?;
            for offsets in [0..end + 5, bounds[1]..bounds[4], bounds[2]..bounds[2] + 2] {
                check_scan(store, topic, queue, runs, offsets, Some(random.u8(..32)))?;
            }

            let last_ms = self.entries.last().map_or(1000, |last| last.time.0);
            let time = Timestamp(random.u64(999..last_ms + 2));
            let first = runs.iter().find(|stored| stored.time >= time);
            assert_eq!(store.offset_at(topic, queue, time)?, first.map(|it| it.run.offset));

            let picked = runs.get(random.usize(..=runs.len()));
            let near = picked.map_or(self.next_number, |stored| stored.run.number.0);
            self.check_locate(store, (near + random.u64(..8)).saturating_sub(1))?;
            self.check_postings(store, topic, Posting::default(), u64::MAX, usize::MAX)?;
            let from = Posting { key: random.u64(..40), queue, offset: bounds[3] };
            self.check_postings(store, topic, from, random.u64(..45), random.usize(..30))?;
        }
        Ok(())
    }

    fn check_locate(&self, store: &Store, number: u64) -> Result<(), StoreError> {
        let expected = self.queues.iter().find_map(|(&(topic, queue), runs)| {
            runs.iter().find_map(|StoredRun { run, .. }| {
                let within =
                    number.checked_sub(run.number.0).filter(|&it| it < run.count.into())?;
                Some((topic, queue, run.offset + within))
            })
        });
        assert_eq!(store.locate(MessageNumber(number))?, expected, "number {number}");
        Ok(())
    }

    fn check_postings(
        &self,
        store: &Store,
        topic: TopicId,
        from: Posting,
        until_key: u64,
        limit: usize,
    ) -> Result<(), StoreError> {
        let mut expected = Vec::new();
        for (&(_, queue), runs) in self.queues.iter().filter(|(key, _)| key.0 == topic) {
            let filed = runs.iter().flat_map(|it| messages(&it.run)).filter(|it| it.posting != 0);
            expected.extend(filed.map(|it| Posting { key: it.posting, queue, offset: it.offset }));
        }
        expected.retain(|posting| *posting >= from && posting.key <= until_key);
        expected.sort_unstable();
        expected.truncate(limit);
        assert_eq!(store.postings(topic, from, until_key, limit)?, expected);
        Ok(())
    }
}

fn check_read(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    runs: &[StoredRun],
    ranges: &[Range<u64>],
    max_bytes: usize,
) -> Result<(), StoreError> {
    let (mut expected, mut bytes) = (Vec::new(), 0);
    for stored in runs {
        let is_wanted =
            stored.run.offsets().any(|it| ranges.iter().any(|range| range.contains(&it)));
        if is_wanted && (expected.is_empty() || bytes < max_bytes) {
            bytes += stored.run.bytes.len();
            expected.push(stored.clone());
        }
    }
    assert_eq!(store.read(topic, queue, ranges, max_bytes)?, expected);
    Ok(())
}

/// Each bit of `mask` lets one of the tags through.
fn check_scan(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    runs: &[StoredRun],
    offsets: Range<u64>,
    mask: Option<u8>,
) -> Result<(), StoreError> {
    let passes = |tag: &str| {
        let bit = TAGS.iter().position(|known| *known == tag).expect("a tag that was stored");
        mask.is_none_or(|mask| mask >> bit & 1 == 1)
    };
    let expected: Vec<_> = (runs.iter().flat_map(|stored| messages(&stored.run)))
        .filter(|message| offsets.contains(&message.offset) && passes(message.tag))
        .map(|message| (message.offset, message.order_key))
        .collect();
    let mut found = Vec::new();
    let filter = mask.map(|_| &passes as &dyn Fn(&str) -> bool);
    store.scan(topic, queue, offsets.clone(), filter, &mut |Span { offsets, order_keys }| {
        assert!(!offsets.is_empty());
        assert!(order_keys.is_empty() || order_keys.len() == offsets.clone().count());
        found.extend(offsets.zip(order_keys.iter().copied().chain(std::iter::repeat(0))));
        ControlFlow::Continue(())
    })?;
    assert_eq!(found, expected);
    assert_eq!(store.count(topic, queue, offsets, &passes)?, expected.len() as u64);
    Ok(())
}
