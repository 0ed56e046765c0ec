//! `apogee store`: the data folder as a whole. Only `backup` talks to a broker.

mod copying;
mod damage;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use apogee_storage::StoreError;

use super::{Connection, output::Format, progress::Progress, values};

const EXAMPLES: &str = "\
Examples:
  apogee store backup /backups/apogee
  apogee store verify /backups/apogee
  apogee store restore /backups/apogee /var/lib/apogee
  apogee store salvage /var/lib/apogee /var/lib/apogee-salvaged";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Copy a running broker's store into a folder. Repeating it copies only what is new
    Backup {
        /// A new or empty folder, or an earlier backup of the same store
        folder: PathBuf,
        /// The most to read in a second while the broker takes sends or acks [default: 32MiB]
        #[arg(long, value_name = "SIZE", value_parser = rate)]
        rate: Option<u64>,
        #[command(flatten)]
        format: Format,
    },
    /// Make a data folder from a backup
    Restore {
        backup: PathBuf,
        /// A new or empty folder
        data: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Check every byte of a backup, or of a stopped broker's data folder. It exits 1 on damage
    Verify {
        folder: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Save what can be read of a damaged data folder into a new one, and list what is lost
    Salvage {
        /// It is left as it is
        damaged: PathBuf,
        /// A new or empty folder
        data: PathBuf,
        #[command(flatten)]
        format: Format,
    },
}

fn rate(text: &str) -> Result<u64> {
    values::size_within(text, 64 << 10..=u64::MAX)
}

impl Command {
    pub fn run(self, connection: Connection) -> Result<()> {
        if let Self::Restore { backup: from, data, .. } | Self::Salvage { damaged: from, data, .. } =
            &self
            && let Ok(from) = from.canonicalize()
        {
            ensure!(
                data.canonicalize().ok() != Some(from),
                "{} cannot be copied into itself; name a new or empty folder",
                data.display()
            );
        }
        match self {
            Self::Backup { folder, rate, format } => connection
                .run(async |session| copying::backup(session, &folder, rate, format).await),
            Self::Restore { backup, data, format } => copying::restore(&backup, &data, format),
            Self::Verify { folder, format } => damage::verify(&folder, format),
            Self::Salvage { damaged, data, format } => damage::salvage(&damaged, &data, format),
        }
    }
}

/// Runs `work` on this thread, and shows the bytes that it reports.
fn showing<T>(verb: &'static str, work: impl FnOnce(&mut dyn FnMut(u64)) -> T) -> Result<T> {
    let painter =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build()?;
    let _context = painter.enter();
    let progress = Progress::bytes(verb);
    Ok(work(&mut |bytes| progress.add(0, bytes as usize)))
}

/// The store's own remedy for a folder in use is meant for `serve`.
fn opened<T>(result: Result<T, StoreError>) -> Result<T> {
    match result {
        Err(StoreError::InUse { folder }) => bail!(
            "{} is in use by a broker or by a store command; stop that, or wait for it to end",
            folder.display()
        ),
        other => Ok(other?),
    }
}
