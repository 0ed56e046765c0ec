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
/// One page that is loaded may map its whole region, so regions are what the bound counts.
const MAPPED_REGIONS_MAX: usize = 32;
/// A run this large is remembered as checked, since it may be read again for other messages.
const CHECKED_BYTES_MIN: u64 = 8 << 10;
const FRONTIERS_MAX: usize = 4096;

/// A segment, and a position in it divided by `REGION_BYTES`.
type Region = (SegmentId, u64);

#[derive(Debug)]
pub(crate) struct Reader {
    folder: Folder,
    state: Mutex<State>,
}

/// What was read with one set of mappings.
#[derive(Debug, Default)]
struct Round {
    /// How many bytes of each region were asked for.
    demand: HashMap<Region, u64>,
    /// The regions that were read through for the first time.
    finished: Vec<Region>,
}

#[derive(Debug, Default)]
struct State {
    mappings: HashMap<(SegmentId, Access), Arc<dyn Mapping>>,
    /// The large runs that have passed their check through `mappings`, by segment and position.
    checked: HashMap<(SegmentId, u64), Bytes>,
    present: Round,
    previous: Round,
    /// The last region of each segment that was read through.
    frontiers: HashMap<SegmentId, u64>,
}

impl State {
    fn demand(&self, region: Region) -> u64 {
        [&self.present, &self.previous].iter().filter_map(|round| round.demand.get(&region)).sum()
    }

    fn choose_access(&mut self, span: Place) -> Access {
        let (segment, first) = (span.segment, span.start / REGION_BYTES);
        let mut nearby = self.demand((segment, first.wrapping_sub(1)));
        for number in first..span.end.div_ceil(REGION_BYTES) {
            let start = span.start.max(number * REGION_BYTES);
            let end = span.end.min((number + 1) * REGION_BYTES);
            let region = (segment, number);
            *self.present.demand.entry(region).or_default() += (end - start).max(GAP_BYTES_MAX);
            let demand = self.demand(region);
            nearby += demand;
            if demand >= FINISHED_BYTES && self.frontiers.get(&segment) < Some(&number) {
                if self.frontiers.len() >= FRONTIERS_MAX {
                    self.frontiers.clear();
                }
                self.frontiers.insert(segment, number);
                self.present.finished.push(region);
            }
        }
        if nearby >= DENSE_BYTES { Access::Sequential } else { Access::Sparse }
    }
}

impl Reader {
    pub fn new(folder: Folder) -> Reader {
        Reader { folder, state: Mutex::default() }
    }

    /// The bytes at each of `places`, which ascend, checked against their `crcs`.
    pub fn read_checked(
        &self,
        places: &[Place],
        crcs: impl Iterator<Item = u32>,
    ) -> Result<Vec<Bytes>> {
        let is_large = |place: &Place| place.end - place.start >= CHECKED_BYTES_MIN;
        let state = self.state.lock();
        let recall = |place: &Place| {
            is_large(place).then(|| state.checked.get(&(place.segment, place.start)).cloned())?
        };
        let known: Vec<_> = places.iter().map(recall).collect();
        drop(state);

        let unknown = places.iter().zip(&known).filter(|(_, known)| known.is_none());
        let mut loaded =
            self.read(&unknown.map(|(&place, _)| place).collect::<Vec<_>>())?.into_iter();
        let (mut found, mut checked) = (Vec::with_capacity(places.len()), Vec::new());
        for ((place, crc), known) in places.iter().zip(crcs).zip(known) {
            let is_new = known.is_none();
            let bytes = known.or_else(|| loaded.next()).expect("each place was recalled or loaded");
            if is_new && crc32fast::hash(&bytes) != crc {
                let problem = "the messages stored there fail their checksum";
                return Err(self.folder.damaged(&place.segment.name(), place.start, problem));
            }
            if is_new && is_large(place) {
                checked.push(((place.segment, place.start), bytes.clone()));
            }
            found.push(bytes);
        }
        self.state.lock().checked.extend(checked);
        Ok(found)
    }

    fn read(&self, places: &[Place]) -> Result<Vec<Bytes>> {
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
        if state.present.demand.len() >= MAPPED_REGIONS_MAX {
            retired = (std::mem::take(&mut state.mappings), std::mem::take(&mut state.checked));
            let ended = std::mem::take(&mut state.present);
            finished = std::mem::replace(&mut state.previous, ended).finished;
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FaultyDisk;

    #[test]
    fn only_regions_that_are_dense_now_are_read_ahead() -> Result<()> {
        let (folder, segment) = (Folder::new(Arc::new(FaultyDisk::new())), SegmentId::default());
        folder.create(&segment.name())?;
        let reader = Reader::new(folder);
        let sequential_reads = |step: usize, length: u64| {
            let starts = (0..512 << 20).step_by(step);
            let spans = starts.map(|start| Place { segment, start, end: start + length });
            let is_sequential = |span: &Place| {
                let mapping = reader.begin(*span).unwrap();
                let state = reader.state.lock();
                assert!(state.present.demand.len() <= MAPPED_REGIONS_MAX);
                let sequential = state.mappings.get(&(segment, Access::Sequential));
                sequential.is_some_and(|sequential| Arc::ptr_eq(sequential, &mapping))
            };
            spans.filter(is_sequential).count()
        };
        assert_eq!(sequential_reads(1 << 20, 64 << 10), 0);
        assert_eq!(sequential_reads(64 << 10, 64 << 10), 8192 - 7);
        assert_eq!(sequential_reads(1 << 20, 64 << 10), 0);
        Ok(())
    }
}
