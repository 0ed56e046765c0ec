//! What the cleaner's hardest work, a rewrite, does to the latency of sends.
//!
//! Two topics are filled in turns and the larger is purged, so that each segment must be read and
//! a third of it copied. Sends are timed in slices, and a slice counts if the broker was rewriting
//! at both of its ends. The same sends on the idle broker come first.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use apogee_client::proto;

use super::{
    Load,
    figures::{Figures, Work},
    receiving,
    rig::{Activity, Rig},
    sending,
};

const SLICE: Duration = Duration::from_millis(50);
const BASELINE: Duration = Duration::from_secs(2);
/// Longer than the cleaner takes to turn to the next segment.
const IDLE_MAX: Duration = Duration::from_secs(6);
/// The names of the loads, and their sends in flight.
const LOADS: [(&str, usize); 2] = [("lone", 1), ("many", 128)];

/// The slices of each load.
type Sliced = [(Work, Duration); LOADS.len()];

pub async fn clean(rig: &mut Rig<'_>) -> Result<()> {
    let (kept, doomed, timed) =
        (rig.add_topic().await?, rig.add_topic().await?, rig.add_topic().await?);
    let turns = rig.load.count.div_ceil(3 * rig.load.batch);
    let fill = async |activity: &Activity| {
        let (client, size) = (&rig.session.client, rig.load.batch);
        for turn in 0..turns {
            let batch = || sending::batch(&rig.bodies, turn * size..(turn + 1) * size, None);
            let mut unconfirmed = Vec::new();
            for topic in [&doomed, &doomed, &kept] {
                unconfirmed.push(client.submit_batch(topic, batch()).await?);
            }
            for pending in unconfirmed {
                pending.await?;
                activity.add(size as usize);
            }
        }
        Ok(())
    };
    rig.untimed("stored", fill).await?;

    let baseline = async |activity: &Activity| {
        let (mut sliced, began) = (Sliced::default(), Instant::now());
        for nth in (0..LOADS.len()).cycle().take_while(|_| began.elapsed() < BASELINE) {
            keep(&mut sliced[nth], slice(rig, &timed, nth, activity).await?);
        }
        Ok(sliced)
    };
    let baseline = rig.untimed("sent", baseline).await?;

    let purge = proto::TopicRequest { name: doomed };
    rig.session.call(rig.session.client.admin().purge_topic(purge)).await?;
    let (mut cleaning, mut last_seen, mut nth) = (Sliced::default(), Instant::now(), 0);
    while last_seen.elapsed() < IDLE_MAX {
        if !is_rewriting(rig).await? {
            tokio::time::sleep(SLICE / 10).await;
            continue;
        }
        let done =
            rig.untimed("sent", async |activity| slice(rig, &timed, nth, activity).await).await?;
        last_seen = Instant::now();
        if is_rewriting(rig).await? {
            keep(&mut cleaning[nth], done);
            nth = (nth + 1) % LOADS.len();
        }
    }
    ensure!(
        cleaning.iter().all(|(work, _)| work.messages > 0),
        "the broker rewrote too little to time; give a --count that fills two of its segments"
    );
    receiving::verify(rig, &kept, turns * rig.load.batch).await?;

    for (((name, _), baseline), cleaning) in LOADS.into_iter().zip(baseline).zip(cleaning) {
        rig.report(Figures::new(&format!("clean-{name}-baseline"), baseline.0, baseline.1))?;
        rig.report(Figures::new(&format!("clean-{name}"), cleaning.0, cleaning.1))?;
    }
    Ok(())
}

async fn slice(
    rig: &Rig<'_>,
    topic: &str,
    nth: usize,
    activity: &Activity,
) -> Result<(Work, Duration)> {
    let load = Load {
        count: u64::MAX,
        duration: Some(SLICE),
        in_flight: LOADS[nth].1,
        batch: 1,
        ..rig.load
    };
    let began = Instant::now();
    Ok((sending::send(rig, topic, load, activity, None).await?, began.elapsed()))
}

fn keep((all, elapsed): &mut (Work, Duration), (work, took): (Work, Duration)) {
    all.messages += work.messages;
    all.sent_bytes += work.sent_bytes;
    all.latencies.append(work.latencies);
    *elapsed += took;
}

async fn is_rewriting(rig: &Rig<'_>) -> Result<bool> {
    let mut admin = rig.session.client.admin();
    let status = rig.session.call(admin.get_status(proto::GetStatusRequest {})).await?;
    Ok(status.disk.is_some_and(|disk| disk.rewriting))
}
