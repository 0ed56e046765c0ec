//! What was promised, and the checks of everything that a client is told against it.
//!
//! It knows nothing of logs, terms or dispatchers. A broken promise is a panic, which ends the run.

use std::{collections::BTreeMap, mem::ManuallyDrop, time::Instant};

use apogee_broker::node::Gate;
use apogee_proto::v1;
use tracing::info;

use crate::{
    faults::{Fault, STEP_MS_MAX},
    plan::{Mode, ORDERS, Reader},
    scheduler,
    trace::tally,
    world::world,
};

/// A message's index in the model, and its id.
pub type Id = usize;
/// Orders what clients see and do.
pub type Tick = u64;
/// A queue and an offset.
pub type Place = (u32, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Refused, cancelled, rolled back or not yet committed: nobody may get it.
    Hidden,
    /// The outcome of the last request about it is unknown.
    Open,
    /// Confirmed, or seen by a reader: everybody must get it.
    Owed,
}

#[derive(Debug)]
pub struct Message {
    pub topic: &'static str,
    pub content: v1::Message,
    /// For a transaction, what its producer's own database says.
    pub verdict: Option<v1::Verdict>,
    fate: Fate,
    place: Option<Place>,
    /// Known once a reader has seen it, which also shows that it is synced.
    stored_at_ms: Option<u64>,
}

/// One reader's dealings with one message.
#[derive(Debug, Default)]
struct Dealings {
    /// When it came, in which delivery, and where in that.
    arrivals: Vec<(Tick, usize)>,
    is_acked: bool,
    /// From then on the broker may have finished it, by an ack or as a dead letter.
    may_be_finished: Option<Tick>,
    ack_confirmed: Option<Tick>,
    is_rejected: bool,
    is_dead: bool,
}

/// What only one delivery may hold at a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Unit {
    Message(Id),
    Key(String),
    Queue(u32),
}

#[derive(Debug)]
struct Hold {
    delivery: Tick,
    /// Leases end with the node that gave them. A dead process's node must not be dropped by the living.
    gate: ManuallyDrop<Gate>,
    until: Instant,
}

#[derive(Debug, Default)]
struct Progress {
    dealings: BTreeMap<Id, Dealings>,
    holds: BTreeMap<Unit, Hold>,
}

/// When a consumer began to wait for a delivery.
#[derive(Clone, Copy, Debug)]
pub struct Asked(Tick, Instant);

#[derive(Debug)]
pub struct Model {
    tick: Tick,
    messages: Vec<Message>,
    places: BTreeMap<(&'static str, Place), Id>,
    readers: Vec<Progress>,
}

impl Message {
    fn unit(&self, id: Id, mode: Mode) -> Unit {
        match (mode, self.place) {
            (Mode::ByQueue | Mode::Pull, Some((queue, _))) => Unit::Queue(queue),
            (Mode::ByKey, _) if !self.content.order_key.is_empty() => {
                Unit::Key(self.content.order_key.clone())
            }
            _ => Unit::Message(id),
        }
    }

    fn is_for(&self, reader: &Reader) -> bool {
        self.topic == reader.topic && (reader.filter.is_none() || self.content.tag == "red")
    }
}

/// The latest time that any broker may go by.
fn latest_time_ms() -> u64 {
    // A leader with a wild clock goes by another's last reading, which may since have been set back.
    let is_borrowed = world().plan.faults.contains(&Fault::WildClock);
    scheduler::latest_wall_ms() + if is_borrowed { STEP_MS_MAX as u64 } else { 0 }
}

impl Model {
    pub fn new(readers: usize) -> Self {
        let readers = (0..readers).map(|_| Progress::default()).collect();
        Self { tick: 0, messages: Vec::new(), places: BTreeMap::new(), readers }
    }

    fn tick(&mut self) -> Tick {
        self.tick += 1;
        self.tick
    }

    pub fn message(&self, id: Id) -> &Message {
        &self.messages[id]
    }

    /// Notes a message that is about to be sent, and gives it its id.
    pub fn add(
        &mut self,
        topic: &'static str,
        content: v1::Message,
        verdict: Option<v1::Verdict>,
    ) -> Id {
        let id = self.messages.len();
        let content = v1::Message { id: id.to_string(), ..content };
        let fate = if verdict.is_some() { Fate::Hidden } else { Fate::Open };
        self.messages.push(Message {
            topic,
            content,
            verdict,
            fate,
            place: None,
            stored_at_ms: None,
        });
        id
    }

    pub fn set_fate(&mut self, id: Id, fate: Fate) {
        let message = &mut self.messages[id];
        match message.stored_at_ms {
            Some(_) => {
                assert_ne!(fate, Fate::Hidden, "message {id} was read, and now is not there")
            }
            None => message.fate = fate,
        }
    }

    /// Notes that a commit is about to be tried.
    pub fn reveal(&mut self, id: Id) {
        if self.messages[id].fate == Fate::Hidden {
            self.messages[id].fate = Fate::Open;
        }
    }

    pub fn place(&mut self, id: Id, place: Place) {
        let message = &mut self.messages[id];
        let first = *message.place.get_or_insert(place);
        assert_eq!(first, place, "doubled: message {id} is stored twice");
        let owner = *self.places.entry((message.topic, place)).or_insert(id);
        assert_eq!(owner, id, "two messages are at {place:?} of {}", message.topic);
    }

    /// With async flush, a power cut or a failed disk takes back what no reader has seen.
    pub fn lose_unsynced(&mut self) {
        if !world().plan.is_async() {
            return;
        }
        for message in self.messages.iter_mut().filter(|it| it.stored_at_ms.is_none()) {
            message.place.take().map(|place| self.places.remove(&(message.topic, place)));
            // A transaction is hidden until a commit is tried, and a cancellation may be lost.
            if message.fate == Fate::Owed || message.verdict.is_none() {
                message.fate = Fate::Open;
            }
        }
        let dealings = self.readers.iter_mut().flat_map(|reader| reader.dealings.values_mut());
        dealings.for_each(|dealings| dealings.ack_confirmed = None);
    }

    fn identify(&self, got: &v1::Message) -> Id {
        let id = got.id.parse().ok().filter(|&id| id < self.messages.len());
        let id: Id = id.unwrap_or_else(|| panic!("nobody sent a message {:?}", got.id));
        let sent = &self.messages[id].content;
        let is_same = (&got.body, &got.tag, &got.order_key, &got.properties)
            == (&sent.body, &sent.tag, &sent.order_key, &sent.properties);
        assert!(is_same, "message {id} has changed");
        id
    }

    /// Checks messages that any kind of reader got from `topic`, and gives their ids.
    pub fn read(&mut self, topic: &str, runs: &[v1::Run]) -> Vec<Id> {
        let read = |single: apogee_broker::engine::excerpt::Single<'_>| {
            let id = self.identify(&single.decode());
            let message = &mut self.messages[id];
            assert_eq!(message.topic, topic, "message {id} is in another topic");
            assert_ne!(message.fate, Fate::Hidden, "message {id} should be hidden");
            if let Some(v1::message::Delay::DeliverAtMs(due_ms)) = message.content.delay {
                assert!(latest_time_ms() >= due_ms, "message {id} came early");
            }
            (message.fate, message.stored_at_ms) = (Fate::Owed, Some(single.run.stored_at_ms));
            self.place(id, (single.run.queue, single.offset));
            id
        };
        apogee_broker::engine::excerpt::singles(runs).map(read).collect()
    }

    pub fn ask(&mut self) -> Asked {
        Asked(self.tick(), Instant::now())
    }

    /// Checks one delivery, which `gate`'s node has leased if there is one. Gives its name and ids.
    pub fn deliver(
        &mut self,
        nth: usize,
        asked: Asked,
        gate: Option<&Gate>,
        runs: &[v1::Run],
    ) -> (Tick, Vec<Id>) {
        let reader = &world().plan.readers[nth];
        let (ids, delivery, name) = (self.read(reader.topic, runs), self.tick(), reader.name());
        info!("{name} gets {ids:?} as delivery {delivery}");
        tally("messages delivered", ids.len() as u64);
        let progress = &mut self.readers[nth];
        for (position, &id) in ids.iter().enumerate() {
            let (message, dealings) =
                (&self.messages[id], progress.dealings.entry(id).or_default());
            assert!(message.is_for(reader), "the filter of {name} let message {id} pass");
            let was_finished = dealings.ack_confirmed.is_some_and(|tick| tick < asked.0);
            assert!(!was_finished, "message {id} came back to {name} after a confirmed ack");
            dealings.arrivals.push((delivery, position));
            if reader.max_attempts > 0 {
                dealings.may_be_finished.get_or_insert(delivery);
            }

            let Some(gate) = gate else { continue };
            let hold = Hold {
                delivery,
                gate: ManuallyDrop::new(gate.clone()),
                until: asked.1 + reader.lease,
            };
            let unit = message.unit(id, reader.mode);
            if let Some(other) = progress.holds.insert(unit.clone(), hold) {
                let clashes = other.delivery != delivery
                    && *other.gate == *gate
                    && Instant::now() < other.until;
                assert!(
                    !clashes,
                    "deliveries {} and {delivery} both hold {unit:?}",
                    other.delivery
                );
            }
        }
        (delivery, ids)
    }

    /// Notes that a consumer is about to answer a delivery, or to leave.
    pub fn let_go(&mut self, nth: usize, delivery: Tick) {
        let holds = self.readers[nth].holds.values_mut().filter(|it| it.delivery == delivery);
        holds.for_each(|hold| hold.until = Instant::now());
    }

    pub fn begin_answer(&mut self, nth: usize, id: Id, outcome: v1::Outcome) {
        let tick = self.tick();
        let dealings = self.readers[nth].dealings.entry(id).or_default();
        dealings.is_rejected |= outcome == v1::Outcome::Reject;
        dealings.is_acked |= outcome == v1::Outcome::Ack;
        if matches!(outcome, v1::Outcome::Ack | v1::Outcome::Reject) {
            dealings.may_be_finished.get_or_insert(tick);
        }
    }

    pub fn confirm_acks(&mut self, nth: usize, ids: &[Id]) {
        info!("{} has its acks of {ids:?} confirmed", world().plan.readers[nth].name());
        let tick = self.tick();
        for id in ids {
            self.readers[nth].dealings.entry(*id).or_default().ack_confirmed.get_or_insert(tick);
        }
    }

    pub fn bury(&mut self, nth: usize, letter: &v1::Message) {
        let (id, reader) = (self.identify(letter), &world().plan.readers[nth]);
        let origin = letter.origin.as_ref().expect("a dead letter has an origin");
        assert_ne!(self.messages[id].fate, Fate::Hidden, "letter {id} should be hidden");
        self.messages[id].fate = Fate::Owed;
        self.place(id, (origin.queue, origin.offset));
        let dealings = self.readers[nth].dealings.entry(id).or_default();
        assert!(dealings.is_rejected || reader.max_attempts > 0, "letter {id} has no cause");
        assert!(
            !dealings.is_dead,
            "doubled: message {id} is a dead letter of {} twice",
            reader.name()
        );
        dealings.is_dead = true;
        tally("dead letters", 1);
    }

    /// No message of [`ORDERS`] below the queue's low mark is younger than its retention allows.
    pub fn check_deleted(&self, queue: &v1::QueueRange) {
        let deleted = (ORDERS, (queue.queue, 0))..(ORDERS, (queue.queue, queue.low_offset));
        for (_, &id) in self.places.range(deleted) {
            let stored_at_ms = self.messages[id].stored_at_ms.unwrap_or(0);
            let age_ms = latest_time_ms().saturating_sub(stored_at_ms);
            assert!(
                age_ms >= world().plan.least_age_ms(),
                "message {id} was deleted at {age_ms} ms"
            );
        }
    }

    /// The timers and half messages of the topics that keep their messages, which keep these too.
    pub fn held_bytes(&self) -> u64 {
        let kept = self.messages.iter().filter(|message| message.topic != ORDERS);
        let held = kept.filter(|it| it.verdict.is_some() || it.content.delay.is_some());
        held.map(|message| apogee_proto::batch::pushed_len(&message.content) as u64).sum()
    }

    /// Every owed message of `topic` is among `ids`, which is all that the topic holds.
    pub fn check_whole(&self, topic: &str, ids: &[Id]) {
        let is_owed =
            |id: &Id| self.messages[*id].topic == topic && self.messages[*id].fate == Fate::Owed;
        let lost: Vec<_> =
            (0..self.messages.len()).filter(is_owed).filter(|id| !ids.contains(id)).collect();
        assert!(lost.is_empty(), "lost: {topic} lacks {lost:?}");
    }

    /// Once the broker says that a reader is done: it has had all that it was owed, in order,
    /// but for as many as the broker has `counted` as dropped or expired.
    pub fn check_finished(&self, nth: usize, counted: u64) {
        let (reader, dealings) = (&world().plan.readers[nth], &self.readers[nth].dealings);
        let owed = self.messages.iter().enumerate();
        let mut owed: Vec<_> =
            owed.filter(|(_, it)| it.fate == Fate::Owed && it.is_for(reader)).collect();
        owed.sort_by_key(|(_, message)| message.place);
        let may_drop = world().plan.may_drop(reader.topic);
        // A pull names no group, so what expires before it is counted for none.
        let is_uncounted = reader.mode == Mode::Pull && world().plan.orders.ttl_ms.is_some();
        let mut excuses = 0..if is_uncounted { u64::MAX } else { counted * u64::from(may_drop) };
        let (name, mut latest) = (reader.name(), BTreeMap::<Unit, (Id, &Dealings)>::new());
        for (id, message) in owed {
            let finished = dealings.get(&id).filter(|it| it.is_dead || it.is_acked);
            let is_accounted = finished.is_some() || excuses.next().is_some();
            assert!(is_accounted, "lost: {name} never finished message {id}");
            let Some(own) = finished.filter(|it| !it.is_dead && !may_drop) else { continue };
            let Some((before, earlier)) = latest.insert(message.unit(id, reader.mode), (id, own))
            else {
                continue;
            };
            for &(delivery, position) in &own.arrivals {
                let came_with =
                    earlier.arrivals.iter().any(|it| it.0 == delivery && it.1 < position);
                let is_in_order =
                    came_with || earlier.may_be_finished.is_some_and(|tick| tick < delivery);
                assert!(
                    is_in_order,
                    "reordered: {name} got message {id} before {before} was finished"
                );
            }
        }
    }

    /// A key's messages, which one producer sent one after the other, are stored in that order.
    pub fn check_keys(&self) {
        let mut latest = BTreeMap::new();
        for (id, message) in self.messages.iter().enumerate().filter(|(_, it)| it.verdict.is_none())
        {
            let (key, Some(place)) = (&message.content.order_key, message.place) else { continue };
            if let Some(before) =
                latest.insert((message.topic, key), place).filter(|_| !key.is_empty())
            {
                assert!(
                    before.0 == place.0 && before < place,
                    "reordered: message {id} is stored out of turn"
                );
            }
        }
    }
}
