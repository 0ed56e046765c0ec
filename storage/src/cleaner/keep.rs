//! What the caller still wants, and from that an estimate of how much of a segment is live.

use std::ops::Range;

use foldhash::HashMap;

use crate::error::Result;
use crate::index::{Index, Sheet, is_filed};
use crate::{Describe, Posting, QueueId, Run, Timestamp, TopicId};

/// Says which runs are live. What it has once called dead, it must never want again.
pub trait Keep {
    fn claim(&self, topic: TopicId, queue: QueueId) -> Claim;
    /// How many of these messages are pinned by [`Pins::Numbered`]. It may stop at `most`.
    fn count_pinned(&self, numbers: Range<u64>, most: u64) -> u64;
}

/// What is wanted of one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Every run that has a message at or after this offset.
    pub low: u64,
    /// And of the earlier runs, those with such a message.
    pub pins: Pins,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pins {
    None,
    /// One that files a posting from `from` up to the key `until_key`.
    Filed {
        from: Posting,
        until_key: u64,
    },
    /// One that [`Keep::count_pinned`] counts.
    Numbered,
}

impl Claim {
    pub const NOTHING: Claim = Claim { low: u64::MAX, pins: Pins::None };
}

pub(super) fn is_live(
    keep: &dyn Keep,
    describe: Describe,
    topic: TopicId,
    run: &Run,
    time: Timestamp,
) -> bool {
    let Claim { low, pins } = keep.claim(topic, run.queue);
    run.offsets().end > low
        || match pins {
            Pins::None => false,
            Pins::Filed { from, until_key } => is_filed(run, time, describe, from, until_key),
            Pins::Numbered => {
                keep.count_pinned(run.number.0..run.number.0 + u64::from(run.count), 1) > 0
            }
        }
}

/// Counts the messages of one index file that each kind of pin holds, asking once for each.
pub(super) struct PinCounts<'a> {
    index: &'a Index,
    sheet: &'a Sheet,
    keep: &'a dyn Keep,
    known: HashMap<(TopicId, Pins), u64>,
}

impl<'a> PinCounts<'a> {
    pub fn new(index: &'a Index, sheet: &'a Sheet, keep: &'a dyn Keep) -> Self {
        PinCounts { index, sheet, keep, known: HashMap::default() }
    }

    pub fn get(&mut self, topic: TopicId, pins: Pins) -> Result<u64> {
        /// More than this are as good as all, and take too long to count.
        const NUMBERED_MAX: u64 = 1 << 16;
        let key = (if pins == Pins::Numbered { TopicId(0) } else { topic }, pins);
        let count = match (pins, self.known.get(&key)) {
            (Pins::None, _) => return Ok(0),
            (_, Some(&count)) => return Ok(count),
            (Pins::Filed { from, until_key }, None) => {
                self.index.count_filed(self.sheet, topic, from, until_key)?
            }
            (Pins::Numbered, None) => {
                match self.keep.count_pinned(self.sheet.numbers.clone(), NUMBERED_MAX) {
                    NUMBERED_MAX.. => u64::MAX,
                    count => count,
                }
            }
        };
        self.known.insert(key, count);
        Ok(count)
    }
}

/// About how many samples stand for one index file.
const SAMPLES: u64 = 128;

/// Parts of an index file, picked in proportion to their bytes. Whatever the number of queues, they
/// take little memory, and say how much of the file's log is live without a look at the disk.
#[derive(Debug)]
pub(super) struct Samples(Vec<Sample>);

#[derive(Debug)]
struct Sample {
    topic: TopicId,
    queue: QueueId,
    offsets: Range<u64>,
    /// How much of the log it stands for.
    bytes: u64,
    /// How many runs of the file are subject to the same pins.
    peers: u64,
}

impl Samples {
    pub fn take(index: &Index, sheet: &Sheet, keep: &dyn Keep) -> Result<Samples> {
        let peers_of = |topic, queue| match keep.claim(topic, queue).pins {
            Pins::None => None,
            Pins::Filed { until_key, .. } => Some((topic, until_key)),
            Pins::Numbered => Some((TopicId(0), u64::MAX)),
        };
        let length = sheet.extent.end - sheet.extent.start;
        let (mut samples, mut peers) = (Vec::<Sample>::new(), HashMap::<_, u64>::default());
        index.weigh_parts(sheet, &mut |part| {
            let (topic, queue) = (part.topic, part.queue);
            peers_of(topic, queue).inspect(|&key| *peers.entry(key).or_default() += part.runs);
            // A part takes over the bytes of those before it until they are enough for a sample.
            let light = samples.pop_if(|last| last.bytes < length / SAMPLES);
            let bytes = part.bytes + light.map_or(0, |light| light.bytes);
            samples.push(Sample { topic, queue, offsets: part.offsets, bytes, peers: 0 });
        })?;
        // The weights are estimates, and a cleaned segment is known to hold nothing but runs.
        let total: u64 = samples.iter().map(|sample| sample.bytes).sum();
        let known = if sheet.extent.segment.is_cleaned() { length } else { length.min(total) };
        for sample in &mut samples {
            sample.bytes = share(known, sample.bytes, total);
            let key = peers_of(sample.topic, sample.queue);
            sample.peers = key.and_then(|key| peers.get(&key).copied()).unwrap_or(0);
        }
        Ok(Samples(samples))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn live_bytes(&self, index: &Index, sheet: &Sheet, keep: &dyn Keep) -> Result<u64> {
        let (mut pinned, mut live) = (PinCounts::new(index, sheet, keep), 0);
        for &Sample { topic, queue, ref offsets, bytes, peers } in &self.0 {
            let Claim { low, pins } = keep.claim(topic, queue);
            let above = share(bytes, offsets.end.saturating_sub(low), offsets.end - offsets.start);
            live += above;
            if above < bytes {
                live += share(bytes - above, pinned.get(topic, pins)?, peers);
            }
        }
        Ok(live)
    }
}

/// `bytes` times `part` over `whole`, rounded up and at most all.
fn share(bytes: u64, part: u64, whole: u64) -> u64 {
    match part {
        0 => 0,
        _ if part >= whole => bytes,
        _ => (u128::from(bytes) * u128::from(part)).div_ceil(whole.into()) as u64,
    }
}
