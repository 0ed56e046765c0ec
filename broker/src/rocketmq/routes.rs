//! Routes and assignments. Every one leads back to the address that the client already uses.

use std::net::IpAddr;

use apogee_proto::{
    rocketmq::{
        Address, AddressScheme, Assignment, Broker, Endpoints, MessageQueue, Permission,
        QueryAssignmentRequest, QueryAssignmentResponse, QueryRouteRequest, QueryRouteResponse,
        Resource,
    },
    v1::Order,
};

use super::{
    call::{Call, Sdk},
    inbound,
    status::{self, Answer, Refusal},
    wire::Reply,
};
use crate::{
    engine::{access::Need, members, message_type::MessageType, record::GroupSpec},
    remoting::BROKER,
};

/// The broker picks queues itself, so listing more would only make the answer longer.
const LISTED_QUEUES_MAX: u32 = 16;
/// A FIFO consumer gets one message group a poll, so it needs several polls to keep its threads busy.
const FIFO_POLLS: i32 = 8;
const EVERY_QUEUE: i32 = -1;
const ADDRESSES_MAX: usize = 16;
const HOST_BYTES_MAX: usize = 255;

pub(super) fn route(call: &Call, request: QueryRouteRequest) -> Answer<Reply> {
    let (queue, count) = offer(call, request.topic, request.endpoints)?;
    if call.sdk() == Sdk::Node {
        call.client()?.routed.notify_one();
    }
    let queues =
        (0..count.min(LISTED_QUEUES_MAX) as i32).map(|id| MessageQueue { id, ..queue.clone() });
    Ok(Reply::of(&QueryRouteResponse {
        status: Some(status::ok()),
        message_queues: queues.collect(),
    }))
}

pub(super) fn assignment(call: &Call, request: QueryAssignmentRequest) -> Answer<Reply> {
    let group = call.group(request.group.as_ref())?;
    let (queue, _) = offer(call, request.topic, request.endpoints)?;
    let fifo = is_fifo_group(call, &group)?;
    let ids = if fifo { 0..FIFO_POLLS } else { EVERY_QUEUE..0 };
    let assign = |id| Assignment { message_queue: Some(MessageQueue { id, ..queue.clone() }) };
    let assignments = ids.map(assign).collect();
    Ok(Reply::of(&QueryAssignmentResponse { status: Some(status::ok()), assignments }))
}

pub(super) fn is_fifo_group(call: &Call, name: &str) -> Answer<bool> {
    Ok(call
        .caller
        .look(Need::Member(name), |ledger| ledger.find_group(name).is_some_and(is_fifo))?)
}

/// Whether a group's consumers are to handle each batch in order.
pub fn is_fifo(group: &GroupSpec) -> bool {
    group.orderly || group.order() == Order::Queue
}

/// What each of a topic's queues looks like to this client, and how many there are.
fn offer(
    call: &Call,
    topic: Option<Resource>,
    asked: Option<Endpoints>,
) -> Answer<(MessageQueue, u32)> {
    let name = call.topic(topic.as_ref())?;
    let (count, permission, types) = call.caller.look(Need::SeeTopic(&name), |ledger| {
        let topic = ledger.topic_named(&name)?;
        let permission = match (topic.spec.unreadable, topic.spec.unwritable) {
            (false, false) => Permission::ReadWrite,
            (false, true) => Permission::Read,
            (true, false) => Permission::Write,
            (true, true) => Permission::None,
        };
        let types = topic.spec.message_types().map_err(|_| Refusal::lite())?;
        Ok::<_, Refusal>((topic.read_queues().max(topic.write_queues()), permission, types))
    })??;
    // These SDKs fail on a type that they do not know, so they hear of it only if there is no other.
    // Which of C#'s releases know priorities is not certain, so it is told not to check types.
    let predates_priority = match call.sdk() {
        Sdk::Java => call.version() < [5, 2, 0] && types.len() > 1,
        Sdk::CSharp => types.len() > 1,
        _ => false,
    };
    let known = types.iter().filter(|&&own| own != MessageType::Priority || !predates_priority);
    let queue = MessageQueue {
        topic,
        id: 0,
        permission: permission.into(),
        broker: Some(Broker {
            name: BROKER.into(),
            id: 0,
            endpoints: Some(endpoints(call, asked)?),
        }),
        accept_message_types: known.map(|&own| inbound::wire_type(own).into()).collect(),
    };
    Ok((queue, count))
}

/// Where the client is to make its other calls. In a replica set that is the leader. Otherwise it is
/// where the client says that it made this one, which holds behind any port mapping.
fn endpoints(call: &Call, asked: Option<Endpoints>) -> Answer<Endpoints> {
    let mut addresses = asked.unwrap_or_default().addresses;
    if let Some(leader) = call.front.gate.leader()? {
        let (host, port) = members::host_and_port(&leader.grpc);
        addresses = vec![Address { host: host.into(), port: port.into() }];
    }
    addresses.retain(|own| (1..=HOST_BYTES_MAX).contains(&own.host.len()) && own.port > 0);
    if addresses.is_empty() {
        let local = (call.ends.local.ip().to_canonical().to_string(), call.ends.local.port());
        let (host, port) = call.authority().map_or(local, |(host, port)| (host.into(), port));
        addresses.push(Address { host, port: port.into() });
    }
    let (scheme, count) = match addresses[0].host.trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(_)) => (AddressScheme::IPv4, ADDRESSES_MAX),
        Ok(IpAddr::V6(_)) => (AddressScheme::IPv6, ADDRESSES_MAX),
        Err(_) => (AddressScheme::DomainName, 1),
    };
    addresses.truncate(count);
    Ok(Endpoints { scheme: scheme.into(), addresses })
}
