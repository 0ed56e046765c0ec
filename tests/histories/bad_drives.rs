//! The real binary on ext4, on a drive that fails, hangs or is full.

use std::{process::Command, time::Duration};

use futures_util::future::join_all;

use super::drive::{Drive, Trouble, Volume};
use crate::{
    harness::{Broker, eventually, run},
    remoting_wire::{self, Socket},
    replication::rig::read_through,
    wire::*,
};

const VOLUME_BYTES: u64 = 64 << 20;
/// The drive has its trouble with the message that holds this.
const MARK: &str = "the troubled message";
const BACKLOG: u64 = 400;
const MARKED: u64 = 300;

/// Its fields end in this order, so that no broker is left waiting for a drive that hangs.
struct Machine {
    volume: Volume,
    broker: Broker,
}

impl Machine {
    fn start(flush: &str) -> Self {
        let (volume, mut broker) = Volume::with_broker(VOLUME_BYTES);
        broker.restart_with(&["--flush", flush]);
        Self { volume, broker }
    }

    /// Holds a backlog in topic `t`, of which nothing is in the page cache.
    async fn with_cold_backlog() -> Self {
        let mut machine = Self::start("sync");
        machine.broker.api().send("t", (0..BACKLOG).map(large)).await;
        machine.broker.stop();
        machine.reboot();
        machine
    }

    fn drive(&self) -> &Drive {
        self.volume.drive()
    }

    /// Loses all that was not flushed.
    fn cut_power(&mut self) {
        self.drive().abandon();
        self.broker.kill();
        self.volume.remount_keeping(&self.broker, |_| None);
    }

    fn reboot(&mut self) {
        self.cut_power();
        self.broker.restart();
    }

    fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        let finished = run(shell.args(["-ec", script]).current_dir(self.volume.data_dir()), "");
        finished.succeeds().text().into()
    }
}

/// 16 KiB that read as its number.
fn large(number: u64) -> Message {
    let id = if number == MARKED { MARK.into() } else { String::new() };
    Message { id, ..text("0".repeat(16 << 10) + &number.to_string()) }
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_loses_what_is_in_the_page_cache_or_the_drives_own() {
    let (volume, broker) = Volume::with_broker(VOLUME_BYTES);
    let mut machine = Machine { volume, broker };
    machine.shell(
        "put() { printf $1 | dd of=$2 bs=4096 conv=sync,notrunc$3 $4; }
         for file in synced buffered direct; do put old $file ,fsync; done
         put new synced ,fsync; put new buffered; put new direct '' oflag=direct",
    );
    let contents = "head -qc3 synced buffered direct";
    assert_eq!(machine.shell(contents), "newnewnew");
    machine.cut_power();
    assert_eq!(machine.shell(contents), "newoldold");
}

#[tokio::test]
async fn wherever_the_power_fails_within_a_sync_its_send_is_not_confirmed() {
    let (mut machine, mut confirmed) = (Machine::start("sync"), Vec::new());
    for requests in 0..6 {
        let (api, drive) = (machine.broker.api(), machine.drive().clone());
        let mut send = async || {
            let body = format!("{requests}-{}", confirmed.len());
            api.send("t", [text(&body)]).await;
            confirmed.push(body);
        };
        send().await;
        drive.cut_after(requests);
        let cut = async {
            eventually("the power fails", async || drive.is_dark()).await;
            // A reply that should not come has time to.
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        tokio::select! {
            () = cut => {}
            () = async { loop { send().await } } => {}
        }
        machine.reboot();
    }
    let stored = machine.broker.api().stored("t").await;
    confirmed.retain(|body| !bodies(&stored).contains(&body.as_str()));
    assert_eq!(confirmed, [""; 0], "these were confirmed and lost");
}

#[tokio::test]
async fn a_failed_write_or_flush_stops_the_broker_and_what_it_serves_after_a_restart_is_durable() {
    for flush in ["sync", "async"] {
        for trouble in [Trouble::WritesFail, Trouble::FlushesFail] {
            let mut machine = Machine::start(flush);
            let api = machine.broker.api();
            api.send("t", [text("before")]).await;
            api.drain(&receiving("t", "g"), 1).await;

            machine.drive().cause(trouble, MARK);
            let sent = api.try_send(sending("t", [text(MARK)])).await;
            assert!(sent.is_err() || flush == "async", "{trouble:?} went unnoticed");
            machine.broker.await_end().fails_with("Input/output error");

            // The page cache may hold what the drive lacks, and take it for clean. A failed flush
            // also stops ext4's journal, and then only a new mount helps.
            machine.drive().heal();
            if trouble == Trouble::FlushesFail {
                machine.cut_power();
            }
            machine.broker.restart();
            let api = machine.broker.api();
            api.send("t", [named("after")]).await;
            let served = eventually("it is served", async || {
                Some(api.stored("t").await).filter(|all| bodies(all).contains(&"after"))
            });
            let served = served.await;
            assert_eq!(served[0].body(), "before");
            machine.reboot();
            assert_eq!(bodies(&machine.broker.api().stored("t").await), bodies(&served));
        }
    }
}

#[tokio::test]
async fn a_read_error_is_an_error_that_names_the_file_and_no_reader_skips_the_message() {
    let machine = Machine::with_cold_backlog().await;
    let api = machine.broker.api();
    machine.drive().cause(Trouble::ReadsFail, MARK);

    // The first read is copied. The second is dense, and so goes through a mapping.
    let one = api.pull(PullRequest { max_messages: 1, ..pulling("t", MARKED) }).await;
    assert_refused(one, ErrorCode::Storage, &["cannot read", ".log"]);
    assert_refused(read_through(&api, "t", 0).await, ErrorCode::Storage, &["cannot read", ".log"]);
    let pull = remoting_wire::pulling("t", MARKED);
    Socket::to(&machine.broker).call(11, pull, b"").ended(1, &["cannot read"]);

    let (request, mut acked) =
        (ReceiveRequest { max_messages: 20, ..receiving("t", "g") }, Vec::new());
    let refusal = eventually("the group comes to the message", async || {
        let received = api.try_receive(&request).await;
        let Ok(items) = received else { return Some(received) };
        if !items.is_empty() {
            api.ack(&items).await.unwrap();
        }
        acked.extend(numbers(&items));
        None
    });
    assert_refused(refusal.await, ErrorCode::Storage, &["cannot read"]);
    api.send("other", [text("still served")]).await;

    machine.drive().heal();
    acked.extend(numbers(&api.drain(&request, BACKLOG as usize - acked.len()).await));
    assert!(sorted(acked).into_iter().eq(0..BACKLOG));
}

#[tokio::test]
async fn readers_of_a_backlog_that_wait_for_the_drive_hold_up_no_send_and_no_live_consumer() {
    let machine = Machine::with_cold_backlog().await;
    let api = machine.broker.api();
    machine.drive().cause(Trouble::ReadsHang, MARK);

    let readers = join_all((0..20).map(|nth| {
        let api = &api;
        async move { api.pull(pulling("t", MARKED - nth)).await.unwrap() }
    }));
    let mut readers = std::pin::pin!(readers);
    let live = async {
        eventually("a read hangs", async || machine.drive().is_troubled()).await;
        for number in 0..50 {
            api.send("live", [text(number)]).await;
            assert_eq!(numbers(&api.drain(&receiving("live", "g"), 1).await), [number]);
        }
    };
    tokio::select! {
        () = live => machine.drive().heal(),
        _ = &mut readers => panic!("the readers did not wait"),
    }
    assert!(readers.await.into_iter().all(|page| numbers(&items(page.runs)).contains(&MARKED)));
}

#[tokio::test]
async fn on_a_full_ext4_sends_fail_and_after_a_power_cut_consumers_drain_and_sends_resume() {
    for flush in ["sync", "async"] {
        let (mut machine, request) = (Machine::start(flush), receiving("t", "g"));
        let (api, mut count) = (machine.broker.api(), 0);
        api.assert_dry(&request).await;
        let refusal = loop {
            match api.try_send(sending("t", (count..count + 16).map(large))).await {
                Ok(_) => count += 16,
                refusal => break refusal,
            }
        };
        assert_refused(refusal, ErrorCode::NoRoom, &["the disk is full"]);
        // Async flush promises only what a reader has seen.
        api.pull(PullRequest { wait_ms: LONG_MS, ..pulling("t", count - 1) }).await.unwrap();
        machine.shell("cat /dev/zero > ../filler || true; sync ../filler");

        machine.reboot();
        let api = machine.broker.api();
        assert!(numbers(&api.drain(&request, count as usize).await).into_iter().eq(0..count));
        let send = async || api.try_send(sending("t", [large(0)])).await.is_ok();
        eventually("sends resume", send).await;
    }
}
