//! A client command's runtime and its connection to the broker.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use apogee_client::Client;
use tonic::{Response, Status};

use super::{progress::Progress, values};

/// The flags that say which broker to talk to.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The broker that client commands talk to
    #[arg(long, global = true, env = "APOGEE_SERVER", value_name = "ADDR[,ADDR...]")]
    #[arg(default_value = "127.0.0.1:8081")]
    pub server: String,
    /// How long to wait for the broker to answer or confirm
    #[arg(long, global = true, env = "APOGEE_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "30s", value_parser = values::positive_duration)]
    pub timeout: Duration,
}

impl Connection {
    /// Connects, and runs `command` on this thread.
    pub fn run(self, command: impl AsyncFnOnce(&Session) -> Result<()>) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start the async runtime")?;
        let result = runtime.block_on(async {
            let name = format!("apogee-cli-{}", std::process::id());
            let builder = Client::builder(&self.server).name(name).timeout(self.timeout);
            command(&Session { client: builder.connect().await?, connection: self }).await
        });
        // A thread may be blocked for good on standard input or output.
        runtime.shutdown_background();
        result
    }
}

#[derive(Debug)]
pub struct Session {
    pub client: Client,
    connection: Connection,
}

impl Session {
    pub fn server(&self) -> &str {
        &self.connection.server
    }

    /// Awaits one call of a generated client, for at most `--timeout`.
    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        let Connection { server, timeout } = &self.connection;
        let _progress = Progress::waiting();
        let Ok(answer) = tokio::time::timeout(*timeout, call).await else {
            bail!(
                "{server} gave no answer in {}, and may still act on the request; \
                 check the broker, or allow a longer --timeout",
                humantime::format_duration(*timeout)
            );
        };
        Ok(answer.map_err(apogee_client::Error::from)?.into_inner())
    }
}
