//! What can go wrong. A caller can always tell "it did not happen" from "it may have happened".

use tonic::{Code, Status};

use crate::{ErrorCode, proto};

/// The result of an SDK call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request broke one of the broker's rules, and took no effect. See [`Error::code`].
    #[error(transparent)]
    Refused(proto::Error),
    /// The text given to [`connect`](crate::connect) is not a list of addresses.
    #[error("{0:?} is not a broker address; write HOST:PORT, such as localhost:8081")]
    InvalidAddress(String),
    /// TLS is needed, cannot be set up, or does not vouch for the broker. Nothing was sent.
    #[error("{0}")]
    Tls(String),
    /// No broker answered.
    #[error(
        "no broker answers at {addresses} ({cause}); check that the address is a broker's gRPC \
         port, or start one with `apogee serve`"
    )]
    Unreachable {
        /// Where the client looked.
        addresses: String,
        /// The last failure.
        cause: String,
    },
    /// The request never left this process, or only reached nodes that do not lead. So it took no
    /// effect, and sending it again is safe.
    #[error("not sent ({0}); check that the broker is running, then send it again")]
    NotSent(String),
    /// The request left but no answer came, so it may or may not have taken effect.
    #[error("outcome unknown ({0}); check that the broker is running and whether it took effect")]
    OutcomeUnknown(String),
    /// The client or subscription was closed, or the runtime that it was made on has stopped.
    #[error("the client or subscription is closed; connect or subscribe again")]
    Closed,
    /// [`Received::text`](crate::Received::text) met a body that is not text.
    #[error("the message body is not UTF-8 ({0}); read it with body()")]
    NotText(#[from] std::str::Utf8Error),
    /// The other side does not speak this version of the protocol.
    #[error("unexpected answer ({0}); check that the address is an Apogee broker's gRPC port")]
    Protocol(String),
}

impl Error {
    /// The broker's code, if this is a refusal.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused(error) => Some(error.code()),
            _ => None,
        }
    }

    /// Whether the request may have taken effect all the same.
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self, Self::OutcomeUnknown(_) | Self::Protocol(_))
    }

    pub(crate) fn refused(code: ErrorCode, message: impl Into<String>) -> Self {
        Self::Refused(proto::Error::new(code, message))
    }

    pub(crate) fn stream_ended() -> Self {
        Self::OutcomeUnknown("the broker ended the stream".into())
    }

    pub(crate) fn no_answer() -> Self {
        Self::OutcomeUnknown("the broker did not answer in time".into())
    }

    /// Whether trying again, perhaps at another address, can succeed.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::OutcomeUnknown(_)) || self.did_nothing_yet()
    }

    /// Whether the request is sure to have done nothing, and may yet succeed elsewhere or later.
    pub(crate) fn did_nothing_yet(&self) -> bool {
        matches!(self, Self::NotSent(_)) || self.code() == Some(ErrorCode::NotLeader)
    }

    /// The cause without the remedy, for use inside another error.
    pub(crate) fn cause(&self) -> String {
        match self {
            Self::OutcomeUnknown(cause) | Self::NotSent(cause) | Self::Protocol(cause) => {
                cause.clone()
            }
            other => other.to_string(),
        }
    }
}

impl From<proto::Error> for Error {
    fn from(error: proto::Error) -> Self {
        match error.code() {
            ErrorCode::Unavailable => Self::OutcomeUnknown(error.message),
            _ => Self::Refused(error),
        }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        if let Some(error) = proto::Error::from_status(&status) {
            return error.into();
        }
        // The outer layers say only "transport error"; the innermost names the cause.
        let sources = std::iter::successors(std::error::Error::source(&status), |e| e.source());
        let was_not_dialled = sources.clone().any(|source| source.is::<tonic::ConnectError>());
        let cause = sources.last().map_or_else(|| status.message().into(), ToString::to_string);
        match status.code() {
            _ if was_not_dialled => Self::NotSent(cause),
            Code::Unavailable
            | Code::Unknown
            | Code::Cancelled
            | Code::Internal
            | Code::DeadlineExceeded
            | Code::ResourceExhausted => Self::OutcomeUnknown(cause),
            code => Self::Protocol(format!("{code:?}: {cause}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_told_apart_from_an_unknown_outcome() {
        let through_status = |code| Error::from(Status::from(proto::Error::new(code, "why")));
        let refusal = through_status(ErrorCode::LimitReached);
        assert_eq!(refusal.code(), Some(ErrorCode::LimitReached));
        assert!(!refusal.is_outcome_unknown());
        for unknown in [through_status(ErrorCode::Unavailable), Status::unknown("reset").into()] {
            assert!(unknown.is_outcome_unknown() && unknown.is_transient());
            assert_eq!(unknown.code(), None);
        }
    }
}
