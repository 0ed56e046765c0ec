//! Knows which broker to use, and in a replica set, finds the leader.
//!
//! One task searches for all of a client's calls, and only with `Describe`, which changes nothing
//! and which only a leader answers. So a call waits out an election without being in doubt.
//!
//! A leader that is paused or cut off breaks no connection, and neither does one that is merely
//! slow. So it is left only once another node answers in its place.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time,
};

use crate::{
    Error, ErrorCode, Result,
    search::{Addresses, DIAL_TIMEOUT, Found, Search},
};

/// How often a leader is asked whether it still leads, and how long before the others are asked too.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Debug)]
struct State {
    found: Arc<Found>,
    /// Why calls wait for a search, if they do.
    lost: Option<Error>,
    in_set: bool,
}

#[derive(Debug)]
pub(crate) struct Guide {
    pub addresses: Addresses,
    state: watch::Sender<State>,
    wanted: Notify,
}

impl Guide {
    /// Tries each address once, unless one of them is in a set, whose leader is worth waiting for.
    pub async fn connect(addresses: Addresses, timeout: Duration) -> Result<Self> {
        let mut search = Search::new(&addresses, None, timeout);
        let mut failure = Error::no_answer();
        let (deadline, mut in_set) = (time::sleep(timeout), false);
        let mut deadline = std::pin::pin!(deadline);
        let found = loop {
            let step = tokio::select! {
                step = search.step() => step,
                () = &mut deadline, if in_set => return Err(addresses.unreachable(failure)),
            };
            match step {
                Ok(found) => break Arc::new(found),
                Err(error) if search.is_hopeless() => return Err(addresses.unreachable(error)),
                Err(error) => (failure, in_set) = (error, search.in_set),
            }
        };
        drop(search);
        let state = State { in_set: !found.description.nodes.is_empty(), found, lost: None };
        Ok(Self { addresses, state: watch::Sender::new(state), wanted: Notify::new() })
    }

    /// The broker that answered last, even if it has failed since.
    pub fn latest(&self) -> Arc<Found> {
        self.state.borrow().found.clone()
    }

    pub fn in_set(&self) -> bool {
        self.state.borrow().in_set
    }

    /// Why there is no broker to use, if there is none.
    pub fn trouble(&self) -> Option<Error> {
        self.state.borrow().lost.clone()
    }

    /// Waits until there is a broker to use.
    pub async fn found(&self) -> Arc<Found> {
        let mut states = self.state.subscribe();
        loop {
            if let State { found, lost: None, .. } = &*states.borrow_and_update() {
                return found.clone();
            }
            self.wanted.notify_one();
            _ = states.changed().await;
        }
    }

    /// Many calls fail together, and start one search in all.
    pub fn lose(&self, failed: &Arc<Found>, error: &Error) {
        self.state.send_if_modified(|state| {
            let is_news = state.lost.is_none() && Arc::ptr_eq(&state.found, failed);
            if is_news {
                state.lost = Some(error.clone());
                state.in_set |= error.code() == Some(ErrorCode::NotLeader);
            }
            is_news
        });
        if self.in_set() {
            self.wanted.notify_one();
        }
    }

    /// Resolves once another node of its set leads in the place of `found`.
    pub async fn replaced(&self, found: &Found) {
        let node = found.description.node;
        if node == 0 {
            return std::future::pending().await;
        }
        _ = self.state.subscribe().wait_for(|state| state.found.description.node != node).await;
    }

    pub async fn run(self: Arc<Self>) {
        let mut nodes = self.latest().description.nodes.clone();
        loop {
            tokio::select! {
                () = self.wanted.notified() => if self.trouble().is_none() { continue },
                listed = self.check(), if self.in_set() => if let Some(listed) = listed {
                    nodes = listed;
                    continue;
                },
            }
            let (before, found) = (self.latest(), self.search(&nodes).await);
            nodes.clone_from(&found.description.nodes);
            self.state.send_modify(|state| {
                state.in_set = !nodes.is_empty();
                let has_moved = found.description.node != before.description.node;
                if state.lost.take().is_some() || has_moved {
                    state.found = Arc::new(found);
                }
            });
        }
    }

    /// The set's nodes, if the leader says in time that it still leads.
    async fn check(&self) -> Option<Vec<String>> {
        time::sleep(CHECK_INTERVAL).await;
        let found = self.latest();
        match time::timeout(CHECK_PATIENCE, self.addresses.describe(&found.place)).await.ok()? {
            Ok(description) => Some(description.nodes),
            Err(error) if error.is_transient() => {
                self.lose(&found, &error);
                None
            }
            Err(_) => Some(found.description.nodes.clone()),
        }
    }

    async fn search(&self, nodes: &[String]) -> Found {
        let latest = self.latest();
        let mut search = Search::new(&self.addresses, Some(&latest), DIAL_TIMEOUT);
        search.in_set = self.in_set();
        nodes.iter().for_each(|node| _ = search.learn(node));
        loop {
            match search.step().await {
                Ok(found) => return found,
                Err(error) => {
                    _ = self.state.send_if_modified(|state| {
                        state.lost.iter_mut().for_each(|lost| *lost = error.clone());
                        false
                    });
                }
            }
        }
    }
}
