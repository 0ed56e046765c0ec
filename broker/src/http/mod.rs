//! The HTTP front end: the console, its JSON API, metrics and health checks.
//!
//! The API is the gRPC services in JSON, so it has no rule or right of its own. Every request but a
//! health check first passes [`guard`], which keeps other sites' pages from using a visitor's
//! browser to reach the broker.

mod api;
mod assets;
mod exposition;
mod guard;
mod metrics;
mod process;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
    middleware,
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::task::JoinSet;
use tower::ServiceExt;

use crate::{node::Node, transport::Listener};

const CONNECTIONS_MAX: usize = 1024;
/// How long a request's head, or its body, may take to arrive. Also how long a connection may idle.
const REQUEST_TIME_MAX: Duration = Duration::from_secs(30);
const HEAD_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Options {
    /// The names by which the port may be reached, besides `localhost` and any IP address.
    pub hosts: Vec<String>,
    /// The most topics, the most groups and the most subscriptions that get metrics of their own.
    pub metrics_cap: usize,
}

/// Serves `node` until it stops.
pub async fn serve(node: Arc<Node>, listener: Listener, options: Options) {
    tokio::select! {
        () = accept(listener, routes(&node, options)) => {}
        _ = node.stopping() => {}
    }
}

/// Everything that the port answers for `node`. From here on the node records its trends.
pub fn routes(node: &Arc<Node>, options: Options) -> Router {
    tokio::spawn(node.clone().record_trends());
    let health = Router::new()
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(readiness))
        .with_state(node.clone());
    assets::routes()
        .merge(api::routes(node))
        .merge(metrics::routes(node, options.metrics_cap))
        .fallback((
            StatusCode::NOT_FOUND,
            "there is no such page; see /, /metrics, /livez or /readyz\n",
        ))
        .layer(middleware::from_fn_with_state(Arc::from(options.hosts), guard::check))
        .merge(health)
}

async fn accept(mut listener: Listener, routes: Router) {
    let mut connections = JoinSet::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME_MAX)
        .max_buf_size(HEAD_BYTES_MAX);
    loop {
        tokio::select! {
            stream = listener.accept(), if connections.len() < CONNECTIONS_MAX => {
                let ends = stream.ends();
                let service = routes.clone().map_request(move |mut request: Request<_>| {
                    request.extensions_mut().insert(ends);
                    request
                });
                let service = TowerToHyperService::new(service);
                connections.spawn(http.serve_connection(TokioIo::new(stream), service));
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn readiness(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    match node.check_ready().await {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    }
}
