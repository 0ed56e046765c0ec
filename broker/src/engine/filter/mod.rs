//! Which messages a reader wants.

mod sql;
mod tags;

use std::fmt;

use apogee_proto::{
    MessageView,
    v1::{self, filter::Kind},
};

use self::{sql::Sql, tags::Tags};
use super::{Error, Result, limits::abridged};

const FILTER_BYTES_MAX: usize = 64 << 10;

/// A checked filter. Two are equal if they are the same but for spacing and the order of their tags.
#[derive(Debug, Default)]
pub struct Filter {
    /// As its user wrote it. `None` if it matches everything.
    source: Option<v1::Filter>,
    test: Test,
}

/// What must be looked at to tell whether a message matches.
#[derive(Debug, Default, PartialEq)]
pub enum Test {
    #[default]
    Nothing,
    /// Its tag, which the index has.
    Tag(Tags),
    /// The message itself.
    Message(Sql),
}

impl Filter {
    pub fn new(source: Option<&v1::Filter>) -> Result<Self> {
        let Some(kind @ (Kind::Tags(text) | Kind::TagPattern(text) | Kind::Sql(text))) =
            source.and_then(|filter| filter.kind.as_ref())
        else {
            return Ok(Self::default());
        };
        if text.len() > FILTER_BYTES_MAX {
            let cause = format!("it is longer than {FILTER_BYTES_MAX} bytes; shorten it");
            return Err(invalid(text, text.floor_char_boundary(FILTER_BYTES_MAX), cause));
        }
        let test = match kind {
            Kind::Tags(_) if matches!(text.trim(), "" | "*") => return Ok(Self::default()),
            Kind::Tags(_) => Test::Tag(Tags::exact(text)?),
            Kind::TagPattern(_) => Test::Tag(Tags::patterns(text)?),
            Kind::Sql(_) => Test::Message(Sql::parse(text)?),
        };
        Ok(Self { source: source.cloned(), test })
    }

    pub fn source(&self) -> Option<&v1::Filter> {
        self.source.as_ref()
    }

    pub fn test(&self) -> &Test {
        &self.test
    }

    pub fn matches(&self, message: &MessageView<'_>) -> bool {
        match &self.test {
            Test::Nothing => true,
            Test::Tag(tags) => tags.matches(message.tag),
            Test::Message(sql) => sql.matches(message),
        }
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.test == other.test
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source.as_ref().and_then(|filter| filter.kind.as_ref()) {
            None => write!(formatter, "no filter"),
            Some(Kind::Tags(text)) => write!(formatter, "the tags {:?}", abridged(text)),
            Some(Kind::TagPattern(text)) => {
                write!(formatter, "the tag pattern {:?}", abridged(text))
            }
            Some(Kind::Sql(text)) => write!(formatter, "the SQL {:?}", abridged(text)),
        }
    }
}

/// An error at byte `at` of `text`.
fn invalid(text: &str, at: usize, cause: impl Into<String>) -> Error {
    Error::InvalidFilter { place: text[..at].chars().count() + 1, cause: cause.into() }
}
