//! How an [`Error`] travels as a gRPC status, and back.

use std::fmt;

use tonic::{Code, Status, metadata::MetadataValue};

use crate::v1::{Error, ErrorCode};

const TRAILER: &str = "apogee-error";
const LEADER_TRAILER: &str = "apogee-leader";

impl Error {
    /// An error with a code for programs and a message for people.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), leader: String::new() }
    }

    /// The broker's error in `status`, or `None` if the status came from the transport.
    pub fn from_status(status: &Status) -> Option<Self> {
        let name = status.metadata().get(TRAILER)?.to_str().ok()?;
        let leader = status.metadata().get(LEADER_TRAILER).and_then(|it| it.to_str().ok());
        let error = Self::new(ErrorCode::from_str_name(name).unwrap_or_default(), status.message());
        Some(Self { leader: leader.unwrap_or_default().into(), ..error })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let name = error.code().as_str_name();
        let code = match error.code() {
            InvalidArgument | InvalidName | MalformedBatch | InvalidMessage | TooLarge
            | UnknownReceipt | InvalidFilter | DelayTooLong | DelayWithOrderKey
            | DelayInTransaction => Code::InvalidArgument,
            LeaseLost | GroupConflict | SequenceConflict | DecisionConflict | AlreadyDue => {
                Code::FailedPrecondition
            }
            NotFound => Code::NotFound,
            AlreadyExists => Code::AlreadyExists,
            LimitReached | NoRoom => Code::ResourceExhausted,
            OffsetOutOfRange => Code::OutOfRange,
            Unauthenticated => Code::Unauthenticated,
            PermissionDenied => Code::PermissionDenied,
            Moved => Code::Aborted,
            SetConflict => Code::FailedPrecondition,
            Unavailable | NotLeader => Code::Unavailable,
            Storage => Code::DataLoss,
            Unspecified => Code::Unknown,
        };
        let mut status = Status::new(code, error.message);
        status.metadata_mut().insert(TRAILER, MetadataValue::from_static(name));
        if let Some(leader) = error.leader.parse().ok().filter(|_| !error.leader.is_empty()) {
            status.metadata_mut().insert(LEADER_TRAILER, leader);
        }
        status
    }
}
