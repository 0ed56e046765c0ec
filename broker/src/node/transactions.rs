//! Deciding, checking and listing transactions.
//!
//! The ledger holds only the open ones. How a closed one ended is read from the log: a rollback
//! leaves an event in the journal, and a half message without one was committed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use apogee_proto::v1::{self, Verdict};
use apogee_storage::{MessageNumber, QueueId, Store, TopicId};

use super::{Node, reads, send::refusal};
use crate::engine::{
    Error, Ledger, QueueKind, Result,
    copies::Copies,
    excerpt::{Room, Single, singles},
    ledger::OpenTransaction,
    limits::{self, LISTED_MAX},
    record::{Event, EventKind},
};

const COMMITTED_BYTES_MAX: usize = 4 << 20;
/// How many open transactions a checker looks at between pauses.
const CHECKER_STRIDE: usize = 8192;
const CHECKER_PAUSE_MS: std::ops::Range<u64> = 50..150;

/// One decision of a request.
#[derive(Clone, Copy, Debug)]
struct Decision {
    index: u32,
    number: MessageNumber,
    commit: bool,
}

/// A decision on an open transaction, with where its half message lies.
type Aimed = (Decision, QueueId, u64);

impl Node {
    /// Only the transactions that `may_decide` picks, by topic and sender, are known.
    pub async fn decide(
        &self,
        request: v1::DecideRequest,
        may_decide: impl Fn(&Ledger, TopicId, &str) -> bool + Send + 'static,
    ) -> Result<v1::DecideResponse> {
        let decisions =
            (0..).zip(&request.decisions).map(|(index, decision)| match decision.verdict() {
                Verdict::Unspecified => Err(Error::InvalidArgument(
                    "a decision needs a verdict: commit or rollback".into(),
                )),
                verdict => Ok(Decision {
                    index,
                    number: MessageNumber(decision.transaction),
                    commit: verdict == Verdict::Commit,
                }),
            });
        let decisions = decisions.collect::<Result<Vec<_>>>()?;

        self.log.catch_up().await?;
        let (mut open, mut closed) = (BTreeMap::<_, Vec<Aimed>>::new(), Vec::new());
        {
            let (ledger, mut seen) = (self.log.ledger(), BTreeSet::new());
            for decision in decisions {
                match ledger
                    .transactions()
                    .get(&decision.number)
                    .filter(|half| may_decide(&ledger, half.topic, &half.user))
                    .filter(|_| seen.insert(decision.number))
                {
                    Some(half) => open.entry(half.topic).or_default().push((
                        decision,
                        half.queue,
                        half.offset,
                    )),
                    None => closed.push(decision),
                }
            }
        }
        for (topic, decisions) in open {
            self.decide_open(topic, decisions, &mut closed).await.map_err(Error::midway)?;
        }
        if closed.is_empty() {
            let decided = self.log.sequence(|_| Ok(v1::DecideResponse::default()));
            return self.confirm(decided.map_err(Error::midway)?).await;
        }

        self.log.perform(|_| Ok(())).await.map_err(Error::midway)?;
        closed.sort_by_key(|decision| decision.index);
        let log = self.log.clone();
        let job = move |store: &Store| {
            let mut refusals = Vec::new();
            for Decision { index, number, commit } in closed {
                // Below the low mark, the event of its rollback may be gone.
                let is_half = |&(topic, queue, offset): &(TopicId, _, _)| {
                    let ledger = log.ledger();
                    let decided = may_decide(&ledger, topic, "")
                        && ledger.topic(topic).is_some_and(|it| it.bounds(queue).contains(offset))
                        && !ledger.transactions().contains_key(&number);
                    decided && matches!(QueueKind::of(queue), QueueKind::Halves(_))
                };
                let half = store.locate(number)?.filter(is_half);
                let error = match half
                    .map(|(topic, queue, offset)| was_committed(store, topic, queue, offset))
                    .transpose()?
                    .filter(|_| half.as_ref().is_some_and(is_half))
                {
                    Some(committed) if committed == commit => continue,
                    Some(committed) => Error::DecisionConflict {
                        transaction: number,
                        decided: if committed { "committed" } else { "rolled back" },
                    },
                    None => Error::NoTransaction(number),
                };
                refusals.push(refusal((index, error)));
            }
            Ok(v1::DecideResponse { refusals })
        };
        self.log.read_cold(job).await
    }

    /// Sequences `decisions` in order. Those that another request beats to it are added to `closed`.
    async fn decide_open(
        &self,
        topic: TopicId,
        mut decisions: Vec<Aimed>,
        closed: &mut Vec<Decision>,
    ) -> Result<()> {
        while !decisions.is_empty() {
            let halves: Vec<_> = decisions
                .iter()
                .filter(|(decision, ..)| decision.commit)
                .map(|&(_, queue, offset)| (queue, offset))
                .collect();
            let oldest = decisions.iter().min_by_key(|(decision, ..)| decision.number);
            let recent = oldest
                .is_some_and(|&(_, queue, offset)| self.log.store.is_recent(topic, queue, offset));
            let job = move |store: &Store| {
                reads::fetch(store, topic, halves, &mut Room::new(COMMITTED_BYTES_MAX))
            };
            let is_closed =
                |(it, ..): &Aimed| !self.log.ledger().transactions().contains_key(&it.number);
            let halves = match self.log.read(recent, job).await {
                Err(Error::Deleted { .. }) if decisions.iter().any(is_closed) => Vec::new(),
                halves => halves?,
            };
            let bytes = halves.iter().map(|run| run.batch.len()).sum();
            self.log.check_room_for_copies(bytes)?;
            let mut permit = Some(self.log.admit(bytes).await?);

            let (mut copies, mut numbers, mut halves) =
                (Copies::default(), Vec::new(), singles(&halves));
            for &(Decision { number, commit, .. }, queue, offset) in &decisions {
                if !commit {
                    copies.event(Event {
                        kind: EventKind::RolledBack.into(),
                        queue: queue.0,
                        offset,
                        ..Default::default()
                    });
                } else if let Some(half) = halves.next() {
                    copies.release(queue, number, &half.view());
                } else {
                    break;
                }
                numbers.push(number);
            }
            numbers.sort_unstable();
            let runs = copies.into_runs();
            let _ = self.log.sequence_with(&mut permit, |sequencer| {
                if !numbers.is_empty() && sequencer.decide(topic, &numbers, runs) {
                    decisions.drain(..numbers.len());
                } else {
                    let beaten = |(decision, ..): &mut Aimed| {
                        !sequencer.ledger().transactions().contains_key(&decision.number)
                    };
                    closed.extend(decisions.extract_if(.., beaten).map(|(decision, ..)| decision));
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Finds checks for the transactions that `answerable` picks, under the ledger's lock.
    pub fn checker_of(
        self: &Arc<Self>,
        answerable: impl Fn(&Ledger, &OpenTransaction) -> bool + Send + Sync + 'static,
    ) -> Checker {
        let (node, answerable) = (self.clone(), Box::new(answerable));
        Checker { node, answerable, from: MessageNumber(0), due: VecDeque::new() }
    }

    pub async fn list_transactions(
        &self,
        request: v1::ListTransactionsRequest,
    ) -> Result<v1::ListTransactionsResponse> {
        let limit = limits::check_count("the limit", request.limit.into(), 0, LISTED_MAX)? as usize;
        self.log.catch_up().await?;
        let (mut response, mut listed, now) =
            (v1::ListTransactionsResponse::default(), Vec::new(), self.log.now().time);
        {
            let ledger = self.log.ledger();
            let only = (!request.topic.is_empty())
                .then(|| ledger.topic_named(&request.topic))
                .transpose()?;
            for (&number, open) in ledger
                .transactions()
                .iter()
                .filter(|(_, open)| only.is_none_or(|only| only.id() == open.topic))
            {
                let parked = open.is_parked(&self.settings, now);
                response.open += 1;
                response.parked += u64::from(parked);
                if listed.len() < limit && (parked || !request.only_parked) {
                    let name = ledger
                        .topic(open.topic)
                        .expect("its transactions end with a topic")
                        .spec
                        .name
                        .clone();
                    listed.push((number, open.clone(), name, parked));
                }
            }
        }
        let job = move |store: &Store| {
            for (number, open, name, parked) in listed {
                response.transactions.push(v1::OpenTransaction {
                    transaction: number.0,
                    producer_group: open.producer_group.to_string(),
                    checks: open.checks,
                    parked,
                    message: Some(reads::fetch_head(
                        store,
                        open.topic,
                        &name,
                        open.queue,
                        open.offset,
                    )?),
                });
            }
            Ok(response)
        };
        self.log.read_cold(job).await
    }
}

/// How the closed transaction of a half message ended.
pub(super) fn was_committed(
    store: &Store,
    topic: TopicId,
    queue: QueueId,
    offset: u64,
) -> Result<bool> {
    Ok(!reads::events(store, topic, queue, offset)?
        .iter()
        .any(|(_, event)| event.kind() == EventKind::RolledBack))
}

/// Finds checks for one live producer. Only a check that a producer takes is counted, and as the
/// checkers of a group pause at random, they take turns.
pub struct Checker {
    node: Arc<Node>,
    answerable: Box<Answerable>,
    from: MessageNumber,
    due: VecDeque<MessageNumber>,
}

type Answerable = dyn Fn(&Ledger, &OpenTransaction) -> bool + Send + Sync;

impl std::fmt::Debug for Checker {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Checker").field("due", &self.due).finish_non_exhaustive()
    }
}

impl Checker {
    pub async fn next(&mut self) -> Result<v1::Check> {
        loop {
            let Some(number) = self.due.pop_front() else {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(CHECKER_PAUSE_MS))).await;
                self.find_due();
                continue;
            };
            let log = &self.node.log;
            let checked = log.perform(|sequencer| {
                let ledger = sequencer.ledger();
                if !ledger
                    .transactions()
                    .get(&number)
                    .is_some_and(|open| (self.answerable)(ledger, open))
                {
                    return Ok(None);
                }
                let Some(count) = sequencer.check(number) else { return Ok(None) };
                let open = sequencer.ledger().transactions()[&number].clone();
                Ok(sequencer
                    .ledger()
                    .topic(open.topic)
                    .map(|topic| (count, topic.spec.name.clone(), open)))
            });
            if let Some((count, name, open)) = checked.await? {
                let run = log
                    .read_cold(move |store| {
                        reads::fetch_one(store, open.topic, open.queue, open.offset)
                    })
                    .await;
                let run = match run {
                    Err(Error::Deleted { .. }) => continue,
                    run => run?,
                };
                return Ok(v1::Check {
                    transaction: number.0,
                    count,
                    message: Some(Single::of(&run).stored(&name)),
                });
            }
        }
    }

    fn find_due(&mut self) {
        let now = self.node.log.now().time;
        let ledger = self.node.log.ledger();
        let mut open = ledger.transactions().range(self.from..);
        for (&number, open) in open.by_ref().take(CHECKER_STRIDE) {
            if open.wants_check(&self.node.settings, now) && (self.answerable)(&ledger, open) {
                self.due.push_back(number);
            }
        }
        self.from = open.next().map_or(MessageNumber(0), |(&number, _)| number);
    }
}
