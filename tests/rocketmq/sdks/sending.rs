//! Producers, and what becomes of their messages.

use apogee_proto::v1;
use prost::Message as _;
use serde_json::{Value, json};

use super::{
    TOPIC, await_finish, bodies,
    driver::{Driver, Sdk, message, subscription},
    now_ms, start, stored, with_sdks,
};
use crate::{
    harness::wait_for,
    security::{Secured, secret_of},
};

with_sdks!(fields_cross_to_the_native_api_and_back: python node go rust);
fn fields_cross_to_the_native_api_and_back(sdk: Sdk) {
    let (broker, began_ms) = (start(&[]), now_ms());
    let mut driver = Driver::producing(sdk, &broker);
    let fields = json!({
        "tag": "paid", "keys": ["customer 12", "order-7"], "group": "customer-12",
        "properties": {"region": "华东", "qty": "12"},
    });
    let receipt = driver.send("订单 7\0", fields.clone());

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut grpc = runtime.block_on(broker.grpc());
    let pull = v1::PullRequest { topic: TOPIC.into(), ..Default::default() };
    let run = runtime.block_on(grpc.pull(pull)).unwrap().into_inner().runs.remove(0);
    let mut native = v1::Batch::decode(run.batch).unwrap().messages.remove(0);
    // Python keeps keys in a set.
    native.keys.sort();
    let (tag, keys, properties) = (&native.tag, &native.keys, &native.properties);
    let found =
        json!({"tag": tag, "keys": keys, "group": native.order_key, "properties": properties});
    assert_eq!(found, fields);
    assert_eq!((&json!(native.id), &*native.body), (&receipt["id"], "订单 7\0".as_bytes()));
    assert!((began_ms - 1000..=now_ms()).contains(&native.born_at_ms), "{native:?}");
    assert_ne!(native.born_host, "");

    let echo = v1::Message { id: "echo".into(), born_at_ms: 1_700_000_000_000, ..native.clone() };
    let bare = v1::Message { body: "bare".into(), ..Default::default() };
    let batch = v1::Batch { messages: vec![echo, bare] }.encode_to_vec().into();
    let send = v1::SendRequest { topic: "echoes".into(), batch, ..Default::default() };
    runtime.block_on(grpc.send(send)).unwrap();
    driver.start_simple(json!({"topics": ["echoes"]}));
    let messages = driver.take(2);
    assert_eq!(bodies(&messages), ["订单 7\0", "bare"]);
    let more = json!({
        "id": "echo", "topic": "echoes", "attempt": 1,
        "born_ms": 1_700_000_000_000_u64, "born_host": native.born_host,
    });
    for (name, value) in [fields, more].iter().flat_map(|own| own.as_object().unwrap()) {
        assert_eq!(&messages[0][name], value, "{name}");
    }
    await_finish(&broker);
}

with_sdks!(a_delayed_message_never_comes_early: python node go rust);
fn a_delayed_message_never_comes_early(sdk: Sdk) {
    let broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    driver.start_simple(json!({}));
    // Python and Rust can name only whole seconds.
    let due_ms = (now_ms() + 1000).next_multiple_of(1000);
    driver.send("later", json!({"due_ms": due_ms}));
    let message = driver.take(1).remove(0);
    assert_eq!((&message["body"], &message["due_ms"]), (&json!("later"), &json!(due_ms)));
    assert!(message["seen_ms"].as_u64().unwrap() >= due_ms, "{message}");
}

with_sdks!(a_recall_cancels_a_delayed_message_unless_it_is_due: python node go);
fn a_recall_cancels_a_delayed_message_unless_it_is_due(sdk: Sdk) {
    let broker = start(&[]);
    let timers = || broker.cli(&["timer", "ls", TOPIC, "--json"]).succeeds().text().to_owned();
    let mut driver = Driver::producing(sdk, &broker);
    let receipt = driver.send("tomorrow", json!({"due_ms": now_ms() + 86_000_000}));
    let id = receipt["id"].as_str().unwrap();
    assert!(timers().contains(id));
    let recall = json!({"topic": TOPIC, "handle": receipt["handle"]});
    assert_eq!(driver.call("recall", recall), id);
    assert!(!timers().contains(id));

    // On a slow machine a send can outlast its delay, and then it has no handle.
    let receipt = wait_for("a recall handle", || {
        let receipt = driver.send("soon", json!({"due_ms": now_ms() + 1500}));
        receipt["handle"].as_str().is_some_and(|own| !own.is_empty()).then_some(receipt)
    });
    let id = receipt["id"].as_str().unwrap();
    wait_for("it falls due", || !timers().contains(id));
    driver.is_refused("recall", json!({"topic": TOPIC, "handle": receipt["handle"]}), id);
}

with_sdks!(a_transaction_ends_as_its_producer_or_its_checker_says: python node go rust);
fn a_transaction_ends_as_its_producer_or_its_checker_says(sdk: Sdk) {
    let broker = start(&["--check-after=1s", "--check-interval=200ms", "--max-checks=1000"]);
    let mut driver = Driver::producing(sdk, &broker);
    driver.send("roll back at once", json!({"transaction": "rollback"}));
    driver.send("commit at once", json!({"transaction": "commit"}));
    driver.send("roll back when asked", json!({"transaction": "open"}));
    let open = driver.send("commit when asked", json!({"transaction": "open", "tag": "paid"}));
    // The first answer is "unknown", which must decide nothing.
    for _ in 0..2 {
        let asked =
            wait_for("a check", || driver.hear(1).pop().filter(|own| own["id"] == open["id"]));
        assert_eq!((&asked["body"], &asked["tag"]), (&json!("commit when asked"), &json!("paid")));
    }
    wait_for("all are decided", || {
        !broker.cli(&["transaction", "ls", "--json"]).succeeds().text().contains(TOPIC)
    });
    driver.send("last", json!({}));
    assert_eq!(bodies(&stored(&broker, TOPIC, 3)), ["commit at once", "commit when asked", "last"]);
}

with_sdks!(a_larger_priority_goes_first: python node go);
fn a_larger_priority_goes_first(sdk: Sdk) {
    let broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    for priority in [0, 3, 50, 7] {
        driver.send(&priority.to_string(), json!({"priority": priority}));
    }
    assert_eq!(stored(&broker, TOPIC, 4).iter().filter(|own| own["priority"] == 50).count(), 1);
    driver.start_simple(json!({}));
    let messages: Vec<_> = (0..4).flat_map(|_| driver.take(1)).collect();
    assert_eq!(bodies(&messages), ["50", "7", "3", "0"]);
}

with_sdks!(a_refusal_reaches_the_program_as_an_error_with_its_cause: python node go rust);
fn a_refusal_reaches_the_program_as_an_error_with_its_cause(sdk: Sdk) {
    let broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    let mut refused = |body, fields, words| driver.is_refused("send", message(body, fields), words);
    // Python's SDK only logs why it got no route.
    let cause = if sdk == Sdk::Python { "nowhere" } else { "apogee topic add nowhere" };
    refused("lost", json!({"topic": "nowhere"}), cause);
    refused("lost", json!({"properties": {"TAGS": "paid"}}), "reserved by RocketMQ");
    // Python's SDK asks for milliseconds, and takes them for seconds.
    refused("lost", json!({"due_ms": now_ms() * 1000}), "delay");
    refused("", json!({}), "body");
    driver.send("kept", json!({}));
    assert_eq!(bodies(&stored(&broker, TOPIC, 1)), ["kept"]);
}

with_sdks!(a_namespace_is_a_prefix_of_topics_and_groups: python node go);
fn a_namespace_is_a_prefix_of_topics_and_groups(sdk: Sdk) {
    let broker = start(&[]);
    broker.cli(&["topic", "add", "shop%orders"]).succeeds();
    let mut driver = Driver::start(sdk, &broker);
    driver.call("configure", json!({"endpoint": broker.address(), "namespace": "shop"}));
    driver.call("start_producer", json!({"topics": [TOPIC]}));
    driver.send("inside", json!({}));
    assert_eq!(bodies(&stored(&broker, "shop%orders", 1)), ["inside"]);
    driver.start_simple(json!({}));
    assert_eq!(driver.take(1)[0]["topic"], TOPIC);
    let group = broker.cli(&["group", "info", "shop%billing", "--json"]).succeeds().json();
    assert_eq!(group["subscriptions"][0]["lag"], 0);
}

with_sdks!(a_batch_keeps_its_order_and_each_id: rust);
fn a_batch_keeps_its_order_and_each_id(sdk: Sdk) {
    let broker = start(&[]);
    let messages = ["1", "2", "3"].map(|body| message(body, json!({"group": "customer-12"})));
    let ids = Driver::producing(sdk, &broker).call("send_batch", json!({"messages": messages}));
    let stored = stored(&broker, TOPIC, 3);
    assert_eq!(bodies(&stored), ["1", "2", "3"]);
    assert_eq!(stored.iter().map(|own| own["id"].clone()).collect::<Value>(), ids);
}

with_sdks!(signed_calls_have_the_rights_of_their_user: python node go rust);
fn signed_calls_have_the_rights_of_their_user(sdk: Sdk) {
    let secured = Secured::start(&[]);
    secured.cli("ada", "topic add orders").succeeds();
    secured.cli("ada", "topic add salaries").succeeds();
    secured.add("shop", "--send orders --consume orders --consume salaries --group billing");
    let endpoint = secured.broker.address();
    let signing = |secret| json!({"endpoint": endpoint, "user": "shop", "secret": secret});
    let mut driver = Driver::start(sdk, &secured.broker);
    driver.call("configure", signing(secret_of("shop")));
    driver.call("start_producer", json!({"topics": [TOPIC]}));
    driver.send("signed", json!({}));
    driver.is_refused("send", message("raise", json!({"topic": "salaries"})), "shop");
    driver.start_simple(json!({}));
    assert_eq!(bodies(&driver.take(1)), ["signed"]);
    if sdk != Sdk::Rust {
        driver.send("pushed", json!({}));
        driver.call("start_push", subscription(json!({})));
        assert_eq!(bodies(&driver.hear(1)), ["pushed"]);
    }
    driver.call("configure", signing(secret_of("someone else")));
    if sdk == Sdk::Python {
        // It starts even without a route, and only logs why it got none.
        driver.call("start_producer", json!({"topics": [TOPIC]}));
        driver.is_refused("send", message("forged", json!({})), "route");
    } else {
        driver.is_refused("start_producer", json!({"topics": [TOPIC]}), "secret");
    }
}

with_sdks!(a_body_of_about_4_mib_goes_there_and_back: python node go rust);
fn a_body_of_about_4_mib_goes_there_and_back(sdk: Sdk) {
    let broker = start(&[]);
    let mut driver = Driver::producing(sdk, &broker);
    // Node and Rust take no frame above 4 MiB, and the other fields need room in it.
    let spare_bytes = if matches!(sdk, Sdk::Node | Sdk::Rust) { 1024 } else { 0 };
    let body = "x".repeat((4 << 20) - spare_bytes);
    driver.send(&body, json!({}));
    driver.start_simple(json!({"wait_s": 10}));
    assert!(bodies(&driver.take(1)) == [body]);
}
