//! Checkpoints: the caller's state and the list of index files, as of one entry, in one file.
//!
//! A checkpoint covers only synced entries. The two newest are kept, with every index file that
//! either names, so a start survives the loss of one. Once the cleaner has been at work they are
//! primary data, which no replay can rebuild.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;

use crate::document::Document;
use crate::error::Result;
use crate::folder::{CHECKPOINT, Folder, INDEX, is_kind};
use crate::index::{Extent, Index};
use crate::log::Tip;
use crate::{LogId, Options};

/// A checkpoint is not due before the log has grown by this many times the size of the state.
const LOG_BYTES_PER_STATE_BYTE: u64 = 16;

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Checkpoint {
    #[prost(message, required, tag = "1")]
    pub tip: Tip,
    /// Covers the log up to `tip`. Replay begins where the last one ends.
    #[prost(message, repeated, tag = "2")]
    pub extents: Vec<Extent>,
    #[prost(bytes = "bytes", tag = "3")]
    pub state: Bytes,
    /// The cluster id, so that another store's checkpoint is never taken for one of ours.
    #[prost(bytes = "vec", tag = "4")]
    pub cluster: Vec<u8>,
}

impl Document for Checkpoint {
    const MAGIC: [u8; 8] = *b"ApogeeCp";

    fn is_coherent(&self) -> bool {
        let precedes = |one: &Extent, next: &Extent| {
            (one.segment.sequence, one.end) <= (next.segment.sequence, next.start)
        };
        self.tip.is_possible()
            && self.extents.iter().all(Extent::is_possible)
            && self.extents.is_sorted_by(precedes)
    }
}

impl Checkpoint {
    pub fn name(&self) -> String {
        format!("{:020}{CHECKPOINT}", self.tip.next_index.saturating_sub(1))
    }

    /// Loads the file `name`, which must hold the checkpoint of that name.
    pub fn load_named(folder: &Folder, name: &str) -> Result<Checkpoint> {
        let found = Some(Checkpoint::load(folder, name)?).filter(|found| found.name() == name);
        found.ok_or_else(|| {
            folder.damaged(name, 0, "it holds another checkpoint than its name says")
        })
    }

    fn files(&self) -> HashSet<String> {
        self.extents.iter().map(Extent::name).chain([self.name()]).collect()
    }
}

/// A point in the log at which a checkpoint can be written.
#[derive(Debug)]
pub struct Cut {
    tip: Tip,
}

impl Cut {
    /// The last entry that the state must include.
    pub fn last(&self) -> LogId {
        self.tip.last().expect("a cut follows an entry")
    }
}

#[derive(Debug)]
pub(crate) struct Checkpoints {
    folder: Folder,
    cluster: u128,
    due_log_bytes: u64,
    due_heap_bytes: usize,
    state_bytes: AtomicU64,
    /// How many entries the last cut covers, unless its checkpoint failed.
    cut_entries: AtomicU64,
    /// How many entries the older of the two covers. 0 until one is written after a start.
    older_entries: AtomicU64,
    is_wanted: AtomicBool,
    /// How many entries the newest checkpoint covers, and the files that it needs.
    newest: Mutex<(u64, HashSet<String>)>,
}

impl Checkpoints {
    pub fn new(folder: Folder, options: &Options, cluster: u128, newest: &Checkpoint) -> Self {
        Checkpoints {
            folder,
            cluster,
            due_log_bytes: options.checkpoint_log_bytes.min(options.segment_bytes),
            due_heap_bytes: options.checkpoint_index_bytes,
            state_bytes: AtomicU64::new(newest.state.len() as u64),
            cut_entries: AtomicU64::new(newest.tip.next_index),
            older_entries: AtomicU64::new(0),
            is_wanted: AtomicBool::new(false),
            newest: Mutex::new((newest.tip.next_index, newest.files())),
        }
    }

    /// How many entries both checkpoints cover.
    pub fn covered_twice(&self) -> u64 {
        self.older_entries.load(Relaxed)
    }

    pub fn state_bytes(&self) -> u64 {
        self.state_bytes.load(Relaxed)
    }

    /// Makes a checkpoint due as soon as there is an entry after the last cut.
    pub fn hasten(&self) {
        self.is_wanted.store(true, Relaxed);
    }

    pub fn is_due(&self, index: &Index) -> bool {
        let growth = index.since_cut();
        let stretched_bytes = self.state_bytes.load(Relaxed) * LOG_BYTES_PER_STATE_BYTE;
        growth.log_bytes >= self.due_log_bytes.max(stretched_bytes)
            || growth.heap_bytes >= self.due_heap_bytes
            || growth.log_bytes > 0 && self.is_wanted.load(Relaxed)
    }

    pub fn cut(&self, index: &Index) -> Option<Cut> {
        self.is_wanted.store(false, Relaxed);
        let tip = index.cut();
        (self.cut_entries.swap(tip.next_index, Relaxed) != tip.next_index).then_some(Cut { tip })
    }

    pub fn write(&self, index: &Index, Cut { tip }: Cut, state: &[u8]) -> Result<()> {
        let mut newest = self.newest.lock();
        if tip.next_index <= newest.0 {
            return Ok(());
        }
        self.state_bytes.store(state.len() as u64, Relaxed);
        let saved = index.persist(tip).and_then(|extents| {
            let (state, cluster) =
                (Bytes::copy_from_slice(state), self.cluster.to_le_bytes().into());
            let checkpoint = Checkpoint { tip, extents, state, cluster };
            checkpoint.save(&self.folder, &checkpoint.name()).map(|()| checkpoint.files())
        });
        let files = saved.inspect_err(|_| self.cut_entries.store(newest.0, Relaxed))?;
        let (older_entries, older) = std::mem::replace(&mut *newest, (tip.next_index, files));
        self.older_entries.store(older_entries, Relaxed);

        let _files = index.lock_files();
        let (names, is_in_use) = (self.folder.list()?, index.names_in_use());
        for name in names {
            let is_needed = newest.1.contains(&name) || older.contains(&name) || is_in_use(&name);
            if !is_needed && (is_kind(&name, INDEX) || is_kind(&name, CHECKPOINT)) {
                self.folder.remove(&name)?;
            }
        }
        Ok(())
    }
}
