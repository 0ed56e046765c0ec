//! What must come true once the faults are over.

use std::{sync::Arc, time::Duration};

use apogee_broker::{
    engine::Result,
    node::{Caller, salvage},
};
use apogee_proto::v1;
use apogee_storage::Disk as _;
use tokio::time::sleep;
use tracing::info;

use crate::{
    clients::Client,
    host::Host,
    plan::{ARCHIVE, ORDERS},
    scheduler,
    trace::tally,
    world::world,
};

const INTERVAL: Duration = Duration::from_millis(400);
const SEGMENT_HEADER_BYTES: u64 = 4 << 10;

/// Asks the leader what is left to do, until it says that nothing is.
async fn await_nothing<F>(left: fn(Caller) -> F)
where
    F: Future<Output = Result<Option<String>>> + Send + 'static,
{
    let mut client = Client::default();
    while let Some(left) = client.insist(left).await.expect("the question is a fair one") {
        info!("not yet: {left}");
        sleep(INTERVAL).await;
    }
}

async fn unfinished(caller: Caller) -> Result<Option<String>> {
    for topic in caller.topics().await? {
        if topic.pending_timers + topic.open_transactions > 0 {
            return Ok(Some(format!("{topic:?}")));
        }
    }
    for reader in &world().plan.readers {
        let mut all = caller.group(&reader.group).await?.subscriptions.into_iter();
        if let Some(behind) = all.find(|it| it.lag > 0 || it.lag_at_least) {
            return Ok(Some(format!("{}: {behind:?}", reader.group)));
        }
    }
    let set = caller.cluster().await?;
    let is_behind = |node: &&v1::NodeStatus| {
        !node.up || node.lag_entries != Some(0) || node.role() == v1::NodeRole::Learner
    };
    Ok(set.nodes.iter().find(is_behind).map(|node| format!("{node:?}")))
}

/// Every timer fires, every transaction is decided, every group and every node catches up.
pub async fn await_drained() {
    await_nothing(unfinished).await;
    let read = Client::default().insist(read_archive).await;
    read.expect("the archive can be read");
}

async fn read_archive(caller: Caller) -> Result<()> {
    let mut ids = Vec::new();
    for v1::QueueRange { queue, low_offset, end_offset } in caller.topic(ARCHIVE).await?.queues {
        assert_eq!(low_offset, 0, "a topic without a group keeps everything");
        let mut offset = 0;
        while offset < end_offset {
            let request =
                v1::PullRequest { topic: ARCHIVE.into(), queue, offset, ..<_>::default() };
            let pulled = caller.pull(request).await?;
            let read = world().model().read(ARCHIVE, &pulled.runs);
            offset += read.len() as u64;
            assert_eq!(offset, pulled.next_offset, "a pull passes over nothing");
            ids.extend(read);
        }
    }
    world().model().check_whole(ARCHIVE, &ids);
    Ok(())
}

async fn letters(caller: Caller, group: &str) -> Result<Vec<v1::StoredMessage>> {
    let request = v1::ListDeadLettersRequest { group: group.into(), from_offset: 0, limit: 1000 };
    Ok(caller.list_dead_letters(request).await?.letters)
}

/// Each message that a reader was owed is acked, a dead letter, or counted as dropped.
pub async fn settle_accounts() {
    let mut client = Client::default();
    for (nth, reader) in world().plan.readers.iter().enumerate() {
        let letters = client.insist(|caller| letters(caller, &reader.group)).await;
        for letter in letters.expect("the dead letters can be read") {
            world().model().bury(nth, &letter.message.expect("a letter has a message"));
        }
        let group =
            client.insist(move |caller| async move { caller.group(&reader.group).await }).await;
        let all = group.expect("the group is there").subscriptions;
        let own = all.iter().find(|it| it.member == reader.member).expect("it has its progress");
        tally("messages dropped by a limit or expired", own.dropped_unread + own.expired);
        world().model().check_finished(nth, own.dropped_unread + own.expired);
    }
    world().model().check_keys();
}

async fn uncleaned(caller: Caller) -> Result<Option<String>> {
    let topics = caller.topics().await?;
    if let Some(orders) = topics.iter().find(|topic| topic.name == ORDERS && topic.messages > 0) {
        return Ok(Some(format!("{orders:?}")));
    }
    // The log may take twice what is live, besides the segments that are not worth cleaning.
    let queued_bytes: u64 = topics.iter().map(|topic| topic.stored_bytes).sum();
    let live_bytes = queued_bytes + world().model().held_bytes();
    let disk = caller.monitor()?.disk();
    let files = world().host(scheduler::host()).disk();
    let segments = files.list().into_iter().flatten().filter(|name| name.ends_with(".log"));
    let lengths = segments.filter_map(|name| files.open(&name).ok()?.length().ok());
    let log_bytes: u64 = lengths.map(|bytes| bytes.saturating_sub(SEGMENT_HEADER_BYTES)).sum();
    if log_bytes > 2 * live_bytes + 3 * world().plan.options.segment_bytes {
        return Ok(Some(format!("{live_bytes} bytes are live of {log_bytes} in {disk:?}")));
    }
    tally("segments cleaned after the last start", disk.cleaned_segments);
    tally("bytes rewritten after the last start", disk.rewritten_bytes);
    Ok(None)
}

/// What was finished is deleted and its space comes back, and what was not is still there.
pub async fn await_cleaned() {
    await_nothing(uncleaned).await;
    Client::default().insist(read_archive).await.expect("the archive can be read");
}

pub fn verify_store(host: &Host) {
    let verified = salvage::verify(Arc::new(host.disk()), &mut |_| {});
    let findings = verified.unwrap_or_else(|error| panic!("host {}: {error}", host.id)).findings;
    assert!(findings.iter().all(|it| it.is_harmless), "host {}: {findings:?}", host.id);
}
