//! Reads the frames of a segment in order, from the device and not from the page cache.
//!
//! After a failed sync the cache can hold bytes that the disk lacks, and recovery must not build
//! on those.

use std::ops::Range;

use bytes::Bytes;

use super::Place;
use super::frame::{ALIGNMENT_BYTES, HEADER_BYTES, Header};
use super::segment::Segment;
use crate::disk::BLOCK_BYTES;
use crate::error::Result;
use crate::{Entry, StoreError};

const STEP_BYTES_MIN: u64 = 64 << 10;
const STEP_BYTES_MAX: u64 = 4 << 20;

pub(crate) const BAD_FRAME: &str = "a record that was synced fails its checksum";

#[derive(Debug)]
pub(crate) struct Walk<'a> {
    segment: &'a Segment,
    /// The end of the last good frame.
    pub position: u64,
    limit: u64,
    window: Bytes,
    window_start: u64,
    step_bytes: u64,
}

/// What lies beyond the last good frame.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remains {
    pub highest_mark: u64,
    pub any_bytes: bool,
}

impl<'a> Walk<'a> {
    pub fn new(segment: &'a Segment, range: Range<u64>) -> Walk<'a> {
        Walk {
            segment,
            position: range.start,
            limit: range.end.min(segment.file_bytes),
            window: Bytes::new(),
            window_start: 0,
            step_bytes: STEP_BYTES_MIN,
        }
    }

    /// The next entry, or `None` at the limit or at a bad frame.
    pub fn next_entry(&mut self) -> Result<Option<(Entry, Place)>> {
        loop {
            let (start, id) = (self.position, self.segment.id);
            let Some(bytes) = self.fetch(start, HEADER_BYTES)? else { return Ok(None) };
            let Some(header) = Header::parse(&bytes, id.site(start)) else { return Ok(None) };
            if !header.is_understood() {
                let file = self.segment.file.folder.path(&id.name());
                let version = header.payload_version.into();
                return Err(StoreError::UnknownVersion { file, version });
            }
            let place = Place { segment: id, start, end: start + header.frame_bytes() };
            let Some(frame) = self.fetch(start, place.length())? else { return Ok(None) };
            if header.is_marker() {
                self.position = place.end;
                continue;
            }
            let Some(entry) = header.decode(&frame) else { return Ok(None) };
            self.position = place.end;
            return Ok(Some((entry, place)));
        }
    }

    /// The next entry of a range that is known to be synced, where a bad frame is damage.
    pub fn next_synced(&mut self) -> Result<Option<(Entry, Place)>> {
        match self.next_entry()? {
            None if self.position < self.limit => {
                Err(self.segment.file.damaged(self.position, BAD_FRAME))
            }
            next => Ok(next),
        }
    }

    /// Looks for frame headers at every position up to the limit, skipping space never written.
    pub fn survey(mut self, remains: &mut Remains) -> Result<()> {
        let mut position = self.position;
        while let Some(data) = self.segment.file.run("read", |file| file.next_data(position))? {
            position = position.max(data.start / ALIGNMENT_BYTES * ALIGNMENT_BYTES);
            while position < data.end {
                let Some(bytes) = self.fetch(position, HEADER_BYTES)? else { return Ok(()) };
                let starts = (bytes.len() - HEADER_BYTES as usize).min((data.end - position) as _);
                for at in (0..=starts).step_by(ALIGNMENT_BYTES as usize) {
                    if bytes[at..at + 8] != [0; 8] {
                        remains.any_bytes = true;
                        let header = Header::parse(&bytes[at..], self.segment.id.site(position));
                        let mark = header.map_or(0, |header| header.mark);
                        remains.highest_mark = remains.highest_mark.max(mark);
                    }
                    position += ALIGNMENT_BYTES;
                }
            }
        }
        Ok(())
    }

    /// At least `length` bytes from `start` on, or `None` if they would pass the limit.
    fn fetch(&mut self, start: u64, length: u64) -> Result<Option<Bytes>> {
        if start + length > self.limit {
            return Ok(None);
        }
        if start + length > self.window_start + self.window.len() as u64 {
            let from = start - start % BLOCK_BYTES;
            let to = (start + length.max(self.step_bytes)).min(self.limit);
            let size = (to.next_multiple_of(BLOCK_BYTES) - from) as usize;
            // The start of a frame that straddles two windows is copied, not read again.
            let kept = self.window.get((from - self.window_start) as usize..).unwrap_or_default();
            let mut buffer = self.segment.file.folder.buffers.take(size);
            let (old, new) = buffer.as_mut()[..size].split_at_mut(kept.len());
            old.copy_from_slice(kept);
            self.segment.file.run("read", |file| file.read_direct(from + old.len() as u64, new))?;
            self.window = Bytes::from_owner(buffer).slice(..size);
            self.window_start = from;
            self.step_bytes = STEP_BYTES_MAX.min(self.step_bytes * 2);
        }
        Ok(Some(self.window.slice((start - self.window_start) as usize..)))
    }
}
