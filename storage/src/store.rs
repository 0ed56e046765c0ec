//! The readable side of the store.
//!
//! Only published entries can be seen, and those are durable. A read may wait for the disk unless
//! [`Store::is_recent`] says otherwise, but never while holding a lock that publishing needs.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use crate::checkpoint::Checkpoints;
use crate::cleaner::Cleaning;
use crate::error::Result;
use crate::index::{HeldPart, Index, Need, Row, Seek};
use crate::log::manifest::SharedManifest;
use crate::log::{Place, Reader, Tail};
use crate::{
    Cut, Flushed, MessageNumber, Posting, QueueId, Run, Span, StoreError, StoredRun, Timestamp,
    TopicId, Usage,
};

/// Finds and reads messages, and writes checkpoints. Any thread may use it.
#[derive(Debug)]
pub struct Store {
    pub(crate) index: Index,
    pub(crate) tail: Tail,
    pub(crate) reader: Reader,
    pub(crate) manifest: Arc<SharedManifest>,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) cleaning: Cleaning,
}

impl Store {
    /// Makes flushed entries readable, without touching the disk. Call it for each flush, in order.
    pub fn publish(&self, flushed: &Flushed) {
        self.tail.extend(flushed);
        for (entry, place) in flushed.placed_entries() {
            self.index.add(entry, place).expect("every flush is published once, in order");
        }
    }

    /// Whether enough log or index has built up since the last cut.
    pub fn checkpoint_due(&self) -> bool {
        self.checkpoints.is_due(&self.index)
    }

    /// About how much heap the index takes that only a checkpoint can free. While checkpoints lag
    /// or fail, the caller bounds it by holding back appends.
    pub fn unwritten_index_bytes(&self) -> usize {
        self.index.unwritten_bytes()
    }

    /// Fixes the last published entry as the point of a checkpoint, without touching the disk.
    /// `None` if it is the point of the last cut too, unless that checkpoint failed.
    pub fn cut(&self) -> Option<Cut> {
        self.checkpoints.cut(&self.index)
    }

    /// Stores the index up to `cut` and the caller's `state` as of there, atomically. After a
    /// failure the store works as before, and the next checkpoint catches up.
    pub fn checkpoint(&self, cut: Cut, state: &[u8]) -> Result<(), StoreError> {
        self.checkpoints.write(&self.index, cut, state)
    }

    /// Whether the index and the bytes from `offset` to the end of the queue are in memory.
    pub fn is_recent(&self, topic: TopicId, queue: QueueId, offset: u64) -> bool {
        match self.index.find_in_memory((topic.0, queue.0), Seek::Offset(offset)) {
            Some(Some(held)) => self.tail.holds(&held.place(&held.view().rows_from(offset)[0])),
            Some(None) => true,
            None => false,
        }
    }

    /// Visits the stored messages among `offsets` whose tag passes `tags`, in order, from the
    /// index alone. A message without a tag has the empty one. No lock is held during a visit.
    pub fn scan(
        &self,
        topic: TopicId,
        queue: QueueId,
        mut offsets: Range<u64>,
        tags: Option<&dyn Fn(&str) -> bool>,
        visit: &mut dyn FnMut(Span<'_>) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let key = (topic.0, queue.0);
        while !offsets.is_empty()
            && let Some(held) = self.index.find(key, Seek::Offset(offsets.start), Need::Columns)?
        {
            let part = held.view();
            let shared = take_shared(&mut offsets, &part.offsets);
            if shared.is_empty() || part.scan(shared, tags, visit).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// How many messages a scan would visit.
    pub fn count(
        &self,
        topic: TopicId,
        queue: QueueId,
        mut offsets: Range<u64>,
        tags: &dyn Fn(&str) -> bool,
    ) -> Result<u64, StoreError> {
        let (key, mut count) = ((topic.0, queue.0), 0);
        while !offsets.is_empty()
            && let Some(held) = self.index.find(key, Seek::Offset(offsets.start), Need::Counts)?
        {
            let part = held.view();
            let shared = take_shared(&mut offsets, &part.offsets);
            if shared == part.offsets {
                count += part.count(tags);
                continue;
            }
            self.scan(topic, queue, shared, Some(tags), &mut |span| {
                count += span.offsets.end - span.offsets.start;
                ControlFlow::Continue(())
            })?;
        }
        Ok(count)
    }

    /// The whole runs that overlap `offsets`, which are sorted and disjoint, in order and each
    /// once. Stops after the run with which their bodies reach `max_bytes`.
    pub fn read(
        &self,
        topic: TopicId,
        queue: QueueId,
        offsets: &[Range<u64>],
        max_bytes: usize,
    ) -> Result<Vec<StoredRun>, StoreError> {
        self.despite_cleaning(|| self.read_once(topic, queue, offsets, max_bytes))
    }

    fn read_once(
        &self,
        topic: TopicId,
        queue: QueueId,
        offsets: &[Range<u64>],
        max_bytes: usize,
    ) -> Result<Vec<StoredRun>> {
        let (rows, places) = self.find_rows(topic, queue, offsets, max_bytes)?;
        let cached = self.tail.get(&places);
        let crcs = rows.iter().map(|row| row.crc);
        let older = &places[..places.len() - cached.len()];
        let loaded = match older {
            [] => Vec::new(),
            _ => self.reader.read_checked(older, crcs, self.tail.newest())?,
        };
        let runs = rows.iter().zip(loaded.into_iter().chain(cached)).map(|(row, bytes)| {
            let Row { offset, number, time_ms, count, crc, traits, .. } = *row;
            let run =
                Run { queue, offset, number: MessageNumber(number), count, traits, crc, bytes };
            StoredRun { run, time: Timestamp(time_ms) }
        });
        Ok(runs.collect())
    }

    fn find_rows(
        &self,
        topic: TopicId,
        queue: QueueId,
        ranges: &[Range<u64>],
        max_bytes: usize,
    ) -> Result<(Vec<Row>, Vec<Place>)> {
        let (mut rows, mut places, mut bytes) = (Vec::new(), Vec::new(), 0);
        let (mut next, mut current) = (0, None);
        for range in ranges {
            next = range.start.max(next);
            while next < range.end {
                let holds_next = |held: &HeldPart| held.view().offsets.contains(&next);
                let held = match current.take().filter(holds_next) {
                    Some(held) => held,
                    None => {
                        (self.index.find((topic.0, queue.0), Seek::Offset(next), Need::Rows)?)
                            .filter(holds_next)
                            .ok_or(StoreError::UnknownOffset { topic, queue, offset: next })?
                    }
                };
                for row in held.view().rows_from(next).iter().take_while(|it| it.offset < range.end)
                {
                    rows.push(*row);
                    places.push(held.place(row));
                    next = row.end();
                    bytes += row.body_bytes as usize;
                    if bytes >= max_bytes {
                        return Ok((rows, places));
                    }
                }
                current = Some(held);
            }
        }
        Ok((rows, places))
    }

    /// The first offset that was stored at or after `time`.
    pub fn offset_at(
        &self,
        topic: TopicId,
        queue: QueueId,
        time: Timestamp,
    ) -> Result<Option<u64>, StoreError> {
        let held = self.index.find((topic.0, queue.0), Seek::TimeMs(time.0), Need::Rows)?;
        Ok(held.map(|held| {
            let rows = held.view().rows;
            rows[rows.partition_point(|row| row.time_ms < time.0)].offset
        }))
    }

    /// When the first message from `offset` on was stored, from the index alone.
    pub fn time_of(
        &self,
        topic: TopicId,
        queue: QueueId,
        offset: u64,
    ) -> Result<Option<Timestamp>, StoreError> {
        let held = self.index.find((topic.0, queue.0), Seek::Offset(offset), Need::Rows)?;
        Ok(held.map(|held| Timestamp(held.view().rows_from(offset)[0].time_ms)))
    }

    /// The topic, queue and offset of the message with this number. Always reads the disk.
    pub fn locate(
        &self,
        number: MessageNumber,
    ) -> Result<Option<(TopicId, QueueId, u64)>, StoreError> {
        self.despite_cleaning(|| self.index.locate(number))
    }

    /// The first `limit` postings of a topic from `from` up to the key `until_key`, both included.
    pub fn postings(
        &self,
        topic: TopicId,
        from: Posting,
        until_key: u64,
        limit: usize,
    ) -> Result<Vec<Posting>, StoreError> {
        self.index.postings(topic, from, until_key, limit)
    }

    pub fn usage(&self) -> Usage {
        self.tail.usage()
    }
}

/// The offsets that `wanted` shares with a part. Leaves in `wanted` those after the part.
fn take_shared(wanted: &mut Range<u64>, part: &Range<u64>) -> Range<u64> {
    let shared = wanted.start.max(part.start)..wanted.end.min(part.end);
    wanted.start = part.end;
    shared
}
