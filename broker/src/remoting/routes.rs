//! The name server's part: every route leads to this broker, or in a replica set to the leader.

use apogee_proto::v1;
use serde_json::json;

use super::{
    BROKER, CLUSTER,
    codes::{outcome, request},
    frame::Command,
    reply::{Answer, Refusal, Reply},
    session::Session,
};
use crate::{
    engine::{
        self, Ledger,
        access::Need,
        limits::{self, RETRY_PREFIX},
    },
    node::Caller,
};

/// A producer that finds no route for its topic sends by the route of this one.
pub const TEMPLATE_TOPIC: &str = "TBW102";
const TEMPLATE_QUEUES: u32 = 8;
const QUEUES_DEFAULT: u32 = 4;
const TRACE_TOPIC: &str = "RMQ_SYS_TRACE_TOPIC";
const ORDER_NAMESPACE: &str = "ORDER_TOPIC_CONFIG";
/// From this version on, clients read broker ids that are quoted as JSON wants them.
const STANDARD_JSON_VERSION: i32 = 401;

pub const READABLE: u32 = 4;
pub const WRITABLE: u32 = 2;
const TEMPLATE: u32 = 1;

/// What clients are told of a topic's queues.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub read_queues: u32,
    pub write_queues: u32,
    pub permissions: u32,
}

impl Offer {
    pub fn of(ledger: &Ledger, name: &str) -> engine::Result<Self> {
        let topic = match ledger.topic_named(name) {
            Ok(topic) => topic,
            Err(error) => return Self::standing(name).ok_or(error),
        };
        let readable = if topic.spec.unreadable { 0 } else { READABLE };
        let permissions = readable | if topic.spec.unwritable { 0 } else { WRITABLE };
        Ok(Self {
            read_queues: topic.read_queues(),
            write_queues: topic.write_queues(),
            permissions,
        })
    }

    /// That of a topic which clients take for granted, and which is created when it is used. With
    /// the route of its retry topic, a consumer finds the broker before its own topic exists.
    fn standing(name: &str) -> Option<Self> {
        let is_group = |group| limits::check_group_name("group", group).is_ok();
        let (queues, template) = match name {
            TEMPLATE_TOPIC | CLUSTER => (TEMPLATE_QUEUES, TEMPLATE),
            BROKER => (1, TEMPLATE),
            TRACE_TOPIC => (1, 0),
            _ if name.strip_prefix(CLUSTER) == Some("_REPLY_TOPIC") => (1, 0),
            _ if name.strip_prefix(RETRY_PREFIX).is_some_and(is_group) => (1, 0),
            _ => return None,
        };
        let permissions = READABLE | WRITABLE | template;
        Some(Self { read_queues: queues, write_queues: queues, permissions })
    }
}

/// Creates a topic with the queues that its first producer has assumed.
pub async fn create_on_first_use(
    caller: &Caller,
    name: &str,
    asked: Option<u32>,
) -> engine::Result<()> {
    let assumed = asked.unwrap_or(QUEUES_DEFAULT).clamp(1, TEMPLATE_QUEUES);
    let queues = Some(Offer::standing(name).map_or(assumed, |offer| offer.write_queues));
    caller
        .perform(Need::Send(name), |sequencer| match sequencer.ledger().find_topic(name) {
            Some(_) => Ok(()),
            None => sequencer
                .create_topic(name, v1::TopicSettings { queues, ..Default::default() })
                .map(drop),
        })
        .await
}

pub(super) fn route(session: &Session, command: &Command<'_>) -> Answer {
    let topic = command.text("topic")?;
    let offer = session.caller().with_grant(|grant| match grant.check(Need::SeeTopic(topic)) {
        Ok(()) => Offer::of(grant.ledger(), topic),
        Err(denied) => Offer::standing(topic).ok_or(denied),
    })?;
    let standard = command.version >= STANDARD_JSON_VERSION
        || command.get("acceptStandardJsonOnly") == Some("true");
    let queues = json!({
        "brokerName": BROKER,
        "perm": offer.permissions,
        "readQueueNums": offer.read_queues,
        "topicSysFlag": 0,
        "writeQueueNums": offer.write_queues,
    });
    let broker = broker(session, standard)?;
    Ok(Reply::body(format!(
        r#"{{"brokerDatas":[{broker}],"filterServerTable":{{}},"queueDatas":[{queues}]}}"#
    )))
}

pub(super) fn cluster(session: &Session) -> Answer {
    let broker = broker(session, false)?;
    Ok(Reply::body(format!(
        r#"{{"brokerAddrTable":{{"{BROKER}":{broker}}},"clusterAddrTable":{{"{CLUSTER}":["{BROKER}"]}}}}"#
    )))
}

/// Go's client cuts this apart by hand, so it holds no spaces.
fn broker(session: &Session, standard: bool) -> Result<String, Refusal> {
    let address = match session.front.gate.leader()? {
        None => json!(session.address),
        Some(leader) if !leader.remoting.is_empty() => json!(leader.remoting),
        Some(leader) => {
            let node = leader.node;
            let cause =
                format!("node {node} leads, and names no Remoting address; give it --remoting");
            return Err(Refusal::new(outcome::UNAVAILABLE, cause));
        }
    };
    let master = if standard { "\"0\"" } else { "0" };
    Ok(format!(
        r#"{{"brokerAddrs":{{{master}:{address}}},"brokerName":"{BROKER}","cluster":"{CLUSTER}"}}"#
    ))
}

/// Tools use the name server's values to pin an ordered topic's queues to brokers. With one broker
/// such a value follows from the topic, so none is kept.
pub(super) fn value(session: &Session, command: &Command<'_>) -> Answer {
    let pins_queues = command.get("namespace") == Some(ORDER_NAMESPACE);
    match command.code {
        request::GET_VALUE => {
            session.caller().look(Need::SeeTopic(command.text("key")?), |ledger| {
                let topic = ledger
                    .find_topic(command.text("key")?)
                    .filter(|topic| pins_queues && topic.spec.ordered)
                    .ok_or_else(|| Refusal::new(outcome::NOT_FOUND, "no value has this key"))?;
                let fields = vec![("value", format!("{BROKER}:{}", topic.write_queues()))];
                Ok(Reply { fields, ..Reply::default() })
            })?
        }
        request::PUT_VALUE if !pins_queues => {
            Err(Refusal::new(outcome::UNSUPPORTED, "Apogee does not keep values for its clients"))
        }
        _ => Ok(Reply::default()),
    }
}
