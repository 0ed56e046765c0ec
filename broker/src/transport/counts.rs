//! How many connections this process has, and has had, of each protocol.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Protocol;

static OPEN: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
static OPENED: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

/// Counts one connection as open for as long as it lives.
#[derive(Debug)]
pub(super) struct Presence(Protocol);

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Grpc, Self::Remoting, Self::Http];

    pub fn name(self) -> &'static str {
        ["grpc", "remoting", "http"][self as usize]
    }

    pub fn open_connections(self) -> u64 {
        OPEN[self as usize].load(Relaxed)
    }

    pub fn opened_connections(self) -> u64 {
        OPENED[self as usize].load(Relaxed)
    }
}

impl Presence {
    pub fn new(protocol: Protocol) -> Self {
        OPEN[protocol as usize].fetch_add(1, Relaxed);
        OPENED[protocol as usize].fetch_add(1, Relaxed);
        Self(protocol)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        OPEN[self.0 as usize].fetch_sub(1, Relaxed);
    }
}
