//! Seeing and mending. An answer leaves out the topics and groups that its client may not see.
//!
//! Whatever can drop, skip or repeat messages is noted in the broker's log, with who asked for it.

use apogee_proto::v1;
use apogee_storage::MessageNumber;

use super::Caller;
use crate::engine::{Error, Result, access::Need, limits::DEAD_LETTER_PREFIX};

impl Caller {
    pub fn trend(&self, request: &v1::GetTrendRequest) -> Result<v1::Trend> {
        let need = match (request.topic.as_str(), request.group.as_str()) {
            ("", "") => Need::Monitor,
            (topic, "") => Need::SeeTopic(topic),
            (_, group) => Need::SeeGroup(group),
        };
        self.given(need)?.trend(request)
    }

    pub async fn create_topic(&self, name: &str, settings: v1::TopicSettings) -> Result<v1::Topic> {
        let topic = self.given(Need::AdminTopic(name))?.create_topic(name, settings).await?;
        Ok(self.trim_topic(topic))
    }

    pub async fn update_topic(&self, name: &str, settings: v1::TopicSettings) -> Result<v1::Topic> {
        let topic = self.given(Need::AdminTopic(name))?.update_topic(name, settings).await?;
        tracing::info!(topic = name, by = self.by(), "changed a topic");
        Ok(self.trim_topic(topic))
    }

    pub async fn topic(&self, name: &str) -> Result<v1::Topic> {
        Ok(self.trim_topic(self.given(Need::SeeTopic(name))?.topic(name).await?))
    }

    pub async fn topics(&self) -> Result<Vec<v1::Topic>> {
        let topics = self.given(Need::Entry)?.topics().await?.into_iter();
        let seen = topics.filter(|topic| self.allows(Need::SeeTopic(&topic.name)));
        Ok(seen.map(|topic| self.trim_topic(topic)).collect())
    }

    pub async fn purge_topic(&self, name: &str) -> Result<u64> {
        let messages = self.given(Need::AdminTopic(name))?.purge_topic(name).await?;
        tracing::info!(topic = name, messages, by = self.by(), "purged a topic");
        Ok(messages)
    }

    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        self.given(Need::AdminTopic(name))?.delete_topic(name).await?;
        tracing::info!(topic = name, by = self.by(), "deleted a topic");
        Ok(())
    }

    pub async fn create_group(&self, name: &str, settings: v1::GroupSettings) -> Result<v1::Group> {
        let group = self.given(Need::AdminGroup(name))?.create_group(name, settings).await?;
        Ok(self.trim_group(group))
    }

    pub async fn update_group(&self, name: &str, settings: v1::GroupSettings) -> Result<v1::Group> {
        let group = self.given(Need::AdminGroup(name))?.update_group(name, settings).await?;
        tracing::info!(group = name, by = self.by(), "changed a group");
        Ok(self.trim_group(group))
    }

    pub async fn group(&self, name: &str) -> Result<v1::Group> {
        Ok(self.trim_group(self.given(Need::SeeGroup(name))?.group(name).await?))
    }

    pub async fn groups(&self) -> Result<Vec<v1::Group>> {
        let groups = self.given(Need::Entry)?.groups().await?.into_iter();
        let seen = groups.filter(|group| self.allows(Need::SeeGroup(&group.name)));
        Ok(seen.map(|group| self.trim_group(group)).collect())
    }

    pub async fn list_unacked(
        &self,
        request: &v1::ListUnackedRequest,
    ) -> Result<v1::ListUnackedResponse> {
        self.check(Need::SeeGroup(&request.group))?;
        self.given(Need::Read(&request.topic))?.list_unacked(request).await
    }

    pub async fn seek(&self, request: &v1::SeekRequest) -> Result<v1::Group> {
        self.move_group(request).await?;
        self.group(&request.group).await
    }

    /// A consumer could ack or commit its way to any place, so that is all the right it takes.
    pub async fn move_group(&self, request: &v1::SeekRequest) -> Result<()> {
        let need = Need::Consume { topic: &request.topic, group: &request.group };
        self.given(need)?.move_group(request).await?;
        let v1::SeekRequest { group, topic, queue, to, .. } = request;
        let to = to.and_then(|to| to.at).map(tracing::field::debug);
        tracing::info!(group, topic, queue, to, by = self.by(), "moved a group");
        Ok(())
    }

    pub async fn delete_group(&self, request: &v1::DeleteGroupRequest) -> Result<()> {
        self.given(Need::AdminGroup(&request.name))?.delete_group(request).await?;
        let topic = Some(&request.topic).filter(|topic| !topic.is_empty());
        tracing::info!(group = request.name, topic, by = self.by(), "deleted a group's progress");
        Ok(())
    }

    pub async fn find_messages(&self, request: v1::FindMessagesRequest) -> Result<Vec<v1::Found>> {
        let mut all = self.given(Need::Read(&request.topic))?.find_messages(request).await?;
        for found in &mut all {
            found.groups.retain(|history| self.allows(Need::SeeGroup(&history.group)));
        }
        Ok(all)
    }

    pub async fn list_timers(
        &self,
        request: v1::ListTimersRequest,
    ) -> Result<v1::ListTimersResponse> {
        self.given(listing(&request.topic, request.limit))?.list_timers(request).await
    }

    pub async fn cancel_timer(&self, request: v1::CancelTimerRequest) -> Result<()> {
        self.given(Need::Send(&request.topic))?.cancel_timer(request).await
    }

    pub async fn list_transactions(
        &self,
        request: v1::ListTransactionsRequest,
    ) -> Result<v1::ListTransactionsResponse> {
        self.given(listing(&request.topic, request.limit))?.list_transactions(request).await
    }

    pub async fn recheck(&self, transaction: u64) -> Result<()> {
        let number = MessageNumber(transaction);
        let recheck = self.perform(Need::Entry, |sequencer| {
            let ledger = sequencer.ledger();
            match ledger.transactions().get(&number) {
                Some(open) if !self.may_decide(ledger, open.topic, &open.user) => {
                    Err(Error::NoTransaction(number))
                }
                _ => sequencer.recheck(number),
            }
        });
        recheck.await
    }

    pub async fn list_dead_letters(
        &self,
        request: v1::ListDeadLettersRequest,
    ) -> Result<v1::ListDeadLettersResponse> {
        let topic = format!("{DEAD_LETTER_PREFIX}{}", request.group);
        self.while_allowed(Need::Read(&topic), self.node().list_dead_letters(request)).await
    }

    pub async fn redrive(&self, request: v1::DeadLettersRequest) -> Result<v1::RedriveResponse> {
        self.check(Need::AdminGroup(&request.group))?;
        let topic = format!("{DEAD_LETTER_PREFIX}{}", request.group);
        let group = request.group.clone();
        let done = self.given(Need::Read(&topic))?.redrive(request).await;
        let done = done.map_err(|error| self.trim_error(error))?;
        tracing::info!(group, messages = done.redriven, by = self.by(), "redrove dead letters");
        Ok(done)
    }

    pub async fn purge_dead_letters(&self, request: v1::DeadLettersRequest) -> Result<u64> {
        let group = request.group.clone();
        let messages = self.given(Need::AdminGroup(&group))?.purge_dead_letters(request).await?;
        tracing::info!(group, messages, by = self.by(), "purged dead letters");
        Ok(messages)
    }

    fn by(&self) -> Option<&str> {
        Some(self.name()).filter(|name| !name.is_empty())
    }

    fn trim_topic(&self, mut topic: v1::Topic) -> v1::Topic {
        topic.groups.retain(|group| self.allows(Need::SeeGroup(group)));
        topic
    }

    fn trim_group(&self, mut group: v1::Group) -> v1::Group {
        group.subscriptions.retain(|each| self.allows(Need::SeeTopic(&each.topic)));
        group
    }
}

/// A list shows messages, and a count is only a figure.
fn listing(topic: &str, limit: u32) -> Need<'_> {
    if limit == 0 { Need::SeeTopic(topic) } else { Need::Read(topic) }
}
