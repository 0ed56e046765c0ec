//! Finding damage in a closed store, and saving what it spared. Neither changes the folder.

mod salvage;
mod survey;
mod verify;

pub use salvage::{LostStretch, Salvaged, Salvager, salvage};
pub use verify::{Finding, Verified, verify};

use crate::StoreError;
use crate::error::Result;
use crate::folder::{Folder, is_ours};

fn check_is_store(folder: &Folder, names: &[String]) -> Result<()> {
    match names.iter().any(|name| is_ours(name)) {
        true => Ok(()),
        false => Err(StoreError::NoStore { folder: folder.disk.path().to_owned() }),
    }
}
