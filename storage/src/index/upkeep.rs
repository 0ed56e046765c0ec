//! Making, merging and mending index files.
//!
//! Each step swaps chunks for others that cover the same frames, so a failure loses nothing.
//! Files that are no longer used stay until no checkpoint names them.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::ReentrantMutexGuard;

use super::file::{self, FileChunk};
use super::{Extent, Index};
use crate::error::Result;
use crate::folder::File;
use crate::log::segment::Segment;
use crate::log::walk::Walk;
use crate::log::{Place, Tip};
use crate::{Entry, StoreError};

/// A segment that is still growing has its newest chunks merged once they are this many,
const MERGE_COUNT_MIN: usize = 8;
/// and if the result is this many times as large as the oldest of them.
const MERGE_GROWTH_MIN: u64 = 4;

/// Which files to merge next. Each sealed segment gets one; the rule for the last keeps both the
/// number of its files and the number of times that a row is copied logarithmic.
fn choose_merge(files: &[Arc<FileChunk>]) -> Option<Range<usize>> {
    let mut start = 0;
    for group in files.chunk_by(|one, next| one.extent.segment == next.extent.segment) {
        let end = start + group.len();
        if end == files.len() {
            let bytes = |at: usize| files[at].file_bytes.max(4096);
            let pays =
                |&at: &usize| (at..end).map(bytes).sum::<u64>() >= bytes(at) * MERGE_GROWTH_MIN;
            return (start..(end + 1).saturating_sub(MERGE_COUNT_MIN)).find(pays).map(|at| at..end);
        }
        if group.len() > 1 {
            return Some(start..end);
        }
        start = end;
    }
    None
}

impl Index {
    /// Keeps others from making or removing index files.
    pub fn lock_files(&self) -> ReentrantMutexGuard<'_, ()> {
        self.upkeep.lock()
    }

    /// Takes on the chunks that a checkpoint names, and reports those that had to be rebuilt.
    pub fn load(&self, extents: &[Extent], notices: &mut Vec<String>) -> Result<()> {
        let mut files = Vec::with_capacity(extents.len());
        for &extent in extents {
            files.push(match self.open_file(extent) {
                Err(StoreError::Missing { file } | StoreError::Damaged { file, .. }) => {
                    let rebuilt = self.rebuild(extent)?;
                    let file = file.display();
                    notices.push(format!("{file} was missing or damaged; rebuilt it from the log"));
                    rebuilt
                }
                opened => opened?,
            });
        }
        self.chunks.write().files = Arc::new(files);
        Ok(())
    }

    /// Indexes an entry that was read back from `segment`, within a bounded heap.
    pub fn replay(&self, segment: &Segment, entry: &Entry, place: Place) -> Result<()> {
        self.add(entry, place).map_err(|problem| segment.file.damaged(place.start, problem))?;
        // A healthy run stays below this, so an ordinary start writes no index.
        if self.unwritten_bytes() >= self.chunk_bytes * 2 {
            self.chunks.write().freeze();
            self.write_frozen(self.tip())?;
        }
        Ok(())
    }

    /// Puts all chunks up to `cut` into files, merges what is due, and returns what they cover.
    pub fn persist(&self, cut: Tip) -> Result<Vec<Extent>> {
        let _files = self.lock_files();
        self.write_frozen(cut)?;
        while let Some(range) = choose_merge(&self.files()) {
            // A checkpoint must not wait for space, since the cleaner waits for checkpoints.
            let bytes = self.files()[range.clone()].iter().map(|file| file.file_bytes).sum();
            if self.folder.check_lendable("", bytes).is_err() {
                break;
            }
            let merged = self.mending(|| self.merge(&self.files()[range.clone()]))?;
            self.replace_files(range, merged);
        }
        Ok(self.files().iter().map(|file| file.extent).collect())
    }

    /// Runs `query`, and again after rebuilding each index file that it finds damaged.
    pub(super) fn mending<T>(&self, query: impl Fn() -> Result<T>) -> Result<T> {
        let mut mended = Vec::new();
        loop {
            match query() {
                Err(StoreError::Damaged { file, position, problem }) if !mended.contains(&file) => {
                    let seen = self.files();
                    let is_it = |it: &&Arc<FileChunk>| self.folder.path(&it.extent.name()) == file;
                    if let Some(damaged) = seen.iter().find(is_it) {
                        tracing::warn!(file = %file.display(), position, problem, "rebuilding index");
                        self.mend(damaged)?;
                    }
                    mended.push(file);
                }
                result => return result,
            }
        }
    }

    fn mend(&self, damaged: &Arc<FileChunk>) -> Result<()> {
        let _files = self.lock_files();
        // Another thread may have rebuilt or merged it meanwhile.
        if let Some(at) = self.files().iter().position(|file| Arc::ptr_eq(file, damaged)) {
            self.replace_files(at..at + 1, self.rebuild(damaged.extent)?);
        }
        Ok(())
    }

    pub(super) fn files(&self) -> Arc<Vec<Arc<FileChunk>>> {
        self.chunks.read().files.clone()
    }

    fn replace_files(&self, range: Range<usize>, with: Arc<FileChunk>) {
        // Holding the old list makes the last unmapping happen outside the lock.
        let old = self.files();
        let mut files = old.to_vec();
        files.splice(range, [with]);
        self.chunks.write().files = Arc::new(files);
    }

    fn write_frozen(&self, cut: Tip) -> Result<()> {
        loop {
            let oldest = self.chunks.read().frozen.front().cloned();
            let Some(chunk) = oldest.filter(|it| it.extent.before.next_index < cut.next_index)
            else {
                return Ok(());
            };
            let written = self.make_file(chunk.extent, |out| file::write(out, &chunk))?;
            let mut chunks = self.chunks.write();
            Arc::make_mut(&mut chunks.files).push(written);
            chunks.frozen.pop_front();
            let forgotten = chunks.retired.replace(chunk);
            drop(chunks);
            drop(forgotten);
        }
    }

    fn merge(&self, chunks: &[Arc<FileChunk>]) -> Result<Arc<FileChunk>> {
        let extent = Extent { end: chunks[chunks.len() - 1].extent.end, ..chunks[0].extent };
        self.make_file(extent, |out| file::merge(out, &extent, chunks))
    }

    /// Indexes the frames of `extent` afresh, in pieces if they are many.
    fn rebuild(&self, extent: Extent) -> Result<Arc<FileChunk>> {
        let segment = Segment::open(&self.folder, extent.segment, extent.end)?;
        let scratch = self.scratch(extent.before);
        let mut walk = Walk::new(&segment, extent.start..extent.end);
        while let Some((entry, place)) = walk.next_synced()? {
            scratch.replay(&segment, &entry, place)?;
        }
        let problem = || segment.file.damaged(extent.start, "a checkpoint expects entries here");
        scratch.gather()?.ok_or_else(problem)
    }

    /// An index of its own, for frames of one segment that follow `before`.
    pub fn scratch(&self, before: Tip) -> Index {
        Index {
            residency: self.residency.clone(),
            ..Index::new(self.folder.clone(), self.describe, self.chunk_bytes, before)
        }
    }

    /// Writes all of a scratch index as one file, unless it is empty.
    pub(super) fn gather(&self) -> Result<Option<Arc<FileChunk>>> {
        self.write_frozen(self.cut())?;
        match &self.files()[..] {
            [] => Ok(None),
            [whole] => Ok(Some(whole.clone())),
            pieces => self.merge(pieces).map(Some),
        }
    }

    fn make_file(
        &self,
        extent: Extent,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<Arc<FileChunk>> {
        self.folder.replace(&extent.name(), fill)?;
        self.open_file(extent)
    }

    fn open_file(&self, extent: Extent) -> Result<Arc<FileChunk>> {
        FileChunk::open(&self.folder, extent, self.residency.clone()).map(Arc::new)
    }
}
