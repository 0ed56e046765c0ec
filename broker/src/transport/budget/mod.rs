//! What all connections together may hold, as shares of the broker's memory.
//!
//! A client can make the broker hold its requests, and answers that it has yet to take. Each kind
//! has a share of its own, so that neither can block the other. When a share is used up, clients
//! wait their turn. Whoever holds part of it and has stopped moving is then cut off, as the others
//! would otherwise wait for ever. While memory is plentiful nobody waits and nobody is cut off.

mod account;
mod machine;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

pub use account::{Account, Reservation, Stalled};
pub use machine::memory_bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Protocol;
use crate::node::Pool;

/// Larger shares would only let a backlog wait here instead of in its clients.
const SHARE_BYTES_MAX: usize = 512 << 20;
/// The memory that allows one more connection; one more call; one more wide connection.
const CONNECTION_BYTES: usize = 48 << 10;
const CALL_BYTES: usize = 24 << 10;
const WIDE_BYTES: usize = 64 << 20;
/// What connections and calls take depends on what they do. So once there are this many, the heap
/// is looked at as well, and new ones are refused while it is past these parts of the memory.
const CROWD: usize = 256;
const CONNECTIONS_HEAP_PERCENT: usize = 60;
const CALLS_HEAP_PERCENT: usize = 80;
const HEAP_AGE_MAX: Duration = Duration::from_millis(10);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Budget {
    memory_bytes: usize,
    /// The last look at the heap.
    heap: Mutex<Option<(Instant, usize)>>,
    /// Bytes of requests, from their announcement until the engine has taken them.
    requests: Pool,
    /// Bytes of messages, from when they are loaded until they are encoded or written.
    loads: Arc<Pool>,
    /// Bytes that were read for calls which are not ready for them.
    unread: Arc<Share>,
    /// Bytes of answers that clients have yet to take.
    unsent: Share,
    /// Tells one waiter at a time that `unsent` has room.
    unsent_fell: Notify,
    connections: Arc<Share>,
    calls: Arc<Share>,
    /// By protocol, the connections that may keep large buffers.
    wide: [Arc<Share>; 3],
    accounts: Mutex<BTreeMap<u64, Weak<Account>>>,
    is_sweeping: AtomicBool,
}

/// A count with a limit.
#[derive(Debug)]
struct Share {
    used: AtomicUsize,
    limit: usize,
}

/// One of the things that a share counts. Dropping it gives it back.
#[derive(Debug)]
pub struct Slot(Arc<Share>);

impl Share {
    fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit }
    }

    fn is_full(&self) -> bool {
        self.used.load(SeqCst) >= self.limit
    }

    fn is_half_full(&self) -> bool {
        self.used.load(SeqCst) >= self.limit / 2
    }

    fn change(&self, from: usize, to: usize) {
        self.used.fetch_add(to.wrapping_sub(from), SeqCst);
    }

    fn take(self: &Arc<Self>) -> Option<Slot> {
        let slot = Slot(self.clone());
        (self.used.fetch_add(1, SeqCst) < self.limit).then_some(slot)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, SeqCst);
    }
}

impl Budget {
    /// For a process that may take `memory_bytes` in all.
    pub fn new(memory_bytes: usize) -> Arc<Self> {
        let share_bytes = (memory_bytes / 16).min(SHARE_BYTES_MAX);
        let pool = |budget: &Weak<Self>, bytes| {
            let budget = budget.clone();
            Pool::new(bytes, move || budget.upgrade().iter().for_each(Self::press))
        };
        Arc::new_cyclic(|budget| Self {
            memory_bytes,
            heap: Mutex::default(),
            requests: pool(budget, share_bytes),
            loads: pool(budget, share_bytes * 2).into(),
            unread: Share::new(share_bytes / 2).into(),
            unsent: Share::new(share_bytes * 2),
            unsent_fell: Notify::new(),
            connections: Share::new(memory_bytes / CONNECTION_BYTES).into(),
            calls: Share::new(memory_bytes / CALL_BYTES).into(),
            wide: Protocol::ALL.map(|_| Share::new(memory_bytes / WIDE_BYTES).into()),
            accounts: Mutex::default(),
            is_sweeping: AtomicBool::new(false),
        })
    }

    pub fn loads(&self) -> &Arc<Pool> {
        &self.loads
    }

    pub fn connections(&self) -> usize {
        self.connections.used.load(SeqCst)
    }

    fn is_crowded_past(&self, percent: usize) -> bool {
        if self.connections() + self.calls.used.load(SeqCst) < CROWD {
            return false;
        }
        let mut heap = self.heap.lock();
        heap.take_if(|(seen, _)| seen.elapsed() > HEAP_AGE_MAX);
        let (_, bytes) = *heap.get_or_insert_with(|| (Instant::now(), machine::heap_bytes()));
        bytes > self.memory_bytes / 100 * percent
    }

    /// `None` if there are too many connections.
    pub fn open(self: &Arc<Self>, protocol: Protocol) -> Option<Arc<Account>> {
        if self.is_crowded_past(CONNECTIONS_HEAP_PERCENT) {
            return None;
        }
        let (slot, mut accounts) = (self.connections.take()?, self.accounts.lock());
        let id = accounts.last_key_value().map_or(0, |(last, _)| last + 1);
        let account = Arc::new(Account::new(self.clone(), id, protocol, slot));
        accounts.insert(id, Arc::downgrade(&account));
        Some(account)
    }

    fn is_short(&self) -> bool {
        self.requests.is_awaited()
            || self.loads.is_awaited()
            || self.unread.is_full()
            || self.unsent.is_half_full()
    }

    /// Called by whoever is about to wait. Sweeps until memory is no longer short.
    fn press(self: &Arc<Self>) {
        if self.is_sweeping.swap(true, SeqCst) {
            return;
        }
        let budget = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                let is_short = budget.is_short();
                // A waiter that is woken below, and must go on waiting, presses again.
                budget.is_sweeping.store(is_short, SeqCst);
                let accounts: Vec<_> = budget.accounts.lock().values().cloned().collect();
                accounts.iter().filter_map(Weak::upgrade).for_each(|it| it.sweep(is_short));
                if !is_short {
                    // Whoever has begun to wait since the look above took this task for its sweeper.
                    if budget.is_short() {
                        budget.press();
                    }
                    return;
                }
            }
        });
    }
}
