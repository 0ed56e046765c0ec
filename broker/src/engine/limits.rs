//! The settings and fixed limits that requests are checked against.
//!
//! Names and property sizes follow RocketMQ's limits, so that any message fits any front end.

use std::time::Duration;

use apogee_proto::v1::Order;

use super::{Error, Result, retention::Retention};

pub const TOPIC_NAME_BYTES_MAX: usize = 127;
/// Leaves room for the prefix of the group's own topics.
const GROUP_NAME_BYTES_MAX: usize = 120;
pub const CLIENT_NAME_BYTES_MAX: usize = 255;
pub const PRODUCER_BYTES_MAX: usize = 64;

pub const ID_BYTES_MAX: usize = 128;
pub const ORDER_KEY_BYTES_MAX: usize = 255;
pub const BORN_HOST_BYTES_MAX: usize = 255;
pub const PROPERTIES_MAX: usize = 128;
/// Of the tag, the keys and the properties together, with a separator after each piece of text. The
/// rest of the 32,767 bytes that Remoting allows is for the id, the order key and the broker's own.
pub const PROPERTY_BYTES_MAX: usize = 30 << 10;
/// Of a topic's attributes together.
pub const ATTRIBUTE_BYTES_MAX: usize = 4 << 10;
/// Of all of a message's encoding but its body.
pub const ENVELOPE_BYTES_MAX: usize = 64 << 10;
pub const BATCH_MESSAGES_MAX: usize = apogee_proto::ITEMS_MAX;

/// Of the items in one list.
pub const LISTED_MAX: u64 = 1000;
pub const LISTED_DEFAULT: u64 = 32;
/// A list of whole messages stops at about this size.
pub const LISTED_BYTES_MAX: usize = 16 << 20;

pub const QUEUES_MAX: u32 = 65_536;
pub const SUBSCRIPTIONS_MAX: usize = 1_000_000;
pub const OPEN_TRANSACTIONS_MAX: usize = 1_000_000;

pub const LEASE_MIN: Duration = Duration::from_millis(10);
/// Also the age past which a lease cannot be renewed, and the longest wait before a retry.
pub const LEASE_MAX: Duration = Duration::from_hours(12);
pub const BACKOFF_STEPS_MAX: usize = 64;
const WAIT_MAX: Duration = Duration::from_mins(5);

pub const DEAD_LETTER_PREFIX: &str = "%DLQ%";
pub const RETRY_PREFIX: &str = "%RETRY%";

/// What the operator chooses at start-up. Settings decide which entries are made, never how an
/// entry is applied, so they may differ between starts.
#[derive(Clone, Debug)]
pub struct Settings {
    pub message_bytes_max: usize,
    pub topics_max: usize,
    pub groups_max: usize,
    pub delay_max: Duration,
    pub delay_levels: Vec<Duration>,
    /// The age of an undecided transaction at its first check.
    pub check_after: Duration,
    pub check_interval: Duration,
    /// Unanswered checks before a transaction is parked.
    pub checks_max: u32,
    /// For topics that do not set their own.
    pub retention: Retention,
}

impl Default for Settings {
    fn default() -> Self {
        let seconds = [1, 5, 10, 30].map(Duration::from_secs);
        let minutes = (1..=10).chain([20, 30, 60, 120]).map(Duration::from_mins);
        Self {
            message_bytes_max: 4 << 20,
            topics_max: 100_000,
            groups_max: 100_000,
            delay_max: Duration::from_hours(400 * 24),
            delay_levels: seconds.into_iter().chain(minutes).collect(),
            check_after: Duration::from_secs(6),
            check_interval: Duration::from_secs(30),
            checks_max: 15,
            retention: Retention::default(),
        }
    }
}

impl Settings {
    /// The largest encoded request. It leaves room to read a message that is somewhat too large,
    /// and so to refuse it by name.
    pub fn request_bytes_max(&self) -> usize {
        self.message_bytes_max + (12 << 20)
    }
}

pub fn check_topic_name(name: &str) -> Result<()> {
    check_name("topic", name, TOPIC_NAME_BYTES_MAX)
}

/// `kind` is "group", or something else that is named like one.
pub fn check_group_name(kind: &'static str, name: &str) -> Result<()> {
    check_name(kind, name, GROUP_NAME_BYTES_MAX)
}

fn check_name(kind: &'static str, name: &str, bytes_max: usize) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-%|".contains(&byte);
    if (1..=bytes_max).contains(&name.len()) && name.bytes().all(allowed) {
        return Ok(());
    }
    Err(Error::InvalidName { kind, name: abridged(name), bytes_max })
}

/// Refuses a tag that no filter could name.
#[inline]
pub fn check_tag(tag: &str) -> std::result::Result<(), String> {
    if tag.contains('|') || tag.trim().len() != tag.len() {
        let tag = abridged(tag);
        return Err(format!(
            "no tag filter could match the tag {tag:?}; leave out '|' and spaces at either end"
        ));
    }
    Ok(())
}

/// A user's text, cut to a length that fits in an error.
pub fn abridged(text: &str) -> String {
    match text.char_indices().nth(140) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

/// A duration for people. Days are its largest unit, as months and years vary.
pub fn spelled(duration: Duration) -> String {
    let days = duration.as_secs() / 86_400;
    let rest = humantime::format_duration(duration - Duration::from_hours(days * 24));
    let whole = format!("{days}day{}", if days == 1 { "" } else { "s" });
    match (days, rest.get_ref().is_zero()) {
        (0, _) => rest.to_string(),
        (_, true) => whole,
        (_, false) => format!("{whole} {rest}"),
    }
}

/// Refuses an order that this version does not know, as no other could stand in for it.
pub fn check_order(order: i32) -> Result<Order> {
    Order::try_from(order).map_err(|_| {
        Error::InvalidArgument(format!("there is no order {order}; choose key, queue or none"))
    })
}

/// Checks a lease time that a request or a group's settings ask for.
pub fn check_lease(lease_ms: u64) -> Result<Duration> {
    check_duration("the lease", lease_ms, LEASE_MIN, LEASE_MAX)
}

/// Checks how long a message is to wait for a retry.
pub fn check_retry_delay(delay_ms: u64) -> Result<Duration> {
    check_duration("the wait before a retry", delay_ms, Duration::ZERO, LEASE_MAX)
}

/// Checks how long a call asks to wait for messages.
pub fn check_wait(wait_ms: u64) -> Result<Duration> {
    check_duration("the wait", wait_ms, Duration::ZERO, WAIT_MAX)
}

fn check_duration(what: &str, ms: u64, min: Duration, max: Duration) -> Result<Duration> {
    let duration = Duration::from_millis(ms);
    if (min..=max).contains(&duration) {
        return Ok(duration);
    }
    let [duration, min, max] = [duration, min, max].map(spelled);
    Err(Error::InvalidArgument(format!("{what} is {duration}; choose one from {min} to {max}")))
}

/// A count that a request asks for, where 0 stands for `default`.
pub fn check_count(what: &str, count: u64, default: u64, max: u64) -> Result<u64> {
    match count {
        0 => Ok(default),
        _ if count <= max => Ok(count),
        _ => Err(Error::InvalidArgument(format!("{what} is {count}; choose at most {max}"))),
    }
}
