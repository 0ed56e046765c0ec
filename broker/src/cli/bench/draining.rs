//! Groups that take a backlog and ack each message, until every ack is durable.

use std::cell::RefCell;

use anyhow::{Context, Result};
use apogee_client::Client;
use futures_util::future::try_join_all;
use tokio_util::sync::CancellationToken;

use super::{
    bodies::{Keys, Tally},
    figures::Work,
    receiving::verify,
    rig::{Activity, Rig},
    sending::{fill, with_key},
    unary,
};

/// Shared among all consumers, down to `PREFETCH_MIN` each.
pub const PREFETCH: u32 = 16_384;
const PREFETCH_MIN: u32 = 16;

/// One group's way through a backlog.
#[derive(Debug)]
pub struct Share<'a> {
    pub topic: &'a str,
    pub group: String,
    pub prefetch: u32,
    pub done: CancellationToken,
    tally: RefCell<Tally>,
}

impl Share<'_> {
    pub fn record(&self, sequence: u64) -> Result<()> {
        let mut tally = self.tally.borrow_mut();
        tally.record(sequence)?;
        if tally.is_complete() {
            self.done.cancel();
        }
        Ok(())
    }
}

pub async fn drain(rig: &mut Rig<'_>, name: &str, keys: Option<Keys>) -> Result<()> {
    let topic = rig.add_topic().await?;
    let keyed = keys.map(|keys| move |sequence, message| with_key(message, sequence, keys));
    fill(rig, &topic, rig.load.count, keyed.as_ref().map(|keyed| keyed as _)).await?;
    drain_topic(rig, name, &topic, keys).await
}

/// Each group has a consumer, and so has each connection.
pub async fn drain_topic(
    rig: &mut Rig<'_>,
    name: &str,
    topic: &str,
    keys: Option<Keys>,
) -> Result<()> {
    let (count, consumers) = (rig.load.count, rig.args.groups.max(rig.args.connections));
    let mut shares = Vec::new();
    for nth in 0..rig.args.groups {
        let group = format!("{topic}-{nth}");
        rig.add_group(&group).await?;
        let prefetch = rig.args.prefetch.unwrap_or((PREFETCH / consumers).max(PREFETCH_MIN));
        let tally = Tally::new(count, keys).into();
        shares.push(Share { topic, group, prefetch, done: CancellationToken::new(), tally });
    }
    let figures = rig
        .timed(name, "acked", async |activity| {
            let pairs = rig.clients.iter().cycle().zip(shares.iter().cycle());
            let consume = async |(client, share)| match rig.args.unary {
                true => unary::consume(rig, client, share, activity).await,
                false => consume(rig, client, share, activity).await,
            };
            try_join_all(pairs.take(consumers as usize).map(consume)).await?;
            Ok(Work::of(count * shares.len() as u64))
        })
        .await?;
    for share in &shares {
        rig.expect_lag(&share.group, 0).await?;
    }
    verify(rig, topic, count).await?;
    rig.report(figures)
}

async fn consume(
    rig: &Rig<'_>,
    client: &Client,
    share: &Share<'_>,
    activity: &Activity,
) -> Result<()> {
    let mut subscription =
        rig.subscribe(client, share.topic, &share.group, Some(share.prefetch)).await?;
    let take = async {
        loop {
            let delivery = subscription.next().await.context("the subscription ended")??;
            let sequence = rig.bodies.sequence(delivery.body())?;
            // The last record ends every consumer of the group, so no ack may be left to make.
            delivery.ack().await?;
            share.record(sequence)?;
            activity.add(1);
        }
    };
    share.done.run_until_cancelled(take).await.unwrap_or(anyhow::Ok(()))?;
    Ok(subscription.close().await?)
}
