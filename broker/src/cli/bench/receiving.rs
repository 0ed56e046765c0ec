//! Workloads that read a backlog by offset, as fast as they can.
//!
//! One pass over each backlog checks every byte, and the others each message's length and sequence.
//! The broker keeps a backlog in the page cache from its second pass on, so the third is cached.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use apogee_client::{Client, Filter, Message};

use super::{
    bodies::Tally,
    figures::Work,
    rig::{Activity, Rig},
    sending::fill,
};

/// A filter matches the last message of every so many.
const SELECTIVITY: u64 = 1000;
/// A quick pass is repeated for this long, to be measurable.
const MIN_READ_TIME: Duration = Duration::from_millis(500);
pub const READ_BATCH: usize = 4096;

pub async fn read(rig: &mut Rig<'_>) -> Result<()> {
    let (topic, count) = (rig.add_topic().await?, rig.load.count);
    fill(rig, &topic, count, None).await?;
    for name in ["read-first", "read-second"] {
        let exactly = async |activity: &_| read_exactly(rig, &topic, count, activity).await;
        let figures = rig.timed(name, "read", exactly).await?;
        rig.report(figures)?;
    }
    cross(rig, "read", &topic, count, None).await
}

pub async fn tag(rig: &mut Rig<'_>) -> Result<()> {
    let (topic, count) = filterable_backlog(rig, |place, message| {
        message.tag(if place == SELECTIVITY - 1 { "rare" } else { "common" })
    })
    .await?;
    cross(rig, "tag-baseline", &topic, count, None).await?;
    cross(rig, "tag", &topic, count, Some(Filter::tags("rare"))).await
}

pub async fn sql(rig: &mut Rig<'_>) -> Result<()> {
    let (topic, count) = filterable_backlog(rig, |place, message| {
        let region = if place % 2 == 1 { "eu" } else { "us" };
        message.property("region", region).property("qty", place.to_string())
    })
    .await?;
    // Each comparison alone would let more through.
    let filter = Filter::sql(format!("region = 'eu' AND qty >= {}", SELECTIVITY - 2));
    cross(rig, "sql", &topic, count, Some(filter)).await
}

/// Checks that the topic holds the messages `0..count`, exactly as they were sent, and no others.
pub async fn verify(rig: &Rig<'_>, topic: &str, count: u64) -> Result<()> {
    rig.untimed("checked", async |activity| read_exactly(rig, topic, count, activity).await)
        .await?;
    Ok(())
}

async fn read_exactly(rig: &Rig<'_>, topic: &str, count: u64, activity: &Activity) -> Result<Work> {
    let stored = rig.topic(topic).await?.messages;
    ensure!(stored == count, "the broker confirmed {count} messages, and holds {stored}");
    let sequence = |body: &[u8]| rig.bodies.verified_sequence(body);
    pass(&rig.session.client, topic, Filter::default(), count, activity, sequence).await?;
    Ok(Work::of(count))
}

/// Ends on a match, so that receiving the last match means that the whole backlog was crossed.
/// `dress` is given a message's place among each `SELECTIVITY`.
async fn filterable_backlog(
    rig: &mut Rig<'_>,
    dress: impl Fn(u64, Message) -> Message,
) -> Result<(String, u64)> {
    let (topic, count) = (rig.add_topic().await?, rig.load.count.next_multiple_of(SELECTIVITY));
    let dress = |sequence, message| dress(sequence % SELECTIVITY, message);
    fill(rig, &topic, count, Some(&dress)).await?;
    for _ in 0..2 {
        verify(rig, &topic, count).await?;
    }
    Ok((topic, count))
}

/// Times whole passes over a backlog. The rate counts the messages that a filter leaves out, too.
async fn cross(
    rig: &mut Rig<'_>,
    name: &str,
    topic: &str,
    count: u64,
    filter: Option<Filter>,
) -> Result<()> {
    let matches = if filter.is_some() { count / SELECTIVITY } else { count };
    let match_number = |body: &[u8]| {
        let sequence = rig.bodies.sequence(body)?;
        if filter.is_none() {
            return Ok(sequence);
        }
        ensure!((sequence + 1) % SELECTIVITY == 0, "the filter let message {sequence} through");
        Ok(sequence / SELECTIVITY)
    };
    let figures = rig
        .timed(name, "read", async |activity| {
            let (began, mut crossed) = (Instant::now(), 0);
            while began.elapsed() < MIN_READ_TIME {
                let filter = filter.clone().unwrap_or_default();
                pass(&rig.session.client, topic, filter, matches, activity, match_number).await?;
                crossed += count;
            }
            Ok(Work::of(crossed))
        })
        .await?;
    rig.report(figures)
}

/// Reads from the start until `number` has given each of `0..count` once.
pub async fn pass(
    client: &Client,
    topic: &str,
    filter: Filter,
    count: u64,
    activity: &Activity,
    number: impl Fn(&[u8]) -> Result<u64>,
) -> Result<()> {
    let mut tally = Tally::new(count, None);
    let mut reader = client.read(topic).filter(filter).await?;
    while !tally.is_complete() {
        let messages = reader.next_batch(READ_BATCH).await.context("the reader ended")??;
        for message in &messages {
            tally.record(number(message.body())?)?;
        }
        activity.add(messages.len());
    }
    Ok(())
}
