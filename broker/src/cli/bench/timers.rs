//! How late timers reach a reader while many more are pending.
//!
//! Lateness is read from this machine's clock, so a broker elsewhere adds its clock's error.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use apogee_client::Message;

use super::{Load, bodies::Tally, figures::Work, rig::Rig, sending};
use crate::cli::values;

const DEFAULT_PENDING: u64 = 10_000_000;
const DAY_MS: u64 = 86_400_000;
/// The time allowed for storing the timers that fire: this much, and a share for each.
const LEAD: Duration = Duration::from_secs(1);
const LEAD_PER_TIMER_US: u64 = 10;

pub async fn timers(rig: &mut Rig<'_>) -> Result<()> {
    let topic = rig.add_topic().await?;
    let pending = rig.args.backlog.unwrap_or(DEFAULT_PENDING);
    let load = Load { count: pending, connections: 1, ..rig.load };
    let tomorrow = |_, message: Message| {
        message.delay(Duration::from_millis(fastrand::u64(DAY_MS..2 * DAY_MS)))
    };
    let store =
        async |activity: &_| sending::send(rig, &topic, load, activity, Some(&tomorrow)).await;
    let figures = rig.timed("timers-fill", "stored", store).await?;
    expect_counts(rig, &topic, pending, 0).await?;
    rig.report(figures)?;

    let (count, rate) = (rig.load.count, rig.args.rate);
    let mut reader = rig.session.client.read(&topic).await?;
    let lead = LEAD + Duration::from_micros(count * LEAD_PER_TIMER_US);
    let first_due_ms = values::epoch_ms(SystemTime::now() + lead);
    let due = |sequence| UNIX_EPOCH + Duration::from_millis(first_due_ms + sequence * 1000 / rate);
    let soon = |sequence, message: Message| message.deliver_at(due(sequence));
    sending::fill(rig, &topic, count, Some(&soon)).await?;
    // Storing that overran the lead shows up as lateness.
    let spare = due(0).duration_since(SystemTime::now()).unwrap_or_default();
    tokio::time::sleep(spare.saturating_sub(Duration::from_millis(20))).await;

    let figures = rig
        .timed("timers", "received", async |activity| {
            let (mut tally, mut work) = (Tally::new(count, None), Work::of(count));
            while !tally.is_complete() {
                let message = reader.next().await.context("the reader ended")??;
                let sequence = rig.bodies.verified_sequence(message.body())?;
                tally.record(sequence)?;
                let lateness = due(sequence).elapsed().with_context(|| {
                    format!("timer {sequence} fired early, or the broker's clock is ahead of ours")
                })?;
                work.latencies.record(lateness);
                activity.add(1);
            }
            Ok(work)
        })
        .await?;
    expect_counts(rig, &topic, pending, count).await?;
    rig.report(figures)
}

async fn expect_counts(rig: &Rig<'_>, topic: &str, pending: u64, fired: u64) -> Result<()> {
    let topic = rig.topic(topic).await?;
    ensure!(
        (topic.pending_timers, topic.messages) == (pending, fired),
        "the broker counts {} pending and {} fired timers, not {pending} and {fired}",
        topic.pending_timers,
        topic.messages
    );
    Ok(())
}
