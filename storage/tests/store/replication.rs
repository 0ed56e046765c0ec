//! A replica's store: a tail that is synced and not published, cut again and again, under crashes.

use std::sync::Arc;

use apogee_storage::*;
use fastrand::Rng;

use crate::model::{Model, describe};
use crate::rig::small;

/// A replica needs no state here, as its test knows every entry.
struct Stateless;

impl Replay for Stateless {
    fn restore(&mut self, _: &[u8]) -> Result<(), String> {
        Ok(())
    }

    fn apply(&mut self, _: &Entry) -> Result<(), String> {
        Err("an entry after the checkpoint may not be committed".into())
    }
}

fn open_replica(disk: &FaultyDisk) -> Result<Opened, StoreError> {
    open(Arc::new(disk.clone()), small(FlushMode::Sync), describe, &mut Stateless)
}

/// What a crash may leave: a prefix of `log` with `synced` entries or more, or all of `uncut`.
#[derive(Default)]
struct Promise {
    log: Model,
    synced: usize,
    uncut: Option<Vec<Entry>>,
}

fn work(disk: &FaultyDisk, promise: &mut Promise, seed: u64) -> Result<(), StoreError> {
    let mut random = Rng::with_seed(seed);
    let Opened { store, mut writer, mut flusher, mut unpublished, .. } = open_replica(disk)?;
    store.save_seat(Seat { node: 1, ..Seat::default() })?;
    for _ in 0..30 {
        let entries = (0..random.usize(1..5)).map(|_| promise.log.random(&mut random, 3000));
        writer.append(entries.collect())?;
        unpublished.append(flusher.flush()?);
        promise.synced = promise.log.entries.len();
        let held = unpublished.entries().len();
        match random.u8(..5) {
            0 | 1 => store.publish(&unpublished.split_front(random.usize(..=held))),
            2 => {
                let kept = promise.synced - random.usize(1..=held);
                let cut = Model::of(&promise.log.entries[..kept]);
                promise.uncut = Some(std::mem::replace(&mut promise.log, cut).entries);
                promise.synced = kept;
                flusher.truncate(unpublished.cut(&store, LogIndex(kept as u64)).unwrap())?;
                promise.uncut = None;
            }
            3 => store.cut().map_or(Ok(()), |cut| store.checkpoint(cut, &[]))?,
            _ => flusher.mark_idle()?,
        }
    }
    store.publish(&unpublished);
    assert_eq!(read_back(&store)?, promise.log.entries);
    promise.log.check(&store, &mut random)
}

/// The entries that the cleaner has left whole, as a leader reads them for a follower.
pub fn read_back(store: &Store) -> Result<Vec<Entry>, StoreError> {
    let next = |last: Option<LogId>| last.map_or(0, |last| last.index.0 + 1);
    let (start, end) = (next(store.last_cleaned()), next(store.last_published()));
    let mut entries = Vec::new();
    while start + (entries.len() as u64) < end {
        entries.extend(store.entries(start + entries.len() as u64..end, 5000)?);
    }
    Ok(entries)
}

#[test]
fn what_was_cut_stays_cut_and_what_was_synced_stays_whenever_the_power_fails() {
    for seed in 0..4 {
        let whole = FaultyDisk::new();
        work(&whole, &mut Promise::default(), seed).unwrap();
        for steps in 0..whole.steps() {
            let (disk, mut promise) = (FaultyDisk::new(), Promise::default());
            disk.halt_after(steps);
            _ = work(&disk, &mut promise, seed);

            let opened = open_replica(&disk.crash_with_seed(steps)).unwrap();
            opened.store.publish(&opened.unpublished);
            let found = read_back(&opened.store).unwrap();
            let is_kept = found.len() >= promise.synced && promise.log.entries.starts_with(&found);
            assert!(is_kept || promise.uncut.as_ref() == Some(&found), "seed {seed}, step {steps}");
            Model::of(&found).check(&opened.store, &mut Rng::with_seed(steps)).unwrap();
        }
    }
}

#[test]
fn entries_travel_whole_or_not_at_all() {
    let (mut model, mut random) = (Model::default(), Rng::with_seed(1));
    let entries: Vec<_> = (0..12).map(|_| model.random(&mut random, 40)).collect();
    let packed = Entry::pack(entries.iter());
    assert_eq!(Entry::unpack(packed.clone()).as_ref(), Some(&entries));
    assert_eq!(Entry::unpack(packed.slice(..packed.len() - 8)), None);
    for position in 0..packed.len() {
        let mut damaged = packed.to_vec();
        damaged[position] ^= 1;
        // Only padding lies under no checksum.
        assert!(Entry::unpack(damaged.into()).is_none_or(|found| found == entries), "{position}");
    }
}
