//! What RocketMQ's tools ask about topics.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    frame::Command,
    reply::{Answer, Reply},
    routes::{Offer, READABLE, WRITABLE},
    session::Session,
    shapes,
};
use crate::engine::{
    self, Error,
    access::Need,
    message_type::{self, MessageType},
};

pub(super) async fn list(session: &Session) -> Answer {
    session.caller().settle().await?;
    Ok(session.caller().with_grant(|grant| {
        let names = grant.ledger().topics().map(|topic| &topic.spec.name);
        let names: Vec<_> = names.filter(|name| grant.allows(Need::SeeTopic(name))).collect();
        Ok(Reply::json(&json!({ "topicList": names })))
    })?)
}

pub(super) async fn put(session: &Session, command: &Command<'_>) -> Answer {
    let name = command.text("topic")?;
    let queues = (command.required("readQueueNums")?, command.required("writeQueueNums")?);
    let permissions = command.optional("perm")?.unwrap_or(READABLE | WRITABLE);
    let edit = |spec: &mut engine::record::TopicSpec| {
        (spec.read_queues, spec.write_queues) = queues;
        spec.unreadable = permissions & READABLE == 0 || spec.read_queues == 0;
        spec.unwritable = permissions & WRITABLE == 0 || spec.write_queues == 0;
        spec.ordered = command.get("order") == Some("true");
        if spec.id == 0 {
            spec.attributes
                .insert(message_type::ATTRIBUTE.into(), MessageType::Normal.name().into());
        }
        for change in command.get("attributes").unwrap_or_default().split(',') {
            if let Some((name, value)) =
                change.strip_prefix('+').and_then(|own| own.split_once('='))
            {
                spec.attributes.insert(name.into(), value.into());
            } else if let Some(name) = change.strip_prefix('-') {
                spec.attributes.remove(name);
            }
        }
    };
    session
        .caller()
        .perform(Need::AdminTopic(name), |sequencer| sequencer.put_topic(name, edit))
        .await?;
    Ok(Reply::default())
}

/// Tools delete a topic twice: at the broker, and at the name server.
pub(super) async fn delete(session: &Session, command: &Command<'_>) -> Answer {
    match session.caller().delete_topic(command.text("topic")?).await {
        Ok(()) | Err(Error::NoTopic(_)) => Ok(Reply::default()),
        Err(error) => Err(error.into()),
    }
}

pub(super) async fn settings(session: &Session, command: &Command<'_>) -> Answer {
    let name = command.text("topic")?;
    session.caller().settle().await?;
    session.caller().look(Need::SeeTopic(name), |ledger| {
        let offer = Offer::of(ledger, name)?;
        let spec = ledger.find_topic(name).map(|topic| topic.spec.clone()).unwrap_or_default();
        Ok(Reply::json(&json!({
            "topicName": name,
            "readQueueNums": offer.read_queues,
            "writeQueueNums": offer.write_queues,
            "perm": offer.permissions,
            "topicFilterType": "SINGLE_TAG",
            "topicSysFlag": 0,
            "order": spec.ordered,
            "attributes": spec.attributes,
        })))
    })?
}

pub(super) async fn stats(session: &Session, command: &Command<'_>) -> Answer {
    let (caller, name) = (session.caller(), command.text("topic")?);
    caller.settle().await?;
    let queues: Vec<_> = caller.look(Need::SeeTopic(name), |ledger| {
        ledger.topic_named(name).map(|topic| topic.plain_queues().collect())
    })??;
    let lasts = queues.iter().map(|&(queue, bounds)| (queue, bounds.end.saturating_sub(1)));
    let times = caller.stored_times(name, lasts.collect()).await?;
    let rows = queues.iter().zip(times).map(|((queue, bounds), time)| {
        let stats = json!({
            "minOffset": bounds.low,
            "maxOffset": bounds.end,
            "lastUpdateTimestamp": time.map_or(0, |time| time.0),
        });
        (name, queue.0, stats)
    });
    Ok(Reply::body(format!("{{{}}}", shapes::offset_table(rows))))
}

pub(super) async fn groups(session: &Session, command: &Command<'_>) -> Answer {
    let name = command.text("topic")?;
    session.caller().settle().await?;
    Ok(session.caller().with_grant(|grant| {
        grant.check(Need::SeeTopic(name))?;
        let ledger = grant.ledger();
        let readers =
            ledger.find_topic(name).into_iter().flat_map(|own| ledger.subscriptions_to(own));
        let groups = readers.map(|reader| &ledger.group_of(reader).name);
        let groups: BTreeSet<_> = groups.filter(|own| grant.allows(Need::SeeGroup(own))).collect();
        Ok(Reply::json(&json!({ "groupList": groups })))
    })?)
}
