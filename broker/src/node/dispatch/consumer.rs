//! A member of a group, which waits for its turn and loads its own deliveries.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use apogee_proto::v1;
use tokio::sync::Notify;

use super::Dispatch;
use crate::{
    engine::{
        Error, Result,
        dispatcher::{LeaseId, MemberId, Offer, Terms},
        excerpt::Excerpt,
        filter::Filter,
    },
    node::reads,
};

/// One member of a group. Dropping it leaves the group.
#[derive(Debug)]
pub struct Consumer {
    pub(in crate::node) dispatch: Arc<Dispatch>,
    id: MemberId,
    pub(in crate::node) terms: Terms,
    bell: Arc<Notify>,
    parting: AtomicBool,
}

impl Consumer {
    pub(in crate::node) fn join(dispatch: Arc<Dispatch>, terms: Terms) -> Result<Self> {
        let bell = Arc::new(Notify::new());
        let id = dispatch.with_state(|state, _| {
            let id = state.dispatcher.join(terms.clone())?;
            state.bells.insert(id, bell.clone());
            Ok(id)
        })?;
        Ok(Self { dispatch, id, parting: terms.detached.into(), terms, bell })
    }

    /// Notes that its client is leaving on purpose. Otherwise it may have crashed on a message.
    pub fn part(&self) {
        self.parting.store(true, Ordering::Relaxed);
    }

    /// Waits for messages and leases them. The deliveries are never empty.
    pub async fn next(&self) -> Result<Vec<v1::Delivery>> {
        loop {
            let deliveries = self.load(self.offer().await?).await?;
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
        }
    }

    /// Waits for this member's turn. Safe to cancel.
    pub(in crate::node) async fn offer(&self) -> Result<Offer> {
        loop {
            match self.dispatch.with(|dispatcher, now| dispatcher.take(self.id, now))? {
                Some(offer) => return Ok(offer),
                None => self.bell.notified().await,
            }
        }
    }

    /// Waits until the dispatcher has looked at every message that it knows of.
    pub(in crate::node) async fn quiet(&self) {
        let quiet = self.dispatch.quiet.notified();
        self.dispatch.chores.notify_one();
        quiet.await;
    }

    pub(in crate::node) async fn load(&self, offer: Offer) -> Result<Vec<v1::Delivery>> {
        let Offer { grants, mut room, freshness } = offer;
        let (log, topic) = (&self.dispatch.log, self.dispatch.topic);
        let load = log.begin_load(room).await;
        let starts = grants.iter().map(|grant| (grant.queue, grant.portions[0].offsets.start));
        let recent = log.is_recent(topic, &Filter::default(), starts);
        let leases: Vec<_> = grants.iter().map(|grant| grant.lease).collect();
        let job = move |store: &_| {
            let load = |grant: crate::engine::dispatcher::Grant| match room.is_full() {
                true => Ok((grant.lease, Excerpt::default())),
                false => Ok((
                    grant.lease,
                    reads::load(store, topic, grant.queue, &grant.portions, &mut room, freshness)?,
                )),
            };
            grants.into_iter().map(load).collect::<Result<Vec<_>>>()
        };
        let loaded = match log.read(recent, job).await {
            // All go back, and those that a hard limit has dropped are not offered again.
            Err(Error::Deleted { .. }) => {
                self.dispatch.refresh()?;
                leases.into_iter().map(|lease| (lease, Excerpt::default())).collect()
            }
            loaded => loaded?,
        };
        let (mut deliveries, holds) = self.dispatch.with_state(|state, now| {
            let start = |(lease, excerpt)| state.dispatcher.loaded(lease, excerpt, now);
            let deliveries: Vec<_> = loaded.into_iter().filter_map(start).collect();
            let runs = deliveries.iter().flat_map(|delivery| &delivery.runs);
            self.dispatch.tally.delivered.add(runs.map(|run| u64::from(run.count)).sum());
            // An ordered lease that outlives its call is logged before anyone holds it.
            let holds = self.terms.detached && state.dispatcher.has_proposal();
            if holds {
                deliveries.iter().for_each(|it| state.dispatcher.hold_back(LeaseId(it.lease)));
            }
            Ok((
                deliveries,
                holds.then(|| self.dispatch.propose(state, Vec::new(), now)).transpose()?,
            ))
        })?;
        load.keep_for(deliveries.iter_mut().flat_map(|delivery| &mut delivery.runs));
        if let Some(holds) = holds {
            log.accepted(holds).await?;
            self.dispatch.with(|dispatcher, now| {
                deliveries
                    .retain(|it| dispatcher.hand_out(LeaseId(it.lease), self.terms.lease, now))
            })?;
        }
        Ok(deliveries)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        // A dispatcher that has closed has no members to lose.
        let _ = self.dispatch.with_state(|state, now| {
            match self.parting.load(Ordering::Relaxed) {
                true => state.dispatcher.leave(self.id, now),
                false => state.dispatcher.lose(self.id, now),
            }
            state.bells.remove(&self.id);
            if self.terms.detached {
                state.last_caller = Some((now.instant, self.terms.identity.clone()));
            }
            Ok(())
        });
    }
}
