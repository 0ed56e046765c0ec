//! The figures that `mqadmin clusterList` shows. They count this front end's traffic.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::json;

use super::{
    reply::{Answer, Reply},
    session::Session,
};
use crate::engine::access::Need;

/// A rate is taken over this long.
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Traffic {
    pub sent: Meter,
    pub pulled: Meter,
}

/// Counts messages.
#[derive(Debug, Default)]
pub struct Meter {
    total: AtomicUsize,
    last: Mutex<Option<Sample>>,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    taken: Instant,
    total: usize,
    per_second: f64,
}

impl Traffic {
    pub fn sample(&self, now: Instant) {
        for meter in [&self.sent, &self.pulled] {
            let (total, mut last) = (meter.total(), meter.last.lock());
            let Sample { taken, total: before, .. } =
                *last.get_or_insert(Sample { taken: now, total, per_second: 0.0 });
            if now >= taken + PERIOD {
                let per_second = (total - before) as f64 / (now - taken).as_secs_f64();
                *last = Some(Sample { taken: now, total, per_second });
            }
        }
    }
}

impl Meter {
    pub fn add(&self, messages: usize) {
        if messages > 0 {
            self.total.fetch_add(messages, Ordering::Relaxed);
        }
    }

    fn total(&self) -> usize {
        self.total.load(Ordering::Relaxed)
    }

    fn rate(&self) -> String {
        format!("{:.2}", self.last.lock().map_or(0.0, |sample| sample.per_second))
    }
}

/// Apogee has no thread pools to queue for, and its totals run from its start and not by days.
pub(super) fn show(session: &Session) -> Answer {
    session.caller().check(Need::Monitor)?;
    let Traffic { sent, pulled } = &session.front.traffic;
    Ok(Reply::json(&json!({ "table": {
        "brokerVersionDesc": concat!("Apogee_", env!("CARGO_PKG_VERSION")),
        "brokerVersion": super::reply::VERSION.to_string(),
        "brokerActive": "true",
        "putTps": sent.rate(),
        "getTransferredTps": pulled.rate(),
        "getTransferedTps": pulled.rate(),
        "sendThreadPoolQueueSize": "0",
        "pullThreadPoolQueueSize": "0",
        "sendThreadPoolQueueHeadWaitTimeMills": "0",
        "pullThreadPoolQueueHeadWaitTimeMills": "0",
        "pageCacheLockTimeMills": "0",
        "msgPutTotalYesterdayMorning": "0",
        "msgPutTotalTodayMorning": "0",
        "msgPutTotalTodayNow": sent.total().to_string(),
        "msgGetTotalYesterdayMorning": "0",
        "msgGetTotalTodayMorning": "0",
        "msgGetTotalTodayNow": pulled.total().to_string(),
    }})))
}
