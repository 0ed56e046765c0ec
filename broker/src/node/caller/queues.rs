//! Groups that read by offsets, and single queues.

use std::{ops::RangeInclusive, sync::Arc};

use apogee_proto::v1;
use apogee_storage::{QueueId, Timestamp};
use bytes::Bytes;

use super::Caller;
use crate::{
    engine::{
        Error, Result,
        access::Need,
        filter::Filter,
        limits::RETRY_PREFIX,
        pulling::{
            retry::SendBack,
            roster::{Heartbeat, Link},
        },
    },
    node::{GroupQueue, Pending, PullTerms, QueueState, Sought, Watcher},
};

impl<'a> From<GroupQueue<'a>> for Need<'a> {
    fn from(at: GroupQueue<'a>) -> Self {
        Self::Consume { topic: at.topic, group: at.group }
    }
}

impl Caller {
    pub fn heartbeat(
        &self,
        group: &str,
        link: Link,
        heartbeat: Heartbeat,
        barred: Option<Error>,
    ) -> Result<()> {
        // Clients list their retries unasked. Whether they may read them shows when they pull.
        let is_retries = |topic: &&String| topic.strip_prefix(RETRY_PREFIX) == Some(group);
        let mut topics = heartbeat.topics.keys().filter(|topic| !is_retries(topic));
        topics.try_for_each(|topic| self.check(Need::Read(topic)))?;
        self.given(Need::Member(group))?.heartbeat(group, link, heartbeat, barred)
    }

    pub fn note_offset(&self, link: Link, at: GroupQueue<'_>, offset: u64) -> Result<()> {
        self.given(at.into())?.note_offset(link, at, offset)
    }

    pub async fn commit_offset(&self, link: Link, at: GroupQueue<'_>, offset: u64) -> Result<()> {
        self.given(at.into())?.commit_offset(link, at, offset).await
    }

    pub async fn group_offset(&self, at: GroupQueue<'_>, or_first: bool) -> Result<Option<u64>> {
        self.check(Need::SeeGroup(at.group))?;
        self.given(Need::SeeTopic(at.topic))?.group_offset(at, or_first).await
    }

    pub fn lock_queues<'a>(
        &self,
        link: Link,
        client: &str,
        queues: impl Iterator<Item = GroupQueue<'a>> + Clone,
    ) -> Result<Pending<Vec<bool>>> {
        queues.clone().try_for_each(|at| self.check_lock(at))?;
        self.node().lock_queues(link, client, queues)
    }

    pub fn unlock_queues<'a>(
        &self,
        link: Link,
        client: &str,
        queues: impl Iterator<Item = GroupQueue<'a>> + Clone,
    ) -> Result<Pending<()>> {
        queues.clone().try_for_each(|at| self.check_lock(at))?;
        self.node().unlock_queues(link, client, queues)
    }

    /// A client locks its retries along with its other queues.
    fn check_lock(&self, at: GroupQueue<'_>) -> Result<()> {
        let is_retries = at.topic.strip_prefix(RETRY_PREFIX) == Some(at.group);
        self.check(if is_retries { Need::Member(at.group) } else { at.into() })
    }

    pub fn pull_terms(&self, link: Link, at: GroupQueue<'_>) -> Result<PullTerms> {
        // Checked afterwards too, so that the check covers every message within the bounds.
        let terms = self.given(at.into())?.pull_terms(link, at)?;
        self.check(at.into()).map(|()| terms)
    }

    /// Only [`Self::pull_terms`] gives out a `state`.
    pub async fn read_queue(
        &self,
        state: QueueState,
        offset: u64,
        filter: &Arc<Filter>,
        messages_max: u64,
        bytes_max: usize,
    ) -> Result<(Vec<v1::Run>, u64)> {
        self.node().read_queue(state, offset, filter, messages_max, bytes_max).await
    }

    pub fn watch_topic(&self, state: QueueState) -> Watcher {
        self.node().watch_topic(state.topic)
    }

    pub async fn offset_at(&self, topic: &str, queue: u32, time_ms: u64) -> Result<u64> {
        self.given(Need::SeeTopic(topic))?.offset_at(topic, queue, time_ms).await
    }

    pub async fn stored_times(
        &self,
        topic: &str,
        places: Vec<(QueueId, u64)>,
    ) -> Result<Vec<Option<Timestamp>>> {
        self.given(Need::SeeTopic(topic))?.stored_times(topic, places).await
    }

    /// A number is easy to guess, so a message that this client may not read does not exist.
    pub async fn message_numbered(&self, number: u64) -> Result<(String, v1::Run)> {
        let found = self.given(Need::Entry)?.message_numbered(number).await?;
        self.allows(Need::Read(&found.0)).then_some(found).ok_or(Error::NoMessage(number))
    }

    pub async fn search_queues(
        &self,
        topic: &str,
        sought: Sought,
        times_ms: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<v1::Run>> {
        self.given(Need::Read(topic))?.search_queues(topic, sought, times_ms, limit).await
    }

    pub async fn send_back(
        &self,
        number: u64,
        request: &SendBack,
        mark: (String, String),
    ) -> Result<()> {
        let node = self.given(Need::Member(&request.group))?;
        let sent = node.send_back(self.message_numbered(number).await?, request, mark).await;
        sent.map_err(|error| self.trim_error(error))
    }

    pub fn is_last_copy(&self, request: &SendBack, nth: u32) -> Result<bool> {
        Ok(self.given(Need::Member(&request.group))?.is_last_copy(request, nth))
    }

    pub async fn bury_copy(&self, batch: Bytes, request: &SendBack) -> Result<v1::Placement> {
        let buried = self.given(Need::Member(&request.group))?.bury_copy(batch, request).await;
        buried.map_err(|error| self.trim_error(error))
    }
}
