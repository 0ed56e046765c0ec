//! The native front end: `apogee.v1` over gRPC, with reflection and the standard health check.
//!
//! It only translates. Every rule is the engine's, and every wait is the node's.

mod admin;
mod backup;
mod broker;
mod cluster;
mod metering;
pub(crate) mod receipt;
mod server;
mod socket;
mod streams;
mod users;

use std::{convert::Infallible, sync::Arc};

use apogee_proto::v1::{
    self, admin_server::AdminServer, broker_server::BrokerServer, cluster_server::ClusterServer,
    users_server::UsersServer,
};
use apogee_proto::wire::{self, Incoming};
use axum::Router;
use futures_util::FutureExt;
use tonic::{
    Code, Request, Response, Status,
    body::Body,
    service::{Routes, interceptor::InterceptedService},
};

pub use self::server::serve;
use self::streams::Outgoing;
use crate::{
    engine::{self, access::Credentials},
    node::{Caller, Gate},
    transport::Ends,
};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Debug)]
struct Service;

/// The services of `apogee.v1`. A request must carry its connection's [`Ends`].
pub fn routes(gate: &Gate) -> Routes {
    let request_bytes_max = gate.settings().request_bytes_max();
    let service = Arc::new(Service);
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
