//! Judges a finished history by what the documentation promises. It knows nothing of the faults.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{
    BURYING, Draft, Event, Id, Kind, Outcome, PROTOCOLS, Place, Protocol, Reader, Tick,
};
use crate::wire::Verdict;

/// The settings of the topic, as far as they change what is promised.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// If not, messages may go once every group has finished them.
    pub keeps_all: bool,
    /// Whether a Remoting send that is repeated is stored once, as the others always are.
    pub has_dedup_window: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    /// A message that was confirmed or read, or a dead letter, is gone.
    Lost,
    /// A group never got a message.
    Skipped,
    Doubled,
    TwoAtOneOffset,
    /// A message lies elsewhere than its producer was told.
    Misplaced,
    /// A producer's messages lie in another order than they were sent in.
    StoredOutOfOrder,
    /// A group got a message before it had finished the one before it of the same key.
    DeliveredOutOfOrder,
    Early,
    /// A half message was read though nobody had committed it, or though it was rolled back.
    Uncommitted,
    /// Two answers differ on how a transaction ended, or one names a verdict that nobody gave.
    Contradicted,
    FailedYetRead,
    /// Nobody sent this id or this body, or made this dead letter.
    Invented,
    AckUndone,
}

use Anomaly::*;

/// All that a history says of one message.
#[derive(Debug)]
struct Story {
    draft: Draft,
    /// The attempts that did not fail.
    attempts: usize,
    is_confirmed: bool,
    asked: BTreeSet<Verdict>,
    stands: Option<Verdict>,
    copies: BTreeSet<Place>,
}

#[derive(Debug)]
struct Checker<'a> {
    events: &'a [Event],
    terms: Terms,
    /// Confirmations of what began before this tick are not binding.
    binding_from: Tick,
    stories: BTreeMap<Id, Story>,
    log: BTreeMap<Place, Id>,
    found: Vec<(Anomaly, String)>,
}

/// Every anomaly, with where to look for it.
pub fn check(events: &[Event], terms: Terms) -> Vec<(Anomaly, String)> {
    let binding_from =
        events.iter().rposition(|event| matches!(event, Event::Amnesty)).unwrap_or(0);
    let (stories, log, found) = Default::default();
    let mut checker = Checker { events, terms, binding_from, stories, log, found };
    events.iter().for_each(|event| checker.follow(event));
    checker.count_copies();
    checker.check_offsets();
    checker.check_audits();
    for group in PROTOCOLS {
        checker.check_deliveries(group);
        checker.check_letters(group);
    }
    checker.found
}

impl Checker<'_> {
    /// Builds the stories and the log, and finds what is wrong at the time of one event.
    fn follow(&mut self, event: &Event) {
        let mut flag = |anomaly| self.found.push((anomaly, format!("{event:?}")));
        let id = match *event {
            Event::Sending(draft) => {
                let (asked, copies) = Default::default();
                let new =
                    Story { draft, attempts: 0, is_confirmed: false, asked, stands: None, copies };
                self.stories.entry(draft.id).or_insert(new).attempts += 1;
                return;
            }
            Event::Sent { id, .. }
            | Event::Deciding { id, .. }
            | Event::Decided { id, .. }
            | Event::Open { id }
            | Event::Read { id, .. } => id,
            _ => return,
        };
        let Some(story) = self.stories.get_mut(&id) else { return flag(Invented) };
        match *event {
            Event::Sent { outcome: Outcome::Failed, .. } => story.attempts -= 1,
            Event::Sent { outcome: Outcome::Ok(_), began, .. } => {
                story.is_confirmed |= began >= self.binding_from;
            }
            Event::Deciding { verdict, .. } => _ = story.asked.insert(verdict),
            Event::Decided { stands, began, .. } if began >= self.binding_from => {
                let earlier = *story.stands.get_or_insert(stands);
                if earlier != stands || !story.asked.contains(&stands) {
                    flag(Contradicted);
                }
            }
            Event::Open { .. } if story.stands.is_some() => flag(Contradicted),
            Event::Read { place, crc, at_ms, .. } => {
                if *self.log.entry(place).or_insert(id) != id {
                    flag(TwoAtOneOffset);
                }
                story.copies.insert(place);
                if crc != crc32fast::hash(story.draft.body().as_bytes()) {
                    flag(Invented);
                }
                match story.draft.kind {
                    Kind::Timer { due_ms } if at_ms < due_ms => flag(Early),
                    Kind::Half if !story.asked.contains(&Verdict::Commit) => flag(Uncommitted),
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn count_copies(&mut self) {
        for story in self.stories.values() {
            let may_repeat =
                story.draft.protocol == Protocol::Remoting && !self.terms.has_dedup_window;
            let is_owed = story.stands == Some(Verdict::Commit)
                || story.is_confirmed && !story.asked.contains(&Verdict::Rollback);
            let anomaly = match story.copies.len() {
                0 if is_owed => Lost,
                0 => continue,
                _ if story.attempts == 0 => FailedYetRead,
                _ if story.stands == Some(Verdict::Rollback) => Uncommitted,
                copies if copies > if may_repeat { story.attempts } else { 1 } => Doubled,
                _ => continue,
            };
            self.found.push((anomaly, format!("{story:?}")));
        }
    }

    /// A producer records its answers in the order of its sends.
    fn check_offsets(&mut self) {
        let mut latest = BTreeMap::new();
        for event in self.events {
            let &Event::Sent { id, protocol, began, outcome: Outcome::Ok(Some(offset)) } = event
            else {
                continue;
            };
            let copies = &self.stories[&id].copies;
            let anomaly = match copies.iter().find(|place| place.offset == offset) {
                _ if began < self.binding_from || copies.is_empty() => continue,
                None => Misplaced,
                Some(place) => match latest.insert((protocol, place.queue), offset) {
                    Some(earlier) if earlier > offset => StoredOutOfOrder,
                    _ => continue,
                },
            };
            self.found.push((anomaly, format!("{event:?}, read at {copies:?}")));
        }
    }

    fn read_by(&self, wanted: Reader) -> BTreeSet<Place> {
        let place = |event: &Event| match *event {
            Event::Read { reader, place, .. } if reader == wanted => Some(place),
            _ => None,
        };
        self.events.iter().filter_map(place).collect()
    }

    /// Each node must hold every offset that anyone has read, without a gap.
    fn check_audits(&mut self) {
        for event in self.events {
            let Event::Audited { node, queue, ref offsets } = *event else { continue };
            let at = |offset| Place { queue, offset };
            let last_read = self.log.range(at(0)..at(u64::MAX)).next_back();
            let end = last_read.map_or(0, |(place, _)| place.offset + 1).max(offsets.end);
            let audited = self.read_by(Reader::Audit(node));
            for offset in 0..end {
                let may_be_gone = offset < offsets.start && !self.terms.keeps_all;
                let is_known = self.log.contains_key(&at(offset));
                if !(audited.contains(&at(offset)) || may_be_gone && is_known) {
                    self.found.push((Lost, format!("offset {offset} is not in {event:?}")));
                }
            }
        }
    }

    /// For each message with an order key, the one before it of that key.
    fn predecessors(&self) -> BTreeMap<Place, Place> {
        let mut latest = BTreeMap::new();
        let predecessor = |(&place, id): (&Place, &Id)| {
            Some((place, latest.insert(self.stories[id].draft.order_key()?, place)?))
        };
        self.log.iter().filter_map(predecessor).collect()
    }

    fn check_deliveries(&mut self, own: Protocol) {
        let (predecessors, mut amnesty) = (self.predecessors(), 0);
        let (mut finished, mut acked_at) = (BTreeSet::new(), BTreeMap::new());
        for (tick, event) in self.events.iter().enumerate() {
            match *event {
                Event::Amnesty => (amnesty, acked_at) = (tick, BTreeMap::new()),
                Event::Acking { group, place } if group == own => _ = finished.insert(place),
                Event::Acked { group, began, place } if group == own && began >= amnesty => {
                    acked_at.entry(place).or_insert(tick);
                }
                Event::Read { reader, began, place, .. } if reader == Reader::Group(own) => {
                    if let Some(acked) = acked_at.get(&place).filter(|&&acked| acked < began) {
                        self.found.push((AckUndone, format!("{event:?}, acked at tick {acked}")));
                    }
                    if let Some(last) = predecessors.get(&place).filter(|it| !finished.contains(it))
                    {
                        self.found
                            .push((DeliveredOutOfOrder, format!("{event:?} before {last:?}")));
                    }
                }
                _ => {}
            }
        }
        let delivered = self.read_by(Reader::Group(own));
        for (place, id) in self.log.iter().filter(|(place, _)| !delivered.contains(place)) {
            self.found.push((Skipped, format!("group {own:?} never got {id} at {place:?}")));
        }
    }

    fn check_letters(&mut self, own: Protocol) {
        let is_buried = |id| BURYING.contains(&own) && self.stories[id].draft.kind == Kind::Poison;
        let buried = self.log.iter().filter(|(_, id)| is_buried(id));
        let mut letters: BTreeMap<_, _> = buried.map(|(&place, _)| (place, 0)).collect();
        for event in self.events {
            match event {
                Event::Letter { group, place } if *group == own => match letters.get_mut(place) {
                    Some(count) => *count += 1,
                    None => self.found.push((Invented, format!("{event:?}"))),
                },
                _ => {}
            }
        }
        for (place, count) in letters.into_iter().filter(|&(_, count)| count != 1) {
            let anomaly = if count == 0 { Lost } else { Doubled };
            self.found.push((anomaly, format!("group {own:?} has {count} letters of {place:?}")));
        }
    }
}
