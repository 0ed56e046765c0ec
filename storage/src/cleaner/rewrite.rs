//! Replaces consecutive segments by one that holds their live runs, or by none.
//!
//! | Step | A crash after it leaves |
//! |---|---|
//! | Write and sync the new segment and its index | Unlisted files, which the next start removes |
//! | Swap the listings in the manifest | The old files unlisted, likewise |
//! | Swap the index, and remove the old files | |
//!
//! A read that began before the swap either has its file open, or finds it gone and starts over.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytes::Bytes;

use super::keep::{Keep, PinCounts, is_live};
use crate::disk::BLOCK_BYTES;
use crate::error::Result;
use crate::folder::{Folder, INDEX, is_kind};
use crate::index::{Index, Sheet};
use crate::log::manifest::Listing;
use crate::log::segment::{FRAMES_START, Segment, SegmentId};
use crate::log::walk::Walk;
use crate::log::{Place, Tip, frame};
use crate::{Entry, Payload, Store, StoreError};

/// How much is read or written at once. A sync of the log may have to wait for as much.
const STEP_BYTES: u64 = 128 << 10;

/// Called between steps. It may sleep, and it may call the work off.
pub type Pace<'a> = &'a mut dyn FnMut() -> ControlFlow<()>;

/// A segment with its index files.
pub(super) type Source<'a> = (Listing, &'a [Sheet]);

/// False if it was called off, or if the segments must stay whole after all.
pub(super) fn replace(
    store: &Store,
    sources: &[Source<'_>],
    keep: &dyn Keep,
    pace: Pace<'_>,
) -> Result<bool> {
    let folder = store.index.folder();
    let generation = sources.iter().map(|(listing, _)| listing.id.generation + 1).max();
    let (sequence, salt) = (sources[0].0.id.sequence, folder.disk.random());
    let id = SegmentId { sequence, generation: generation.expect("there is a source"), salt };

    let _building = store.index.spare_files_of(id);
    let mut output = Output { store, id, sources, draft: None };
    let swapped = output.copy(keep, pace).and_then(|copied| match copied {
        ControlFlow::Continue(()) => swap(store, sources, output.finish()?),
        ControlFlow::Break(()) => Ok(false),
    });
    match swapped {
        Ok(true) => remove(folder, sources.iter().map(|(listing, _)| listing.id))?,
        // The manifest on the disk may list either.
        Err(_) if store.cleaning.halted.load(Relaxed) => {}
        // The first error is the one to report, and the next start removes what is left.
        _ => drop(remove(folder, [id])),
    }
    swapped
}

fn swap(store: &Store, sources: &[Source<'_>], new: Option<(Listing, Sheet)>) -> Result<bool> {
    let (first, last) = (sources[0].0, sources[sources.len() - 1].0);
    let sequences = first.id.sequence..=last.id.sequence;
    let _files = store.index.lock_files();
    let floor = store.cleaning.floor.lock();
    if last.end_index > *floor {
        return Ok(false);
    }
    let (listing, sheet) = new.unzip();
    let purged = store.index.tip_after(last.id.sequence);
    let listed = store.manifest.update(|manifest| manifest.swap(&sequences, listing, purged));
    listed.inspect_err(|error| {
        store.cleaning.halted.store(!matches!(error, StoreError::DiskFull { .. }), Relaxed);
    })?;

    let old_bytes: u64 = sources.iter().map(|(listing, _)| listing.length_bytes).sum();
    let new_bytes = listing.map_or(0, |listing| listing.length_bytes);
    let removed = sources.len() - usize::from(listing.is_some());
    store.tail.forget(last.id.sequence, old_bytes, new_bytes, removed);
    store.index.swap(&sequences, sheet);
    store.cleaning.swaps.fetch_add(1, SeqCst);
    store.reader.forget();

    let mut totals = store.cleaning.totals.lock();
    totals.freed_bytes += old_bytes.saturating_sub(new_bytes);
    totals.rewritten_bytes += new_bytes;
    totals.segments += sources.len() as u64;
    Ok(true)
}

/// Removes segments with their index files.
fn remove(folder: &Folder, ids: impl IntoIterator<Item = SegmentId>) -> Result<()> {
    let names = folder.list()?;
    ids.into_iter().try_for_each(|id| {
        let prefix = id.index_prefix();
        let mut own = names.iter().filter(|name| name.starts_with(&prefix) && is_kind(name, INDEX));
        own.try_for_each(|name| folder.remove(name))?;
        folder.remove(&id.name())
    })
}

struct Output<'a> {
    store: &'a Store,
    id: SegmentId,
    sources: &'a [Source<'a>],
    /// From the first live run on.
    draft: Option<Draft>,
}

struct Draft {
    segment: Segment,
    index: Index,
    before: Tip,
    written_bytes: u64,
    unwritten: Vec<u8>,
}

impl Output<'_> {
    fn copy(&mut self, keep: &dyn Keep, pace: Pace<'_>) -> Result<ControlFlow<()>> {
        let index = &self.store.index;
        for (listing, sheets) in self.sources {
            for sheet in *sheets {
                let stretches = stretches_to_read(index, sheet, keep)?;
                if stretches.is_empty() {
                    continue;
                }
                let segment = Segment::open(index.folder(), listing.id, listing.length_bytes)?;
                for stretch in stretches {
                    if pace().is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                    let mut walk = Walk::new(&segment, stretch);
                    while let Some((entry, _)) = walk.next_synced()? {
                        let Payload::Runs { topic, mut runs, .. } = entry.payload else { continue };
                        runs.retain(|run| is_live(keep, index.describe(), topic, run, entry.time));
                        if !runs.is_empty() {
                            let payload = Payload::Runs { topic, note: Bytes::new(), runs };
                            let draft = self.append(&Entry { payload, ..entry })?;
                            if draft.write_steps(pace)?.is_break() {
                                return Ok(ControlFlow::Break(()));
                            }
                        }
                    }
                }
            }
        }
        Ok(pace())
    }

    fn append(&mut self, entry: &Entry) -> Result<&mut Draft> {
        let draft = match &mut self.draft {
            Some(draft) => draft,
            none => {
                let (store, first_index) = (self.store, self.sources[0].0.first_index);
                let mut sheets = self.sources.iter().flat_map(|(_, sheets)| *sheets);
                let before = sheets.next().expect("the entry is in one").extent.before;
                let cluster = store.manifest.lock().chain().cluster;
                none.insert(Draft {
                    segment: Segment::create_cleaned(
                        store.index.folder(),
                        cluster,
                        self.id,
                        first_index,
                    )?,
                    index: store.index.scratch(before),
                    before,
                    written_bytes: FRAMES_START,
                    unwritten: Vec::new(),
                })
            }
        };
        let (at, length) = (draft.unwritten.len(), frame::frame_bytes(entry));
        let start = draft.written_bytes + at as u64;
        draft.unwritten.resize(at + length as usize, 0);
        frame::encode(entry, self.id.site(start), 0, &mut draft.unwritten[at..]);
        let place = Place { segment: self.id, start, end: start + length };
        draft.index.replay(&draft.segment, entry, place)?;
        Ok(draft)
    }

    /// Makes the new segment and its index durable, but for their names.
    fn finish(self) -> Result<Option<(Listing, Sheet)>> {
        let Some(mut draft) = self.draft else { return Ok(None) };
        let end = draft.written_bytes + draft.unwritten.len() as u64;
        draft.unwritten.resize(draft.unwritten.len().next_multiple_of(BLOCK_BYTES as usize), 0);
        draft.write(0..draft.unwritten.len())?;
        draft.segment.file.sync()?;
        let end_index = self.sources[self.sources.len() - 1].0.end_index;
        let listing = Listing::sealed(&draft.segment, end_index, end);
        Ok(Some((Listing { before: Some(draft.before), ..listing }, draft.index.into_sheet()?)))
    }
}

impl Draft {
    fn write_steps(&mut self, pace: Pace<'_>) -> Result<ControlFlow<()>> {
        let (step, steps) = (STEP_BYTES as usize, self.unwritten.len() / STEP_BYTES as usize);
        for nth in 0..steps {
            if pace().is_break() {
                return Ok(ControlFlow::Break(()));
            }
            self.write(nth * step..(nth + 1) * step)?;
        }
        self.unwritten.drain(..steps * step);
        Ok(ControlFlow::Continue(()))
    }

    /// Writes past the page cache, so that no sync has a heap of dirty pages to wait for.
    fn write(&mut self, unwritten: Range<usize>) -> Result<()> {
        let (file, length) = (&self.segment.file, unwritten.len());
        file.folder.check_lendable(&file.name, length as u64)?;
        let mut buffer = file.folder.buffers.take(length);
        let blocks = &mut buffer.as_mut()[..length];
        blocks.copy_from_slice(&self.unwritten[unwritten]);
        file.fill(length, |file| file.write_direct(self.written_bytes, blocks))?;
        self.written_bytes += length as u64;
        Ok(())
    }
}

/// The stretches of frames in which the index cannot rule out a live run.
fn stretches_to_read(index: &Index, sheet: &Sheet, keep: &dyn Keep) -> Result<Vec<Range<u64>>> {
    let mut pinned = PinCounts::new(index, sheet, keep);
    let mut stretches = index.frames_from(sheet, &mut |topic, queue| {
        let claim = keep.claim(topic, queue);
        Ok(if pinned.get(topic, claim.pins)? > 0 { 0 } else { claim.low })
    })?;
    stretches.dedup_by(|next, last| {
        let joins = last.end == next.start && last.end - last.start < STEP_BYTES;
        last.end = if joins { next.end } else { last.end };
        joins
    });
    Ok(stretches)
}
