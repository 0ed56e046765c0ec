//! Slows down guessing: an address gets a few failed sign-ins at once, and then one a second.

use std::{
    hash::BuildHasher,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use super::{Principal, SignIn};
use crate::engine::{Error, Result};

pub const FAILURES_AT_ONCE: u32 = 10;
const FAILURE_COST: Duration = Duration::from_secs(1);
/// Of each table. A full one starts over: whoever has that many addresses is not slowed anyway.
pub const REMEMBERED_MAX: usize = 65_536;

#[derive(Debug, Default)]
pub struct Throttle {
    /// When each address will have paid for its failures.
    pub(super) debts: std::collections::HashMap<IpAddr, Instant>,
    /// Hashes of the connections that have signed in, each with its user.
    trusted: std::collections::HashSet<u64>,
}

impl Throttle {
    /// Answers an attempt to sign in as `user`, which has proven `principal` or failed.
    pub fn judge(
        &mut self,
        peer: SocketAddr,
        user: &str,
        principal: Option<Principal>,
        now: Instant,
    ) -> Result<Principal> {
        let (source, connection) =
            (source(peer.ip()), self.trusted.hasher().hash_one((peer, user)));
        let debt = self.debts.get(&source).map_or(now, |&until| until.max(now));
        let spent = debt + FAILURE_COST > now + FAILURE_COST * FAILURES_AT_ONCE;
        match principal {
            Some(principal) if self.trusted.contains(&connection) => Ok(principal),
            Some(principal) if !spent => {
                if self.trusted.len() >= REMEMBERED_MAX {
                    self.trusted.clear();
                }
                self.trusted.insert(connection);
                Ok(principal)
            }
            _ => {
                self.trusted.remove(&connection);
                if spent {
                    return Err(Error::SignIn(SignIn::Throttled));
                }
                if self.debts.len() >= REMEMBERED_MAX {
                    self.debts.clear();
                }
                self.debts.insert(source, debt + FAILURE_COST);
                Err(Error::SignIn(SignIn::Wrong))
            }
        }
    }
}

/// One machine commonly has a whole /64 of IPv6.
fn source(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
