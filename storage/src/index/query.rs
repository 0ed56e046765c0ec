//! Looking things up across all chunks.
//!
//! A query looks at the chunks in memory and notes the files in one moment, so it sees each entry
//! once even if a chunk becomes a file meanwhile.

use std::sync::Arc;

use super::file::{FileChunk, FilePart, Found, merge_sorted};
use super::memory::MemoryPart;
use super::part::{Need, Part, Row, Seek};
use super::{Chunks, Extent, Filed, Index, LANDMARK_GAP_BYTES, Landmark, QueueKey};
use crate::error::Result;
use crate::log::Place;
use crate::log::segment::{Segment, SegmentId};
use crate::log::walk::Walk;
use crate::{MessageNumber, Payload, Posting, QueueId, TopicId};

/// A part that stays readable without a lock.
#[derive(Debug)]
pub(crate) struct HeldPart {
    segment: SegmentId,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Memory(Arc<MemoryPart>),
    File(FilePart),
}

impl HeldPart {
    pub fn view(&self) -> Part<'_> {
        match &self.source {
            Source::Memory(part) => part.view(),
            Source::File(part) => part.view(),
        }
    }

    pub fn place(&self, row: &Row) -> Place {
        let (start, length) = (row.position, u64::from(row.body_bytes));
        Place { segment: self.segment, start, end: start + length }
    }
}

impl Chunks {
    /// The first part in memory that reaches `seek`, and whether no file can hold an earlier one.
    fn find(&self, queue: QueueKey, seek: Seek) -> (Option<HeldPart>, bool) {
        let mut is_final = self.files.is_empty();
        for chunk in self.retired.as_deref().into_iter().chain(self.unwritten()) {
            let Some(held) = chunk.queues.get(&queue) else { continue };
            let at = held.parts.partition_point(|part| {
                !seek.is_reached(part.last_row().end(), part.last_row().time_ms)
            });
            is_final |= at > 0;
            if let Some(part) = held.parts.get(at) {
                is_final |= matches!(seek, Seek::Offset(it) if part.view().offsets.start <= it);
                let source = Source::Memory(part.clone());
                return (Some(HeldPart { segment: chunk.extent.segment, source }), is_final);
            }
        }
        (None, is_final)
    }
}

/// A binary search that steps over the files in which the queue does not occur.
fn find_in_files(
    files: &[Arc<FileChunk>],
    queue: QueueKey,
    seek: Seek,
    need: Need,
) -> Result<Option<HeldPart>> {
    let (mut low, mut high, mut best) = (0, files.len(), None);
    'search: while low < high {
        let middle = low.midpoint(high);
        for (at, file) in files.iter().enumerate().take(high).skip(middle) {
            match file.find(queue, seek)? {
                Found::NoSuchQueue => {}
                Found::AllBefore => {
                    low = at + 1;
                    continue 'search;
                }
                Found::At(line) => {
                    best = Some((file, line));
                    break;
                }
            }
        }
        high = middle;
    }
    let Some((file, line)) = best else { return Ok(None) };
    Ok(Some(HeldPart {
        segment: file.extent.segment,
        source: Source::File(file.part(line, need)?),
    }))
}

impl Index {
    /// The first part of `queue` that reaches `seek`.
    pub fn find(&self, queue: QueueKey, seek: Seek, need: Need) -> Result<Option<HeldPart>> {
        self.mending(|| {
            let chunks = self.chunks.read();
            let (in_memory, is_final) = chunks.find(queue, seek);
            if is_final {
                return Ok(in_memory);
            }
            let files = chunks.files.clone();
            drop(chunks);
            Ok(find_in_files(&files, queue, seek, need)?.or(in_memory))
        })
    }

    /// The same, if memory alone has the answer.
    pub fn find_in_memory(&self, queue: QueueKey, seek: Seek) -> Option<Option<HeldPart>> {
        let (found, is_final) = self.chunks.read().find(queue, seek);
        is_final.then_some(found)
    }

    pub fn postings(
        &self,
        topic: TopicId,
        from: Posting,
        until_key: u64,
        limit: usize,
    ) -> Result<Vec<Posting>> {
        if from.key > until_key || limit == 0 {
            return Ok(Vec::new());
        }
        let (first, last) = Filed::bounds(topic, from, until_key);
        self.mending(|| {
            let chunks = self.chunks.read();
            let (files, frozen) = (chunks.files.clone(), chunks.frozen.clone());
            let open = chunks.open.iter().flat_map(|open| open.postings.range(first..=last));
            let open: Vec<Filed> = open.take(limit).copied().collect();
            drop(chunks);

            let mut sources: Vec<Box<dyn Iterator<Item = Result<Filed>>>> = Vec::new();
            sources.push(Box::new(open.into_iter().map(Ok)));
            for chunk in &frozen {
                sources.push(Box::new(chunk.postings.range(first..=last).copied().map(Ok)));
            }
            for file in files.iter() {
                let at = file.postings.partition_point(|posting| *posting < first)?;
                sources.push(Box::new(file.postings.iter_from(at)));
            }
            let mut found = Vec::new();
            merge_sorted(sources, |filed| {
                if filed > last {
                    return Ok(false);
                }
                let Filed { key, queue, offset, .. } = filed;
                found.push(Posting { key, queue: QueueId(queue), offset });
                Ok(found.len() < limit)
            })?;
            Ok(found)
        })
    }

    /// Finds a message by walking the frames after the last landmark that is not beyond it.
    pub fn locate(&self, number: MessageNumber) -> Result<Option<(TopicId, QueueId, u64)>> {
        let found = self.mending(|| self.landmark(|_, next_number| next_number <= number.0))?;
        let Some((extent, landmark)) = found else { return Ok(None) };
        let segment = Segment::open(&self.folder, extent.segment, extent.end)?;
        let mut walk = Walk::new(&segment, landmark.position..extent.end);
        while walk.position < landmark.position + LANDMARK_GAP_BYTES
            && let Some((entry, _)) = walk.next_synced()?
        {
            let Payload::Runs { topic, runs, .. } = entry.payload else { continue };
            if let Some(run) =
                runs.iter().find(|run| run.number.0 + u64::from(run.count) > number.0)
            {
                let within = number.0.checked_sub(run.number.0);
                return Ok(within.map(|within| (topic, run.queue, run.offset + within)));
            }
        }
        Ok(None)
    }

    /// A frame at or shortly before the published entry `index`, and the extent that it lies in.
    pub fn seek_entry(&self, index: u64) -> Result<Option<(Extent, u64)>> {
        let found = self.mending(|| self.landmark(|next_index, _| next_index <= index))?;
        Ok(found.map(|(extent, landmark)| (extent, landmark.position)))
    }

    /// The last landmark whose log index and message number are not beyond what is sought.
    fn landmark(&self, precede: impl Fn(u64, u64) -> bool) -> Result<Option<(Extent, Landmark)>> {
        let covers =
            |Extent { before, .. }: &Extent| precede(before.next_index, before.next_number);
        let is_before = |landmark: &Landmark| precede(landmark.index, landmark.number);
        let chunks = self.chunks.read();
        if precede(chunks.tip.next_index, chunks.tip.next_number) {
            return Ok(None);
        }
        if let Some(chunk) = chunks.unwritten().rfind(|chunk| covers(&chunk.extent)) {
            let at = chunk.landmarks.partition_point(is_before);
            return Ok(Some((chunk.extent, chunk.landmarks[at - 1])));
        }
        let Some(file) = chunks.files.iter().rfind(|file| covers(&file.extent)).cloned() else {
            return Ok(None);
        };
        drop(chunks);
        let at = file.landmarks.partition_point(is_before)?;
        Ok(Some((file.extent, file.landmark(at.wrapping_sub(1))?)))
    }
}
