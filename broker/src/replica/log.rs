//! The commit log as Raft's log, so that a message is written once on each node.
//!
//! Invariant: `purged <= published <= synced <= last`. An entry is published when it is applied.
//! Every later one is in memory, as on a leader are some earlier ones, for a follower that trails.
//! The rest are read back from the store. All writes queue for one thread, which keeps their order.

use std::{
    collections::VecDeque,
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{Arc, mpsc},
};

use apogee_storage::{Flushed, LogIndex, Opened, Seat, Store, StoreError, Timestamp, Truncation};
use openraft::{
    LogIdOptionExt as _, LogState, RaftLogReader,
    entry::RaftEntry as _,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::{
    scribe::{self, Chore, Errand, Progress},
    types::{Entry, Like as _, LogId, Types, Vote, log_id},
};
use crate::node::meters::Meters;

/// How much of the published log stays in memory on a leader.
const RECENT_BYTES_MAX: u64 = 32 << 20;
/// How much one request to a follower carries, unless a single entry is larger.
const PARCEL_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct RaftLog {
    pub(super) state: Arc<Mutex<State>>,
    errands: mpsc::Sender<Errand>,
    progress: watch::Receiver<Progress>,
}

#[derive(Debug)]
pub(super) struct State {
    pub store: Arc<Store>,
    pub seat: Option<Seat>,
    /// Synced, and not yet published.
    pub synced: Flushed,
    /// Consecutive, and the last of the log.
    recent: VecDeque<Entry>,
    /// What the published ones among them take.
    recent_bytes: u64,
    published: Option<LogId>,
    published_time: Timestamp,
    purged: Option<LogId>,
}

impl State {
    pub fn new(store: Arc<Store>, synced: Flushed, published_time: Timestamp) -> Self {
        Self {
            seat: store.seat(),
            recent: synced.entries().iter().cloned().map(Entry::from).collect(),
            recent_bytes: 0,
            published: store.last_published().map(log_id),
            published_time,
            purged: store.last_cleaned().map(log_id),
            store,
            synced,
        }
    }

    pub fn cut(&mut self, first: LogIndex) -> Option<Truncation> {
        self.synced.cut(&self.store, first)
    }

    fn last(&self) -> Option<LogId> {
        self.recent.back().map(Entry::log_id).or(self.published)
    }

    fn recent_start(&self) -> u64 {
        self.recent.front().map_or(self.published.next_index(), Entry::index)
    }

    fn recent(&self, indexes: Range<u64>) -> impl Iterator<Item = &Entry> {
        let [start, end] = [indexes.start, indexes.end].map(|index| {
            (index.saturating_sub(self.recent_start()) as usize).min(self.recent.len())
        });
        self.recent.range(start..end)
    }
}

impl RaftLog {
    /// `published_time` is that of the last entry that opening has replayed.
    pub fn start(opened: Opened, published_time: Timestamp, meters: Arc<Meters>) -> Self {
        let Opened { store, writer, flusher, unpublished, .. } = opened;
        let state = Arc::new(Mutex::new(State::new(store, unpublished, published_time)));
        let (errands, progress) = scribe::start(state.clone(), meters, writer, flusher);
        Self { state, errands, progress }
    }

    pub fn store(&self) -> Arc<Store> {
        self.state.lock().store.clone()
    }

    pub fn seat(&self) -> Option<Seat> {
        self.state.lock().seat
    }

    pub fn last(&self) -> Option<LogId> {
        self.state.lock().last()
    }

    pub fn published(&self) -> Option<LogId> {
        self.state.lock().published
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.clone()
    }

    pub fn unpublished(&self) -> Vec<Entry> {
        let state = self.state.lock();
        state.recent(state.published.next_index()..u64::MAX).cloned().collect()
    }

    /// A majority may have an entry before this node does. Applying it waits for this, so that what
    /// is applied can be read, and a checkpoint never runs ahead of the disk.
    pub async fn synced(&self, last: LogId) -> io::Result<()> {
        let mut progress = self.progress.clone();
        let reached = progress.wait_for(|it| it.synced_entries > last.index).await.map(drop);
        reached.map_err(|_| self.failure())
    }

    /// Makes the entries up to `last`, which are synced and committed, readable.
    pub fn publish(&self, last: LogId) {
        let state = &mut *self.state.lock();
        let count = last.index + 1 - state.published.next_index();
        let flushed = state.synced.split_front(count as usize);
        state.store.publish(&flushed);
        state.published = Some(last);
        for entry in flushed.entries() {
            state.recent_bytes += entry.frame_bytes();
            state.published_time = entry.time;
        }
        let leads = state.seat.is_some_and(|seat| seat.voter == last.leader_id.node_id);
        while state.recent_bytes > if leads { RECENT_BYTES_MAX } else { 0 } {
            let oldest = state.recent.pop_front().expect("its bytes are counted");
            state.recent_bytes -= oldest.stored.frame_bytes();
        }
    }

    /// Has `chore` done after every earlier write, and waits for it.
    pub(super) async fn run(&self, chore: Chore) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        self.errands.send(Errand::Chore(chore, done)).map_err(|_| self.failure())?;
        outcome.await.map_err(|_| self.failure())
    }

    fn failure(&self) -> io::Error {
        let cause = self.progress.borrow().failure.clone();
        cause.map_or_else(|| io::Error::other("the log is closed"), io::Error::other)
    }

    /// The entries at the start of `indexes`, until they reach `max_bytes` or memory takes over.
    async fn read(&self, indexes: Range<u64>, max_bytes: u64) -> io::Result<Vec<Entry>> {
        let (store, older) = {
            let state = self.state.lock();
            let start = indexes.start.max(state.purged.next_index());
            if start >= indexes.end.min(state.last().next_index()) {
                return Ok(Vec::new());
            }
            if start >= state.recent_start() {
                let fitting = state.recent(start..indexes.end).scan(0, |bytes, entry| {
                    let fits = *bytes < max_bytes;
                    *bytes += entry.stored.frame_bytes();
                    fits.then_some(entry)
                });
                return Ok(fitting.cloned().collect());
            }
            (state.store.clone(), start..indexes.end.min(state.recent_start()))
        };
        let read = tokio::task::spawn_blocking(move || store.entries(older, max_bytes)).await?;
        let entries = read.map_err(|error: StoreError| io::Error::other(error))?;
        Ok(entries.into_iter().map(Entry::from).collect())
    }
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last + 1,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        let mut entries = self.read(start..end, u64::MAX).await?;
        while let Some(next) = entries.last().map(|last| last.index() + 1).filter(|&it| it < end) {
            let more = self.read(next..end, u64::MAX).await?;
            if more.is_empty() {
                break;
            }
            entries.extend(more);
        }
        Ok(entries)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, PARCEL_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.seat().and_then(|seat| seat.vote.get()))
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.state.lock();
        Ok(LogState {
            last_purged_log_id: state.purged,
            last_log_id: state.last().max(state.purged),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let seat = self.seat().expect("a node takes its seat before it votes");
        self.run(Chore::Seat(Seat { vote: Option::of(Some(*vote)), ..seat })).await
    }

    async fn append<I>(&mut self, entries: I, synced: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let mut state = self.state.lock();
        let mut time = state.recent.back().map_or(state.published_time, |last| last.stored.time);
        let mut stored = Vec::new();
        for mut entry in entries {
            if entry.stored.time < time {
                Arc::make_mut(&mut entry.stored).time = time;
            }
            time = entry.stored.time;
            stored.push(entry.stored.clone());
            state.recent.push_back(entry);
        }
        drop(state);
        self.errands.send(Errand::Append(stored, synced)).map_err(|_| self.failure())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first = last.next_index();
        {
            let mut state = self.state.lock();
            assert!(first >= state.published.next_index(), "a committed entry is never cut");
            while state.recent.pop_back_if(|entry| entry.index() >= first).is_some() {}
        }
        self.run(Chore::Truncate(first)).await
    }

    /// Hides entries from Raft, and so frees them for the cleaner. Their messages stay readable.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut state = self.state.lock();
        state.purged = state.purged.max(Some(last));
        state.store.keep_from(LogIndex(state.purged.next_index()));
        Ok(())
    }
}
