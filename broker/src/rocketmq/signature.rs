//! The SDKs' signature, which covers only a date:
//! `MQv2-HMAC-SHA1 Credential=<user>, SignedHeaders=x-mq-date-time, Signature=<hex>`.
//!
//! Most SDKs write their local time as if it were UTC, so its age says nothing. The header is as
//! good as the secret to whoever sees it, and the engine treats it so.

use crate::{
    engine::{Result, access::Credentials},
    node::{Caller, Gate},
    transport::Ends,
};

pub(super) fn sign_in(gate: &Gate, ends: Ends, header: &str, date: &str) -> Result<Caller> {
    let Some((user, signature)) = read(header, date) else { return gate.sign_in(ends, None) };
    let (signed, signature) = ([date.as_bytes()], signature.unwrap_or_default());
    gate.sign_in(ends, Some(&Credentials::signed(user, &signed, &signature)))
}

/// The user, if the header names one, and the signature, if it can be one of `date`.
pub(super) fn read<'a>(header: &'a str, date: &str) -> Option<(&'a str, Option<[u8; 20]>)> {
    let field = |name| header.split([' ', ',']).find_map(|own| own.strip_prefix(name));
    // Some SDKs add a region and a service to the user, and Python's signs even without a user.
    let user = field("Credential=")?.split('/').next().filter(|user| !user.is_empty())?;
    Some((user, field("Signature=").filter(|_| is_date(date)).and_then(from_hex)))
}

/// Were any text taken for a date, the signature of a Remoting request would pass for one of these.
fn is_date(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_digit() || b"TZ:.+-".contains(&byte);
    matches!(text.find('T'), Some(8 | 10)) && text.len() <= 40 && text.bytes().all(allowed)
}

fn from_hex(text: &str) -> Option<[u8; 20]> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    let mut bytes = [0; 20];
    for (byte, &[high, low]) in bytes.iter_mut().zip(<&[_; 20]>::try_from(pairs).ok()?) {
        *byte = digit(high)? << 4 | digit(low)?;
    }
    Some(bytes)
}
