//! Builds the runs that the broker writes itself: regrouped batches, copies and events.

use apogee_proto::{MessageView, batch, message_id, v1};
use apogee_storage::{MessageNumber, QueueId, Run};
use bytes::BufMut;
use prost::{
    Message as _,
    encoding::{WireType, encode_key},
};

use super::{QueueKind, index, record::Event};

/// A run is cut at about this size, so that reading one message never means checking many.
const RUN_BYTES: usize = 64 << 10;
/// Messages with tags or keys are often read without their neighbours.
const INDEXED_RUN_BYTES: usize = 16 << 10;
/// Timers fall due in any order, so each is read on its own.
const TIMER_RUN_BYTES: usize = 4 << 10;

const ID_FIELD: u32 = 2;
/// Its key, its length and the digits of a message number.
const ID_FIELD_BYTES_MAX: usize = 22;

/// Finds where to cut a stream of one queue's messages into runs.
#[derive(Debug)]
pub struct RunCutter {
    run_bytes: usize,
    cuts: Vec<Cut>,
}

#[derive(Debug)]
struct Cut {
    bytes: usize,
    count: u32,
    traits: u16,
}

impl RunCutter {
    pub fn new(queue: QueueId) -> Self {
        let timers = matches!(QueueKind::of(queue), QueueKind::Timers(_));
        Self { run_bytes: if timers { TIMER_RUN_BYTES } else { RUN_BYTES }, cuts: Vec::new() }
    }

    #[inline]
    pub fn add(&mut self, bytes: usize, traits: u16) {
        let run_bytes =
            if traits == 0 { self.run_bytes } else { self.run_bytes.min(INDEXED_RUN_BYTES) };
        match self.cuts.last_mut() {
            Some(cut) if cut.bytes + bytes <= run_bytes => {
                *cut = Cut {
                    bytes: cut.bytes + bytes,
                    count: cut.count + 1,
                    traits: cut.traits | traits,
                };
            }
            _ => self.cuts.push(Cut { bytes, count: 1, traits }),
        }
    }

    /// Cuts `batch`, which holds the messages that were added, without copying it.
    pub fn cut(self, queue: QueueId, mut batch: bytes::Bytes) -> impl Iterator<Item = Run> {
        let cut = move |cut: Cut| Run::new(queue, cut.count, cut.traits, batch.split_to(cut.bytes));
        self.cuts.into_iter().map(cut)
    }
}

/// Messages copied into runs for any of one topic's queues. Each queue keeps their order.
#[derive(Debug, Default)]
pub struct Copies {
    queues: std::collections::BTreeMap<QueueId, (Vec<u8>, RunCutter)>,
}

impl Copies {
    /// Adds the message whose encoding is `parts` joined.
    pub fn push(&mut self, queue: QueueId, parts: &[&[u8]], traits: u16) {
        let (batch, cutter) =
            self.queues.entry(queue).or_insert_with(|| (Vec::new(), RunCutter::new(queue)));
        let start = batch.len();
        batch::push_encoded(batch, parts);
        cutter.add(batch.len() - start, traits);
    }

    /// Adds a message that was held in `queue` to the queue it was bound for. It keeps its id.
    pub fn release(&mut self, queue: QueueId, number: MessageNumber, message: &MessageView<'_>) {
        let mut field = [0; ID_FIELD_BYTES_MAX];
        let mut rest = &mut field[..];
        if message.id.is_empty() {
            let mut digits = itoa::Buffer::new();
            let digits = digits.format(number.0);
            encode_key(ID_FIELD, WireType::LengthDelimited, &mut rest);
            rest.put_u8(digits.len() as u8);
            rest.put_slice(digits.as_bytes());
        }
        let id_bytes = ID_FIELD_BYTES_MAX - rest.len();
        let traits = index::traits_of(message) | index::INDEXED;
        self.push(QueueKind::destination(queue), &[message.encoded(), &field[..id_bytes]], traits);
    }

    /// Adds a dead letter. It keeps its id, and does not expire where it lies.
    pub fn bury(&mut self, number: MessageNumber, encoded: &[u8], origin: v1::Origin) {
        let mut letter = v1::Message::decode(encoded).expect("a stored message decodes");
        letter.id = message_id(&letter.id, number.0).into_owned();
        letter.origin = Some(origin);
        self.push(QueueId(0), &[&letter.encode_to_vec()], index::INDEXED);
    }

    pub fn event(&mut self, event: Event) {
        self.push(QueueKind::Journal.id(), &[&event.encode_to_vec()], index::INDEXED);
    }

    pub fn into_runs(self) -> Vec<Run> {
        let queues = self.queues.into_iter();
        queues.flat_map(|(queue, (batch, cutter))| cutter.cut(queue, batch.into())).collect()
    }
}
