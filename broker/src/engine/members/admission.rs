//! How a store comes to belong to a replica set. Until then nothing is written to it.
//!
//! A set is founded once, by one node, when every node of `--peers` answers, agrees on the list and
//! belongs to no set. Waiting for all of them is what keeps two wiped nodes from founding a second
//! set beside a survivor. Every other store joins when a member lists it by its own voter id.

use std::collections::BTreeMap;

use apogee_proto::v1::PeerIntroduction;

use super::{Member, Voter};

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// With these others.
    Found(BTreeMap<Voter, Member>),
    Join {
        set: u64,
    },
    /// With the cause and the remedy.
    Wait(String),
}

/// What `own` is to do, given the answer of each node in its `--peers`.
pub fn decide(
    own: &PeerIntroduction,
    answers: &[(Member, Result<PeerIntroduction, String>)],
) -> Verdict {
    let heard = answers.iter().filter_map(|(member, answer)| Some((member, answer.as_ref().ok()?)));
    let mut members = heard.clone().filter(|(_, other)| other.set != 0);
    if let Some((_, other)) = members.clone().find(|(_, it)| it.members.contains_key(&own.voter)) {
        return Verdict::Join { set: other.set };
    }
    if let Some((member, other)) = members.next() {
        return Verdict::Wait(outsider(own, member, other));
    }

    for (member, answer) in answers {
        let problem = match answer {
            Err(problem) => format!("a new set needs all of its nodes, and {problem}"),
            Ok(other) if member.node == own.node && other.voter != own.voter => format!(
                "another process at {} is node {} too; give each node its own --node",
                member.address, own.node
            ),
            Ok(other) if other.peers != own.peers => format!(
                "{member} has --peers {} and this node has {}; give every node the same list",
                list(&other.peers),
                list(&own.peers)
            ),
            Ok(_) => continue,
        };
        return Verdict::Wait(problem);
    }
    let holders: Vec<_> = heard.clone().filter(|(_, other)| other.has_data).collect();
    let founder = match holders[..] {
        [] => heard.clone().map(|(member, _)| member.node).min().unwrap_or(own.node),
        [(holder, _)] => holder.node,
        [(one, _), (another, _), ..] => {
            return Verdict::Wait(format!(
                "{one} and {another} both hold a lone broker's data, and a set grows from one; \
                 start the others on empty folders"
            ));
        }
    };
    if founder != own.node {
        return Verdict::Wait(format!("node {founder} is about to found the set"));
    }
    let others = heard.filter(|(member, _)| member.node != own.node);
    Verdict::Found(others.map(|(member, other)| (other.voter, member.clone())).collect())
}

/// Why `own` is not in the set that `member` belongs to.
fn outsider(own: &PeerIntroduction, member: &Member, other: &PeerIntroduction) -> String {
    let (node, address) = (own.node, &own.peers[&own.node]);
    if own.has_data {
        format!(
            "this node holds a lone broker's data, and {member} belongs to a set already; \
             start this node on an empty folder, or without --node and --peers"
        )
    } else if other.members.values().any(|&taken| taken == node) {
        format!(
            "the set knows node {node} with another store, so this one may not vote in its place; \
             if that store is lost, run `apogee cluster replace {node} {node}={address}`"
        )
    } else {
        format!("this node is not in the set yet; run `apogee cluster add {node}={address}`")
    }
}

fn list(peers: &BTreeMap<u64, String>) -> String {
    let peers: Vec<_> = peers.iter().map(|(node, address)| format!("{node}={address}")).collect();
    peers.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three nodes on empty folders, whose voter ids are ten times their node ids.
    fn fresh() -> [PeerIntroduction; 3] {
        let peers: BTreeMap<_, _> = (1..=3).map(|node| (node, format!("host{node}:1"))).collect();
        [1, 2, 3].map(|node| PeerIntroduction {
            node,
            voter: node * 10,
            peers: peers.clone(),
            ..Default::default()
        })
    }

    fn verdicts(nodes: &[PeerIntroduction; 3], silent: u64) -> [Verdict; 3] {
        let answers = nodes.clone().map(|it| {
            let member = Member { node: it.node, address: format!("host{}:1", it.node) };
            (member, if it.node == silent { Err("it is down".into()) } else { Ok(it) })
        });
        nodes.each_ref().map(|own| decide(own, &answers))
    }

    fn waits(verdict: &Verdict, words: &str) -> bool {
        matches!(verdict, Verdict::Wait(cause) if cause.contains(words))
    }

    #[test]
    fn the_one_node_with_data_founds_the_set_or_else_the_lowest() {
        let mut nodes = fresh();
        let founders = |nodes: &_| verdicts(nodes, 0).map(|it| matches!(it, Verdict::Found(_)));
        assert_eq!(founders(&nodes), [true, false, false]);
        nodes[2].has_data = true;
        assert_eq!(founders(&nodes), [false, false, true]);
        nodes[1].has_data = true;
        assert!(verdicts(&nodes, 0).iter().all(|it| waits(it, "both hold")));
    }

    #[test]
    fn two_empty_nodes_found_no_set_while_the_third_is_silent() {
        assert!(verdicts(&fresh(), 3).iter().all(|it| waits(it, "it is down")));
    }

    #[test]
    fn lists_that_disagree_found_no_set() {
        let mut nodes = fresh();
        nodes[1].peers.insert(4, "host4:1".into());
        assert!(verdicts(&nodes, 0).iter().all(|it| waits(it, "4=host4:1")));
    }

    #[test]
    fn a_store_joins_only_under_its_own_voter_id() {
        let mut nodes = fresh();
        (nodes[0].set, nodes[0].members) = (7, [(10, 1), (20, 2), (99, 3)].into());
        let [_, listed, wiped] = verdicts(&nodes, 0);
        assert_eq!(listed, Verdict::Join { set: 7 });
        assert!(waits(&wiped, "apogee cluster replace 3 3=host3:1"));
    }
}
