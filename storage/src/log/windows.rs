//! The regions of the log that were last read past the page cache, and which ones ever were.
//!
//! Most of a log is read once. Drawing fresh pages for that costs several times more than the device
//! does, and pushes out what is read often. So a region's first reading goes into a buffer that is
//! used again and again, and only a later one into the page cache.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::HashSet;

use super::Place;
use super::segment::SegmentId;
use crate::buffer::HUGE_PAGE_BYTES;
use crate::disk::BLOCK_BYTES;
use crate::error::Result;
use crate::folder::Folder;

pub(super) const REGION_BYTES: u64 = HUGE_PAGE_BYTES as u64;
/// Enough for the deliveries by key that are out together, which read the same stretch.
const WINDOWS_MAX: usize = 12;
const REMEMBERED_MAX: usize = 1 << 16;

/// A segment, and a position in it divided by [`REGION_BYTES`].
pub(super) type Region = (SegmentId, u64);

/// The bytes of one region. Whoever needs them first reads them, and others wait for that.
#[derive(Debug)]
pub(super) struct Window {
    region: Region,
    bytes: OnceLock<Bytes>,
}

impl Window {
    /// The part of `place` that lies in this region. `None` if the region could not be read, or if
    /// it was read before that part was written. The log is published up to the end of `newest`.
    pub fn get(&self, folder: &Folder, place: Place, newest: Option<Place>) -> Option<Bytes> {
        let bytes = self.bytes.get_or_init(|| self.read(folder, newest).unwrap_or_default());
        let start = self.region.1 * REGION_BYTES;
        let [from, to] =
            [place.start, place.end].map(|at| at.saturating_sub(start).min(REGION_BYTES) as usize);
        (to <= bytes.len()).then(|| bytes.slice(from..to))
    }

    fn read(&self, folder: &Folder, newest: Option<Place>) -> Result<Bytes> {
        let (segment, start) = (self.region.0, self.region.1 * REGION_BYTES);
        let file = folder.open(&segment.name())?;
        let end = match newest.filter(|newest| newest.segment == segment) {
            Some(newest) => newest.end,
            None => file.length()?,
        };
        let length = end.saturating_sub(start).min(REGION_BYTES) as usize;
        let mut buffer = folder.buffers.take(length.next_multiple_of(BLOCK_BYTES as usize));
        let blocks = &mut buffer.as_mut()[..length.next_multiple_of(BLOCK_BYTES as usize)];
        file.run("read", |file| file.read_direct(start, blocks))?;
        Ok(Bytes::from_owner(buffer).slice(..length))
    }
}

#[derive(Debug, Default)]
pub(super) struct Windows {
    /// The one that was wanted last is at the back.
    open: VecDeque<Arc<Window>>,
    /// The regions that have had a window, up to a bound at which they are all forgotten.
    remembered: HashSet<Region>,
}

impl Windows {
    /// The window on `region`, unless it has had one that is closed by now. Opening a window may
    /// close another, whose region is passed to `closed`.
    pub fn on(&mut self, region: Region, closed: impl FnOnce(Region)) -> Option<Arc<Window>> {
        let window = match self.open.iter().rposition(|window| window.region == region) {
            Some(at) => self.open.remove(at)?,
            None if self.remembered.contains(&region) => return None,
            None => {
                if self.remembered.len() >= REMEMBERED_MAX {
                    self.remembered.clear();
                }
                self.remembered.insert(region);
                Arc::new(Window { region, bytes: OnceLock::new() })
            }
        };
        if self.open.len() == WINDOWS_MAX {
            closed(self.open.pop_front()?.region);
        }
        Some(self.open.push_back_mut(window).clone())
    }

    pub fn is_open(&self, region: Region) -> bool {
        self.open.iter().any(|window| window.region == region)
    }
}
