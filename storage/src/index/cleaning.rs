//! What the cleaner asks of the index, and how the index follows it.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::file::FileChunk;
use super::part::Need;
use super::{Extent, Filed, Index};
use crate::error::Result;
use crate::folder::Folder;
use crate::log::Tip;
use crate::log::frame::RUN_OVERHEAD_BYTES;
use crate::log::segment::SegmentId;
use crate::{Describe, Posting, QueueId, Timestamp, TopicId};

/// A file with more rows than this is weighed by the first page of each part's.
const WEIGHED_BYTES_MAX: u64 = 4 << 20;
const WEIGHED_ROWS: u32 = 64;

/// An index file. It stays readable whatever replaces it.
#[derive(Debug)]
pub(crate) struct Sheet {
    pub extent: Extent,
    /// Those of its messages lie among these.
    pub numbers: Range<u64>,
    file: Arc<FileChunk>,
}

/// Consecutive runs of one queue, and about how much log they would take by themselves.
#[derive(Debug)]
pub(crate) struct WeighedPart {
    pub topic: TopicId,
    pub queue: QueueId,
    pub offsets: Range<u64>,
    pub runs: u64,
    pub bytes: u64,
}

/// While this lives, the index files of an unlisted segment are not taken for leftovers.
pub(crate) struct Spared<'a>(&'a Index);

impl Drop for Spared<'_> {
    fn drop(&mut self) {
        *self.0.spared.lock() = None;
    }
}

impl Index {
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    pub fn describe(&self) -> Describe {
        self.describe
    }

    pub fn file_bytes(&self) -> u64 {
        self.files().iter().map(|file| file.file_bytes).sum()
    }

    pub fn sheets(&self) -> Vec<Sheet> {
        let chunks = self.chunks.read();
        let after = chunks.unwritten().next().map_or(chunks.tip, |chunk| chunk.extent.before);
        let files = chunks.files.clone();
        drop(chunks);
        let afters = files.iter().skip(1).map(|file| file.extent.before).chain([after]);
        let sheet = |(file, after): (&Arc<FileChunk>, Tip)| Sheet {
            extent: file.extent,
            numbers: file.extent.before.next_number..after.next_number,
            file: file.clone(),
        };
        files.iter().zip(afters).map(sheet).collect()
    }

    /// When the segment ended with which the oldest ones reach `bytes`, if that is not the last.
    pub fn time_after(&self, bytes: u64) -> Option<Timestamp> {
        let (files, mut passed) = (self.files(), 0);
        let (_, next) = files.iter().zip(files.iter().skip(1)).find(|(file, next)| {
            passed += file.extent.end - file.extent.start;
            passed >= bytes && file.extent.segment != next.extent.segment
        })?;
        Some(Timestamp(next.extent.before.time_ms))
    }

    /// The tip before the first entry that lies in a later segment.
    pub fn tip_after(&self, sequence: u64) -> Tip {
        let chunks = self.chunks.read();
        let unwritten = chunks.unwritten().map(|chunk| chunk.extent);
        let mut extents = chunks.files.iter().map(|file| file.extent).chain(unwritten);
        extents.find(|it| it.segment.sequence > sequence).map_or(chunks.tip, |it| it.before)
    }

    pub fn weigh_parts(&self, sheet: &Sheet, visit: &mut dyn FnMut(WeighedPart)) -> Result<()> {
        let file = &sheet.file;
        let rows_max = if file.file_bytes > WEIGHED_BYTES_MAX { WEIGHED_ROWS } else { u32::MAX };
        self.noting_damage(|| {
            for line in file.directory.iter_from(0) {
                let line = line?;
                let part = file.first_rows(line, rows_max)?;
                let (rows, runs) = (part.view().rows, u64::from(line.rows));
                let bytes: u64 = rows.iter().map(|row| u64::from(row.body_bytes)).sum();
                visit(WeighedPart {
                    topic: TopicId(line.topic),
                    queue: QueueId(line.queue),
                    offsets: line.start..line.end,
                    runs,
                    bytes: bytes * runs / rows.len() as u64 + runs * RUN_OVERHEAD_BYTES,
                });
            }
            Ok(())
        })
    }

    pub fn count_filed(
        &self,
        sheet: &Sheet,
        topic: TopicId,
        from: Posting,
        until_key: u64,
    ) -> Result<u64> {
        let (first, last) = Filed::bounds(topic, from, until_key);
        let postings = &sheet.file.postings;
        self.noting_damage(|| {
            let end = postings.partition_point(|posting| *posting <= last)?;
            Ok(end.saturating_sub(postings.partition_point(|posting| *posting < first)?) as u64)
        })
    }

    /// The stretches between landmarks that hold a run with a message from its queue's `low` on.
    pub fn frames_from(
        &self,
        sheet: &Sheet,
        low: &mut dyn FnMut(TopicId, QueueId) -> Result<u64>,
    ) -> Result<Vec<Range<u64>>> {
        let file = &sheet.file;
        self.noting_damage(|| {
            let mut starts = file.landmark_positions()?;
            starts.push(sheet.extent.end);
            let mut is_wanted = vec![false; starts.len()];
            for line in file.directory.iter_from(0) {
                let line = line?;
                let low = low(TopicId(line.topic), QueueId(line.queue))?;
                if line.end > low {
                    for row in file.part(line, Need::Rows)?.view().rows_from(low) {
                        is_wanted[starts.partition_point(|&start| start < row.position) - 1] = true;
                    }
                }
            }
            let wanted = starts.windows(2).zip(is_wanted).filter(|&(_, is_wanted)| is_wanted);
            Ok(wanted.map(|(ends, _)| ends[0]..ends[1]).collect())
        })
    }

    /// Runs a query of one [`Sheet`]. If that is damaged the query fails, and the next sheet is sound.
    fn noting_damage<T>(&self, query: impl FnOnce() -> Result<T>) -> Result<T> {
        query().or_else(|error| self.mending(|| Err(error.clone())))
    }

    pub fn spare_files_of(&self, segment: SegmentId) -> Spared<'_> {
        *self.spared.lock() = Some(segment.index_prefix());
        Spared(self)
    }

    /// Says which index files are in use or being made. Hold [`Self::lock_files`] meanwhile.
    pub fn names_in_use(&self) -> impl Fn(&str) -> bool + use<> {
        let names: foldhash::HashSet<_> = self.files().iter().map(|it| it.extent.name()).collect();
        let spared = self.spared.lock().clone();
        move |name| names.contains(name) || spared.as_ref().is_some_and(|it| name.starts_with(it))
    }

    /// The one file of a [`Self::scratch`] index that has entries.
    pub fn into_sheet(self) -> Result<Sheet> {
        let file = self.gather()?.expect("it has entries");
        let numbers = file.extent.before.next_number..self.tip().next_number;
        Ok(Sheet { extent: file.extent, numbers, file })
    }

    /// Replaces the files of some segments. Hold [`Self::lock_files`] meanwhile.
    pub fn swap(&self, sequences: &RangeInclusive<u64>, with: Option<Sheet>) {
        // Holding what is replaced makes its unmapping happen outside the lock.
        let old = self.files();
        let start = old.partition_point(|it| it.extent.segment.sequence < *sequences.start());
        let end = old.partition_point(|it| it.extent.segment.sequence <= *sequences.end());
        let mut files = old.to_vec();
        files.splice(start..end, with.map(|sheet| sheet.file));
        let mut chunks = self.chunks.write();
        chunks.files = Arc::new(files);
        let retired = chunks.retired.take_if(|it| it.extent.segment.sequence <= *sequences.end());
        drop(chunks);
        drop(retired);
    }
}
