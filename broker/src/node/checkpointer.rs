//! Cuts checkpoints when they are due, and writes them on a thread of its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use apogee_storage::{Cut, Store};
use parking_lot::RwLock;
use prost::Message as _;

use super::writer::spawn;
use crate::engine::{Ledger, record::Record};

const INTERVAL: Duration = Duration::from_secs(30);
/// How many may wait while one is written. More would let the index in memory grow without bound.
const WAITING_MAX: usize = 1;

#[derive(Debug)]
pub struct Checkpointer {
    store: Arc<Store>,
    ledger: Arc<RwLock<Ledger>>,
    last_cut: Instant,
    is_barred: bool,
    cuts: mpsc::SyncSender<(Cut, Record)>,
    unwritten: Arc<AtomicUsize>,
    thread: JoinHandle<()>,
}

impl Checkpointer {
    /// Whenever it is called, `ledger` must have applied exactly what `store` has published.
    pub fn start(store: Arc<Store>, ledger: Arc<RwLock<Ledger>>) -> Self {
        let (cuts, waiting) = mpsc::sync_channel::<(Cut, Record)>(WAITING_MAX);
        let unwritten = Arc::new(AtomicUsize::new(0));
        let (own_store, own_unwritten) = (store.clone(), unwritten.clone());
        let thread = spawn("checkpointer", move || {
            for (cut, state) in waiting {
                if let Err(error) = own_store.checkpoint(cut, &state.encode_to_vec()) {
                    tracing::warn!("a checkpoint failed, so the next start may be slower: {error}");
                }
                own_unwritten.fetch_sub(1, Ordering::Release);
            }
        });
        Self { store, ledger, last_cut: Instant::now(), is_barred: false, cuts, unwritten, thread }
    }

    /// Whether [`Self::cut_if_due`] would wait for the disk.
    pub fn is_behind(&self) -> bool {
        self.unwritten.load(Ordering::Acquire) > WAITING_MAX && self.is_due()
    }

    pub fn cut_if_due(&mut self) {
        if self.is_due() {
            self.cut();
        }
    }

    /// Cuts no more, as the ledger has stopped short of what the store has published.
    pub fn bar(&mut self) {
        self.is_barred = true;
    }

    /// Writes a last checkpoint, and waits for it.
    pub fn close(mut self) {
        self.cut();
        drop(self.cuts);
        self.thread.join().expect("the checkpointer does not panic");
    }

    fn is_due(&self) -> bool {
        self.store.checkpoint_due() || self.last_cut.elapsed() >= INTERVAL
    }

    fn cut(&mut self) {
        if self.is_barred {
            return;
        }
        self.last_cut = Instant::now();
        let ledger = self.ledger.read();
        let Some(cut) = self.store.cut() else { return };
        let state = ledger.snapshot();
        drop(ledger);
        self.unwritten.fetch_add(1, Ordering::Release);
        self.cuts.send((cut, state)).expect("the thread outlives its sender");
    }
}
