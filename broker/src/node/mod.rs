//! One running broker: the engine, joined to the clock, the disk and the async runtime.
//!
//! Front ends hold a [`Gate`], and reach the [`Node`] as a [`Caller`] whose rights are checked. It
//! speaks in the types of `apogee.v1`, the broker's own vocabulary, and leaves every rule to the engine.

mod admin;
mod backup;
mod caller;
mod checkpointer;
mod cleaner;
mod consume;
mod dead_letters;
mod dispatch;
mod gate;
mod gates;
mod lag;
mod loads;
mod log;
pub mod meters;
mod places;
mod pull;
mod pulling;
mod queues;
mod reads;
mod retention;
mod retries;
pub mod salvage;
mod search;
mod send;
mod show;
mod singly;
mod status;
mod tenure;
mod timers;
mod transactions;
mod trends;
mod unacked;
mod writer;

use std::sync::Arc;

use apogee_proto::v1;
use apogee_storage::{Disk, FlushMode, StoreError};
pub use backup::Backup;
pub use caller::{Caller, Following, Membership};
pub use checkpointer::Checkpointer;
pub use consume::Receipt;
pub use dispatch::Consumer;
pub use gate::Gate;
pub use gates::Gates;
pub use loads::Pool;
pub use log::{Pending, Watcher, system_now};
pub use pull::Reader;
pub use pulling::GroupQueue;
pub use queues::{PullTerms, QueueState, Sought};
pub use send::Repeats;
pub use singly::{Attendee, Settlement};
pub use status::Survey;
pub use tenure::{Basis, Leader, Mandate, Nodes, Tenure, Whereabouts};
use tokio_util::sync::CancellationToken;
pub use transactions::Checker;

use self::{dispatch::Dispatches, lag::Lags, log::Log, tenure::Role, timers::Timers};
use crate::engine::{Error, Result, Settings, limits::BATCH_MESSAGES_MAX};

#[derive(Debug)]
pub struct Node {
    settings: Arc<Settings>,
    flush: FlushMode,
    log: Arc<Log>,
    role: Role,
    dispatches: Arc<Dispatches>,
    pulling: parking_lot::Mutex<pulling::Pulling>,
    timers: Arc<Timers>,
    lags: Lags,
    trends: trends::Trends,
    upkeep: Arc<retention::Upkeep>,
    stopping: CancellationToken,
}

impl Node {
    /// Recovers what `disk` holds and starts serving it. Call it within a tokio runtime.
    pub fn open(
        disk: Arc<dyn Disk>,
        options: apogee_storage::Options,
        settings: Settings,
    ) -> std::result::Result<Arc<Self>, StoreError> {
        let (settings, flush) = (Arc::new(settings), options.flush);
        let (log, threads) = writer::start(disk, options, settings.clone())?;
        Ok(Self::on(log, settings, flush, Role::Lone(Some(threads).into())))
    }

    fn on(log: Arc<Log>, settings: Arc<Settings>, flush: FlushMode, role: Role) -> Arc<Self> {
        let stopping = CancellationToken::new();
        Arc::new(Self {
            dispatches: Arc::default(),
            pulling: pulling::Pulling::new(log.now().instant).into(),
            timers: Timers::start(log.clone()),
            lags: Lags::default(),
            trends: Default::default(),
            upkeep: retention::Upkeep::start(log.clone(), settings.clone(), stopping.clone()),
            stopping,
            role,
            settings,
            flush,
            log,
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn describe(&self) -> v1::DescribeResponse {
        let node = self.log.store.seat().map_or(0, |seat| seat.node);
        let ledger = self.log.ledger.read();
        // A restored backup remembers its original's set, where its own clients must never go.
        let members = ledger.members().filter(|_| node != 0);
        let members = members.into_iter().flat_map(|it| it.membership.members.values());
        v1::DescribeResponse {
            node,
            nodes: members.map(|member| member.address.clone()).collect(),
            version: env!("CARGO_PKG_VERSION").into(),
            max_message_bytes: self.settings.message_bytes_max as u64,
            max_request_bytes: self.settings.request_bytes_max() as u64,
            max_batch_messages: BATCH_MESSAGES_MAX as u32,
            sync_flush: self.flush == FlushMode::Sync,
            takes_queues: true,
        }
    }

    /// Waits until what `pending` did may be confirmed to the client.
    pub async fn confirm<T>(&self, pending: Pending<T>) -> Result<T> {
        let sent_at = pending.sent_at;
        let value = self.log.accepted(pending).await?;
        sent_at.inspect(|sent_at| self.log.meters.sends.observe(sent_at.elapsed()));
        Ok(value)
    }

    /// Resolves when the log can no longer be written, which is the end of this node.
    pub async fn failed(&self) -> Error {
        self.log.failed().await
    }

    /// Ends streams and long polls. Requests that are under way are still confirmed.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// Resolves after [`Self::stop`].
    pub async fn stopping(&self) -> Error {
        self.stopping.cancelled().await;
        self.parting()
    }

    /// Makes everything durable, writes a checkpoint and releases the disk. It blocks.
    pub fn close(&self) -> Result<()> {
        self.stop();
        self.wind_down();
        self.upkeep.finish();
        let Role::Lone(threads) = &self.role else { return Ok(()) };
        threads.lock().take().map_or(Ok(()), |threads| threads.finish(&self.log))
    }

    /// Runs `work` unless the node stops first.
    async fn unless_stopping<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            result = work => result,
            error = self.stopping() => Err(error),
        }
    }
}
