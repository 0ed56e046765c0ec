//! A [`FaultyDisk`] whose operations take time, so that others run, and crashes fall, among them.

use std::{
    io,
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use apogee_storage::{Access, Disk, DiskFile, FaultyDisk, Mapping};
use tokio::sync::Notify;

use crate::scheduler::dice;

/// What lasts from one process of a host to the next.
#[derive(Debug, Default)]
pub struct Device {
    /// The longest that a sync takes. Other operations take up to a tenth of it.
    pub sync_us_max: AtomicU64,
    /// Counts operations down. The one that reaches 0 signals `blown` before it begins.
    pub fuse: AtomicU64,
    pub blown: Notify,
}

impl Device {
    fn operate<T>(&self, share: u64, operation: impl FnOnce() -> T) -> T {
        if self.fuse.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            self.blown.notify_one();
        }
        let longest_us = self.sync_us_max.load(Relaxed) / share;
        std::thread::sleep(Duration::from_micros(dice().u64(10..=longest_us.max(10))));
        operation()
    }

    fn sync<T>(&self, operation: impl FnOnce() -> T) -> T {
        self.operate(1, operation)
    }

    fn change<T>(&self, operation: impl FnOnce() -> T) -> T {
        self.operate(10, operation)
    }
}

/// A disk or a file on `Device`.
#[derive(Debug)]
pub struct Timed<T>(pub T, pub Arc<Device>);

impl Disk for Timed<FaultyDisk> {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(Timed(self.1.change(|| self.0.create(name))?, self.1.clone())))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(Timed(self.0.open(name)?, self.1.clone())))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.1.change(|| self.0.rename(from, to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.1.change(|| self.0.remove(name))
    }

    fn sync_names(&self) -> io::Result<()> {
        self.1.sync(|| self.0.sync_names())
    }

    fn free_bytes(&self) -> io::Result<u64> {
        self.0.free_bytes()
    }

    fn random(&self) -> u64 {
        dice().u64(..)
    }
}

impl DiskFile for Timed<Box<dyn DiskFile>> {
    fn length(&self) -> io::Result<u64> {
        self.0.length()
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        self.1.change(|| self.0.allocate(length))
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.1.change(|| self.0.truncate(length))
    }

    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.1.change(|| self.0.write(position, bytes))
    }

    fn write_direct(&self, position: u64, blocks: &[u8]) -> io::Result<()> {
        self.1.change(|| self.0.write_direct(position, blocks))
    }

    fn write_mapped(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.1.change(|| self.0.write_mapped(position, bytes))
    }

    fn read(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read(position, bytes)
    }

    fn read_direct(&self, position: u64, blocks: &mut [u8]) -> io::Result<()> {
        self.0.read_direct(position, blocks)
    }

    fn next_data(&self, position: u64) -> io::Result<Option<Range<u64>>> {
        self.0.next_data(position)
    }

    fn sync(&self) -> io::Result<()> {
        self.1.sync(|| self.0.sync())
    }

    fn prefetch(&self, _: Range<u64>) {}

    fn evict(&self, _: Range<u64>) {}

    fn map(&self, access: Access) -> io::Result<Arc<dyn Mapping>> {
        self.1.change(|| self.0.map(access))
    }
}
