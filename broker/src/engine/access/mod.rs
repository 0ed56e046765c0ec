//! Who a client is, and what it may do.
//!
//! A broker without users trusts its own machine. Once there is a user, everyone signs in, as a
//! proxy makes any stranger look local. A [`Principal`] only names who signed in: its [`Grant`] is
//! read from the ledger for every request, so a change of rights holds at once on every connection.

mod credentials;
mod rights;
#[cfg(test)]
mod tests;
mod throttle;

use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock},
    time::Instant,
};

use apogee_proto::v1::{Rights, Secret};
pub use credentials::{Credentials, check_secret};
use parking_lot::Mutex;
pub use rights::{Grant, Need, check_rights, covers};

use self::throttle::Throttle;
use super::{Error, Ledger, Result, record::UserSpec};

/// The admin whose secret is a setting and not in the log, so that it cannot be locked out.
pub const ROOT: &str = "root";
/// A secret of this length is taken to be beyond guessing.
const STRONG_SECRET_BYTES: usize = 32;

static ADMIN: LazyLock<Rights> = LazyLock::new(|| Rights { admin: true, ..Rights::default() });
static ALL_BUT_USERS: LazyLock<Rights> = LazyLock::new(|| Rights {
    admin_topics: vec!["*".into()],
    admin_groups: vec!["*".into()],
    monitor: true,
    ..Rights::default()
});

/// What the operator chooses at start-up. The default is the safe one.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// A client without credentials may do everything but manage users.
    pub allow_anonymous: bool,
    pub plaintext: Plaintext,
    pub root_secret: Option<Secret>,
}

/// What a connection without TLS may carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plaintext {
    Nothing,
    /// Credentials only within this machine. Whoever sees a signature can use it again, too.
    #[default]
    LocalCredentials,
    Anything,
}

/// What is known of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub tls: bool,
}

impl Ends {
    fn is_within_machine(&self) -> bool {
        self.peer.ip().is_loopback() || self.peer.ip() == self.local.ip()
    }
}

#[derive(Clone, Debug)]
pub enum Principal {
    Anonymous {
        within_machine: bool,
    },
    Root,
    /// As the user was at the sign-in, which lasts while the name has that secret.
    User(Arc<UserSpec>),
}

impl Principal {
    /// Empty for a client that has not signed in.
    pub fn name(&self) -> &str {
        match self {
            Self::Anonymous { .. } => "",
            Self::Root => ROOT,
            Self::User(user) => &user.name,
        }
    }
}

/// The policy, and the failed sign-ins that it has seen.
#[derive(Debug, Default)]
pub struct Access {
    policy: Policy,
    throttle: Mutex<Throttle>,
}

/// What some credentials claim, to be checked with no lock on the ledger: a signature covers a body.
#[derive(Debug)]
pub struct Claim(Option<Principal>);

impl Access {
    pub fn new(policy: Policy) -> Self {
        Self { policy, throttle: Mutex::default() }
    }

    /// Whether anyone has credentials. Until then, those that clients give are ignored.
    pub fn has_users(&self, ledger: &Ledger) -> bool {
        self.policy.root_secret.is_some() || !ledger.users().is_empty()
    }

    pub fn takes_credentials(&self, ends: Ends) -> bool {
        ends.tls
            || match self.policy.plaintext {
                Plaintext::Nothing => false,
                Plaintext::LocalCredentials => ends.is_within_machine(),
                Plaintext::Anything => true,
            }
    }

    /// Whom `name` stands for. `None` if the broker has no users.
    pub fn claim(&self, ledger: &Ledger, name: &str) -> Option<Claim> {
        self.has_users(ledger).then(|| match name {
            ROOT => Claim(self.policy.root_secret.as_ref().map(|_| Principal::Root)),
            _ => Claim(ledger.users().get(name).cloned().map(Principal::User)),
        })
    }

    /// Says who is at the other end. What that client may do is for [`Self::grant`] to say.
    ///
    /// An address that has failed too often is not told whether a guess was right. That would shut
    /// out its good clients too, so a connection that has signed in is exempt, and so is a secret
    /// that cannot be guessed.
    pub fn sign_in(
        &self,
        ends: Ends,
        claimed: Option<(Claim, &Credentials<'_>)>,
        now: impl FnOnce() -> Instant,
    ) -> Result<Principal> {
        if !ends.tls && self.policy.plaintext == Plaintext::Nothing {
            return Err(Error::SignIn(SignIn::TlsRequired));
        }
        let Some((Claim(principal), credentials)) = claimed else {
            return Ok(Principal::Anonymous { within_machine: ends.is_within_machine() });
        };
        if !self.takes_credentials(ends) {
            return Err(Error::SignIn(SignIn::Exposed));
        }
        let secret = match &principal {
            Some(Principal::User(user)) => Some(&user.secret),
            Some(_) => self.policy.root_secret.as_ref(),
            None => None,
        };
        // An unknown name costs the same work as a wrong secret.
        let secret = secret.map_or("", |secret| &secret.text);
        let is_strong = secret.len() >= STRONG_SECRET_BYTES;
        let proven = credentials.prove(secret);
        match principal.filter(|_| proven) {
            Some(principal) if is_strong => Ok(principal),
            principal => {
                self.throttle.lock().judge(ends.peer, credentials.user(), principal, now())
            }
        }
    }

    /// What `principal` may do as things stand.
    pub fn grant<'a>(&self, ledger: &'a Ledger, principal: &'a Principal) -> Result<Grant<'a>> {
        let rights = match principal {
            Principal::Root => &*ADMIN,
            Principal::User(then) => match ledger.users().get(&then.name) {
                Some(now) if now.secret == then.secret => &now.rights,
                _ => return Err(Error::SignIn(SignIn::Ended)),
            },
            Principal::Anonymous { within_machine: true } if !self.has_users(ledger) => &*ADMIN,
            Principal::Anonymous { .. } if self.policy.allow_anonymous => &*ALL_BUT_USERS,
            Principal::Anonymous { .. } => return Err(Error::SignIn(SignIn::Required)),
        };
        Ok(Grant { ledger, user: principal.name(), rights })
    }
}

/// Why a client is not let in. No variant tells whether a user exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignIn {
    #[error(
        "this broker needs credentials; give the client a user and its secret, which an admin makes \
         with `apogee user add`"
    )]
    Required,
    #[error("the user or the secret is wrong; check both")]
    Wrong,
    #[error("too many sign-ins from this address have failed; check the credentials, and wait")]
    Throttled,
    #[error("the user was removed or has a new secret; connect with current credentials")]
    Ended,
    #[error("this broker takes only TLS; turn it on in the client, as with an https:// address")]
    TlsRequired,
    #[error(
        "this broker needs credentials, and from another machine they need TLS; turn it on in the \
         client, or start the broker with --allow-plaintext-credentials on a trusted network"
    )]
    Exposed,
}
