//! The HTTP front end: the console, metrics and health checks.

use std::sync::Arc;

use axum::{Router, routing::get};
use tokio::net::TcpListener;

use crate::node::Node;

/// Serves `node` until it stops.
pub async fn serve(node: Arc<Node>, listener: TcpListener) -> std::io::Result<()> {
    let routes = Router::new().route("/livez", get(async || "alive\n"));
    axum::serve(listener, routes)
        .with_graceful_shutdown(async move { drop(node.stopping().await) })
        .await
}
