//! The node as one client may use it. This folder says what each request needs, for every front end.
//!
//! A method here is the [`Node`]'s of the same name, behind its check. One that waits for messages
//! checks again before it hands them over, and ends when its right does.

mod admin;
mod cluster;
mod messages;
mod queues;
mod singly;
mod users;

use std::sync::Arc;

use apogee_proto::v1;
use apogee_storage::Timestamp;
pub use messages::{Following, Membership};

use super::{Gate, Node, Pending};
use crate::engine::{
    Error, Ledger, Result, Sequencer, Settings,
    access::{self, Grant, Need, Principal},
    pulling::roster::Rosters,
};

#[derive(Clone, Debug)]
pub struct Caller {
    pub(super) gate: Gate,
    pub(super) principal: Principal,
}

impl Caller {
    /// The user's name. It is empty for a client without credentials.
    pub fn name(&self) -> &str {
        self.principal.name()
    }

    pub fn check(&self, need: Need<'_>) -> Result<()> {
        self.with_grant(|grant| grant.check(need))
    }

    pub fn allows(&self, need: Need<'_>) -> bool {
        self.with_grant(|grant| Ok(grant.allows(need))) == Ok(true)
    }

    /// The whole node, for what shows every topic's figures and no message.
    pub fn monitor(&self) -> Result<&Arc<Node>> {
        self.given(Need::Monitor)
    }

    /// The whole node, for what only an admin may do.
    pub fn admin(&self) -> Result<&Arc<Node>> {
        self.given(Need::Admin)
    }

    /// Looks at what has been applied. `look` must show no more than `need` covers.
    pub fn look<T>(&self, need: Need<'_>, look: impl FnOnce(&Ledger) -> T) -> Result<T> {
        self.with_grant(|grant| grant.check(need).map(|()| look(grant.ledger())))
    }

    /// Looks at the ledger through this client's rights. `look` must not call this caller.
    pub fn with_grant<T>(&self, look: impl FnOnce(Grant<'_>) -> Result<T>) -> Result<T> {
        look(self.grant(&self.node().log.ledger())?)
    }

    pub fn look_ahead<T>(&self, need: Need<'_>, look: impl FnOnce(&Ledger) -> T) -> Result<T> {
        Ok(self.given(need)?.look_ahead(look))
    }

    pub fn rosters<T>(&self, need: Need<'_>, look: impl FnOnce(&Rosters) -> T) -> Result<T> {
        Ok(self.given(need)?.rosters(look))
    }

    /// Sequences a request, which must do no more than `need` covers.
    pub async fn perform<T>(
        &self,
        need: Need<'_>,
        request: impl FnOnce(&mut Sequencer) -> Result<T>,
    ) -> Result<T> {
        self.given(need)?.perform(request).await
    }

    /// Resolves when this client no longer has what it needs.
    pub async fn revoked(&self, need: Need<'_>) -> Error {
        loop {
            let changed = self.gate.0.users_changed.notified();
            match self.check(need) {
                Ok(()) => changed.await,
                Err(error) => return error,
            }
        }
    }

    /// Resolves when this client may have lost any right that it has now.
    pub fn narrowed(&self) -> impl Future<Output = ()> + Send + use<> {
        let rights = |caller: &Self| caller.with_grant(|grant| Ok(grant.rights().clone())).ok();
        let (caller, mut before) = (self.clone(), rights(self));
        async move {
            loop {
                let changed = caller.gate.0.users_changed.notified();
                match (rights(&caller), before) {
                    (Some(new), Some(old)) if access::covers(&new, &old) => before = Some(new),
                    _ => return,
                }
                changed.await;
            }
        }
    }

    /// Resolves when the node stops, or this client is no longer let in.
    pub async fn ended(&self) -> Error {
        tokio::select! {
            error = self.node().stopping() => error,
            error = self.revoked(Need::Entry) => error,
        }
    }

    pub fn settings(&self) -> &Settings {
        self.node().settings()
    }

    pub fn describe(&self) -> v1::DescribeResponse {
        self.node().describe()
    }

    pub fn time(&self) -> Timestamp {
        self.node().time()
    }

    pub async fn confirm<T>(&self, pending: Pending<T>) -> Result<T> {
        self.node().confirm(pending).await
    }

    pub async fn settle(&self) -> Result<()> {
        self.node().settle().await
    }

    fn node(&self) -> &Arc<Node> {
        &self.gate.0.node
    }

    fn grant<'a>(&'a self, ledger: &'a Ledger) -> Result<Grant<'a>> {
        self.gate.0.access.grant(ledger, &self.principal)
    }

    fn given(&self, need: Need<'_>) -> Result<&Arc<Node>> {
        self.check(need).map(|()| self.node())
    }

    /// A refusal for lack of room names whichever topic and group hold it, which takes `Monitor`.
    fn trim_error(&self, mut error: Error) -> Error {
        if let Error::DiskFull { holder, .. } | Error::OverQuota { remedy: holder, .. } = &mut error
            && !self.allows(Need::Monitor)
        {
            *holder = "ask an operator to make room".into();
        }
        error
    }

    /// Runs `work`, which may wait long, while this client has what it needs.
    async fn while_allowed<T>(
        &self,
        need: Need<'_>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = tokio::select! {
            biased;
            error = self.revoked(need) => Err(error),
            result = work => result,
        };
        self.check(need).and(result)
    }
}
