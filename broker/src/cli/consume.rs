//! `apogee consume`.
//!
//! A batch is acked only once all of its bytes are written, and whatever is not acked goes back to
//! the group with no attempt counted. Writes happen on another thread, so that leases are renewed
//! however long the reader of the output takes.

use std::{future::pending, ops::Deref, time::Duration};

use anyhow::{Context, Result};
use apogee_client::{
    DeliveryBatch, ErrorCode, Reader, Received, Start, Subscription, proto::DescribeRequest,
};
use tokio::time::sleep;

use super::{
    OutputClosed, Session, group, output,
    printer::Printer,
    progress::Progress,
    record::BodyFlag,
    session::has_code,
    signals, topic,
    values::{self, FilterFlags, Order},
};

const EXAMPLES: &str = "\
Examples:
  apogee consume orders
  apogee consume orders --group billing --idle 2s
  apogee consume orders --from '10m ago' --count 5 --json
  apogee consume orders --tag 'paid || sent'
  apogee consume prices --group caches --member east";

/// How much output to aim for in one write. It is also about the most that is printed twice when
/// the command is stopped in the middle of one.
const WRITE_BYTES: usize = 256 << 10;
const DEFAULT_PREFETCH: u32 = 16_384;
/// How long a write that has begun may take after a signal.
const STOP_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Need not exist yet
    topic: String,
    /// Take messages for this group, and ack each once it is printed. Without it, only look
    #[arg(long)]
    group: Option<String>,
    /// Where a looker or a new group starts: earliest, latest, offset:N, or a time such as
    /// '10m ago' or 2030-05-17T09:30:00Z [default: earliest]
    #[arg(long, value_name = "PLACE", value_parser = values::place)]
    from: Option<Start>,
    /// Exit after this many messages, and take no more than that
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit after this long without a message
    #[arg(long, value_name = "DURATION", value_parser = values::positive_duration)]
    idle: Option<Duration>,
    #[command(flatten)]
    filter: FilterFlags,
    /// Print each message as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    body: BodyFlag,
    /// Broadcast: each name has its own progress in the group, and so gets every message
    #[arg(long, value_name = "NAME", requires = "group", value_parser = values::name())]
    member: Option<String>,
    /// The order of a new group; an existing one must already have it [new group: key]
    #[arg(long, requires = "group")]
    order: Option<Order>,
    /// The most messages to hold unacked; lower it to share a small backlog with other members
    #[arg(long, value_name = "N", requires = "group", default_value_t = DEFAULT_PREFETCH)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    prefetch: u32,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<()> {
        let is_absent = topic::get(session, &self.topic)
            .await
            .is_err_and(|error| has_code(&error, ErrorCode::NotFound));
        let mut source = self.open(session).await?;
        if is_absent {
            let name = &self.topic;
            output::note(match self.group {
                Some(_) => format!("there was no topic {name}, so it has been created"),
                None => format!("there is no topic {name} yet; waiting for it"),
            });
        }
        let printed = self.print(session, &mut source).await;
        if let Source::Group(subscription) = source {
            let unconfirmed = "some acks are not confirmed, so their messages may come again";
            subscription.close().await.context(unconfirmed)?;
        }
        printed
    }

    async fn open(&self, session: &Session) -> Result<Source> {
        let (filter, start) = (self.filter.filter(), self.from.unwrap_or_default());
        let Some(name) = &self.group else {
            let reader = session.client.read(&self.topic).filter(filter).start(start).await?;
            return Ok(Source::Look(reader));
        };
        if self.from.is_some()
            && let Ok(found) = group::get(session, name).await
            && group::subscription(&found, &self.topic, self.member.as_deref()).is_some()
        {
            output::note(format_args!(
                "group {name} goes on where it was, whatever --from says; \
                 `apogee group seek` moves it"
            ));
        }
        let join = session.client.subscribe(&self.topic, name).filter(filter).start(start);
        let mut join = join.prefetch(self.prefetch).max_age(Duration::MAX);
        join = self.member.iter().fold(join, |join, member| join.member(member));
        join = self.order.into_iter().fold(join, |join, order| join.order(order.into()));
        join = self.count.into_iter().fold(join, |join, count| join.limit(count));
        Ok(Source::Group(join.await?))
    }

    async fn print(&self, session: &Session, source: &mut Source) -> Result<()> {
        let stop = signals::stop_token()?;
        let mut printer = Printer::new(self.json, self.body.form())?;
        // On a terminal, the messages themselves are the progress.
        let progress =
            if printer.is_terminal() { Progress::default() } else { Progress::counting("printed") };
        let (mut remaining, mut batch_messages) = (self.count.unwrap_or(u64::MAX), 1);
        while remaining > 0 {
            let idle = async {
                let Some(idle) = self.idle else { return pending().await };
                sleep(idle).await;
            };
            let batch = tokio::select! {
                biased;
                () = stop.cancelled() => break,
                () = printer.closed() => return Err(OutputClosed.into()),
                batch = source.next(batch_messages.min(remaining) as usize) => batch?,
                () = idle => return check_broker(session).await,
            };
            let written = tokio::select! {
                written = printer.print(&batch) => written.map(Some),
                () = async { stop.cancelled().await; sleep(STOP_GRACE).await } => Ok(None),
            };
            let Ok(Some(written_bytes)) = written else {
                batch.release().await?;
                return written.map(drop);
            };
            progress.add(batch.len(), written_bytes);
            remaining -= batch.len() as u64;
            batch_messages = (WRITE_BYTES * batch.len()).div_ceil(written_bytes) as u64;
            batch.ack().await?;
        }
        Ok(())
    }
}

/// The SDK reconnects in silence, and a broker that is gone must not pass for an empty topic.
async fn check_broker(session: &Session) -> Result<()> {
    let answer = session.call(session.client.broker().describe(DescribeRequest {})).await;
    let gone = || format!("no message came because {} does not answer", session.server());
    answer.map(drop).with_context(gone)
}

enum Source {
    Look(Reader),
    Group(Subscription),
}

impl Source {
    /// Waits for a message, and takes up to `max`. Cancelling the call loses nothing.
    async fn next(&mut self, max: usize) -> Result<Batch> {
        let batch = match self {
            Self::Look(reader) => reader.next_batch(max).await.map(|next| next.map(Batch::Seen)),
            Self::Group(group) => group.next_batch(max).await.map(|next| next.map(Batch::Leased)),
        };
        Ok(batch.unwrap_or(Err(apogee_client::Error::Closed))?)
    }
}

enum Batch {
    Seen(Vec<Received>),
    Leased(DeliveryBatch),
}

impl Batch {
    async fn ack(self) -> Result<()> {
        let Self::Leased(batch) = self else { return Ok(()) };
        Ok(batch.ack().await?)
    }

    async fn release(self) -> Result<()> {
        let Self::Leased(batch) = self else { return Ok(()) };
        Ok(batch.release().await?)
    }
}

impl Deref for Batch {
    type Target = [Received];

    fn deref(&self) -> &[Received] {
        match self {
            Self::Seen(messages) => messages,
            Self::Leased(batch) => batch,
        }
    }
}
