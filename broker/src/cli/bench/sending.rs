//! Sends, as workloads and to build the backlogs of the others.
//!
//! A latency runs from handing a message or batch to the SDK until its confirmation.

use std::{collections::VecDeque, ops::Range, time::Instant};

use anyhow::Result;
use apogee_client::{Batch, Message, Verdict};
use futures_util::{StreamExt, TryStreamExt, future::Either, stream};

use super::{
    Load,
    bodies::{Bodies, key_of},
    figures::Work,
    receiving,
    rig::{Activity, Rig},
};

/// Room for what the encoding adds to a bare body.
const FRAMING_BYTES: usize = 12;

/// Given a message's sequence, adds whatever it has besides a body.
pub type Dress<'a> = Option<&'a dyn Fn(u64, Message) -> Message>;

pub async fn sends(rig: &mut Rig<'_>, name: &str) -> Result<()> {
    let topic = rig.add_topic().await?;
    let phase = async |activity: &_| send(rig, &topic, rig.load, activity, None).await;
    let figures = rig.timed(name, "sent", phase).await?;
    receiving::verify(rig, &topic, figures.messages).await?;
    rig.report(figures)
}

pub async fn transactions(rig: &mut Rig<'_>, name: &str) -> Result<()> {
    let topic = rig.add_topic().await?;
    let producer = rig.session.client.transactions(&topic, |_| async { Verdict::Commit }).await?;
    let commit = async |sequence| {
        let (body, began) = (rig.bodies.make(sequence), Instant::now());
        producer.send(&topic, body, |_| async { Verdict::Commit }).await?;
        anyhow::Ok(began.elapsed())
    };
    let figures = rig
        .timed(name, "committed", async |activity| {
            let sequences = stream::iter(starts(Load { batch: 1, ..rig.load }));
            let mut commits = sequences.map(commit).buffer_unordered(rig.load.in_flight);
            let mut work = Work::default();
            while let Some(latency) = commits.try_next().await? {
                work.latencies.record(latency);
                work.messages += 1;
                work.sent_bytes += rig.load.size_bytes as u64;
                activity.add(1);
            }
            Ok(work)
        })
        .await?;
    receiving::verify(rig, &topic, figures.messages).await?;
    rig.report(figures)
}

/// The order key of a message, among `keys` of them.
pub fn with_key(message: Message, sequence: u64, keys: u64) -> Message {
    message.order_key(key_of(sequence, keys).to_string())
}

/// Stores the messages `0..count`, off the clock.
pub async fn fill(rig: &Rig<'_>, topic: &str, count: u64, dress: Dress<'_>) -> Result<()> {
    let load = Load { count, ..rig.load };
    rig.untimed("stored", async |activity| send(rig, topic, load, activity, dress).await).await?;
    Ok(())
}

/// Keeps `load.in_flight` sends or batches unconfirmed.
pub async fn send(
    rig: &Rig<'_>,
    topic: &str,
    load: Load,
    activity: &Activity,
    dress: Dress<'_>,
) -> Result<Work> {
    let client = &rig.session.client;
    let mut starts = starts(load).fuse();
    let mut unconfirmed = VecDeque::with_capacity(load.in_flight);
    let mut work = Work::default();
    loop {
        for start in starts.by_ref().take(load.in_flight - unconfirmed.len()) {
            let count = load.batch.min(load.count - start);
            let (began, pending) = if load.batch == 1 {
                let message = message(&rig.bodies, start, dress);
                (Instant::now(), Either::Left(client.submit(topic, message).await?))
            } else {
                let batch = batch(&rig.bodies, start..start + count, dress);
                (Instant::now(), Either::Right(client.submit_batch(topic, batch).await?))
            };
            unconfirmed.push_back((began, count, pending));
        }
        let Some((began, count, pending)) = unconfirmed.pop_front() else {
            return Ok(Work { sent_bytes: work.messages * load.size_bytes as u64, ..work });
        };
        match pending {
            Either::Left(single) => single.await.map(drop)?,
            Either::Right(batch) => batch.await.map(drop)?,
        }
        work.latencies.record(began.elapsed());
        work.messages += count;
        activity.add(count as usize);
    }
}

fn message(bodies: &Bodies, sequence: u64, dress: Dress<'_>) -> Message {
    let bare = Message::new(bodies.make(sequence));
    match dress {
        Some(dress) => dress(sequence, bare),
        None => bare,
    }
}

pub fn batch(bodies: &Bodies, sequences: Range<u64>, dress: Dress<'_>) -> Batch {
    if dress.is_some() {
        return sequences.map(|sequence| message(bodies, sequence, dress)).collect();
    }
    let (mut body, count) = (bodies.make(0), (sequences.end - sequences.start) as usize);
    let mut batch = Batch::with_capacity(count * (body.len() + FRAMING_BYTES));
    for sequence in sequences {
        bodies.overwrite(&mut body, sequence);
        batch.push_body(&body);
    }
    batch
}

/// The first sequence of each batch, until the count or the time is up.
fn starts(load: Load) -> impl Iterator<Item = u64> {
    let deadline = load.duration.map(|duration| Instant::now() + duration);
    let in_time = move |_: &u64| deadline.is_none_or(|deadline| Instant::now() < deadline);
    (0..load.count).step_by(load.batch as usize).take_while(in_time)
}
