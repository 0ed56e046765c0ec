//! What every workload stands on: topics that are removed afterwards, and phases that cannot hang.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use apogee_client::{Subscription, proto};
use serde_json::json;

use super::{
    Args, Load,
    bodies::Bodies,
    figures::{Figures, Work},
};
use crate::cli::{Session, output, progress::Progress};

/// A failed message must not come back within a run.
const BACKOFF_MS: u64 = 3_600_000;

#[derive(Debug)]
pub struct Rig<'a> {
    pub session: &'a Session,
    pub args: &'a Args,
    pub load: Load,
    pub bodies: Bodies,
    pub results: Vec<Figures>,
    patience: Duration,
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
    pub fn new(session: &'a Session, args: &'a Args, load: Load, patience: Duration) -> Self {
        let bodies = Bodies::new(load.size_bytes);
        let (results, topics, groups) = Default::default();
        Self { session, args, load, bodies, results, patience, topics, groups }
    }

    /// Creates `--topic`, or else a topic that is removed at the end.
    pub async fn add_topic(&mut self) -> Result<String> {
        let unique = || format!("bench-{:016x}", fastrand::u64(..));
        let name = self.args.topic.clone().unwrap_or_else(unique);
        let settings =
            proto::TopicSettings { queues: Some(self.args.queues), ..Default::default() };
        let request = proto::PutTopicRequest { name: name.clone(), settings: Some(settings) };
        self.session.call(self.session.client.admin().create_topic(request)).await?;
        if self.args.topic.is_none() {
            self.topics.push(name.clone());
        }
        Ok(name)
    }

    /// Creates a group with the name of its topic.
    pub async fn add_group(&mut self, topic: &str) -> Result<()> {
        let settings = proto::GroupSettings { backoff_ms: vec![BACKOFF_MS], ..Default::default() };
        let request = proto::PutGroupRequest { name: topic.into(), settings: Some(settings) };
        self.session.call(self.session.client.admin().create_group(request)).await?;
        self.groups.push(topic.into());
        Ok(())
    }

    /// Joins the topic's group. `--prefetch` overrides `prefetch`; with neither, the SDK chooses.
    pub async fn subscribe(&self, topic: &str, prefetch: Option<u32>) -> Result<Subscription> {
        let mut join = self.session.client.subscribe(topic, topic);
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
            removal.with_context(|| format!("cannot remove the group and the topic {name}"))?;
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

    /// Checks the broker's own count of what the topic's group has not finished.
    pub async fn expect_lag(&self, topic: &str, expected: u64) -> Result<()> {
        let request = proto::GroupRequest { name: topic.into() };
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
            if let Ok(outcome) = tokio::time::timeout(self.patience, &mut phase).await {
                return outcome;
            }
            if activity.messages.load(Relaxed) == before {
                bail!(
                    "{verb} {}, then none for {}; check the broker, or allow a longer --timeout",
                    output::count(before, "message"),
                    humantime::format_duration(self.patience)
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
