//! Sends and drains with one call for each request, as a client without streams makes them.

use std::time::Instant;

use anyhow::{Context, Result};
use apogee_client::{Client, Error, proto};
use apogee_proto::batch;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    draining::Share,
    figures::Work,
    rig::{Activity, Rig},
    sending::starts,
};

const RECEIVE_MAX: u32 = 1000;
const WAIT_MS: u64 = 1000;

pub async fn send(rig: &Rig<'_>, topic: &str, activity: &Activity) -> Result<Work> {
    let load = rig.load;
    let call = async |(start, client): (u64, &Client)| {
        let (count, mut encoded) = (load.batch.min(load.count - start), Vec::new());
        for sequence in start..start + count {
            batch::push(&mut encoded, &rig.bodies.message(sequence));
        }
        let request =
            proto::SendRequest { topic: topic.into(), batch: encoded.into(), ..Default::default() };
        let began = Instant::now();
        client.broker().send(request).await.map_err(Error::from)?;
        anyhow::Ok((count, began.elapsed()))
    };
    let requests = stream::iter(starts(load).zip(rig.clients.iter().cycle()));
    let mut calls = requests.map(call).buffer_unordered(load.in_flight);
    let mut work = Work::default();
    while let Some((count, latency)) = calls.try_next().await? {
        work.confirm(count, load.size_bytes, latency);
        activity.add(count as usize);
    }
    Ok(work)
}

pub async fn consume(
    rig: &Rig<'_>,
    client: &Client,
    share: &Share<'_>,
    activity: &Activity,
) -> Result<()> {
    let mut broker = client.broker();
    let request = proto::ReceiveRequest {
        topic: share.topic.into(),
        group: share.group.clone(),
        max_messages: share.prefetch.min(RECEIVE_MAX),
        wait_ms: WAIT_MS,
        ..Default::default()
    };
    while let Some(answer) = share.done.run_until_cancelled(broker.receive(request.clone())).await {
        let mut receipts = Vec::new();
        for leased in answer.map_err(Error::from)?.into_inner().messages {
            let message = leased.message.context("a lease came without its message")?;
            share.record(rig.bodies.sequence(&message.body)?)?;
            receipts.push(leased.receipt);
        }
        if !receipts.is_empty() {
            activity.add(receipts.len());
            broker.ack(proto::AckRequest { receipts }).await.map_err(Error::from)?;
        }
    }
    Ok(())
}
