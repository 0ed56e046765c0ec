//! Reading the log through mappings, without a copy.
//!
//! Bytes are loaded before they are handed out, so a failing disk is an error and not a signal.
//! A region that is read densely, by one reader or by many, is fetched in megabytes; any other
//! read fetches only its own pages. Mappings are let go after a fixed amount of reading, which
//! bounds their number, their page tables and the resident set.
//!
//! Drawing fresh memory for the page cache costs several times more than reading a fast device. So
//! a region that was read through is evicted a little later, and its memory serves the next one.
//! That happens once: a region that is wanted a second time stays cached.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::Place;
use super::segment::SegmentId;
use crate::StoreError;
use crate::disk::{Access, Mapping};
use crate::error::Result;
use crate::folder::Folder;

/// Ranges this close are loaded as one, as a request to the device costs more than the gap.
const GAP_BYTES_MAX: u64 = 16 << 10;
const REGION_BYTES: u64 = 2 << 20;
/// A region is dense once this much of it and of the one before was asked for.
const DENSE_BYTES: u64 = 512 << 10;
/// A region counts as read through once this much of it was asked for.
const FINISHED_BYTES: u64 = REGION_BYTES / 8 * 7;
const REGIONS_MAX: usize = 4096;
const MAPPED_BYTES_MAX: u64 = 64 << 20;
/// The kernel maps this much around any page that is loaded.
const MAPPED_BYTES_MIN: u64 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Reader {
    folder: Folder,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    mappings: HashMap<(SegmentId, Access), Arc<dyn Mapping>>,
    mapped_bytes: u64,
    /// How many bytes were asked for lately, by segment and region.
    demand: HashMap<(SegmentId, u64), u64>,
    /// The regions that were read through with the present mappings, and with those before.
    finished: [Vec<(SegmentId, u64)>; 2],
    /// The last region of each segment that was read through.
    frontiers: HashMap<SegmentId, u64>,
}

impl State {
    fn choose_access(&mut self, span: Place) -> Access {
        if self.demand.len().max(self.frontiers.len()) >= REGIONS_MAX {
            self.demand.clear();
            self.frontiers.clear();
        }
        let first = span.start / REGION_BYTES;
        let mut nearby =
            self.demand.get(&(span.segment, first.wrapping_sub(1))).map_or(0, |it| *it);
        for region in first..=span.end / REGION_BYTES {
            let start = span.start.max(region * REGION_BYTES);
            let end = span.end.min((region + 1) * REGION_BYTES);
            let demand = self.demand.entry((span.segment, region)).or_default();
            *demand += (end - start).max(GAP_BYTES_MAX);
            nearby += *demand;
            if *demand >= FINISHED_BYTES && self.frontiers.get(&span.segment) < Some(&region) {
                self.frontiers.insert(span.segment, region);
                self.finished[0].push((span.segment, region));
            }
        }
        if nearby >= DENSE_BYTES { Access::Sequential } else { Access::Sparse }
    }
}

impl Reader {
    pub fn new(folder: Folder) -> Reader {
        Reader { folder, state: Mutex::default() }
    }

    /// The bytes at each of `places`, which ascend. The caller checks them.
    pub fn read(&self, places: &[Place]) -> Result<Vec<Bytes>> {
        let near = |one: &Place, next: &Place| {
            one.segment == next.segment && (one.end..=one.end + GAP_BYTES_MAX).contains(&next.start)
        };
        // Everything is requested before anything is waited for, so the device works in parallel.
        let mut spans = Vec::new();
        for neighbours in places.chunk_by(near) {
            let span = Place { end: neighbours[neighbours.len() - 1].end, ..neighbours[0] };
            spans.push((self.begin(span)?, span, neighbours));
        }
        let mut found = Vec::with_capacity(places.len());
        for (mapping, span, neighbours) in spans {
            let bytes = mapping.load(span.range()).and_then(|()| mapping.view(span.range()));
            let bytes = bytes.map_err(|cause| {
                StoreError::io("read", self.folder.path(&span.segment.name()), cause)
            })?;
            found.extend(neighbours.iter().map(|place| {
                bytes.slice((place.start - span.start) as usize..(place.end - span.start) as usize)
            }));
        }
        Ok(found)
    }

    fn begin(&self, span: Place) -> Result<Arc<dyn Mapping>> {
        let mut state = self.state.lock();
        let (mut retired, mut finished) = Default::default();
        if state.mapped_bytes >= MAPPED_BYTES_MAX {
            state.mapped_bytes = 0;
            retired = std::mem::take(&mut state.mappings);
            finished = std::mem::take(&mut state.finished[1]);
            state.finished.swap(0, 1);
        }
        state.mapped_bytes += span.length().max(MAPPED_BYTES_MIN);
        let access = state.choose_access(span);
        let known = state.mappings.get(&(span.segment, access)).cloned();
        drop(state);
        drop(retired);
        for regions in finished.chunk_by(|one, next| *next == (one.0, one.1 + 1)) {
            let (segment, start) = (regions[0].0, regions[0].1 * REGION_BYTES);
            let file = self.folder.open(&segment.name())?;
            file.evict(start..start + regions.len() as u64 * REGION_BYTES);
        }

        let mapping = match known {
            Some(mapping) => mapping,
            None => {
                let file = self.folder.open(&span.segment.name())?;
                let mapping = file.run("map", |file| file.map(access))?;
                self.state.lock().mappings.insert((span.segment, access), mapping.clone());
                mapping
            }
        };
        if access == Access::Sparse {
            mapping.prefetch(span.range());
        }
        Ok(mapping)
    }
}
