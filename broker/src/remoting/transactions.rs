//! Decisions on transactions, and the broker's questions about undecided ones.

use std::{sync::Arc, time::Duration};

use apogee_proto::v1::{self, Verdict};
use apogee_storage::MessageNumber;
use prost::Message as _;

use super::{
    codes::{outcome, property, request, system_flag},
    frame::Command,
    record::{self, Records},
    reply::{Answer, FieldWriter, Refusal, Reply},
    session::Session,
};
use crate::engine::{self, access::Need, excerpt::Single};

const PRODUCER_GROUPS_MAX: usize = 256;
/// How often a checker looks whether it has anything to do, and whether its client reads.
const IDLE_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn end(session: &Session, command: &Command<'_>) -> Answer {
    let verdict = match command.required("commitOrRollback")? {
        system_flag::COMMIT => Verdict::Commit,
        system_flag::ROLLBACK => Verdict::Rollback,
        _ => return Ok(Reply::default()),
    };
    let (transaction, group) =
        (command.required("commitLogOffset")?, command.text("producerGroup")?);
    let is_foreign = session.caller().look_ahead(Need::Entry, |ledger| {
        let open = ledger.transactions().get(&MessageNumber(transaction));
        open.is_some_and(|open| *open.producer_group != *group)
    })?;
    if is_foreign {
        let remark = format!("transaction {transaction} belongs to another producer group");
        return Err(Refusal::new(outcome::FAILED, remark));
    }
    let decisions = vec![v1::Decision { transaction, verdict: verdict.into() }];
    let mut decided = session.caller().decide(v1::DecideRequest { decisions }).await?;
    match decided.refusals.pop().and_then(|refusal| refusal.error) {
        Some(error) => Err(Refusal::new(outcome::FAILED, error.message)),
        None => Ok(Reply::default()),
    }
}

/// Makes this connection one of those that are asked about a producer group's transactions.
pub(super) fn offer_checks(session: &Arc<Session>, group: &str) -> engine::Result<()> {
    let mut checkers = session.checkers.lock();
    if checkers.contains_key(group) {
        return Ok(());
    }
    if checkers.len() >= PRODUCER_GROUPS_MAX {
        return Err(engine::Error::LimitReached {
            what: "producer groups for this connection",
            limit: PRODUCER_GROUPS_MAX,
            remedy: "give some producers another instance name",
        });
    }
    let mut checker = session.caller().checker(group.into())?;
    let (session, name) = (session.clone(), group.to_owned());
    let task = tokio::spawn(async move {
        loop {
            while !session.has_room()
                || session.caller().look(Need::Entry, |own| own.transactions().is_empty())
                    != Ok(false)
            {
                tokio::time::sleep(IDLE_PAUSE).await;
            }
            let asked = checker.next().await.map_err(Refusal::from);
            match asked.and_then(|check| ask(&session, &name, check)) {
                Ok(()) => {}
                Err(refusal) if refusal.code == outcome::UNAVAILABLE => return,
                Err(Refusal { remark, .. }) => {
                    tracing::warn!("a transaction check failed: {remark}")
                }
            }
        }
    });
    checkers.insert(group.into(), task.abort_handle());
    Ok(())
}

fn ask(session: &Session, group: &str, check: v1::Check) -> Result<(), Refusal> {
    let (number, half) = (check.transaction, check.message.unwrap_or_default());
    let encoded = &half.message.unwrap_or_default().encode_to_vec();
    let queue = engine::QueueKind::Halves(half.queue).id().0;
    let run = &v1::Run { queue, stored_at_ms: half.stored_at_ms, ..Default::default() };
    let count = check.count.to_string();
    let extra =
        [(property::HALF, "true"), (property::PRODUCER_GROUP, group), (property::CHECKS, &count)];
    let mut body = Vec::new();
    let stored = Single { run, offset: half.offset, number, encoded };
    Records::new(&half.topic, session.store_host).put(&mut body, stored, &extra)?;
    let fields = |out: &mut FieldWriter<'_>| {
        out.text("topic", &half.topic);
        out.number("tranStateTableOffset", half.offset);
        out.number("commitLogOffset", number);
        out.text("msgId", &half.id);
        out.text("transactionId", &half.id);
        out.text("offsetMsgId", &record::copy_id(session.store_host, number));
        out.text("bname", super::BROKER);
    };
    session.tell(request::CHECK_TRANSACTION, fields, &body);
    Ok(())
}
