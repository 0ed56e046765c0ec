//! What each kind of request needs, and whether some rights give that.
//!
//! Only names are judged, so a refusal never tells whether a topic or a group exists.

use apogee_proto::v1::Rights;

use crate::engine::{
    Error, Ledger, Result,
    ledger::owner,
    limits::{TOPIC_NAME_BYTES_MAX, abridged},
};

const PATTERNS_MAX: usize = 256;
/// As a name, it is matched only by a pattern that matches every name.
const EVERY: &str = "*";

/// An empty name stands for every topic or group.
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// To have been let in.
    Entry,
    Send(&'a str),
    /// To be shown a topic's messages.
    Read(&'a str),
    /// To act as a member of a group.
    Member(&'a str),
    /// Both of those.
    Consume {
        topic: &'a str,
        group: &'a str,
    },
    /// To be shown a topic's settings and figures, as is anyone who has some right to it.
    SeeTopic(&'a str),
    SeeGroup(&'a str),
    AdminTopic(&'a str),
    AdminGroup(&'a str),
    Monitor,
    Admin,
}

/// What one client may do, against one state of the ledger.
#[derive(Clone, Copy, Debug)]
pub struct Grant<'a> {
    pub(super) ledger: &'a Ledger,
    pub(super) user: &'a str,
    pub(super) rights: &'a Rights,
}

impl<'a> Grant<'a> {
    pub fn ledger(&self) -> &'a Ledger {
        self.ledger
    }

    pub fn rights(&self) -> &'a Rights {
        self.rights
    }

    pub fn check(&self, need: Need<'_>) -> Result<()> {
        if self.allows(need) {
            return Ok(());
        }
        let ask = |action: &str, kind: &str, name: &str, flag: &str| match name {
            "" => (format!("{action} every {kind}"), format!("name a {kind}")),
            _ => (format!("{action} {kind} {:?}", abridged(name)), give(flag)),
        };
        let (action, remedy) = match need {
            Need::Consume { topic, group } => {
                return self.check(Need::Member(group)).and(self.check(Need::Read(topic)));
            }
            Need::Send(topic)
            | Need::Read(topic)
            | Need::SeeTopic(topic)
            | Need::AdminTopic(topic)
                if let Some(group) = owner(topic) =>
            {
                let flags = match need {
                    Need::AdminTopic(_) => "--admin-group",
                    Need::Read(_) => {
                        "--group, and --consume for every topic that the group has read"
                    }
                    _ => "--group",
                };
                ask("use the retries or dead letters of", "group", group, flags)
            }
            Need::Send(topic) => ask("send to", "topic", topic, "--send"),
            Need::Read(topic) => ask("read", "topic", topic, "--consume"),
            Need::Member(group) => ask("consume as", "group", group, "--group"),
            Need::SeeTopic(topic) => ask("see", "topic", topic, "--send, --consume or --monitor"),
            Need::SeeGroup(group) => ask("see", "group", group, "--group or --monitor"),
            Need::AdminTopic(topic) => ask("manage", "topic", topic, "--admin-topic"),
            Need::AdminGroup(group) => ask("manage", "group", group, "--admin-group"),
            Need::Monitor => ("see the whole broker".into(), give("--monitor")),
            Need::Admin | Need::Entry => (
                "manage the broker or its users".into(),
                "sign in as an admin, or make the first one on the broker's own machine".into(),
            ),
        };
        let who = match self.user {
            "" => "a client without credentials".into(),
            user => format!("user {user:?}"),
        };
        Err(Error::Denied { who, action, remedy })
    }

    pub fn allows(&self, need: Need<'_>) -> bool {
        let Rights { send, consume, groups, admin_topics, admin_groups, monitor, admin } =
            self.rights;
        let member = |group: &str| any(groups, group) || any(admin_groups, group);
        let of_topic = |patterns: &[String], topic: &str| match owner(topic) {
            Some(group) => member(group),
            None => {
                (any(patterns, topic) || any(admin_topics, topic))
                    && (!topic.is_empty() || member(EVERY))
            }
        };
        *admin
            || match need {
                Need::Entry => true,
                Need::Send(topic) => of_topic(send, topic),
                Need::Read(topic) => {
                    // What a group failed on came from the topics that it has read.
                    let (mut owners, mut next) = (Vec::from_iter(owner(topic)), 0);
                    while let Some(&group) = owners.get(next) {
                        for source in self.ledger.sources(group) {
                            if !of_topic(consume, source) {
                                return false;
                            }
                            owners.extend(owner(source).filter(|other| !owners.contains(other)));
                        }
                        next += 1;
                    }
                    of_topic(consume, topic)
                }
                Need::Member(group) => member(group),
                Need::Consume { topic, group } => member(group) && self.allows(Need::Read(topic)),
                Need::SeeTopic(topic) => {
                    *monitor || of_topic(send, topic) || of_topic(consume, topic)
                }
                Need::SeeGroup(group) => *monitor || member(group),
                Need::AdminTopic(topic) => match owner(topic) {
                    Some(group) => any(admin_groups, group),
                    None => any(admin_topics, topic),
                },
                Need::AdminGroup(group) => any(admin_groups, group),
                Need::Monitor => *monitor,
                Need::Admin => false,
            }
    }

    /// Whether this client may be asked about a transaction, and decide it. `sender` opened it.
    pub fn may_decide(&self, topic: &str, sender: &str) -> bool {
        (sender == self.user || sender.is_empty()) && self.allows(Need::Send(topic))
            || self.allows(Need::AdminTopic(topic))
    }
}

fn give(flag: &str) -> String {
    format!("an admin gives that right with `apogee user edit` and {flag}")
}

fn any(patterns: &[String], name: &str) -> bool {
    // A name that is too long to be one is not worth searching.
    let name = if (1..=TOPIC_NAME_BYTES_MAX).contains(&name.len()) { name } else { EVERY };
    patterns.iter().any(|pattern| matches(pattern, name))
}

pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
    let mut pieces = middle.split('*').filter(|piece| !piece.is_empty());
    inner
        .and_then(|inner| pieces.try_fold(inner, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

fn lists(rights: &Rights) -> [&Vec<String>; 5] {
    [&rights.send, &rights.consume, &rights.groups, &rights.admin_topics, &rights.admin_groups]
}

/// Whether `new` surely allows all that `old` did.
pub fn covers(new: &Rights, old: &Rights) -> bool {
    let mut pairs = lists(new).into_iter().zip(lists(old));
    new.admin
        || !old.admin
            && new.monitor >= old.monitor
            && pairs.all(|(new, old)| old.iter().all(|pattern| any(new, pattern)))
}

pub fn check_rights(rights: &Rights) -> Result<()> {
    let refuse = |why| Err(Error::InvalidArgument(why));
    if lists(rights).into_iter().flatten().count() > PATTERNS_MAX {
        return refuse(format!("a user may have {PATTERNS_MAX} patterns; join some with a `*`"));
    }
    for pattern in lists(rights).into_iter().flatten() {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-%|*".contains(&byte);
        if !(1..=TOPIC_NAME_BYTES_MAX).contains(&pattern.len()) || !pattern.bytes().all(allowed) {
            return refuse(format!(
                "{:?} is not a pattern; write a name, with `*` for any run of characters",
                abridged(pattern)
            ));
        }
        if let Some(group) = owner(pattern) {
            return refuse(format!(
                "{pattern:?} goes by its group; give the group {group:?} instead"
            ));
        }
    }
    Ok(())
}
