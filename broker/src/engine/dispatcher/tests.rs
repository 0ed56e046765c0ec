//! A dispatcher against a plain model, under seeded sends, answers, departures and restarts.

use std::collections::{HashMap, HashSet};

use apogee_proto::{batch, v1::Outcome};
use apogee_storage::{Payload, Replay, StoredRun, TopicId};
use prost::Message as _;

use super::*;
use crate::engine::{
    OrderKey, Sequencer, Settings,
    excerpt::{excerpt, singles},
    index, intake,
    ledger::SubscriptionName,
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
        }
    }

    fn line(&self, queue: u32, encoded: &[u8]) -> Option<Line> {
        match self.order {
            Order::Queue => Some((queue, OrderKey::MIN)),
            Order::None => None,
            _ => index::order_key(&index::view(encoded)).map(|key| (queue, key)),
        }
    }

    /// Sends messages with these order keys. The filter leaves out those tagged "skip".
    fn send(&mut self, keys: impl IntoIterator<Item = String>) {
        let mut bytes = Vec::new();
        for order_key in keys {
            let tag = if self.random.u8(..8) == 0 { "skip" } else { "" }.into();
            batch::push(
                &mut bytes,
                &v1::Message {
                    body: vec![7; self.random.usize(1..200)].into(),
                    order_key,
                    tag,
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

    fn scan(&mut self) {
        for mut scan in self.dispatcher.poll_scans(self.now) {
            let (offsets, runs) = (scan.offsets.clone(), self.stored[&scan.queue.0].iter());
            let messages = runs
                .flat_map(|stored| stored.run.offsets().zip(index::encodings(&stored.run.bytes)));
            let _ = messages.filter(|(offset, _)| offsets.contains(offset)).try_for_each(
                |(offset, encoded)| {
                    let message = index::view(encoded);
                    let key = index::order_key(&message).map_or(0, OrderKey::get);
                    if message.tag == "skip" {
                        std::ops::ControlFlow::Continue(())
                    } else {
                        scan.found(offset..offset + 1, &[key])
                    }
                },
            );
            self.dispatcher.scanned(scan, self.now);
        }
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
        self.dispatcher.buried(burial, self.now);
        self.propose(letters);
    }

    fn take(&mut self, member: MemberId) {
        while self.dispatcher.poll_call().is_some() {}
        let Some(Offer { grants, mut room, freshness }) = self.dispatcher.take(member, self.now)
        else {
            return;
        };
        for grant in grants {
            let loaded =
                excerpt(&self.stored[&grant.queue.0], &grant.portions, &mut room, freshness);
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
                self.held.push(Held { place, line, lease, member });
            }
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
        self.held.clear();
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
            (30..34, Some(member), _) => self.leave(member),
            (34..36, ..) => self.restart(),
            (36..39, ..) => self.expire_leases(),
            (39..42, Some(_), _) => self.stall(),
            (42..60, ..) => self.pass_time(Duration::from_millis(25)),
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

#[test]
fn every_order_keeps_its_promise_and_all_work_finishes() {
    let (mut most_behind, mut dead) = (0, 0);
    for seed in 0..60 {
        println!("seed {seed}");
        let mut world = World::new(
            seed,
            [Order::Key, Order::Key, Order::Queue, Order::None][seed as usize % 4],
        );
        (0..2500).for_each(|_| world.step());
        world.drain(None);

        assert_eq!(world.unfinished, BTreeMap::new());
        let ledger = world.sequencer.ledger();
        let subscription = ledger.generation(world.generation).unwrap();
        for (queue, bounds) in ledger.topic_of(subscription).plain_queues() {
            assert_eq!(subscription.floor(queue), bounds.end);
        }
        assert_eq!(
            ledger.dead_letters(NAME.group).map_or(0, |topic| topic.letter_count()),
            world.dead.len() as u64
        );
        most_behind = most_behind.max(world.most_behind);
        dead += world.dead.len();
    }
    assert!(
        most_behind >= 3 && dead >= 100,
        "the seeds reach too little: {most_behind} keys behind, {dead} letters"
    );
}

#[test]
fn a_stuck_key_is_remembered_by_one_offset_while_the_others_drain() {
    let mut world = World::new(1, Order::Key);
    world.send(
        (0..4000).map(|nth| if nth % 2 == 0 { "stuck".into() } else { (nth % 11).to_string() }),
    );
    let stuck = world
        .unfinished
        .values()
        .copied()
        .max_by_key(|line| world.unfinished.values().filter(|&other| other == line).count());
    let stuck = stuck.unwrap();
    world.drain(stuck);

    assert!(world.unfinished.len() > 1500 && world.unfinished.values().all(|&line| line == stuck));
    let progress = &world.dispatcher.lanes.get(QueueId(stuck.unwrap().0)).unwrap().progress;
    assert!(progress.behind.len() == 1 && progress.passed.ranges().count() <= 130, "{progress:?}");

    world.restart();
    world.drain(None);
    assert_eq!(world.unfinished, BTreeMap::new());
}

#[test]
fn an_ack_out_of_key_order_shares_the_fate_of_the_earlier_message() {
    let mut world = World::new(2, Order::Queue);
    world.send((0..20).map(|_| "key".into()));
    world.join();
    world.scan();
    world.take(world.members[0]);
    let [first, second] = [world.held[0], world.held[1]];
    let early = v1::Answer {
        lease: second.lease,
        queue: second.place.0,
        offset: second.place.1,
        count: 1,
        ..Default::default()
    };
    assert_eq!(world.dispatcher.answer(&[early], world.now), []);
    world.answer(0, Outcome::Nack);

    // The model still counts both as unfinished, and insists on their order.
    assert!(
        world.unfinished.contains_key(&first.place) && world.unfinished.contains_key(&second.place)
    );
    world.drain(None);
    assert_eq!(world.unfinished, BTreeMap::new());
}

#[test]
fn a_group_that_stopped_at_a_cap_goes_on_after_a_restart() {
    let mut world = World::new(1, Order::Key);
    let count = lanes::RANGES_MAX as u64;
    let run = apogee_storage::Run::new(QueueId(0), count as u32, 0, Default::default());
    world.sequencer.send(world.topic, vec![run], false, None, None).unwrap();
    let mut delta = crate::engine::ledger::Delta::default();
    for offset in 0..count {
        let failures = 1 + offset as u32 % 2;
        let retry = crate::engine::ledger::Retry { failures, ..Default::default() };
        delta.retries.insert(offset..offset + 1, retry);
    }
    let changes = vec![delta.into_record(world.generation, QueueId(0))];
    let proposal = Proposal { changes, events: Vec::new() };
    world.sequencer.advance(world.generation, proposal, Vec::new()).unwrap();

    let ledger = world.sequencer.ledger();
    world.dispatcher =
        Dispatcher::new(ledger, ledger.generation(world.generation).unwrap(), world.now);
    world.dispatcher.refresh(ledger, world.now);
    world.join();
    assert!(world.dispatcher.report(world.now).stalled.is_some());
    while let Some(mut scan) = world.dispatcher.poll_scans(world.now).pop() {
        let _ = scan.found(scan.offsets.clone(), &[]);
        world.dispatcher.scanned(scan, world.now);
    }
    assert_eq!(world.dispatcher.ready_units(), count);
}
