use serde_json::json;

use super::{Shell, assert_row};
use crate::harness::Broker;

#[test]
fn pending_timers_are_counted_and_listed_soonest_first() {
    let broker = Broker::start();
    broker.run("send reminders a --id late --deliver-at 'in 3h'");
    broker.run("send reminders b --id soon --delay 1h");
    let sent = broker.json("send other c --id middle --delay-level 18");
    assert_eq!(sent, json!({"id": "middle", "topic": "other", "queue": 0}));

    assert_eq!(broker.run("timer count").lines(), ["3"]);
    assert_eq!(broker.json("timer count reminders"), json!({"pending": 2}));
    assert_eq!(broker.run("timer ls --names").lines(), ["soon", "middle", "late"]);
    let first = broker.run("timer ls reminders --limit 1");
    assert_row(&first, "soon reminders 2");
    assert!(first.stderr.contains("listed 1 of 2"), "{}", first.stderr);

    let soon = broker.json("timer ls")[0].take();
    assert_eq!(soon["due_at_ms"], soon["stored_at_ms"].as_u64().unwrap() + 3_600_000);
    assert_row(&broker.run("message find --id soon"), "state: timer_pending");
}

#[test]
fn a_timer_can_be_cancelled_by_the_id_that_send_printed_until_it_fires() {
    let broker = Broker::start();
    let id = broker.run("send reminders never --delay 1h").text().trim().to_owned();
    broker.try_run(&format!("timer cancel {id}")).fails_with("--force");
    assert_eq!(broker.run("timer count").lines(), ["1"]);
    broker.run(&format!("timer cancel {id} --force"));
    assert_eq!(broker.run("timer count").lines(), ["0"]);

    broker.run("send reminders fired --id call-7 --delay 20ms");
    assert_eq!(broker.run("consume reminders --count 1").lines(), ["fired"]);
    broker.try_run("timer cancel call-7 --topic reminders --force").fails_with("already");
    broker.try_run("timer cancel call-8 --force").fails_with("call-8");
}
