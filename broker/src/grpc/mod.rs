//! The native front end: `apogee.v1` over gRPC, with reflection and the standard health check.
//!
//! It only translates. Every rule is the engine's, and every wait is the node's.

mod admin;
mod broker;
mod receipt;
mod streams;

use std::{sync::Arc, time::Duration};

use apogee_proto::v1::{self, admin_server::AdminServer, broker_server::BrokerServer};
use tokio::sync::Semaphore;
use tonic::{
    Code, Response, Status, body::Body, codegen::http, service::Routes, transport::Server,
};

use crate::{engine, node::Node, transport::Listener};

/// A stream of sends can fill only its own window, so acks on the same connection still flow.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const UNARY_BYTES_MAX: usize = 512 << 20;
const STREAMS_PER_CONNECTION_MAX: u32 = 10_000;
/// A client that answers no ping is gone, and its leases end.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

type Reply<T> = Result<Response<T>, Status>;

#[derive(Debug)]
struct Service {
    node: Arc<Node>,
    /// A unary request is read whole before it can be made to wait, so those that wait need a bound.
    unary_bytes: Semaphore,
}

/// The services of `apogee.v1`. A request must carry its connection's [`crate::transport::Ends`].
pub fn routes(node: &Arc<Node>) -> Routes {
    let request_bytes_max = node.settings().request_bytes_max();
    let service =
        Arc::new(Service { node: node.clone(), unary_bytes: Semaphore::new(UNARY_BYTES_MAX) });
    Routes::new(
        BrokerServer::from_arc(service.clone()).max_decoding_message_size(request_bytes_max),
    )
    .add_service(AdminServer::from_arc(service).max_decoding_message_size(request_bytes_max))
}

/// Serves `node` until it stops and the open calls have ended.
pub async fn serve(node: Arc<Node>, listener: Listener) -> Result<(), tonic::transport::Error> {
    let request_bytes_max = node.settings().request_bytes_max();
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
        .layer(tower::util::MapResponseLayer::new(move |response: http::Response<Body>| {
            match Status::from_header_map(response.headers()) {
                Some(status) => explain(status, request_bytes_max).into_http(),
                None => response,
            }
        }))
        .add_routes(routes(&node))
        .add_service(crate::rocketmq::Service::new(node.clone()))
        .add_service(health_service)
        .add_service(reflection().build_v1().expect("the descriptors are valid"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are valid"))
        .serve_with_incoming_shutdown(listener.incoming(), async {
            node.stopping().await;
        })
        .await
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
