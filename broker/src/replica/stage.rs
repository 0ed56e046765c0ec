//! A replica's ledger and store, and the [`Node`] that serves them in its present role.
//!
//! Each change of role stops the old node and makes a new one. So no lease, timer, session or
//! unconfirmed request outlives the tenure that it began in, and the engine need not know of roles.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
};

use apogee_storage::{Disk, LogIndex, Opened, Options, Receiver, Store, StoreError, Timestamp};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::types::{Entry, LeaderId};
use crate::{
    engine::{Ledger, Settings, index, ledger::Touched},
    node::{Basis, Checkpointer, Leader, Mandate, Node, Tenure, meters::Meters},
};

/// All that it takes to open the store, at a start and after a snapshot.
#[derive(Clone, Debug)]
pub struct Source {
    pub disk: Arc<dyn Disk>,
    pub options: Options,
}

impl Source {
    pub fn open(&self) -> Result<(Opened, Ledger), StoreError> {
        let (mut ledger, Self { disk, options }) = (Ledger::default(), self.clone());
        let opened = apogee_storage::open(disk, options, index::describe, &mut ledger)?;
        opened.store.keep_from(LogIndex(0));
        opened.notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        Ok((opened, ledger))
    }
}

#[derive(Debug)]
pub struct Stage {
    pub source: Source,
    pub ledger: Arc<RwLock<Ledger>>,
    pub nodes: watch::Sender<Arc<Node>>,
    /// Whom a node that does not lead names in its refusals.
    pub leader: watch::Sender<Leader>,
    /// Held while one node gives way to the next. `None` once the store is closed.
    scene: Mutex<Option<(Basis, Checkpointer)>>,
    tenure: Mutex<Option<(LeaderId, Arc<Tenure>)>>,
    /// Ends once every retired node has come to rest.
    usher: Mutex<Option<JoinHandle<()>>>,
}

impl Stage {
    pub fn new(
        source: Source,
        store: Arc<Store>,
        ledger: Ledger,
        settings: Settings,
        meters: Arc<Meters>,
    ) -> Self {
        let ledger = Arc::new(RwLock::new(ledger));
        let leader = watch::Sender::new(Leader::Unknown("the node is starting".into()));
        let checkpointer = Checkpointer::start(store.clone(), ledger.clone());
        let settings = Arc::new(settings);
        let basis =
            Basis { settings, store, ledger: ledger.clone(), meters, leader: leader.subscribe() };
        let nodes = watch::Sender::new(Node::following(&basis));
        let scene = Mutex::new(Some((basis, checkpointer)));
        Self {
            source,
            ledger,
            nodes,
            leader,
            scene,
            tenure: Mutex::default(),
            usher: Mutex::default(),
        }
    }

    /// Starts to take requests. Every entry so far is applied, and `leader` has made the last.
    pub fn lead(&self, leader: LeaderId, mandate: Mandate) -> Option<Arc<Tenure>> {
        let scene = self.scene.lock();
        let (node, tenure) = Node::leading(&scene.as_ref()?.0, mandate);
        *self.tenure.lock() = Some((leader, tenure.clone()));
        self.succeed(node);
        Some(tenure)
    }

    /// False if the tenure has lapsed already.
    pub fn renew(&self, mandate: Mandate) -> bool {
        self.tenure.lock().iter().all(|(_, tenure)| tenure.renew(mandate))
    }

    /// Ends the tenure. Whoever still waits for it learns that the outcome is unknown.
    pub fn follow(&self) {
        if let Some((basis, _)) = &*self.scene.lock()
            && self.tenure.lock().take().is_some()
        {
            self.succeed(Node::following(basis));
        }
    }

    fn succeed(&self, next: Arc<Node>) {
        self.retire(self.nodes.send_replace(next));
    }

    /// A cleaner may be waiting for the disk, and the thread that answers heartbeats must not.
    fn retire(&self, node: Arc<Node>) {
        node.retire();
        let mut usher = self.usher.lock();
        let earlier = usher.take();
        *usher = Some(thread::spawn(move || {
            node.await_rest();
            drop(node);
            earlier.map(JoinHandle::join);
        }));
    }

    /// Applies committed entries. `publish` makes their messages readable in the same moment.
    pub fn apply(&self, entries: &[Entry], publish: impl FnOnce()) -> Result<(), String> {
        let mut touched = Touched::default();
        let (mut scene, mut ledger) = (self.scene.lock(), self.ledger.write());
        publish();
        for entry in entries {
            ledger.apply(&entry.stored, &mut touched).map_err(|mismatch| {
                // A checkpoint would pass these entries off as applied, at every later start.
                scene.iter_mut().for_each(|(_, checkpointer)| checkpointer.bar());
                format!(
                    "entry {} does not follow from this node's state, as {mismatch}; \
                     run the leader's version of Apogee here",
                    entry.stored.id.index
                )
            })?;
        }
        drop((ledger, scene));
        if let Some((leader, tenure)) = &*self.tenure.lock() {
            let own = entries.iter().filter(|entry| entry.is_proposal_of(leader));
            tenure.applied(own.count() as u64, touched);
        }
        Ok(())
    }

    /// Cuts a checkpoint if one is due. False if it cannot, as earlier ones are still being written.
    pub fn try_checkpoint(&self) -> bool {
        let mut scene = self.scene.lock();
        let Some((_, checkpointer)) = &mut *scene else { return true };
        let is_behind = checkpointer.is_behind();
        if !is_behind {
            checkpointer.cut_if_due();
        }
        !is_behind
    }

    /// Stops everything that writes to the store, after a last checkpoint. It blocks.
    pub fn close(&self) -> Option<Basis> {
        self.follow();
        let (basis, checkpointer) = self.scene.lock().take()?;
        let last = self.nodes.borrow().clone();
        self.retire(last);
        let usher = self.usher.lock().take();
        usher.map(JoinHandle::join);
        checkpointer.close();
        Some(basis)
    }

    /// Puts a snapshot in the place of the store. It blocks.
    pub fn install(&self, snapshot: Receiver) -> Result<(Opened, Timestamp), StoreError> {
        let basis = self.close();
        snapshot.install()?;
        let (opened, ledger) = self.source.open()?;
        let time = ledger.time();
        *self.ledger.write() = ledger;
        if let Some(basis) = basis.map(|basis| Basis { store: opened.store.clone(), ..basis }) {
            let checkpointer = Checkpointer::start(basis.store.clone(), basis.ledger.clone());
            self.succeed(Node::following(&basis));
            *self.scene.lock() = Some((basis, checkpointer));
        }
        Ok((opened, time))
    }
}
