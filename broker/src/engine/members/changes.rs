//! Which lists of nodes make a set, and which changes to one are allowed.

use std::collections::BTreeMap;

use apogee_proto::v1::PeerIntroduction;

use super::{Member, NODES_MAX, Voter};
use crate::engine::{Error, Result};

/// What a request to add a node comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addition {
    /// The request was a repeat.
    Done,
    /// The store is a member already. It keeps its log, under a new id or address.
    Moved,
    New,
}

/// Checks the nodes that a set starts with.
pub fn check_list(nodes: &[Member]) -> Result<()> {
    check_size(nodes.len())?;
    for (nth, node) in nodes.iter().enumerate() {
        if let Some(other) = nodes[..nth].iter().find(|other| other.clashes_with(node)) {
            return conflict(format!(
                "--peers has {other} and {node}; give each its own id and address"
            ));
        }
    }
    Ok(())
}

/// Whether `newcomer`, which says `found` of itself, may join the `members` of `set`. It takes the
/// place of the node `replaces`, unless that is 0.
pub fn check_addition(
    set: u64,
    members: &BTreeMap<Voter, Member>,
    newcomer: &Member,
    found: &PeerIntroduction,
    replaces: u64,
) -> Result<Addition> {
    if let Some(known) = members.get(&found.voter) {
        return Ok(if known == newcomer { Addition::Done } else { Addition::Moved });
    }
    if found.has_data || found.set != 0 && found.set != set {
        let holds = if found.has_data { "a lone broker's" } else { "another set's" };
        return conflict(format!("{newcomer} holds {holds} data; start it on an empty folder"));
    }
    let staying = members.values().filter(|member| member.node != replaces);
    if let Some(other) = staying.clone().find(|other| other.clashes_with(newcomer)) {
        return conflict(format!(
            "the set already has {other}; choose another id and address, or if that node's \
             store is lost, run `apogee cluster replace {} {}={}`",
            other.node, newcomer.node, newcomer.address
        ));
    }
    check_size(staying.count() + 1).map(|()| Addition::New)
}

/// Refuses to remove `node` unless a majority of the voters that stay answer.
pub fn check_removal(node: u64, staying: usize, answering: usize) -> Result<()> {
    if answering * 2 > staying {
        return Ok(());
    }
    conflict(format!(
        "without node {node}, {answering} of the {staying} voters that stay would answer, which \
         is no majority; add a node, or bring back or remove those that are down"
    ))
}

impl Member {
    fn clashes_with(&self, other: &Self) -> bool {
        self.node == other.node || self.address == other.address
    }
}

fn check_size(nodes: usize) -> Result<()> {
    if nodes <= NODES_MAX {
        return Ok(());
    }
    conflict(format!("a set has at most {NODES_MAX} nodes; remove one first"))
}

fn conflict<T>(cause: String) -> Result<T> {
    Err(Error::SetConflict(cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(node: u64, host: u64) -> Member {
        Member { node, address: format!("host{host}:1") }
    }

    /// Asks a set of `nodes`, whose voter ids are ten times their node ids.
    fn add(nodes: u64, newcomer: Member, voter: Voter, replaces: u64) -> Result<Addition> {
        let members = (1..=nodes).map(|node| (node * 10, member(node, node))).collect();
        let found = PeerIntroduction { voter, ..Default::default() };
        check_addition(7, &members, &newcomer, &found, replaces)
    }

    #[test]
    fn no_two_members_come_to_share_an_id_or_an_address() {
        assert_eq!(add(3, member(4, 4), 99, 0), Ok(Addition::New));
        assert_eq!(add(3, member(3, 3), 99, 3), Ok(Addition::New));
        assert_eq!(add(3, member(3, 3), 30, 0), Ok(Addition::Done));
        assert_eq!(add(3, member(3, 9), 30, 0), Ok(Addition::Moved));
        assert!(add(3, member(3, 9), 99, 0).is_err() && add(3, member(9, 3), 99, 0).is_err());
    }

    #[test]
    fn a_full_set_takes_a_node_only_in_the_place_of_another() {
        let nodes = NODES_MAX as u64;
        assert!(add(nodes, member(99, 99), 999, 0).is_err());
        assert_eq!(add(nodes, member(99, 99), 999, 1), Ok(Addition::New));
    }
}
