//! `apogee topic export`: what a topic's queues hold now, as the lines that `import` reads.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use apogee_client::proto::{PullRequest, QueueRange, Run};
use apogee_proto::{MessageView, batch, message_id};
use serde::Serialize;

use crate::cli::{
    Session,
    output::{self, count},
    progress::Progress,
    record::{BodyForm, Envelope, Record},
    topic,
};

const PAGE_MESSAGES: u64 = 65_536;
const PAGE_BYTES: u64 = 4 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    name: String,
}

#[derive(Serialize)]
struct Line<'a> {
    /// Tells an import whether order keys still belong in the queues that they had.
    order_queues: u32,
    #[serde(flatten)]
    record: Record<'a>,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<()> {
        let topic = topic::get(session, &self.name).await?;
        let is_terminal = io::stdout().is_terminal();
        let progress =
            if is_terminal { Progress::default() } else { Progress::counting("exported") };
        let (mut broker, mut lines, mut exported) = (session.client.broker(), Vec::new(), 0);
        for &QueueRange { queue, low_offset: mut offset, end_offset, .. } in &topic.queues {
            while offset < end_offset {
                let request = PullRequest {
                    topic: self.name.clone(),
                    queue,
                    offset,
                    max_messages: PAGE_MESSAGES.min(end_offset - offset) as u32,
                    max_bytes: PAGE_BYTES,
                    ..Default::default()
                };
                let incomplete =
                    || format!("the export is incomplete after {}", count(exported, "message"));
                let page = session.call(broker.pull(request)).await.with_context(incomplete)?;
                for run in &page.runs {
                    let added = self.add_lines(&mut lines, run, end_offset, topic.order_queues)?;
                    if is_terminal {
                        lines.split_inclusive(|&byte| byte == b'\n').try_for_each(|line| {
                            output::line(String::from_utf8_lossy(line.trim_ascii_end()))
                        })?;
                    } else {
                        io::stdout().write_all(&lines).map_err(output::write_error)?;
                    }
                    progress.add(added, lines.len());
                    exported += added as u64;
                    lines.clear();
                }
                offset = page.next_offset;
            }
        }
        drop(progress);
        let left_out = [
            (topic.messages.saturating_sub(exported), "expired or deleted message"),
            (topic.pending_timers, "pending timer"),
            (topic.open_transactions, "open transaction"),
        ];
        for (number, noun) in left_out.into_iter().filter(|&(number, _)| number > 0) {
            output::note(format_args!("the export leaves out {}", count(number, noun)));
        }
        Ok(())
    }

    /// Returns how many messages of `run` lie before `end`.
    fn add_lines(
        &self,
        lines: &mut Vec<u8>,
        run: &Run,
        end: u64,
        order_queues: u32,
    ) -> Result<usize> {
        let mut added = 0;
        for ((offset, number), frame) in
            (run.offset..end).zip(run.number..).zip(batch::frames(&run.batch))
        {
            let message = MessageView::parse(frame?.message)?;
            let envelope = Envelope {
                id: &message_id(message.id, number),
                topic: &self.name,
                queue: run.queue,
                offset: Some(offset),
                stored_at_ms: run.stored_at_ms,
                attempt: None,
            };
            let record = Record::new(envelope, &message, BodyForm::Exact);
            serde_json::to_writer(&mut *lines, &Line { order_queues, record })?;
            lines.push(b'\n');
            added += 1;
        }
        Ok(added)
    }
}
