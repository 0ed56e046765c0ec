//! Sequences a producer's batch, unless it is a retry.

use apogee_proto::v1;
use apogee_storage::{Run, TopicId};

use super::Sequencer;
use crate::engine::{
    Error, QueueKind, Result,
    clock::later,
    index,
    ledger::Recall,
    limits::{self, OPEN_TRANSACTIONS_MAX, PRODUCER_BYTES_MAX},
    record::{Change, Fingerprint, Opened, PartStart, Seen, Sent},
};

impl Sequencer {
    /// Logs the runs of a checked batch, and says where those of each queue begin. A transaction
    /// comes with the user who opens it.
    pub fn send(
        &mut self,
        topic: TopicId,
        mut runs: Vec<Run>,
        any_queue: bool,
        sequence: Option<v1::Sequence>,
        transaction: Option<(v1::Transaction, &str)>,
    ) -> Result<Vec<PartStart>> {
        let digest = digest(topic, &runs);
        if let Some(v1::Sequence { producer, number, .. }) = &sequence {
            let number = *number;
            match self.ahead.recall(producer, number) {
                Recall::New => {}
                Recall::Stored { digest: first, starts } if first == digest => {
                    return Ok(starts.into());
                }
                Recall::Stored { .. } => {
                    return Err(Error::SequenceReused { producer: producer.clone(), number });
                }
                Recall::Forgotten => {
                    return Err(Error::SequenceForgotten { producer: producer.clone(), number });
                }
            }
        }
        let (starts, mut changes) =
            self.place_and_open(topic, &mut runs, any_queue, transaction)?;
        changes.extend(sequence.map(|v1::Sequence { producer, number, oldest_unconfirmed }| {
            Change::Sent(Sent {
                producer,
                sequence: number,
                oldest_unconfirmed,
                digest,
                starts: starts.clone(),
            })
        }));
        self.log_stamped(topic, runs, changes.into_iter().collect());
        Ok(starts)
    }

    /// As [`Self::send`], unless a send with this fingerprint came within its window.
    pub fn send_unless_seen(
        &mut self,
        topic: TopicId,
        mut runs: Vec<Run>,
        any_queue: bool,
        transaction: Option<(v1::Transaction, &str)>,
        (fingerprint, window_ms): (Fingerprint, u64),
    ) -> Result<Vec<PartStart>> {
        if let Some(starts) = self.ahead.recall_seen(fingerprint, self.time) {
            return Ok(starts.into());
        }
        let (starts, changes) = self.place_and_open(topic, &mut runs, any_queue, transaction)?;
        let until_ms = self.time.0.saturating_add(window_ms);
        let seen = Seen { fingerprint, until_ms, starts: starts.clone() };
        self.log_stamped(topic, runs, changes.into_iter().chain([Change::Seen(seen)]).collect());
        Ok(starts)
    }

    /// What makes a send the repeat of another: the same ids and bodies, whichever queue it names.
    ///
    /// Clients reuse an id with a new body, and for a consumer's retry, so neither is a repeat. Nor
    /// is a message without an id.
    pub fn fingerprint(topic: TopicId, runs: &[Run]) -> Option<Fingerprint> {
        let mut hasher = xxhash_rust::xxh3::Xxh3::with_seed(topic.0.into());
        // Equal fingerprints mean equal parts, so that one send's starts fit the other.
        for (nth, part) in runs.chunk_by(|one, next| one.queue == next.queue).enumerate() {
            let held = match QueueKind::of(part[0].queue) {
                QueueKind::Halves(_) => 2,
                kind => kind.is_held().into(),
            };
            for encoded in part.iter().flat_map(|run| index::encodings(&run.bytes)) {
                let message = index::view(encoded);
                let (id, body) = (message.id.as_bytes(), message.body);
                if id.is_empty() {
                    return None;
                }
                let retries = message.retries as usize;
                for fact in [nth, held, retries, id.len(), body.len()] {
                    hasher.update(&(fact as u64).to_le_bytes());
                }
                hasher.update(id);
                hasher.update(body);
            }
        }
        let hash = hasher.digest128();
        Some(Fingerprint { high: (hash >> 64) as u64, low: hash as u64 })
    }

    /// As [`Self::place`], with the changes that open a transaction for each message, if asked.
    fn place_and_open(
        &mut self,
        topic: TopicId,
        runs: &mut [Run],
        any_queue: bool,
        transaction: Option<(v1::Transaction, &str)>,
    ) -> Result<(Vec<PartStart>, Vec<Change>)> {
        if transaction.is_some() && self.ahead.transactions().len() >= OPEN_TRANSACTIONS_MAX {
            return Err(Error::LimitReached {
                what: "open transactions",
                limit: OPEN_TRANSACTIONS_MAX,
                remedy: "settle some; `apogee transaction ls` lists them",
            });
        }
        let starts = self.place(topic, runs, any_queue)?;
        let mut changes = Vec::new();
        if let Some((transaction, user)) = transaction {
            let check_after = match transaction.check_after_ms {
                0 => self.settings.check_after,
                ms => std::time::Duration::from_millis(ms),
            };
            changes.extend(runs.iter().map(|run| {
                debug_assert!(matches!(QueueKind::of(run.queue), QueueKind::Halves(_)));
                Change::Opened(Opened {
                    topic: topic.0,
                    start: PartStart {
                        queue: run.queue.0,
                        offset: run.offset,
                        number: run.number.0,
                    },
                    count: run.count,
                    producer_group: transaction.producer_group.clone(),
                    user: user.into(),
                    checks: 0,
                    check_at_ms: later(self.time, check_after).0,
                })
            }));
        }
        Ok((starts, changes))
    }

    /// Gives a send's runs their queue, offsets and numbers.
    fn place(
        &mut self,
        topic: TopicId,
        runs: &mut [Run],
        any_queue: bool,
    ) -> Result<Vec<PartStart>> {
        self.ahead.topic(topic).expect("the caller found it").check_writable()?;
        self.check_room(topic, runs)?;
        if any_queue {
            let queue = self.next_queue(topic);
            runs.iter_mut().for_each(|run| run.queue.0 += queue);
        }
        Ok(self.stamp(topic, runs))
    }

    /// Checks what a send asks for besides its batch.
    pub fn check_send(request: &v1::SendRequest) -> Result<()> {
        limits::check_topic_name(&request.topic)?;
        if request.topic.starts_with(limits::DEAD_LETTER_PREFIX) {
            return Err(Error::InvalidArgument(format!(
                "only the broker sends to {:?}; to dead-letter a message, reject it",
                request.topic
            )));
        }
        if let Some(sequence) = &request.sequence
            && !(1..=PRODUCER_BYTES_MAX).contains(&sequence.producer.len())
        {
            return Err(Error::InvalidArgument(format!(
                "a sequence needs a producer name of 1 to {PRODUCER_BYTES_MAX} bytes, such as a UUID"
            )));
        }
        let producer_group =
            request.transaction.as_ref().map(|transaction| &transaction.producer_group);
        producer_group.map_or(Ok(()), |name| limits::check_group_name("producer group", name))
    }

    fn next_queue(&mut self, topic: TopicId) -> u32 {
        let queues = self.ahead.topic(topic).expect("the caller found it").write_queues();
        if queues == 1 {
            return 0;
        }
        let next = self.rotation.entry(topic).or_default();
        std::mem::replace(next, (*next + 1) % queues) % queues
    }
}

fn digest(topic: TopicId, runs: &[Run]) -> u32 {
    let mut digest = xxhash_rust::xxh3::xxh3_64(&topic.0.to_le_bytes());
    for run in runs {
        let facts = u64::from(run.queue.0) << 32 | u64::from(run.crc);
        digest = xxhash_rust::xxh3::xxh3_64_with_seed(&facts.to_le_bytes(), digest);
    }
    digest as u32
}
