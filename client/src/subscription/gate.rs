//! The messages that have arrived and that the application has not taken.
//!
//! Invariant: a key is in `keys` exactly while one message of it, its head, is ready or with the
//! application. Its later messages wait there, so two of one key are never out apart from each
//! other. Among the ready messages, the one that arrived first leaves first.

use std::collections::{BTreeMap, VecDeque, hash_map::Entry};

use foldhash::HashMap;

use crate::Received;

/// A message's part in the order of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// No order applies.
    Free,
    /// It holds the key with this hash.
    Head(u64),
    /// It follows its key's head, or left in the same batch as the head.
    Follower,
}

#[derive(Debug)]
pub(super) struct Item {
    pub message: Received,
    pub lease: u64,
    pub role: Role,
    arrival: u64,
}

#[derive(Debug, Default)]
pub(super) struct Gate {
    /// Ready since they arrived.
    ready: VecDeque<Item>,
    /// Ready since their key was freed, by arrival.
    freed: BTreeMap<u64, Item>,
    keys: HashMap<u64, VecDeque<Item>>,
    arrivals: u64,
}

impl Gate {
    pub fn push(&mut self, message: Received, lease: u64, key: Option<u64>) {
        self.arrivals += 1;
        let item = |role| Item { message, lease, role, arrival: self.arrivals };
        match key.map(|key| self.keys.entry(key)) {
            None => self.ready.push_back(item(Role::Free)),
            Some(Entry::Occupied(waiting)) => waiting.into_mut().push_back(item(Role::Follower)),
            Some(Entry::Vacant(free)) => {
                self.ready.push_back(item(Role::Head(*free.key())));
                free.insert(VecDeque::new());
            }
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty() || !self.freed.is_empty()
    }

    pub fn pop(&mut self) -> Option<Item> {
        match self.freed.first_entry() {
            Some(freed) if self.ready.front().is_none_or(|next| *freed.key() < next.arrival) => {
                Some(freed.remove())
            }
            _ => self.ready.pop_front(),
        }
    }

    /// Takes up to `max` messages in the order they arrived, perhaps several of one key.
    pub fn pop_batch(&mut self, max: usize) -> Vec<Item> {
        let mut items = Vec::with_capacity(max.min(self.ready.len() + self.freed.len()));
        // The next message of each key that the batch holds, by arrival.
        let mut followers = BTreeMap::new();
        while items.len() < max {
            let next_ready =
                [self.ready.front().map(|next| &next.arrival), self.freed.keys().next()];
            let next_ready = next_ready.into_iter().flatten().min().copied().unwrap_or(u64::MAX);
            let (item, key) = match followers.first_entry() {
                Some(follower) if *follower.key() < next_ready => {
                    let key = follower.remove();
                    (self.keys.get_mut(&key).and_then(VecDeque::pop_front), Some(key))
                }
                _ => (self.pop(), None),
            };
            let Some(item) = item else { break };
            if let Some(key) = if let Role::Head(key) = item.role { Some(key) } else { key }
                && let Some(next) = self.keys[&key].front()
                && next.shares_fate(item.lease, item.message.queue())
            {
                followers.insert(next.arrival, key);
            }
            items.push(item);
        }
        items
    }

    /// The head of `key` is done with: lets the next message out.
    pub fn free(&mut self, key: u64) {
        let Entry::Occupied(mut waiting) = self.keys.entry(key) else { return };
        match waiting.get_mut().pop_front() {
            Some(next) => {
                _ = self.freed.insert(next.arrival, Item { role: Role::Head(key), ..next })
            }
            None => _ = waiting.remove(),
        }
    }

    /// Drops the messages that the broker takes back when the head of `key` fails, and counts them.
    pub fn drop_followers(&mut self, key: u64, lease: u64, queue: u32) -> u32 {
        let Some(waiting) = self.keys.get_mut(&key) else { return 0 };
        let before = waiting.len();
        waiting.retain(|item| !item.shares_fate(lease, queue));
        (before - waiting.len()) as u32
    }

    /// Drops every message. Keys whose head is with the application stay taken.
    pub fn clear(&mut self) {
        self.keys.values_mut().for_each(VecDeque::clear);
        while let Some(item) = self.pop() {
            if let Role::Head(key) = item.role {
                self.keys.remove(&key);
            }
        }
    }
}

impl Item {
    fn shares_fate(&self, lease: u64, queue: u32) -> bool {
        self.lease == lease && self.message.queue() == queue
    }
}
