//! Copies whatever can be read of a store into a new one.
//!
//! A run keeps its queue, offsets, numbers and time, so those that are lost leave holes. Log
//! indexes start again from zero. The new store's state comes from its one checkpoint, which the
//! caller makes. Until that is written, a file in the folder keeps any broker from starting on it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::survey::{self, Piece, Seen, Survey};
use crate::checkpoint::Checkpoint;
use crate::document::Document;
use crate::error::Result;
use crate::folder::{
    CHECKPOINT, Folder, MANIFEST, SALVAGING, SEGMENT, is_harmless, is_kind, is_ours, is_unfinished,
};
use crate::index::rows_within;
use crate::log::manifest::Manifest;
use crate::log::segment::Segment;
use crate::log::{Tip, frame};
use crate::recovery::open_folder;
use crate::space::BALLAST;
use crate::{
    Describe, Disk, Entry, LogId, LogIndex, MessageNumber, Opened, Options, Payload, QueueId,
    Replay, Run, Store, StoreError, Timestamp, TopicId,
};

const GROUP_BYTES: u64 = 8 << 20;

/// Builds a state from a log that has gaps.
pub trait Salvager {
    /// Offers the state of a checkpoint, newest first, until one is taken.
    fn restore(&mut self, state: &[u8]) -> Result<(), String>;
    /// Shows each entry that is saved. `is_new` if the state that was taken does not include it.
    fn see(&mut self, entry: &Entry, is_new: bool);
    /// Says that entries which the state does not include are lost here.
    fn miss(&mut self);
    /// The state for the new store, which by now holds all that was saved.
    fn finish(&mut self, store: &Store) -> Result<Vec<u8>, StoreError>;
}

#[derive(Debug, Default)]
pub struct Salvaged {
    pub entries: u64,
    pub log_bytes: u64,
    pub lost: Vec<LostStretch>,
}

/// Bytes of the log that could not be read as entries. Some of their runs may be saved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostStretch {
    pub file: String,
    /// `None` if the file is missing, or nothing says what it is.
    pub bytes: Option<Range<u64>>,
    /// The time of the last entry before it.
    pub after: Timestamp,
}

/// Leaves `from` as it is. `progress` is told of each stretch of bytes saved.
pub fn salvage(
    from: Arc<dyn Disk>,
    to: Arc<dyn Disk>,
    describe: Describe,
    salvager: &mut dyn Salvager,
    progress: &mut dyn FnMut(u64),
) -> Result<Salvaged, StoreError> {
    let from = Folder::new(from);
    let names = from.list()?;
    super::check_is_store(&from, &names)?;
    let found = survey::found_pieces(&from, &names);
    let mut nameless = Vec::new();
    let (pieces, cluster) = match Manifest::load(&from, MANIFEST) {
        Ok(manifest) => {
            let found = if manifest.seat.is_none() { found } else { Vec::new() };
            with_unlisted(survey::listed_pieces(&from, &manifest)?, manifest.chain().cluster, found)
        }
        Err(error @ StoreError::UnknownVersion { .. }) => return Err(error),
        Err(_) => {
            let segments = names.iter().filter(|name| is_kind(name, SEGMENT));
            nameless.extend(segments.filter(|name| survey::identify(&from, name).is_none()));
            with_unlisted(Vec::new(), found.last().map_or(0, |last| last.1), found)
        }
    };
    let checkpoints = names.iter().rev().filter(|name| is_kind(name, CHECKPOINT));
    let base = checkpoints
        .filter_map(|name| Checkpoint::load(&from, name).ok())
        .filter(|found| pieces.is_empty() || found.cluster == cluster.to_le_bytes())
        .find(|found| salvager.restore(&found.state).is_ok())
        .map(|found| found.tip);

    let to = Folder::new(to);
    let mut copier = Copier {
        target: open_target(&to, describe)?,
        salvaged: Salvaged::default(),
        base: base.unwrap_or_default(),
        next_index: 0,
        is_after_loss: false,
        tip: Tip::default(),
        group: Vec::new(),
        group_bytes: 0,
        salvager,
        progress,
    };
    let mut nameless = nameless.into_iter().peekable();
    for (at, &piece) in pieces.iter().enumerate() {
        while let Some(name) = nameless.next_if(|name| **name < piece.id.name()) {
            copier.lose(name, None);
        }
        // Without its listing, only the next segment tells where one was cut.
        let next = pieces.get(at + 1).filter(|_| piece.listing.is_none() && !piece.id.is_cleaned());
        let next = next.and_then(|next| Segment::open(&from, next.id, 0).ok());
        let end_index = next.map_or(u64::MAX, |next| next.first_index);
        copier.copy_segment(&from, &names, piece, end_index)?;
    }
    nameless.for_each(|name| copier.lose(name, None));
    let salvaged = copier.finish()?;
    to.remove(SALVAGING)?;
    to.sync_names()?;
    Ok(salvaged)
}

/// Adds the segments after the listed ones, which a stale manifest or a damaged header would hide.
fn with_unlisted(
    mut pieces: Vec<Piece>,
    cluster: u128,
    found: Vec<(Piece, u128)>,
) -> (Vec<Piece>, u128) {
    let listed_end = pieces.last().map_or(0, |last| last.id.sequence);
    let later =
        found.into_iter().filter(|(piece, own)| *own == cluster && piece.id.sequence > listed_end);
    pieces.extend(later.map(|(piece, _)| piece));
    (pieces, cluster)
}

/// An empty store, in place of nothing or of an earlier attempt.
fn open_target(folder: &Folder, describe: Describe) -> Result<Opened> {
    struct Nothing;
    impl Replay for Nothing {
        fn restore(&mut self, _: &[u8]) -> Result<(), String> {
            Err("the folder was just emptied".into())
        }
        fn apply(&mut self, _: &Entry) -> Result<(), String> {
            self.restore(&[])
        }
    }

    let names = folder.list()?;
    if names.iter().any(|name| name == SALVAGING) {
        let mut earlier =
            names.iter().filter(|name| is_ours(name) || is_unfinished(name) || *name == BALLAST);
        earlier.try_for_each(|name| folder.remove(name))?;
    } else if names.iter().all(|name| is_harmless(name)) {
        folder.create(SALVAGING)?;
    } else {
        return Err(StoreError::Occupied {
            folder: folder.disk.path().into(),
            holds: "other files",
        });
    }
    folder.sync_names()?;
    open_folder(folder.clone(), Options::default(), describe, &mut Nothing)
}

struct Copier<'a> {
    target: Opened,
    salvaged: Salvaged,
    /// Of the checkpoint that was taken.
    base: Tip,
    /// In the old log.
    next_index: u64,
    /// No entry has followed the last loss.
    is_after_loss: bool,
    /// Of the new log, with the group.
    tip: Tip,
    group: Vec<Entry>,
    group_bytes: u64,
    salvager: &'a mut dyn Salvager,
    progress: &'a mut dyn FnMut(u64),
}

impl Copier<'_> {
    fn copy_segment(
        &mut self,
        from: &Folder,
        names: &[String],
        piece: Piece,
        end_index: u64,
    ) -> Result<()> {
        let file = piece.id.name();
        let mut survey = match Survey::new(from, piece.id, piece.end) {
            Err(StoreError::Missing { .. }) => {
                self.lose(&file, None);
                return Ok(());
            }
            survey => survey?,
        };
        let file_bytes = survey.file.length()?;
        while let Some(seen) = survey.next()? {
            match seen {
                Seen::Entry(entry) | Seen::Remnant(entry, _) if entry.id.index.0 >= end_index => {
                    break;
                }
                Seen::Entry(entry) => self.copy(entry)?,
                Seen::Remnant(entry, bytes) => {
                    self.lose(&file, Some(bytes));
                    self.copy(entry)?;
                }
                Seen::Void(bytes) => {
                    // An unsealed segment ends in unused space.
                    if piece.end.is_some()
                        || bytes.end < file_bytes
                        || !survey.is_blank(bytes.start)
                    {
                        self.lose(&file, Some(bytes.clone()));
                    }
                    self.copy_indexed_runs(&mut survey, names, piece, bytes)?;
                }
            }
        }
        let listing = piece.listing.unwrap_or_default();
        if listing.length_bytes > file_bytes {
            self.lose(&file, Some(file_bytes..listing.length_bytes));
        }
        // What looked like unused space was not, if the manifest knows of later entries.
        self.is_after_loss |= piece.end.is_none() && self.next_index < listing.end_index;
        Ok(())
    }

    fn lose(&mut self, file: &str, bytes: Option<Range<u64>>) {
        let after = Timestamp(self.tip.time_ms);
        self.is_after_loss = true;
        self.salvaged.lost.push(LostStretch { file: file.into(), bytes, after });
    }

    /// A run has a checksum of its own, so the index finds it even if its frame's header is gone.
    fn copy_indexed_runs(
        &mut self,
        survey: &mut Survey,
        names: &[String],
        piece: Piece,
        bytes: Range<u64>,
    ) -> Result<()> {
        let extents = survey::indexed_extents(names, piece.id).into_iter();
        let extents = extents.filter(|it| it.start < bytes.end && bytes.start < it.end);
        let rows = extents.filter_map(|it| rows_within(&survey.file.folder, it, &bytes).ok());
        let mut rows: Vec<_> = rows.flatten().collect();
        rows.sort_unstable_by_key(|(_, row)| row.position);
        rows.dedup_by_key(|(_, row)| row.position);
        let file_bytes = survey.file.length()?;
        for ((topic, queue), row) in rows {
            let end = row.position + u64::from(row.body_bytes);
            let bytes = survey.bytes(row.position..end.min(file_bytes).max(row.position));
            let run = Run::new(QueueId(queue), row.count, row.traits, bytes);
            if run.crc == row.crc {
                let runs =
                    vec![Run { offset: row.offset, number: MessageNumber(row.number), ..run }];
                let payload = Payload::Runs { topic: TopicId(topic), note: Bytes::new(), runs };
                let id = self.tip.last().unwrap_or_default();
                let is_new = row.number >= self.base.next_number;
                self.append(Entry { id, time: Timestamp(row.time_ms), payload }, is_new)?;
            }
        }
        Ok(())
    }

    fn copy(&mut self, entry: Entry) -> Result<()> {
        let index = entry.id.index.0;
        // A segment that the cleaner has replaced may still lie beside its successor.
        if index < self.next_index {
            return Ok(());
        }
        if index > self.next_index.max(self.base.next_index) {
            self.salvager.miss();
        }
        (self.next_index, self.is_after_loss) = (index + 1, false);
        self.append(entry, index >= self.base.next_index)
    }

    fn append(&mut self, entry: Entry, is_new: bool) -> Result<()> {
        let entry =
            Entry { id: LogId { index: LogIndex(self.tip.next_index), ..entry.id }, ..entry };
        // Only what a start once cut off as a torn write can fail to follow.
        let Ok(tip) = self.tip.after(&entry) else { return Ok(()) };
        self.tip = tip;
        self.salvager.see(&entry, is_new);
        self.group_bytes += frame::frame_bytes(&entry);
        self.group.push(entry);
        if self.group_bytes >= GROUP_BYTES { self.write_group() } else { Ok(()) }
    }

    fn write_group(&mut self) -> Result<()> {
        let Opened { store, writer, flusher, .. } = &mut self.target;
        self.salvaged.entries += self.group.len() as u64;
        self.salvaged.log_bytes += self.group_bytes;
        writer.append(std::mem::take(&mut self.group))?;
        store.publish(&flusher.flush()?);
        if store.checkpoint_due() {
            store.index.persist(store.index.cut())?;
        }
        (self.progress)(std::mem::take(&mut self.group_bytes));
        Ok(())
    }

    fn finish(mut self) -> Result<Salvaged> {
        if self.is_after_loss {
            self.salvager.miss();
        }
        // A checkpoint needs an entry, and its time and term must not lie before the old one's.
        let last = self.tip.last().unwrap_or_default();
        let id = LogId { term: last.term.max(self.base.term), ..last };
        let time = Timestamp(self.tip.time_ms.max(self.base.time_ms));
        self.append(Entry { id, time, payload: Payload::Blank }, true)?;
        self.write_group()?;
        let Opened { store, writer, flusher, .. } = self.target;
        let state = self.salvager.finish(&store)?;
        store.checkpoint(store.cut().expect("an entry was just published"), &state)?;
        // The log alone no longer builds that state.
        store.manifest.update(|manifest| manifest.purge(self.tip))?;
        drop(writer);
        flusher.close().map(|()| self.salvaged)
    }
}
