//! Decisions on transactions, and the broker's questions about undecided ones.
//!
//! These SDKs have no producer groups. A transaction's group is named after its sender, who is
//! asked first, and any other producer of its topic and its user may be asked after that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use apogee_proto::{
    rocketmq::{
        Code, EndTransactionRequest, RecoverOrphanedTransactionCommand, Resource, TelemetryCommand,
        TransactionResolution, telemetry_command::Command,
    },
    v1::{self, ErrorCode, Verdict},
};
use apogee_storage::{MessageNumber, TopicId};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{
    Front,
    call::Call,
    clients::{ClientKey, Listener},
    handles,
    inbound::Inbound,
    outbound::{Outbound, Place},
    status::{self, Answer, Refusal},
    wire::{self, Reply},
};
use crate::{engine::access::Need, node::Caller};

const GROUP_PREFIX: &str = "rocketmq-sdk-";
const CHECK_AFTER_MAX: Duration = Duration::from_hours(1);
/// How often the asker looks whether any transaction is open, and how long it rests after a failure.
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// By user, the task that asks that user's producers.
pub(super) type Askers = Mutex<HashMap<String, JoinHandle<()>>>;

/// Makes this call's client one of those that are asked about the transactions of `topic`.
pub(super) fn listen(call: &Call, topic: TopicId, name: &Resource, transactional: bool) {
    call.front.clients.listen(call.client_key(), topic, name, transactional);
    let mut askers = call.front.askers.lock();
    if askers.get(call.caller.name()).is_none_or(JoinHandle::is_finished) {
        askers.retain(|_, asker| !asker.is_finished());
        let (front, caller) = (call.front.clone(), call.caller.clone());
        let asker = tokio::spawn(async move {
            tokio::select! {
                () = ask(&front, &caller) => {}
                _ = caller.ended() => {}
            }
        });
        askers.insert(call.caller.name().into(), asker);
    }
}

/// The terms of the transactions that this call's client begins on `topic`.
pub(super) fn begin(call: &Call, topic: TopicId, first: &Inbound) -> Answer<v1::Transaction> {
    call.client()?;
    listen(call, topic, &first.topic.clone().unwrap_or_default(), true);
    let check_after_ms = first.check_after_ms.min(CHECK_AFTER_MAX.as_millis() as u64);
    Ok(v1::Transaction { producer_group: group_of(call.client_key()), check_after_ms })
}

fn group_of(sender: ClientKey) -> String {
    format!("{GROUP_PREFIX}{:032x}", sender.0)
}

pub(super) async fn end(call: &Call, request: EndTransactionRequest) -> Answer<Reply> {
    let (caller, topic) = (&call.caller, call.topic(request.topic.as_ref())?);
    caller.check(Need::Send(&topic))?;
    let is_foreign = |&number: &u64| {
        caller.look_ahead(Need::Entry, |ledger| {
            let open = ledger.transactions().get(&MessageNumber(number));
            open.and_then(|open| ledger.topic(open.topic)).is_some_and(|own| own.spec.name != topic)
        }) != Ok(false)
    };
    let transaction = handles::read_transaction(&topic, &request.transaction_id);
    let transaction = transaction.filter(|number| !is_foreign(number)).ok_or_else(|| {
        let cause = "the transaction id is not one of this topic; pass that of the send's receipt";
        Refusal::new(Code::InvalidTransactionId, cause)
    })?;
    let verdict = match request.resolution() {
        TransactionResolution::Commit => Verdict::Commit,
        TransactionResolution::Rollback => Verdict::Rollback,
        TransactionResolution::Unspecified => return Ok(Reply::status(status::ok())),
    };
    let decisions = vec![v1::Decision { transaction, verdict: verdict.into() }];
    let mut decided = caller.decide(v1::DecideRequest { decisions }).await?;
    match decided.refusals.pop().and_then(|refusal| refusal.error) {
        Some(error) if error.code() == ErrorCode::NotFound => {
            Err(Refusal::new(Code::InvalidTransactionId, error.message))
        }
        Some(error) => Err(Refusal::bad(error.message)),
        None => Ok(Reply::status(status::ok())),
    }
}

/// Asks about undecided transactions for ever. One that nobody could answer is not counted a check.
async fn ask(front: &Arc<Front>, caller: &Caller) {
    let (own, user) = (front.clone(), caller.name().to_owned());
    let mut checker = caller.checker_of(move |open, _| {
        open.producer_group.starts_with(GROUP_PREFIX)
            && (open.user.is_empty() || *open.user == user)
            && own.clients.listeners(open.topic, &user, |listeners| listeners.next().is_some())
    });
    loop {
        while caller.look(Need::Entry, |ledger| ledger.transactions().is_empty()) != Ok(false) {
            tokio::time::sleep(IDLE_PAUSE).await;
        }
        match checker.next().await {
            Ok(check) => put_question(front, caller, check),
            Err(_) => tokio::time::sleep(IDLE_PAUSE).await,
        }
        // Lets the stream take the question, so that it has room for the next.
        tokio::task::yield_now().await;
    }
}

fn put_question(front: &Front, caller: &Caller, check: v1::Check) {
    let (number, half) = (check.transaction, check.message.unwrap_or_default());
    let open = caller
        .look(Need::Entry, |ledger| ledger.transactions().get(&MessageNumber(number)).cloned());
    let Ok(Some(open)) = open else { return };
    let mut listeners: Vec<_> =
        front.clients.listeners(open.topic, caller.name(), |all| all.collect());
    // A producer that has sent no transaction may have no checker, and then it stays silent.
    let is_sender = |own: &Listener| group_of(own.key) == *open.producer_group;
    listeners.sort_by_cached_key(|own| (!is_sender(own), !own.transactional));
    let turn = (check.count as usize - 1).checked_rem(listeners.len());
    let Some(listener) = turn.map(|turn| &listeners[turn]) else { return };

    let outbound = Outbound {
        topic: Resource::clone(&listener.topic),
        store_host: String::new(),
        body_bytes_max: caller.settings().message_bytes_max,
    };
    let place =
        Place { queue: half.queue, offset: half.offset, number, stored_at_ms: half.stored_at_ms };
    let question = RecoverOrphanedTransactionCommand {
        message: Some(outbound.write(half.message.unwrap_or_default(), place)),
        transaction_id: handles::write_transaction(&half.topic, number),
    };
    let command = Some(Command::RecoverOrphanedTransactionCommand(question));
    // A stream that has just closed costs the transaction one of its checks.
    let _ = listener
        .stream
        .try_send(wire::frame(&TelemetryCommand { status: Some(status::ok()), command }));
}
