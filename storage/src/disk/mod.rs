//! The seam between the store and the machine: one flat folder of files.
//!
//! Nothing is durable until it is synced. A crash keeps any subset of the unsynced sectors and of
//! the unsynced changes to names, but a sector is written whole and a rename is atomic.

#[cfg(feature = "faulty")]
pub mod faulty;
mod file;
mod system;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

pub use file::FileDisk;

/// Direct reads and writes align their position, length and memory to this.
pub(crate) const BLOCK_BYTES: u64 = 4096;

/// A folder that this process alone uses.
pub trait Disk: Debug + Send + Sync {
    /// What errors call this folder.
    fn path(&self) -> &Path;
    fn list(&self) -> io::Result<Vec<String>>;
    /// Makes an empty file under a name that is free.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Replaces any file called `to`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes every earlier create, rename and remove durable.
    fn sync_names(&self) -> io::Result<()>;
    fn free_bytes(&self) -> io::Result<u64>;
    /// A number that no client can guess. It comes from here so that a simulation can repeat it.
    fn random(&self) -> u64;
}

/// An open file. A sync on one thread does not hold up writes on another.
pub trait DiskFile: Debug + Send + Sync {
    fn length(&self) -> io::Result<u64>;
    /// Grows an empty file to `length` bytes of zeros, and reserves their space.
    fn allocate(&self, length: u64) -> io::Result<()>;
    fn truncate(&self, length: u64) -> io::Result<()>;
    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()>;
    /// Writes aligned blocks past the page cache, where the file system can.
    fn write_direct(&self, position: u64, blocks: &[u8]) -> io::Result<()>;
    /// Appends to the page cache within the allocated length, through a mapping where that is safe
    /// and pays.
    fn write_mapped(&self, position: u64, bytes: &[u8]) -> io::Result<()>;
    fn read(&self, position: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// Reads aligned blocks from the device, whatever the page cache believes.
    fn read_direct(&self, position: u64, blocks: &mut [u8]) -> io::Result<()>;
    /// The next range at or after `position` that may hold anything but zeros.
    fn next_data(&self, position: u64) -> io::Result<Option<Range<u64>>>;
    /// Makes the bytes and the length durable. After a failure, what was unsynced may be lost for
    /// good even though a later sync succeeds.
    fn sync(&self) -> io::Result<()>;
    /// Starts to fetch a range without waiting for it.
    fn prefetch(&self, range: Range<u64>);
    /// Hints that the page cache can drop what is synced and unmapped in a range.
    fn evict(&self, range: Range<u64>);
    /// Maps the file for reading. The mapping outlives this handle and holds no descriptor.
    fn map(&self, access: Access) -> io::Result<Arc<dyn Mapping>>;
}

/// How a mapping will be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Here and there: fetch only what is asked for.
    Sparse,
    /// Front to back: fetch megabytes ahead.
    Sequential,
}

/// A read-only mapping. Callers ask only for bytes that will never change.
pub trait Mapping: Debug + Send + Sync {
    /// Starts to fetch a range without waiting for it.
    fn prefetch(&self, range: Range<u64>);
    /// Brings a range into memory, so that a bad disk is an error here and not a signal later.
    fn load(&self, range: Range<u64>) -> io::Result<()>;
    /// The bytes of a range, aligned in memory as in the file up to eight. Load before looking.
    fn view(self: Arc<Self>, range: Range<u64>) -> io::Result<Bytes>;
    /// Takes what was loaded out of the resident set. Views stay valid.
    fn unload(&self);
}
