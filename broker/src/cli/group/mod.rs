//! `apogee group`.

mod view;

use std::time::Duration;

use anyhow::{Result, ensure};
use apogee_client::{
    Start,
    proto::{
        self, DeleteGroupRequest, GetOffsetsRequest, Group, GroupRequest, GroupSettings,
        ListGroupsRequest, PutGroupRequest, SeekRequest,
    },
};
use serde_json::json;

use super::{
    Session,
    confirm::Confirmation,
    edit::{Changes, EditFlags},
    output::{self, Format, ListFormat, Listed, count},
    values::{self, Order},
};

const EXAMPLES: &str = "\
Examples:
  apogee group add billing --max-attempts 5 --backoff 1s,10s,1m
  apogee group ls
  apogee group info billing
  apogee group edit billing --lease 2m
  apogee group seek billing orders --to '10m ago'
  apogee group seek billing orders --to offset:0 --queue 0 --dry-run
  apogee group rm billing --topic orders";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Create a group. Consuming for an unknown group also creates it
    Add {
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
        #[command(flatten)]
        format: Format,
    },
    /// List groups
    Ls {
        #[command(flatten)]
        format: ListFormat,
    },
    /// Show a group's settings, lag, members and oldest leases
    Info {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Change a group's settings
    Edit {
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
        #[command(flatten)]
        flags: EditFlags,
    },
    /// Move a group to another place in a topic. Asks only if that skips messages
    Seek(Seek),
    /// Delete a group, or its progress on one topic. Its dead letters stay
    Rm(Removal),
}

#[derive(Debug, clap::Args)]
pub struct SettingFlags {
    /// What order it keeps; fixed once it has read a topic [new group: key]
    #[arg(long)]
    order: Option<Order>,
    /// How long a delivery may go unanswered and unrenewed [new group: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::positive_duration)]
    lease: Option<Duration>,
    /// Deliveries before a message is dead-lettered, or 0 for no limit [new group: 17]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// The wait after the first failure, the second, and so on; the last one repeats
    #[arg(long, value_name = "DURATION,...", value_delimiter = ',')]
    #[arg(value_parser = values::duration)]
    backoff: Vec<Duration>,
}

#[derive(Debug, clap::Args)]
pub struct Seek {
    name: String,
    topic: String,
    /// earliest, latest, offset:N, or a time such as '10m ago' or 2030-05-17T09:30:00Z
    #[arg(long, value_name = "PLACE", value_parser = values::place)]
    to: Start,
    /// Move this queue alone
    #[arg(long, value_name = "N")]
    queue: Option<u32>,
    /// Move this broadcast member
    #[arg(long, value_name = "NAME")]
    member: Option<String>,
    #[command(flatten)]
    flags: EditFlags,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Debug, clap::Args)]
pub struct Removal {
    name: String,
    /// Delete only the group's progress on this topic
    #[arg(long, value_parser = values::name())]
    topic: Option<String>,
    /// Delete only the progress of this broadcast member
    #[arg(long, value_name = "NAME", requires = "topic", value_parser = values::name())]
    member: Option<String>,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    format: Format,
}

impl SettingFlags {
    /// The settings that were given, and those of `base` for the rest.
    fn over(&self, base: GroupSettings) -> GroupSettings {
        let backoff_ms: Vec<_> = self.backoff.iter().copied().map(values::milliseconds).collect();
        GroupSettings {
            order: self.order.map_or(base.order, |order| proto::Order::from(order).into()),
            lease_ms: self.lease.map(values::milliseconds).or(base.lease_ms),
            max_attempts: self.max_attempts.or(base.max_attempts),
            backoff_ms: if backoff_ms.is_empty() { base.backoff_ms } else { backoff_ms },
        }
    }

    fn request(&self, name: &str) -> PutGroupRequest {
        PutGroupRequest { name: name.into(), settings: Some(self.over(GroupSettings::default())) }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.client.admin();
        match self {
            Self::Add { name, settings, format } => {
                let group = session.call(admin.create_group(settings.request(&name))).await?;
                format.report(format_args!("added group {name}"), group.to_json())
            }
            Self::Ls { format } => {
                let groups = session.call(admin.list_groups(ListGroupsRequest {})).await?.groups;
                format.print(&groups, 0)
            }
            Self::Info { name, format } => {
                let group = get(session, &name).await?;
                if format.json { output::json(&group.to_json()) } else { view::print_info(&group) }
            }
            Self::Edit { name, settings, flags } => {
                let request = settings.request(&name);
                ensure!(
                    request.settings != Some(GroupSettings::default()),
                    "name a setting to change: --order, --lease, --max-attempts or --backoff"
                );
                let old = get(session, &name).await?.settings.unwrap_or_default();
                let new = settings.over(old.clone());
                let changes = Changes::between(view::describe(&old), view::describe(&new));
                let apply = async { session.call(admin.update_group(request)).await.map(drop) };
                flags.run(changes, apply).await
            }
            Self::Seek(seek) => seek.run(session).await,
            Self::Rm(removal) => removal.run(session).await,
        }
    }
}

pub async fn get(session: &Session, name: &str) -> Result<Group> {
    session.call(session.client.admin().get_group(GroupRequest { name: name.into() })).await
}

/// The progress of `group` on a topic, if it has read it.
pub fn subscription<'a>(
    group: &'a Group,
    topic: &str,
    member: Option<&str>,
) -> Option<&'a proto::Subscription> {
    let member = member.unwrap_or_default();
    group.subscriptions.iter().find(|found| found.topic == topic && found.member == member)
}

impl Seek {
    async fn run(self, session: &Session) -> Result<()> {
        let Self { name, topic, to, queue, member, flags, confirmation } = self;
        let group = get(session, &name).await?;
        let current = subscription(&group, &topic, member.as_deref());
        let current = current.map_or(&[][..], |subscription| &subscription.queues);
        let to = Some(to.into());
        let request = GetOffsetsRequest { topic: topic.clone(), start: to, ..Default::default() };
        let targets = session.call(session.client.broker().get_offsets(request)).await?.queues;

        let (mut changes, mut skipped) = (Changes::default(), 0);
        for target in targets.iter().filter(|target| queue.is_none_or(|only| only == target.queue))
        {
            let old = current.binary_search_by_key(&target.queue, |progress| progress.queue);
            let old = old.ok().map(|index| current[index].offset);
            skipped += old.map_or(0, |old| target.offset.saturating_sub(old));
            let old = old.map(|offset| offset.to_string()).unwrap_or_default();
            changes.add(format_args!("queue {}", target.queue), old, target.offset.to_string());
        }
        let apply = async {
            if skipped > 0 {
                let skipped = count(skipped, "message");
                confirmation
                    .ask(&format!("make group {name} skip up to {skipped} of {topic}"))
                    .await?;
            }
            let member = member.unwrap_or_default();
            let request = SeekRequest { group: name, topic, member, to, queue };
            session.call(session.client.admin().seek(request)).await.map(drop)
        };
        flags.run(changes, apply).await
    }
}

impl Removal {
    async fn run(self, session: &Session) -> Result<()> {
        let Self { name, topic, member, confirmation, format } = self;
        let subscriptions = get(session, &name).await?.subscriptions.len() as u64;
        let target = match (&topic, &member) {
            (None, _) => format!("group {name} with {}", count(subscriptions, "subscription")),
            (Some(topic), None) => format!("the progress of group {name} on topic {topic}"),
            (Some(topic), Some(member)) => {
                format!("the progress of member {member} of group {name} on topic {topic}")
            }
        };
        confirmation.ask(&format!("delete {target}")).await?;
        let deleted = json!({"deleted": name, "topic": topic, "member": member});
        let (topic, member) = (topic.unwrap_or_default(), member.unwrap_or_default());
        let request = DeleteGroupRequest { name, topic, member };
        session.call(session.client.admin().delete_group(request)).await?;
        format.report(format_args!("deleted {target}"), deleted)
    }
}
