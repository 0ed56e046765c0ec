//! Runs whole brokers, alone and in sets of three, on a simulated disk, clock, network and
//! scheduler. One seed decides everything, so it replays a failure exactly.
//!
//! Each run is a process of its own. A [`plan`] says what it has; [`world`] starts the [`host`]s,
//! [`clients`] and [`faults`]; the [`model`] judges. `docs/guarantees.md` has the commands.

#![cfg_attr(not(all(target_os = "linux", target_env = "gnu")), no_main)]
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod audit;
mod clients;
mod disk;
mod faults;
mod host;
mod intercept;
mod model;
mod network;
mod plan;
mod scheduler;
mod trace;
mod world;

use std::{
    collections::BTreeMap,
    io::{self, Write as _},
    process::{Command, ExitCode, Output},
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Instant,
};

use clap::Parser;
use parking_lot::Mutex;

/// Tells a process that it is one run, and which. Its width is fixed, as it shifts the stack.
const RUN: &str = "SIMULATED_RUN";
const CPU_SECONDS_MAX: u64 = 120;
const FAILURES_MAX: usize = 20;

/// Simulates brokers under faults. A single run prints its story.
#[derive(Debug, Parser)]
struct Args {
    /// The first run's seed
    #[arg(long, env = "FAULT_SEED", default_value_t = 1)]
    seed: u64,
    /// How many runs, with consecutive seeds
    #[arg(long, env = "FAULT_ROUNDS", default_value_t = 1)]
    runs: u64,
    /// 1 or 3
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=3))]
    nodes: u8,
    /// How many runs at once
    #[arg(long, default_value_t = thread::available_parallelism().map_or(1, Into::into))]
    jobs: usize,
}

fn main() -> io::Result<ExitCode> {
    if let Ok(run) = std::env::var(RUN) {
        let (nodes, seed) = run.split_once(' ').expect("two numbers");
        simulate(nodes.parse().expect("a number"), seed.parse().expect("a number"));
    }
    let args = Args::parse();
    intercept::fix_addresses()?;
    let passed = if args.runs == 1 {
        let run = args.run(args.seed)?;
        io::stdout().write_all(&run.stdout)?;
        run.status.success()
    } else {
        args.sweep()?
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn simulate(nodes: usize, seed: u64) -> ! {
    intercept::confine(CPU_SECONDS_MAX);
    scheduler::begin(seed);
    trace::begin();
    // The first thread's stack lies wherever the program's path has left it.
    _ = thread::spawn(move || world::run(nodes)).join();
    trace::end(None)
}

impl Args {
    fn run(&self, seed: u64) -> io::Result<Output> {
        let mut command = Command::new("/proc/self/exe");
        command.env_clear().env(RUN, format!("{} {seed:020}", self.nodes)).output()
    }

    fn sweep(&self) -> io::Result<bool> {
        let (began, next) = (Instant::now(), AtomicU64::new(0));
        let (tallies, failures) = (Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
        let work = || {
            while failures.lock().len() < FAILURES_MAX
                && let nth = next.fetch_add(1, Ordering::Relaxed)
                && nth < self.runs
            {
                let (seed, run) = (self.seed + nth, self.run(self.seed + nth)?);
                let story = String::from_utf8_lossy(&run.stdout);
                let counts = story.lines().filter_map(|line| line.strip_prefix(trace::TALLY));
                for (count, what) in counts.filter_map(|count| count.split_once(' ')) {
                    let count: u64 = count.parse().expect("a number");
                    *tallies.lock().entry(what.to_owned()).or_default() += count;
                }
                if !run.status.success() {
                    let cause = story.lines().last().map_or(run.status.to_string(), Into::into);
                    println!("--nodes {} --seed {seed} failed: {cause}", self.nodes);
                    failures.lock().push(seed);
                }
            }
            io::Result::Ok(())
        };
        thread::scope(|scope| {
            let jobs: Vec<_> = (0..self.jobs).map(|_| scope.spawn(work)).collect();
            jobs.into_iter().try_for_each(|job| job.join().expect("it does not panic"))
        })?;
        tallies.lock().iter().for_each(|(what, count): (_, &u64)| println!("{count:>12} {what}"));
        let (runs, failed) = (next.into_inner().min(self.runs), failures.lock().len());
        println!("{runs} runs in {:.0?}, of which {failed} failed", began.elapsed());
        Ok(failed == 0)
    }
}
