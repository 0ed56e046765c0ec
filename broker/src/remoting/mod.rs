//! The front end for RocketMQ's classic clients. One port is both name server and broker.
//!
//! It only translates. Every rule is the engine's, and every wait is the node's.

mod codes;
mod connection;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod groups;
mod lookup;
mod members;
mod message;
mod offsets;
mod pull;
mod record;
mod relay;
mod reply;
mod routes;
mod runtime;
mod send;
mod session;
mod shapes;
mod signature;
#[cfg(test)]
mod tests;
mod topics;
mod transactions;

use std::{net::IpAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::JoinSet, time::MissedTickBehavior};

pub(crate) use self::codes::property;
use self::{
    codes::{outcome, request},
    frame::Command,
    reply::{Answer, Refusal},
    runtime::Traffic,
    session::{Directory, Session},
};
use crate::{
    engine::pulling::roster::Link,
    node::{Gate, Gates},
    transport::Listener,
};

/// The names under which tools know this broker.
const CLUSTER: &str = "DefaultCluster";
pub(crate) const BROKER: &str = "apogee";
const REGION: &str = "DefaultRegion";

const CONNECTIONS_MAX: usize = 50_000;
/// How long an offset that nobody waits for stays unlogged.
const TICK: Duration = Duration::from_millis(500);

/// The address that clients are told to use, where it is not the one that they connected to.
#[derive(Clone, Debug)]
pub struct Advertised {
    /// A name or an IP address, as it is written before a port.
    pub host: String,
    /// What `host` stands for, if that is known. Message ids have room only for this.
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

impl Advertised {
    /// What clients are told of a port that listens on `local`.
    pub fn address(&self, local: std::net::SocketAddr) -> String {
        format!("{}:{}", self.host, self.port.unwrap_or(local.port()))
    }
}

/// What all connections share.
#[derive(Debug)]
struct Front {
    gate: Gate,
    advertised: Option<Advertised>,
    directory: Mutex<Directory>,
    traffic: Traffic,
    strangers: Arc<Semaphore>,
}

/// Serves until the broker stops and the requests under way are answered. A connection ends with
/// the node that accepted it.
pub async fn serve(gates: Gates, mut listener: Listener, advertised: Option<Advertised>) {
    let (mut next, mut ending) = (Some(gates.now()), JoinSet::new());
    while let Some(gate) = next {
        ending.spawn(accept(gate.clone(), &mut listener, advertised.clone()).await.join_all());
        while ending.try_join_next().is_some() {}
        next = gates.after(gate).await;
    }
    drop(listener);
    ending.join_all().await;
}

/// Accepts connections until the node stops, and returns those that are still open.
async fn accept(
    gate: Gate,
    listener: &mut Listener,
    advertised: Option<Advertised>,
) -> JoinSet<()> {
    gate.bound_loads(listener.budget().loads());
    let front = Arc::new(Front {
        gate,
        advertised,
        directory: Mutex::default(),
        traffic: Traffic::default(),
        strangers: Semaphore::new(connection::STRANGERS_BYTES_MAX).into(),
    });
    let (mut connections, mut last_link) = (JoinSet::new(), 0);
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            stream = listener.accept(), if connections.len() < CONNECTIONS_MAX => {
                last_link += 1;
                connections.spawn(connection::serve(front.clone(), Link(last_link), stream));
            }
            Some(_) = connections.join_next() => {}
            now = ticks.tick(), if !connections.is_empty() => {
                front.gate.tend_pulling();
                front.traffic.sample(now.into_std());
                front.deliver_notices();
            }
            _ = front.gate.stopping() => return connections,
        }
    }
}

/// Answers any request but a send or a pull. What a handler does before it first waits happens in
/// the order in which requests arrived.
async fn answer(session: &Arc<Session>, command: &Command<'_>) -> Answer {
    match command.code {
        request::ROUTE => routes::route(session, command),
        request::CLUSTER => routes::cluster(session),
        request::PUT_VALUE | request::GET_VALUE | request::DELETE_VALUE => {
            routes::value(session, command)
        }
        request::RUNTIME => runtime::show(session),

        request::HEARTBEAT => members::heartbeat(session, command).await,
        request::UNREGISTER => members::unregister(session, command).await,
        request::MEMBERS => members::list(session, command),
        request::CHECK_FILTER => members::check_filter(command),
        request::LOCK => members::lock(session, command).await,
        request::UNLOCK => members::unlock(session, command).await,

        request::READ_OFFSET => offsets::read(session, command).await,
        request::COMMIT_OFFSET => offsets::commit(session, command).await,
        request::MIN_OFFSET | request::MAX_OFFSET => offsets::bound(session, command).await,
        request::OFFSET_BY_TIME => offsets::by_time(session, command).await,
        request::EARLIEST_TIME => offsets::earliest_time(session, command).await,

        request::SEND_BACK => send::back(session, command).await,
        request::END_TRANSACTION => transactions::end(session, command).await,
        request::SEND_REPLY | request::SEND_REPLY_SHORT => relay::reply(session, command),
        request::RUNNING_INFO => relay::running_info(session, command).await,
        request::FIND_BY_KEY => lookup::by_key(session, command).await,
        request::VIEW_BY_NUMBER => lookup::by_number(session, command).await,

        request::TOPICS => topics::list(session).await,
        request::PUT_TOPIC => topics::put(session, command).await,
        request::DELETE_TOPIC | request::DELETE_ROUTE => topics::delete(session, command).await,
        request::TOPIC_SETTINGS => topics::settings(session, command).await,
        request::TOPIC_STATS => topics::stats(session, command).await,
        request::GROUPS_OF_TOPIC => topics::groups(session, command).await,

        request::GROUPS => groups::list(session).await,
        request::GROUP_SETTINGS => groups::settings(session, command).await,
        request::PUT_GROUP => groups::put(session, command).await,
        request::DELETE_GROUP => groups::delete(session, command).await,
        request::PROGRESS => groups::progress(session, command).await,
        request::CONNECTIONS => groups::connections(session, command),
        request::RESET => groups::reset(session, command).await,

        code => Err(Refusal::new(
            outcome::UNSUPPORTED,
            format!("Apogee does not support the request code {code}"),
        )),
    }
}
