//! Services that follow a replica's changes of role, under a port that stays open.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::node::{Gate, Gates};

/// What was built for whichever node serves now.
pub struct Switch<S> {
    gates: Gates,
    built: Mutex<(Arc<S>, Gate)>,
    build: Box<dyn Fn(&Gate) -> S + Send + Sync>,
}

impl<S: Send + Sync + 'static> Switch<S> {
    pub fn new(gates: &Gates, build: impl Fn(&Gate) -> S + Send + Sync + 'static) -> Arc<Self> {
        let first = gates.now();
        let built = Mutex::new((build(&first).into(), first));
        let switch = Arc::new(Self { gates: gates.clone(), built, build: Box::new(build) });
        if gates.replica().is_some() {
            // Services that nobody asks for must not keep a stopped node, and its store, alive.
            let own = switch.clone();
            tokio::spawn(async move { while own.gates.after(own.renew().1).await.is_some() {} });
        }
        switch
    }

    /// If the request `needs_leader`, this first waits for an election that is under way.
    pub async fn current(&self, needs_leader: bool) -> Arc<S> {
        if self.gates.replica().is_none() {
            return self.built.lock().0.clone();
        }
        if needs_leader {
            Box::pin(self.gates.settle()).await;
        }
        self.renew().0
    }

    fn renew(&self) -> (Arc<S>, Gate) {
        let (mut built, gate) = (self.built.lock(), self.gates.now());
        if built.1 != gate {
            *built = ((self.build)(&gate).into(), gate);
        }
        built.clone()
    }
}

impl<S> std::fmt::Debug for Switch<S> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Switch").finish_non_exhaustive()
    }
}
