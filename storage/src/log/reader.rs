//! Reading the log from the disk.
//!
//! A region that is read densely, by one reader or by many, is fetched whole: the first time into a
//! window, and after that into the page cache, through a mapping. Any other read copies its own
//! bytes, as mapping a few pages costs more than that.
//!
//! Mapped bytes are loaded before they are handed out, so a failing disk is an error and not a
//! signal. Mappings are let go after a fixed amount of reading, which bounds their number, their
//! page tables and the resident set.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::Place;
use super::segment::SegmentId;
use super::windows::{REGION_BYTES, Region, Windows};
use crate::StoreError;
use crate::disk::{Access, Mapping};
use crate::error::Result;
use crate::folder::Folder;

/// Ranges this close are loaded as one, as a request to the device costs more than the gap.
const GAP_BYTES_MAX: u64 = 16 << 10;
/// A region is dense once this much of it and of the one before was asked for.
const DENSE_BYTES: u64 = 512 << 10;
/// One page that is loaded may map its whole region, so regions are what the bound counts.
const MAPPED_REGIONS_MAX: usize = 32;
/// A run this large is remembered as checked, since it may be read again for other messages.
const CHECKED_BYTES_MIN: u64 = 8 << 10;
/// Only for this long, as its pages may be evicted and must then be loaded and checked again.
const CHECKED_TIME: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Reader {
    folder: Folder,
    state: Mutex<State>,
}

/// How many bytes of each region were asked for, with one set of mappings.
type Round = HashMap<Region, u64>;

#[derive(Debug, Default)]
struct State {
    mappings: HashMap<SegmentId, Arc<dyn Mapping>>,
    /// The large runs in mappings and windows that have just passed their check, by segment and position.
    checked: HashMap<(SegmentId, u64), Bytes>,
    checked_since: Option<Instant>,
    present: Round,
    previous: Round,
    windows: Windows,
}

impl State {
    fn demand(&self, region: Region) -> u64 {
        [&self.present, &self.previous].iter().filter_map(|round| round.get(&region)).sum()
    }

    fn is_dense_with(&mut self, span: Place) -> bool {
        let (segment, first) = (span.segment, span.start / REGION_BYTES);
        let mut nearby = self.demand((segment, first.wrapping_sub(1)));
        for number in regions(span) {
            let start = span.start.max(number * REGION_BYTES);
            let end = span.end.min((number + 1) * REGION_BYTES);
            let region = (segment, number);
            *self.present.entry(region).or_default() += (end - start).max(GAP_BYTES_MAX);
            nearby += self.demand(region);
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

    /// The bytes at each of `places`, which ascend, checked against their `crcs`. The log is
    /// published up to the end of `newest`, which was looked up after them.
    pub fn read_checked(
        &self,
        places: &[Place],
        crcs: impl Iterator<Item = u32>,
        newest: Option<Place>,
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
            self.read(&unknown.map(|(&place, _)| place).collect::<Vec<_>>(), newest)?.into_iter();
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
        checked.retain(|&((segment, start), _)| {
            state.mappings.contains_key(&segment)
                || state.windows.is_open((segment, start / REGION_BYTES))
        });
        state.checked.extend(checked);
        Ok(found)
    }

    fn read(&self, places: &[Place], newest: Option<Place>) -> Result<Vec<Bytes>> {
        let mut found = Vec::with_capacity(places.len());
        for places in places.chunk_by(|one, next| one.segment == next.segment) {
            self.read_segment(places, newest, &mut found)?;
        }
        Ok(found)
    }

    fn read_segment(
        &self,
        places: &[Place],
        newest: Option<Place>,
        found: &mut Vec<Bytes>,
    ) -> Result<()> {
        let near =
            |one: &Place, next: &Place| (one.end..=one.end + GAP_BYTES_MAX).contains(&next.start);
        let spans =
            places.chunk_by(near).map(|neighbours| (self.begin(span(neighbours)), neighbours));
        let spans: Vec<_> = spans.collect();
        // Everything is requested before anything is waited for, so the device works in parallel.
        let mut sparse = spans.iter().filter(|(is_dense, _)| !is_dense).peekable();
        let file =
            sparse.peek().map(|_| self.folder.open(&places[0].segment.name())).transpose()?;
        sparse
            .zip(file.iter().cycle())
            .for_each(|((_, neighbours), file)| file.prefetch(span(neighbours).range()));

        let mut cut = |bytes: Bytes, places: &[Place]| {
            let at = |position| (position - places[0].start) as usize;
            found.extend(places.iter().map(|place| bytes.slice(at(place.start)..at(place.end))));
        };
        for (is_dense, neighbours) in spans {
            if let Some(file) = file.as_ref().filter(|_| !is_dense) {
                let Place { start, end, .. } = span(neighbours);
                let mut bytes = vec![0; (end - start) as usize];
                file.read(start, &mut bytes)?;
                cut(bytes.into(), neighbours);
                continue;
            }
            for places in neighbours.chunk_by(|one, next| regions(*one) == regions(*next)) {
                let windowed = self.read_windows(span(places), newest);
                cut(windowed.map_or_else(|| self.read_mapped(span(places)), Ok)?, places);
            }
        }
        Ok(())
    }

    /// Counts the demand for `span`, and says whether its region is read densely.
    fn begin(&self, span: Place) -> bool {
        let mut state = self.state.lock();
        let mut retired = Default::default();
        if state.present.len() >= MAPPED_REGIONS_MAX {
            retired = (std::mem::take(&mut state.mappings), std::mem::take(&mut state.checked));
            state.previous = std::mem::take(&mut state.present);
        }
        let is_dense = state.is_dense_with(span);
        drop(state);
        drop(retired);
        is_dense
    }

    /// `None` leaves the span to the mapping, which also says what is wrong with a failing disk.
    fn read_windows(&self, span: Place, newest: Option<Place>) -> Option<Bytes> {
        let part = |number| {
            let mut state = self.state.lock();
            let State { windows, checked, .. } = &mut *state;
            let window = windows.on((span.segment, number), |closed| {
                checked.retain(|&(segment, start), _| (segment, start / REGION_BYTES) != closed);
            })?;
            drop(state);
            window.get(&self.folder, span, newest)
        };
        match &regions(span).map(part).collect::<Option<Vec<_>>>()?[..] {
            [whole] => Some(whole.clone()),
            parts => Some(parts.concat().into()),
        }
    }

    fn read_mapped(&self, span: Place) -> Result<Bytes> {
        let name = span.segment.name();
        let known = self.state.lock().mappings.get(&span.segment).cloned();
        let mapping = match known {
            Some(mapping) => mapping,
            None => {
                let mapping =
                    self.folder.open(&name)?.run("map", |file| file.map(Access::Sequential))?;
                self.state.lock().mappings.insert(span.segment, mapping.clone());
                mapping
            }
        };
        let bytes = mapping.load(span.range()).and_then(|()| mapping.view(span.range()));
        bytes.map_err(|cause| StoreError::io("read", self.folder.path(&name), cause))
    }
}

/// From the first of `places`, which lie in one segment, to the last.
fn span(places: &[Place]) -> Place {
    Place { end: places[places.len() - 1].end, ..places[0] }
}

/// The numbers of the regions that `place` lies in.
fn regions(place: Place) -> Range<u64> {
    place.start / REGION_BYTES..place.end.div_ceil(REGION_BYTES)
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
                assert!(reader.state.lock().present.len() <= MAPPED_REGIONS_MAX);
                reader.begin(*span)
            };
            spans.filter(is_sequential).count()
        };
        assert_eq!(sequential_reads(1 << 20, 64 << 10), 0);
        assert_eq!(sequential_reads(64 << 10, 64 << 10), 8192 - 7);
        assert_eq!(sequential_reads(1 << 20, 64 << 10), 0);
        Ok(())
    }

    #[test]
    fn only_a_second_pass_is_mapped_and_no_pass_sees_what_was_unwritten_at_the_first() -> Result<()>
    {
        const RUN_BYTES: usize = 700_001;
        let (folder, segment) = (Folder::new(Arc::new(FaultyDisk::new())), SegmentId::default());
        let (file, reader) = (folder.create(&segment.name())?, Reader::new(folder));
        file.run("allocate", |file| file.allocate(32 << 20))?;
        let place = |nth: u8| {
            let start = u64::from(nth) * RUN_BYTES as u64;
            Place { segment, start, end: start + RUN_BYTES as u64 }
        };
        let write = |nth: u8| file.write(place(nth).start, &vec![nth + 1; RUN_BYTES]);
        let is_mapped = |nth: u8, newest: u8| {
            reader.forget();
            let crc = crc32fast::hash(&vec![nth + 1; RUN_BYTES]);
            reader.read_checked(&[place(nth)], [crc].into_iter(), Some(place(newest))).unwrap();
            !reader.state.lock().mappings.is_empty()
        };
        (0..=39).try_for_each(write)?;
        file.sync()?;
        assert!((0..=39).all(|nth| !is_mapped(nth, 39)));
        write(40)?;
        assert!(is_mapped(40, 40) && is_mapped(0, 40) && !is_mapped(38, 40));
        Ok(())
    }
}
