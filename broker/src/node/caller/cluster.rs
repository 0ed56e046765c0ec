//! Looking at the replica set and changing it.

use std::sync::Arc;

use apogee_proto::v1;

use super::Caller;
use crate::{
    engine::{Error, Result, access::Need},
    replica::{Figures, Replica},
};

impl Caller {
    /// Any client may ask, as it needs the other nodes' addresses to outlive this one.
    pub async fn cluster(&self) -> Result<v1::ClusterStatus> {
        self.check(Need::Entry)?;
        match &self.gate.0.replica {
            Some(replica) => Ok(replica.status().await),
            None => Ok(v1::ClusterStatus::default()),
        }
    }

    /// What this node knows of its set without asking another. `None` on a lone broker.
    pub fn set_figures(&self) -> Result<Option<Figures>> {
        self.check(Need::Monitor)?;
        Ok(self.gate.0.replica.as_ref().map(|replica| replica.figures()))
    }

    /// The set, for the changes that only an admin may make.
    pub fn replica(&self) -> Result<&Arc<Replica>> {
        self.check(Need::Admin)?;
        self.gate.0.replica.as_ref().ok_or_else(|| {
            Error::SetConflict(
                "this is a lone broker; to grow it into a set, restart it with \
                 `--node 1 --peers 1=HOST:PORT`"
                    .into(),
            )
        })
    }
}
