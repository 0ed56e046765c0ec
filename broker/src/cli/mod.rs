//! The command line. It translates words into calls and answers into text, and holds no rule of
//! its own.
//!
//! Results go to standard output. Questions, progress, notes and errors go to standard error.

mod bench;
mod bus_error;
mod cluster;
mod completions;
mod confirm;
mod consume;
mod dlq;
mod edit;
mod group;
mod lines;
mod message;
mod output;
mod printer;
mod progress;
mod record;
mod retention;
mod secret;
mod send;
mod serve;
mod session;
mod signals;
mod store;
mod timer;
mod topic;
mod transaction;
mod user;
mod values;
mod variables;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};

pub use self::output::{OutputClosed, note};
use self::session::{Connection, Session};

const EXAMPLES: &str = "\
Examples:
  apogee serve
  apogee send orders 'order 7 paid'
  apogee consume orders --group billing --count 1
  apogee group info billing

Each command has examples of its own, as in `apogee send --help`.";

/// A durable message broker in one binary
#[derive(Debug, clap::Parser)]
#[command(name = "apogee", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
    #[arg(skip)]
    unknown_variables: Vec<String>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Run the broker
    Serve(Box<serve::Args>),
    /// Send a message, or one for each line of standard input
    Send(send::Args),
    /// Print a topic's messages, for a group or just to look
    Consume(consume::Args),
    /// Manage topics
    #[command(subcommand)]
    Topic(Box<topic::Command>),
    /// Manage consumer groups and their progress
    #[command(subcommand)]
    Group(group::Command),
    /// Find messages, and see what happened to them
    #[command(subcommand)]
    Message(message::Command),
    /// See and cancel delayed messages
    #[command(subcommand)]
    Timer(timer::Command),
    /// See and settle open transactions
    #[command(subcommand)]
    Transaction(transaction::Command),
    /// See, redrive and purge a group's dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Manage users and their rights
    #[command(subcommand)]
    User(user::Command),
    /// See a replica set, and change its nodes or its leader
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Back up, restore, verify and salvage a data folder
    #[command(subcommand)]
    Store(store::Command),
    /// Measure a broker's speed, and check that every message arrives
    Bench(bench::Args),
    /// Print a script that makes a shell complete these commands
    Completions(completions::Args),
}

impl Cli {
    /// What the arguments, the environment and the configuration file ask for.
    pub fn read() -> Result<Self> {
        let root = serve::configuration::prepare(Self::command());
        let (given, unknown_variables) =
            (serve::configuration::matches(root.clone())?, variables::unknown(&root));
        match given.subcommand_matches("serve").zip(root.find_subcommand("serve")) {
            Some((given, serve)) => variables::check(&unknown_variables, serve, given)?,
            None => variables::check(&unknown_variables, &root, &given)?,
        }
        Ok(Self { unknown_variables, ..Self::from_arg_matches(&given)? })
    }

    pub fn run(self) -> Result<()> {
        bus_error::explain();
        let connection = self.connection;
        match self.command {
            Command::Serve(args) => args.run(&self.unknown_variables),
            Command::Completions(args) => args.run(),
            Command::Store(verb) => verb.run(connection),
            Command::Send(args) => connection.run(async |session| args.run(session).await),
            Command::Consume(args) => connection.run(async |session| args.run(session).await),
            Command::Topic(verb) => connection.run(async |session| verb.run(session).await),
            Command::Group(verb) => connection.run(async |session| verb.run(session).await),
            Command::Message(verb) => connection.run(async |session| verb.run(session).await),
            Command::Timer(verb) => connection.run(async |session| verb.run(session).await),
            Command::Transaction(verb) => connection.run(async |session| verb.run(session).await),
            Command::Dlq(verb) => connection.run(async |session| verb.run(session).await),
            Command::User(verb) => connection.run(async |session| verb.run(session).await),
            Command::Cluster(verb) => verb.run(connection),
            Command::Bench(args) => args.run(&connection),
        }
    }
}
