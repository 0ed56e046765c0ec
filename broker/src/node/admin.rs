//! Creating, showing and deleting topics and groups.

use apogee_proto::v1;

use super::{Node, lag::Effort};
use crate::engine::{Result, Sequencer, ledger::SubscriptionName};

impl Node {
    pub async fn create_topic(&self, name: &str, settings: v1::TopicSettings) -> Result<v1::Topic> {
        self.log.perform(|sequencer| sequencer.create_topic(name, settings)).await?;
        self.topic(name).await
    }

    pub async fn update_topic(&self, name: &str, settings: v1::TopicSettings) -> Result<v1::Topic> {
        self.log.perform(|sequencer| sequencer.update_topic(name, settings)).await?;
        self.topic(name).await
    }

    pub async fn topic(&self, name: &str) -> Result<v1::Topic> {
        self.log.catch_up().await?;
        self.show_topic(name)
    }

    pub async fn topics(&self) -> Result<Vec<v1::Topic>> {
        self.log.catch_up().await?;
        Ok(self.show_topics().await)
    }

    pub async fn purge_topic(&self, name: &str) -> Result<u64> {
        self.log.perform(|sequencer| sequencer.purge_topic(name)).await
    }

    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        self.perform_and_close(|sequencer| sequencer.delete_topic(name)).await
    }

    pub async fn create_group(&self, name: &str, settings: v1::GroupSettings) -> Result<v1::Group> {
        self.log.perform(|sequencer| sequencer.create_group(name, settings)).await?;
        self.group(name).await
    }

    pub async fn update_group(&self, name: &str, settings: v1::GroupSettings) -> Result<v1::Group> {
        self.log.perform(|sequencer| sequencer.update_group(name, settings)).await?;
        self.group(name).await
    }

    pub async fn group(&self, name: &str) -> Result<v1::Group> {
        self.settle().await?;
        self.show_group(name).await
    }

    pub async fn groups(&self) -> Result<Vec<v1::Group>> {
        self.settle().await?;
        self.show_groups(Effort::thorough()).await
    }

    pub async fn delete_group(&self, request: &v1::DeleteGroupRequest) -> Result<()> {
        let name = SubscriptionName {
            group: &request.name,
            topic: &request.topic,
            member: &request.member,
        };
        self.perform_and_close(|sequencer| match (name.topic, name.member) {
            ("", "") => sequencer.delete_group(name.group),
            _ => sequencer.unsubscribe(name),
        })
        .await
    }

    /// Performs a request that may end generations, and closes their dispatchers.
    pub(super) async fn perform_and_close(
        &self,
        request: impl FnOnce(&mut Sequencer) -> Result<()>,
    ) -> Result<()> {
        self.log_commits();
        let pending = {
            let mut registry = self.dispatches.lock();
            let pending = self.log.sequence(request)?;
            registry.close_orphans(&self.log);
            pending
        };
        self.log.applied(pending).await?;
        self.lags.forget_ended(&self.log.ledger());
        self.log.peek(|ledger| self.log.meters.forget_ended(ledger));
        Ok(())
    }
}
