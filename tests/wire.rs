//! Shorthand for the generated clients of `apogee.v1`.
//!
//! Unlike the SDK it retries nothing and reorders nothing, so a test sees just what the broker did.

use std::{
    collections::VecDeque,
    time::{SystemTime, UNIX_EPOCH},
};

pub use apogee_proto::v1::*;
use apogee_proto::v1::{admin_client::AdminClient, broker_client::BrokerClient};
use prost::Message as _;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Response, Status, Streaming,
    transport::{Channel, Endpoint},
};

use crate::harness::{self, DEADLINE, eventually, in_time};

/// A lease, delay or wait that no test outlasts.
pub const LONG_MS: u64 = 300_000;
const SENT_AT_ONCE_MAX: usize = 2000;

/// A failure of the transport has the code `Unspecified`.
pub type Reply<T> = Result<T, Error>;

pub fn text(body: impl ToString) -> Message {
    Message { body: body.to_string().into(), ..Default::default() }
}

pub fn keyed(key: impl ToString, body: impl ToString) -> Message {
    Message { order_key: key.to_string(), ..text(body) }
}

pub fn tagged(tag: &str, body: impl ToString) -> Message {
    Message { tag: tag.into(), ..text(body) }
}

/// A message whose id is also its body.
pub fn named(id: impl ToString) -> Message {
    Message { id: id.to_string(), ..text(id) }
}

pub fn delayed(delay_ms: u64, message: Message) -> Message {
    Message { delay: Some(message::Delay::DelayMs(delay_ms)), ..message }
}

pub fn expiring(ttl_ms: u64, message: Message) -> Message {
    Message { expiry: Some(message::Expiry::TtlMs(ttl_ms)), ..message }
}

pub fn tags(text: &str) -> Option<Filter> {
    Some(Filter { kind: Some(filter::Kind::Tags(text.into())) })
}

pub fn pattern(text: &str) -> Option<Filter> {
    Some(Filter { kind: Some(filter::Kind::TagPattern(text.into())) })
}

pub fn sql(text: &str) -> Option<Filter> {
    Some(Filter { kind: Some(filter::Kind::Sql(text.into())) })
}

pub fn at(at: start::At) -> Option<Start> {
    Some(Start { at: Some(at) })
}

pub fn sending(topic: &str, messages: impl IntoIterator<Item = Message>) -> SendRequest {
    let batch = Batch { messages: messages.into_iter().collect() }.encode_to_vec().into();
    SendRequest { topic: topic.into(), batch, ..Default::default() }
}

/// Asks for all that is ready, without waiting.
pub fn receiving(topic: &str, group: &str) -> ReceiveRequest {
    let (topic, group) = (topic.into(), group.into());
    ReceiveRequest { topic, group, lease_ms: LONG_MS, max_messages: 10_000, ..Default::default() }
}

pub fn joining(topic: &str, group: &str) -> Join {
    Join { topic: topic.into(), group: group.into(), lease_ms: LONG_MS, ..Default::default() }
}

pub fn pulling(topic: &str, offset: u64) -> PullRequest {
    PullRequest { topic: topic.into(), offset, max_messages: 10_000, ..Default::default() }
}

pub fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

/// Waits until the clock is past `time_ms`.
pub async fn pass(time_ms: u64) {
    eventually("the time comes", async || now_ms() > time_ms).await;
}

pub fn answer<T>(result: Result<Response<T>, Status>) -> Reply<T> {
    result.map(Response::into_inner).map_err(failure)
}

pub fn failure(status: Status) -> Error {
    Error::from_status(&status)
        .unwrap_or_else(|| Error::new(ErrorCode::Unspecified, status.to_string()))
}

/// Asserts that a request failed with `code`, and with an error that holds each of `words`.
#[track_caller]
pub fn assert_refused<T>(result: Reply<T>, code: ErrorCode, words: &[&str]) {
    let Err(error) = result else { panic!("expected {code:?} with {words:?}, but it succeeded") };
    assert_eq!(error.code(), code, "{error}");
    assert!(words.iter().all(|word| error.message.contains(word)), "no {words:?} in: {error}");
}

/// One message as any call returned it. What that call does not tell is zero or empty.
#[derive(Clone, Debug, Default)]
pub struct Item {
    pub lease: u64,
    pub receipt: String,
    pub queue: u32,
    pub offset: u64,
    pub stored_at_ms: u64,
    pub attempt: u32,
    pub message: Message,
}

impl Item {
    pub fn body(&self) -> &str {
        str::from_utf8(&self.message.body).unwrap()
    }

    /// The body, as a number.
    pub fn number(&self) -> u64 {
        self.body().parse().unwrap()
    }

    pub fn answer(&self, outcome: Outcome) -> Answer {
        let Self { lease, queue, offset, .. } = *self;
        Answer { lease, queue, offset, count: 1, outcome: outcome.into(), delay_ms: None }
    }
}

pub fn items(runs: Vec<Run>) -> Vec<Item> {
    let each = |Run { queue, offset, stored_at_ms, attempt, count, batch, .. }| {
        let messages = Batch::decode(batch).unwrap().messages;
        assert_eq!(messages.len(), count as usize);
        let run = Item { queue, stored_at_ms, attempt, ..Default::default() };
        (offset..).zip(messages).map(move |(offset, message)| Item {
            offset,
            message,
            ..run.clone()
        })
    };
    runs.into_iter().flat_map(each).collect()
}

pub fn bodies(items: &[Item]) -> Vec<&str> {
    items.iter().map(Item::body).collect()
}

pub fn numbers(items: &[Item]) -> Vec<u64> {
    items.iter().map(Item::number).collect()
}

pub fn sorted<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort();
    values
}

pub fn receipts(items: &[Item]) -> Vec<String> {
    items.iter().map(|item| item.receipt.clone()).collect()
}

impl harness::Broker {
    /// A new connection. Take another after a restart.
    pub fn api(&self) -> Api {
        Api::to(self.address())
    }
}

/// One connection. Methods that return no `Result` fail the test on an error.
#[derive(Clone, Debug)]
pub struct Api(Channel);

impl Api {
    pub fn to(address: &str) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        Self(endpoint.timeout(DEADLINE).connect_lazy())
    }

    pub fn broker(&self) -> BrokerClient<Channel> {
        BrokerClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub async fn try_send(&self, request: SendRequest) -> Reply<SendResponse> {
        answer(self.broker().send(request).await)
    }

    pub async fn send(&self, topic: &str, messages: impl IntoIterator<Item = Message>) {
        let mut messages = messages.into_iter().peekable();
        while messages.peek().is_some() {
            self.try_send(sending(topic, messages.by_ref().take(SENT_AT_ONCE_MAX))).await.unwrap();
        }
    }

    pub async fn try_receive(&self, request: &ReceiveRequest) -> Reply<Vec<Item>> {
        let item =
            |LeasedMessage { receipt, queue, offset, stored_at_ms, attempt, message, .. }| {
                let message = Option::unwrap(message);
                Item { lease: 0, receipt, queue, offset, stored_at_ms, attempt, message }
            };
        let response = answer(self.broker().receive(request.clone()).await)?;
        Ok(response.messages.into_iter().map(item).collect())
    }

    /// Receives until `count` messages have come, and asserts that no more came with them.
    pub async fn take(&self, request: &ReceiveRequest, count: usize) -> Vec<Item> {
        let request = ReceiveRequest { wait_ms: LONG_MS, ..request.clone() };
        let mut taken = Vec::new();
        while taken.len() < count {
            taken.extend(self.try_receive(&request).await.unwrap());
        }
        assert_eq!(taken.len(), count, "too many: {:?}", bodies(&taken));
        taken
    }

    /// Asserts that the broker has nothing to give.
    pub async fn assert_dry(&self, request: &ReceiveRequest) {
        assert_eq!(bodies(&self.try_receive(request).await.unwrap()), [""; 0]);
    }

    /// Receives and acks exactly `count` messages.
    pub async fn drain(&self, request: &ReceiveRequest, count: usize) -> Vec<Item> {
        let waiting = ReceiveRequest { wait_ms: LONG_MS, ..request.clone() };
        let mut drained = Vec::new();
        while drained.len() < count {
            let items = self.try_receive(&waiting).await.unwrap();
            self.ack(&items).await.unwrap();
            drained.extend(items);
        }
        assert_eq!(drained.len(), count, "too many: {:?}", bodies(&drained));
        self.assert_dry(request).await;
        drained
    }

    pub async fn ack(&self, items: &[Item]) -> Reply<()> {
        answer(self.broker().ack(AckRequest { receipts: receipts(items) }).await).map(drop)
    }

    pub async fn nack(&self, items: &[Item], delay_ms: Option<u64>) {
        let request = NackRequest { receipts: receipts(items), delay_ms, reject: false };
        self.broker().nack(request).await.unwrap();
    }

    pub async fn reject(&self, items: &[Item]) {
        let request = NackRequest { receipts: receipts(items), delay_ms: None, reject: true };
        self.broker().nack(request).await.unwrap();
    }

    pub async fn renew(&self, items: &[Item], lease_ms: u64) -> Reply<()> {
        let request = RenewRequest { receipts: receipts(items), lease_ms };
        answer(self.broker().renew(request).await).map(drop)
    }

    pub async fn pull(&self, request: PullRequest) -> Reply<PullResponse> {
        answer(self.broker().pull(request).await)
    }

    /// Everything in a topic's first queue.
    pub async fn stored(&self, topic: &str) -> Vec<Item> {
        self.matching(topic, None).await
    }

    pub async fn matching(&self, topic: &str, filter: Option<Filter>) -> Vec<Item> {
        let (mut found, mut offset) = (Vec::new(), 0);
        loop {
            let request = PullRequest { filter: filter.clone(), ..pulling(topic, offset) };
            let page = self.pull(request).await.unwrap();
            found.extend(items(page.runs));
            offset = page.next_offset;
            if offset == page.end_offset {
                return found;
            }
        }
    }

    pub async fn decide(&self, transaction: u64, verdict: Verdict) -> Reply<()> {
        let decisions = vec![Decision { transaction, verdict: verdict.into() }];
        let response = answer(self.broker().decide(DecideRequest { decisions }).await)?;
        first_refusal(response.refusals)
    }

    pub async fn add_topic(&self, name: &str, settings: TopicSettings) {
        let request = PutTopicRequest { name: name.into(), settings: Some(settings) };
        self.admin().create_topic(request).await.unwrap();
    }

    pub async fn add_queues(&self, name: &str, queues: u32) {
        self.add_topic(name, TopicSettings { queues: Some(queues), ..Default::default() }).await;
    }

    pub async fn topic(&self, name: &str) -> Topic {
        answer(self.admin().get_topic(TopicRequest { name: name.into() }).await).unwrap()
    }

    pub async fn purge(&self, name: &str) -> u64 {
        answer(self.admin().purge_topic(TopicRequest { name: name.into() }).await).unwrap().messages
    }

    pub async fn add_group(&self, name: &str, max_attempts: u32, backoff_ms: &[u64]) {
        let (max_attempts, backoff_ms) = (Some(max_attempts), backoff_ms.to_vec());
        let settings = Some(GroupSettings { max_attempts, backoff_ms, ..Default::default() });
        self.admin().create_group(PutGroupRequest { name: name.into(), settings }).await.unwrap();
    }

    pub async fn group(&self, name: &str) -> Group {
        answer(self.admin().get_group(GroupRequest { name: name.into() }).await).unwrap()
    }

    /// The first subscription of a group, by topic and member.
    pub async fn progress(&self, group: &str) -> Subscription {
        self.group(group).await.subscriptions.remove(0)
    }

    pub async fn await_lag(&self, group: &str, lag: u64) {
        let reached = |progress: Subscription| progress.lag == lag && !progress.lag_at_least;
        eventually(&format!("a lag of {lag}"), async || reached(self.progress(group).await)).await;
    }

    /// Waits until the broker has seen every member of a group leave.
    pub async fn await_empty(&self, group: &str) {
        eventually("the members leave", async || self.progress(group).await.members.is_empty())
            .await;
    }

    pub async fn seek(&self, topic: &str, group: &str, to: start::At) {
        let (topic, group) = (topic.into(), group.into());
        let request = SeekRequest { topic, group, to: at(to), ..Default::default() };
        self.admin().seek(request).await.unwrap();
    }

    /// Waits until a group has `count` dead letters, and returns them.
    pub async fn dead_letters(&self, group: &str, count: u64) -> Vec<Message> {
        let request = ListDeadLettersRequest { group: group.into(), from_offset: 0, limit: 1000 };
        let listed = eventually("the dead letters arrive", async || {
            let listed = answer(self.admin().list_dead_letters(request.clone()).await).unwrap();
            (listed.total >= count).then_some(listed)
        });
        let listed = listed.await;
        assert_eq!(listed.total, count);
        listed.letters.into_iter().map(|letter| letter.message.unwrap()).collect()
    }

    pub async fn find(&self, topic: &str, by: find_messages_request::By) -> Vec<Found> {
        let request = FindMessagesRequest { topic: topic.into(), by: Some(by), limit: 0 };
        answer(self.admin().find_messages(request).await).unwrap().messages
    }

    pub async fn join(&self, join: Join) -> Reply<Member> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        requests
            .send(SubscribeRequest { kind: Some(subscribe_request::Kind::Join(join)) })
            .unwrap();
        let responses =
            answer(self.broker().subscribe(UnboundedReceiverStream::new(outgoing)).await)?;
        let mut member =
            Member { requests, responses, joined: Joined::default(), deliveries: VecDeque::new() };
        match member.response().await? {
            subscribe_response::Kind::Joined(joined) => Ok(Member { joined, ..member }),
            other => panic!("a stream began with {other:?}"),
        }
    }
}

fn first_refusal(refusals: Vec<Refusal>) -> Reply<()> {
    refusals.into_iter().next().map_or(Ok(()), |refusal| Err(refusal.error.unwrap()))
}

/// A subscription's stream. Dropping it breaks the stream, as the death of a consumer does.
#[derive(Debug)]
pub struct Member {
    pub joined: Joined,
    requests: mpsc::UnboundedSender<SubscribeRequest>,
    responses: Streaming<SubscribeResponse>,
    deliveries: VecDeque<Delivery>,
}

impl Member {
    /// The messages of the next delivery. Safe to cancel.
    pub async fn next(&mut self) -> Reply<Vec<Item>> {
        let Delivery { lease, runs } = match self.deliveries.pop_front() {
            Some(delivery) => delivery,
            None => match self.response().await? {
                subscribe_response::Kind::Delivery(delivery) => delivery,
                other => panic!("expected a delivery: {other:?}"),
            },
        };
        Ok(items(runs).into_iter().map(|item| Item { lease, ..item }).collect())
    }

    /// Waits for `count` messages, and asserts that no more came with them.
    pub async fn take(&mut self, count: usize) -> Vec<Item> {
        let mut taken = Vec::new();
        while taken.len() < count {
            taken.extend(self.next().await.unwrap());
        }
        assert_eq!(taken.len(), count, "too many: {:?}", bodies(&taken));
        taken
    }

    /// Takes and acks exactly `count` messages.
    pub async fn drain(&mut self, count: usize) -> Vec<Item> {
        let mut drained = Vec::new();
        while drained.len() < count {
            let items = self.next().await.unwrap();
            self.answer(&items, Outcome::Ack).await.unwrap();
            drained.extend(items);
        }
        assert_eq!(drained.len(), count);
        drained
    }

    pub async fn answer(&mut self, items: &[Item], outcome: Outcome) -> Reply<()> {
        self.settle(items.iter().map(|item| item.answer(outcome)).collect(), Vec::new()).await
    }

    /// Waits until the answers are durable, and fails with the first refusal.
    pub async fn settle(&mut self, answers: Vec<Answer>, renew: Vec<u64>) -> Reply<()> {
        self.request(Settle { id: 1, generation: self.joined.generation, answers, renew });
        loop {
            match self.response().await? {
                subscribe_response::Kind::Settled(settled) => {
                    return first_refusal(settled.refusals);
                }
                subscribe_response::Kind::Delivery(delivery) => self.deliveries.push_back(delivery),
                other => panic!("joined twice: {other:?}"),
            }
        }
    }

    /// Sends without waiting. If the stream has ended, its next response says why.
    pub fn request(&self, settle: Settle) {
        let kind = Some(subscribe_request::Kind::Settle(settle));
        self.requests.send(SubscribeRequest { kind }).ok();
    }

    async fn response(&mut self) -> Reply<subscribe_response::Kind> {
        let response = in_time("a response", self.responses.message()).await.map_err(failure)?;
        let ended = || Error::new(ErrorCode::Unspecified, "the stream ended");
        response.and_then(|response| response.kind).ok_or_else(ended)
    }
}
