//! Raft's calls to other nodes.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::Timestamp;
use futures_util::{FutureExt as _, Stream, StreamExt as _, TryStreamExt as _, stream};
use openraft::{
    AnyError, RaftNetworkFactory, RaftNetworkV2,
    base::{BoxFuture, BoxStream},
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse,
        TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use parking_lot::Mutex;
use tonic::{Response, Status, Streaming};

use super::{
    link::{Client, Dialer},
    machine::{Files, Snapshot},
    types::{Like, Types, Vote, Voter},
};
use crate::engine::{clock::Now, members::Member};

/// A follower that makes no progress for this long is asked about its snapshot anew.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
/// A follower whose disk hangs breaks no connection. While its stream stands, Raft purges nothing.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

const COMMIT_PATIENCE: Duration = Duration::from_millis(2);

type Called<T> = Result<T, RPCError<Types>>;

#[derive(Clone, Debug)]
pub struct Network {
    pub dialer: Dialer,
    /// This node.
    pub own: Member,
    /// The first log index that a member may still need. A leader tells it, and followers hear it.
    pub floor: Arc<AtomicU64>,
    /// The system clock of each follower, as of its last answer.
    pub clocks: Arc<Mutex<BTreeMap<Voter, Now>>>,
}

#[derive(Debug)]
pub struct Line {
    voter: Voter,
    client: Result<Client, Status>,
    network: Network,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Line;

    async fn new_client(&mut self, voter: Voter, member: &Member) -> Line {
        Line { voter, client: self.dialer.dial(voter, member), network: self.clone() }
    }

    async fn new_heartbeat_client(&mut self, voter: Voter, member: &Member) -> Line {
        Line { voter, client: self.dialer.reach(voter, member), network: self.clone() }
    }
}

fn unreachable(status: Status) -> Unreachable<Types> {
    Unreachable::new(&status)
}

impl Line {
    fn client(&self) -> Result<Client, Unreachable<Types>> {
        self.client.clone().map_err(unreachable)
    }

    fn note_clock(&self, reply: &v1::PeerAppended) {
        let reading = |ms| (self.voter, Now { time: Timestamp(ms), instant: Instant::now() });
        self.network.clocks.lock().extend(reply.time_ms.map(reading));
    }

    async fn canvass(
        &self,
        request: VoteRequest<Types>,
        trial: bool,
    ) -> Called<VoteResponse<Types>> {
        let candidacy = v1::PeerCandidacy {
            vote: Like::of(Some(request.vote)),
            last: Like::of(request.last_log_id),
            sponsor: Like::of(request.leadership_transfer_from),
            trial,
        };
        let ballot = self.client()?.vote(candidacy).await.map_err(unreachable)?.into_inner();
        Ok(VoteResponse::new(
            ballot.vote.unwrap_or_default().get(),
            ballot.last.get(),
            ballot.granted,
        ))
    }
}

impl RaftNetworkV2<Types> for Line {
    type SnapshotData = Files;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Called<AppendResult<Types>> {
        let reply = self.stream_append(stream::iter([request]), option).await?.next().await;
        reply.ok_or_else(|| Unreachable::new(&AnyError::error("the stream ended unanswered")))?
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Called<BoxStream<'s, Called<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let floor = self.network.floor.clone();
        let owed = Arc::<AtomicU64>::default();
        let asked = owed.clone();
        let requests = without_idle_commits(requests)
            .inspect(move |_| _ = asked.fetch_add(1, Ordering::Relaxed));
        let requests = requests.map(move |request| v1::PeerAppend {
            vote: Like::of(Some(request.vote)),
            previous: Like::of(request.prev_log_id),
            committed: Like::of(request.leader_commit),
            floor: floor.load(Ordering::Relaxed),
            entries: apogee_storage::Entry::pack(request.entries.iter().map(|it| &*it.stored)),
        });
        let replies = self.client().map(|client| open_append(client, requests));
        async move {
            let replies = replies?.await.map_err(unreachable)?.into_inner();
            let replies = unless_stalled(replies, owed).inspect_ok(|reply| self.note_clock(reply));
            Ok(replies.map(|reply| Ok(appended(reply.map_err(unreachable)?))).boxed())
        }
        .boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Called<VoteResponse<Types>> {
        self.canvass(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Called<VoteResponse<Types>> {
        self.canvass(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Member { node, address } = self.network.own.clone();
        let (vote, needed) = (Like::of(Some(vote)), Like::of(snapshot.meta.last_log_id));
        let (request, mut client) =
            (v1::PeerCatchUp { vote, needed, node, address }, self.client()?);
        let caught_up = async {
            loop {
                let reply =
                    tokio::time::timeout(CATCH_UP_TIMEOUT, client.catch_up(request.clone()));
                let reply = reply.await.map_err(|elapsed| Unreachable::new(&elapsed))?;
                if let Some(vote) = reply.map_err(unreachable)?.into_inner().vote {
                    return Ok(SnapshotResponse::new(vote.get()));
                }
            }
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            caught_up = caught_up => caught_up,
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Called<TransferLeaderResponse<Types>> {
        let handover = v1::PeerHandover {
            leader: Like::of(Some(*request.from_leader())),
            successor: *request.to_node_id(),
            last: Like::of(request.last_log_id().copied()),
        };
        self.client()?.take_over(handover).await.map_err(unreachable)?;
        Ok(Ok(()))
    }
}

/// Raft follows each commit with a request that only tells of it. Under load the next entries tell
/// it a moment later, so such a request waits for them, and a lone send costs half the messages.
fn without_idle_commits(
    requests: impl Stream<Item = AppendEntriesRequest<Types>> + Unpin,
) -> impl Stream<Item = AppendEntriesRequest<Types>> {
    stream::unfold((requests.fuse(), false), async |(mut requests, has_begun)| {
        let mut request = requests.next().await?;
        while has_begun
            && request.entries.is_empty()
            && let Ok(Some(later)) = tokio::time::timeout(COMMIT_PATIENCE, requests.next()).await
        {
            request = later;
        }
        Some((request, (requests, true)))
    })
}

/// Apart from its caller, the compiler can see that this future may move between threads.
fn open_append(
    mut client: Client,
    requests: impl Stream<Item = v1::PeerAppend> + Send + 'static,
) -> BoxFuture<'static, Result<Response<Streaming<v1::PeerAppended>>, Status>> {
    async move { client.append(requests).await }.boxed()
}

/// `replies`, which fail if none comes for a whole [`REPLY_TIMEOUT`] in which one is `owed`.
fn unless_stalled<T>(
    replies: impl Stream<Item = Result<T, Status>> + Unpin,
    owed: Arc<AtomicU64>,
) -> impl Stream<Item = Result<T, Status>> {
    stream::unfold((replies, owed), |(mut replies, owed)| async move {
        let reply = loop {
            let is_owed = owed.load(Ordering::Relaxed) > 0;
            match tokio::time::timeout(REPLY_TIMEOUT, replies.next()).await {
                Ok(reply) => break reply?,
                Err(_) if is_owed => break Err(Status::deadline_exceeded("it stores nothing")),
                Err(_) => {}
            }
        };
        owed.fetch_sub(1, Ordering::Relaxed);
        Some((reply, (replies, owed)))
    })
}

fn appended(reply: v1::PeerAppended) -> AppendResult<Types> {
    if let Some(vote) = reply.higher_vote {
        return Err(AppendError::HigherVote(vote.get()));
    }
    let Some(conflict) = reply.conflict else { return Ok(reply.matched.get()) };
    let samples: Vec<_> = reply.samples.into_iter().map(Like::get).collect();
    let hint = (!samples.is_empty()).then(|| ConflictHint::new(samples));
    Err(AppendError::Conflict { log_id: conflict.get(), hint })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_fails_only_while_it_owes_a_reply() {
        let owed = Arc::new(AtomicU64::new(1));
        let replies = stream::iter([Ok(())]).chain(stream::pending());
        let mut replies = std::pin::pin!(unless_stalled(replies, owed.clone()));
        assert!(replies.next().await.unwrap().is_ok());
        assert!(tokio::time::timeout(REPLY_TIMEOUT * 5, replies.next()).await.is_err());
        owed.fetch_add(1, Ordering::Relaxed);
        assert!(replies.next().await.unwrap().is_err());
    }
}
