//! What a reader that catches up from the disk does to the rate of sends.
//!
//! A broker that syncs writes past the page cache, so the first pass over a backlog is cold. The
//! reader has a thread and a connection of its own and is not paced. Sends last as long as its pass.

use std::time::{Duration, Instant};

use anyhow::Result;
use apogee_client::Filter;
use tokio::task::spawn_blocking;

use super::{
    Load,
    figures::{Figures, Work},
    receiving::{pass, verify},
    rig::{Activity, Rig},
    sending::{fill, send, send_while},
};

/// Ends the sends if the reader is slow, before they fill the disk.
const SENT_PER_READ_MAX: u64 = 3;

pub async fn cold(rig: &mut Rig<'_>) -> Result<()> {
    for (name, load) in [("cold-many", rig.load.singles()), ("cold-bulk", rig.load)] {
        let (backlog, count) = (rig.add_topic().await?, rig.load.count);
        fill(rig, &backlog, count, None).await?;

        let topic = rig.add_topic().await?;
        let alone = async |activity: &_| send(rig, &topic, load, activity, None).await;
        let baseline = rig.timed(&format!("{name}-baseline"), "sent", alone).await?;
        verify(rig, &topic, baseline.messages).await?;
        rig.report(baseline)?;

        let (topic, mut reading) = (rig.add_topic().await?, None);
        let load = Load { count: count * SENT_PER_READ_MAX, ..load };
        let beside_reader = async |activity: &Activity| {
            let reader = reading.insert(spawn_blocking(reader(rig, backlog, activity)));
            send_while(rig, &topic, load, activity, None, || !reader.is_finished()).await
        };
        let figures = rig.timed(name, "sent and read", beside_reader).await?;
        let reader = reading.expect("the phase has run");
        let reading = rig.untimed("read", async |_| reader.await?).await?;
        verify(rig, &topic, figures.messages).await?;
        rig.report(figures)?;
        rig.report(Figures::new(&format!("{name}-reader"), Work::of(count), reading))?;
    }
    Ok(())
}

/// One pass over the backlog, which answers with the time that it took.
fn reader(
    rig: &Rig<'_>,
    backlog: String,
    activity: &Activity,
) -> impl FnOnce() -> Result<Duration> + use<> {
    let (connection, bodies) = (rig.connection.clone(), rig.bodies.clone());
    let (count, activity) = (rig.load.count, activity.clone());
    move || {
        let began = Instant::now();
        connection.run(async |session| {
            let sequence = |body: &[u8]| bodies.sequence(body);
            pass(&session.client, &backlog, Filter::default(), count, &activity, sequence).await
        })?;
        Ok(began.elapsed())
    }
}
