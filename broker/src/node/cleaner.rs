//! The thread that measures the disk and frees what the applied ledger no longer wants.
//!
//! Every node runs one. It rests between steps, so that sends rarely find the disk busy with it,
//! and rests less as room runs out.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

use apogee_storage::{Claim, Cleaner, Keep, MessageNumber, QueueId, Step, TopicId};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{log::Log, retention::is_full};
use crate::engine::{Sequencer, retention};

const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_WHEN_SHORT: Duration = Duration::from_millis(100);
/// The first wait for a checkpoint. It doubles while they take longer.
const PAUSE_FOR_CHECKPOINT: Duration = Duration::from_millis(20);
/// While there is room, a rewrite rests this many times as long as it works.
const REST_PER_WORK: u32 = 7;
/// And the search for something to clean, this many times.
const REST_PER_SURVEY: u32 = 50;

#[derive(Debug)]
pub struct CleanerThread {
    thread: Thread,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl CleanerThread {
    pub fn start(log: Arc<Log>, stopping: CancellationToken) -> Self {
        // The ballast is there before the first send is.
        tend_room(&log);
        let spawned =
            thread::Builder::new().name("cleaner".into()).spawn(move || run(&log, &stopping));
        let handle = spawned.expect("the system allows another thread");
        Self { thread: handle.thread().clone(), handle: Some(handle).into() }
    }

    pub fn wake(&self) {
        self.thread.unpark();
    }

    pub fn join(&self) {
        self.wake();
        if let Some(handle) = self.handle.lock().take() {
            handle.join().expect("the cleaner does not panic");
        }
    }
}

impl Keep for Log {
    fn claim(&self, topic: TopicId, queue: QueueId) -> Claim {
        retention::claim(&self.ledger(), topic, queue)
    }

    fn count_pinned(&self, numbers: Range<u64>, most: u64) -> u64 {
        let numbers = MessageNumber(numbers.start)..MessageNumber(numbers.end);
        self.ledger().transactions().range(numbers).take(most as usize).count() as u64
    }
}

fn tend_room(log: &Log) {
    if let Err(error) = log.store.tend_room() {
        tracing::warn!("{error}");
    }
}

fn run(log: &Log, stopping: &CancellationToken) {
    let is_over = || stopping.is_cancelled() || log.ended.is_cancelled();
    let usual_pause =
        || if log.store.room().shortfall_bytes() > 0 { PAUSE_WHEN_SHORT } else { PAUSE };
    let mut cleaner = Cleaner::new(log.store.clone());
    let (mut tended, mut waited) = (Instant::now(), Duration::ZERO);
    while !is_over() {
        let began = Instant::now();
        let mut resumed = None;
        let mut pace = || {
            if tended.elapsed() >= usual_pause() {
                tend_room(log);
                tended = Instant::now();
            }
            let worked = resumed.map_or(Duration::ZERO, |at: Instant| at.elapsed());
            match log.store.room() {
                room if is_full(room) || is_over() => {}
                room if room.shortfall_bytes() > 0 => {
                    thread::park_timeout(worked.min(PAUSE_WHEN_SHORT))
                }
                _ => thread::park_timeout((worked * REST_PER_WORK).min(PAUSE_WHEN_SHORT)),
            }
            resumed = Some(Instant::now());
            if is_over() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let step = cleaner.step(log, began, &mut pace);
        waited = match step {
            Ok(Step::WantsEntry) if log.sequence(Sequencer::nudge).is_ok() => {
                (waited * 2).clamp(PAUSE_FOR_CHECKPOINT, PAUSE)
            }
            _ => Duration::ZERO,
        };
        let pause = match step {
            Ok(Step::Cleaned) => Duration::ZERO,
            Ok(_) if !waited.is_zero() => waited,
            Ok(_) => (began.elapsed() * REST_PER_SURVEY).clamp(usual_pause(), usual_pause() * 5),
            Err(error) => {
                tracing::warn!("some space cannot be given back for now: {error}");
                PAUSE
            }
        };
        if !is_over() {
            thread::park_timeout(pause);
            tend_room(log);
            tended = Instant::now();
        }
    }
}
