//! Workloads that run a handler in the SDK's worker pool.
//!
//! A message may start only after the previous one of its key has finished, so a key that ran twice
//! at once fails the run, as does one that ran out of order.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use apogee_client::Received;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    bodies::{Bodies, Tally},
    figures::Work,
    receiving,
    rig::{Activity, Rig},
    sending::{fill, with_key},
};

const STUCK_KEY: &str = "stuck";
const DEFAULT_STUCK_MESSAGES: u64 = 1_000_000;

pub async fn keyed(rig: &mut Rig<'_>) -> Result<()> {
    let topic = backlog(rig, 0).await?;
    work_off(rig, "keyed", &topic, 0).await
}

pub async fn stuck_key(rig: &mut Rig<'_>) -> Result<()> {
    let stuck = rig.args.backlog.unwrap_or(DEFAULT_STUCK_MESSAGES);
    // All are stored first, and the warm-up lets the broker give back what storing them took. So
    // its memory in the last two differs only by what the stuck key costs.
    let blocked = backlog(rig, stuck).await?;
    let (warm_up, free) = (backlog(rig, 0).await?, backlog(rig, 0).await?);
    work_off(rig, "stuck-key-warm-up", &warm_up, 0).await?;
    work_off(rig, "stuck-key-baseline", &free, 0).await?;
    work_off(rig, "stuck-key", &blocked, stuck).await
}

/// A cached topic with `stuck` messages of one key, and then those that are timed.
async fn backlog(rig: &mut Rig<'_>, stuck: u64) -> Result<String> {
    let topic = rig.add_topic().await?;
    rig.add_group(&topic).await?;
    let dress = |sequence: u64, message| match sequence.checked_sub(stuck) {
        Some(free) => with_key(message, free, rig.args.keys()),
        None => message.order_key(STUCK_KEY),
    };
    let total = stuck + rig.load.count;
    fill(rig, &topic, total, Some(&dress)).await?;
    receiving::verify(rig, &topic, total).await?;
    Ok(topic)
}

async fn work_off(rig: &mut Rig<'_>, name: &str, topic: &str, stuck: u64) -> Result<()> {
    let count = rig.load.count;
    let figures = rig
        .timed(name, "handled", async |activity| {
            let handler = Arc::new(Handler {
                bodies: rig.bodies.clone(),
                stuck,
                mean: rig.args.handler,
                activity: activity.clone(),
                done: CancellationToken::new(),
                state: Mutex::new(State {
                    tally: Tally::new(count, Some(rig.args.keys())),
                    fault: None,
                    busy: Duration::ZERO,
                    oversleep: Duration::ZERO,
                }),
            });
            let (shared, workers) = (handler.clone(), rig.args.workers as usize);
            let subscription = rig.subscribe(&rig.session.client, topic, topic, None).await?;
            let pool = subscription.run(workers, move |message| shared.clone().handle(message));
            pool.until(handler.done.cancelled()).await?;

            let mut state = handler.state.lock();
            state.fault.take().map_or(Ok(()), Err)?;
            ensure!(state.tally.is_complete(), "the subscription ended");
            let mean = (!handler.mean.is_zero()).then(|| state.busy.div_f64(count as f64));
            Ok(Work { handler: mean, ..Work::of(count) })
        })
        .await?;
    rig.expect_lag(topic, stuck).await?;
    rig.report(figures)
}

struct Handler {
    bodies: Bodies,
    /// Sequences below this belong to the stuck key.
    stuck: u64,
    mean: Duration,
    activity: Activity,
    done: CancellationToken,
    state: Mutex<State>,
}

struct State {
    tally: Tally,
    fault: Option<anyhow::Error>,
    busy: Duration,
    /// A moving average. Sleeps run about a millisecond over, so the next one asks for that less.
    oversleep: Duration,
}

impl Handler {
    async fn handle(self: Arc<Self>, message: Received) -> Result<(), &'static str> {
        match self.work(message.body()).await {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(fault) => {
                self.state.lock().fault.get_or_insert(fault);
                self.done.cancel();
            }
        }
        Err("not handled")
    }

    /// Whether the message was handled: the stuck key's first never is.
    async fn work(&self, body: &[u8]) -> Result<bool> {
        let sent = self.bodies.sequence(body)?;
        let Some(sequence) = sent.checked_sub(self.stuck) else {
            ensure!(sent == 0, "message {sent} overtook the failed first one of its key");
            return Ok(false);
        };
        if !self.mean.is_zero() {
            self.state.lock().tally.check_turn(sequence)?;
            self.sleep().await;
        }
        let mut state = self.state.lock();
        state.tally.record(sequence)?;
        if state.tally.is_complete() {
            self.done.cancel();
        }
        self.activity.add(1);
        Ok(true)
    }

    async fn sleep(&self) {
        let (asked, began) =
            (self.mean.saturating_sub(self.state.lock().oversleep), Instant::now());
        tokio::time::sleep(asked).await;
        let (slept, mut state) = (began.elapsed(), self.state.lock());
        state.busy += slept;
        state.oversleep = (state.oversleep * 1023 + slept.saturating_sub(asked)) / 1024;
    }
}
