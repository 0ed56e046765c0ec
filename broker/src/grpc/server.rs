//! The gRPC port: HTTP/2 connections, and the service that each call goes to.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use apogee_proto::v1::{admin_server::AdminServer, broker_server::BrokerServer};
use axum::Router;
use hyper::{Request, Response, body::Incoming, header::CONTENT_TYPE, server::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt as _;

use super::{
    Service, explain,
    metering::{Answer, Call},
    socket::Socket,
};
use crate::{
    engine::Error,
    node::Gates,
    rocketmq,
    transport::{Account, Ends, Listener, Stream, Switch},
};

/// A stream of sends can fill only its own window, so acks on the same connection still flow.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
/// A connection keeps a buffer the size of its largest frame, so only wide ones may use large frames.
const WIDE_FRAME_BYTES: u32 = 1 << 20;
const STREAMS_PER_CONNECTION_MAX: u32 = 10_000;
/// A client that answers no ping is gone, and its leases end.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// Of a request to a service that needs no credentials.
const OPEN_BYTES_MAX: usize = 1 << 10;
/// Requests up to these sizes never wait for memory. So acks flow while sends are held back.
const FREE_SEND_BYTES: usize = 2 << 10;
const FREE_OTHER_BYTES: usize = 16 << 10;

struct Services {
    /// For the node that serves now.
    clients: Arc<Switch<(Router, rocketmq::Service)>>,
    /// Those that need no node: health, reflection, and the calls of other replicas.
    constant: Router,
    request_bytes_max: usize,
}

/// Serves until the broker stops and the open calls have ended.
pub async fn serve(gates: Gates, mut listener: Listener) {
    let loads = listener.budget().loads().clone();
    let services = Arc::new(Services {
        clients: Switch::new(&gates, move |gate| {
            gate.bound_loads(&loads);
            (super::routes(gate).prepare().into_axum_router(), rocketmq::Service::new(gate.clone()))
        }),
        constant: constant_routes(&gates).await,
        request_bytes_max: gates.now().settings().request_bytes_max(),
    });
    let (mut connections, ending) = (JoinSet::new(), CancellationToken::new());
    let mut stopping = pin!(gates.stopping());
    loop {
        tokio::select! {
            biased;
            () = &mut stopping => break,
            Some(_) = connections.join_next() => {}
            stream = listener.accept() => {
                connections.spawn(connect(services.clone(), stream, ending.child_token()));
            }
        }
    }
    drop(listener);
    ending.cancel();
    connections.join_all().await;
}

async fn constant_routes(gates: &Gates) -> Router {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<BrokerServer<Service>>().await;
    health.set_serving::<AdminServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(apogee_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let valid = "the descriptors are valid";
    let (v1, alpha) = (reflection().build_v1(), reflection().build_v1alpha());
    let mut routes = Routes::new(health_service.max_decoding_message_size(OPEN_BYTES_MAX))
        .add_service(v1.expect(valid).max_decoding_message_size(OPEN_BYTES_MAX))
        .add_service(alpha.expect(valid).max_decoding_message_size(OPEN_BYTES_MAX));
    if let Some(replica) = gates.replica() {
        routes = routes.add_service(replica.peer_service());
    }
    routes.prepare().into_axum_router()
}

async fn connect(services: Arc<Services>, stream: Stream, ending: CancellationToken) {
    let (ends, account) = (stream.ends(), stream.account().clone());
    let (own, wide) = (account.clone(), account.widen());
    let service = hyper::service::service_fn(move |request| begin(&services, &own, ends, request));
    let mut connection = pin!(
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(wide.as_ref().map(|_| WIDE_FRAME_BYTES))
            .max_concurrent_streams(STREAMS_PER_CONNECTION_MAX)
            // What is under way of a refused request counts as such errors.
            .max_local_error_reset_streams(None)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .serve_connection(TokioIo::new(Socket::new(stream)), service)
    );
    let ended = tokio::select! {
        biased;
        ended = &mut connection => ended,
        stall = account.cut_off() => {
            return tracing::warn!(peer = %ends.peer, "closed a gRPC connection: {stall}");
        }
        () = ending.cancelled() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(peer = %ends.peer, "a gRPC connection broke: {error}");
    }
}

/// Where a call goes, and what it may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Door {
    Native {
        needs_leader: bool,
    },
    RocketMq,
    Open,
    /// Clients wait for replication, so it must never wait for them.
    Peer,
}

/// A call is counted as soon as its connection has read it, before its own task first runs.
fn begin(
    services: &Arc<Services>,
    account: &Arc<Account>,
    ends: Ends,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Answer<Body>>, Infallible>> + use<> {
    let (service, method) = request.uri().path().rsplit_once('/').unwrap_or_default();
    let door = match service {
        "/apache.rocketmq.v2.MessagingService" => Door::RocketMq,
        "/apogee.v1.Peer" => Door::Peer,
        _ if service.starts_with("/grpc.") => Door::Open,
        _ => Door::Native { needs_leader: method != "GetCluster" },
    };
    let free_bytes = match (door, method) {
        (_, "Send" | "SendStream" | "SendMessage") => FREE_SEND_BYTES,
        (Door::Native { .. }, _) => FREE_OTHER_BYTES,
        // These have bounds of their own, as some are read before their caller is known.
        _ => usize::MAX,
    };
    let large = door != Door::Peer
        && (matches!(method, "Subscribe" | "Read" | "Pull" | "Checks" | "Backup")
            || ["Receive", "Find", "List"].iter().any(|start| method.starts_with(start)));
    request.extensions_mut().insert(ends);
    let call = Call::begin(account);
    let limit_bytes = services.request_bytes_max;
    let request = request.map(|body| Body::new(call.request(body, free_bytes, limit_bytes)));
    let services = services.clone();
    async move {
        let response = match call.is_one_too_many() && door != Door::Peer {
            true => Status::from(Error::Overloaded).into_http(),
            false => services.answer(door, request).await,
        };
        Ok(response.map(|body| call.answer(body, large)))
    }
}

impl Services {
    async fn answer(&self, door: Door, request: Request<Body>) -> Response<Body> {
        // A browser that has accepted the console's certificate lets any site's page post to this
        // port too, but never with gRPC's content type.
        let kind = request.headers().get(CONTENT_TYPE);
        if !kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            let cause = "this port takes only gRPC; send `content-type: application/grpc`, or use \
                         the HTTP port";
            return Status::from(Error::InvalidArgument(cause.into())).into_http();
        }
        let router = match door {
            Door::RocketMq => {
                let answer = self.clients.current(true).await.1.answer(request);
                return answer.await.map(Body::new);
            }
            Door::Native { needs_leader } => self.clients.current(needs_leader).await.0.clone(),
            Door::Open | Door::Peer => self.constant.clone(),
        };
        let Ok(response) = Box::pin(router.oneshot(request)).await;
        match Status::from_header_map(response.headers()) {
            Some(status) => explain(status, self.request_bytes_max).into_http(),
            None => response.map(Body::new),
        }
    }
}
