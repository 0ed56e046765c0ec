//! One search for a broker that takes requests.
//!
//! Lone brokers are asked one at a time, in the order given. The nodes of a set are all asked at
//! once: only the leader can say yes, and a silent node then holds up nothing. A named leader is
//! just one more address to ask, so nodes that name each other cause no loop.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use futures_util::{StreamExt as _, future::BoxFuture, stream::FuturesUnordered};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use tokio::{
    net::TcpStream,
    time::{self, Instant},
};
use tonic::transport::{self, Endpoint};
use tower::ServiceExt as _;

use crate::{
    Error, ErrorCode, Result,
    proto::{self, broker_client::BrokerClient, cluster_client::ClusterClient},
    security::{Security, Wire},
};

const STREAM_WINDOW_BYTES: u32 = 8 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 256 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// For a connection and its first answer. It outlasts a node's wait for an election.
pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// An address is asked again after an eighth of the search so far, within these bounds.
const PAUSE_MIN: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_millis(250);
/// Four times the nodes of the largest set.
const ADDRESSES_MAX: usize = 60;

/// An address, with a socket that redials by itself.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub endpoint: Endpoint,
    pub socket: transport::Channel,
}

impl Place {
    fn new(endpoint: Endpoint) -> Self {
        let endpoint = endpoint
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        Self { socket: dial(&endpoint), endpoint }
    }
}

/// A socket that connects when it is first used, and again after it breaks.
pub(crate) fn dial(endpoint: &Endpoint) -> transport::Channel {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_connect_timeout(Some(DIAL_TIMEOUT));
    endpoint.connect_with_connector_lazy(connector.map_response(|io: TokioIo<TcpStream>| {
        // A socket that has broken already says so when it is used.
        let _ = apogee_proto::socket::tune(io.inner().into());
        io
    }))
}

fn address(endpoint: &Endpoint) -> &str {
    endpoint.uri().authority().map_or("", |authority| authority.as_str())
}

/// A broker that has answered, as it described itself then.
#[derive(Debug)]
pub(crate) struct Found {
    pub place: Place,
    pub description: proto::DescribeResponse,
}

/// The addresses that the application gave, and how to reach those and any others.
#[derive(Debug)]
pub(crate) struct Addresses {
    given: Vec<Endpoint>,
    pub security: Security,
}

impl Addresses {
    pub fn new(list: &str, security: Security) -> Result<Self> {
        let given = list.split(',').map(|own| security.endpoint(own)).collect::<Result<_>>()?;
        Ok(Self { given, security })
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.given.iter().cloned().map(Place::new)
    }

    pub fn wire(&self, socket: &transport::Channel) -> Wire {
        Wire::new(socket.clone(), self.security.credentials.clone())
    }

    /// Reads an address that a broker named. A port takes TLS and plaintext alike, so the scheme
    /// that the nodes use among themselves says nothing: a client that has any TLS keeps to it.
    fn learned(&self, address: &str) -> Result<Endpoint> {
        let (scheme, bare) = address.split_once("://").unwrap_or(("http", address));
        let with_tls = || self.security.endpoint(&format!("https://{bare}"));
        if self.given.iter().any(|given| given.uri().scheme_str() == Some("https")) {
            return with_tls();
        }
        match self.security.endpoint(&format!("http://{bare}")) {
            Err(Error::Tls(_)) if scheme == "https" => with_tls(),
            plain => plain,
        }
    }

    pub async fn describe(&self, place: &Place) -> Result<proto::DescribeResponse> {
        let mut broker = BrokerClient::new(self.wire(&place.socket));
        Ok(broker.describe(proto::DescribeRequest {}).await?.into_inner())
    }

    pub async fn cluster(&self, place: &Place) -> Result<proto::ClusterStatus> {
        let mut cluster = ClusterClient::new(self.wire(&place.socket));
        Ok(cluster.get_cluster(proto::GetClusterRequest {}).await?.into_inner())
    }

    /// Restates a missing answer as a missing broker.
    pub fn unreachable(&self, error: Error) -> Error {
        if !error.is_transient() || error.code().is_some() {
            return error;
        }
        let addresses = self.given.iter().map(address).collect::<Vec<_>>().join(",");
        let cause = error.cause();
        // Only the text of rustls's error survives the transport.
        if cause.contains("peer certificate") {
            let remedy = match cause.contains("CaUsedAsEndEntity") {
                true => "its certificate is marked as a CA's, so make it one with CA:FALSE",
                false => {
                    "give the CA that signed its certificate, and connect by a name that the \
                 certificate holds"
                }
            };
            let cause = format!("the broker at {addresses} is not trusted ({cause}); {remedy}");
            return Error::Tls(cause);
        }
        Error::Unreachable { addresses, cause }
    }
}

/// A place, and when it was last asked.
type Candidate = (Place, Option<Instant>);
/// With the addresses of more nodes to ask.
type Answer = (Result<proto::DescribeResponse>, Vec<String>);

pub(crate) struct Search<'a> {
    addresses: &'a Addresses,
    /// The broker that was in use, unless the client is only connecting.
    before: Option<&'a Found>,
    pub in_set: bool,
    began: Instant,
    patience: Duration,
    waiting: VecDeque<Candidate>,
    asked: FuturesUnordered<BoxFuture<'a, (Candidate, Answer)>>,
    /// Every address in the search, with its last failure.
    failures: BTreeMap<String, Option<Error>>,
    /// The leader, by the last refusal that named one.
    named: Option<String>,
    is_hopeless: bool,
}

impl<'a> Search<'a> {
    pub fn new(addresses: &'a Addresses, before: Option<&'a Found>, patience: Duration) -> Self {
        let mut search = Self {
            addresses,
            before,
            in_set: false,
            began: Instant::now(),
            patience: patience.min(DIAL_TIMEOUT),
            waiting: VecDeque::new(),
            asked: FuturesUnordered::new(),
            failures: BTreeMap::new(),
            named: None,
            is_hopeless: false,
        };
        let places = before.map(|found| found.place.clone()).into_iter().chain(addresses.places());
        places.for_each(|place| search.add(place));
        search
    }

    fn add(&mut self, place: Place) {
        let address = address(&place.endpoint);
        if !self.failures.contains_key(address) {
            self.failures.insert(address.into(), None);
            self.waiting.push_back((place, None));
        }
    }

    /// Takes in an address that a broker named.
    pub fn learn(&mut self, named: &str) -> Result<()> {
        if !self.failures.contains_key(bare(named)) && self.failures.len() < ADDRESSES_MAX {
            self.add(Place::new(self.addresses.learned(named)?));
        }
        Ok(())
    }

    /// Whether a client that is only connecting should give up.
    pub fn is_hopeless(&self) -> bool {
        self.is_hopeless
    }

    /// Waits for one answer. A failure is the best account so far of why there is no broker.
    pub async fn step(&mut self) -> Result<Found> {
        while (self.in_set || self.asked.is_empty())
            && let Some(candidate) = self.waiting.pop_front()
        {
            self.ask(candidate);
        }
        let ((place, at), (answer, nodes)) =
            self.asked.next().await.expect("no address is dropped");
        nodes.iter().for_each(|node| _ = self.learn(node));
        let own = address(&place.endpoint).to_owned();
        let is_given = self.addresses.given.iter().any(|given| address(given) == own);
        let mut error = match answer {
            Ok(description) if is_given || !description.nodes.is_empty() => {
                return Ok(Found { place, description });
            }
            Ok(_) => Error::NotSent(format!("{own} has left its set, and is a lone broker")),
            Err(error) => error,
        };
        // A follower may not know a user yet, so only the leader's word against one is final.
        let mut is_final = !self.in_set || self.named.as_ref() == Some(&own);
        is_final &= error.code().is_some() && !error.is_transient();
        if let Some(before) = self.before.filter(|_| is_final) {
            // The calls that wait are to hear it themselves.
            return Ok(Found { place, description: before.description.clone() });
        }
        self.in_set |= error.code() == Some(ErrorCode::NotLeader);
        if let Some(leader) = leader(&error).map(str::to_owned) {
            self.named = Some(bare(&leader).into());
            if let Err(unfit) = self.learn(&leader) {
                (error, is_final) = (unfit, true);
            }
        }
        self.waiting.push_back((place, at));
        self.failures.insert(own, Some(error.clone()));
        if !self.in_set {
            self.is_hopeless = self.failures.values().all(Option::is_some);
            return Err(error);
        }
        self.is_hopeless = is_final;
        Err(if is_final { error } else { self.account().unwrap_or(error) })
    }

    fn ask(&mut self, (mut place, last): Candidate) {
        let (addresses, patience) = (self.addresses, self.patience);
        let knows_no_others = self.before.is_none() && last.is_none();
        // The jitter keeps clients from returning as one.
        let pause = (self.began.elapsed() / 8).clamp(PAUSE_MIN, PAUSE_MAX);
        let pause = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.asked.push(Box::pin(async move {
            if let Some(last) = last {
                time::sleep_until(last + pause).await;
            }
            let at = Instant::now();
            let answer = time::timeout(patience, addresses.describe(&place)).await;
            if answer.is_err() {
                // A socket that a partition has silenced can stay silent long after it heals.
                place.socket = dial(&place.endpoint);
            }
            let answer = answer.unwrap_or_else(|_| Err(Error::no_answer()));
            // A node that is cut off, or whose disk is full, knows no leader although there is one.
            let mut nodes = Vec::new();
            if knows_no_others
                && let Err(error) = &answer
                && error.code() == Some(ErrorCode::NotLeader)
                && leader(error).is_none()
                && let Ok(Ok(status)) = time::timeout(patience, addresses.cluster(&place)).await
            {
                nodes.extend(status.nodes.into_iter().map(|node| node.address));
            }
            ((place, Some(at)), (answer, nodes))
        }));
    }

    /// What the nodes say matters more than that one of them is down.
    fn account(&self) -> Option<Error> {
        let failures = self.failures.values().flatten();
        let refusals = failures.filter(|error| error.code() == Some(ErrorCode::NotLeader));
        let refusal = refusals.max_by_key(|refusal| leader(refusal).is_some())?;
        let Some(leader) = leader(refusal).map(bare) else { return Some(refusal.clone()) };
        let failure = self.failures.get(leader).cloned().flatten().unwrap_or_else(Error::no_answer);
        Some(match failure.code() {
            Some(_) => failure,
            None => Error::NotSent(format!("the leader is at {leader}: {}", failure.cause())),
        })
    }
}

fn leader(error: &Error) -> Option<&str> {
    let Error::Refused(refusal) = error else { return None };
    Some(refusal.leader.as_str()).filter(|leader| !leader.is_empty())
}

fn bare(address: &str) -> &str {
    address.split_once("://").map_or(address, |(_, bare)| bare)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::security::Credentials;

    #[test]
    fn a_secret_follows_a_named_leader_only_where_it_could_have_gone_at_first() {
        let credentials = Credentials::new("ada", "open sesame");
        let security = Security { credentials, ..Security::default() };
        let addresses = Addresses::new("localhost:1", security).unwrap();
        assert!(matches!(addresses.learned("192.0.2.1:1"), Err(Error::Tls(_))));
        let local = addresses.learned("https://127.0.0.2:1").unwrap();
        assert_eq!(local.uri().scheme_str(), Some("http"));
    }
}
