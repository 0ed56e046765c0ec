//! The threads that carry entries from the sequencer to the disk and on to the ledger.
//!
//! The writer takes everything that was sequenced while it was busy as one group, so one sync serves
//! all who wait and nobody waits for a timer. With sync flush it also syncs and applies. With async
//! flush it only appends, and a flusher thread follows behind. A third thread writes checkpoints.
//!
//! The first failed write or sync ends the log: nothing after it is confirmed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use apogee_storage::{Disk, Entry, FlushMode, Flushed, Flusher, Options, StoreError, Writer};
use parking_lot::Mutex;

use super::retention::is_full;
use super::{
    checkpointer::Checkpointer,
    log::{Log, system_now},
};
use crate::engine::{
    Error, Ledger, Result, Sequencer, Settings, clock::Clock, index, ledger::Touched,
};

/// After this long without a write, the log records that its last group is synced.
const IDLE: Duration = Duration::from_millis(100);
/// With async flush, how long entries stay unsynced while nobody waits for them.
const SYNC_PAUSE: Duration = Duration::from_millis(50);

/// What [`write_lone_groups`] takes for lone, and for a run of quick syncs.
const LONE_BYTES_MAX: usize = 16 << 10;
const QUICK_SYNC: Duration = Duration::from_millis(1);
const QUICK_GROUPS_MIN: u32 = 16;

type Stored<T> = std::result::Result<T, StoreError>;

#[derive(Debug)]
pub struct Threads {
    writer: JoinHandle<()>,
}

pub fn start(
    disk: Arc<dyn Disk>,
    options: Options,
    settings: Arc<Settings>,
) -> Stored<(Arc<Log>, Threads)> {
    let (mut ledger, flush) = (Ledger::default(), options.flush);
    let opened = apogee_storage::open(disk.clone(), options, index::describe, &mut ledger)?;
    if let Some(seat) = opened.store.seat() {
        return Err(StoreError::InSet { folder: disk.path().into(), node: seat.node });
    }
    opened.notices.iter().for_each(|notice| tracing::warn!("{notice}"));
    let mut clock = Clock::new(system_now(), None, ledger.time());
    let mut sequencer =
        Sequencer::new(settings, ledger.clone(), opened.last, clock.read(system_now()).time);
    let first_entries = sequencer.take_entries();
    let log =
        Arc::new(Log::new(opened.store, Arc::new(ledger.into()), Arc::default(), sequencer, clock));

    // The new term must be durable before any message number of it is given out.
    let mut writer = opened.writer;
    let mut committer = Committer::new(log.clone(), opened.flusher);
    writer.append(first_entries)?;
    committer.commit(0)?;

    let own_log = log.clone();
    let write: Box<dyn FnOnce() -> Stored<()> + Send> = match flush {
        FlushMode::Sync => {
            let pipeline =
                Arc::new(Mutex::new(Some(Pipeline { writer, committer, quick_groups: 0 })));
            tokio::spawn(write_lone_groups(log.clone(), pipeline.clone()));
            Box::new(move || write_synced(&own_log, &pipeline))
        }
        FlushMode::Async => Box::new(move || write_unsynced(&own_log, writer, committer)),
    };
    let own_log = log.clone();
    let writer =
        spawn("writer", move || own_log.end(write().map_or_else(failure, |()| Error::Stopping)));
    Ok((log, Threads { writer }))
}

impl Threads {
    /// Closes the inbox, and waits until all that it held is durable and checkpointed.
    pub fn finish(self, log: &Log) -> Result<()> {
        log.inbox.lock().closed.get_or_insert(Error::Stopping);
        log.inbox_filled.notify_one();
        self.writer.join().expect("the writer does not panic");
        log.marks
            .borrow()
            .failure
            .clone()
            .filter(|failure| *failure != Error::Stopping)
            .map_or(Ok(()), Err)
    }
}

/// With sync flush: all that a group passes through. `None` once the writer thread has ended.
type SharedPipeline = Arc<Mutex<Option<Pipeline>>>;

struct Pipeline {
    writer: Writer,
    committer: Committer,
    /// How many groups in a row were lone and synced quickly.
    quick_groups: u32,
}

impl Pipeline {
    fn write_next_group(&mut self, log: &Log, may_wait: bool) -> Stored<()> {
        let (entries, cost_bytes) = log.inbox.lock().take_group();
        if entries.is_empty() {
            return self.committer.idle();
        }
        let (lone, began) = (is_lone(entries.len(), cost_bytes), Instant::now());
        append(log, &mut self.writer, entries, may_wait)?;
        let flushed = self.committer.flusher.flush()?;
        let took = began.elapsed();
        log.meters.syncs.observe(took);
        let quick = lone && took < QUICK_SYNC;
        self.quick_groups = if quick { self.quick_groups.saturating_add(1) } else { 0 };
        log.sending_alone.store(self.quick_groups >= QUICK_GROUPS_MIN, Ordering::Relaxed);
        self.committer.apply(flushed, cost_bytes);
        Ok(())
    }
}

/// If another program has taken even the reserve, requests wait until it gives some back.
fn append(log: &Log, writer: &mut Writer, entries: Vec<Entry>, may_wait: bool) -> Stored<()> {
    let mut has_told = false;
    while may_wait && is_full(log.store.room()) && log.inbox.lock().closed.is_none() {
        match writer.append(entries.clone()) {
            Err(full @ StoreError::DiskFull { .. }) => {
                if !std::mem::replace(&mut has_told, true) {
                    tracing::error!("the reserve is used up, so even acks wait: {full}");
                }
                thread::sleep(IDLE);
            }
            appended => return appended,
        }
    }
    writer.append(entries)
}

fn is_lone(entries: usize, cost_bytes: usize) -> bool {
    entries == 1 && cost_bytes <= LONE_BYTES_MAX
}

fn write_synced(log: &Log, shared: &SharedPipeline) -> Stored<()> {
    let mut written = Ok(());
    while written.is_ok() && await_entries(log) {
        written =
            shared.lock().as_mut().expect("only this thread takes it").write_next_group(log, true);
    }
    let Pipeline { writer, committer, .. } =
        shared.lock().take().expect("only this thread takes it");
    drop(writer);
    written.and_then(|()| committer.close())
}

/// Writes and syncs a lone request on the async thread that sequenced it.
///
/// Waking the writer, and being woken by it, take about as long as a fast disk takes to sync. But
/// this blocks a thread that serves connections, so it is done only while requests come one at a
/// time and every recent sync was quick. One slow sync or one crowd hands back to the writer.
async fn write_lone_groups(log: Arc<Log>, shared: SharedPipeline) {
    loop {
        log.lone_request.notified().await;
        // Lets any request that has already arrived join the group.
        tokio::task::yield_now().await;
        let inbox = log.inbox.lock();
        let lone = is_lone(inbox.sequencer.entry_count(), inbox.cost_bytes);
        drop(inbox);
        let is_quick = lone && !log.store.checkpoint_due() && !is_full(log.store.room());
        let mut pipeline = shared.try_lock().filter(|_| is_quick);
        match pipeline
            .as_mut()
            .and_then(|pipeline| pipeline.as_mut())
            .map(|pipeline| pipeline.write_next_group(&log, false))
        {
            Some(Ok(())) => {}
            Some(Err(error)) => log.end(failure(error)),
            None => _ = log.inbox_filled.notify_one(),
        }
    }
}

fn write_unsynced(log: &Log, mut writer: Writer, mut committer: Committer) -> Stored<()> {
    let (unsynced_cost_bytes, finished) = (AtomicUsize::new(0), AtomicBool::new(false));
    let mut append_all = || {
        while await_entries(log) {
            let (entries, cost_bytes) = log.inbox.lock().take_group();
            let Some(last) = entries.last().map(|entry| entry.id.index) else { continue };
            append(log, &mut writer, entries, true)?;
            unsynced_cost_bytes.fetch_add(cost_bytes, Ordering::SeqCst);
            log.marks.send_modify(|marks| marks.accepted = last);
            if log.haste.is_wanted()
                || log.budget.available_permits() < super::log::BUDGET_BYTES / 2
            {
                log.haste.wake_flusher();
            }
        }
        Ok(())
    };
    let mut flush = || {
        log.haste.flusher.get_or_init(thread::current);
        loop {
            let last_round = finished.load(Ordering::SeqCst);
            if !committer.commit(unsynced_cost_bytes.swap(0, Ordering::SeqCst))? {
                committer.idle()?;
            }
            if last_round {
                return Ok(());
            }
            thread::park_timeout(SYNC_PAUSE);
        }
    };
    thread::scope(|scope| {
        let flush = || flush().inspect_err(|error: &StoreError| log.end(failure(error)));
        let flusher = thread::Builder::new()
            .name("flusher".into())
            .spawn_scoped(scope, flush)
            .expect(NO_THREAD);
        let appended = append_all();
        finished.store(true, Ordering::SeqCst);
        flusher.thread().unpark();
        flusher.join().expect("the flusher does not panic").and(appended)
    })?;
    drop(writer);
    committer.close()
}

/// Waits until the inbox has entries, or for [`IDLE`]. False once it is closed and empty.
fn await_entries(log: &Log) -> bool {
    let mut inbox = log.inbox.lock();
    if inbox.sequencer.entry_count() == 0 && inbox.closed.is_none() {
        log.inbox_filled.wait_for(&mut inbox, IDLE);
    }
    inbox.sequencer.entry_count() > 0 || inbox.closed.is_none()
}

fn failure(error: impl ToString) -> Error {
    Error::LogFailed(error.to_string())
}

/// Syncs what was appended, applies it, and cuts checkpoints.
struct Committer {
    log: Arc<Log>,
    flusher: Flusher,
    last_commit: Instant,
    checkpointer: Checkpointer,
}

impl Committer {
    fn new(log: Arc<Log>, flusher: Flusher) -> Self {
        let checkpointer = Checkpointer::start(log.store.clone(), log.ledger.clone());
        Self { log, flusher, last_commit: Instant::now(), checkpointer }
    }

    /// Returns whether there was anything to commit.
    fn commit(&mut self, cost_bytes: usize) -> Stored<bool> {
        let began = Instant::now();
        let flushed = self.flusher.flush()?;
        if !flushed.entries().is_empty() {
            self.log.meters.syncs.observe(began.elapsed());
        }
        Ok(self.apply(flushed, cost_bytes))
    }

    fn apply(&mut self, flushed: Flushed, cost_bytes: usize) -> bool {
        self.log.budget.add_permits(cost_bytes);
        let Some(last) = flushed.entries().last().map(|entry| entry.id.index) else {
            return false;
        };
        self.log.store.publish(&flushed);
        let mut touched = Touched::default();
        let mut ledger = self.log.ledger.write();
        for entry in flushed.entries() {
            ledger.apply(entry, &mut touched).expect("the sequencer has applied it too");
        }
        drop(ledger);
        self.log.marks.send_modify(|marks| {
            (marks.accepted, marks.applied) = (marks.accepted.max(last), last)
        });
        self.log.tell_watchers(touched);
        self.last_commit = Instant::now();
        self.checkpointer.cut_if_due();
        true
    }

    fn idle(&mut self) -> Stored<()> {
        self.checkpointer.cut_if_due();
        if self.last_commit.elapsed() >= IDLE { self.flusher.mark_idle() } else { Ok(()) }
    }

    fn close(self) -> Stored<()> {
        self.checkpointer.close();
        self.flusher.close()
    }
}

const NO_THREAD: &str = "the system allows another thread";

pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    thread::Builder::new().name(name.into()).spawn(run).expect(NO_THREAD)
}
