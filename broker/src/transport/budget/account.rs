//! What one connection holds of the [`Budget`].

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio_util::sync::CancellationToken;

use super::{Budget, CALLS_HEAP_PERCENT, Protocol, Slot};

/// A connection that holds no more than this is not worth holding up.
const SMALL_BYTES: usize = 4 << 10;
/// A connection has stalled if it moves less than this, of what it holds, in so many sweeps.
const PROGRESS_BYTES: usize = 256 << 10;
const ANSWER_SWEEPS_MAX: u32 = 6;
/// A sender gets longer, as its link may be slow and it could not tell what was stored. That must
/// end well before a gRPC request gives up waiting, or one waiter alone would never outlast it.
const REQUEST_SWEEPS_MAX: u32 = 14;
/// How much is read from a socket before the calls that it begins get to run.
const GULP_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct Account {
    budget: Arc<Budget>,
    id: u64,
    protocol: Protocol,
    _connection: Slot,
    state: Mutex<State>,
    /// Tells its own waiters to look again.
    changed: Notify,
    cut_off: CancellationToken,
}

#[derive(Debug, Default)]
struct State {
    /// Read from the socket, and not yet taken by a call.
    unread_bytes: usize,
    /// How much of that the budget knows of.
    charged_unread_bytes: usize,
    /// Calls that are not waiting for more of their request. With none, nothing is unread.
    busy_calls: usize,
    has_yielded: bool,
    paused_reader: Option<Waker>,
    /// Reservations whose request is not yet whole.
    arriving: usize,
    unsent_bytes: usize,
    inward: Progress,
    outward: Progress,
}

#[derive(Debug, Default)]
struct Progress {
    bytes: usize,
    sweeps: u32,
}

impl Progress {
    fn note(&mut self, bytes: usize, is_finished: bool, owed_bytes: usize) {
        self.bytes += bytes;
        if is_finished || self.bytes >= owed_bytes.max(PROGRESS_BYTES) {
            *self = Self::default();
        }
    }

    fn has_stalled(&mut self, is_awaited: bool, sweeps_max: u32) -> bool {
        self.sweeps = if is_awaited { self.sweeps + 1 } else { 0 };
        self.sweeps >= sweeps_max
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it stopped reading its answers or sending its request, while other clients waited for the \
     memory that it held; mend that client, or give the broker more memory"
)]
pub struct Stalled;

/// Room for a request. Dropping it gives the room back.
#[derive(Debug)]
pub struct Reservation {
    account: Arc<Account>,
    _bytes: OwnedSemaphorePermit,
    is_arriving: bool,
}

impl Account {
    pub(super) fn new(budget: Arc<Budget>, id: u64, protocol: Protocol, slot: Slot) -> Self {
        let (state, changed, cut_off) = Default::default();
        Self { budget, id, protocol, _connection: slot, state, changed, cut_off }
    }

    /// Resolves when the connection must end, as it has stalled while others wait for its memory.
    pub async fn cut_off(&self) -> Stalled {
        self.cut_off.cancelled().await;
        Stalled
    }

    /// The right to keep large buffers, which only so many connections have.
    pub fn widen(&self) -> Option<Slot> {
        self.budget.wide[self.protocol as usize].take()
    }

    /// Whether messages may be kept loaded for requests that are yet to come.
    pub fn may_read_ahead(&self) -> bool {
        self.budget.loads.is_half_free()
    }

    /// `None` if there are too many calls.
    pub fn begin_call(&self) -> Option<Slot> {
        self.budget.calls.take().filter(|_| !self.budget.is_crowded_past(CALLS_HEAP_PERCENT))
    }

    /// Room for a request of `bytes` that has begun to arrive, if nobody waits for any.
    pub fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        self.budget.requests.try_take(bytes).map(|permit| self.reservation(permit))
    }

    /// Waits in line for that room.
    pub async fn reserve(self: Arc<Self>, bytes: usize) -> Reservation {
        self.reservation(self.budget.requests.take(bytes).await)
    }

    fn reservation(self: &Arc<Self>, bytes: OwnedSemaphorePermit) -> Reservation {
        self.state.lock().arriving += 1;
        self.changed.notify_waiters();
        Reservation { account: self.clone(), _bytes: bytes, is_arriving: true }
    }

    /// Resolves once some request of this connection has room and is not yet whole.
    pub async fn is_receiving(&self) {
        loop {
            let changed = self.changed.notified();
            if self.state.lock().arriving > 0 {
                return;
            }
            changed.await;
        }
    }

    /// Whether a socket that carries many calls may be read. It may not while memory is short and
    /// some call has yet to take what was read before.
    pub fn poll_readable(&self, context: &mut Context<'_>) -> Poll<()> {
        let (mut state, is_short) = (self.state.lock(), self.budget.unread.is_full());
        if state.busy_calls == 0 && std::mem::take(&mut state.has_yielded) {
            state.unread_bytes = 0;
        }
        self.charge_unread(&mut state);
        if state.unread_bytes <= if is_short { SMALL_BYTES } else { GULP_BYTES } {
            return Poll::Ready(());
        }
        if state.busy_calls == 0 {
            // The bytes may begin calls, which are counted only once this read gives way.
            state.has_yielded = true;
            context.waker().wake_by_ref();
        } else if is_short {
            state.paused_reader = Some(context.waker().clone());
            self.budget.press();
        } else {
            return Poll::Ready(());
        }
        Poll::Pending
    }

    pub fn note_read(&self, bytes: usize) {
        self.state.lock().unread_bytes += bytes;
    }

    /// A call has taken `bytes` of its request.
    pub fn note_taken(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.unread_bytes = state.unread_bytes.saturating_sub(bytes);
        self.charge_unread(&mut state);
    }

    /// A call has begun, or more of its request has come.
    pub fn note_busy(&self) {
        let mut state = self.state.lock();
        (state.busy_calls, state.has_yielded) = (state.busy_calls + 1, false);
    }

    /// A call has taken all of its request that has come, or wants no more of it.
    pub fn note_ready(&self) {
        let mut state = self.state.lock();
        state.busy_calls -= 1;
        if state.busy_calls == 0 {
            // What remains was framing, or was meant for calls that have ended.
            state.unread_bytes = 0;
            self.charge_unread(&mut state);
        }
    }

    fn charge_unread(&self, state: &mut State) {
        let is_held = state.busy_calls > 0 && state.unread_bytes > SMALL_BYTES;
        let bytes = if is_held { state.unread_bytes } else { 0 };
        if bytes != state.charged_unread_bytes {
            self.budget.unread.change(state.charged_unread_bytes, bytes);
            state.charged_unread_bytes = bytes;
        }
        if let Some(reader) = state.paused_reader.take_if(|_| !is_held) {
            reader.wake();
        }
    }

    /// Whether another answer may be made. Once half of the share is used, a connection must first
    /// take the answers that it has. Once all of it is, a `large` answer waits in any case.
    pub fn has_room(&self, large: bool) -> bool {
        let unsent = &self.budget.unsent;
        !unsent.is_half_full()
            || self.state.lock().unsent_bytes <= SMALL_BYTES && !(large && unsent.is_full())
    }

    /// Waits until [`Self::has_room`]. Safe to cancel.
    pub async fn room(&self, large: bool) {
        let budget = &self.budget;
        loop {
            let changed = self.changed.notified();
            if self.has_room(large) {
                return;
            }
            budget.press();
            tokio::select! {
                biased;
                // A fall since the look above has left its notice.
                () = budget.unsent_fell.notified(), if self.has_room(false) => {
                    if !budget.unsent.is_full() {
                        budget.unsent_fell.notify_one();
                    }
                }
                () = changed => {}
            }
        }
    }

    pub fn note_unsent(&self, bytes: usize) {
        self.state.lock().unsent_bytes += bytes;
        self.budget.unsent.change(0, bytes);
    }

    /// Unsent bytes have been written, or dropped.
    pub fn note_sent(&self, bytes: usize) {
        let mut state = self.state.lock();
        let was_held = state.unsent_bytes > SMALL_BYTES;
        state.unsent_bytes -= bytes;
        let left_bytes = state.unsent_bytes;
        // Slow readers that hold all loaded messages would set the pace of every other consumer.
        let owed_bytes = if self.budget.loads.is_awaited() { left_bytes } else { 0 };
        state.outward.note(bytes, left_bytes == 0, owed_bytes);
        drop(state);
        let unsent = &self.budget.unsent;
        let before = unsent.used.fetch_sub(bytes, SeqCst);
        if before >= unsent.limit && before - bytes < unsent.limit {
            self.budget.unsent_fell.notify_one();
        }
        if was_held && left_bytes <= SMALL_BYTES {
            self.changed.notify_waiters();
        }
    }

    /// Cuts the connection off if it has stalled, and lets its waiters look again.
    pub(super) fn sweep(&self, is_short: bool) {
        let state = &mut *self.state.lock();
        let owes_bytes = state.arriving > 0 && state.paused_reader.is_none();
        let owes_reading = state.unsent_bytes > 0;
        if state.inward.has_stalled(is_short && owes_bytes, REQUEST_SWEEPS_MAX)
            | state.outward.has_stalled(is_short && owes_reading, ANSWER_SWEEPS_MAX)
        {
            self.cut_off.cancel();
        }
        state.paused_reader.take().into_iter().for_each(Waker::wake);
        self.changed.notify_waiters();
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let State { charged_unread_bytes, unsent_bytes, .. } = *self.state.get_mut();
        self.budget.unread.change(charged_unread_bytes, 0);
        self.note_sent(unsent_bytes);
        self.budget.accounts.lock().remove(&self.id);
    }
}

impl Reservation {
    pub fn is_whole(&self) -> bool {
        !self.is_arriving
    }

    /// `bytes` more of the request have come, and perhaps the last.
    pub fn note_arrived(&mut self, bytes: usize, is_whole: bool) {
        if self.is_arriving {
            let mut state = self.account.state.lock();
            state.inward.note(bytes, is_whole, 0);
            state.arriving -= usize::from(is_whole);
            self.is_arriving = !is_whole;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.state.lock().arriving -= usize::from(self.is_arriving);
    }
}
