//! The thread that does a replica's writes, in the order in which Raft asked for them.
//!
//! All appends that queued while it was busy share one write and one sync. A full disk is waited
//! out, as the other nodes go on meanwhile. Any other failure ends the thread, and the node with it.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use apogee_storage::{Entry, Flusher, LogIndex, Opened, Seat, StoreError, Timestamp, Writer};
use openraft::storage::IOFlushed;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::{log::State, types::Types};
use crate::node::meters::Meters;

/// After this long without a write, the log records that its last group is synced.
const IDLE: Duration = Duration::from_millis(100);
const FULL_DISK_PAUSE: Duration = Duration::from_millis(200);

type Stored<T> = Result<T, StoreError>;
/// Replaces the closed store, opens the new one, and gives the time of its last published entry.
pub type Replace = Box<dyn FnOnce() -> Stored<(Opened, Timestamp)> + Send>;

pub enum Errand {
    Append(Vec<Arc<Entry>>, IOFlushed<Types>),
    Chore(Chore, oneshot::Sender<()>),
}

pub enum Chore {
    Seat(Seat),
    /// Cuts the entries from this index on.
    Truncate(u64),
    Replace(Replace),
    Close,
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub synced_entries: u64,
    /// Set while a write waits for room.
    pub full: Option<StoreError>,
    pub failure: Option<StoreError>,
}

struct Scribe {
    state: Arc<Mutex<State>>,
    meters: Arc<Meters>,
    errands: mpsc::Receiver<Errand>,
    progress: watch::Sender<Progress>,
}

pub fn start(
    state: Arc<Mutex<State>>,
    meters: Arc<Meters>,
    writer: Writer,
    flusher: Flusher,
) -> (mpsc::Sender<Errand>, watch::Receiver<Progress>) {
    let ((sender, errands), (progress, watcher)) =
        (mpsc::channel(), watch::channel(<_>::default()));
    let scribe = Scribe { state, meters, errands, progress };
    scribe.report_synced();
    let work = move || {
        if let Err(error) = scribe.work(writer, flusher) {
            scribe.progress.send_modify(|progress| progress.failure = Some(error));
        }
    };
    thread::Builder::new().name("writer".into()).spawn(work).expect("the system allows a thread");
    (sender, watcher)
}

impl Scribe {
    fn work(&self, mut writer: Writer, mut flusher: Flusher) -> Stored<()> {
        loop {
            let mut next = match self.errands.recv_timeout(IDLE) {
                Ok(errand) => Some(errand),
                Err(mpsc::RecvTimeoutError::Timeout) => flusher.mark_idle().map(|()| None)?,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            };
            let (mut group, mut waiting) = (Vec::new(), Vec::new());
            let chore = loop {
                match next {
                    Some(Errand::Append(entries, synced)) => {
                        group.extend(entries);
                        waiting.push(synced);
                    }
                    Some(Errand::Chore(chore, done)) => break Some((chore, done)),
                    None => break None,
                }
                next = self.errands.try_recv().ok();
            };
            if !group.is_empty() {
                let began = Instant::now();
                self.with_room(|| {
                    writer.append(group.iter().map(|it| Entry::clone(it)).collect())
                })?;
                let flushed = flusher.flush()?;
                self.meters.syncs.observe(began.elapsed());
                self.state.lock().synced.append(flushed);
                self.report_synced();
            }
            waiting.into_iter().for_each(|synced| synced.io_completed(Ok(())));

            let Some((chore, done)) = chore else { continue };
            match chore {
                Chore::Seat(seat) => {
                    let store = self.state.lock().store.clone();
                    self.with_room(|| store.save_seat(seat))?;
                    self.state.lock().seat = Some(seat);
                }
                Chore::Truncate(first) => {
                    let cut = self.state.lock().cut(LogIndex(first));
                    cut.map_or(Ok(()), |cut| flusher.truncate(cut))?;
                }
                Chore::Replace(replace) => {
                    drop((writer, flusher));
                    let (opened, time) = replace()?;
                    (writer, flusher) = (opened.writer, opened.flusher);
                    *self.state.lock() = State::new(opened.store, opened.unpublished, time);
                }
                Chore::Close => {
                    drop(writer);
                    return flusher.close().map(|()| _ = done.send(()));
                }
            }
            self.report_synced();
            _ = done.send(());
        }
    }

    fn report_synced(&self) {
        let state = self.state.lock();
        let last = state.synced.entries().last().map(|it| it.id).or(state.store.last_published());
        drop(state);
        let entries = last.map_or(0, |last| last.index.0 + 1);
        self.progress.send_modify(|progress| progress.synced_entries = entries);
    }

    /// Repeats `write`, which changes nothing if it finds the disk full, until there is room.
    fn with_room(&self, mut write: impl FnMut() -> Stored<()>) -> Stored<()> {
        loop {
            let written = write();
            let full = written.clone().err().filter(|it| matches!(it, StoreError::DiskFull { .. }));
            let was_full = self.progress.borrow().full.is_some();
            match &full {
                None if !was_full => return written,
                None => tracing::info!("the disk has room again"),
                Some(error) if !was_full => tracing::error!("this node stores no more: {error}"),
                Some(_) => {}
            }
            self.progress.send_modify(|progress| progress.full = full);
            if self.progress.borrow().full.is_none() {
                return written;
            }
            thread::sleep(FULL_DISK_PAUSE);
        }
    }
}
