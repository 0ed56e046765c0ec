//! A send, from its bytes to its place in the log.

use std::time::Instant;

use apogee_proto::v1;

use super::{Node, Pending};
use crate::engine::{
    Error, Ledger, Result, Sequencer,
    intake::{self, Intake, Terms},
};

/// Long enough for every retry of a client that reuses an id for nothing else.
const RETRY_WINDOW_MS: u64 = 60_000;

/// What it means when a client that numbers no requests repeats a send's ids and bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeats {
    /// It may mean to send them twice, so they are stored again unless the topic has a window.
    Ambiguous,
    /// It is retrying.
    Retries,
}

impl Node {
    /// Checks and sequences a send. Sends are stored in the order in which this returns.
    pub async fn send(
        &self,
        request: v1::SendRequest,
        user: &str,
    ) -> Result<Pending<v1::SendResponse>> {
        self.metered_send(request, user, None).await
    }

    /// As [`Self::send`], for clients that number no requests.
    pub async fn send_unnumbered(
        &self,
        request: v1::SendRequest,
        user: &str,
        repeats: Repeats,
    ) -> Result<Pending<v1::SendResponse>> {
        self.metered_send(request, user, Some(repeats)).await
    }

    async fn metered_send(
        &self,
        request: v1::SendRequest,
        user: &str,
        repeats: Option<Repeats>,
    ) -> Result<Pending<v1::SendResponse>> {
        let (meters, arrived, bytes) = (self.meters(), Instant::now(), request.batch.len());
        let sent = self.sequence_send(request, user, repeats).await;
        let mut pending = sent.inspect_err(|error| meters.count_refusal(error))?;
        meters.sent.add(pending.peek().placements.iter().map(|own| u64::from(own.count)).sum());
        meters.sent_bytes.add(bytes as u64);
        pending.sent_at = Some(arrived);
        Ok(pending)
    }

    async fn sequence_send(
        &self,
        request: v1::SendRequest,
        user: &str,
        repeats: Option<Repeats>,
    ) -> Result<Pending<v1::SendResponse>> {
        Sequencer::check_send(&request)?;
        let v1::SendRequest {
            topic,
            batch,
            queue,
            queues: named,
            mut sequence,
            independent,
            transaction,
        } = request;
        let mut transaction = transaction.map(|own| (own, user));
        self.upkeep.await_room(batch.len()).await;
        let mut permit = Some(self.log.admit(batch.len()).await?);
        // Over how many queues order keys hash, and what becomes of each queue that is named.
        let routing = |ledger: &Ledger| {
            let found = ledger.find_topic(&topic);
            let choose = |&queue: &u32| match found {
                Some(found) => found.check_queue(queue).map(|queue| queue.0),
                None if queue == 0 => Ok(0),
                None => Err(Error::NoTopic(topic.clone())),
            };
            choose(&queue.unwrap_or(0))?;
            let choices: Vec<_> = named.iter().map(choose).collect();
            Ok::<_, Error>((found.map_or(1, |found| found.spec.order_queues), choices))
        };

        // A half message that is sent twice on purpose may have been rolled back the first time.
        let repeats = repeats.filter(|&own| own == Repeats::Retries || transaction.is_none());
        let deduplicating = |ledger: &Ledger| {
            let (repeats, topic) = (repeats?, ledger.find_topic(&topic)?);
            match (topic.spec.dedup_window_ms, repeats) {
                (0, Repeats::Ambiguous) => None,
                (0, Repeats::Retries) => Some((topic.id(), RETRY_WINDOW_MS)),
                (window_ms, _) => Some((topic.id(), window_ms)),
            }
        };

        let mut may_make_way = true;
        // The batch is checked outside the lock, so its topic may be created anew meanwhile.
        loop {
            let (routed, deduplicated, crowded) = self.log.peek(|ledger| {
                let crowded = self.upkeep.crowded(ledger, &topic, batch.len());
                (routing(ledger), deduplicating(ledger), crowded)
            });
            if let Some(topic) = crowded.filter(|_| std::mem::take(&mut may_make_way)) {
                self.upkeep.make_way(topic, batch.len()).await?;
            }
            let routed = routed?;
            let terms = Terms {
                settings: &self.settings,
                now: self.log.now().time,
                order_queues: routed.0,
                queue,
                independent,
                transactional: transaction.is_some(),
            };
            let Intake { runs, any_queue, first_due, routes, refusals } =
                intake::check_each(batch.clone(), terms, &routed.1)?;
            let once = deduplicated.and_then(|(topic, window_ms)| {
                Some((Sequencer::fingerprint(topic, &runs)?, window_ms))
            });
            let sequenced = self.log.sequence_with(&mut permit, |sequencer| {
                if routing(sequencer.ledger())? != routed
                    || deduplicated.is_some() && deduplicating(sequencer.ledger()) != deduplicated
                {
                    return Ok(None);
                }
                if runs.is_empty() {
                    return Ok(Some(Vec::new()));
                }
                let topic = sequencer.ensure_topic(&topic)?;
                sequencer.set_disk_full(self.upkeep.lacking_room(batch.len()));
                let starts = match once {
                    Some(once) => {
                        sequencer.send_unless_seen(topic, runs, any_queue, transaction.take(), once)
                    }
                    None => {
                        sequencer.send(topic, runs, any_queue, sequence.take(), transaction.take())
                    }
                }?;
                first_due.inspect(|&due| self.timers.expect(topic, due));
                Ok(Some(starts))
            });
            if let (Some(starts), pending) = sequenced?.split() {
                let placements = routes.placements(starts);
                let refusals = refusals.into_iter().map(refusal).collect();
                return Ok(pending.map(|()| v1::SendResponse { placements, refusals }));
            }
        }
    }
}

pub(super) fn refusal((index, error): (u32, Error)) -> v1::Refusal {
    v1::Refusal { index, error: Some(error.into()) }
}
