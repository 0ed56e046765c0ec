//! `apogee message`.

use std::time::SystemTime;

use anyhow::Result;
use apogee_client::proto::{
    Cursor, FindMessagesRequest, Found, History, find_messages_request::By, found::State,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    Session,
    output::{self, Format, Table},
    record::{self, BodyFlag, BodyForm},
    values,
};

const EXAMPLES: &str = "\
Examples:
  apogee message find --id order-7-paid
  apogee message find orders --key customer-12
  apogee message find orders --offset 0 --queue 0 --limit 5
  apogee message find orders --time '10m ago' --json";

/// How much of a body is shown to people.
const PREVIEW_BYTES: usize = 1024;

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Find messages by id, key, offset or time, with their history in each group
    #[command(after_help = EXAMPLES)]
    Find {
        /// Where to look. A search by id or key may leave it out
        topic: Option<String>,
        #[command(flatten)]
        search: Search,
        /// The queue that --offset counts in
        #[arg(long, value_name = "N", default_value_t = 0, conflicts_with_all = ["id", "key", "time"])]
        queue: u32,
        /// Show at most this many [default: 1 for --offset, else 32]
        #[arg(long, value_name = "N", value_parser = values::list_limit())]
        limit: Option<u32>,
        #[command(flatten)]
        style: Style,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub struct Search {
    /// Every copy of the message with this id
    #[arg(long)]
    id: Option<String>,
    /// Messages with this lookup key
    #[arg(long)]
    key: Option<String>,
    /// Messages from this offset on
    #[arg(long, value_name = "N", requires = "topic")]
    offset: Option<u64>,
    /// Messages stored at or after this time: '10m ago', 2030-05-17T09:30:00Z
    #[arg(long, requires = "topic", value_parser = values::time)]
    time: Option<SystemTime>,
}

/// How found messages are printed.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Style {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    body: BodyFlag,
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let Self::Find { topic, search: Search { id, key, offset, time }, queue, limit, style } =
            self;
        let limit = limit.unwrap_or(if offset.is_some() { 1 } else { 32 });
        let by = (id.map(By::Id).or(key.map(By::Key)))
            .or(offset.map(|offset| By::Offset(Cursor { queue, offset })))
            .or(time.map(|time| By::TimeMs(values::epoch_ms(time))));
        let request = FindMessagesRequest { topic: topic.unwrap_or_default(), by, limit };
        let found = session.call(session.client.admin().find_messages(request)).await?.messages;
        style.print_all(&found)?;
        if found.is_empty() {
            output::note("no message matches");
        } else if found.len() == limit as usize && offset.is_none() {
            output::note("there may be more; see --limit");
        }
        Ok(())
    }
}

impl Style {
    pub fn print(self, found: &Found) -> Result<()> {
        if self.format.json {
            return output::json(&to_json(found, self.body.form()));
        }
        fields(found, self.body.form()).print()?;
        histories(&found.groups).print_section()
    }

    fn print_all(self, messages: &[Found]) -> Result<()> {
        if self.format.json {
            let values = messages.iter().map(|found| to_json(found, self.body.form()));
            return output::json(&values.collect());
        }
        for (index, found) in messages.iter().enumerate() {
            if index > 0 {
                output::line("")?;
            }
            self.print(found)?;
        }
        Ok(())
    }
}

fn state(found: &Found) -> String {
    output::word(found.state().as_str_name(), "STATE_")
}

fn fate(history: &History) -> String {
    output::word(history.fate().as_str_name(), "FATE_")
}

fn fields(found: &Found, form: BodyForm) -> Table {
    let stored = found.message.clone().unwrap_or_default();
    let message = stored.message.unwrap_or_default();
    let mut fields = Table::default();
    fields.field("id", stored.id);
    fields.field("state", state(found));
    fields.field("topic", stored.topic);
    fields.field("queue", stored.queue);
    if let State::Queued | State::Cleared = found.state() {
        fields.field("offset", stored.offset);
    }
    fields.field("stored", output::time(stored.stored_at_ms));
    if found.due_at_ms > 0 {
        fields.field("due", output::time(found.due_at_ms));
    }
    fields.field("tag", &message.tag);
    fields.field("keys", message.keys.join(", "));
    fields.field("order key", &message.order_key);
    if let Some(priority) = message.priority {
        fields.field("priority", priority);
    }
    for (name, value) in &message.properties {
        fields.field("property", format_args!("{name}={value}"));
    }
    if let Some(origin) = &message.origin {
        let place = format!("{}, queue {}, offset {}", origin.topic, origin.queue, origin.offset);
        fields.field("came from", place);
        fields.field("failed in", format!("{} {}", origin.group, origin.member).trim_end());
        fields.field("reason", record::reason(origin));
        fields.field("attempts", origin.attempts);
    }
    fields.field("codec", record::codec(message.codec).unwrap_or_default());
    fields.field("size", output::count(message.body.len() as u64, "byte"));
    fields.field("body", preview(&message.body, form));
    fields
}

fn preview(body: &[u8], form: BodyForm) -> String {
    if form == BodyForm::Base64 {
        BASE64_STANDARD.encode(body)
    } else if body.len() > PREVIEW_BYTES {
        output::escape(&body[..PREVIEW_BYTES]) + "... (--json and --base64 show all)"
    } else {
        output::escape(body)
    }
}

fn histories(groups: &[History]) -> Table {
    let header = ["GROUP", "MEMBER", "FATE", "FAILURES", "LAST FAILURE", "HOLDER"];
    let mut table = Table::with_header(&header);
    for history in groups {
        let History { group, member, failed_at_ms, holder, .. } = history;
        let last = failed_at_ms.last().copied().map(output::time).unwrap_or_default();
        table.row(&[group, member, &fate(history), &failed_at_ms.len(), &last, holder]);
    }
    table
}

fn to_json(found: &Found, form: BodyForm) -> Value {
    let stored = found.message.clone().unwrap_or_default();
    let mut value = match found.state() {
        State::Queued | State::Cleared => record::queued(&stored, form),
        _ => record::unqueued(&stored, form),
    };
    value["state"] = state(found).into();
    if found.due_at_ms > 0 {
        value["due_at_ms"] = found.due_at_ms.into();
    }
    let groups = found.groups.iter().map(|history| {
        json!({
            "group": history.group,
            "member": Some(&history.member).filter(|member| !member.is_empty()),
            "fate": fate(history),
            "failed_at_ms": history.failed_at_ms,
            "holder": Some(&history.holder).filter(|holder| !holder.is_empty()),
        })
    });
    value["groups"] = groups.collect();
    value
}
