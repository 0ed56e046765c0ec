//! The HTTP front end: the console, metrics and health checks.

use std::sync::Arc;

use axum::{Router, routing::get};

use crate::{node::Node, transport::Listener};

/// Serves `node` until it stops.
pub async fn serve(node: Arc<Node>, listener: Listener) -> std::io::Result<()> {
    let routes = Router::new().route("/livez", get(async || "alive\n"));
    axum::serve(listener, routes)
        .with_graceful_shutdown(async move { drop(node.stopping().await) })
        .await
}
