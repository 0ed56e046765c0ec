//! What a call's headers say: who makes it, in which namespace, and how long it will wait.

use std::{sync::Arc, time::Duration};

use apogee_proto::rocketmq::{Code, Resource};
use hyper::{
    header::{AUTHORIZATION, HeaderName},
    http::request::Parts,
};

use super::{
    Front,
    clients::{Client, ClientKey},
    signature,
    status::{Answer, Refusal},
};
use crate::{
    engine::limits::{self, CLIENT_NAME_BYTES_MAX, DEAD_LETTER_PREFIX, RETRY_PREFIX},
    node::Caller,
    transport::Ends,
};

const CLIENT_ID: HeaderName = HeaderName::from_static("x-mq-client-id");
const LANGUAGE: HeaderName = HeaderName::from_static("x-mq-language");
const VERSION: HeaderName = HeaderName::from_static("x-mq-client-version");
const NAMESPACE: HeaderName = HeaderName::from_static("x-mq-namespace");
const DATE: HeaderName = HeaderName::from_static("x-mq-date-time");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// Names that RocketMQ keeps for itself, so that its programs expect a refusal.
const SYSTEM_TOPIC_PREFIX: &str = "rmq_sys_";
const SYSTEM_TOPICS: [&str; 7] = [
    "BenchmarkTest",
    "CHECKPOINT_TOPIC",
    "OFFSET_MOVED_EVENT",
    "SCHEDULE_TOPIC_XXXX",
    "SELF_TEST_TOPIC",
    "TBW102",
    "TRANS_CHECK_MAX_TIME_TOPIC",
];
const SYSTEM_GROUP_PREFIX: &str = "CID_RMQ_SYS_";

/// The SDKs that need something of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sdk {
    Java,
    CSharp,
    Go,
    Node,
    Python,
    Rust,
    Other,
}

pub(super) struct Call {
    pub front: Arc<Front>,
    pub ends: Ends,
    pub caller: Caller,
    head: Parts,
}

impl Call {
    pub fn new(front: &Arc<Front>, head: Parts) -> Answer<Self> {
        let ends = *head.extensions.get::<Ends>().expect("the listener adds them");
        let text = |name| str::from_utf8(last(&head, name)).unwrap_or_default();
        let caller = signature::sign_in(&front.gate, ends, text(AUTHORIZATION), text(DATE))?;
        let call = Self { front: front.clone(), ends, caller, head };
        if call.header(&CLIENT_ID).is_empty() {
            let cause = "the header x-mq-client-id is missing; give each client an id of its own";
            return Err(Refusal::new(Code::ClientIdRequired, cause));
        }
        Ok(call)
    }

    /// As operators see it.
    pub fn client_id(&self) -> String {
        let mut id = String::from_utf8_lossy(self.header(&CLIENT_ID)).into_owned();
        id.truncate(id.floor_char_boundary(CLIENT_NAME_BYTES_MAX));
        id
    }

    /// Rust's ids repeat when a container restarts, so its connection tells its clients apart.
    pub fn client_key(&self) -> ClientKey {
        let peer = (self.sdk() == Sdk::Rust).then_some(self.ends.peer);
        ClientKey::of((self.caller.name(), self.header(&CLIENT_ID), peer))
    }

    /// What is remembered of the caller, who now counts as heard from.
    pub fn client(&self) -> Answer<Arc<Client>> {
        Ok(self.front.clients.hear(self.client_key(), self.caller.name())?)
    }

    pub fn sdk(&self) -> Sdk {
        match self.header(&LANGUAGE) {
            b"JAVA" => Sdk::Java,
            b"DOTNET" => Sdk::CSharp,
            b"GO" | b"GOLANG" => Sdk::Go,
            b"HTTP" | b"NODE_JS" | b"NODEJS" => Sdk::Node,
            b"PYTHON" => Sdk::Python,
            b"RUST" => Sdk::Rust,
            _ => Sdk::Other,
        }
    }

    /// The SDK's version, with 0 for each number that it does not give.
    pub fn version(&self) -> [u32; 3] {
        let mut numbers = self.text(&VERSION).split('.').map_while(|number| number.parse().ok());
        std::array::from_fn(|_| numbers.next().unwrap_or(0))
    }

    /// The host and port that the request was addressed to.
    pub fn authority(&self) -> Option<(&str, u16)> {
        Some((self.head.uri.host()?.trim_matches(['[', ']']), self.head.uri.port_u16()?))
    }

    /// How long the client waits for the answer.
    pub fn timeout(&self) -> Option<Duration> {
        let text = self.text(&TIMEOUT);
        let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
        let unit = match unit {
            "H" => Duration::from_hours(1),
            "M" => Duration::from_mins(1),
            "S" => Duration::from_secs(1),
            "m" => Duration::from_millis(1),
            "u" => Duration::from_micros(1),
            "n" => Duration::from_nanos(1),
            _ => return None,
        };
        unit.checked_mul(count.parse().ok()?)
    }

    /// The broker's name for a topic.
    pub fn topic(&self, resource: Option<&Resource>) -> Answer<String> {
        let name = self.name(resource);
        limits::check_topic_name(&name)?;
        let prefix = name.get(..SYSTEM_TOPIC_PREFIX.len()).unwrap_or_default();
        if prefix.eq_ignore_ascii_case(SYSTEM_TOPIC_PREFIX) || SYSTEM_TOPICS.contains(&&*name) {
            let cause = format!("the topic name {name:?} is reserved by RocketMQ; choose another");
            return Err(Refusal::new(Code::IllegalTopic, cause));
        }
        Ok(name)
    }

    /// The broker's name for a group.
    pub fn group(&self, resource: Option<&Resource>) -> Answer<String> {
        let name = self.name(resource);
        limits::check_group_name("group", &name)?;
        if name.starts_with(SYSTEM_GROUP_PREFIX) {
            let cause = format!("the group name {name:?} is reserved by RocketMQ; choose another");
            return Err(Refusal::new(Code::IllegalConsumerGroup, cause));
        }
        Ok(name)
    }

    /// A namespace becomes a prefix, just as the classic clients write it, so that both meet.
    fn name(&self, resource: Option<&Resource>) -> String {
        let Some(Resource { resource_namespace, name }) = resource else { return String::new() };
        let namespace = match resource_namespace.as_str() {
            "" => String::from_utf8_lossy(self.header(&NAMESPACE)),
            own => own.into(),
        };
        if namespace.is_empty() || name.is_empty() {
            return name.clone();
        }
        let mut prefixes = [DEAD_LETTER_PREFIX, RETRY_PREFIX].into_iter();
        let (prefix, name) =
            name.split_at(prefixes.find(|own| name.starts_with(own)).map_or(0, str::len));
        format!("{prefix}{namespace}%{name}")
    }

    fn header(&self, name: &HeaderName) -> &[u8] {
        last(&self.head, name)
    }

    fn text(&self, name: &HeaderName) -> &str {
        str::from_utf8(self.header(name)).unwrap_or_default()
    }
}

/// Go's SDK adds all its headers again with each retry, so the last value counts.
fn last(head: &Parts, name: impl hyper::header::AsHeaderName) -> &[u8] {
    head.headers.get_all(name).iter().next_back().map_or(&[], |value| value.as_bytes())
}
