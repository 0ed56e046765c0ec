//! What changes when a person is at the other end.

use std::{
    fs::File,
    io::{Read, Write},
    process::Command,
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::{Shell, words};
use crate::harness::{Broker, Process, wait_for};

/// A command whose three standard streams are one pseudo-terminal.
struct Terminal {
    process: Process,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    fn run(broker: &Broker, line: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let device = || ioctl_tiocgptpeer(&keyboard, flags).unwrap().into();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 2>&1"#, "sh", env!("CARGO_BIN_EXE_apogee")]);
        command.args(["--server", broker.address()]).args(words(line));
        let process = Process::spawn_with(&mut command, device(), device());

        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                shown.lock().extend(&buffer[..length]);
            }
        });
        Self { process, keyboard, screen }
    }

    /// Waits until `text` is on the screen, and returns all that is.
    fn shows(&self, text: &str) -> String {
        let screen = || String::from_utf8_lossy(&self.screen.lock()).into_owned();
        wait_for(text, || Some(screen()).filter(|screen| screen.contains(text)))
    }

    fn finish_with(mut self, keys: &str) -> bool {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self.process.wait_unread().success()
    }
}

#[test]
fn a_question_names_its_target_and_only_yes_goes_ahead() {
    let broker = Broker::start();
    broker.run("send orders a");
    for (keys, goes_ahead) in [("\n", false), ("no\n", false), ("\x04", false), ("y\n", true)] {
        let terminal = Terminal::run(&broker, "topic purge orders");
        terminal.shows("drop 1 message of topic orders. Go ahead? [y/N]");
        assert_eq!(terminal.finish_with(keys), goes_ahead);
        assert_eq!(broker.contents("orders").is_empty(), goes_ahead);
    }
}

#[test]
fn control_characters_are_shown_on_a_terminal_and_kept_in_a_pipe() {
    let broker = Broker::start();
    let text = "a\x1b[2J\u{9b}\nb";
    broker.run(&format!("send log '{text}' --id only"));
    assert_eq!(broker.contents("log"), format!("{text}\n").as_bytes());
    for line in [
        "consume log --count 1",
        "consume log --count 1 --json",
        "message find --id only",
        "message find --id only --json",
    ] {
        let screen = Terminal::run(&broker, line).shows(r"a\u001b[2J\u009b\nb");
        assert!(!screen.contains(['\x1b', '\u{9b}']), "{line}: {screen:?}");
    }
}

#[test]
fn long_work_shows_progress_on_a_terminal() {
    let broker = Broker::start();
    let mut terminal = Terminal::run(&broker, "send log --lines");
    terminal.keyboard.write_all(b"one\ntwo\n").unwrap();
    terminal.shows("sent 2 messages");
    assert!(terminal.finish_with("\x04"));
}
