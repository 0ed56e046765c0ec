//! A chunk of index while it is being built, and until it is written to a file.
//!
//! Parts are shared with readers, who use them without a lock. Adding to a part that a reader holds
//! copies it first, which the limits on its size keep cheap.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::part::{ABSENT, Part, Row, Stretch, Tag};
use super::{Extent, Filed, LANDMARK_GAP_BYTES, Landmark, QueueKey};
use crate::log::{Place, Tip, frame};
use crate::{Entry, Payload, Posting, Run, Timestamp, TopicId};

const PART_ROWS_MAX: usize = 1024;
const PART_VALUES_MAX: usize = 32 << 10;
/// What a tree spends on a posting, with its nodes about two thirds full.
const POSTING_HEAP_BYTES: usize = size_of::<Filed>() * 3 / 2;

/// Tells the index what a run holds. It is called only for runs whose traits are not zero, and
/// must give the same answer whenever the run is indexed: at publish, at replay and in a rebuild.
pub type Describe = fn(run: &Run, time: Timestamp, out: &mut Description<'_>);

/// Collects what a [`Describe`] function finds in one run.
///
/// The run is durable by now, and a panic would come back at every start. So messages beyond its
/// count are ignored, and those left out are taken as plain.
#[derive(Debug)]
pub struct Description<'a> {
    queue: QueueKey,
    run: &'a Run,
    described: u32,
    part: &'a mut MemoryPart,
    tag_values: &'a mut HashMap<Box<str>, u32>,
    postings: &'a mut BTreeSet<Filed>,
}

impl Description<'_> {
    /// Describes the next message. An empty tag and a zero order key mean none.
    pub fn message(&mut self, tag: &str, order_key: u64) {
        if self.described == self.run.count {
            return;
        }
        self.described += 1;
        let value = if tag.is_empty() { 0 } else { self.count_tag(tag) };
        self.part.tag_column.push(value);
        self.part.key_column.push(order_key);
    }

    /// Files the latest message under `key`.
    pub fn posting(&mut self, key: u64) {
        let latest = self.described.saturating_sub(1);
        let (topic, queue) = self.queue;
        self.postings.insert(Filed::new(topic, key, queue, self.run.offset + u64::from(latest)));
    }

    /// Files any message of the run's topic.
    pub fn file(&mut self, posting: Posting) {
        self.postings.insert(Filed::new(
            self.queue.0,
            posting.key,
            posting.queue.0,
            posting.offset,
        ));
    }

    fn count_tag(&mut self, tag: &str) -> u32 {
        let MemoryPart { tags, text, .. } = self.part;
        let value = self.tag_values.get(tag).copied().unwrap_or_else(|| {
            let text_start = text.len() as u32;
            text.extend_from_slice(tag.as_bytes());
            tags.push(Tag { text_start, text_end: text.len() as u32, count: 0 });
            self.tag_values.insert(tag.into(), tags.len() as u32);
            tags.len() as u32
        });
        tags[value as usize - 1].count += 1;
        value
    }
}

/// Whether `run` files a posting from `from` up to the key `until_key`.
pub(crate) fn is_filed(
    run: &Run,
    time: Timestamp,
    describe: Describe,
    from: Posting,
    until_key: u64,
) -> bool {
    let (part, tag_values, postings) = &mut Default::default();
    if run.traits != 0 {
        let queue = (0, run.queue.0);
        describe(
            run,
            time,
            &mut Description { queue, run, described: 0, part, tag_values, postings },
        );
    }
    let (first, last) = Filed::bounds(TopicId(0), from, until_key);
    postings.range(first..).next().is_some_and(|posting| *posting <= last)
}

/// Never empty once a reader can see it.
#[derive(Clone, Debug, Default)]
pub(crate) struct MemoryPart {
    rows: Vec<Row>,
    stretches: Vec<Stretch>,
    key_column: Vec<u64>,
    tag_column: Vec<u32>,
    tags: Vec<Tag>,
    text: Vec<u8>,
}

impl MemoryPart {
    pub(super) fn last_row(&self) -> &Row {
        self.rows.last().expect("a part has a row")
    }

    pub(super) fn view(&self) -> Part<'_> {
        let MemoryPart { rows, stretches, key_column, tag_column, tags, text } = self;
        let offsets = rows[0].offset..self.last_row().end();
        Part { offsets, rows, stretches, key_column, tag_column, tags, text }
    }

    fn accepts(&self, run: &Run) -> bool {
        self.last_row().end() == run.offset
            && self.rows.len() < PART_ROWS_MAX
            && self.tag_column.len().max(self.key_column.len()) < PART_VALUES_MAX
    }

    fn heap_bytes(&self) -> usize {
        // A tag is held a second time by the map that finds its value.
        size_of_val(&*self.rows)
            + size_of_val(&*self.stretches)
            + size_of_val(&*self.key_column)
            + size_of_val(&*self.tag_column)
            + self.tags.len() * (size_of::<Tag>() + size_of::<(Box<str>, u32)>())
            + self.text.len() * 2
    }
}

/// Keeps the values of a run, which begin `at`, unless all are zero. Says where they are.
fn settle<T: Copy + Default + PartialEq>(column: &mut Vec<T>, at: usize, count: u32) -> u32 {
    if column[at..].iter().all(|value| *value == T::default()) {
        column.truncate(at);
        return ABSENT;
    }
    column.resize(at + count as usize, T::default());
    at as u32
}

#[derive(Debug, Default)]
pub(super) struct MemoryQueue {
    pub parts: Vec<Arc<MemoryPart>>,
    /// The value in the last part's column of each of its tags.
    tag_values: HashMap<Box<str>, u32>,
}

#[derive(Debug)]
pub(super) struct MemoryChunk {
    pub extent: Extent,
    pub queues: HashMap<QueueKey, MemoryQueue>,
    pub postings: BTreeSet<Filed>,
    pub landmarks: Vec<Landmark>,
    pub heap_bytes: usize,
}

impl MemoryChunk {
    /// An empty chunk whose first entry will be at `place` and follow `before`.
    pub fn new(place: Place, before: Tip) -> MemoryChunk {
        let Place { segment, start, .. } = place;
        MemoryChunk {
            extent: Extent { segment, start, end: start, before },
            queues: HashMap::default(),
            postings: BTreeSet::new(),
            landmarks: Vec::new(),
            heap_bytes: 0,
        }
    }

    pub fn add(&mut self, entry: &Entry, place: Place, before: Tip, describe: Describe) {
        self.extent.end = place.end;
        if self.landmarks.last().is_none_or(|it| place.start >= it.position + LANDMARK_GAP_BYTES) {
            let (index, number) = (before.next_index, before.next_number);
            self.landmarks.push(Landmark { index, number, position: place.start });
        }
        let Payload::Runs { topic, runs, .. } = &entry.payload else { return };
        let mut position = place.start + frame::bodies_start(entry);
        for run in runs {
            self.add_run((topic.0, run.queue.0), run, entry.time, position, describe);
            position += run.bytes.len() as u64;
        }
    }

    fn add_run(
        &mut self,
        queue: QueueKey,
        run: &Run,
        time: Timestamp,
        position: u64,
        describe: Describe,
    ) {
        let MemoryQueue { parts, tag_values } = self.queues.entry(queue).or_default();
        if !parts.last().is_some_and(|part| part.accepts(run)) {
            parts.push(Arc::default());
            tag_values.clear();
            // Vectors start with room for four, which matters when thousands of queues have one run.
            self.heap_bytes += size_of::<MemoryPart>() + 4 * size_of::<(Row, Stretch)>();
        }
        let part = Arc::make_mut(parts.last_mut().expect("a part was just made sure of"));
        let heap_before = part.heap_bytes() + self.postings.len() * POSTING_HEAP_BYTES;

        let (tags_at, keys_at) = (part.tag_column.len(), part.key_column.len());
        if run.traits != 0 {
            let postings = &mut self.postings;
            let mut out = Description { queue, run, described: 0, part, tag_values, postings };
            describe(run, time, &mut out);
        }
        let tags_at = settle(&mut part.tag_column, tags_at, run.count);
        let keys_at = settle(&mut part.key_column, keys_at, run.count);
        let stretch = Stretch { start: run.offset, end: run.offsets().end, tags_at, keys_at };
        let shape = |stretch: &Stretch| (stretch.tags_at == ABSENT, stretch.keys_at == ABSENT);
        match part.stretches.last_mut() {
            Some(last) if shape(last) == shape(&stretch) => last.end = stretch.end,
            _ => part.stretches.push(stretch),
        }
        part.rows.push(Row {
            offset: run.offset,
            number: run.number.0,
            time_ms: time.0,
            position,
            body_bytes: run.bytes.len() as u32,
            count: run.count,
            crc: run.crc,
            traits: run.traits,
            unused: 0,
        });
        self.heap_bytes +=
            part.heap_bytes() + self.postings.len() * POSTING_HEAP_BYTES - heap_before;
    }
}
