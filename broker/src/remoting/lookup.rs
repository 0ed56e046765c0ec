//! Finding messages by key, id or number.

use super::{
    codes::outcome,
    frame::Command,
    record::Records,
    reply::{Answer, BODY_BYTES_MAX, Refusal, Reply},
    session::Session,
};
use crate::{
    engine::{excerpt::Single, limits::LISTED_MAX},
    node::Sought,
};

pub(super) async fn by_key(session: &Session, command: &Command<'_>) -> Answer {
    let (caller, topic, key) = (session.caller(), command.text("topic")?, command.text("key")?);
    let number =
        |name| Ok::<_, Refusal>(command.optional::<i64>(name)?.map(|own| own.max(0) as u64));
    let times_ms =
        number("beginTimestamp")?.unwrap_or(0)..=number("endTimestamp")?.unwrap_or(u64::MAX);
    let limit = number("maxNum")?.unwrap_or(LISTED_MAX).clamp(1, LISTED_MAX) as usize;
    let by_id =
        command.get("_UNIQUE_KEY_QUERY") == Some("true") || command.get("indexType") == Some("U");
    // A client makes up the time of an id from its digits, which is no use for ids of other kinds.
    let runs = match by_id {
        true => caller.search_queues(topic, Sought::Id(key.into()), 0..=u64::MAX, limit).await?,
        false => caller.search_queues(topic, Sought::Key(key.into()), times_ms, limit).await?,
    };
    let Some(newest) = runs.first() else {
        return Err(Refusal::new(outcome::NOT_FOUND, "no message in that time has this key"));
    };
    let (mut records, mut body) = (Records::new(topic, session.store_host), Vec::new());
    for run in &runs {
        let before = body.len();
        records.put(&mut body, Single::of(run), &[])?;
        if body.len() > BODY_BYTES_MAX {
            body.truncate(before);
            break;
        }
    }
    let fields = vec![
        ("indexLastUpdateTimestamp", caller.time().0.to_string()),
        ("indexLastUpdatePhyoffset", newest.number.to_string()),
    ];
    Ok(Reply { fields, ..Reply::body(body) })
}

pub(super) async fn by_number(session: &Session, command: &Command<'_>) -> Answer {
    let (topic, run) = session.caller().message_numbered(command.required("offset")?).await?;
    let mut body = Vec::new();
    Records::new(&topic, session.store_host).put(&mut body, Single::of(&run), &[])?;
    Ok(Reply::body(body))
}
