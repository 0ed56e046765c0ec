//! Small files that are written and read whole: the manifest and the checkpoints.
//!
//! Each is a magic number, a version, a protobuf message and a CRC-32 of all that. A reader finds
//! the old file or the new one, never a mixture.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

use crate::error::Result;
use crate::folder::Folder;
use crate::{FORMAT_VERSION, StoreError};

pub(crate) trait Document: Message + Default + std::fmt::Debug {
    const MAGIC: [u8; 8];

    /// Whether its fields agree with each other as far as their readers rely on that. A checksum
    /// only shows that a file is as it was written, by whomever.
    fn is_coherent(&self) -> bool;

    fn parse(message: impl Buf) -> Option<Self> {
        Self::decode(message).ok().filter(Self::is_coherent)
    }

    /// Makes the file durable. Files that it refers to must be synced already; their names are
    /// synced here, before its own can be.
    fn save(&self, folder: &Folder, name: &str) -> Result<()> {
        debug_assert!(self.is_coherent(), "{name} would be refused: {self:?}");
        let mut bytes = Vec::with_capacity(self.encoded_len() + FRAMING_BYTES);
        bytes.put_slice(&Self::MAGIC);
        bytes.put_u32_le(FORMAT_VERSION);
        self.encode(&mut bytes).expect("a vector grows");
        bytes.put_u32_le(crc32fast::hash(&bytes));
        folder.sync_names()?;
        folder.replace(name, |file| file.write(0, &bytes))?;
        folder.sync_names()
    }

    fn load(folder: &Folder, name: &str) -> Result<Self> {
        let file = folder.open(name)?;
        let mut bytes = vec![0; file.length()? as usize];
        file.read(0, &mut bytes)?;
        if bytes.len() < FRAMING_BYTES || !bytes.starts_with(&Self::MAGIC) {
            return Err(file.damaged(0, "it does not begin as such a file does"));
        }
        let mut bytes = Bytes::from(bytes);
        let crc = bytes.split_off(bytes.len() - 4).get_u32_le();
        if crc != crc32fast::hash(&bytes) {
            return Err(file.damaged(0, "its checksum does not match"));
        }
        bytes.advance(Self::MAGIC.len());
        match bytes.get_u32_le() {
            FORMAT_VERSION => Self::parse(bytes).ok_or_else(|| file.damaged(0, "it is malformed")),
            version => Err(StoreError::UnknownVersion { file: folder.path(name), version }),
        }
    }
}

const FRAMING_BYTES: usize = 16;
