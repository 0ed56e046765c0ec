//! Decisions on transactions, and the broker's questions about undecided ones.
//!
//! These SDKs have no producer groups. A transaction's group is named after its sender, who is
//! asked first, and any other producer of its topic may be asked after that.

use std::{sync::Arc, time::Duration};

use apogee_proto::{
    rocketmq::{
        Code, EndTransactionRequest, RecoverOrphanedTransactionCommand, Resource, TelemetryCommand,
        TransactionResolution, telemetry_command::Command,
    },
    v1::{self, ErrorCode, Verdict},
};
use apogee_storage::{MessageNumber, TopicId};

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

const GROUP_PREFIX: &str = "rocketmq-sdk-";
const CHECK_AFTER_MAX: Duration = Duration::from_hours(1);
/// How often the asker looks whether any transaction is open, and how long it rests after a failure.
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// The terms of the transactions that this call's client begins on `topic`.
pub(super) fn begin(call: &Call, topic: TopicId, first: &Inbound) -> Answer<v1::Transaction> {
    call.client()?;
    let sender = call.client_key();
    call.front.clients.listen(sender, topic, &first.topic.clone().unwrap_or_default(), true);
    let check_after_ms = first.check_after_ms.min(CHECK_AFTER_MAX.as_millis() as u64);
    Ok(v1::Transaction { producer_group: group_of(sender), check_after_ms })
}

fn group_of(sender: ClientKey) -> String {
    format!("{GROUP_PREFIX}{:032x}", sender.0)
}

pub(super) async fn end(call: &Call, request: EndTransactionRequest) -> Answer<Reply> {
    let (node, topic) = (call.node(), call.topic(request.topic.as_ref())?);
    let is_foreign = |&number: &u64| {
        node.look_ahead(|ledger| {
            let open = ledger.transactions().get(&MessageNumber(number));
            open.and_then(|open| ledger.topic(open.topic)).is_some_and(|own| own.spec.name != topic)
        })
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
    let mut decided = node.decide(v1::DecideRequest { decisions }).await?;
    match decided.refusals.pop().and_then(|refusal| refusal.error) {
        Some(error) if error.code() == ErrorCode::NotFound => {
            Err(Refusal::new(Code::InvalidTransactionId, error.message))
        }
        Some(error) => Err(Refusal::bad(error.message)),
        None => Ok(Reply::status(status::ok())),
    }
}

/// Asks about undecided transactions for ever. One that nobody could answer is not counted a check.
pub(super) async fn ask(front: Arc<Front>) {
    let own = front.clone();
    let mut checker = front.node.checker_of(move |open, _| {
        open.producer_group.starts_with(GROUP_PREFIX)
            && own.clients.listeners(open.topic, |listeners| listeners.next().is_some())
    });
    loop {
        while front.node.look(|ledger| ledger.transactions().is_empty()) {
            tokio::time::sleep(IDLE_PAUSE).await;
        }
        match checker.next().await {
            Ok(check) => put_question(&front, check),
            Err(_) => tokio::time::sleep(IDLE_PAUSE).await,
        }
        // Lets the stream take the question, so that it has room for the next.
        tokio::task::yield_now().await;
    }
}

fn put_question(front: &Front, check: v1::Check) {
    let (number, half) = (check.transaction, check.message.unwrap_or_default());
    let open = front.node.look(|ledger| ledger.transactions().get(&MessageNumber(number)).cloned());
    let Some(open) = open else { return };
    let mut listeners: Vec<_> = front.clients.listeners(open.topic, |all| all.collect());
    // A producer that has sent no transaction may have no checker, and then it stays silent.
    let is_sender = |own: &Listener| group_of(own.key) == *open.producer_group;
    listeners.sort_by_cached_key(|own| (!is_sender(own), !own.transactional));
    let turn = (check.count as usize - 1).checked_rem(listeners.len());
    let Some(listener) = turn.map(|turn| &listeners[turn]) else { return };

    let outbound = Outbound {
        topic: Resource::clone(&listener.topic),
        store_host: String::new(),
        body_bytes_max: front.node.settings().message_bytes_max,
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
