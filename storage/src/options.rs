//! The settings of a store. Any of them may change between one start and the next.

/// How appended bytes travel to the disk. In both modes they are durable after a flush.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FlushMode {
    /// Direct writes, for a caller that flushes after every append.
    #[default]
    Sync,
    /// Copies into the page cache unless appends are large, for a caller that appends while another
    /// thread flushes.
    Async,
}

#[derive(Clone, Debug)]
pub struct Options {
    /// How much to allocate for a segment. It gets more if one entry needs more, and less if this
    /// is over half of the free space.
    pub segment_bytes: u64,
    pub flush: FlushMode,
    /// How much heap the newest part of the log may take, so that reading it needs no disk.
    pub tail_cache_bytes: usize,
    /// How much log makes a checkpoint due. A segment's worth does too.
    pub checkpoint_log_bytes: u64,
    /// How much index in memory makes a checkpoint due.
    pub checkpoint_index_bytes: usize,
    /// The names of the caller's own files in the folder. It still counts as empty with them.
    pub neighbours: Vec<String>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            segment_bytes: 1 << 30,
            flush: FlushMode::Sync,
            tail_cache_bytes: 16 << 20,
            checkpoint_log_bytes: 64 << 20,
            checkpoint_index_bytes: 4 << 20,
            neighbours: Vec::new(),
        }
    }
}
