//! Managing users. Each change is noted in the broker's log, with who made it.

use apogee_proto::v1;

use super::Caller;
use crate::engine::{Error, Result, Sequencer, access::Need, limits::abridged};

impl Caller {
    pub async fn create_user(&self, request: v1::PutUserRequest) -> Result<v1::User> {
        self.check(Need::Admin)?;
        self.gate.0.replica.as_ref().map_or(Ok(()), |replica| replica.check_guarded())?;
        let name = request.name.clone();
        self.change_user("added", name, |sequencer, by| sequencer.create_user(request, by)).await
    }

    pub async fn update_user(&self, request: v1::PutUserRequest) -> Result<v1::User> {
        let name = request.name.clone();
        self.change_user("changed", name, |sequencer, by| sequencer.update_user(request, by)).await
    }

    pub async fn delete_user(&self, name: &str) -> Result<()> {
        self.change_user("removed", name.into(), |sequencer, by| sequencer.delete_user(name, by))
            .await
    }

    pub fn user(&self, name: &str) -> Result<v1::User> {
        self.look(Need::Admin, |ledger| ledger.users().get(name).map(|user| user.show()))?
            .ok_or_else(|| Error::NoUser(abridged(name)))
    }

    pub fn users(&self) -> Result<Vec<v1::User>> {
        self.look(Need::Admin, |ledger| ledger.users().values().map(|user| user.show()).collect())
    }

    async fn change_user<T: Send + 'static>(
        &self,
        done: &'static str,
        user: String,
        change: impl FnOnce(&mut Sequencer, &str) -> Result<T>,
    ) -> Result<T> {
        // The right is checked in the order of the log, so that only one client makes a first admin.
        let pending = self.node().log.sequence(|sequencer| {
            self.grant(sequencer.ledger())?.check(Need::Admin)?;
            change(sequencer, self.name())
        })?;
        // Streams must hear of the change even if its client leaves.
        let caller = self.clone();
        let told = tokio::spawn(async move {
            let value = caller.node().log.applied(pending).await?;
            tracing::info!(user, by = caller.name(), "{done} a user");
            caller.gate.0.users_changed.notify_waiters();
            Ok(value)
        });
        told.await.unwrap_or(Err(Error::Stopping))
    }
}
