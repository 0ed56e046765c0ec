//! That space, files and memory come back.

use super::*;

#[tokio::test]
async fn a_busy_topic_gives_its_space_back_although_a_quiet_one_lies_in_every_segment() {
    let mut broker = small_segments(&[]);
    let api = broker.api();
    broker.cli(&["topic", "add", "busy", "--retention", "100ms"]).succeeds();
    broker.cli(&["topic", "add", "quiet", "--retention", "7d"]).succeeds();
    for number in 0..64 {
        api.send("busy", (0..PER_MIB / 2).map(large)).await;
        api.send("quiet", [named(number)]).await;
    }
    finish_all(&api, "quiet", "g").await;
    assert!(sealed_bytes(&broker) > 30 * MIB);
    api.drain(&receiving("busy", "g"), 32 * PER_MIB).await;
    await_space_back(&broker, 200_000).await;
    assert!(lengths(broker.data_dir(), ".log").len() <= 8);

    broker.restart();
    let api = broker.api();
    assert!(numbers(&api.stored("quiet").await).into_iter().eq(0..64));
    assert_eq!(api.find("quiet", find_messages_request::By::Id("17".into())).await.len(), 1);
    let busy = api.topic("busy").await.queues[0];
    assert_eq!((busy.low_offset, busy.end_offset), (32 * PER_MIB as u64, 32 * PER_MIB as u64));
}

#[tokio::test]
async fn purging_and_deleting_give_back_the_log_and_the_index() {
    let broker = small_segments(&[]);
    let api = broker.api();
    api.send("kept", [text("kept")]).await;
    api.send("purged", (0..50_000).map(named)).await;
    fill(&api, "deleted", 4, |message| delayed(3_600_000, message)).await;
    assert!(sealed_bytes(&broker) > 4 * MIB);
    api.purge("purged").await;
    broker.cli(&["topic", "rm", "deleted", "--force"]).succeeds();
    await_space_back(&broker, 100_000).await;
    assert_eq!(bodies(&api.stored("kept").await), ["kept"]);
}

#[tokio::test]
async fn restarts_leave_no_trail_of_files() {
    let mut broker = Broker::start();
    for number in 0..20 {
        broker.api().send("t", [text(number)]).await;
        if number % 2 == 0 {
            broker.stop();
        }
        broker.restart();
    }
    eventually("they are merged", async || lengths(broker.data_dir(), ".log").len() <= 5).await;
    assert!(numbers(&broker.api().stored("t").await).into_iter().eq(0..20));
}

#[tokio::test]
async fn under_steady_load_disk_heap_and_open_files_level_off() {
    let broker = small_segments(&["--retention", "1ms"]);
    let (api, request) = (broker.api(), receiving("t", "g"));
    let process = format!("/proc/{}", broker.pid());
    let mut readings = Vec::new();
    for _ in 0..4 {
        for _ in 0..24 {
            api.send(
                "t",
                (0..PER_MIB).map(|number| Message { id: number.to_string(), ..large(number) }),
            )
            .await;
            api.drain(&request, PER_MIB).await;
        }
        await_space_back(&broker, 200_000).await;
        let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
        let descriptors = fs::read_dir(format!("{process}/fd")).unwrap().count();
        readings
            .push((broker.anonymous_memory_bytes(), descriptors + maps.matches(".index").count()));
    }
    let ((heap_bytes, files), (last_heap_bytes, last_files)) = (readings[1], readings[3]);
    assert!(last_heap_bytes < heap_bytes + 24 * MIB && last_files <= files + 12, "{readings:?}");
}

#[tokio::test]
async fn kills_while_the_cleaner_works_lose_no_unread_message() {
    let mut broker = small_segments(&["--retention", "1ms"]);
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..12 {
        let api = broker.api();
        for nth in 0..8 {
            api.send("busy", (0..PER_MIB / 4).map(large)).await;
            api.send("unread", [text(round * 8 + nth)]).await;
        }
        finish_all(&api, "busy", "g").await;
        // A start cleans at once what the life before it left.
        broker.restart();
        pass(now_ms() + random.u64(..150)).await;
        broker.restart();
    }
    await_space_back(&broker, 200_000).await;
    assert!(numbers(&broker.api().stored("unread").await).into_iter().eq(0..96));
}
