//! Real threads that run one at a time, in an order that the seed picks, on a simulated clock.
//!
//! The thread that holds the baton runs until it waits or wakes another. Time jumps to the next
//! deadline when nobody can run, so a run costs only its work. Threads belong to a [`Process`],
//! which has a wall clock of its own and can be frozen: for a while, as by `SIGSTOP`, or for good.

use std::{
    cell::Cell,
    sync::{
        Mutex, MutexGuard, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use fastrand::Rng;

use crate::intercept::{real_wait, real_wake};

/// What the steady clock and the wall clock read when a run begins.
const STEADY_START: Duration = Duration::from_secs(1000);
const WALL_START: Duration = Duration::from_secs(1_800_000_000);
/// Reading a clock takes this long, so that a loop which watches one ends.
const READING: Duration = Duration::from_micros(1);
/// A clock this far ahead is one that no replica set may believe.
pub const WILD_SKEW_MS: i64 = 3_600_000;

static SCHEDULER: OnceLock<Mutex<Scheduler>> = OnceLock::new();

thread_local! {
    static OWN: Cell<Option<ThreadId>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Ready,
    /// Off its core until its deadline, wherever it was.
    Preempted,
    Sleeping,
    /// Until someone wakes this address.
    Waiting(usize),
    /// Until every other thread is at rest.
    Patient,
    Finished,
}

struct Thread {
    process: Process,
    state: State,
    deadline: Option<Duration>,
    baton: &'static AtomicU32,
    /// What the C library calls it.
    handle: usize,
}

#[derive(Default)]
struct Slot {
    host: usize,
    is_frozen: bool,
}

struct Scheduler {
    random: Rng,
    now: Duration,
    threads: Vec<Thread>,
    processes: Vec<Slot>,
    /// How far each host's wall clock is ahead.
    skews_ms: [i64; 4],
    /// The latest time that any wall clock has shown, but for a wild one.
    latest_wall: Duration,
    /// The chance that a thread which wakes another is taken off its core for a while.
    stall_chance: f64,
}

/// Makes the calling thread the first of a simulation, on host 0.
pub fn begin(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut scheduler = Scheduler {
        stall_chance: [0.0, 0.002, 0.02][random.usize(..3)],
        random,
        now: STEADY_START,
        threads: Vec::new(),
        processes: vec![Slot::default()],
        skews_ms: [0; 4],
        latest_wall: WALL_START,
    };
    let first = scheduler.add(Process(0));
    scheduler.threads[first.0].baton.store(1, Ordering::Release);
    SCHEDULER.get_or_init(|| scheduler.into());
    enter(first);
}

pub fn is_simulated() -> bool {
    OWN.get().is_some()
}

/// Only the holder of the baton takes this lock, so it never waits.
fn scheduler() -> MutexGuard<'static, Scheduler> {
    SCHEDULER.get().expect("the simulation has begun").lock().expect("a panic ends the run")
}

fn own() -> ThreadId {
    OWN.get().expect("this thread is simulated")
}

impl Scheduler {
    fn add(&mut self, process: Process) -> ThreadId {
        let baton = Box::leak(Box::default());
        self.threads.push(Thread {
            process,
            state: State::Ready,
            deadline: None,
            baton,
            handle: 0,
        });
        ThreadId(self.threads.len() - 1)
    }

    fn host(&self) -> usize {
        self.processes[self.threads[own().0].process.0].host
    }

    /// The thread to run next, after as much time as that takes.
    fn pick(&mut self) -> Option<ThreadId> {
        loop {
            let (mut picked, mut ready, mut patient) = (None, 0, None);
            let (mut soonest, mut is_calm) = (None::<Duration>, true);
            for (id, thread) in self.threads.iter().enumerate() {
                if self.processes[thread.process.0].is_frozen {
                    continue;
                }
                if thread.state == State::Ready || thread.deadline.is_some_and(|at| at <= self.now)
                {
                    ready += 1;
                    picked = if self.random.usize(..ready) == 0 { Some(id) } else { picked };
                }
                soonest = soonest.into_iter().chain(thread.deadline).min();
                patient = patient.or((thread.state == State::Patient).then_some(id));
                is_calm &= thread.state != State::Preempted;
            }
            match picked.or(patient.filter(|_| is_calm)) {
                Some(id) => return Some(ThreadId(id)),
                None => self.now = soonest?,
            }
        }
    }
}

/// Gives up the baton until `state` ends or `timeout` has passed. False after a timeout.
pub fn wait(state: State, timeout: Option<Duration>) -> bool {
    let (own, mut all) = (own(), scheduler());
    all.threads[own.0].deadline = timeout.and_then(|timeout| all.now.checked_add(timeout));
    all.threads[own.0].state = state;
    let next = all.pick().map(|next| (next, all.threads[next.0].baton));
    let own_baton = all.threads[own.0].baton;
    drop(all);
    let (next, baton) = next.expect("some thread can go on");
    if next != own {
        baton.store(1, Ordering::Release);
        real_wake(baton);
        take(own_baton);
    }
    let thread = &mut scheduler().threads[own.0];
    thread.deadline = None;
    std::mem::replace(&mut thread.state, State::Ready) == State::Ready
}

fn take(baton: &AtomicU32) {
    while baton.swap(0, Ordering::Acquire) == 0 {
        real_wait(baton);
    }
}

/// Wakes up to `most` of the threads that wait at `address`, any of which may run before this one.
pub fn wake(address: usize, most: usize) -> usize {
    let mut all = scheduler();
    let waiting = all.threads.iter_mut().filter(|it| it.state == State::Waiting(address));
    let woken = waiting.take(most).map(|thread| thread.state = State::Ready).count();
    let (draw, stall) = (all.random.f64(), Duration::from_micros(all.random.u64(..5000)));
    let stall_chance = all.stall_chance;
    drop(all);
    if draw < stall_chance {
        wait(State::Preempted, Some(stall));
    } else if draw > 0.9 {
        wait(State::Ready, None);
    }
    woken
}

/// A thread that is about to be created, and the baton that it must wait for.
#[derive(Debug)]
pub struct Newborn(pub ThreadId, &'static AtomicU32);

pub fn conceive() -> Newborn {
    let mut all = scheduler();
    let process = all.threads[own().0].process;
    let id = all.add(process);
    Newborn(id, all.threads[id.0].baton)
}

pub fn name(thread: ThreadId, handle: usize) {
    scheduler().threads[thread.0].handle = handle;
}

impl Newborn {
    /// Runs `work` in its turns. The thread then stays, as its end would race with the others.
    pub fn live(self, work: impl FnOnce()) -> ! {
        while self.1.load(Ordering::Acquire) == 0 {
            real_wait(self.1);
        }
        enter(self.0);
        work();
        let mut all = scheduler();
        let joiner = State::Waiting(all.threads[self.0.0].handle);
        let joiners = all.threads.iter_mut().filter(|thread| thread.state == joiner);
        joiners.for_each(|thread| thread.state = State::Ready);
        drop(all);
        wait(State::Finished, None);
        unreachable!("a finished thread is never picked")
    }
}

fn enter(id: ThreadId) {
    OWN.set(Some(id));
    let baton = scheduler().threads[id.0].baton;
    take(baton);
}

pub fn join(handle: usize) {
    let is_finished = |thread: &Thread| thread.handle == handle && thread.state == State::Finished;
    if !scheduler().threads.iter().any(is_finished) {
        wait(State::Waiting(handle), None);
    }
}

/// The source of every choice in a run.
pub fn dice() -> Rng {
    scheduler().random.fork()
}

pub fn steady_time() -> Duration {
    let mut all = scheduler();
    all.now += READING;
    all.now
}

/// As the calling thread's host has it.
pub fn wall_time() -> Duration {
    let mut all = scheduler();
    all.now += READING;
    let (right, skew_ms) = (WALL_START + all.now - STEADY_START, all.skews_ms[all.host()]);
    let skew = Duration::from_millis(skew_ms.unsigned_abs());
    let time = if skew_ms < 0 { right - skew } else { right + skew };
    if skew_ms < WILD_SKEW_MS {
        all.latest_wall = all.latest_wall.max(time);
    }
    time
}

/// No broker can have a reason to believe in a later time.
pub fn latest_wall_ms() -> u64 {
    wall_time();
    scheduler().latest_wall.as_millis() as u64
}

pub fn elapsed() -> Duration {
    scheduler().now - STEADY_START
}

pub fn host() -> usize {
    scheduler().host()
}

pub fn skew_clock(host: usize, ahead_ms: i64) {
    scheduler().skews_ms[host] = ahead_ms;
}

impl Process {
    pub fn spawn(host: usize, main: impl FnOnce() + Send + 'static) -> Self {
        std::thread::spawn(main);
        let mut all = scheduler();
        let process = Self(all.processes.len());
        all.processes.push(Slot { host, is_frozen: false });
        all.threads.last_mut().expect("it was just made").process = process;
        process
    }

    /// Stops its threads at their next waits, where none holds a lock that others share.
    pub fn freeze(self) {
        wait(State::Patient, None);
        scheduler().processes[self.0].is_frozen = true;
    }

    pub fn thaw(self) {
        scheduler().processes[self.0].is_frozen = false;
    }
}
