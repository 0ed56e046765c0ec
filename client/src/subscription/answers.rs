//! The answers that the broker has not confirmed, oldest first, with neighbours joined into ranges.
//!
//! Invariant: the first `written` entries are on the current stream, split among `settles` in
//! order. An ack stays until it is confirmed, refused or void, however many streams that takes.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use crate::{
    Error, Result,
    proto::{self, Answer, Outcome},
};

/// Keeps a request far below the broker's limit on size.
const MAX_ANSWERS_PER_SETTLE: usize = 8192;

pub(super) type Confirmation = oneshot::Receiver<Result<()>>;

#[derive(Debug)]
struct Entry {
    answer: Answer,
    serial: u64,
    watchers: Vec<oneshot::Sender<Result<()>>>,
}

impl Entry {
    fn finish(self, result: &Result<()>) {
        self.watchers.into_iter().for_each(|watcher| _ = watcher.send(result.clone()));
    }
}

#[derive(Debug, Default)]
pub(super) struct Answers {
    entries: VecDeque<Entry>,
    written: usize,
    /// The id and the number of entries of each unconfirmed request.
    settles: VecDeque<(u64, usize)>,
    last_serial: u64,
    last_id: u64,
}

impl Answers {
    /// Adds an answer, and returns the serial number of the entry that holds it.
    pub fn push(&mut self, answer: Answer) -> u64 {
        if self.has_unwritten()
            && let Some(Entry { answer: last, .. }) = self.entries.back_mut()
            && answer
                == (Answer {
                    offset: last.offset + u64::from(last.count),
                    count: answer.count,
                    ..*last
                })
        {
            last.count += answer.count;
        } else {
            self.last_serial += 1;
            self.entries.push_back(Entry {
                answer,
                serial: self.last_serial,
                watchers: Vec::new(),
            });
        }
        self.last_serial
    }

    /// Asks to be told what becomes of the answer just pushed.
    pub fn watch_newest(&mut self) -> Confirmation {
        let (watcher, confirmation) = oneshot::channel();
        self.entries.back_mut().expect("an answer was just pushed").watchers.push(watcher);
        confirmation
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_unwritten(&self) -> bool {
        self.written < self.entries.len()
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn is_finished_through(&self, serial: u64) -> bool {
        self.entries.front().is_none_or(|oldest| oldest.serial > serial)
    }

    /// The next request. Without answers, it asks for no confirmation.
    pub fn write(&mut self, generation: u64) -> proto::Settle {
        let unwritten = self.entries.range(self.written..).take(MAX_ANSWERS_PER_SETTLE);
        let answers: Vec<_> = unwritten.map(|entry| entry.answer).collect();
        let mut settle = proto::Settle { generation, answers, ..Default::default() };
        if !settle.answers.is_empty() {
            self.last_id += 1;
            settle.id = self.last_id;
            self.written += settle.answers.len();
            self.settles.push_back((settle.id, settle.answers.len()));
        }
        settle
    }

    /// Applies the broker's confirmation, and returns why it refused an ack, if it did.
    pub fn settled(&mut self, settled: proto::Settled) -> Result<Option<Error>> {
        let Some(&(_, count)) = self.settles.front().filter(|(id, _)| *id == settled.id) else {
            return Ok(None);
        };
        let mut results = vec![Ok(()); count];
        for refusal in settled.refusals {
            let error = Error::from(refusal.error.unwrap_or_default());
            if error.is_transient() {
                return Err(error);
            }
            if let Some(result) = results.get_mut(refusal.index as usize) {
                *result = Err(error);
            }
        }
        self.settles.pop_front();
        self.written -= count;
        let mut failure = None;
        for (entry, result) in self.entries.drain(..count).zip(results) {
            if entry.answer.outcome() == Outcome::Ack && failure.is_none() {
                failure = result.clone().err();
            }
            entry.finish(&result);
        }
        Ok(failure)
    }

    /// The stream ended, and the broker took its messages back. Only acks still say something.
    pub fn rewind(&mut self) {
        self.written = 0;
        self.settles.clear();
        self.entries.retain(|entry| entry.answer.outcome() == Outcome::Ack);
    }

    /// Gives up every answer, and returns whether there was an ack among them.
    pub fn void(&mut self, error: &Error) -> bool {
        self.rewind();
        let (had_acks, result) = (!self.is_empty(), Err(error.clone()));
        self.entries.drain(..).for_each(|entry| entry.finish(&result));
        had_acks
    }
}
