//! One line of an import: a message as `export` and `consume --json` print it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use apogee_client::proto::{
    Codec, Message,
    message::{Delay, Expiry},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, de::IgnoredAny};

/// Only a broker sets a message's origin, as a redrive trusts it. So this property keeps it.
const ORIGIN: &str = "APOGEE_ORIGIN";

/// A field that is misspelt would be lost in silence, so an unknown one is refused.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    body: Option<String>,
    body_base64: Option<String>,
    id: Option<String>,
    tag: Option<String>,
    keys: Option<Vec<String>>,
    order_key: Option<String>,
    properties: Option<BTreeMap<String, String>>,
    priority: Option<u32>,
    delay_ms: Option<u64>,
    deliver_at_ms: Option<u64>,
    ttl_ms: Option<u64>,
    expire_at_ms: Option<u64>,
    codec: Option<String>,
    flag: Option<i32>,
    born_at_ms: Option<u64>,
    born_host: Option<String>,
    retries: Option<u32>,
    queue: Option<u32>,
    order_queues: Option<u32>,
    stored_at_ms: Option<u64>,
    origin: Option<serde_json::Value>,
    // The broker gives these anew.
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
    #[serde(rename = "attempt")]
    _attempt: Option<IgnoredAny>,
}

#[derive(Debug)]
pub struct Line {
    pub message: Message,
    pub queue: Option<u32>,
    /// How many queues order keys hashed over where it came from.
    pub order_queues: Option<u32>,
}

impl Line {
    pub fn parse(text: &[u8], is_base64: bool) -> Result<Self> {
        const REMEDY: &str = r#"write one JSON object a line, as in {"body": "order 7 paid"}"#;
        ensure!(text.trim_ascii_start().starts_with(b"{"), "it is not a JSON object; {REMEDY}");
        let fields: Fields = serde_json::from_slice(text).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            if error.is_data() { anyhow!(cause) } else { anyhow!("{cause}; {REMEDY}, in UTF-8") }
        })?;
        let decode = |text: String| BASE64_STANDARD.decode(text).context("its body is not Base64");
        let body = match (fields.body_base64, fields.body) {
            (Some(encoded), _) => decode(encoded)?,
            (None, Some(encoded)) if is_base64 => decode(encoded)?,
            (None, Some(text)) => text.into_bytes(),
            (None, None) => bail!("it has no body; give it `body` or `body_base64`"),
        };
        let delays =
            [fields.delay_ms.map(Delay::DelayMs), fields.deliver_at_ms.map(Delay::DeliverAtMs)];
        let expiries =
            [fields.ttl_ms.map(Expiry::TtlMs), fields.expire_at_ms.map(Expiry::ExpireAtMs)];
        let mut properties = fields.properties.unwrap_or_default();
        properties.extend(fields.origin.map(|origin| (ORIGIN.into(), origin.to_string())));
        let message = Message {
            body: body.into(),
            id: fields.id.unwrap_or_default(),
            tag: fields.tag.unwrap_or_default(),
            keys: fields.keys.unwrap_or_default(),
            order_key: fields.order_key.unwrap_or_default(),
            properties,
            priority: fields.priority,
            delay: one_of(delays, "`delay_ms` and `deliver_at_ms`")?,
            expiry: one_of(expiries, "`ttl_ms` and `expire_at_ms`")?,
            codec: fields.codec.as_deref().map_or(Ok(0), codec)?,
            flag: fields.flag.unwrap_or_default(),
            born_at_ms: fields.born_at_ms.or(fields.stored_at_ms).unwrap_or_default(),
            born_host: fields.born_host.unwrap_or_default(),
            retries: fields.retries.unwrap_or_default(),
            origin: None,
        };
        Ok(Self { message, queue: fields.queue, order_queues: fields.order_queues })
    }
}

fn one_of<T>([one, other]: [Option<T>; 2], names: &str) -> Result<Option<T>> {
    ensure!(one.is_none() || other.is_none(), "it has both {names}; keep one");
    Ok(one.or(other))
}

/// The reverse of [`crate::cli::record::codec`].
fn codec(word: &str) -> Result<i32> {
    let known = Codec::from_str_name(&format!("CODEC_{}", word.to_uppercase())).map(i32::from);
    known.or(word.parse().ok()).context("its codec is none of zlib, gzip, lz4 and zstd")
}
