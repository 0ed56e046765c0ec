use serde_json::Value;

use crate::{
    harness::{Broker, run},
    remoting_wire::Socket,
    security::Secured,
};

const FORGERY: &str = "x\nERROR forged\u{1b}[2J";

/// Two members that disagree, which is logged with their names.
fn provoke_a_warning(broker: &Broker) {
    broker.cli(&["topic", "add", "t"]).succeeds();
    let mut sockets = [Socket::to(broker), Socket::to(broker)];
    sockets[0].heartbeat(FORGERY, &[("t", "a")]).succeeded();
    sockets[1].heartbeat("other", &[("t", "b")]);
}

#[test]
fn a_json_log_is_one_object_a_line_even_when_the_start_fails() {
    let mut broker = Broker::start_with(&["--log-format", "json"]);
    provoke_a_warning(&broker);
    broker.cli(&["topic", "rm", "t", "--force"]).succeeds();
    let refused = run(&mut broker.serve_command(), "").fails_with("cannot listen").stderr;
    broker.stop();

    let log = broker.stderr() + &refused;
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let find =
        |words| events.iter().find(|event| event["message"].as_str().unwrap().contains(words));
    assert!(events.iter().all(|event| event["timestamp"].is_string()));
    assert_eq!(find("the console").unwrap()["address"], broker.http_address());
    assert_eq!(find("deleted a topic").unwrap()["topic"], "t");
    assert_eq!(find("gets no queues").unwrap()["level"], "WARN");
    assert_eq!(find("cannot listen").unwrap()["level"], "ERROR");
}

#[test]
fn a_text_log_keeps_a_clients_words_on_their_line_and_leaves_out_lower_levels() {
    let mut broker = Broker::start_with(&["--log-level", "warn"]);
    provoke_a_warning(&broker);
    broker.stop();
    let log = broker.stderr();
    assert!(log.contains(r"x\nERROR forged") && !log.contains('\u{1b}'), "{log}");
    assert!(log.lines().all(|line| line.contains(" WARN ")), "{log}");
}

#[test]
fn whatever_drops_skips_or_repeats_messages_is_logged_with_its_user() {
    let mut own = Secured::start(&["--log-format", "json"]);
    own.cli("ada", "send t a").succeeds();
    own.cli("ada", "consume t --group g --count 1").succeeds();
    let done = [
        ("group seek g t --to earliest", "moved a group"),
        ("group edit g --max-attempts 1", "changed a group"),
        ("dlq redrive g --all", "redrove dead letters"),
        ("dlq purge g --all --force", "purged dead letters"),
        ("topic edit t --max-age 1h --force", "changed a topic"),
        ("topic purge t --force", "purged a topic"),
        ("group rm g --force", "deleted a group's progress"),
        ("topic rm t --force", "deleted a topic"),
    ];
    done.iter().for_each(|(command, _)| drop(own.cli("ada", command).succeeds()));
    own.broker.stop();
    let log = own.broker.stderr();
    let events = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let by_ada = events.filter(|event| event["by"] == "ada").map(|event| event["message"].clone());
    assert_eq!(by_ada.collect::<Vec<_>>(), done.map(|(_, message)| message));
}
