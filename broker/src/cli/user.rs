//! `apogee user`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use apogee_client::proto::{ListUsersRequest, PutUserRequest, Rights, Secret, User, UserRequest};
use serde_json::{Value, json};

use super::{
    Session,
    confirm::Confirmation,
    edit::{Changes, EditFlags},
    output::{self, Format, ListFormat, Listed, Table},
    secret,
};

const EXAMPLES: &str = "\
Examples:
  apogee user add ada --admin --new-secret-file ada.secret
  export APOGEE_USER=ada APOGEE_SECRET_FILE=ada.secret
  apogee user add shop --send 'orders*'
  apogee user add billing --consume orders,refunds --group billing
  apogee user edit shop --new-secret
  apogee user rm shop

Once there is a user, every client must sign in. In a pattern, * stands for any run of characters.";

#[derive(Debug, clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Create a user, and print its secret this once
    Add {
        name: String,
        #[command(flatten)]
        rights: RightFlags,
        #[command(flatten)]
        file: SecretFile,
        #[command(flatten)]
        format: Format,
    },
    /// List users
    Ls {
        #[command(flatten)]
        format: ListFormat,
    },
    /// Show a user's rights
    Info {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Change a user's rights or secret. Each flag replaces its list, and '' empties it
    Edit {
        name: String,
        #[command(flatten)]
        rights: RightFlags,
        /// Make a new secret and print it. The old one stops working at once
        #[arg(long, conflicts_with = "new_secret_file")]
        new_secret: bool,
        #[command(flatten)]
        file: SecretFile,
        #[command(flatten)]
        flags: EditFlags,
    },
    /// Remove a user, and end its connections
    Rm {
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, Default, PartialEq, clap::Args)]
pub struct RightFlags {
    /// Topics to send to
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    send: Option<Vec<String>>,
    /// Topics to read and search
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    consume: Option<Vec<String>>,
    /// Groups to consume as
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    group: Option<Vec<String>>,
    /// Topics to manage, send to and read
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    admin_topic: Option<Vec<String>>,
    /// Groups to manage and consume as
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    admin_group: Option<Vec<String>>,
    /// Whether it sees metrics and every topic's and group's figures, without messages
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
    monitor: Option<bool>,
    /// Whether it may do everything, and manage users
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
    admin: Option<bool>,
}

#[derive(Debug, clap::Args)]
pub struct SecretFile {
    /// Take the user's secret from this file. If there is no such file, write a new secret there
    #[arg(long, value_name = "FILE")]
    new_secret_file: Option<PathBuf>,
}

impl SecretFile {
    /// A file is written before the broker takes its secret, so that the secret cannot be lost.
    fn secret(&self) -> Result<Secret> {
        let Some(path) = &self.new_secret_file else { return Ok(secret::make()) };
        let (secret, is_new) = secret::read_or_make(path)?;
        let done = if is_new { "wrote a new secret to" } else { "took the secret from" };
        output::note(format_args!("{done} {}", path.display()));
        Ok(secret)
    }
}

impl RightFlags {
    /// The rights that were given, and those of `base` for the rest.
    fn over(&self, base: Rights) -> Rights {
        let list = |given: &Option<Vec<String>>, base| match given {
            Some(given) => given
                .iter()
                .map(|own| own.trim().to_owned())
                .filter(|own| !own.is_empty())
                .collect(),
            None => base,
        };
        Rights {
            send: list(&self.send, base.send),
            consume: list(&self.consume, base.consume),
            groups: list(&self.group, base.groups),
            admin_topics: list(&self.admin_topic, base.admin_topics),
            admin_groups: list(&self.admin_group, base.admin_groups),
            monitor: self.monitor.unwrap_or(base.monitor),
            admin: self.admin.unwrap_or(base.admin),
        }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut users = session.client.users();
        match self {
            Self::Add { name, rights, file, format } => {
                let (rights, secret) = (Some(rights.over(Rights::default())), file.secret()?);
                let request = PutUserRequest { name, rights, secret: Some(secret.clone()) };
                let user = session.call(users.create_user(request)).await?;
                let (mut sentence, mut value) =
                    (format!("added user {}", user.name), user.to_json());
                if file.new_secret_file.is_none() {
                    sentence += &format!(" with the secret {}", secret.text);
                    value["secret"] = secret.text.into();
                }
                format.report(sentence, value)
            }
            Self::Ls { format } => {
                format.print(&session.call(users.list_users(ListUsersRequest {})).await?.users, 0)
            }
            Self::Info { name, format } => {
                let user = session.call(users.get_user(UserRequest { name })).await?;
                if format.json { output::json(&user.to_json()) } else { print_info(&user) }
            }
            Self::Edit { name, rights, new_secret, file, flags } => {
                let renews = new_secret || file.new_secret_file.is_some();
                ensure!(
                    renews || rights != RightFlags::default(),
                    "name a right to change, such as --send, or ask for a --new-secret"
                );
                let user = session.call(users.get_user(UserRequest { name: name.clone() })).await?;
                let old = user.rights.unwrap_or_default();
                let new = rights.over(old.clone());
                let mut changes = Changes::between(describe(&old), describe(&new));
                let made = (new_secret && !flags.dry_run).then(secret::make);
                if renews {
                    changes.add(
                        "secret",
                        "(hidden)",
                        made.as_ref().map_or("(new)", |own| &own.text),
                    );
                }
                let apply = async {
                    let secret =
                        file.new_secret_file.as_ref().map(|_| file.secret()).transpose()?;
                    let rights = (new != old).then_some(new);
                    let request = PutUserRequest { name, rights, secret: made.or(secret) };
                    session.call(users.update_user(request)).await.map(drop)
                };
                flags.run(changes, apply).await
            }
            Self::Rm { name, confirmation, format } => {
                let request = UserRequest { name: name.clone() };
                session.call(users.get_user(request.clone())).await?;
                confirmation.ask(&format!("remove user {name} and end its connections")).await?;
                session.call(users.delete_user(request)).await?;
                format.report(format_args!("removed user {name}"), json!({"deleted": name}))
            }
        }
    }
}

fn describe(rights: &Rights) -> [(&'static str, String); 7] {
    [
        ("send", rights.send.join(",")),
        ("consume", rights.consume.join(",")),
        ("group", rights.groups.join(",")),
        ("admin-topic", rights.admin_topics.join(",")),
        ("admin-group", rights.admin_groups.join(",")),
        ("monitor", rights.monitor.to_string()),
        ("admin", rights.admin.to_string()),
    ]
}

fn print_info(user: &User) -> Result<()> {
    let mut table = Table::default();
    table.field("name", &user.name);
    table.field("secret set", output::time(user.secret_set_at_ms));
    for (name, value) in describe(&user.rights.clone().unwrap_or_default()) {
        table.field(name, value);
    }
    table.print()
}

impl Listed for User {
    const HEADER: &[&str] =
        &["NAME", "SEND", "CONSUME", "GROUP", "ADMIN-TOPIC", "ADMIN-GROUP", "MONITOR", "ADMIN"];

    fn name(&self) -> String {
        self.name.clone()
    }

    fn add_row(&self, table: &mut Table) {
        let rights = describe(&self.rights.clone().unwrap_or_default());
        let cells = std::iter::once(&self.name).chain(rights.iter().map(|(_, value)| value));
        table.row(&cells.map(|cell| cell as _).collect::<Vec<_>>());
    }

    fn to_json(&self) -> Value {
        let rights = self.rights.clone().unwrap_or_default();
        json!({
            "name": self.name,
            "secret_set_at": output::time(self.secret_set_at_ms),
            "send": rights.send,
            "consume": rights.consume,
            "groups": rights.groups,
            "admin_topics": rights.admin_topics,
            "admin_groups": rights.admin_groups,
            "monitor": rights.monitor,
            "admin": rights.admin,
        })
    }
}
