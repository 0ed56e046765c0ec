//! A classic RocketMQ client: it picks its queues, pulls by offset and commits.

use std::{collections::BTreeSet, time::Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{Producer, QUEUES, Receipt, Ruling, Scene, Search, fetch_limit};
use crate::{
    histories::history::{Draft, Event, Kind, Outcome, Place, Protocol, Reader},
    remoting_wire::{Frame, Socket, properties, pulling, with},
    wire::Verdict,
};

const GROUP: Protocol = Protocol::Remoting;
const PULL: i32 = 11;
const READ_OFFSET: i32 = 14;
const COMMIT_OFFSET: i32 = 15;
const END_TRANSACTION: i32 = 37;
const SEND: i32 = 310;
/// The one refusal that leaves the outcome open, as a leader that is deposed midway gives it too.
const UNAVAILABLE: i64 = 14;

/// A connection that moves on to the next node whenever a request fails.
pub struct Link {
    scene: Scene,
    socket: Option<Socket>,
    search: Search,
}

impl Link {
    pub fn new(scene: Scene) -> Self {
        Self { search: Search::new(&scene.remoting_addresses), scene, socket: None }
    }

    async fn call(&mut self, code: i32, fields: Value, body: &[u8]) -> Outcome<Frame> {
        let asked = Instant::now();
        let outcome = block_in_place(|| {
            self.socket = self.socket.take().or_else(|| Socket::try_at(self.search.address()).ok());
            let Some(socket) = &mut self.socket else { return Outcome::Failed };
            socket.stream.set_read_timeout(Some(self.search.timeout)).unwrap();
            match socket.try_call(code, fields, body) {
                Ok(frame) if frame.header["code"] != UNAVAILABLE => Outcome::Ok(frame),
                _ => Outcome::Unknown,
            }
        });
        if let Outcome::Ok(_) = outcome {
            self.search.answered(asked);
        } else {
            self.socket = None;
            self.search.move_on(asked).await;
        }
        // An abort takes effect only where a task waits.
        tokio::task::yield_now().await;
        outcome
    }

    /// The offset in `field` of the answer, if one comes. Only an outage may refuse it.
    async fn ask(&mut self, code: i32, fields: Value, field: &str) -> Option<(u64, Frame)> {
        let Outcome::Ok(frame) = self.call(code, fields, b"").await else { return None };
        Some((frame.field(field).parse().unwrap(), frame))
    }
}

impl Producer for Link {
    const PROTOCOL: Protocol = Protocol::Remoting;
    const BURST_MAX: usize = 1;

    async fn send(&mut self, drafts: &[Draft]) -> Vec<Outcome<Receipt>> {
        let ([draft], group) =
            (<[Draft; 1]>::try_from(drafts).unwrap(), self.scene.producer_group());
        let (own, spread) = match draft.kind {
            Kind::Keyed(key) => (format!("__SHARDINGKEY={}", draft.order_key().unwrap()), key),
            Kind::Timer { due_ms } => (format!("TIMER_DELIVER_MS={due_ms}"), 0),
            Kind::Half => (format!("TRAN_MSG=true;PGROUP={group}"), 1),
            Kind::Plain | Kind::Poison => (String::new(), draft.id as u32),
        };
        let properties = properties(&format!("UNIQ_KEY={};{own}", draft.id));
        let fields =
            json!({"a": group, "b": self.scene.topic, "e": spread % QUEUES, "i": properties});
        vec![match self.call(SEND, fields, draft.body().as_bytes()).await {
            Outcome::Ok(sent) if sent.header["code"] == 0 => Outcome::Ok(Receipt {
                offset: Some(sent.field("queueOffset").parse().unwrap()),
                transaction: sent.number().to_string(),
            }),
            Outcome::Ok(_) | Outcome::Failed => Outcome::Failed,
            Outcome::Unknown => Outcome::Unknown,
        }]
    }

    async fn decide(&mut self, transaction: &str, verdict: Verdict) -> Ruling {
        let fields = json!({
            "producerGroup": self.scene.producer_group(), "commitLogOffset": transaction,
            "commitOrRollback": if verdict == Verdict::Commit { 8 } else { 12 },
        });
        match self.call(END_TRANSACTION, fields, b"").await {
            Outcome::Ok(ended) if ended.header["code"] == 0 => Ruling::Taken,
            Outcome::Ok(refused) => Ruling::of_refusal(&refused.header["remark"].to_string()),
            _ => Ruling::Unknown,
        }
    }
}

/// It asks for the group's offset before every pull, so that a lost commit shows at once.
pub async fn consume(scene: Scene, mut random: Rng) {
    let (mut link, history) = (Link::new(scene.clone()), &scene.history);
    // A commit that went unanswered may land after later ones, and so move the group back.
    let (mut unanswered, mut committed) = (BTreeSet::new(), [0; QUEUES as usize]);
    for queue in (0..QUEUES).cycle() {
        let own =
            json!({"consumerGroup": scene.group(GROUP), "topic": scene.topic, "queueId": queue});
        let (began, committed) = (history.now(), &mut committed[queue as usize]);
        let Some((stored, _)) = link.ask(READ_OFFSET, own.clone(), "offset").await else {
            continue;
        };
        let is_stale = unanswered.contains(&(queue, stored));
        let offset = if is_stale { stored.max(*committed) } else { stored };

        let limits = json!({
            "maxMsgNums": fetch_limit(&mut random), "maxMsgBytes": random.choice([1, 1 << 20, 1 << 20]),
            "sysFlag": "6", "suspendTimeoutMillis": "30",
        });
        let pull = with(with(pulling(scene.topic, offset), own.clone()), limits);
        let Some((next, pulled)) = link.ask(PULL, pull, "nextBeginOffset").await else { continue };
        let mut acks = Vec::new();
        for record in pulled.records() {
            let place = Place { queue: record.queue, offset: record.offset };
            let (id, body) = (&record.properties["UNIQ_KEY"], record.body.as_bytes());
            history.read(Reader::Group(GROUP), began, place, id, body);
            let began = history.record(Event::Acking { group: GROUP, place });
            acks.push(Event::Acked { group: GROUP, began, place });
        }

        if next != stored {
            match link.call(COMMIT_OFFSET, with(own, json!({"commitOffset": next})), b"").await {
                Outcome::Ok(answer) => {
                    answer.succeeded();
                    *committed = next;
                    history.events().extend(acks);
                }
                Outcome::Unknown => _ = unanswered.insert((queue, next)),
                Outcome::Failed => {}
            }
        }
    }
}
