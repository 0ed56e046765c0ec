//! What one run has. Each leaves out some faults and features, so that the rest go deeper.

use std::time::Duration;

use apogee_broker::engine::Settings;
use apogee_proto::v1::{self, filter::Kind};
use apogee_storage::{FlushMode, Options};

use crate::{faults::Fault, scheduler::dice, world::millis};

/// Read by groups, and deleted soon after.
pub const ORDERS: &str = "orders";
/// Read by broadcast members.
pub const PRICES: &str = "prices";
/// Read by no group, so it stays among what is deleted, and the cleaner must rewrite it.
pub const ARCHIVE: &str = "archive";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Shared,
    ByKey,
    ByQueue,
    Pull,
}

/// A group, or a broadcast member.
#[derive(Debug)]
pub struct Reader {
    pub topic: &'static str,
    pub group: String,
    pub member: String,
    pub mode: Mode,
    /// Any filter wants the red messages.
    pub filter: Option<v1::Filter>,
    pub lease: Duration,
    pub max_attempts: u32,
    pub consumers: usize,
}

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    pub workers: usize,
    pub options: Options,
    pub settings: Settings,
    pub election_timeout: Duration,
    pub sync_us_max: u64,
    pub disk_bytes: u64,
    pub late_packet_chance: f64,
    pub faults: Vec<Fault>,
    /// For how long faults come and producers send.
    pub storm: Duration,
    /// The settings of [`ORDERS`].
    pub orders: v1::TopicSettings,
    pub producers: usize,
    /// About how many requests each producer makes.
    pub requests: u32,
    pub body_bytes_max: usize,
    /// The chance that a consumer does anything but ack.
    pub mischief: f64,
    pub readers: Vec<Reader>,
}

pub fn one_of<T: Clone>(choices: &[T]) -> T {
    choices[dice().usize(..choices.len())].clone()
}

impl Plan {
    pub fn draw(nodes: usize) -> Self {
        let is_async = nodes == 1 && dice().u8(..4) == 0;
        let groups = (0..dice().usize(1..=3)).map(|nth| Reader::draw(ORDERS, nth));
        let members = (0..one_of(&[0, 0, 2])).map(|nth| Reader::draw(PRICES, nth));
        let plain = v1::TopicSettings {
            queues: Some(dice().u32(1..=3)),
            retention_ms: Some(one_of(&[1, 300, 1500])),
            ..v1::TopicSettings::default()
        };
        let limited = [
            plain,
            v1::TopicSettings { quota_bytes: Some(150 << 10), ..plain },
            v1::TopicSettings { max_bytes: Some(20 << 10), ..plain },
            v1::TopicSettings { max_age_ms: Some(300), ..plain },
            v1::TopicSettings { ttl_ms: Some(300), ..plain },
        ];
        let fits = |fault: &Fault| nodes > 1 || !fault.needs_set();
        Self {
            nodes,
            workers: one_of(&[1, 1, 2]),
            options: Options {
                segment_bytes: 64 << 10,
                flush: if is_async { FlushMode::Async } else { FlushMode::Sync },
                tail_cache_bytes: one_of(&[0, 32 << 10, 16 << 20]),
                checkpoint_log_bytes: one_of(&[16 << 10, 64 << 20]),
                checkpoint_index_bytes: one_of(&[8 << 10, 4 << 20]),
                ..Options::default()
            },
            settings: Settings {
                check_after: millis(50..500),
                check_interval: millis(200..600),
                checks_max: 1000,
                ..Settings::default()
            },
            election_timeout: Duration::from_millis(one_of(&[300, 500])),
            sync_us_max: one_of(&[300, 3000, 20_000]),
            disk_bytes: 64 << 20,
            late_packet_chance: one_of(&[0.0, 0.05, 0.3]),
            faults: Fault::ALL.into_iter().filter(fits).filter(|_| dice().bool()).collect(),
            storm: if nodes == 1 { millis(1000..4000) } else { millis(3000..8000) },
            orders: one_of(&[plain, one_of(&limited)]),
            producers: dice().usize(1..=3),
            requests: one_of(&[6, 12, 24]),
            body_bytes_max: one_of(&[100, 4000, 12_000]),
            mischief: one_of(&[0.0, 0.05, 0.25]),
            readers: groups.chain(members).collect(),
        }
    }

    pub fn is_async(&self) -> bool {
        self.options.flush == FlushMode::Async
    }

    pub fn may_fill(&self) -> bool {
        self.faults.contains(&Fault::FullDisk)
    }

    /// Whether `topic` may lose messages that a reader has yet to finish.
    pub fn may_drop(&self, topic: &str) -> bool {
        let v1::TopicSettings { max_bytes, max_age_ms, ttl_ms, .. } = self.orders;
        match topic {
            ORDERS => max_bytes.or(max_age_ms).or(ttl_ms).is_some(),
            // A broadcast member holds nothing back from a short disk.
            _ => self.may_fill(),
        }
    }

    /// How long a message of [`ORDERS`] stays at least.
    pub fn least_age_ms(&self) -> u64 {
        let v1::TopicSettings { retention_ms, max_age_ms, max_bytes, quota_bytes, .. } =
            self.orders;
        let is_pressed = self.may_fill() || max_bytes.or(quota_bytes).is_some();
        retention_ms.into_iter().chain(max_age_ms).min().filter(|_| !is_pressed).unwrap_or(0)
    }

    pub fn topics(&self) -> Vec<&'static str> {
        let has_prices = self.readers.iter().any(|reader| reader.topic == PRICES);
        [ORDERS, ARCHIVE].into_iter().chain(has_prices.then_some(PRICES)).collect()
    }
}

impl Reader {
    fn draw(topic: &'static str, nth: usize) -> Self {
        let is_broadcast = topic == PRICES;
        let modes = [Mode::Shared, Mode::ByKey, Mode::ByKey, Mode::ByQueue, Mode::Pull];
        let mode = if is_broadcast { Mode::ByKey } else { one_of(&modes) };
        let filters = [Kind::Tags("red".into()), Kind::Sql("colour = 'red'".into())];
        let is_filtered = !is_broadcast && dice().u8(..3) == 0;
        Self {
            topic,
            group: if is_broadcast { "caches".into() } else { format!("group-{nth}") },
            member: if is_broadcast { format!("member-{nth}") } else { String::new() },
            mode,
            filter: is_filtered.then(|| v1::Filter { kind: Some(one_of(&filters)) }),
            lease: if is_broadcast { Duration::from_millis(300) } else { millis(100..600) },
            max_attempts: if is_broadcast { 0 } else { one_of(&[0, 0, 2]) },
            consumers: if mode == Mode::Pull { 1 } else { dice().usize(1..=2) },
        }
    }

    pub fn name(&self) -> &str {
        if self.member.is_empty() { &self.group } else { &self.member }
    }

    pub fn order(&self) -> v1::Order {
        match self.mode {
            Mode::Shared | Mode::Pull => v1::Order::None,
            Mode::ByKey => v1::Order::Key,
            Mode::ByQueue => v1::Order::Queue,
        }
    }
}
