//! The bytes of one frame: a header, a payload, and zeros up to a multiple of eight.
//!
//! Every byte is checksummed once. The header's CRC covers the header, the segment's salt and the
//! frame's position, so a copy of a frame anywhere else is no frame. The payload's CRC covers the
//! preamble, which holds the CRC of each run's body.

use bytes::{BufMut, Bytes};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::COUNT_END;
use crate::{Entry, LogId, LogIndex, MessageNumber, Payload, QueueId, Run, Timestamp, TopicId};

pub(crate) const HEADER_BYTES: u64 = size_of::<Header>() as u64;
pub(crate) const ALIGNMENT_BYTES: u64 = 8;
/// What a frame of one run and no note adds to its body, with average padding.
pub(crate) const RUN_OVERHEAD_BYTES: u64 =
    HEADER_BYTES + (size_of::<RunsHeader>() + size_of::<RunHeader>()) as u64 + ALIGNMENT_BYTES / 2;
/// Lengths are stored in 32 bits.
pub(crate) const FRAME_BYTES_MAX: u64 = u32::MAX as u64;

const MAGIC: [u8; 4] = *b"\xA9Ent";
const PAYLOAD_VERSION: u8 = 1;

const MARKER: u8 = 0;
const BLANK: u8 = 1;
const MEMBERSHIP: u8 = 2;
const CONTROL: u8 = 3;
const RUNS: u8 = 4;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    magic: [u8; 4],
    header_crc: u32,
    /// How many entries of the log were synced when this frame was written.
    pub mark: u64,
    // The fields above are local to a node. Those below are the same on every replica.
    term: u64,
    leader: u64,
    index: u64,
    time_ms: u64,
    payload_bytes: u32,
    preamble_bytes: u32,
    preamble_crc: u32,
    kind: u8,
    pub payload_version: u8,
    flags: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RunsHeader {
    topic: u32,
    runs: u32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct RunHeader {
    offset: u64,
    number: u64,
    queue: u32,
    count: u32,
    body_bytes: u32,
    crc: u32,
    traits: u16,
}

/// What a frame's header checksum is bound to.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Site {
    pub salt: u64,
    pub position: u64,
}

impl Header {
    /// The header that `bytes` begin with, if one was written for this site.
    pub fn parse(bytes: &[u8], site: Site) -> Option<Header> {
        if !bytes.starts_with(&MAGIC) {
            return None;
        }
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        (header.header_crc == header.checksum(site)).then_some(header)
    }

    fn checksum(&self, site: Site) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(site.as_bytes());
        hasher.update(&self.as_bytes()[8..]);
        hasher.finalize()
    }

    fn seal(mut self, site: Site, mark: u64, out: &mut [u8]) {
        (self.magic, self.mark, self.payload_version) = (MAGIC, mark, PAYLOAD_VERSION);
        self.header_crc = self.checksum(site);
        out.copy_from_slice(self.as_bytes());
    }

    pub fn frame_bytes(&self) -> u64 {
        padded(self.payload_bytes.into())
    }

    pub fn is_marker(&self) -> bool {
        self.kind == MARKER
    }

    /// Whether this release knows what the frame means.
    pub fn is_understood(&self) -> bool {
        self.kind <= RUNS && self.payload_version == PAYLOAD_VERSION && self.flags == 0
    }

    /// The entry in the whole `frame`, unless a checksum fails. Only bodies share its memory.
    pub fn decode(&self, frame: &Bytes) -> Option<Entry> {
        self.decode_remnant(frame).and_then(|(entry, is_whole)| is_whole.then_some(entry))
    }

    /// The entry without the runs whose bodies fail their checksum, and whether none does.
    pub fn decode_remnant(&self, frame: &Bytes) -> Option<(Entry, bool)> {
        let mut is_whole = true;
        let payload = frame.get(HEADER_BYTES as usize..)?.get(..self.payload_bytes as usize)?;
        let (preamble, bodies) = payload.split_at_checked(self.preamble_bytes as usize)?;
        if crc32fast::hash(preamble) != self.preamble_crc || self.index >= COUNT_END {
            return None;
        }
        let payload = match self.kind {
            BLANK => Payload::Blank,
            MEMBERSHIP => Payload::Membership(Bytes::copy_from_slice(preamble)),
            CONTROL => Payload::Control(Bytes::copy_from_slice(preamble)),
            RUNS => decode_runs(preamble, frame.slice_ref(bodies), &mut is_whole)?,
            _ => return None,
        };
        let id = LogId { term: self.term, leader: self.leader, index: LogIndex(self.index) };
        Some((Entry { id, time: Timestamp(self.time_ms), payload }, is_whole))
    }
}

fn decode_runs(preamble: &[u8], mut bodies: Bytes, is_whole: &mut bool) -> Option<Payload> {
    let (header, rest) = RunsHeader::read_from_prefix(preamble).ok()?;
    let (table, note) =
        <[RunHeader]>::ref_from_prefix_with_elems(rest, header.runs as usize).ok()?;
    let mut runs = Vec::with_capacity(table.len());
    for &RunHeader { offset, number, queue, count, body_bytes, crc, traits } in table {
        let is_sound = crc32fast::hash(bodies.get(..body_bytes as usize)?) == crc;
        let bytes = bodies.split_to(body_bytes as usize);
        if !is_sound {
            *is_whole = false;
            continue;
        }
        let (queue, number) = (QueueId(queue), MessageNumber(number));
        runs.push(
            Some(Run { queue, offset, number, count, traits, crc, bytes })
                .filter(Run::is_possible)?,
        );
    }
    Some(Payload::Runs { topic: TopicId(header.topic), note: Bytes::copy_from_slice(note), runs })
}

fn padded(payload_bytes: u64) -> u64 {
    (HEADER_BYTES + payload_bytes).next_multiple_of(ALIGNMENT_BYTES)
}

fn preamble_bytes(payload: &Payload) -> usize {
    match payload {
        Payload::Blank => 0,
        Payload::Membership(bytes) | Payload::Control(bytes) => bytes.len(),
        Payload::Runs { note, runs, .. } => {
            size_of::<RunsHeader>() + runs.len() * size_of::<RunHeader>() + note.len()
        }
    }
}

fn payload_bytes(payload: &Payload) -> u64 {
    let bodies = match payload {
        Payload::Runs { runs, .. } => runs.iter().map(|run| run.bytes.len() as u64).sum(),
        _ => 0,
    };
    preamble_bytes(payload) as u64 + bodies
}

pub(crate) fn frame_bytes(entry: &Entry) -> u64 {
    padded(payload_bytes(&entry.payload))
}

/// How far into its frame the first body lies. The others follow without a gap.
pub(crate) fn bodies_start(entry: &Entry) -> u64 {
    HEADER_BYTES + preamble_bytes(&entry.payload) as u64
}

/// Fills `frame`, which is [`frame_bytes`] long.
pub(crate) fn encode(entry: &Entry, site: Site, mark: u64, frame: &mut [u8]) {
    let (head, payload) = frame.split_at_mut(HEADER_BYTES as usize);
    let mut out = &mut *payload;
    let kind = match &entry.payload {
        Payload::Blank => BLANK,
        Payload::Membership(bytes) => {
            out.put_slice(bytes);
            MEMBERSHIP
        }
        Payload::Control(bytes) => {
            out.put_slice(bytes);
            CONTROL
        }
        Payload::Runs { topic, note, runs } => {
            out.put_slice(RunsHeader { topic: topic.0, runs: runs.len() as u32 }.as_bytes());
            for &Run { queue, offset, number, count, traits, crc, ref bytes } in runs {
                let (queue, number, body_bytes) = (queue.0, number.0, bytes.len() as u32);
                let header = RunHeader { offset, number, queue, count, body_bytes, crc, traits };
                out.put_slice(header.as_bytes());
            }
            out.put_slice(note);
            runs.iter().for_each(|run| out.put_slice(&run.bytes));
            RUNS
        }
    };
    out.fill(0);
    let preamble = &payload[..preamble_bytes(&entry.payload)];
    let header = Header {
        term: entry.id.term,
        leader: entry.id.leader,
        index: entry.id.index.0,
        time_ms: entry.time.0,
        payload_bytes: payload_bytes(&entry.payload) as u32,
        preamble_bytes: preamble.len() as u32,
        preamble_crc: crc32fast::hash(preamble),
        kind,
        ..Header::new_zeroed()
    };
    header.seal(site, mark, head);
}

/// Fills `frame`, which is one header long, with a mark that belongs to no entry.
pub(crate) fn encode_marker(site: Site, mark: u64, frame: &mut [u8]) {
    Header { kind: MARKER, ..Header::new_zeroed() }.seal(site, mark, frame);
}
