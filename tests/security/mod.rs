//! TLS, users and rights.

mod rights;
mod signatures;
mod tls;
mod users;

use apogee_client::{Client, ErrorCode};

use crate::harness::{Broker, Finished, run};

/// A broker whose admin is `ada`. Each user's secret is [`secret_of`] its name.
#[derive(Debug)]
pub struct Secured {
    pub broker: Broker,
    pub folder: tempfile::TempDir,
}

pub fn secret_of(user: &str) -> String {
    format!("{user}-0123456789abcdef0123456789abcdef")
}

pub fn write_private(path: &std::path::Path, contents: impl AsRef<[u8]>) {
    use std::os::unix::fs::PermissionsExt;
    std::fs::write(path, contents).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600)).unwrap();
}

impl Secured {
    pub fn start(flags: &[&str]) -> Self {
        let secured =
            Self { broker: Broker::start_with(flags), folder: tempfile::tempdir().unwrap() };
        secured.add("ada", "--admin");
        secured
    }

    /// `rights` are the flags of `apogee user add`.
    pub fn add(&self, user: &str, rights: &str) {
        let file = self.folder.path().join(user);
        write_private(&file, secret_of(user));
        let command = format!("user add {user} --new-secret-file {} {rights}", file.display());
        self.cli("ada", &command).succeeds();
    }

    pub fn command(&self, user: &str, words: &str) -> std::process::Command {
        let mut command = self.broker.command(&words.split_whitespace().collect::<Vec<_>>());
        command.env("APOGEE_USER", user).env("APOGEE_SECRET", secret_of(user));
        command
    }

    pub fn cli(&self, user: &str, words: &str) -> Finished {
        run(&mut self.command(user, words), "")
    }

    pub async fn client(&self, user: &str) -> Client {
        let builder = Client::builder(self.broker.address());
        builder.credentials(user, &secret_of(user)).connect().await.unwrap()
    }
}

#[track_caller]
fn code_of<T>(result: Result<T, impl Into<apogee_client::Error>>) -> ErrorCode {
    let error = result.err().expect("it was not refused").into();
    error.code().unwrap_or_else(|| panic!("{error}"))
}
