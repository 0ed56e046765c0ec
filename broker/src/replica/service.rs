//! Answers the calls of other nodes.

use std::sync::{Arc, atomic::Ordering};

use apogee_proto::v1::{self, peer_server::Peer};
use futures_util::{StreamExt as _, future::ready, stream::BoxStream};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, TransferLeaderRequest, VoteRequest,
};
use tonic::{Request, Response, Status, Streaming, service::Interceptor};

use super::{
    Replica, link,
    network::Network,
    types::{Entry, Like, Raft, Types},
};
use crate::{engine::members::Member, node::system_now, transport::Ends};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone, Debug)]
pub struct Service(pub Arc<Replica>);

/// Checks a call by its headers, so that nothing of a stranger's request is read.
impl Interceptor for Service {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let Network { dialer, own, .. } = &self.0.network;
        let refusal = match &dialer.secret {
            _ if own.address.starts_with("https://") && !Ends::of(&request).tls => {
                "its peers must use TLS; give every node the same --peers"
            }
            Some(secret) if secret.is_proved(own.node, request.metadata()) => return Ok(request),
            Some(_) => {
                "the shared secret or the node id is wrong; \
                 give every node the same --peer-secret-file and --peers"
            }
            None if link::has_proof(request.metadata()) => {
                "it has no shared secret; give every node the same --peer-secret-file"
            }
            None => return Ok(request),
        };
        Err(Status::unauthenticated(refusal))
    }
}

impl Service {
    /// This node's Raft, if the call is meant for this very store.
    fn raft<T>(&self, request: &Request<T>) -> Result<&Raft, Status> {
        let raft = self.0.raft.get();
        raft.filter(|raft| link::addressee(request.metadata()) == Some(*raft.node_id())).ok_or_else(
            || Status::failed_precondition("it has not joined the caller's set with this store"),
        )
    }
}

fn stopped(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

#[tonic::async_trait]
impl Peer for Service {
    type AppendStream = BoxStream<'static, Result<v1::PeerAppended, Status>>;

    async fn introduce(&self, _: Request<v1::PeerEmpty>) -> Reply<v1::PeerIntroduction> {
        Ok(Response::new(self.0.introduction()))
    }

    async fn append(
        &self,
        request: Request<Streaming<v1::PeerAppend>>,
    ) -> Reply<Self::AppendStream> {
        let (raft, floor) = (self.raft(&request)?, self.0.network.floor.clone());
        let mut progress = self.0.log.progress();
        progress.borrow().full.as_ref().map_or(Ok(()), |full| Err(stopped(full)))?;
        self.0.transfers.setback().map_or(Ok(()), |cause| Err(stopped(cause)))?;
        // A request that is broken or damaged ends the stream, and the leader sends it again.
        let requests = request.into_inner().scan((), move |(), request| {
            ready(request.ok().and_then(|request| {
                floor.fetch_max(request.floor, Ordering::Relaxed);
                let entries = apogee_storage::Entry::unpack(request.entries).or_else(|| {
                    tracing::warn!("entries from the leader were damaged on their way");
                    None
                })?;
                Some(AppendEntriesRequest {
                    vote: request.vote?.get(),
                    prev_log_id: request.previous.get(),
                    entries: entries.into_iter().map(Entry::from).collect(),
                    leader_commit: request.committed.get(),
                })
            }))
        });
        let replies =
            raft.stream_append(requests).map(|reply| reply.map(appended).map_err(stopped));
        // A stream that stalls would keep the leader from cleaning its own log.
        let full = async move { progress.wait_for(|it| it.full.is_some()).await.map(drop) };
        Ok(Response::new(replies.take_until(full).boxed()))
    }

    async fn vote(&self, request: Request<v1::PeerCandidacy>) -> Reply<v1::PeerBallot> {
        let raft = self.raft(&request)?;
        let v1::PeerCandidacy { vote, last, sponsor, trial } = request.into_inner();
        let request = VoteRequest {
            vote: vote.unwrap_or_default().get(),
            last_log_id: last.get(),
            leadership_transfer_from: sponsor.get(),
        };
        let answer = if trial { raft.pre_vote(request).await } else { raft.vote(request).await };
        let answer = answer.map_err(stopped)?;
        Ok(Response::new(v1::PeerBallot {
            vote: Like::of(Some(answer.vote)),
            last: Like::of(answer.last_log_id),
            granted: answer.vote_granted,
        }))
    }

    async fn take_over(&self, request: Request<v1::PeerHandover>) -> Reply<v1::PeerEmpty> {
        let raft = self.raft(&request)?;
        let v1::PeerHandover { leader, successor, last } = request.into_inner();
        let request =
            TransferLeaderRequest::new(leader.unwrap_or_default().get(), successor, last.get());
        raft.handle_transfer_leader(request).await.map_err(stopped)?.map_err(stopped)?;
        Ok(Response::new(v1::PeerEmpty {}))
    }

    async fn catch_up(&self, request: Request<v1::PeerCatchUp>) -> Reply<v1::PeerCaughtUp> {
        let raft = self.raft(&request)?;
        let v1::PeerCatchUp { vote, needed, node, address } = request.into_inner();
        let (vote, leader) = (vote.unwrap_or_default().get(), Member { node, address });
        let vote = self.0.catch_up(raft, vote, needed.get(), leader).await?;
        Ok(Response::new(v1::PeerCaughtUp { vote: Like::of(vote) }))
    }

    async fn offer_snapshot(&self, request: Request<v1::PeerEmpty>) -> Reply<v1::PeerSnapshot> {
        self.0.offer_snapshot(self.raft(&request)?).await.map(Response::new)
    }

    async fn read_snapshot(
        &self,
        request: Request<v1::PeerSnapshotRange>,
    ) -> Reply<v1::PeerSnapshotBytes> {
        self.raft(&request)?;
        let data = self.0.read_snapshot(request.into_inner()).await?;
        Ok(Response::new(v1::PeerSnapshotBytes { data }))
    }
}

fn appended(result: AppendResult<Types>) -> v1::PeerAppended {
    let mut reply = v1::PeerAppended { time_ms: Some(system_now().time.0), ..Default::default() };
    match result {
        Ok(matched) => reply.matched = Like::of(matched),
        Err(AppendError::HigherVote(vote)) => reply.higher_vote = Like::of(Some(vote)),
        Err(AppendError::Conflict { log_id, hint }) => {
            reply.conflict = Like::of(Some(log_id));
            reply.samples = hint.into_iter().flat_map(|hint| hint.log_ids).map(Like::of).collect();
        }
    }
    reply
}
