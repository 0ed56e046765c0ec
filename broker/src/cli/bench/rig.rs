//! What every workload stands on: topics that are removed afterwards, and phases that cannot hang.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use apogee_client::{Client, Subscription, proto};
use serde_json::json;

use super::{
    Args, Load,
    bodies::Bodies,
    figures::{Figures, Work},
};
use crate::cli::{Connection, Session, output, progress::Progress};

/// A failed message must not come back within a run.
const BACKOFF_MS: u64 = 3_600_000;

#[derive(Debug)]
pub struct Rig<'a> {
    pub connection: &'a Connection,
    pub session: &'a Session,
    /// One for each of `--connections`, beginning with the session's.
    pub clients: &'a [Client],
    pub args: &'a Args,
    pub load: Load,
    pub bodies: Bodies,
    pub results: Vec<Figures>,
    topics: Vec<String>,
    groups: Vec<String>,
}

/// Counts the messages of a phase, for the terminal and to notice a stall.
#[derive(Clone, Debug)]
pub struct Activity {
    progress: Arc<Progress>,
    messages: Arc<AtomicU64>,
    size_bytes: usize,
}

impl Activity {
    pub fn add(&self, messages: usize) {
        self.messages.fetch_add(messages as u64, Relaxed);
        self.progress.add(messages, messages * self.size_bytes);
    }
}

impl<'a> Rig<'a> {
    pub fn new(
        connection: &'a Connection,
        session: &'a Session,
        clients: &'a [Client],
        args: &'a Args,
        load: Load,
    ) -> Self {
        let bodies = Bodies::new(load.size_bytes, args.properties);
        let (results, topics, groups) = Default::default();
        Self { connection, session, clients, args, load, bodies, results, topics, groups }
    }

    /// Creates `--topic`, or else a topic that is removed at the end.
    pub async fn add_topic(&mut self) -> Result<String> {
        let unique = || format!("bench-{:016x}", fastrand::u64(..));
        let name = self.args.topic.clone().unwrap_or_else(unique);
        let settings =
            proto::TopicSettings { queues: Some(self.load.queues), ..Default::default() };
        let request = proto::PutTopicRequest { name: name.clone(), settings: Some(settings) };
        self.session.call(self.session.client.admin().create_topic(request)).await?;
        if self.args.topic.is_none() {
            self.topics.push(name.clone());
        }
        Ok(name)
    }

    pub async fn add_group(&mut self, name: &str) -> Result<()> {
        let settings = proto::GroupSettings { backoff_ms: vec![BACKOFF_MS], ..Default::default() };
        let request = proto::PutGroupRequest { name: name.into(), settings: Some(settings) };
        self.session.call(self.session.client.admin().create_group(request)).await?;
        self.groups.push(name.into());
        Ok(())
    }

    /// `--prefetch` overrides `prefetch`; with neither, the SDK chooses.
    pub async fn subscribe(
        &self,
        client: &Client,
        topic: &str,
        group: &str,
        prefetch: Option<u32>,
    ) -> Result<Subscription> {
        let mut join = client.subscribe(topic, group);
        if let Some(messages) = self.args.prefetch.or(prefetch) {
            join = join.prefetch(messages);
        }
        Ok(join.await?)
    }

    /// Removes the topics with their groups.
    pub async fn remove_topics(&self) -> Result<()> {
        let mut admin = self.session.client.admin();
        for name in &self.groups {
            let request = proto::DeleteGroupRequest { name: name.clone(), ..Default::default() };
            let removal = self.session.call(admin.delete_group(request)).await;
            removal.with_context(|| format!("cannot remove the group {name} and its topic"))?;
        }
        for name in &self.topics {
            let request = proto::TopicRequest { name: name.clone() };
            let removal = self.session.call(admin.delete_topic(request)).await;
            removal.with_context(|| format!("cannot remove the topic {name}"))?;
        }
        Ok(())
    }

    pub async fn topic(&self, name: &str) -> Result<proto::Topic> {
        let request = proto::TopicRequest { name: name.into() };
        self.session.call(self.session.client.admin().get_topic(request)).await
    }

    /// Checks the broker's own count of what the group has not finished.
    pub async fn expect_lag(&self, group: &str, expected: u64) -> Result<()> {
        let request = proto::GroupRequest { name: group.into() };
        let group = self.session.call(self.session.client.admin().get_group(request)).await?;
        let lag = group.subscriptions.first().context("the group has no progress")?.lag;
        ensure!(lag == expected, "the broker counts {lag} unfinished messages, not {expected}");
        Ok(())
    }

    /// Runs `phase` with progress on the terminal, and fails it if its messages stop moving.
    pub async fn untimed<T>(
        &self,
        verb: &'static str,
        phase: impl AsyncFnOnce(&Activity) -> Result<T>,
    ) -> Result<T> {
        let (progress, size_bytes) = (Progress::counting(verb).into(), self.load.size_bytes);
        let activity = Activity { progress, messages: Arc::default(), size_bytes };
        let mut phase = std::pin::pin!(phase(&activity));
        loop {
            let before = activity.messages.load(Relaxed);
            if let Ok(outcome) = tokio::time::timeout(self.session.timeout(), &mut phase).await {
                return outcome;
            }
            if activity.messages.load(Relaxed) == before {
                bail!(
                    "{verb} {}, then none for {}; check the broker, or allow a longer --timeout",
                    output::count(before, "message"),
                    humantime::format_duration(self.session.timeout())
                );
            }
        }
    }

    pub async fn timed(
        &self,
        name: &str,
        verb: &'static str,
        phase: impl AsyncFnOnce(&Activity) -> Result<Work>,
    ) -> Result<Figures> {
        self.step("start").await?;
        let began = Instant::now();
        let work = self.untimed(verb, phase).await?;
        let elapsed = began.elapsed();
        self.step("end").await?;
        Ok(Figures::new(name, work, elapsed))
    }

    /// Call this once a phase's messages have been checked.
    pub fn report(&mut self, figures: Figures) -> Result<()> {
        if self.args.json {
            output::line(figures.to_json())?;
        }
        self.results.push(figures);
        Ok(())
    }

    /// Lets a supervising program read its meters exactly at the edge of a phase.
    async fn step(&self, edge: &str) -> Result<()> {
        if self.args.step {
            output::line(json!({"phase": edge}))?;
            let wait = tokio::task::spawn_blocking(|| io::stdin().read_line(&mut String::new()));
            wait.await?.context("cannot read standard input")?;
        }
        Ok(())
    }
}
