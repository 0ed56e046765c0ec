//! The client: one handle to everything that shares a connection.

use std::{sync::Arc, time::Duration};

use tonic::transport::Certificate;

use crate::{
    Channel, Error, IntoBatch, Message, Pending, PendingBatch, Result, Sent, SentBatch, Start,
    connection::{Connection, DECODE_LIMIT_BYTES, Route},
    proto::{
        self, admin_client::AdminClient, broker_client::BrokerClient,
        cluster_client::ClusterClient, users_client::UsersClient,
    },
    search::{Addresses, DIAL_TIMEOUT},
    security::{Credentials, Security},
    send::Sender,
    subscription::Subscriptions,
    transaction::Decider,
};

/// The generated client of the `Admin` service.
pub type Admin = AdminClient<Channel>;

/// Connects to `"HOST:PORT"`, or to the first that answers of several separated by commas.
/// `"https://HOST:PORT"` uses TLS. Any node of a replica set will do.
pub async fn connect(addresses: impl Into<String>) -> Result<Client> {
    Client::builder(addresses).connect().await
}

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    addresses: String,
    name: String,
    timeout: Duration,
    security: Security,
}

impl ClientBuilder {
    /// Names this client to operators, in a group's list of members.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How long a send or another call keeps trying. 30 seconds by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Signs in as `user`. Without TLS, that is refused for any address but loopback.
    pub fn credentials(mut self, user: &str, secret: &str) -> Self {
        self.security.credentials = Credentials::new(user, secret);
        self
    }

    /// Trusts the certificates in `pem` in place of the system's, and uses TLS for every address
    /// that does not begin with `http://`.
    pub fn tls_ca(mut self, pem: impl AsRef<[u8]>) -> Self {
        let pem = pem.as_ref();
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
        self.security.authority = Some(Certificate::from_pem(pem));
        self
    }

    /// Lets the credentials cross a network without TLS, where anyone who sees them can use them.
    pub fn plaintext_credentials(mut self, allowed: bool) -> Self {
        self.security.plaintext_credentials = allowed;
        self
    }

    /// How a replica set stands, by the first address that answers. It needs no leader.
    pub async fn cluster_status(&self) -> Result<proto::ClusterStatus> {
        let addresses = Addresses::new(&self.addresses, self.security.clone())?;
        let mut failure = Error::no_answer();
        for place in addresses.places() {
            let asked = addresses.cluster(&place);
            failure = match tokio::time::timeout(self.timeout.min(DIAL_TIMEOUT), asked).await {
                Ok(Ok(status)) => return Ok(status),
                Ok(Err(error)) => error,
                Err(_) => Error::no_answer(),
            };
        }
        Err(addresses.unreachable(failure))
    }

    /// Tries each address once, and fails if no broker answers. If one is a node of a replica set,
    /// it waits for a leader, for at most the timeout.
    pub async fn connect(self) -> Result<Client> {
        let addresses = Addresses::new(&self.addresses, self.security)?;
        let connection = Arc::new(Connection::open(addresses, self.name, self.timeout).await?);
        let description = connection.latest_route().description().clone();
        Ok(Client(Arc::new(Parts {
            sender: Sender::start(connection.clone(), &description),
            decider: Decider::start(connection.clone()),
            subscriptions: Subscriptions::default(),
            description,
            connection,
        })))
    }
}

/// A connection to a broker. Clones share it, and their overlapping sends travel together.
///
/// When the last clone is dropped, queued sends still go out for as long as the runtime runs. Call
/// [`close`](Self::close) before the program ends.
#[derive(Clone, Debug)]
pub struct Client(pub(crate) Arc<Parts>);

#[derive(Debug)]
pub(crate) struct Parts {
    pub connection: Arc<Connection>,
    pub sender: Sender,
    pub decider: Decider,
    pub subscriptions: Subscriptions,
    description: proto::DescribeResponse,
}

impl Client {
    /// Begins a client with settings of its own. See [`connect`] for `addresses`.
    pub fn builder(addresses: impl Into<String>) -> ClientBuilder {
        ClientBuilder {
            addresses: addresses.into(),
            name: format!("rust-{}", std::process::id()),
            timeout: Duration::from_secs(30),
            security: Security::default(),
        }
    }

    /// The broker's version and limits, as they were when the client connected.
    pub fn description(&self) -> &proto::DescribeResponse {
        &self.0.description
    }

    /// Sends a message, and returns once the broker has confirmed it.
    ///
    /// Dropping the future does not call back a message that is already queued.
    pub async fn send(&self, topic: &str, message: impl Into<Message>) -> Result<Sent> {
        self.submit(topic, message).await?.await
    }

    /// Queues a message, waiting only for room in the send buffer. Await the [`Pending`] for the
    /// broker's answer. Messages for one queue are stored in the order they were submitted.
    pub async fn submit(&self, topic: &str, message: impl Into<Message>) -> Result<Pending> {
        self.0.sender.submit(topic, None, message.into()).await
    }

    /// Queues a message and forgets it. It is retried like any other; a failure is logged, and
    /// reported by the next [`flush`](Self::flush).
    pub async fn send_one_way(&self, topic: &str, message: impl Into<Message>) -> Result<()> {
        self.0.sender.submit_one_way(topic, message.into()).await
    }

    /// Sends messages in one request: all are stored, or none.
    pub async fn send_batch(&self, topic: &str, messages: impl IntoBatch) -> Result<SentBatch> {
        self.submit_batch(topic, messages).await?.await
    }

    /// Queues a batch as [`submit`](Self::submit) queues a message.
    pub async fn submit_batch(
        &self,
        topic: &str,
        messages: impl IntoBatch,
    ) -> Result<PendingBatch> {
        self.0.sender.submit_batch(topic, messages.into_batch()).await
    }

    /// Waits until everything queued so far is answered. Fails if a one-way send has failed since
    /// the last flush.
    pub async fn flush(&self) -> Result<()> {
        self.0.sender.flush().await
    }

    /// Moves a group on one topic. Its subscriptions carry on from there by themselves.
    pub async fn seek(&self, topic: &str, group: &str, to: Start) -> Result<()> {
        let attempt = |route: Route| async move {
            let (topic, group, to) = (topic.into(), group.into(), Some(to.into()));
            let request = proto::SeekRequest { topic, group, to, ..Default::default() };
            AdminClient::new(route.wire).seek(request).await?;
            Ok(())
        };
        self.0.connection.retry(Duration::ZERO, attempt).await
    }

    /// Drops every pending delayed message of `topic` that has this id. Cancelling twice succeeds,
    /// and once the message has fallen due it fails with [`AlreadyDue`](crate::ErrorCode::AlreadyDue).
    pub async fn cancel_timer(&self, topic: &str, id: &str) -> Result<()> {
        let attempt = |route: Route| async move {
            let request = proto::CancelTimerRequest { topic: topic.into(), id: id.into() };
            AdminClient::new(route.wire).cancel_timer(request).await?;
            Ok(())
        };
        self.0.connection.retry(Duration::ZERO, attempt).await
    }

    /// The generated client of the `Admin` service. Its calls follow a replica set's leader, but
    /// one that may have taken effect is not repeated.
    pub fn admin(&self) -> Admin {
        Admin::new(self.channel()).max_decoding_message_size(DECODE_LIMIT_BYTES)
    }

    /// The same for the unary calls of the `Broker` service.
    pub fn broker(&self) -> BrokerClient<Channel> {
        BrokerClient::new(self.channel()).max_decoding_message_size(DECODE_LIMIT_BYTES)
    }

    /// The same for the `Users` service.
    pub fn users(&self) -> UsersClient<Channel> {
        UsersClient::new(self.channel()).max_decoding_message_size(DECODE_LIMIT_BYTES)
    }

    /// The same for the `Cluster` service.
    pub fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel())
    }

    fn channel(&self) -> Channel {
        Channel(self.0.connection.clone())
    }

    /// Waits for queued sends and acks, for at most the timeout, then ends this client and its
    /// clones, subscriptions and readers. Failures are logged; flush first to have them returned.
    pub async fn close(&self) {
        tokio::join!(self.0.sender.close(), self.0.subscriptions.close());
        self.0.connection.close();
    }
}
