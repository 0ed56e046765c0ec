//! A group's offset in one queue, and the queue's own.

use apogee_storage::QueueId;

use super::{
    codes::{outcome, request},
    frame::Command,
    reply::{Answer, Refusal, Reply},
    session::Session,
};
use crate::{
    engine::{access::Need, ledger::Bounds},
    node::GroupQueue,
};

pub(super) async fn read(session: &Session, command: &Command<'_>) -> Answer {
    let or_first = command.get("setZeroIfNotFound") != Some("false");
    let offset = session.caller().group_offset(place(command)?, or_first).await;
    match offset.map_err(|error| Refusal::from(error).hanging_up(command.mistakes_refusals()))? {
        Some(offset) => Ok(Reply::field("offset", offset)),
        None => Err(Refusal::new(outcome::NOT_FOUND, "the group has no offset in this queue")),
    }
}

pub(super) async fn commit(session: &Session, command: &Command<'_>) -> Answer {
    let place = place(command)?;
    // One below zero means that the client has none yet.
    if let Ok(offset) = command.required::<i64>("commitOffset")?.try_into() {
        match command.flag & super::frame::ONE_WAY != 0 || command.is_from_go() {
            true => session.caller().note_offset(session.link, place, offset)?,
            false => session.caller().commit_offset(session.link, place, offset).await?,
        }
    }
    Ok(Reply::default())
}

pub(super) async fn bound(session: &Session, command: &Command<'_>) -> Answer {
    let Bounds { low, end } = bounds(session, command).await?;
    Ok(Reply::field("offset", if command.code == request::MIN_OFFSET { low } else { end }))
}

pub(super) async fn by_time(session: &Session, command: &Command<'_>) -> Answer {
    let (topic, queue) = (command.text("topic")?, command.required("queueId")?);
    let time_ms = command.required::<i64>("timestamp")?.max(0) as u64;
    let is_upper = command.get("boundaryType").is_some_and(|own| own.eq_ignore_ascii_case("UPPER"));
    let offset = match is_upper {
        true => {
            let after = session.caller().offset_at(topic, queue, time_ms + 1).await?;
            after.saturating_sub(1).max(bounds(session, command).await?.low)
        }
        false => session.caller().offset_at(topic, queue, time_ms).await?,
    };
    Ok(Reply::field("offset", offset))
}

pub(super) async fn earliest_time(session: &Session, command: &Command<'_>) -> Answer {
    let first = (QueueId(command.required("queueId")?), bounds(session, command).await?.low);
    let times = session.caller().stored_times(command.text("topic")?, vec![first]).await?;
    Ok(Reply::field("timestamp", times[0].map_or(-1, |time| time.0.cast_signed())))
}

fn place<'a>(command: &'a Command<'_>) -> Result<GroupQueue<'a>, Refusal> {
    let (group, topic) = (command.text("consumerGroup")?, command.text("topic")?);
    Ok(GroupQueue { group, topic, queue: command.required("queueId")? })
}

/// Those of a queue that does not exist yet are empty.
async fn bounds(session: &Session, command: &Command<'_>) -> Result<Bounds, Refusal> {
    let (topic, queue) = (command.text("topic")?, command.required("queueId")?);
    session.caller().settle().await?;
    Ok(session
        .caller()
        .look(Need::SeeTopic(topic), |ledger| {
            let topic = ledger.find_topic(topic)?;
            Some(topic.bounds(topic.check_queue(queue).ok()?))
        })?
        .unwrap_or_default())
}
