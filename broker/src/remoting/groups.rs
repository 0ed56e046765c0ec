//! What RocketMQ's tools ask about groups.

use std::collections::BTreeMap;

use apogee_proto::v1::{self, start::At};
use apogee_storage::QueueId;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    codes::outcome,
    frame::Command,
    reply::{Answer, Refusal, Reply},
    send::natural,
    session::Session,
    shapes::{self, Subscription},
};
use crate::engine::{
    self, Error, GroupId,
    access::Need,
    limits::{BACKOFF_STEPS_MAX, abridged},
    record::GroupSpec,
};

/// A group's settings. Those that are absent are left as they are.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    group_name: String,
    consume_enable: Option<bool>,
    consume_broadcast_enable: Option<bool>,
    consume_message_orderly: Option<bool>,
    retry_max_times: Option<u32>,
    #[serde(skip_serializing)]
    group_retry_policy: Option<RetryPolicy>,
    #[serde(skip_deserializing)]
    retry_queue_nums: u32,
}

/// The tools send its type alone unless the operator has given it figures.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RetryPolicy {
    r#type: Option<String>,
    customized_retry_policy: Option<Customized>,
    exponential_retry_policy: Option<Exponential>,
}

#[derive(Debug, Deserialize)]
struct Customized {
    next: Vec<u64>,
}

#[derive(Debug, Deserialize)]
struct Exponential {
    initial: u64,
    max: u64,
    multiplier: u64,
}

impl RetryPolicy {
    fn backoff_ms(self) -> Option<Vec<u64>> {
        if self.r#type.as_deref() != Some("EXPONENTIAL") {
            return Some(self.customized_retry_policy?.next);
        }
        let Exponential { initial, max, multiplier } = self.exponential_retry_policy?;
        let next = |&ms: &u64| (ms < max).then(|| ms.saturating_mul(multiplier).min(max));
        Some(std::iter::successors(Some(initial.min(max)), next).take(BACKOFF_STEPS_MAX).collect())
    }
}

impl From<&GroupSpec> for Settings {
    fn from(spec: &GroupSpec) -> Self {
        Self {
            group_name: spec.name.clone(),
            consume_enable: Some(!spec.consume_disabled),
            consume_broadcast_enable: Some(!spec.broadcast_disabled),
            consume_message_orderly: Some(spec.orderly),
            retry_max_times: Some(spec.max_attempts.wrapping_sub(1).min(i32::MAX as u32)),
            group_retry_policy: None,
            retry_queue_nums: 1,
        }
    }
}

/// A group's place in one queue.
#[derive(Clone, Copy, Debug)]
struct Place {
    queue: QueueId,
    offset: u64,
    end: u64,
}

pub(super) async fn list(session: &Session) -> Answer {
    session.caller().settle().await?;
    Ok(session.caller().with_grant(|grant| {
        let ledger = grant.ledger();
        let seen = ledger.groups().filter(|own| grant.allows(Need::SeeGroup(&own.name)));
        let table: BTreeMap<_, _> = seen.map(|own| (&own.name, Settings::from(own))).collect();
        let version = json!({ "timestamp": ledger.time().0, "counter": table.len() });
        Ok(Reply::json(&json!({ "subscriptionGroupTable": table, "dataVersion": version })))
    })?)
}

pub(super) async fn settings(session: &Session, command: &Command<'_>) -> Answer {
    let name = command.text("group")?;
    session.caller().settle().await?;
    session.caller().look(Need::SeeGroup(name), |ledger| {
        Ok(Reply::json(&Settings::from(ledger.group_named(name)?)))
    })?
}

pub(super) async fn put(session: &Session, command: &Command<'_>) -> Answer {
    let mut settings: Settings = command.json()?;
    let backoff_ms = settings.group_retry_policy.take().and_then(RetryPolicy::backoff_ms);
    let edit = |spec: &mut GroupSpec| {
        spec.consume_disabled = settings.consume_enable.map_or(spec.consume_disabled, |on| !on);
        spec.broadcast_disabled =
            settings.consume_broadcast_enable.map_or(spec.broadcast_disabled, |on| !on);
        spec.orderly = settings.consume_message_orderly.unwrap_or(spec.orderly);
        spec.max_attempts =
            settings.retry_max_times.map_or(spec.max_attempts, |own| own.saturating_add(1));
    };
    let put = |sequencer: &mut engine::Sequencer| {
        if let Some(backoff_ms) = backoff_ms {
            let own = v1::GroupSettings { backoff_ms, ..Default::default() };
            sequencer.ensure_group(&settings.group_name)?;
            sequencer.update_group(&settings.group_name, own)?;
        }
        sequencer.put_group(&settings.group_name, edit)
    };
    session.caller().perform(Need::AdminGroup(&settings.group_name), put).await?;
    Ok(Reply::default())
}

pub(super) async fn delete(session: &Session, command: &Command<'_>) -> Answer {
    let request =
        v1::DeleteGroupRequest { name: command.text("groupName")?.into(), ..Default::default() };
    match session.caller().delete_group(&request).await {
        Ok(()) | Err(Error::NoGroup(_)) => Ok(Reply::default()),
        Err(error) => Err(error.into()),
    }
}

pub(super) async fn progress(session: &Session, command: &Command<'_>) -> Answer {
    let caller = session.caller();
    caller.settle().await?;
    let topics = places(session, command.text("consumerGroup")?, command.get("topic"))?;
    let mut rows = Vec::new();
    for (topic, places) in &topics {
        let lasts = places.iter().map(|place| (place.queue, place.offset.wrapping_sub(1)));
        let times = caller.stored_times(topic, lasts.collect()).await?;
        rows.extend(places.iter().zip(times).map(|(place, time)| {
            let progress = json!({
                "brokerOffset": place.end,
                "consumerOffset": place.offset,
                "pullOffset": place.offset,
                "lastTimestamp": time.map_or(0, |time| time.0),
            });
            (topic.as_str(), place.queue.0, progress)
        }));
    }
    Ok(Reply::body(format!("{{\"consumeTps\":0.0,{}}}", shapes::offset_table(rows))))
}

pub(super) fn connections(session: &Session, command: &Command<'_>) -> Answer {
    let group = command.text("consumerGroup")?;
    session.caller().rosters(Need::SeeGroup(group), |rosters| {
        let members: Vec<_> = rosters.members(group).map(|(_, member, _)| member).collect();
        let first = members.first().ok_or_else(|| {
            Refusal::new(outcome::OFFLINE, format!("group {:?} has no member", abridged(group)))
        })?;
        let connections = members.iter().map(|member| {
            json!({
                "clientId": member.identity.client,
                "clientAddr": member.identity.address,
                "language": member.profile.language,
                "version": member.profile.version,
            })
        });
        let interests = members.iter().rev().flat_map(|member| &member.topics);
        let interests = interests.filter(|(topic, _)| session.caller().allows(Need::SeeTopic(topic)));
        let subscriptions: BTreeMap<_, _> = interests
            .map(|(topic, own)| (topic, Subscription::new(topic, &own.filter, own.version)))
            .collect();
        Ok(Reply::json(&json!({
            "connectionSet": connections.collect::<Vec<_>>(),
            "subscriptionTable": subscriptions,
            "consumeType": if first.profile.polls { "CONSUME_ACTIVELY" } else { "CONSUME_PASSIVELY" },
            "messageModel": if first.broadcast { "BROADCASTING" } else { "CLUSTERING" },
            "consumeFromWhere": Some(&first.profile.start).filter(|start| !start.is_empty()),
        })))
    })?
}

pub(super) async fn reset(session: &Session, command: &Command<'_>) -> Answer {
    let (group, topic) = (command.text("group")?, command.text("topic")?);
    let queue = natural(command.optional("queueId")?);
    let offset = command.optional::<i64>("offset")?.and_then(|own| own.try_into().ok());
    let at = match (offset.filter(|_| queue.is_some()), command.optional::<i64>("timestamp")?) {
        (Some(offset), _) => At::Offset(offset),
        (None, Some(time_ms @ 0..)) => At::TimeMs(time_ms as u64),
        (None, _) => At::Latest(true),
    };
    session.caller().settle().await?;
    session.caller().look(Need::Member(group), |ledger| ledger.group_named(group).map(drop))??;
    let to = Some(v1::Start { at: Some(at) });
    let seek = v1::SeekRequest {
        group: group.into(),
        topic: topic.into(),
        to,
        queue,
        ..Default::default()
    };
    session.caller().move_group(&seek).await?;
    session.front.deliver_notices();
    let places = places(session, group, Some(topic))?.into_values().flatten();
    let moved = places.filter(|place| queue.is_none_or(|queue| queue == place.queue.0));
    let rows = moved.map(|place| (topic, place.queue.0, place.offset.into()));
    Ok(Reply::body(format!("{{{}}}", shapes::offset_table(rows))))
}

/// Where a group stands in each topic that it reads, or in `only` one.
fn places(
    session: &Session,
    group: &str,
    only: Option<&str>,
) -> engine::Result<BTreeMap<String, Vec<Place>>> {
    session.caller().with_grant(|grant| {
        grant.check(Need::SeeGroup(group))?;
        let ledger = grant.ledger();
        let id = ledger.find_group(group).map(|group| GroupId(group.id));
        let subscriptions = id.into_iter().flat_map(|id| ledger.subscriptions_of(id));
        let of_topic = |subscription: &engine::ledger::Subscription| {
            let topic = ledger.topic_of(subscription);
            let places = topic.plain_queues().map(|(queue, bounds)| Place {
                queue,
                offset: subscription.floor(queue).max(bounds.low),
                end: bounds.end,
            });
            let wanted = subscription.member.is_empty()
                && only.is_none_or(|only| only == topic.spec.name)
                && grant.allows(Need::SeeTopic(&topic.spec.name));
            wanted.then(|| (topic.spec.name.clone(), places.collect()))
        };
        Ok(subscriptions.filter_map(of_topic).collect())
    })
}
