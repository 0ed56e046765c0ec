use std::process::Command;

use super::in_checkout;

/// The scenarios are in `tests/console/`. Each of their own waits has a deadline.
#[test]
fn the_console_works_in_chromium() {
    let mut node = Command::new("node");
    node.args(["--test", "console.test.js"]).current_dir(in_checkout("tests/console"));
    let output = node.env("APOGEE", env!("CARGO_BIN_EXE_apogee")).output().expect("node runs");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{stdout}{stderr}");
}
