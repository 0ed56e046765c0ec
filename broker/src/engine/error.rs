//! Why a request was refused. The text names the cause and the remedy; the code is for programs.

use std::time::Duration;

use apogee_proto::{Malformed, v1::ErrorCode};
use apogee_storage::{MessageNumber, QueueId, StoreError, TopicId};
use bytesize::ByteSize;

use super::limits::spelled;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    InvalidArgument(String),
    #[error(
        "{name:?} is not a valid {kind} name; use 1 to {bytes_max} letters, digits, '_', '-', '%' \
         and '|'"
    )]
    InvalidName { kind: &'static str, name: String, bytes_max: usize },
    #[error(
        "the batch is malformed at message {index}: {cause}; encode it as apogee.v1.Batch, with \
         the .proto files of this broker's version"
    )]
    MalformedBatch { index: usize, cause: Malformed },
    #[error("{0}")]
    InvalidMessage(String),
    #[error(
        "message is {size_bytes} bytes and the broker accepts at most {limit_bytes}; split the \
         message, or start the broker with a larger --max-message-size"
    )]
    MessageTooLarge { size_bytes: usize, limit_bytes: usize },
    #[error(
        "the request is over {limit_bytes} bytes; split it, or start the broker with a larger \
         --max-message-size"
    )]
    RequestTooLarge { limit_bytes: usize },
    #[error(
        "the broker has no memory to spare for this request, and did nothing with it; try again, \
         make fewer or smaller requests at once, or give the broker more memory"
    )]
    Overloaded,
    #[error("the batch holds more than {limit} messages; split it")]
    BatchTooLarge { limit: usize },
    #[error(
        "the delay is {} and the broker accepts at most {}; shorten it (times are in \
         milliseconds), or start the broker with a larger --max-delay",
        spelled(*delay), spelled(*limit)
    )]
    DelayTooLong { delay: Duration, limit: Duration },
    #[error(
        "a delayed message cannot keep its place among those of its order key; drop one of the two"
    )]
    DelayWithOrderKey,
    #[error("a message in a transaction cannot be delayed; drop the delay, or send it on its own")]
    DelayInTransaction,
    #[error(
        "sequence {number} of producer {producer:?} was already used for other messages; give \
         each new request a higher number, and each producer instance its own name"
    )]
    SequenceReused { producer: String, number: u64 },
    #[error(
        "sequence {number} of producer {producer:?} is older than the broker remembers, so it may \
         or may not be stored; to store it regardless, send it under a new number"
    )]
    SequenceForgotten { producer: String, number: u64 },

    #[error("there is no topic {0:?}; `apogee topic ls` lists those that exist")]
    NoTopic(String),
    #[error("there is no group {0:?}; `apogee group ls` lists those that exist")]
    NoGroup(String),
    #[error(
        "group {group:?} does not read topic {topic:?}; `apogee group info {group}` lists what it \
         reads"
    )]
    NoSubscription { group: String, topic: String },
    #[error("topic {topic:?} has no queue {queue}; its queues are 0 to {}", queues - 1)]
    NoQueue { topic: String, queue: u32, queues: u32 },
    #[error(
        "there is no transaction {0}, or it was decided and may since have been deleted; use the \
         number that its send returned, or one that `apogee transaction ls` lists"
    )]
    NoTransaction(MessageNumber),
    #[error("no delayed message has the id {0:?}; `apogee timer ls` lists those that are pending")]
    NoTimer(String),
    #[error(
        "group {group:?} has no dead letter {id:?}; `apogee dlq ls {group}` lists those it has"
    )]
    NoLetter { group: String, id: String },
    #[error("{kind} {name:?} already exists; `apogee {kind} edit` changes it")]
    AlreadyExists { kind: &'static str, name: String },
    #[error("the broker already holds {limit} {what}; {remedy}")]
    LimitReached { what: &'static str, limit: usize, remedy: &'static str },
    #[error("offset {offset} is past the end of queue {queue}, which is {end}; use one up to that")]
    OffsetOutOfRange { queue: u32, offset: u64, end: u64 },

    #[error("the receipt is not one that this broker gave out; pass it exactly as it was received")]
    UnknownReceipt,
    #[error(
        "the lease has ended, so the message may be delivered again; answer sooner, renew the \
         lease, or ask for a longer one"
    )]
    LeaseLost,
    #[error(
        "the lease has ended, and the message has become a dead letter; purge the letter if its \
         work is done, and answer sooner or renew the lease"
    )]
    DeadLettered,
    #[error(
        "the group was moved by a seek or a new filter, or was deleted, so its earlier receipts \
         are void; subscribe or read its offsets again"
    )]
    Moved,
    #[error(
        "group {group:?} is reading topic {topic:?} with {current}, {members}, and this consumer \
         asks for {asked}; use the same filter or another group, or stop the other members first"
    )]
    FilterConflict { group: String, topic: String, current: String, asked: String, members: String },
    #[error(
        "group {group:?} is reading topic {topic:?} by acks, {members}, so it cannot commit \
         offsets; use another group, or stop those members first"
    )]
    CommitConflict { group: String, topic: String, members: String },
    #[error(
        "group {group:?} has the order \"{current}\", not \"{asked}\", and keeps it once it has \
         read a topic; use that order, or another group"
    )]
    OrderConflict { group: String, current: &'static str, asked: &'static str },
    #[error(
        "group {group:?} is reading topic {topic:?} by offsets, as {member} is; use another \
         group, or stop those members first"
    )]
    ReadByOffsets { group: String, topic: String, member: String },
    #[error(
        "in group {group:?}, {current} and {asked} both read topic {topic:?} but differ in their \
         other topics, so they cannot share out the queues; the latter reads none until the former \
         has left, or both read the same topics"
    )]
    TopicsConflict { group: String, topic: String, current: String, asked: String },
    #[error(
        "two consumers in group {group:?} have the client id {client:?}, so the one at {reading} \
         reads and the one at {waiting} waits; give each its own instance name"
    )]
    ClientIdClash { group: String, client: String, waiting: String, reading: String },
    #[error(
        "the retries of group {group:?} go to {reader}, which reads other topics; give consumers \
         of different topics a group each"
    )]
    RetriesTaken { group: String, reader: String },
    #[error("{kind} {name:?} is closed for {action}; open it with `mqadmin {command}`")]
    Closed { kind: &'static str, name: String, action: &'static str, command: &'static str },
    #[error("there is no message with the number {0}; it may have been deleted")]
    NoMessage(u64),
    #[error("the filter is not valid at character {place}: {cause}")]
    InvalidFilter { place: usize, cause: String },

    #[error("transaction {transaction} was already {decided}, and the first decision is final")]
    DecisionConflict { transaction: MessageNumber, decided: &'static str },
    #[error("message {0:?} has already fallen due, so it is too late to cancel it")]
    AlreadyDue(String),

    #[error("this node does not lead its set, and did nothing; ask node {node} at {address}")]
    NotLeader { node: u64, address: String },
    #[error("there is no leader, so nothing was done: {0}")]
    NoLeader(String),
    #[error(
        "this node's role changed before a majority confirmed the request, so the outcome is \
         unknown; repeat it at the leader"
    )]
    Deposed,
    #[error("the set has no node {0}; see `apogee cluster status`")]
    NoNode(u64),
    #[error("{0}")]
    SetConflict(String),
    #[error(transparent)]
    SignIn(super::access::SignIn),
    #[error("{who} may not {action}; {remedy}")]
    Denied { who: String, action: String, remedy: String },
    #[error("there is no user {0:?}; `apogee user ls` lists those that exist")]
    NoUser(String),

    #[error(
        "the disk is full: {} is free, of which {} is kept for acks and cleaning, and the broker \
         stores {}; {holder}",
        ByteSize(*free_bytes), ByteSize(*reserve_bytes.min(free_bytes)), ByteSize(*stored_bytes)
    )]
    DiskFull { free_bytes: u64, reserve_bytes: u64, stored_bytes: u64, holder: String },
    #[error(
        "topic {topic:?} holds {} and its quota is {}, so {} more do not fit; {remedy}, or raise \
         it with `apogee topic edit {topic} --quota`",
        ByteSize(*stored_bytes), ByteSize(*quota_bytes), ByteSize(*send_bytes)
    )]
    OverQuota {
        topic: String,
        stored_bytes: u64,
        send_bytes: u64,
        quota_bytes: u64,
        remedy: String,
    },
    #[error("the message at offset {offset} was deleted while it was being read; ask again")]
    Deleted { topic: TopicId, queue: QueueId, offset: u64 },

    #[error("the broker is stopping; try again once it is back")]
    Stopping,
    #[error("the broker cannot write its log and is stopping, so the outcome is unknown: {0}")]
    LogFailed(String),
    #[error("{0}")]
    Storage(String),
}

impl Error {
    /// For a request that has sequenced a part of its work, and so may not say that it did nothing.
    pub fn midway(self) -> Self {
        if let Self::NoLeader(_) = self { Self::Deposed } else { self }
    }

    /// The topic that a conflict in a group is about, which is the only one that its text names.
    pub fn contested_topic(&self) -> Option<&str> {
        match self {
            Self::FilterConflict { topic, .. }
            | Self::CommitConflict { topic, .. }
            | Self::ReadByOffsets { topic, .. }
            | Self::TopicsConflict { topic, .. } => Some(topic),
            _ => None,
        }
    }

    pub fn code(&self) -> ErrorCode {
        match self {
            Self::InvalidArgument(_) | Self::Closed { .. } => ErrorCode::InvalidArgument,
            Self::InvalidName { .. } => ErrorCode::InvalidName,
            Self::MalformedBatch { .. } => ErrorCode::MalformedBatch,
            Self::InvalidMessage(_) => ErrorCode::InvalidMessage,
            Self::MessageTooLarge { .. }
            | Self::RequestTooLarge { .. }
            | Self::BatchTooLarge { .. } => ErrorCode::TooLarge,
            Self::DelayTooLong { .. } => ErrorCode::DelayTooLong,
            Self::DelayWithOrderKey => ErrorCode::DelayWithOrderKey,
            Self::DelayInTransaction => ErrorCode::DelayInTransaction,
            Self::SequenceReused { .. } | Self::SequenceForgotten { .. } => {
                ErrorCode::SequenceConflict
            }
            Self::NoTopic(_)
            | Self::NoGroup(_)
            | Self::NoSubscription { .. }
            | Self::NoQueue { .. }
            | Self::NoTransaction(_)
            | Self::NoLetter { .. }
            | Self::NoMessage(_)
            | Self::Deleted { .. }
            | Self::NoNode(_)
            | Self::NoUser(_)
            | Self::NoTimer(_) => ErrorCode::NotFound,
            Self::AlreadyExists { .. } => ErrorCode::AlreadyExists,
            Self::LimitReached { .. } => ErrorCode::LimitReached,
            Self::OffsetOutOfRange { .. } => ErrorCode::OffsetOutOfRange,
            Self::UnknownReceipt => ErrorCode::UnknownReceipt,
            Self::LeaseLost | Self::DeadLettered => ErrorCode::LeaseLost,
            Self::SignIn(_) => ErrorCode::Unauthenticated,
            Self::Denied { .. } => ErrorCode::PermissionDenied,
            Self::Moved => ErrorCode::Moved,
            Self::FilterConflict { .. }
            | Self::CommitConflict { .. }
            | Self::ReadByOffsets { .. }
            | Self::TopicsConflict { .. }
            | Self::ClientIdClash { .. }
            | Self::RetriesTaken { .. }
            | Self::OrderConflict { .. } => ErrorCode::GroupConflict,
            Self::InvalidFilter { .. } => ErrorCode::InvalidFilter,
            Self::DecisionConflict { .. } => ErrorCode::DecisionConflict,
            Self::AlreadyDue(_) => ErrorCode::AlreadyDue,
            Self::Overloaded | Self::Stopping | Self::LogFailed(_) => ErrorCode::Unavailable,
            Self::Deposed => ErrorCode::Unavailable,
            Self::NotLeader { .. } | Self::NoLeader(_) => ErrorCode::NotLeader,
            Self::SetConflict(_) => ErrorCode::SetConflict,
            Self::DiskFull { .. } | Self::OverQuota { .. } => ErrorCode::NoRoom,
            Self::Storage(_) => ErrorCode::Storage,
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::UnknownOffset { topic, queue, offset } => {
                Self::Deleted { topic, queue, offset }
            }
            _ => Self::Storage(error.to_string()),
        }
    }
}

impl From<Error> for apogee_proto::v1::Error {
    fn from(error: Error) -> Self {
        let told = Self::new(error.code(), error.to_string());
        match error {
            Error::NotLeader { address, .. } => Self { leader: address, ..told },
            _ => told,
        }
    }
}
