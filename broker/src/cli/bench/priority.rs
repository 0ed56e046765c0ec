//! How soon an urgent message overtakes a backlog, and what a backlog of all levels costs.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use apogee_client::Message;

use super::{
    bodies::{Keys, Tally},
    draining::PREFETCH,
    figures::Work,
    rig::Rig,
    sending::fill,
};

const LEVELS: Keys = Keys::Even(10);
const URGENT_MESSAGES_MAX: u64 = 1000;

pub async fn priority(rig: &mut Rig<'_>) -> Result<()> {
    overtake(rig).await?;
    drain(rig).await
}

/// Times each urgent message from its send to its receipt, by a consumer that fetches one at a time.
async fn overtake(rig: &mut Rig<'_>) -> Result<()> {
    let (topic, count) = (rig.add_topic().await?, rig.load.count);
    rig.add_group(&topic).await?;
    fill(rig, &topic, count, None).await?;
    let figures = rig
        .timed("priority-overtake", "received", async |activity| {
            let mut subscription = rig.session.client.subscribe(&topic, &topic).prefetch(1).await?;
            let mut next =
                async || anyhow::Ok(subscription.next().await.context("the subscription ended")??);
            let mut work = Work::of(URGENT_MESSAGES_MAX.min(count.div_ceil(10)));
            let mut held = next().await?;
            for sequence in 0..work.messages {
                let began = Instant::now();
                let urgent = Message::new(rig.bodies.make(sequence)).priority(1);
                rig.session.client.send(&topic, urgent).await?;
                loop {
                    held.ack().await?;
                    held = next().await?;
                    if held.priority().is_some() {
                        break;
                    }
                }
                work.latencies.record(began.elapsed());
                activity.add(1);
            }
            held.ack().await?;
            subscription.close().await?;
            Ok(work)
        })
        .await?;
    rig.report(figures)
}

async fn drain(rig: &mut Rig<'_>) -> Result<()> {
    let (topic, count) = (rig.add_topic().await?, rig.load.count);
    rig.add_group(&topic).await?;
    let dress = |sequence, message: Message| message.priority(LEVELS.of(sequence) as u32);
    fill(rig, &topic, count, Some(&dress)).await?;
    let (mut tally, mut level) = (Tally::new(count, None), u64::MAX);
    let figures = rig
        .timed("priority-drain", "acked", async |activity| {
            let mut subscription =
                rig.subscribe(&rig.session.client, &topic, &topic, Some(PREFETCH)).await?;
            while !tally.is_complete() {
                let delivery = subscription.next().await.context("the subscription ended")??;
                let sequence = rig.bodies.sequence(delivery.body())?;
                ensure!(LEVELS.of(sequence) <= level, "message {sequence} came after its level");
                level = LEVELS.of(sequence);
                tally.record(sequence)?;
                delivery.ack().await?;
                activity.add(1);
            }
            subscription.close().await?;
            Ok(Work::of(count))
        })
        .await?;
    rig.expect_lag(&topic, 0).await?;
    rig.report(figures)
}
