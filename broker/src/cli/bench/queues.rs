//! What it costs to keep many queues active: the same loads on one queue, and then on all.
//!
//! Each single send names the next queue, so none can share a batch with its neighbours. The broker
//! gives each batch to the next queue.

use anyhow::Result;
use apogee_client::Message;

use super::{draining::drain_topic, receiving::verify, rig::Rig, sending::send};

pub async fn queues(rig: &mut Rig<'_>) -> Result<()> {
    for (suffix, queues) in [("-baseline", 1), ("", rig.load.queues)] {
        rig.load.queues = queues;
        let name = |load| format!("queues-{load}{suffix}");

        let (topic, load) = (rig.add_topic().await?, rig.load.singles());
        let next =
            |sequence, message: Message| message.queue((sequence % u64::from(queues)) as u32);
        let singles = async |activity: &_| send(rig, &topic, load, activity, Some(&next)).await;
        let many = rig.timed(&name("many"), "sent", singles).await?;
        verify(rig, &topic, load.count).await?;
        rig.report(many)?;

        let topic = rig.add_topic().await?;
        let batches = async |activity: &_| send(rig, &topic, rig.load, activity, None).await;
        let bulk = rig.timed(&name("bulk"), "sent", batches).await?;
        verify(rig, &topic, rig.load.count).await?;
        rig.report(bulk)?;
        drain_topic(rig, &name("drain"), &topic, None).await?;
    }
    Ok(())
}
