//! The calls that only Linux has, and what other systems do in their place.

pub(super) use imp::*;

#[cfg(target_os = "linux")]
mod imp {
    use std::fs::File;
    use std::io;
    use std::num::NonZero;
    use std::ops::Range;
    use std::os::unix::fs::OpenOptionsExt;
    use std::path::Path;

    use memmap2::{Advice, MmapRaw};
    use rustix::fs::{FallocateFlags, OFlags, SeekFrom, fadvise, fallocate, seek};
    use rustix::io::Errno;

    /// `None` when the file system has no direct I/O.
    pub fn open_direct(path: &Path, writable: bool) -> io::Result<Option<File>> {
        let direct = OFlags::DIRECT.bits().cast_signed();
        match File::options().read(true).write(writable).custom_flags(direct).open(path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Whether the file system could reserve the space.
    pub fn reserve(file: &File, length: u64) -> io::Result<bool> {
        match rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, length)) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub fn next_data(file: &File, position: u64) -> io::Result<Option<Range<u64>>> {
        match seek(file, SeekFrom::Data(position)) {
            Ok(start) => Ok(Some(start..seek(file, SeekFrom::Hole(start))?)),
            Err(Errno::NXIO) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn prefetch(file: &File, range: Range<u64>) {
        hint(file, range, rustix::fs::Advice::WillNeed);
    }

    pub fn evict(file: &File, range: Range<u64>) {
        hint(file, range, rustix::fs::Advice::DontNeed);
    }

    fn hint(file: &File, range: Range<u64>, advice: rustix::fs::Advice) {
        if let Some(length) = NonZero::new(range.end - range.start) {
            let _ = fadvise(file, range.start, Some(length), advice);
        }
    }

    pub fn load_for_reading(map: &MmapRaw, range: Range<usize>) -> io::Result<()> {
        populate(map, Advice::PopulateRead, range)
    }

    pub fn load_for_writing(map: &MmapRaw, range: Range<usize>) -> io::Result<()> {
        populate(map, Advice::PopulateWrite, range)
    }

    fn populate(map: &MmapRaw, advice: Advice, range: Range<usize>) -> io::Result<()> {
        match map.advise_range(advice, range.start, range.len()) {
            // Kernels before 5.14 do not know the advice, and load each page when it is touched.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::FAULT) => {
                Err(io::Error::other("the device failed or is full, or the file was shortened"))
            }
            result => result,
        }
    }

    /// Asks for the page cache in 2 MiB pieces. A kernel without them refuses, and is only slower.
    pub fn prefer_huge_pages(map: &MmapRaw) {
        let _ = map.advise(Advice::HugePage);
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::path::Path;

    use memmap2::MmapRaw;

    pub fn open_direct(_: &Path, _: bool) -> io::Result<Option<File>> {
        Ok(None)
    }

    pub fn reserve(_: &File, _: u64) -> io::Result<bool> {
        Ok(false)
    }

    pub fn next_data(file: &File, position: u64) -> io::Result<Option<Range<u64>>> {
        let length = file.metadata()?.len();
        Ok((position < length).then_some(position..length))
    }

    pub fn prefetch(_: &File, _: Range<u64>) {}

    pub fn evict(_: &File, _: Range<u64>) {}

    pub fn load_for_reading(_: &MmapRaw, _: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    pub fn load_for_writing(_: &MmapRaw, _: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    pub fn prefer_huge_pages(_: &MmapRaw) {}
}
