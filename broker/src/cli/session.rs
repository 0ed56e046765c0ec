//! A client command's runtime and its connection to the broker.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use apogee_client::{Client, ClientBuilder, ErrorCode};
use tonic::{Response, Status};

use super::{
    progress::Progress,
    secret, values,
    variables::{SECRET, SECRET_FILE},
};

/// Lets the client, whose time runs out first, say that it found no leader and did nothing.
const GRACE: Duration = Duration::from_millis(100);

/// The flags that say which broker to talk to.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The broker that client commands talk to. https://ADDR uses TLS
    #[arg(long, global = true, env = "APOGEE_SERVER", value_name = "ADDR[,ADDR...]")]
    #[arg(default_value = "127.0.0.1:8081")]
    pub server: String,
    /// How long to wait for the broker to answer or confirm
    #[arg(long, global = true, env = "APOGEE_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "30s", value_parser = values::positive_duration)]
    pub timeout: Duration,
    /// The user to sign in as
    #[arg(long, global = true, env = "APOGEE_USER", value_name = "NAME")]
    user: Option<String>,
    /// The file with that user's secret. Without it, APOGEE_SECRET_FILE names the file, or
    /// APOGEE_SECRET holds the secret itself
    #[arg(long, global = true, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Use TLS, and trust this CA's certificate in place of the system's
    #[arg(long, global = true, env = "APOGEE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Send the secret to another machine even without TLS
    #[arg(long, global = true, env = "APOGEE_PLAINTEXT_CREDENTIALS")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    plaintext_credentials: bool,
}

impl Connection {
    /// Connects, and runs `command` on this thread.
    pub fn run(self, command: impl AsyncFnOnce(&Session) -> Result<()>) -> Result<()> {
        let (server, timeout) = (self.server.clone(), self.timeout);
        self.run_unconnected(async |builder| {
            let progress = Progress::waiting();
            let client = builder.connect().await?;
            drop(progress);
            command(&Session { client, server, timeout }).await
        })
    }

    /// For a command that needs no leader.
    pub fn run_unconnected(
        self,
        command: impl AsyncFnOnce(ClientBuilder) -> Result<()>,
    ) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start the async runtime")?;
        let result = runtime.block_on(command(self.builder()?));
        // A thread may be blocked for good on standard input or output.
        runtime.shutdown_background();
        result
    }

    pub fn builder(&self) -> Result<ClientBuilder> {
        let mut builder = Client::builder(&self.server)
            .name(format!("apogee-cli-{}", std::process::id()))
            .timeout(self.timeout)
            .plaintext_credentials(self.plaintext_credentials);
        if let Some(path) = &self.tls_ca {
            builder = builder.tls_ca(secret::read_authority(path)?);
        }
        let Some(user) = self.user.as_ref().filter(|user| !user.is_empty()) else {
            ensure!(
                self.secret_file.is_none(),
                "a secret needs its user; give --user, or set APOGEE_USER"
            );
            return Ok(builder);
        };
        Ok(builder.credentials(user, &self.secret()?))
    }

    fn secret(&self) -> Result<String> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        match (&self.secret_file, variable(SECRET_FILE), variable(SECRET)) {
            (Some(path), ..) => Ok(secret::read(path)?.text),
            (None, Some(path), None) => Ok(secret::read(path.as_ref())?.text),
            (None, None, Some(text)) => Ok(text.to_string_lossy().trim().into()),
            (None, Some(_), Some(_)) => {
                bail!("both {SECRET} and {SECRET_FILE} are set; unset or empty one of them")
            }
            (None, None, None) => bail!(
                "a user needs its secret; give --secret-file, or set {SECRET_FILE} or {SECRET}"
            ),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Session {
    pub client: Client,
    server: String,
    timeout: Duration,
}

impl Session {
    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Awaits one call of a generated client, for at most `--timeout`.
    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        let Self { server, timeout, .. } = self;
        let _progress = Progress::waiting();
        let Ok(answer) = tokio::time::timeout(timeout.saturating_add(GRACE), call).await else {
            bail!(
                "{server} gave no answer in {}, and may still act on the request; \
                 check the broker, or allow a longer --timeout",
                humantime::format_duration(*timeout)
            );
        };
        Ok(answer.map_err(apogee_client::Error::from)?.into_inner())
    }
}

/// Whether the broker refused a call with this code.
pub fn has_code(error: &anyhow::Error, code: ErrorCode) -> bool {
    error.downcast_ref().and_then(apogee_client::Error::code) == Some(code)
}
