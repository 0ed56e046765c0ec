//! Runs the Java programs in `java/`, which check their own expectations.
//!
//! `ROCKETMQ_CLIENT_VERSION` picks the version of `rocketmq-client`.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Lines, PipeReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{ChildStdin, Command, Stdio},
    sync::LazyLock,
    thread,
};

use apogee_proto::v1::{self, Codec, Message};
use prost::Message as _;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    harness::{Broker, Process, own_loopback, wait_for},
    security::{Secured, secret_of},
};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rocketmq/java");
/// What the programs expect of the broker.
pub const FLAGS: [&str; 4] = [
    "--delay-levels=1s,3s,1s,2s,4s",
    "--check-after=1s",
    "--check-interval=1s",
    "--max-checks=1000",
];

/// The folder with the compiled programs and their jars.
static BUILD: LazyLock<PathBuf> = LazyLock::new(|| {
    let version = env::var("ROCKETMQ_CLIENT_VERSION").unwrap_or("5.1.0".into());
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("rocketmq-java-{version}"));
    let maven = Command::new("mvn")
        .args(["--batch-mode", "--quiet", "--file", PROJECT, "compile"])
        .args([format!("-Dclient.version={version}"), format!("-Doutput={}", folder.display())])
        .args((version.as_str() < "5.3.3").then_some("--activate-profiles=acl"))
        .output()
        .expect("these tests need Maven and a JDK, 17 or later; tests/run installs them");
    assert!(maven.status.success(), "{}", String::from_utf8_lossy(&maven.stdout));
    folder
});

/// A run of scenarios. It has its own deadlines, which are longer than a client's lock or heartbeat.
pub struct Java {
    process: Process,
    requests: Lines<BufReader<PipeReader>>,
    answers: ChildStdin,
    home: TempDir,
}

impl Java {
    /// With no names, runs every scenario that asks for nothing.
    pub fn start(name_server: &str, options: &[&str], names: &[&str]) -> Self {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (output, input) = io::pipe().unwrap();
        let mut command = Command::new("java");
        command
            .arg(format!("@{PROJECT}/java.options"))
            .arg(format!("-Duser.home={}", home.path().display()))
            .args(options)
            .args(["-cp", &format!("{0}/classes:{0}/jars/*", BUILD.display())])
            .args(["scenarios.Main", name_server, "apogee"])
            .args(names);
        let mut process = Process::spawn_with(&mut command, Stdio::piped(), input.into());
        let answers = process.take_stdin();
        Self { process, requests: BufReader::new(output).lines(), answers, home }
    }

    /// Waits for the next request, which must start with `verb`, and answers once `act` is done.
    pub fn serve(&mut self, verb: &str, act: impl FnOnce(&[&str])) {
        let line = self.requests.by_ref().map(Result::unwrap).find(|line| line.starts_with("? "));
        let line = line.unwrap_or_else(|| panic!("the program ended before it asked for {verb}"));
        let words: Vec<_> = line.split(' ').collect();
        assert_eq!(words[1], verb);
        act(&words[2..]);
        writeln!(self.answers).unwrap();
    }

    pub fn passes(mut self) {
        let observations = self.requests.by_ref().count();
        assert!(self.process.wait_unread().success(), "a scenario failed");
        println!("{observations} observations\n{}", self.process.stderr());
    }
}

impl Drop for Java {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.home.path().join("logs/rocketmqlogs/rocketmq_client.log");
            let log = fs::read_to_string(log).unwrap_or_default();
            let notable = |line: &&str| {
                ["WARN", "ERROR", "Exception: "].iter().any(|word| line.contains(word))
                    && !line.contains("RouteInfo")
            };
            let lines: Vec<_> = log.lines().filter(notable).take(200).collect();
            eprintln!("--- log of the client\n{}", lines.join("\n"));
        }
    }
}

#[test]
fn programs_written_for_rocketmq_run_unchanged() {
    let broker = Broker::start_with(&FLAGS);
    Java::start(broker.remoting_address(), &[], &[]).passes();
    assert!(broker.stderr().contains(r#"gets no queues: group "group-two-filters""#));
}

#[test]
fn a_producer_and_an_orderly_consumer_go_on_through_a_kill_of_the_broker() {
    let mut broker = Broker::start_with(&FLAGS);
    let mut java = Java::start(broker.remoting_address(), &[], &["restart"]);
    java.serve("restart", |_| broker.restart());
    java.passes();
}

#[test]
fn programs_written_for_rocketmqs_grpc_sdk_run_unchanged_through_a_port_mapping() {
    let broker = Broker::start_with(&FLAGS);
    let outside = TcpListener::bind((own_loopback(), 0)).unwrap();
    let endpoints = format!("-Dendpoints={}", outside.local_addr().unwrap());
    forward(outside, broker.address().into());
    Java::start(broker.remoting_address(), &[&endpoints], &[]).passes();
}

#[test]
fn the_grpc_sdks_producer_and_fifo_consumer_go_on_through_a_kill_of_the_broker() {
    let mut broker = Broker::start_with(&FLAGS);
    let endpoints = format!("-Dendpoints={}", broker.address());
    let mut java = Java::start(broker.remoting_address(), &[&endpoints], &["sdk-restart"]);
    java.serve("restart", |_| broker.restart());
    java.passes();
}

#[test]
fn both_kinds_of_client_sign_in_over_tls_and_get_only_their_rights() {
    for (scenario, option) in [("signed", "-Dtls.enable=true"), ("sdk-signed", "-Dendpoints=GRPC")]
    {
        let mut own = Secured::start(&FLAGS);
        own.cli("ada", "topic add orders").succeeds();
        own.add("shop", "--send orders");
        own.add("bill", "--consume orders --group billing");
        if scenario == "signed" {
            own.broker.restart_with(&[&FLAGS[..], &["--require-tls"]].concat());
        }
        let option = option.replace("GRPC", own.broker.address());
        let suffix = format!("-Dsecret.suffix={}", secret_of(""));
        let mut java = Java::start(own.broker.remoting_address(), &[&option, &suffix], &[scenario]);
        if scenario == "sdk-signed" {
            java.serve("remove", |_| drop(own.cli("ada", "user rm bill --force").succeeds()));
        }
        java.passes();
    }
}

#[test]
fn messages_cross_to_the_native_api_and_back_with_every_field() {
    let broker = Broker::start_with(&FLAGS);
    let mut java = Java::start(broker.remoting_address(), &[], &["crossing"]);
    java.serve("echo", |words| {
        let [id, born_at_ms, born_port] = words else { panic!("{words:?}") };
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let mut grpc = runtime.block_on(broker.grpc());
        let pull = v1::PullRequest { topic: "crossing".into(), ..Default::default() };
        let runs = runtime.block_on(grpc.pull(pull)).unwrap().into_inner().runs;
        let batches = runs.into_iter().map(|run| v1::Batch::decode(run.batch).unwrap());
        let mut messages: Vec<_> = batches.flat_map(|batch| batch.messages).collect();

        let expected = Message {
            body: [0, 255, 1, 2, 128].to_vec().into(),
            id: id.to_string(),
            tag: "paid".into(),
            keys: vec!["order-7".into(), "customer-12".into()],
            order_key: "customer-12".into(),
            properties: [("region".into(), "华东".into())].into(),
            flag: -42,
            born_at_ms: born_at_ms.parse().unwrap(),
            born_host: format!("127.0.0.1:{born_port}"),
            ..Default::default()
        };
        assert_eq!(messages[0], expected);
        let codecs: Vec<_> = messages[1..].iter().map(|each| (&*each.tag, each.codec())).collect();
        assert_eq!(codecs, [("LZ4", Codec::Lz4), ("ZSTD", Codec::Zstd), ("ZLIB", Codec::Zlib)]);

        let gzip = b"\x1f\x8b\x08\0\0\0\0\0\x02\x03\xab\xca\x2c\x28\x48\x4d\x01\0\x57\x68\xc2\xe2\x06\0\0\0";
        messages.push(Message { body: "bare".into(), ..Default::default() });
        messages.push(Message {
            body: gzip.to_vec().into(),
            codec: Codec::Gzip.into(),
            ..Default::default()
        });
        let send = v1::SendRequest {
            topic: "crossing-echo".into(),
            batch: v1::Batch { messages }.encode_to_vec().into(),
            ..Default::default()
        };
        runtime.block_on(grpc.send(send)).unwrap();
    });
    java.passes();
}

#[test]
fn group_info_shows_the_members_and_lag_of_java_consumers_and_why_one_waits() {
    let broker = Broker::start_with(&FLAGS);
    let subscription = || -> Value {
        let group = broker.cli(&["group", "info", "inspected", "--json"]).succeeds().json();
        let mut all = group["subscriptions"].as_array().unwrap().iter();
        all.find(|each| each["topic"] == "inspected").unwrap().clone()
    };
    let members = |shown: &Value| -> Vec<Value> {
        shown["members"].as_array().unwrap().iter().map(|each| each["client"].clone()).collect()
    };
    let mut java = Java::start(broker.remoting_address(), &[], &["inspected"]);
    java.serve("behind", |clients| {
        wait_for("both members", || members(&subscription()) == clients);
        let shown = subscription();
        assert_eq!((&shown["lag"], &shown["filter"]), (&json!(5), &json!({"tag": "paid"})));
        let reason = shown["stalled"].as_str().unwrap();
        for named in [clients[0], clients[1], "paid", "sent"] {
            assert!(reason.contains(named), "{named} is missing from: {reason}");
        }
    });
    java.serve("finished", |_| {
        wait_for("no members", || members(&subscription()).is_empty());
        assert_eq!(subscription()["lag"], 0);
    });
    java.passes();
}

#[test]
fn group_seek_moves_a_java_consumer_before_it_starts_and_while_it_runs() {
    let broker = Broker::start_with(&FLAGS);
    broker.cli(&["group", "add", "sought"]).succeeds();
    let mut java = Java::start(broker.remoting_address(), &[], &["sought"]);
    for _ in 0..2 {
        java.serve("seek", |to| {
            broker.cli(&["group", "seek", "sought", "sought", "--force", "--to", to[0]]).succeeds();
        });
    }
    java.passes();
}

/// The client also uses the protocol's binary headers here, and JSON everywhere else.
#[test]
fn one_flag_makes_a_broker_behind_another_host_and_port_usable() {
    let outside = TcpListener::bind((own_loopback(), 0)).unwrap();
    let advertised = outside.local_addr().unwrap().to_string();
    let broker = Broker::start_with(&[&FLAGS[..], &["--advertise", &advertised]].concat());
    assert!(broker.stderr().contains(&advertised), "the log names the advertised address");
    forward(outside, broker.remoting_address().into());
    let names =
        ["advertised", "send-batch", "retry", "lookup-id", "transaction-checked", "request-reply"];
    Java::start(&advertised, &["-Drocketmq.serialize.type=ROCKETMQ"], &names).passes();
}

/// Passes connections on, as a container's published port does.
fn forward(outside: TcpListener, inside: String) {
    let copy = |from: &TcpStream, to: &TcpStream| {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || {
            io::copy(&mut from, &mut to).ok();
            to.shutdown(Shutdown::Both).ok();
        });
    };
    thread::spawn(move || {
        for client in outside.incoming().map_while(Result::ok) {
            let Ok(broker) = TcpStream::connect(&inside) else { return };
            copy(&client, &broker);
            copy(&broker, &client);
        }
    });
}
