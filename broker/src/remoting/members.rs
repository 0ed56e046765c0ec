//! Heartbeats, the list of a group's members, and queue locks.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::{
    BROKER,
    codes::outcome,
    frame::Command,
    reply::{Answer, Refusal, Reply},
    session::Session,
    shapes::{Queue, Subscription},
    transactions,
};
use crate::{
    engine::{
        self,
        access::Need,
        dispatcher::Identity,
        limits::abridged,
        pulling::roster::{self, Interest, Profile},
    },
    node::GroupQueue,
};

/// Every Java client has a producer of this group for its own use.
const INNER_PRODUCER: &str = "CLIENT_INNER_PRODUCER";
/// Tools look at messages as this group. Were it created, it could keep them from being deleted.
const TOOLS_CONSUMER: &str = "TOOLS_CONSUMER";

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heartbeat {
    #[serde(rename = "clientID")]
    client: String,
    producer_data_set: Option<Vec<Producer>>,
    consumer_data_set: Option<Vec<Consumer>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Producer {
    group_name: String,
}

/// Some clients write the names of enums as numbers.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Consumer {
    group_name: String,
    #[serde(default)]
    consume_type: serde_json::Value,
    #[serde(default)]
    message_model: serde_json::Value,
    #[serde(default)]
    consume_from_where: serde_json::Value,
    subscription_data_set: Option<Vec<Subscription>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct FilterCheck {
    subscription_data: Subscription,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Locking {
    consumer_group: String,
    client_id: String,
    mq_set: Option<Vec<Queue>>,
}

/// One group's refusal leaves the client's other groups as they are.
pub(super) async fn heartbeat(session: &Arc<Session>, command: &Command<'_>) -> Answer {
    let Heartbeat { client, producer_data_set, consumer_data_set } = command.json()?;
    session.introduce(&client);
    let mut outcome = Ok(Reply::default());
    for Producer { group_name } in producer_data_set.iter().flatten() {
        if group_name != INNER_PRODUCER {
            // A group that cannot have checks is refused when it sends a half message.
            let _ = transactions::offer_checks(session, group_name);
        }
    }
    let identity = Arc::new(Identity { client, address: session.peer.clone() });
    for consumer in
        consumer_data_set.iter().flatten().filter(|own| own.group_name != TOOLS_CONSUMER)
    {
        if let Err(error) = join(session, command, identity.clone(), consumer) {
            let (client, group) = (abridged(&identity.client), abridged(&consumer.group_name));
            tracing::warn!(?client, ?group, "a consumer gets no queues: {error}");
            outcome = outcome.and(Err(error.into()));
        }
    }
    let settled = session.caller().settle().await;
    session.front.deliver_notices();
    settled?;
    outcome
}

fn join(
    session: &Session,
    command: &Command<'_>,
    identity: Arc<Identity>,
    consumer: &Consumer,
) -> engine::Result<()> {
    let mut barred = None;
    let topics = consumer.subscription_data_set.iter().flatten().map(|subscription| {
        let filter =
            subscription.filter().map_err(|error| barred = Some(error)).unwrap_or_default();
        let interest = Interest { filter: Arc::new(filter), version: subscription.sub_version };
        (subscription.topic.clone(), interest)
    });
    let heartbeat = roster::Heartbeat {
        identity,
        broadcast: consumer
            .message_model
            .as_str()
            .is_some_and(|model| model.eq_ignore_ascii_case("BROADCASTING")),
        topics: topics.collect(),
        profile: Profile {
            language: abridged(&command.language.0),
            version: command.version,
            polls: consumer.consume_type == "CONSUME_ACTIVELY",
            start: abridged(consumer.consume_from_where.as_str().unwrap_or_default()),
        },
    };
    session.caller().heartbeat(&consumer.group_name, session.link, heartbeat, barred)
}

pub(super) async fn unregister(session: &Session, command: &Command<'_>) -> Answer {
    if let Some(group) = command.get("producerGroup") {
        session.checkers.lock().remove(group).inspect(|checker| checker.abort());
    }
    if let Some(group) = command.get("consumerGroup") {
        session.front.gate.leave(session.link, Some(group));
        session.front.deliver_notices();
        session.caller().settle().await?;
    }
    Ok(Reply::default())
}

pub(super) fn list(session: &Session, command: &Command<'_>) -> Answer {
    let group = command.text("consumerGroup")?;
    // A client keeps its queues after a refusal. It gives them up when it is not in the list, and
    // then logs the list.
    let peers = session
        .caller()
        .rosters(Need::SeeGroup(group), |rosters| rosters.peers(group, session.link))?;
    let peers = peers.unwrap_or_else(|reason| vec![reason.to_string()]);
    if peers.is_empty() {
        return Err(Refusal::new(
            outcome::FAILED,
            format!("group {:?} has no member", abridged(group)),
        ));
    }
    Ok(Reply::json(&json!({ "consumerIdList": peers })))
}

pub(super) fn check_filter(command: &Command<'_>) -> Answer {
    command.json::<FilterCheck>()?.subscription_data.filter()?;
    Ok(Reply::default())
}

pub(super) async fn lock(session: &Session, command: &Command<'_>) -> Answer {
    let (caller, locking) = (session.caller(), command.json::<Locking>()?);
    let granted = caller.lock_queues(session.link, &locking.client_id, locking.places())?;
    let granted = locking.queues().zip(caller.confirm(granted).await?).filter(|&(_, own)| own);
    Ok(Reply::json(&json!({ "lockOKMQSet": granted.map(|(queue, _)| queue).collect::<Vec<_>>() })))
}

pub(super) async fn unlock(session: &Session, command: &Command<'_>) -> Answer {
    let (caller, locking) = (session.caller(), command.json::<Locking>()?);
    caller
        .confirm(caller.unlock_queues(session.link, &locking.client_id, locking.places())?)
        .await?;
    Ok(Reply::default())
}

impl Locking {
    fn queues(&self) -> impl Iterator<Item = &Queue> + Clone {
        self.mq_set.iter().flatten().filter(|queue| queue.broker_name == BROKER)
    }

    fn places(&self) -> impl Iterator<Item = GroupQueue<'_>> + Clone {
        let group = &self.consumer_group;
        self.queues().map(|own| GroupQueue { group, topic: &own.topic, queue: own.queue_id })
    }
}
