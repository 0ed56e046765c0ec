//! The disk as the rest of the crate uses it, with errors that name the file.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::StoreError;
use crate::buffer::Pool;
use crate::disk::{Disk, DiskFile};
use crate::error::Result;
use crate::space::{self, Space};

pub(crate) const MANIFEST: &str = "manifest";
pub(crate) const SEGMENT: &str = ".log";
pub(crate) const INDEX: &str = ".index";
pub(crate) const CHECKPOINT: &str = ".checkpoint";
/// The catalog of a snapshot whose files are all there, and are being put in their places.
pub(crate) const INSTALL: &str = "install";
/// Lies in a folder until a salvage into it has finished.
pub(crate) const SALVAGING: &str = ".salvaging";
const UNFINISHED: &str = ".tmp";

/// Whether `name` is numbers and dashes followed by `ending`. No other name is ever removed.
pub(crate) fn is_kind(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|stem| {
        stem.len() >= 10 && stem.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
    })
}

pub(crate) fn is_ours(name: &str) -> bool {
    name == MANIFEST || [SEGMENT, INDEX, CHECKPOINT].iter().any(|ending| is_kind(name, ending))
}

pub(crate) fn is_unfinished(name: &str) -> bool {
    name.strip_suffix(UNFINISHED).is_some_and(|stem| is_ours(stem) || stem == INSTALL)
}

/// Whether a folder that holds `name` still counts as empty.
pub(crate) fn is_harmless(name: &str) -> bool {
    name.starts_with('.') || name == "lost+found"
}

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub disk: Arc<dyn Disk>,
    pub buffers: Arc<Pool>,
    pub space: Arc<Space>,
}

impl Folder {
    pub fn new(disk: Arc<dyn Disk>) -> Folder {
        Folder { space: Arc::new(Space::new(disk.clone())), disk, buffers: Arc::default() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.disk.path().join(name)
    }

    pub fn damaged(&self, name: &str, position: u64, problem: &'static str) -> StoreError {
        StoreError::Damaged { file: self.path(name), position, problem }
    }

    /// Explains a failure of something that needed `bytes` of space.
    fn explain(
        &self,
        action: &'static str,
        name: &str,
        bytes: u64,
        cause: io::Error,
    ) -> StoreError {
        let file = self.path(name);
        match cause.kind() {
            io::ErrorKind::NotFound => StoreError::Missing { file },
            _ if space::is_full(&cause) => {
                let free_bytes = self.disk.free_bytes().unwrap_or(0);
                StoreError::DiskFull { file, needed_bytes: bytes.max(1), free_bytes }
            }
            _ => StoreError::io(action, file, cause),
        }
    }

    /// The names of all files, in order.
    pub fn list(&self) -> Result<Vec<String>> {
        let mut names = self.disk.list().map_err(|cause| self.explain("list", "", 0, cause))?;
        names.sort();
        Ok(names)
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.disk.free_bytes().map_err(|cause| self.explain("measure", "", 0, cause))
    }

    /// Refuses to let a job that can wait write `bytes` to `name`, if others would then lack space.
    pub fn check_lendable(&self, name: &str, bytes: u64) -> Result<()> {
        let lendable = self.space.lendable_bytes();
        match lendable.map_err(|cause| self.explain("measure", "", 0, cause))? {
            free_bytes if free_bytes >= bytes => Ok(()),
            free_bytes => {
                Err(StoreError::DiskFull { file: self.path(name), needed_bytes: bytes, free_bytes })
            }
        }
    }

    pub fn sync_names(&self) -> Result<()> {
        self.disk.sync_names().map_err(|cause| self.explain("sync", "", 0, cause))
    }

    pub fn open(&self, name: &str) -> Result<File> {
        let inner = self.disk.open(name).map_err(|cause| self.explain("open", name, 0, cause))?;
        Ok(File { inner, name: name.to_owned(), folder: self.clone() })
    }

    /// Makes a new, empty file, in place of any that a failed attempt left.
    pub fn create(&self, name: &str) -> Result<File> {
        self.remove(name)?;
        let created = self.space.taking(0, || self.disk.create(name));
        let inner = created.map_err(|why| self.explain("create", name, 0, why))?;
        Ok(File { inner, name: name.to_owned(), folder: self.clone() })
    }

    /// Removes a file if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        match self.disk.remove(name) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(self.explain("remove", name, 0, cause))
            }
            _ => Ok(()),
        }
    }

    /// Replaces any file called `to`.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.disk.rename(from, to).map_err(|cause| self.explain("replace", to, 0, cause))
    }

    /// Writes a file so that `name` never holds part of it. The name itself is not yet synced.
    pub fn replace(&self, name: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let unfinished = format!("{name}{UNFINISHED}");
        let file = self.create(&unfinished)?;
        let result =
            fill(&file).and_then(|()| file.sync()).and_then(|()| self.rename(&unfinished, name));
        if result.is_err() {
            // The first error is the one to report, and the next start removes what is left.
            let _ = self.remove(&unfinished);
        }
        result
    }
}

#[derive(Debug)]
pub(crate) struct File {
    inner: Box<dyn DiskFile>,
    pub name: String,
    pub folder: Folder,
}

impl File {
    /// Runs an operation that takes no space.
    pub fn run<T>(
        &self,
        action: &'static str,
        operation: impl FnOnce(&dyn DiskFile) -> io::Result<T>,
    ) -> Result<T> {
        operation(&*self.inner).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.shortened(),
            _ => self.folder.explain(action, &self.name, 0, cause),
        })
    }

    /// Runs an operation that writes or reserves `bytes`, and again if the ballast can make way.
    pub fn fill(
        &self,
        bytes: usize,
        operation: impl Fn(&dyn DiskFile) -> io::Result<()>,
    ) -> Result<()> {
        (self.folder.space.taking(bytes as u64, || operation(&*self.inner)))
            .map_err(|cause| self.folder.explain("write", &self.name, bytes as u64, cause))
    }

    pub fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.fill(bytes.len(), |file| file.write(position, bytes))
    }

    pub fn read(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        self.run("read", |file| file.read(position, bytes))
    }

    pub fn length(&self) -> Result<u64> {
        self.run("measure", |file| file.length())
    }

    pub fn sync(&self) -> Result<()> {
        self.run("sync", |file| file.sync())
    }

    pub fn prefetch(&self, range: Range<u64>) {
        self.inner.prefetch(range);
    }

    pub fn evict(&self, range: Range<u64>) {
        self.inner.evict(range);
    }

    pub fn damaged(&self, position: u64, problem: &'static str) -> StoreError {
        self.folder.damaged(&self.name, position, problem)
    }

    pub fn shortened(&self) -> StoreError {
        self.damaged(self.inner.length().unwrap_or(0), "it ends too early")
    }
}
