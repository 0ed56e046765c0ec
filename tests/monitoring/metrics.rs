use std::{collections::BTreeMap, process::Command, sync::Arc};

use apogee_broker::{
    engine::Settings,
    grpc, http,
    node::{Gates, Node},
    transport::{Budget, Listener, Protocol},
};
use apogee_storage::{FaultyDisk, Options};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use tokio::net::TcpListener;

use super::{in_checkout, request};
use crate::{
    harness::{Broker, Process, apogee, eventually, own_loopback, run, wait_for},
    remoting_wire::{self, Socket},
    security::{Secured, secret_of},
    wire::*,
};

/// Each series, with its labels as written.
fn scrape(broker: &Broker) -> BTreeMap<String, f64> {
    let page = broker.get("/metrics").is(200, "").body;
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let samples = samples.map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

fn promtool(arguments: &[&str], input: &str) {
    let finished =
        run(Command::new("promtool").args(arguments).current_dir(in_checkout("")), input);
    assert!(finished.status.success(), "{}{}", finished.text(), finished.stderr);
}

#[tokio::test]
async fn metrics_count_what_producers_and_consumers_did() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    let before_ms = now_ms();
    api.send("t", (0..10).map(text)).await;
    let after_ms = now_ms();
    api.send("t", [delayed(LONG_MS, text("later"))]).await;
    api.try_send(sending("t", [text("x".repeat(5 << 20))])).await.unwrap_err();
    let taken = api.take(&ReceiveRequest { max_messages: 8, ..request }, 8).await;
    api.ack(&taken[..4]).await.unwrap();
    api.nack(&taken[4..6], Some(LONG_MS)).await;
    api.reject(&taken[6..7]).await;
    api.dead_letters("g", 1).await;
    let mut member = api.join(joining("t", "streaming")).await.unwrap();
    member.drain(10).await;
    pass(after_ms + 50).await;

    let metrics = scrape(&broker);
    let of_g = |name| metrics[&format!("apogee_group_{name}{{group=\"g\",topic=\"t\"}}")];
    for (name, value) in [
        ("lag_messages", 5.0),
        ("leased_messages", 1.0),
        ("retrying_messages", 2.0),
        ("delivered_messages_total", 8.0),
        ("acked_messages_total", 4.0),
        ("failed_messages_total", 3.0),
    ] {
        assert_eq!(of_g(name), value, "{name}");
    }
    let age_ms = of_g("oldest_unacked_age_seconds") * 1000.0;
    assert!((45.0..=(now_ms() - before_ms + 5) as f64).contains(&age_ms), "{age_ms}");
    for (series, value) in [
        (r#"apogee_group_acked_messages_total{group="streaming",topic="t"}"#, 10.0),
        (r#"apogee_group_members{group="streaming",topic="t"}"#, 1.0),
        (r#"apogee_group_dead_letters{group="g"}"#, 1.0),
        (r#"apogee_topic_sent_messages_total{topic="t"}"#, 10.0),
        (r#"apogee_topic_pending_timers{topic="t"}"#, 1.0),
        (r#"apogee_refused_sends_total{code="too_large"}"#, 1.0),
        (r#"apogee_connections{protocol="remoting"}"#, 0.0),
        ("apogee_sent_messages_total", 11.0),
        ("apogee_send_duration_seconds_count", 2.0),
        (r#"apogee_send_duration_seconds_bucket{le="+Inf"}"#, 2.0),
    ] {
        assert_eq!(metrics[series], value, "{series}");
    }
    for series in [
        "apogee_sync_duration_seconds_sum",
        "apogee_disk_stored_bytes",
        "apogee_heap_bytes",
        "process_open_fds",
    ] {
        assert!(metrics[series] > 0.0, "{series}");
    }
}

#[test]
fn remoting_sends_commits_and_connections_are_counted_once() {
    let broker = Broker::start();
    broker.cli(&["topic", "add", "t"]).succeeds();
    let mut socket = Socket::to(&broker);
    (0..3).for_each(|_| _ = socket.send("t", "paid", ""));
    for offset in ["0", "2", "2"] {
        let commit =
            remoting_wire::with(remoting_wire::queue("t"), json!({"commitOffset": offset}));
        socket.call(15, commit, b"").succeeded();
    }
    let metrics = scrape(&broker);
    assert_eq!(metrics["apogee_send_duration_seconds_count"], 3.0);
    assert_eq!(metrics[r#"apogee_group_acked_messages_total{group="g",topic="t"}"#], 2.0);
    assert_eq!(metrics[r#"apogee_group_lag_messages{group="g",topic="t"}"#], 1.0);
    let open = r#"apogee_connections{protocol="remoting"}"#;
    assert_eq!(metrics[open], 1.0);
    drop(socket);
    wait_for("the connection is gone", || scrape(&broker)[open] == 0.0);
}

#[tokio::test]
async fn past_the_cap_the_groups_that_are_furthest_behind_keep_their_series() {
    let broker = Broker::start_with(&["--metrics-cap", "2"]);
    let api = broker.api();
    for name in ["z", "m", "a", "b"] {
        api.send(name, [text("waits")]).await;
        api.seek(name, name, start::At::Earliest(true)).await;
        pass(now_ms() + 2).await;
    }
    let metrics = scrape(&broker);
    let lags = metrics.keys().filter_map(|series| series.strip_prefix("apogee_group_lag_messages"));
    assert!(lags.eq([r#"{group="m",topic="m"}"#, r#"{group="z",topic="z"}"#]));
    for kind in ["topic", "group", "subscription"] {
        assert_eq!(metrics[&format!("apogee_metrics_omitted{{kind=\"{kind}\"}}")], 2.0);
    }
    assert_eq!(metrics["apogee_lag_messages"], 4.0);
}

#[tokio::test]
async fn prometheus_accepts_the_metrics_and_the_manual_and_alerts_name_the_real_ones() {
    let broker = Broker::start();
    broker.api().send("a|b%c", [text("x")]).await;
    let subscription = json!({"topic": "a|b%c", "subString": "*", "expressionType": "TAG"});
    let consumer = json!({"groupName": "g", "messageModel": "BROADCASTING", "subscriptionDataSet": [subscription]});
    let heartbeat =
        json!({"clientID": "x\"} 1\nforged{\\ 2\u{1b}[2J", "consumerDataSet": [consumer]});
    let mut socket = Socket::to(&broker);
    socket.call(34, json!({}), heartbeat.to_string().as_bytes()).succeeded();

    let page = broker.get("/metrics").is(200, r#"member="x\"} 1\nforged{\\ 2\\u{1b}[2J"} 1"#).body;
    promtool(&["check", "metrics"], &page);
    let grpc = format!("{}:8101", own_loopback());
    let data = tempfile::tempdir().unwrap();
    let mut serve =
        apogee(&["serve", "--remoting=off", "--segment-size=8MiB", "--node=1", "--data"]);
    serve
        .arg(data.path())
        .args([format!("--peers=1={grpc}"), format!("--http={}:0", own_loopback())]);
    let mut node = Process::spawn(&mut serve);
    let ready = node.read_line().unwrap();
    let of_set = request(ready.split_once("http=").unwrap().1, "GET /metrics", &[], "").body;
    promtool(&["check", "metrics"], &of_set);
    let page = page + &of_set;
    let names: Vec<_> =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let read = |path| std::fs::read_to_string(in_checkout(path)).unwrap();
    let manual = read("docs/metrics.md");
    for name in &names {
        assert!(manual.contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
    }
    let text = manual + &read("deploy/alerts.yml");
    let words = text.split(|own: char| !own.is_ascii_alphanumeric() && own != '_');
    for word in words.filter(|word| word.starts_with("apogee_") || word.starts_with("process_")) {
        assert!(names.contains(&word.trim_end_matches("_bucket")), "there is no metric {word}");
    }
}

#[test]
fn the_example_alerts_are_valid_and_fire_when_they_should() {
    promtool(&["check", "rules", "deploy/alerts.yml"], "");
    promtool(&["test", "rules", "tests/monitoring/alerts.yml"], "");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stalled_disk_makes_a_broker_unready_while_it_stays_alive_and_gives_metrics() {
    let (disk, options) =
        (FaultyDisk::new(), Options { segment_bytes: 1 << 20, ..Options::default() });
    let node = Node::open(Arc::new(disk.clone()), options, Settings::default()).unwrap();
    let listen = async |protocol| {
        let socket = TcpListener::bind((own_loopback(), 0)).await.unwrap();
        (
            socket.local_addr().unwrap().to_string(),
            Listener::new(socket, protocol, Arc::default(), Budget::new(1 << 30)),
        )
    };
    let ((address, native), (web, listener)) =
        (listen(Protocol::Grpc).await, listen(Protocol::Http).await);
    let gates = Gates::lone(node.clone(), Default::default());
    tokio::spawn(grpc::serve(gates.clone(), native));
    tokio::spawn(http::serve(gates, listener, http::Options { hosts: Vec::new(), metrics_cap: 1 }));
    let get = |path| request(&web, &format!("GET {path}"), &[], "");
    get("/readyz").is(200, "ready");

    let stall = disk.stall_syncs();
    let send = tokio::spawn(async move { Api::to(&address).send("t", [text("x")]).await });
    let unready = async || Some(get("/readyz")).filter(|answer| answer.status != 200);
    eventually("the broker is unready", unready).await.is(503, "for the disk");
    get("/livez").is(200, "alive");
    get("/metrics").is(200, "apogee_send_duration_seconds_count 0");
    drop(stall);
    send.await.unwrap();
    get("/readyz").is(200, "ready");
    get("/metrics").is(200, "apogee_send_duration_seconds_bucket{le=\"2.5\"} 0");
    node.close().unwrap();
}

#[test]
fn with_users_metrics_need_the_right_to_monitor_and_health_checks_need_nothing() {
    let secured = Secured::start(&[]);
    secured.add("prometheus", "--monitor");
    secured.add("shop", "--send orders");
    let scrape_as = |user| {
        let credentials = BASE64_STANDARD.encode(format!("{user}:{}", secret_of(user)));
        let header = format!("authorization: Basic {credentials}");
        request(secured.broker.http_address(), "GET /metrics", &[&header], "")
    };
    assert!(secured.broker.get("/metrics").is(401, "credentials").head.contains("Basic realm"));
    secured.broker.post("Admin/GetStatus", "").is(401, "credentials");
    scrape_as("nobody").is(401, "wrong");
    scrape_as("shop").is(403, "--monitor");
    scrape_as("prometheus").is(200, "apogee_topics 0");
    secured.broker.get("/readyz").is(200, "ready");
}
