//! The index answers as a plain list would, wherever its chunks happen to be.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use apogee_storage::*;
use bytes::Bytes;
use fastrand::Rng;

use crate::model::Model;
use crate::rig::{Ledger, MODES, Rig, names, small};

const TOPIC: TopicId = TopicId(0);
const QUEUE: QueueId = QueueId(0);

#[test]
fn queries_match_a_plain_model_across_cuts_merges_and_restarts() -> Result<(), StoreError> {
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let segment_bytes = [16 << 10, 100 << 10, 1 << 20][seed as usize % 3];
        let options = Options { segment_bytes, ..small(MODES[seed as usize % 2]) };
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        let mut rig = Rig::open(&disk, &options)?;
        let mut waiting = None;
        for _ in 0..120 {
            for _ in 0..random.usize(1..3) {
                let entries = (0..random.usize(..3)).map(|_| model.random(&mut random, 900));
                rig.writer.append(entries.collect())?;
            }
            rig.flush()?;
            match random.u8(..40) {
                0 => (rig, waiting) = (Rig::open(&disk, &options)?, None),
                1..4 => rig.flusher.mark_idle()?,
                4..8 => model.check(&rig.store, &mut random)?,
                8..30 => match waiting.take() {
                    None => waiting = rig.store.cut().map(|cut| (cut, rig.ledger.state())),
                    Some((cut, state)) => rig.store.checkpoint(cut, &state)?,
                },
                _ => {}
            }
        }
        model.check(&rig.store, &mut random)?;
        assert_eq!(rig.ledger, Ledger::of(&model.entries), "seed {seed}");
    }
    Ok(())
}

#[test]
fn queues_longer_than_one_part_of_the_index_read_whole() -> Result<(), StoreError> {
    let (mut model, mut random) = (Model::default(), Rng::with_seed(1));
    let mut rig = Rig::open(&FaultyDisk::new(), &Options::default())?;
    let many = (0..2500).map(|_| Run::new(QUEUE, 1, 1, Bytes::from_static(&[1, 2, 3])));
    let wide = (0..3).map(|tag| Run::new(QUEUE, 20_000, 1, [tag, 1, 0].repeat(20_000).into()));
    let runs = many.chain(wide).collect();
    rig.write(model.add(Payload::Runs { topic: TOPIC, note: Bytes::new(), runs }, 1, 0))?;
    for _ in 0..2 {
        model.check(&rig.store, &mut random)?;
        for _ in 0..2 {
            rig.write(model.plain("next"))?;
            rig.checkpoint()?;
        }
    }
    Ok(())
}

#[test]
fn a_scan_asks_about_each_tag_once_and_stops_when_told() -> Result<(), StoreError> {
    let mut rig = Rig::open(&FaultyDisk::new(), &Options::default())?;
    let runs = vec![Run::new(QUEUE, 1000, 1, [1, 0, 0, 2, 0, 0].repeat(500).into())];
    rig.write(Model::default().add(
        Payload::Runs { topic: TOPIC, note: Bytes::new(), runs },
        1,
        0,
    ))?;
    let (questions, mut spans) = (Cell::new(0), Vec::new());
    let filter = |tag: &str| {
        questions.set(questions.get() + 1);
        tag == "sent"
    };
    rig.store.scan(TOPIC, QUEUE, 0..1000, Some(&filter), &mut |span| {
        spans.push(span.offsets);
        if spans.len() == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    assert_eq!((questions.get(), spans), (3, vec![1..2, 3..4]));
    Ok(())
}

#[test]
fn an_offset_that_is_not_published_is_an_error_and_not_a_gap() -> Result<(), StoreError> {
    let mut model = Model::default();
    let mut rig = Rig::open(&FaultyDisk::new(), &Options::default())?;
    rig.write(model.plain("flushed"))?;
    rig.writer.append(vec![model.plain("only appended")])?;
    for (queue, missing) in [(QUEUE, 1), (QueueId(9), 0)] {
        let error = rig.store.read(TOPIC, queue, &[0..1, 1..2], usize::MAX).unwrap_err();
        assert!(matches!(error, StoreError::UnknownOffset { offset, .. } if offset == missing));
    }
    Ok(())
}

#[test]
fn what_is_called_recent_is_read_without_the_disk() -> Result<(), StoreError> {
    for mode in MODES {
        let (disk, mut model) = (FaultyDisk::new(), Model::default());
        let mut rig = Rig::open(&disk, &small(mode))?;
        for round in 0..40 {
            rig.write(model.plain(vec![round; 1000]))?;
            if round % 4 == 3 {
                rig.checkpoint()?;
            }
        }
        disk.fail_reads();
        let recent: Vec<_> = (0..=40).filter(|&it| rig.store.is_recent(TOPIC, QUEUE, it)).collect();
        assert_eq!(recent, [36, 37, 38, 39, 40]);
        let (newest, oldest) = (36..40, 0..1);
        assert_eq!(rig.store.count(TOPIC, QUEUE, 37..u64::MAX, &|_| true)?, 3);
        assert_eq!(rig.store.read(TOPIC, QUEUE, &[newest], usize::MAX)?.len(), 4);
        assert!(matches!(rig.store.read(TOPIC, QUEUE, &[oldest], 1), Err(StoreError::Io { .. })));
    }
    Ok(())
}

#[test]
fn small_chunks_do_not_pile_up_and_a_sealed_segment_has_one() -> Result<(), StoreError> {
    let (disk, mut model) = (FaultyDisk::new(), Model::default());
    let mut rig = Rig::open(&disk, &Options::default())?;
    for _ in 0..500 {
        rig.write(model.plain("quiet"))?;
        rig.checkpoint()?;
        assert!(names(&disk, ".index").len() < 25);
    }
    let mut rig = Rig::open(&disk, &Options::default())?;
    for _ in 0..2 {
        rig.write(model.plain("in the next segment"))?;
        rig.checkpoint()?;
    }
    assert_eq!((names(&disk, ".index").len(), names(&disk, ".checkpoint").len()), (3, 2));
    model.check(&rig.store, &mut Rng::with_seed(1))
}

#[test]
fn a_checkpoint_is_due_by_bytes_and_later_after_a_large_state() -> Result<(), StoreError> {
    let options = Options { checkpoint_log_bytes: 10_000, ..Options::default() };
    let (mut model, mut rig) = (Model::default(), Rig::open(&FaultyDisk::new(), &options)?);
    assert!(rig.store.cut().is_none());
    for expected in [10, 32] {
        let before = model.entries.len();
        while !rig.store.checkpoint_due() {
            rig.write(model.add(Payload::Control(vec![0; 936].into()), 1, 0))?;
        }
        assert_eq!(model.entries.len() - before, expected);
        rig.store.checkpoint(rig.store.cut().unwrap(), &[0; 2000])?;
        assert!(rig.store.cut().is_none());
    }
    assert_eq!(rig.store.usage(), Usage { log_bytes: 4096 + 42_000, segments: 1 });
    Ok(())
}

#[test]
fn readers_see_every_message_while_chunks_are_cut_and_merged() -> Result<(), StoreError> {
    const MESSAGES: u64 = 1500;
    let mut rig = Rig::open(&FaultyDisk::new(), &small(FlushMode::Sync))?;
    let (store, published) = (rig.store.clone(), AtomicU64::new(0));
    let (cuts, waiting) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| waiting.into_iter().for_each(|cut| store.checkpoint(cut, &[]).unwrap()));
        scope.spawn(|| {
            let mut end = 0;
            while end < MESSAGES {
                end = published.load(SeqCst);
                let offsets = end.saturating_sub(50)..end;
                let runs = store.read(TOPIC, QUEUE, std::slice::from_ref(&offsets), usize::MAX);
                let bodies = runs.unwrap().into_iter().map(|stored| stored.run.bytes);
                assert!(bodies.eq(offsets.map(|offset| offset.to_string())));
                assert_eq!(store.count(TOPIC, QUEUE, 0..end, &|_| true).unwrap(), end);
            }
        });
        let mut model = Model::default();
        for offset in 0..MESSAGES {
            rig.write(model.plain(offset.to_string())).unwrap();
            published.store(offset + 1, SeqCst);
            if offset % 7 == 0 {
                cuts.send(rig.store.cut().unwrap()).unwrap();
            }
        }
        drop(cuts);
    });
    Ok(())
}
