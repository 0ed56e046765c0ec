//! Making appended entries durable.
//!
//! An entry is durable once its segment is synced and listed in the manifest, and every segment
//! before it is sealed there. Only then does the mark that later frames carry move past it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Place;
use super::manifest::{Listing, SharedManifest};
use super::segment::Segment;
use super::tail::Piece;
use super::writer::Shared;
use crate::error::Result;
use crate::{Entry, StoreError};

/// Synced bytes leave the page cache in steps of this size.
const EVICT_BYTES: u64 = 2 << 20;

/// One write to one segment.
#[derive(Debug)]
pub(super) struct Written {
    pub segment: Arc<Segment>,
    pub piece: Piece,
    pub end_index: u64,
}

/// Entries that have become durable, to be passed to [`Store::publish`](crate::Store::publish).
#[derive(Debug, Default)]
pub struct Flushed {
    pub(super) entries: Vec<Entry>,
    pub(super) places: Vec<Place>,
    pub(super) writes: Vec<Written>,
}

impl Flushed {
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn placed_entries(&self) -> impl Iterator<Item = (&Entry, Place)> {
        self.entries.iter().zip(self.places.iter().copied())
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.writes.iter().map(|written| &written.piece)
    }

    pub(super) fn extend(&mut self, entries: Vec<Entry>, places: Vec<Place>, writes: Vec<Written>) {
        if self.entries.is_empty() {
            *self = Flushed { entries, places, writes };
        } else {
            self.entries.extend(entries);
            self.places.extend(places);
            self.writes.extend(writes);
        }
    }
}

/// The syncing end of the log.
#[derive(Debug)]
pub struct Flusher {
    pub(super) shared: Arc<Shared>,
    manifest: Arc<SharedManifest>,
    /// The unsealed segment, and the listing that would seal it after its last synced entry.
    pub(super) unsealed: Option<(Arc<Segment>, Listing)>,
}

impl Flusher {
    pub(super) fn new(shared: Arc<Shared>, manifest: Arc<SharedManifest>) -> Flusher {
        Flusher { shared, manifest, unsealed: None }
    }

    /// Makes everything appended before this call durable, with one sync for all of it.
    pub fn flush(&mut self) -> Result<Flushed, StoreError> {
        self.or_stop(|flusher| {
            let flushed = std::mem::take(&mut *flusher.shared.unflushed.lock());
            for writes in flushed.writes.chunk_by(|one, next| one.segment.id == next.segment.id) {
                flusher.sync_through(&writes[writes.len() - 1])?;
            }
            Ok(flushed)
        })
    }

    /// Records that the last group is synced, so that damage to it cannot pass for a torn write.
    /// Does nothing if that is on record already, or if newer entries wait for a flush.
    pub fn mark_idle(&mut self) -> Result<(), StoreError> {
        self.or_stop(|Flusher { shared, .. }| {
            let written = shared.head.lock().write_marker(shared.synced.load(Ordering::Acquire))?;
            written.map_or(Ok(()), |segment| segment.file.sync())
        })
    }

    /// Records where the log ends and gives back the unused space. Drop the writer first.
    pub fn close(mut self) -> Result<(), StoreError> {
        self.flush()?;
        // Without a writer this is the last reference; with one, it could append past the seal.
        assert_eq!(Arc::strong_count(&self.shared), 1, "the writer is dropped before the close");
        self.seal(None)
    }

    pub(super) fn or_stop<T>(&mut self, work: impl FnOnce(&mut Flusher) -> Result<T>) -> Result<T> {
        self.shared.check()?;
        work(self).inspect_err(|error| self.shared.stop(error))
    }

    fn sync_through(&mut self, written: &Written) -> Result<()> {
        let Written { segment, piece, end_index } = written;
        segment.file.sync()?;
        if self.unsealed.as_ref().is_none_or(|(listed, _)| listed.id != segment.id) {
            self.seal(Some(Listing::unsealed(segment, *end_index)))?;
        }
        // The tail cache has these bytes, and reusing their pages is cheaper than drawing new ones.
        let before = self.unsealed.as_ref().map_or(0, |(_, sealed)| sealed.length_bytes);
        let [from, to] = [before, piece.place.end].map(|end| end - end % EVICT_BYTES);
        segment.file.evict(from..to);
        let sealed = Listing::sealed(segment, *end_index, piece.place.end);
        self.unsealed = Some((segment.clone(), sealed));
        self.shared.synced.store(*end_index, Ordering::Release);
        Ok(())
    }

    /// Seals the last segment and lists the next one, in one step.
    fn seal(&mut self, next: Option<Listing>) -> Result<()> {
        let last = self.unsealed.take();
        let listings = last.iter().map(|&(_, sealed)| sealed).chain(next);
        self.manifest.update(|manifest| listings.for_each(|listing| manifest.list(listing)))?;
        last.map_or(Ok(()), |(segment, sealed)| segment.trim(sealed.length_bytes))
    }
}
