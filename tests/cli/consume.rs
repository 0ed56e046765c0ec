use std::{fs::File, process::Stdio};

use serde_json::json;

use super::{Shell, numbered_lines, words};
use crate::harness::{Broker, Process, Signal, wait_for};

fn start(broker: &Broker, line: &str) -> Process {
    Process::spawn(&mut broker.command(&words(line)))
}

/// A broker whose topic `log` holds far more than fits in a pipe, and those lines.
fn broker_with_backlog() -> (Broker, String) {
    let (broker, lines) = (Broker::start(), numbered_lines(2000, 1000));
    broker.feed("send log --lines", &lines).succeeds();
    (broker, lines)
}

#[test]
fn without_a_group_consume_only_looks() {
    let broker = Broker::start();
    broker.feed("send log --lines", "a\nb\nc\n").succeeds();
    for _ in 0..2 {
        assert_eq!(broker.run("consume log --count 2").lines(), ["a", "b"]);
    }
    assert_eq!(broker.run("consume unknown --idle 50ms").text(), "");
    assert_eq!(broker.json("group ls"), json!([]));
    assert_eq!(broker.run("topic ls --names").lines(), ["log"]);
}

#[test]
fn count_takes_no_more_than_it_prints_and_its_acks_survive_a_kill() {
    let mut broker = Broker::start();
    broker.feed("send log --lines", numbered_lines(100, 1)).succeeds();
    assert_eq!(broker.run("consume log --group audit --count 0").text(), "");
    assert_eq!(broker.run("consume log --group audit --count 3").lines(), ["1", "2", "3"]);
    broker.restart();
    let next = broker.json("consume log --group audit --count 1");
    assert_eq!((&next["body"], &next["attempt"]), (&json!("4"), &json!(1)));
    assert_eq!(broker.progress("audit")["lag"], 96);
}

#[test]
fn idle_ends_consume_with_success_once_all_is_acked() {
    let broker = Broker::start();
    broker.feed("send log --lines", "a\nb\n").succeeds();
    assert_eq!(broker.run("consume log --group audit --count 5 --idle 2s").lines(), ["a", "b"]);
    assert_eq!(broker.progress("audit")["lag"], 0);
}

#[test]
fn a_broker_that_has_gone_does_not_pass_for_an_idle_topic() {
    let mut broker = Broker::start();
    broker.run("send log a");
    let mut consumer = start(&broker, "consume log --idle 3s --timeout 3s");
    assert_eq!(consumer.read_line().unwrap(), "a");
    broker.kill();
    consumer.wait().fails_with(broker.address());
}

#[test]
fn each_kind_of_filter_selects_its_messages() {
    let broker = Broker::start();
    broker.run("send orders one --tag order.eu.paid --property qty=5");
    broker.run("send orders two --tag sent --property qty=20");
    broker.run("send orders three --tag order.us.paid --property qty=30");
    for (index, (filter, expected)) in [
        ("--tag 'sent || order.us.paid'", ["two", "three"]),
        ("--tag-pattern order.*.paid", ["one", "three"]),
        ("--sql 'qty > 10'", ["two", "three"]),
    ]
    .into_iter()
    .enumerate()
    {
        let line = format!("consume orders --count 2 {filter}");
        assert_eq!(broker.run(&line).lines(), expected);
        assert_eq!(broker.run(&format!("{line} --group g{index}")).lines(), expected);
    }
}

#[test]
fn from_picks_where_a_reader_or_a_new_group_starts() {
    let broker = Broker::start();
    broker.feed("send log --lines", "a\nb\n").succeeds();
    assert_eq!(broker.run("consume log --from offset:1 --count 1").lines(), ["b"]);
    assert_eq!(broker.run("consume log --from '1h ago' --count 1").lines(), ["a"]);
    assert_eq!(broker.run("consume log --from 2020-01-01T02:00:00+02:00 --count 1").lines(), ["a"]);

    let consumer = start(&broker, "consume log --group audit --from latest --count 1");
    wait_for("the group has joined", || broker.progress("audit")["members"][0].is_object());
    broker.run("send log c");
    assert_eq!(consumer.wait().succeeds().lines(), ["c"]);

    broker.run("send log d");
    let resumed = broker.run("consume log --group audit --from earliest --count 1");
    assert_eq!(resumed.lines(), ["d"]);
    assert!(resumed.stderr.contains("group seek"), "{}", resumed.stderr);
}

#[test]
fn each_named_member_gets_every_message() {
    let broker = Broker::start();
    broker.feed("send prices --lines", "a\nb\n").succeeds();
    for (member, expected) in [("east", "a"), ("west", "a"), ("east", "b"), ("west", "b")] {
        let line = format!("consume prices --group caches --member {member} --count 1");
        assert_eq!(broker.run(&line).lines(), [expected]);
    }
}

#[test]
fn order_is_set_by_the_first_consumer_and_cannot_be_contradicted() {
    let broker = Broker::start();
    broker.run("send log a");
    broker.run("consume log --group audit --order queue --count 1");
    assert_eq!(broker.json("group info audit")["order"], "queue");
    broker.try_run("consume log --group audit --order none --count 1").fails_with("order");
}

#[test]
fn bytes_that_are_not_text_are_never_lost() {
    let broker = Broker::start();
    broker.feed("send raw", b"caf\xe9\n").succeeds();
    assert_eq!(broker.run("consume raw --count 1 --base64").lines(), ["Y2Fm6Qo="]);
    assert_eq!(broker.json("consume raw --count 1 --base64")["body"], "Y2Fm6Qo=");
    let as_text = broker.json("consume raw --count 1");
    assert_eq!([&as_text["body"], &as_text["body_base64"]], ["caf\u{fffd}\n", "Y2Fm6Qo="]);
}

#[test]
fn a_signal_stops_consume_with_its_acks_confirmed() {
    let broker = Broker::start();
    for signal in [Signal::TERM, Signal::INT] {
        broker.run("send log a");
        let mut consumer = start(&broker, "consume log --group audit");
        assert_eq!(consumer.read_line().unwrap(), "a");
        consumer.signal(signal);
        assert_eq!(consumer.wait().succeeds().text(), "");
        assert_eq!(broker.progress("audit")["lag"], 0);
    }
}

#[test]
fn a_signal_during_a_blocked_write_acks_only_whole_lines_that_were_written() {
    let (broker, lines) = broker_with_backlog();
    let mut consumer = start(&broker, "consume log --group audit");
    let mut printed = String::new();
    for _ in 0..600 {
        printed += &(consumer.read_line().unwrap() + "\n");
    }
    consumer.signal(Signal::TERM);
    consumer.wait_unread();
    printed += consumer.wait().succeeds().text();
    assert!(lines.starts_with(&printed));

    let acked = 2000 - broker.progress("audit")["lag"].as_u64().unwrap() as usize;
    assert!((300..=printed.matches('\n').count()).contains(&acked), "{acked} were acked");
    let next = broker.json("consume log --group audit --count 1");
    assert_eq!([&next["offset"], &next["attempt"]], [acked, 1]);
}

#[test]
fn a_closed_pipe_ends_consume_quietly_and_acks_nothing_unwritten() {
    let (broker, _) = broker_with_backlog();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = broker.command(&words("consume log --group audit"));
    let consumer = Process::spawn_with(&mut command, Stdio::null(), writer.into());
    assert_eq!(consumer.wait().succeeds().stderr, "");

    let mut consumer = start(&broker, "consume log --group audit");
    assert_eq!(consumer.read_line().unwrap(), format!("{:01000}", 1));
    consumer.close_stdout();
    assert_eq!(consumer.wait().succeeds().stderr, "");
    let progress = broker.progress("audit");
    assert!(progress["lag"].as_u64().unwrap() > 900 && progress["retrying"] == 0, "{progress}");
}

#[test]
fn a_closed_pipe_ends_consume_even_when_no_message_comes() {
    let broker = Broker::start();
    broker.run("send log a");
    let mut consumer = start(&broker, "consume log");
    assert_eq!(consumer.read_line().unwrap(), "a");
    consumer.close_stdout();
    consumer.wait().succeeds();
}

#[test]
fn output_that_cannot_be_written_is_an_error_and_is_not_acked() {
    let broker = Broker::start();
    broker.run("send log a");
    let mut command = broker.command(&words("consume log --group audit --count 1"));
    let full_disk = File::create("/dev/full").unwrap();
    let consumer = Process::spawn_with(&mut command, Stdio::null(), full_disk.into());
    consumer.wait().fails_with("cannot write to standard output");
    assert_eq!(broker.json("consume log --group audit --count 1")["attempt"], 1);
}

#[test]
fn leases_are_renewed_while_the_reader_of_the_output_is_busy() {
    let (broker, lines) = broker_with_backlog();
    broker.run("group add audit --lease 2s");
    let consumer = start(&broker, "consume log --group audit --count 2000 --prefetch 500");
    wait_for("a lease has outlived its length", || {
        broker.progress("audit")["oldest_held"][0]["age_ms"].as_u64() > Some(3000)
    });
    assert!(broker.progress("audit")["leased"].as_u64().unwrap() <= 500);
    assert!(consumer.wait().succeeds().text() == lines);
    assert_eq!(broker.progress("audit")["lag"], 0);
}

#[test]
fn consume_carries_on_across_a_restart_of_the_broker() {
    let mut broker = Broker::start();
    broker.run("send log before");
    let mut consumers =
        ["consume log", "consume log --group audit"].map(|line| start(&broker, line));
    consumers.iter_mut().for_each(|consumer| assert_eq!(consumer.read_line().unwrap(), "before"));
    wait_for("the ack is stored", || broker.progress("audit")["lag"] == 0);
    broker.stop();
    broker.restart();
    broker.run("send log after");
    consumers.iter_mut().for_each(|consumer| assert_eq!(consumer.read_line().unwrap(), "after"));
}

#[test]
fn a_bad_consume_is_refused_with_its_cause() {
    let broker = Broker::start();
    broker.run("send log a");
    for (flags, cause) in [
        ("--tag a --sql 'qty > 1'", "cannot be used with"),
        ("--sql 'qty >'", "at character"),
        ("--sql 'qty >' --group audit", "at character"),
        ("--group 'no spaces'", "no spaces"),
        ("--member east", "--group"),
        ("--from yesterday", "earliest, latest"),
        ("--count many", "--count"),
        ("--idle 2", "unit"),
    ] {
        broker.try_run(&format!("consume log {flags}")).fails_with(cause);
    }
}

#[test]
fn a_topic_or_a_tag_that_may_be_a_slip_is_pointed_out() {
    let broker = Broker::start();
    let notes = |line| broker.run(&format!("consume {line} --idle 1ms")).stderr;
    assert!(notes("ordres").contains("no topic ordres yet"));
    assert!(notes("ordres --group billing").contains("has been created"));
    assert!(notes("ordres --tag order.*").contains("--tag-pattern"));
    assert_eq!(notes("ordres --tag *"), "");
}
