//! Reading the log through mappings, without a copy.
//!
//! Bytes are loaded before they are handed out, so a failing disk is an error and not a signal.
//! A region that is read densely, by one reader or by many, is fetched in megabytes. Any other
//! read copies its own bytes, as mapping a few pages costs more than that. Mappings are let go after a fixed amount of reading, which
//! bounds their number, their page tables and the resident set.
//!
//! Drawing fresh memory for the page cache costs several times more than reading a fast device. So
//! a region that was read through is evicted a little later, and its memory serves the next one.
//! That happens once: a region that is wanted a second time stays cached.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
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
/// Only for this long, as its pages may be evicted and must then be loaded and checked again.
const CHECKED_TIME: Duration = Duration::from_millis(200);
const READ_THROUGH_MAX: usize = 1 << 16;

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
    mappings: HashMap<SegmentId, Arc<dyn Mapping>>,
    /// The large runs of mapped segments that have just passed their check, by segment and position.
    checked: HashMap<(SegmentId, u64), Bytes>,
    checked_since: Option<Instant>,
    present: Round,
    previous: Round,
    /// The regions that have been read through, up to a bound at which they are all forgotten.
    read_through: HashSet<Region>,
}

impl State {
    fn demand(&self, region: Region) -> u64 {
        [&self.present, &self.previous].iter().filter_map(|round| round.demand.get(&region)).sum()
    }

    fn is_dense_with(&mut self, span: Place) -> bool {
        let (segment, first) = (span.segment, span.start / REGION_BYTES);
        let mut nearby = self.demand((segment, first.wrapping_sub(1)));
        for number in first..span.end.div_ceil(REGION_BYTES) {
            let start = span.start.max(number * REGION_BYTES);
            let end = span.end.min((number + 1) * REGION_BYTES);
            let region = (segment, number);
            *self.present.demand.entry(region).or_default() += (end - start).max(GAP_BYTES_MAX);
            let demand = self.demand(region);
            nearby += demand;
            if demand >= FINISHED_BYTES {
                if self.read_through.len() >= READ_THROUGH_MAX {
                    self.read_through.clear();
                }
                if self.read_through.insert(region) {
                    self.present.finished.push(region);
                }
            }
        }
        nearby >= DENSE_BYTES
    }
}

impl Reader {
    pub fn new(folder: Folder) -> Reader {
        Reader { folder, state: Mutex::default() }
    }

    /// Lets go of every mapping, as one of a removed file keeps its space.
    pub fn forget(&self) {
        let mut state = self.state.lock();
        let retired = (std::mem::take(&mut state.mappings), std::mem::take(&mut state.checked));
        drop(state);
        drop(retired);
    }

    /// The bytes at each of `places`, which ascend, checked against their `crcs`.
    pub fn read_checked(
        &self,
        places: &[Place],
        crcs: impl Iterator<Item = u32>,
    ) -> Result<Vec<Bytes>> {
        let is_large = |place: &Place| place.end - place.start >= CHECKED_BYTES_MIN;
        let mut state = self.state.lock();
        if state.checked_since.is_none_or(|since| since.elapsed() >= CHECKED_TIME) {
            state.checked.clear();
            state.checked_since = Some(Instant::now());
        }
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
        let mut state = self.state.lock();
        checked.retain(|((segment, _), _)| state.mappings.contains_key(segment));
        state.checked.extend(checked);
        Ok(found)
    }

    fn read(&self, places: &[Place]) -> Result<Vec<Bytes>> {
        let mut found = Vec::with_capacity(places.len());
        for places in places.chunk_by(|one, next| one.segment == next.segment) {
            self.read_segment(places, &mut found)?;
        }
        Ok(found)
    }

    fn read_segment(&self, places: &[Place], found: &mut Vec<Bytes>) -> Result<()> {
        let name = places[0].segment.name();
        let near =
            |one: &Place, next: &Place| (one.end..=one.end + GAP_BYTES_MAX).contains(&next.start);
        let mut spans = Vec::new();
        for neighbours in places.chunk_by(near) {
            let span = Place { end: neighbours[neighbours.len() - 1].end, ..neighbours[0] };
            spans.push((self.begin(span)?, span, neighbours));
        }
        // Everything is requested before anything is waited for, so the device works in parallel.
        let mut sparse = spans.iter().filter(|(mapping, ..)| mapping.is_none()).peekable();
        let file = sparse.peek().map(|_| self.folder.open(&name)).transpose()?;
        sparse
            .zip(file.iter().cycle())
            .for_each(|((_, span, _), file)| file.prefetch(span.range()));

        for (mapping, span, neighbours) in spans {
            let bytes = if let Some(mapping) = mapping {
                let bytes = mapping.load(span.range()).and_then(|()| mapping.view(span.range()));
                bytes.map_err(|cause| StoreError::io("read", self.folder.path(&name), cause))?
            } else {
                let mut bytes = vec![0; (span.end - span.start) as usize];
                file.as_ref()
                    .expect("it is open for the sparse spans")
                    .read(span.start, &mut bytes)?;
                bytes.into()
            };
            found.extend(neighbours.iter().map(|place| {
                bytes.slice((place.start - span.start) as usize..(place.end - span.start) as usize)
            }));
        }
        Ok(())
    }

    /// Counts the demand for `span`, and returns its mapping if its region is read densely.
    fn begin(&self, span: Place) -> Result<Option<Arc<dyn Mapping>>> {
        let mut state = self.state.lock();
        let (mut retired, mut finished) = (Default::default(), Vec::new());
        if state.present.demand.len() >= MAPPED_REGIONS_MAX {
            retired = (std::mem::take(&mut state.mappings), std::mem::take(&mut state.checked));
            let ended = std::mem::take(&mut state.present);
            finished = std::mem::replace(&mut state.previous, ended).finished;
        }
        let dense = state.is_dense_with(span);
        let known = state.mappings.get(&span.segment).cloned();
        drop(state);
        drop(retired);
        finished.sort_unstable_by_key(|&(_, number): &Region| number);
        for regions in finished.chunk_by(|one, next| *next == (one.0, one.1 + 1)) {
            let (segment, start) = (regions[0].0, regions[0].1 * REGION_BYTES);
            // It is only a hint, and the cleaner may have removed the file.
            if let Ok(file) = self.folder.open(&segment.name()) {
                file.evict(start..start + regions.len() as u64 * REGION_BYTES);
            }
        }

        if !dense || known.is_some() {
            return Ok(known.filter(|_| dense));
        }
        let file = self.folder.open(&span.segment.name())?;
        let mapping = file.run("map", |file| file.map(Access::Sequential))?;
        self.state.lock().mappings.insert(span.segment, mapping.clone());
        Ok(Some(mapping))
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
                assert!(reader.state.lock().present.demand.len() <= MAPPED_REGIONS_MAX);
                reader.begin(*span).unwrap().is_some()
            };
            spans.filter(is_sequential).count()
        };
        assert_eq!(sequential_reads(1 << 20, 64 << 10), 0);
        assert_eq!(sequential_reads(64 << 10, 64 << 10), 8192 - 7);
        assert_eq!(sequential_reads(1 << 20, 64 << 10), 0);
        Ok(())
    }
}
