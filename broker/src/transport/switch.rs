//! Routes that follow a replica's changes of role, under a port that stays open.

use std::sync::Arc;

use axum::{Router, extract::Request};
use parking_lot::Mutex;
use tower::ServiceExt as _;

use crate::node::{Gate, Gates};

/// The routes that `build` makes for whichever node serves when a request arrives. Requests for
/// which `needs_leader` holds first wait for an election that is under way.
pub fn switch(
    gates: &Gates,
    needs_leader: fn(&Request) -> bool,
    build: impl Fn(&Gate) -> Router + Send + Sync + 'static,
) -> Router {
    let first = gates.now();
    if gates.replica().is_none() {
        return build(&first);
    }
    let (built, own) = (Mutex::new((build(&first), first)), gates.clone());
    let routes = Arc::new(move || {
        let (mut built, gate) = (built.lock(), own.now());
        if built.1 != gate {
            *built = (build(&gate), gate);
        }
        built.clone()
    });
    // Routes that nobody asks for must not keep a stopped node, and its store, alive.
    let (own, renew) = (gates.clone(), routes.clone());
    tokio::spawn(async move { while own.after(renew().1).await.is_some() {} });

    let gates = gates.clone();
    Router::new().fallback_service(tower::service_fn(move |request: Request| {
        let (gates, routes, waits) = (gates.clone(), routes.clone(), needs_leader(&request));
        async move {
            if waits {
                gates.settle().await;
            }
            routes().0.oneshot(request).await
        }
    }))
}
