//! Backups, restores, checks and salvages, each ending in a broker that serves the result.

use std::{
    fs,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Shell, numbered_lines, words};
use crate::{
    harness::{Broker, Finished, Process, Signal, apogee, run, wait_for},
    remoting_wire::Socket,
    security::Secured,
};

fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn store(verb: &str, folders: &[&Path]) -> Finished {
    run(apogee(&words(&format!("store {verb}"))).args(folders), "")
}

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.to_str().unwrap().ends_with(ending)).collect();
    paths.sort();
    paths
}

/// A stopped broker whose data folder is empty.
fn spare() -> Broker {
    let mut broker = Broker::start();
    broker.kill();
    files(broker.data_dir(), "").into_iter().for_each(|path| fs::remove_file(path).unwrap());
    broker
}

fn restored(backup: &Path) -> Broker {
    let mut broker = spare();
    store("restore", &[backup, broker.data_dir()]).succeeds();
    broker.restart();
    broker
}

/// Also checks that the damaged folder is reported as such and left alone, and the new one is sound.
fn salvaged(damaged: &Broker) -> (Broker, Value) {
    let contents = || files(damaged.data_dir(), "").into_iter().map(|path| fs::read(path).unwrap());
    let before: Vec<_> = contents().collect();
    store("verify", &[damaged.data_dir()]).fails_with("apogee store salvage");
    let mut broker = spare();
    let report =
        store("salvage --json", &[damaged.data_dir(), broker.data_dir()]).succeeds().json();
    assert!(contents().eq(before));
    let kept = fs::read(broker.data_dir().join("salvage.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&kept).unwrap(), report);
    store("verify", &[broker.data_dir()]).succeeds();
    broker.restart();
    (broker, report)
}

/// Flips a bit where `text` first lies in the log, or with `in_header` in the header before it.
fn damage(data: &Path, text: &str, in_header: bool) {
    let (path, bytes, at) = (files(data, ".log").into_iter())
        .find_map(|path| {
            let bytes = fs::read(&path).unwrap();
            memchr::memmem::find(&bytes, text.as_bytes()).map(|at| (path, bytes, at))
        })
        .expect(text);
    let at =
        if in_header { memchr::memmem::rfind(&bytes[..at], b"\xA9Ent").unwrap() + 20 } else { at };
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(&[bytes[at] ^ 1], at as u64)
        .unwrap();
}

fn send_each(broker: &Broker, flags: &str, bodies: &[&str]) {
    bodies.iter().for_each(|body| drop(broker.run(&format!("send {flags} {body}"))));
}

#[test]
fn a_backup_brings_back_messages_progress_timers_and_transactions_and_is_private() {
    let (broker, backup) = (Broker::start_with(&["--flush", "async"]), folder());
    let backup = backup.path().join("new");
    broker.feed("send log --lines", numbered_lines(3000, 5000)).succeeds();
    broker.run("consume log --group audit --count 2998");
    broker.run("send later a --delay 1h");
    broker.run("send later b --transaction shop");
    let first = broker.json(&format!("store backup {} --rate 1GiB", backup.display()));
    assert_eq!(first["copied_bytes"], first["bytes"]);

    broker.run("send log last");
    let second = broker.json(&format!("store backup {}", backup.display()));
    assert!(second["copied_bytes"].as_u64().unwrap() < 100_000, "{second}");
    broker.run("send log 'too late'");
    for path in files(&backup, "").iter().chain([&backup]) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    assert!(store("verify", &[&backup]).succeeds().text().contains("is sound"));

    let copy = restored(&backup);
    assert!(copy.contents("log") == (numbered_lines(3000, 5000) + "last\n").as_bytes());
    assert_eq!(copy.progress("audit")["lag"], 3);
    let later = copy.json("topic info later");
    assert_eq!([&later["pending_timers"], &later["open_transactions"]], [1, 1]);
}

#[test]
fn a_backup_amid_sends_holds_an_unbroken_prefix_with_all_that_was_confirmed() {
    let (broker, backup) = (Broker::start_with(&["--segment-size", "256KiB"]), folder());
    broker.run("topic add log");
    let lines = numbered_lines(4000, 500);
    std::thread::scope(|scope| {
        let mut sender = Process::spawn(&mut broker.command(&words("send log --lines")));
        let (mut input, mut confirmed) = (sender.take_stdin(), 0);
        for piece in lines.as_bytes().chunks(1000 * 501) {
            let sending =
                scope.spawn(move || std::io::Write::write_all(&mut input, piece).map(|()| input));
            confirmed = broker.json("topic info log")["messages"].as_u64().unwrap();
            broker.run(&format!("store backup {}", backup.path().display()));
            input = sending.join().unwrap().unwrap();
        }
        let held = restored(backup.path()).contents("log");
        assert!(lines.as_bytes().starts_with(&held) && held.len() as u64 >= confirmed * 501);
    });
}

#[test]
fn an_interrupted_backup_never_passes_for_a_whole_one_and_goes_on_where_it_stopped() {
    let (broker, backup) = (Broker::start_with(&["--segment-size", "64KiB"]), folder());
    let lines = numbered_lines(300, 20_000);
    broker.feed("send log --lines", &lines).succeeds();
    let command = format!("store backup {}", backup.path().display());
    let sender = Process::spawn(&mut broker.command(&words("bench lone --duration 1h --size 8")));
    wait_for("the broker is busy", || broker.run("topic ls --names").lines().len() > 1);
    let slow = Process::spawn(&mut broker.command(&words(&format!("{command} --rate 256KiB"))));
    wait_for("a file is whole", || files(backup.path(), ".part").len() > 2);
    slow.signal(Signal::KILL);
    drop((slow.wait(), sender));

    let spare = spare();
    store("verify", &[backup.path()]).fails_with("did not finish");
    store("restore", &[backup.path(), spare.data_dir()]).fails_with("did not finish");
    let resumed = broker.json(&format!("{command} --rate 1GiB"));
    assert!(resumed["copied_bytes"].as_u64() < resumed["bytes"].as_u64(), "{resumed}");
    assert!(restored(backup.path()).contents("log") == lines.as_bytes());
}

#[test]
fn no_store_command_overwrites_data_and_no_broker_serves_a_backup() {
    let (mut broker, other, backup) = (Broker::start(), Broker::start(), folder());
    let into = |folder: &Path| format!("store backup {}", folder.display());
    broker.run("send log a");
    broker.run(&into(backup.path()));
    other.try_run(&into(backup.path())).fails_with("a backup of another store");
    broker.try_run(&into(broker.data_dir())).fails_with("in use");
    store("verify", &[broker.data_dir()]).fails_with("in use");
    broker.stop();
    let (data, empty) = (broker.data_dir().to_owned(), spare());
    other.try_run(&into(&data)).fails_with("a broker's data");
    store("restore", &[backup.path(), &data]).fails_with("a broker's data");
    store("restore", &[&data, empty.data_dir()]).fails_with("holds no backup");
    store("salvage", &[backup.path(), &data]).fails_with("would be lost");
    store("verify", &[empty.data_dir()]).fails_with("holds no store");
    store("verify", &[&data.join("absent")]).fails_with("absent");

    fs::remove_dir(empty.data_dir()).unwrap();
    fs::rename(backup.path(), empty.data_dir()).unwrap();
    run(&mut empty.serve_command(), "").fails_with("apogee store restore");
    broker.restart();
    assert_eq!(broker.contents("log"), b"a\n");
}

#[test]
fn only_an_admin_of_everything_may_back_up_and_a_restored_broker_has_its_users() {
    let (secured, backup) = (Secured::start(&[]), folder());
    secured.add("bob", "--monitor --send * --consume * --group * --admin-topic * --admin-group *");
    let command = format!("store backup {}", backup.path().display());
    secured.cli("bob", &command).fails_with("sign in as an admin");
    secured.broker.try_run(&command).fails_with("credentials");
    assert!(files(backup.path(), "").is_empty());
    secured.cli("ada", &command).succeeds();
    restored(backup.path()).try_run("topic ls").fails_with("credentials");
}

#[test]
fn verify_passes_what_a_kill_leaves_and_what_a_start_mends() {
    let mut broker = Broker::start();
    broker.run("send log a");
    broker.stop();
    broker.restart();
    broker.run("send log b");
    broker.kill();
    assert_eq!(
        store("verify --json", &[broker.data_dir()]).succeeds().json()["findings"],
        json!([])
    );
    fs::write(&files(broker.data_dir(), ".index")[0], "junk").unwrap();
    assert!(store("verify", &[broker.data_dir()]).succeeds().text().contains("mends this"));
}

#[test]
fn a_salvage_leaves_a_hole_that_it_names_and_that_every_kind_of_reader_passes() {
    let mut broker = Broker::start();
    let bodies = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot"];
    send_each(&broker, "log --order-key k --property p=1", &bodies);
    broker.run("consume log --group slow --count 1");
    broker.run("consume log --group quick --count 4");
    broker.stop();
    damage(broker.data_dir(), "charlie", false);
    damage(broker.data_dir(), "foxtrot", false);
    // The index still finds this one.
    damage(broker.data_dir(), "delta", true);

    let (saved, report) = salvaged(&broker);
    let lost = |offset, groups: &[&str]| json!({"topic": "log", "queue": 0, "offset": offset, "count": 1, "unfinished_by": groups});
    assert_eq!(report["lost_messages"], json!([lost(2, &["slow"]), lost(5, &["quick", "slow"])]));
    assert_eq!([&report["messages"], &report["more_may_be_lost"]], [&json!(4), &json!(false)]);
    let stats = Socket::to(&saved).call(202, json!({"topic": "log"}), b"").succeeded();
    assert!(String::from_utf8_lossy(&stats.body).contains(r#""maxOffset":6"#));
    assert_eq!(saved.json("send log golf --order-key k --property p=1")["offset"], 6);
    let all = ["alpha", "bravo", "delta", "echo", "golf"];
    for (flags, expected) in [
        ("", &all[..]),
        ("--sql p=1", &all),
        ("--from offset:2", &all[2..]),
        ("--group new", &all),
        ("--group picky --sql p=1", &all),
        ("--group slow", &all[1..]),
        ("--group quick", &all[3..]),
    ] {
        let line = format!("consume log {flags} --count {}", expected.len());
        assert_eq!(saved.run(&line).lines(), expected, "{line}");
    }
    assert!(["new", "slow", "quick"].iter().all(|group| saved.progress(group)["lag"] == 0));
    let found = saved.json("message find log --offset 1 --limit 9");
    assert!(found.as_array().unwrap().iter().map(|found| &found["body"]).eq(&all[1..]));
    let exported = saved.run("topic export log").json_values();
    assert!(exported.iter().map(|line| &line["offset"]).eq(&[0, 1, 3, 4, 6]));
}

#[test]
fn a_salvage_settles_lost_timers_and_transactions_and_keeps_the_others() {
    let mut broker = Broker::start();
    send_each(&broker, "later --delay 1h --id gone", &["cancelled-and-lost"]);
    send_each(&broker, "later --delay 2h --id gone", &["cancelled"]);
    send_each(&broker, "later --delay 3h", &["timer-lost", "timer-kept"]);
    broker.run("timer cancel gone --force");
    let lost = broker.run("send later half-lost --transaction shop");
    let kept = broker.run("send later half-kept --transaction shop");
    broker.stop();
    for text in ["cancelled-and-lost", "timer-lost", "half-lost"] {
        damage(broker.data_dir(), text, false);
    }
    let (saved, report) = salvaged(&broker);
    assert_eq!(report["lost_timers"], json!([{"topic": "later", "count": 1}]));
    assert_eq!(report["lost_transactions"], json!([{"topic": "later", "id": lost.lines()[0]}]));
    assert_eq!(saved.run("timer ls --names").lines().len(), 1);
    assert_eq!(saved.run("transaction ls --names").lines(), kept.lines());
    saved.run(&format!("transaction commit {}", kept.lines()[0]));
    assert_eq!(saved.contents("later"), b"half-kept\n");
}

#[test]
fn a_salvage_without_manifest_or_checkpoint_reuses_no_finished_offset_and_finishes_nothing_unread()
{
    let mut broker = Broker::start();
    send_each(&broker, "unlucky-name", &["orphan"]);
    send_each(&broker, "plain", &["alpha", "bravo"]);
    send_each(&broker, "keyed --order-key k", &["charlie"]);
    broker.run("consume plain --group audit --count 2");
    broker.run("consume keyed --group audit --count 1");
    broker.stop();
    damage(broker.data_dir(), "unlucky-name", false);
    damage(broker.data_dir(), "bravo", true);
    for ending in ["manifest", ".checkpoint", ".index"] {
        files(broker.data_dir(), ending)
            .into_iter()
            .for_each(|path| fs::remove_file(path).unwrap());
    }
    run(&mut broker.serve_command(), "").fails_with("apogee store salvage");

    let (saved, report) = salvaged(&broker);
    assert_eq!(report["renamed_topics"], json!(["salvaged-1"]));
    assert_eq!(report["rewound_groups"], json!([{"group": "audit", "topic": "keyed"}]));
    assert_eq!(report["more_may_be_lost"], true);
    assert_eq!(saved.contents("salvaged-1"), b"orphan\n");
    assert_eq!(saved.json("send plain delta")["offset"], 2);
    assert_eq!(saved.run("consume plain --group audit --count 1").lines(), ["delta"]);
    assert_eq!(saved.run("consume keyed --group audit --count 1").lines(), ["charlie"]);
}

#[test]
fn after_any_damage_each_message_is_either_served_at_its_offset_or_listed_as_lost() {
    let mut original = Broker::start_with(&["--segment-size", "64KiB"]);
    let lines = numbered_lines(400, 1000);
    for piece in lines.as_bytes().chunks(25 * 1001) {
        original.feed("send log --lines --tag t", piece).succeeds();
    }
    original.stop();
    for seed in 0..6 {
        let (mut random, broker) = (fastrand::Rng::with_seed(seed), spare());
        for path in files(original.data_dir(), "") {
            fs::copy(&path, broker.data_dir().join(path.file_name().unwrap())).unwrap();
        }
        let mut segments = files(broker.data_dir(), ".log");
        random.shuffle(&mut segments);
        let open = |at: usize| fs::File::options().write(true).open(&segments[at]).unwrap();
        fs::remove_file(&segments[0]).unwrap();
        open(1).set_len(random.u64(..20_000)).unwrap();
        open(2).write_all_at(&[0; 4096], 4096 * random.u64(..5)).unwrap();
        open(3).write_all_at(&[7; 300], random.u64(..20_000)).unwrap();

        let (saved, report) = salvaged(&broker);
        let mut offsets = Vec::new();
        for line in saved.run("topic export log").json_values() {
            let offset = line["offset"].as_u64().unwrap();
            assert_eq!(line["body"], format!("{:01000}", offset + 1), "seed {seed}");
            offsets.push(offset);
        }
        assert!(offsets.len() >= 200, "seed {seed}: {report}");
        for lost in report["lost_messages"].as_array().unwrap() {
            let start = lost["offset"].as_u64().unwrap();
            offsets.extend(start..start + lost["count"].as_u64().unwrap());
        }
        offsets.sort_unstable();
        assert!(offsets.into_iter().eq(0..400), "seed {seed}: {report}");
    }
}

#[test]
fn a_cleaned_store_can_be_backed_up_and_salvaged_and_is_then_cleaned_past_its_holes() {
    let (mut broker, backup) = (Broker::start_with(&["--segment-size", "64KiB"]), folder());
    let back_up = |broker: &Broker| {
        broker.json(&format!("store backup {} --rate 1GiB", backup.path().display()))
    };
    broker.run("topic add busy --retention 1ms");
    for body in ["alpha", "bravo", "charlie"] {
        broker.feed("send busy --lines", numbered_lines(20, 10_000)).succeeds();
        broker.run(&format!("send quiet {body}"));
    }
    let before = back_up(&broker)["bytes"].as_u64().unwrap();
    broker.run("consume busy --group audit --count 60");
    wait_for("the backup shrinks", || back_up(&broker)["bytes"].as_u64().unwrap() < before / 3);
    assert_eq!(restored(backup.path()).contents("quiet"), b"alpha\nbravo\ncharlie\n");

    broker.stop();
    damage(broker.data_dir(), "alpha", false);
    let (saved, report) = salvaged(&broker);
    let lost = json!({"topic": "quiet", "queue": 0, "offset": 0, "count": 1, "unfinished_by": []});
    assert_eq!(report["lost_messages"], json!([lost]));
    assert_eq!(saved.run("consume quiet --group audit --count 2").lines(), ["bravo", "charlie"]);
    saved.run("topic edit quiet --retention 1ms --force");
    wait_for("retention passes the hole", || saved.json("topic info quiet")["messages"] == 0);
}
