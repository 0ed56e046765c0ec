//! Accounts for every message of a soak.
//!
//! A topic's messages are numbered from 0, and all of a message follows from its number. So a
//! reader needs only a flag for each number, however long the run.

use std::sync::Arc;

use parking_lot::Mutex;

/// One in so many messages is large.
const LARGE_EVERY: u64 = 4999;

/// The number, and padding of a size that the number picks.
pub fn body(number: u64) -> String {
    let is_large = number % LARGE_EVERY == LARGE_EVERY - 1;
    let padding = if is_large { 1 << 20 } else { number * 7919 % 2000 };
    let letter = char::from(b'a' + (number % 26) as u8);
    format!("{number} {}", letter.to_string().repeat(padding as usize))
}

/// The number of a message, whose body must be intact.
pub fn number_of(bytes: &[u8]) -> u64 {
    let digits = bytes.split(|&byte| byte == b' ').next().unwrap();
    let number = str::from_utf8(digits).unwrap().parse().unwrap();
    assert!(bytes == body(number).as_bytes(), "the body of message {number} has changed");
    number
}

/// Ten keys at a time, and ever new ones, so that whatever is kept for a key shows as growth.
pub fn order_key(number: u64) -> String {
    format!("key-{}-{}", number / 200, number % 10)
}

fn before_in_key(number: u64) -> Option<u64> {
    (number % 200 >= 10).then(|| number - 10)
}

/// Whether a reader should get the message with some number.
pub type Wants = fn(u64) -> bool;

/// What was sent to one topic.
#[derive(Debug)]
pub struct Book {
    pub topic: &'static str,
    /// How many numbers are taken. A sender takes more only once these are confirmed.
    sent: Mutex<u64>,
    accounts: Mutex<Vec<Arc<Account>>>,
}

/// What one reader has finished. It must get each message that it wants once, and no other.
#[derive(Debug)]
pub struct Account {
    name: String,
    wants: Wants,
    finished: Mutex<Vec<bool>>,
}

impl Book {
    pub fn new(topic: &'static str) -> Arc<Self> {
        Arc::new(Self { topic, sent: Mutex::default(), accounts: Mutex::default() })
    }

    pub fn take_numbers(&self, count: u64) -> std::ops::Range<u64> {
        let mut sent = self.sent.lock();
        *sent += count;
        *sent - count..*sent
    }

    pub fn account(&self, reader: &str, wants: Wants) -> Arc<Account> {
        let name = format!("{reader} on {}", self.topic);
        let account = Arc::new(Account { name, wants, finished: Mutex::default() });
        self.accounts.lock().push(account.clone());
        account
    }

    /// The first message that some reader has yet to finish.
    pub fn first_debt(&self) -> Option<String> {
        let sent = *self.sent.lock();
        self.accounts.lock().iter().find_map(|account| {
            let finished = account.finished.lock();
            let is_owed = |&number: &u64| {
                (account.wants)(number) && finished.get(number as usize) != Some(&true)
            };
            Some(format!("{} never got message {}", account.name, (0..sent).find(is_owed)?))
        })
    }

    /// How many messages were sent, and how many times one was finished.
    pub fn totals(&self) -> (u64, u64) {
        let finished = |account: &Arc<Account>| {
            account.finished.lock().iter().filter(|&&finished| finished).count() as u64
        };
        (*self.sent.lock(), self.accounts.lock().iter().map(finished).sum())
    }
}

impl Account {
    pub fn finish(&self, body: &[u8]) -> u64 {
        let (number, name) = (number_of(body), &self.name);
        assert!((self.wants)(number), "{name} got message {number}, which is not for it");
        let mut finished = self.finished.lock();
        let length = finished.len().max(number as usize + 1);
        finished.resize(length, false);
        let again = std::mem::replace(&mut finished[number as usize], true);
        assert!(!again, "{name} got message {number} twice");
        number
    }

    pub fn finish_in_order(&self, body: &[u8]) {
        if let Some(before) = before_in_key(self.finish(body)) {
            assert!(self.finished.lock()[before as usize], "{}: {before} was overtaken", self.name);
        }
    }
}
