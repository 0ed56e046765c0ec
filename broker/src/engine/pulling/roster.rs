//! The members of groups that read by offsets.
//!
//! Such members share out the queues among themselves, each from the list of members that it is
//! given, and commit past whatever they do not want. So members are listed to each other only if
//! they read the same topics with the same filters: they form a *cohort*. Cohorts with no topic in
//! common read side by side. A member that would share a topic with an earlier cohort waits, and is
//! told why, until that cohort has left.
//!
//! Of two connections with one client id the newer reads, as a client that reconnects cannot be
//! told from a second one. The older waits, and takes over if the newer leaves.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1;

use crate::engine::{
    Error, Result,
    dispatcher::Identity,
    filter::Filter,
    limits::{self, CLIENT_NAME_BYTES_MAX, RETRY_PREFIX},
};

/// A member leaves after this long without a heartbeat.
pub const SILENCE_MAX: Duration = Duration::from_mins(2);
const MEMBERS_MAX: usize = 100_000;
const TOPICS_PER_MEMBER_MAX: usize = 4096;
/// Clients look for a missing topic every 30 s, and take their share of it only when they next
/// rebalance. So once it exists they are told to, for this long or until they have.
const REMINDING: Duration = Duration::from_secs(35);

/// Names a client's connection. A later connection has a higher number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link(pub u64);

/// What a member wants of one topic.
#[derive(Clone, Debug)]
pub struct Interest {
    pub filter: Arc<Filter>,
    /// The client raises it whenever the filter may have changed.
    pub version: i64,
}

/// What a client says of itself in one group.
#[derive(Clone, Debug, Default)]
pub struct Heartbeat {
    pub identity: Arc<Identity>,
    /// It reads every queue, and keeps its offsets to itself.
    pub broadcast: bool,
    pub topics: BTreeMap<String, Interest>,
    pub profile: Profile,
}

/// What is only shown to operators.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub language: String,
    pub version: i32,
    /// The application polls, rather than being called.
    pub polls: bool,
    pub start: String,
}

/// What a member is to be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// It should work out its share of this group's queues again.
    Rebalance(String),
    /// A group of its was moved, so pulls that wait have an answer.
    Moved,
}

#[derive(Debug, Default)]
pub struct Rosters {
    groups: foldhash::HashMap<String, Roster>,
    members: usize,
    changes: u64,
    notices: Vec<(Link, Notice)>,
}

#[derive(Debug, Default)]
struct Roster {
    members: BTreeMap<Link, Member>,
    /// By topic and queue: where a seek moved the group, until a pull has been told.
    moves: BTreeMap<String, BTreeMap<u32, u64>>,
    /// The cohort that reads the group's one retry topic.
    retrying: Option<Link>,
}

#[derive(Debug)]
struct Member {
    heartbeat: Heartbeat,
    heard: Instant,
    /// Lower for one that has wanted its topics and filters for longer.
    seniority: u64,
    /// What keeps it from reading, whatever the other members do.
    barred: Option<Error>,
    /// The most senior member of its cohort, or why it waits.
    cohort: Result<Link>,
    missing_topics: BTreeSet<String>,
    /// Those that have come to exist, and when the reminders of each end.
    new_topics: BTreeMap<String, Instant>,
}

impl Heartbeat {
    pub fn check(&self, group: &str) -> Result<()> {
        limits::check_group_name("group", group)?;
        if !(1..=CLIENT_NAME_BYTES_MAX).contains(&self.identity.client.len()) {
            return Err(Error::InvalidArgument(format!(
                "a client id takes 1 to {CLIENT_NAME_BYTES_MAX} bytes; set another instance name"
            )));
        }
        if self.topics.len() > TOPICS_PER_MEMBER_MAX {
            return Err(Error::InvalidArgument(format!(
                "a consumer may read {TOPICS_PER_MEMBER_MAX} topics; spread them over more groups"
            )));
        }
        self.topics.keys().try_for_each(|topic| limits::check_topic_name(topic))
    }

    /// Its topics and filters, but for the group's retry topic.
    fn wants<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (&'a String, &'a Filter)> {
        let own = self.topics.iter().filter(move |(topic, _)| !is_retry_topic(topic, group));
        own.map(|(topic, interest)| (topic, &*interest.filter))
    }

    fn agrees_with(&self, other: &Self, group: &str) -> bool {
        self.broadcast == other.broadcast && self.wants(group).eq(other.wants(group))
    }

    /// Why it cannot read beside `senior`, with whom it does not agree.
    fn conflict_with(&self, senior: &Self, group: &str) -> Option<Error> {
        let shared = self
            .wants(group)
            .filter_map(|(topic, asked)| Some((topic, asked, &*senior.topics.get(topic)?.filter)));
        let (topic, asked, current) = shared.min_by_key(|(_, asked, current)| asked == current)?;
        if asked != current {
            return Some(Error::FilterConflict {
                group: group.into(),
                topic: topic.clone(),
                current: current.to_string(),
                asked: asked.to_string(),
                members: format!("as {} is", senior.identity),
            });
        }
        // The two may have signed in as different users, so neither is told the other's topics.
        Some(Error::TopicsConflict {
            group: group.into(),
            topic: topic.clone(),
            current: senior.identity.to_string(),
            asked: self.identity.to_string(),
        })
    }
}

impl Rosters {
    /// Adds or refreshes a member. `barred` is a reason from outside why it may not read. Returns
    /// the reason why it waits, if it does.
    pub fn handle_heartbeat(
        &mut self,
        group: &str,
        link: Link,
        heartbeat: Heartbeat,
        barred: Option<Error>,
        missing_topics: BTreeSet<String>,
        now: Instant,
    ) -> Result<()> {
        let known = self.groups.get_mut(group).and_then(|roster| roster.members.get_mut(&link));
        let is_new = known.is_none();
        if let Some(member) = known
            && member.heartbeat.identity == heartbeat.identity
            && member.heartbeat.agrees_with(&heartbeat, group)
            && member.heartbeat.topics.len() == heartbeat.topics.len()
            && member.barred == barred
        {
            // A client raises a topic's version when its share changes.
            let version =
                |own: &Heartbeat, topic: &str| own.topics.get(topic).map(|own| own.version);
            member
                .new_topics
                .retain(|topic, _| version(&member.heartbeat, topic) == version(&heartbeat, topic));
            (member.heartbeat, member.heard) = (heartbeat, now);
            member.missing_topics.extend(missing_topics);
            return member.cohort.clone().map(drop);
        }
        if is_new && self.members >= MEMBERS_MAX {
            return Err(Error::LimitReached {
                what: "members that read by offsets",
                limit: MEMBERS_MAX,
                remedy: "stop consumers that are no longer needed",
            });
        }
        self.members += usize::from(is_new);
        self.changes += 1;
        let member = Member {
            heartbeat,
            heard: now,
            seniority: self.changes,
            barred,
            cohort: Ok(link),
            missing_topics,
            new_topics: BTreeMap::new(),
        };
        let roster = self.groups.entry(group.into()).or_default();
        roster.members.insert(link, member);
        roster.settle(group, &mut self.notices);
        roster.members[&link].cohort.clone().map(drop)
    }

    /// Takes a connection out of one group, or out of all.
    pub fn leave(&mut self, link: Link, only: Option<&str>) {
        self.retain(|group, own, _| own != link || only.is_some_and(|only| only != group));
    }

    /// Drops silent members, and reminds those whose topic has come to exist. Call it now and then.
    pub fn handle_tick(&mut self, now: Instant, exists: impl Fn(&str) -> bool) {
        self.retain(|_, _, member| now < member.heard + SILENCE_MAX);
        for (group, roster) in &mut self.groups {
            for (&link, member) in &mut roster.members {
                let found = member.missing_topics.extract_if(.., |topic| exists(topic));
                member.new_topics.extend(found.map(|topic| (topic, now + REMINDING)));
                member.new_topics.retain(|_, until| now < *until);
                if !member.new_topics.is_empty() {
                    self.notices.push((link, Notice::Rebalance(group.clone())));
                }
            }
        }
    }

    fn retain(&mut self, keep: impl Fn(&str, Link, &Member) -> bool) {
        self.groups.retain(|group, roster| {
            let gone = roster.members.extract_if(.., |&link, member| !keep(group, link, member));
            let gone = gone.count();
            if gone > 0 {
                self.members -= gone;
                roster.settle(group, &mut self.notices);
            }
            !roster.members.is_empty()
        });
    }

    /// Tells a group's members to work out their shares again.
    pub fn rebalance(&mut self, group: &str) {
        self.tell(group, &Notice::Rebalance(group.into()));
    }

    fn tell(&mut self, group: &str, notice: &Notice) {
        let links = self.groups.get(group).into_iter().flat_map(|roster| roster.members.keys());
        self.notices.extend(links.map(|&link| (link, notice.clone())));
    }

    pub fn take_notices(&mut self) -> Vec<(Link, Notice)> {
        std::mem::take(&mut self.notices)
    }

    /// The client ids among which `link` is to share out queues, or why it gets none.
    pub fn peers(&self, group: &str, link: Link) -> Result<Vec<String>> {
        let Some(roster) = self.groups.get(group) else { return Ok(Vec::new()) };
        let own = roster.members.get(&link).map(|member| member.cohort.clone()).transpose()?;
        let peers = roster.members.values().filter(|member| {
            member.cohort.as_ref().is_ok_and(|&cohort| own.is_none_or(|own| own == cohort))
        });
        Ok(peers.map(|member| member.heartbeat.identity.client.clone()).collect())
    }

    /// What `link` wants of `topic`, or why it may not read it. A client that has declared nothing
    /// picks its own queues, and answers for that.
    pub fn interest(&self, group: &str, topic: &str, link: Link) -> Result<Option<&Interest>> {
        let Some(roster) = self.groups.get(group) else { return Ok(None) };
        let Some(member) = roster.members.get(&link) else { return Ok(None) };
        let cohort = member.cohort.clone()?;
        if is_retry_topic(topic, group)
            && let Some(retrying) = roster.retrying.filter(|&retrying| retrying != cohort)
        {
            let reader = roster.members[&retrying].heartbeat.identity.to_string();
            return Err(Error::RetriesTaken { group: group.into(), reader });
        }
        Ok(member.heartbeat.topics.get(topic))
    }

    /// Every member of a group, with the reason why it waits, if it does.
    pub fn members(&self, group: &str) -> impl Iterator<Item = (Link, &Heartbeat, Option<&Error>)> {
        let members = self.groups.get(group).into_iter().flat_map(|roster| &roster.members);
        members.map(|(&link, member)| (link, &member.heartbeat, member.cohort.as_ref().err()))
    }

    /// The filter under which the group's offsets in `topic` move, if a member reads it.
    pub fn filter(&self, group: &str, topic: &str) -> Option<&Filter> {
        let mut reading =
            self.members(group).filter(|(_, member, waits)| waits.is_none() && !member.broadcast);
        reading.find_map(|(_, member, _)| Some(&*member.topics.get(topic)?.filter))
    }

    /// Fails if a member moves the group's offsets in `topic`, or is in line to.
    pub fn check_vacant(&self, group: &str, topic: &str) -> Result<()> {
        let mut members =
            self.groups.get(group).into_iter().flat_map(|roster| roster.members.values());
        let reader = members.find(|Member { heartbeat, barred, .. }| {
            barred.is_none() && !heartbeat.broadcast && heartbeat.topics.contains_key(topic)
        });
        reader.map_or(Ok(()), |member| {
            let member = member.heartbeat.identity.to_string();
            Err(Error::ReadByOffsets { group: group.into(), topic: topic.into(), member })
        })
    }

    /// Notes a seek. Members know nothing of it, so their commits are void until they are told.
    pub fn handle_seek(&mut self, group: &str, topic: &str, cursors: &[v1::Cursor]) {
        let Some(roster) = self.groups.get_mut(group) else { return };
        let moves = roster.moves.entry(topic.into()).or_default();
        moves.extend(cursors.iter().map(|cursor| (cursor.queue, cursor.offset)));
        self.tell(group, &Notice::Moved);
    }

    pub fn is_moved(&self, group: &str, topic: &str, queue: u32) -> bool {
        let moves = self.groups.get(group).and_then(|roster| roster.moves.get(topic));
        moves.is_some_and(|moves| moves.contains_key(&queue))
    }

    /// Where a seek moved the group in one queue. The caller tells the queue's reader.
    pub fn take_move(&mut self, group: &str, topic: &str, queue: u32) -> Option<u64> {
        self.groups.get_mut(group)?.moves.get_mut(topic)?.remove(&queue)
    }
}

impl Roster {
    /// Decides anew who reads and who waits, and tells them all.
    fn settle(&mut self, group: &str, notices: &mut Vec<(Link, Notice)>) {
        let newest: BTreeMap<_, _> = (self.members.values())
            .map(|member| (&member.heartbeat.identity.client, &member.heartbeat.identity))
            .collect();
        let mut ranked: Vec<_> = self.members.iter().collect();
        ranked.sort_by_key(|(_, member)| member.seniority);
        let mut cohorts: Vec<(Link, &Heartbeat)> = Vec::new();
        let mut retrying = None;
        let mut places = Vec::new();
        for (&link, Member { heartbeat, barred, .. }) in ranked {
            let newer = newest[&heartbeat.identity.client];
            let agreeing = cohorts.iter().find(|(_, senior)| heartbeat.agrees_with(senior, group));
            let place = match (barred, agreeing) {
                (Some(barred), _) => Err(barred.clone()),
                _ if heartbeat.broadcast => Ok(link),
                _ if !Arc::ptr_eq(newer, &heartbeat.identity) => Err(Error::ClientIdClash {
                    group: group.into(),
                    client: newer.client.clone(),
                    waiting: heartbeat.identity.address.clone(),
                    reading: newer.address.clone(),
                }),
                (None, Some(&(cohort, _))) => Ok(cohort),
                (None, None) => cohorts
                    .iter()
                    .find_map(|(_, senior)| heartbeat.conflict_with(senior, group))
                    .map_or(Ok(link), Err)
                    .inspect(|_| cohorts.push((link, heartbeat))),
            };
            if heartbeat.topics.keys().any(|topic| is_retry_topic(topic, group)) {
                retrying = retrying.or(place.as_ref().ok().copied());
            }
            places.push((link, place));
        }
        self.retrying = retrying;
        for (link, place) in places {
            self.members.get_mut(&link).expect("it was ranked").cohort = place;
            notices.push((link, Notice::Rebalance(group.into())));
        }
    }
}

fn is_retry_topic(topic: &str, group: &str) -> bool {
    topic.strip_prefix(RETRY_PREFIX) == Some(group)
}
