//! Everything that can go wrong, each with its file, cause and remedy.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{FORMAT_VERSION, LogIndex, QueueId, TopicId};

const RESTORE: &str = "bring back a backup with `apogee store restore`, or save what is left \
                       with `apogee store salvage`; but start a node of a replica set on an empty \
                       folder, and run `apogee cluster replace`";

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "the data folder {folder} is in use by another process; \
         stop that process, or choose another folder with --data"
    )]
    InUse { folder: PathBuf },

    #[error(
        "{folder} is not an Apogee data folder, and holds other files such as {example:?}; \
         choose an empty or new folder with --data"
    )]
    ForeignFolder { folder: PathBuf, example: String },

    #[error(
        "{folder} belongs to node {node} of a replica set, and a lone broker would split from it; \
         pass --node {node} and --peers, or copy it to a lone broker's with `apogee store salvage`"
    )]
    InSet { folder: PathBuf, node: u64 },

    #[error(
        "{folder} is a backup, which a broker would change; \
         copy it to a data folder with `apogee store restore`"
    )]
    IsBackup { folder: PathBuf },

    #[error("{folder} holds no store; name a broker's data folder, or a backup")]
    NoStore { folder: PathBuf },

    #[error("{folder} holds no backup; name a folder that `apogee store backup` wrote")]
    NoBackup { folder: PathBuf },

    #[error(
        "{folder} holds a backup, a restore or a salvage that did not finish; repeat that command"
    )]
    UnfinishedCopy { folder: PathBuf },

    #[error("{folder} holds {holds}, which would be lost; choose an empty or new folder")]
    Occupied { folder: PathBuf, holds: &'static str },

    #[error(
        "the copy of {name} is damaged at byte {position}: {problem}; \
         if that happens again, check the original with `apogee store verify`"
    )]
    DamagedCopy { name: String, position: u64, problem: &'static str },

    #[error("the snapshot cannot be copied: {problem}; use one release of Apogee on both sides")]
    BadSnapshot { problem: &'static str },

    #[error("cannot {action} {file}: {cause}; check the path, its permissions and the disk")]
    Io { action: &'static str, file: PathBuf, cause: Arc<io::Error> },

    #[error(
        "the disk is full: {file} needs {needed_bytes} bytes and {free_bytes} are free; \
         free some space, or move the data folder to a larger disk"
    )]
    DiskFull { file: PathBuf, needed_bytes: u64, free_bytes: u64 },

    #[error("{file} is missing; put it back, or {RESTORE}")]
    Missing { file: PathBuf },

    #[error(
        "{file} is damaged at byte {position}: {problem}; check the disk, \
         list the damage with `apogee store verify`, then {RESTORE}"
    )]
    Damaged { file: PathBuf, position: u64, problem: &'static str },

    #[error(
        "{file} has format version {version} and this program reads version {FORMAT_VERSION}; \
         run the release of Apogee that wrote it, or a later one"
    )]
    UnknownVersion { file: PathBuf, version: u32 },

    #[error(
        "cannot apply what {file} holds at log index {index}: {reason}; \
         run the release of Apogee that wrote it, or {RESTORE}"
    )]
    Rejected { file: PathBuf, index: LogIndex, reason: String },

    #[error(
        "{folder} has no sound checkpoint from log index {index} on, among {tried:?}, and the log \
         before that was cleaned, so it cannot be replayed; \
         put the checkpoint files back, or {RESTORE}"
    )]
    NoCheckpoint { folder: PathBuf, index: LogIndex, tried: Vec<String> },

    #[error("the log takes no more writes until a restart, because one failed: {first}")]
    Stopped { first: Box<StoreError> },

    #[error("entry {index} cannot be appended, because {problem}; this is a bug in the caller")]
    InvalidEntry { index: LogIndex, problem: &'static str },

    #[error(
        "queue {queue} of topic {topic} holds no offset {offset}; \
         ask for one between the queue's first and last"
    )]
    UnknownOffset { topic: TopicId, queue: QueueId, offset: u64 },
}

impl StoreError {
    pub(crate) fn io(action: &'static str, file: PathBuf, cause: io::Error) -> StoreError {
        StoreError::Io { action, file, cause: Arc::new(cause) }
    }
}

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;
