//! The entries that a replica has synced and not yet published, and how their end is cut off.
//!
//! A cut seals the log there and goes on in a new segment, so no byte ever gets a second value. It
//! takes effect with one change of the manifest: a replica's start follows no unlisted segment.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::manifest::Listing;
use super::segment::{FRAMES_START, Segment};
use super::{Flushed, Flusher, Place, Tip};
use crate::{Entry, LogIndex, Store, StoreError};

/// Where the log is to end. Pass it to [`Flusher::truncate`] before anything else is appended.
#[derive(Debug)]
#[must_use]
pub struct Truncation {
    store: Arc<Store>,
    first_cut: Place,
    tip: Tip,
}

impl Flushed {
    pub fn append(&mut self, later: Flushed) {
        self.extend(later.entries, later.places, later.writes);
    }

    /// Adds an entry that a start has found.
    pub(crate) fn push(&mut self, entry: Entry, place: Place) {
        self.entries.push(entry);
        self.places.push(place);
    }

    /// Takes the first `count` entries, to publish them.
    pub fn split_front(&mut self, count: usize) -> Flushed {
        if count == self.entries.len() {
            return std::mem::take(self);
        }
        let next = self.places[count];
        let begun = self.writes.partition_point(|written| written.piece.place.is_before(&next));
        Flushed {
            entries: self.entries.drain(..count).collect(),
            places: self.places.drain(..count).collect(),
            writes: self.writes.drain(..begun).collect(),
        }
    }

    /// Drops the entries from `first` on, if there are any. These must be all that are unpublished.
    pub fn cut(&mut self, store: &Arc<Store>, first: LogIndex) -> Option<Truncation> {
        let kept = self.entries.partition_point(|entry| entry.id.index < first);
        let first_cut = *self.places.get(kept)?;
        self.entries.truncate(kept);
        self.places.truncate(kept);
        // A buffer may hold frames from both sides of the cut.
        self.writes.clear();
        store.tail.clear();
        let tip = self.entries.iter().try_fold(store.index.tip(), |tip, entry| tip.after(entry));
        Some(Truncation { store: store.clone(), first_cut, tip: tip.expect("they were appended") })
    }
}

impl Flusher {
    /// Everything appended must have been flushed. Any failure stops the log.
    pub fn truncate(&mut self, cut: Truncation) -> Result<(), StoreError> {
        let Truncation { store, first_cut: Place { segment, start, .. }, tip } = cut;
        self.or_stop(|flusher| {
            let mut dropped = Vec::new();
            store.manifest.update(|manifest| {
                let at = manifest.segments.partition_point(|it| it.id.sequence < segment.sequence);
                dropped = manifest.segments.split_off(at);
                if start > FRAMES_START {
                    let (end_index, listing) = (tip.next_index, dropped.remove(0));
                    manifest.list(Listing {
                        end_index,
                        length_bytes: start,
                        sealed: true,
                        ..listing
                    });
                }
            })?;
            let (manifest, folder) = (store.manifest.lock().clone(), &flusher.shared.folder);
            flusher.unsealed = None;
            flusher.shared.head.lock().restart(manifest.chain(), tip);
            flusher.shared.synced.store(tip.next_index, Ordering::Release);
            store.tail.recount(&manifest);

            dropped.iter().try_for_each(|listing| folder.remove(&listing.id.name()))?;
            match start > FRAMES_START {
                true => Segment::open(folder, segment, start)?.trim(start),
                false => Ok(()),
            }
        })
    }
}
