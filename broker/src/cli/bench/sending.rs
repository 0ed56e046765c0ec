//! Sends, as workloads and to build the backlogs of the others.
//!
//! A latency runs from handing a message or batch to the SDK until its confirmation.

use std::{collections::VecDeque, ops::Range, time::Instant};

use anyhow::Result;
use apogee_client::{Batch, Message, Verdict};
use futures_util::{StreamExt, TryStreamExt, future::Either, stream};

use super::{
    Load,
    bodies::{Bodies, Keys},
    figures::Work,
    receiving,
    rig::{Activity, Rig},
    unary,
};

/// Room for what the encoding adds to a bare body.
const FRAMING_BYTES: usize = 12;

/// Given a message's sequence, adds whatever it has besides a body.
pub type Dress<'a> = Option<&'a dyn Fn(u64, Message) -> Message>;

pub async fn sends(rig: &mut Rig<'_>, name: &str) -> Result<()> {
    let topic = rig.add_topic().await?;
    let phase = async |activity: &_| match rig.args.unary {
        true => unary::send(rig, &topic, activity).await,
        false => send(rig, &topic, rig.load, activity, None).await,
    };
    let figures = rig.timed(name, "sent", phase).await?;
    receiving::verify(rig, &topic, figures.messages).await?;
    rig.report(figures)
}

pub async fn transactions(rig: &mut Rig<'_>, name: &str) -> Result<()> {
    let topic = rig.add_topic().await?;
    let producer = rig.session.client.transactions(&topic, |_| async { Verdict::Commit }).await?;
    let commit = async |sequence| {
        let (body, began) = (rig.bodies.message(sequence), Instant::now());
        producer.send(&topic, body, |_| async { Verdict::Commit }).await?;
        anyhow::Ok(began.elapsed())
    };
    let figures = rig
        .timed(name, "committed", async |activity| {
            let sequences = stream::iter(starts(Load { batch: 1, ..rig.load }));
            let mut commits = sequences.map(commit).buffer_unordered(rig.load.in_flight);
            let mut work = Work::default();
            while let Some(latency) = commits.try_next().await? {
                work.confirm(1, rig.load.size_bytes, latency);
                activity.add(1);
            }
            Ok(work)
        })
        .await?;
    receiving::verify(rig, &topic, figures.messages).await?;
    rig.report(figures)
}

/// The order key of a message, among `keys` of them.
pub fn with_key(message: Message, sequence: u64, keys: Keys) -> Message {
    message.order_key(keys.of(sequence).to_string())
}

/// Stores the messages `0..count` in order, off the clock.
pub async fn fill(rig: &Rig<'_>, topic: &str, count: u64, dress: Dress<'_>) -> Result<()> {
    let load = Load { count, connections: 1, ..rig.load };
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
    send_while(rig, topic, load, activity, dress, || true).await
}

/// Also stops once `wanted` is false.
pub async fn send_while(
    rig: &Rig<'_>,
    topic: &str,
    load: Load,
    activity: &Activity,
    dress: Dress<'_>,
    wanted: impl Fn() -> bool,
) -> Result<Work> {
    let mut clients = rig.clients[..load.connections].iter().cycle();
    let mut starts = starts(load).take_while(|_| wanted()).fuse();
    let mut unconfirmed = VecDeque::with_capacity(load.in_flight);
    let mut work = Work::default();
    loop {
        for start in starts.by_ref().take(load.in_flight - unconfirmed.len()) {
            let count = load.batch.min(load.count - start);
            let client = clients.next().expect("there is a connection");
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
            return Ok(work);
        };
        match pending {
            Either::Left(single) => single.await.map(drop)?,
            Either::Right(batch) => batch.await.map(drop)?,
        }
        work.confirm(count, load.size_bytes, began.elapsed());
        activity.add(count as usize);
    }
}

fn message(bodies: &Bodies, sequence: u64, dress: Dress<'_>) -> Message {
    let bare = Message::from(bodies.message(sequence));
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
    let template = bodies.template().map(Message::from);
    for sequence in sequences {
        bodies.overwrite(&mut body, sequence);
        match &template {
            Some(template) => batch.push_like(template, &body),
            None => batch.push_body(&body),
        }
    }
    batch
}

/// The first sequence of each batch, until the count or the time is up.
pub fn starts(load: Load) -> impl Iterator<Item = u64> {
    let deadline = load.duration.map(|duration| Instant::now() + duration);
    let in_time = move |_: &u64| deadline.is_none_or(|deadline| Instant::now() < deadline);
    (0..load.count).step_by(load.batch as usize).take_while(in_time)
}
