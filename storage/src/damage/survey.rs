//! Reads every frame of a segment that can still be read, and says what lies between them.
//!
//! A frame's header is bound to its segment and position, so the search for the next one after
//! damage never mistakes a message's body for it. A block that the device refuses counts as zeros.

use std::ops::Range;

use bytes::Bytes;

use crate::disk::BLOCK_BYTES;
use crate::error::Result;
use crate::folder::{File, Folder, INDEX, SEGMENT, is_kind};
use crate::index::Extent;
use crate::log::frame::{ALIGNMENT_BYTES, HEADER_BYTES, Header};
use crate::log::manifest::{Listing, Manifest};
use crate::log::segment::{FRAMES_START, Segment, SegmentId};
use crate::{Entry, StoreError};

const STEP_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(super) enum Seen {
    Entry(Entry),
    /// The entry in these bytes, without the runs whose bodies are damaged.
    Remnant(Entry, Range<u64>),
    /// Bytes that hold no frame.
    Void(Range<u64>),
}

#[derive(Debug)]
pub(super) struct Survey {
    pub file: File,
    id: SegmentId,
    position: u64,
    end: u64,
    window: Bytes,
    window_start: u64,
    /// How many entries the frames so far say were synced.
    pub highest_mark: u64,
}

impl Survey {
    /// Reads up to `end`, or without one to the end of the file. The header may be damaged.
    pub fn new(folder: &Folder, id: SegmentId, end: Option<u64>) -> Result<Survey> {
        let file = folder.open(&id.name())?;
        let end = file.length()?.min(end.unwrap_or(u64::MAX));
        let (position, window) = (FRAMES_START, Bytes::new());
        Ok(Survey { file, id, position, end, window, window_start: 0, highest_mark: 0 })
    }

    pub fn next(&mut self) -> Result<Option<Seen>> {
        while self.position < self.end {
            let start = self.position;
            let Some(header) = self.header_at(start) else {
                self.position = self.next_header(start);
                return Ok(Some(Seen::Void(start..self.position)));
            };
            if !header.is_understood() {
                let file = self.file.folder.path(&self.file.name);
                let version = header.payload_version.into();
                return Err(StoreError::UnknownVersion { file, version });
            }
            self.highest_mark = self.highest_mark.max(header.mark);
            self.position = start + header.frame_bytes();
            if header.is_marker() {
                continue;
            }
            let bytes = start..self.position;
            let frame = self.bytes(start..self.position.min(self.end + STEP_BYTES));
            return Ok(Some(match header.decode_remnant(&frame) {
                Some((entry, true)) => Seen::Entry(entry),
                Some((entry, false)) => Seen::Remnant(entry, bytes),
                None => Seen::Void(bytes),
            }));
        }
        Ok(None)
    }

    /// Whether no frame seems to have begun at `position`.
    pub fn is_blank(&mut self, position: u64) -> bool {
        self.bytes(position..position + HEADER_BYTES).iter().all(|&byte| byte == 0)
    }

    fn header_at(&mut self, position: u64) -> Option<Header> {
        Header::parse(&self.bytes(position..position + HEADER_BYTES), self.id.site(position))
    }

    fn next_header(&mut self, mut position: u64) -> u64 {
        while position < self.end {
            let bytes = self.bytes(position..position + STEP_BYTES + HEADER_BYTES);
            let starts = (0..STEP_BYTES).step_by(ALIGNMENT_BYTES as usize);
            let is_header = |&at: &u64| {
                bytes[at as usize] != 0
                    && Header::parse(&bytes[at as usize..], self.id.site(position + at)).is_some()
            };
            let within = self.end - position;
            if let Some(at) = starts.take_while(|&at| at < within).find(is_header) {
                return position + at;
            }
            position += STEP_BYTES;
        }
        self.end
    }

    /// Zeros stand for whatever cannot be read.
    pub fn bytes(&mut self, range: Range<u64>) -> Bytes {
        let window_end = self.window_start + self.window.len() as u64;
        if range.start < self.window_start || range.end > window_end {
            let from = range.start - range.start % BLOCK_BYTES;
            let to = range.end.max(self.end.min(from + STEP_BYTES)).next_multiple_of(BLOCK_BYTES);
            let mut buffer = self.file.folder.buffers.take((to - from) as usize);
            let blocks = &mut buffer.as_mut()[..(to - from) as usize];
            let stored = self.end.next_multiple_of(BLOCK_BYTES).clamp(from, to) - from;
            let (stored, beyond) = blocks.split_at_mut(stored as usize);
            beyond.fill(0);
            if self.file.run("read", |file| file.read_direct(from, stored)).is_err() {
                let starts = (from..).step_by(BLOCK_BYTES as usize);
                for (start, block) in starts.zip(stored.chunks_mut(BLOCK_BYTES as usize)) {
                    block.fill(0);
                    let length = self.end.saturating_sub(start).min(BLOCK_BYTES) as usize;
                    // The checksums decide what any of it is worth.
                    let _ = self.file.read(start, &mut block[..length]);
                }
            }
            self.window = Bytes::from_owner(buffer).slice(..(to - from) as usize);
            self.window_start = from;
        }
        let start = (range.start - self.window_start) as usize;
        self.window.slice(start..start + (range.end - range.start) as usize)
    }
}

/// A segment of the log, with the end of its frames if it is sealed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub id: SegmentId,
    pub end: Option<u64>,
    pub listing: Option<Listing>,
}

/// The listed segments, and then those that continue them, unless a replica may have cut those.
pub(super) fn listed_pieces(folder: &Folder, manifest: &Manifest) -> Result<Vec<Piece>> {
    let listed = manifest.segments.iter();
    let mut pieces: Vec<_> = listed
        .map(|it| Piece {
            id: it.id,
            end: it.sealed.then_some(it.length_bytes),
            listing: Some(*it),
        })
        .collect();
    let mut chain = manifest.chain();
    while manifest.seat.is_none()
        && let Some(Segment { id, .. }) = Segment::open_next(folder, chain)?
    {
        pieces.push(Piece { id, end: None, listing: None });
        chain.previous = id;
    }
    Ok(pieces)
}

/// The id and the cluster id of a segment whose header is sound and goes with its name.
pub(super) fn identify(folder: &Folder, name: &str) -> Option<(SegmentId, u128)> {
    Segment::identify(folder, name).ok().filter(|(id, _)| id.name() == name)
}

/// Every segment that can tell who it is, oldest first and in its latest generation, each with its
/// cluster id.
pub(super) fn found_pieces(folder: &Folder, names: &[String]) -> Vec<(Piece, u128)> {
    let segments = names.iter().filter(|name| is_kind(name, SEGMENT));
    let mut found: Vec<_> = segments.filter_map(|name| identify(folder, name)).collect();
    found.sort_by_key(|(id, _)| (id.sequence, std::cmp::Reverse(id.generation)));
    found.dedup_by_key(|(id, _)| id.sequence);
    found
        .into_iter()
        .map(|(id, cluster)| (Piece { id, end: None, listing: None }, cluster))
        .collect()
}

/// What the index files of a segment cover, by their names alone. `names` are in order.
pub(super) fn indexed_extents(names: &[String], segment: SegmentId) -> Vec<Extent> {
    let prefix = segment.index_prefix();
    let from = names.partition_point(|name| *name < prefix);
    let extent = |rest: &str| {
        let (start, end) = rest.strip_suffix(INDEX)?.split_once('-')?;
        Some(Extent {
            segment,
            start: start.parse().ok()?,
            end: end.parse().ok()?,
            ..Extent::default()
        })
    };
    names[from..].iter().map_while(|name| name.strip_prefix(&prefix)).filter_map(extent).collect()
}
