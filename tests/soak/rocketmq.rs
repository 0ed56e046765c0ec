//! Traffic through both of RocketMQ's protocols, from clients that are replaced now and then.

use std::{sync::Arc, time::Duration};

use apogee_proto::rocketmq::{Code, ReceiveMessageRequest};
use serde_json::json;

use super::{Soak, books::body};
use crate::{
    remoting_wire::{Socket, pulling, queue, with},
    rocketmq::wire::{Sdk, TOPIC, consuming, message, push_poll, seconds},
};

/// How many rounds a client lasts.
const LIFE: u64 = 20;

pub async fn start(soak: &mut Soak) {
    grpc(soak).await;
    remoting(soak).await;
}

async fn grpc(soak: &mut Soak) {
    let book = soak.book(TOPIC);
    soak.broker.api().add_queues(TOPIC, 4).await;
    let (account, broker) = (book.account("g", |_| true), soak.broker.clone());
    let producer = Sdk::new(&broker, "producer").await;
    soak.readers.spawn(async move {
        for life in 0.. {
            let consumer = Sdk::new(&broker, &format!("consumer-{life}")).await;
            let _telemetry = consumer.introduce(consuming()).await;
            for _ in 0..LIFE {
                let poll =
                    ReceiveMessageRequest { long_polling_timeout: seconds(5), ..push_poll() };
                for message in consumer.receive(poll).await {
                    account.finish(&message.body);
                    assert_eq!(consumer.ack(&message).await, Code::Ok);
                }
            }
            if life % 2 == 0 {
                consumer.terminate().await;
            }
        }
    });
    soak.repeat(Duration::from_millis(200), move || {
        let (producer, number) = (producer.clone(), book.take_numbers(1).start);
        let message = message(&body(number), |own| own.message_id = format!("order-{number}"));
        async move { drop(producer.send(message).await) }
    });
}

/// The client blocks, so each round runs on a thread. A round sends, pulls, and commits.
async fn remoting(soak: &mut Soak) {
    let book = soak.book("classic");
    soak.broker.api().add_queues(book.topic, 1).await;
    let (account, broker) = (book.account("g", |_| true), soak.broker.clone());
    let (mut socket, mut rounds) = (None::<Socket>, 0);
    let round = Arc::new(parking_lot::Mutex::new(move || {
        let topic = book.topic;
        if rounds % LIFE == 0 {
            let socket = socket.insert(Socket::to(&broker));
            socket.heartbeat(&format!("member-{rounds}"), &[(topic, "*")]).succeeded();
        }
        rounds += 1;
        let (socket, numbers) = (socket.as_mut().unwrap(), book.take_numbers(5));
        for number in numbers.clone() {
            socket.send(topic, &body(number), &format!("UNIQ_KEY=classic-{number};TAGS=a"));
        }
        let mut offset = if rounds == 1 { 0 } else { socket.offset(topic).parse().unwrap() };
        while offset < numbers.end {
            for body in socket.call(11, pulling(topic, offset), b"").succeeded().bodies() {
                assert_eq!(account.finish(body.as_bytes()), offset);
                offset += 1;
            }
        }
        socket.call(15, with(queue(topic), json!({"commitOffset": offset})), b"").succeeded();
    }));
    soak.repeat(Duration::from_millis(500), move || {
        let round = round.clone();
        async move { tokio::task::spawn_blocking(move || round.lock()()).await.unwrap() }
    });
}
