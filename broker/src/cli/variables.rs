//! `APOGEE_*` variables that are no setting.
//!
//! A misspelt one must not leave its setting at the default, which may be another broker or no TLS.
//! But scripts and Kubernetes use the prefix too, so only a name that is close to a setting's is
//! refused, and only while that setting is not given.

use anyhow::{Result, bail};
use clap::{ArgMatches, Command, parser::ValueSource};

/// These two have no flag that would list them.
pub const SECRET: &str = "APOGEE_SECRET";
pub const SECRET_FILE: &str = "APOGEE_SECRET_FILE";

/// Those that are set, and that no part of `root` reads.
pub fn unknown(root: &Command) -> Vec<String> {
    let flags = root.get_subcommands().chain([root]).flat_map(Command::get_arguments);
    let known: Vec<_> = flags.filter_map(|flag| flag.get_env()?.to_str()).collect();
    // Kubernetes gives the address of each service as NAME_PORT=tcp://...
    let own =
        std::env::vars_os().filter(|(_, value)| !value.as_encoded_bytes().starts_with(b"tcp://"));
    own.filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("APOGEE_") && ![SECRET, SECRET_FILE].contains(&&**name))
        .filter(|name| !known.contains(&&**name))
        .collect()
}

/// Fails if one of `unknown` was probably meant for a flag of `command`.
pub fn check(unknown: &[String], command: &Command, given: &ArgMatches) -> Result<()> {
    for flag in command.get_arguments().filter(|flag| !flag.is_hide_set()) {
        let Some(meant) = flag.get_env().and_then(|name| name.to_str()) else { continue };
        let source = given.value_source(flag.get_id().as_str());
        if source.is_none_or(|source| source == ValueSource::DefaultValue)
            && let Some(typed) = unknown.iter().find(|typed| resembles(typed, meant))
        {
            bail!("{typed} is no setting, and would be ignored; rename it to {meant}, or unset it");
        }
    }
    Ok(())
}

/// Whether they differ by a slip of the hand, or by one last word such as `_DIR` or `_FILE`.
fn resembles(typed: &str, meant: &str) -> bool {
    let typed = typed.to_uppercase().replace('-', "_");
    let slips_max = if meant.len() < "APOGEE_SERVER".len() { 1 } else { 2 };
    strsim::damerau_levenshtein(&typed, meant) <= slips_max
        || typed.rsplit_once('_').is_some_and(|(stem, _)| stem == meant)
        || meant.strip_suffix("_FILE") == Some(&typed)
}
