//! Refusals, under the codes that the SDKs turn into their own errors.

use apogee_proto::{
    rocketmq::{Code, Status},
    v1::ErrorCode,
};

use crate::engine::{Error, message_type};

pub type Answer<T> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: Code,
    cause: String,
}

/// RocketMQ's own text, which some programs print.
pub fn ok() -> Status {
    Status { code: Code::Ok.into(), message: "OK".into() }
}

impl Refusal {
    pub fn new(code: Code, cause: impl Into<String>) -> Self {
        Self { code, cause: cause.into() }
    }

    pub fn bad(cause: impl Into<String>) -> Self {
        Self::new(Code::BadRequest, cause)
    }

    pub fn lite() -> Self {
        Self::new(Code::Unsupported, message_type::no_lite_topics().to_string())
    }

    /// Programs look for the code's name in the text.
    pub fn stale(error: &Error) -> Self {
        Self::new(Code::InvalidReceiptHandle, format!("INVALID_RECEIPT_HANDLE: {error}"))
    }
}

impl From<Refusal> for Status {
    fn from(Refusal { code, cause }: Refusal) -> Self {
        Self { code: code.into(), message: cause }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match (&error, error.code()) {
            (Error::UnknownReceipt | Error::LeaseLost, _) => return Self::stale(&error),
            (Error::NoTopic(name), _) => {
                let cause =
                    format!("there is no topic {name:?}; `apogee topic add {name}` creates it");
                return Self::new(Code::TopicNotFound, cause);
            }
            (Error::Overloaded, _) => Code::TooManyRequests,
            (Error::InvalidName { kind: "topic", .. }, _) => Code::IllegalTopic,
            (Error::InvalidName { .. }, _) => Code::IllegalConsumerGroup,
            (Error::NoGroup(_), _) => Code::ConsumerGroupNotFound,
            (Error::MessageTooLarge { .. }, _) => Code::MessageBodyTooLarge,
            (Error::SignIn(_) | Error::Denied { .. }, _) => Code::Unauthorized,
            (Error::Closed { .. }, _) => Code::Forbidden,
            (_, ErrorCode::LimitReached | ErrorCode::NoRoom) => Code::TooManyRequests,
            (_, ErrorCode::TooLarge) => Code::PayloadTooLarge,
            (_, ErrorCode::NotFound) => Code::NotFound,
            (_, ErrorCode::InvalidFilter) => Code::IllegalFilterExpression,
            (_, ErrorCode::DelayTooLong) => Code::IllegalDeliveryTime,
            (_, ErrorCode::DelayWithOrderKey | ErrorCode::DelayInTransaction) => {
                Code::MessagePropertyConflictWithType
            }
            (
                _,
                ErrorCode::InvalidArgument
                | ErrorCode::InvalidMessage
                | ErrorCode::GroupConflict
                | ErrorCode::AlreadyDue,
            ) => Code::BadRequest,
            _ => Code::InternalServerError,
        };
        Self::new(code, error.to_string())
    }
}
