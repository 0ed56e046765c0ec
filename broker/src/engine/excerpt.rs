//! Cuts the wanted messages out of stored runs, and copies them into one buffer.
//!
//! That is their only copy on the way to the socket. However long a client leaves them unread, they
//! then hold on to no mapping, file or write buffer, and touching them cannot wait for the disk.

use std::ops::Range;

use apogee_proto::{batch, v1};
use apogee_storage::{StoredRun, Timestamp};
use bytes::Bytes;

use super::{index, push_range};

/// Consecutive wanted messages that are on the same attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Portion {
    pub offsets: Range<u64>,
    pub attempt: u32,
}

impl From<Range<u64>> for Portion {
    fn from(offsets: Range<u64>) -> Self {
        Self { offsets, attempt: 0 }
    }
}

/// What decides whether a message has expired.
#[derive(Clone, Copy, Debug)]
pub struct Freshness {
    pub now: Timestamp,
    /// The topic's, or 0.
    pub ttl_ms: u64,
}

impl Freshness {
    /// Under which nothing has expired.
    pub const ANY: Self = Self { now: Timestamp(0), ttl_ms: 0 };

    pub fn topic_has_expired(self, stored_at: Timestamp) -> bool {
        index::has_expired(Some(v1::message::Expiry::TtlMs(self.ttl_ms)), stored_at, self.now)
    }
}

/// The room left in a response.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub bytes: usize,
    /// The response is still empty, so one message fits whatever its size.
    pub empty: bool,
}

impl Room {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, empty: true }
    }

    pub fn is_full(self) -> bool {
        self.bytes == 0 && !self.empty
    }

    fn take(&mut self, bytes: usize) -> bool {
        let fits = self.empty || bytes <= self.bytes;
        *self = Self { bytes: self.bytes.saturating_sub(bytes), empty: false };
        fits
    }
}

#[derive(Debug, Default)]
pub struct Excerpt {
    pub runs: Vec<v1::Run>,
    /// Every wanted message before this offset is in `runs` or in `expired`, and no later one is.
    pub until: u64,
    pub bytes: usize,
    pub expired: Vec<Range<u64>>,
}

impl Excerpt {
    /// Keeps only the messages whose offsets pass `keep`.
    pub fn retain(&mut self, keep: impl Fn(u64) -> bool) {
        let mut kept = Vec::new();
        for run in &self.runs {
            for (nth, frame) in (0..).zip(batch::frames(&run.batch).flatten()) {
                let (offset, number) = (run.offset + nth, run.number + nth);
                if keep(offset) {
                    kept.push(v1::Run {
                        offset,
                        number,
                        count: 1,
                        batch: run.batch.slice(frame.span),
                        ..*run
                    });
                }
            }
        }
        self.bytes = kept.iter().map(|run| run.batch.len()).sum();
        self.runs = kept;
    }
}

/// An excerpt in the making, whose bytes still lie in the stored runs.
#[derive(Default)]
struct Cuttings<'a> {
    excerpt: Excerpt,
    /// Of each run of the excerpt.
    lengths: Vec<usize>,
    parts: Vec<&'a [u8]>,
}

impl<'a> Cuttings<'a> {
    /// Adds the messages at `offsets` of `stored`, to the last run if they continue it.
    #[inline]
    fn add(
        &mut self,
        stored: &'a StoredRun,
        offsets: Range<u64>,
        span: Range<usize>,
        attempt: u32,
    ) {
        if offsets.is_empty() {
            return;
        }
        let StoredRun { run, time } = stored;
        let number = run.number.0 + (offsets.start - run.offset);
        let count = (offsets.end - offsets.start) as u32;
        let continues = |last: &v1::Run| {
            let before = u64::from(last.count);
            (last.offset + before, last.number + before, last.stored_at_ms, last.attempt)
                == (offsets.start, number, time.0, attempt)
        };
        match self.excerpt.runs.last_mut().zip(self.lengths.last_mut()) {
            Some((last, length)) if continues(last) => {
                last.count += count;
                *length += span.len();
            }
            _ => {
                let (queue, offset, stored_at_ms, batch) =
                    (run.queue.0, offsets.start, time.0, Bytes::new());
                self.excerpt.runs.push(v1::Run {
                    queue,
                    offset,
                    number,
                    stored_at_ms,
                    attempt,
                    count,
                    batch,
                });
                self.lengths.push(span.len());
            }
        }
        self.parts.push(&run.bytes[span]);
    }

    fn finish(mut self, until: u64) -> Excerpt {
        let mut joined = Bytes::from(self.parts.concat());
        let bytes = joined.len();
        for (run, length) in self.excerpt.runs.iter_mut().zip(self.lengths) {
            run.batch = joined.split_to(length);
        }
        Excerpt { until, bytes, ..self.excerpt }
    }
}

/// Takes `wanted` from `stored` until either ends or there is no more `room`. Both are ascending.
pub fn excerpt(
    stored: &[StoredRun],
    wanted: &[Portion],
    room: &mut Room,
    freshness: Freshness,
) -> Excerpt {
    let (mut cuttings, mut until) = (Cuttings::default(), 0);
    let mut wanted = wanted.iter().peekable();
    for stored @ StoredRun { run, time } in stored {
        let whole = run.offsets();
        let stale = freshness.topic_has_expired(*time);
        let expiring = run.traits & index::EXPIRING != 0;
        let mut frames = whole.clone().zip(batch::frames(&run.bytes).flatten());

        while let Some(portion) = wanted.peek().filter(|next| next.offsets.start < whole.end) {
            let offsets =
                portion.offsets.start.max(whole.start)..portion.offsets.end.min(whole.end);
            let attempt = portion.attempt;
            if stale {
                push_range(&mut cuttings.excerpt.expired, offsets.clone());
            } else if offsets == whole && !expiring && run.bytes.len() <= room.bytes {
                room.take(run.bytes.len());
                cuttings.add(stored, whole.clone(), 0..run.bytes.len(), attempt);
            } else {
                let (mut first, mut span) = (offsets.start, 0..0);
                let within = frames.by_ref().skip_while(|(offset, _)| *offset < offsets.start);
                for (offset, frame) in within.take((offsets.end - offsets.start) as usize) {
                    if expiring
                        && index::has_expired(
                            index::view(frame.message).expiry,
                            *time,
                            freshness.now,
                        )
                    {
                        cuttings.add(stored, first..offset, span.clone(), attempt);
                        push_range(&mut cuttings.excerpt.expired, offset..offset + 1);
                        first = offset + 1;
                    } else if room.take(frame.span.len()) {
                        span =
                            if offset == first { frame.span } else { span.start..frame.span.end };
                    } else {
                        cuttings.add(stored, first..offset, span, attempt);
                        return cuttings.finish(offset);
                    }
                }
                cuttings.add(stored, first..offsets.end, span, attempt);
            }

            until = offsets.end;
            if portion.offsets.end > whole.end {
                break;
            }
            wanted.next();
        }
    }
    cuttings.finish(until)
}

/// One message of a slice, with its envelope.
#[derive(Clone, Copy, Debug)]
pub struct Single<'a> {
    pub run: &'a v1::Run,
    pub offset: u64,
    pub number: u64,
    pub encoded: &'a [u8],
}

pub fn singles(runs: &[v1::Run]) -> impl Iterator<Item = Single<'_>> {
    runs.iter().flat_map(|run| {
        index::encodings(&run.batch).zip(0..).map(move |(encoded, nth)| Single {
            run,
            offset: run.offset + nth,
            number: run.number + nth,
            encoded,
        })
    })
}

impl<'a> Single<'a> {
    /// The first message of `run`.
    pub fn of(run: &'a v1::Run) -> Self {
        singles(std::slice::from_ref(run)).next().expect("a run has messages")
    }

    pub fn view(&self) -> apogee_proto::MessageView<'a> {
        index::view(self.encoded)
    }

    pub fn id(&self) -> String {
        apogee_proto::message_id(self.view().id, self.number).into_owned()
    }

    pub fn decode(&self) -> v1::Message {
        prost::Message::decode(self.run.batch.slice_ref(self.encoded))
            .expect("a stored message decodes")
    }

    pub fn stored(&self, topic: &str) -> v1::StoredMessage {
        v1::StoredMessage {
            topic: topic.into(),
            queue: super::QueueKind::destination(apogee_storage::QueueId(self.run.queue)).0,
            offset: self.offset,
            id: self.id(),
            stored_at_ms: self.run.stored_at_ms,
            message: Some(self.decode()),
        }
    }
}
