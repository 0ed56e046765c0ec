//! How a broker is watched: its HTTP port and its log.

use std::fmt;

use anyhow::{Result, ensure};
use apogee_broker::http;
use tracing::{field::Field, level_filters::LevelFilter};
use tracing_subscriber::{
    field::MakeExt,
    filter::Targets,
    fmt::format::{Writer, debug_fn},
    prelude::*,
};

use super::listeners::{Listening, listening};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Monitoring")]
pub struct Flags {
    /// Where to serve the console, metrics and health checks, or `off`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8082", value_parser = listening)]
    pub http: Listening,
    /// Host names by which that port may be reached, besides localhost and IP addresses
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = host)]
    http_host: Vec<String>,
    /// The most topics, groups and subscriptions that get metrics of their own
    #[arg(long, value_name = "N", default_value_t = 1000)]
    metrics_cap: usize,
    /// How to write the log on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least severe events to log
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LogLevel,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    /// Lines for people
    Text,
    /// One object a line
    Json,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

impl Flags {
    pub fn options(&self) -> http::Options {
        http::Options { hosts: self.http_host.clone(), metrics_cap: self.metrics_cap }
    }

    pub fn start_logging(&self) -> LogFormat {
        let level = match self.log_level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
        };
        // At lower levels, libraries log each frame that they pass.
        // openraft warns of every retry, and the replica says once what matters.
        let consensus =
            if level == LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
        let targets = Targets::new()
            .with_target("apogee", level)
            .with_target("openraft", consensus)
            .with_default(level.min(LevelFilter::WARN));
        let log = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(level)
            .with_target(false)
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => {
                log.fmt_fields(debug_fn(write_field).delimited(" ")).finish().with(targets).init()
            }
            LogFormat::Json => log.json().flatten_event(true).finish().with(targets).init(),
        }
        self.log_format
    }
}

impl LogFormat {
    /// Keeps the error that ends the broker in the format of its log.
    pub fn report(self, error: anyhow::Error) -> anyhow::Error {
        if let Self::Json = self {
            tracing::error!("{error:#}");
            std::process::exit(1);
        }
        error
    }
}

/// Escapes control characters, so that no client's text can forge a line or drive a terminal.
fn write_field(out: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(out, "{field}=")?;
    }
    format!("{value:?}").chars().try_for_each(|character| match character.is_control() {
        true => write!(out, "{}", character.escape_default()),
        false => out.write_char(character),
    })
}

fn host(text: &str) -> Result<String> {
    let name = text.trim().trim_end_matches('.');
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    ensure!(
        !name.is_empty() && name.bytes().all(allowed),
        "write a host name with no scheme, port or wildcard, as in mq.example.com"
    );
    Ok(name.into())
}
