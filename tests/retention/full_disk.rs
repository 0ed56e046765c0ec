//! A small file system that really fills up: a tmpfs where the test may mount one, else a faulty disk.

use std::{cell::Cell, io::Write, process::Command};

use apogee_storage::{Disk, FaultyDisk, Options};

use super::*;
use crate::faults::disk_faults::{Served, serve_with};

const DISK_BYTES: u64 = 48 * MIB;
const FILLER: &str = "another-program";

enum Small {
    Mounted(Box<Broker>),
    Faulty(FaultyDisk, Served),
}

impl Small {
    async fn start() -> Self {
        let mut broker = Broker::start_with(&["--segment-size", "1GiB"]);
        broker.kill();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", &format!("size={DISK_BYTES}"), "apogee-test"]);
        if !mount.arg(broker.data_dir()).output().is_ok_and(|it| it.status.success()) {
            return Self::faulty().await;
        }
        let mut small = Self::Mounted(Box::new(broker));
        small.restart().await;
        small
    }

    async fn faulty() -> Self {
        let disk = FaultyDisk::new();
        disk.set_capacity(DISK_BYTES);
        Self::Faulty(disk.clone(), serve_with(&disk, Options::default()).await)
    }

    fn api(&self) -> Api {
        match self {
            Self::Mounted(broker) => broker.api(),
            Self::Faulty(_, served) => served.api.clone(),
        }
    }

    async fn restart(&mut self) {
        match self {
            Self::Mounted(broker) => broker.restart(),
            Self::Faulty(disk, served) => {
                *disk = disk.crash_keeping(|| true);
                *served = serve_with(disk, Options::default()).await;
            }
        }
    }

    /// Takes every free byte, as another program might.
    fn crowd(&self) {
        match self {
            Self::Mounted(broker) => {
                let path = broker.data_dir().join(FILLER);
                let mut file = fs::File::options().append(true).create(true).open(path).unwrap();
                while file.write_all(&[1; 4096]).is_ok() {}
            }
            Self::Faulty(disk, _) => {
                let file = disk.open(FILLER).or_else(|_| disk.create(FILLER)).unwrap();
                while file.allocate(file.length().unwrap() + disk.free_bytes().unwrap()).is_err() {}
            }
        }
    }

    fn make_room(&self) {
        match self {
            Self::Mounted(broker) => fs::remove_file(broker.data_dir().join(FILLER)).unwrap(),
            Self::Faulty(disk, _) => disk.remove(FILLER).unwrap(),
        }
    }
}

impl Drop for Small {
    fn drop(&mut self) {
        if let Self::Mounted(broker) = self {
            broker.kill();
            Command::new("umount").arg(broker.data_dir()).status().unwrap();
        }
    }
}

/// Sends numbered messages, four at a time, until that is refused. Returns their count and the refusal.
async fn send_until_full(
    api: &Api,
    dress: impl Fn(Message) -> Message,
) -> (usize, Reply<SendResponse>) {
    for first in (0..DISK_BYTES as usize / BODY_BYTES).step_by(4) {
        let sent = api.try_send(sending("orders", (first..first + 4).map(large).map(&dress))).await;
        if sent.is_err() {
            return (first, sent);
        }
    }
    panic!("the disk took more than it holds");
}

async fn await_resumed(api: &Api) {
    let send = async || api.try_send(sending("other", (0..PER_MIB).map(large))).await.is_ok();
    eventually("sends resume", send).await;
}

async fn fill_with_unread_messages(mut small: Small) {
    let (api, request) = (small.api(), receiving("orders", "billing"));
    subscribe(&api, "orders", "billing").await;
    api.send("quiet", [text("kept")]).await;
    let (count, refusal) = send_until_full(&api, |message| message).await;
    let words = ["the disk is full", "MiB is free", "topic \"orders\"", "group \"billing\""];
    assert_refused(refusal, ErrorCode::NoRoom, &words);
    assert!((count * BODY_BYTES) as u64 > DISK_BYTES * 3 / 4, "only {count} fitted");

    for _ in 0..3 {
        small.restart().await;
    }
    let api = small.api();
    assert!(numbers(&api.drain(&request, count).await).into_iter().eq(0..count as u64));
    await_resumed(&api).await;
    assert_eq!(api.topic("orders").await.dropped_unread, 0);
    assert_eq!(bodies(&api.stored("quiet").await), ["kept"]);
}

#[tokio::test]
async fn unread_messages_fill_the_disk_and_then_only_sends_fail_until_they_are_read() {
    fill_with_unread_messages(Small::start().await).await;
}

#[tokio::test]
async fn unread_messages_fill_the_faulty_disk_in_the_same_way() {
    fill_with_unread_messages(Small::faulty().await).await;
}

#[tokio::test]
async fn when_another_program_fills_the_disk_reading_acking_and_restarting_go_on() {
    let mut small = Small::start().await;
    let api = small.api();
    api.send("events", (0..2000).map(text)).await;
    small.crowd();
    assert_refused(
        send_until_full(&api, |it| it).await.1,
        ErrorCode::NoRoom,
        &["the disk is full"],
    );

    let request = ReceiveRequest { max_messages: 5, ..receiving("events", "g") };
    for first in (0..2000).step_by(5) {
        if first % 500 == 0 {
            small.crowd();
            small.restart().await;
        }
        let (api, mut taken) = (small.api(), Vec::new());
        while taken.len() < 5 {
            let rest = ReceiveRequest {
                max_messages: 5 - taken.len() as u32,
                wait_ms: 1000,
                ..request.clone()
            };
            taken.extend(api.try_receive(&rest).await.unwrap());
        }
        assert!(numbers(&taken).into_iter().eq(first..first + 5));
        api.ack(&taken).await.unwrap();
    }
    small.make_room();
    await_resumed(&small.api()).await;
}

#[tokio::test]
async fn when_even_the_reserve_is_gone_requests_wait_and_the_broker_lives() {
    let (disk, options) =
        (FaultyDisk::new(), Options { segment_bytes: 64 << 10, ..Options::default() });
    let Served { api, node, .. } = &serve_with(&disk, options).await;
    api.send("t", [text("readable")]).await;
    disk.set_capacity(0);
    eventually("it is noticed", async || node.disk().full).await;

    let added = Cell::new(0);
    let add_groups = async {
        while added.get() < 1000 {
            api.add_group(&format!("{:0100}", added.get()), 1, &[1]).await;
            added.set(added.get() + 1);
        }
    };
    tokio::join!(add_groups, async {
        let is_used_up = async || disk.open("reserved-space").unwrap().length().unwrap() == 0;
        eventually("the reserve is used up", is_used_up).await;
        assert!(bodies(&api.stored("t").await) == ["readable"] && added.get() < 1000);
        disk.set_capacity(u64::MAX);
    });
    await_resumed(api).await;
}

#[tokio::test]
async fn dead_letters_wait_for_room_without_holding_up_their_group() {
    let small = Small::start().await;
    let (api, request) = (small.api(), receiving("t", "g"));
    api.send("t", [named("doomed")]).await;
    let doomed = api.take(&request, 1).await;
    api.send("t", (0..10).map(text)).await;
    small.crowd();
    send_until_full(&api, |message| message).await.1.unwrap_err();
    api.reject(&doomed).await;
    api.drain(&request, 10).await;
    small.make_room();
    assert_eq!(api.dead_letters("g", 1).await[0].id, "doomed");
    api.await_lag("g", 0).await;
}

#[tokio::test]
async fn finished_messages_make_way_before_their_time_oldest_first() {
    let small = Small::start().await;
    let (api, request) = (small.api(), receiving("t", "g"));
    for round in 0..3 * DISK_BYTES / MIB {
        eventually("it is stored", async || {
            api.try_send(sending("t", (0..PER_MIB).map(large))).await.is_ok()
        })
        .await;
        api.send("unread", [text(round)]).await;
        api.drain(&request, PER_MIB).await;
    }
    let topic = api.topic("t").await;
    assert!(topic.queues[0].low_offset > 0 && topic.dropped_unread == 0, "{topic:?}");
    assert!(numbers(&api.stored("unread").await).into_iter().eq(0..3 * DISK_BYTES / MIB));
}

#[tokio::test]
async fn timers_that_fall_due_on_a_full_disk_wait_for_room_and_all_arrive() {
    let small = Small::start().await;
    let api = small.api();
    subscribe(&api, "orders", "g").await;
    let (count, refusal) = send_until_full(&api, |message| delayed(3000, message)).await;
    assert_refused(refusal, ErrorCode::NoRoom, &["topic \"orders\""]);
    let arrived = api.drain(&receiving("orders", "g"), count).await;
    assert!(numbers(&arrived).into_iter().eq(0..count as u64));
    await_resumed(&api).await;
}
