//! A quick share of the simulated runs. `docs/guarantees.md` has the long ones.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::process::Command;

/// What the simulator prints, once every run has passed.
fn simulate(nodes: u8, seed: u64, runs: u64) -> String {
    let mut simulator = Command::new(env!("CARGO_BIN_EXE_apogee-simulator"));
    let flags = [format!("--nodes={nodes}"), format!("--seed={seed}"), format!("--runs={runs}")];
    let output = simulator.args(flags).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    printed
}

fn assert_reached(tallies: &str, all: &[&str]) {
    for what in all {
        let line = tallies.lines().find(|line| line.contains(what));
        assert!(line.is_some_and(|it| !it.trim().starts_with("0 ")), "no {what} in\n{tallies}");
    }
}

#[test]
fn a_lone_broker_keeps_its_promises_under_every_fault() {
    let tallies = simulate(1, 1, 150);
    assert_reached(&tallies, &["power cuts", "kills", "failed syncs", "full disks", "clock steps"]);
    assert_reached(&tallies, &["dead letters", "timers", "transactions", "cleaned", "rewritten"]);
}

#[test]
fn a_set_of_three_keeps_its_promises_under_every_fault() {
    let tallies = simulate(3, 1, 16);
    assert_reached(&tallies, &["power cuts", "partitions", "handovers", "wiped", "delivered"]);
}

#[test]
fn a_seed_replays_its_run_exactly_and_another_seed_does_not() {
    for nodes in [1, 3] {
        let story = simulate(nodes, 7, 1);
        assert!(story == simulate(nodes, 7, 1) && story != simulate(nodes, 8, 1));
    }
}

/// A seed draws the same plan from one build to the next, though not the same schedule.
#[test]
fn the_seeds_that_found_faults_pass() {
    // Receipts were refused once the clock had been set back, and while it stood still.
    for seed in [568, 800, 919] {
        simulate(1, seed, 1);
    }
    // A slow disk let `Receive` hand out a key that had meanwhile gone to another consumer.
    simulate(1, 15050, 1);
    // A node that was stopped took the end of its Raft for a failure.
    simulate(3, 10, 1);
}
