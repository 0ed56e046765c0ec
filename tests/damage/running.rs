//! Files that are damaged under a running broker, while it is being read.

use std::{fs, os::unix::fs::FileExt};

use super::*;
use crate::harness::{Process, eventually, in_time};

const MESSAGES: u64 = 3000;

/// A broker with 12 MB of messages in older segments, which it must read from the disk.
async fn with_backlog() -> Broker {
    let mut broker = Broker::start_with(&["--segment-size=4MiB"]);
    for first in (0..MESSAGES).step_by(250) {
        let message =
            |number| Message { id: format!("m{number}"), ..text(format!("{number:04000}")) };
        broker.api().send("t", (first..first + 250).map(message)).await;
    }
    broker.stop();
    broker.restart();
    broker
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

fn shorten(path: &Path) {
    fs::File::options().write(true).open(path).unwrap().set_len(8192).unwrap();
}

/// What a new consumer of the whole backlog prints is right, and it says why if that is not all.
fn finish_reading(mut reader: Process, mut next: u64, suspects: &[String]) {
    while let Some(line) = reader.read_line() {
        assert_eq!(line.parse::<u64>(), Ok(next));
        next += 1;
    }
    let reader = reader.wait();
    if next < MESSAGES {
        assert_names(&reader.fails_with("error: ").stderr, suspects);
    }
}

#[tokio::test]
async fn a_segment_that_is_harmed_ahead_of_a_slow_reader_ends_it_with_the_files_name() {
    let delete = |path: &Path| fs::remove_file(path).unwrap();
    let flip = |path: &Path| {
        fs::File::options().write(true).open(path).unwrap().write_all_at(b"x", 2 << 20).unwrap()
    };
    for harm in [shorten, delete, flip] {
        let broker = with_backlog().await;
        let consume = |flags: &[&str]| {
            let words = [&["consume", "t", "--count", "3000"], flags].concat();
            Process::spawn(&mut broker.command(&words))
        };
        // Its output is not read, so it stalls early on.
        let mut slow = consume(&["--group", "g", "--prefetch", "10"]);
        assert_eq!(slow.read_line().unwrap().parse::<u64>(), Ok(0));
        let segment = &paths(&broker, ".log")[1];
        harm(segment);
        let suspects = [name_of(segment)];
        finish_reading(slow, 1, &suspects);
        finish_reading(consume(&[]), 0, &suspects);
        assert_names(&queue_of(&broker.api(), "t", 0).await.unwrap_err().message, &suspects);
        broker.api().send("t", [text("the broker goes on")]).await;
    }
}

/// Pages that were just checked are used without another look, so the kernel finds them gone.
#[tokio::test]
async fn a_mapped_file_that_is_shortened_is_never_a_bus_error() {
    for ending in [".index", ".log"] {
        let mut broker = with_backlog().await;
        broker.kill();
        let mut process = Process::spawn(&mut broker.serve_command());
        process.read_line().unwrap();
        let (api, path) = (broker.api(), &paths(&broker, ending)[0]);
        // Of a run that is asked for in part, the broker looks at each message.
        let read = async || {
            let page = api.pull(PullRequest { max_messages: 2, ..pulling("t", 301) }).await?;
            assert_eq!(numbers(&items(page.runs)), [301, 302]);
            Reply::Ok(())
        };
        for _ in 0..50 {
            read().await.unwrap();
        }
        shorten(path);
        match read().await {
            // The index was rebuilt, or the run was still in the heap.
            Ok(()) => {}
            Err(error) if error.code() != ErrorCode::Unspecified => {
                assert!(error.message.contains(&name_of(path)), "{}", error.message)
            }
            Err(_) => assert_names(&process.wait().fails_with("error: ").stderr, &[name_of(path)]),
        }
    }
}

#[tokio::test]
async fn a_broker_that_loses_all_but_its_segments_while_it_runs_writes_them_again() {
    let mut broker = with_backlog().await;
    let lost = paths(&broker, "").into_iter().filter(|path| !name_of(path).ends_with(".log"));
    lost.for_each(|path| fs::remove_file(path).unwrap());
    let api = broker.api();
    api.send("t", [text(MESSAGES)]).await;
    // The lock is on the folder, so no second broker can start.
    run(&mut broker.serve_command(), "").fails_with("in use");
    eventually("the reserve is back", async || !paths(&broker, "reserved-space").is_empty()).await;
    broker.stop();
    broker.restart();
    let stored = in_time("the topic is read", broker.api().stored("t")).await;
    assert!(numbers(&stored).into_iter().eq(0..=MESSAGES));
}
