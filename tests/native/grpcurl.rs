//! Runs the commands of `docs/grpc.md` as a reader would, and compares the answers that it shows.

use std::process::Command;

use apogee_proto::v1::{Error, ErrorCode};
use serde_json::Value;

use crate::harness::{Broker, run};

const PAGE: &str = include_str!("../../docs/grpc.md");
const ADDRESS_ON_THE_PAGE: &str = "localhost:8081";
const ANY_VALUE: &str = "…";
const SEPARATOR: &str = "-- end of example --\n";

/// A block of commands, and the block after it that shows their output.
struct Example {
    commands: &'static str,
    language: &'static str,
    output: &'static str,
}

fn examples() -> Vec<Example> {
    let blocks = PAGE.split("```").skip(1).step_by(2);
    let blocks: Vec<_> = blocks.map(|block| block.split_once('\n').unwrap()).collect();
    let example = |pair: &[_]| match *pair {
        [("sh", commands), (language, output)] => Example { commands, language, output },
        _ => panic!("expected commands and then their output: {pair:?}"),
    };
    blocks.chunks(2).map(example).collect()
}

fn json_values(text: &str) -> Value {
    let values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    values.map(|value| value.unwrap_or_else(|error| panic!("{error} in\n{text}"))).collect()
}

/// Whether the two are equal, but for the values that the page leaves open.
fn agree(shown: &Value, actual: &Value) -> bool {
    match (shown, actual) {
        (Value::Object(shown), Value::Object(actual)) => {
            shown.len() == actual.len()
                && shown
                    .iter()
                    .all(|(name, one)| actual.get(name).is_some_and(|other| agree(one, other)))
        }
        (Value::Array(shown), Value::Array(actual)) => {
            shown.len() == actual.len()
                && shown.iter().zip(actual).all(|(one, other)| agree(one, other))
        }
        _ => shown == ANY_VALUE || shown == actual,
    }
}

#[test]
fn every_grpcurl_command_in_the_docs_gives_the_answer_shown() {
    let installed = Command::new("grpcurl").arg("-version").output().is_ok();
    assert!(installed, "grpcurl is not on PATH; install it, or run the tests with tests/run");

    let (broker, folder, examples) = (Broker::start(), tempfile::tempdir().unwrap(), examples());
    let script =
        examples.iter().map(|example| format!("{}printf -- '{SEPARATOR}'\n", example.commands));
    let script = script.collect::<String>().replace(ADDRESS_ON_THE_PAGE, broker.address());
    let shell =
        run(Command::new("bash").args(["-euc", &script]).current_dir(&folder), "").succeeds();

    let outputs: Vec<_> = shell.text().split_terminator(SEPARATOR).collect();
    assert_eq!(outputs.len(), examples.len());
    for (Example { commands, language, output: shown }, actual) in examples.into_iter().zip(outputs)
    {
        let same = match language {
            "json" => agree(&json_values(shown), &json_values(actual)),
            _ => shown == actual,
        };
        assert!(same, "{commands}\nprinted\n{actual}\nbut the page shows\n{shown}{}", shell.stderr);
    }
    for call in ["Broker/Send", "Broker/Receive", "Broker/Ack"] {
        assert!(script.contains(call), "the page no longer shows {call}");
    }
}

#[test]
fn the_docs_list_every_error_code_under_its_grpc_status() {
    for code in (1..1000).filter_map(|number| ErrorCode::try_from(number).ok()) {
        let status = tonic::Status::from(Error::new(code, "")).code();
        let name = format!("`{}`", code.as_str_name().trim_start_matches("ERROR_CODE_"));
        let row = PAGE.lines().find(|line| line.starts_with('|') && line.contains(&name));
        assert!(row.is_some_and(|row| row.starts_with(&format!("| `{status:?}`"))), "{name}");
    }
}
