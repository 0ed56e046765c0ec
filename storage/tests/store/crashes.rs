//! Kills and power cuts: what was confirmed stays, and what was cut stays cut.

use apogee_storage::*;
use fastrand::Rng;

use crate::model::Model;
use crate::rig::{Ledger, MODES, Rig, contents, flip, names, overwrite, position_of, small};

/// How many entries must survive a power cut, and how many a kill.
#[derive(Default)]
struct Promised {
    flushed: u32,
    appended: u32,
}

/// Uses the store in every way until the disk halts.
fn work(
    disk: &FaultyDisk,
    options: &Options,
    model: &mut Model,
    promised: &mut Promised,
    seed: u64,
) -> Result<(), StoreError> {
    let mut random = Rng::with_seed(seed);
    let mut rig = Rig::open(disk, options)?;
    for round in 0..24 {
        let entries = (0..random.usize(1..4)).map(|_| model.random(&mut random, 900));
        rig.writer.append(entries.collect())?;
        promised.appended = model.entries.len() as u32;
        if random.u8(..4) > 0 {
            rig.flush()?;
        }
        match random.u8(..6) {
            _ if round == 9 => rig = Rig::open(disk, options)?,
            0 => rig.flusher.mark_idle()?,
            1 | 2 => {
                promised.flushed = rig.ledger.entries;
                rig.checkpoint()?;
            }
            _ => {}
        }
        promised.flushed = rig.ledger.entries;
    }
    rig.close()
}

/// Opens the store, expects a prefix of `model` with `least` entries or more, and returns it.
fn recover(disk: &FaultyDisk, options: &Options, model: &Model, least: u32) -> (Rig, Model) {
    let rig = Rig::open(disk, options).unwrap();
    assert!(rig.ledger.entries >= least, "{} of {least} are left", rig.ledger.entries);
    let kept = Model::of(&model.entries[..rig.ledger.entries as usize]);
    assert_eq!(rig.ledger, Ledger::of(&kept.entries));
    assert!(rig.notices.iter().all(|notice| notice.starts_with("cut ")), "{:?}", rig.notices);
    (rig, kept)
}

#[test]
fn a_crash_at_any_step_keeps_what_was_confirmed() -> Result<(), StoreError> {
    for (seed, mode) in (0..).zip(MODES) {
        let options = small(mode);
        for steps in 0.. {
            println!("{mode:?}, halting after {steps} steps");
            let (disk, mut model) = (FaultyDisk::new(), Model::default());
            let (mut promised, mut random) = (Promised::default(), Rng::with_seed(steps));
            disk.halt_after(steps);
            let finished = work(&disk, &options, &mut model, &mut promised, seed).is_ok();
            disk.heal();

            recover(&disk.crash(), &options, &model, promised.flushed);
            let crashed = disk.crash_with_seed(steps);
            let (mut rig, mut kept) = recover(&crashed, &options, &model, promised.flushed);
            rig.write(kept.random(&mut random, 900))?;
            kept.check(&rig.store, &mut random)?;

            let bare = crashed.crash();
            names(&bare, ".checkpoint").iter().for_each(|name| bare.remove(name).unwrap());
            let (full, _) = recover(&bare, &options, &kept, rig.ledger.entries);
            assert_eq!(full.replayed, kept.entries.len());

            let (_, kept) = recover(&disk, &options, &model, promised.appended);
            recover(&disk.crash(), &options, &model, kept.entries.len() as u32);
            if finished {
                assert!(steps > 150, "the work takes only {steps} steps");
                break;
            }
        }
    }
    Ok(())
}

#[test]
fn crashes_during_recovery_and_one_after_another_lose_nothing() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let (mut disk, mut model, mut promised) = Default::default();
        for _ in 0..6 {
            let options = small(MODES[random.usize(..2)]);
            FaultyDisk::halt_after(&disk, random.u64(..70));
            let _ = work(&disk, &options, &mut model, &mut promised, random.u64(..));
            for _ in 0..3 {
                if random.bool() {
                    disk = disk.crash_with_seed(random.u64(..));
                }
                disk.halt_after(random.u64(..12));
                let _ = Rig::open(&disk, &options);
            }
            disk.heal();
            (_, model) = recover(&disk, &options, &model, promised.flushed);
            promised.flushed = model.entries.len() as u32;
        }
    }
}

#[test]
fn any_subset_of_the_last_groups_sectors_is_cut_to_whole_entries() -> Result<(), StoreError> {
    MODES.into_iter().try_for_each(try_every_subset)
}

fn try_every_subset(mode: FlushMode) -> Result<(), StoreError> {
    let options = small(mode);
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &options)?;
    rig.write(model.plain("confirmed"))?;
    rig.writer.append((1..=4).map(|byte| model.plain(vec![byte; 700])).collect())?;
    let mut questions = 0;
    disk.crash_keeping(|| {
        questions += 1;
        false
    });
    let mut outcomes = std::collections::BTreeSet::new();
    for subset in 0..1u32 << questions {
        let mut bits = (0..).map(|bit| subset >> bit & 1 == 1);
        let crashed = disk.crash_keeping(|| bits.next().unwrap());
        outcomes.insert(recover(&crashed, &options, &model, 1).0.ledger.entries);
    }
    assert_eq!(Vec::from_iter(outcomes), [1, 2, 3, 4, 5]);
    Ok(())
}

#[test]
fn entries_beyond_a_cut_never_come_back() -> Result<(), StoreError> {
    for mode in MODES {
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        let mut rig = Rig::open(&disk, &small(mode))?;
        rig.write(model.plain("confirmed"))?;
        let mut stale = vec![model.plain("stale")];
        stale.extend((0..30).map(|_| model.plain(vec![7; 1000])));
        rig.writer.append(stale)?;
        let segments = names(&disk, ".log");
        assert_eq!(segments.len(), 3);
        flip(&disk, &segments[0], position_of(&disk, &segments[0], b"stale"));

        let (mut rig, mut kept) = recover(&disk, &small(mode), &model, 1);
        assert!(rig.notices[0].contains(&segments[0]));
        rig.write(kept.plain("fresh"))?;
        for seed in 0..20 {
            assert_eq!(recover(&disk.crash_with_seed(seed), &small(mode), &kept, 2).0.replayed, 2);
        }
    }
    Ok(())
}

#[test]
fn a_segment_from_an_abandoned_history_is_not_taken_on() -> Result<(), StoreError> {
    let options = small(FlushMode::Async);
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &options)?;
    rig.writer.append(vec![model.plain("stale"), model.plain(vec![7; 20_000])])?;
    let name = &names(&disk, ".log")[1];
    let stale = contents(&disk, name);

    let (disk, mut model) = (disk.crash(), Model::default());
    Rig::open(&disk, &options)?.write(model.plain("fresh"))?;
    disk.create(name).unwrap();
    overwrite(&disk, name, 0, &stale);
    assert_eq!(Rig::open(&disk, &options)?.ledger, Ledger::of(&model.entries));
    Ok(())
}

#[test]
fn a_power_cut_after_a_kill_during_the_first_start_leaves_a_store() -> Result<(), StoreError> {
    let options = small(FlushMode::Async);
    for steps in 0..10 {
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        disk.halt_after(steps);
        let _ = Rig::open(&disk, &options);
        disk.heal();
        Rig::open(&disk, &options)?.writer.append(vec![model.plain("unflushed")])?;
        for seed in 0..30 {
            recover(&disk.crash_with_seed(seed), &options, &model, 0);
        }
    }
    Ok(())
}

#[test]
fn a_frame_forged_in_a_body_neither_replays_nor_stops_a_start() -> Result<(), StoreError> {
    let options = small(FlushMode::Sync);
    // A twin of this store has the same salt, and yields real frames with high marks.
    let (twin, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&twin, &options)?;
    (0..10).try_for_each(|_| rig.write(model.plain("forged")))?;
    let name = &names(&twin, ".log")[0];
    let frames = &contents(&twin, name)[4096..5200];

    for shift in 0..8 {
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        let mut rig = Rig::open(&disk, &options)?;
        rig.write(model.plain("confirmed"))?;
        rig.writer
            .append(vec![model.plain([&b"carrier "[..], &[0; 8][..shift], frames].concat())])?;
        let body = position_of(&disk, name, b"carrier");
        overwrite(&disk, name, body - 100, &[0; 100]);
        assert_eq!(recover(&disk, &options, &model, 1).0.ledger.entries, 1);
    }
    Ok(())
}

#[test]
fn a_loop_of_restarts_leaves_no_allocated_space_behind() -> Result<(), StoreError> {
    let (mut disk, mut model) = (FaultyDisk::new(), Model::default());
    for round in 0..30 {
        let mut rig = Rig::open(&disk, &Options::default())?;
        let lengths = names(&disk, ".log").into_iter().map(|it| disk.open(&it)?.length());
        assert!(lengths.map(Result::unwrap).all(|length| length == 8192));
        model = Model::of(&model.entries[..rig.ledger.entries as usize]);
        rig.writer.append(vec![model.add(Payload::Blank, 1, 0)])?;
        if round % 3 > 0 {
            rig.flush()?;
        }
        disk = disk.crash_with_seed(round);
    }
    assert!(model.entries.len() >= 20);
    Ok(())
}
