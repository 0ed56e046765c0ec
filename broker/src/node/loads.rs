//! Bounds the messages that are loaded for consumers and have yet to leave.
//!
//! A load takes room for the most that it may read, and keeps what it did read until its bytes are
//! dropped. So the bound holds wherever they wait, and no front end has to give the room back.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use apogee_proto::v1;
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::log::Log;
use crate::engine::excerpt::Room;

/// Less than this is not worth counting.
const COUNTED_BYTES_MIN: usize = 4 << 10;
/// One message fits any room, and this is the largest unless the operator allows more.
const MESSAGE_BYTES: usize = 4 << 20;

/// Bytes that are handed out in the order in which they are asked for.
pub struct Pool {
    free: Arc<Semaphore>,
    limit_bytes: usize,
    waiting: AtomicUsize,
    /// Called by each who must wait.
    press: Box<dyn Fn() + Send + Sync>,
}

impl Pool {
    pub fn new(limit_bytes: usize, press: impl Fn() + Send + Sync + 'static) -> Self {
        let free = Semaphore::new(limit_bytes).into();
        Self { free, limit_bytes, waiting: AtomicUsize::new(0), press: Box::new(press) }
    }

    pub fn is_awaited(&self) -> bool {
        self.waiting.load(SeqCst) > 0
    }

    pub fn is_half_free(&self) -> bool {
        self.free.available_permits() > self.limit_bytes / 2
    }

    /// Whoever asks for more than the whole pool has it to itself.
    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.limit_bytes) as u32
    }

    pub fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(self.permits(bytes)).ok()
    }

    pub async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        struct Waiting<'a>(&'a AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        if let Some(permit) = self.try_take(bytes) {
            return permit;
        }
        self.waiting.fetch_add(1, SeqCst);
        let _waiting = Waiting(&self.waiting);
        (self.press)();
        let permit = self.free.clone().acquire_many_owned(self.permits(bytes));
        Box::pin(permit).await.expect("it is never closed")
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Pool").field("free", &self.free).finish_non_exhaustive()
    }
}

/// The room of one load.
#[derive(Debug)]
pub(super) struct Load(Option<OwnedSemaphorePermit>);

struct Counted {
    bytes: Bytes,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Log {
    /// Waits until a load that fills `room` may begin.
    pub(super) async fn begin_load(&self, room: Room) -> Load {
        let Some(pool) = self.loads.get() else { return Load(None) };
        // No load needs the pool to be empty, or one slow client would hold it up.
        Load(Some(pool.take(room.bytes.max(MESSAGE_BYTES).min(pool.limit_bytes / 2)).await))
    }
}

impl Load {
    /// Keeps room for `runs` until the last of them, which leaves last, is dropped.
    pub fn keep_for<'a>(self, runs: impl Iterator<Item = &'a mut v1::Run>) {
        let mut bytes = 0;
        let last = runs.inspect(|run| bytes += run.batch.len() + size_of::<v1::Run>()).last();
        if let Some((mut room, last)) = self.0.zip(last).filter(|_| bytes >= COUNTED_BYTES_MIN) {
            drop(room.split(room.num_permits().saturating_sub(bytes)));
            let bytes = std::mem::take(&mut last.batch);
            last.batch = Bytes::from_owner(Counted { bytes, _room: room });
        }
    }
}
