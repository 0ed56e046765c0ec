//! The pieces of JSON that several requests share.

use apogee_proto::v1::{self, filter::Kind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::BROKER;
use crate::engine::{Result, filter::Filter};

const TAGS: &str = "TAG";
const SQL: &str = "SQL92";

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Queue {
    pub broker_name: String,
    pub queue_id: u32,
    pub topic: String,
}

/// What a consumer wants of one topic.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subscription {
    pub topic: String,
    pub sub_string: Option<String>,
    pub expression_type: Option<String>,
    #[serde(default)]
    pub sub_version: i64,
}

impl Subscription {
    pub fn new(topic: &str, filter: &Filter, sub_version: i64) -> Self {
        let (kind, text) = match filter.source().and_then(|source| source.kind.as_ref()) {
            None => (TAGS, "*"),
            Some(Kind::Tags(text) | Kind::TagPattern(text)) => (TAGS, &**text),
            Some(Kind::Sql(text)) => (SQL, &**text),
        };
        let (sub_string, expression_type) = (Some(text.into()), Some(kind.into()));
        Self { topic: topic.into(), sub_string, expression_type, sub_version }
    }

    pub fn filter(&self) -> Result<Filter> {
        filter(self.expression_type.as_deref(), self.sub_string.as_deref().unwrap_or_default())
    }
}

pub fn is_tags(kind: Option<&str>) -> bool {
    kind != Some(SQL)
}

/// Tags that the engine cannot filter by are left to the client, which checks tags in any case.
pub fn filter(kind: Option<&str>, text: &str) -> Result<Filter> {
    let new = |kind| Filter::new(Some(&v1::Filter { kind: Some(kind) }));
    match is_tags(kind) {
        true => Ok(new(Kind::Tags(text.into())).unwrap_or_default()),
        false => new(Kind::Sql(text.into())),
    }
}

/// The member `offsetTable`, whose keys are objects: not JSON, but what RocketMQ's tools read.
pub fn offset_table<'a>(rows: impl IntoIterator<Item = (&'a str, u32, Value)>) -> String {
    let row = |(topic, queue_id, value): (&str, u32, Value)| {
        let queue = Queue { broker_name: BROKER.into(), queue_id, topic: topic.into() };
        format!("{}:{value}", serde_json::to_string(&queue).expect("its keys are text"))
    };
    format!("\"offsetTable\":{{{}}}", rows.into_iter().map(row).collect::<Vec<_>>().join(","))
}
