//! Runs RocketMQ's admin tool through the program in `ecosystem/`, which checks what it prints.

use std::{
    fs, io,
    process::{Command, Stdio},
};

use crate::harness::{Broker, Process};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rocketmq");
const BUILD: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/ecosystem");

#[test]
fn mqadmin_manages_topics_and_groups_and_agrees_with_group_info() {
    let maven = Command::new("mvn")
        .args(["--batch-mode", "--quiet", "compile", &format!("-Doutput={BUILD}")])
        .arg(format!("--file={SOURCES}/ecosystem/mqadmin.xml"))
        .output()
        .expect("this test needs Maven and a JDK, 17 or later; tests/run installs them");
    assert!(maven.status.success(), "{}", String::from_utf8_lossy(&maven.stdout));
    let jars = fs::read_to_string(format!("{BUILD}/mqadmin/classpath")).unwrap();

    let (broker, home) = (Broker::start(), tempfile::tempdir_in(BUILD).unwrap());
    let (output, input) = io::pipe().unwrap();
    let mut java = Process::spawn_with(
        Command::new("java")
            .arg(format!("@{SOURCES}/java/java.options"))
            .arg(format!("-Duser.home={}", home.path().display()))
            .args(["-cp", &format!("{BUILD}/mqadmin/classes:{jars}")])
            .arg("mqadmin.Main")
            .env("ROCKETMQ_HOME", home.path())
            .env("NAMESRV_ADDR", broker.remoting_address())
            .env("APOGEE", env!("CARGO_BIN_EXE_apogee"))
            .env("APOGEE_SERVER", broker.address()),
        Stdio::null(),
        input.into(),
    );
    // The program has its own deadlines, which are longer than the harness's.
    let checks = io::read_to_string(output).unwrap();
    assert!(java.wait_unread().success(), "{checks}");
}
