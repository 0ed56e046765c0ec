//! A client of RocketMQ 5's gRPC protocol, with a simple consumer.

use std::time::{Duration, Instant, UNIX_EPOCH};

use apogee_proto::rocketmq::{
    messaging_service_client::MessagingServiceClient, receive_message_response::Content, *,
};
use fastrand::Rng;
use futures_util::TryStreamExt;
use tonic::transport::Endpoint;

use super::{Producer, Receipt, Ruling, Scene, Search, TIMEOUT, fetch_limit};
use crate::{
    histories::history::{Draft, Event, Kind, Outcome, Place, Protocol, Reader},
    replication::network::CLIENT_HOST,
    rocketmq::wire::{Sdk, code, message, poll, resource, seconds, system},
    wire::Verdict,
};

const GROUP: Protocol = Protocol::Grpc;
/// The least that the protocol allows. A delivery that is lost on its way comes again after this.
const INVISIBLE_SECONDS: i64 = 10;

/// A connection that moves on to the next node whenever a call fails.
pub struct Link {
    scene: Scene,
    sdk: Option<Sdk>,
    search: Search,
}

/// An answer's own status, and what else it holds.
type Answer<T> = Result<(Option<Status>, T), tonic::Status>;

impl Link {
    pub fn new(scene: Scene) -> Self {
        Self { search: Search::new(&scene.grpc_addresses), scene, sdk: None }
    }

    async fn connect(&self) -> Option<Sdk> {
        let address = format!("http://{}", self.search.address());
        let channel = Endpoint::from_shared(address)
            .unwrap()
            .local_address(Some(CLIENT_HOST))
            .connect()
            .await
            .ok()?;
        let headers = vec![("x-mq-client-id", self.scene.topic.into())];
        Some(Sdk { calls: MessagingServiceClient::new(channel), headers })
    }

    /// Of the refusals, only an internal error leaves the outcome open.
    async fn call<T, F: Future<Output = Answer<T>>>(
        &mut self,
        call: impl FnOnce(Sdk) -> F,
    ) -> Outcome<(Status, T)> {
        let asked = Instant::now();
        if self.sdk.is_none() {
            self.sdk = self.connect().await;
        }
        let outcome = match self.sdk.clone() {
            None => Outcome::Failed,
            Some(sdk) => match tokio::time::timeout(self.search.timeout, call(sdk)).await {
                Ok(Ok((status, rest))) if code(&status) != Code::InternalServerError => {
                    self.search.answered(asked);
                    return Outcome::Ok((status.unwrap(), rest));
                }
                _ => Outcome::Unknown,
            },
        };
        self.sdk = None;
        self.search.move_on(asked).await;
        outcome
    }

    fn message(&self, draft: &Draft) -> Message {
        let message = message(&draft.body(), |own| {
            (own.message_id, own.message_group) = (draft.id.to_string(), draft.order_key());
            match draft.kind {
                Kind::Half => own.message_type = MessageType::Transaction.into(),
                Kind::Timer { due_ms } => {
                    own.delivery_timestamp =
                        Some((UNIX_EPOCH + Duration::from_millis(due_ms)).into());
                }
                _ => {}
            }
        });
        Message { topic: resource(self.scene.topic), ..message }
    }

    async fn receive(&mut self, batch_size: u32) -> Vec<Message> {
        let request = ReceiveMessageRequest {
            group: resource(&self.scene.group(GROUP)),
            message_queue: Some(MessageQueue {
                topic: resource(self.scene.topic),
                ..Default::default()
            }),
            batch_size: batch_size as i32,
            invisible_duration: seconds(INVISIBLE_SECONDS),
            long_polling_timeout: (TIMEOUT / 4).try_into().ok(),
            ..poll()
        };
        let received = self.call(|mut sdk| async move {
            let frames = sdk.calls.receive_message(sdk.request(request)).await?.into_inner();
            let (mut status, mut messages) = (None, Vec::new());
            for frame in frames.try_collect::<Vec<_>>().await? {
                match frame.content.unwrap() {
                    Content::Status(own) => status = Some(own),
                    Content::Message(message) => messages.push(message),
                    Content::DeliveryTimestamp(_) => {}
                }
            }
            Ok((status.map(Some).ok_or_else(|| tonic::Status::aborted("cut short"))?, messages))
        });
        let Outcome::Ok((status, messages)) = received.await else { return Vec::new() };
        assert!(matches!(status.code(), Code::Ok | Code::MessageNotFound), "{status:?}");
        messages
    }

    async fn bury(&mut self, message: &Message) -> Outcome<(Status, ())> {
        let request = ForwardMessageToDeadLetterQueueRequest {
            group: resource(&self.scene.group(GROUP)),
            topic: resource(self.scene.topic),
            receipt_handle: system(message).receipt_handle().into(),
        };
        let bury = |mut sdk: Sdk| async move {
            let buried = sdk.calls.forward_message_to_dead_letter_queue(sdk.request(request));
            Ok((buried.await?.into_inner().status, ()))
        };
        self.call(bury).await
    }

    /// Repeats the acks until they are answered, as a receipt outlives a restart.
    async fn ack(&mut self, messages: &[Message]) -> Vec<AckMessageResultEntry> {
        let entry = |message| AckMessageEntry {
            receipt_handle: system(message).receipt_handle().into(),
            ..Default::default()
        };
        let request = AckMessageRequest {
            group: resource(&self.scene.group(GROUP)),
            topic: resource(self.scene.topic),
            entries: messages.iter().map(entry).collect(),
        };
        loop {
            let request = request.clone();
            let acked = self.call(|mut sdk| async move {
                let acked = sdk.calls.ack_message(sdk.request(request)).await?.into_inner();
                Ok((acked.status, acked.entries))
            });
            if let Outcome::Ok((_, entries)) = acked.await {
                return entries;
            }
        }
    }
}

impl Producer for Link {
    const PROTOCOL: Protocol = Protocol::Grpc;
    const BURST_MAX: usize = 3;

    async fn send(&mut self, drafts: &[Draft]) -> Vec<Outcome<Receipt>> {
        let messages = drafts.iter().map(|draft| self.message(draft)).collect();
        let sent = self.call(|mut sdk| async move {
            let request = sdk.request(SendMessageRequest { messages });
            let sent = sdk.calls.send_message(request).await?.into_inner();
            Ok((sent.status, sent.entries))
        });
        let stored = |SendResultEntry { offset, transaction_id, .. }| {
            Outcome::Ok(Receipt { offset: Some(offset as u64), transaction: transaction_id })
        };
        match sent.await {
            Outcome::Ok((status, entries)) if status.code() == Code::Ok => {
                entries.into_iter().map(stored).collect()
            }
            Outcome::Ok(_) | Outcome::Failed => vec![Outcome::Failed; drafts.len()],
            Outcome::Unknown => vec![Outcome::Unknown; drafts.len()],
        }
    }

    async fn decide(&mut self, transaction: &str, verdict: Verdict) -> Ruling {
        let resolution = match verdict {
            Verdict::Commit => TransactionResolution::Commit,
            _ => TransactionResolution::Rollback,
        };
        let request = EndTransactionRequest {
            topic: resource(self.scene.topic),
            transaction_id: transaction.into(),
            resolution: resolution.into(),
            ..Default::default()
        };
        let ended = self.call(|mut sdk| async move {
            Ok((sdk.calls.end_transaction(sdk.request(request)).await?.into_inner().status, ()))
        });
        match ended.await {
            Outcome::Ok((status, ())) if status.code() == Code::Ok => Ruling::Taken,
            Outcome::Ok((status, ())) => Ruling::of_refusal(&status.message),
            _ => Ruling::Unknown,
        }
    }
}

fn place(message: &Message) -> Place {
    Place { queue: system(message).queue_id as u32, offset: system(message).queue_offset() as u64 }
}

pub async fn consume(scene: Scene, mut random: Rng) {
    let (mut link, history) = (Link::new(scene.clone()), &scene.history);
    loop {
        let began = history.now();
        let messages = link.receive(fetch_limit(&mut random)).await;
        for message in &messages {
            let id = &system(message).message_id;
            history.read(Reader::Group(GROUP), began, place(message), id, &message.body);
        }
        let is_poison = |message: &Message| message.body.starts_with(Draft::POISON.as_bytes());
        let (poisoned, sound): (Vec<_>, Vec<_>) = messages.into_iter().partition(is_poison);
        for message in &poisoned {
            link.bury(message).await;
        }
        if sound.is_empty() {
            continue;
        }
        let began = history.now();
        history
            .events()
            .extend(sound.iter().map(|it| Event::Acking { group: GROUP, place: place(it) }));
        for (message, entry) in sound.iter().zip(link.ack(&sound).await) {
            if code(&entry.status) == Code::Ok {
                history.record(Event::Acked { group: GROUP, began, place: place(message) });
            }
        }
    }
}
