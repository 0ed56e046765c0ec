//! The ledger as Raft's state machine.
//!
//! The store is its own snapshot, so building one only notes how far it reaches. Files are frozen
//! and copied when a follower asks for them; see `transfer`.

use std::{io, sync::Arc, time::Duration};

use apogee_storage::Receiver;
use futures_util::{Stream, TryStreamExt as _};
use openraft::{
    RaftSnapshotBuilder,
    entry::RaftEntry as _,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::SnapshotOf,
};
use parking_lot::Mutex;

use super::{
    log::RaftLog,
    scribe::Chore,
    stage::Stage,
    types::{Entry, LogId, SnapshotMeta, StoredMembership, Types, stored_membership},
};

/// Applying waits while checkpoints are behind, so that the index in memory stays bounded.
const CHECKPOINT_PAUSE: Duration = Duration::from_millis(5);

/// The files that a follower has received. A leader's own snapshot has none.
pub type Files = Option<Box<Receiver>>;
pub type Snapshot = SnapshotOf<Types, Files>;

#[derive(Clone, Debug)]
pub struct Machine {
    pub log: RaftLog,
    pub stage: Arc<Stage>,
    snapshot: Arc<Mutex<Option<SnapshotMeta>>>,
}

impl Machine {
    pub fn new(log: RaftLog, stage: Arc<Stage>) -> Self {
        Self { log, stage, snapshot: Arc::default() }
    }

    fn applied(&self) -> (Option<LogId>, StoredMembership) {
        let ledger = self.stage.ledger.read();
        (self.log.published(), stored_membership(ledger.members()))
    }

    async fn commit(&self, entries: &[Entry]) -> io::Result<()> {
        let Some(last) = entries.last().map(Entry::log_id) else { return Ok(()) };
        self.log.synced(last).await?;
        while !self.stage.try_checkpoint() {
            tokio::time::sleep(CHECKPOINT_PAUSE).await;
        }
        self.stage.apply(entries, || self.log.publish(last)).map_err(io::Error::other)
    }

    /// The unpublished entries up to `last`, if the log holds that very entry.
    fn held_through(&self, last: Option<LogId>) -> Option<Vec<Entry>> {
        let mut entries = self.log.unpublished();
        entries.retain(|entry| last.is_some_and(|last| entry.index() <= last.index));
        (entries.last().map(Entry::log_id).or(self.log.published()) == last).then_some(entries)
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Files;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok(self.applied())
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (entries, responders): (Vec<_>, Vec<_>) = entries.try_collect().await?;
        self.commit(&entries).await?;
        responders.into_iter().flatten().for_each(|responder| responder.send(()));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    /// A log that holds the snapshot's last entry may hold later ones that a majority counts on, so
    /// it stays. Any other ends before that entry or disagrees with it, and nothing in it is needed.
    async fn install_snapshot(&mut self, meta: &SnapshotMeta, files: Files) -> io::Result<()> {
        if let Some(files) = files.filter(|_| self.held_through(meta.last_log_id).is_none()) {
            let (stage, runtime) = (self.stage.clone(), tokio::runtime::Handle::current());
            let install = move || {
                let _within = runtime.enter();
                stage.install(*files)
            };
            self.log.run(Chore::Replace(Box::new(install))).await?;
        }
        let entries = self.held_through(meta.last_log_id);
        self.commit(&entries.ok_or_else(|| io::Error::other("a snapshot lacks its last entry"))?)
            .await?;
        *self.snapshot.lock() = Some(meta.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshot.lock().clone().map(|meta| Snapshot { meta, snapshot: None }))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Files;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (last_log_id, last_membership) = self.applied();
        let meta = SnapshotMeta { last_log_id, last_membership };
        *self.snapshot.lock() = Some(meta.clone());
        Ok(Snapshot { meta, snapshot: None })
    }
}
