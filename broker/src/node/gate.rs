//! All that a front end holds of the node.
//!
//! A [`Gate`] has no way to a topic, a group or a message. Signing in gives a [`Caller`], whose
//! every request is checked. So a front end cannot forget a check, and a new method of [`Node`] is
//! out of every client's reach until `caller` says what it needs.

use std::sync::Arc;

use tokio::sync::Notify;

use super::{Caller, Node, Whereabouts};
use crate::engine::{
    Error, Result, Settings,
    access::{Access, Credentials, Ends, Need, SignIn},
    pulling::roster::{Link, Notice},
};
use crate::replica::Replica;

#[derive(Clone, Debug)]
pub struct Gate(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub node: Arc<Node>,
    pub replica: Option<Arc<Replica>>,
    pub access: Arc<Access>,
    /// Signalled once a change to users is applied.
    pub users_changed: Notify,
}

impl PartialEq for Gate {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Gate {
    /// From now on, messages are loaded for consumers only as far as `pool` has room.
    pub fn bound_loads(&self, pool: &Arc<super::Pool>) {
        self.0.node.log.loads.get_or_init(|| pool.clone());
    }

    pub(super) fn new(node: Arc<Node>, replica: Option<Arc<Replica>>, access: Arc<Access>) -> Self {
        Self(Arc::new(Shared { node, replica, access, users_changed: Notify::new() }))
    }

    /// See [`Node::check_leads`]. A follower serves only routes, backups and figures of its own.
    pub fn check_leads(&self) -> Result<()> {
        self.0.node.check_leads()
    }

    /// Where clients reach the node that takes requests. `None` on a lone broker.
    pub fn leader(&self) -> Result<Option<Arc<Whereabouts>>> {
        Ok(self.0.node.leader_elsewhere()?.or_else(|| self.whereabouts()))
    }

    /// Where clients reach this node. `None` on a lone broker.
    pub fn whereabouts(&self) -> Option<Arc<Whereabouts>> {
        self.0.replica.as_ref().map(|replica| replica.whereabouts())
    }

    /// Lets a client in, with the credentials that it gave or without any.
    pub fn sign_in(&self, ends: Ends, credentials: Option<&Credentials<'_>>) -> Result<Caller> {
        let Shared { node, access, .. } = &*self.0;
        let claimed =
            credentials.and_then(|own| Some((access.claim(&node.log.ledger(), own.user())?, own)));
        let principal =
            access.sign_in(ends, claimed, std::time::Instant::now).inspect_err(|error| {
                // The name is left out, as it may be a secret in the wrong place.
                if *error == Error::SignIn(SignIn::Wrong) {
                    tracing::warn!(peer = %ends.peer, "a sign-in failed");
                }
            })?;
        let caller = Caller { gate: self.clone(), principal };
        match caller.check(Need::Entry) {
            Ok(()) => Ok(caller),
            // Asking for credentials here would only expose them.
            Err(_) if !self.takes_credentials(ends) => Err(Error::SignIn(SignIn::Exposed)),
            Err(error) => Err(error),
        }
    }

    /// Whether anyone has credentials.
    pub fn has_users(&self) -> bool {
        self.0.access.has_users(&self.0.node.log.ledger())
    }

    /// Whether a client may be asked for credentials on such a connection.
    pub fn takes_credentials(&self, ends: Ends) -> bool {
        self.0.access.takes_credentials(ends)
    }

    pub fn settings(&self) -> &Settings {
        self.0.node.settings()
    }

    /// See [`Node::stopping`].
    pub async fn stopping(&self) -> Error {
        self.0.node.stopping().await
    }

    /// See [`Node::check_ready`].
    pub async fn check_ready(&self) -> std::result::Result<(), String> {
        self.0.node.check_ready().await
    }

    /// See [`Node::record_trends`].
    pub async fn record_trends(self) {
        self.0.node.clone().record_trends().await;
    }

    /// See [`Node::leave`].
    pub fn leave(&self, link: Link, group: Option<&str>) {
        self.0.node.leave(link, group);
    }

    /// See [`Node::take_notices`].
    pub fn take_notices(&self) -> Vec<(Link, Notice)> {
        self.0.node.take_notices()
    }

    /// See [`Node::tend_pulling`].
    pub fn tend_pulling(&self) {
        self.0.node.tend_pulling();
    }
}
