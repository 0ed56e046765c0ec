//! What the clients of one topic did and saw, in the order in which it happened.
//!
//! A request is recorded before it leaves and its answer after it has come, so one that is never
//! answered counts as unknown.

use std::{ops::Range, sync::Arc};

use parking_lot::{Mutex, MutexGuard};

use crate::wire::{Verdict, now_ms};

/// An event's place in its history.
pub type Tick = usize;
/// Unique among the messages of one history.
pub type Id = u64;

/// Each has one producer and one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Native,
    Remoting,
    Grpc,
}

pub const PROTOCOLS: [Protocol; 3] = [Protocol::Native, Protocol::Remoting, Protocol::Grpc];
/// The groups that make a dead letter of every [`Kind::Poison`].
pub const BURYING: [Protocol; 2] = [Protocol::Native, Protocol::Grpc];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// Under one of its producer's order keys.
    Keyed(u32),
    Timer {
        due_ms: u64,
    },
    Half,
    Poison,
}

/// A message as its producer means it.
#[derive(Clone, Copy, Debug)]
pub struct Draft {
    pub id: Id,
    pub protocol: Protocol,
    pub kind: Kind,
    pub words: usize,
}

impl Draft {
    pub const POISON: &str = "poison";

    pub fn body(&self) -> String {
        let word = format!(" {}", self.id).repeat(self.words);
        if self.kind == Kind::Poison { Self::POISON.to_owned() + &word } else { word }
    }

    pub fn order_key(&self) -> Option<String> {
        let Kind::Keyed(key) = self.kind else { return None };
        Some(format!("{:?}-{key}", self.protocol))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<T> {
    Ok(T),
    /// It is sure to have had no effect.
    Failed,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub queue: u32,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reader {
    Group(Protocol),
    /// The last reading of all that one node holds.
    Audit(u64),
}

/// `began` is the tick of an answer's request.
#[derive(Clone, Debug)]
pub enum Event {
    /// One attempt. The SDK's own repeats are not seen here.
    Sending(Draft),
    /// Timers and halves are confirmed without an offset.
    Sent {
        id: Id,
        protocol: Protocol,
        began: Tick,
        outcome: Outcome<Option<u64>>,
    },
    Deciding {
        id: Id,
        verdict: Verdict,
    },
    /// The broker has said which verdict stands, by taking it or by refusing the other.
    Decided {
        id: Id,
        began: Tick,
        stands: Verdict,
    },
    /// At the end, this transaction was listed as open. It is then committed.
    Open {
        id: Id,
    },
    Read {
        reader: Reader,
        began: Tick,
        id: Id,
        place: Place,
        crc: u32,
        at_ms: u64,
    },
    Acking {
        group: Protocol,
        place: Place,
    },
    Acked {
        group: Protocol,
        began: Tick,
        place: Place,
    },
    /// At the end, the group had a dead letter of this message.
    Letter {
        group: Protocol,
        place: Place,
    },
    /// An audit has read a queue through, and was told that it holds these offsets.
    Audited {
        node: u64,
        queue: u32,
        offsets: Range<u64>,
    },
    /// A power cut under async flush, which may undo whatever no reader has seen.
    Amnesty,
}

#[derive(Clone, Debug, Default)]
pub struct History(Arc<Mutex<Vec<Event>>>);

impl History {
    pub fn record(&self, event: Event) -> Tick {
        let mut events = self.events();
        events.push(event);
        events.len() - 1
    }

    pub fn now(&self) -> Tick {
        self.events().len()
    }

    pub fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.0.lock()
    }

    pub fn read(&self, reader: Reader, began: Tick, place: Place, id: &str, body: &[u8]) {
        let (id, crc) = (id.parse().unwrap_or(Id::MAX), crc32fast::hash(body));
        self.record(Event::Read { reader, began, id, place, crc, at_ms: now_ms() });
    }
}
