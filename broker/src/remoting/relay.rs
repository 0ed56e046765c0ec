//! Requests that one client makes of another: replies to requests, and a tool's question.

use std::{sync::Arc, time::Duration};

use super::{
    codes::{outcome, property, request},
    frame::Command,
    message, record,
    reply::{Answer, FieldWriter, Refusal, Reply},
    routes::TEMPLATE_TOPIC,
    send::Names,
    session::Session,
};
use crate::engine::{
    Error,
    access::Need,
    limits::{ENVELOPE_BYTES_MAX, abridged},
};

const RESPONSE_WAIT_MAX: Duration = Duration::from_secs(10);

/// Passes a reply on to the client that waits for it. It is of no use later, so it is not stored.
pub(super) fn reply(session: &Session, command: &Command<'_>) -> Answer {
    let names = Names::of(command);
    session.caller().check(Need::Send(command.get(names.topic).unwrap_or_default()))?;
    let (size_bytes, limit_bytes) =
        (command.body.len(), session.caller().settings().message_bytes_max);
    if size_bytes > limit_bytes {
        return Err(Error::MessageTooLarge { size_bytes, limit_bytes }.into());
    }
    let text = command.text(names.properties)?;
    let reply_to = message::properties(text).find(|&(name, _)| name == property::REPLY_TO);
    let (_, client) = reply_to.filter(|_| text.len() <= ENVELOPE_BYTES_MAX).ok_or_else(|| {
        let remark = "a reply needs the property REPLY_TO_CLIENT, and 64 KiB of properties at most";
        Refusal::new(outcome::ILLEGAL_MESSAGE, remark)
    })?;
    let (asker, now_ms) = (connected(session, client)?, session.caller().time().0);
    let properties = format!(
        "{}\u{2}{}\u{1}{now_ms}\u{2}",
        text.trim_end_matches('\u{2}'),
        property::REPLIED_AT_MS
    );
    let fields = |out: &mut FieldWriter<'_>| {
        let long = &Names::LONG;
        for (own, passed) in [
            (names.producer_group, long.producer_group),
            (names.topic, long.topic),
            (names.queues, long.queues),
            (names.queue, long.queue),
            (names.system_flag, long.system_flag),
            (names.born_at_ms, long.born_at_ms),
            (names.flag, long.flag),
            (names.retries, long.retries),
        ] {
            out.text(passed, &abridged(command.get(own).unwrap_or("0")));
        }
        out.text(long.properties, &properties);
        out.text("defaultTopic", TEMPLATE_TOPIC);
        out.text("unitMode", "false");
        out.text("bornHost", &session.peer);
        out.text("storeHost", &asker.store_host.to_string());
        out.number("storeTimestamp", now_ms);
    };
    if !asker.tell(request::PUSH_REPLY, fields, command.body) {
        return Err(unresponsive(client));
    }
    let fields = vec![
        ("msgId", record::copy_id(session.store_host, 0)),
        ("queueId", command.optional::<i32>(names.queue)?.unwrap_or(0).max(0).to_string()),
        ("queueOffset", "0".into()),
    ];
    Ok(Reply { fields, ..Reply::default() })
}

pub(super) async fn running_info(session: &Session, command: &Command<'_>) -> Answer {
    let (group, client) = (command.text("consumerGroup")?, command.text("clientId")?);
    // A client answers for its whole process, with its settings and its threads.
    let caller = session.caller();
    caller.check(Need::SeeGroup(group))?;
    let asked = connected(session, client)?;
    if asked.caller().name() != caller.name() {
        caller.check(Need::Monitor)?;
    }
    let response = asked.ask(request::RUNNING_INFO, |out| {
        out.text("consumerGroup", group);
        out.text("clientId", client);
        out.text("jstackEnable", command.get("jstackEnable").unwrap_or("false"));
    });
    let response =
        tokio::time::timeout(RESPONSE_WAIT_MAX, response.ok_or_else(|| unresponsive(client))?);
    response.await.ok().and_then(Result::ok).ok_or_else(|| unresponsive(client))
}

fn connected(session: &Session, client: &str) -> Result<Arc<Session>, Refusal> {
    session.front.client(client).ok_or_else(|| {
        Refusal::new(outcome::FAILED, format!("client {:?} is not connected", abridged(client)))
    })
}

fn unresponsive(client: &str) -> Refusal {
    Refusal::new(outcome::FAILED, format!("client {:?} does not respond", abridged(client)))
}
