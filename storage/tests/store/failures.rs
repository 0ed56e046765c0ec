//! A disk that fails, stalls or fills up while the store runs.

use apogee_storage::*;
use fastrand::Rng;

use crate::model::Model;
use crate::rig::{Ledger, MODES, Rig, names, small};

fn is_stopped<T>(result: Result<T, StoreError>) -> bool {
    matches!(result, Err(StoreError::Stopped { .. }))
}

#[test]
fn one_failed_write_or_sync_stops_the_log_and_is_never_confirmed() -> Result<(), StoreError> {
    for mode in MODES {
        for (nth, fail) in (1..20).flat_map(|nth| {
            [FaultyDisk::fail_nth_write, FaultyDisk::fail_nth_sync].map(|fail| (nth, fail))
        }) {
            let (disk, mut model) = (FaultyDisk::new(), Model::default());
            let mut rig = Rig::open(&disk, &small(mode))?;
            fail(&disk, nth);
            let failure = (0..30).try_for_each(|round| {
                rig.write(model.plain(vec![round + 1; 3000]))?;
                rig.flusher.mark_idle()
            });
            assert!(matches!(failure, Err(StoreError::Io { .. })));
            let confirmed = rig.ledger.entries;
            assert!(is_stopped(rig.writer.append(vec![model.clone().plain("more")])));
            assert!(is_stopped(rig.flusher.flush()));
            assert!(is_stopped(rig.flusher.mark_idle()));
            assert!(is_stopped(rig.close()));
            assert!(Rig::open(&disk.crash(), &small(mode))?.ledger.entries >= confirmed);

            // The page cache still shows what the failed sync lost; a restart must not build on it.
            let mut rig = Rig::open(&disk, &small(mode))?;
            assert!(rig.ledger.entries >= confirmed);
            let mut model = Model::of(&model.entries[..rig.ledger.entries as usize]);
            rig.write(model.plain("after the restart"))?;
            let rig = Rig::open(&disk.crash(), &small(mode))?;
            assert_eq!(rig.ledger, Ledger::of(&model.entries));
        }
    }
    Ok(())
}

#[test]
fn a_failed_read_names_its_file_and_is_never_taken_for_a_torn_write() -> Result<(), StoreError> {
    let ((disk, model), options) = (crate::damage::sample(), small(FlushMode::Sync));
    let rig = Rig::open(&disk, &options)?;
    let before = names(&disk, "");
    disk.fail_reads();
    let unread = model.check(&rig.store, &mut Rng::with_seed(1)).unwrap_err();
    for error in [unread, Rig::open(&disk, &options).unwrap_err()] {
        let is_named = before.iter().any(|name| error.to_string().contains(name));
        assert!(matches!(error, StoreError::Io { .. }) && is_named, "{error}");
    }
    disk.heal();
    assert_eq!(names(&disk, ""), before);
    model.check(&rig.store, &mut Rng::with_seed(1))?;
    assert_eq!(Rig::open(&disk, &options)?.ledger, Ledger::of(&model.entries));
    Ok(())
}

#[test]
fn a_failed_checkpoint_loses_nothing_and_the_next_catches_up() -> Result<(), StoreError> {
    for steps in 0.. {
        let (disk, mut model, mut random) =
            (FaultyDisk::new(), Model::default(), Rng::with_seed(3));
        let mut rig = Rig::open(&disk, &small(FlushMode::Sync))?;
        for round in 0..3 {
            rig.checkpoint()?;
            (0..6 + round).try_for_each(|_| rig.write(model.random(&mut random, 900)))?;
        }
        assert!(rig.store.unwritten_index_bytes() > 0);
        disk.halt_after(steps);
        let finished = rig.checkpoint().is_ok();
        disk.heal();
        model.check(&rig.store, &mut random)?;
        rig.checkpoint()?;
        assert_eq!(rig.store.unwritten_index_bytes(), 0);
        let rig = Rig::open(&disk.crash(), &small(FlushMode::Sync))?;
        assert_eq!((rig.ledger, rig.replayed), (Ledger::of(&model.entries), 0));
        assert_eq!(rig.notices, [""; 0]);
        if finished {
            break;
        }
    }
    Ok(())
}

#[test]
fn a_full_disk_refuses_a_whole_append_with_figures_and_resumes() -> Result<(), StoreError> {
    for mode in MODES {
        let options = Options { flush: mode, ..Options::default() };
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        disk.set_capacity(1 << 20);
        let mut rig = Rig::open(&disk, &options)?;
        let (refused, error) = loop {
            let entries: Vec<_> = (0..3).map(|_| model.plain(vec![1; 20_000])).collect();
            match rig.writer.append(entries.clone()) {
                Ok(()) => rig.flush()?,
                Err(error) => break (entries, error),
            }
        };
        let StoreError::DiskFull { needed_bytes, free_bytes, .. } = error else {
            panic!("{error}")
        };
        assert!(needed_bytes > free_bytes && rig.store.usage().log_bytes > 700_000);

        rig.flusher.mark_idle()?;
        let stored = Model::of(&model.entries[..model.entries.len() - 3]);
        stored.check(&rig.store, &mut Rng::with_seed(1))?;
        assert_eq!(Rig::open(&disk.crash(), &options)?.ledger, Ledger::of(&stored.entries));

        disk.set_capacity(2 << 20);
        rig.writer.append(refused)?;
        rig.flush()?;
        assert_eq!(Rig::open(&disk.crash(), &options)?.ledger, Ledger::of(&model.entries));
    }
    Ok(())
}

#[test]
fn a_stalled_sync_holds_up_neither_appends_nor_reads() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &small(FlushMode::Async))?;
    rig.write(model.plain("readable"))?;
    let readable = model.clone();
    rig.writer.append(vec![model.plain("being flushed")])?;
    std::thread::scope(|scope| {
        let stall = disk.stall_syncs();
        let flushing = scope.spawn(|| rig.flusher.flush());
        stall.wait_for_sync();
        (0..40).try_for_each(|_| rig.writer.append(vec![model.plain(vec![1; 1000])]))?;
        readable.check(&rig.store, &mut Rng::with_seed(1))?;
        drop(stall);
        assert_eq!(flushing.join().unwrap()?.entries(), &model.entries[1..2]);
        Ok(())
    })?;
    assert!(names(&disk, ".log").len() > 2);
    assert_eq!(rig.flusher.flush()?.entries(), &model.entries[2..]);
    Ok(())
}

#[test]
fn an_idle_log_is_marked_once() -> Result<(), StoreError> {
    let disk = FaultyDisk::new();
    let mut rig = Rig::open(&disk, &small(FlushMode::Sync))?;
    rig.flusher.mark_idle()?;
    rig.write(Model::default().plain("one"))?;
    rig.flusher.mark_idle()?;
    let steps = disk.steps();
    rig.flusher.mark_idle()?;
    rig.flush()?;
    assert_eq!(disk.steps(), steps);
    Ok(())
}

#[test]
fn an_entry_that_breaks_the_order_is_refused_with_its_whole_call() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &small(FlushMode::Sync))?;
    let (first, second) = (model.plain("first"), model.plain("second"));
    let empty = model.add(Payload::Blank, 0, 0);
    let runs = vec![Run { number: MessageNumber(9), ..Run::new(QueueId(0), 0, 0, "".into()) }];
    let no_messages = Payload::Runs { topic: TopicId(0), note: "".into(), runs };
    for bad in [
        empty,
        Entry { time: Timestamp(0), ..second.clone() },
        Entry { payload: first.payload.clone(), ..second.clone() },
        Entry { payload: no_messages, ..second.clone() },
    ] {
        let error = rig.writer.append(vec![first.clone(), bad]).unwrap_err();
        assert!(matches!(error, StoreError::InvalidEntry { .. }), "{error}");
    }
    rig.writer.append(vec![first, second])?;
    assert_eq!(rig.flusher.flush()?.entries(), &model.entries[..2]);
    Ok(())
}
