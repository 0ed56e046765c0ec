//! The gate of whichever node serves now. A lone broker has one; a replica has one for each role.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Gate, Node, Nodes};
use crate::{
    engine::{
        Result,
        access::{Access, Policy},
    },
    replica::Replica,
};

#[derive(Clone, Debug)]
pub struct Gates {
    nodes: Nodes,
    replica: Option<Arc<Replica>>,
    latest: Arc<Mutex<Gate>>,
    stopped: CancellationToken,
}

impl Gates {
    pub fn lone(node: Arc<Node>, policy: Policy) -> Self {
        Self::new(node.into(), None, policy)
    }

    pub fn of_set(replica: Arc<Replica>, policy: Policy) -> Self {
        Self::new(replica.nodes(), Some(replica), policy)
    }

    fn new(nodes: Nodes, replica: Option<Arc<Replica>>, policy: Policy) -> Self {
        let gate = Gate::new(nodes.now(), replica.clone(), Arc::new(Access::new(policy)));
        Self { nodes, replica, latest: Arc::new(gate.into()), stopped: CancellationToken::new() }
    }

    pub fn replica(&self) -> Option<&Arc<Replica>> {
        self.replica.as_ref()
    }

    pub fn now(&self) -> Gate {
        let (mut latest, node) = (self.latest.lock(), self.nodes.now());
        if !Arc::ptr_eq(&latest.0.node, &node) {
            *latest = Gate::new(node, self.replica.clone(), latest.0.access.clone());
        }
        latest.clone()
    }

    /// Waits a little for an election, so that a caller is served or told where to go.
    pub async fn settle(&self) {
        self.nodes.settled().await;
    }

    /// Waits until `gate`'s node stops, and gives the next one's. `None` if the broker stops.
    pub async fn after(&self, gate: Gate) -> Option<Gate> {
        gate.stopping().await;
        self.replica.as_ref()?;
        // While a snapshot is being installed, the next node is yet to come.
        self.stopped.run_until_cancelled(self.nodes.replaced(&gate.0.node)).await?;
        Some(self.now())
    }

    /// Resolves when the broker stops.
    pub async fn stopping(&self) {
        let mut gate = Some(self.now());
        while let Some(present) = gate {
            gate = self.after(present).await;
        }
    }

    /// Resolves when the broker cannot go on.
    pub async fn failed(&self) {
        match &self.replica {
            Some(replica) => replica.failed().await,
            None => drop(self.nodes.now().failed().await),
        }
    }

    /// Ends streams and long polls, after leaving the lead to another node.
    pub async fn stop(&self) {
        if let Some(replica) = &self.replica {
            replica.leave().await;
        }
        self.stopped.cancel();
        self.nodes.now().stop();
    }

    /// Makes everything durable, writes a checkpoint and releases the disk.
    pub async fn close(&self) -> Result<()> {
        match &self.replica {
            Some(replica) => replica.close().await,
            None => self.nodes.now().close(),
        }
    }
}
