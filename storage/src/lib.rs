//! The storage of Apogee: one commit log, indexes that point into it, and checkpoints.
//!
//! An entry passes through [`Writer::append`], [`Flusher::flush`] and [`Store::publish`], and only
//! then can it be read. The truth is the last checkpoint plus the log; an index that is lost or
//! damaged is rebuilt from the log. A [`Cleaner`] gives back the space of what nobody wants. All
//! file access passes through [`Disk`].
//!
//! `docs/storage-format.md` gives the bytes and what is assumed of the disk.

#[cfg(target_endian = "big")]
compile_error!("records are stored in their little-endian memory layout");

mod buffer;
mod checkpoint;
mod cleaner;
mod damage;
mod disk;
mod document;
mod entry;
mod error;
mod folder;
mod ids;
mod index;
mod log;
mod options;
mod outline;
mod recovery;
mod replication;
mod snapshot;
mod space;
mod store;

pub use checkpoint::Cut;
pub use cleaner::{Claim, Cleaned, Cleaner, Keep, Pace, Pins, Step};
pub use damage::{Finding, LostStretch, Salvaged, Salvager, Verified, salvage, verify};
#[cfg(feature = "faulty")]
pub use disk::faulty::{FaultyDisk, Stall};
pub use disk::{Access, Disk, DiskFile, FileDisk, Mapping};
pub use entry::{Entry, Payload, Posting, Run, Span, StoredRun};
pub use error::StoreError;
pub use ids::{LogId, LogIndex, MessageNumber, QueueId, Timestamp, TopicId};
pub use index::{Describe, Description};
pub use log::{Flushed, Flusher, Truncation, Usage, Writer};
pub use options::{FlushMode, Options};
pub use outline::Outline;
pub use recovery::{Opened, Replay, open};
pub use replication::{Seat, Vote};
pub use snapshot::{Purpose, Receiver, Snapshot, Summary, Wanted, open_to_inspect};
pub use space::Room;
pub use store::Store;

/// The version that every file carries.
const FORMAT_VERSION: u32 = 1;
