//! A dispatcher against a plain model, under seeded sends, answers, departures and restarts.

mod promises;

use std::collections::{HashMap, HashSet};

use apogee_proto::{
    batch,
    v1::{self, Outcome},
};
use apogee_storage::{Payload, Replay, StoredRun, TopicId};
use prost::Message as _;

use super::*;
use crate::engine::{
    OrderKey, Sequencer, Settings,
    excerpt::{excerpt, singles},
    index, intake,
    ledger::SubscriptionName,
    priority,
};

const NAME: SubscriptionName<'static> =
    SubscriptionName { group: "billing", topic: "orders", member: "" };
const QUEUES: u32 = 2;

/// Queue and offset.
type Place = (u32, u64);
/// Queue and order key.
type Line = (u32, OrderKey);

#[derive(Clone, Copy, Debug)]
struct Held {
    place: Place,
    line: Option<Line>,
    lease: u64,
    member: MemberId,
}

struct World {
    random: fastrand::Rng,
    now: Now,
    order: Order,
    sequencer: Sequencer,
    topic: TopicId,
    generation: Generation,
    dispatcher: Dispatcher,
    stored: HashMap<u32, Vec<StoredRun>>,
    members: Vec<MemberId>,
    /// The messages that pass the filter and are not finished.
    unfinished: BTreeMap<Place, Option<Line>>,
    /// Finished since the last proposal, so a restart brings them back.
    unlogged: Vec<(Place, Option<Line>)>,
    failures: HashMap<Place, u32>,
    held: Vec<Held>,
    dead: HashSet<Place>,
    most_behind: usize,
    /// The level of each message that has one above 0.
    levels: HashMap<Place, usize>,
    /// How many deliveries left an older message of their queue waiting, for their priority.
    overtakes: usize,
    /// On how many broken streams each message was out since the last restart.
    breaks: HashMap<Place, u32>,
    convictions: usize,
    /// What was out at the last restart.
    interrupted: Vec<Held>,
}

impl World {
    fn new(seed: u64, order: Order) -> Self {
        let now = Now { time: Timestamp(1_800_000_000_000), instant: Instant::now() };
        let mut sequencer = Sequencer::new(Arc::default(), Ledger::default(), None, now.time);
        let topic = v1::TopicSettings { queues: Some(QUEUES), ..Default::default() };
        let topic = sequencer.create_topic(NAME.topic, topic).unwrap();
        let group = v1::GroupSettings {
            order: order.into(),
            max_attempts: Some(3),
            backoff_ms: vec![40],
            ..Default::default()
        };
        sequencer.create_group(NAME.group, group).unwrap();
        let generation = sequencer.subscribe(NAME, order, None, Vec::new()).unwrap();
        let dispatcher = Dispatcher::new(
            sequencer.ledger(),
            sequencer.ledger().generation(generation).unwrap(),
            now,
        );
        Self {
            random: fastrand::Rng::with_seed(seed),
            now,
            order,
            sequencer,
            topic,
            generation,
            dispatcher,
            stored: HashMap::new(),
            members: Vec::new(),
            unfinished: BTreeMap::new(),
            unlogged: Vec::new(),
            failures: HashMap::new(),
            held: Vec::new(),
            dead: HashSet::new(),
            most_behind: 0,
            levels: HashMap::new(),
            overtakes: 0,
            breaks: HashMap::new(),
            convictions: 0,
            interrupted: Vec::new(),
        }
    }

    fn line(&self, queue: u32, encoded: &[u8]) -> Option<Line> {
        match self.order {
            Order::Queue => Some((queue, OrderKey::MIN)),
            Order::None => None,
            _ => index::order_key(&index::view(encoded)).map(|key| (queue, key)),
        }
    }

    /// Sends messages with these order keys. The filter leaves out those tagged "skip". Half of
    /// those without a key get a priority.
    fn send(&mut self, keys: impl IntoIterator<Item = String>) {
        let mut bytes = Vec::new();
        for order_key in keys {
            let tag = if self.random.u8(..8) == 0 { "skip" } else { "" }.into();
            let priority =
                (order_key.is_empty() && self.random.bool()).then(|| self.random.u32(..12));
            batch::push(
                &mut bytes,
                &v1::Message {
                    body: vec![7; self.random.usize(1..200)].into(),
                    order_key,
                    tag,
                    priority,
                    ..Default::default()
                },
            );
        }
        let settings = &Settings::default();
        let terms = intake::Terms {
            settings,
            now: self.now.time,
            order_queues: QUEUES,
            queue: None,
            independent: false,
            transactional: false,
        };
        let intake = intake::check(bytes.into(), terms).unwrap();
        self.sequencer.send(self.topic, intake.runs, intake.any_queue, None, None).unwrap();
        let entry = self.sequencer.take_entries().pop().unwrap();
        let Payload::Runs { runs, .. } = entry.payload else { panic!("a send is runs") };
        for run in runs {
            for (offset, encoded) in run.offsets().zip(index::encodings(&run.bytes)) {
                let level = priority::level(&index::view(encoded));
                self.levels.extend((level > 0).then_some(((run.queue.0, offset), level)));
                if index::view(encoded).tag != "skip" {
                    self.unfinished.insert((run.queue.0, offset), self.line(run.queue.0, encoded));
                }
            }
            self.stored.entry(run.queue.0).or_default().push(StoredRun { run, time: entry.time });
        }
        self.dispatcher.refresh(self.sequencer.ledger(), self.now);
    }

    fn join(&mut self) {
        let terms = Terms {
            packing: Packing::Paced,
            identity: Arc::default(),
            lease: Duration::from_secs(1),
            prefetch: self.random.u64(4..40),
            prefetch_bytes: self.random.u64(500..5000),
            limit: u64::MAX,
            detached: false,
        };
        self.members.push(self.dispatcher.join(terms).unwrap());
    }

    fn leave(&mut self, member: MemberId) {
        self.dispatcher.leave(member, self.now);
        self.members.retain(|&other| other != member);
        self.held.retain(|held| held.member != member);
    }

    /// Its stream breaks. That counts an attempt only for a suspect that it held alone.
    fn lose(&mut self, member: MemberId) {
        let held: Vec<_> = self.held.extract_if(.., |held| held.member == member).collect();
        for Held { place, .. } in &held {
            let breaks = self.breaks.entry(*place).or_default();
            if held.len() == 1 && *breaks >= 3 {
                *self.failures.entry(*place).or_default() += 1;
                self.convictions += 1;
            }
            *breaks += 1;
        }
        self.dispatcher.lose(member, self.now);
        self.members.retain(|&other| other != member);
        self.propose(Vec::new());
    }

    /// One consumer after another crashes on what it is given.
    fn crash_loop(&mut self) {
        self.members.clone().into_iter().for_each(|member| self.leave(member));
        for _ in 0..5 {
            self.join();
            self.take(self.members[0]);
            self.lose(self.members[0]);
        }
    }

    fn scan(&mut self) {
        self.dispatcher.poll_scans(self.now).into_iter().for_each(|scan| self.run(scan));
    }

    fn run(&mut self, mut scan: Scan) {
        let (offsets, runs) = (scan.offsets.clone(), self.stored[&scan.queue.0].iter());
        let messages =
            runs.flat_map(|stored| stored.run.offsets().zip(index::encodings(&stored.run.bytes)));
        let mut messages: Vec<_> = messages
            .filter(|(offset, _)| offsets.contains(offset))
            .map(|(offset, encoded)| (offset, index::view(encoded)))
            .collect();
        if let Some((level, wanted)) = scan.level() {
            messages.retain(|(_, message)| priority::level(message) == level);
            scan.offsets.end = messages.get(wanted).map_or(offsets.end, |&(offset, _)| offset);
            messages.truncate(wanted);
        }
        let mut passing = messages.iter().filter(|(_, message)| message.tag != "skip");
        let _ = passing.try_for_each(|(offset, message)| {
            scan.found(*offset..offset + 1, &[index::order_key(message).map_or(0, OrderKey::get)])
        });
        self.dispatcher.scanned(scan, self.now);
    }

    fn bury(&mut self) {
        let Some(mut burial) = self.dispatcher.poll_burial(self.now) else { return };
        let queue = burial.queue.0;
        let letters = burial.letters(&self.stored[&queue], NAME);
        for offset in burial.wanted().into_iter().flatten() {
            assert!(
                self.unfinished.remove(&(queue, offset)).is_some()
                    && self.dead.insert((queue, offset))
            );
        }
        assert!(self.dispatcher.buried(burial, self.now));
        self.propose(letters);
    }

    fn take(&mut self, member: MemberId) {
        while self.dispatcher.poll_call().is_some() {}
        // A member that was called earlier need not see what came since.
        let up_to_date = !self.dispatcher.members.is_called(member)
            || self.dispatcher.called_floor >= self.dispatcher.lanes.floor();
        let Some(Offer { grants, mut room, freshness }) = self.dispatcher.take(member, self.now)
        else {
            return;
        };
        let mut all_loaded = true;
        for grant in grants {
            let loaded =
                excerpt(&self.stored[&grant.queue.0], &grant.portions, &mut room, freshness);
            // A delivery has one level, so its first message speaks for it.
            let mut unchecked = up_to_date && all_loaded && self.order != Order::Queue;
            all_loaded &= loaded.until == grant.portions.last().unwrap().offsets.end;
            let Some(delivery) = self.dispatcher.loaded(grant.lease, loaded, self.now) else {
                continue;
            };
            for message in singles(&delivery.runs) {
                let (place, lease) = ((message.run.queue, message.offset), delivery.lease);
                let line =
                    *self.unfinished.get(&place).expect("only unfinished messages are delivered");
                assert!(self.held.iter().all(|held| held.place != place), "{place:?} is out twice");
                assert_eq!(message.run.attempt, self.failures.get(&place).unwrap_or(&0) + 1);
                if line.is_some() {
                    let out: Vec<_> = self.held.iter().filter(|held| held.line == line).collect();
                    assert!(
                        out.iter().all(|held| held.lease == lease),
                        "a key is in two deliveries"
                    );
                    let mut waiting = self.unfinished.iter().filter(|&(_, &other)| other == line);
                    assert_eq!(
                        waiting.nth(out.len()).map(|(&next, _)| next),
                        Some(place),
                        "a key is out of order"
                    );
                }
                if std::mem::take(&mut unchecked) {
                    self.check_priority(place);
                }
                self.held.push(Held { place, line, lease, member });
            }
        }
    }

    /// Checks that nothing of a higher level waits. A message that has failed may be resting.
    fn check_priority(&mut self, place: Place) {
        let level = |place| self.levels.get(place).copied().unwrap_or(0);
        let waits = |other: &&Place| {
            !self.failures.contains_key(other) && self.held.iter().all(|held| held.place != **other)
        };
        let mut higher = self.unfinished.keys().filter(|&other| level(other) > level(&place));
        assert_eq!(higher.find(waits), None, "it should have come before {place:?}");
        let mut older = self.unfinished.range((place.0, 0)..place).map(|(other, _)| other);
        self.overtakes += usize::from(level(&place) > 0 && older.find(waits).is_some());
    }

    /// Acks a delivery from before the last restart, whatever its place in its key's order.
    fn ack_interrupted(&mut self) {
        let nth = self.random.usize(..self.interrupted.len());
        let Held { place: place @ (queue, offset), line, lease, .. } = self.interrupted.remove(nth);
        if !self.unfinished.contains_key(&place) || self.held.iter().any(|it| it.place == place) {
            return;
        }
        let ack = [v1::Answer { lease, queue, offset, count: 1, ..Default::default() }];
        self.dispatcher.identifying_scans(&ack).into_iter().for_each(|scan| self.run(scan));
        while let Some(scan) = self.dispatcher.restoring_scan(QueueId(queue), self.now) {
            self.run(scan);
        }
        if self.dispatcher.answer(&ack, self.now).is_empty() {
            let mut earlier = self.unfinished.range(..place);
            assert!(line.is_none() || earlier.all(|(_, &other)| other != line), "out of order");
            self.unlogged.push((place, self.unfinished.remove(&place).unwrap()));
        } else {
            assert!(line.is_some(), "an ack without a key always counts");
        }
    }

    /// Answers the oldest held message of the same key as the `nth`.
    fn answer(&mut self, nth: usize, outcome: Outcome) {
        let line = self.held[nth].line;
        let nth =
            self.held.iter().position(|held| line.is_some() && held.line == line).unwrap_or(nth);
        let Held { place: place @ (queue, offset), lease, .. } = self.held.remove(nth);
        let answer =
            v1::Answer { lease, queue, offset, count: 1, outcome: outcome.into(), delay_ms: None };
        assert_eq!(self.dispatcher.answer(&[answer], self.now), []);
        if outcome == Outcome::Ack {
            self.unlogged.push((place, self.unfinished.remove(&place).unwrap()));
            return;
        }
        self.held.retain(|held| line.is_none() || held.line != line);
        if outcome != Outcome::Release {
            *self.failures.entry(place).or_default() += 1;
            self.propose(Vec::new());
        }
    }

    fn pass_time(&mut self, duration: Duration) {
        self.now = Now { time: self.now.after(duration), instant: self.now.instant + duration };
        self.sequencer.set_time(self.now.time);
        for held in &self.held {
            self.dispatcher.renew(LeaseId(held.lease), Duration::from_secs(1), self.now).unwrap();
        }
        assert!(!self.dispatcher.handle_timeouts(self.now));
    }

    /// Nobody answers for a while, so the cursor runs ahead and keys fall behind.
    fn stall(&mut self) {
        for _ in 0..40 {
            self.members.clone().into_iter().for_each(|member| self.take(member));
            self.pass_time(Duration::from_millis(10));
            self.scan();
        }
    }

    fn expire_leases(&mut self) {
        self.now.instant += Duration::from_secs(2);
        assert!(!self.dispatcher.handle_timeouts(self.now));
        self.now = Now { time: self.now.after(GRACE_MAX), instant: self.now.instant + GRACE_MAX };
        assert_eq!(self.dispatcher.handle_timeouts(self.now), !self.held.is_empty());
        let mut lines = HashSet::new();
        for held in std::mem::take(&mut self.held) {
            if held.line.is_none_or(|line| lines.insert(line)) {
                *self.failures.entry(held.place).or_default() += 1;
            }
        }
        self.propose(Vec::new());
    }

    fn propose(&mut self, letters: Vec<apogee_storage::Run>) {
        self.sequencer
            .advance(self.generation, self.dispatcher.take_proposal(self.now), letters)
            .unwrap();
        self.unlogged.clear();
        let queues = self.sequencer.ledger().generation(self.generation).unwrap().queues();
        for (queue, lane) in self.dispatcher.lanes.iter() {
            assert_eq!(
                queues.get(&queue).cloned().unwrap_or_default(),
                lane.progress,
                "the ledger follows the lane"
            );
            assert!(self.order != Order::Queue || lane.progress.behind.is_empty(), "lag misses it");
            self.most_behind = self.most_behind.max(lane.progress.behind.len());
        }
    }

    fn restart(&mut self) {
        let mut restored = Ledger::default();
        restored.restore(&self.sequencer.ledger().snapshot().encode_to_vec()).unwrap();
        assert_eq!(&restored, self.sequencer.ledger());
        self.now.time.0 += 1;
        self.dispatcher =
            Dispatcher::new(&restored, restored.generation(self.generation).unwrap(), self.now);
        self.dispatcher.refresh(&restored, self.now);
        self.unfinished.extend(self.unlogged.drain(..));
        self.members.clear();
        self.breaks.clear();
        self.interrupted = std::mem::take(&mut self.held);
        (0..self.interrupted.len() / 2).for_each(|_| self.ack_interrupted());
    }

    fn step(&mut self) {
        let member = self.random.choice(&self.members).copied();
        let held = (!self.held.is_empty()).then(|| self.random.usize(..self.held.len()));
        match (self.random.u32(..1000), member, held) {
            (0..15, ..) => {
                // One hot key, a few warm ones, and messages without any.
                let keys: Vec<_> = (0..self.random.usize(1..120))
                    .map(|_| self.random.u8(..16).saturating_sub(4))
                    .collect();
                self.send(
                    keys.into_iter()
                        .map(|key| if key > 9 { String::new() } else { key.to_string() }),
                );
            }
            (15..30, ..) if self.members.len() < 4 => self.join(),
            (30..32, Some(member), _) => self.leave(member),
            (32, Some(member), _) => self.lose(member),
            (33, ..) => self.crash_loop(),
            (34..36, ..) => self.restart(),
            (36..39, ..) => self.expire_leases(),
            (39..42, Some(_), _) => self.stall(),
            (42..45, ..) if !self.interrupted.is_empty() => self.ack_interrupted(),
            (45..60, ..) => self.pass_time(Duration::from_millis(25)),
            (60..80, ..) => self.propose(Vec::new()),
            (80..110, ..) => self.bury(),
            (110..230, ..) => self.scan(),
            (230..420, Some(member), _) => self.take(member),
            (420..470, _, Some(nth)) => self.answer(nth, Outcome::Nack),
            (470..490, _, Some(nth)) => self.answer(nth, Outcome::Release),
            (490..495, _, Some(nth)) => self.answer(nth, Outcome::Reject),
            (495.., _, Some(nth)) => self.answer(nth, Outcome::Ack),
            _ => {}
        }
    }

    /// Acks everything but the messages of the `stuck` line, until nothing more comes.
    fn drain(&mut self, stuck: Option<Line>) {
        self.join();
        let mut quiet_rounds = 0;
        while quiet_rounds < 5 {
            let before = self.unfinished.len();
            self.pass_time(Duration::from_millis(50));
            self.scan();
            self.bury();
            self.members.clone().into_iter().for_each(|member| self.take(member));
            while let Some(nth) =
                self.held.iter().position(|held| stuck.is_none() || held.line != stuck)
            {
                self.answer(nth, Outcome::Ack);
            }
            let busy = self.unfinished.len() < before || self.dispatcher.has_chores();
            quiet_rounds = if busy { 0 } else { quiet_rounds + 1 };
        }
        self.propose(Vec::new());
    }
}
