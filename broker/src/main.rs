//! The `apogee` binary: the broker and its command line.

mod cli;
mod memory;

use std::process::ExitCode;

fn main() -> ExitCode {
    memory::allow_huge_pages_on_request();
    match cli::Cli::read().and_then(cli::Cli::run) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output has seen enough, as `head` does.
        Err(error) if error.is::<cli::OutputClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            cli::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
