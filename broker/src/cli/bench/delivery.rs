//! The time from send to delivery, at a fixed rate.
//!
//! The load is an open loop: each millisecond its share of the messages falls due, whether or not
//! earlier ones are confirmed. A latency runs from when its message was due, so a stall anywhere,
//! in this program too, counts against every message that it held up. The first fifth of the
//! messages warm both sides up, and are left out.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use apogee_client::Reader;
use tokio::sync::{mpsc, watch};

use super::{
    bodies::Tally,
    figures::Work,
    receiving::{READ_BATCH, verify},
    rig::{Activity, Rig},
    sending::batch,
};

#[derive(Clone, Copy, Debug)]
struct Schedule {
    began: Instant,
    rate: u64,
    count: u64,
}

impl Schedule {
    fn due(self, sequence: u64) -> Instant {
        self.began + Duration::from_millis(sequence * 1000 / self.rate)
    }

    /// How many messages have fallen due by `now`.
    fn due_by(self, now: Instant) -> u64 {
        let ticks = (now - self.began).as_millis() as u64 + 1;
        ticks.saturating_mul(self.rate).div_ceil(1000).min(self.count)
    }

    /// Follows [`Self::due_by`] on a thread, as the runtime's timers run up to a millisecond late.
    fn pace(self) -> watch::Receiver<u64> {
        let (sender, receiver) = watch::channel(0);
        thread::spawn(move || {
            let mut due = 0;
            while due < self.count && !sender.is_closed() {
                thread::sleep(self.due(due).saturating_duration_since(Instant::now()));
                due = self.due_by(Instant::now());
                sender.send_replace(due);
            }
        });
        receiver
    }
}

pub async fn delivery(rig: &mut Rig<'_>) -> Result<()> {
    let (topic, count) = (rig.add_topic().await?, rig.load.count);
    let reader = rig.session.client.read(&topic).await?;
    let figures = rig
        .timed("delivery", "received", async |activity| {
            let schedule = Schedule { began: Instant::now(), rate: rig.args.rate, count };
            let receiving = receive(rig, reader, schedule, activity);
            Ok(tokio::try_join!(send(rig, &topic, schedule), receiving)?.1)
        })
        .await?;
    verify(rig, &topic, count).await?;
    rig.report(figures)
}

async fn send(rig: &Rig<'_>, topic: &str, schedule: Schedule) -> Result<()> {
    let (unconfirmed, mut confirmations) = mpsc::unbounded_channel();
    let submit = async move {
        let (mut pace, mut sent) = (schedule.pace(), 0);
        while sent < schedule.count {
            let due = *pace.wait_for(|&due| due > sent).await?;
            let end = due.min(sent + rig.load.batch);
            let batch = batch(&rig.bodies, sent..end, None);
            unconfirmed.send(rig.session.client.submit_batch(topic, batch).await?).ok();
            sent = end;
        }
        anyhow::Ok(())
    };
    let confirm = async {
        while let Some(pending) = confirmations.recv().await {
            pending.await?;
        }
        Ok(())
    };
    tokio::try_join!(submit, confirm).map(drop)
}

async fn receive(
    rig: &Rig<'_>,
    mut reader: Reader,
    schedule: Schedule,
    activity: &Activity,
) -> Result<Work> {
    let (count, size_bytes) = (schedule.count, rig.load.size_bytes as u64);
    let mut work = Work { sent_bytes: count * size_bytes, ..Work::of(count) };
    let mut tally = Tally::new(count, None);
    while !tally.is_complete() {
        let messages = reader.next_batch(READ_BATCH).await.context("the reader ended")??;
        let now = Instant::now();
        for message in &messages {
            let sequence = rig.bodies.sequence(message.body())?;
            tally.record(sequence)?;
            if sequence >= count / 5 {
                work.latencies.record(now - schedule.due(sequence));
            }
        }
        activity.add(messages.len());
    }
    Ok(work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_sent_exactly_when_its_latency_starts_to_count() {
        for rate in [1, 7, 999, 1000, 1001, 370_500] {
            let schedule = Schedule { began: Instant::now(), rate, count: 2000 };
            for sequence in 0..schedule.count {
                let due = schedule.due(sequence);
                assert!(schedule.due_by(due) > sequence);
                let before = due - Duration::from_nanos(1);
                assert!(due == schedule.began || schedule.due_by(before) <= sequence);
            }
        }
    }
}
