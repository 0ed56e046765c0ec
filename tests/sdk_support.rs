//! What the SDK's tests share: short ways to set up and look, and a network that can fail.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use apogee_client::{Client, Delivery, Message, Received, Subscription, proto};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::harness::{Broker, DEADLINE, eventually, in_time};

pub const TOPIC: &str = "orders";
pub const GROUP: &str = "billing";

pub async fn connect(address: &str) -> Client {
    Client::builder(address).timeout(DEADLINE).connect().await.unwrap()
}

pub async fn start() -> (Broker, Client) {
    let broker = Broker::start();
    let client = connect(broker.address()).await;
    (broker, client)
}

pub async fn create_topic(client: &Client, queues: u32) {
    let settings = Some(proto::TopicSettings { queues: Some(queues), ..Default::default() });
    let request = proto::PutTopicRequest { name: TOPIC.into(), settings };
    client.admin().create_topic(request).await.unwrap();
}

/// Creates the group with a back-off that keeps no test waiting.
pub async fn create_hasty_group(client: &Client) {
    let settings = Some(proto::GroupSettings { backoff_ms: vec![1], ..Default::default() });
    let request = proto::PutGroupRequest { name: GROUP.into(), settings };
    client.admin().create_group(request).await.unwrap();
}

/// The group's progress on the topic.
pub async fn progress(client: &Client) -> proto::Subscription {
    let group = client.admin().get_group(proto::GroupRequest { name: GROUP.into() }).await;
    group.unwrap().into_inner().subscriptions.remove(0)
}

pub async fn wait_for_progress(client: &Client, check: impl Fn(&proto::Subscription) -> bool) {
    eventually("the group's progress", async || check(&progress(client).await)).await;
}

pub fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|n| n.to_string()).collect()
}

/// A message whose order key is the first letter of its body.
pub fn keyed(body: &str) -> Message {
    Message::new(body).order_key(&body[..1])
}

pub fn texts(messages: &[Received]) -> Vec<String> {
    messages.iter().map(|message| message.text().unwrap().into()).collect()
}

/// Every body in one queue of the topic.
pub async fn stored(client: &Client, queue: u32) -> Vec<String> {
    let (mut bodies, mut offset) = (Vec::new(), 0);
    loop {
        let page = client.pull(TOPIC, queue, offset).max_messages(10_000).await.unwrap();
        bodies.extend(texts(&page.messages));
        offset = page.next_offset;
        if offset == page.end_offset {
            return bodies;
        }
    }
}

pub async fn next(subscription: &mut Subscription) -> Delivery {
    in_time("a delivery", subscription.next()).await.unwrap().unwrap()
}

/// The next delivery, which must have this body and attempt.
pub async fn expect(subscription: &mut Subscription, body: &str, attempt: u32) -> Delivery {
    let delivery = next(subscription).await;
    assert_eq!((delivery.text().unwrap(), delivery.attempt()), (body, attempt));
    delivery
}

/// Stands between a client and a broker, and loses what it is told to.
#[derive(Debug)]
pub struct Proxy {
    pub address: String,
    faults: Arc<Faults>,
    _listener: JoinSet<()>,
}

#[derive(Debug, Default)]
struct Faults {
    drop_requests: AtomicBool,
    drop_replies: AtomicBool,
    connections: Mutex<JoinSet<()>>,
}

impl Proxy {
    pub async fn to(broker: &Broker) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (faults, target) = (Arc::new(Faults::default()), broker.address().to_owned());
        let shared = faults.clone();
        let accept = async move {
            while let Ok((client, _)) = listener.accept().await {
                if let Ok(broker) = TcpStream::connect(&target).await {
                    shared.connections.lock().spawn(relay(client, broker, shared.clone()));
                }
            }
        };
        Self { address, faults, _listener: JoinSet::from_iter([accept]) }
    }

    pub fn drop_requests(&self) {
        self.faults.drop_requests.store(true, Ordering::SeqCst);
    }

    pub fn drop_replies(&self) {
        self.faults.drop_replies.store(true, Ordering::SeqCst);
    }

    /// Breaks every connection. New ones work.
    pub async fn reset(&self) {
        let mut connections = std::mem::take(&mut *self.faults.connections.lock());
        connections.shutdown().await;
        self.faults.drop_requests.store(false, Ordering::SeqCst);
        self.faults.drop_replies.store(false, Ordering::SeqCst);
    }
}

async fn relay(mut client: TcpStream, mut broker: TcpStream, faults: Arc<Faults>) {
    async fn copy(
        mut from: impl AsyncReadExt + Unpin,
        mut to: impl AsyncWriteExt + Unpin,
        dropping: &AtomicBool,
    ) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            if !dropping.load(Ordering::SeqCst) && to.write_all(&buffer[..length]).await.is_err() {
                return;
            }
        }
    }
    _ = (client.set_nodelay(true), broker.set_nodelay(true));
    let ((from_client, to_client), (from_broker, to_broker)) = (client.split(), broker.split());
    tokio::select! {
        () = copy(from_client, to_broker, &faults.drop_requests) => {}
        () = copy(from_broker, to_client, &faults.drop_replies) => {}
    }
}
