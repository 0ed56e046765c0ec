//! Sends, and the recall of a delayed one.

use apogee_proto::{
    batch,
    rocketmq::{
        Code, RecallMessageRequest, RecallMessageResponse, SendMessageResponse, SendResultEntry,
    },
    v1::{self, message::Delay},
};
use bytes::Bytes;

use super::{
    call::{Call, Sdk},
    handles,
    inbound::{self, Inbound},
    status::{self, Answer, Refusal},
    transactions,
    wire::{self, Reply},
};
use crate::{
    engine::{Error, access::Need, message_type::MessageType},
    node::Repeats,
};

/// Each message has an entry in the answer, and some SDKs read no more than 4 MiB.
const MESSAGES_MAX: usize = 10_000;

/// Stores all of a request's messages or none. Most SDKs read only the answer's own status.
pub(super) async fn send(call: &Call, request: Bytes) -> Answer<Reply> {
    let (send, mut entries) = translate(call, &request).map_err(|mut refusal| {
        // Rust's SDK panics at a code that is newer than itself, and this is the only one.
        if refusal.code == Code::MessageBodyEmpty && call.sdk() == Sdk::Rust {
            refusal.code = Code::BadRequest;
        }
        refusal
    })?;
    drop(request);
    let half_of = send.transaction.is_some().then(|| send.topic.clone());
    let caller = &call.caller;
    let stored = caller.confirm(caller.send_unnumbered(send, Repeats::Retries).await?).await?;
    let places = stored.placements.iter().flat_map(|placement| {
        let place = |nth| (placement.offset.map_or(0, |first| first + nth), placement.number + nth);
        (0..placement.count.into()).map(place)
    });
    for (entry, (offset, number)) in entries.iter_mut().zip(places) {
        entry.offset = offset as i64;
        if let Some(topic) = &half_of {
            entry.transaction_id = handles::write_transaction(topic, number);
        }
    }
    Ok(Reply::of(&SendMessageResponse { status: Some(status::ok()), entries }))
}

/// A request is laid out as a batch is, so its messages are decoded one at a time.
fn translate(call: &Call, request: &Bytes) -> Answer<(v1::SendRequest, Vec<SendResultEntry>)> {
    let mut messages = batch::frames(request)
        .map(|frame| inbound::read(request.slice_ref(frame.map_err(wire::unreadable)?.message)));
    let first =
        messages.next().ok_or_else(|| Refusal::bad("the request holds no message; add one"))??;
    let (resource, topic) = (first.topic.clone(), call.topic(first.topic.as_ref())?);
    let (id, accepted) = call.caller.look(Need::Send(&topic), |ledger| {
        let topic = ledger.topic_named(&topic)?;
        Ok::<_, Refusal>((topic.id(), topic.spec.message_types().map_err(|_| Refusal::lite())?))
    })??;
    let transaction = match first.kind {
        MessageType::Transaction => Some(transactions::begin(call, id, &first)?),
        _ => None,
    };

    let (mut batch, mut entries) = (Vec::with_capacity(request.len()), Vec::with_capacity(1));
    for inbound in [Ok(first)].into_iter().chain(messages) {
        let inbound = inbound?;
        if inbound.topic != resource
            || transaction.is_some() != (inbound.kind == MessageType::Transaction)
        {
            return Err(Refusal::bad(
                "the messages of one request must share a topic, and be all transactional or none; \
                 send them apart",
            ));
        }
        if entries.len() == MESSAGES_MAX {
            return Err(Error::BatchTooLarge { limit: MESSAGES_MAX }.into());
        }
        check_type(&inbound, &topic, accepted)?;
        batch::push(&mut batch, &inbound.message);
        let v1::Message { id, delay, .. } = inbound.message;
        let pending = matches!(delay, Some(Delay::DeliverAtMs(due)) if due > call.caller.time().0);
        entries.push(SendResultEntry {
            status: Some(status::ok()),
            recall_handle: if pending { handles::write_recall(&topic, &id) } else { String::new() },
            message_id: id,
            ..Default::default()
        });
    }
    Ok((v1::SendRequest { topic, batch: batch.into(), transaction, ..Default::default() }, entries))
}

fn check_type(inbound: &Inbound, topic: &str, accepted: &[MessageType]) -> Answer<()> {
    if inbound.suits(accepted) {
        return Ok(());
    }
    let names: Vec<_> = accepted.iter().map(|own| own.name()).collect();
    let cause = format!(
        "topic {topic:?} takes {} messages, and this one is {}; send it to another topic, or change \
         the type with `mqadmin updateTopic`",
        names.join(", "),
        inbound.kind.name()
    );
    Err(Refusal::new(Code::MessagePropertyConflictWithType, cause))
}

pub(super) async fn recall(call: &Call, request: RecallMessageRequest) -> Answer<Reply> {
    let topic = call.topic(request.topic.as_ref())?;
    let id = handles::read_recall(&topic, &request.recall_handle).ok_or_else(|| {
        Refusal::bad("the recall handle is not one of this topic; pass that of the send's receipt")
    })?;
    call.caller.cancel_timer(v1::CancelTimerRequest { topic, id: id.clone() }).await?;
    Ok(Reply::of(&RecallMessageResponse { status: Some(status::ok()), message_id: id }))
}
