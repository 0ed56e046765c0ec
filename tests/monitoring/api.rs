use serde_json::json;

use super::{JSON, request};
use crate::{
    harness::{Broker, apogee, own_loopback, run, wait_for},
    wire::*,
};

#[tokio::test]
async fn a_message_sent_as_json_is_the_same_over_grpc_and_found_as_json() {
    let broker = Broker::start();
    let message = json!({"body": "cGFpZA==", "tag": "é\"<", "order_key": "k", "keys": ["a"]});
    let sent = broker.post("Broker/Send", json!({"topic": "t", "batch": {"messages": [message]}}));
    let id = sent.is(200, "").json()["placements"][0]["number"].take();
    let stored = broker.api().stored("t").await.remove(0);
    assert_eq!((stored.body(), &*stored.message.tag), ("paid", "é\"<"));

    let found = broker.post("Admin/FindMessages", json!({"id": id})).json()["messages"][0].take();
    assert_eq!(found["state"], "STATE_QUEUED");
    assert_eq!(found["message"]["message"]["orderKey"], "k");
    let brief = broker.post("Admin/FindMessages?omit=defaults,body,keys", json!({"id": id})).json();
    assert_eq!(brief["messages"][0]["message"]["message"], json!({"tag": "é\"<", "orderKey": "k"}));
    for as_saved in ["", "\u{feff}{}\r\n"] {
        assert_eq!(broker.post("Admin/ListTopics", as_saved).json()["topics"][0]["messages"], "1");
    }
}

#[test]
fn a_bad_call_is_refused_with_its_cause_and_changes_nothing() {
    let broker = Broker::start();
    let (deep, long) = ("[".repeat(100_000), format!("{{\"name\": \"{}\"}}", "a".repeat(1 << 20)));
    for (method, body, status, words) in [
        ("Admin/GetTopic", r#"{"name": "t"}"#, 404, "ERROR_CODE_NOT_FOUND"),
        ("Admin/CreateTopic", r#"{"name": "a b"}"#, 400, "not a valid topic name"),
        ("Admin/CreateTopic", r#"{"nmae": "t"}"#, 400, "nmae"),
        ("Admin/CreateTopic", r#"{"name": "t"} x"#, 400, "line 1 column 15"),
        ("Admin/CreateTopic", &deep, 400, "apogee.v1.PutTopicRequest"),
        ("Admin/CreateTopic", &long, 400, "over 1048576 bytes"),
        ("Admin/GetTrend", r#"{"topic": "t", "group": "g"}"#, 400, "not both"),
        ("Admin/ListTopics?name=t", "{}", 400, "only parameter"),
        ("Broker/Subscribe", "{}", 404, "no unary call"),
        ("Admin/Reboot", "{}", 404, "no unary call"),
    ] {
        broker.post(method, body).is(status, words);
    }
    broker.get("/api/Admin/ListTopics").is(405, "");
    broker.get("/secrets").is(404, "/metrics");
    assert_eq!(broker.post("Admin/ListTopics", "").json(), json!({"topics": []}));
}

#[test]
fn a_page_of_another_site_can_neither_change_nor_read_anything() {
    let broker = Broker::start();
    let address = broker.http_address();
    let create = |headers: &[&str]| {
        request(address, "POST /api/Admin/CreateTopic", headers, r#"{"name": "t"}"#)
    };
    let other_port = format!("origin: http://{}:1", address.split(':').next().unwrap());
    for origin in ["origin: https://shop.example", "origin: null", &other_port] {
        create(&[JSON, origin]).is(403, "may not use this broker");
    }
    create(&["content-type: text/plain"]).is(400, "application/json");
    create(&[JSON, "sec-fetch-site: cross-site"]).is(403, "another site");
    for host in ["shop.example:8082", "localhost.shop.example", "127.0.0.1.shop.example"] {
        let (origin, host) = (format!("origin: http://{host}"), format!("host: {host}"));
        create(&[JSON, &host, &origin]).is(403, "--http-host");
        request(address, "GET /metrics", &[&host], "").is(403, "--http-host");
    }
    assert_eq!(broker.post("Admin/ListTopics", "").json(), json!({"topics": []}));

    let link = ["sec-fetch-site: cross-site", "sec-fetch-dest: document"];
    let page = request(address, "GET /", &link, "").is(200, "<title>Apogee");
    assert!(
        page.head.contains("default-src 'none'") && page.head.contains("frame-ancestors 'none'")
    );
    create(&[JSON, &format!("origin: http://{address}")]).is(200, "\"t\"");
}

#[test]
fn the_port_answers_to_addresses_localhost_and_the_names_that_it_was_given() {
    let broker = Broker::start_with(&["--http-host", "mq.example.com,apogee"]);
    let address = broker.http_address();
    for host in ["localhost:1", "[::1]:8082", "10.0.0.5", "MQ.example.com.", "apogee:8082"] {
        request(address, "GET /metrics", &[&format!("host: {host}")], "")
            .is(200, "apogee_topics 0");
    }
    let by_proxy = [JSON, "origin: https://mq.example.com"];
    request(address, "POST /api/Admin/ListTopics", &by_proxy, "").is(200, "topics");
    request(address, "GET /livez", &["host: any.example"], "").is(200, "alive");
    request(address, "GET /readyz", &["host: any.example"], "").is(200, "ready");
}

#[test]
fn serve_refuses_an_http_address_that_is_busy_or_beyond_loopback() {
    let (broker, data) = (Broker::start(), tempfile::tempdir().unwrap());
    let grpc = format!("--grpc={}:0", own_loopback());
    for (flag, value, cause) in [
        ("--http", broker.http_address(), "--http off"),
        ("--http", "0.0.0.0:0", "--allow-anonymous"),
        ("--http-host", "https://mq.example.com", "no scheme"),
    ] {
        let mut serve = apogee(&["serve", &grpc, "--remoting=off", flag, value, "--data"]);
        run(serve.arg(data.path()), "").fails_with(cause);
    }
}

#[tokio::test]
async fn the_broker_remembers_rates_and_lag_from_before_anyone_looked() {
    let broker = Broker::start();
    let api = broker.api();
    let flows = |subject: &serde_json::Value| {
        let mut trend = broker.post("Admin/GetTrend", subject).is(200, "").json();
        let samples = trend["samples"].as_array_mut().unwrap().iter_mut();
        samples.map(|sample| sample["flow"].take()).collect::<Vec<_>>()
    };
    wait_for("a first sample", || !flows(&json!({})).is_empty());
    api.send("t", (0..10).map(text)).await;
    api.ack(&api.take(&receiving("t", "g"), 10).await[..4]).await.unwrap();
    api.add_group("idle", 1, &[1]).await;
    for subject in [json!({}), json!({"topic": "t"}), json!({"group": "g"})] {
        wait_for("the lag is sampled", || flows(&subject).last().unwrap()["lag"] == "6");
        assert_eq!(flows(&subject)[0]["lag"], "0");
        assert!(flows(&subject).iter().any(|flow| flow["ackedRate"].as_f64() > Some(0.0)));
    }
    assert!(flows(&json!({"group": "idle"})).iter().all(|flow| flow["lag"] == "0"));
}
