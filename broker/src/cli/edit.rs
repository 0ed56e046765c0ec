//! What every command that changes settings shares: old against new, and `--dry-run`.

use std::fmt::Display;

use anyhow::Result;
use serde_json::json;

use super::output::{self, Format, Table};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct EditFlags {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    format: Format,
}

/// The values that an edit would change, as people read them.
#[derive(Debug, Default)]
pub struct Changes(Vec<[String; 3]>);

impl Changes {
    /// Compares two lists of the same settings.
    pub fn between<'a, L: IntoIterator<Item = (&'a str, String)>>(old: L, new: L) -> Self {
        let mut changes = Self::default();
        old.into_iter().zip(new).for_each(|((name, old), (_, new))| changes.add(name, old, new));
        changes
    }

    pub fn add<T: Display + PartialEq>(&mut self, name: impl Display, old: T, new: T) {
        if old != new {
            self.0.push([name.to_string(), old.to_string(), new.to_string()]);
        }
    }
}

impl EditFlags {
    /// Shows `changes`, and then awaits `apply` unless this is a dry run.
    pub async fn run(
        self,
        changes: Changes,
        apply: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if !self.format.json && !changes.0.is_empty() {
            let mut table = Table::with_header(&["", "OLD", "NEW"]);
            changes.0.iter().for_each(|[name, old, new]| table.row(&[name, old, new]));
            // A closed pipe must not pass for an edit that was made.
            table.print().map_err(|error| anyhow::anyhow!("{error:#}; nothing was changed"))?;
        }
        if !self.dry_run {
            apply.await?;
        }
        let sentence = match (self.dry_run, changes.0.len()) {
            (true, _) => "dry run: nothing was changed".into(),
            (false, 0) => "nothing differs".into(),
            (false, changed) => format!("made {}", output::count(changed as u64, "change")),
        };
        let changes = changes.0.iter();
        let changes: Vec<_> =
            changes.map(|[name, old, new]| json!({"name": name, "old": old, "new": new})).collect();
        self.format.report(sentence, json!({"applied": !self.dry_run, "changes": changes}))
    }
}
