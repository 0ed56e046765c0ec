//! The native front end: `apogee.v1` over gRPC, with reflection and the standard health check.
//!
//! It only translates. Every rule is the engine's, and every wait is the node's.

mod admin;
mod backup;
mod broker;
mod cluster;
mod gathering;
mod receipt;
mod streams;
mod users;

use std::{convert::Infallible, sync::Arc, time::Duration};

use apogee_proto::v1::{
    self, admin_server::AdminServer, broker_server::BrokerServer, cluster_server::ClusterServer,
    users_server::UsersServer,
};
use apogee_proto::wire::{self, Incoming};
use axum::Router;
use futures_util::{FutureExt, TryStreamExt};
use tokio::sync::Semaphore;
use tonic::{
    Code, Request, Response, Status,
    body::Body,
    codegen::http,
    service::{InterceptorLayer, Routes, interceptor::InterceptedService},
    transport::Server,
};

use self::streams::Outgoing;
use crate::{
    engine::{self, access::Credentials},
    node::{Caller, Gate, Gates},
    transport::{Ends, Listener, switch},
};

/// A stream of sends can fill only its own window, so acks on the same connection still flow.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const UNARY_BYTES_MAX: usize = 512 << 20;
/// Of a request to a service that needs no credentials.
const OPEN_BYTES_MAX: usize = 1 << 10;
const STREAMS_PER_CONNECTION_MAX: u32 = 10_000;
/// A client that answers no ping is gone, and its leases end.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

type Reply<T> = Result<Response<T>, Status>;

#[derive(Debug)]
struct Service {
    /// A unary request is read whole before it can be made to wait, so those that wait need a bound.
    unary_bytes: Semaphore,
}

/// The services of `apogee.v1`. A request must carry its connection's [`Ends`].
pub fn routes(gate: &Gate) -> Routes {
    let request_bytes_max = gate.settings().request_bytes_max();
    let service = Arc::new(Service { unary_bytes: Semaphore::new(UNARY_BYTES_MAX) });
    let broker =
        BrokerServer::from_arc(service.clone()).max_decoding_message_size(request_bytes_max);
    let admin = AdminServer::from_arc(service.clone()).max_decoding_message_size(request_bytes_max);
    let mut router = Routes::new(signed_in(gate, broker))
        .add_service(signed_in(gate, admin))
        .add_service(signed_in(gate, UsersServer::from_arc(service.clone())))
        .add_service(signed_in_anywhere(gate, ClusterServer::from_arc(service)))
        .into_axum_router();
    router = with_stream(router, gate, wire::SEND_STREAM, streams::sends);
    router = with_stream(router, gate, wire::SUBSCRIBE, streams::subscription);
    with_stream(router, gate, wire::READ, streams::reading).into()
}

/// Adds one of the streams that carry batches, which [`wire`] frames in place of tonic.
fn with_stream<T, U, F>(
    router: Router,
    gate: &Gate,
    path: &str,
    open: fn(Request<Incoming<T>>) -> F,
) -> Router
where
    T: 'static,
    U: prost::Message + 'static,
    F: Future<Output = Result<Outgoing<U>, Status>> + Send + 'static,
{
    let limit_bytes = gate.settings().request_bytes_max();
    let service = tower::service_fn(move |request: axum::extract::Request| {
        let request = request.map(|body| Incoming::requests(Body::new(body), limit_bytes));
        open(Request::from_http(request))
            .map(|opened| Ok::<_, Infallible>(opened.map_or_else(Status::into_http, wire::respond)))
    });
    router.route_service(path, signed_in(gate, service))
}

/// Serves until the broker stops and the open calls have ended.
pub async fn serve(gates: Gates, listener: Listener) -> Result<(), tonic::transport::Error> {
    let request_bytes_max = gates.now().settings().request_bytes_max();
    let needs_leader = |request: &http::Request<_>| !request.uri().path().ends_with("/GetCluster");
    let clients = switch(&gates, needs_leader, |gate| {
        routes(gate).add_service(crate::rocketmq::Service::new(gate.clone())).into_axum_router()
    });
    let mut services = Routes::from(clients);
    if let Some(replica) = gates.replica() {
        services = services.add_service(replica.peer_service());
    }
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<BrokerServer<Service>>().await;
    health.set_serving::<AdminServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(apogee_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };

    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(STREAMS_PER_CONNECTION_MAX)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .layer(InterceptorLayer::new(refuse_pages))
        .layer(tower::util::MapResponseLayer::new(move |response: http::Response<Body>| {
            match Status::from_header_map(response.headers()) {
                Some(status) => explain(status, request_bytes_max).into_http(),
                None => response,
            }
        }))
        .add_routes(services)
        .add_service(health_service.max_decoding_message_size(OPEN_BYTES_MAX))
        .add_service(
            reflection()
                .build_v1()
                .expect("the descriptors are valid")
                .max_decoding_message_size(OPEN_BYTES_MAX),
        )
        .add_service(
            reflection()
                .build_v1alpha()
                .expect("the descriptors are valid")
                .max_decoding_message_size(OPEN_BYTES_MAX),
        )
        .serve_with_incoming_shutdown(
            listener.incoming().map_ok(gathering::Gathering::new),
            gates.stopping(),
        )
        .await
}

/// A browser that has accepted the console's certificate lets any site's page post to this port too,
/// but never with gRPC's content type.
fn refuse_pages(request: Request<()>) -> Result<Request<()>, Status> {
    let kind = request.metadata().get("content-type");
    if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return Ok(request);
    }
    let cause =
        "this port takes only gRPC; send `content-type: application/grpc`, or use the HTTP port";
    Err(engine::Error::InvalidArgument(cause.into()).into())
}

fn signed_in<S>(gate: &Gate, service: S) -> InterceptedService<S, SigningIn> {
    InterceptedService::new(service, SigningIn { gate: gate.clone(), needs_leader: true })
}

/// For a service that a follower answers too.
fn signed_in_anywhere<S>(gate: &Gate, service: S) -> InterceptedService<S, SigningIn> {
    InterceptedService::new(service, SigningIn { gate: gate.clone(), needs_leader: false })
}

/// Signs a call in by its headers, so that nothing of a stranger's request is read.
#[derive(Clone, Debug)]
struct SigningIn {
    gate: Gate,
    needs_leader: bool,
}

impl tonic::service::Interceptor for SigningIn {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        // A follower may not have heard of a user yet.
        if self.needs_leader {
            self.gate.check_leads()?;
        }
        let header = request.metadata().get("authorization");
        let credentials = header.map(|header| Credentials::from_basic(header.as_bytes()));
        let caller = self.gate.sign_in(Ends::of(&request), credentials.as_ref())?;
        request.extensions_mut().insert(caller);
        Ok(request)
    }
}

fn caller<T>(request: &Request<T>) -> Caller {
    request.extensions().get::<Caller>().expect("every service signs its calls in").clone()
}

impl From<engine::Error> for Status {
    fn from(error: engine::Error) -> Self {
        v1::Error::from(error).into()
    }
}

fn reply<T>(result: engine::Result<T>) -> Reply<T> {
    Ok(Response::new(result?))
}

/// Gives a cause and a remedy to the errors of requests that tonic could not read.
fn explain(status: Status, limit_bytes: usize) -> Status {
    match status.code() {
        _ if v1::Error::from_status(&status).is_some() => status,
        Code::OutOfRange => engine::Error::RequestTooLarge { limit_bytes }.into(),
        Code::Internal => engine::Error::InvalidArgument(format!(
            "the request cannot be read ({}); encode it with the .proto files of this broker's version",
            status.message()
        ))
        .into(),
        _ => status,
    }
}
