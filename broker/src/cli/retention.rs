//! How a topic's retention is written and shown on the command line.

use anyhow::Result;
use apogee_broker::engine::retention::UNLIMITED;
use apogee_client::proto::TopicSettings;
use bytesize::ByteSize;

use super::{output, values};

/// In the protocol, the setting that stands for the broker's.
const DEFAULT: u64 = 0;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct RetentionFlags {
    /// Keep messages this long although every group has finished them, or 'default'
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| or_default(text, age_ms))]
    retention: Option<u64>,
    /// Drop older messages even if they are unread; or 'none', or 'default'
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| or_default(text, age_limit_ms))]
    max_age: Option<u64>,
    /// Drop the oldest messages beyond this size even if they are unread; or 'none', or 'default'
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| or_default(text, limit_bytes))]
    max_size: Option<u64>,
    /// Refuse sends while unfinished messages take this much; or 'none', or 'default'
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| or_default(text, limit_bytes))]
    quota: Option<u64>,
}

fn or_default(text: &str, parse: fn(&str) -> Result<u64>) -> Result<u64> {
    if text == "default" { Ok(DEFAULT) } else { parse(text) }
}

pub fn age_ms(text: &str) -> Result<u64> {
    Ok(values::milliseconds(values::duration(text)?).max(1))
}

/// Refuses 0, which other brokers take for no limit and which would drop everything.
pub fn age_limit_ms(text: &str) -> Result<u64> {
    if values::is_none(text) {
        Ok(UNLIMITED)
    } else {
        values::positive_duration(text).map(values::milliseconds)
    }
}

/// Refuses a few bytes, which are a size without its unit.
pub fn limit_bytes(text: &str) -> Result<u64> {
    if values::is_none(text) { Ok(UNLIMITED) } else { values::size_within(text, 1 << 10..=1 << 60) }
}

impl RetentionFlags {
    /// The settings that were given, and those of `base` for the rest.
    pub fn over(&self, base: TopicSettings) -> TopicSettings {
        TopicSettings {
            retention_ms: self.retention.or(base.retention_ms),
            max_age_ms: self.max_age.or(base.max_age_ms),
            max_bytes: self.max_size.or(base.max_bytes),
            quota_bytes: self.quota.or(base.quota_bytes),
            ..base
        }
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// Each setting by its flag. One that is the broker's shows its value, if `in_force` is known.
pub fn describe(
    settings: &TopicSettings,
    in_force: Option<apogee_client::proto::Retention>,
) -> [(&'static str, String); 4] {
    let show = |own: u64, in_force: Option<Option<u64>>, text: fn(u64) -> String| {
        let limit = |value: Option<u64>| value.map_or("none".into(), text);
        match (own, in_force) {
            (DEFAULT, None) => "default".into(),
            (DEFAULT, Some(value)) => format!("{} (default)", limit(value)),
            _ => limit(Some(own).filter(|&own| own != UNLIMITED)),
        }
    };
    let kept = in_force.map(|it| Some(it.retention_ms));
    [
        ("retention", show(settings.retention_ms(), kept, output::duration)),
        (
            "max-age",
            show(settings.max_age_ms(), in_force.map(|it| it.max_age_ms), output::duration),
        ),
        ("max-size", show(settings.max_bytes(), in_force.map(|it| it.max_bytes), size)),
        ("quota", show(settings.quota_bytes(), in_force.map(|it| it.quota_bytes), size)),
    ]
}

/// What `new` settings may drop from a topic that holds messages, as the object of "drop".
pub fn threat(topic: &apogee_client::proto::Topic, new: &TopicSettings) -> Option<String> {
    let (old, in_force) = (topic.settings.unwrap_or_default(), topic.retention.unwrap_or_default());
    let default = topic.default_retention.unwrap_or_default();
    let tightened = |old: u64, new: u64, in_force: Option<u64>, default: Option<u64>| {
        let limit = if new == DEFAULT { default? } else { new };
        (new != old && limit < in_force.unwrap_or(UNLIMITED)).then_some(limit)
    };
    let age =
        tightened(old.max_age_ms(), new.max_age_ms(), in_force.max_age_ms, default.max_age_ms)
            .map(|ms| format!("unread messages older than {}", output::duration(ms)));
    let bytes = tightened(old.max_bytes(), new.max_bytes(), in_force.max_bytes, default.max_bytes)
        .filter(|&bytes| bytes < topic.stored_bytes)
        .map(|bytes| format!("unread messages beyond the newest {}", size(bytes)));
    let [kept, kept_default] = [in_force, default].map(|it| Some(it.retention_ms));
    let finished = tightened(old.retention_ms(), new.retention_ms(), kept, kept_default)
        .filter(|_| !topic.groups.is_empty())
        .map(|ms| format!("finished messages older than {}", output::duration(ms)));
    let threats: Vec<_> = [age, bytes, finished].into_iter().flatten().collect();
    (topic.messages > 0 && !threats.is_empty()).then(|| threats.join(" and "))
}
