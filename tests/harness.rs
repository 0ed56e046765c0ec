//! Starts brokers and runs commands, as a user would.
//!
//! Each broker has a data folder and a loopback address to itself, so tests run in parallel and a
//! restart never loses its port. Every wait has a deadline, and every process is killed on drop.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Seek, Write},
    net::Ipv4Addr,
    path::Path,
    process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use apogee_proto::v1::{admin_client::AdminClient, broker_client::BrokerClient};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::{NamedTempFile, TempDir};
use tonic::transport::{Channel, Endpoint};

/// How long any one wait may last. Only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A running `apogee serve`. Its log is printed if the test fails.
#[derive(Debug)]
pub struct Broker {
    process: Option<Process>,
    address: String,
    remoting: String,
    http: String,
    flags: Vec<String>,
    environment: Vec<(String, String)>,
    earlier_logs: String,
    data: TempDir,
}

impl Broker {
    /// Starts a broker on an empty data folder, and waits until it serves.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// The same, with more flags for `serve`.
    pub fn start_with(flags: &[&str]) -> Self {
        Self::start_with_env(flags, &[])
    }

    /// The same, with flags and environment variables.
    pub fn start_with_env(flags: &[&str], environment: &[(&str, &str)]) -> Self {
        let address = format!("{}:0", own_loopback());
        let mut broker = Self {
            process: None,
            remoting: address.clone(),
            http: address.clone(),
            address,
            flags: Vec::new(),
            environment: environment.iter().map(|&(k, v)| (k.into(), v.into())).collect(),
            earlier_logs: String::new(),
            data: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
        };
        broker.restart_with(flags);
        broker
    }

    /// Starts the broker again on the same address and data. If it still runs, it is killed first.
    pub fn restart(&mut self) {
        self.kill();
        let mut process = Process::spawn(&mut self.serve_command());
        let ready = process.read_line().expect("the broker ended before it was ready");
        let address = ready.strip_prefix("ready grpc=").and_then(|rest| rest.split(' ').next());
        self.address = address.unwrap_or_else(|| panic!("not a ready line: {ready:?}")).into();
        if let Some(address) = ready.split(' ').find_map(|part| part.strip_prefix("remoting=")) {
            self.remoting = address.into();
        }
        if let Some(address) = ready.split(' ').find_map(|part| part.strip_prefix("http=")) {
            self.http = address.into();
        }
        self.process = Some(process);
    }

    /// Like [`Self::restart`], with `flags` in place of the earlier ones.
    pub fn restart_with(&mut self, flags: &[&str]) {
        self.flags = flags.iter().map(|&flag| flag.into()).collect();
        self.restart();
    }

    /// The command that [`Self::restart`] runs, for tests that expect it to fail.
    pub fn serve_command(&self) -> Command {
        let mut command = apogee(&["serve", "--grpc", &self.address, "--data"]);
        command.arg(self.data_dir()).args(&self.flags).envs(self.environment.iter().cloned());
        if !self.flags.iter().any(|flag| flag.starts_with("--remoting")) {
            command.args(["--remoting", &self.remoting]);
        }
        if !self.flags.iter().any(|flag| flag.split('=').next() == Some("--http")) {
            command.args(["--http", &self.http]);
        }
        if !self.flags.iter().any(|flag| flag.starts_with("--segment-size")) {
            command.args(["--segment-size", "8MiB"]);
        }
        command
    }

    /// Sends SIGKILL, and waits until the process is gone.
    pub fn kill(&mut self) {
        if let Some(process) = self.process.take() {
            process.signal(Signal::KILL);
            self.earlier_logs += &process.wait().stderr;
        }
    }

    /// Sends SIGTERM, and asserts that the broker exits with 0.
    pub fn stop(&mut self) {
        let process = self.process.take().expect("the broker is not running");
        process.signal(Signal::TERM);
        self.earlier_logs += &process.wait().succeeds().stderr;
    }

    /// Waits until the broker ends by itself.
    pub fn await_end(&mut self) -> Finished {
        let finished = self.process.take().expect("the broker is not running").wait();
        self.earlier_logs += &finished.stderr;
        finished
    }

    /// The running process.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the broker is not running")
    }

    pub fn pid(&self) -> u32 {
        self.process().pid()
    }

    pub fn data_dir(&self) -> &Path {
        self.data.path()
    }

    /// The gRPC address, as `HOST:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The Remoting address, as `HOST:PORT`.
    pub fn remoting_address(&self) -> &str {
        &self.remoting
    }

    /// The address of the console and the metrics, as `HOST:PORT`.
    pub fn http_address(&self) -> &str {
        &self.http
    }

    /// Everything logged so far, across restarts.
    pub fn stderr(&self) -> String {
        self.earlier_logs.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// See [`Process::anonymous_memory_bytes`].
    pub fn anonymous_memory_bytes(&self) -> u64 {
        self.process().anonymous_memory_bytes()
    }

    /// A new SDK client.
    pub async fn client(&self) -> apogee_client::Client {
        apogee_client::connect(&self.address).await.unwrap()
    }

    /// A new connection for generated clients.
    pub async fn channel(&self) -> Channel {
        Endpoint::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    /// The generated client of `apogee.v1.Broker`, on a new connection and with no size limits.
    pub async fn grpc(&self) -> BrokerClient<Channel> {
        BrokerClient::new(self.channel().await).max_decoding_message_size(usize::MAX)
    }

    /// The generated client of `apogee.v1.Admin`, on a new connection and with no size limits.
    pub async fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel().await).max_decoding_message_size(usize::MAX)
    }

    /// An `apogee` client command that is pointed at this broker.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = apogee(arguments);
        command.env("APOGEE_SERVER", &self.address);
        command
    }

    /// Runs a client command to its end, with empty standard input.
    pub fn cli(&self, arguments: &[&str]) -> Finished {
        self.cli_with_input(arguments, b"")
    }

    /// Runs a client command to its end, with `input` piped to it.
    pub fn cli_with_input(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Finished {
        run(&mut self.command(arguments), input)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- log of the broker at {}\n{}", self.address, self.earlier_logs);
        }
    }
}

/// A loopback address that no other test has, but for a chance of one in millions.
pub fn own_loopback() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
}

/// A number from the environment, which makes a rig run longer or otherwise.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// The binary under test, cut off from any broker that the developer's shell names. `TEST_BINARY`
/// names another than the one built with the tests.
pub fn apogee(arguments: &[&str]) -> Command {
    let built = || env!("CARGO_BIN_EXE_apogee").into();
    let mut command = Command::new(std::env::var_os("TEST_BINARY").unwrap_or_else(built));
    command.args(arguments);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"APOGEE_") {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a command to its end, with `input` piped to it.
pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Finished {
    let mut process = Process::spawn(command);
    let (mut stdin, input) = (process.take_stdin(), input.as_ref());
    thread::scope(|scope| {
        // A command may end without reading all of its input.
        scope.spawn(move || stdin.write_all(input).ok());
        process.wait()
    })
}

/// A child process. Its standard output is a pipe that is read only when the test asks.
#[derive(Debug)]
pub struct Process {
    child: Child,
    description: String,
    stdout: Option<BufReader<ChildStdout>>,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, Stdio::piped(), Stdio::piped())
    }

    /// Starts a command on the given standard input and output, such as a file or a terminal.
    pub fn spawn_with(command: &mut Command, stdin: Stdio, stdout: Stdio) -> Self {
        let description = format!("{command:?}");
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(stdin).stdout(stdout).stderr(stderr.reopen().unwrap());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{description}: {error}"));
        Self { stdout: child.stdout.take().map(BufReader::new), child, description, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is not a pipe, or was taken")
    }

    /// Closes the reading end of standard output, as `head` does.
    pub fn close_stdout(&mut self) {
        self.stdout = None;
    }

    /// The next line of standard output without its line end, or `None` once that is closed.
    pub fn read_line(&mut self) -> Option<String> {
        let mut stdout = self.stdout.take().expect("standard output is closed");
        let (stdout, line) = within_deadline(&self.description, move || {
            let line = stdout.by_ref().lines().next().map(Result::unwrap);
            (stdout, line)
        });
        self.stdout = Some(stdout);
        line
    }

    /// What the process has written to standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.stderr.path()).unwrap()).into()
    }

    /// Resident memory that no file backs: heap and stacks, without the mapped log.
    pub fn anonymous_memory_bytes(&self) -> u64 {
        self.memory_bytes("RssAnon")
    }

    /// One figure of `/proc/PID/status`, such as `VmRSS` or `VmHWM`.
    pub fn memory_bytes(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let figure = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        figure.expect(name).trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
    }

    /// Reads the rest of the output, and waits for the process to end.
    pub fn wait(mut self) -> Finished {
        let mut stdout = Vec::new();
        if let Some(mut pipe) = self.stdout.take() {
            stdout = within_deadline(&self.description, move || {
                pipe.read_to_end(&mut stdout).unwrap();
                stdout
            });
        }
        let status = self.wait_unread();
        Finished { description: self.description.clone(), status, stdout, stderr: self.stderr() }
    }

    /// Waits for the process to end, and reads none of its output meanwhile.
    pub fn wait_unread(&mut self) -> ExitStatus {
        wait_for(&format!("{} ends", self.description), || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only for a process that has already ended.
        self.child.kill().ok();
        self.child.wait().ok();
        if thread::panicking() {
            eprintln!("--- standard error of {}\n{}", self.description, self.stderr());
        }
    }
}

/// What a command left behind.
#[derive(Debug)]
pub struct Finished {
    description: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    /// Asserts that it exited with 0.
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert!(self.status.success(), "{}: {}\n{}", self.description, self.status, self.stderr);
        self
    }

    /// Asserts that it exited with an error of its own, not a crash, that contains `expected`.
    #[track_caller]
    pub fn fails_with(self, expected: &str) -> Self {
        let Self { description, status, stderr, .. } = &self;
        assert!(matches!(status.code(), Some(1 | 2)), "{description}: {status}\n{stderr}");
        assert!(stderr.contains(expected), "{description}: expected {expected:?} in\n{stderr}");
        self
    }

    /// Standard output as text.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub fn lines(&self) -> Vec<&str> {
        self.text().lines().collect()
    }

    /// Standard output as one JSON value.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let mut values = self.json_values();
        assert_eq!(values.len(), 1, "{}: {}{}", self.description, self.text(), self.stderr);
        values.remove(0)
    }

    /// Standard output as a series of JSON values.
    pub fn json_values(&self) -> Vec<serde_json::Value> {
        serde_json::Deserializer::from_slice(&self.stdout).into_iter().map(Result::unwrap).collect()
    }
}

/// A file that holds `contents`, ready to be a command's standard input.
pub fn file_with(contents: impl AsRef<[u8]>) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file.rewind().unwrap();
    file
}

/// What a check answers: `true` or `Some` once its condition holds.
pub trait Outcome {
    type Value;
    fn reached(self) -> Option<Self::Value>;
}

impl Outcome for bool {
    type Value = ();
    fn reached(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;
    fn reached(self) -> Option<T> {
        self
    }
}

/// Repeats `check` until its condition holds, and fails the test at the deadline.
pub async fn eventually<O: Outcome>(what: &str, mut check: impl AsyncFnMut() -> O) -> O::Value {
    let polling = async {
        loop {
            match check().await.reached() {
                Some(value) => return value,
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    };
    in_time(what, polling).await
}

/// [`eventually`], for tests that are not async.
#[track_caller]
pub fn wait_for<O: Outcome>(what: &str, mut check: impl FnMut() -> O) -> O::Value {
    let started = Instant::now();
    loop {
        if let Some(value) = check().reached() {
            return value;
        }
        assert!(started.elapsed() < DEADLINE, "gave up waiting: {what}");
        thread::sleep(POLL_INTERVAL);
    }
}

/// Awaits `work`, and fails the test at the deadline.
pub async fn in_time<T>(what: &str, work: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, work).await.unwrap_or_else(|_| panic!("gave up waiting: {what}"))
}

fn within_deadline<T: Send + 'static>(what: &str, read: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(read()).ok());
    receiver.recv_timeout(DEADLINE).unwrap_or_else(|error| panic!("output of {what}: {error}"))
}
