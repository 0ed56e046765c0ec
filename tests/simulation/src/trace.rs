//! The story of a run: what the clients, the faults and the brokers' logs say, in simulated time.
//!
//! It is always written, as a run that wrote less would allocate otherwise and go another way.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, Write as _},
};

use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::{format::Writer, time::FormatTime},
    prelude::*,
};

use crate::scheduler;

/// Begins the lines that count what happened.
pub const TALLY: &str = "tally ";

static STORY: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static TALLIES: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

struct Story;

impl io::Write for Story {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        STORY.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FormatTime for Story {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        write!(line, "{:10.6} host {}", scheduler::elapsed().as_secs_f64(), scheduler::host())
    }
}

/// From here on a panic on any thread ends the run, as the last line of its story.
pub fn begin() {
    let lines = tracing_subscriber::fmt::layer().with_timer(Story).with_target(false);
    let ours = Targets::new().with_target("apogee", Level::INFO);
    tracing_subscriber::registry().with(lines.with_writer(|| Story)).with(ours).init();
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        end(Some(format!("{} ({place})", panic.payload_as_str().unwrap_or_default())))
    }));
}

/// Counts something that runs should reach, so that a rig which has stopped reaching it shows.
pub fn tally(what: &'static str, count: u64) {
    *TALLIES.lock().entry(what).or_default() += count;
}

pub fn end(failure: Option<String>) -> ! {
    let mut story = std::mem::take(&mut *STORY.lock());
    let logged = String::from_utf8_lossy(&story);
    tally("leaders elected", logged.matches("this node leads").count() as u64);
    tally("snapshots installed", logged.matches("the snapshot is installed").count() as u64);
    for (what, count) in TALLIES.lock().iter() {
        _ = writeln!(story, "{TALLY}{count} {what}");
    }
    failure.iter().for_each(|failure| _ = writeln!(story, "{}", failure.replace('\n', ";")));
    _ = io::stdout().write_all(&story);
    std::process::exit(failure.is_some().into())
}
