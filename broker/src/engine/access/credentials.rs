//! How a client shows that it knows a secret. Every comparison takes constant time.

use std::borrow::Cow;

use apogee_proto::v1::Secret;
use base64::{Engine as _, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;

use crate::engine::{Error, Result};

const SECRET_BYTES: std::ops::RangeInclusive<usize> = 8..=256;

pub struct Credentials<'a> {
    user: Cow<'a, str>,
    proof: Proof<'a>,
}

enum Proof<'a> {
    Secret(String),
    Signature { signed: &'a [&'a [u8]], signature: &'a [u8] },
}

impl<'a> Credentials<'a> {
    /// Reads an `authorization` header of HTTP's Basic scheme. One that is not proves nothing.
    pub fn from_basic(header: &[u8]) -> Self {
        let read = || {
            let (scheme, encoded) = str::from_utf8(header).ok()?.split_once(' ')?;
            let pair = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
            let (user, secret) = pair.split_once(':')?;
            scheme.eq_ignore_ascii_case("basic").then(|| (user.to_owned(), secret.to_owned()))
        };
        let (user, secret) = read().unwrap_or_default();
        Self { user: user.into(), proof: Proof::Secret(secret) }
    }

    /// RocketMQ's kind: the HMAC-SHA1 of the pieces of `signed`, joined.
    pub fn signed(user: &'a str, signed: &'a [&'a [u8]], signature: &'a [u8]) -> Self {
        Self { user: user.into(), proof: Proof::Signature { signed, signature } }
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub(super) fn prove(&self, secret: &str) -> bool {
        match &self.proof {
            // Digests are compared, so that the time does not tell the secret's length either.
            Proof::Secret(given) => {
                let digest = |text: &str| keyed("").chain_update(text);
                digest(given).verify(&digest(secret).finalize().into_bytes()).is_ok()
            }
            Proof::Signature { signed, signature } => {
                signed.iter().fold(keyed(secret), Mac::chain_update).verify_slice(signature).is_ok()
            }
        }
    }
}

impl std::fmt::Debug for Credentials<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Credentials").finish_non_exhaustive()
    }
}

fn keyed(secret: &str) -> Hmac<Sha1> {
    Hmac::new_from_slice(secret.as_bytes()).expect("an HMAC takes a key of any length")
}

pub fn check_secret(secret: &Secret) -> Result<()> {
    let text = &secret.text;
    if SECRET_BYTES.contains(&text.len()) && !text.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!(
        "a secret is one line of {} to {} bytes; leave it to `apogee user` to make one",
        SECRET_BYTES.start(),
        SECRET_BYTES.end()
    )))
}
