//! A snapshot of the store, read at a pace that leaves the disk to the sends.

use std::{ops::Range, sync::Arc, time::Duration};

use apogee_storage::Snapshot;
use bytes::Bytes;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

use super::{Node, log::Log};
use crate::engine::{Error, Result};

/// A send may wait behind one read, so while there are sends a read is small.
const BUSY_READ_BYTES: u64 = 128 << 10;
const QUIET_READ_BYTES: u64 = 1 << 20;
const BUSY_BYTES_PER_SECOND: u64 = 32 << 20;
/// A broker is quiet once it has logged nothing for this long.
const QUIET_AFTER_MS: u64 = 1000;
/// Each holds a mapping of every file, and keeps the space of those that the cleaner removes.
const BACKUPS_MAX: usize = 4;

static BACKUPS: Semaphore = Semaphore::const_new(BACKUPS_MAX);

#[derive(Debug)]
pub struct Backup {
    log: Arc<Log>,
    snapshot: Arc<Snapshot>,
    busy_bytes_per_second: u64,
    next_read: Instant,
    _permit: SemaphorePermit<'static>,
}

impl Node {
    /// Freezes the store, with everything that has been confirmed. 0 means the default pace.
    pub async fn backup(&self, busy_bytes_per_second: u64) -> Result<Backup> {
        let permit = BACKUPS.try_acquire().map_err(|_| Error::LimitReached {
            what: "backups in progress",
            limit: BACKUPS_MAX,
            remedy: "wait for one to end",
        })?;
        self.log.catch_up().await?;
        Ok(Backup {
            snapshot: Arc::new(self.log.read_cold(|store| Ok(store.snapshot()?)).await?),
            log: self.log.clone(),
            busy_bytes_per_second: match busy_bytes_per_second {
                0 => BUSY_BYTES_PER_SECOND,
                given => given,
            },
            next_read: Instant::now(),
            _permit: permit,
        })
    }
}

impl Backup {
    pub fn catalog(&self) -> Bytes {
        self.snapshot.catalog()
    }

    /// The first bytes of `range` in a file, once it is their turn.
    pub async fn read(&mut self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let last_entry = self.log.ledger().time();
        let is_busy = self.log.now().time.0 < last_entry.0 + QUIET_AFTER_MS;
        let most = if is_busy { BUSY_READ_BYTES } else { QUIET_READ_BYTES };
        let range = range.start..range.end.min(range.start.saturating_add(most));
        if is_busy {
            tokio::time::sleep_until(self.next_read).await;
            let bytes = range.end.saturating_sub(range.start);
            let pause = Duration::from_secs_f64(bytes as f64 / self.busy_bytes_per_second as f64);
            // A timer is late by a millisecond or so, and that much may be made up for.
            self.next_read = self.next_read.max(Instant::now() - Duration::from_millis(2)) + pause;
        }
        let (snapshot, name) = (self.snapshot.clone(), name.to_owned());
        self.log.read_cold(move |_| Ok(snapshot.read(&name, range)?)).await
    }
}
