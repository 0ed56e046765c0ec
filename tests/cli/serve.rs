use std::process::Command;

use super::{Shell, words};
use crate::harness::{Broker, Process, Signal, apogee, own_loopback, run};

fn serve(address: &str, data: impl AsRef<std::path::Path>) -> Command {
    let mut command = apogee(&[
        "serve",
        "--segment-size",
        "8MiB",
        "--remoting",
        "off",
        "--http",
        "off",
        "--grpc",
        address,
        "--data",
    ]);
    command.arg(data.as_ref());
    command
}

#[test]
fn serve_prints_only_its_ready_line_and_stops_cleanly_on_either_signal() {
    let (data, host) = (tempfile::tempdir().unwrap(), own_loopback());
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = Process::spawn(&mut serve(&format!("{host}:0"), data.path().join("new")));
        let ready = broker.read_line().unwrap();
        let port = ready.strip_prefix(&format!("ready grpc={host}:")).expect(&ready);
        assert_ne!(port.parse::<u16>().unwrap(), 0);
        broker.signal(signal);
        assert_eq!(broker.wait().succeeds().text(), "");
    }
}

#[test]
fn a_clean_stop_does_not_wait_for_consumers_and_keeps_every_message() {
    let mut broker = Broker::start();
    broker.feed("send log --lines", "a\nb\n").succeeds();
    let mut consumer = Process::spawn(&mut broker.command(&words("consume log --group audit")));
    assert_eq!(consumer.read_line().unwrap(), "a");
    broker.stop();
    broker.restart();
    assert_eq!(broker.contents("log"), b"a\nb\n");
}

#[test]
fn a_busy_port_is_named_and_its_owner_keeps_serving() {
    let (broker, data) = (Broker::start(), tempfile::tempdir().unwrap());
    run(&mut serve(broker.address(), &data), "").fails_with(broker.address()).fails_with("--grpc");
    broker.run("send log a");
}

#[test]
fn a_data_folder_in_use_is_named_and_its_owner_keeps_serving() {
    let broker = Broker::start();
    broker.run("send log a");
    let second = run(&mut serve(&format!("{}:0", own_loopback()), broker.data_dir()), "");
    second.fails_with(broker.data_dir().to_str().unwrap()).fails_with("in use");
    broker.run("send log b");
    assert_eq!(broker.contents("log"), b"a\nb\n");
}

#[test]
fn a_data_folder_that_is_a_file_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let refused = run(&mut serve(&format!("{}:0", own_loopback()), &file), "");
    refused.fails_with(file.path().to_str().unwrap());
}

#[test]
fn an_address_beyond_loopback_is_refused_without_allow_anonymous() {
    let data = tempfile::tempdir().unwrap();
    for address in ["0.0.0.0:0", "[::]:0"] {
        assert_eq!(run(&mut serve(address, &data), "").fails_with("--allow-anonymous").text(), "");
    }
}

#[test]
fn a_bad_setting_is_refused_before_the_data_folder_is_made() {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("new");
    for (flags, cause) in [
        ("--flush never", "sync, async"),
        ("--max-message-size lots", "64MiB"),
        ("--max-message-size 512MiB", "at most"),
        ("--delay-levels 1s,5", "unit"),
    ] {
        run(serve(&format!("{}:0", own_loopback()), &data).args(words(flags)), "")
            .fails_with(cause);
    }
    run(&mut serve("8081", &data), "").fails_with("HOST:PORT");
    assert!(!data.exists());
}

#[test]
fn an_idle_broker_keeps_its_heap_small() {
    let broker = Broker::start();
    broker.run("send log a");
    let heap_bytes = broker.anonymous_memory_bytes();
    assert!(heap_bytes < 12 << 20, "{heap_bytes} bytes");
}
