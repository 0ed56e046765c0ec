//! RocketMQ's types of message, and which of them a topic takes from the SDKs that know of them.

use super::{Error, Result, record::TopicSpec};

/// The attribute in which RocketMQ's tools give a topic its type.
pub const ATTRIBUTE: &str = "message.type";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageType {
    Normal,
    Fifo,
    Delay,
    Transaction,
    Priority,
}

use MessageType::*;

impl MessageType {
    /// A message has the first type that fits it.
    pub fn of(transactional: bool, delayed: bool, order_key: &str, priority: Option<u32>) -> Self {
        match () {
            () if transactional => Transaction,
            () if delayed => Delay,
            () if !order_key.is_empty() => Fifo,
            () if priority.is_some() => Priority,
            () => Normal,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Normal => "NORMAL",
            Fifo => "FIFO",
            Delay => "DELAY",
            Transaction => "TRANSACTION",
            Priority => "PRIORITY",
        }
    }
}

impl TopicSpec {
    /// A topic without a type takes every one.
    pub fn message_types(&self) -> Result<&'static [MessageType]> {
        Ok(match self.attributes.get(ATTRIBUTE).map(String::as_str) {
            Some("NORMAL") => &[Normal],
            Some("FIFO") => &[Fifo],
            Some("DELAY") => &[Delay],
            Some("TRANSACTION") => &[Transaction],
            Some("PRIORITY") => &[Priority],
            Some("MIXED") => &[Normal, Fifo, Delay, Transaction],
            Some("LITE") => return Err(no_lite_topics()),
            _ => &[Normal, Fifo, Delay, Transaction, Priority],
        })
    }
}

pub fn no_lite_topics() -> Error {
    Error::InvalidArgument(
        "Apogee does not support lite topics; use a topic for each stream, or one FIFO topic with a \
         message group for each"
            .into(),
    )
}
