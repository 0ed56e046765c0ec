//! Each byte of each kind of file is flipped, and each file is shortened, swapped and deleted.
//!
//! Whatever is then done with the folder gives the right data, or an error that names the file and
//! a remedy that works. Every harm is met by a start and by reads. The other uses and the remedies
//! take longer, so of the flips only one in `DAMAGE_STRIDE` (23) goes through those.

use std::collections::BTreeMap;
use std::sync::Arc;

use apogee_storage::*;
use fastrand::Rng;

use crate::cleaning::{Marks, clean, nudge, runs};
use crate::damage;
use crate::harm::{Harm, harms, names};
use crate::model::{Model, describe};
use crate::replication::read_back;
use crate::rig::{Ledger, Rig, small};
use crate::snapshots::{Follower, copy, fetch, restore};

type Outcome<T = ()> = Result<T, StoreError>;

/// What a sound store holds.
struct Truth {
    model: Model,
    /// Once the cleaner has been at work.
    marks: Option<Marks>,
}

fn start(disk: &FaultyDisk) -> Outcome<Rig> {
    Rig::open(disk, &small(FlushMode::Sync))
}

impl Truth {
    fn serve(&self, disk: &FaultyDisk) -> Outcome<Rig> {
        let rig = start(disk)?;
        assert_eq!(rig.ledger, Ledger::of(&self.model.entries));
        match &self.marks {
            Some(marks) => marks.try_check(&self.model, &rig.store)?,
            None => self.model.check(&rig.store, &mut Rng::with_seed(1))?,
        }
        Ok(rig)
    }

    fn replicate(&self, disk: &FaultyDisk) -> Outcome {
        let entries = read_back(&start(disk)?.store)?;
        assert!(!entries.is_empty() && self.model.entries.ends_with(&entries));
        Ok(())
    }

    /// A copy that is finished has no damage left to find.
    fn copy(&self, disk: &FaultyDisk) -> Outcome {
        let target = FaultyDisk::new();
        copy(&start(disk)?.store.snapshot()?, &target, Purpose::Restore)?;
        self.serve(&target).unwrap();
        Ok(())
    }

    /// Each start leaves a small segment, and the cleaner rewrites those as one.
    fn rewrite(&self, disk: &FaultyDisk) -> Outcome {
        let (mut model, marks) = (self.model.clone(), self.marks.clone().unwrap_or_default());
        (0..2).try_for_each(|_| start(disk)?.write(model.plain("small")))?;
        let mut rig = start(disk)?;
        nudge(&mut rig, &mut model)?;
        // A step that finds an index damaged rebuilds it, and fails.
        clean(&mut rig, &mut model, &marks).or_else(|_| clean(&mut rig, &mut model, &marks))?;
        assert!(rig.store.cleaned().rewritten_bytes > 0);
        Truth { model, marks: Some(marks) }.serve(&disk.crash()).map(drop)
    }

    /// `verify` finds the damage, and `salvage` keeps each run or says that something is lost.
    fn remedy(&self, disk: &FaultyDisk, suspects: &[String]) {
        let findings = |disk: &FaultyDisk| {
            verify(Arc::new(disk.clone()), &mut Follower::default(), &mut |_| ()).unwrap().findings
        };
        let found = findings(disk);
        let is_named = |it: &Finding| suspects.iter().any(|name| name.starts_with(&it.file));
        assert!(found.iter().any(|it| !it.is_harmless) && found.iter().any(is_named), "{found:?}");

        let (saved, mut follower) = (FaultyDisk::new(), Follower::default());
        saved.set_capacity(1 << 20);
        let (from, to) = (Arc::new(disk.clone()), Arc::new(saved.clone()));
        let lost = salvage(from, to, describe, &mut follower, &mut |_| ()).unwrap().lost;
        assert_eq!(findings(&saved), []);
        let options = small(FlushMode::Sync);
        let opened = open(Arc::new(saved), options, describe, &mut Follower::default()).unwrap();
        for (topic, stored) in runs(&self.model) {
            let run = &stored.run;
            match opened.store.read(topic, run.queue, &[run.offsets()], 0) {
                Err(StoreError::UnknownOffset { .. }) => {
                    let is_wanted = self.marks.as_ref().is_none_or(|it| it.wants(topic, run));
                    assert!(!is_wanted || !lost.is_empty() || follower.has_missed, "a silent loss");
                }
                // With both of these gone, nothing says where a replica's log was cut.
                Ok(cut) if cut[0].run.bytes == "cut" => {
                    assert!(suspects == ["0000000002-0.log", "manifest"] && !lost.is_empty());
                }
                read => assert_eq!(read.unwrap(), [stored]),
            }
        }
    }
}

/// Whether it is an error, which must blame one of `suspects` and name a command.
#[track_caller]
fn is_named_error<T>(outcome: Outcome<T>, suspects: &[String]) -> bool {
    let Err(error) = outcome else { return false };
    let file = match &error {
        StoreError::Damaged { file, .. } | StoreError::Missing { file } => {
            file.file_name().unwrap().to_str().unwrap()
        }
        StoreError::DamagedCopy { name, .. } => name,
        StoreError::NoCheckpoint { tried, .. } => &tried[0],
        _ => panic!("{error}"),
    };
    // A part's name begins with that of the file which it is to be.
    assert!(suspects.iter().any(|name| name.starts_with(file)), "{error}");
    assert!(error.to_string().contains("`apogee store "), "{error}");
    true
}

/// Puts a harmed copy of `disk` to `check`, with the files touched and whether to be thorough. That
/// says whether the harm was fatal. Returns the kinds of file to which a harm of their own was.
fn for_every_harm(
    disk: &FaultyDisk,
    check: impl Fn(&FaultyDisk, &[String], bool) -> bool,
) -> Vec<String> {
    let stride: usize = std::env::var("DAMAGE_STRIDE").map_or(23, |it| it.parse().unwrap());
    let (mut counts, mut fatal) = ([0; 3], BTreeMap::<_, usize>::new());
    for (nth, (name, harm)) in harms(disk).into_iter().enumerate() {
        let damaged = disk.crash();
        let suspects = harm.inflict(&damaged, &name);
        let is_thorough = nth % stride == 0 || !matches!(harm, Harm::Flip(_));
        let checking = std::panic::AssertUnwindSafe(|| check(&damaged, &suspects, is_thorough));
        let is_fatal = std::panic::catch_unwind(checking);
        let is_fatal = is_fatal.unwrap_or_else(|_| panic!("after {harm:?} of {name}"));
        if is_fatal && suspects.len() == 1 {
            *fatal.entry(name.rsplit('.').next().unwrap().to_owned()).or_default() += 1;
        }
        counts = [
            counts[0] + 1,
            counts[1] + usize::from(is_thorough),
            counts[2] + usize::from(is_fatal),
        ];
    }
    let [all, thorough, refused] = counts;
    println!("{all} harms, {thorough} with every use; {refused} errors, by file {fatal:?}");
    fatal.into_keys().collect()
}

/// Only harm to the log and the manifest is fatal.
fn harm_a_store(disk: &FaultyDisk, truth: &Truth) {
    let fatal = for_every_harm(disk, |disk, suspects, is_thorough| {
        let mut is_fatal = is_named_error(truth.serve(&disk.crash()), suspects);
        if is_thorough {
            for other_use in [Truth::replicate, Truth::copy, Truth::rewrite] {
                is_fatal |= is_named_error(other_use(truth, &disk.crash()), suspects);
            }
            is_fatal.then(|| truth.remedy(disk, suspects));
        }
        is_fatal
    });
    assert_eq!(fatal, ["log", "manifest"]);
}

/// A rewritten segment, two checkpoints that nothing else can replace, and an open segment.
fn cleaned_sample() -> (FaultyDisk, Truth) {
    let (disk, mut model, mut random) = (FaultyDisk::new(), Model::default(), Rng::with_seed(7));
    let mut rig = start(&disk).unwrap();
    (0..5).for_each(|_| rig.write(model.random(&mut random, 10)).unwrap());
    rig.write(model.add(Payload::Control(vec![0; 8000].into()), 0, 0)).unwrap();
    let mut rig = start(&disk).unwrap();
    let marks = Marks::default();
    nudge(&mut rig, &mut model).and_then(|()| clean(&mut rig, &mut model, &marks)).unwrap();
    rig.write(model.plain("after the checkpoints")).unwrap();
    rig.flusher.mark_idle().unwrap();
    assert_eq!(names(&disk, "-1.log").len(), 1);
    (disk, Truth { model, marks: Some(marks) })
}

#[test]
fn any_harm_to_a_store_gives_the_right_data_or_an_error_whose_remedy_works() {
    let (disk, model) = damage::sample();
    harm_a_store(&disk, &Truth { model, marks: None });
}

#[test]
fn any_harm_to_a_cleaned_store_gives_the_right_data_or_an_error_whose_remedy_works() {
    let (disk, truth) = cleaned_sample();
    harm_a_store(&disk, &truth);
}

#[test]
fn any_harm_to_a_replica_spares_its_vote_and_its_uncommitted_entries_or_is_an_error() {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let vote = Some(Vote { term: 9, leader: 3, committed: true });
    let seat = Seat { set: 1, node: 2, voter: 3, vote, founding_entries: 0 };
    let mut rig = start(&disk).unwrap();
    rig.store.save_seat(seat).and_then(|()| rig.write(model.plain("committed"))).unwrap();
    rig.checkpoint().unwrap();
    // A new leader cuts the second of these, and sends another.
    let kept = model.plain("kept");
    rig.writer.append(vec![kept, model.clone().plain("cut")]).unwrap();
    let cut = rig.flusher.flush().unwrap().cut(&rig.store, LogIndex(2)).unwrap();
    rig.flusher.truncate(cut).unwrap();
    rig.writer.append(vec![model.plain("in its place")]).unwrap();
    rig.flusher.flush().and_then(|_| rig.flusher.mark_idle()).unwrap();

    let truth = Truth { model, marks: None };
    harm_a_store(&disk, &truth);
    for_every_harm(&disk, |disk, _, _| {
        start(disk).inspect(|rig| assert_eq!(rig.store.seat(), Some(seat))).is_err()
    });
}

#[test]
fn any_harm_to_a_backup_is_restored_right_or_an_error_whose_remedy_works() {
    let ((disk, truth), backup) = (cleaned_sample(), FaultyDisk::new());
    copy(&start(&disk).unwrap().store.snapshot().unwrap(), &backup, Purpose::Backup).unwrap();
    let fatal = for_every_harm(&backup, |backup, suspects, is_thorough| {
        let restored = match restore(&backup.crash()) {
            // Without its catalog it is a data folder like any other.
            Err(StoreError::NoBackup { .. }) if suspects == ["backup"] => Ok(backup.crash()),
            restored => restored,
        };
        let is_fatal = is_named_error(restored.map(|it| truth.serve(&it).unwrap()), suspects);
        (is_fatal && is_thorough).then(|| truth.remedy(backup, suspects));
        is_fatal
    });
    assert_eq!(fatal, ["backup", "checkpoint", "log"]);
}

#[test]
fn any_harm_to_the_parts_of_a_snapshot_is_mended_when_the_copy_goes_on() {
    let ((disk, truth), target) = (cleaned_sample(), FaultyDisk::new());
    let snapshot = start(&disk).unwrap().store.snapshot().unwrap();
    fetch(&snapshot, &target, Purpose::Restore).unwrap();
    target.sync_names().unwrap();
    assert!(names(&target, ".part").len() >= 5);
    for_every_harm(&target, |target, _, _| {
        copy(&snapshot, target, Purpose::Restore).unwrap();
        truth.serve(target).unwrap();
        false
    });
}

#[test]
fn any_harm_amid_an_installation_gives_the_right_data_or_an_error_whose_remedy_works() {
    let (disk, truth) = cleaned_sample();
    let snapshot = start(&disk).unwrap().store.snapshot().unwrap();
    let halted = (0..).find_map(|steps| {
        let target = FaultyDisk::new();
        let (receiver, _) = fetch(&snapshot, &target, Purpose::Restore).unwrap();
        target.halt_after(steps);
        receiver.install().unwrap_err();
        (!names(&target, "install").is_empty()).then(|| target.crash_keeping(|| true))
    });
    let fatal = for_every_harm(&halted.unwrap(), |target, suspects, is_thorough| {
        let served = truth.serve(target);
        if suspects.iter().any(|name| name == "install") {
            let error = served.unwrap_err();
            assert!(matches!(error, StoreError::UnfinishedCopy { .. }), "{error}");
            copy(&snapshot, target, Purpose::Restore).unwrap();
            truth.serve(target).unwrap();
            return true;
        }
        // Nothing says which checkpoint there should have been.
        let is_checkpoint = suspects.iter().any(|name| name.contains(".checkpoint"));
        if is_checkpoint
            && matches!(&served, Err(StoreError::NoCheckpoint { tried, .. }) if tried.is_empty())
        {
            return true;
        }
        let is_fatal = is_named_error(served, suspects);
        (is_fatal && is_thorough).then(|| truth.remedy(target, suspects));
        is_fatal
    });
    assert_eq!(fatal, ["install", "part"]);
}
