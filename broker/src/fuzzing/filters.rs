//! Filters. Each input is a filter, then a NUL, then a text that is put to it.

use apogee_proto::{
    MessageView,
    v1::{self, filter::Kind},
};
use prost::Message as _;

use super::{Parser, SMALL_HEAP_BYTES, plain_seeds};
use crate::engine::{Error, filter::Filter};

pub const SQL: Parser = Parser {
    name: "SQL",
    seeds: || {
        plain_seeds([
            "TAGS IN ('paid', 'it''s') AND qty >= 12\0paid",
            "a IS NOT NULL OR NOT (qty BETWEEN -1.5e3 AND 3000000000L) -- why\n\x0012",
            "KEYS NOT CONTAINS 'é' /* or */ or a startswith '9' or a ENDSWITH '0'\09.50",
            "(a = TRUE) <> (qty < +a) AND a <= .5 AND - a > 2 AND FALSE IS NULL\0true",
        ])
    },
    check: check_sql,
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const TAGS: Parser = Parser {
    name: "tags",
    seeds: || plain_seeds(["paid || in stock ||  || größe\0in stock", "*\0a"]),
    check: |_, input| {
        check_tags(input, Kind::Tags, |text, tag| {
            matches!(text.trim(), "" | "*") || alternatives(text).any(|own| own == tag)
        })
    },
    heap_bytes: SMALL_HEAP_BYTES,
};

pub const PATTERNS: Parser = Parser {
    name: "tag patterns",
    seeds: || plain_seeds(["order.*.paid || #.eu.#.a\0a.eu.b.eu.a", "#\0"]),
    check: |_, input| {
        check_tags(input, Kind::TagPattern, |text, tag| {
            alternatives(text).any(|own| fits(own, tag))
        })
    },
    heap_bytes: SMALL_HEAP_BYTES,
};

fn halves(input: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(input).ok().map(|text| text.split_once('\0').unwrap_or((text, "")))
}

/// A refusal points into the filter.
fn parse(text: &str, kind: fn(String) -> Kind) -> Option<Filter> {
    match Filter::new(Some(&v1::Filter { kind: Some(kind(text.into())) })) {
        Ok(filter) => Some(filter),
        Err(Error::InvalidFilter { place, .. })
            if (1..=text.chars().count() + 1).contains(&place) =>
        {
            None
        }
        Err(error) => panic!("{error}"),
    }
}

fn matches(filter: &Filter, text: &str) -> bool {
    let message = v1::Message {
        tag: text.into(),
        keys: vec![text.into(), "k".into()],
        properties: [("a".into(), text.into()), ("qty".into(), "12".into())].into(),
        ..Default::default()
    };
    filter.matches(&MessageView::parse(&message.encode_to_vec()).unwrap())
}

fn check_sql(_: u8, input: &[u8]) -> bool {
    let Some((text, value)) = halves(input) else { return false };
    let Some(filter) = parse(text, Kind::Sql) else { return false };
    assert!(parse(&format!(" /* */ {text}\n"), Kind::Sql).unwrap() == filter);
    let verdict = matches(&filter, value);
    // These may be nested too deep.
    let verdict_of = |form: &str| {
        parse(&form.replace('?', &format!("({text}\n)")), Kind::Sql).map(|it| matches(&it, value))
    };
    for same in ["?", "? AND ?", "? OR FALSE"] {
        assert_ne!(verdict_of(same), Some(!verdict), "{same}");
    }
    assert!(!verdict || verdict_of("NOT ?") != Some(true));
    assert_ne!(verdict_of("? AND NOT ?"), Some(true));
    true
}

fn check_tags(input: &[u8], kind: fn(String) -> Kind, model: fn(&str, &str) -> bool) -> bool {
    let Some((text, tag)) = halves(input) else { return false };
    let Some(filter) = parse(text, kind) else { return false };
    assert_eq!(matches(&filter, tag), model(text, tag));
    true
}

fn alternatives(text: &str) -> impl Iterator<Item = &str> {
    text.split("||").map(str::trim).filter(|own| !own.is_empty())
}

/// Tracks every number of words that the pattern so far can stand for.
fn fits(pattern: &str, tag: &str) -> bool {
    let words: Vec<_> = tag.split('.').filter(|_| !tag.is_empty()).collect();
    let mut reached = vec![0];
    for part in pattern.split('.') {
        let takes = |at: &&usize| words.get(**at).is_some_and(|word| part == "*" || part == *word);
        reached = match reached.first() {
            Some(&fewest) if part == "#" => (fewest..=words.len()).collect(),
            _ => reached.iter().filter(takes).map(|at| at + 1).collect(),
        };
    }
    reached.contains(&words.len())
}
