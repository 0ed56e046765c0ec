//! What is remembered of each client between its calls.
//!
//! No call depends on it: after a restart, several SDKs go on calling for minutes without a
//! Telemetry stream, and one never opens another.

use std::{
    collections::BTreeMap,
    hash::Hash,
    sync::{Arc, OnceLock},
    time::Duration,
};

use apogee_proto::rocketmq::{HeartbeatRequest, NotifyClientTerminationRequest, Resource};
use apogee_storage::TopicId;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    call::Call,
    pacing::Pacing,
    status::{self, Answer},
    wire::Reply,
};
use crate::{
    engine::{Error, Result},
    node::Attendee,
};

const CLIENTS_MAX: usize = 100_000;
/// Of all pairs of a producer and a topic.
const LISTENERS_MAX: usize = 1_000_000;
const STREAMS_PER_CLIENT_MAX: usize = 16;
/// A client with no stream is forgotten after this long without a call.
const SILENCE_MAX: Duration = Duration::from_mins(2);
const SWEEP_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientKey(pub u128);

impl ClientKey {
    pub fn of(identity: impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        identity.hash(&mut hasher);
        Self(hasher.digest128())
    }
}

#[derive(Debug)]
pub struct Client {
    user: String,
    pub attendee: Attendee,
    pub pacing: Pacing,
    /// Whether it handles each batch in order. SDKs keep what their first settings said.
    pub fifo: OnceLock<bool>,
    /// Signalled by its route queries.
    pub routed: Notify,
    heard_at: Mutex<Instant>,
    /// Its Telemetry streams, oldest first.
    streams: Mutex<Vec<mpsc::Sender<Bytes>>>,
}

#[derive(Debug, Default)]
pub struct Clients(Mutex<Registry>);

#[derive(Debug, Default)]
struct Registry {
    clients: foldhash::HashMap<ClientKey, Arc<Client>>,
    /// The producers of each topic: how each names it, and whether it has sent it a transaction.
    listeners: BTreeMap<(TopicId, ClientKey), (Arc<Resource>, bool)>,
}

/// A producer that can be asked about a transaction now.
#[derive(Debug)]
pub struct Listener {
    pub key: ClientKey,
    pub topic: Arc<Resource>,
    pub transactional: bool,
    pub stream: mpsc::Sender<Bytes>,
}

impl Client {
    pub fn silence(&self) -> Duration {
        self.heard_at.lock().elapsed()
    }

    pub fn attach(&self, stream: mpsc::Sender<Bytes>) -> Result<()> {
        let mut streams = self.streams.lock();
        if streams.len() >= STREAMS_PER_CLIENT_MAX {
            return Err(Error::LimitReached {
                what: "Telemetry streams of this client",
                limit: STREAMS_PER_CLIENT_MAX,
                remedy: "close some, or give each client an id of its own",
            });
        }
        streams.push(stream);
        Ok(())
    }

    /// Returns whether it was the last one.
    pub fn detach(&self, stream: &mpsc::Sender<Bytes>) -> bool {
        let mut streams = self.streams.lock();
        streams.retain(|own| !own.same_channel(stream));
        streams.is_empty()
    }
}

impl Clients {
    pub fn hear(&self, key: ClientKey, user: &str) -> Result<Arc<Client>> {
        let (clients, now) = (&mut self.0.lock().clients, Instant::now());
        if clients.len() >= CLIENTS_MAX && !clients.contains_key(&key) {
            return Err(Error::LimitReached {
                what: "RocketMQ clients",
                limit: CLIENTS_MAX,
                remedy: "share producers and consumers within each program",
            });
        }
        let client = clients.entry(key).or_insert_with(|| {
            let (attendee, fifo, routed, streams) = Default::default();
            Arc::new(Client {
                pacing: Pacing::default(),
                user: user.into(),
                attendee,
                fifo,
                routed,
                heard_at: now.into(),
                streams,
            })
        });
        *client.heard_at.lock() = now;
        Ok(client.clone())
    }

    /// Notes that a client produces to `topic`.
    pub fn listen(&self, key: ClientKey, topic: TopicId, name: &Resource, transactional: bool) {
        let listeners = &mut self.0.lock().listeners;
        if listeners.len() < LISTENERS_MAX {
            let new = || (Arc::new(name.clone()), false);
            listeners.entry((topic, key)).or_insert_with(new).1 |= transactional;
        }
    }

    /// Looks at the producers of `topic` that are `user`'s and whose streams have room.
    pub fn listeners<T>(
        &self,
        topic: TopicId,
        user: &str,
        look: impl FnOnce(&mut dyn Iterator<Item = Listener>) -> T,
    ) -> T {
        let Registry { clients, listeners } = &*self.0.lock();
        let producers = listeners.range((topic, ClientKey(0))..=(topic, ClientKey(u128::MAX)));
        look(&mut producers.filter_map(|(&(_, key), (topic, transactional))| {
            let streams = clients.get(&key).filter(|own| own.user == user)?.streams.lock();
            let stream = streams.iter().find(|own| !own.is_closed() && own.capacity() > 0)?.clone();
            Some(Listener { key, topic: topic.clone(), transactional: *transactional, stream })
        }))
    }

    pub async fn forget_the_silent(&self) {
        loop {
            tokio::time::sleep(SWEEP_PAUSE).await;
            let Registry { clients, listeners } = &mut *self.0.lock();
            // An open stream or poll holds a reference.
            clients.retain(|_, own| Arc::strong_count(own) > 1 || own.silence() < SILENCE_MAX);
            listeners.retain(|(_, key), _| clients.contains_key(key));
        }
    }
}

pub(super) fn heartbeat(call: &Call, _: HeartbeatRequest) -> Answer<Reply> {
    call.caller.hear(&call.client()?.attendee);
    Ok(Reply::status(status::ok()))
}

pub(super) fn terminate(call: &Call, request: NotifyClientTerminationRequest) -> Answer<Reply> {
    // A producer names no group.
    let group = call.group(request.group.as_ref()).unwrap_or_default();
    let client = call.front.clients.0.lock().clients.remove(&call.client_key());
    if let Some(client) = client {
        call.caller.dismiss(&client.attendee, &call.client_id(), &group);
    }
    Ok(Reply::status(status::ok()))
}
