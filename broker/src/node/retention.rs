//! Moves low marks as messages age, and holds back what the disk has no room for.
//!
//! | Free space | What goes on |
//! |---|---|
//! | Short | Everything. Finished messages are deleted early, oldest first |
//! | Under the reserve | All but sends |
//! | Under half of it | Reading, acks and cleaning. Timers, commits and dead letters wait, as they copy |
//!
//! So whatever was sequenced can be appended, and the log itself never has to refuse.

use std::{sync::Arc, time::Duration};

use apogee_proto::v1;
use apogee_storage::{Room, Store, Timestamp, TopicId};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Node,
    cleaner::CleanerThread,
    log::{BUDGET_BYTES, Log},
};
use crate::engine::{
    Ledger, Result, Settings,
    retention::{Pressure, Review},
};

const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_WHEN_SHORT: Duration = Duration::from_millis(100);
/// With very many topics the pause is this many times a round, up to a bound.
const PAUSE_PER_WORK: u32 = 20;
const PAUSE_MAX: Duration = Duration::from_secs(10);
/// How many topics are looked at under one hold of the ledger.
const STRIDE: usize = 256;
/// When the disk first lacks room, sends wait this long for the cleaner before any is refused.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);
/// Copies are not made in smaller batches than this.
const COPY_BYTES_MIN: u64 = 64 << 10;

#[derive(Debug)]
pub struct Upkeep {
    log: Arc<Log>,
    settings: Arc<Settings>,
    cleaner: CleanerThread,
    wanted: Notify,
    /// Since when sends have lacked room, and how much the first of them needed.
    lack: Mutex<Option<(Instant, u64)>>,
}

impl Upkeep {
    pub fn start(log: Arc<Log>, settings: Arc<Settings>, stopping: CancellationToken) -> Arc<Self> {
        let upkeep = Arc::new(Self {
            cleaner: CleanerThread::start(log.clone(), stopping.clone()),
            log,
            settings,
            wanted: Notify::new(),
            lack: Mutex::default(),
        });
        let own = upkeep.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = own.run() => {}
                () = stopping.cancelled() => {}
                _ = own.log.failed() => {}
            }
        });
        upkeep
    }

    /// Waits for the cleaner to leave off, once the node is stopping.
    pub fn finish(&self) {
        self.cleaner.join();
    }

    async fn run(&self) {
        // How much of the oldest log gives up its finished messages. It doubles until that is enough.
        let (mut swept_bytes, mut was_full) = (0_u64, false);
        loop {
            let (began, room) = (Instant::now(), self.log.store.room());
            self.lack.lock().take_if(|(_, bytes)| room.spare_bytes() >= *bytes);
            self.tell_if_changed(room, &mut was_full);
            swept_bytes = match room.shortfall_bytes() {
                0 => 0,
                bytes => swept_bytes.saturating_mul(2).max(bytes),
            };
            let (before, pause) = match swept_bytes {
                0 => (Timestamp(0), PAUSE),
                _ => {
                    let until =
                        self.log.store.time_after(swept_bytes).unwrap_or(self.log.now().time);
                    (Timestamp(until.0 + 1), PAUSE_WHEN_SHORT)
                }
            };
            // Only the leader can sequence, and it moves the marks for all.
            if self.log.sequence(|_| Ok(())).is_ok() {
                self.trim_all(Pressure { before, incoming_bytes: 0 }).await;
            }
            let pause = (began.elapsed() * PAUSE_PER_WORK).clamp(pause, PAUSE_MAX);
            let _ = tokio::time::timeout(pause, self.wanted.notified()).await;
        }
    }

    fn tell_if_changed(&self, room: Room, was_full: &mut bool) {
        if !*was_full && is_full(room) {
            if let Ok(full) = self.log.sequence(|sequencer| Ok(sequencer.disk_full(room))) {
                tracing::warn!("{}", full.peek());
            }
            *was_full = true;
        } else if *was_full && room.shortfall_bytes() == 0 {
            tracing::info!(free_bytes = room.free_bytes, "the disk has room again");
            *was_full = false;
        }
    }

    async fn trim_all(&self, pressure: Pressure) {
        let mut next = Some(TopicId(0));
        while let Some(first) = next {
            let now = self.log.now().time;
            let reviews: Vec<_> = {
                let ledger = self.log.ledger();
                let mut topics = ledger.topics_from(first);
                let review = |topic| Review::of(&ledger, topic, &self.settings, now, pressure);
                let reviews = topics.by_ref().take(STRIDE).filter_map(review).collect();
                next = topics.next().map(|topic| topic.id());
                reviews
            };
            self.trim(reviews).await;
            tokio::task::yield_now().await;
        }
    }

    async fn trim(&self, reviews: Vec<Review>) {
        if reviews.is_empty() {
            return;
        }
        let job = |store: &Store| {
            let marks = |review: Review| {
                let marks =
                    review.marks(|topic, queue, offsets| store.outlines(topic, queue, offsets));
                marks
                    .inspect_err(|error| tracing::error!("old messages cannot be deleted: {error}"))
                    .ok()
            };
            Ok(reviews
                .into_iter()
                .filter_map(marks)
                .filter(|it| !it.queues.is_empty())
                .collect::<Vec<_>>())
        };
        let Ok(marks) = self.log.read_cold(job).await else { return };
        if !marks.is_empty() {
            let trimmed = self.log.perform(|sequencer| {
                marks.into_iter().for_each(|marks| sequencer.trim(marks));
                Ok(())
            });
            // If the log has ended or another node leads it, the marks are no longer ours to move.
            let _ = trimmed.await.inspect(|()| self.cleaner.wake());
        }
    }

    /// Gives the cleaner a moment if the disk has just run out of room for a send of `bytes`.
    pub async fn await_room(&self, bytes: usize) {
        loop {
            let needed_bytes = self.log.unwritten_bytes() + bytes as u64;
            if self.log.store.room().spare_bytes() >= needed_bytes {
                return;
            }
            let (since, _) = *self.lack.lock().get_or_insert_with(|| {
                self.wanted.notify_one();
                self.cleaner.wake();
                (Instant::now(), needed_bytes)
            });
            if since.elapsed() >= PATIENCE {
                return;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// The figures to refuse a send with, if the disk lacks room for it. It has been admitted.
    pub fn lacking_room(&self, bytes: usize) -> Option<Room> {
        let needed_bytes = self.log.unwritten_bytes() + bytes.saturating_sub(BUDGET_BYTES) as u64;
        Some(self.log.store.room()).filter(|room| room.spare_bytes() < needed_bytes)
    }

    /// The topic, if a send of `bytes` would take it over its quota.
    pub fn crowded(&self, ledger: &Ledger, name: &str, bytes: usize) -> Option<TopicId> {
        let topic = ledger.find_topic(name)?;
        let quota_bytes = self.settings.retention.for_topic(&topic.spec).quota_bytes;
        (topic.weights.stored_bytes() + bytes as u64 > quota_bytes).then(|| topic.id())
    }

    /// Deletes a topic's finished messages until a send of `bytes` fits its quota, if it has enough.
    pub async fn make_way(&self, topic: TopicId, bytes: usize) -> Result<()> {
        self.log.perform(|_| Ok(())).await?;
        let pressure = Pressure { before: Timestamp(0), incoming_bytes: bytes as u64 };
        let now = self.log.now().time;
        let review = {
            let ledger = self.log.ledger();
            ledger
                .topic(topic)
                .and_then(|it| Review::of(&ledger, it, &self.settings, now, pressure))
        };
        self.trim(review.into_iter().collect()).await;
        Ok(())
    }
}

/// Whether sends are refused, or are about to be.
pub(super) fn is_full(room: Room) -> bool {
    room.spare_bytes() < room.reserve_bytes / 16
}

impl Log {
    /// What was admitted and may not be in the log yet.
    fn unwritten_bytes(&self) -> u64 {
        BUDGET_BYTES.saturating_sub(self.budget.available_permits()) as u64
    }

    /// How much the broker may copy by itself now. It is 0, or enough for a batch.
    pub fn room_for_copies(&self) -> usize {
        let room = self.store.room();
        match room.free_bytes.saturating_sub(room.reserve_bytes / 2 + self.unwritten_bytes()) {
            ..COPY_BYTES_MIN => 0,
            bytes => bytes.try_into().unwrap_or(usize::MAX),
        }
    }

    /// Refuses a request that would copy `bytes` into the last half of the reserve.
    pub fn check_room_for_copies(&self, bytes: usize) -> Result<()> {
        if bytes <= self.room_for_copies() {
            return Ok(());
        }
        self.sequence(|sequencer| Err::<(), _>(sequencer.disk_full(self.store.room()))).map(drop)
    }
}

impl Node {
    /// The figures of this node's disk, at most about a second old. It is cheap, and never waits.
    pub fn disk(&self) -> v1::Disk {
        let (room, cleaned) = (self.log.store.room(), self.log.store.cleaned());
        v1::Disk {
            stored_bytes: room.stored_bytes,
            free_bytes: room.free_bytes,
            reserve_bytes: room.reserve_bytes,
            short: self.is_short_of_room(),
            full: is_full(room),
            segments: self.log.store.usage().segments as u64,
            freed_bytes: cleaned.freed_bytes,
            rewritten_bytes: cleaned.rewritten_bytes,
            cleaned_segments: cleaned.segments,
            cleaner_failures: cleaned.failures,
            rewriting: cleaned.is_rewriting,
        }
    }

    fn is_short_of_room(&self) -> bool {
        self.log.store.room().shortfall_bytes() > 0
    }
}
