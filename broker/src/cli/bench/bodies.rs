//! What is sent, and the proof that it arrived.
//!
//! A body is its sequence number followed by random bytes that the number selects, so a receiver
//! can check any message without remembering it. Its order key is scattered by [`Keys::of`].

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use apogee_client::proto;
use bytes::Bytes;

pub const SEQUENCE_BYTES: usize = size_of::<u64>();
/// As large as a batch, so that no batch repeats itself, and small enough to stay in a CPU's cache.
const NOISE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Bodies {
    noise: Bytes,
    size_bytes: usize,
    properties: BTreeMap<String, String>,
}

impl Bodies {
    pub fn new(size_bytes: usize, properties: u32) -> Self {
        let mut noise = vec![0; NOISE_BYTES + size_bytes];
        fastrand::Rng::new().fill(&mut noise);
        let property = |nth| (format!("name-{nth}"), format!("value-{nth}"));
        let properties = (0..properties).map(property).collect();
        Self { noise: noise.into(), size_bytes, properties }
    }

    /// What every message has besides its body, if anything.
    pub fn template(&self) -> Option<proto::Message> {
        let properties = Some(&self.properties).filter(|all| !all.is_empty())?.clone();
        Some(proto::Message { properties, ..Default::default() })
    }

    pub fn message(&self, sequence: u64) -> proto::Message {
        proto::Message { body: self.make(sequence).into(), ..self.template().unwrap_or_default() }
    }

    pub fn make(&self, sequence: u64) -> Vec<u8> {
        let mut body = vec![0; self.size_bytes];
        self.overwrite(&mut body, sequence);
        body
    }

    /// Turns one body into another, with no allocation.
    pub fn overwrite(&self, body: &mut [u8], sequence: u64) {
        body[..SEQUENCE_BYTES].copy_from_slice(&sequence.to_le_bytes());
        body[SEQUENCE_BYTES..].copy_from_slice(self.filler(sequence));
    }

    /// Checks only the length, which costs a timed receiver next to nothing.
    pub fn sequence(&self, body: &[u8]) -> Result<u64> {
        let head = body.first_chunk().filter(|_| body.len() == self.size_bytes);
        let head = head.with_context(|| format!("a body arrived with {} bytes", body.len()))?;
        Ok(u64::from_le_bytes(*head))
    }

    /// Checks every byte.
    pub fn verified_sequence(&self, body: &[u8]) -> Result<u64> {
        let sequence = self.sequence(body)?;
        let intact = body[SEQUENCE_BYTES..] == *self.filler(sequence);
        ensure!(intact, "message {sequence} arrived with other bytes than were sent");
        Ok(sequence)
    }

    fn filler(&self, sequence: u64) -> &[u8] {
        let length = self.size_bytes - SEQUENCE_BYTES;
        &self.noise[(sequence as usize).wrapping_mul(length) % NOISE_BYTES..][..length]
    }
}

/// Accepts each sequence below `count` once, and those of one key only in order.
#[derive(Debug)]
pub struct Tally {
    seen: Vec<u64>,
    count: u64,
    missing: u64,
    /// For each message, how far back the last one of its key lies, or 0. Empty without keys.
    gaps: Vec<u32>,
}

/// How many order keys there are, and how messages fall on them.
#[derive(Clone, Copy, Debug)]
pub enum Keys {
    Even(u64),
    /// By Zipf's law: the nth key gets about an nth of what the first gets.
    Skewed(u64),
}

impl Keys {
    /// The key of a message, as if drawn at random.
    pub fn of(self, sequence: u64) -> u64 {
        let draw = xxhash_rust::xxh3::xxh3_64(&sequence.to_le_bytes());
        match self {
            Self::Even(keys) => draw % keys,
            Self::Skewed(keys) => {
                let rank = ((keys + 1) as f64).powf(draw as f64 / u64::MAX as f64);
                (rank as u64).min(keys) - 1
            }
        }
    }
}

impl Tally {
    pub fn new(count: u64, keys: Option<Keys>) -> Self {
        let mut latest = foldhash::HashMap::default();
        let mut gap = |sequence, keys: Keys| {
            latest.insert(keys.of(sequence), sequence).map_or(0, |last| (sequence - last) as u32)
        };
        let gaps = keys.map(|keys| (0..count).map(|sequence| gap(sequence, keys)).collect());
        let seen = vec![0; count.div_ceil(64) as usize];
        Self { seen, count, missing: count, gaps: gaps.unwrap_or_default() }
    }

    pub fn record(&mut self, sequence: u64) -> Result<()> {
        ensure!(sequence < self.count, "message {sequence} arrived, but was not expected");
        ensure!(!self.has(sequence), "message {sequence} arrived twice");
        self.check_turn(sequence)?;
        self.seen[sequence as usize / 64] |= 1 << (sequence % 64);
        self.missing -= 1;
        Ok(())
    }

    /// Fails unless the previous message of the same key has been recorded.
    pub fn check_turn(&self, sequence: u64) -> Result<()> {
        if let Some(&gap @ 1..) = self.gaps.get(sequence as usize) {
            let previous = sequence - u64::from(gap);
            ensure!(self.has(previous), "message {sequence} overtook {previous} of the same key");
        }
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.missing == 0
    }

    fn has(&self, sequence: u64) -> bool {
        self.seen.get(sequence as usize / 64).is_some_and(|word| word >> (sequence % 64) & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_names_its_sequence_and_any_change_is_caught() {
        let bodies = Bodies::new(100, 0);
        for sequence in 11_390..11_400 {
            let body = bodies.make(sequence);
            assert_eq!(bodies.verified_sequence(&body).unwrap(), sequence);
            assert!(bodies.sequence(&body[1..]).is_err());
            for at in [0, 1, SEQUENCE_BYTES, body.len() - 1] {
                let mut changed = body.clone();
                changed[at] ^= 1;
                assert!(bodies.verified_sequence(&changed).is_err(), "byte {at}");
            }
        }
    }

    #[test]
    fn skewed_keys_put_a_tenth_of_the_messages_on_the_first_of_a_thousand() {
        let keys: Vec<_> = (0..10_000).map(|sequence| Keys::Skewed(1000).of(sequence)).collect();
        assert!((900..1100).contains(&keys.iter().filter(|&&key| key == 0).count()));
        assert!((900..1000).contains(keys.iter().max().unwrap()));
    }

    #[test]
    fn a_tally_is_complete_only_with_each_message_once() {
        let mut tally = Tally::new(130, None);
        (1..130).rev().for_each(|sequence| tally.record(sequence).unwrap());
        assert!(tally.record(64).is_err());
        assert!(tally.record(130).is_err());
        assert!(!tally.is_complete());
        tally.record(0).unwrap();
        assert!(tally.is_complete());
    }

    #[test]
    fn a_tally_lets_keys_pass_each_other_but_not_themselves() {
        let of_key = |key| (0..20).filter(move |&sequence| Keys::Even(2).of(sequence) == key);
        let mut tally = Tally::new(20, Some(Keys::Even(2)));
        of_key(1).chain(of_key(0).take(1)).for_each(|sequence| tally.record(sequence).unwrap());
        assert!(tally.record(of_key(0).nth(2).unwrap()).is_err());
    }
}
