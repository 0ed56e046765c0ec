//! Readers of a backlog that is on the disk alone, some of whom take nothing that they ask for.

use apogee_proto::rocketmq::{
    ReceiveMessageRequest, messaging_service_client::MessagingServiceClient,
};
use futures_util::{StreamExt as _, future::join_all, stream};
use serde_json::json;
use tonic::transport::{Channel, Endpoint};

use super::*;
use crate::{
    remoting_wire::{self, Socket, with},
    rocketmq::wire::{self as rocketmq, Sdk, TOPIC},
    wire::{broker_client::BrokerClient, *},
};

const MESSAGE_BYTES: usize = 32 << 10;
const MESSAGES: usize = 1024;

async fn with_cold_backlog() -> Small {
    let mut broker = start_broker();
    let api = broker.api();
    for first in (0..MESSAGES).step_by(32) {
        let body = text("x".repeat(MESSAGE_BYTES));
        let message = |number: usize| Message { id: number.to_string(), ..body.clone() };
        api.send(TOPIC, (first..first + 32).map(message)).await;
    }
    broker.stop();
    broker.restart();
    Small::watch(broker)
}

/// A connection that buffers next to nothing of what its caller leaves unread.
fn narrow(broker: &Broker) -> Channel {
    let endpoint = Endpoint::from_shared(format!("http://{}", broker.address())).unwrap();
    endpoint.initial_stream_window_size(1 << 10).connect_lazy()
}

async fn read_all(broker: &Broker, group: &str) {
    let client = crate::sdk_support::connect(broker.address()).await;
    let mut subscription = client.subscribe(TOPIC, group).await.unwrap();
    let mut seen = [false; MESSAGES];
    while seen.contains(&false) {
        let batch = crate::harness::in_time("a batch", subscription.next_batch(MESSAGES)).await;
        let batch = batch.unwrap().unwrap();
        for message in &batch {
            assert_eq!(message.body().len(), MESSAGE_BYTES);
            seen[message.id().parse::<usize>().unwrap()] = true;
        }
        batch.ack().await.unwrap();
    }
}

#[tokio::test]
async fn consumers_that_never_read_are_cut_off_and_one_that_reads_gets_everything() {
    let small = with_cold_backlog().await;
    let (broker, count) = (&*small.broker, crowd(24 * MIB));
    let follow = async |_| {
        let request = ReadRequest { topic: TOPIC.into(), ..Default::default() };
        BrokerClient::new(narrow(broker)).read(request).await.unwrap()
    };
    let subscribe = async |number| {
        let join = subscribe_request::Kind::Join(joining(TOPIC, &format!("member-{number}")));
        let requests = stream::iter([SubscribeRequest { kind: Some(join) }]);
        BrokerClient::new(narrow(broker))
            .subscribe(requests.chain(stream::pending()))
            .await
            .unwrap()
    };
    let poll = async |number| {
        let group = format!("poller-{number}");
        let calls = MessagingServiceClient::new(narrow(broker));
        let mut sdk = Sdk { calls, headers: vec![("x-mq-client-id", group.clone())] };
        let poll = ReceiveMessageRequest { group: rocketmq::resource(&group), ..rocketmq::poll() };
        let request = sdk.request(poll);
        sdk.calls.receive_message(request).await.unwrap()
    };
    let _streams = tokio::join!(
        join_all((0..count).map(follow)),
        join_all((0..count).map(subscribe)),
        join_all((0..count).map(poll)),
    );
    let pull = |_| {
        let (mut socket, most) = (Socket::to(broker), json!({"maxMsgBytes": MIB.to_string()}));
        for offset in (0..MESSAGES as u64).step_by(64) {
            socket.post(11, 0, with(remoting_wire::pulling(TOPIC, offset), most.clone()), b"");
        }
        socket
    };
    let _sockets: Vec<_> = (0..count).map(pull).collect();

    broker.api().send("other", [text("sends go on")]).await;
    read_all(broker, "healthy").await;
    crate::harness::wait_for("a cut", || broker.stderr().contains("stopped reading"));
    small.assert_within_memory(&format!("{} consumers that never read", count * 4));
}

#[tokio::test]
async fn many_readers_of_a_cold_backlog_all_get_all_of_it() {
    let small = with_cold_backlog().await;
    let groups: Vec<_> = (0..crowd(8 * MIB)).map(|number| format!("reader-{number}")).collect();
    join_all(groups.iter().map(|group| read_all(&small.broker, group))).await;
    small.assert_within_memory(&format!("{} cold readers", groups.len()));
}
