//! Making received files a store, in one step.
//!
//! That step is the saving of the catalog as `install`. Before it the folder holds what it held,
//! and after it whoever opens the folder next finishes the work, which may be cut short again.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashSet;

use super::catalog::{BACKUP, Catalog, is_part};
use crate::checkpoint::Checkpoint;
use crate::document::Document;
use crate::error::Result;
use crate::folder::{Folder, INSTALL, MANIFEST, SALVAGING, is_ours, is_unfinished};
use crate::{Disk, FileDisk, StoreError};

/// Finishes an installation, if one was begun.
pub(super) fn finish(folder: &Folder) -> Result<()> {
    let catalog = match Catalog::load(folder, INSTALL) {
        Err(StoreError::Missing { .. }) => return Ok(()),
        // Nobody was told that it is done, so it counts as a copy that did not finish.
        Err(StoreError::Damaged { file, problem, .. }) => {
            tracing::warn!(file = %file.display(), problem, "giving up an installation");
            return folder.remove(INSTALL);
        }
        loaded => loaded?,
    };
    // A killed process may have left `install` where a power cut could still take it back.
    folder.sync_names()?;
    let names = folder.list()?;
    let mut kept = HashSet::from_iter([MANIFEST.to_owned()]);
    for item in catalog.items() {
        if names.binary_search(&item.part_name()).is_ok() {
            folder.rename(&item.part_name(), &item.name)?;
        }
        kept.insert(item.name);
    }
    for name in folder.list()? {
        if is_part(&name) || is_unfinished(&name) || is_ours(&name) && !kept.contains(&name) {
            folder.remove(&name)?;
        }
    }
    catalog.manifest.store(folder)?;
    if catalog.is_backup { folder.rename(INSTALL, BACKUP) } else { folder.remove(INSTALL) }?;
    folder.sync_names()
}

/// Lets a start go on only in a folder that is new or holds a whole store.
pub(crate) fn prepare_to_open(folder: &Folder) -> Result<()> {
    finish(folder)?;
    let (names, path) = (folder.list()?, folder.disk.path().to_owned());
    // A broker would write to it, and the next backup would then destroy what it wrote.
    if names.iter().any(|name| name == BACKUP) && Catalog::load(folder, BACKUP).is_ok() {
        return Err(StoreError::IsBackup { folder: path });
    }
    if is_first_copy(&names) { Err(StoreError::UnfinishedCopy { folder: path }) } else { Ok(()) }
}

fn is_first_copy(names: &[String]) -> bool {
    let has = |wanted| names.iter().any(|name| name == wanted);
    has(SALVAGING) || !has(MANIFEST) && names.iter().any(|name| is_part(name))
}

/// If the folder is a backup, the name of the checkpoint that a restore needs.
pub(crate) fn checkpoint_of_backup(folder: &Folder, names: &[String]) -> Result<Option<String>> {
    if !names.iter().any(|name| name == BACKUP) {
        return Ok(None);
    }
    let tip = Catalog::load(folder, BACKUP)?.checkpoint;
    Ok(tip.map(|tip| Checkpoint { tip, ..Checkpoint::default() }.name()))
}

/// Why a folder without a catalog is no backup.
pub(super) fn no_backup(folder: &Folder) -> Result<StoreError> {
    let path = folder.disk.path().to_owned();
    Ok(match is_first_copy(&folder.list()?) {
        true => StoreError::UnfinishedCopy { folder: path },
        false => StoreError::NoBackup { folder: path },
    })
}

/// Opens a store or a backup for reading only, once any installation in it is finished.
pub fn open_to_inspect(path: &Path) -> Result<Arc<dyn Disk>, StoreError> {
    if path.join(INSTALL).is_file() {
        finish(&Folder::new(Arc::new(FileDisk::open(path)?)))?;
    }
    let folder = Folder::new(Arc::new(FileDisk::open_read_only(path)?));
    match is_first_copy(&folder.list()?) {
        true => Err(StoreError::UnfinishedCopy { folder: folder.disk.path().to_owned() }),
        false => Ok(folder.disk),
    }
}
