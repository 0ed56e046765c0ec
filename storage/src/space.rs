//! How much more the disk takes, and the space that is kept back for when it takes no more.
//!
//! The *reserve* is an amount: the caller refuses new messages once less is free, so that acks,
//! checkpoints and the cleaner can go on. Another program may fill the disk regardless, so part of
//! the reserve is a file, the *ballast*. A write that finds no space shortens it and tries again.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::{Disk, Store, StoreError};

pub(crate) const BALLAST: &str = "reserved-space";
pub(crate) const BALLAST_BYTES_MIN: u64 = 4 << 20;
pub(crate) const BALLAST_BYTES_MAX: u64 = 64 << 20;
/// Neither a segment nor the ballast takes more than one part in this many of the disk,
const PARTS: u64 = 16;
/// unless that is under this.
const PART_BYTES_MIN: u64 = 256 << 10;

/// The space of a store, as of its last append and its last measurement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// The log and its indexes.
    pub stored_bytes: u64,
    /// What the store could still write, the reserve included.
    pub free_bytes: u64,
    /// What rewriting a segment, two checkpoints and a long run of acks need.
    pub reserve_bytes: u64,
}

impl Room {
    /// What new messages may take.
    pub fn spare_bytes(self) -> u64 {
        self.free_bytes.saturating_sub(self.reserve_bytes)
    }

    /// How much must be freed before the disk no longer counts as short of room.
    pub fn shortfall_bytes(self) -> u64 {
        let ample = self.reserve_bytes + self.free_bytes.saturating_add(self.stored_bytes) / 8;
        ample.saturating_sub(self.free_bytes)
    }
}

#[derive(Debug)]
pub(crate) struct Space {
    disk: Arc<dyn Disk>,
    /// Held while the ballast changes, so that it does not take back what it has just given.
    ballast: Mutex<()>,
    /// What the ballast should hold. It does not shrink with the disk, as that is when it is needed.
    ballast_bytes: AtomicU64,
    /// What the file system has free, and the ballast.
    loose_bytes: AtomicU64,
    /// What is allocated to the last segment and not yet written.
    unused_bytes: AtomicU64,
    segment_bytes: AtomicU64,
    reserve_bytes: AtomicU64,
    stored_bytes: AtomicU64,
    /// The sequence number of a segment that is to end before it is full.
    ending: AtomicU64,
}

pub(crate) fn is_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Space {
    pub fn new(disk: Arc<dyn Disk>) -> Space {
        Space {
            disk,
            ballast: Mutex::default(),
            ballast_bytes: 0.into(),
            loose_bytes: 0.into(),
            unused_bytes: 0.into(),
            segment_bytes: u64::MAX.into(),
            reserve_bytes: 0.into(),
            stored_bytes: 0.into(),
            ending: 0.into(),
        }
    }

    /// The most that a segment should take of this disk.
    pub fn segment_bytes(&self) -> u64 {
        self.segment_bytes.load(Relaxed)
    }

    pub fn ballast_bytes(&self) -> u64 {
        self.ballast_bytes.load(Relaxed)
    }

    /// Runs an operation that may be repeated, and again with `bytes` of the ballast if need be.
    pub fn taking<T>(&self, bytes: u64, operation: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match operation() {
            Err(cause) if is_full(&cause) => self.drawing(bytes + PART_BYTES_MIN / 2, |drawn| {
                if drawn > 0 { operation() } else { Err(cause) }
            }),
            result => result,
        }
    }

    /// Frees up to `bytes` of the ballast, and tells `work` how many.
    pub fn drawing<T>(&self, bytes: u64, work: impl FnOnce(u64) -> T) -> T {
        let _ballast = self.ballast.lock();
        let draw = || {
            let file = self.disk.open(BALLAST)?;
            let held = file.length()?;
            file.truncate(held.saturating_sub(bytes))?;
            // A file system with a journal frees blocks only once the change is durable.
            file.sync()?;
            io::Result::Ok(held.min(bytes))
        };
        // Whoever wanted the space reports that there is none.
        work(if bytes > 0 { draw().unwrap_or(0) } else { 0 })
    }

    /// What a job that can wait may write now. It leaves half of the ballast to those that cannot.
    pub fn lendable_bytes(&self) -> io::Result<u64> {
        let loose = self.disk.free_bytes()?.saturating_add(self.held_bytes()?);
        Ok(loose.saturating_sub(self.ballast_bytes() / 2))
    }

    /// Notes that a segment was allocated when the file system had `free_bytes`.
    pub fn allocated(&self, file_bytes: u64, free_bytes: u64) {
        let loose = free_bytes.saturating_add(self.held_bytes().unwrap_or(0));
        self.unused_bytes.store(file_bytes, Relaxed);
        self.loose_bytes.store(loose.saturating_sub(file_bytes), Relaxed);
    }

    pub fn appended(&self, bytes: u64, unused_bytes: u64) {
        self.stored_bytes.fetch_add(bytes, Relaxed);
        self.unused_bytes.store(unused_bytes, Relaxed);
    }

    pub fn unused_bytes(&self) -> u64 {
        self.unused_bytes.load(Relaxed)
    }

    /// Asks that the next append begin a new segment, if it would go to this one.
    pub fn end_segment(&self, sequence: u64) {
        self.ending.store(sequence, Relaxed);
    }

    pub fn is_ending(&self, sequence: u64) -> bool {
        self.ending.load(Relaxed) == sequence
    }

    fn held_bytes(&self) -> io::Result<u64> {
        match self.disk.open(BALLAST) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(0),
            file => file?.length(),
        }
    }

    fn measure(&self, stored_bytes: u64, segment_bytes: u64, state_bytes: u64) -> io::Result<()> {
        let _ballast = self.ballast.lock();
        let held = self.held_bytes()?;
        let loose = self.disk.free_bytes()?.saturating_add(held);
        let capacity = loose.saturating_add(stored_bytes + self.unused_bytes());
        let part = (capacity / PARTS).max(PART_BYTES_MIN);
        let ballast = segment_bytes.clamp(BALLAST_BYTES_MIN, BALLAST_BYTES_MAX).min(part);
        let ballast = ballast.max(held).max(self.ballast_bytes());
        let segment = segment_bytes.min(part);
        self.ballast_bytes.store(ballast, Relaxed);
        self.segment_bytes.store(segment, Relaxed);
        self.reserve_bytes.store(ballast + ballast.max(segment) + 2 * state_bytes, Relaxed);
        self.stored_bytes.store(stored_bytes, Relaxed);
        self.loose_bytes.store(loose, Relaxed);
        Ok(())
    }

    fn refill(&self) -> io::Result<()> {
        let _ballast = self.ballast.lock();
        let held = self.held_bytes()?;
        let spare = self.disk.free_bytes()?.saturating_sub(PART_BYTES_MIN);
        let length = self.ballast_bytes().min(held.saturating_add(spare));
        if length <= held {
            return Ok(());
        }
        let file = self.disk.open(BALLAST).or_else(|_| self.disk.create(BALLAST));
        match file.and_then(|file| file.allocate(length)) {
            Err(cause) if is_full(&cause) => Ok(()),
            result => result,
        }
    }
}

impl Store {
    /// It touches neither the disk nor a lock.
    pub fn room(&self) -> Room {
        let space = &self.index.folder().space;
        // Only the log can use its own allocation, so much of that must not hide a full disk.
        let unused = space.unused_bytes().min(space.segment_bytes());
        Room {
            stored_bytes: space.stored_bytes.load(Relaxed),
            free_bytes: space.loose_bytes.load(Relaxed).saturating_add(unused),
            reserve_bytes: space.reserve_bytes.load(Relaxed),
        }
    }

    /// Learns what others have taken or freed, and tops up the ballast. Call it now and then.
    pub fn tend_room(&self) -> Result<(), StoreError> {
        self.measure_room()?;
        let folder = self.index.folder();
        folder.space.refill().map_err(|cause| StoreError::io("grow", folder.path(BALLAST), cause))
    }

    pub(crate) fn measure_room(&self) -> Result<(), StoreError> {
        let (folder, stored) =
            (self.index.folder(), self.usage().log_bytes + self.index.file_bytes());
        (folder.space.measure(stored, self.cleaning.segment_bytes, self.checkpoints.state_bytes()))
            .map_err(|cause| StoreError::io("measure", folder.path(""), cause))
    }
}
