//! A topic's hidden queues.
//!
//! Whatever must wait or be looked up later is stored as messages in a queue that readers do not
//! see. So the log and its indexes hold it, and the heap does not. The top four bits of a queue id
//! give its kind; they are part of the stored format.

use apogee_storage::QueueId;

use super::SubscriptionId;

const KIND_SHIFT: u32 = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueKind {
    /// The queue with this number, as users know it.
    Plain(u32),
    /// Dead letters on their way back to one subscription.
    Redriven(SubscriptionId),
    /// Delayed messages bound for this plain queue.
    Timers(u32),
    /// Half messages bound for this plain queue.
    Halves(u32),
    /// What happened to messages, other than an ack: see [`super::record::Event`].
    Journal,
}

impl QueueKind {
    pub fn of(queue: QueueId) -> Self {
        let index = queue.0 & ((1 << KIND_SHIFT) - 1);
        match queue.0 >> KIND_SHIFT {
            0 => Self::Plain(index),
            1 => Self::Redriven(SubscriptionId(index)),
            2 => Self::Timers(index),
            3 => Self::Halves(index),
            _ => Self::Journal,
        }
    }

    pub fn id(self) -> QueueId {
        let (kind, index) = match self {
            Self::Plain(index) => (0, index),
            Self::Redriven(subscription) => (1, subscription.0),
            Self::Timers(index) => (2, index),
            Self::Halves(index) => (3, index),
            Self::Journal => (4, 0),
        };
        assert!(index >> KIND_SHIFT == 0);
        QueueId(kind << KIND_SHIFT | index)
    }

    /// The queue that users know a message of `queue` by: for a held one, that which it is bound for.
    pub fn destination(queue: QueueId) -> QueueId {
        match Self::of(queue) {
            Self::Timers(index) | Self::Halves(index) => QueueId(index),
            _ => queue,
        }
    }

    /// Whether groups read it.
    pub fn is_read(self) -> bool {
        matches!(self, Self::Plain(_) | Self::Redriven(_))
    }

    /// Whether its messages are held back until a timer fires or a transaction commits.
    pub fn is_held(self) -> bool {
        matches!(self, Self::Timers(_) | Self::Halves(_))
    }
}
