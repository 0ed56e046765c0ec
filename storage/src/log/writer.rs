//! Appending: each call encodes its entries into as few buffers as it can, and writes each once.
//!
//! Appending never syncs and takes no lock that is held during a sync. The buffers go on to serve
//! as the tail cache. Every segment keeps room for a marker after its last entry.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::Mutex;

use super::flusher::{Flushed, Flusher, Written};
use super::frame::{self, FRAME_BYTES_MAX, HEADER_BYTES};
use super::manifest::SharedManifest;
use super::segment::{Chain, FRAMES_START, Segment};
use super::tail::Piece;
use super::{Place, Tip};
use crate::disk::BLOCK_BYTES;
use crate::error::Result;
use crate::folder::Folder;
use crate::{Entry, FlushMode, Options, StoreError, buffer};

/// A write of this much is faster from a huge page. A store that makes none stays small.
const HUGE_FROM_BYTES: usize = 32 << 10;
/// A longer write is no faster, and buffers of few sizes are nearly always reused.
const WRITE_BYTES: u64 = (4 << 20) - BLOCK_BYTES;

/// The first write to an allocated block makes the next sync commit the file system's journal,
/// which doubles its time. Writing zeros ahead pays that once for many groups, but writes each
/// byte twice, so it is done only while groups average less than this.
const ZERO_BELOW_BYTES: u64 = 96 << 10;
const ZERO_BYTES_MIN: u64 = 256 << 10;
const ZERO_BYTES_MAX: u64 = 2 << 20;

/// With async flush, groups average this much only if they pile up. The page cache would then add a
/// copy and spare no wait, as the disk sets the pace anyway.
const DIRECT_FROM_BYTES: u64 = 512 << 10;

/// Continues a log whose segments are all sealed and whose entries are all synced.
pub(crate) fn start(
    folder: Folder,
    options: &Options,
    manifest: Arc<SharedManifest>,
    tip: Tip,
) -> (Writer, Flusher) {
    let head = Head {
        mode: options.flush,
        chain: manifest.lock().chain(),
        tip,
        marked: tip.next_index,
        active: None,
        average_bytes: 0,
        zeros: buffer::zeroed(ZERO_BYTES_MAX as usize),
    };
    let shared = Arc::new(Shared {
        folder,
        head: Mutex::new(head),
        unflushed: Mutex::default(),
        synced: AtomicU64::new(tip.next_index),
        failure: OnceLock::new(),
    });
    let writer = Writer { shared: shared.clone(), segment_bytes: options.segment_bytes };
    (writer, Flusher::new(shared, manifest))
}

/// What the writer and the flusher both use.
#[derive(Debug)]
pub(super) struct Shared {
    pub folder: Folder,
    pub head: Mutex<Head>,
    pub unflushed: Mutex<Flushed>,
    /// How many entries are durable.
    pub synced: AtomicU64,
    failure: OnceLock<StoreError>,
}

impl Shared {
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(first) => Err(StoreError::Stopped { first: Box::new(first.clone()) }),
            None => Ok(()),
        }
    }

    /// Stops the log for good: after a failed write or sync, what the disk holds is unknown.
    pub fn stop(&self, error: &StoreError) {
        self.failure.get_or_init(|| error.clone());
    }
}

/// The appending end of the log.
#[derive(Debug)]
pub struct Writer {
    shared: Arc<Shared>,
    segment_bytes: u64,
}

/// Consecutive entries that go into one write.
#[derive(Debug, Default)]
struct Batch {
    fresh: Option<Segment>,
    entries: usize,
    bytes: u64,
}

impl Writer {
    /// Writes entries after the last one. On return they survive a kill of the process, and after
    /// the next flush a power cut. Entries share writes, so pass everything that is waiting.
    ///
    /// An invalid entry, or a disk too full for the next segment, refuses the whole call and leaves
    /// the log as it was. Any other failure stops the log.
    pub fn append(&mut self, entries: Vec<Entry>) -> Result<(), StoreError> {
        let shared = &*self.shared;
        shared.check()?;
        let mut head = shared.head.lock();
        let tip = entries.iter().try_fold(head.tip, |tip, entry| {
            let fits = frame::frame_bytes(entry) <= FRAME_BYTES_MAX;
            let next = if fits { tip.after(entry) } else { Err("it is 4 GiB or larger") };
            next.map_err(|problem| StoreError::InvalidEntry { index: entry.id.index, problem })
        })?;
        let is_ending = shared.folder.space.is_ending(head.chain.previous.sequence);
        let planned = match self.plan(&head, &entries, is_ending) {
            Err(StoreError::DiskFull { .. }) if is_ending => self.plan(&head, &entries, false),
            planned => planned,
        };
        let batches = planned.inspect_err(|error| {
            if !matches!(error, StoreError::DiskFull { .. }) {
                shared.stop(error);
            }
        })?;

        let mark = shared.synced.load(Ordering::Acquire);
        let mut places = Vec::with_capacity(entries.len());
        let mut writes = Vec::with_capacity(batches.len());
        for batch in batches {
            if let Some(segment) = batch.fresh {
                head.roll(segment);
            }
            let entries = &entries[places.len()..][..batch.entries];
            let written = head.write(batch.bytes, |whole, mut frames| {
                let (segment, mut start) = (whole.segment, whole.start);
                for entry in entries {
                    let length = frame::frame_bytes(entry);
                    let out = frames.split_off_mut(..length as usize).expect("frames were counted");
                    frame::encode(entry, segment.site(start), mark, out);
                    places.push(Place { segment, start, end: start + length });
                    start += length;
                }
            });
            let (segment, piece) = written.inspect_err(|error| shared.stop(error))?;
            let end_index = head.tip.next_index + places.len() as u64;
            writes.push(Written { segment, piece, end_index });
        }
        head.tip = tip;
        shared.unflushed.lock().extend(entries, places, writes);
        Ok(())
    }

    /// Divides entries among segments and creates those, before anything is written.
    fn plan(&self, head: &Head, entries: &[Entry], is_ending: bool) -> Result<Vec<Batch>> {
        let folder = &self.shared.folder;
        let mut batches = Vec::<Batch>::new();
        let mut chain = head.chain;
        let active = head.active.as_ref().filter(|_| !is_ending);
        let mut room = active.map_or(0, |it| it.segment.file_bytes - it.end);
        for entry in entries {
            let (index, bytes) = (entry.id.index.0, frame::frame_bytes(entry));
            if bytes + HEADER_BYTES > room {
                let segment = Segment::create(folder, chain, index, bytes, self.segment_bytes)
                    .inspect_err(|_| {
                        // What cannot be removed now holds no entry, and the next start removes it.
                        for unused in batches.iter().filter_map(|batch| batch.fresh.as_ref()) {
                            let _ = folder.remove(&unused.file.name);
                        }
                    })?;
                (chain.previous, room) = (segment.id, segment.file_bytes - FRAMES_START);
                batches.push(Batch { fresh: Some(segment), ..Batch::default() });
            } else if batches.last().is_none_or(|last| last.bytes + bytes > WRITE_BYTES) {
                batches.push(Batch::default());
            }
            let batch = batches.last_mut().expect("a batch was just made sure of");
            batch.entries += 1;
            batch.bytes += bytes;
            room -= bytes;
        }
        Ok(batches)
    }
}

/// The end of what is written.
#[derive(Debug)]
pub(super) struct Head {
    mode: FlushMode,
    chain: Chain,
    tip: Tip,
    /// How many entries the last marker, or else the manifest, covers.
    marked: u64,
    active: Option<Active>,
    /// A moving average of the size of a write.
    average_bytes: u64,
    zeros: MmapMut,
}

#[derive(Debug)]
struct Active {
    segment: Arc<Segment>,
    end: u64,
    /// The bytes of the last, partial block, which a direct write has to repeat.
    partial_block: Vec<u8>,
    zeroed_end: u64,
}

impl Head {
    fn roll(&mut self, segment: Segment) {
        self.chain.previous = segment.id;
        let (segment, partial_block) = (Arc::new(segment), Vec::new());
        self.active = Some(Active { segment, end: FRAMES_START, partial_block, zeroed_end: 0 });
    }

    /// Goes on from `tip` in a new segment, as after a start.
    pub fn restart(&mut self, chain: Chain, tip: Tip) {
        (self.chain, self.tip, self.marked, self.active) = (chain, tip, tip.next_index, None);
    }

    /// Writes a marker if all `synced` entries lack one and no later entry exists.
    pub fn write_marker(&mut self, synced: u64) -> Result<Option<Arc<Segment>>> {
        if self.marked == synced || self.tip.next_index != synced {
            return Ok(None);
        }
        let (segment, _) = self.write(HEADER_BYTES, |place, out| {
            frame::encode_marker(place.segment.site(place.start), synced, out);
        })?;
        self.marked = synced;
        Ok(Some(segment))
    }

    /// Appends the `length` bytes of frames that `encode` produces.
    fn write(
        &mut self,
        length: u64,
        encode: impl FnOnce(Place, &mut [u8]),
    ) -> Result<(Arc<Segment>, Piece)> {
        let active = self.active.as_mut().expect("a segment is created before it is written to");
        let Segment { id, file, file_bytes, .. } = &*active.segment;
        let place = Place { segment: *id, start: active.end, end: active.end + length };
        let frames = active.partial_block.len()..active.partial_block.len() + length as usize;
        let blocks_bytes = frames.end.next_multiple_of(BLOCK_BYTES as usize);
        let least_bytes = if blocks_bytes < HUGE_FROM_BYTES { 0 } else { buffer::HUGE_PAGE_BYTES };
        let mut buffer = file.folder.buffers.take(blocks_bytes.max(least_bytes));
        let buffer_bytes = buffer.as_ref().len();
        let blocks = &mut buffer.as_mut()[..blocks_bytes];
        encode(place, &mut blocks[frames.clone()]);

        blocks[..frames.start].copy_from_slice(&active.partial_block);
        let start = place.start - frames.start as u64;
        self.average_bytes = (self.average_bytes * 7 + length) / 8;
        if self.mode == FlushMode::Async && self.average_bytes < DIRECT_FROM_BYTES {
            let frames = &blocks[frames.clone()];
            file.fill(frames.len(), |file| file.write_mapped(place.start, frames))?;
        } else {
            blocks[frames.end..].fill(0);
            file.fill(blocks.len(), |file| file.write_direct(start, blocks))?;
            let end = start + blocks.len() as u64;
            if self.average_bytes < ZERO_BELOW_BYTES && end > active.zeroed_end {
                let ahead = (self.average_bytes * 256).clamp(ZERO_BYTES_MIN, ZERO_BYTES_MAX);
                let ahead = ahead.min(file_bytes / 8).next_multiple_of(BLOCK_BYTES);
                let zeros = &self.zeros[..ahead.min(file_bytes - end) as usize];
                file.fill(zeros.len(), |file| file.write_direct(end, zeros))?;
                active.zeroed_end = end + zeros.len() as u64;
            }
        }
        let partial = frames.end - frames.end % BLOCK_BYTES as usize..frames.end;
        blocks[partial].clone_into(&mut active.partial_block);
        active.end = place.end;
        file.folder.space.appended(length, file_bytes - place.end);

        // A small piece is copied out, so that it does not hold a whole buffer.
        let (heap_bytes, bytes) = if frames.len() < buffer_bytes / 2 {
            (frames.len(), Bytes::copy_from_slice(&blocks[frames]))
        } else {
            (buffer_bytes, Bytes::from_owner(buffer).slice(frames))
        };
        Ok((active.segment.clone(), Piece { place, bytes, heap_bytes }))
    }
}
