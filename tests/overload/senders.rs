//! Senders, of whose messages each must be stored once in the end.

use std::{cell::Cell, io::Write};

use apogee_proto::rocketmq::Code;
use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::json;

use super::*;
use crate::{
    harness::eventually,
    remoting_wire::{Socket, frame},
    rocketmq::wire::{self as rocketmq, Sdk, TOPIC},
    sdk_support,
    wire::*,
};

const LARGE_BYTES: usize = 4 * MIB;
const REFUSAL: &str = "no memory to spare";
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Sends one body under many ids, and repeats a send only after a refusal that says so.
struct Senders {
    body: Bytes,
    refusals: Cell<u64>,
}

impl Senders {
    fn of(bytes: usize) -> Self {
        let body = (0..bytes).map(|place| b'a' + (place % 23) as u8).collect();
        Self { body, refusals: Cell::new(0) }
    }

    async fn rest_after(&self, refusal: &str) {
        assert!(refusal.contains(REFUSAL), "{refusal}");
        self.refusals.set(self.refusals.get() + 1);
        tokio::time::sleep(RETRY_PAUSE).await;
    }

    async fn unary(&self, api: Api, id: String) -> Api {
        let request = sending(TOPIC, [Message { id, body: self.body.clone(), ..text("") }]);
        while let Err(error) = api.try_send(request.clone()).await {
            assert_eq!(error.code(), ErrorCode::Unavailable, "{error}");
            self.rest_after(&error.message).await;
        }
        api
    }

    async fn streamed(&self, broker: &Broker, id: String) -> apogee_client::Client {
        let client = sdk_support::connect(broker.address()).await;
        client.send(TOPIC, apogee_client::Message::new(self.body.clone()).id(id)).await.unwrap();
        client
    }

    async fn rocketmq(&self, sdk: Sdk, id: String) -> Sdk {
        let mut message = rocketmq::message(&id, |_| {});
        message.body = self.body.clone();
        loop {
            match sdk.send_all(vec![message.clone()]).await.status.unwrap() {
                status if status.code() == Code::Ok => return sdk,
                status => {
                    assert_eq!(status.code(), Code::TooManyRequests, "{status:?}");
                    self.rest_after(&status.message).await;
                }
            }
        }
    }

    async fn remoting(&self, broker: &Broker, id: String) -> Socket {
        let (address, body) = (broker.remoting_address().to_owned(), self.body.clone());
        let send = move || {
            let mut socket = Socket::at(&address);
            socket.send(TOPIC, str::from_utf8(&body).unwrap(), &format!("UNIQ_KEY={id}"));
            socket
        };
        tokio::task::spawn_blocking(send).await.unwrap()
    }

    /// Checks a page at a time, as all of them need not fit the test's own memory.
    async fn assert_stored_once(&self, api: &Api, ids: impl Iterator<Item = String>) {
        let (mut stored, end) = (Vec::new(), api.topic(TOPIC).await.messages);
        while (stored.len() as u64) < end {
            for item in items(api.pull(pulling(TOPIC, stored.len() as u64)).await.unwrap().runs) {
                assert!(item.message.body == self.body, "{} has changed", item.message.id);
                stored.push(item.message.id);
            }
        }
        assert_eq!(sorted(stored), sorted(ids));
    }
}

fn ids(door: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |number| format!("{door}-{number}"))
}

/// Each sender keeps its connection, and with it whatever the broker keeps for that.
async fn through_every_door(count: usize, bytes: usize) {
    let (small, senders) = (Small::watch(start_broker()), Senders::of(bytes));
    let broker = &*small.broker;
    broker.api().add_queues(TOPIC, 1).await;
    let by_sdk = async |id: String| senders.rocketmq(Sdk::new(broker, &id).await, id).await;
    let _connections = tokio::join!(
        join_all(ids("unary", count).map(|id| senders.unary(broker.api(), id))),
        join_all(ids("stream", count).map(|id| senders.streamed(broker, id))),
        join_all(ids("grpc", count).map(by_sdk)),
        join_all(ids("remoting", count).map(|id| senders.remoting(broker, id))),
    );
    let all = ["unary", "stream", "grpc", "remoting"].into_iter().flat_map(|it| ids(it, count));
    senders.assert_stored_once(&broker.api(), all).await;
    let refusals = senders.refusals.get();
    small.assert_within_memory(&format!("{} senders of {bytes} B, {refusals} refusals", count * 4));
}

#[tokio::test]
async fn senders_of_large_messages_wait_their_turn_at_every_door() {
    through_every_door(crowd(2 * LARGE_BYTES), LARGE_BYTES).await;
}

#[tokio::test]
async fn many_senders_of_smaller_messages_do_too() {
    through_every_door(crowd(4 * MIB), 100 << 10).await;
}

#[tokio::test]
async fn more_calls_on_one_connection_than_there_is_room_for_are_refused_and_store_nothing() {
    let (small, senders) = (Small::watch(start_broker()), Senders::of(LARGE_BYTES));
    let (api, sdk) = (small.broker.api(), Sdk::new(&small.broker, "one").await);
    api.add_queues(TOPIC, 1).await;
    let count = crowd(4 * LARGE_BYTES);
    tokio::join!(
        join_all(ids("unary", count).map(|id| senders.unary(api.clone(), id))),
        join_all(ids("grpc", count).map(|id| senders.rocketmq(sdk.clone(), id))),
    );
    senders.assert_stored_once(&api, ids("unary", count).chain(ids("grpc", count))).await;
    let refusals = senders.refusals.get();
    small.assert_within_memory(&format!(
        "{} calls on 2 connections, {refusals} refusals",
        count * 2
    ));
}

#[tokio::test]
async fn requests_that_stop_half_way_give_their_room_to_those_that_wait() {
    let (small, senders) = (Small::watch(start_broker()), Senders::of(LARGE_BYTES));
    let api = small.broker.api();
    api.add_queues(TOPIC, 1).await;
    // Together they claim the sixteenth of the memory that requests have.
    let start = frame(&json!({"code": 310}), &vec![0; 3 * LARGE_BYTES]);
    let stall = |_| {
        let mut socket = Socket::to(&small.broker);
        socket.stream.write_all(&start[..1000]).unwrap();
        socket
    };
    let stalled: Vec<_> = (0..memory_bytes() / 16 / start.len() + 1).map(stall).collect();
    api.send("other", [text("a small send waits for nobody")]).await;
    let mut sent = 0;
    eventually("a stalled request is cut off", async || {
        senders.unary(api.clone(), format!("patient-{sent}")).await;
        sent += 1;
        small.broker.stderr().contains("while other clients waited")
    })
    .await;
    senders.assert_stored_once(&api, ids("patient", sent)).await;
    small.assert_within_memory(&format!("{} half-sent requests", stalled.len()));
}
