//! What a start makes of particular damage. `every_harm` tries all of it.

use apogee_storage::*;
use fastrand::Rng;

use crate::model::Model;
use crate::rig::{Ledger, Rig, contents, flip, names, overwrite, position_of, small};

fn options() -> Options {
    small(FlushMode::Sync)
}

/// Three segments and two checkpoints, with entries after those, killed while idle.
pub fn sample() -> (FaultyDisk, Model) {
    let (disk, mut model, mut random) = (FaultyDisk::new(), Model::default(), Rng::with_seed(5));
    for segment in 0..3 {
        let mut rig = Rig::open(&disk, &options()).unwrap();
        for entry in 0..4 {
            rig.write(model.random(&mut random, 10)).unwrap();
            if segment < 2 && entry == 2 {
                rig.checkpoint().unwrap();
            }
        }
        rig.flusher.mark_idle().unwrap();
    }
    (disk, model)
}

/// Opens the store and reads everything. Panics at any wrong or missing data.
fn verify(disk: &FaultyDisk, model: &Model) -> Result<Rig, StoreError> {
    let rig = Rig::open(disk, &options())?;
    assert_eq!(rig.ledger, Ledger::of(&model.entries));
    model.check(&rig.store, &mut Rng::with_seed(1))?;
    Ok(rig)
}

#[test]
fn each_kind_of_mark_turns_a_bad_frame_into_a_refusal() -> Result<(), StoreError> {
    for mark in ["none", "later entry", "marker", "clean stop", "next segment"] {
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        let mut rig = Rig::open(&disk, &options())?;
        rig.write(model.plain("the first one."))?;
        rig.write(model.plain("victim"))?;
        match mark {
            "later entry" => rig.writer.append(vec![model.plain("later")])?,
            "marker" => rig.flusher.mark_idle()?,
            "clean stop" => rig.close()?,
            "next segment" => rig.writer.append(vec![model.plain(vec![1; 20_000])])?,
            _ => {}
        }
        let segments = names(&disk, ".log");
        flip(&disk, &segments[0], position_of(&disk, &segments[0], b"victim"));
        let before = contents(&disk, &segments[0]);
        match Rig::open(&disk, &options()) {
            Ok(rig) => assert_eq!((mark, rig.ledger.entries), ("none", 1)),
            Err(StoreError::Damaged { file, position, .. }) if mark != "none" => {
                assert!(file.ends_with(&segments[0]));
                assert_eq!(position, 4096 + 120);
                assert_eq!(contents(&disk, &segments[0]), before);
                assert_eq!(names(&disk, ".log"), segments);
            }
            Err(error) => panic!("{mark}: {error}"),
        }
    }
    Ok(())
}

#[test]
fn the_manifest_vouches_for_the_first_group_of_a_segment() -> Result<(), StoreError> {
    let disk = FaultyDisk::new();
    Rig::open(&disk, &options())?.write(Model::default().plain("victim"))?;
    let name = &names(&disk, ".log")[0];
    flip(&disk, name, position_of(&disk, name, b"victim"));
    let error = Rig::open(&disk, &options()).unwrap_err();
    assert!(matches!(error, StoreError::Damaged { position: 4096, .. }), "{error}");
    Ok(())
}

#[test]
fn garbled_checkpoints_only_lengthen_the_replay() -> Result<(), StoreError> {
    let (disk, model) = sample();
    let checkpoints = names(&disk, ".checkpoint");
    for (garbled, replayed) in [(0, 5), (1, 9), (2, 12)] {
        let damaged = disk.crash();
        checkpoints.iter().rev().take(garbled).for_each(|name| flip(&damaged, name, 20));
        let rig = verify(&damaged, &model)?;
        assert_eq!((rig.replayed, rig.notices.len()), (replayed, garbled));
        rig.checkpoint()?;
        let rig = verify(&damaged, &model)?;
        assert_eq!((rig.replayed, rig.notices.len(), rig.store.usage().segments), (0, 0, 3));
    }
    Ok(())
}

#[test]
fn a_large_index_is_rebuilt_at_a_start_in_a_query_or_in_a_merge() -> Result<(), StoreError> {
    let options = Options { segment_bytes: 1 << 20, ..options() };
    let (disk, mut model, mut random) = (FaultyDisk::new(), Model::default(), Rng::with_seed(2));
    let mut rig = Rig::open(&disk, &options)?;
    for _ in 0..2 {
        (0..150).try_for_each(|_| rig.write(model.random(&mut random, 50)))?;
        rig.checkpoint()?;
    }
    let name = &names(&disk, ".index")[0];
    let sound = contents(&disk, name);
    for finder in ["start", "query", "merge"] {
        let (disk, mut model) = (disk.crash(), model.clone());
        flip(&disk, name, if finder == "start" { sound.len() - 1 } else { 100 });
        let mut rig = Rig::open(&disk, &options)?;
        assert_eq!(rig.notices.len(), usize::from(finder == "start"));
        if finder == "merge" {
            rig.write(model.plain("seals the first segment"))?;
            rig.checkpoint()?;
        }
        model.check(&rig.store, &mut random)?;
        let steps_before = disk.steps();
        model.check(&Rig::open(&disk.crash(), &options)?.store, &mut random)?;
        model.check(&rig.store, &mut random)?;
        assert_eq!(disk.steps(), steps_before, "it is rebuilt once");
    }
    Ok(())
}

#[test]
fn a_manifest_from_the_past_is_refused_before_anything_is_removed() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &options())?;
    rig.write(model.plain("old"))?;
    let old = contents(&disk, "manifest");
    rig.write(model.plain(vec![1; 20_000]))?;
    rig.checkpoint()?;
    disk.open("manifest").unwrap().truncate(0).unwrap();
    overwrite(&disk, "manifest", 0, &old);
    let error = Rig::open(&disk, &options()).unwrap_err();
    assert!(error.to_string().contains("manifest is damaged"), "{error}");
    assert_eq!(names(&disk, ".log").len(), 2);
    Ok(())
}

#[test]
fn a_later_format_is_refused_by_its_version() {
    let (disk, _) = sample();
    for name in ["manifest", &names(&disk, ".checkpoint")[1], &names(&disk, ".log")[0]] {
        let (disk, mut bytes) = (disk.crash(), contents(&disk, name));
        let covered = if name.ends_with(".log") { 68 } else { bytes.len() - 4 };
        bytes[8] = 2;
        let crc = crc32fast::hash(&bytes[..covered]);
        overwrite(&disk, name, 0, &[&bytes[..covered], &crc.to_le_bytes()].concat());
        let error = Rig::open(&disk, &options()).unwrap_err();
        assert!(matches!(error, StoreError::UnknownVersion { version: 2, .. }), "{error}");
    }
}
