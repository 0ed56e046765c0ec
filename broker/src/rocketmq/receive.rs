//! One poll of a push consumer or a simple consumer.

use std::time::Duration;

use apogee_proto::{
    rocketmq::{
        Code, FilterExpression, FilterType, ReceiveMessageRequest, ReceiveMessageResponse,
        receive_message_response::Content,
    },
    v1::{self, filter::Kind},
};
use apogee_storage::QueueId;
use bytes::Bytes;

use super::{
    call::{Call, Sdk},
    handles::Receipt,
    inbound::millis,
    outbound::{self, Outbound, Place},
    routes,
    status::{self, Answer, Refusal},
    wire::{self, Reply},
};
use crate::engine::{
    Generation, attendance,
    dispatcher::{LeaseId, Packing, Ticket},
    excerpt::singles,
    limits::LEASE_MAX,
};

pub const BATCH_MAX: i32 = 32;
pub const POLL_MAX: Duration = Duration::from_secs(20);
/// A poll ends this long before its deadline, or a batch could be leased and never arrive.
const POLL_MARGIN: Duration = Duration::from_millis(1500);
const INVISIBLE_MIN: Duration = Duration::from_secs(10);
/// An answer is encoded in pieces of about this size, as the client takes them.
const PIECE_BYTES: usize = 1 << 20;

pub(super) async fn receive(call: &Call, request: ReceiveMessageRequest) -> Answer<Reply> {
    let resource = request.message_queue.and_then(|queue| queue.topic);
    let (topic, group) = (call.topic(resource.as_ref())?, call.group(request.group.as_ref())?);
    let pushed = request.auto_renew;
    let lease = if pushed {
        attendance::LEASE
    } else {
        invisible(request.invisible_duration, INVISIBLE_MIN)?
    };
    let wait = wait(call, request.long_polling_timeout)?;
    let (caller, client) = (&call.caller, call.client()?);
    caller.check_consumable(&group, &topic)?;

    let told = client.fifo.get().copied().filter(|_| pushed);
    let fifo = told.map_or_else(|| routes::is_fifo_group(call, &group), Ok)?;
    let packing = match (fifo, pushed) {
        (false, _) => Packing::Heads,
        (true, false) => Packing::Stretches,
        (true, true) => Packing::OneKey,
    };
    // Go's FIFO consumer goes on with its batch while a failed message waits for its retry.
    let overtakes = matches!(packing, Packing::OneKey) && call.sdk() == Sdk::Go;
    let batch_max = if overtakes { 1 } else { BATCH_MAX };
    let join = v1::Join {
        topic: topic.clone(),
        group,
        filter: request.filter_expression.and_then(filter),
        client: call.client_id(),
        lease_ms: lease.as_millis() as u64,
        prefetch: request.batch_size.clamp(1, batch_max) as u32,
        ..Default::default()
    };
    let address = call.ends.peer.to_string();
    let (generation, deliveries) = if pushed {
        let attempt = request.attempt_id.filter(|id| !id.is_empty());
        let attempt = attempt.map(|id| xxhash_rust::xxh3::xxh3_64(id.as_bytes()));
        let wait_ms = client.pacing.room(wait).await.as_millis() as u64;
        let (generation, deliveries) = caller
            .receive_attended(join, address, wait_ms, packing, &client.attendee, attempt)
            .await?;
        let runs = deliveries.iter().flat_map(|delivery| &delivery.runs);
        client.pacing.sent(runs.map(|run| run.count as usize).sum());
        (generation, deliveries)
    } else {
        caller.receive_packed(&join, address, wait.as_millis() as u64, packing).await?
    };
    if deliveries.is_empty() {
        return Err(Refusal::new(Code::MessageNotFound, "no new message"));
    }
    let outbound = Outbound {
        topic: resource.unwrap_or_default(),
        store_host: call.ends.local.to_string(),
        body_bytes_max: caller.settings().message_bytes_max,
    };
    let lent = Lent { outbound, topic, generation, lease, pushed, fifo };
    Ok(Reply::stream(futures_util::stream::iter(lent.pieces(&deliveries, caller.time().0))))
}

/// The terms on which the messages of one answer are leased.
struct Lent {
    outbound: Outbound,
    topic: String,
    generation: Generation,
    lease: Duration,
    pushed: bool,
    fifo: bool,
}

impl Lent {
    /// Bodies are inflated only as their turn comes, so an unread answer holds little more than
    /// what was stored.
    fn pieces(
        self,
        deliveries: &[v1::Delivery],
        now_ms: u64,
    ) -> impl Iterator<Item = Bytes> + use<> {
        let runs = deliveries.iter().flat_map(|delivery| &delivery.runs);
        let expected_bytes: usize =
            runs.map(|run| run.batch.len() + 256 * run.count as usize).sum();
        let messages = deliveries.iter().flat_map(|delivery| {
            singles(&delivery.runs).map(|single| {
                let v1::Run { queue, stored_at_ms, attempt, .. } = *single.run;
                let (lease, offset) = (LeaseId(delivery.lease), single.offset);
                let place = Place { queue, offset, number: single.number, stored_at_ms };
                (single.decode(), place, Ticket { lease, queue: QueueId(queue), offset, attempt })
            })
        });
        let messages = messages.collect::<Vec<_>>().into_iter();
        let mut contents = [Content::Status(status::ok())]
            .into_iter()
            .chain(messages.map(move |(message, place, ticket)| self.write(message, place, ticket)))
            .chain([Content::DeliveryTimestamp(outbound::time(now_ms))])
            .peekable();
        std::iter::from_fn(move || {
            contents.peek()?;
            let mut piece = Vec::with_capacity(expected_bytes.min(PIECE_BYTES));
            while let Some(content) = contents.next_if(|_| piece.len() < PIECE_BYTES) {
                wire::put(&mut piece, &ReceiveMessageResponse { content: Some(content) });
            }
            Some(piece.into())
        })
    }

    fn write(&self, message: v1::Message, place: Place, ticket: Ticket) -> Content {
        let mut message = self.outbound.write(message, place);
        let system = message.system_properties.get_or_insert_default();
        let receipt =
            Receipt { generation: self.generation, ticket, pushed: self.pushed, fifo: self.fifo };
        system.receipt_handle = Some(receipt.write(&self.topic));
        system.invisible_duration = Some(outbound::span(self.lease.as_millis() as u64));
        system.delivery_attempt = Some(ticket.attempt.min(i32::MAX as u32) as i32);
        Content::Message(message)
    }
}

/// Programs match the first words of these refusals.
pub fn invisible(asked: Option<prost_types::Duration>, min: Duration) -> Answer<Duration> {
    let asked = asked.unwrap_or_default();
    let duration = Duration::from_millis(millis(asked.seconds, asked.nanos));
    let fault = match duration {
        _ if duration < min || asked.seconds < 0 || asked.nanos < 0 => "small",
        _ if duration > LEASE_MAX => "large",
        _ => return Ok(duration),
    };
    let [min, max] = [min, LEASE_MAX].map(humantime::format_duration);
    let cause = format!("the invisibleTime is too {fault}; choose one from {min} to {max}");
    Err(Refusal::new(Code::IllegalInvisibleTime, cause))
}

/// Some SDKs name no time, and Rust's names one that is as long as its deadline.
fn wait(call: &Call, asked: Option<prost_types::Duration>) -> Answer<Duration> {
    let asked = asked.map_or(Ok(POLL_MAX), Duration::try_from).map_err(|_| {
        Refusal::new(Code::IllegalPollingTime, "the time to wait is negative; choose 0 or more")
    })?;
    let left = call.timeout().map_or(POLL_MAX, |timeout| timeout.saturating_sub(POLL_MARGIN));
    Ok(asked.min(left).min(POLL_MAX))
}

fn filter(filter: FilterExpression) -> Option<v1::Filter> {
    let kind = match filter.r#type() {
        FilterType::Sql => Kind::Sql(filter.expression),
        _ if matches!(filter.expression.trim(), "" | "*") => return None,
        _ => Kind::Tags(filter.expression),
    };
    Some(v1::Filter { kind: Some(kind) })
}
