//! One file of the log: a block of header, then frames. Its length is a whole number of blocks.
//!
//! The header names the salt of the segment before it. That chain lets recovery find segments that
//! were appended to but not yet listed in the manifest, and no others.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::frame::{self, Site};
use crate::disk::BLOCK_BYTES;
use crate::error::Result;
use crate::folder::{File, Folder, SEGMENT};
use crate::{FORMAT_VERSION, StoreError};

/// The position of the first frame.
pub(crate) const FRAMES_START: u64 = BLOCK_BYTES;

/// Space that a new segment leaves free, so that the manifest can still be replaced.
const SPARE_BYTES: u64 = 128 << 10;

const MAGIC: [u8; 8] = *b"ApogeeLg";

#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub(crate) struct SegmentId {
    /// Counts segments from one.
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    /// How often the segment was rewritten.
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    #[prost(fixed64, tag = "3")]
    pub salt: u64,
}

impl SegmentId {
    pub fn name(&self) -> String {
        format!("{:010}-{}{SEGMENT}", self.sequence, self.generation)
    }

    /// How the names of its index files begin.
    pub fn index_prefix(&self) -> String {
        format!("{:010}-{}-", self.sequence, self.generation)
    }

    /// Whether the cleaner wrote it, so that it holds only some runs of its entries.
    pub fn is_cleaned(&self) -> bool {
        self.generation > 0
    }

    pub fn site(&self, position: u64) -> Site {
        Site { salt: self.salt, position }
    }

    fn next(&self, salt: u64) -> SegmentId {
        SegmentId { sequence: self.sequence + 1, generation: 0, salt }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Header {
    magic: [u8; 8],
    version: u32,
    cluster: u128,
    sequence: u64,
    generation: u64,
    first_index: u64,
    salt: u64,
    previous_salt: u64,
    crc: u32,
}

impl Header {
    fn new(chain: Chain, id: SegmentId, first_index: u64) -> Header {
        let mut header = Header {
            magic: MAGIC,
            version: FORMAT_VERSION,
            cluster: chain.cluster,
            sequence: id.sequence,
            generation: id.generation,
            first_index,
            salt: id.salt,
            previous_salt: chain.previous.salt,
            crc: 0,
        };
        header.crc = header.checksum();
        header
    }

    fn checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..size_of::<Header>() - 4])
    }

    fn id(&self) -> SegmentId {
        SegmentId { sequence: self.sequence, generation: self.generation, salt: self.salt }
    }
}

#[derive(Debug)]
pub(crate) struct Segment {
    pub id: SegmentId,
    pub first_index: u64,
    /// The length of the file when it was created or opened.
    pub file_bytes: u64,
    pub file: File,
}

/// What a new segment carries on from. Before the first one, the id is all zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chain {
    pub cluster: u128,
    pub previous: SegmentId,
}

impl Segment {
    /// Allocates the next segment, with room for a frame of `frame_bytes` at least. Syncs nothing.
    pub fn create(
        folder: &Folder,
        chain: Chain,
        first_index: u64,
        frame_bytes: u64,
        wanted_bytes: u64,
    ) -> Result<Segment> {
        let id = chain.previous.next(folder.disk.random());
        let least_bytes = FRAMES_START + frame_bytes + frame::HEADER_BYTES;
        let wanted_bytes = wanted_bytes.min(folder.space.segment_bytes()).max(least_bytes);
        // On a full disk the ballast pays for a segment that is small, but not so small that each
        // few entries need another.
        let modest_bytes = (folder.space.ballast_bytes() / 8).clamp(least_bytes, wanted_bytes);
        let measured_bytes = folder.free_bytes()?;
        let lack_bytes = (2 * modest_bytes + SPARE_BYTES).saturating_sub(measured_bytes);
        let free_bytes = measured_bytes + folder.space.drawing(lack_bytes, |drawn| drawn);
        let file_bytes =
            wanted_bytes.min(free_bytes / 2).max(least_bytes).next_multiple_of(BLOCK_BYTES);
        let needed_bytes = file_bytes + SPARE_BYTES;
        if needed_bytes > free_bytes {
            let file = folder.path(&id.name());
            return Err(StoreError::DiskFull { file, needed_bytes, free_bytes });
        }
        let file = folder.create(&id.name())?;
        file.fill(file_bytes as usize, |file| file.allocate(file_bytes))
            .and_then(|()| file.write(0, Header::new(chain, id, first_index).as_bytes()))
            // A failed allocation may hold on to part of the space.
            .inspect_err(|_| drop(folder.remove(&file.name)))?;
        folder.space.allocated(file_bytes, free_bytes);
        Ok(Segment { id, first_index, file_bytes, file })
    }

    /// Begins a segment for the cleaner. It grows as it is written, and continues no other.
    pub fn create_cleaned(
        folder: &Folder,
        cluster: u128,
        id: SegmentId,
        first_index: u64,
    ) -> Result<Segment> {
        let (file, chain) =
            (folder.create(&id.name())?, Chain { cluster, previous: SegmentId::default() });
        file.write(0, Header::new(chain, id, first_index).as_bytes())?;
        Ok(Segment { id, first_index, file_bytes: FRAMES_START, file })
    }

    /// Opens a segment that must be there, and must be `least_bytes` long or more.
    pub fn open(folder: &Folder, id: SegmentId, least_bytes: u64) -> Result<Segment> {
        Segment::open_as(folder, &id.name(), id, least_bytes)
    }

    /// The same, for a segment that does not have its own name yet.
    pub fn open_as(
        folder: &Folder,
        name: &str,
        id: SegmentId,
        least_bytes: u64,
    ) -> Result<Segment> {
        let (segment, _) = Segment::read(folder.open(name)?)?;
        if segment.id != id {
            return Err(segment.file.damaged(0, "it holds another segment than its name says"));
        }
        if segment.file_bytes < least_bytes.next_multiple_of(BLOCK_BYTES) {
            return Err(segment.file.damaged(segment.file_bytes, "it ends too early"));
        }
        Ok(segment)
    }

    /// Syncs and opens the segment that continues `chain`, if its creation reached the disk.
    pub fn open_next(folder: &Folder, chain: Chain) -> Result<Option<Segment>> {
        let opened = folder.open(&chain.previous.next(0).name()).and_then(|file| {
            file.sync()?;
            Segment::read(file)
        });
        match opened {
            Ok((segment, header)) => {
                let continues = segment.id == chain.previous.next(segment.id.salt)
                    && { header.previous_salt } == chain.previous.salt
                    && { header.cluster } == chain.cluster;
                Ok(continues.then_some(segment))
            }
            Err(StoreError::Missing { .. } | StoreError::Damaged { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The id and the cluster id in a file's header.
    pub fn identify(folder: &Folder, name: &str) -> Result<(SegmentId, u128)> {
        Segment::read(folder.open(name)?).map(|(segment, header)| (segment.id, header.cluster))
    }

    fn read(file: File) -> Result<(Segment, Header)> {
        let file_bytes = file.length()? / BLOCK_BYTES * BLOCK_BYTES;
        if file_bytes < FRAMES_START {
            return Err(file.damaged(0, "it ends too early"));
        }
        let mut buffer = file.folder.buffers.take(BLOCK_BYTES as usize);
        let block = &mut buffer.as_mut()[..BLOCK_BYTES as usize];
        file.run("read", |file| file.read_direct(0, block))?;
        let (header, _) = Header::read_from_prefix(block).expect("a header fits a block");
        if header.magic != MAGIC || header.crc != header.checksum() {
            return Err(file.damaged(0, "its header fails its checksum"));
        }
        if header.version != FORMAT_VERSION {
            let file = file.folder.path(&file.name);
            return Err(StoreError::UnknownVersion { file, version: header.version });
        }
        Ok((Segment { id: header.id(), first_index: header.first_index, file_bytes, file }, header))
    }

    /// Gives back the space after `end`, once the manifest says that the segment ends there. No
    /// reader looks past `end`, so a mapping of the file comes to no harm.
    pub fn trim(&self, end: u64) -> Result<()> {
        let length = end.next_multiple_of(BLOCK_BYTES);
        if length < self.file_bytes {
            self.file.run("shorten", |file| file.truncate(length))?;
        }
        Ok(())
    }
}
