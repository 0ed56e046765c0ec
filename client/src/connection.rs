//! The way to the broker that is in use, and how calls are retried.

use std::{sync::Arc, time::Duration};

use apogee_proto::wire;
use futures_util::Stream;
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet, time};
use tonic::{Response, Status, transport};

use crate::{
    Error, Result,
    guide::Guide,
    proto::{self, broker_client::BrokerClient},
    search::{Addresses, Found, dial},
    security::Wire,
};

pub(crate) type Broker = BrokerClient<Wire>;

/// The broker bounds its own answers, by settings that can change while a client lives.
pub(crate) const DECODE_LIMIT_BYTES: usize = usize::MAX;

/// With where it leads.
type OwnSocket = (Arc<Found>, transport::Channel);

#[derive(Debug)]
pub(crate) struct Connection {
    guide: Arc<Guide>,
    _guiding: Arc<JoinSet<()>>,
    /// For a separate connection.
    own: Option<Mutex<Option<OwnSocket>>>,
    closed: watch::Sender<bool>,
    /// Names this client to operators.
    pub name: String,
    /// How long a call keeps trying.
    pub timeout: Duration,
}

/// The broker that was in use when an attempt began.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    found: Arc<Found>,
    pub wire: Wire,
}

impl Route {
    pub fn broker(&self) -> Broker {
        BrokerClient::new(self.wire.clone()).max_decoding_message_size(DECODE_LIMIT_BYTES)
    }

    /// Opens one of the streams that carry batches.
    pub async fn open<T: prost::Message + 'static, U>(
        &self,
        path: &'static str,
        requests: impl Stream<Item = T> + Send + 'static,
    ) -> Result<wire::Incoming<U>> {
        Ok(wire::call(self.wire.clone(), path, requests).await?)
    }

    pub fn description(&self) -> &proto::DescribeResponse {
        &self.found.description
    }
}

impl Connection {
    pub async fn open(addresses: Addresses, name: String, timeout: Duration) -> Result<Self> {
        let guide = Arc::new(Guide::connect(addresses, timeout).await?);
        let closed = watch::Sender::new(false);
        let (guiding, mut closing) = (guide.clone().run(), closed.subscribe());
        let guiding = async move {
            tokio::select! {
                () = guiding => {}
                _ = closing.wait_for(|closed| *closed) => {}
            }
        };
        let _guiding = Arc::new(JoinSet::from_iter([guiding]));
        Ok(Self { guide, _guiding, own: None, closed, name, timeout })
    }

    /// The same broker over a socket of its own. Answers that the application leaves unread fill
    /// that socket's window, and so hold up nothing else.
    pub fn separate(&self) -> Arc<Self> {
        Arc::new(Self {
            guide: self.guide.clone(),
            _guiding: self._guiding.clone(),
            own: Some(Mutex::default()),
            closed: self.closed.clone(),
            name: self.name.clone(),
            timeout: self.timeout,
        })
    }

    /// Waits until there is a broker to use.
    pub async fn route(&self) -> Route {
        self.route_to(self.guide.found().await)
    }

    /// The broker that answered last, even if it has failed since.
    pub fn latest_route(&self) -> Route {
        self.route_to(self.guide.latest())
    }

    fn route_to(&self, found: Arc<Found>) -> Route {
        let Some(own) = &self.own else {
            return Route { wire: self.guide.addresses.wire(&found.place.socket), found };
        };
        let mut own = own.lock();
        own.take_if(|(to, _)| !Arc::ptr_eq(to, &found));
        let (_, socket) = own.get_or_insert_with(|| (found.clone(), dial(&found.place.endpoint)));
        Route { wire: self.guide.addresses.wire(socket), found }
    }

    pub fn in_set(&self) -> bool {
        self.guide.in_set()
    }

    /// Does `work` on `route`, for as long as that is the way to the leader. If the route fails,
    /// the next one comes from a search.
    pub async fn on<T>(&self, route: &Route, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = tokio::select! {
            biased;
            result = work => result,
            () = self.replaced(route) => {
                Err(Error::OutcomeUnknown("another node took the lead meanwhile".into()))
            }
        };
        result.inspect_err(|error| self.lose(route, error))
    }

    /// Resolves once another node leads.
    pub async fn replaced(&self, route: &Route) {
        self.guide.replaced(&route.found).await;
    }

    pub fn lose(&self, route: &Route, error: &Error) {
        if error.is_transient() {
            self.guide.lose(&route.found, error);
        }
    }

    /// Why time ran out: what the search says, if there is one, or else the last `failure`.
    pub fn explain(&self, failure: Option<Error>) -> Error {
        self.guide.trouble().or(failure).unwrap_or_else(Error::no_answer)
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
        let (mut failure, mut in_doubt) = (None, false);
        let attempts = async {
            let mut backoff = Backoff::default();
            loop {
                let route = self.route().await;
                let was_in_doubt = std::mem::replace(&mut in_doubt, true);
                failure = None;
                match self.on(&route, attempt(route.clone())).await {
                    Err(error) if error.is_transient() => {
                        in_doubt = was_in_doubt || error.is_outcome_unknown();
                        failure = Some(error);
                    }
                    answer => return answer,
                }
                backoff.wait().await;
            }
        };
        let answer = tokio::select! {
            () = self.closed() => return Err(Error::OutcomeUnknown("the client was closed".into())),
            answer = time::timeout(self.timeout.saturating_add(wait), attempts) => answer,
        };
        let error = if in_doubt { Error::OutcomeUnknown } else { Error::NotSent };
        answer.unwrap_or_else(|_| Err(error(self.explain(failure).cause())))
    }

    /// Makes a call that changes nothing, so that its outcome is never in doubt.
    pub async fn ask<T, F>(&self, wait: Duration, call: impl Fn(Broker) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = |route: Route| {
            let answer = call(route.broker());
            async { Ok(answer.await?.into_inner()) }
        };
        self.retry(wait, attempt).await.map_err(|error| self.unreachable(error))
    }

    /// Restates a missing answer as a missing broker, or a missing leader.
    pub fn unreachable(&self, error: Error) -> Error {
        match error.is_transient() {
            false => error,
            true if self.is_closed() => Error::Closed,
            true => self.guide.addresses.unreachable(self.explain(Some(error))),
        }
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

/// Pauses that double from 10 ms to a second, with jitter. They part the attempts at a broker that
/// answers and yet fails them. Waiting for one that does not answer is no attempt.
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
