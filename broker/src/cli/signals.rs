//! The first SIGTERM or SIGINT asks a command to finish what it has begun. The second ends it.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Shells report an end by signal as this plus the signal's number.
const SIGNAL_EXIT_BASE: i32 = 128;

/// Returns a token that the first signal cancels.
pub fn stop_token() -> Result<CancellationToken> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let token = CancellationToken::new();
    let stop = token.clone();
    tokio::spawn(async move {
        loop {
            let kind = tokio::select! {
                _ = terminate.recv() => SignalKind::terminate(),
                _ = interrupt.recv() => SignalKind::interrupt(),
            };
            if stop.is_cancelled() {
                std::process::exit(SIGNAL_EXIT_BASE + kind.as_raw_value());
            }
            stop.cancel();
        }
    });
    Ok(token)
}
