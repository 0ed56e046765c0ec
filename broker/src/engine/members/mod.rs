//! Who belongs to a replica set: the stored form, how a store comes to belong ([`admission`]), and
//! which [`changes`] are allowed.

pub mod admission;
pub mod changes;

use std::{collections::BTreeMap, fmt, net::IpAddr};

use apogee_storage::{Entry, LogId, Payload};
use prost::Message;

use super::{Error, Result};

/// Consensus knows a store by this random number, and not by its node's id.
pub type Voter = u64;

const NODES_MAX: usize = 15;
const ADDRESS_BYTES_MAX: usize = 300;

/// The payload of a membership entry. Members go by their stores' voter ids.
#[derive(Clone, PartialEq, Message)]
pub struct Membership {
    /// A lone broker names itself here, and leaves the rest empty.
    #[prost(uint64, repeated, tag = "1")]
    pub voters: Vec<u64>,
    /// A decision needs a majority of each. There are two while the voters change.
    #[prost(message, repeated, tag = "2")]
    pub electorates: Vec<Electorate>,
    /// Those in no electorate are learners.
    #[prost(btree_map = "fixed64, message", tag = "3")]
    pub members: BTreeMap<u64, Member>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Electorate {
    #[prost(fixed64, repeated, tag = "1")]
    pub voters: Vec<u64>,
}

#[derive(Clone, PartialEq, Eq, Message)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub node: u64,
    /// `HOST:PORT`, or with TLS, `https://HOST:PORT`.
    #[prost(string, tag = "2")]
    pub address: String,
}

/// A set's membership, with the id of the entry that made it.
#[derive(Clone, PartialEq, Message)]
pub struct Members {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    #[prost(fixed64, tag = "2")]
    pub leader: u64,
    #[prost(uint64, tag = "3")]
    pub index: u64,
    #[prost(message, required, tag = "4")]
    pub membership: Membership,
}

impl Members {
    pub fn of(entry: &Entry) -> Option<Self> {
        let Payload::Membership(bytes) = &entry.payload else { return None };
        let membership = Membership::decode(bytes.clone()).ok()?;
        let LogId { term, leader, index } = entry.id;
        (!membership.members.is_empty()).then_some(Self {
            term,
            leader,
            index: index.0,
            membership,
        })
    }
}

impl Member {
    pub fn checked(node: u64, address: &str) -> Result<Self> {
        let address = address.strip_prefix("http://").unwrap_or(address);
        let (host, port) = host_and_port(address);
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte);
        let is_anywhere = matches!(host, "" | "0.0.0.0" | "[::]");
        let is_sound = !is_anywhere && host.bytes().all(allowed) && port > 0;
        if node == 0 || !is_sound || address.len() > ADDRESS_BYTES_MAX {
            return Err(Error::InvalidArgument(
                "write a node as ID=HOST:PORT, with an id from 1 and the gRPC address that the \
                 others reach it at, as in 2=10.0.0.6:8081"
                    .into(),
            ));
        }
        Ok(Self { node, address: address.into() })
    }

    /// Whether its address can only mean this machine.
    pub fn is_local(&self) -> bool {
        let (host, _) = host_and_port(&self.address);
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "localhost" || ip.is_ok_and(|ip| ip.to_canonical().is_loopback())
    }
}

/// The parts of a member's address. The port is 0 if it has none.
pub fn host_and_port(address: &str) -> (&str, u16) {
    let bare = address.strip_prefix("https://").unwrap_or(address);
    let (host, port) = bare.rsplit_once(':').unwrap_or_default();
    (host, port.parse().unwrap_or(0))
}

impl fmt::Display for Member {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "node {} at {}", self.node, self.address)
    }
}
