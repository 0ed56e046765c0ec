use apogee_proto::v1::ChecksRequest;
use serde_json::json;

use super::{Shell, assert_row, words};
use crate::harness::{Broker, in_time, wait_for};

fn prepare(broker: &Broker, body: &str) -> String {
    let line = format!("send orders {body} --id {body} --transaction checkout");
    broker.run(&line).text().trim().to_owned()
}

#[test]
fn a_half_message_is_listed_and_hidden_until_it_is_committed() {
    let broker = Broker::start();
    let id = prepare(&broker, "paid");
    assert_eq!(broker.contents("orders"), b"");
    assert_row(&broker.run("transaction ls"), &format!("{id} open orders checkout 0"));
    assert_eq!(broker.json("transaction ls orders")[0]["transaction"], json!(id));
    assert_eq!(broker.json("transaction ls --parked"), json!([]));
    broker.run(&format!("transaction recheck {id}"));

    let committed = broker.json(&format!("transaction commit {id}"));
    assert_eq!(committed, json!({"transaction": id, "state": "committed"}));
    assert_eq!(broker.contents("orders"), b"paid\n");
    assert_eq!(broker.run("transaction ls --names").text(), "");
}

#[test]
fn a_rollback_asks_first_and_the_first_decision_is_final() {
    let broker = Broker::start();
    let id = prepare(&broker, "declined");
    broker.try_run(&format!("transaction rollback {id}")).fails_with("--force");
    assert_eq!(broker.run("transaction ls --names").lines(), [&id]);
    for _ in 0..2 {
        broker.run(&format!("transaction rollback {id} --force"));
    }
    broker.try_run(&format!("transaction commit {id}")).fails_with("rolled back");
    assert_eq!(broker.contents("orders"), b"");
}

#[test]
fn an_unknown_transaction_is_refused() {
    let broker = Broker::start();
    for verb in ["commit", "recheck", "rollback --force"] {
        broker.try_run(&format!("transaction {verb} 123456789")).fails_with("123456789");
    }
}

#[tokio::test]
async fn a_transaction_whose_checks_ran_out_is_parked_until_it_is_rechecked() {
    let broker =
        Broker::start_with(&words("--check-after 10ms --check-interval 10ms --max-checks 2"));
    let request = ChecksRequest { producer_group: "checkout".into() };
    let mut checks = broker.grpc().await.checks(request).await.unwrap().into_inner();
    let id = prepare(&broker, "paid");
    for _ in 0..2 {
        for count in 1..=2 {
            assert_eq!(in_time("a check", checks.message()).await.unwrap().unwrap().count, count);
        }
        wait_for("it is parked", || broker.run("transaction ls --parked --names").lines() == [&id]);
        assert_row(&broker.run("transaction ls"), &format!("{id} parked orders checkout 2"));
        broker.run(&format!("transaction recheck {id}"));
    }
}
