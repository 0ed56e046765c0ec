//! What copying and checking a store need of the index.

use std::ops::Range;
use std::sync::Arc;

use super::file::FileChunk;
use super::{Extent, Index, QueueKey, Row};
use crate::error::Result;
use crate::folder::{File, Folder};
use crate::log::Tip;

impl Index {
    /// The tip, and where its entry ends in its segment, as of one moment.
    pub fn end(&self) -> (Tip, Option<u64>) {
        let chunks = self.chunks.read();
        let unwritten = chunks.unwritten().next_back().map(|chunk| chunk.extent.end);
        (chunks.tip, unwritten.or(chunks.files.last().map(|file| file.extent.end)))
    }
}

/// Whether the folder has the index of `extent`, by its footer alone.
pub(crate) fn is_index_file(folder: &Folder, extent: Extent) -> bool {
    FileChunk::open(folder, extent, Arc::default()).is_ok()
}

/// Checks that `file` is the index of `extent`, and every page of it.
pub(crate) fn check_index_file(file: &File, extent: Extent) -> Result<()> {
    FileChunk::of_file(file, extent, Arc::default())?.check()
}

/// The runs that the index file of `extent` places within `bytes`, as far as it can be read.
pub(crate) fn rows_within(
    folder: &Folder,
    extent: Extent,
    bytes: &Range<u64>,
) -> Result<Vec<(QueueKey, Row)>> {
    let mut found = Vec::new();
    for (queue, part) in FileChunk::open(folder, extent, Arc::default())?.sound_parts() {
        let rows = part.view().rows.iter().filter(|row| bytes.contains(&{ row.position }));
        found.extend(rows.map(|&row| (queue, row)));
    }
    Ok(found)
}
