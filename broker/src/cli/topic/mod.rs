//! `apogee topic`.

mod export;
mod import;

use std::time::Duration;

use anyhow::{Result, ensure};
use apogee_client::proto::{
    ListTopicsRequest, PutTopicRequest, Topic, TopicRequest, TopicSettings,
};
use serde_json::{Value, json};

use super::{
    Session,
    confirm::Confirmation,
    edit::{Changes, EditFlags},
    output::{self, Format, ListFormat, Listed, Table, count},
    retention::{self, RetentionFlags},
    values,
};

const EXAMPLES: &str = "\
Examples:
  apogee topic add orders --queues 4
  apogee topic ls
  apogee topic info orders --json
  apogee topic edit orders --ttl 7d --dry-run
  apogee topic edit clicks --retention 1h --max-size 20GiB
  apogee topic export orders > orders.jsonl
  apogee topic import orders-copy < orders.jsonl
  apogee topic purge orders
  apogee topic rm orders --force";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Create a topic. Sending to an unknown topic also creates it
    Add {
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
        #[command(flatten)]
        format: Format,
    },
    /// List topics
    Ls {
        #[command(flatten)]
        format: ListFormat,
    },
    /// Show a topic's settings, groups and queues
    Info {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Change a topic's settings. Asks only if that could drop messages
    Edit {
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
        #[command(flatten)]
        flags: EditFlags,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Drop a topic's messages. Pending timers and open transactions stay
    Purge(Removal),
    /// Delete a topic with its messages, timers, transactions and every group's progress on it
    Rm(Removal),
    /// Print the messages in a topic's queues as JSON lines, with exact bytes
    Export(export::Args),
    /// Send the messages of JSON lines, as export or `consume --json` prints them
    Import(import::Args),
}

#[derive(Debug, clap::Args)]
pub struct SettingFlags {
    /// How many queues it has; they can be added later, but not removed [new topic: 1]
    #[arg(long, value_name = "N")]
    queues: Option<u32>,
    /// Messages expire this long after they enter a queue, or 'never' [new topic: never]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_or_none)]
    ttl: Option<Duration>,
    /// Whether groups dead-letter expired messages, or only count them [new topic: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    dead_letter_expired: Option<bool>,
    /// Store a RocketMQ client's send once if its id and body repeat within this time. With 'off',
    /// only the gRPC SDKs have a window, of a minute [new topic: off]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_or_none)]
    dedup_window: Option<Duration>,
    #[command(flatten)]
    retention: RetentionFlags,
}

#[derive(Debug, clap::Args)]
pub struct Removal {
    name: String,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    format: Format,
}

impl SettingFlags {
    /// The settings that were given, and those of `base` for the rest.
    fn over(&self, base: TopicSettings) -> TopicSettings {
        TopicSettings {
            queues: self.queues.or(base.queues),
            ttl_ms: self.ttl.map(values::milliseconds).or(base.ttl_ms),
            dead_letter_expired: self.dead_letter_expired.or(base.dead_letter_expired),
            dedup_window_ms: self.dedup_window.map(values::milliseconds).or(base.dedup_window_ms),
            ..self.retention.over(base)
        }
    }

    fn request(&self, name: &str) -> PutTopicRequest {
        PutTopicRequest { name: name.into(), settings: Some(self.over(TopicSettings::default())) }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.client.admin();
        match self {
            Self::Add { name, settings, format } => {
                let topic = session.call(admin.create_topic(settings.request(&name))).await?;
                let queues = count(topic.settings.unwrap_or_default().queues().into(), "queue");
                format.report(format_args!("added topic {name} with {queues}"), topic.to_json())
            }
            Self::Ls { format } => {
                let topics = session.call(admin.list_topics(ListTopicsRequest {})).await?.topics;
                format.print(&topics, 0)
            }
            Self::Info { name, format } => {
                let topic = get(session, &name).await?;
                if format.json { output::json(&topic.to_json()) } else { print_info(&topic) }
            }
            Self::Edit { name, settings, flags, confirmation } => {
                edit(session, &name, &settings, flags, confirmation).await
            }
            Self::Export(args) => args.run(session).await,
            Self::Import(args) => args.run(session).await,
            Self::Purge(Removal { name, confirmation, format }) => {
                let held = count(get(session, &name).await?.messages, "message");
                confirmation.ask(&format!("drop {held} of topic {name}")).await?;
                let request = TopicRequest { name: name.clone() };
                let purged = session.call(admin.purge_topic(request)).await?.messages;
                let sentence = format!("purged {} from topic {name}", count(purged, "message"));
                format.report(sentence, json!({"purged": purged}))
            }
            Self::Rm(Removal { name, confirmation, format }) => {
                let topic = get(session, &name).await?;
                let action = format!(
                    "delete topic {name} with {}, {}, {} and the progress of {}",
                    count(topic.messages, "message"),
                    count(topic.pending_timers, "pending timer"),
                    count(topic.open_transactions, "open transaction"),
                    count(topic.groups.len() as u64, "group"),
                );
                confirmation.ask(&action).await?;
                session.call(admin.delete_topic(TopicRequest { name: name.clone() })).await?;
                format.report(format_args!("deleted topic {name}"), json!({"deleted": name}))
            }
        }
    }
}

pub async fn get(session: &Session, name: &str) -> Result<Topic> {
    session.call(session.client.admin().get_topic(TopicRequest { name: name.into() })).await
}

async fn edit(
    session: &Session,
    name: &str,
    settings: &SettingFlags,
    flags: EditFlags,
    confirmation: Confirmation,
) -> Result<()> {
    let request = settings.request(name);
    ensure!(
        request.settings != Some(TopicSettings::default()),
        "name a setting to change, such as --queues, --ttl or --retention; --help lists them all"
    );
    let topic = get(session, name).await?;
    let old = topic.settings.unwrap_or_default();
    let new = settings.over(old);
    let apply = async {
        let expires_sooner = new.ttl_ms() > 0 && (old.ttl_ms() == 0 || new.ttl_ms() < old.ttl_ms());
        if expires_sooner && topic.messages > 0 {
            let (age, held) = (output::duration(new.ttl_ms()), count(topic.messages, "message"));
            let action =
                format!("expire what is older than {age} in topic {name}, which has {held}");
            confirmation.ask(&action).await?;
        }
        if let Some(threat) = retention::threat(&topic, &new) {
            let held = count(topic.messages, "message");
            confirmation.ask(&format!("drop {threat} from topic {name}, which has {held}")).await?;
        }
        session.call(session.client.admin().update_topic(request)).await.map(drop)
    };
    let all = |it| describe(it).into_iter().chain(retention::describe(&it, None));
    flags.run(Changes::between(all(old), all(new)), apply).await
}

fn describe(settings: TopicSettings) -> [(&'static str, String); 4] {
    let window_ms = settings.dedup_window_ms();
    [
        ("queues", settings.queues().to_string()),
        ("ttl", describe_ttl(settings)),
        ("dead-letter-expired", settings.dead_letter_expired().to_string()),
        ("dedup-window", if window_ms == 0 { "off".into() } else { output::duration(window_ms) }),
    ]
}

fn describe_ttl(settings: TopicSettings) -> String {
    if settings.ttl_ms() == 0 { "never".into() } else { output::duration(settings.ttl_ms()) }
}

fn print_info(topic: &Topic) -> Result<()> {
    let settings = topic.settings.unwrap_or_default();
    let mut fields = Table::default();
    fields.field("topic", &topic.name);
    let all = describe(settings).into_iter().chain(retention::describe(&settings, topic.retention));
    all.for_each(|(name, value)| fields.field(name, value));
    if topic.order_queues != settings.queues() {
        fields.field("order keys use", count(topic.order_queues.into(), "queue"));
    }
    fields.field("messages", topic.messages);
    fields.field("stored", retention::size(topic.stored_bytes));
    fields.field("dropped unread", topic.dropped_unread);
    fields.field("pending timers", topic.pending_timers);
    fields.field("open transactions", topic.open_transactions);
    fields.field("groups", topic.groups.join(", "));
    fields.print()?;

    let mut queues = Table::with_header(&["QUEUE", "LOW OFFSET", "END OFFSET", "MESSAGES"]);
    for queue in &topic.queues {
        let messages = queue.end_offset.saturating_sub(queue.low_offset);
        queues.row(&[&queue.queue, &queue.low_offset, &queue.end_offset, &messages]);
    }
    queues.print_section()
}

impl Listed for Topic {
    const HEADER: &[&str] =
        &["TOPIC", "QUEUES", "MESSAGES", "TIMERS", "TRANSACTIONS", "GROUPS", "TTL"];

    fn name(&self) -> String {
        self.name.clone()
    }

    fn add_row(&self, table: &mut Table) {
        let settings = self.settings.unwrap_or_default();
        table.row(&[
            &self.name,
            &settings.queues(),
            &self.messages,
            &self.pending_timers,
            &self.open_transactions,
            &self.groups.len(),
            &describe_ttl(settings),
        ]);
    }

    fn to_json(&self) -> Value {
        let settings = self.settings.unwrap_or_default();
        let retention = self.retention.unwrap_or_default();
        let mut topic = json!({
            "name": self.name,
            "queues": settings.queues(),
            "order_queues": self.order_queues,
            "ttl_ms": settings.ttl_ms(),
            "dead_letter_expired": settings.dead_letter_expired(),
            "dedup_window_ms": settings.dedup_window_ms(),
            "retention_ms": retention.retention_ms,
            "max_age_ms": retention.max_age_ms,
            "max_bytes": retention.max_bytes,
            "quota_bytes": retention.quota_bytes,
            "messages": self.messages,
            "stored_bytes": self.stored_bytes,
            "dropped_unread": self.dropped_unread,
            "pending_timers": self.pending_timers,
            "open_transactions": self.open_transactions,
            "groups": self.groups,
        });
        if !self.queues.is_empty() {
            let ranges = self.queues.iter().map(|range| {
                json!({
                    "queue": range.queue,
                    "low_offset": range.low_offset,
                    "end_offset": range.end_offset,
                })
            });
            topic["offsets"] = ranges.collect();
        }
        topic
    }
}
