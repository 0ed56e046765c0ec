//! `apogee send`.
//!
//! With `--lines`, one thread reads and encodes while this one keeps batches in flight. A batch is
//! what one read brought, so a slow pipe's line leaves at once and a file leaves in large pieces.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    mem,
    os::unix::ffi::OsStringExt,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use apogee_client::{Batch, Client, Message, PendingBatch, proto::DescribeResponse};
use serde_json::json;
use tokio::{io::AsyncReadExt, sync::mpsc};
use tokio_util::sync::CancellationToken;

use super::{
    Session,
    lines::Lines,
    output::{self, Format, count},
    progress::Progress,
    signals, values,
};

const EXAMPLES: &str = "\
Examples:
  apogee send orders 'order 7 paid' --tag paid --key order-7 --property region=eu
  apogee send orders 'order 7 sent' --order-key customer-12
  apogee send reminders 'call back' --delay 10m
  apogee send images < photo.jpg
  tail -f access.log | apogee send log --lines

It exits 0 only when the broker has confirmed everything. For one message it prints the id.";

const BATCH_BYTES: usize = 1 << 20;
/// Batches that are encoded and wait for room in the SDK's buffer, which is bounded in bytes.
pub const READ_AHEAD_BATCHES: usize = 2;
const BATCHES_IN_FLIGHT: usize = 256;

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Created if it does not exist
    topic: String,
    /// Without it, the body is all of standard input
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Send each line of standard input as a message, blank ones too
    #[arg(long, conflicts_with_all = ["body", "id", "transaction"])]
    lines: bool,
    /// With --lines, leave out lines that hold only white space
    #[arg(long, requires = "lines", conflicts_with = "body")]
    skip_blank: bool,
    /// Store a half message for this producer group, and print its transaction's id
    #[arg(long, value_name = "PRODUCER_GROUP")]
    transaction: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    fields: Fields,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Message")]
struct Fields {
    /// Your own id, in place of the number that the broker gives
    #[arg(long)]
    id: Option<String>,
    /// What tag filters match
    #[arg(long)]
    tag: Option<String>,
    /// A word to find the message by; may be repeated
    #[arg(long)]
    key: Vec<String>,
    /// Messages that share it are delivered in the order they were sent
    #[arg(long, value_name = "KEY", value_parser = values::name())]
    order_key: Option<String>,
    /// Deliver it before those with a smaller one; none counts as 0, and any above 9 as 9
    #[arg(long, value_name = "N")]
    priority: Option<u32>,
    /// What SQL filters test; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::property)]
    property: Vec<(String, String)>,
    /// Pick the queue, which the broker otherwise does
    #[arg(long, value_name = "N")]
    queue: Option<u32>,
    /// Hold it back for this long
    #[arg(long, value_name = "DURATION", group = "due", value_parser = values::duration)]
    delay: Option<Duration>,
    /// Hold it back until this time: 'in 2h', 2030-05-17T09:30:00Z
    #[arg(long, value_name = "TIME", group = "due", value_parser = values::time)]
    deliver_at: Option<SystemTime>,
    /// Hold it back by one of the broker's delay levels, from 1
    #[arg(long, value_name = "N", group = "due", value_parser = clap::value_parser!(u32).range(1..))]
    delay_level: Option<u32>,
    /// Stop delivering it this long after it enters its queue
    #[arg(long, value_name = "DURATION", value_parser = values::positive_duration)]
    ttl: Option<Duration>,
}

impl Fields {
    fn message(self, body: Vec<u8>) -> Result<Message> {
        for (index, (name, _)) in self.property.iter().enumerate() {
            let repeated = self.property[..index].iter().any(|(earlier, _)| earlier == name);
            ensure!(!repeated, "the property {name} is given more than once; keep one value");
        }
        let mut message = Message::new(body);
        message = self.id.into_iter().fold(message, Message::id);
        message = self.tag.into_iter().fold(message, Message::tag);
        message = self.key.into_iter().fold(message, Message::key);
        message = self.order_key.into_iter().fold(message, Message::order_key);
        message = self.priority.into_iter().fold(message, Message::priority);
        message = self.queue.into_iter().fold(message, Message::queue);
        message = self.delay.into_iter().fold(message, Message::delay);
        message = self.deliver_at.into_iter().fold(message, Message::deliver_at);
        message = self.delay_level.into_iter().fold(message, Message::delay_level);
        message = self.ttl.into_iter().fold(message, Message::ttl);
        let properties = self.property.into_iter();
        Ok(properties.fold(message, |message, (name, value)| message.property(name, value)))
    }
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<()> {
        let Self { topic, body, lines, skip_blank, transaction, format, fields } = self;
        let client = &session.client;
        if lines {
            let chunks = read_lines(client, fields.message(Vec::new())?, skip_blank);
            let sent = send_lines(client, &topic, chunks).await?;
            if format.json {
                output::json(&json!({"topic": topic, "sent": sent}))?;
            } else if io::stderr().is_terminal() {
                output::note(format_args!("sent {} to {topic}", count(sent, "message")));
            }
            return Ok(());
        }

        let message = fields.message(match body {
            Some(body) => body.into_vec(),
            None => read_body(client.description().max_message_bytes).await?,
        })?;
        let waiting = Progress::waiting();
        let (id, receipt) = if let Some(producer_group) = transaction {
            let id = client.prepare(&topic, &producer_group, message).await?.to_string();
            (id.clone(), json!({"transaction": id, "topic": topic}))
        } else {
            let sent = client.send(&topic, message).await?;
            let mut receipt = json!({"id": sent.id(), "topic": topic, "queue": sent.queue});
            if let Some(offset) = sent.offset {
                receipt["offset"] = offset.into();
            }
            (sent.id().into(), receipt)
        };
        drop(waiting);
        format.report(id, receipt)
    }
}

async fn read_body(limit_bytes: u64) -> Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        output::note("type the body, then Ctrl-D");
    }
    let (mut input, mut body) = (tokio::io::stdin().take(limit_bytes + 1), Vec::new());
    input.read_to_end(&mut body).await.context("cannot read standard input")?;
    ensure!(
        body.len() as u64 <= limit_bytes,
        "the input is larger than the broker's limit of {limit_bytes} bytes for a message; \
         split it, as --lines does, or start the broker with a larger --max-message-size"
    );
    Ok(body)
}

/// Consecutive lines that travel as one batch.
#[derive(Default)]
pub struct Chunk {
    pub batch: Batch,
    extent: Extent,
}

impl Chunk {
    pub fn has_room(&self, bytes: usize, limits: &DescribeResponse) -> bool {
        self.batch.byte_len() + bytes <= BATCH_BYTES.min(limits.max_request_bytes as usize / 2)
            && self.batch.len() < limits.max_batch_messages as usize
    }

    /// Counts a line that is added to the batch.
    pub fn note(&mut self, number: u64, body_bytes: usize) {
        self.extent = Extent { body_bytes: self.extent.body_bytes + body_bytes, last_line: number };
    }
}

#[derive(Clone, Copy, Default)]
struct Extent {
    body_bytes: usize,
    last_line: u64,
}

type Chunks = mpsc::Receiver<Result<Chunk>>;

/// Starts the thread that makes a copy of `template` of each line of standard input.
fn read_lines(client: &Client, template: Message, skip_blank: bool) -> Chunks {
    let limits = client.description().clone();
    let (sender, chunks) = mpsc::channel(READ_AHEAD_BATCHES);
    thread::spawn(move || {
        let hand_over = |chunk: &mut Chunk| {
            if !chunk.batch.is_empty() {
                // The next one is likely to be of much the same size.
                let batch = Batch::with_capacity(chunk.batch.byte_len() * 9 / 8);
                let full = mem::replace(chunk, Chunk { batch, extent: Extent::default() });
                sender.blocking_send(Ok(full)).ok();
            }
        };
        let mut lines = Lines::new(io::stdin().lock(), limits.max_message_bytes as usize);
        let (mut chunk, mut more) = (Chunk::default(), Ok(true));
        while matches!(more, Ok(true)) && !sender.is_closed() {
            more = lines.read(|number, line| {
                if skip_blank && line.trim_ascii().is_empty() {
                    return;
                }
                if !chunk.has_room(line.len(), &limits) {
                    hand_over(&mut chunk);
                }
                chunk.batch.push_like(&template, line);
                chunk.note(number, line.len());
            });
            hand_over(&mut chunk);
        }
        if let Err(error) = more {
            sender.blocking_send(Err(error.into())).ok();
        }
    });
    chunks
}

/// Returns how many messages were sent, if that is all of them and all are confirmed.
pub async fn send_lines(client: &Client, topic: &str, mut chunks: Chunks) -> Result<u64> {
    let stop = signals::stop_token()?.child_token();
    let (in_flight, answers) = mpsc::channel(BATCHES_IN_FLIGHT);
    let submit = stop.run_until_cancelled(async move {
        while let Some(Chunk { batch, extent }) = chunks.recv().await.transpose()? {
            // Room comes first, so that a stop never loses track of a batch that has left.
            let room = in_flight.reserve().await?;
            room.send((client.submit_batch(topic, batch).await?, extent));
        }
        Ok(())
    });
    let (submitted, tally) = tokio::join!(submit, Tally::collect(answers, &stop));

    let Tally { confirmed, through_line, failure, later_may_be_stored } = tally;
    let cause = match (failure, submitted) {
        (None, Some(Ok(()))) => return Ok(confirmed),
        (Some(error), _) => error.into(),
        (None, Some(Err(error))) => error,
        (None, None) => anyhow!("stopped by a signal before the end of the input"),
    };
    let mut summary = format!("{} confirmed", count(confirmed, "message"));
    if confirmed > 0 {
        summary += &format!(", through line {through_line}");
    }
    if later_may_be_stored {
        summary += ", and some later lines may be stored too";
    }
    Err(cause.context(summary))
}

/// What became of the batches that were submitted.
#[derive(Default)]
struct Tally {
    /// The messages before the first failure.
    confirmed: u64,
    through_line: u64,
    failure: Option<apogee_client::Error>,
    later_may_be_stored: bool,
}

impl Tally {
    /// Awaits every answer, and cancels `stop` at the first failure.
    async fn collect(
        mut answers: mpsc::Receiver<(PendingBatch, Extent)>,
        stop: &CancellationToken,
    ) -> Self {
        let (mut tally, progress) = (Self::default(), Progress::counting("sent"));
        while let Some((pending, extent)) = answers.recv().await {
            match pending.await {
                Ok(sent) if tally.failure.is_none() => {
                    tally.confirmed += sent.len() as u64;
                    tally.through_line = extent.last_line;
                    progress.add(sent.len(), extent.body_bytes);
                }
                Ok(_) => tally.later_may_be_stored = true,
                Err(error) => {
                    tally.later_may_be_stored |= error.is_outcome_unknown();
                    tally.failure.get_or_insert(error);
                    stop.cancel();
                }
            }
        }
        tally
    }
}
