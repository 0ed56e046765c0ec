//! A part: the index of some consecutive runs of one queue, the same in memory and in a file.
//!
//! A part is small and self-contained, with its own list of tags, so merging chunks only copies
//! parts. It has one row for each run. Tags and order keys are columns with one value for each
//! message, but only over the stretches of runs that have any, so plain messages cost nothing.

use std::ops::{ControlFlow, Range};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Span;

pub(crate) type TagFilter<'a> = &'a dyn Fn(&str) -> bool;

/// One run.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Row {
    pub offset: u64,
    pub number: u64,
    pub time_ms: u64,
    pub position: u64,
    pub body_bytes: u32,
    pub count: u32,
    pub crc: u32,
    pub traits: u16,
    pub unused: u16,
}

impl Row {
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.count)
    }
}

/// Stands for the place in a column of a stretch that has no values there.
pub(super) const ABSENT: u32 = u32::MAX;

/// Consecutive messages whose runs agree on having tags and on having order keys.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Stretch {
    pub start: u64,
    pub end: u64,
    pub tags_at: u32,
    pub keys_at: u32,
}

impl Stretch {
    /// The values of `offsets` in a column where this stretch begins `at`; none if it is absent.
    fn values<'a, T>(&self, column: &'a [T], at: u32, offsets: &Range<u64>) -> &'a [T] {
        if at == ABSENT {
            return &[];
        }
        let column = &column[at as usize..];
        &column[(offsets.start - self.start) as usize..(offsets.end - self.start) as usize]
    }
}

/// A distinct tag. In the column, the first is 1, and 0 means no tag.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Tag {
    pub text_start: u32,
    pub text_end: u32,
    pub count: u32,
}

/// What a query looks for: the first part of a queue that has reached this point.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Seek {
    Offset(u64),
    TimeMs(u64),
}

impl Seek {
    pub(super) fn is_reached(self, end: u64, last_time_ms: u64) -> bool {
        match self {
            Seek::Offset(offset) => end > offset,
            Seek::TimeMs(time_ms) => last_time_ms >= time_ms,
        }
    }
}

/// Which sections of a part a query reads. From a file, the others are not loaded and look empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Rows,
    Counts,
    Columns,
}

#[derive(Debug, Default)]
pub(crate) struct Part<'a> {
    pub offsets: Range<u64>,
    pub rows: &'a [Row],
    pub(super) stretches: &'a [Stretch],
    pub(super) key_column: &'a [u64],
    pub(super) tag_column: &'a [u32],
    pub(super) tags: &'a [Tag],
    pub(super) text: &'a [u8],
}

impl Part<'_> {
    /// Whether its rows and stretches follow each other from its first offset on, and point within
    /// its columns and `frames`. Tags may be many, so each is looked at only when it is used.
    pub(super) fn is_coherent(&self, frames: Range<u64>) -> bool {
        let (mut offset, mut position, mut time_ms) = (self.offsets.start, frames.start, 0);
        let row_follows = |row: &Row| {
            let follows = row.offset == offset
                && row.position > frames.start
                && row.position >= position
                && row.time_ms >= time_ms;
            offset = offset.saturating_add(row.count.into());
            (position, time_ms) = (row.position.saturating_add(row.body_bytes.into()), row.time_ms);
            follows && row.count > 0 && offset < u64::MAX && position <= frames.end
        };
        let mut end = self.offsets.start;
        let stretch_follows = |it: &Stretch| {
            let fits = |at: u32, values: usize| {
                at == ABSENT || it.end - it.start <= (values as u64).saturating_sub(at.into())
            };
            std::mem::replace(&mut end, it.end) == it.start
                && it.start < it.end
                && fits(it.tags_at, self.tag_column.len())
                && fits(it.keys_at, self.key_column.len())
        };
        self.rows.iter().all(row_follows) && self.stretches.iter().all(stretch_follows)
    }

    /// The rows from the one that holds `offset` on.
    pub fn rows_from(&self, offset: u64) -> &[Row] {
        &self.rows[self.rows.partition_point(|row| row.end() <= offset)..]
    }

    fn name(&self, tag: &Tag) -> &str {
        let bytes = self.text.get(tag.text_start as usize..tag.text_end as usize);
        bytes.and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default()
    }

    /// How many messages of the whole part match.
    pub fn count(&self, filter: TagFilter<'_>) -> u64 {
        let (mut matching, mut untagged) = (0, self.offsets.end - self.offsets.start);
        for tag in self.tags {
            let count = untagged.min(tag.count.into());
            untagged -= count;
            matching += if filter(self.name(tag)) { count } else { 0 };
        }
        matching + if untagged > 0 && filter("") { untagged } else { 0 }
    }

    /// Whether each tag matches, by its value in the column. A short scan asks about few tags.
    fn verdicts(&self, offsets: &Range<u64>, filter: TagFilter<'_>) -> Vec<bool> {
        let mut verdicts =
            vec![offsets.end - offsets.start > self.tags.len() as u64; self.tags.len() + 1];
        if !verdicts[0] {
            for (stretch, offsets) in self.stretches_in(offsets) {
                for &tag in stretch.values(self.tag_column, stretch.tags_at, &offsets) {
                    verdicts[self.tags.len().min(tag as usize)] = true;
                }
            }
        }
        verdicts[0] = filter("");
        for (verdict, tag) in verdicts[1..].iter_mut().zip(self.tags) {
            *verdict = *verdict && filter(self.name(tag));
        }
        verdicts
    }

    fn stretches_in(&self, offsets: &Range<u64>) -> impl Iterator<Item = (&Stretch, Range<u64>)> {
        let Range { start, end } = *offsets;
        self.stretches[self.stretches.partition_point(|stretch| stretch.end <= start)..]
            .iter()
            .take_while(move |stretch| stretch.start < end)
            .map(move |stretch| (stretch, start.max(stretch.start)..end.min(stretch.end)))
    }

    /// Visits the matching messages among `offsets`, which lie within this part.
    pub fn scan(
        &self,
        offsets: Range<u64>,
        filter: Option<TagFilter<'_>>,
        visit: &mut dyn FnMut(Span<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let verdicts = filter.map(|filter| self.verdicts(&offsets, filter));
        if verdicts.as_ref().is_some_and(|verdicts| !verdicts.contains(&true)) {
            return ControlFlow::Continue(());
        }
        let verdicts = verdicts.filter(|verdicts| verdicts.contains(&false));
        for (stretch, offsets) in self.stretches_in(&offsets) {
            let mut emit = |offsets: Range<u64>| {
                let order_keys = stretch.values(self.key_column, stretch.keys_at, &offsets);
                visit(Span { offsets, order_keys })
            };
            let tags = stretch.values(self.tag_column, stretch.tags_at, &offsets);
            match &verdicts {
                Some(verdicts) if !tags.is_empty() => {
                    let matches = |tag: &u32| verdicts.get(*tag as usize) == Some(&true);
                    let mut end = 0;
                    while let Some(skipped) = tags[end..].iter().position(matches) {
                        let start = end + skipped;
                        end = start + tags[start..].iter().take_while(|tag| matches(tag)).count();
                        emit(offsets.start + start as u64..offsets.start + end as u64)?;
                    }
                }
                Some(verdicts) if !verdicts[0] => {}
                _ => emit(offsets)?,
            }
        }
        ControlFlow::Continue(())
    }
}
