//! The newest part of the log, in the buffers that it was written from.
//!
//! The cache holds every published entry from some position on, within a bound in bytes.

use std::collections::VecDeque;

use bytes::Bytes;
use parking_lot::RwLock;

use super::manifest::Manifest;
use super::{Flushed, Place};

/// How much log there is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The bytes in use, without the space allocated ahead.
    pub log_bytes: u64,
    pub segments: usize,
}

/// Whole frames, as they lie in one segment.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub place: Place,
    pub bytes: Bytes,
    pub heap_bytes: usize,
}

impl Piece {
    fn cost_bytes(&self) -> usize {
        self.heap_bytes + 2 * size_of::<Piece>()
    }
}

#[derive(Debug)]
pub(crate) struct Tail {
    limit_bytes: usize,
    state: RwLock<State>,
}

#[derive(Debug, Default)]
struct State {
    pieces: VecDeque<Piece>,
    cost_bytes: usize,
    usage: Usage,
    last: Option<Place>,
}

fn order(place: &Place) -> (u64, u64) {
    (place.segment.sequence, place.start)
}

impl Tail {
    /// An empty cache after the sealed segments of `manifest`.
    pub fn new(limit_bytes: usize, manifest: &Manifest) -> Tail {
        let tail = Tail { limit_bytes, state: RwLock::default() };
        tail.recount(manifest);
        tail
    }

    /// Takes the usage from `manifest`, whose segments are all sealed.
    pub fn recount(&self, manifest: &Manifest) {
        let log_bytes = manifest.segments.iter().map(|listing| listing.length_bytes).sum();
        self.state.write().usage = Usage { log_bytes, segments: manifest.segments.len() };
    }

    pub fn clear(&self) {
        let state = &mut *self.state.write();
        *state = State { usage: state.usage, ..State::default() };
    }

    pub fn extend(&self, flushed: &Flushed) {
        let state = &mut *self.state.write();
        for piece in flushed.pieces() {
            let place = piece.place;
            let before = state.last.replace(place).filter(|last| last.segment == place.segment);
            state.usage.segments += usize::from(before.is_none());
            state.usage.log_bytes += place.end - before.map_or(0, |before| before.end);
            state.cost_bytes += piece.cost_bytes();
            state.pieces.push_back(piece.clone());
        }
        while let Some(oldest) = state.pieces.pop_front_if(|_| state.cost_bytes > self.limit_bytes)
        {
            state.cost_bytes -= oldest.cost_bytes();
        }
    }

    /// Whether the cache holds everything published from `place` on.
    pub fn holds(&self, place: &Place) -> bool {
        self.state.read().pieces.front().is_some_and(|oldest| order(&oldest.place) <= order(place))
    }

    /// The last write that was published, unless its segment was sealed by a start or a truncation.
    pub fn newest(&self) -> Option<Place> {
        self.state.read().last
    }

    /// The bytes of those `places` that the cache holds. They ascend, so those are the last ones.
    pub fn get(&self, places: &[Place]) -> Vec<Bytes> {
        let pieces = &self.state.read().pieces;
        let Some(oldest) = pieces.front() else { return Vec::new() };
        let cached = &places[places.partition_point(|place| order(place) < order(&oldest.place))..];
        let mut piece = oldest;
        let bytes_of = |place: &Place| {
            if place.segment != piece.place.segment || place.end > piece.place.end {
                piece = &pieces[pieces.partition_point(|it| order(&it.place) <= order(place)) - 1];
            }
            let start = (place.start - piece.place.start) as usize;
            piece.bytes.slice(start..start + place.length() as usize)
        };
        cached.iter().map(bytes_of).collect()
    }

    /// Follows the cleaner, which has replaced segments up to `sequence` and left `removed` fewer.
    pub fn forget(&self, sequence: u64, old_bytes: u64, new_bytes: u64, removed: usize) {
        let state = &mut *self.state.write();
        while let Some(old) = state.pieces.pop_front_if(|it| it.place.segment.sequence <= sequence)
        {
            state.cost_bytes -= old.cost_bytes();
        }
        state.usage.log_bytes = (state.usage.log_bytes + new_bytes).saturating_sub(old_bytes);
        state.usage.segments -= removed;
    }

    pub fn usage(&self) -> Usage {
        self.state.read().usage
    }
}
