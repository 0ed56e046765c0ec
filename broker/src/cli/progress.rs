//! One self-erasing line on standard error, shown only on a terminal and only once work is slow.

use std::{
    io::{self, IsTerminal, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::output;

const QUIET_PERIOD: Duration = Duration::from_secs(1);
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
const ERASE_LINE: &str = "\r\x1b[K";

/// Shows progress until it is dropped. The default one shows nothing.
#[derive(Debug, Default)]
pub struct Progress {
    state: Arc<Mutex<State>>,
    painter: Option<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct State {
    messages: u64,
    bytes: u64,
    text: String,
    painted: bool,
}

impl Progress {
    /// For a call whose progress the broker does not report.
    pub fn waiting() -> Self {
        Self::start(|_, elapsed| format!("waiting for the broker, {}s", elapsed.as_secs()))
    }

    /// Counts messages, as in "sent 5000 messages, 4.9 MiB, 2500 a second".
    pub fn counting(verb: &'static str) -> Self {
        Self::start(move |state, elapsed| {
            let messages = output::count(state.messages, "message");
            let rate = state.messages as f64 / elapsed.as_secs_f64();
            format!("{verb} {messages}, {}, {rate:.0} a second", ByteSize(state.bytes))
        })
    }

    /// Shows what [`Self::say`] was last given.
    pub fn saying() -> Self {
        Self::start(|state, _| state.text.clone())
    }

    pub fn say(&self, text: String) {
        self.state.lock().text = text;
    }

    /// Counts bytes, as in "copied 1.2 GiB, 480.0 MiB a second".
    pub fn bytes(verb: &'static str) -> Self {
        Self::start(move |state, elapsed| {
            let rate = ByteSize((state.bytes as f64 / elapsed.as_secs_f64()) as u64);
            format!("{verb} {}, {rate} a second", ByteSize(state.bytes))
        })
    }

    fn start(describe: impl Fn(&State, Duration) -> String + Send + 'static) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let (shared, started) = (state.clone(), Instant::now());
        let paint = async move {
            tokio::time::sleep(QUIET_PERIOD).await;
            loop {
                shared.lock().painted = true;
                let text = describe(&shared.lock(), started.elapsed());
                write!(io::stderr(), "{ERASE_LINE}{text}").ok();
                tokio::time::sleep(REFRESH_INTERVAL).await;
            }
        };
        Self { state, painter: io::stderr().is_terminal().then(|| tokio::spawn(paint)) }
    }

    pub fn add(&self, messages: usize, bytes: usize) {
        let mut state = self.state.lock();
        state.messages += messages as u64;
        state.bytes += bytes as u64;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.painter.iter().for_each(JoinHandle::abort);
        if self.state.lock().painted {
            write!(io::stderr(), "{ERASE_LINE}").ok();
        }
    }
}
