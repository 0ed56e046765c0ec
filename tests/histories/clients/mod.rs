//! A producer and a consumer for each protocol. They go on through any fault, and record it all.

pub mod grpc;
pub mod native;
pub mod remoting;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;
use tokio::time::sleep;

use super::history::{Draft, Event, History, Id, Kind, Outcome, Protocol};
use crate::wire::{Verdict, now_ms};

pub const QUEUES: u32 = 2;
const KEYS: u32 = 4;
/// How long a client that is not patient waits for an answer, and then before it tries again.
const TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const TIMEOUT_MAX: Duration = Duration::from_secs(8);
/// Well within the minute for which the broker knows a repeat.
const RESENDING_MAX: Duration = Duration::from_secs(15);
/// How many messages a consumer asks for. The small limits cut runs and keys at every place.
const FETCH_LIMITS: [u32; 5] = [1, 2, 3, 32, 32];

/// What the clients of one topic share.
#[derive(Clone, Debug)]
pub struct Scene {
    pub topic: &'static str,
    pub history: History,
    pub grpc_addresses: Vec<String>,
    pub remoting_addresses: Vec<String>,
    pub words_max: usize,
    /// If so, the SDK's sends outwait every fault, and must never fail. If not, they time out.
    pub is_patient: bool,
    pub last_id: Arc<AtomicU64>,
}

impl Scene {
    pub fn group(&self, protocol: Protocol) -> String {
        format!("{}-{protocol:?}", self.topic)
    }

    /// That of native and Remoting transactions. The SDK's checker answers for both.
    fn producer_group(&self) -> String {
        format!("{}-producers", self.topic)
    }
}

/// Where a RocketMQ client turns next, and how long it waits there.
#[derive(Debug)]
struct Search {
    addresses: Vec<String>,
    timeout: Duration,
}

impl Search {
    fn new(addresses: &[String]) -> Self {
        Self { addresses: addresses.to_vec(), timeout: TIMEOUT }
    }

    fn address(&self) -> &str {
        &self.addresses[0]
    }

    /// The timeout follows the answers, so that a client gets on however slow the machine is.
    fn answered(&mut self, asked: Instant) {
        self.timeout = (self.timeout * 3 / 4).max(asked.elapsed() * 2).clamp(TIMEOUT, TIMEOUT_MAX);
    }

    async fn move_on(&mut self, asked: Instant) {
        self.timeout = self.timeout.max(asked.elapsed() * 3 / 2).min(TIMEOUT_MAX);
        self.addresses.rotate_left(1);
        sleep(RETRY_PAUSE).await;
    }
}

#[derive(Clone, Debug)]
pub struct Receipt {
    offset: Option<u64>,
    transaction: String,
}

/// What a decision was answered with.
#[derive(Clone, Copy, Debug)]
pub enum Ruling {
    Taken,
    /// The transaction had ended the other way.
    Overruled,
    Unknown,
}

impl Ruling {
    /// RocketMQ's protocols have no code for a conflict.
    fn of_refusal(text: &str) -> Self {
        if text.contains("was already") { Self::Overruled } else { Self::Unknown }
    }
}

pub trait Producer {
    const PROTOCOL: Protocol;
    /// The most messages of one call of [`Self::send`].
    const BURST_MAX: usize;

    /// The drafts are all halves, or none is.
    async fn send(&mut self, drafts: &[Draft]) -> Vec<Outcome<Receipt>>;
    async fn decide(&mut self, transaction: &str, verdict: Verdict) -> Ruling;
}

/// What the application means to do with a transaction, and so what its checker answers.
fn intent(id: Id) -> Verdict {
    if id.is_multiple_of(3) { Verdict::Rollback } else { Verdict::Commit }
}

fn opposite(verdict: Verdict) -> Verdict {
    if verdict == Verdict::Commit { Verdict::Rollback } else { Verdict::Commit }
}

fn fetch_limit(random: &mut Rng) -> u32 {
    random.choice(FETCH_LIMITS).unwrap()
}

pub async fn produce<P: Producer>(mut producer: P, scene: Scene, mut random: Rng) {
    let (history, mut transactions) = (&scene.history, Vec::new());
    loop {
        let drafts = plan::<P>(&scene, &mut random);
        // The SDK resends by itself. A Remoting half that is sent twice is two transactions.
        let resends = match P::PROTOCOL {
            Protocol::Native => false,
            Protocol::Remoting if drafts[0].kind == Kind::Half => false,
            _ => random.u8(..8) > 0,
        };
        let (started, mut receipts) = (Instant::now(), Vec::new());
        loop {
            receipts.extend(attempt(&mut producer, history, &drafts).await);
            if !receipts.is_empty() || !resends || started.elapsed() > RESENDING_MAX {
                break;
            }
        }

        let took = started.elapsed().min(RETRY_PAUSE);

        // Most are decided at once. The rest are left to a later turn, to a check, or to the end.
        for (draft, Receipt { transaction, .. }) in receipts {
            if draft.kind == Kind::Half {
                if random.u8(..4) > 0 {
                    decide(&mut producer, history, draft.id, &transaction, intent(draft.id)).await;
                }
                transactions.push((draft.id, transaction));
            }
        }
        let recent = &transactions[transactions.len().saturating_sub(20)..];
        if let Some((id, transaction)) = random.choice(recent).filter(|_| random.u8(..4) == 0) {
            let verdict = if random.bool() { intent(*id) } else { opposite(intent(*id)) };
            decide(&mut producer, history, *id, transaction, verdict).await;
        }
        // On a slow machine it rests longer, so that the consumers keep up.
        sleep(
            took * random.u32(..4) + Duration::from_millis(random.u64(..15 * P::BURST_MAX as u64)),
        )
        .await;
    }
}

fn plan<P: Producer>(scene: &Scene, random: &mut Rng) -> Vec<Draft> {
    let (are_halves, count) = (random.u8(..5) == 0, random.usize(1..=P::BURST_MAX));
    let draft = |_| {
        let kind = match random.u8(..16) {
            _ if are_halves => Kind::Half,
            0 => Kind::Poison,
            1..4 => Kind::Timer { due_ms: now_ms() + random.u64(..1500) },
            4..11 => Kind::Keyed(random.u32(..KEYS)),
            _ => Kind::Plain,
        };
        let id = scene.last_id.fetch_add(1, Ordering::Relaxed);
        Draft { id, protocol: P::PROTOCOL, kind, words: random.usize(1..=scene.words_max) }
    };
    (0..count).map(draft).collect()
}

/// Returns what was confirmed.
async fn attempt(
    producer: &mut impl Producer,
    history: &History,
    drafts: &[Draft],
) -> Vec<(Draft, Receipt)> {
    let began = history.now();
    drafts.iter().for_each(|&draft| _ = history.record(Event::Sending(draft)));
    let mut confirmed = Vec::new();
    for (&draft, outcome) in drafts.iter().zip(producer.send(drafts).await) {
        let outcome = match outcome {
            Outcome::Ok(receipt) => {
                let is_held = matches!(draft.kind, Kind::Half | Kind::Timer { .. });
                confirmed.push((draft, receipt.clone()));
                Outcome::Ok(receipt.offset.filter(|_| !is_held))
            }
            Outcome::Failed => Outcome::Failed,
            Outcome::Unknown => Outcome::Unknown,
        };
        history.record(Event::Sent { id: draft.id, protocol: draft.protocol, began, outcome });
    }
    confirmed
}

async fn decide(
    producer: &mut impl Producer,
    history: &History,
    id: Id,
    transaction: &str,
    verdict: Verdict,
) {
    let began = history.record(Event::Deciding { id, verdict });
    let stands = match producer.decide(transaction, verdict).await {
        Ruling::Taken => verdict,
        Ruling::Overruled => opposite(verdict),
        Ruling::Unknown => return,
    };
    history.record(Event::Decided { id, began, stands });
}
