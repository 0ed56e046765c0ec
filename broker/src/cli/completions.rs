//! `apogee completions`.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;

use super::{Cli, output};

const EXAMPLES: &str = "\
Examples:
  apogee completions bash > ~/.local/share/bash-completion/completions/apogee
  apogee completions zsh > /usr/local/share/zsh/site-functions/_apogee
  apogee completions fish > ~/.config/fish/completions/apogee.fish";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    shell: clap_complete::Shell,
}

impl Args {
    pub fn run(self) -> Result<()> {
        // The generator panics when it cannot write, as into a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "apogee", &mut script);
        io::stdout().write_all(&script).map_err(output::write_error)
    }
}
