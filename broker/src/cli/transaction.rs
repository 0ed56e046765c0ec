//! `apogee transaction`.
//!
//! Ids are strings in JSON: they have 63 bits, and many JSON readers round numbers past 53.

use anyhow::Result;
use apogee_client::proto::{ListTransactionsRequest, OpenTransaction, RecheckRequest};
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
  id=$(apogee send orders 'order 7 paid' --transaction checkout)
  apogee transaction ls
  apogee transaction commit $id
  apogee transaction ls --parked --names | xargs -rn1 apogee transaction recheck";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// List undecided transactions, oldest first
    Ls {
        /// Only those of this topic
        topic: Option<String>,
        /// Only those whose checks have run out
        #[arg(long)]
        parked: bool,
        /// List at most this many
        #[arg(long, value_name = "N", default_value_t = 100, value_parser = values::list_limit())]
        limit: u32,
        #[command(flatten)]
        format: ListFormat,
    },
    /// Deliver a transaction's message. The first decision is final
    Commit(Target),
    /// Drop a transaction's message. The first decision is final
    Rollback {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Start a transaction's checks over, so that its producers are asked again
    Recheck(Target),
}

#[derive(Debug, clap::Args)]
pub struct Target {
    /// The id that `send --transaction` or `transaction ls` printed
    id: u64,
    #[command(flatten)]
    format: Format,
}

impl Target {
    fn report(&self, state: &str) -> Result<()> {
        let sentence = format!("transaction {} is {}", self.id, state.replace('_', " "));
        self.format.report(sentence, json!({"transaction": self.id.to_string(), "state": state}))
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.client.admin();
        match self {
            Self::Ls { topic, parked, limit, format } => {
                let topic = topic.unwrap_or_default();
                let request = ListTransactionsRequest { topic, only_parked: parked, limit };
                let list = session.call(admin.list_transactions(request)).await?;
                format.print(&list.transactions, if parked { list.parked } else { list.open })
            }
            Self::Commit(target) => {
                session.client.commit(target.id).await?;
                target.report("committed")
            }
            Self::Rollback { target, confirmation } => {
                confirmation.ask(&format!("drop the message of transaction {}", target.id)).await?;
                session.client.rollback(target.id).await?;
                target.report("rolled_back")
            }
            Self::Recheck(target) => {
                session.call(admin.recheck(RecheckRequest { transaction: target.id })).await?;
                target.report("open")
            }
        }
    }
}

fn state(transaction: &OpenTransaction) -> &'static str {
    if transaction.parked { "parked" } else { "open" }
}

impl Listed for OpenTransaction {
    const HEADER: &[&str] =
        &["TRANSACTION", "STATE", "TOPIC", "PRODUCER GROUP", "CHECKS", "STORED", "KEYS"];

    fn name(&self) -> String {
        self.transaction.to_string()
    }

    fn add_row(&self, table: &mut Table) {
        let stored = self.message.clone().unwrap_or_default();
        table.row(&[
            &self.transaction,
            &state(self),
            &stored.topic,
            &self.producer_group,
            &self.checks,
            &output::time(stored.stored_at_ms),
            &stored.message.unwrap_or_default().keys.join(", "),
        ]);
    }

    fn to_json(&self) -> Value {
        let mut value =
            record::unqueued(&self.message.clone().unwrap_or_default(), BodyForm::Omitted);
        value["transaction"] = self.name().into();
        value["state"] = state(self).into();
        value["producer_group"] = self.producer_group.clone().into();
        value["checks"] = self.checks.into();
        value
    }
}
