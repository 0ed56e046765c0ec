//! An open store with a stand-in for the engine.

use std::sync::Arc;

use apogee_storage::*;

pub use crate::harm::{contents, flip, names, overwrite, position_of};
use crate::model::describe;

pub const MODES: [FlushMode; 2] = [FlushMode::Sync, FlushMode::Async];

/// Limits so small that a few entries cross segments, chunks and the tail cache.
pub fn small(flush: FlushMode) -> Options {
    Options {
        segment_bytes: 16 << 10,
        flush,
        tail_cache_bytes: 6 << 10,
        checkpoint_index_bytes: 4 << 10,
        ..Options::default()
    }
}

/// A digest of every entry applied, so equal ledgers mean equal histories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    pub entries: u32,
    digest: u32,
}

impl Ledger {
    pub fn of(entries: &[Entry]) -> Ledger {
        let mut ledger = Ledger::default();
        entries.iter().for_each(|entry| ledger.add(entry));
        ledger
    }

    fn add(&mut self, Entry { id, time, payload }: &Entry) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.digest);
        let mut add = |numbers: &[u64], bytes: &[u8]| {
            numbers.iter().for_each(|number| hasher.update(&number.to_le_bytes()));
            hasher.update(bytes);
        };
        add(&[id.term, id.leader, id.index.0, time.0], &[]);
        match payload {
            Payload::Blank => {}
            Payload::Membership(bytes) => add(&[1], bytes),
            Payload::Control(bytes) => add(&[2], bytes),
            Payload::Runs { topic, note, runs } => {
                add(&[3, topic.0.into()], note);
                for Run { queue, offset, number, count, traits, bytes, .. } in runs {
                    let (queue, count, traits) =
                        (queue.0.into(), (*count).into(), (*traits).into());
                    add(&[queue, *offset, number.0, count, traits], bytes);
                }
            }
        }
        *self = Ledger { entries: self.entries + 1, digest: hasher.finalize() };
    }

    pub fn state(&self) -> Vec<u8> {
        [self.entries.to_le_bytes(), self.digest.to_le_bytes()].concat()
    }
}

#[derive(Default)]
struct Replayer {
    ledger: Ledger,
    replayed: usize,
}

impl Replay for Replayer {
    fn restore(&mut self, state: &[u8]) -> Result<(), String> {
        assert_eq!(self.ledger, Ledger::default(), "a restore comes first, and once");
        let (&[entries, digest], []) = state.as_chunks() else { return Err("bad state".into()) };
        let [entries, digest] = [entries, digest].map(u32::from_le_bytes);
        self.ledger = Ledger { entries, digest };
        Ok(())
    }

    fn apply(&mut self, entry: &Entry) -> Result<(), String> {
        self.ledger.add(entry);
        self.replayed += 1;
        Ok(())
    }
}

#[derive(Debug)]
pub struct Rig {
    pub store: Arc<Store>,
    pub writer: Writer,
    pub flusher: Flusher,
    pub notices: Vec<String>,
    /// Every entry that recovery found or a flush confirmed.
    pub ledger: Ledger,
    /// How many entries recovery read from the log.
    pub replayed: usize,
}

impl Rig {
    pub fn open(disk: &FaultyDisk, options: &Options) -> Result<Rig, StoreError> {
        Rig::open_on(Arc::new(disk.clone()), options)
    }

    pub fn open_on(disk: Arc<dyn Disk>, options: &Options) -> Result<Rig, StoreError> {
        let mut replayer = Replayer::default();
        let Opened { store, writer, flusher, last, notices, unpublished } =
            open(disk, options.clone(), describe, &mut replayer)?;
        let Replayer { mut ledger, replayed } = replayer;
        // A replica's set turns out to have committed all that it holds.
        store.publish(&unpublished);
        unpublished.entries().iter().for_each(|entry| ledger.add(entry));
        assert_eq!(last.map_or(0, |last| last.index.0 + 1), u64::from(ledger.entries));
        Ok(Rig { store, writer, flusher, notices, ledger, replayed })
    }

    pub fn flush(&mut self) -> Result<(), StoreError> {
        let flushed = self.flusher.flush()?;
        self.store.publish(&flushed);
        flushed.entries().iter().for_each(|entry| self.ledger.add(entry));
        Ok(())
    }

    pub fn write(&mut self, entry: Entry) -> Result<(), StoreError> {
        self.writer.append(vec![entry])?;
        self.flush()
    }

    pub fn checkpoint(&self) -> Result<(), StoreError> {
        self.store.cut().map_or(Ok(()), |cut| self.store.checkpoint(cut, &self.ledger.state()))
    }

    pub fn close(self) -> Result<(), StoreError> {
        drop(self.writer);
        self.flusher.close()
    }
}
