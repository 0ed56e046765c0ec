//! What all commands share: help, the choice of a broker, and its absence.

use std::{net::TcpListener, process::Stdio};

use super::{Shell, words};
use crate::harness::{Broker, Process, apogee, own_loopback, run};

/// A port that takes connections and never answers, and its address.
fn silent_server() -> (TcpListener, String) {
    let listener = TcpListener::bind((own_loopback(), 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

#[test]
fn every_example_in_the_help_and_the_manual_is_a_valid_command() {
    let nouns = ["", "send", "consume", "topic", "group", "message", "timer", "transaction", "dlq"];
    let help = |noun| run(&mut apogee(&words(&format!("{noun} --help"))), "").succeeds();
    let mut pages: Vec<_> = nouns.map(|noun| help(noun).text().to_owned()).into();
    pages.push(include_str!("../../docs/cli.md").into());
    let (_listener, silent) = silent_server();
    for page in pages {
        let commands = page.lines().flat_map(|line| line.split(" | "));
        let commands = commands.filter_map(|command| command.trim().strip_prefix("apogee "));
        let mut checked = 0;
        for command in
            commands.filter(|line| !line.starts_with("serve") && !line.starts_with("bench"))
        {
            let command = command.split(" < ").next().unwrap().split(" > ").next().unwrap();
            let command = command.split("  #").next().unwrap();
            let command = command.replace("$id", "1");
            // The only error that it may get to is that no broker answers.
            let arguments =
                [&["--server", &silent, "--timeout", "1ms"], &words(&command)[..]].concat();
            run(&mut apogee(&arguments), "").fails_with(&silent);
            checked += 1;
        }
        assert!(checked >= 3, "too few examples in\n{page}");
    }
}

#[test]
fn the_operations_page_says_what_to_do_for_each_alert() {
    let rules = include_str!("../../deploy/alerts.yml").lines();
    let alerts: Vec<_> = rules.filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    let rows = include_str!("../../docs/operations.md").lines();
    let answered = rows.filter(|row| row.starts_with("| `Apogee")).map(|row| row.split('`').nth(1));
    assert!(!alerts.is_empty());
    assert_eq!(answered.flatten().collect::<Vec<_>>(), alerts);
}

#[test]
fn the_server_flag_overrides_the_environment_and_may_list_several() {
    let (first, mut second) = (Broker::start(), Broker::start());
    first.run(&format!("topic add elsewhere --server {}", second.address()));
    assert_eq!(second.run("topic ls --names").lines(), ["elsewhere"]);
    second.stop();
    first.run(&format!("--server {},{} send here a", second.address(), first.address()));
    assert_eq!(first.run("topic ls --names").lines(), ["here"]);
}

#[test]
fn a_broker_that_is_not_running_is_named_with_the_remedy() {
    let mut broker = Broker::start();
    broker.stop();
    for line in ["send log a", "consume log", "topic ls"] {
        broker.try_run(line).fails_with(broker.address()).fails_with("apogee serve");
    }
}

#[test]
fn a_server_that_never_answers_is_given_up_at_the_timeout() {
    let (_listener, address) = silent_server();
    run(&mut apogee(&["topic", "ls", "--server", &address, "--timeout", "200ms"]), "")
        .fails_with(&address);
}

#[test]
fn a_closed_pipe_ends_a_listing_quietly_but_never_passes_for_an_edit() {
    let broker = Broker::start();
    broker.run("topic add orders");
    let into_closed_pipe = |line| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        Process::spawn_with(&mut broker.command(&words(line)), Stdio::null(), writer.into()).wait()
    };
    for line in ["topic ls", "topic ls --names", "topic info orders --json"] {
        assert_eq!(into_closed_pipe(line).succeeds().stderr, "");
    }
    let edit = into_closed_pipe("topic edit orders --queues 2");
    assert_eq!(edit.status.success(), broker.json("topic info orders")["queues"] == 2);
}
