//! SQL92 filters over a message's tag and properties, with RocketMQ's results.
//!
//! Properties are text, and the literal that one is compared with decides how it is read. Logic has
//! three values. Only TRUE delivers: NULL does not, nor does text that fails to read as a number.

mod lexer;
mod parser;
#[cfg(test)]
mod tests;

use std::{cmp::Ordering, collections::BTreeSet};

use apogee_proto::MessageView;

use crate::engine::Result;

#[derive(Debug, PartialEq)]
pub struct Sql(Expr);

#[derive(Debug, PartialEq)]
enum Expr {
    Null,
    Bool(bool),
    /// An integer that fits 32 bits, so a property compared with it must too.
    Int(i32),
    Long(i64),
    Float(f64),
    Text(String),
    Tag,
    Keys,
    Property(String),
    /// Of something that is not a number.
    Negated,
    Not(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    IsNull(Box<Expr>),
    Equal(Box<[Expr; 2]>),
    /// Whether the two are in this order, or with `true` that they are not.
    Ordered(Box<[Expr; 2]>, Ordering, bool),
    Between(Box<[Expr; 3]>),
    In(Box<Expr>, BTreeSet<String>),
    /// With `true`, its NOT form.
    Search(Box<Expr>, Search, String, bool),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Search {
    Contains,
    StartsWith,
    EndsWith,
}

#[derive(Clone, Copy, Debug)]
enum Value<'a> {
    Null,
    Bool(bool),
    Int(i32),
    Long(i64),
    Float(f64),
    Text(&'a str),
}

/// Two values could not be compared, which fails the whole filter.
struct Mismatch;

type Truth = std::result::Result<Option<bool>, Mismatch>;

struct Subject<'a> {
    message: &'a MessageView<'a>,
    joined_keys: std::cell::OnceCell<String>,
}

impl Sql {
    pub fn parse(text: &str) -> Result<Self> {
        parser::parse(text).map(Self)
    }

    pub fn matches(&self, message: &MessageView<'_>) -> bool {
        matches!(
            self.0.truth(&Subject { message, joined_keys: Default::default() }),
            Ok(Some(true))
        )
    }
}

impl Expr {
    fn value<'a>(&'a self, subject: &'a Subject<'a>) -> std::result::Result<Value<'a>, Mismatch> {
        let text = |text: &'a str| if text.is_empty() { Value::Null } else { Value::Text(text) };
        Ok(match self {
            Self::Null | Self::Negated => Value::Null,
            Self::Int(number) => Value::Int(*number),
            Self::Long(number) => Value::Long(*number),
            Self::Float(number) => Value::Float(*number),
            Self::Text(literal) => Value::Text(literal),
            Self::Tag => text(subject.message.tag),
            Self::Keys => text(
                subject
                    .joined_keys
                    .get_or_init(|| subject.message.keys().collect::<Vec<_>>().join(" ")),
            ),
            Self::Property(name) => text(subject.message.property(name).unwrap_or_default()),
            _ => self.truth(subject)?.map_or(Value::Null, Value::Bool),
        })
    }

    fn truth(&self, subject: &Subject<'_>) -> Truth {
        let ordered = |left: &Self, right: &Self, order: Ordering, negated: bool| -> Truth {
            match (left.value(subject)?, right.value(subject)?) {
                (Value::Null, _) | (_, Value::Null) => Ok(None),
                (left, right) => Ok(Some((compare(left, right)? == order) != negated)),
            }
        };
        match self {
            Self::Bool(truth) => Ok(Some(*truth)),
            Self::Not(inner) => Ok(inner.truth(subject)?.map(|truth| !truth)),
            Self::All(terms) => fold(terms.iter().map(|term| term.truth(subject)), false),
            Self::Any(terms) => fold(terms.iter().map(|term| term.truth(subject)), true),
            Self::IsNull(inner) => Ok(Some(matches!(inner.value(subject)?, Value::Null))),
            Self::Equal(sides) => Ok(match (sides[0].value(subject)?, sides[1].value(subject)?) {
                (Value::Null, Value::Null) => Some(true),
                (Value::Null, _) => None,
                (_, Value::Null) => Some(false),
                (Value::Text(left), Value::Text(right)) => Some(left == right),
                (left, right) => Some(compare(left, right)?.is_eq()),
            }),
            Self::Ordered(sides, order, negated) => ordered(&sides[0], &sides[1], *order, *negated),
            Self::Between(parts) => {
                let bounds = [(&parts[1], Ordering::Less), (&parts[2], Ordering::Greater)];
                fold(
                    bounds
                        .into_iter()
                        .map(|(bound, outside)| ordered(&parts[0], bound, outside, true)),
                    false,
                )
            }
            Self::In(name, texts) => Ok(match name.value(subject)? {
                Value::Text(text) => Some(texts.contains(text)),
                _ => None,
            }),
            Self::Search(inner, search, pattern, negated) => {
                Ok(Some(match inner.value(subject)? {
                    Value::Text(text) if !pattern.is_empty() => {
                        let found = match search {
                            Search::Contains => text.contains(pattern),
                            Search::StartsWith => text.starts_with(pattern),
                            Search::EndsWith => text.ends_with(pattern),
                        };
                        found != *negated
                    }
                    _ => false,
                }))
            }
            _ => Ok((!matches!(self.value(subject)?, Value::Null)).then_some(false)),
        }
    }
}

/// AND, which the first `false` decides, or OR, which the first `true` does.
fn fold(terms: impl Iterator<Item = Truth>, decisive: bool) -> Truth {
    let mut result = Some(!decisive);
    for term in terms {
        match term? {
            Some(truth) if truth == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => result = None,
        }
    }
    Ok(result)
}

fn compare(left: Value<'_>, right: Value<'_>) -> std::result::Result<Ordering, Mismatch> {
    use Value::*;
    let float = |text: &str| text.trim().parse::<f64>().ok();
    let order = match (left, right) {
        (Text(left), Text(right)) => {
            float(left).zip(float(right)).and_then(|(left, right)| left.partial_cmp(&right))
        }
        (Text(text), Int(number)) => text.parse::<i32>().ok().map(|own| own.cmp(&number)),
        (Text(text), Long(number)) => text.parse::<i64>().ok().map(|own| own.cmp(&number)),
        (Text(text), Float(number)) => float(text).and_then(|own| own.partial_cmp(&number)),
        (Text(text), Bool(truth)) => Some(text.eq_ignore_ascii_case("true").cmp(&truth)),
        (Bool(left), Bool(right)) => Some(left.cmp(&right)),
        (Bool(_) | Null, _) | (_, Bool(_) | Null) => None,
        (_, Text(_)) => Some(compare(right, left)?.reverse()),
        (Int(left), _) => Some(compare(Long(left.into()), right)?),
        (_, Int(right)) => Some(compare(left, Long(right.into()))?),
        (Long(left), Long(right)) => Some(left.cmp(&right)),
        (Long(left), Float(right)) => (left as f64).partial_cmp(&right),
        (Float(left), Long(right)) => left.partial_cmp(&(right as f64)),
        (Float(left), Float(right)) => left.partial_cmp(&right),
    };
    order.ok_or(Mismatch)
}
