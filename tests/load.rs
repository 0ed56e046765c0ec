//! A seeded mix of all that the broker stores, for tests that break the broker under it.
//!
//! Producers repeat only what was never confirmed, under the same sequence. So in the end each
//! message must be stored exactly once: a missing one was confirmed and lost, and a second copy is a
//! retry, timer, commit or dead letter that was stored twice.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
};

use fastrand::Rng;
use futures_util::future::join_all;

use crate::{harness::eventually, wire::*};

const PRODUCERS: u64 = 3;
const KEYS: u64 = 3;
const ATTEMPTS: u32 = 3;
/// The tag of messages that fail every time.
const POISON: &str = "poison";

#[derive(Debug)]
pub struct Load {
    producers: Vec<Producer>,
    consumer: Consumer,
}

impl Load {
    pub async fn new(api: &Api, seed: u64) -> Self {
        api.add_group("g", ATTEMPTS, &[0]).await;
        let producer = |name| Producer {
            name,
            random: Rng::with_seed(seed * PRODUCERS + name),
            sequence: 0,
            keyed: 0,
            unsent: None,
            undecided: Vec::new(),
            expected: Vec::new(),
        };
        Self { producers: (0..PRODUCERS).map(producer).collect(), consumer: Consumer::default() }
    }

    /// Works until each producer has made `rounds` sends, or the broker fails. Counts the sends.
    pub async fn run(&mut self, api: &Api, rounds: u64, sends: &Cell<u64>) {
        let produce = async |producer: &mut Producer| {
            for _ in 0..rounds {
                producer.finish(api).await?;
                producer.plan();
                producer.finish(api).await?;
                sends.set(sends.get() + 1);
            }
            Ok(())
        };
        tokio::select! {
            ends = join_all(self.producers.iter_mut().map(produce)) => {
                ends.into_iter().for_each(assert_outage);
            }
            end = self.consumer.run(api) => assert_outage(end),
        }
    }

    /// Lets a healthy broker finish, and checks what it holds.
    pub async fn verify(mut self, api: &Api) {
        for producer in &mut self.producers {
            producer.finish(api).await.unwrap();
        }
        let settled = eventually("all is delivered", async || {
            let (topic, group) = (api.topic("t").await, api.group("g").await);
            topic.pending_timers == 0 && group.subscriptions.first().is_some_and(|it| it.lag == 0)
        });
        tokio::select! {
            end = self.consumer.run(api) => panic!("{end:?}"),
            () = settled => assert_eq!(api.topic("t").await.open_transactions, 0),
        }

        let expected = sorted(self.producers.iter().flat_map(|it| &it.expected).map(|it| &*it.id));
        let stored = api.stored("t").await;
        assert_eq!(sorted(stored.iter().map(|item| &*item.message.id)), expected);
        assert_eq!(sorted(self.consumer.seen.iter().map(String::as_str)), expected);

        let poisoned = stored.iter().filter(|item| item.message.tag == POISON);
        let poisoned = sorted(poisoned.map(|item| &item.message.id));
        let letters = api.dead_letters("g", poisoned.len() as u64).await;
        assert_eq!(sorted(letters.iter().map(|letter| &letter.id)), poisoned);
        assert!(letters.iter().all(|it| it.origin.as_ref().unwrap().attempts == ATTEMPTS));
    }
}

fn assert_outage(end: Reply<()>) {
    if let Err(error) = end {
        use ErrorCode::{NotLeader, Unavailable, Unspecified};
        assert!(matches!(error.code(), Unspecified | Unavailable | NotLeader), "{error}");
    }
}

#[derive(Debug)]
struct Producer {
    name: u64,
    random: Rng,
    sequence: u64,
    /// How many messages with an order key it has planned.
    keyed: u64,
    /// A request, with a verdict for each message if they are transactions.
    unsent: Option<(SendRequest, Vec<Verdict>)>,
    undecided: Vec<(u64, Verdict)>,
    expected: Vec<Message>,
}

impl Producer {
    fn plan(&mut self) {
        self.sequence += 1;
        let (transactional, mut verdicts) = (self.random.u8(..4) == 0, Vec::new());
        let mut messages = Vec::new();
        for index in 0..self.random.u8(1..6) {
            let id = format!("{}-{}-{index}", self.name, self.sequence);
            let mut message = Message { id, ..text("x".repeat(self.random.usize(..2000))) };
            let mut verdict = Verdict::Commit;
            match self.random.u8(..8) {
                0 => message.tag = POISON.into(),
                1..3 if transactional => verdict = Verdict::Rollback,
                _ if transactional => {}
                1..3 => {
                    let due_ms = now_ms() + self.random.u64(..100);
                    message.delay = Some(message::Delay::DeliverAtMs(due_ms));
                    message.born_at_ms = due_ms;
                }
                3..6 => {
                    message.order_key = format!("{}-{}", self.name, self.keyed % KEYS);
                    message.flag = (self.keyed / KEYS) as i32;
                    self.keyed += 1;
                }
                _ => {}
            }
            self.expected.extend((verdict == Verdict::Commit).then(|| message.clone()));
            verdicts.extend(transactional.then_some(verdict));
            messages.push(message);
        }
        let (producer, number) = (self.name.to_string(), self.sequence);
        let request = SendRequest {
            sequence: Some(Sequence { producer, number, oldest_unconfirmed: number }),
            transaction: transactional
                .then(|| Transaction { producer_group: "p".into(), check_after_ms: 0 }),
            ..sending("t", messages)
        };
        self.unsent = Some((request, verdicts));
    }

    /// Does what is planned and not yet confirmed. Safe to cancel.
    async fn finish(&mut self, api: &Api) -> Reply<()> {
        if let Some((request, verdicts)) = self.unsent.clone() {
            let placements = api.try_send(request).await?.placements;
            let numbers =
                placements.iter().flat_map(|it| it.number..it.number + u64::from(it.count));
            (self.unsent, self.undecided) = (None, numbers.zip(verdicts).collect());
        }
        while let Some(&(transaction, verdict)) = self.undecided.last() {
            api.decide(transaction, verdict).await?;
            self.undecided.pop();
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
struct Consumer {
    seen: BTreeSet<String>,
    /// These two hold only what the broker has confirmed.
    acked: BTreeSet<String>,
    failures: BTreeMap<String, u32>,
    /// How many of each key it has seen.
    reached: BTreeMap<String, i32>,
}

impl Consumer {
    async fn run(&mut self, api: &Api) -> Reply<()> {
        let mut member = api.join(joining("t", "g")).await?;
        loop {
            let delivery = member.next().await?;
            delivery.iter().for_each(|item| self.see(item));
            let outcome =
                |item: &Item| if item.message.tag == POISON { Outcome::Nack } else { Outcome::Ack };
            member
                .settle(delivery.iter().map(|it| it.answer(outcome(it))).collect(), vec![])
                .await?;
            for item in delivery {
                match outcome(&item) {
                    Outcome::Ack => drop(self.acked.insert(item.message.id)),
                    _ => drop(self.failures.insert(item.message.id, item.attempt)),
                }
            }
        }
    }

    fn see(&mut self, Item { message, attempt, .. }: &Item) {
        let id = &message.id;
        self.seen.insert(id.clone());
        assert!(!self.acked.contains(id), "the ack of {id} was lost");
        let failures = self.failures.get(id).copied().unwrap_or(0);
        assert!((failures + 1..=ATTEMPTS).contains(attempt), "{id} came as attempt {attempt}");
        assert!(now_ms() >= message.born_at_ms, "{id} came early");
        if !message.order_key.is_empty() {
            let reached = self.reached.entry(message.order_key.clone()).or_default();
            assert!(message.flag <= *reached, "{id} overtook an earlier message of its key");
            *reached = (message.flag + 1).max(*reached);
        }
    }
}
