//! The question before anything is dropped. The answer is no unless a person or `--force` says yes.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};

use super::output::escape;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Confirmation {
    /// Go ahead without asking
    #[arg(long, short)]
    force: bool,
}

impl Confirmation {
    /// `action` names its target, and completes the words "this would".
    pub async fn ask(self, action: &str) -> Result<()> {
        if self.force {
            return Ok(());
        }
        ensure!(
            io::stdin().is_terminal(),
            "this would {action}, and there is no terminal to ask on; add --force to go ahead"
        );
        write!(io::stderr(), "This will {}. Go ahead? [y/N] ", escape(action))?;
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose());
        let answer = answer.await?.context("cannot read the answer")?.unwrap_or_default();
        ensure!(
            matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
            "nothing was changed"
        );
        Ok(())
    }
}
