//! Copying a store while it goes on.

use std::sync::Arc;

use apogee_storage::*;
use fastrand::Rng;

use crate::cleaning::{clean, sample};
use crate::model::{Model, describe};
use crate::rig::{Ledger, MODES, Rig, flip, names, position_of, small};

struct Source {
    disk: FaultyDisk,
    rig: Rig,
    model: Model,
    random: Rng,
}

impl Source {
    fn new(flush: FlushMode, seed: u64) -> Source {
        let disk = FaultyDisk::new();
        // Every such disk draws the same numbers, and two stores must not share their salts.
        (0..seed * 1000).for_each(|_| _ = disk.random());
        let rig = Rig::open(&disk, &small(flush)).unwrap();
        Source { disk, rig, model: Model::default(), random: Rng::with_seed(seed) }
    }

    fn grow(&mut self, entries: usize) {
        for _ in 0..entries {
            self.rig.write(self.model.random(&mut self.random, 900)).unwrap();
            if self.random.u8(..9) == 0 {
                self.rig.checkpoint().unwrap();
            }
        }
    }

    fn freeze(&self) -> (Snapshot, Vec<Entry>) {
        (self.rig.store.snapshot().unwrap(), self.model.entries.clone())
    }
}

/// Returns the receiver with everything in it, and how many bytes it asked for.
pub fn fetch(
    snapshot: &Snapshot,
    to: &FaultyDisk,
    purpose: Purpose,
) -> Result<(Receiver, u64), StoreError> {
    let mut receiver = Receiver::begin(Arc::new(to.clone()), &snapshot.catalog(), purpose)?;
    let mut fetched_bytes = 0;
    while let Some(Wanted { name, range }) = receiver.wanted()? {
        let bytes = snapshot.read(&name, range.start..range.end.min(range.start + 5001))?;
        fetched_bytes += bytes.len() as u64;
        receiver.write(&bytes)?;
    }
    Ok((receiver, fetched_bytes))
}

pub fn copy(snapshot: &Snapshot, to: &FaultyDisk, purpose: Purpose) -> Result<u64, StoreError> {
    let (receiver, fetched_bytes) = fetch(snapshot, to, purpose)?;
    receiver.install().map(|()| fetched_bytes)
}

fn open(disk: &FaultyDisk) -> Result<Rig, StoreError> {
    Rig::open(disk, &small(FlushMode::Sync))
}

pub fn restore(backup: &FaultyDisk) -> Result<FaultyDisk, StoreError> {
    // A start finishes an installation, and then refuses the folder.
    open(backup).err();
    let restored = FaultyDisk::new();
    copy(&Snapshot::of_backup(Arc::new(backup.clone()))?, &restored, Purpose::Restore)?;
    Ok(restored.crash())
}

#[track_caller]
fn assert_holds(disk: &FaultyDisk, entries: &[Entry]) {
    let rig = open(disk).unwrap();
    assert_eq!((rig.ledger, &rig.notices[..]), (Ledger::of(entries), &[][..]));
    Model::of(entries).check(&rig.store, &mut Rng::with_seed(1)).unwrap();
}

#[test]
fn a_snapshot_holds_exactly_what_was_published_however_the_store_goes_on() {
    for (seed, flush) in (0..30).zip(MODES.into_iter().cycle()) {
        let mut source = Source::new(flush, seed);
        source.grow(seed as usize * 3);
        let entries = source.model.entries.clone();
        let unpublished = (0..seed).map(|_| source.model.random(&mut source.random, 900));
        source.rig.writer.append(unpublished.collect()).unwrap();
        let flushed = source.rig.flusher.flush().unwrap();
        let snapshot = source.rig.store.snapshot().unwrap();
        source.rig.store.publish(&flushed);
        source.grow(40);
        // As the cleaner may.
        names(&source.disk, ".log").iter().take(2).for_each(|it| source.disk.remove(it).unwrap());

        assert_eq!(snapshot.summary().last, entries.last().map(|entry| entry.id));
        let target = FaultyDisk::new();
        assert_eq!(copy(&snapshot, &target, Purpose::Restore).unwrap(), snapshot.summary().bytes);
        assert_holds(&target.crash(), &entries);
    }
}

#[test]
fn a_repeated_backup_fetches_only_what_is_new_and_keeps_nothing_stale() {
    let (mut source, backup) = (Source::new(FlushMode::Sync, 1), FaultyDisk::new());
    source.grow(300);
    let whole_bytes = copy(&source.freeze().0, &backup, Purpose::Backup).unwrap();
    assert!(copy(&source.freeze().0, &backup, Purpose::Backup).unwrap() < whole_bytes / 100);

    source.rig.write(source.model.plain("one more")).unwrap();
    let unchanged_bytes = copy(&source.freeze().0, &backup, Purpose::Backup).unwrap()
        - copy(&source.freeze().0, &backup, Purpose::Backup).unwrap();
    assert_eq!(unchanged_bytes, 120, "the one frame");

    source.grow(30);
    let (snapshot, entries) = source.freeze();
    assert!(copy(&snapshot, &backup, Purpose::Backup).unwrap() < whole_bytes / 4);
    assert_eq!(names(&backup, "").len(), snapshot.summary().files + 2, "manifest and backup");
    assert_holds(&restore(&backup).unwrap(), &entries);
}

#[test]
fn a_backup_cut_short_at_any_step_leaves_the_old_one_or_the_new_and_can_be_resumed() {
    let (mut source, earlier) = (Source::new(FlushMode::Sync, 2), FaultyDisk::new());
    source.grow(25);
    let (snapshot, old) = source.freeze();
    copy(&snapshot, &earlier, Purpose::Backup).unwrap();
    source.grow(25);
    let (snapshot, new) = source.freeze();
    let mut outcomes = [0, 0];
    for steps in 0.. {
        let backup = earlier.crash();
        backup.halt_after(steps);
        if copy(&snapshot, &backup, Purpose::Backup).is_ok() {
            break;
        }
        for seed in 0..3 {
            let backup = backup.crash_with_seed(seed);
            let restored = restore(&backup.crash_keeping(|| true)).unwrap();
            let is_new = open(&restored).unwrap().ledger == Ledger::of(&new);
            assert_holds(&restored, if is_new { &new } else { &old });
            outcomes[usize::from(is_new)] += 1;
            copy(&snapshot, &backup, Purpose::Backup).unwrap();
            assert_holds(&restore(&backup.crash()).unwrap(), &new);
        }
    }
    assert!(outcomes.iter().all(|&count| count > 10), "{outcomes:?}");
}

#[test]
fn a_restore_cut_short_at_any_step_never_opens_in_part_and_keeps_what_it_fetched() {
    let mut source = Source::new(FlushMode::Async, 3);
    source.grow(40);
    let (snapshot, entries) = source.freeze();
    let mut least_bytes = u64::MAX;
    for steps in 0.. {
        let target = FaultyDisk::new();
        target.halt_after(steps);
        if copy(&snapshot, &target, Purpose::Restore).is_ok() {
            break;
        }
        let target = target.crash_with_seed(steps);
        if !names(&target, "").is_empty() {
            match open(&target) {
                Err(StoreError::UnfinishedCopy { .. }) => {
                    least_bytes =
                        least_bytes.min(copy(&snapshot, &target, Purpose::Restore).unwrap());
                }
                opened => drop(opened.unwrap()),
            }
            assert_holds(&target, &entries);
        }
    }
    assert!(least_bytes < snapshot.summary().bytes / 20, "{least_bytes}");
}

#[test]
fn a_replica_receives_while_its_store_is_open_and_a_crash_leaves_one_store_or_the_other() {
    let (mut leader, mut follower) = (Source::new(MODES[0], 4), Source::new(MODES[0], 5));
    leader.grow(30);
    follower.grow(40);
    let (snapshot, new) = leader.freeze();
    fetch(&snapshot, &follower.disk, Purpose::Replace).unwrap();
    follower.grow(20);
    follower.rig.close().unwrap();
    for steps in 0.. {
        let disk = follower.disk.crash();
        disk.halt_after(steps);
        let copied = copy(&snapshot, &disk, Purpose::Replace);
        let disk = disk.crash_with_seed(steps);
        let is_new = copied.is_ok() || open(&disk).unwrap().ledger == Ledger::of(&new);
        assert_holds(&disk, if is_new { &new } else { &follower.model.entries });
        if let Ok(fetched_bytes) = copied {
            return assert!(fetched_bytes < snapshot.summary().bytes / 10);
        }
    }
}

#[test]
fn a_copy_replaces_nothing_that_it_was_not_meant_to() {
    let (mut source, mut other) = (Source::new(MODES[0], 6), Source::new(MODES[0], 7));
    source.grow(10);
    other.grow(30);
    let (earlier, backup, foreign) = (source.freeze().0, FaultyDisk::new(), FaultyDisk::new());
    source.grow(10);
    let (later, entries) = source.freeze();
    copy(&later, &backup, Purpose::Backup).unwrap();
    foreign.create("notes.txt").unwrap();
    for (snapshot, disk, purpose, expected) in [
        (&earlier, &backup, Purpose::Backup, "a later backup of this store"),
        (&other.freeze().0, &backup, Purpose::Backup, "a backup of another store"),
        (&later, &backup, Purpose::Restore, "a backup"),
        (&later, &other.disk, Purpose::Backup, "a broker's data"),
        (&later, &other.disk, Purpose::Restore, "a broker's data"),
        (&later, &foreign, Purpose::Backup, "other files"),
    ] {
        let refused = copy(snapshot, disk, purpose).unwrap_err();
        assert!(
            matches!(refused, StoreError::Occupied { holds, .. } if holds == expected),
            "{refused}"
        );
    }
    assert!(matches!(open(&backup), Err(StoreError::IsBackup { .. })));
    assert_holds(&restore(&backup).unwrap(), &entries);
}

#[test]
fn a_damaged_segment_fails_the_backup_and_a_damaged_index_does_not() {
    let mut source = Source::new(MODES[0], 8);
    source.rig.write(source.model.plain("order 7 paid")).unwrap();
    source.grow(60);
    source.rig.checkpoint().unwrap();
    names(&source.disk, ".index").iter().for_each(|name| flip(&source.disk, name, 9));
    let (target, (snapshot, entries)) = (FaultyDisk::new(), source.freeze());
    copy(&snapshot, &target, Purpose::Restore).unwrap();
    assert!(!open(&target).unwrap().notices.is_empty());
    assert_holds(&target, &entries);

    let (first, backup) = (&names(&source.disk, ".log")[0], FaultyDisk::new());
    flip(&source.disk, first, position_of(&source.disk, first, b"order 7"));
    let refused = copy(&source.freeze().0, &backup, Purpose::Backup).unwrap_err();
    assert!(matches!(&refused, StoreError::DamagedCopy { name, .. } if name == first), "{refused}");
    assert!(matches!(restore(&backup), Err(StoreError::UnfinishedCopy { .. })));
}

#[test]
fn a_snapshot_outlives_a_cleaning_and_a_backup_follows_it() {
    for seed in 0..4 {
        let ((disk, mut model, marks), backup) = (sample(seed), FaultyDisk::new());
        let mut rig = open(&disk).unwrap();
        let (before, entries) = (rig.store.snapshot().unwrap(), model.entries.clone());
        clean(&mut rig, &mut model, &marks).unwrap();
        copy(&before, &backup, Purpose::Backup).unwrap();
        assert_holds(&restore(&backup).unwrap(), &entries);

        let after = rig.store.snapshot().unwrap();
        assert!(after.summary().bytes < before.summary().bytes);
        copy(&after, &backup, Purpose::Backup).unwrap();
        assert_eq!(names(&backup, ".log"), names(&disk, ".log"));
        let restored = open(&restore(&backup).unwrap()).unwrap();
        assert_eq!((restored.ledger, restored.notices), (rig.ledger, vec![]));
        marks.check(&model, &restored.store);
    }
}

/// Keeps the state of a checkpoint, and counts what follows it.
#[derive(Default)]
pub struct Follower {
    state: Vec<u8>,
    new_entries: usize,
    pub has_missed: bool,
}

impl Salvager for Follower {
    fn restore(&mut self, state: &[u8]) -> Result<(), String> {
        self.state = state.into();
        Ok(())
    }

    fn see(&mut self, _: &Entry, is_new: bool) {
        self.new_entries += usize::from(is_new);
    }

    fn miss(&mut self) {
        self.has_missed = true;
    }

    fn finish(&mut self, _: &Store) -> Result<Vec<u8>, StoreError> {
        Ok(self.state.clone())
    }
}

impl Replay for Follower {
    fn restore(&mut self, state: &[u8]) -> Result<(), String> {
        Salvager::restore(self, state)
    }

    fn apply(&mut self, _: &Entry) -> Result<(), String> {
        Ok(())
    }
}

#[test]
fn a_cleaned_store_is_sound_and_a_salvage_of_it_opens_whole_or_not_at_all() {
    let (disk, mut model, marks) = sample(0);
    let mut rig = open(&disk).unwrap();
    clean(&mut rig, &mut model, &marks).unwrap();
    rig.checkpoint().unwrap();
    rig.close().unwrap();
    let verified = verify(Arc::new(disk.clone()), &mut Follower::default(), &mut |_| ()).unwrap();
    assert_eq!(verified.findings, []);

    disk.remove("manifest").unwrap();
    let salvage_into = |target: &FaultyDisk| {
        let (from, to, mut follower) = (disk.clone(), target.clone(), Follower::default());
        let lost =
            salvage(Arc::new(from), Arc::new(to), describe, &mut follower, &mut |_| ())?.lost;
        assert_eq!((lost, follower.has_missed), (vec![], false));
        assert_eq!(follower.new_entries, 1, "only the closing entry is new");
        Ok::<_, StoreError>(())
    };
    for steps in 0.. {
        let target = FaultyDisk::new();
        target.halt_after(steps);
        let is_done = salvage_into(&target).is_ok();
        let target = target.crash_with_seed(steps);
        if names(&target, "").is_empty() {
            continue;
        }
        let open = || {
            let options = small(FlushMode::Sync);
            apogee_storage::open(
                Arc::new(target.clone()),
                options,
                describe,
                &mut Follower::default(),
            )
        };
        if matches!(open(), Err(StoreError::UnfinishedCopy { .. })) && !is_done {
            salvage_into(&target).unwrap();
        }
        marks.check(&model, &open().unwrap().store);
        if is_done {
            break;
        }
    }
}
