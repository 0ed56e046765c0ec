//! `apogee bench`, at sizes that say nothing about speed.

use serde_json::json;

use crate::harness::{Broker, Process, Signal};

fn assert_nothing_is_left(broker: &Broker) {
    for noun in ["topic", "group"] {
        assert_eq!(broker.cli(&[noun, "ls", "--json"]).succeeds().json(), json!([]));
    }
}

/// The names of the results that a small run prints.
fn results(broker: &Broker, arguments: &str) -> Vec<String> {
    let command = format!("bench --json --count 300 --batch 70 --queues 3 {arguments}");
    let run = broker.cli(&command.split_whitespace().collect::<Vec<_>>()).succeeds();
    assert_nothing_is_left(broker);
    run.json_values().iter().map(|result| result["workload"].as_str().unwrap().into()).collect()
}

#[test]
fn the_default_set_runs_and_leaves_nothing_behind() {
    let expected = ["lone", "many", "bulk", "small", "read-first", "read-second", "read", "drain"];
    assert_eq!(results(&Broker::start(), ""), expected);
}

#[test]
fn every_other_workload_runs_and_leaves_nothing_behind() {
    let broker = Broker::start();
    for (arguments, expected) in [
        ("keyed --keys 20 --handler 1ms", &["keyed"][..]),
        ("drain-keyed --keys 20", &["drain-keyed"]),
        (
            "stuck-key --backlog 5000 --handler 0s",
            &["stuck-key-warm-up", "stuck-key-baseline", "stuck-key"],
        ),
        ("tag", &["tag-baseline", "tag"]),
        ("priority", &["priority-overtake", "priority-drain"]),
        ("sql", &["sql"]),
        ("timers --backlog 5000", &["timers-fill", "timers"]),
        ("transactions", &["transactions"]),
        ("delivery", &["delivery"]),
    ] {
        assert_eq!(results(&broker, arguments), expected);
    }
}

#[test]
fn a_workload_under_strain_comes_with_its_baseline() {
    let broker = Broker::start();
    let loads = ["queues-many", "queues-bulk", "queues-drain"];
    let expected = [loads.map(|load| format!("{load}-baseline")), loads.map(String::from)];
    assert_eq!(results(&broker, "queues"), expected.concat());
    let expected = ["cold-many", "cold-bulk"]
        .map(|load| ["-baseline", "", "-reader"].map(|suffix| format!("{load}{suffix}")));
    assert_eq!(results(&broker, "cold"), expected.concat());
}

#[test]
fn sends_and_drains_take_any_mix_of_connections_groups_and_calls() {
    let broker = Broker::start();
    for arguments in [
        "many --connections 3 --properties 4",
        "bulk --connections 3 --properties 4 --unary",
        "drain --connections 5 --groups 2 --properties 4",
        "drain --connections 2 --groups 3 --unary",
        "drain-keyed --connections 3 --keys 20 --skew",
    ] {
        assert_eq!(results(&broker, arguments), [arguments.split(' ').next().unwrap()]);
    }
    broker.cli(&["bench", "tag", "--unary"]).fails_with("take --unary");
}

#[test]
fn the_floor_is_a_sync_plus_a_round_trip_and_leaves_no_file() {
    let (broker, folder) = (Broker::start(), tempfile::tempdir().unwrap());
    let command = ["bench", "floor", "--count=20", "--json", "--folder"];
    let run = broker.cli(&[&command[..], &[folder.path().to_str().unwrap()]].concat()).succeeds();
    let median_us = |name: &str| {
        let figures = run.json_values().into_iter().find(|figures| figures["workload"] == name);
        figures.unwrap()["median_us"].as_f64().unwrap()
    };
    assert!((median_us("floor") - median_us("floor-sync") - median_us("floor-trip")).abs() < 1e-6);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    broker.cli(&[&command[..], &["/no/such/folder"]].concat()).fails_with("give --folder");
}

#[test]
fn fill_keeps_its_topic_and_refuses_one_that_exists() {
    let broker = Broker::start();
    let fill = ["bench", "fill", "--topic", "backlog", "--count", "50"];
    broker.cli(&fill).succeeds();
    broker.cli(&fill).fails_with("exists");
    let topic = broker.cli(&["topic", "info", "backlog", "--json"]).succeeds().json();
    assert_eq!(topic["messages"], 50);
}

#[test]
fn a_run_whose_messages_vanish_fails_and_prints_no_figures() {
    let broker = Broker::start();
    let mut bench =
        Process::spawn(&mut broker.command(&["bench", "many", "--count=50", "--json", "--step"]));
    let mut input = bench.take_stdin();
    assert_eq!(bench.read_line().unwrap(), r#"{"phase":"start"}"#);
    std::io::Write::write_all(&mut input, b"\n").unwrap();
    assert_eq!(bench.read_line().unwrap(), r#"{"phase":"end"}"#);

    let topics = broker.cli(&["topic", "ls", "--names"]).succeeds();
    broker.cli(&["topic", "purge", topics.lines()[0], "--force"]).succeeds();
    drop(input);
    assert_eq!(bench.wait().fails_with("confirmed 50 messages, and holds 0").text(), "");
    assert_nothing_is_left(&broker);
}

#[test]
fn an_interrupted_run_removes_its_topic_and_group() {
    let broker = Broker::start();
    let mut bench =
        Process::spawn(&mut broker.command(&["bench", "drain", "--count=50", "--json", "--step"]));
    let _input = bench.take_stdin();
    assert_eq!(bench.read_line().unwrap(), r#"{"phase":"start"}"#);
    bench.signal(Signal::INT);
    bench.wait().fails_with("interrupted");
    assert_nothing_is_left(&broker);
}
