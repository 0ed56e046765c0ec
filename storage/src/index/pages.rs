//! The checksummed body of an index file.
//!
//! Each page has a CRC in a table after the body, and is loaded and checked when first used, so a
//! start reads almost nothing. When too many pages are loaded, all are let go and checked afresh.
//! A check also lapses with time, since the kernel may drop a page and read it from the disk again.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::StoreError;
use crate::disk::{Access, Mapping};
use crate::error::Result;
use crate::folder::File;

const PAGE_BYTES: usize = 4096;
const LOADED_PAGES_MAX: usize = (32 << 20) / PAGE_BYTES;
const CHECKED_TIME: Duration = Duration::from_secs(1);
const WRITE_BYTES: usize = 64 * PAGE_BYTES;

/// The length of a body together with its table.
pub(super) fn with_table_bytes(body_bytes: u64) -> u64 {
    body_bytes + body_bytes.div_ceil(PAGE_BYTES as u64) * 4
}

/// Streams a body into a file.
#[derive(Debug)]
pub(super) struct PageWriter<'a> {
    file: &'a File,
    written_bytes: u64,
    waiting: Vec<u8>,
    table: Vec<u32>,
}

impl<'a> PageWriter<'a> {
    pub fn new(file: &'a File) -> PageWriter<'a> {
        PageWriter { file, written_bytes: 0, waiting: Vec::new(), table: Vec::new() }
    }

    pub fn position(&self) -> u64 {
        self.written_bytes + self.waiting.len() as u64
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.waiting.extend_from_slice(bytes);
        if self.waiting.len() >= WRITE_BYTES {
            let pages = &self.waiting[..self.waiting.len() / PAGE_BYTES * PAGE_BYTES];
            self.table.extend(pages.chunks(PAGE_BYTES).map(crc32fast::hash));
            self.file.write(self.written_bytes, pages)?;
            self.written_bytes += pages.len() as u64;
            self.waiting.drain(..pages.len());
        }
        Ok(())
    }

    /// Ends the file with the table and `footer`.
    pub fn finish(mut self, footer: &[u8]) -> Result<()> {
        self.table.extend(self.waiting.chunks(PAGE_BYTES).map(crc32fast::hash));
        self.waiting.extend_from_slice(self.table.as_bytes());
        self.waiting.extend_from_slice(footer);
        self.file.write(self.written_bytes, &self.waiting)
    }
}

/// Bounds the loaded pages of all index files together.
#[derive(Debug, Default)]
pub(super) struct Residency {
    /// The files with loaded pages, and how many pages those are.
    loaded: Mutex<(Vec<Weak<Pages>>, usize)>,
}

impl Residency {
    fn admit(&self, pages: &Arc<Pages>, count: usize) {
        let mut loaded = self.loaded.lock();
        let evicted = (loaded.1 >= LOADED_PAGES_MAX).then(|| std::mem::take(&mut *loaded).0);
        if !loaded.0.iter().rev().any(|known| known.as_ptr() == Arc::as_ptr(pages)) {
            loaded.0.push(Arc::downgrade(pages));
        }
        loaded.1 += count;
        drop(loaded);
        for pages in evicted.iter().flatten().filter_map(Weak::upgrade) {
            pages.forget_checks();
            pages.mapping.unload();
        }
    }
}

#[derive(Debug)]
pub(super) struct Pages {
    path: std::path::PathBuf,
    mapping: Arc<dyn Mapping>,
    /// The body and the table.
    bytes: Bytes,
    body_bytes: usize,
    /// One bit for each page.
    checked: Box<[AtomicU64]>,
    checked_since: Mutex<Instant>,
    residency: Arc<Residency>,
}

impl Pages {
    pub fn map(file: &File, body_bytes: u64, residency: Arc<Residency>) -> Result<Arc<Pages>> {
        let mapping = file.run("map", |file| file.map(Access::Sparse))?;
        let bytes = file.run("map", |_| mapping.clone().view(0..with_table_bytes(body_bytes)))?;
        let (path, body_bytes) = (file.folder.path(&file.name), body_bytes as usize);
        let checked =
            (0..body_bytes.div_ceil(PAGE_BYTES * 64)).map(|_| AtomicU64::new(0)).collect();
        let checked_since = Mutex::new(Instant::now());
        Ok(Arc::new(Pages { path, mapping, bytes, body_bytes, checked, checked_since, residency }))
    }

    /// Call before each query.
    pub fn lapse(&self) {
        let (mut since, now) = (self.checked_since.lock(), Instant::now());
        if now >= *since + CHECKED_TIME {
            *since = now;
            self.forget_checks();
        }
    }

    pub fn forget_checks(&self) {
        self.checked.iter().for_each(|word| word.store(0, Relaxed));
    }

    pub fn damaged(&self, position: usize, problem: &'static str) -> StoreError {
        StoreError::Damaged { file: self.path.clone(), position: position as u64, problem }
    }

    /// A checked range of the body.
    pub fn get(self: &Arc<Pages>, range: Range<usize>) -> Result<&[u8]> {
        if range.start == range.end {
            return Ok(&[]);
        }
        if range.end > self.body_bytes {
            return Err(self.damaged(range.start, "it points past its own end"));
        }
        let pages = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
        let is_checked =
            |page: usize| self.checked[page / 64].load(Relaxed) >> (page % 64) & 1 == 1;
        if let Some(first) = pages.clone().find(|&page| !is_checked(page)) {
            self.check(first..pages.end)?;
        }
        Ok(&self.bytes[range])
    }

    /// The same, for a caller that keeps the bytes.
    pub fn share(self: &Arc<Pages>, range: Range<usize>) -> Result<Bytes> {
        Ok(self.bytes.slice_ref(self.get(range)?))
    }

    fn check(self: &Arc<Pages>, pages: Range<usize>) -> Result<()> {
        self.residency.admit(self, pages.len());
        let body =
            self.load(pages.start * PAGE_BYTES..self.body_bytes.min(pages.end * PAGE_BYTES))?;
        let table =
            self.load(self.body_bytes + pages.start * 4..self.body_bytes + pages.end * 4)?;
        for (page, (bytes, crc)) in pages.zip(body.chunks(PAGE_BYTES).zip(table.chunks(4))) {
            if crc32fast::hash(bytes).as_bytes() != crc {
                return Err(self.damaged(page * PAGE_BYTES, "a page fails its checksum"));
            }
            self.checked[page / 64].fetch_or(1 << (page % 64), Relaxed);
        }
        Ok(())
    }

    fn load(&self, range: Range<usize>) -> Result<&[u8]> {
        let wide = range.start as u64..range.end as u64;
        if range.len() > PAGE_BYTES {
            self.mapping.prefetch(wide.clone());
        }
        self.mapping.load(wide).map_err(|_| self.damaged(range.start, "it cannot be read"))?;
        Ok(&self.bytes[range])
    }
}
