//! Reading by queue and offset: one page at a time, or as a group that commits its place.
//!
//! A puller's position moves only when messages are returned, so a commit never covers one that
//! the application has not seen.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{self, Instant};

use crate::{
    Client, Error, ErrorCode, Filter, Received, Result, Start, connection::Connection,
    options::to_ms, proto,
};

/// How many queues a puller asks at once. With more, they take short turns.
const MAX_PULLS: usize = 64;
const LONG_WAIT: Duration = Duration::from_secs(20);
const SHORT_WAIT: Duration = Duration::from_millis(100);
/// How often a puller looks for queues that were added to its topic.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

impl Client {
    /// Reads one queue from `offset`. Await the builder for the page.
    pub fn pull(&self, topic: &str, queue: u32, offset: u64) -> PullBuilder {
        let request =
            proto::PullRequest { topic: topic.into(), queue, offset, ..Default::default() };
        PullBuilder { connection: self.0.connection.clone(), request }
    }

    /// Reads `topic` from the offsets that `group` has committed. Await the builder to begin.
    pub fn puller(&self, topic: &str, group: &str) -> PullerBuilder {
        PullerBuilder {
            pull: self.pull(topic, 0, 0),
            group: group.into(),
            queues: None,
            start: Start::Earliest,
            wait: Duration::from_secs(5),
        }
    }
}

/// The settings of one pull.
#[derive(Clone, Debug)]
#[must_use = "await it to pull"]
pub struct PullBuilder {
    connection: Arc<Connection>,
    request: proto::PullRequest,
}

impl PullBuilder {
    /// Which messages to return.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.request.filter = filter.0;
        self
    }

    /// The most messages in the page. 256 by default.
    pub fn max_messages(mut self, messages: u32) -> Self {
        self.request.max_messages = messages;
        self
    }

    /// The size of the page, passed by at most one message. 1 MiB by default.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.request.max_bytes = bytes;
        self
    }

    /// How long to wait for a first message, up to 5 minutes. By default, not at all.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.request.wait_ms = to_ms(wait);
        self
    }
}

impl IntoFuture for PullBuilder {
    type Output = Result<Page>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (request, wait) = (&self.request, Duration::from_millis(self.request.wait_ms));
            let pulled = self
                .connection
                .ask(wait, |mut broker| async move { broker.pull(request.clone()).await });
            let proto::PullResponse { runs, next_offset, low_offset, end_offset } = pulled.await?;
            let messages = Received::unpack(&request.topic.as_str().into(), runs)?;
            Ok(Page { messages, next_offset, low_offset, end_offset })
        })
    }
}

/// What one pull found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The messages, oldest first.
    pub messages: Vec<Received>,
    /// Where to pull next. It also moves past messages that the filter left out.
    pub next_offset: u64,
    /// The oldest offset that can be read.
    pub low_offset: u64,
    /// The offset that the queue's next message gets.
    pub end_offset: u64,
}

/// The settings of a [`Puller`].
#[derive(Clone, Debug)]
#[must_use = "await it to begin pulling"]
pub struct PullerBuilder {
    pull: PullBuilder,
    group: String,
    queues: Option<Vec<u32>>,
    start: Start,
    wait: Duration,
}

impl PullerBuilder {
    /// Which messages to return.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.pull = self.pull.filter(filter);
        self
    }

    /// Reads only these queues. That is how several pullers share a group.
    pub fn queues(mut self, queues: impl IntoIterator<Item = u32>) -> Self {
        self.queues = Some(queues.into_iter().collect());
        self
    }

    /// Where to begin if the group has never read this topic. By default, at the oldest message.
    pub fn start(mut self, start: Start) -> Self {
        self.start = start;
        self
    }

    /// The most messages that one poll returns. 256 by default.
    pub fn max_messages(mut self, messages: u32) -> Self {
        self.pull = self.pull.max_messages(messages);
        self
    }

    /// How long a poll waits before it returns nothing. 5 seconds by default.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }
}

impl IntoFuture for PullerBuilder {
    type Output = Result<Puller>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut puller = Puller {
                long_polls: self.pull.connection.separate(),
                settings: self,
                positions: BTreeMap::new(),
                generation: 0,
                idle: VecDeque::new(),
                pulls: FuturesUnordered::new(),
                refreshed_at: Instant::now(),
            };
            puller.load_committed().await?;
            let mut wanted = puller.settings.queues.iter().flatten();
            match wanted.find(|queue| !puller.positions.contains_key(queue)) {
                Some(&missing) => Err(puller.no_such_queue(missing)),
                None => Ok(puller),
            }
        })
    }
}

/// Reads a topic's queues in order, and keeps its place in the broker when asked to.
///
/// Nothing is leased, so two pullers of one group and queue both get every message.
#[derive(Debug)]
pub struct Puller {
    settings: PullerBuilder,
    long_polls: Arc<Connection>,
    positions: BTreeMap<u32, u64>,
    generation: u64,
    /// The queues that have no pull under way.
    idle: VecDeque<u32>,
    pulls: FuturesUnordered<BoxFuture<'static, (u32, Result<Page>)>>,
    refreshed_at: Instant,
}

impl Puller {
    /// The next messages of one queue, or none if the wait passes. Cancelling loses nothing.
    pub async fn poll(&mut self) -> Result<Vec<Received>> {
        if self.settings.queues.is_none() && self.refreshed_at.elapsed() >= REFRESH_INTERVAL {
            self.add_new_queues().await?;
        }
        time::timeout(self.settings.wait, self.next_messages()).await.unwrap_or(Ok(Vec::new()))
    }

    async fn next_messages(&mut self) -> Result<Vec<Received>> {
        let wait = if self.positions.len() > MAX_PULLS { SHORT_WAIT } else { LONG_WAIT };
        loop {
            while self.pulls.len() < MAX_PULLS
                && let Some(queue) = self.idle.pop_front()
            {
                let mut pull = self.settings.pull.clone().wait(wait);
                pull.connection = self.long_polls.clone();
                (pull.request.queue, pull.request.offset) = (queue, self.positions[&queue]);
                self.pulls.push(Box::pin(async move { (queue, pull.await) }));
            }
            let Some((queue, page)) = self.pulls.next().await else {
                return std::future::pending().await;
            };
            self.idle.push_back(queue);
            let page = page?;
            self.positions.insert(queue, page.next_offset);
            if !page.messages.is_empty() {
                return Ok(page.messages);
            }
        }
    }

    /// Stores the position in each queue as the group's progress.
    ///
    /// If a seek has moved the group, this fails with [`ErrorCode::Moved`] and the puller carries
    /// on from where the group now is.
    pub async fn commit(&mut self) -> Result<()> {
        let PullBuilder { connection, request: pull } = &self.settings.pull;
        let request = &proto::CommitRequest {
            topic: pull.topic.clone(),
            group: self.settings.group.clone(),
            cursors: self
                .positions()
                .map(|(queue, offset)| proto::Cursor { queue, offset })
                .collect(),
            generation: self.generation,
            filter: pull.filter.clone(),
        };
        let committed = connection.retry(Duration::ZERO, |route| async move {
            Ok(route.broker().commit(request.clone()).await?.into_inner())
        });
        match committed.await {
            Ok(response) => self.generation = response.generation,
            Err(error) => {
                if error.code() == Some(ErrorCode::Moved) {
                    self.load_committed().await?;
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// Each queue, with the offset that it is read from next.
    pub fn positions(&self) -> impl Iterator<Item = (u32, u64)> {
        self.positions.iter().map(|(&queue, &offset)| (queue, offset))
    }

    /// Moves this puller in one queue. The group's progress changes at the next commit.
    pub fn seek(&mut self, queue: u32, offset: u64) -> Result<()> {
        if !self.positions.contains_key(&queue) {
            return Err(self.no_such_queue(queue));
        }
        self.move_to([(queue, offset)]);
        Ok(())
    }

    /// Moves this puller, in each of its queues, to the first message stored at or after `time`.
    pub async fn seek_time(&mut self, time: SystemTime) -> Result<()> {
        let (offsets, _) = self.offsets(String::new(), Start::Time(time)).await?;
        self.move_to(offsets);
        Ok(())
    }

    async fn load_committed(&mut self) -> Result<()> {
        let (offsets, generation) =
            self.offsets(self.settings.group.clone(), self.settings.start).await?;
        self.generation = generation;
        self.move_to(offsets);
        Ok(())
    }

    async fn add_new_queues(&mut self) -> Result<()> {
        let (offsets, _) = self.offsets(self.settings.group.clone(), Start::Earliest).await?;
        self.refreshed_at = Instant::now();
        for (queue, offset) in offsets {
            self.positions.entry(queue).or_insert_with(|| {
                self.idle.push_back(queue);
                offset
            });
        }
        Ok(())
    }

    fn move_to(&mut self, offsets: impl IntoIterator<Item = (u32, u64)>) {
        self.positions.extend(offsets);
        self.pulls.clear();
        self.idle = self.positions.keys().copied().collect();
    }

    /// Where `group`, or else `start`, lies in this puller's queues, and the group's generation.
    async fn offsets(&mut self, group: String, start: Start) -> Result<(Vec<(u32, u64)>, u64)> {
        let PullerBuilder { pull, queues, .. } = &self.settings;
        let (topic, start) = (pull.request.topic.clone(), Some(start.into()));
        let request = &proto::GetOffsetsRequest { topic, group, start };
        let found = pull.connection.ask(Duration::ZERO, |mut broker| async move {
            broker.get_offsets(request.clone()).await
        });
        let found = found.await?;
        let offsets = found.queues.iter().map(|at| (at.queue, at.offset));
        let own =
            offsets.filter(|(queue, _)| queues.as_ref().is_none_or(|own| own.contains(queue)));
        Ok((own.collect(), found.generation))
    }

    fn no_such_queue(&self, queue: u32) -> Error {
        let topic = &self.settings.pull.request.topic;
        let why = format!(
            "this puller has no queue {queue} of {topic:?}; `apogee topic info` lists the queues"
        );
        Error::refused(ErrorCode::NotFound, why)
    }
}
