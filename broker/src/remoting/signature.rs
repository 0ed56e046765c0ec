//! RocketMQ's ACL signatures: an HMAC of a request's field values, in the order of their names, and
//! then its body.
//!
//! Whoever has seen one request can repeat it, so a connection is never trusted for having made one.

use base64::{Engine as _, engine::general_purpose::STANDARD};

use super::frame::Command;
use crate::{
    engine::{Result, access::Credentials},
    node::{Caller, Gate},
    transport::Ends,
};

const USER: &str = "AccessKey";
const SIGNATURE: &str = "Signature";
/// Go's client sends this field unsigned.
const TOKEN: &str = "SecurityToken";
/// Clients up to the version add this field after signing.
const LATE_FIELD: &str = "_UNIQUE_KEY_QUERY";
const LATE_FIELD_VERSION_MAX: i32 = 399;

pub(super) fn sign_in(gate: &Gate, ends: Ends, command: &Command<'_>) -> Result<Caller> {
    let Some(user) = command.get(USER) else { return gate.sign_in(ends, None) };
    let is_signed = |name: &str| match name {
        SIGNATURE => false,
        TOKEN => !command.is_from_go(),
        LATE_FIELD => command.version > LATE_FIELD_VERSION_MAX,
        _ => true,
    };
    let mut fields: Vec<_> = command.fields.iter().filter(|(name, _)| is_signed(name)).collect();
    fields.sort_by_key(|&(name, _)| name);
    let signed: Vec<_> =
        fields.into_iter().map(|(_, value)| value.as_bytes()).chain([command.body]).collect();
    let mut signature = [0; 32];
    let bytes = STANDARD.decode_slice(command.get(SIGNATURE).unwrap_or_default(), &mut signature);
    gate.sign_in(ends, Some(&Credentials::signed(user, &signed, &signature[..bytes.unwrap_or(0)])))
}
