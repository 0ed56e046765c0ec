//! Runs dispatchers: one task each for its scans, timeouts and dead letters.
//!
//! Consumers call the dispatcher themselves, under its lock, and load their own deliveries. Its
//! proposals are sequenced under that lock too, so they reach the log in order.
//!
//! Locks are taken in this order: [`Dispatches`], a dispatcher, then the sequencer or the ledger.

mod burials;
mod consumer;
mod scans;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::{Run, TopicId};
pub use consumer::Consumer;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{
    log::{Log, Pending},
    meters::Tally,
};
use crate::engine::{
    Dispatcher, Error, Generation, Ledger, Result,
    clock::Now,
    dispatcher::{Burial, Identity, LeaseId, MemberId, Scan},
    filter::Filter,
    ledger::SubscriptionName,
    record::EventKind,
};

/// How long a caller of unary receives counts as a member after each call, and how long an idle
/// dispatcher is kept.
const LINGER: Duration = Duration::from_secs(10);
/// How long progress that no client waits for may stay unlogged.
const LAZY: Duration = Duration::from_millis(200);
/// How long answers that hold up no consumer wait for others, to share an entry and a sync.
const GATHERING: Duration = Duration::from_millis(5);

/// The running dispatchers.
#[derive(Debug, Default)]
pub struct Dispatches {
    running: Mutex<BTreeMap<Generation, Arc<Dispatch>>>,
    /// Above every lease id of those that have ended.
    next_lease: AtomicU64,
}

/// While this is held, no dispatcher starts or ends and no member joins.
pub struct Registry<'a> {
    running: MutexGuard<'a, BTreeMap<Generation, Arc<Dispatch>>>,
    dispatches: &'a Arc<Dispatches>,
}

#[derive(Debug)]
pub struct Dispatch {
    pub generation: Generation,
    log: Arc<Log>,
    topic: TopicId,
    /// The group, the topic and the broadcast member.
    names: [String; 3],
    filter: Arc<Filter>,
    tally: Arc<Tally>,
    /// What was sequenced before it started.
    basis: Pending<()>,
    state: Mutex<State>,
    chores: Notify,
    /// Signalled each time the task runs out of work.
    quiet: Notify,
    /// Burials that wait for room take turns.
    burial_turn: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct State {
    dispatcher: Dispatcher,
    bells: BTreeMap<MemberId, Arc<Notify>>,
    closed: Option<Error>,
    /// When the sleeping task will wake by itself. `None` while it works.
    wakes_at: Option<Instant>,
    unlogged_since: Option<Instant>,
    gathering_until: Instant,
    last_caller: Option<(Instant, Arc<Identity>)>,
}

impl Dispatches {
    pub fn lock(self: &Arc<Self>) -> Registry<'_> {
        Registry { running: self.running.lock(), dispatches: self }
    }

    pub fn get(&self, generation: Generation) -> Option<Arc<Dispatch>> {
        self.running.lock().get(&generation).cloned()
    }

    /// Call it with the list locked.
    fn note_end(&self, dispatcher: &Dispatcher) {
        self.next_lease.fetch_max(dispatcher.next_lease().0, Ordering::Relaxed);
    }

    pub fn close_all(&self, error: &Error) {
        std::mem::take(&mut *self.running.lock())
            .values()
            .for_each(|dispatch| dispatch.close(error.clone()));
    }
}

impl Registry<'_> {
    pub fn get(&self, generation: Generation) -> Option<&Dispatch> {
        self.running.get(&generation).map(Arc::as_ref)
    }

    /// The dispatcher of `generation`, which is started if need be.
    pub fn open(&mut self, log: &Arc<Log>, generation: Generation) -> Result<Arc<Dispatch>> {
        if let Some(dispatch) = self.running.get(&generation) {
            return Ok(dispatch.clone());
        }
        let now = log.now();
        let found = log.sequence(|sequencer| {
            let ledger = sequencer.ledger();
            let subscription = ledger.generation(generation)?;
            let names = [
                &ledger.group_of(subscription).name,
                &ledger.topic_of(subscription).spec.name,
                &subscription.member,
            ];
            let mut dispatcher = Dispatcher::new(ledger, subscription, now);
            dispatcher.issue_from(LeaseId(self.dispatches.next_lease.load(Ordering::Relaxed)));
            Ok((
                dispatcher,
                subscription.topic,
                names.map(Clone::clone),
                subscription.filter().cloned(),
                log.meters.tally(subscription.id),
            ))
        });
        let ((dispatcher, topic, names, filter, tally), basis) = found?.split();
        let state = State {
            dispatcher,
            bells: BTreeMap::new(),
            closed: None,
            wakes_at: None,
            unlogged_since: None,
            gathering_until: now.instant,
            last_caller: None,
        };
        let dispatch = Arc::new(Dispatch {
            generation,
            log: log.clone(),
            topic,
            names,
            filter: Arc::new(Filter::new(filter.as_ref())?),
            tally,
            basis,
            state: Mutex::new(state),
            chores: Notify::new(),
            quiet: Notify::new(),
            burial_turn: Default::default(),
        });
        self.running.insert(generation, dispatch.clone());
        tokio::spawn(dispatch.clone().run(self.dispatches.clone()));
        Ok(dispatch)
    }

    /// Ends the dispatcher of `generation`, unless someone consumes through it: then it says who.
    pub fn vacate(&mut self, log: &Log, generation: Generation) -> std::result::Result<(), String> {
        if let Some(dispatch) = self.running.get(&generation) {
            let state = dispatch.state.lock();
            if let Some(consumer) = state.dispatcher.any_consumer() {
                return Err(format!("as {consumer} is"));
            }
            if let Some((_, caller)) =
                state.last_caller.as_ref().filter(|(called, _)| called.elapsed() < LINGER)
            {
                return Err(format!("as {caller} did within the last {} s", LINGER.as_secs()));
            }
        } else {
            let now = log.now();
            let holder = |ledger: &Ledger| {
                Dispatcher::logged_holder(ledger.generation(generation).ok()?, now)
            };
            log.peek(holder).map_or(Ok(()), |holder| Err(format!("as {holder} is")))?;
        }
        self.running.remove(&generation).inspect(|dispatch| dispatch.close(Error::Moved));
        Ok(())
    }

    /// Ends the dispatchers whose generation has ended.
    pub fn close_orphans(&mut self, log: &Log) {
        let fate = |ledger: &Ledger, dispatch: &Dispatch| {
            ledger.generation(dispatch.generation).err()?;
            let name = dispatch.name();
            let found = ledger.topic_named(name.topic).and(ledger.group_named(name.group));
            Some(found.err().unwrap_or_else(|| {
                ledger.find_subscription(name).map_or(name.not_found(), |_| Error::Moved)
            }))
        };
        self.running.retain(|_, dispatch| {
            log.peek(|ledger| fate(ledger, dispatch)).map(|error| dispatch.close(error)).is_none()
        });
    }
}

impl Dispatch {
    pub(super) fn name(&self) -> SubscriptionName<'_> {
        let [group, topic, member] = &self.names;
        SubscriptionName { group, topic, member }
    }

    /// Waits until the dispatcher knows of every message that was confirmed before this call.
    pub async fn catch_up(&self) -> Result<()> {
        self.log.applied(self.basis.clone()).await?;
        self.log.catch_up().await?;
        self.refresh()
    }

    /// No longer counts the last caller as a member, if it is the one that `is_meant` picks.
    pub fn forget_caller(&self, is_meant: impl Fn(&Identity) -> bool) {
        let last_caller = &mut self.state.lock().last_caller;
        last_caller.take_if(|(_, caller)| is_meant(caller));
    }

    /// Finds what the dispatcher must know to judge `answers`, if they are to an earlier one.
    pub async fn prepare_for(&self, answers: &[v1::Answer]) -> Result<()> {
        let scans = self.state.lock().dispatcher.identifying_scans(answers);
        if scans.is_empty() {
            return Ok(());
        }
        let queues: BTreeSet<_> = scans.iter().map(|scan| scan.queue).collect();
        self.scan(scans).await?;
        for queue in queues {
            while let Some(scan) =
                self.with(|dispatcher, now| dispatcher.restoring_scan(queue, now))?
            {
                self.scan(vec![scan]).await?;
                tokio::task::consume_budget().await;
            }
        }
        Ok(())
    }

    fn refresh(&self) -> Result<()> {
        self.with(|dispatcher, now| dispatcher.refresh(&self.log.ledger(), now))
    }

    /// Calls the dispatcher, and wakes whoever has work after that.
    pub fn with<T>(&self, call: impl FnOnce(&mut Dispatcher, Now) -> T) -> Result<T> {
        self.with_state(|state, now| Ok(call(&mut state.dispatcher, now)))
    }

    /// As [`Self::with`], and logs all that has changed.
    pub fn with_logged<T>(
        &self,
        call: impl FnOnce(&mut Dispatcher, Now) -> T,
    ) -> Result<Pending<T>> {
        self.with_state(|state, now| {
            let result = call(&mut state.dispatcher, now);
            Ok(self.propose(state, Vec::new(), now)?.map(|()| result))
        })
    }

    /// As [`Self::with_logged`], but it logs a moment later, with whatever else has come by then.
    pub async fn with_gathered<T>(
        &self,
        call: impl FnOnce(&mut Dispatcher, Now) -> T,
    ) -> Result<Pending<T>> {
        let (result, until) = self.with_state(|state, now| {
            if state.gathering_until <= now.instant {
                state.gathering_until = now.instant + GATHERING;
            }
            Ok((call(&mut state.dispatcher, now), state.gathering_until))
        })?;
        tokio::time::sleep_until(until.into()).await;
        self.with_logged(|_, _| result).map_err(Error::midway)
    }

    fn with_state<T>(&self, call: impl FnOnce(&mut State, Now) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        let now = self.log.now();
        let result = call(&mut state, now);
        while let Some(member) = state.dispatcher.poll_call() {
            state.bells[&member].notify_one();
        }
        if state.dispatcher.has_proposal() {
            state.unlogged_since.get_or_insert(now.instant);
        }
        let sooner = |planned| state.next_timeout().is_some_and(|timeout| timeout < planned);
        if state.wakes_at.is_some_and(|planned| state.dispatcher.has_chores() || sooner(planned)) {
            state.wakes_at = None;
            self.chores.notify_one();
        }
        result
    }

    fn propose(&self, state: &mut State, letters: Vec<Run>, now: Now) -> Result<Pending<()>> {
        state.unlogged_since = None;
        let proposal = state.dispatcher.take_proposal(now);
        let failures = proposal.events.iter().filter(|event| event.kind() == EventKind::Failed);
        self.tally.failed.add(failures.count() as u64);
        self.tally.acked.add(state.dispatcher.take_acked());
        self.log.sequence(|sequencer| sequencer.advance(self.generation, proposal, letters))
    }

    fn close(&self, error: Error) {
        let mut state = self.state.lock();
        if state.closed.is_none() {
            // This fails only if the generation or the log has ended, and then nothing is owed.
            let _ = self.propose(&mut state, Vec::new(), self.log.now());
            state.closed = Some(error);
        }
        state.bells.values().for_each(|bell| bell.notify_one());
        self.chores.notify_one();
    }

    async fn run(self: Arc<Self>, dispatches: Arc<Dispatches>) {
        let Err(error) = self.work(&dispatches).await else { return };
        if let Error::Storage(_) = error {
            tracing::error!(
                group = self.name().group,
                topic = self.name().topic,
                "delivery stopped: {error}"
            );
        }
        let mut registry = dispatches.lock();
        registry.close_orphans(&self.log);
        registry.running.retain(|_, running| !Arc::ptr_eq(running, &self));
        self.close(error);
        dispatches.note_end(&self.state.lock().dispatcher);
    }

    /// Returns once the dispatcher has been idle for long, and is no longer listed.
    async fn work(self: &Arc<Self>, dispatches: &Dispatches) -> Result<()> {
        let mut watcher = self.log.watch(Some(self.topic));
        self.catch_up().await?;
        loop {
            if watcher.take_change() {
                self.refresh()?;
            }
            let (scans, burial, wakes_at) =
                self.with_state(|state, now| self.poll_work(state, now))?;
            if !scans.is_empty() {
                self.scan(scans).await?;
            }
            match burial {
                Some(burial) if self.lacks_room_for(&burial) => {
                    tokio::spawn(self.clone().bury_later(burial));
                }
                Some(burial) => self.bury(burial).await?,
                None => {}
            }
            let Some(wakes_at) = wakes_at else {
                tokio::task::consume_budget().await;
                continue;
            };
            self.quiet.notify_waiters();
            tokio::select! {
                biased;
                () = watcher.changed() => {
                    self.state.lock().wakes_at = None;
                    self.refresh()?;
                }
                () = self.chores.notified() => {}
                () = tokio::time::sleep_until(wakes_at.into()) => if self.retire(dispatches) {
                    return Ok(());
                },
            }
        }
    }

    /// The work to do now, or else when to look again.
    fn poll_work(
        &self,
        state: &mut State,
        now: Now,
    ) -> Result<(Vec<Scan>, Option<Burial>, Option<Instant>)> {
        let lease_ended = state.dispatcher.handle_timeouts(now);
        if lease_ended || state.unlogged_since.is_some_and(|since| now.instant >= since + LAZY) {
            let _ = self.propose(state, Vec::new(), now)?;
        }
        let (scans, burial) = (state.dispatcher.poll_scans(now), state.dispatcher.poll_burial(now));
        let idle = scans.is_empty() && burial.is_none();
        state.wakes_at =
            idle.then(|| state.next_timeout().into_iter().fold(now.instant + LINGER, Instant::min));
        Ok((scans, burial, state.wakes_at))
    }

    fn retire(self: &Arc<Self>, dispatches: &Dispatches) -> bool {
        let mut running = dispatches.running.lock();
        let state = self.state.lock();
        let called =
            state.last_caller.as_ref().is_some_and(|(called, _)| called.elapsed() < LINGER);
        // The list and this task hold the only two references to one that nobody is about to use.
        let unused = Arc::strong_count(self) == 2 && state.closed.is_none();
        let idle =
            unused && !called && state.dispatcher.is_idle() && !state.dispatcher.has_proposal();
        dispatches.note_end(&state.dispatcher);
        idle && running.remove(&self.generation).is_some()
    }

    async fn scan(&self, mut scans: Vec<Scan>) -> Result<()> {
        let (topic, filter) = (self.topic, self.filter.clone());
        let starts = scans.iter().map(|scan| (scan.queue, scan.offsets.start));
        // A level's postings may lie in any file of the index.
        let recent = scans.iter().all(|scan| scan.level().is_none())
            && self.log.is_recent(topic, &filter, starts);
        let job = move |store: &_| {
            for scan in &mut scans {
                scans::run(store, topic, &filter, scan)?;
            }
            Ok(scans)
        };
        let scans = match self.log.read(recent, job).await {
            Err(Error::Deleted { .. }) => return self.refresh(),
            scans => scans?,
        };
        self.with(|dispatcher, now| {
            scans.into_iter().for_each(|scan| dispatcher.scanned(scan, now))
        })
    }
}

impl State {
    fn next_timeout(&self) -> Option<Instant> {
        self.unlogged_since
            .map(|since| since + LAZY)
            .into_iter()
            .chain(self.dispatcher.next_timeout())
            .min()
    }
}
