//! Catching up by snapshot, for a follower that the leader's log no longer reaches back to.
//!
//! The follower fetches, in a task that outlives any call, and keeps on disk what it has received.
//! So a transfer survives a broken connection and a restart. Its own store stays whole until the
//! new one is complete.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::{Purpose, Receiver, Wanted};
use bytes::Bytes;
use futures_util::{StreamExt as _, stream};
use prost::Message as _;
use tokio::{sync::Mutex, task::JoinHandle};
use tonic::{Code, Status};

use super::{
    Replica,
    link::{self, Client},
    machine::Snapshot,
    stage::Source,
    types::{Like, LogId, Raft, SnapshotMeta, Vote, log_id, stored_membership},
};
use crate::engine::members::{Member, Members};

const CHUNK_BYTES: u64 = 1 << 20;
const CHUNKS_IN_FLIGHT: usize = 4;
/// How long the leader's call waits for the transfer, before the leader asks again.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// An offer that nobody reads for this long is dropped, and with it its hold on the log.
const OFFER_PATIENCE: Duration = Duration::from_secs(10);
/// After a disk has failed a transfer, this node answers no leader for longer than an offer lasts.
/// Otherwise the whole set would keep its log for a member that may never catch up.
const SETBACK_REST: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub struct Transfers {
    offer: Mutex<Option<Offer>>,
    fetch: Mutex<Option<JoinHandle<Result<Snapshot, Status>>>>,
    setback: parking_lot::Mutex<Option<(Instant, String)>>,
}

#[derive(Debug)]
struct Offer {
    files: Arc<apogee_storage::Snapshot>,
    description: v1::PeerSnapshot,
    used: Instant,
}

impl Transfers {
    /// While this is so, the log must stay whole from the snapshot on, or it would be in vain.
    pub fn is_offering(&self) -> bool {
        let Ok(mut offer) = self.offer.try_lock() else { return true };
        offer.take_if(|offer| offer.used.elapsed() > OFFER_PATIENCE);
        offer.is_some()
    }

    /// Why this node rests from fetching, if it does.
    pub fn setback(&self) -> Option<String> {
        let setback = self.setback.lock().clone();
        setback.filter(|(at, _)| at.elapsed() < SETBACK_REST).map(|(_, cause)| cause)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, apogee_storage::StoreError> + Send + 'static,
) -> Result<T, Status> {
    let done =
        tokio::task::spawn_blocking(work).await.map_err(|_| Status::cancelled("stopping"))?;
    done.map_err(|error| Status::data_loss(error.to_string()))
}

impl Replica {
    pub(super) async fn offer_snapshot(&self, raft: &Raft) -> Result<v1::PeerSnapshot, Status> {
        let mut offer = self.transfers.offer.lock().await;
        // A follower takes none that ends before Raft's own, and by asking would keep it for ever.
        let needed = Self::metrics(raft).snapshot;
        offer.take_if(|offer| offer.description.last.map(Like::<LogId>::get) < needed);
        let members = || self.stage.ledger.read().members().cloned();
        while offer.is_none() {
            let (store, before) = (self.log.store(), members());
            let files = blocking(move || store.snapshot()).await?;
            if members() == before {
                let description = v1::PeerSnapshot {
                    last: Like::of(files.summary().last.map(log_id)),
                    members: before.map(|members| members.encode_to_vec().into()),
                    catalog: files.catalog(),
                };
                *offer = Some(Offer { files: Arc::new(files), description, used: Instant::now() });
            }
        }
        let offer = offer.as_mut().expect("it was just made");
        offer.used = Instant::now();
        Ok(offer.description.clone())
    }

    pub(super) async fn read_snapshot(
        &self,
        range: v1::PeerSnapshotRange,
    ) -> Result<Bytes, Status> {
        let mut held = self.transfers.offer.lock().await;
        let is_meant = |last: v1::PeerLogId| last.index == range.snapshot;
        let offer = held.as_mut().filter(|offer| offer.description.last.is_some_and(is_meant));
        let offer = offer.ok_or_else(|| Status::not_found("the snapshot is no longer on offer"))?;
        offer.used = Instant::now();
        let files = offer.files.clone();
        drop(held);
        let end = range.end.min(range.start.saturating_add(CHUNK_BYTES));
        blocking(move || files.read(&range.file, range.start..end)).await
    }

    /// Works towards a store that reaches `needed`. Returns this node's vote once there is one, or
    /// once the vote shows that `leader` is deposed.
    pub(super) async fn catch_up(
        &self,
        raft: &Raft,
        vote: Vote,
        needed: Option<LogId>,
        leader: Member,
    ) -> Result<Option<Vote>, Status> {
        let own_vote = self.log.seat().and_then(|seat| seat.vote.get());
        if own_vote > Some(vote) || self.log.published() >= needed {
            return Ok(own_vote);
        }
        self.transfers.setback().map_or(Ok(()), |cause| Err(Status::unavailable(cause)))?;
        let mut fetch = self.transfers.fetch.lock().await;
        if fetch.is_none() {
            tracing::info!("this node is behind the log of {leader}, and fetches a snapshot");
            let client = self.network.dialer.dial(vote.leader_id.node_id, &leader)?;
            *fetch = Some(tokio::spawn(receive(client, self.stage.source.clone())));
        }
        let task = fetch.as_mut().expect("it was just started");
        let Ok(ended) = tokio::time::timeout(REPORT_INTERVAL, task).await else { return Ok(None) };
        *fetch = None;
        let snapshot = ended.map_err(|_| Status::cancelled("stopping"))?.inspect_err(|status| {
            tracing::warn!("the snapshot is held up: {}", link::explain(&leader, status));
            if status.code() == Code::DataLoss {
                let cause = format!(
                    "it cannot take the snapshot that it needs ({}); if its disk has no room for \
                     a second store, start it on an empty folder and replace it",
                    status.message()
                );
                *self.transfers.setback.lock() = Some((Instant::now(), cause));
            }
        })?;

        // It may have come from an earlier or a later leader than the one that asks now.
        let last = snapshot.meta.last_log_id;
        if last < needed || last.is_some_and(|last| last.leader_id > vote.leader_id) {
            return Ok(None);
        }
        let installed = raft.install_full_snapshot(vote, snapshot).await;
        let installed = installed.map_err(|fatal| Status::unavailable(fatal.to_string()))?;
        tracing::info!("the snapshot is installed");
        Ok(Some(installed.vote))
    }
}

async fn receive(mut client: Client, source: Source) -> Result<Snapshot, Status> {
    let offer = client.offer_snapshot(v1::PeerEmpty {}).await?.into_inner();
    let members = offer
        .members
        .map(Members::decode)
        .transpose()
        .map_err(|error| Status::from_error(error.into()))?;
    let snapshot = offer.last.unwrap_or_default().index;
    let mut files =
        blocking(move || Receiver::begin(source.disk, &offer.catalog, Purpose::Replace)).await?;
    loop {
        let wanted;
        (wanted, files) = blocking(move || Ok((files.wanted()?, files))).await?;
        let Some(Wanted { name, range }) = wanted else { break };
        let read = |start| {
            let (mut client, file) = (client.clone(), name.clone());
            let range = v1::PeerSnapshotRange { snapshot, file, start, end: range.end };
            tokio::spawn(async move { client.read_snapshot(range).await })
        };
        let starts = range.clone().step_by(CHUNK_BYTES as usize);
        let mut chunks = stream::iter(starts).map(read).buffered(CHUNKS_IN_FLIGHT);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| Status::cancelled("stopping"))??.into_inner().data;
            files = blocking(move || files.write(&chunk).map(|()| files)).await?;
        }
    }
    let last_membership = stored_membership(members.as_ref());
    let meta = SnapshotMeta { last_log_id: offer.last.get(), last_membership };
    Ok(Snapshot { meta, snapshot: Some(Box::new(files)) })
}
