//! The way to the broker: its addresses, the one in use, and how calls are retried.
//!
//! A channel redials by itself, so recovering from a failure is only moving to the next address
//! and waiting a little.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{sync::watch, time};
use tonic::{
    Response, Status,
    transport::{self, Endpoint},
};

use crate::{
    Error, Result, proto,
    proto::broker_client::BrokerClient,
    security::{Channel, Credentials, Security},
};

pub(crate) type Broker = BrokerClient<Channel>;

/// The broker bounds its own answers, by settings that can change while a client lives.
pub(crate) const DECODE_LIMIT_BYTES: usize = usize::MAX;

const STREAM_WINDOW_BYTES: u32 = 8 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 256 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Connection {
    endpoints: Vec<Endpoint>,
    channels: Vec<transport::Channel>,
    credentials: Credentials,
    current: AtomicUsize,
    closed: watch::Sender<bool>,
    /// Names this client to operators.
    pub name: String,
    /// How long a call keeps trying.
    pub timeout: Duration,
}

/// One address, as it was when an attempt began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route(usize);

impl Connection {
    pub fn new(
        addresses: &str,
        name: String,
        timeout: Duration,
        security: Security,
    ) -> Result<Self> {
        let endpoints = addresses
            .split(',')
            .map(|own| security.endpoint(own).map(tuned))
            .collect::<Result<Vec<_>>>()?;
        Ok(Self {
            channels: endpoints.iter().map(Endpoint::connect_lazy).collect(),
            endpoints,
            credentials: security.credentials,
            current: AtomicUsize::new(0),
            closed: watch::Sender::new(false),
            name,
            timeout,
        })
    }

    /// The same broker over a socket of its own. Answers that the application leaves unread fill
    /// that socket's window, and so hold up nothing else.
    pub fn separate(&self) -> Arc<Self> {
        Arc::new(Self {
            endpoints: self.endpoints.clone(),
            channels: self.endpoints.iter().map(Endpoint::connect_lazy).collect(),
            current: AtomicUsize::new(self.route().0),
            credentials: self.credentials.clone(),
            closed: self.closed.clone(),
            name: self.name.clone(),
            timeout: self.timeout,
        })
    }

    /// Tries each address once.
    pub async fn find_broker(&self) -> Result<proto::DescribeResponse> {
        let mut failure = Error::no_answer();
        for _ in &self.endpoints {
            let route = self.route();
            match time::timeout(self.timeout.min(DIAL_TIMEOUT), self.describe(route)).await {
                Ok(Ok(description)) => return Ok(description),
                Ok(Err(error)) => failure = error,
                Err(_) => failure = Error::no_answer(),
            }
            self.move_on(route);
        }
        Err(self.unreachable(failure))
    }

    pub async fn describe(&self, route: Route) -> Result<proto::DescribeResponse> {
        Ok(self.broker(route).describe(proto::DescribeRequest {}).await?.into_inner())
    }

    pub fn route(&self) -> Route {
        Route(self.current.load(Ordering::Relaxed))
    }

    /// Leaves a route that failed. Many calls fail together, and move the client one step in all.
    pub fn move_on(&self, Route(failed): Route) {
        let next = (failed + 1) % self.channels.len();
        _ = self.current.compare_exchange(failed, next, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub fn channel(&self, Route(index): Route) -> Channel {
        Channel::new(self.channels[index].clone(), self.credentials.clone())
    }

    pub fn broker(&self, route: Route) -> Broker {
        BrokerClient::new(self.channel(route)).max_decoding_message_size(DECODE_LIMIT_BYTES)
    }

    /// Repeats `attempt` until it is answered or the timeout passes. `wait` is how long the broker
    /// was asked to hold the call.
    pub async fn retry<T, F>(&self, wait: Duration, attempt: impl Fn(Route) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if self.is_closed() {
            return Err(Error::Closed);
        }
        let mut failure = Error::no_answer();
        let attempts = async {
            let mut backoff = Backoff::default();
            loop {
                let route = self.route();
                match attempt(route).await {
                    Err(error) if error.is_transient() => failure = error,
                    answer => return answer,
                }
                self.move_on(route);
                backoff.wait().await;
            }
        };
        let answer = tokio::select! {
            () = self.closed() => return Err(Error::OutcomeUnknown("the client was closed".into())),
            answer = time::timeout(self.timeout.saturating_add(wait), attempts) => answer,
        };
        answer.unwrap_or(Err(failure))
    }

    /// Makes a call that changes nothing, so that its outcome is never in doubt.
    pub async fn ask<T, F>(&self, wait: Duration, call: impl Fn(Broker) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = |route| {
            let answer = call(self.broker(route));
            async { Ok(answer.await?.into_inner()) }
        };
        self.retry(wait, attempt).await.map_err(|error| self.unreachable(error))
    }

    /// Restates a missing answer as a missing broker.
    pub fn unreachable(&self, error: Error) -> Error {
        if !error.is_transient() {
            return error;
        }
        if self.is_closed() {
            return Error::Closed;
        }
        let addresses = self.endpoints.iter().filter_map(|endpoint| endpoint.uri().authority());
        let addresses: Vec<_> = addresses.map(|address| address.as_str()).collect();
        let (addresses, cause) = (addresses.join(","), error.cause());
        // Only the text of rustls's error survives the transport.
        if cause.contains("peer certificate") {
            return Error::Tls(format!(
                "the broker at {addresses} is not trusted ({cause}); give the CA that signed its \
                 certificate, and connect by a name that the certificate holds"
            ));
        }
        Error::Unreachable { addresses, cause }
    }

    pub fn close(&self) {
        self.closed.send_replace(true);
    }

    pub fn is_closed(&self) -> bool {
        *self.closed.borrow()
    }

    pub async fn closed(&self) {
        _ = self.closed.subscribe().wait_for(|closed| *closed).await;
    }
}

fn tuned(endpoint: Endpoint) -> Endpoint {
    endpoint
        .tcp_nodelay(true)
        .connect_timeout(DIAL_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
}

/// Pauses that double from 10 ms to a second, with jitter so that clients do not return as one.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    pub async fn wait(&mut self) {
        let ceiling_ms = (10u64 << self.failures.min(7)).min(1000);
        self.failures = self.failures.saturating_add(1);
        time::sleep(Duration::from_millis(fastrand::u64(ceiling_ms / 2..=ceiling_ms))).await;
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}
