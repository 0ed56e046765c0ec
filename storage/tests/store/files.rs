//! The store on a real file system.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use apogee_storage::*;
use fastrand::Rng;

use crate::model::Model;
use crate::rig::{Ledger, MODES, Rig, flip, names, position_of, small};

fn open(folder: &Path, options: &Options) -> Result<Rig, StoreError> {
    Rig::open_on(Arc::new(FileDisk::open(folder)?), options)
}

#[test]
fn real_files_keep_everything_across_kills_stops_and_modes() -> Result<(), StoreError> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().join("not/there/yet");
    let (mut model, mut random) = (Model::default(), Rng::with_seed(1));
    for round in 0..6 {
        let mut rig =
            open(&folder, &Options { segment_bytes: 3 << 20, ..small(MODES[round % 2]) })?;
        assert_eq!((rig.ledger, &rig.notices[..]), (Ledger::of(&model.entries), &[][..]));
        for step in 0..20 {
            let body_bytes_max = [100, 5000, 200_000][step % 3];
            rig.write(model.random(&mut random, body_bytes_max))?;
            if step % 8 == 0 {
                rig.checkpoint()?;
                rig.flusher.mark_idle()?;
            }
        }
        model.check(&rig.store, &mut random)?;
        if round < 2 {
            rig.write(model.plain(vec![9; 5 << 20]))?;
        }
        rig.writer.append(vec![model.plain("appended and never flushed")])?;
        if round % 3 == 0 {
            rig.close()?;
        }
    }
    Ok(())
}

#[test]
fn a_folder_is_locked_while_its_store_is_open() -> Result<(), StoreError> {
    let folder = tempfile::tempdir().unwrap();
    let rig = open(folder.path(), &Options::default())?;
    let error = FileDisk::open(folder.path()).unwrap_err();
    assert!(matches!(error, StoreError::InUse { .. }) && error.to_string().contains("--data"));
    drop(rig);
    open(folder.path(), &Options::default()).map(drop)
}

#[test]
fn no_other_user_can_read_what_is_stored() -> Result<(), StoreError> {
    let folder = tempfile::tempdir().unwrap();
    let mut rig = open(folder.path(), &small(FlushMode::Sync))?;
    rig.write(Model::default().plain("order 7 paid"))?;
    rig.checkpoint()?;
    let files = fs::read_dir(folder.path()).unwrap();
    let modes: Vec<_> =
        files.map(|file| file.unwrap().metadata().unwrap().mode() & 0o077).collect();
    assert_eq!(modes, [0; 4]);
    Ok(())
}

#[test]
fn a_folder_of_other_files_is_refused_and_left_alone() -> Result<(), StoreError> {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("server.log");
    fs::create_dir(folder.path().join("lost+found")).unwrap();
    fs::write(folder.path().join(".gitkeep"), "").unwrap();
    fs::write(&notes, "mine").unwrap();
    let error = open(folder.path(), &Options::default()).unwrap_err();
    assert!(matches!(error, StoreError::ForeignFolder { example, .. } if example == "server.log"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    assert!(matches!(FileDisk::open(&notes), Err(StoreError::Io { .. })));

    fs::remove_file(&notes).unwrap();
    open(folder.path(), &Options::default())?;
    fs::write(&notes, "mine").unwrap();
    open(folder.path(), &Options::default())?;
    assert!(notes.exists());
    Ok(())
}

#[test]
fn a_mark_far_beyond_a_hole_is_found_in_a_real_file() -> Result<(), StoreError> {
    for flush in MODES {
        let (folder, mut model) = (tempfile::tempdir().unwrap(), Model::default());
        let options = Options { segment_bytes: 4 << 20, ..small(flush) };
        let mut rig = open(folder.path(), &options)?;
        rig.write(model.plain("first"))?;
        rig.write(model.plain([&b"victim"[..], &[0; 300_000]].concat()))?;
        rig.flusher.mark_idle()?;
        drop(rig);
        let disk = FileDisk::open(folder.path())?;
        let name = &names(&disk, ".log")[0];
        flip(&disk, name, position_of(&disk, name, b"victim"));
        let error = Rig::open_on(Arc::new(disk), &options).unwrap_err();
        assert!(matches!(error, StoreError::Damaged { .. }), "{error}");
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn files_shortened_under_a_running_store_cause_errors_and_no_signal() -> Result<(), StoreError> {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), Model::default());
    let disk = Arc::new(FileDisk::open(folder.path())?);
    let options = Options { segment_bytes: 1 << 20, ..small(FlushMode::Async) };
    let mut rig = Rig::open_on(disk.clone(), &options)?;
    for _ in 0..10 {
        rig.write(model.plain(vec![1; 20_000]))?;
        rig.checkpoint()?;
    }
    names(&*disk, ".index").iter().for_each(|name| disk.open(name).unwrap().truncate(0).unwrap());
    model.check(&rig.store, &mut Rng::with_seed(1))?;

    let name = &names(&*disk, ".log")[0];
    disk.open(name).unwrap().truncate(8192).unwrap();
    let error = rig.store.read(TopicId(0), QueueId(0), &[2..3, 4..5], 1).unwrap_err();
    assert!(matches!(&error, StoreError::Damaged { file, .. } if file.ends_with(name)), "{error}");
    let error = rig.write(model.plain("through the mapping")).unwrap_err();
    assert!(error.to_string().contains(name), "{error}");
    Ok(())
}

#[test]
fn an_index_page_that_goes_bad_after_its_check_is_found_by_a_query_and_by_a_merge()
-> Result<(), StoreError> {
    for is_merged in [false, true] {
        let (folder, mut model) = (tempfile::tempdir().unwrap(), Model::default());
        let (disk, mut random) = (Arc::new(FileDisk::open(folder.path())?), Rng::with_seed(1));
        let mut rig = Rig::open_on(disk.clone(), &small(FlushMode::Sync))?;
        for _ in 0..2 {
            (0..5).try_for_each(|_| rig.write(model.random(&mut random, 10)))?;
            rig.checkpoint()?;
        }
        model.check(&rig.store, &mut random)?;
        // The message number of its first run.
        flip(&*disk, &names(&*disk, ".index")[0], 8);
        if is_merged {
            rig.write(model.plain(vec![1; 20_000]))?;
            rig.checkpoint()?;
        } else {
            // That is how long a check counts.
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        model.check(&rig.store, &mut random)?;
    }
    Ok(())
}
