//! A dispatcher's request to learn which messages of a queue it must deliver, and their order keys.

use std::ops::{ControlFlow, Range};

use apogee_proto::v1::Order;
use apogee_storage::QueueId;

use crate::engine::OrderKey;

/// The caller reports each message of `offsets` that passes the filter to [`Scan::found`], in order,
/// and hands the scan back. It may stop early by lowering `offsets.end`. If the scan has a
/// [`Scan::level`], only the messages of that level count.
#[derive(Debug)]
pub struct Scan {
    pub queue: QueueId,
    pub offsets: Range<u64>,
    pub(super) order: Order,
    pub(super) purpose: Purpose,
    pub(super) stretches: Vec<Stretch>,
}

#[derive(Debug)]
pub(super) enum Purpose {
    /// Moves the cursor on, by at most this many stretches.
    Advance { stretches_max: usize },
    /// Looks again at messages that the cursor passed, until `key` has found as many as it wants.
    CatchUp { key: OrderKey, wanted: u64 },
    /// Looks for about `wanted` messages of one priority level.
    Level { level: usize, wanted: usize },
    /// Learns whether messages that an earlier dispatcher delivered have keys.
    Identify,
}

/// Consecutive messages with the same key.
#[derive(Debug)]
pub(super) struct Stretch {
    pub offsets: Range<u64>,
    pub key: Option<OrderKey>,
}

impl Scan {
    pub(super) fn new(queue: QueueId, offsets: Range<u64>, order: Order, purpose: Purpose) -> Self {
        Self { queue, offsets, order, purpose, stretches: Vec::new() }
    }

    /// The priority level that it looks for, and at how many of its messages to stop.
    pub fn level(&self) -> Option<(usize, usize)> {
        match self.purpose {
            Purpose::Level { level, wanted } => Some((level, wanted)),
            _ => None,
        }
    }

    /// `order_keys` has one for each of `offsets`, with 0 for none, or is empty.
    pub fn found(&mut self, offsets: Range<u64>, order_keys: &[u64]) -> ControlFlow<()> {
        match self.order {
            Order::Queue => self.add(offsets, Some(OrderKey::MIN)),
            Order::None => self.add(offsets, None),
            _ if order_keys.is_empty() => self.add(offsets, None),
            _ => offsets
                .zip(order_keys)
                .try_for_each(|(at, &key)| self.add(at..at + 1, OrderKey::new(key))),
        }
    }

    #[inline]
    fn add(&mut self, offsets: Range<u64>, key: Option<OrderKey>) -> ControlFlow<()> {
        let Range { start, end } = offsets;
        match self.stretches.last_mut() {
            Some(last) if last.key == key && last.offsets.end == start => last.offsets.end = end,
            _ => self.stretches.push(Stretch { offsets, key }),
        }
        let enough = match &mut self.purpose {
            Purpose::Advance { stretches_max } => self.stretches.len() >= *stretches_max,
            Purpose::CatchUp { key: chased, wanted } if key == Some(*chased) => {
                *wanted = wanted.saturating_sub(end - start);
                *wanted == 0
            }
            Purpose::CatchUp { .. } | Purpose::Level { .. } | Purpose::Identify => false,
        };
        if enough {
            self.offsets.end = end;
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }
}
