//! `apogee bench`: a load generator that uses the SDK as any program would.
//!
//! It runs on one thread, since it often shares a machine with the broker. A figure is printed only
//! after every message behind it has been accounted for.

mod bodies;
mod cleaning;
mod cold;
mod delivery;
mod draining;
mod figures;
mod floor;
mod handlers;
mod priority;
mod queues;
mod receiving;
mod rig;
mod sending;
mod timers;
mod unary;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};

use self::{
    bodies::{Keys, SEQUENCE_BYTES},
    figures::Figures,
    rig::Rig,
};
use super::{Connection, Session, output, signals, values};

const EXAMPLES: &str = "\
Examples:
  apogee bench
  apogee bench many --in-flight 512 --duration 10s
  apogee bench floor --folder /var/lib/apogee
  apogee bench keyed --keys 50 --handler 2ms --json

A run makes topics and groups named bench-*, and removes them. It fails if a message is missing,
repeated, changed or out of its key's order.";

const DEFAULT_SET: [Workload; 6] = {
    use Workload::*;
    [Lone, Many, Bulk, Small, Read, Drain]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Workload {
    /// One confirmed send at a time
    Lone,
    /// What no broker can beat in lone: a sync in --folder and a round trip on loopback
    Floor,
    /// 128 single sends in flight
    Many,
    /// 8 batches of 1,000 in flight
    Bulk,
    /// 8 batches of 4,000 in flight, with 100-byte bodies
    Small,
    /// Read a backlog by offset: two passes from the disk, then cached ones
    Read,
    /// Take a backlog as a group and ack each message, until every ack is durable
    Drain,
    /// From when a message is due, at a fixed --rate, until a reader has it
    Delivery,
    /// Single sends, batches and a drain, with one queue and then spread over --queues
    Queues,
    /// Many and bulk, alone and then while another client reads a backlog from the disk
    Cold,
    /// Drain with order keys
    DrainKeyed,
    /// Send urgent messages past a backlog, then drain one with ten priorities
    Priority,
    /// A pool of workers with a slow handler, in key order
    Keyed,
    /// Keyed, without and then with a failing key's backlog ahead of the rest
    StuckKey,
    /// Cross a backlog without and then with a tag filter that matches 1 in 1,000
    Tag,
    /// Cross a backlog with an SQL filter of two comparisons that matches 1 in 1,000
    Sql,
    /// How late timers fire while many more are pending
    Timers,
    /// 128 transactions in flight, each committed
    Transactions,
    /// Lone and many, before and while the broker rewrites segments that are a third live
    Clean,
    /// Bulk into a new --topic, which is kept
    Fill,
}

impl Workload {
    fn name(self) -> String {
        self.to_possible_value().expect("no workload is hidden").get_name().into()
    }
}

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Without one: lone, many, bulk, small, read and drain
    workload: Option<Workload>,
    /// Bytes in a body [default: 1024; 100 for small and timers]
    #[arg(long, value_name = "BYTES")]
    #[arg(value_parser = value_parser!(u32).range(SEQUENCE_BYTES as i64..=MAX_BATCH_BYTES as i64))]
    size: Option<u32>,
    /// Messages to time [default: about a second's worth, or a few]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_MESSAGES))]
    count: Option<u64>,
    /// Send for this long, in lone, many, bulk, small, transactions or fill
    #[arg(long, conflicts_with = "count", value_parser = values::positive_duration)]
    duration: Option<Duration>,
    /// Unconfirmed sends, batches or transactions
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    in_flight: Option<u32>,
    /// Messages in a batch [default: 1000 or 4000, less if that passes 1 MiB]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    batch: Option<u32>,
    /// Properties on each message
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u32).range(..=65_536))]
    properties: u32,
    /// Queues in the topic [default: 1; 10000 for queues]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    queues: Option<u32>,
    /// Connections that take turns to send, or share a drain
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=65_536))]
    connections: u32,
    /// Groups that each take the whole backlog of a drain
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=65_536))]
    groups: u32,
    /// Make a call for each send, receive and ack, in lone, many, bulk, small or a drain
    #[arg(long)]
    unary: bool,
    /// Messages that a consumer may hold unacked [default: 16384 among a drain's, 4 for each worker]
    #[arg(long, value_name = "N")]
    prefetch: Option<u32>,
    /// Order keys, in the keyed workloads
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u64).range(1..=10_000_000))]
    keys: u64,
    /// Give the nth key an nth of the first key's messages
    #[arg(long)]
    skew: bool,
    /// Handlers that run at once, in keyed and stuck-key
    #[arg(long, value_name = "N", default_value_t = 256)]
    #[arg(value_parser = value_parser!(u32).range(1..=65_536))]
    workers: u32,
    /// How long a handler takes, on average
    #[arg(long, value_name = "DURATION", default_value = "10ms", value_parser = values::duration)]
    handler: Duration,
    /// The stuck key's messages [default: 1000000], or the pending timers [default: 10000000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_MESSAGES))]
    backlog: Option<u64>,
    /// Messages that fall due each second, in delivery and timers
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    rate: u64,
    /// The topic that fill creates
    #[arg(long, required_if_eq("workload", "fill"), value_parser = values::name())]
    topic: Option<String>,
    /// A folder on the broker's disk, where floor writes a temporary file
    #[arg(long, value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Makes floor the far end of its own round trips
    #[arg(long, hide = true)]
    answer: bool,
    /// Print one line of JSON for each result
    #[arg(long)]
    json: bool,
    /// Print a line as each timed phase starts and ends, then wait for a line of input
    #[arg(long, requires = "json")]
    step: bool,
}

/// Checking takes a bit for each message, so this bounds its memory to 512 MiB.
const MAX_MESSAGES: u64 = 1 << 32;
/// A batch is built before the broker can refuse it.
const MAX_BATCH_BYTES: u64 = 1 << 28;

/// The flags whose defaults depend on the workload.
#[derive(Clone, Copy, Debug)]
struct Load {
    size_bytes: usize,
    /// With a `duration`, only an upper bound.
    count: u64,
    duration: Option<Duration>,
    in_flight: usize,
    batch: u64,
    queues: u32,
    connections: usize,
}

impl Load {
    /// As in `many`, with a fifth of the messages so that it takes about as long as batches do.
    fn singles(self) -> Self {
        Self { count: self.count.div_ceil(5), in_flight: 128, batch: 1, ..self }
    }
}

impl Args {
    pub fn run(self, connection: &Connection) -> Result<()> {
        self.check()?;
        if self.workload != Some(Workload::Floor) {
            return connection
                .clone()
                .run(async |session| self.load_broker(connection, session).await);
        }
        let load = self.load(Workload::Floor);
        if self.answer {
            return floor::answer(&self.folder, load);
        }
        let results = floor::measure(&self.folder, load)?;
        if self.json {
            return results.iter().try_for_each(|figures| output::line(figures.to_json()));
        }
        Figures::print_table(&results)
    }

    fn check(&self) -> Result<()> {
        use Workload::*;
        let sends = matches!(self.workload, Some(Lone | Many | Bulk | Small | Transactions | Fill));
        ensure!(sends || self.duration.is_none(), "only sends take --duration; give --count");
        let fills = self.workload == Some(Fill);
        ensure!(fills || self.topic.is_none(), "only fill takes --topic; the rest make their own");
        let drains = matches!(self.workload, Some(Drain | DrainKeyed));
        ensure!(drains || self.groups == 1, "only drain and drain-keyed take --groups");
        let plain = drains || matches!(self.workload, None | Some(Lone | Many | Bulk | Small));
        ensure!(
            plain || self.connections == 1,
            "only lone, many, bulk, small and the drains take --connections"
        );
        ensure!(
            plain && self.workload.is_some() || !self.unary,
            "only lone, many, bulk, small and the drains take --unary"
        );

        let batch_bytes = u64::from(self.batch.unwrap_or(1)) * u64::from(self.size.unwrap_or(1024));
        ensure!(batch_bytes <= MAX_BATCH_BYTES, "a batch may be 256 MiB; lower --batch or --size");
        Ok(())
    }

    async fn load_broker(&self, connection: &Connection, session: &Session) -> Result<()> {
        let mut clients = vec![session.client.clone()];
        for nth in 2..=self.connections {
            let client = connection.builder()?.connect().await;
            clients.push(client.with_context(|| format!("cannot open connection {nth}"))?);
        }
        let stop = signals::stop_token()?;
        let mut results = Vec::new();
        for &workload in self.workload.as_ref().map_or(&DEFAULT_SET[..], std::slice::from_ref) {
            let mut rig = Rig::new(connection, session, &clients, self, self.load(workload));
            let outcome = stop.run_until_cancelled(measure(&mut rig, workload)).await;
            let removal = rig.remove_topics().await;
            outcome.unwrap_or_else(|| Err(anyhow!("interrupted"))).and(removal)?;
            results.append(&mut rig.results);
        }
        if self.json { Ok(()) } else { Figures::print_table(&results) }
    }

    fn keys(&self) -> Keys {
        if self.skew { Keys::Skewed(self.keys) } else { Keys::Even(self.keys) }
    }

    fn load(&self, workload: Workload) -> Load {
        use Workload::*;
        let (size_bytes, count, in_flight, batch) = match workload {
            Lone | Floor => (1024, 5_000, 1, 1),
            Many | Transactions => (1024, 100_000, self.connections.max(128), 1),
            Delivery => (1024, self.rate.saturating_mul(3).min(MAX_MESSAGES), 1, 1000),
            Queues => (1024, 2_000_000, 80, 100),
            Cold => (1024, 2_000_000, 8, 1000),
            Clean => (1024, 3_000_000, 8, 1000),
            Small => (100, 3_000_000, 8, 4000),
            Timers => (100, 50_000, 8, 4000),
            Keyed | StuckKey => (1024, 100_000, 8, 1000),
            Bulk | Read | Drain | DrainKeyed | Priority | Tag | Sql | Fill => {
                (1024, 500_000, 8, 1000)
            }
        };
        let size = self.size.unwrap_or(size_bytes);
        // Larger bodies and more groups get fewer messages, so that a default run moves no more.
        let count = count * u64::from(size_bytes) / u64::from(size.max(size_bytes));
        let count = (count / u64::from(self.groups)).max(1);
        Load {
            size_bytes: size as usize,
            count: self.count.unwrap_or(if self.duration.is_some() { MAX_MESSAGES } else { count }),
            duration: self.duration,
            in_flight: self.in_flight.unwrap_or(in_flight) as usize,
            batch: self.batch.unwrap_or(((1 << 20) / size).clamp(1, batch)).into(),
            queues: self.queues.unwrap_or(if workload == Queues { 10_000 } else { 1 }),
            connections: self.connections as usize,
        }
    }
}

async fn measure(rig: &mut Rig<'_>, workload: Workload) -> Result<()> {
    use Workload::*;
    let name = &workload.name();
    match workload {
        Lone | Many | Bulk | Small | Fill => sending::sends(rig, name).await,
        Transactions => sending::transactions(rig, name).await,
        Read => receiving::read(rig).await,
        Drain => draining::drain(rig, name, None).await,
        DrainKeyed => draining::drain(rig, name, Some(rig.args.keys())).await,
        Delivery => delivery::delivery(rig).await,
        Queues => queues::queues(rig).await,
        Cold => cold::cold(rig).await,
        Floor => unreachable!("the floor is measured without a broker"),
        Priority => priority::priority(rig).await,
        Tag => receiving::tag(rig).await,
        Sql => receiving::sql(rig).await,
        Keyed => handlers::keyed(rig).await,
        StuckKey => handlers::stuck_key(rig).await,
        Clean => cleaning::clean(rig).await,
        Timers => timers::timers(rig).await,
    }
}
