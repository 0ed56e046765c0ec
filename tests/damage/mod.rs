//! Damaged files under the real binary. The result is the right data, or an error that names the
//! file and a remedy that works.

#[allow(dead_code)]
#[path = "../../storage/tests/store/harm.rs"]
mod harm;
mod replicas;
mod running;
mod stopped;

use std::{collections::BTreeMap, path::Path};

use apogee_storage::FileDisk;

use crate::{
    harness::{Broker, Finished, apogee, run},
    wire::*,
};

/// What a broker answers to each question.
type Answers = BTreeMap<String, Reply<Vec<String>>>;

fn store(verb: &str, folders: &[&Path]) -> Finished {
    run(apogee(&["store", verb, "--json"]).args(folders), "")
}

fn disk_of(stopped: &Broker) -> FileDisk {
    FileDisk::open(stopped.data_dir()).unwrap()
}

/// The paths of a broker's files of one kind, in order.
fn paths(broker: &Broker, ending: &str) -> Vec<std::path::PathBuf> {
    let paths = std::fs::read_dir(broker.data_dir()).unwrap().map(|entry| entry.unwrap().path());
    sorted(paths.filter(|path| path.to_str().unwrap().ends_with(ending)))
}

#[track_caller]
fn assert_names(error: &str, suspects: &[String]) {
    assert!(suspects.iter().any(|name| error.contains(name)), "{suspects:?} in {error}");
    assert!(error.contains("`apogee store ") && !error.contains("panicked"), "{error}");
}

/// Each message of a queue, with its offset and time.
async fn queue_of(api: &Api, topic: &str, queue: u32) -> Reply<Vec<String>> {
    let (mut found, mut offset) = (Vec::new(), 0);
    loop {
        let page = api.pull(PullRequest { queue, ..pulling(topic, offset) }).await?;
        let shown = |it: Item| format!("{} {} {:?}", it.offset, it.stored_at_ms, it.message);
        found.extend(items(page.runs).into_iter().map(shown));
        offset = page.next_offset;
        if offset == page.end_offset {
            return Ok(found);
        }
    }
}
