//! The sizes and ages of a queue's runs, from the index alone, for whoever decides what to keep.

use std::ops::Range;

use crate::index::{HeldPart, Need, Seek};
use crate::{MessageNumber, QueueId, Store, StoreError, Timestamp, TopicId};

/// A run without its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outline {
    pub offsets: Range<u64>,
    pub number: MessageNumber,
    pub time: Timestamp,
    pub body_bytes: u64,
}

impl Store {
    /// The stored runs that overlap `offsets`, in order.
    pub fn outlines(
        &self,
        topic: TopicId,
        queue: QueueId,
        mut offsets: Range<u64>,
    ) -> impl Iterator<Item = Result<Outline, StoreError>> {
        let mut held: Option<HeldPart> = None;
        std::iter::from_fn(move || {
            if offsets.is_empty() {
                return None;
            }
            if held.as_ref().is_none_or(|held| held.view().offsets.end <= offsets.start) {
                match self.index.find((topic.0, queue.0), Seek::Offset(offsets.start), Need::Rows) {
                    Ok(found) => held = found,
                    Err(error) => return Some(Err(error)),
                }
            }
            let row = held.as_ref()?.view().rows_from(offsets.start)[0];
            offsets.start = row.end();
            (row.offset < offsets.end).then_some(Ok(Outline {
                offsets: row.offset..row.end(),
                number: MessageNumber(row.number),
                time: Timestamp(row.time_ms),
                body_bytes: row.body_bytes.into(),
            }))
        })
    }

    /// A time by which the oldest segments that hold `bytes` were written, unless it takes them all.
    pub fn time_after(&self, bytes: u64) -> Option<Timestamp> {
        self.index.time_after(bytes)
    }
}
