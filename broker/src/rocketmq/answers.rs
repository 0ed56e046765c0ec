//! What consumers make of their messages: acks, nacks, longer leases and dead letters.
//!
//! A stale receipt changes nothing. Where an SDK would repeat a refused call for ever, it is told
//! that all is well, and its message comes again.

use std::time::Duration;

use apogee_proto::rocketmq::{
    AckMessageRequest, AckMessageResponse, AckMessageResultEntry, ChangeInvisibleDurationRequest,
    ChangeInvisibleDurationResponse, Code, ForwardMessageToDeadLetterQueueRequest, Resource,
    Status,
};

use super::{
    call::{Call, Sdk},
    handles::Receipt,
    receive,
    status::{self, Answer, Refusal},
    wire::Reply,
};
use crate::{
    engine::{Error, dispatcher::Tenure, ledger::SubscriptionName, limits::LEASE_MIN},
    node::{Pending, Settlement},
};

const ENTRIES_MAX: usize = 1024;

/// The group and the topic that a call names.
struct Names {
    group: String,
    topic: String,
}

impl Names {
    fn of(call: &Call, group: Option<Resource>, topic: Option<Resource>) -> Answer<Self> {
        Ok(Self { topic: call.topic(topic.as_ref())?, group: call.group(group.as_ref())? })
    }

    fn receipt(&self, handle: &str) -> Answer<Receipt> {
        Ok(Receipt::read(&self.topic, handle).ok_or(Error::UnknownReceipt)?)
    }

    /// `None` if the receipt is stale.
    async fn settle(
        &self,
        call: &Call,
        receipt: Receipt,
        settlement: Settlement,
    ) -> Answer<Option<Pending<Tenure>>> {
        let name = SubscriptionName { group: &self.group, topic: &self.topic, member: "" };
        let settled =
            call.caller.settle_one(name, receipt.generation, receipt.ticket, settlement).await;
        if receipt.pushed
            && let Ok(client) = call.client()
        {
            client.pacing.answered();
        }
        match settled {
            Ok(pending) => Ok(Some(pending)),
            Err(Error::LeaseLost | Error::Moved) => Ok(None),
            Err(Error::NoTopic(_) | Error::NoGroup(_) | Error::NoSubscription { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

pub(super) async fn ack(call: &Call, request: AckMessageRequest) -> Answer<Reply> {
    let names = Names::of(call, request.group, request.topic)?;
    if !(1..=ENTRIES_MAX).contains(&request.entries.len()) {
        return Err(Refusal::bad(format!(
            "an ack needs 1 to {ENTRIES_MAX} entries; send that many"
        )));
    }
    let (mut entries, mut last) = (Vec::with_capacity(request.entries.len()), None);
    let lone = request.entries.len() == 1;
    for entry in request.entries {
        let acked = async {
            let receipt = names.receipt(&entry.receipt_handle)?;
            // Java's push consumer waits for an ack only to keep order.
            let unhurried = receipt.pushed && !receipt.fifo && lone && call.sdk() == Sdk::Java;
            let ack = if unhurried { Settlement::UnhurriedAck } else { Settlement::Ack };
            match names.settle(call, receipt, ack).await? {
                Some(pending) if *pending.peek() != Tenure::Lost => last = Some(pending),
                _ => stale(call, receipt)?,
            }
            Ok(())
        };
        let status = Some(status_of(acked.await));
        let (message_id, receipt_handle) = (entry.message_id, entry.receipt_handle);
        entries.push(AckMessageResultEntry { message_id, receipt_handle, status });
    }
    if let Some(pending) = last {
        call.caller.confirm(pending).await?;
    }
    let mut statuses = entries.iter().flat_map(|entry| &entry.status);
    let refused = statuses.find(|status| status.code() != Code::Ok).cloned();
    Ok(Reply::of(&AckMessageResponse { status: Some(refused.unwrap_or_else(status::ok)), entries }))
}

/// Even a call that was refused at the door gets its handle back.
pub(super) async fn change(call: Answer<Call>, request: ChangeInvisibleDurationRequest) -> Reply {
    let ChangeInvisibleDurationRequest { group, topic, receipt_handle, invisible_duration } =
        request;
    let changed = async {
        let call = &call?;
        let names = Names::of(call, group, topic)?;
        let duration = receive::invisible(invisible_duration, Duration::ZERO)?;
        let receipt = names.receipt(&receipt_handle)?;
        let settlement = match receipt.pushed {
            // Node's SDK misreads the back-off that it was told.
            true if call.sdk() == Sdk::Node => Settlement::Nack(None),
            false if duration >= LEASE_MIN => Settlement::Extend(duration),
            _ => Settlement::Nack(Some(duration)),
        };
        match names.settle(call, receipt, settlement).await? {
            Some(pending) if matches!(pending.peek(), Tenure::Held | Tenure::Finished) => {
                Ok(call.caller.confirm(pending).await.map(drop)?)
            }
            _ => stale(call, receipt),
        }
    };
    let status = Some(status_of(changed.await));
    Reply::of(&ChangeInvisibleDurationResponse { status, receipt_handle })
}

pub(super) async fn forward(
    call: &Call,
    request: ForwardMessageToDeadLetterQueueRequest,
) -> Answer<Reply> {
    let names = Names::of(call, request.group, request.topic)?;
    let receipt = names.receipt(&request.receipt_handle)?;
    if let Some(pending) = names.settle(call, receipt, Settlement::Bury).await? {
        call.caller.confirm(pending).await?;
    }
    Ok(Reply::status(status::ok()))
}

/// Rust's push consumer repeats a refused answer ten times a second, and sends no other meanwhile.
fn stale(call: &Call, receipt: Receipt) -> Answer<()> {
    if receipt.pushed && call.sdk() == Sdk::Rust { Ok(()) } else { Err(Error::LeaseLost.into()) }
}

fn status_of(outcome: Answer<()>) -> Status {
    outcome.map_or_else(Status::from, |()| status::ok())
}
