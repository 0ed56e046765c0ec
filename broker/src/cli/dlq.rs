//! `apogee dlq`.

use anyhow::{Result, bail, ensure};
use apogee_broker::engine::limits::DEAD_LETTER_PREFIX;
use apogee_client::proto::{
    DeadLettersRequest, FindMessagesRequest, Found, ListDeadLettersRequest, StoredMessage,
    find_messages_request::By, found::State,
};
use serde_json::{Value, json};

use super::{
    Session,
    confirm::Confirmation,
    message,
    output::{self, Format, ListFormat, Listed, Table, count},
    record::{self, BodyForm},
    values,
};

const EXAMPLES: &str = "\
Examples:
  apogee dlq ls billing
  apogee dlq info billing order-7-paid
  apogee dlq redrive billing order-7-paid
  apogee dlq redrive billing --all
  apogee dlq purge billing --all";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// List a group's dead letters, oldest first and without their bodies
    Ls {
        group: String,
        /// List at most this many
        #[arg(long, value_name = "N", default_value_t = 100)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
        limit: u32,
        #[command(flatten)]
        format: ListFormat,
    },
    /// Show one dead letter, with its body and where it came from
    Info {
        group: String,
        id: String,
        #[command(flatten)]
        style: message::Style,
    },
    /// Return dead letters to their group alone, with a fresh retry count
    Redrive {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        format: Format,
    },
    /// Drop dead letters
    Purge {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, clap::Args)]
pub struct Letters {
    group: String,
    /// The ids that `dlq ls` printed
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// Every dead letter of the group
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

impl From<Letters> for DeadLettersRequest {
    fn from(Letters { group, ids, all }: Letters) -> Self {
        Self { group, ids, all }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.client.admin();
        match self {
            Self::Ls { group, limit, format } => {
                let (letters, total) = list(session, &group, limit).await?;
                format.print(&letters, total)
            }
            Self::Info { group, id, style } => {
                let Some(letter) = find(session, &group, &id).await? else {
                    bail!(
                        "group {group} has no dead letter {id}; `apogee dlq ls {group}` lists them"
                    );
                };
                style.print(&letter)
            }
            Self::Redrive { letters, format } => redrive(session, letters, format).await,
            Self::Purge { letters, confirmation, format } => {
                let group = letters.group.clone();
                let target = match letters.ids.as_slice() {
                    [] => count(list(session, &group, 1).await?.1, "dead letter"),
                    [id] => format!("the dead letter {id}"),
                    ids => count(ids.len() as u64, "dead letter"),
                };
                confirmation.ask(&format!("drop {target} of group {group}")).await?;
                let request = DeadLettersRequest::from(letters);
                let purged = session.call(admin.purge_dead_letters(request)).await?.messages;
                let sentence = format!("purged {} of group {group}", count(purged, "dead letter"));
                format.report(sentence, json!({"purged": purged}))
            }
        }
    }
}

/// The oldest `limit` dead letters without their bodies, and how many there are in all.
async fn list(session: &Session, group: &str, limit: u32) -> Result<(Vec<Letter>, u64)> {
    let (mut letters, mut from_offset) = (Vec::new(), 0);
    loop {
        let wanted = (limit - letters.len() as u32).min(values::MAX_LISTED);
        let request = ListDeadLettersRequest { group: group.into(), from_offset, limit: wanted };
        let page = session.call(session.client.admin().list_dead_letters(request)).await?;
        for mut letter in page.letters {
            // A body would keep its whole page in memory.
            letter.message.get_or_insert_default().body = Default::default();
            letters.push(Letter(letter));
        }
        match page.next_offset {
            Some(next) if letters.len() < limit as usize => from_offset = next,
            _ => return Ok((letters, page.total)),
        }
    }
}

/// The newest dead letter with this id. A search alone would also find the copies of letters that
/// were redriven or purged, which stay in the topic.
async fn find(session: &Session, group: &str, id: &str) -> Result<Option<Found>> {
    let mut admin = session.client.admin();
    if list(session, group, 1).await?.1 == 0 {
        return Ok(None);
    }
    let (topic, by) = (format!("{DEAD_LETTER_PREFIX}{group}"), Some(By::Id(id.into())));
    let request = FindMessagesRequest { topic, by, limit: values::MAX_LISTED };
    let copies = session.call(admin.find_messages(request)).await?.messages;
    Ok(copies.into_iter().rfind(|copy| copy.state() == State::Queued))
}

async fn redrive(session: &Session, letters: Letters, format: Format) -> Result<()> {
    let group = letters.group.clone();
    let request = DeadLettersRequest::from(letters);
    let done = session.call(session.client.admin().redrive(request)).await?;
    let skipped =
        done.skipped.iter().map(|letter| json!({"id": letter.id, "reason": letter.reason}));
    let summary = json!({
        "redriven": done.redriven,
        "skipped_count": done.skipped_count,
        "skipped": Value::from_iter(skipped),
    });
    let redriven = count(done.redriven, "dead letter");
    format.report(format_args!("redrove {redriven} to group {group}"), summary)?;
    if !format.json {
        let mut table = Table::with_header(&["SKIPPED", "REASON"]);
        done.skipped.iter().for_each(|letter| table.row(&[&letter.id, &letter.reason]));
        table.print_section()?;
    }
    ensure!(done.skipped_count == 0, "skipped {}", count(done.skipped_count, "dead letter"));
    Ok(())
}

struct Letter(StoredMessage);

impl Listed for Letter {
    const HEADER: &[&str] = &["ID", "TOPIC", "REASON", "ATTEMPTS", "DIED", "TAG", "KEYS"];

    fn name(&self) -> String {
        self.0.id.clone()
    }

    fn add_row(&self, table: &mut Table) {
        let message = self.0.message.clone().unwrap_or_default();
        let origin = message.origin.unwrap_or_default();
        table.row(&[
            &self.0.id,
            &origin.topic,
            &record::reason(&origin),
            &origin.attempts,
            &output::time(self.0.stored_at_ms),
            &message.tag,
            &message.keys.join(", "),
        ]);
    }

    fn to_json(&self) -> Value {
        record::queued(&self.0, BodyForm::Omitted)
    }
}
