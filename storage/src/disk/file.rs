//! The real disk.
//!
//! The lock is on the folder itself, so there is no lock file to go stale or be deleted. It is also
//! what makes mapping sound: no other store changes these files, and this one changes no byte that
//! it has handed out.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

use super::{Access, Disk, DiskFile, Mapping, system};
use crate::StoreError;

/// A data folder on a real file system, locked until this is dropped.
#[derive(Debug)]
pub struct FileDisk {
    path: PathBuf,
    folder: File,
    writable: bool,
}

impl FileDisk {
    /// Creates the folder if need be, and locks it.
    pub fn open(folder: &Path) -> Result<FileDisk, StoreError> {
        FileDisk::open_for(folder, true)
    }

    /// Opens a folder that may lie on a read-only disk. Its lock keeps out writers only.
    pub fn open_read_only(folder: &Path) -> Result<FileDisk, StoreError> {
        FileDisk::open_for(folder, false)
    }

    fn open_for(folder: &Path, writable: bool) -> Result<FileDisk, StoreError> {
        let failed = |action| move |cause| StoreError::io(action, folder.to_owned(), cause);
        let path = std::path::absolute(folder).map_err(failed("find"))?;
        if writable {
            create_durably(&path).map_err(failed("create the folder"))?;
        }
        let handle = File::open(&path).map_err(failed("open"))?;
        match if writable { handle.try_lock() } else { handle.try_lock_shared() } {
            Ok(()) => Ok(FileDisk { path, folder: handle, writable }),
            Err(TryLockError::WouldBlock) => Err(StoreError::InUse { folder: path }),
            Err(TryLockError::Error(cause)) => Err(failed("lock")(cause)),
        }
    }

    fn file(&self, name: &str, create: bool) -> io::Result<Box<dyn DiskFile>> {
        let path = self.path.join(name);
        // Messages are for the broker's own user only.
        let file = File::options()
            .read(true)
            .write(self.writable)
            .create_new(create)
            .mode(0o600)
            .open(&path)?;
        Ok(Box::new(OpenFile {
            path,
            file,
            writable: self.writable,
            direct: OnceLock::new(),
            reserved: AtomicBool::new(false),
            window: Mutex::new(None),
        }))
    }
}

fn create_durably(folder: &Path) -> io::Result<()> {
    let missing = folder.ancestors().take_while(|path| !path.exists()).count();
    folder.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

impl Disk for FileDisk {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.file(name, true)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.file(name, false)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync_names(&self) -> io::Result<()> {
        self.folder.sync_all()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let space = rustix::fs::fstatvfs(&self.folder)?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    fn random(&self) -> u64 {
        // The standard hasher is keyed from the system's source of randomness.
        RandomState::new().hash_one(())
    }
}

#[derive(Debug)]
struct OpenFile {
    path: PathBuf,
    file: File,
    writable: bool,
    direct: OnceLock<Option<File>>,
    /// Whether the space is really reserved. If not, a store into a mapping could find none.
    reserved: AtomicBool,
    window: Mutex<Option<Window>>,
}

/// The part of a file that appends are mapped to. Moving it along bounds the resident set.
#[derive(Debug)]
struct Window {
    start: u64,
    map: MmapRaw,
}

const WINDOW_BYTES: u64 = 2 << 20;

/// A mapping pays for every page that it dirties, so a positioned write of more than this is
/// several times as fast. It fills the same page cache, with pages no larger than the write.
const MAPPED_WRITE_BYTES_MAX: usize = 16 << 10;

impl OpenFile {
    fn direct(&self) -> io::Result<&File> {
        if self.direct.get().is_none() {
            let _ = self.direct.set(system::open_direct(&self.path, self.writable)?);
        }
        Ok(self.direct.get().and_then(Option::as_ref).unwrap_or(&self.file))
    }

    fn map_window(&self, start: u64) -> io::Result<Window> {
        let length = WINDOW_BYTES.min(self.length()?.saturating_sub(start));
        let map = MmapOptions::new().offset(start).len(length as usize).map_raw(&self.file)?;
        // Read-ahead would fill the cache with large pages, and every sync would write a whole one.
        map.advise(Advice::Random)?;
        Ok(Window { start, map })
    }
}

impl DiskFile for OpenFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        let reserved = system::reserve(&self.file, length)?;
        self.reserved.store(reserved, Ordering::Relaxed);
        if reserved { Ok(()) } else { self.file.set_len(length) }
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        *self.window.lock() = None;
        self.file.set_len(length)
    }

    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, position)
    }

    fn write_direct(&self, position: u64, blocks: &[u8]) -> io::Result<()> {
        self.direct()?.write_all_at(blocks, position)
    }

    fn write_mapped(&self, mut position: u64, mut bytes: &[u8]) -> io::Result<()> {
        if !self.reserved.load(Ordering::Relaxed) || bytes.len() > MAPPED_WRITE_BYTES_MAX {
            return self.write(position, bytes);
        }
        let mut slot = self.window.lock();
        while !bytes.is_empty() {
            let start = position - position % WINDOW_BYTES;
            let window = match slot.take() {
                Some(window) if window.start == start => slot.insert(window),
                _ => slot.insert(self.map_window(start)?),
            };
            let at = (position - start) as usize;
            let (now, later) = bytes.split_at(bytes.len().min(WINDOW_BYTES as usize - at));
            let range = within(&window.map, at as u64..(at + now.len()) as u64)?;
            system::load_for_writing(&window.map, range)?;
            // SAFETY: the range lies within the mapping, the lock keeps other writers out, and no
            // reader is given these bytes before this call returns.
            unsafe { window.map.as_mut_ptr().add(at).copy_from(now.as_ptr(), now.len()) };
            position += now.len() as u64;
            bytes = later;
        }
        Ok(())
    }

    fn read(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, position)
    }

    fn read_direct(&self, position: u64, blocks: &mut [u8]) -> io::Result<()> {
        self.direct()?.read_exact_at(blocks, position)
    }

    fn next_data(&self, position: u64) -> io::Result<Option<Range<u64>>> {
        system::next_data(&self.file, position)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn prefetch(&self, range: Range<u64>) {
        system::prefetch(&self.file, range);
    }

    fn evict(&self, range: Range<u64>) {
        system::evict(&self.file, range);
    }

    fn map(&self, access: Access) -> io::Result<Arc<dyn Mapping>> {
        let map = MmapOptions::new().map_raw_read_only(&self.file)?;
        match access {
            Access::Sparse => map.advise(Advice::Random)?,
            Access::Sequential => system::prefer_huge_pages(&map),
        }
        Ok(Arc::new(FileMapping(map)))
    }
}

fn within(map: &MmapRaw, range: Range<u64>) -> io::Result<Range<usize>> {
    if range.start <= range.end && range.end <= map.len() as u64 {
        Ok(range.start as usize..range.end as usize)
    } else {
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file was shortened"))
    }
}

#[derive(Debug)]
struct FileMapping(MmapRaw);

impl Mapping for FileMapping {
    fn prefetch(&self, range: Range<u64>) {
        // The kernel cuts a request down to the device's read-ahead size, which is this by default.
        const STEP_BYTES: usize = 128 << 10;
        let Ok(range) = within(&self.0, range) else { return };
        for start in range.clone().step_by(STEP_BYTES) {
            // This is a hint; loading the range reports any real trouble.
            let _ = self.0.advise_range(Advice::WillNeed, start, STEP_BYTES.min(range.end - start));
        }
    }

    fn load(&self, range: Range<u64>) -> io::Result<()> {
        system::load_for_reading(&self.0, within(&self.0, range)?)
    }

    fn view(self: Arc<Self>, range: Range<u64>) -> io::Result<Bytes> {
        let range = within(&self.0, range)?;
        Ok(Bytes::from_owner(View { mapping: self, range }))
    }

    fn unload(&self) {
        // SAFETY: the mapping is shared and read-only, so a dropped page comes back the same.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

struct View {
    mapping: Arc<FileMapping>,
    range: Range<usize>,
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range lies within the mapping, which lives as long as `self`, and the store
        // asks only for bytes that it never changes or truncates.
        unsafe {
            let start = self.mapping.0.as_ptr().add(self.range.start);
            std::slice::from_raw_parts(start, self.range.len())
        }
    }
}
