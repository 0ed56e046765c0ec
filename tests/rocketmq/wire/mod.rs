//! `apache.rocketmq.v2` by direct calls, for requests that no SDK would make on demand.

mod bounds;
mod consuming;
mod sending;
mod signatures;

use apogee_proto::rocketmq::{
    messaging_service_client::MessagingServiceClient, receive_message_response::Content,
    settings::PubSub, telemetry_command::Command, *,
};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Streaming, transport::Channel};

use crate::{
    harness::{Broker, in_time},
    remoting_wire::Socket,
};

pub const TOPIC: &str = "orders";
pub const GROUP: &str = "g";

/// One client of [`TOPIC`] and [`GROUP`], on a connection of its own.
#[derive(Clone)]
pub struct Sdk {
    pub calls: MessagingServiceClient<Channel>,
    pub headers: Vec<(&'static str, String)>,
}

pub struct Telemetry {
    up: mpsc::UnboundedSender<TelemetryCommand>,
    down: Streaming<TelemetryCommand>,
}

/// A broker that has [`TOPIC`], and a client of it.
pub async fn start(flags: &[&str]) -> (Broker, Sdk) {
    let broker = Broker::start_with(flags);
    broker.cli(&["topic", "add", TOPIC]).succeeds();
    let sdk = Sdk::new(&broker, "first").await;
    (broker, sdk)
}

/// Changes [`GROUP`] as `mqadmin updateSubGroup` does.
pub fn put_group(broker: &Broker, settings: serde_json::Value) {
    let settings = crate::remoting_wire::with(json!({"groupName": GROUP}), settings);
    Socket::to(broker).call(200, json!({}), settings.to_string().as_bytes()).succeeded();
}

/// Makes a topic as `mqadmin updateTopic` does.
pub fn put_topic(broker: &Broker, name: &str, attributes: &str) {
    let fields =
        json!({"topic": name, "readQueueNums": 4, "writeQueueNums": 4, "attributes": attributes});
    Socket::to(broker).call(17, fields, b"").succeeded();
}

pub fn resource(name: &str) -> Option<Resource> {
    Some(Resource { name: name.into(), ..Default::default() })
}

pub fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

pub fn code(status: &Option<Status>) -> Code {
    status.as_ref().unwrap().code()
}

/// A message whose id is its body.
pub fn message(body: &str, edit: impl FnOnce(&mut SystemProperties)) -> Message {
    let mut system = SystemProperties { message_id: body.into(), ..Default::default() };
    edit(&mut system);
    let (topic, body) = (resource(TOPIC), body.to_owned().into());
    Message { topic, body, system_properties: Some(system), ..Default::default() }
}

pub fn system(message: &Message) -> &SystemProperties {
    message.system_properties.as_ref().unwrap()
}

pub fn bodies(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|message| str::from_utf8(&message.body).unwrap()).collect()
}

/// A simple consumer's poll, which does not wait.
pub fn poll() -> ReceiveMessageRequest {
    ReceiveMessageRequest {
        group: resource(GROUP),
        message_queue: Some(MessageQueue { topic: resource(TOPIC), id: 3, ..Default::default() }),
        batch_size: 32,
        invisible_duration: seconds(3600),
        long_polling_timeout: seconds(0),
        ..Default::default()
    }
}

/// A push consumer's poll, which does not wait.
pub fn push_poll() -> ReceiveMessageRequest {
    ReceiveMessageRequest { auto_renew: true, invisible_duration: None, ..poll() }
}

pub fn producing() -> PubSub {
    PubSub::Publishing(Publishing {
        topics: resource(TOPIC).into_iter().collect(),
        ..Default::default()
    })
}

pub fn consuming() -> PubSub {
    PubSub::Subscription(Subscription { group: resource(GROUP), ..Default::default() })
}

impl Sdk {
    pub async fn new(broker: &Broker, id: &str) -> Self {
        let calls = MessagingServiceClient::new(broker.channel().await);
        let headers = vec![("x-mq-client-id", id.into())];
        Self { calls: calls.max_decoding_message_size(usize::MAX), headers }
    }

    pub fn with(&self, name: &'static str, value: &str) -> Self {
        let mut sdk = self.clone();
        sdk.headers.push((name, value.into()));
        sdk
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        for (name, value) in &self.headers {
            request.metadata_mut().append(*name, value.parse().unwrap());
        }
        request
    }

    pub async fn route(&self, topic: &str, endpoints: Option<Endpoints>) -> QueryRouteResponse {
        let request = self.request(QueryRouteRequest { topic: resource(topic), endpoints });
        self.calls.clone().query_route(request).await.unwrap().into_inner()
    }

    pub async fn send_all(&self, messages: Vec<Message>) -> SendMessageResponse {
        let request = self.request(SendMessageRequest { messages });
        self.calls.clone().send_message(request).await.unwrap().into_inner()
    }

    pub async fn send(&self, message: Message) -> SendResultEntry {
        let mut sent = self.send_all(vec![message]).await;
        assert_eq!(code(&sent.status), Code::Ok, "{sent:?}");
        sent.entries.remove(0)
    }

    /// Sends each body under the message group that is its first letter.
    pub async fn send_keyed(&self, bodies: &[&str]) {
        for body in bodies {
            self.send(message(body, |own| own.message_group = Some(body[..1].into()))).await;
        }
    }

    pub async fn try_receive(&self, poll: ReceiveMessageRequest) -> (Status, Vec<Message>) {
        let mut frames =
            self.calls.clone().receive_message(self.request(poll)).await.unwrap().into_inner();
        let mut next = async || frames.message().await.unwrap().map(|own| own.content.unwrap());
        let Some(Content::Status(status)) = next().await else { panic!("the status comes first") };
        let mut messages = Vec::new();
        while let Some(Content::Message(message)) = next().await {
            messages.push(message);
        }
        assert_eq!(next().await, None);
        (status, messages)
    }

    pub async fn receive(&self, poll: ReceiveMessageRequest) -> Vec<Message> {
        let (status, messages) = self.try_receive(poll).await;
        let expected = if messages.is_empty() { Code::MessageNotFound } else { Code::Ok };
        assert_eq!(status.code(), expected, "{status:?}");
        messages
    }

    /// Polls until something comes.
    pub async fn await_some(&self, poll: ReceiveMessageRequest) -> Vec<Message> {
        let poll = ReceiveMessageRequest { long_polling_timeout: seconds(20), ..poll };
        let some = async || Some(self.receive(poll.clone()).await).filter(|own| !own.is_empty());
        crate::harness::eventually("a delivery", some).await
    }

    pub async fn ack_as(&self, group: &str, handle: &str) -> Code {
        let entries = vec![AckMessageEntry { receipt_handle: handle.into(), ..Default::default() }];
        let request = AckMessageRequest { group: resource(group), topic: resource(TOPIC), entries };
        let acked =
            self.calls.clone().ack_message(self.request(request)).await.unwrap().into_inner();
        assert_eq!(acked.entries[0].status, acked.status);
        code(&acked.status)
    }

    pub async fn ack(&self, message: &Message) -> Code {
        self.ack_as(GROUP, system(message).receipt_handle()).await
    }

    pub async fn change(&self, message: &Message, invisible_seconds: i64) -> Code {
        let handle = system(message).receipt_handle();
        let request = self.request(ChangeInvisibleDurationRequest {
            group: resource(GROUP),
            topic: resource(TOPIC),
            receipt_handle: handle.into(),
            invisible_duration: seconds(invisible_seconds),
        });
        let changed = self.calls.clone().change_invisible_duration(request).await.unwrap();
        assert_eq!(changed.get_ref().receipt_handle, handle);
        code(&changed.get_ref().status)
    }

    pub async fn forward(&self, message: &Message) -> Code {
        let request = self.request(ForwardMessageToDeadLetterQueueRequest {
            group: resource(GROUP),
            topic: resource(TOPIC),
            receipt_handle: system(message).receipt_handle().into(),
        });
        let forwarded = self.calls.clone().forward_message_to_dead_letter_queue(request).await;
        code(&forwarded.unwrap().get_ref().status)
    }

    pub async fn end(&self, id: &str, resolution: TransactionResolution) -> Code {
        let request = self.request(EndTransactionRequest {
            topic: resource(TOPIC),
            transaction_id: id.into(),
            resolution: resolution.into(),
            ..Default::default()
        });
        code(&self.calls.clone().end_transaction(request).await.unwrap().get_ref().status)
    }

    pub async fn terminate(&self) {
        let request = self.request(NotifyClientTerminationRequest { group: resource(GROUP) });
        let ended = self.calls.clone().notify_client_termination(request).await.unwrap();
        assert_eq!(code(&ended.get_ref().status), Code::Ok);
    }

    pub async fn telemetry(&self) -> Telemetry {
        let (up, commands) = mpsc::unbounded_channel();
        let request = self.request(UnboundedReceiverStream::new(commands));
        Telemetry { up, down: self.calls.clone().telemetry(request).await.unwrap().into_inner() }
    }

    /// Opens a stream and states its settings. Returns the broker's.
    pub async fn introduce(&self, role: PubSub) -> (Telemetry, Settings) {
        let mut telemetry = self.telemetry().await;
        telemetry.state(Settings { pub_sub: Some(role), ..Default::default() });
        let answer = telemetry.next().await;
        assert_eq!(code(&answer.status), Code::Ok);
        let Some(Command::Settings(settings)) = answer.command else { panic!("{answer:?}") };
        (telemetry, settings)
    }
}

impl Telemetry {
    pub fn state(&self, settings: Settings) {
        let command = Some(Command::Settings(settings));
        self.up.send(TelemetryCommand { status: None, command }).unwrap();
    }

    pub async fn next(&mut self) -> TelemetryCommand {
        in_time("a Telemetry frame", self.down.message()).await.unwrap().unwrap()
    }

    pub async fn question(&mut self) -> RecoverOrphanedTransactionCommand {
        match self.next().await.command {
            Some(Command::RecoverOrphanedTransactionCommand(question)) => question,
            other => panic!("{other:?}"),
        }
    }
}
