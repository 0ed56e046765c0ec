//! Cuts the wanted messages out of stored runs, without copying them.

use std::ops::Range;

use apogee_proto::{batch, v1};
use apogee_storage::{StoredRun, Timestamp};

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

/// Takes `wanted` from `stored` until either ends or there is no more `room`. Both are ascending.
pub fn excerpt(
    stored: &[StoredRun],
    wanted: &[Portion],
    room: &mut Room,
    freshness: Freshness,
) -> Excerpt {
    let mut excerpt = Excerpt::default();
    let mut wanted = wanted.iter().peekable();
    for StoredRun { run, time } in stored {
        let whole = run.offsets();
        let stale = freshness.topic_has_expired(*time);
        let expiring = run.traits & index::EXPIRING != 0;
        let mut frames = whole.clone().zip(batch::frames(&run.bytes).flatten());

        while let Some(portion) = wanted.peek().filter(|next| next.offsets.start < whole.end) {
            let offsets =
                portion.offsets.start.max(whole.start)..portion.offsets.end.min(whole.end);
            let mut slice = |offsets: Range<u64>, span: Range<usize>| {
                if offsets.is_empty() {
                    return;
                }
                excerpt.bytes += span.len();
                excerpt.runs.push(v1::Run {
                    queue: run.queue.0,
                    offset: offsets.start,
                    number: run.number.0 + (offsets.start - run.offset),
                    stored_at_ms: time.0,
                    attempt: portion.attempt,
                    count: (offsets.end - offsets.start) as u32,
                    batch: run.bytes.slice(span),
                });
            };

            if stale {
                push_range(&mut excerpt.expired, offsets.clone());
            } else if offsets == whole && !expiring && run.bytes.len() <= room.bytes {
                room.take(run.bytes.len());
                slice(whole.clone(), 0..run.bytes.len());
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
                        slice(first..offset, span.clone());
                        push_range(&mut excerpt.expired, offset..offset + 1);
                        first = offset + 1;
                    } else if room.take(frame.span.len()) {
                        span =
                            if offset == first { frame.span } else { span.start..frame.span.end };
                    } else {
                        slice(first..offset, span);
                        excerpt.until = offset;
                        return excerpt;
                    }
                }
                slice(first..offsets.end, span);
            }

            excerpt.until = offsets.end;
            if portion.offsets.end > whole.end {
                break;
            }
            wanted.next();
        }
    }
    excerpt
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
