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
    Extension, Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::task::JoinSet;
use tower::ServiceExt;

use crate::{
    node::{Gate, Gates},
    transport::{Ends, Listener, Switch},
};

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

/// Serves until the broker stops.
pub async fn serve(gates: Gates, listener: Listener, options: Options) {
    let routes = Switch::new(&gates, move |gate| routes(gate, options.clone()));
    tokio::select! {
        () = accept(listener, routes) => {}
        () = gates.stopping() => {}
    }
}

/// Everything that the port answers. From here on the node records its trends.
pub fn routes(gate: &Gate, mut options: Options) -> Router {
    // The other nodes of a set send browsers to this name.
    let own = gate.whereabouts().and_then(|own| own.http.parse::<Authority>().ok());
    options.hosts.extend(own.map(|own| own.host().into()));
    tokio::spawn(gate.clone().record_trends());
    let health = Router::new()
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(readiness))
        .with_state(gate.clone());
    assets::routes()
        .merge(api::routes(gate))
        .merge(metrics::routes(gate, options.metrics_cap))
        .layer(middleware::from_fn_with_state(gate.clone(), invite))
        .fallback((
            StatusCode::NOT_FOUND,
            "there is no such page; see /, /metrics, /livez or /readyz\n",
        ))
        .layer(middleware::from_fn_with_state(Arc::from(options.hosts), guard::check))
        .merge(health)
}

async fn accept(mut listener: Listener, routes: Arc<Switch<Router>>) {
    let mut connections = JoinSet::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME_MAX)
        .max_buf_size(HEAD_BYTES_MAX);
    loop {
        tokio::select! {
            stream = listener.accept(), if connections.len() < CONNECTIONS_MAX => {
                let (ends, routes) = (stream.ends(), routes.clone());
                let service = service_fn(move |mut request: Request<_>| {
                    request.extensions_mut().insert(ends);
                    let routes = routes.clone();
                    async move { Router::clone(&*routes.current(false).await).oneshot(request).await }
                });
                connections.spawn(http.serve_connection(TokioIo::new(stream), service));
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

/// A 401 makes a browser ask its user for a secret, so it is given only where one can safely go.
async fn invite(
    State(gate): State<Gate>,
    Extension(ends): Extension<Ends>,
    request: Request,
    next: Next,
) -> Response {
    // The console has a form of its own.
    let is_console = request.uri().path().starts_with("/api/");
    let mut response = next.run(request).await;
    match response.status() {
        StatusCode::UNAUTHORIZED if !gate.takes_credentials(ends) => {
            *response.status_mut() = StatusCode::FORBIDDEN;
        }
        StatusCode::UNAUTHORIZED if !is_console => {
            let challenge = HeaderValue::from_static(r#"Basic realm="Apogee", charset="UTF-8""#);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        _ => {}
    }
    response
}

async fn readiness(State(gate): State<Gate>) -> (StatusCode, String) {
    match gate.check_ready().await {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
    }
}
