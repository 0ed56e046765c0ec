//! Consumers that make a call for everything.

use apogee_proto::v1;

use super::Caller;
use crate::{
    engine::{
        Generation, Result,
        access::Need,
        dispatcher::{Packing, Tenure, Ticket},
        ledger::SubscriptionName,
    },
    node::{Attendee, Pending, Settlement},
};

impl Caller {
    pub fn check_consumable(&self, group: &str, topic: &str) -> Result<()> {
        self.given(Need::Consume { topic, group })?.check_consumable(group, topic)
    }

    pub async fn receive_packed(
        &self,
        join: &v1::Join,
        address: String,
        wait_ms: u64,
        packing: Packing,
    ) -> Result<(Generation, Vec<v1::Delivery>)> {
        let need = Need::Consume { topic: &join.topic, group: &join.group };
        self.while_allowed(need, self.node().receive_packed(join, address, wait_ms, packing)).await
    }

    pub async fn receive_attended(
        &self,
        join: v1::Join,
        address: String,
        wait_ms: u64,
        packing: Packing,
        attendee: &Attendee,
        call: Option<u64>,
    ) -> Result<(Generation, Vec<v1::Delivery>)> {
        let (topic, group) = (&join.topic.clone(), &join.group.clone());
        let work = self.node().receive_attended(join, address, wait_ms, packing, attendee, call);
        self.while_allowed(Need::Consume { topic, group }, work).await
    }

    /// An attendee holds only the leases that it was given. One must not be shared between users.
    pub fn hear(&self, attendee: &Attendee) {
        self.node().hear(attendee);
    }

    pub fn doubt(&self, attendee: &Attendee) {
        self.node().doubt(attendee);
    }

    pub fn dismiss(&self, attendee: &Attendee, client: &str, group: &str) {
        let group = if self.allows(Need::Member(group)) { group } else { "" };
        self.node().dismiss(attendee, client, group);
    }

    pub async fn settle_one(
        &self,
        name: SubscriptionName<'_>,
        generation: Generation,
        ticket: Ticket,
        settlement: Settlement,
    ) -> Result<Pending<Tenure>> {
        let need = Need::Consume { topic: name.topic, group: name.group };
        self.given(need)?.settle_one(name, generation, ticket, settlement).await
    }
}
