//! `apogee cluster`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use apogee_broker::engine::members::Member;
use apogee_client::proto::{
    AddNodeRequest, ClusterStatus, GetClusterRequest, NodeRequest, NodeRole, NodeStatus,
};
use serde_json::{Value, json};

use super::{
    Connection, Session,
    confirm::Confirmation,
    output::{self, Format, Table},
    progress::Progress,
    values,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const LONE: &str =
    "a lone broker, in no replica set; restart it with --node and --peers to grow one";

const EXAMPLES: &str = "\
Examples:
  apogee cluster status
  apogee cluster lead 2
  apogee cluster add 4=10.0.0.8:8081
  apogee cluster remove 1
  apogee cluster replace 3
  apogee cluster replace 3 5=10.0.0.9:8081

Start a node that is to be added on an empty folder, with --peers listing it and the others.";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Show each node's role and lag. Any node can say, even without a majority
    Status {
        #[command(flatten)]
        format: Format,
    },
    /// Add a running node, and wait until it has caught up and votes
    Add {
        /// Its id and gRPC address, as in --peers
        #[arg(value_name = "ID=ADDR", value_parser = values::member)]
        node: Member,
        #[command(flatten)]
        format: Format,
    },
    /// Take a node out of the set. If it leads, it hands over first
    Remove {
        #[arg(value_name = "ID", value_parser = node_id())]
        node: u64,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        format: Format,
    },
    /// Put a running, empty node in the place of one whose store is lost, and wait until it votes
    Replace {
        /// The id of the node that leaves
        #[arg(value_parser = node_id())]
        old: u64,
        /// The node that comes [default: the same id and address]
        #[arg(value_name = "ID=ADDR", value_parser = values::member)]
        new: Option<Member>,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        format: Format,
    },
    /// Hand the lead to another node
    Lead {
        /// Which one [default: any that has caught up]
        #[arg(value_name = "ID", value_parser = node_id())]
        node: Option<u64>,
        #[command(flatten)]
        format: Format,
    },
}

fn node_id() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..)
}

impl Command {
    pub fn run(self, connection: Connection) -> Result<()> {
        match self {
            Self::Status { format } => connection
                .run_unconnected(async |client| show(&client.cluster_status().await?, format)),
            Self::Add { node, format } => connection.run(async |session| {
                status(session).await?;
                let status = add(session, &node, 0).await?;
                format.report(format_args!("added {node}, and it votes"), to_json(&status))
            }),
            Self::Remove { node, confirmation, format } => connection.run(async |session| {
                let leaving = find(&status(session).await?, node)?;
                confirmation.ask(&format!("remove {leaving} from its replica set")).await?;
                let mut cluster = session.client.cluster();
                let status = session.call(cluster.remove_node(NodeRequest { node })).await?;
                let sentence = format_args!("removed {leaving}; stop it, and delete its folder");
                format.report(sentence, to_json(&status))
            }),
            Self::Replace { old, new, confirmation, format } => connection.run(async |session| {
                let leaving = find(&status(session).await?, old)?;
                let new = new.unwrap_or_else(|| leaving.clone());
                let action = format!("give up the store of {leaving}, and copy the log to {new}");
                confirmation.ask(&action).await?;
                let status = add(session, &new, old).await?;
                let sentence = format_args!("{new} has the place of node {old}, and it votes");
                format.report(sentence, to_json(&status))
            }),
            Self::Lead { node, format } => connection.run(async |session| {
                ensure!(is_set(session), "{} is {LONE}", session.server());
                let request = NodeRequest { node: node.unwrap_or(0) };
                let status = session.call(session.client.cluster().hand_over(request)).await?;
                format.report(format_args!("node {} leads", status.leader), to_json(&status))
            }),
        }
    }
}

fn is_set(session: &Session) -> bool {
    !session.client.description().nodes.is_empty()
}

async fn status(session: &Session) -> Result<ClusterStatus> {
    ensure!(is_set(session), "{} is {LONE}", session.server());
    session.call(session.client.cluster().get_cluster(GetClusterRequest {})).await
}

fn find(status: &ClusterStatus, node: u64) -> Result<Member> {
    let found = status.nodes.iter().find(|it| it.node == node);
    let found = found
        .with_context(|| format!("the set has no node {node}; see `apogee cluster status`"))?;
    Ok(Member { node, address: found.address.clone() })
}

/// The leader gives the node its vote by itself, so nothing depends on this wait.
async fn add(session: &Session, new: &Member, replaces: u64) -> Result<ClusterStatus> {
    let mut cluster = session.client.cluster();
    let request = AddNodeRequest { node: new.node, address: new.address.clone(), replaces };
    let mut status = session.call(cluster.add_node(request)).await?;
    let (progress, mut seen) = (Progress::saying(), Instant::now());
    loop {
        let Some(node) = status.nodes.iter().find(|it| it.node == new.node) else {
            bail!("{new} is no longer in the set; see `apogee cluster status`");
        };
        if node.up && matches!(node.role(), NodeRole::Follower | NodeRole::Leader) {
            return Ok(status);
        }
        let mut trouble = node.problem.clone();
        progress.say(match node.lag_entries {
            Some(lag) => format!("node {} is catching up, {lag} entries behind", new.node),
            None => format!("waiting for node {}", new.node),
        });
        tokio::time::sleep(POLL_INTERVAL).await;
        match cluster.get_cluster(GetClusterRequest {}).await {
            Ok(answer) => status = answer.into_inner(),
            Err(failure) => trouble = apogee_client::Error::from(failure).to_string(),
        }
        if trouble.is_empty() {
            seen = Instant::now();
        }
        ensure!(
            seen.elapsed() < session.timeout(),
            "{new} was added, and will vote once it has caught up, but: {trouble}"
        );
    }
}

fn show(status: &ClusterStatus, format: Format) -> Result<()> {
    if format.json || status.nodes.is_empty() {
        return format.report(format_args!("this is {LONE}"), to_json(status));
    }
    let mut summary = Table::default();
    summary.field("set", if status.set.is_empty() { "none yet" } else { &status.set });
    summary.field("seen by", format_args!("node {}", status.node));
    match status.leader {
        0 => summary.field("leader", "none"),
        leader => summary.field("leader", format_args!("node {leader}, in term {}", status.term)),
    }
    summary.print()?;

    let header = ["NODE", "ADDRESS", "ROLE", "STATE", "ENTRIES", "LAG", "VERSION"];
    let mut table = Table::with_header(&header);
    let figure = |figure: Option<u64>| figure.map(|it| it.to_string()).unwrap_or_default();
    for node in &status.nodes {
        let (entries, lag) = (figure(node.entries), figure(node.lag_entries));
        let (role, state) = (role(node).unwrap_or_default(), if node.up { "up" } else { "down" });
        table.row(&[&node.node, &node.address, &role, &state, &entries, &lag, &node.version]);
    }
    table.print_section()?;

    let mut problems = Table::with_header(&["PROBLEMS"]);
    let told =
        status.nodes.iter().filter(|node| !node.problem.is_empty()).map(|node| match node.up {
            true => format!("node {}: {}", node.node, node.problem),
            false => node.problem.clone(),
        });
    let own = Some(status.problem.clone()).filter(|problem| !problem.is_empty());
    own.into_iter().chain(told).for_each(|problem| problems.row(&[&problem]));
    problems.print_section()
}

fn role(node: &NodeStatus) -> Option<String> {
    let role = Some(node.role()).filter(|&role| role != NodeRole::Unspecified)?;
    Some(output::word(role.as_str_name(), "NODE_ROLE_"))
}

fn to_json(status: &ClusterStatus) -> Value {
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let id = |node: u64| (node != 0).then_some(node);
    let node = |node: &NodeStatus| {
        json!({
            "node": node.node,
            "address": node.address,
            "role": role(node),
            "up": node.up,
            "entries": node.entries,
            "lag_entries": node.lag_entries,
            "remoting_address": text(&node.remoting_address),
            "http_address": text(&node.http_address),
            "version": text(&node.version),
            "problem": text(&node.problem),
        })
    };
    json!({
        "set": text(&status.set),
        "node": id(status.node),
        "leader": id(status.leader),
        "term": status.term,
        "problem": text(&status.problem),
        "nodes": Value::from_iter(status.nodes.iter().map(node)),
    })
}
