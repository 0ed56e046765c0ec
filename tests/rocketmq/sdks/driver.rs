//! Runs the program that makes one SDK's calls: `driver.py`, `driver.mjs`, `driver.go` or `rust/`.
//!
//! It reads `[command, arguments]` from a line, and answers with a line of `{"Ok": value}` or
//! `{"Err": text}`. It has one producer and one simple consumer at a time.
//!
//! Its push consumers fail a body that starts with "fail", and never finish one that starts with
//! "hang". Its transaction checker answers "unknown" first, and after that commits a body that
//! starts with "commit". The command `next` waits for the next message that either was shown.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{ChildStdin, Command},
    sync::OnceLock,
    thread,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{GROUP, TOPIC};
use crate::{
    harness::{Broker, Process, wait_for},
    remoting_wire::with,
};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rocketmq/sdks");
const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/rocketmq");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sdk {
    Java,
    Python,
    Node,
    Go,
    Rust,
}

impl Sdk {
    /// Where the SDK is, once the first test that needs it has installed it.
    fn folder(self) -> &'static Path {
        static FOLDERS: [OnceLock<PathBuf>; 5] = [const { OnceLock::new() }; 5];
        FOLDERS[self as usize].get_or_init(|| {
            let language = format!("{self:?}").to_lowercase();
            let install = Command::new(format!("{HERE}/install")).arg(language).output().unwrap();
            assert!(install.status.success(), "{}", String::from_utf8_lossy(&install.stderr));
            String::from_utf8(install.stdout).unwrap().trim_end().into()
        })
    }

    /// Runs the program `first` or `driver`, whose SDK then keeps its log under `home`.
    pub fn command(self, program: &str, home: &Path) -> Command {
        let folder = self.folder().display();
        let words = match self {
            Self::Java => vec![
                "java".into(),
                format!("@{HERE}/../java/java.options"),
                format!("-Duser.home={}", home.display()),
                format!("--class-path={folder}:{folder}/jars/*"),
                "First".into(),
            ],
            Self::Python => {
                let source = if program == "first" { &format!("{EXAMPLES}/python") } else { HERE };
                let script = format!("{source}/{program}.py");
                vec![format!("{folder}/bin/python"), format!("{HERE}/loopback.py"), script]
            }
            Self::Node => vec!["node".into(), format!("{folder}/{program}.mjs")],
            Self::Go => vec![format!("{folder}/{program}")],
            Self::Rust => vec![format!("{folder}/debug/{program}")],
        };
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env("HOME", home);
        // gRPC's libraries would take even a loopback connection to a proxy that is named here.
        for proxy in ["grpc_proxy", "https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY"] {
            command.env_remove(proxy);
        }
        command
    }
}

/// A running driver. Dropping it kills it, with no goodbye to the broker.
pub struct Driver {
    process: Process,
    commands: ChildStdin,
    home: TempDir,
}

impl Driver {
    pub fn start(sdk: Sdk, broker: &Broker) -> Self {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut process = Process::spawn(&mut sdk.command("driver", home.path()));
        let mut driver = Self { commands: process.take_stdin(), process, home };
        driver.call("configure", json!({"endpoint": broker.address()}));
        driver
    }

    /// A driver with a producer for [`TOPIC`].
    pub fn producing(sdk: Sdk, broker: &Broker) -> Self {
        let mut driver = Self::start(sdk, broker);
        driver.call("start_producer", json!({"topics": [TOPIC]}));
        driver
    }

    pub fn attempt(&mut self, command: &str, arguments: Value) -> Result<Value, String> {
        self.commands.write_all(format!("{}\n", json!([command, arguments])).as_bytes()).unwrap();
        let answer = self.process.read_line().expect("the driver has died");
        serde_json::from_str(&answer).unwrap_or_else(|_| panic!("not an answer: {answer}"))
    }

    #[track_caller]
    pub fn call(&mut self, command: &str, arguments: Value) -> Value {
        self.attempt(command, arguments).expect(command)
    }

    /// Asserts that the program gets an error, with the broker's own words in it.
    #[track_caller]
    pub fn is_refused(&mut self, command: &str, arguments: Value, words: &str) {
        let error = self.attempt(command, arguments).expect_err(words);
        assert!(error.contains(words), "expected {words:?} in {error}");
    }

    #[track_caller]
    pub fn send(&mut self, body: &str, fields: Value) -> Value {
        self.call("send", message(body, fields))
    }

    #[track_caller]
    pub fn start_simple(&mut self, terms: Value) {
        self.call("start_simple", with(subscription(json!({"wait_s": 1})), terms));
    }

    /// Receives and acks until `count` messages have come.
    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<Value> {
        let mut messages = Vec::new();
        wait_for("the messages", || {
            let batch = self.receive(count - messages.len(), 600);
            batch.iter().for_each(|message| drop(self.call("ack", delivery(message))));
            messages.extend(batch);
            messages.len() >= count
        });
        messages
    }

    #[track_caller]
    pub fn receive(&mut self, count: usize, invisible_s: u64) -> Vec<Value> {
        let batch = self.call("receive", json!({"count": count, "invisible_s": invisible_s}));
        serde_json::from_value(batch).unwrap()
    }

    /// The next `count` messages that the listener or the checker is shown.
    pub fn hear(&mut self, count: usize) -> Vec<Value> {
        (0..count).map(|_| self.call("next", json!({}))).collect()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if thread::panicking() {
            let folders = fs::read_dir(self.home.path().join("logs")).into_iter().flatten();
            for file in folders.flat_map(|folder| fs::read_dir(folder.unwrap().path()).unwrap()) {
                let log = fs::read_to_string(file.unwrap().path()).unwrap_or_default();
                let notable = log.lines().filter(|line| !line.contains("INFO")).take(50);
                eprintln!("--- log of the SDK\n{}", notable.collect::<Vec<_>>().join("\n"));
            }
        }
    }
}

pub fn message(body: &str, fields: Value) -> Value {
    with(json!({"topic": TOPIC, "body": body}), fields)
}

pub fn subscription(terms: Value) -> Value {
    with(json!({"group": GROUP, "topics": [TOPIC], "expression": "*"}), terms)
}

/// Names one delivery of a message.
pub fn delivery(message: &Value) -> Value {
    json!({"id": message["id"], "attempt": message["attempt"]})
}
