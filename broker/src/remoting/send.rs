//! Sends, and messages that consumers send back.

use std::{collections::VecDeque, sync::Arc};

use apogee_proto::v1;
use futures_util::FutureExt;
use tokio::task::coop::unconstrained;

use super::{
    REGION,
    codes::{outcome, property, request},
    frame::Command,
    message::{Encoder, Shared},
    record,
    reply::{Answer, FieldWriter, Refusal, Reply, Ticket},
    routes,
    session::Session,
    transactions,
};
use crate::{
    engine::{
        Sequencer,
        access::Need,
        limits::RETRY_PREFIX,
        pulling::retry::{SendBack, Wish},
    },
    node::{Pending, Repeats},
};

/// Of the messages on one connection that await their confirmation.
const UNCONFIRMED_MAX: usize = 65_536;

/// The names of a send's fields.
#[derive(Debug)]
pub struct Names {
    pub producer_group: &'static str,
    pub topic: &'static str,
    pub queues: &'static str,
    pub queue: &'static str,
    pub system_flag: &'static str,
    pub born_at_ms: &'static str,
    pub flag: &'static str,
    pub properties: &'static str,
    pub retries: &'static str,
    pub retries_max: &'static str,
    pub batch: &'static str,
}

impl Names {
    pub const LONG: Self = Self {
        producer_group: "producerGroup",
        topic: "topic",
        queues: "defaultTopicQueueNums",
        queue: "queueId",
        system_flag: "sysFlag",
        born_at_ms: "bornTimestamp",
        flag: "flag",
        properties: "properties",
        retries: "reconsumeTimes",
        retries_max: "maxReconsumeTimes",
        batch: "batch",
    };
    const SHORT: Self = Self {
        producer_group: "a",
        topic: "b",
        queues: "d",
        queue: "e",
        system_flag: "f",
        born_at_ms: "g",
        flag: "h",
        properties: "i",
        retries: "j",
        retries_max: "l",
        batch: "m",
    };

    pub fn of(command: &Command<'_>) -> &'static Self {
        if command.get(Self::SHORT.topic).is_some() { &Self::SHORT } else { &Self::LONG }
    }
}

/// One connection's sends, from their arrival to their confirmation.
#[derive(Debug)]
pub(super) struct Sends {
    session: Arc<Session>,
    encoder: Encoder,
    /// In the order of the log.
    line: VecDeque<(Pending<()>, Receipt)>,
    unconfirmed: usize,
    copy_ids: Vec<u8>,
}

/// What a producer is told of a send.
#[derive(Debug)]
struct Receipt {
    ticket: Ticket,
    placements: Vec<v1::Placement>,
    id: String,
}

impl Receipt {
    fn messages(&self) -> usize {
        self.placements.iter().map(|placement| placement.count as usize).sum()
    }
}

impl Sends {
    pub fn new(session: Arc<Session>) -> Self {
        let (encoder, line) = Default::default();
        Self { session, encoder, line, unconfirmed: 0, copy_ids: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.unconfirmed < UNCONFIRMED_MAX
    }

    /// Sequences a send. It waits only while the log is behind, or to create a topic.
    pub async fn begin(&mut self, command: &Command<'_>, out: &mut Vec<u8>) -> Result<(), Refusal> {
        let (session, names, ticket) = (&self.session, Names::of(command), Ticket::of(command));
        let (caller, topic) = (session.caller(), command.text(names.topic)?);
        let shared = Shared {
            system_flag: command.optional(names.system_flag)?.unwrap_or(0),
            born_at_ms: command.optional(names.born_at_ms)?.map_or(0, i64::cast_unsigned),
            born_host: &session.peer,
            retries: natural(command.optional(names.retries)?).unwrap_or(0),
        };
        let mut batch = Vec::with_capacity(command.body.len() + command.body.len() / 32 + 256);
        let is_batch =
            command.code == request::SEND_BATCH || command.get(names.batch) == Some("true");
        let wishes = if is_batch {
            self.encoder.push_all(&mut batch, shared, command.body)?;
            Default::default()
        } else {
            let flag = command.optional(names.flag)?.unwrap_or(0);
            let properties = command.get(names.properties).unwrap_or_default();
            self.encoder.push(&mut batch, shared, flag, command.body, properties)?
        };
        wishes.reply_to.inspect(|client| session.introduce(client));
        let mut send = v1::SendRequest {
            topic: topic.into(),
            batch: batch.into(),
            queue: natural(command.optional(names.queue)?),
            ..Default::default()
        };
        let id = wishes.id.to_owned();

        if let Some(group) = topic.strip_prefix(RETRY_PREFIX).filter(|_| !is_batch) {
            let retries_max = natural(command.optional(names.retries_max)?);
            let back = SendBack { group: group.into(), wish: Wish::Reject, retries_max };
            if caller.is_last_copy(&back, shared.retries)? {
                let placements = vec![Box::pin(caller.bury_copy(send.batch, &back)).await?];
                self.write(out, &Receipt { ticket, placements, id });
                return Ok(());
            }
            send.queue = None;
        } else if wishes.half && !(shared.retries > 0 && wishes.delayed) {
            let group =
                wishes.producer_group.map_or_else(|| command.text(names.producer_group), Ok)?;
            transactions::offer_checks(session, group)?;
            send.transaction = Some(v1::Transaction {
                producer_group: group.into(),
                check_after_ms: wishes.check_after_seconds.unwrap_or(0).saturating_mul(1000),
            });
        }
        if caller.look(Need::Send(topic), |ledger| ledger.find_topic(topic).is_none())? {
            Sequencer::check_send(&send)?;
            let queues = natural(command.optional(names.queues)?);
            Box::pin(routes::create_on_first_use(caller, topic, queues)).await?;
        }
        let (stored, pending) = caller.send_unnumbered(send, Repeats::Ambiguous).await?.split();
        let receipt = Receipt { ticket, placements: stored.placements, id };
        self.unconfirmed += receipt.messages();
        self.line.push_back((pending, receipt));
        Ok(())
    }

    /// Waits until the oldest send has an outcome. Safe to cancel.
    pub async fn confirmed(&self) {
        if let Some((pending, _)) = self.line.front() {
            // `confirm` reports a failure.
            let mut untimed = pending.clone();
            untimed.sent_at = None;
            let _ = self.session.caller().confirm(untimed).await;
        }
    }

    /// Answers the sends that have an outcome.
    pub fn confirm(&mut self, out: &mut Vec<u8>) {
        let mut stored = 0;
        while let Some((pending, _)) = self.line.front()
            && let Some(outcome) =
                unconstrained(self.session.caller().confirm(pending.clone())).now_or_never()
        {
            let (_, receipt) = self.line.pop_front().expect("it is the first");
            self.unconfirmed -= receipt.messages();
            match outcome {
                Ok(()) => {
                    stored += receipt.messages();
                    self.write(out, &receipt);
                }
                Err(error) => receipt.ticket.refuse(out, &error.into()),
            }
        }
        self.session.front.traffic.sent.add(stored);
    }

    fn write(&mut self, out: &mut Vec<u8>, receipt: &Receipt) {
        let ids = &mut self.copy_ids;
        ids.clear();
        for placement in &receipt.placements {
            for number in (placement.number..).take(placement.count as usize) {
                record::put_copy_id(ids, self.session.store_host, number);
                ids.push(b',');
            }
        }
        ids.pop();
        let first = receipt.placements.first().copied().unwrap_or_default();
        let fields = |out: &mut FieldWriter<'_>| {
            out.plain("msgId", ids);
            out.number("queueId", first.queue);
            out.number("queueOffset", first.offset.unwrap_or(0));
            if !receipt.id.is_empty() {
                out.text("transactionId", &receipt.id);
            }
            out.plain(property::REGION, REGION.as_bytes());
            out.plain(property::TRACE, b"true");
        };
        receipt.ticket.write(out, outcome::SUCCESS, "", fields, &[]);
    }
}

pub(super) async fn back(session: &Session, command: &Command<'_>) -> Answer {
    let sent = async {
        let number = command.required("offset")?;
        let request = SendBack {
            group: command.text("group")?.into(),
            wish: match command.optional::<i32>("delayLevel")?.unwrap_or(0) {
                ..0 => Wish::Reject,
                0 => Wish::BackOff,
                level => Wish::Level(level as u32),
            },
            retries_max: natural(command.optional("maxReconsumeTimes")?),
        };
        let first = (property::FIRST_COPY.into(), record::copy_id(session.store_host, number));
        session.caller().send_back(number, &request, first).await?;
        Ok(Reply::default())
    };
    sent.await.map_err(|refusal: Refusal| refusal.hanging_up(command.mistakes_refusals()))
}

/// A field in which any number below zero means none.
pub fn natural(number: Option<i32>) -> Option<u32> {
    number?.try_into().ok()
}
