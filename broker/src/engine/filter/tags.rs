//! Filters on the tag: a list of exact tags, or of patterns as in a RabbitMQ topic exchange.

use std::collections::BTreeSet;

use super::invalid;
use crate::engine::Result;

/// Of all patterns in one filter. Matching costs this times the words of a tag.
const PATTERN_WORDS_MAX: usize = 1024;

#[derive(Debug, PartialEq)]
pub enum Tags {
    Exact(BTreeSet<String>),
    Patterns(BTreeSet<Vec<Word>>),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    Exact(String),
    /// `*`
    One,
    /// `#`: none or more.
    Any,
}

impl Tags {
    pub fn exact(text: &str) -> Result<Self> {
        Ok(Self::Exact(alternatives(text)?.into_iter().map(Into::into).collect()))
    }

    pub fn patterns(text: &str) -> Result<Self> {
        let mut words_left = PATTERN_WORDS_MAX;
        let mut word = |word: &str| {
            words_left = words_left.checked_sub(1).ok_or_else(|| {
                invalid(
                    text,
                    place(text, word),
                    format!("it has more than {PATTERN_WORDS_MAX} words; use fewer"),
                )
            })?;
            match (word, word.find(['*', '#'])) {
                ("*", _) => Ok(Word::One),
                ("#", _) => Ok(Word::Any),
                (_, None) => Ok(Word::Exact(word.into())),
                (_, Some(at)) => Err(invalid(
                    text,
                    place(text, word) + at,
                    "a wildcard stands for whole words; set it off with dots, as in order.*.paid",
                )),
            }
        };
        let patterns = alternatives(text)?
            .into_iter()
            .map(|pattern| pattern.split('.').map(&mut word).collect());
        Ok(Self::Patterns(patterns.collect::<Result<_>>()?))
    }

    /// An untagged message has the tag "", which is no words.
    pub fn matches(&self, tag: &str) -> bool {
        match self {
            Self::Exact(tags) => tags.contains(tag),
            Self::Patterns(patterns) => {
                let words: Vec<_> = tag.split('.').filter(|_| !tag.is_empty()).collect();
                patterns.iter().any(|pattern| fits(pattern, &words))
            }
        }
    }
}

fn alternatives(text: &str) -> Result<Vec<&str>> {
    let parts: Vec<_> = text.split("||").map(str::trim).filter(|part| !part.is_empty()).collect();
    if let Some(at) = parts.iter().find_map(|part| Some(place(text, part) + part.find('|')?)) {
        return Err(invalid(text, at, "a tag cannot hold '|'; separate tags with ||"));
    }
    if parts.is_empty() {
        return Err(invalid(text, 0, "it names no tag; write them as a || b"));
    }
    Ok(parts)
}

/// Where `part`, a slice of `text`, begins.
fn place(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// On a mismatch only the latest `#` need take another word, so this is never exponential.
fn fits(pattern: &[Word], words: &[&str]) -> bool {
    let (mut at, mut word) = (0, 0);
    let mut retry = None;
    while word < words.len() {
        match pattern.get(at) {
            Some(Word::Any) => {
                at += 1;
                retry = Some((at, word + 1));
            }
            Some(Word::One) => (at, word) = (at + 1, word + 1),
            Some(Word::Exact(exact)) if exact == words[word] => (at, word) = (at + 1, word + 1),
            _ => {
                let Some(resume) = retry else { return false };
                (at, word) = resume;
                retry = Some((at, word + 1));
            }
        }
    }
    pattern[at..].iter().all(|rest| *rest == Word::Any)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Error;

    #[test]
    fn a_tag_list_matches_exactly_and_never_an_untagged_message() {
        let tags = Tags::exact(" paid ||  || * || in stock").unwrap();
        let seen = ["paid", "Paid", "*", "in stock", "sent", ""].map(|tag| tags.matches(tag));
        assert_eq!(seen, [true, false, true, true, false, false]);
    }

    #[test]
    fn patterns_route_as_a_topic_exchange_does() {
        for (pattern, tag, expected) in [
            ("order.*.paid", "order.eu.paid", true),
            ("order.*.paid", "order.paid", false),
            ("order.*.paid", "order.eu.west.paid", false),
            ("order.#", "order", true),
            ("order.#", "order.eu.paid", true),
            ("order.#", "orders", false),
            ("#.paid", "paid", true),
            ("#.eu.#.paid", "a.eu.b.eu.c.paid", true),
            ("#.eu.*", "a.eu.b.eu", false),
            ("#", "", true),
            ("*", "", false),
            ("a.b || c.*", "c.d", true),
        ] {
            assert_eq!(
                Tags::patterns(pattern).unwrap().matches(tag),
                expected,
                "{pattern} on {tag}"
            );
        }
    }

    #[test]
    fn a_filter_that_could_match_nothing_is_refused_at_its_place() {
        let place = |result: Result<Tags>| match result {
            Err(Error::InvalidFilter { place, .. }) => place,
            other => panic!("{other:?}"),
        };
        assert_eq!(place(Tags::exact("||")), 1);
        assert_eq!(place(Tags::exact("é | b")), 3);
        assert_eq!(place(Tags::patterns("a || order*.paid")), 11);
    }
}
