//! RocketMQ 5's official SDKs for Python, Node, Go and Rust, as their registries hold them.
//!
//! Each scenario is written once, and runs with every SDK that has the calls it needs. Nothing but
//! the endpoint is set, and for simple consumers the time that a poll waits.

mod consuming;
mod driver;
mod sending;

use std::time::UNIX_EPOCH;

use serde_json::Value;

use self::driver::Sdk;
use crate::harness::{Broker, run, wait_for};

const TOPIC: &str = "orders";
const GROUP: &str = "billing";

/// Makes a test of a scenario for each of the SDKs named.
macro_rules! with_sdks {
    ($scenario:ident: $($test:ident)+) => {
        mod $scenario {
            $(#[test]
            fn $test() {
                super::$scenario(super::with_sdks!($test));
            })+
        }
    };
    (java) => { super::Sdk::Java };
    (python) => { super::Sdk::Python };
    (node) => { super::Sdk::Node };
    (go) => { super::Sdk::Go };
    (rust) => { super::Sdk::Rust };
}
use with_sdks;

/// A broker that has [`TOPIC`].
fn start(flags: &[&str]) -> Broker {
    let broker = Broker::start_with(flags);
    broker.cli(&["topic", "add", TOPIC]).succeeds();
    broker
}

/// Waits until [`GROUP`] has acked or dead-lettered all that there is.
fn await_finish(broker: &Broker) {
    wait_for("the group finishes", || {
        let group = broker.cli(&["group", "info", GROUP, "--json"]).succeeds().json();
        group["subscriptions"].as_array().unwrap().iter().all(|each| each["lag"] == 0)
    });
}

/// What the native API finds in a topic, which must hold `count` messages or more.
fn stored(broker: &Broker, topic: &str, count: usize) -> Vec<Value> {
    let count = count.to_string();
    broker.cli(&["consume", topic, "--json", "--count", &count]).succeeds().json_values()
}

fn bodies(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["body"].as_str().unwrap()).collect()
}

fn now_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

with_sdks!(the_first_program_prints_and_acks_what_it_sent: java python node go);
fn the_first_program_prints_and_acks_what_it_sent(sdk: Sdk) {
    let (broker, home) = (start(&[]), tempfile::tempdir().unwrap());
    let first = run(sdk.command("first", home.path()).arg(broker.address()), "").succeeds();
    assert_eq!(first.lines(), ["order 7 paid"]);
    await_finish(&broker);
}
