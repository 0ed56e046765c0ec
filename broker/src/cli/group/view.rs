//! A group as tables and as JSON.

use anyhow::Result;
use apogee_client::proto::{Group, GroupSettings, Subscription, filter::Kind};
use serde_json::{Value, json};

use crate::cli::output::{self, Listed, Table};

/// The settings, each under the name of its flag.
pub fn describe(settings: &GroupSettings) -> [(&'static str, String); 4] {
    let backoff: Vec<_> = settings.backoff_ms.iter().copied().map(output::duration).collect();
    let max_attempts = match settings.max_attempts() {
        0 => "no limit".into(),
        limit => limit.to_string(),
    };
    [
        ("order", order(settings)),
        ("lease", output::duration(settings.lease_ms())),
        ("max-attempts", max_attempts),
        ("backoff", backoff.join(", ")),
    ]
}

fn order(settings: &GroupSettings) -> String {
    output::word(settings.order().as_str_name(), "ORDER_")
}

/// The kind of a subscription's filter, and its text.
fn filter(subscription: &Subscription) -> Option<(&'static str, &str)> {
    Some(match subscription.filter.as_ref()?.kind.as_ref()? {
        Kind::Tags(text) => ("tag", text),
        Kind::TagPattern(text) => ("tag_pattern", text),
        Kind::Sql(text) => ("sql", text),
    })
}

/// The lag of some subscriptions together, and whether it is still being counted.
fn lag(subscriptions: &[Subscription]) -> (u64, bool) {
    let lag = subscriptions.iter().map(|subscription| subscription.lag).sum();
    (lag, subscriptions.iter().any(|subscription| subscription.lag_at_least))
}

fn describe_lag(subscriptions: &[Subscription]) -> String {
    let (lag, at_least) = lag(subscriptions);
    if at_least { format!("at least {lag}") } else { lag.to_string() }
}

pub fn print_info(group: &Group) -> Result<()> {
    let mut fields = Table::default();
    fields.field("group", &group.name);
    for (name, value) in describe(&group.settings.clone().unwrap_or_default()) {
        fields.field(name, value);
    }
    fields.field("dead letters", group.dead_letters);
    fields.print()?;
    group.subscriptions.iter().try_for_each(print_subscription)
}

fn print_subscription(subscription: &Subscription) -> Result<()> {
    let mut fields = Table::default();
    fields.field("topic", &subscription.topic);
    fields.field("member", &subscription.member);
    if let Some((kind, text)) = filter(subscription) {
        fields.field(&format!("{kind} filter"), text);
    }
    fields.field("lag", describe_lag(std::slice::from_ref(subscription)));
    if subscription.lag > 0 {
        fields.field("oldest unacked", output::duration(subscription.oldest_age_ms));
    }
    fields.field("leased", subscription.leased);
    fields.field("retrying", subscription.retrying);
    fields.field("expired", subscription.expired);
    fields.field("dropped unread", subscription.dropped_unread);
    fields.field("stalled", &subscription.stalled);
    fields.print_section()?;

    let mut queues = Table::with_header(&["QUEUE", "OFFSET", "END OFFSET"]);
    for queue in &subscription.queues {
        queues.row(&[&queue.queue, &queue.offset, &queue.end_offset]);
    }
    queues.print_section()?;

    let mut members = Table::with_header(&["CLIENT", "ADDRESS", "LEASED"]);
    for member in &subscription.members {
        members.row(&[&member.client, &member.address, &member.leased]);
    }
    members.print_section()?;

    let mut leases = Table::with_header(&["HELD", "QUEUE", "OFFSET", "ATTEMPT", "AGE", "HOLDER"]);
    for held in &subscription.oldest_held {
        let age = output::duration(held.age_ms);
        leases.row(&[&held.id, &held.queue, &held.offset, &held.attempt, &age, &held.holder]);
    }
    leases.print_section()
}

impl Listed for Group {
    const HEADER: &[&str] = &["GROUP", "ORDER", "MEMBERS", "LAG", "DEAD LETTERS", "TOPICS"];

    fn name(&self) -> String {
        self.name.clone()
    }

    fn add_row(&self, table: &mut Table) {
        let subscriptions = self.subscriptions.iter();
        let members: usize = subscriptions.clone().map(|each| each.members.len()).sum();
        let mut topics: Vec<_> = subscriptions.map(|each| each.topic.as_str()).collect();
        topics.sort_unstable();
        topics.dedup();
        table.row(&[
            &self.name,
            &order(&self.settings.clone().unwrap_or_default()),
            &members,
            &describe_lag(&self.subscriptions),
            &self.dead_letters,
            &topics.join(", "),
        ]);
    }

    fn to_json(&self) -> Value {
        let settings = self.settings.clone().unwrap_or_default();
        let (lag, lag_at_least) = lag(&self.subscriptions);
        json!({
            "name": self.name,
            "order": order(&settings),
            "lease_ms": settings.lease_ms(),
            "max_attempts": settings.max_attempts(),
            "backoff_ms": settings.backoff_ms,
            "lag": lag,
            "lag_at_least": lag_at_least,
            "dead_letters": self.dead_letters,
            "subscriptions": Value::from_iter(self.subscriptions.iter().map(subscription_json)),
        })
    }
}

fn subscription_json(subscription: &Subscription) -> Value {
    let members = subscription.members.iter().map(
        |member| json!({"client": member.client, "address": member.address, "leased": member.leased}),
    );
    let mut value = json!({
        "topic": subscription.topic,
        "member": Some(&subscription.member).filter(|member| !member.is_empty()),
        "filter": filter(subscription).map(|(kind, text)| json!({kind: text})),
        "lag": subscription.lag,
        "lag_at_least": subscription.lag_at_least,
        "oldest_age_ms": subscription.oldest_age_ms,
        "leased": subscription.leased,
        "retrying": subscription.retrying,
        "expired": subscription.expired,
        "dropped_unread": subscription.dropped_unread,
        "stalled": Some(&subscription.stalled).filter(|reason| !reason.is_empty()),
        "members": Value::from_iter(members),
    });
    // A list of groups comes without these details.
    if !subscription.queues.is_empty() {
        let offsets = subscription.queues.iter().map(|queue| {
            json!({"queue": queue.queue, "offset": queue.offset, "end_offset": queue.end_offset})
        });
        let leases = subscription.oldest_held.iter().map(|held| {
            json!({
                "id": held.id,
                "queue": held.queue,
                "offset": held.offset,
                "attempt": held.attempt,
                "age_ms": held.age_ms,
                "holder": held.holder,
            })
        });
        value["offsets"] = offsets.collect();
        value["oldest_held"] = leases.collect();
    }
    value
}
