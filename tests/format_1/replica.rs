//! What version 0.1.0 lacked: a node of a set with its seat, users, priorities, dropped messages
//! and a cleaned segment, and a backup of it. It too has an `old` half and a `new` one.

use std::path::Path;

use super::*;
use crate::{
    harness::wait_for,
    security::{Secured, write_private},
};

pub const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/format_1/replica.tar.gz");

/// Runs the broker as the only node of its set.
fn lead(mut broker: Broker, folder: tempfile::TempDir, segment_size: &str) -> Secured {
    let secret = folder.path().join("peer-secret");
    write_private(&secret, "0123456789abcdef".repeat(4));
    let flags = [
        "--node=1".into(),
        format!("--peers=1={}", broker.address()),
        format!("--peer-secret-file={}", secret.display()),
        format!("--segment-size={segment_size}"),
    ];
    broker.restart_with(&flags.each_ref().map(String::as_str));
    let secured = Secured { broker, folder };
    wait_for("it leads", || secured.cli("ada", "topic ls").status.success());
    secured
}

fn check(secured: &Secured) {
    let ask = |words: String| secured.cli("ada", &words).succeeds();
    assert_eq!(ask("user ls --names".into()).lines(), ["ada", "new-bob", "old-bob"]);
    assert_eq!(ask("consume quiet --count 1".into()).lines(), ["rewritten"]);
    for half in ["old", "new"] {
        let bob = |words: &str| secured.cli(&format!("{half}-bob"), words);
        bob(&format!("send {half}-ranked last")).succeeds();
        bob("send quiet refused").fails_with("quiet");
        let ranked = ask(format!("consume {half}-ranked --group g --count 4 --prefetch 1"));
        assert_eq!(ranked.lines(), ["9", "3", "0", "last"]);
        let brief = ask(format!("topic info {half}-brief --json")).json();
        assert_eq!([&brief["messages"], &brief["dropped_unread"]], [0, 1], "{brief}");
        let group = ask(format!("group info {half}-brief --json")).json();
        assert_eq!(group["subscriptions"][0]["dropped_unread"], 1, "{group}");
    }
}

#[test]
fn a_kept_replica_and_its_backup_open_whole() {
    check(&lead(unpack(ARCHIVE, "node"), tempfile::tempdir().unwrap(), "1MiB"));

    let (backup, mut broker) = (unpack(ARCHIVE, "backup"), emptied());
    run(apogee(&["store", "restore"]).args([backup.data_dir(), broker.data_dir()]), "").succeeds();
    broker.restart();
    check(&Secured { broker, folder: tempfile::tempdir().unwrap() });
}

fn write_half(secured: &Secured, half: &str) {
    let ask = |words: String| secured.cli("ada", &words).succeeds();
    secured.add(&format!("{half}-bob"), &format!("--send {half}-ranked"));
    secured.add("gone", "--monitor");
    ask("user rm gone --force".into());
    for priority in [0, 3, 9] {
        ask(format!("send {half}-ranked {priority} --priority {priority}"));
    }
    ask(format!("send {half}-brief read"));
    ask(format!("consume {half}-brief --group {half}-brief --count 1"));
    ask(format!("send {half}-brief dropped"));
    ask(format!("topic edit {half}-brief --max-age 1ms --force"));
    wait_for("it is dropped", || {
        ask(format!("topic info {half}-brief --json")).json()["messages"] == 0
    });
}

#[test]
#[ignore = "needs libfaketime; the kept archive is never made anew for a change"]
fn write_the_replica() {
    let mut broker = Broker::start_with_env(&[], &writing::FUTURE);
    broker.kill();
    let secured = lead(broker, tempfile::tempdir().unwrap(), "64KiB");
    secured.add("ada", "--admin");
    secured.cli("ada", "send quiet rewritten").succeeds();
    for _ in 0..12 {
        secured.cli("ada", &format!("send busy {}", "x".repeat(40_000))).succeeds();
    }
    secured.cli("ada", "topic purge busy --force").succeeds();
    let files =
        |data: &Path| std::fs::read_dir(data).unwrap().map(|entry| entry.unwrap().file_name());
    wait_for("a segment is rewritten", || {
        files(secured.broker.data_dir()).any(|name| name.to_str().unwrap().ends_with("-1.log"))
    });
    write_half(&secured, "old");
    let Secured { mut broker, folder } = secured;
    broker.stop();

    let mut secured = lead(broker, folder, "1MiB");
    write_half(&secured, "new");
    let both = tempfile::tempdir().unwrap();
    secured.cli("ada", &format!("store backup {}/backup", both.path().display())).succeeds();
    secured.broker.kill();
    run(
        Command::new("cp").arg("-r").arg(secured.broker.data_dir()).arg(both.path().join("node")),
        "",
    )
    .succeeds();
    std::fs::remove_file(both.path().join("node/reserved-space")).unwrap();
    writing::pack(both.path(), ARCHIVE);
}
