//! The configuration file and the environment, as ways to give `serve` its flags.

use std::{fs, path::Path, process::Command};

use super::words;
use crate::harness::{Process, apogee, own_loopback, run, wait_for};

const QUIET: &str = "remoting = 'off'\nhttp = 'off'\nsegment-size = '1MiB'\n";

/// `serve` on a file in `folder`/etc that holds `contents`, started in `folder`.
fn serve(folder: &Path, contents: impl AsRef<[u8]>) -> Command {
    fs::create_dir_all(folder.join("etc")).unwrap();
    fs::write(folder.join("etc/apogee.toml"), contents).unwrap();
    let mut command = apogee(&["serve", "--config", "etc/apogee.toml"]);
    command.current_dir(folder).env("APOGEE_GRPC", format!("{}:0", own_loopback()));
    command
}

/// How many topics the broker that `command` starts allows, up to 5.
fn topics_allowed(command: &mut Command) -> usize {
    let mut broker = Process::spawn(command);
    let ready = broker.read_line().expect("the broker starts");
    let server = ready.strip_prefix("ready grpc=").unwrap();
    let add = |name| run(&mut apogee(&["topic", "add", name, "--server", server]), "");
    ["a", "b", "c", "d", "e"].into_iter().filter(|name| add(name).status.success()).count()
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let allowed = |variable: Option<&str>, flags| {
        let folder = tempfile::tempdir().unwrap();
        let mut command = serve(folder.path(), format!("{QUIET}max-topics = 1"));
        command.envs(variable.map(|value| ("APOGEE_MAX_TOPICS", value)));
        topics_allowed(command.args(words(flags)))
    };
    assert_eq!(allowed(None, ""), 1);
    assert_eq!(allowed(Some("2"), ""), 2);
    assert_eq!(allowed(Some("2"), "--max-topics 3"), 3);
    assert_eq!(allowed(Some("many"), "--max-topics 3"), 3);
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let text = format!(
        "# für Tests\n{QUIET}data = 'données'\n\tmax_topics=2 \ndelay-levels = ['1s', '2m']"
    );
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let saved: [Vec<u8>; 4] =
        [text.into(), windows.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    for contents in saved {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(topics_allowed(&mut serve(folder.path(), contents)), 2);
        assert!(folder.path().join("etc/données/manifest").exists());
    }
}

#[test]
fn a_path_in_the_file_starts_at_the_file_and_any_other_at_the_working_folder() {
    for (setting, flags, expected) in [
        ("data = 'log'", "", "etc/log"),
        ("data = '~/log'", "", "home/log"),
        ("data = 'log'", "--data log", "log"),
        ("", "", "apogee-data"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = serve(folder.path(), format!("{QUIET}{setting}"));
        command.args(words(flags)).env("HOME", folder.path().join("home"));
        Process::spawn(&mut command).read_line().expect("the broker starts");
        assert!(folder.path().join(expected).join("manifest").exists(), "{setting} {flags}");
    }
}

#[test]
fn a_wrong_setting_names_its_line_its_key_and_the_remedy() {
    let folder = tempfile::tempdir().unwrap();
    for (setting, expected) in [
        (&b"max-topcs = 5"[..], "no setting `max-topcs`; the nearest is `max-topics`"),
        (b"maxMessageSize = 5", "the nearest is `max-message-size`"),
        (b"data-dir = 'x'", "the nearest is `data`"),
        (b"config = 'other.toml'", "no setting `config`"),
        (b"flush = 'never'", "`flush` is wrong: choose one of sync, async"),
        (b"max-message-size = '1GiB'", "`max-message-size` is wrong: it may be 128.0 MiB at most"),
        (b"max-topics = -1", "`max-topics` is wrong: write a whole number"),
        (b"max-topics = 0", "0 would allow none"),
        (b"max-topics = [1, 2]", "write one value, not a list"),
        (b"delay-levels = ['1s', 5]", "`delay-levels` is wrong: write a number with its unit"),
        (b"allow-anonymous = 'no'", "write true or false"),
        (b"grpc = 8081", "`grpc` is wrong: write HOST:PORT"),
        (b"data = ''", "`data` is wrong: it is empty"),
        (b"data = 'donn\xe9es'", "save the file as UTF-8"),
        (b"segment_size = '2MiB'", "`segment_size` is set twice"),
        (b"[limits]\nmax-topics = 5", "`limits` is a section"),
        (b"flush = sync", "this is not TOML"),
    ] {
        let refused = run(&mut serve(folder.path(), [QUIET.as_bytes(), setting].concat()), "");
        refused.fails_with("etc/apogee.toml, line 4: ").fails_with(expected);
    }
    assert!(!folder.path().join("apogee-data").exists());
}

#[test]
fn a_wrong_variable_and_a_missing_or_endless_file_are_named() {
    let folder = tempfile::tempdir().unwrap();
    run(serve(folder.path(), QUIET).env("APOGEE_FLUSH", "never"), "")
        .fails_with("APOGEE_FLUSH is wrong: choose one of sync, async");
    run(apogee(&["topic", "ls"]).env("APOGEE_TIMEOUT", "5"), "")
        .fails_with("APOGEE_TIMEOUT is wrong");
    run(&mut apogee(&["topic", "add", "t", "--queues", "many"]), "").fails_with("a whole number");
    let with_file = |file| run(apogee(&["serve"]).env("APOGEE_CONFIG", file), "");
    with_file("absent.toml").fails_with("cannot read the configuration file absent.toml");
    with_file("/dev/zero").fails_with("larger than 1.0 MiB");
}

#[test]
fn a_variable_turns_off_a_switch_that_the_file_turns_on() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = serve(folder.path(), format!("{QUIET}allow-anonymous = true"));
    command.args(["--grpc", "0.0.0.0:0"]).env("APOGEE_ALLOW_ANONYMOUS", "0");
    run(&mut command, "").fails_with("--allow-anonymous");
}

#[test]
fn the_example_file_starts_a_broker_and_so_does_each_setting_that_it_suggests() {
    let example = include_str!("../../deploy/apogee.toml");
    let suggested = example.lines().filter(|line| line.contains(" = ") && !line.contains("tls-"));
    let suggested: Vec<_> = suggested.map(|line| line.trim_start_matches("# ")).collect();
    for contents in [example.into(), suggested.join("\n")] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = serve(folder.path(), contents.replace("/var/lib/apogee", "."));
        command.args(words("--data log --remoting off --http off --segment-size 1MiB"));
        Process::spawn(&mut command).read_line().expect("the broker starts");
    }
}

#[test]
fn a_flag_may_need_another_that_the_file_gives() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = serve(folder.path(), format!("{QUIET}tls-key = 'key.pem'"));
    run(command.args(["--tls-cert", "absent.pem"]), "").fails_with("absent.pem");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = run(&mut apogee(&["completions", "bash"]), "").succeeds().stdout;
    let ask = br#"
        COMP_WORDS=(apogee top); COMP_CWORD=1; _apogee apogee top apogee; echo "${COMPREPLY[@]}"
        COMP_WORDS=(apogee serve --seg); COMP_CWORD=2; _apogee apogee --seg serve; echo "${COMPREPLY[@]}"
    "#;
    let answer = run(&mut Command::new("bash"), [&script[..], ask].concat()).succeeds();
    assert_eq!(answer.lines(), ["topic", "--segment-size"]);
}

#[test]
fn a_new_data_folder_may_hold_the_files_that_the_settings_name_and_no_others() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = serve(folder.path(), format!("{QUIET}data = '.'\nroot-secret-file = 'root'"));
    fs::write(folder.path().join("etc/notes"), "").unwrap();
    run(&mut command, "").fails_with("holds other files such as \"notes\"");
    fs::remove_file(folder.path().join("etc/notes")).unwrap();
    Process::spawn(&mut command).read_line().expect("the broker starts");
    assert!(["root", "manifest"].iter().all(|name| folder.path().join("etc").join(name).exists()));
}

#[test]
fn a_misspelt_variable_is_refused_and_other_programs_variables_are_not() {
    let folder = tempfile::tempdir().unwrap();
    for (typed, meant) in [
        ("APOGEE_REQUIRE_TSL", "APOGEE_REQUIRE_TLS"),
        ("APOGEE_DATA_DIR", "APOGEE_DATA"),
        ("APOGEE_ROOT_SECRET", "APOGEE_ROOT_SECRET_FILE"),
        ("APOGEE_max-topics", "APOGEE_MAX_TOPICS"),
    ] {
        run(serve(folder.path(), QUIET).env(typed, "1"), "")
            .fails_with(&format!("{typed} is no setting"))
            .fails_with(&format!("to {meant},"));
    }
    run(apogee(&["topic", "ls"]).env("APOGEE_SEVER", "a:1"), "").fails_with("to APOGEE_SERVER,");

    let mut command = serve(folder.path(), QUIET);
    // Kubernetes sets the first two for a service called apogee-http.
    command.envs([
        ("APOGEE_HTTP_PORT", "tcp://10.0.0.1:8082"),
        ("APOGEE_HTTP_SERVICE_HOST", "10.0.0.1"),
        ("APOGEE_VERSION", "1"),
        ("APOGEE_SERVER", "a:1"),
        ("APOGEE_DATA_DIR", "log"),
    ]);
    let mut broker = Process::spawn(command.args(["--data", "log"]));
    broker.read_line().expect("the broker starts");
    wait_for("a warning", || broker.stderr().contains("APOGEE_VERSION"));
    assert!(!broker.stderr().contains("APOGEE_SERVER"));
}

#[test]
fn serve_refuses_the_flags_of_clients() {
    let folder = tempfile::tempdir().unwrap();
    run(serve(folder.path(), QUIET).args(["--server", "127.0.0.1:1"]), "").fails_with("--grpc");
}
