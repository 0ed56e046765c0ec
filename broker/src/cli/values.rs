//! How durations, times, places and filters are written on the command line.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use apogee_broker::engine::{limits::LISTED_MAX, members::Member};
use apogee_client::{Filter, Start, proto};
use bytesize::ByteSize;

/// The most items that the broker lists in one answer.
pub const MAX_LISTED: u32 = LISTED_MAX as u32;

pub fn duration(text: &str) -> Result<Duration> {
    ensure!(
        !text.split(|letter: char| !letter.is_alphabetic()).any(|unit| unit == "M"),
        "M could mean minutes or months; write m for minutes, and days for the rest, as in 30d"
    );
    let duration = humantime::parse_duration(text)
        .ok()
        .context("write a number with its unit, as in 500ms, 10s, 1h30m or 7d")?;
    ensure!(duration.as_secs() <= u32::MAX.into(), "a duration may be 136 years at most");
    Ok(duration)
}

/// Whether `text` is one of the words for "no limit". Every flag that takes one takes them all.
pub fn is_none(text: &str) -> bool {
    matches!(text, "none" | "never" | "off")
}

pub fn duration_or_none(text: &str) -> Result<Duration> {
    if is_none(text) { Ok(Duration::ZERO) } else { duration(text) }
}

pub fn positive_duration(text: &str) -> Result<Duration> {
    Some(duration(text)?).filter(|duration| !duration.is_zero()).context("it must be more than 0")
}

pub fn size_within(text: &str, allowed_bytes: RangeInclusive<u64>) -> Result<u64> {
    let size: ByteSize = text.parse().ok().context("write a size such as 64MiB")?;
    let (min, max) = (ByteSize(*allowed_bytes.start()), ByteSize(*allowed_bytes.end()));
    ensure!(size >= min, "it must be {min} at least");
    ensure!(size <= max, "it may be {max} at most");
    Ok(size.0)
}

/// Rounds up, because the protocol gives 0 a meaning of its own, such as "never".
pub fn milliseconds(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

pub fn epoch_ms(time: SystemTime) -> u64 {
    milliseconds(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub fn time(text: &str) -> Result<SystemTime> {
    time_from(SystemTime::now(), text)
}

/// A time without an offset is refused: the user's zone and the broker's often differ.
fn time_from(now: SystemTime, text: &str) -> Result<SystemTime> {
    let time = if text == "now" {
        now
    } else if let Some(past) = text.strip_suffix("ago") {
        now - duration(past)?
    } else if let Some(future) = text.strip_prefix("in ") {
        now + duration(future)?
    } else if let Ok(timestamp) = text.parse::<jiff::Timestamp>() {
        timestamp.try_into()?
    } else {
        bail!(
            "write a time with its offset, as in 2030-05-17T09:30:00Z or \
             2030-05-17T11:30:00+02:00, or as '10m ago', 'in 2h' or 'now'"
        );
    };
    ensure!(time >= UNIX_EPOCH, "a time must be in 1970 or later");
    Ok(time)
}

/// A place in a topic: `earliest`, `latest`, `offset:N` or a time.
pub fn place(text: &str) -> Result<Start> {
    if let Some(offset) = text.strip_prefix("offset:") {
        return Ok(Start::Offset(offset.parse().context("an offset is a whole number")?));
    }
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        _ => match time(text) {
            Ok(time) => Ok(Start::Time(time)),
            Err(error) => bail!("expected earliest, latest, offset:N or a time; {error}"),
        },
    }
}

/// A node of a replica set, as `ID=ADDR`.
pub fn member(text: &str) -> Result<Member> {
    let (node, address) = text.split_once('=').unwrap_or_default();
    Ok(Member::checked(node.trim().parse().unwrap_or(0), address.trim())?)
}

pub fn property(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write NAME=VALUE, as in region=eu")?;
    Ok((name.into(), value.into()))
}

/// Parses a name that the protocol reads as "all" or "none" when it is empty, as an unset shell
/// variable would leave it.
pub fn name() -> clap::builder::NonEmptyStringValueParser {
    clap::builder::NonEmptyStringValueParser::new()
}

/// Parses the `--limit` of a list that comes in one answer.
pub fn list_limit() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=MAX_LISTED.into())
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Order {
    /// Messages with the same order key arrive in order
    Key,
    /// One member holds a queue at a time
    Queue,
    /// Order keys are ignored
    None,
}

impl From<Order> for proto::Order {
    fn from(order: Order) -> Self {
        match order {
            Order::Key => Self::Key,
            Order::Queue => Self::Queue,
            Order::None => Self::None,
        }
    }
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub struct FilterFlags {
    /// Only messages with one of these tags: 'paid || sent'
    #[arg(long, value_name = "TAGS")]
    tag: Option<String>,
    /// Only dotted tags that match, where * is one word and # is any number: 'order.*.paid'
    #[arg(long, value_name = "PATTERN")]
    tag_pattern: Option<String>,
    /// Only messages whose tag and properties satisfy this: "region = 'eu' AND qty > 10"
    #[arg(long, value_name = "EXPR")]
    sql: Option<String>,
}

impl FilterFlags {
    pub fn filter(&self) -> Filter {
        if self
            .tag
            .as_ref()
            .is_some_and(|tags| tags.trim() != "*" && tags.contains(['*', '#', ',']))
        {
            super::note(
                "--tag matches exactly: separate tags with ||, and use --tag-pattern for wildcards",
            );
        }
        let tags = self.tag.clone().map(Filter::tags);
        let pattern = self.tag_pattern.clone().map(Filter::tag_pattern);
        tags.or(pattern).or(self.sql.clone().map(Filter::sql)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_a_time_gives_the_same_instant() {
        let instant = UNIX_EPOCH + Duration::from_secs(1_905_240_600);
        let hour = Duration::from_secs(3600);
        for (now, text) in [
            (UNIX_EPOCH, "2030-05-17T09:30:00Z"),
            (UNIX_EPOCH, "2030-05-17T11:30:00+02:00"),
            (UNIX_EPOCH, "2030-05-17 04:00-05:30"),
            (instant, "now"),
            (instant + hour, "1h ago"),
            (instant + hour, "59 minutes 60s ago"),
            (instant - hour, "in 1h"),
        ] {
            assert_eq!(time_from(now, text).unwrap(), instant, "{text}");
        }
    }

    #[test]
    fn an_ambiguous_or_impossible_time_is_refused() {
        for text in [
            "2030-05-17T09:30:00",
            "2030-05-17",
            "01/02/2030",
            "1905240600",
            "10m",
            "10 ago",
            "1969-12-31T23:59:59Z",
            "100years ago",
            "in 500000000000years",
        ] {
            assert!(time_from(UNIX_EPOCH, text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_capital_m_is_never_taken_for_months() {
        assert!(duration("10M").is_err() && duration("1H30M").is_err());
        assert_eq!(duration("10m").unwrap(), Duration::from_mins(10));
    }

    #[test]
    fn a_duration_under_a_millisecond_does_not_become_zero() {
        assert_eq!(milliseconds(duration("500us").unwrap()), 1);
        assert_eq!(milliseconds(duration("2s").unwrap()), 2000);
    }
}
