//! When messages are deleted, and that their space comes back.

mod full_disk;
mod limits;
mod pins;
mod space;

use std::{fs, path::Path};

use crate::{
    harness::{Broker, eventually},
    wire::*,
};

const MIB: u64 = 1 << 20;
const BODY_BYTES: usize = 16 << 10;
/// How many [`large`] messages take a mebibyte.
const PER_MIB: usize = MIB as usize / BODY_BYTES;

/// A numbered message of 16 KiB.
fn large(number: usize) -> Message {
    text(format!("{number:0BODY_BYTES$}"))
}

fn keeping(retention_ms: u64) -> TopicSettings {
    TopicSettings { retention_ms: Some(retention_ms), ..Default::default() }
}

async fn fill(api: &Api, topic: &str, megabytes: usize, dress: impl Fn(Message) -> Message) {
    for first in (0..megabytes * PER_MIB).step_by(PER_MIB) {
        api.send(topic, (first..first + PER_MIB).map(large).map(&dress)).await;
    }
}

async fn subscribe(api: &Api, topic: &str, group: &str) {
    drop(api.join(joining(topic, group)).await.unwrap());
    api.await_empty(group).await;
}

async fn finish_all(api: &Api, topic: &str, group: &str) {
    api.seek(topic, group, start::At::Latest(true)).await;
}

async fn await_messages(api: &Api, topic: &str, count: u64) {
    let what = format!("{topic} holds {count} messages");
    eventually(&what, async || api.topic(topic).await.messages == count).await;
}

/// The lengths of the files whose names end so.
fn lengths(folder: &Path, ending: &str) -> Vec<u64> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(Result::unwrap).collect();
    files.retain(|file| file.file_name().to_str().unwrap().ends_with(ending));
    files.sort_by_key(|file| file.file_name());
    files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).collect()
}

/// The log and its indexes, but for the last segment, which is allocated whole.
fn sealed_bytes(broker: &Broker) -> u64 {
    let logs = lengths(broker.data_dir(), ".log");
    logs.iter().rev().skip(1).chain(&lengths(broker.data_dir(), ".index")).sum()
}

/// Waits until the space is really free: no name, descriptor or mapping holds on to it.
async fn await_space_back(broker: &Broker, kept_bytes_max: u64) {
    let maps = format!("/proc/{}/maps", broker.pid());
    eventually("the space comes back", async || {
        sealed_bytes(broker) <= kept_bytes_max
            && !fs::read_to_string(&maps).unwrap().contains(".log (deleted)")
    })
    .await;
}

fn small_segments(flags: &[&str]) -> Broker {
    Broker::start_with(&[&["--segment-size", "1MiB"], flags].concat())
}
