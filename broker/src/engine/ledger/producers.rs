//! The latest requests of each producer, so that a retry is stored once.
//!
//! When memory runs short, the producer that has been quiet longest is forgotten. Its retry would
//! then be stored again, which is the safe way to be wrong.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use crate::engine::record::{PartStart, Sent};

const PRODUCERS_MAX: usize = 65_536;
const REQUESTS_PER_PRODUCER_MAX: usize = 1024;
/// Of all remembered [`PartStart`]s.
const STARTS_MAX: usize = 1 << 19;

#[derive(Clone, Debug, Default)]
pub struct Producers {
    by_name: foldhash::HashMap<Arc<str>, Producer>,
    by_last_use: BTreeMap<u64, Arc<str>>,
    starts: usize,
}

#[derive(Clone, Debug)]
struct Producer {
    last_use: u64,
    forgotten_below: u64,
    /// Ascending by sequence.
    requests: VecDeque<Request>,
}

#[derive(Clone, Debug)]
struct Request {
    sequence: u64,
    digest: u32,
    starts: Box<[PartStart]>,
}

#[derive(Debug)]
pub enum Recall<'a> {
    New,
    Stored { digest: u32, starts: &'a [PartStart] },
    Forgotten,
}

impl Producers {
    pub fn recall(&self, name: &str, sequence: u64) -> Recall<'_> {
        let Some(producer) = self.by_name.get(name) else { return Recall::New };
        match producer.requests.binary_search_by_key(&sequence, |request| request.sequence) {
            Ok(place) => {
                let Request { digest, starts, .. } = &producer.requests[place];
                Recall::Stored { digest: *digest, starts }
            }
            Err(_) if sequence < producer.forgotten_below => Recall::Forgotten,
            Err(_) => Recall::New,
        }
    }

    pub fn remember(&mut self, sent: Sent) {
        let now = self.by_last_use.last_key_value().map_or(0, |(&latest, _)| latest + 1);
        let known = self.by_name.get(&*sent.producer);
        let name = known.and_then(|producer| self.by_last_use.remove(&producer.last_use));
        let name = name.unwrap_or_else(|| sent.producer.into());
        self.by_last_use.insert(now, name.clone());

        let new =
            || Producer { last_use: now, forgotten_below: 0, requests: VecDeque::with_capacity(1) };
        let Producer { last_use, forgotten_below, requests } =
            self.by_name.entry(name).or_insert_with(new);
        *last_use = now;
        *forgotten_below = sent.oldest_unconfirmed.min(sent.sequence).max(*forgotten_below);
        self.starts += sent.starts.len();
        let place = requests.partition_point(|request| request.sequence <= sent.sequence);
        requests.insert(
            place,
            Request { sequence: sent.sequence, digest: sent.digest, starts: sent.starts.into() },
        );
        while requests.len() > REQUESTS_PER_PRODUCER_MAX || requests[0].sequence < *forgotten_below
        {
            let oldest = requests.pop_front().expect("there are some");
            *forgotten_below = (oldest.sequence + 1).max(*forgotten_below);
            self.starts -= oldest.starts.len();
        }

        while self.by_name.len() > PRODUCERS_MAX || self.starts > STARTS_MAX {
            let (_, name) = self.by_last_use.pop_first().expect("there are some");
            let quietest = self.by_name.remove(&name).expect("it is listed");
            self.starts -=
                quietest.requests.iter().map(|request| request.starts.len()).sum::<usize>();
        }
    }

    /// The records that build this, quietest producer first.
    pub fn snapshot(&self) -> impl Iterator<Item = Sent> {
        self.by_last_use.values().flat_map(|name| {
            let producer = &self.by_name[name];
            producer.requests.iter().map(|request| Sent {
                producer: name.to_string(),
                sequence: request.sequence,
                oldest_unconfirmed: producer.forgotten_below,
                digest: request.digest,
                starts: request.starts.to_vec(),
            })
        })
    }
}

impl PartialEq for Producers {
    fn eq(&self, other: &Self) -> bool {
        self.snapshot().eq(other.snapshot())
    }
}
