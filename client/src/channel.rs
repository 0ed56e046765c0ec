//! The transport of the generated clients.
//!
//! Their calls are not safe to repeat, so one is repeated only if it is known to have done nothing:
//! a node of a set refused it, or could not be dialled.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http_body_util::{BodyExt as _, Full};
use tokio::time::{Instant, timeout_at};
use tonic::{
    Status,
    body::Body,
    codegen::{Service, http},
};

use crate::{
    Error, ErrorCode,
    connection::{Backoff, Connection, Route},
    proto,
};

/// The calls whose requests are streams, and so cannot be kept for a repeat.
const STREAMED: [&str; 3] =
    ["/apogee.v1.Admin/Backup", "/apogee.v1.Broker/SendStream", "/apogee.v1.Broker/Subscribe"];

type Reply = Result<http::Response<Body>, Status>;

/// The transport of the generated clients. It adds the client's credentials to each call, and in a
/// replica set takes the call to the leader.
#[derive(Clone, Debug)]
pub struct Channel(pub(crate) Arc<Connection>);

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Reply>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(call(self.0.clone(), request))
    }
}

async fn call(connection: Arc<Connection>, request: http::Request<Body>) -> Reply {
    if STREAMED.contains(&request.uri().path()) {
        return attempt(&connection, connection.latest_route(), request).await;
    }
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let (deadline, mut backoff) = (Instant::now() + connection.timeout, Backoff::default());
    let mut failure = None;
    loop {
        let route = async {
            if failure.is_some() {
                backoff.wait().await;
            }
            connection.route().await
        };
        // A lone broker is not waited for. One poll starts the search that later calls gain by.
        let in_set = connection.in_set() && !connection.is_closed();
        let route = match timeout_at(if in_set { deadline } else { Instant::now() }, route).await {
            Ok(route) => route,
            Err(_) if !in_set => connection.latest_route(),
            Err(_) => {
                let cause = connection.explain(failure).cause();
                return Err(proto::Error::new(ErrorCode::NotLeader, cause).into());
            }
        };
        let request = http::Request::from_parts(head.clone(), Body::new(Full::new(body.clone())));
        let reply = attempt(&connection, route, request).await;
        failure = reply.as_ref().err().cloned().map(Error::from);
        let goes_on = connection.in_set() && !connection.is_closed();
        if !(goes_on && failure.as_ref().is_some_and(Error::did_nothing_yet)) {
            return reply;
        }
    }
}

async fn attempt(connection: &Connection, route: Route, request: http::Request<Body>) -> Reply {
    let mut wire = route.wire.clone();
    let answered = async move {
        poll_fn(|context| wire.poll_ready(context)).await?;
        wire.call(request).await
    };
    let reply = tokio::select! {
        biased;
        answered = answered => answered.map_err(|error| Status::from_error(error.into())),
        () = connection.replaced(&route) => {
            let cause = "another node took the lead meanwhile";
            Err(proto::Error::new(ErrorCode::Unavailable, cause).into())
        }
    };
    let reply = reply.and_then(|response| match Status::from_header_map(response.headers()) {
        Some(status) if status.code() != tonic::Code::Ok => Err(status),
        _ => Ok(response.map(Body::new)),
    });
    reply.inspect_err(|status| connection.lose(&route, &status.clone().into()))
}
