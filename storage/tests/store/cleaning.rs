//! The cleaner: what it keeps, what it gives back, and what a crash in its midst leaves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use apogee_storage::*;
use bytes::Bytes;
use fastrand::Rng;

use crate::model::Model;
use crate::rig::*;

/// Low marks. Below them, the key 39 pins a message of topic 7, and its number one of topic 0.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    lows: BTreeMap<(TopicId, QueueId), u64>,
    numbers: BTreeSet<u64>,
}

const PINNING_KEY: u8 = 39;

impl Keep for Marks {
    fn claim(&self, topic: TopicId, queue: QueueId) -> Claim {
        let from = Posting { key: PINNING_KEY.into(), ..Posting::default() };
        let pins = match topic.0 {
            0 => Pins::Numbered,
            7 => Pins::Filed { from, until_key: from.key },
            _ => Pins::None,
        };
        Claim { low: self.lows.get(&(topic, queue)).copied().unwrap_or(0), pins }
    }

    fn count_pinned(&self, numbers: Range<u64>, _: u64) -> u64 {
        self.numbers.range(numbers).count() as u64
    }
}

impl Marks {
    /// Moves each mark some way on, now and then pinning a message that it has not passed yet.
    pub fn advance(&mut self, model: &Model, random: &mut Rng) {
        for (topic, StoredRun { run, .. }) in runs(model) {
            let low = self.lows.entry((topic, run.queue)).or_default();
            if run.offset == *low && random.u8(..30) > 0 {
                self.numbers.extend((topic.0 == 0 && random.u8(..20) == 0).then_some(run.number.0));
                *low = run.offsets().end;
            }
        }
    }

    pub fn wants(&self, topic: TopicId, run: &Run) -> bool {
        let mut keys = run.bytes.chunks(3).take(run.count as usize).map(|message| message[2]);
        run.offsets().end > self.claim(topic, run.queue).low
            || topic.0 == 0 && self.numbers.contains(&run.number.0)
            || topic.0 == 7 && run.traits != 0 && keys.any(|key| key == PINNING_KEY)
    }

    /// Every wanted run is there, and is found in every way. Any other is there whole, or not at all.
    pub fn check(&self, model: &Model, store: &Store) {
        self.try_check(model, store).unwrap();
    }

    pub fn try_check(&self, model: &Model, store: &Store) -> Result<(), StoreError> {
        for (topic, stored) in runs(model) {
            let (run, last) = (&stored.run, u64::from(stored.run.count) - 1);
            let read = store.read(topic, run.queue, &[run.offsets()], 0);
            let place = store.locate(MessageNumber(run.number.0 + last))?;
            let count = store.count(topic, run.queue, run.offsets(), &|_| true)?;
            let key = if run.traits == 0 { 0 } else { run.bytes[2].into() };
            let posting = Posting { key, queue: run.queue, offset: run.offset };
            let is_filed = store.postings(topic, posting, key, 1)? == [posting];
            if matches!(read, Err(StoreError::UnknownOffset { .. })) && !self.wants(topic, run) {
                assert_eq!((place, count, is_filed), (None, 0, false));
            } else {
                assert_eq!(place, Some((topic, run.queue, run.offset + last)));
                assert_eq!((count, is_filed), (last + 1, key != 0));
                assert_eq!(read?, [stored]);
            }
        }
        Ok(())
    }
}

pub fn runs(model: &Model) -> impl Iterator<Item = (TopicId, StoredRun)> {
    model.entries.iter().flat_map(|entry| match &entry.payload {
        Payload::Runs { topic, runs, .. } => runs
            .iter()
            .map(|run| (*topic, StoredRun { run: run.clone(), time: entry.time }))
            .collect(),
        _ => Vec::new(),
    })
}

fn options() -> Options {
    small(FlushMode::Sync)
}

pub fn nudge(rig: &mut Rig, model: &mut Model) -> Result<(), StoreError> {
    rig.write(model.add(Payload::Control(Bytes::new()), 0, 0))?;
    rig.checkpoint()
}

/// Steps until nothing is left to do however long it waits, and gives it the entries that it wants.
pub fn clean(rig: &mut Rig, model: &mut Model, keep: &dyn Keep) -> Result<(), StoreError> {
    let (mut cleaner, mut now, mut idle_steps) =
        (Cleaner::new(rig.store.clone()), Instant::now(), 0);
    for _ in 0..1000 {
        now += Duration::from_secs(10);
        match cleaner.step(keep, now, &mut || ControlFlow::Continue(()))? {
            Step::Idle if idle_steps == 2 => return Ok(()),
            Step::Idle => idle_steps += 1,
            Step::Cleaned => idle_steps = 0,
            Step::WantsEntry => nudge(rig, model)?,
        }
    }
    panic!("the cleaner never comes to rest");
}

/// A store with mostly dead runs in a dozen segments, below two checkpoints.
pub fn sample(seed: u64) -> (FaultyDisk, Model, Marks) {
    let (disk, mut model, mut random) = (FaultyDisk::new(), Model::default(), Rng::with_seed(seed));
    let mut rig = Rig::open(&disk, &options()).unwrap();
    (0..120).for_each(|_| rig.write(model.random(&mut random, 1000)).unwrap());
    (0..2).for_each(|_| nudge(&mut rig, &mut model).unwrap());
    let mut marks = Marks::default();
    (0..2).for_each(|_| marks.advance(&model, &mut random));
    (disk, model, marks)
}

fn stored_bytes(disk: &FaultyDisk) -> u64 {
    names(disk, "").iter().map(|name| disk.open(name).unwrap().length().unwrap()).sum()
}

fn dead_from(low: u64) -> Marks {
    Marks { lows: [((TopicId(0), QueueId(0)), low)].into(), ..Marks::default() }
}

#[test]
fn cleaning_keeps_all_that_is_wanted_through_restarts_and_lost_indexes() -> Result<(), StoreError> {
    for seed in 0..6 {
        let (mut disk, mut model, mut marks) =
            (FaultyDisk::new(), Model::default(), Marks::default());
        let (mut random, mut freed_bytes) = (Rng::with_seed(seed), 0);
        for _ in 0..6 {
            let mut rig = Rig::open(&disk, &small(MODES[seed as usize % 2]))?;
            assert_eq!(rig.ledger, Ledger::of(&model.entries));
            marks.check(&model, &rig.store);
            (0..random.u8(..60)).try_for_each(|_| rig.write(model.random(&mut random, 1000)))?;
            nudge(&mut rig, &mut model)?;
            marks.advance(&model, &mut random);
            clean(&mut rig, &mut model, &marks)?;
            marks.check(&model, &rig.store);
            assert_eq!(rig.store.usage().segments, names(&disk, ".log").len());
            freed_bytes += rig.store.cleaned().freed_bytes;
            disk = disk.crash_with_seed(seed);
            let lost = names(&disk, ".index").into_iter().filter(|_| random.u8(..4) == 0);
            lost.for_each(|name| disk.remove(&name).unwrap());
        }
        assert!(freed_bytes > 20_000, "seed {seed} freed {freed_bytes} bytes");
    }
    Ok(())
}

#[test]
fn a_crash_at_any_step_of_cleaning_loses_nothing_and_leaves_nothing_behind() {
    let (disk, model, marks) = sample(1);
    for steps in 0.. {
        let (disk, mut longer) = (disk.crash(), model.clone());
        let mut rig = Rig::open(&disk, &options()).unwrap();
        nudge(&mut rig, &mut longer).unwrap();
        disk.halt_after(steps);
        let cleaned = clean(&mut rig, &mut longer, &marks);
        for crashed in [disk.crash_with_seed(steps), disk.crash_keeping(|| steps % 2 == 0)] {
            let mut reopened = Rig::open(&crashed, &options()).unwrap();
            let mut model = Model::of(&longer.entries[..reopened.ledger.entries as usize]);
            assert!(reopened.ledger.entries >= rig.ledger.entries, "after {steps} steps");
            assert_eq!(reopened.ledger, Ledger::of(&model.entries));
            marks.check(&model, &reopened.store);
            (0..2).for_each(|_| nudge(&mut reopened, &mut model).unwrap());
            let (logs, indexes) = (names(&crashed, ".log"), names(&crashed, ".index"));
            assert_eq!(logs.len(), reopened.store.usage().segments);
            let has_segment = |index: &String| logs.iter().any(|log| log[..12] == index[..12]);
            assert!(indexes.iter().all(has_segment), "after {steps} steps: {indexes:?}");
        }
        if cleaned.is_ok() {
            let Cleaned { freed_bytes, rewritten_bytes, .. } = rig.store.cleaned();
            assert!(steps > 50 && freed_bytes > 50_000 && rewritten_bytes > 0);
            return;
        }
    }
}

#[test]
fn one_failed_write_or_sync_in_cleaning_loses_nothing_whatever_follows() {
    let ((disk, model, marks), mut failures) = (sample(2), 0);
    for (nth, fail) in (1..20).flat_map(|nth| {
        [(nth, FaultyDisk::fail_nth_sync as fn(&_, _)), (nth, FaultyDisk::fail_nth_write)]
    }) {
        let (disk, mut model) = (disk.crash(), model.clone());
        let mut rig = Rig::open(&disk, &options()).unwrap();
        nudge(&mut rig, &mut model).unwrap();
        let (mut cleaner, mut now) = (Cleaner::new(rig.store.clone()), Instant::now());
        fail(&disk, nth);
        for _ in 0..30 {
            now += Duration::from_secs(100);
            let _ = cleaner.step(&marks, now, &mut || ControlFlow::Continue(()));
        }
        failures += rig.store.cleaned().failures;
        marks.check(&model, &rig.store);
        marks.check(&model, &Rig::open(&disk.crash_with_seed(nth), &options()).unwrap().store);
    }
    assert!(failures > 20, "only {failures} faults struck");
}

#[test]
fn a_cleaned_log_is_never_replayed_in_place_of_its_checkpoints() -> Result<(), StoreError> {
    let (disk, mut model, marks) = sample(3);
    let stale = names(&disk, ".checkpoint").remove(0);
    let (stale_bytes, stale_manifest) = (contents(&disk, &stale), contents(&disk, "manifest"));
    let mut rig = Rig::open(&disk, &options())?;
    (0..10).try_for_each(|_| rig.write(model.add(Payload::Control(vec![1; 4000].into()), 0, 0)))?;
    nudge(&mut rig, &mut model)?;
    clean(&mut rig, &mut model, &marks)?;

    let (damaged, checkpoints) = (disk.crash(), names(&disk, ".checkpoint"));
    flip(&damaged, &checkpoints[1], 20);
    let rig = Rig::open(&damaged.crash(), &options())?;
    assert_eq!((rig.ledger, rig.notices.len()), (Ledger::of(&model.entries), 1));
    marks.check(&model, &rig.store);

    flip(&damaged, &checkpoints[0], 20);
    damaged.create(&stale).unwrap().write(0, &stale_bytes).unwrap();
    let before = names(&damaged, "");
    let error = Rig::open(&damaged, &options()).unwrap_err();
    assert!(matches!(error, StoreError::NoCheckpoint { .. }), "{error}");
    assert_eq!(names(&damaged, ""), before);

    let past = disk.crash();
    past.open("manifest").unwrap().truncate(0).unwrap();
    overwrite(&past, "manifest", 0, &stale_manifest);
    let error = Rig::open(&past, &options()).unwrap_err();
    assert!(error.to_string().contains("manifest is damaged"), "{error}");
    Ok(())
}

#[test]
fn entries_from_the_floor_on_stay_whole() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &options())?;
    (0..100).try_for_each(|_| rig.write(model.plain(vec![1; 1000])))?;
    rig.checkpoint()?;
    assert_eq!(rig.store.last_cleaned(), None);
    for floor in [0, 50, 100] {
        rig.store.keep_from(LogIndex(floor));
        clean(&mut rig, &mut model, &dead_from(100))?;
        let whole_from = rig.store.last_cleaned().map_or(0, |last| last.index.0 + 1);
        assert!((floor.saturating_sub(11)..=floor).contains(&whole_from), "{whole_from}");
        assert_eq!(
            rig.store.last_cleaned(),
            model.entries[..whole_from as usize].last().map(|it| it.id)
        );
        dead_from(whole_from).check(&model, &rig.store);
    }
    assert_eq!(
        Rig::open(&disk.crash(), &options())?.store.last_cleaned(),
        rig.store.last_cleaned()
    );
    Ok(())
}

#[test]
fn one_pinned_message_keeps_only_itself() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &Options { segment_bytes: 256 << 10, ..Options::default() })?;
    for offset in 0..2000 {
        let mut bytes = vec![0; 1000];
        bytes[2] = if offset % 500 == 3 { PINNING_KEY } else { 5 };
        let runs = vec![Run::new(QueueId(0), 1, 4, bytes.into())];
        rig.write(model.add(Payload::Runs { topic: TopicId(7), note: Bytes::new(), runs }, 1, 0))?;
    }
    rig.checkpoint()?;
    let marks = Marks { lows: [((TopicId(7), QueueId(0)), 2000)].into(), ..Marks::default() };
    clean(&mut rig, &mut model, &marks)?;
    marks.check(&model, &rig.store);
    let log_bytes = rig.store.usage().log_bytes;
    assert!(log_bytes < 30_000 && stored_bytes(&disk) < (256 << 10) + 60_000, "{log_bytes}");
    Ok(())
}

#[test]
fn restarts_do_not_pile_up_files() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    for _ in 0..40 {
        let mut rig = Rig::open(&disk, &Options::default())?;
        rig.write(model.plain("one for each start"))?;
        clean(&mut rig, &mut model, &Marks::default())?;
        assert!(names(&disk, "").len() <= 14, "{:?}", names(&disk, ""));
        rig.checkpoint()?;
        rig.close()?;
    }
    Marks::default().check(&model, &Rig::open(&disk, &Options::default())?.store);
    Ok(())
}

#[test]
fn readers_of_wanted_runs_never_notice_the_cleaner() -> Result<(), StoreError> {
    let (disk, mut model, mut marks) = sample(4);
    let mut rig = Rig::open(&disk, &options())?;
    let (store, done, mut random) = (rig.store.clone(), AtomicBool::new(false), Rng::with_seed(4));
    marks.advance(&model, &mut random);
    let wanted: Vec<_> = runs(&model).filter(|(topic, it)| marks.wants(*topic, &it.run)).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (topic, stored) in
                wanted.iter().cycle().take_while(|_| !done.load(Ordering::Relaxed))
            {
                let Run { queue, offset, number, .. } = stored.run;
                assert_eq!(
                    store.read(*topic, queue, &[stored.run.offsets()], 0).unwrap()[0],
                    *stored
                );
                assert_eq!(store.locate(number).unwrap(), Some((*topic, queue, offset)));
            }
        });
        let cleaned = (0..20).try_for_each(|_| {
            (0..8).try_for_each(|_| {
                rig.write(model.add(Payload::Control(vec![1; 4000].into()), 0, 0))
            })?;
            nudge(&mut rig, &mut model)?;
            clean(&mut rig, &mut model, &marks)
        });
        done.store(true, Ordering::Relaxed);
        cleaned
    })?;
    assert!(rig.store.cleaned().rewritten_bytes > 0);
    Ok(())
}

#[test]
fn the_ballast_pays_for_appends_a_restart_and_cleaning_on_a_disk_that_others_filled()
-> Result<(), StoreError> {
    let options = Options { segment_bytes: 256 << 10, ..Options::default() };
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &options)?;
    rig.store.tend_room()?;
    (0..100).try_for_each(|_| rig.write(model.plain(vec![1; 20_000])))?;
    let fill = |disk: &FaultyDisk| disk.set_capacity(stored_bytes(disk));
    fill(&disk);
    rig.store.tend_room()?;
    assert_eq!(rig.store.room().spare_bytes(), 0);
    (0..100)
        .try_for_each(|_| rig.write(model.add(Payload::Control(vec![1; 4000].into()), 0, 0)))?;

    let disk = disk.crash();
    fill(&disk);
    let mut rig = Rig::open(&disk, &options)?;
    nudge(&mut rig, &mut model)?;
    fill(&disk);
    let marks = Marks { numbers: (0..100).step_by(10).collect(), ..dead_from(100) };
    clean(&mut rig, &mut model, &marks)?;
    marks.check(&model, &rig.store);
    assert!(rig.store.usage().log_bytes < 300_000, "{:?}", rig.store.usage());
    Ok(())
}
