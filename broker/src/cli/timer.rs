//! `apogee timer`.

use anyhow::Result;
use apogee_client::proto::{CancelTimerRequest, ListTimersRequest, Timer};
use serde_json::{Value, json};

use super::{
    Session,
    confirm::Confirmation,
    output::{self, Format, ListFormat, Listed, Table},
    record::{self, BodyForm},
    values,
};

const EXAMPLES: &str = "\
Examples:
  apogee send reminders 'call back' --delay 2h --id call-7
  apogee timer ls reminders
  apogee timer count
  apogee timer cancel call-7";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// List pending timers, soonest first
    Ls {
        /// Only those of this topic
        topic: Option<String>,
        /// List at most this many
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = values::list_limit())]
        limit: u32,
        #[command(flatten)]
        format: ListFormat,
    },
    /// Count pending timers
    Count {
        /// Only those of this topic
        topic: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Drop a delayed message before it falls due
    Cancel {
        /// The id that `send` printed
        id: String,
        /// Look only in this topic
        #[arg(long, value_parser = values::name())]
        topic: Option<String>,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        format: Format,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.client.admin();
        match self {
            Self::Ls { topic, limit, format } => {
                let request = ListTimersRequest { topic: topic.unwrap_or_default(), limit };
                let list = session.call(admin.list_timers(request)).await?;
                format.print(&list.timers, list.pending)
            }
            Self::Count { topic, format } => {
                let request = ListTimersRequest { topic: topic.unwrap_or_default(), limit: 0 };
                let pending = session.call(admin.list_timers(request)).await?.pending;
                format.report(pending, json!({"pending": pending}))
            }
            Self::Cancel { id, topic, confirmation, format } => {
                confirmation.ask(&format!("drop the delayed message {id}")).await?;
                let request =
                    CancelTimerRequest { id: id.clone(), topic: topic.unwrap_or_default() };
                session.call(admin.cancel_timer(request)).await?;
                format.report(format_args!("cancelled timer {id}"), json!({"cancelled": id}))
            }
        }
    }
}

impl Listed for Timer {
    const HEADER: &[&str] = &["ID", "TOPIC", "DUE", "TAG", "KEYS"];

    fn name(&self) -> String {
        self.message.clone().unwrap_or_default().id
    }

    fn add_row(&self, table: &mut Table) {
        let stored = self.message.clone().unwrap_or_default();
        let message = stored.message.unwrap_or_default();
        let (due, keys) = (output::time(self.due_at_ms), message.keys.join(", "));
        table.row(&[&stored.id, &stored.topic, &due, &message.tag, &keys]);
    }

    fn to_json(&self) -> Value {
        let mut timer =
            record::unqueued(&self.message.clone().unwrap_or_default(), BodyForm::Omitted);
        timer["due_at_ms"] = self.due_at_ms.into();
        timer
    }
}
