//! Damage on one node of a set never spreads to another.

use super::*;
use crate::{
    harness::eventually,
    replication::{members::insist, rig::Set},
};

#[tokio::test]
async fn a_leader_that_finds_its_log_damaged_stops_and_its_follower_catches_up_from_another() {
    let mut set = Set::start(&[]).await;
    set.kill(3);
    let client = set.client(1).await;
    for body in ["to be damaged", "after it"] {
        client.send("t", body).await.unwrap();
    }
    // After a stop it has a checkpoint, and so reads those entries only for a follower.
    set.stop(1);
    let disk = disk_of(set.broker(1));
    let holds =
        |name: &String| memchr::memmem::find(&harm::contents(&disk, name), b"to be damaged");
    let (at, name) =
        harm::names(&disk, ".log").into_iter().find_map(|it| Some((holds(&it)?, it))).unwrap();
    harm::flip(&disk, &name, at);
    drop(disk);
    set.kill(2);
    set.up(1);
    set.up(3);
    set.await_log(1, "error: ").await;
    let log = set.broker(1).stderr();
    let error = log.lines().find(|line| line.starts_with("error: ")).unwrap();
    assert_names(error, &[name]);
    assert!(error.contains("`apogee cluster replace`"), "{error}");

    set.wipe(1);
    set.up(2);
    set.up(1);
    eventually("the two have a leader", async || set.leader().await != 1).await;
    insist(&set, 2, "cluster replace 1 --force").await.succeeds();
    assert_eq!(bodies(&set.agreed("t").await), ["to be damaged", "after it"]);
}
