//! Answers a dispatcher's scans from the store.

use std::ops::{ControlFlow, Range};

use apogee_storage::{Posting, Store, TopicId};

use crate::{
    engine::{
        Offsets, Result,
        dispatcher::Scan,
        filter::{Filter, Test},
        priority,
    },
    node::reads,
};

/// Messages of one level that lie this close are put to the filter in one go.
const NEAR_OFFSETS: u64 = 64;
/// How often one scan of a level turns to the filter. Lower levels wait while it does.
const FILTERINGS_MAX: usize = 256;

pub fn run(store: &Store, topic: TopicId, filter: &Filter, scan: &mut Scan) -> Result<()> {
    let until = match scan.level() {
        Some((level, wanted)) => find_level(store, topic, filter, scan, level, wanted)?,
        None => {
            let (queue, offsets) = (scan.queue, scan.offsets.clone());
            reads::select(store, topic, queue, offsets, filter, |at, keys| scan.found(at, keys))?
        }
    };
    scan.offsets.end = scan.offsets.end.min(until);
    Ok(())
}

/// Returns how far it got.
fn find_level(
    store: &Store,
    topic: TopicId,
    filter: &Filter,
    scan: &mut Scan,
    level: usize,
    wanted: usize,
) -> Result<u64> {
    let (queue, Range { start, end }) = (scan.queue, scan.offsets.clone());
    let key = priority::posting_key(queue, level);
    let mut postings = store.postings(topic, Posting { key, queue, offset: start }, key, wanted)?;
    let until = postings.get(wanted - 1).map_or(end, |last| last.offset + 1);
    postings.retain(|posting| posting.offset < end);

    if *filter.test() == Test::Nothing {
        postings.iter().for_each(|at| _ = scan.found(at.offset..at.offset + 1, &[]));
        return Ok(until);
    }
    let mut filed = Offsets::default();
    filed.extend(postings.iter().map(|at| at.offset..at.offset + 1));
    let mut clusters = postings
        .chunk_by(|one, next| next.offset - one.offset <= NEAR_OFFSETS)
        .map(|near| near[0].offset..near[near.len() - 1].offset + 1);
    for offsets in clusters.by_ref().take(FILTERINGS_MAX) {
        let reached = reads::select(store, topic, queue, offsets.clone(), filter, |passing, _| {
            filed.within(passing).for_each(|offsets| _ = scan.found(offsets, &[]));
            ControlFlow::Continue(())
        })?;
        if reached < offsets.end {
            return Ok(reached);
        }
    }
    Ok(clusters.next().map_or(until, |next| next.start))
}
