//! Sending, consuming and deciding.

use apogee_proto::v1;
use apogee_storage::TopicId;

use super::Caller;
use crate::{
    engine::{Error, Generation, Ledger, Result, access::Need, ledger::OpenTransaction, limits},
    node::{Checker, Consumer, Pending, Reader, Receipt, Repeats},
};

impl Caller {
    pub async fn send(&self, request: v1::SendRequest) -> Result<Pending<v1::SendResponse>> {
        let node = self.given(Need::Send(&request.topic))?;
        node.send(request, self.name()).await.map_err(|error| self.trim_error(error))
    }

    pub async fn send_unnumbered(
        &self,
        request: v1::SendRequest,
        repeats: Repeats,
    ) -> Result<Pending<v1::SendResponse>> {
        let node = self.given(Need::Send(&request.topic))?;
        let sent = node.send_unnumbered(request, self.name(), repeats).await;
        sent.map_err(|error| self.trim_error(error))
    }

    pub async fn subscribe(&self, join: &v1::Join, address: String) -> Result<Membership> {
        let (topic, group) = (join.topic.clone(), join.group.clone());
        let node = self.given(Need::Consume { topic: &topic, group: &group })?;
        let consumer = node.subscribe(join, address).await?;
        Ok(Membership { caller: self.clone(), topic, group, consumer })
    }

    pub async fn receive(
        &self,
        join: &v1::Join,
        address: String,
        wait_ms: u64,
    ) -> Result<(Generation, Vec<v1::Delivery>)> {
        let need = Need::Consume { topic: &join.topic, group: &join.group };
        self.while_allowed(need, self.node().receive(join, address, wait_ms)).await
    }

    pub async fn answer(&self, receipts: Vec<Receipt>, answer: v1::Answer) -> Result<()> {
        self.with_own(receipts, async |own| self.node().answer(own, answer).await).await
    }

    pub async fn renew(&self, receipts: Vec<Receipt>, lease_ms: u64) -> Result<()> {
        self.with_own(receipts, async |own| self.node().renew(own, lease_ms).await).await
    }

    /// A receipt is easy to make up, so it counts only with the right to its topic and group.
    fn check_receipt(&self, generation: Generation) -> Result<()> {
        self.with_grant(|grant| {
            let ledger = grant.ledger();
            let subscription = ledger.generation(generation)?;
            let topic = &ledger.topic_of(subscription).spec.name;
            let group = &ledger.group_of(subscription).name;
            let is_own = grant.allows(Need::Consume { topic, group });
            is_own.then_some(()).ok_or(Error::UnknownReceipt)
        })
    }

    /// Passes on the receipts that this client may use, and then fails if there were others.
    async fn with_own(
        &self,
        mut receipts: Vec<Receipt>,
        pass: impl AsyncFnOnce(Vec<Receipt>) -> Result<()>,
    ) -> Result<()> {
        let (mut outcome, mut allowed) = (Ok(()), None);
        receipts.retain(|&Receipt { generation, .. }| {
            if allowed != Some(generation) {
                match self.check_receipt(generation) {
                    Ok(()) => allowed = Some(generation),
                    refused => outcome = refused,
                }
            }
            allowed == Some(generation)
        });
        outcome.and(pass(receipts).await)
    }

    pub async fn pull(&self, request: v1::PullRequest) -> Result<v1::PullResponse> {
        let topic = request.topic.clone();
        self.while_allowed(Need::Read(&topic), self.node().pull(request)).await
    }

    pub async fn reader(&self, request: v1::ReadRequest) -> Result<(Following, v1::ReadResponse)> {
        let topic = request.topic.clone();
        let (reader, first) = self.given(Need::Read(&topic))?.reader(request).await?;
        Ok((Following { caller: self.clone(), topic, reader }, first))
    }

    pub async fn offsets(&self, request: v1::GetOffsetsRequest) -> Result<v1::GetOffsetsResponse> {
        if !request.group.is_empty() {
            self.check(Need::SeeGroup(&request.group))?;
        }
        self.given(Need::SeeTopic(&request.topic))?.offsets(request).await
    }

    pub async fn commit(&self, request: v1::CommitRequest) -> Result<Generation> {
        let need = Need::Consume { topic: &request.topic, group: &request.group };
        self.given(need)?.commit(request).await
    }

    /// The transactions of others are unknown to this client.
    pub async fn decide(&self, request: v1::DecideRequest) -> Result<v1::DecideResponse> {
        let caller = self.clone();
        let may_decide =
            move |ledger: &Ledger, topic, sender: &str| caller.may_decide(ledger, topic, sender);
        let decided = self.given(Need::Entry)?.decide(request, may_decide).await;
        decided.map_err(|error| self.trim_error(error))
    }

    pub fn checker(&self, producer_group: String) -> Result<Checker> {
        limits::check_group_name("producer group", &producer_group)?;
        Ok(self.checker_of(move |open, _| *open.producer_group == producer_group))
    }

    /// Finds checks for the transactions that this client may decide and `answerable` picks, given
    /// each with its topic's name. That is called under a lock on the ledger.
    pub fn checker_of(
        &self,
        answerable: impl Fn(&OpenTransaction, &str) -> bool + Send + Sync + 'static,
    ) -> Checker {
        let caller = self.clone();
        self.node().checker_of(move |ledger, open| {
            ledger.topic(open.topic).is_some_and(|topic| answerable(open, &topic.spec.name))
                && caller.may_decide(ledger, open.topic, &open.user)
        })
    }

    /// Whether this client may decide a transaction that `sender` opened on `topic`.
    pub(super) fn may_decide(&self, ledger: &Ledger, topic: TopicId, sender: &str) -> bool {
        let known = self.grant(ledger).ok().zip(ledger.topic(topic));
        known.is_some_and(|(grant, topic)| grant.may_decide(&topic.spec.name, sender))
    }
}

/// A [`Consumer`], for as long as its client may be one.
#[derive(Debug)]
pub struct Membership {
    caller: Caller,
    topic: String,
    group: String,
    consumer: Consumer,
}

impl Membership {
    pub fn joined(&self) -> Result<v1::Joined> {
        self.consumer.joined()
    }

    pub async fn settle(&self, settle: &v1::Settle) -> Result<Pending<v1::Settled>> {
        self.caller.check(self.need())?;
        self.consumer.settle(settle).await
    }

    pub fn part(&self) {
        self.consumer.part();
    }

    /// Waits for `room`, and then for messages.
    pub async fn next(&self, room: impl Future) -> Result<Vec<v1::Delivery>> {
        let next = async {
            drop(room.await);
            self.consumer.next().await
        };
        self.caller.while_allowed(self.need(), next).await
    }

    fn need(&self) -> Need<'_> {
        Need::Consume { topic: &self.topic, group: &self.group }
    }
}

impl Drop for Membership {
    /// Losing a right is no failure of the messages in hand.
    fn drop(&mut self) {
        if !self.caller.allows(self.need()) {
            self.part();
        }
    }
}

/// A [`Reader`], for as long as its client may be one.
#[derive(Debug)]
pub struct Following {
    caller: Caller,
    topic: String,
    reader: Reader,
}

impl Following {
    pub async fn next(&mut self) -> Result<v1::ReadResponse> {
        self.caller.while_allowed(Need::Read(&self.topic), self.reader.next()).await
    }
}
