//! Power cuts, stalls and failures of the disk, with the broker in this process on a faulty one.

use std::{cell::Cell, sync::Arc, time::Duration};

use apogee_broker::{
    engine::Settings,
    grpc,
    node::{Gates, Node},
    transport::{Budget, Listener, Protocol},
};
use apogee_storage::{Disk, FaultyDisk, FlushMode, Options};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::net::TcpListener;
use tonic::transport::Endpoint;

use crate::{
    harness::{eventually, in_time, own_loopback},
    load::Load,
    wire::*,
};

pub struct Served {
    pub node: Arc<Node>,
    pub api: Api,
    address: String,
}

/// Segments and checkpoints are small, so that faults also strike while those are being made.
async fn serve(disk: &FaultyDisk, flush: FlushMode) -> Served {
    let (segment_bytes, checkpoint_log_bytes) = (128 << 10, 32 << 10);
    let options = Options { flush, segment_bytes, checkpoint_log_bytes, ..Options::default() };
    serve_with(disk, options).await
}

pub async fn serve_with(disk: &FaultyDisk, options: Options) -> Served {
    let node = Node::open(Arc::new(disk.clone()), options, Settings::default()).unwrap();
    let listener = TcpListener::bind((own_loopback(), 0)).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let listener = Listener::new(listener, Protocol::Grpc, Arc::default(), Budget::new(1 << 30));
    tokio::spawn(grpc::serve(Gates::lone(node.clone(), Default::default()), listener));
    Served { node, api: Api::to(&address), address }
}

impl Drop for Served {
    fn drop(&mut self) {
        // It fails if the disk has.
        self.node.close().ok();
    }
}

/// Runs the load through many lives. Each ends with `fault` after some steps, and then `crash`.
async fn break_under_load(
    flush: FlushMode,
    fault: impl Fn(&FaultyDisk, u64),
    crash: impl Fn(&FaultyDisk, u64) -> FaultyDisk,
) {
    for seed in 0..2 {
        let mut disk = FaultyDisk::new();
        let mut load = Load::new(&serve(&disk, flush).await.api, seed).await;
        for step in 1..=30 {
            let served = serve(&disk, flush).await;
            fault(&disk, step);
            load.run(&served.api, 15, &Cell::new(0)).await;
            disk = crash(&disk, seed * 100 + step);
        }
        load.verify(&serve(&disk, flush).await.api).await;
    }
}

#[tokio::test]
async fn a_power_cut_at_any_step_that_drops_all_unsynced_bytes_loses_nothing_confirmed() {
    break_under_load(FlushMode::Sync, FaultyDisk::halt_after, |disk, _| disk.crash()).await;
}

#[tokio::test]
async fn a_power_cut_at_any_step_that_keeps_some_unsynced_bytes_doubles_nothing() {
    break_under_load(FlushMode::Sync, FaultyDisk::halt_after, FaultyDisk::crash_with_seed).await;
}

#[tokio::test]
async fn with_async_flush_a_kill_at_any_step_loses_nothing_confirmed() {
    let kill = |disk: &FaultyDisk, _| disk.crash_keeping(|| true);
    break_under_load(FlushMode::Async, FaultyDisk::halt_after, kill).await;
}

#[tokio::test]
async fn one_failed_write_or_sync_under_load_loses_nothing_confirmed() {
    let fail = |disk: &FaultyDisk, step: u64| match step % 2 {
        0 => disk.fail_nth_write(step / 2),
        _ => disk.fail_nth_sync(step.div_ceil(2)),
    };
    break_under_load(FlushMode::Sync, fail, |disk, _| disk.crash()).await;
}

#[tokio::test]
async fn a_failed_write_or_sync_is_never_confirmed_and_neither_is_anything_after_it() {
    for fail in [FaultyDisk::fail_writes, FaultyDisk::fail_syncs] {
        let (disk, request) = (FaultyDisk::new(), receiving("t", "g"));
        let Served { node, api, .. } = &serve(&disk, FlushMode::Sync).await;
        api.send("t", [text("confirmed")]).await;
        let held = api.take(&request, 1).await;

        fail(&disk);
        let (sent, acked) =
            tokio::join!(api.try_send(sending("t", [text("lost")])), api.ack(&held));
        assert_refused(sent, ErrorCode::Unavailable, &["cannot write its log"]);
        assert_refused(acked, ErrorCode::Unavailable, &["cannot write its log"]);
        in_time("the node fails", node.failed()).await;
        disk.heal();
        let later = api.try_send(sending("t", [text("later")])).await;
        assert_refused(later, ErrorCode::Unavailable, &["cannot write its log"]);
        assert_refused(api.ack(&held).await, ErrorCode::Unavailable, &["cannot write its log"]);

        let restarted = serve(&disk.crash(), FlushMode::Sync).await;
        assert_eq!(bodies(&restarted.api.drain(&request, 1).await), ["confirmed"]);
    }
}

#[tokio::test]
async fn after_a_torn_last_write_and_a_lost_index_every_confirmed_message_is_served_in_order() {
    let disk = FaultyDisk::new();
    let served = serve(&disk, FlushMode::Sync).await;
    let padded = |number: u64| keyed("a", format!("{number:01000}"));
    for first in (0..400).step_by(20) {
        served.api.send("t", (first..first + 20).map(padded)).await;
    }
    drop(served);

    let served = serve(&disk, FlushMode::Sync).await;
    // The write lands in part, and its sectors reach the disk all the same.
    disk.fail_writes();
    served.api.try_send(sending("t", (400..450).map(padded))).await.unwrap_err();
    let disk = disk.crash_keeping(|| true);
    let indexes = disk.list().unwrap().into_iter().filter(|name| name.ends_with(".index"));
    assert!(indexes.map(|name| disk.remove(&name).unwrap()).count() > 0);

    let restarted = serve(&disk, FlushMode::Sync).await;
    assert!(numbers(&restarted.api.drain(&receiving("t", "g"), 400).await).into_iter().eq(0..400));
}

#[tokio::test]
async fn a_stalled_disk_delays_sends_and_refuses_none() {
    let disk = FaultyDisk::new();
    let served = serve(&disk, FlushMode::Sync).await;
    let api = &served.api;
    api.send("t", [text("before")]).await;

    let (stall, confirmed) = (disk.stall_syncs(), Cell::new(0));
    let send = async |number| {
        api.send("t", [text(number)]).await;
        confirmed.set(confirmed.get() + 1);
    };
    tokio::join!(join_all((0..50).map(send)), async {
        let page = api.pull(PullRequest { wait_ms: 500, ..pulling("t", 1) }).await.unwrap();
        assert_eq!((page.runs.len(), confirmed.get()), (0, 0));
        assert_eq!(bodies(&api.stored("t").await), ["before"]);
        drop(stall);
    });
    assert!(sorted(numbers(&api.stored("t").await[1..])).into_iter().eq(0..50));
}

#[tokio::test]
async fn with_async_flush_consumers_see_only_what_is_synced() {
    let disk = FaultyDisk::new();
    let served = serve(&disk, FlushMode::Async).await;
    let api = &served.api;
    let mut member = api.join(joining("t", "g")).await.unwrap();

    let stall = disk.stall_syncs();
    api.send("t", [text("unsynced")]).await;
    assert!(tokio::time::timeout(Duration::from_millis(200), member.next()).await.is_err());
    drop(stall);
    assert_eq!(bodies(&member.take(1).await), ["unsynced"]);
    let restarted = serve(&disk.crash(), FlushMode::Async).await;
    assert_eq!(bodies(&restarted.api.stored("t").await), ["unsynced"]);
}

#[tokio::test]
async fn an_ordered_lease_does_not_run_out_while_the_disk_holds_back_its_delivery() {
    let disk = FaultyDisk::new();
    let Served { api, .. } = &serve(&disk, FlushMode::Sync).await;
    let brief = ReceiveRequest { lease_ms: 3000, wait_ms: 0, ..receiving("t", "g") };
    api.assert_dry(&brief).await;
    api.send("t", [keyed("k", "first")]).await;

    let stall = disk.stall_syncs();
    let (taken, ()) = tokio::join!(api.take(&brief, 1), async {
        pass(now_ms() + brief.lease_ms + 1000).await;
        drop(stall);
    });
    api.renew(&taken, 0).await.unwrap();
}

#[tokio::test]
async fn a_sender_that_reads_no_replies_holds_up_no_other() {
    let disk = FaultyDisk::new();
    let options = Options { segment_bytes: 16 << 20, ..Options::default() };
    let Served { api, address, .. } = &serve_with(&disk, options).await;
    let request = |megabytes| sending("t", vec![text("x".repeat(1 << 20)); megabytes]);
    // The first reply fills the client's window, and the second comes while the last request waits.
    let requests = [request(0), request(3), request(14), request(3)];
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let mut client =
        broker_client::BrokerClient::new(endpoint.initial_stream_window_size(16).connect_lazy());

    let (stall, (all_taken, taken)) = (disk.stall_syncs(), tokio::sync::oneshot::channel());
    let end = stream::once(async { all_taken.send(()) }).filter_map(async |_| None);
    let deaf = client.send_stream(stream::iter(requests).chain(end)).await.unwrap();
    in_time("the requests leave", taken).await.unwrap();
    for _ in 0..20 {
        client.describe(DescribeRequest {}).await.unwrap();
    }
    drop(stall);

    let stored = async || api.admin().get_topic(TopicRequest { name: "t".into() }).await;
    eventually("all are stored", async || stored().await.is_ok_and(|t| t.get_ref().messages == 20))
        .await;
    api.try_send(request(15)).await.unwrap();
    drop(deaf);
}

#[tokio::test]
async fn taking_one_message_at_a_time_crosses_an_expired_backlog_with_few_writes() {
    let disk = FaultyDisk::new();
    let options = Options { segment_bytes: 8 << 20, ..Options::default() };
    let Served { api, .. } = &serve_with(&disk, options).await;
    api.send("t", vec![expiring(1, keyed("k", "stale")); 10_000]).await;
    api.send("t", [keyed("k", "first"), keyed("k", "second")]).await;
    pass(now_ms() + 10).await;

    let (before, one) = (disk.steps(), ReceiveRequest { max_messages: 1, ..receiving("t", "g") });
    for body in ["first", "second"] {
        let taken = api.take(&one, 1).await;
        assert_eq!(bodies(&taken), [body]);
        api.ack(&taken).await.unwrap();
    }
    assert_eq!(api.progress("g").await.expired, 10_000);
    assert!(disk.steps() - before < 1000, "{} steps", disk.steps() - before);
}
