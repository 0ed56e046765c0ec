//! Sequences low marks, and refuses the sends for which there is no room.

use std::{collections::BTreeMap, ops::Range};

use apogee_storage::{Payload, QueueId, Room, Run, Timestamp, TopicId};

use super::Sequencer;
use crate::engine::{
    Error, Ledger, Offsets, QueueKind, Result,
    ledger::{Subscription, Topic},
    record::{Change, QueueBounds, Record, Tally, Weight},
    retention::{self, Mark, Marks},
};

/// Finding who holds the space takes a look at every topic, so refusals share an answer this long.
const HOLDER_MS: u64 = 1000;
/// A refusal stands this long for the sends that were already behind it. Smaller ones would fit, and
/// be stored out of order.
const STANDING_MS: u64 = 1000;

/// What the sequencer knows of the disk.
#[derive(Debug, Default)]
pub(super) struct Shortage {
    /// Set while the disk has no room for a send.
    room: Option<Room>,
    holder: Option<(Timestamp, String)>,
    /// The last send that the disk had no room for.
    refused: Option<(Timestamp, Room)>,
    /// The size of the last that a topic's quota had no room for.
    over_quota: BTreeMap<TopicId, (Timestamp, u64)>,
}

impl Sequencer {
    /// Says whether the next send must be refused, unless it repeats one that is stored.
    pub fn set_disk_full(&mut self, room: Option<Room>) {
        self.shortage.room = room;
    }

    pub(super) fn check_room(&mut self, topic: TopicId, runs: &[Run]) -> Result<()> {
        let (now, Shortage { room, refused, .. }) = (self.time, &mut self.shortage);
        let stands = |time: Timestamp| now.0 < time.0 + STANDING_MS;
        *refused = room.map(|room| (now, room)).or(refused.filter(|&(time, _)| stands(time)));
        if let Some((_, room)) = *refused {
            return Err(self.disk_full(room));
        }
        let topic = self.ahead.topic(topic).expect("the caller found it");
        let quota_bytes = self.settings.retention.for_topic(&topic.spec).quota_bytes;
        let (stored_bytes, send_bytes) = (
            topic.weights.stored_bytes(),
            runs.iter().map(|run| run.bytes.len() as u64).sum::<u64>(),
        );
        let over_quota = &mut self.shortage.over_quota;
        let earlier = over_quota.get(&topic.id()).filter(|(time, _)| stands(*time));
        let send_bytes = match earlier.map_or(0, |&(_, bytes)| bytes) {
            earlier if stored_bytes + earlier.max(send_bytes) <= quota_bytes => return Ok(()),
            earlier if earlier > send_bytes => earlier,
            _ if send_bytes > quota_bytes => send_bytes,
            _ => {
                over_quota.retain(|_, (time, _)| stands(*time));
                over_quota.insert(topic.id(), (now, send_bytes));
                send_bytes
            }
        };
        let remedy = match send_bytes > quota_bytes {
            true => "send less at once".into(),
            false => remedy(&self.ahead, topic),
        };
        let topic = topic.spec.name.clone();
        Err(Error::OverQuota { topic, stored_bytes, send_bytes, quota_bytes, remedy })
    }

    pub fn disk_full(&mut self, room: Room) -> Error {
        self.shortage.holder.take_if(|(found, _)| found.0 + HOLDER_MS < self.time.0);
        let (_, holder) = self.shortage.holder.get_or_insert_with(|| {
            let largest = self.ahead.topics().max_by_key(|topic| topic.weights.stored_bytes());
            let holder = largest.filter(|topic| topic.weights.stored_bytes() > 0).map(|topic| {
                let bytes = bytesize::ByteSize(topic.weights.stored_bytes());
                let (name, remedy) = (&topic.spec.name, remedy(&self.ahead, topic));
                format!("topic {name:?} holds the most, {bytes}; {remedy}, or free some space")
            });
            (self.time, holder.unwrap_or("no topic holds a message; free some space".into()))
        });
        let Room { free_bytes, reserve_bytes, stored_bytes } = room;
        Error::DiskFull { free_bytes, reserve_bytes, stored_bytes, holder: holder.clone() }
    }

    /// Moves low marks, unless a purge, a seek, a new group or new settings have overtaken them.
    pub fn trim(&mut self, marks: Marks) {
        let Some(topic) = self.ahead.topic(marks.topic) else { return };
        let holds = |Mark { queue, passed, forced, .. }: &Mark| {
            let finished = || retention::finished(&self.ahead, topic, *queue);
            topic.bounds(*queue).low == passed.start
                && (passed.is_empty() || passed.end <= *forced || passed.end <= finished())
        };
        if self.settings.retention.for_topic(&topic.spec) != marks.retention
            || !marks.queues.iter().all(holds)
        {
            return;
        }
        let mut changes = tallies(&self.ahead, topic, &marks.queues);
        changes.extend(marks.queues.iter().map(|mark| {
            let old = topic.weights.of(mark.queue).unwrap_or_default();
            let found_bytes = if old.unweighed_end > 0 { mark.found_bytes } else { 0 };
            let bytes = (old.bytes + found_bytes).saturating_sub(mark.freed_bytes);
            Change::Bounds(QueueBounds {
                topic: topic.spec.id,
                queue: mark.queue.0,
                low: mark.passed.end,
                end: topic.bounds(mark.queue).end,
                weight: Some(Weight { bytes, oldest_ms: mark.oldest_ms, unweighed_end: 0 }),
            })
        }));
        self.control(changes);
    }

    /// Logs an entry that changes nothing, as ending a segment and a checkpoint each take one.
    pub fn nudge(&mut self) -> Result<()> {
        self.push(Payload::Control(Default::default()), Record::default());
        Ok(())
    }
}

/// Counts what `marks` pass unread: for each subscription, and for the topic.
fn tallies(ledger: &Ledger, topic: &Topic, marks: &[Mark]) -> Vec<Change> {
    let plain =
        || marks.iter().filter(|mark| matches!(QueueKind::of(mark.queue), QueueKind::Plain(_)));
    let count =
        |ranges: Vec<Range<u64>>| ranges.iter().map(|range| range.end - range.start).sum::<u64>();
    let by_anyone = plain().filter(|mark| mark.forced > 0).map(|mark| {
        let mut unread = Offsets::default();
        let mut groups = retention::groups_of(ledger, topic).peekable();
        if groups.peek().is_none() {
            let from = retention::finished(ledger, topic, mark.queue).max(mark.passed.start);
            unread.extend(topic.cleared.gaps(&(from.min(mark.passed.end)..mark.passed.end)));
        }
        unread.extend(groups.flat_map(|group| unpassed(group, mark.queue, &mark.passed)));
        unread.count()
    });
    let by_each = ledger.subscriptions_to(topic).map(|own| {
        (own.id.0, plain().map(|mark| count(unpassed(own, mark.queue, &mark.passed))).sum())
    });
    let counts = by_each.chain([(0, by_anyone.sum())]).filter(|&(_, dropped)| dropped > 0);
    let tally = |(subscription, dropped)| Tally {
        topic: topic.spec.id,
        subscription,
        dropped,
        ..Tally::default()
    };
    counts.map(tally).map(Change::Tally).collect()
}

/// Those of `offsets` that may be unfinished. After a key that is behind, that is all of them.
fn unpassed(subscription: &Subscription, queue: QueueId, offsets: &Range<u64>) -> Vec<Range<u64>> {
    let Some(progress) = subscription.queues().get(&queue) else { return vec![offsets.clone()] };
    let behind = progress.behind.values().copied().fold(offsets.end, u64::min).max(offsets.start);
    let mut unpassed = progress.passed.gaps(offsets.start..behind);
    unpassed.extend(Some(behind..offsets.end).filter(|rest| !rest.is_empty()));
    unpassed
}

/// Who keeps a topic's messages from being deleted, and what to do about it.
fn remedy(ledger: &Ledger, topic: &Topic) -> String {
    let name = &topic.spec.name;
    if topic.weights.held_bytes() * 2 > topic.weights.stored_bytes() {
        return "most of that waits for timers or transactions: let them end".into();
    }
    let backlog = |group: &Subscription| -> u64 {
        let queues = topic.queues_for(group.id);
        queues
            .map(|(queue, bounds)| bounds.end.saturating_sub(group.floor(queue).max(bounds.low)))
            .sum()
    };
    match retention::groups_of(ledger, topic)
        .map(|group| (backlog(group), group))
        .max_by_key(|it| it.0)
    {
        None if ledger.subscriptions_to(topic).next().is_none() => format!(
            "no group reads it, so it keeps everything: read it, or run `apogee topic purge {name}`"
        ),
        None | Some((0, _)) => "all of that is finished and being deleted: wait a moment".into(),
        Some((messages, group)) => {
            let group = &ledger.group_of(group).name;
            format!(
                "group {group:?} holds it back, as its oldest unfinished message is {messages} \
                 from the end: let it catch up (see `apogee group info {group}`), or seek or delete it"
            )
        }
    }
}
