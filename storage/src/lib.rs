//! The storage of Apogee.

mod entry;
mod ids;

pub use entry::{Entry, Payload, Posting, Run, Span, StoredRun};
pub use ids::{LogId, LogIndex, MessageNumber, QueueId, Timestamp, TopicId};
