use serde_json::{Value, json};

use super::{Shell, assert_row};
use crate::harness::Broker;

fn bodies(found: &Value) -> Vec<&str> {
    found.as_array().unwrap().iter().map(|message| message["body"].as_str().unwrap()).collect()
}

#[test]
fn a_message_is_found_by_id_key_offset_or_time() {
    let broker = Broker::start();
    broker.run("send orders one --key shop");
    let id = broker.run("send orders two").text().trim().to_owned();
    broker.run("send orders three --key shop --id order-3");
    for (search, expected) in [
        (format!("--id {id}").as_str(), &["two"][..]),
        ("--id order-3", &["three"]),
        ("orders --key shop", &["one", "three"]),
        ("orders --offset 1", &["two"]),
        ("orders --offset 1 --queue 0 --limit 5", &["two", "three"]),
        ("orders --time '1h ago' --limit 2", &["one", "two"]),
        ("orders --time 'in 1h'", &[]),
        ("--key unknown", &[]),
    ] {
        assert_eq!(bodies(&broker.json(&format!("message find {search}"))), expected, "{search}");
    }
}

#[test]
fn a_found_message_shows_its_fate_in_each_group() {
    let broker = Broker::start();
    broker.run("send orders one --tag sent");
    broker.run("send orders two --tag paid --id order-2 --property region=eu");
    broker.run("send orders three --tag sent");
    broker.run("consume orders --group billing --tag paid --count 1");
    broker.run("consume orders --group shipping --tag sent --count 2");
    broker.run("consume orders --group slow --count 1");

    let found = broker.run("message find --id order-2");
    for row in ["offset: 1", "property: region=eu", "body: two"] {
        assert_row(&found, row);
    }
    for row in ["billing - acked", "shipping - filtered", "slow - waiting"] {
        assert_row(&found, row);
    }
    let found = broker.json("message find --id order-2 --base64");
    assert_eq!((&found[0]["body"], &found[0]["state"]), (&json!("dHdv"), &json!("queued")));
    assert_eq!(found[0]["groups"].as_array().unwrap().len(), 3);
}

#[test]
fn a_bad_search_is_refused_with_its_cause() {
    let broker = Broker::start();
    for (search, cause) in [
        ("orders", "--id"),
        ("--offset 1", "TOPIC"),
        ("--id a --key b", "cannot be used with"),
        ("--id a --limit 1001", "1000"),
        ("ordres --offset 0", "ordres"),
    ] {
        broker.try_run(&format!("message find {search}")).fails_with(cause);
    }
}
