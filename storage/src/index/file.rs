//! A chunk of index as an immutable file.
//!
//! The body holds the parts, then three sorted tables: a directory of the parts, the postings and
//! the landmarks. The footer names the exact stretch of log that the file describes, so a file
//! from anywhere else is not mistaken for it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::memory::MemoryChunk;
use super::pages::{PageWriter, Pages, Residency, with_table_bytes};
use super::part::{Need, Part, Row, Seek, Stretch, Tag};
use super::{Extent, Filed, Landmark, QueueKey};
use crate::error::Result;
use crate::folder::{File, Folder};
use crate::log::FILE_BYTES_END;
use crate::{FORMAT_VERSION, StoreError};

const MAGIC: [u8; 8] = *b"ApogeeIx";
const COPY_BYTES: usize = 256 << 10;

/// A line of the directory. The part's sections lie at `position`, in the order of their counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Line {
    pub topic: u32,
    pub queue: u32,
    pub start: u64,
    pub end: u64,
    last_time_ms: u64,
    position: u64,
    pub rows: u32,
    stretches: u32,
    key_values: u32,
    tag_values: u32,
    tags: u32,
    text_bytes: u32,
}

impl Line {
    fn queue(&self) -> QueueKey {
        (self.topic, self.queue)
    }

    fn range(&self, need: Need) -> Range<usize> {
        let rows = self.position.min(FILE_BYTES_END) as usize;
        let columns = rows + self.rows as usize * size_of::<Row>();
        let counts = columns
            + self.stretches as usize * size_of::<Stretch>()
            + self.key_values as usize * size_of::<u64>()
            + self.tag_values as usize * size_of::<u32>();
        let end = counts + self.tags as usize * size_of::<Tag>() + self.text_bytes as usize;
        match need {
            Need::Rows => rows..columns,
            Need::Columns => columns..end,
            Need::Counts => counts..end,
        }
    }
}

/// The checked sections of one part.
#[derive(Debug)]
pub(crate) struct FilePart {
    line: Line,
    need: Need,
    bytes: Bytes,
}

impl FilePart {
    pub(super) fn view(&self) -> Part<'_> {
        fn take<'a, T: FromBytes + Immutable + KnownLayout>(
            rest: &mut &'a [u8],
            count: u32,
        ) -> &'a [T] {
            if count == 0 {
                return &[];
            }
            let (taken, later) = <[T]>::ref_from_prefix_with_elems(rest, count as usize)
                .expect("sections are aligned and were measured from the same counts");
            *rest = later;
            taken
        }
        let (line, rest) = (&self.line, &mut &self.bytes[..]);
        let mut part = Part { offsets: line.start..line.end, ..Part::default() };
        if self.need == Need::Rows {
            part.rows = take(rest, line.rows);
            return part;
        }
        if self.need == Need::Columns {
            part.stretches = take(rest, line.stretches);
            part.key_column = take(rest, line.key_values);
            part.tag_column = take(rest, line.tag_values);
        }
        part.tags = take(rest, line.tags);
        part.text = rest;
        part
    }
}

/// Says what a file is. A file that begins its footer in any other way is rebuilt.
#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Identity {
    magic: [u8; 8],
    version: u32,
    salt: u64,
    start: u64,
    end: u64,
}

impl Identity {
    fn of(extent: &Extent) -> Identity {
        let Extent { segment, start, end, .. } = *extent;
        Identity { magic: MAGIC, version: FORMAT_VERSION, salt: segment.salt, start, end }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Footer {
    identity: Identity,
    /// Where the parts, the directory, the postings and the landmarks end.
    ends: [u64; 4],
    crc: u32,
}

impl Footer {
    fn checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..size_of::<Footer>() - 4])
    }
}

/// Sorted records of one size.
#[derive(Debug)]
pub(super) struct Table<T> {
    pages: Arc<Pages>,
    start: usize,
    count: usize,
    record: PhantomData<T>,
}

impl<T: FromBytes> Table<T> {
    fn new(pages: &Arc<Pages>, start: u64, end: u64) -> Table<T> {
        let count = (end - start) as usize / size_of::<T>();
        Table { pages: pages.clone(), start: start as usize, count, record: PhantomData }
    }

    pub fn get(&self, at: usize) -> Result<Option<T>> {
        if at >= self.count {
            return Ok(None);
        }
        let start = self.start + at * size_of::<T>();
        Ok(T::read_from_bytes(self.pages.get(start..start + size_of::<T>())?).ok())
    }

    /// How many records at the front satisfy `is_before`.
    pub fn partition_point(&self, is_before: impl Fn(&T) -> bool) -> Result<usize> {
        self.pages.lapse();
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            match self.get(middle)? {
                Some(record) if is_before(&record) => low = middle + 1,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    pub fn iter_from(&self, at: usize) -> impl Iterator<Item = Result<T>> {
        self.pages.lapse();
        (at..).map_while(|at| self.get(at).transpose())
    }
}

/// Merges sorted sources into one, reading each only as far as needed.
pub(super) fn merge_sorted<T: Ord>(
    mut sources: Vec<impl Iterator<Item = Result<T>>>,
    mut accept: impl FnMut(T) -> Result<bool>,
) -> Result<()> {
    let mut heads = BinaryHeap::with_capacity(sources.len());
    for (at, source) in sources.iter_mut().enumerate() {
        heads.extend(source.next().transpose()?.map(|record| Reverse((record, at))));
    }
    while let Some(Reverse((record, at))) = heads.pop() {
        if !accept(record)? {
            break;
        }
        heads.extend(sources[at].next().transpose()?.map(|record| Reverse((record, at))));
    }
    Ok(())
}

/// How a chunk stands to what a query seeks in one queue.
#[derive(Debug)]
pub(super) enum Found {
    NoSuchQueue,
    AllBefore,
    At(Line),
}

#[derive(Debug)]
pub(super) struct FileChunk {
    pub extent: Extent,
    pub file_bytes: u64,
    pages: Arc<Pages>,
    pub directory: Table<Line>,
    pub postings: Table<Filed>,
    pub landmarks: Table<Landmark>,
}

impl FileChunk {
    pub fn open(folder: &Folder, extent: Extent, residency: Arc<Residency>) -> Result<FileChunk> {
        FileChunk::of_file(&folder.open(&extent.name())?, extent, residency)
    }

    pub fn of_file(file: &File, extent: Extent, residency: Arc<Residency>) -> Result<FileChunk> {
        let file_bytes = file.length()?;
        let mut bytes = [0; size_of::<Footer>()];
        let Some(position) = file_bytes.checked_sub(bytes.len() as u64) else {
            return Err(file.damaged(file_bytes, "it ends too early"));
        };
        file.read(position, &mut bytes)?;
        let footer: Footer = zerocopy::transmute!(bytes);
        let ends = footer.ends;
        let is_sound = footer.crc == footer.checksum()
            && footer.identity == Identity::of(&extent)
            && ends.is_sorted()
            && ends.iter().all(|&end| end <= position && end.is_multiple_of(8))
            && with_table_bytes(ends[3]) == position;
        if !is_sound {
            return Err(file.damaged(position, "its footer is not that of this chunk"));
        }
        let pages = Pages::map(file, ends[3], residency)?;
        Ok(FileChunk {
            extent,
            file_bytes,
            directory: Table::new(&pages, ends[0], ends[1]),
            postings: Table::new(&pages, ends[1], ends[2]),
            landmarks: Table::new(&pages, ends[2], ends[3]),
            pages,
        })
    }

    /// Checks every page.
    pub fn check(&self) -> Result<()> {
        let end = self.landmarks.start + self.landmarks.count * size_of::<Landmark>();
        let mut starts = (0..end).step_by(COPY_BYTES);
        starts.try_for_each(|start| self.pages.get(start..end.min(start + COPY_BYTES)).map(drop))
    }

    /// The rows of every part that is not damaged.
    pub fn sound_parts(&self) -> impl Iterator<Item = (QueueKey, FilePart)> {
        let lines = self.directory.iter_from(0).flatten();
        lines.filter_map(|line| Some((line.queue(), self.part(line, Need::Rows).ok()?)))
    }

    pub fn find(&self, queue: QueueKey, seek: Seek) -> Result<Found> {
        let at = self.directory.partition_point(|line| {
            (line.queue(), seek.is_reached(line.end, line.last_time_ms)) < (queue, true)
        })?;
        let line_at = |at| Ok(self.directory.get(at)?.filter(|line| line.queue() == queue));
        let here: Result<_> = line_at(at);
        Ok(match here? {
            Some(line) => Found::At(line),
            None if line_at(at.wrapping_sub(1))?.is_some() => Found::AllBefore,
            None => Found::NoSuchQueue,
        })
    }

    pub fn part(&self, line: Line, need: Need) -> Result<FilePart> {
        let part = self.load(line, need)?;
        let view = part.view();
        let is_whole = match need {
            Need::Rows => view
                .rows
                .last()
                .is_some_and(|last| (last.end(), last.time_ms) == (line.end, line.last_time_ms)),
            Need::Columns => view.stretches.last().is_some_and(|last| last.end == line.end),
            Need::Counts => true,
        };
        if is_whole { Ok(part) } else { Err(self.incoherent(line.position)) }
    }

    /// The first rows of a part.
    pub fn first_rows(&self, line: Line, rows_max: u32) -> Result<FilePart> {
        self.load(Line { rows: line.rows.min(rows_max), ..line }, Need::Rows)
    }

    /// Checksums show that a part is as it was written. This shows that it is safe to follow.
    fn load(&self, line: Line, need: Need) -> Result<FilePart> {
        if line.start < line.end && line.rows > 0 && line.position.is_multiple_of(8) {
            let part = FilePart { line, need, bytes: self.pages.share(line.range(need))? };
            if part.view().is_coherent(self.extent.start..self.extent.end) {
                return Ok(part);
            }
        }
        Err(self.incoherent(line.position))
    }

    pub fn landmark(&self, at: usize) -> Result<Landmark> {
        let is_within = |it: &Landmark| (self.extent.start..self.extent.end).contains(&it.position);
        let landmark = self.landmarks.get(at)?.filter(is_within);
        landmark.ok_or_else(|| self.incoherent(self.landmarks.start as u64))
    }

    /// Where each landmark lies in the segment, ascending from the start of the extent.
    pub fn landmark_positions(&self) -> Result<Vec<u64>> {
        let positions = (0..self.landmarks.count).map(|at| Ok(self.landmark(at)?.position));
        let positions: Vec<u64> = positions.collect::<Result<_>>()?;
        match positions.first() == Some(&self.extent.start) && positions.is_sorted() {
            true => Ok(positions),
            false => Err(self.incoherent(self.landmarks.start as u64)),
        }
    }

    fn incoherent(&self, position: u64) -> StoreError {
        self.pages.damaged(position as usize, "it contradicts itself")
    }
}

fn finish(out: PageWriter<'_>, extent: &Extent, ends: [u64; 3]) -> Result<()> {
    let ends = [ends[0], ends[1], ends[2], out.position()];
    let mut footer = Footer { identity: Identity::of(extent), ends, crc: 0 };
    footer.crc = footer.checksum();
    out.finish(footer.as_bytes())
}

pub(super) fn write(file: &File, chunk: &MemoryChunk) -> Result<()> {
    let mut out = PageWriter::new(file);
    let mut queues: Vec<_> = chunk.queues.iter().collect();
    queues.sort_unstable_by_key(|(key, _)| **key);
    let mut directory = Vec::with_capacity(queues.len());
    for (&(topic, queue), held) in queues {
        for part in &held.parts {
            let Part { offsets, rows, stretches, key_column, tag_column, tags, text } = part.view();
            directory.push(Line {
                topic,
                queue,
                start: offsets.start,
                end: offsets.end,
                last_time_ms: part.last_row().time_ms,
                position: out.position(),
                rows: rows.len() as u32,
                stretches: stretches.len() as u32,
                key_values: key_column.len() as u32,
                tag_values: tag_column.len() as u32,
                tags: tags.len() as u32,
                text_bytes: text.len() as u32,
            });
            out.put(rows.as_bytes())?;
            out.put(stretches.as_bytes())?;
            out.put(key_column.as_bytes())?;
            out.put(tag_column.as_bytes())?;
            out.put(tags.as_bytes())?;
            out.put(text)?;
            out.put(&[0; 8][..out.position().wrapping_neg() as usize % 8])?;
        }
    }
    let parts_end = out.position();
    out.put(directory.as_bytes())?;
    let directory_end = out.position();
    chunk.postings.iter().try_for_each(|posting| out.put(posting.as_bytes()))?;
    let postings_end = out.position();
    out.put(chunk.landmarks.as_bytes())?;
    finish(out, &chunk.extent, [parts_end, directory_end, postings_end])
}

/// Writes one chunk for the `extent` that consecutive `chunks` cover, holding none of them.
pub(super) fn merge(file: &File, extent: &Extent, chunks: &[Arc<FileChunk>]) -> Result<()> {
    let mut out = PageWriter::new(file);
    let mut directories = Vec::new();
    for chunk in chunks {
        // Otherwise a page that has gone bad since its check would be given a new checksum.
        chunk.pages.forget_checks();
        let (shift, parts_end) = (out.position(), chunk.directory.start);
        for start in (0..parts_end).step_by(COPY_BYTES) {
            out.put(chunk.pages.get(start..parts_end.min(start + COPY_BYTES))?)?;
        }
        let moved =
            move |line: Line| Line { position: line.position.saturating_add(shift), ..line };
        directories.push(chunk.directory.iter_from(0).map(move |line| line.map(moved)));
    }
    let parts_end = out.position();
    merge_sorted(directories, |line| out.put(line.as_bytes()).map(|()| true))?;
    let directory_end = out.position();
    let postings = chunks.iter().map(|chunk| chunk.postings.iter_from(0)).collect();
    merge_sorted(postings, |posting| out.put(posting.as_bytes()).map(|()| true))?;
    let postings_end = out.position();
    for landmark in chunks.iter().flat_map(|chunk| chunk.landmarks.iter_from(0)) {
        out.put(landmark?.as_bytes())?;
    }
    finish(out, extent, [parts_end, directory_end, postings_end])
}
