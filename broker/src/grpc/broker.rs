//! The service `apogee.v1.Broker`, apart from the streams that carry batches.

use apogee_proto::v1::{self, Outcome, broker_server::Broker};
use tonic::{Request, Response};

use super::{
    Reply, Service, caller, receipt, reply,
    streams::{self, Outgoing},
};
use crate::{
    engine::{self, dispatcher::LeaseId, excerpt::singles},
    node::Receipt,
    transport::Ends,
};

#[tonic::async_trait]
impl Broker for Service {
    type ChecksStream = Outgoing<v1::Check>;

    async fn describe(&self, request: Request<v1::DescribeRequest>) -> Reply<v1::DescribeResponse> {
        let caller = caller(&request);
        Ok(Response::new(caller.describe()))
    }

    async fn send(&self, request: Request<v1::SendRequest>) -> Reply<v1::SendResponse> {
        let caller = caller(&request);
        reply(caller.confirm(caller.send(request.into_inner()).await?).await)
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Reply<v1::ReceiveResponse> {
        let caller = caller(&request);
        let address = address(&request);
        let v1::ReceiveRequest {
            topic,
            group,
            member,
            filter,
            start,
            order,
            client,
            lease_ms,
            max_messages,
            wait_ms,
        } = request.into_inner();
        let prefetch = max_messages.max(1);
        let join = v1::Join {
            topic,
            group,
            member,
            filter,
            start,
            order,
            client,
            lease_ms,
            prefetch,
            ..Default::default()
        };
        let (generation, deliveries) = caller.receive(&join, address, wait_ms).await?;
        let messages = deliveries.iter().flat_map(|delivery| {
            singles(&delivery.runs).map(move |single| {
                let (queue, offset) = (single.run.queue, single.offset);
                v1::LeasedMessage {
                    receipt: receipt::write(Receipt {
                        generation,
                        lease: LeaseId(delivery.lease),
                        queue,
                        offset,
                    }),
                    id: single.id(),
                    queue,
                    offset,
                    stored_at_ms: single.run.stored_at_ms,
                    attempt: single.run.attempt,
                    message: Some(single.decode()),
                }
            })
        });
        Ok(Response::new(v1::ReceiveResponse { messages: messages.collect() }))
    }

    async fn ack(&self, request: Request<v1::AckRequest>) -> Reply<v1::AckResponse> {
        let caller = caller(&request);
        let answer = v1::Answer { outcome: Outcome::Ack.into(), ..Default::default() };
        caller.answer(receipts(&request.get_ref().receipts)?, answer).await?;
        Ok(Response::new(v1::AckResponse {}))
    }

    async fn nack(&self, request: Request<v1::NackRequest>) -> Reply<v1::NackResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        let outcome = if request.reject { Outcome::Reject } else { Outcome::Nack };
        let answer = v1::Answer {
            outcome: outcome.into(),
            delay_ms: request.delay_ms,
            ..Default::default()
        };
        caller.answer(receipts(&request.receipts)?, answer).await?;
        Ok(Response::new(v1::NackResponse {}))
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Reply<v1::RenewResponse> {
        let caller = caller(&request);
        let request = request.into_inner();
        caller.renew(receipts(&request.receipts)?, request.lease_ms).await?;
        Ok(Response::new(v1::RenewResponse {}))
    }

    async fn pull(&self, request: Request<v1::PullRequest>) -> Reply<v1::PullResponse> {
        let caller = caller(&request);
        reply(caller.pull(request.into_inner()).await)
    }

    async fn get_offsets(
        &self,
        request: Request<v1::GetOffsetsRequest>,
    ) -> Reply<v1::GetOffsetsResponse> {
        let caller = caller(&request);
        reply(caller.offsets(request.into_inner()).await)
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Reply<v1::CommitResponse> {
        let caller = caller(&request);
        let generation = caller.commit(request.into_inner()).await?;
        Ok(Response::new(v1::CommitResponse { generation: generation.0 }))
    }

    async fn decide(&self, request: Request<v1::DecideRequest>) -> Reply<v1::DecideResponse> {
        let caller = caller(&request);
        reply(caller.decide(request.into_inner()).await)
    }

    async fn checks(&self, request: Request<v1::ChecksRequest>) -> Reply<Self::ChecksStream> {
        let caller = caller(&request);
        let checker = caller.checker(request.into_inner().producer_group)?;
        Ok(Response::new(streams::checks(caller, checker)))
    }
}

pub(super) fn address<T>(request: &Request<T>) -> String {
    Ends::of(request).peer.to_string()
}

fn receipts(texts: &[String]) -> engine::Result<Vec<Receipt>> {
    texts.iter().map(|text| receipt::read(text)).collect()
}
