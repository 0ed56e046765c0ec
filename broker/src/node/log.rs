//! The log as async tasks see it: where requests are sequenced, and how far they have come.
//!
//! An entry is *accepted* when its request may be confirmed, and *applied* when it is synced and
//! visible. With sync flush the two are the same moment. The threads in `writer` move both marks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use apogee_storage::{Entry, LogIndex, Store, Timestamp, TopicId};
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio_util::sync::CancellationToken;

use super::meters::Meters;
use crate::engine::{
    Error, Ledger, Result, Sequencer,
    clock::{Clock, Now},
    ledger::Touched,
};

/// Senders wait while this many bytes are sequenced and not yet applied.
pub const BUDGET_BYTES: usize = 16 << 20;
/// What an entry costs besides its messages.
const ENTRY_BYTES: usize = 512;

/// The result of a request whose entries are not yet durable. Pass it to `confirm`.
#[derive(Debug)]
#[must_use]
pub struct Pending<T> {
    index: LogIndex,
    value: T,
    /// For a send: when it arrived. Each `confirm` of it then counts towards the send latency.
    pub sent_at: Option<Instant>,
}

impl<T> Pending<T> {
    pub fn map<U>(self, map: impl FnOnce(T) -> U) -> Pending<U> {
        Pending { index: self.index, value: map(self.value), sent_at: self.sent_at }
    }

    /// The value, which no client may see before it is confirmed.
    pub fn peek(&self) -> &T {
        &self.value
    }

    /// The value, for a use that shows nothing to a client, and what to wait for before one does.
    pub fn split(self) -> (T, Pending<()>) {
        (self.value, Pending { index: self.index, value: (), sent_at: self.sent_at })
    }
}

impl Clone for Pending<()> {
    fn clone(&self) -> Self {
        Self { index: self.index, value: (), sent_at: self.sent_at }
    }
}

#[derive(Debug)]
pub struct Log {
    /// Set by the ports that serve this node.
    pub loads: std::sync::OnceLock<Arc<super::Pool>>,
    pub store: Arc<Store>,
    pub meters: Arc<Meters>,
    pub(super) inbox: Mutex<Inbox>,
    /// Signalled when the inbox has entries or is closed.
    pub(super) inbox_filled: Condvar,
    /// While this is set, a new entry signals `lone_request` instead.
    pub(super) sending_alone: AtomicBool,
    pub(super) lone_request: Notify,
    pub(super) ledger: Arc<RwLock<Ledger>>,
    pub(super) marks: watch::Sender<Marks>,
    /// Cancelled once `marks` has a failure. Waiting for that on `marks` would wake at every commit.
    pub(super) ended: CancellationToken,
    pub(super) budget: Semaphore,
    pub(super) haste: Arc<Haste>,
    pub(super) clock: Mutex<Clock>,
    /// Under `None`, those who wait for a topic to be created.
    watchers: Mutex<foldhash::HashMap<Option<TopicId>, watch::Sender<()>>>,
}

#[derive(Debug)]
pub(super) struct Inbox {
    pub sequencer: Sequencer,
    /// What the sequencer's entries took from the budget.
    pub cost_bytes: usize,
    pub closed: Option<Error>,
    /// In a replica set: from then on another node may lead, unless a majority is heard first.
    pub lease_end: Option<Instant>,
    /// A request has found the lease over. That is final, as the task that made it may have given up.
    pub lapsed: bool,
}

impl Inbox {
    pub(super) fn check_open(&mut self, now: impl FnOnce() -> Instant) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)?;
        self.check_lease(now)
    }

    fn check_lease(&mut self, now: impl FnOnce() -> Instant) -> Result<()> {
        if self.lease_end.is_some_and(|end| self.lapsed || now() >= end) {
            self.lapsed = true;
            let cause = "this node has lost touch with a majority; see `apogee cluster status`";
            return Err(Error::NoLeader(cause.into()));
        }
        Ok(())
    }

    /// Everything sequenced so far, and what it took from the budget.
    pub fn take_group(&mut self) -> (Vec<Entry>, usize) {
        (self.sequencer.take_entries(), std::mem::take(&mut self.cost_bytes))
    }
}

#[derive(Debug, Default)]
pub(super) struct Marks {
    pub accepted: LogIndex,
    pub applied: LogIndex,
    pub failure: Option<Error>,
}

/// Whether anyone waits for entries to be applied. With async flush, syncs are paced if nobody does.
#[derive(Debug, Default)]
pub(super) struct Haste {
    waiting: AtomicUsize,
    pub flusher: std::sync::OnceLock<std::thread::Thread>,
}

#[derive(Debug)]
struct Hurry(Arc<Haste>);

/// Tells of each applied change to one topic, or to the settings of a group that reads it.
#[derive(Debug)]
pub struct Watcher {
    changes: watch::Receiver<()>,
    _hurry: Hurry,
}

impl Log {
    pub(super) fn new(
        store: Arc<Store>,
        ledger: Arc<RwLock<Ledger>>,
        meters: Arc<Meters>,
        sequencer: Sequencer,
        clock: Clock,
    ) -> Self {
        Self {
            loads: Default::default(),
            store,
            meters,
            inbox: Mutex::new(Inbox {
                sequencer,
                cost_bytes: 0,
                closed: None,
                lease_end: None,
                lapsed: false,
            }),
            inbox_filled: Condvar::new(),
            sending_alone: AtomicBool::new(false),
            lone_request: Notify::new(),
            ledger,
            marks: watch::Sender::default(),
            ended: CancellationToken::new(),
            budget: Semaphore::new(BUDGET_BYTES),
            haste: Arc::default(),
            clock: Mutex::new(clock),
            watchers: Mutex::default(),
        }
    }

    pub fn now(&self) -> Now {
        let system = system_now();
        self.clock.lock().read(system)
    }

    /// What has been applied. Hold it briefly, and never while taking another lock but a dispatcher's.
    pub fn ledger(&self) -> RwLockReadGuard<'_, Ledger> {
        self.ledger.read()
    }

    /// Looks at the sequencer's ledger, which is ahead of what is durable.
    pub fn peek<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        look(self.inbox.lock().sequencer.ledger())
    }

    pub fn sequence<T>(
        &self,
        request: impl FnOnce(&mut Sequencer) -> Result<T>,
    ) -> Result<Pending<T>> {
        self.sequence_with(&mut None, request)
    }

    /// Waits until `bytes` more may be on their way to the disk.
    pub async fn admit(&self, bytes: usize) -> Result<SemaphorePermit<'_>> {
        let cost = (bytes + ENTRY_BYTES).min(BUDGET_BYTES) as u32;
        if let Ok(permit) = self.budget.try_acquire_many(cost) {
            return Ok(permit);
        }
        let _hurry = self.hurry();
        self.budget
            .acquire_many(cost)
            .await
            .map_err(|_| self.marks.borrow().failure.clone().unwrap_or(Error::Stopping))
    }

    /// As [`Self::sequence`]. If `request` makes entries, they keep `permit` until they are applied.
    pub fn sequence_with<T>(
        &self,
        permit: &mut Option<SemaphorePermit<'_>>,
        request: impl FnOnce(&mut Sequencer) -> Result<T>,
    ) -> Result<Pending<T>> {
        let now = self.now();
        let mut inbox = self.inbox.lock();
        inbox.check_open(|| now.instant)?;
        let before = inbox.sequencer.last_index();
        inbox.sequencer.set_time(now.time);
        let result = request(&mut inbox.sequencer);
        let index = inbox.sequencer.last_index();
        if index > before {
            if let Some(permit) = permit.take() {
                inbox.cost_bytes += permit.num_permits();
                permit.forget();
            }
            drop(inbox);
            if self.sending_alone.load(Ordering::Relaxed) {
                self.lone_request.notify_one();
            } else {
                self.inbox_filled.notify_one();
            }
        }
        result.map(|value| Pending { index, value, sent_at: None })
    }

    pub async fn accepted<T>(&self, pending: Pending<T>) -> Result<T> {
        self.reach(|marks| marks.accepted >= pending.index).await.map(|()| pending.value)
    }

    pub async fn applied<T>(&self, pending: Pending<T>) -> Result<T> {
        if self.marks.borrow().applied < pending.index {
            let _hurry = self.hurry();
            self.reach(|marks| marks.applied >= pending.index).await?;
        }
        Ok(pending.value)
    }

    /// Sequences `request` and waits until it is applied, as is everything before it.
    pub async fn perform<T>(&self, request: impl FnOnce(&mut Sequencer) -> Result<T>) -> Result<T> {
        self.applied(self.sequence(request)?).await
    }

    /// Waits until everything that was confirmed is visible. With sync flush it already is.
    pub async fn catch_up(&self) -> Result<()> {
        self.inbox.lock().check_lease(Instant::now)?;
        let index = self.marks.borrow().accepted;
        self.applied(Pending { index, value: (), sent_at: None }).await
    }

    /// Fails every request that waits, and every later one.
    pub(super) fn end(&self, error: Error) {
        self.inbox.lock().closed = Some(error.clone());
        self.inbox_filled.notify_one();
        self.marks.send_modify(|marks| marks.failure = marks.failure.take().or(Some(error)));
        self.ended.cancel();
        self.budget.close();
    }

    pub async fn failed(&self) -> Error {
        self.ended.cancelled().await;
        self.marks.borrow().failure.clone().expect("a log ends with a failure")
    }

    async fn reach(&self, reached: impl Fn(&Marks) -> bool) -> Result<()> {
        let mut marks = self.marks.subscribe();
        let marks = marks.wait_for(|marks| reached(marks) || marks.failure.is_some()).await;
        let marks = marks.expect("the log holds the sender");
        marks.failure.clone().filter(|_| !reached(&marks)).map_or(Ok(()), Err)
    }

    /// Watches a topic, or with `None` for new topics. Look at the ledger after calling this.
    pub fn watch(&self, topic: Option<TopicId>) -> Watcher {
        let changes = self.watchers.lock().entry(topic).or_default().subscribe();
        Watcher { changes, _hurry: self.hurry() }
    }

    pub(super) fn tell_watchers(&self, touched: Touched) {
        let mut watchers = self.watchers.lock();
        let creations = touched.created_topic.then_some(None);
        for key in touched.topics.into_iter().map(Some).chain(creations) {
            if watchers.get(&key).is_some_and(|watchers| watchers.send(()).is_err()) {
                watchers.remove(&key);
            }
        }
    }

    fn hurry(&self) -> Hurry {
        if self.haste.waiting.fetch_add(1, Ordering::SeqCst) == 0 {
            self.haste.wake_flusher();
        }
        Hurry(self.haste.clone())
    }
}

impl Haste {
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::SeqCst) > 0
    }

    pub fn wake_flusher(&self) {
        if let Some(flusher) = self.flusher.get() {
            flusher.unpark();
        }
    }
}

impl Drop for Hurry {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Watcher {
    /// Waits for a change since the last call of either method.
    pub async fn changed(&mut self) {
        self.changes.changed().await.expect("the log keeps a sender while it has receivers");
    }

    pub fn take_change(&mut self) -> bool {
        self.changes.borrow_and_update().has_changed()
    }
}

pub fn system_now() -> Now {
    let instant = Instant::now();
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Now { time: Timestamp(since_epoch.as_millis() as u64), instant }
}
