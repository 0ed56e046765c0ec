//! The command line, run as a user runs it.

mod bench;
mod configuration;
mod consume;
mod dlq;
mod export;
mod group;
mod message;
mod send;
mod serve;
mod store;
mod terminal;
mod timer;
mod topic;
mod transaction;
mod usage;

use serde_json::Value;

use crate::harness::{Broker, Finished};

/// Splits a command line as a shell does, so that tests read like a terminal.
fn words(line: &str) -> Vec<&str> {
    let parts = line.split('\'').enumerate();
    let split = |(index, part)| match index % 2 {
        0 => str::split_whitespace(part).collect(),
        _ => vec![part],
    };
    parts.flat_map(split).collect()
}

/// The lines `1` to `count`, each padded with zeros to `width`.
fn numbered_lines(count: usize, width: usize) -> String {
    (1..=count).map(|number| format!("{number:0width$}\n")).collect()
}

/// Each line of a table with single spaces between its cells.
fn rows(output: &Finished) -> Vec<String> {
    output
        .text()
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}

#[track_caller]
fn assert_row(output: &Finished, start: &str) {
    assert!(
        rows(output).iter().any(|row| row.starts_with(start)),
        "{start:?} in\n{}",
        output.text()
    );
}

/// Runs client commands that are written as one line, with single quotes around spaces.
trait Shell {
    fn try_run(&self, line: &str) -> Finished;

    fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Finished;

    #[track_caller]
    fn run(&self, line: &str) -> Finished {
        self.try_run(line).succeeds()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).json()
    }

    /// Every body in a topic, as `consume` prints them.
    #[track_caller]
    fn contents(&self, topic: &str) -> Vec<u8> {
        let count = self.json(&format!("topic info {topic}"))["messages"].take();
        self.run(&format!("consume {topic} --count {count}")).stdout
    }

    /// The progress of a group on its only topic.
    #[track_caller]
    fn progress(&self, group: &str) -> Value {
        let found = self.try_run(&format!("group info {group} --json"));
        if found.status.success() { found.json()["subscriptions"][0].clone() } else { Value::Null }
    }
}

impl Shell for Broker {
    fn try_run(&self, line: &str) -> Finished {
        self.cli(&words(line))
    }

    fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Finished {
        self.cli_with_input(&words(line), input)
    }
}
