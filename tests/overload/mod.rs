//! More clients than a broker's memory could serve at once. It must push back or refuse, stay within
//! that memory, and lose nothing.
//!
//! `OVERLOAD_MIB` sets the memory, `OVERLOAD_TIMES` multiplies the crowds, and `CONNECTIONS` sets
//! how many connect at once. Each test prints the broker's peak.

mod connections;
mod readers;
mod senders;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::harness::{Broker, setting};

const MIB: usize = 1 << 20;

/// A broker with little memory, and a thread that watches its heap.
struct Small {
    broker: Arc<Broker>,
    started: Instant,
    is_done: Arc<AtomicBool>,
    peak_bytes: thread::JoinHandle<u64>,
}

fn memory_bytes() -> usize {
    setting("OVERLOAD_MIB", 192) as usize * MIB
}

/// So many clients that they would fill the memory if each held `bytes`.
fn crowd(bytes: usize) -> usize {
    memory_bytes() / bytes * setting("OVERLOAD_TIMES", 1) as usize
}

fn start_broker() -> Broker {
    start_with(memory_bytes())
}

fn start_with(memory_bytes: usize) -> Broker {
    Broker::start_with(&["--segment-size=64MiB", &format!("--memory={memory_bytes}")])
}

impl Small {
    fn watch(broker: Broker) -> Self {
        let (broker, is_done) = (Arc::new(broker), Arc::new(AtomicBool::new(false)));
        let (watched, ends) = (Arc::downgrade(&broker), is_done.clone());
        let peak_bytes = thread::spawn(move || {
            let mut peak_bytes = 0;
            while let Some(broker) = watched.upgrade().filter(|_| !ends.load(Ordering::Relaxed)) {
                peak_bytes = broker.anonymous_memory_bytes().max(peak_bytes);
                drop(broker);
                thread::sleep(Duration::from_millis(5));
            }
            peak_bytes
        });
        Self { broker, started: Instant::now(), is_done, peak_bytes }
    }

    fn assert_within_memory(self, what: &str) {
        self.assert_within(memory_bytes(), what);
    }

    fn assert_within(self, memory_bytes: usize, what: &str) {
        self.is_done.store(true, Ordering::Relaxed);
        let peak_bytes = self.peak_bytes.join().unwrap() as usize;
        let cut_off = self.broker.stderr().matches("while other clients waited").count();
        let (peak_mib, time) = (peak_bytes / MIB, self.started.elapsed());
        println!("{what}: at most {peak_mib} MiB of heap, {cut_off} cut off, {time:.1?}");
        assert!(peak_bytes < memory_bytes, "{what} took {peak_mib} MiB");
    }
}
