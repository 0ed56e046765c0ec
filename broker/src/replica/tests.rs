//! openraft's own suites, against the real log and ledger on a disk in memory, and what
//! only such a disk can show.
//!
//! The suites skip indexes and apply entries that were never logged, which Raft never does and a
//! commit log cannot hold. So the two wrappers fill gaps with blank entries, and the machine gets a
//! log of its own, to which each entry is appended before it is applied.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1;
use apogee_storage::{FaultyDisk, Options, Payload, Purpose, Receiver, Seat, Timestamp};
use futures_util::{Stream, StreamExt as _, TryStreamExt as _, stream};
use openraft::{
    LogIdOptionExt as _, LogState, RaftSnapshotBuilder, StorageError,
    entry::RaftEntry as _,
    storage::{
        EntryResponder, IOFlushed, RaftLogStorage, RaftLogStorageExt as _, RaftStateMachine,
    },
    testing::log::{ApplicationStoreBuilder, ApplicationSuite, StoreBuilder, Suite},
    type_config::alias::SnapshotOf,
};

use super::{
    Config,
    log::RaftLog,
    machine::Machine,
    scribe::Chore,
    stage::{Source, Stage},
    types::{
        Entry, LeaderId, LogId, Membership, Proposal, SnapshotMeta, StoredMembership, Types, Vote,
    },
};
use crate::engine::{Ledger, Sequencer, Settings, members::Member};

async fn machine() -> Machine {
    machine_on(FaultyDisk::new()).await
}

async fn machine_on(disk: FaultyDisk) -> Machine {
    let options = Options { segment_bytes: 64 << 10, ..Options::default() };
    let source = Source { disk: Arc::new(disk), options };
    let (opened, ledger) = source.open().unwrap();
    let stage =
        Stage::new(source, opened.store.clone(), ledger, Settings::default(), Arc::default());
    let log = RaftLog::start(opened, Timestamp(0), Arc::default());
    log.run(Chore::Seat(Seat::default())).await.unwrap();
    Machine::new(log, Arc::new(stage))
}

/// `entries`, with a blank one for each index that is missing between `next` and their end.
fn without_gaps(mut next: u64, entries: impl IntoIterator<Item = Entry>) -> Vec<Entry> {
    let mut dense = Vec::new();
    for entry in entries {
        let blank = |index| Entry::new_blank(LogId::new(LeaderId { term: 0, node_id: 0 }, index));
        dense.extend((next..entry.index()).map(blank));
        next = entry.index() + 1;
        dense.push(entry);
    }
    dense
}

#[derive(Clone)]
struct DenseLog(RaftLog);

impl openraft::RaftLogReader<Types> for DenseLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: std::ops::RangeBounds<u64> + Clone + std::fmt::Debug + Send,
    {
        self.0.try_get_log_entries(range).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.0.limited_get_log_entries(start, end).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        self.0.read_vote().await
    }
}

impl RaftLogStorage<Types> for DenseLog {
    type LogReader = RaftLog;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.0.get_log_state().await
    }

    async fn get_log_reader(&mut self) -> RaftLog {
        self.0.get_log_reader().await
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.save_vote(vote).await
    }

    async fn append<I>(&mut self, entries: I, synced: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        self.0.append(without_gaps(self.0.last().next_index(), entries), synced).await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.0.truncate_after(last).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.0.purge(last).await
    }
}

/// Its snapshots are itself, which the receiver copies as a follower would.
#[derive(Clone)]
struct LoggingMachine(Machine);

impl RaftStateMachine<Types> for LoggingMachine {
    type SnapshotData = Self;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        self.0.applied_state().await
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (entries, responders): (Vec<_>, Vec<_>) = entries.try_collect().await?;
        let entries = without_gaps(self.0.log.last().next_index(), entries);
        self.0.log.blocking_append(entries.clone()).await?;
        let unanswered = std::iter::repeat_with(|| None).take(entries.len() - responders.len());
        let entries = entries.into_iter().zip(unanswered.chain(responders));
        self.0.apply(stream::iter(entries.map(Ok))).await
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, leader: Self) -> io::Result<()> {
        let files = leader.0.log.store().snapshot().unwrap();
        let disk = self.0.stage.source.disk.clone();
        let mut copy = Receiver::begin(disk, &files.catalog(), Purpose::Replace).unwrap();
        while let Some(wanted) = copy.wanted().unwrap() {
            copy.write(&files.read(&wanted.name, wanted.range).unwrap()).unwrap();
        }
        self.0.install_snapshot(meta, Some(Box::new(copy))).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Self>>> {
        let current = self.0.get_current_snapshot().await?;
        Ok(current.map(|it| openraft::Snapshot { meta: it.meta, snapshot: self.clone() }))
    }
}

impl RaftSnapshotBuilder<Types> for LoggingMachine {
    type SnapshotData = Self;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Self>> {
        let meta = self.0.build_snapshot().await?.meta;
        Ok(openraft::Snapshot { meta, snapshot: self.clone() })
    }
}

struct Stores;

impl StoreBuilder<Types, DenseLog, LoggingMachine> for Stores {
    async fn build(&self) -> Result<((), DenseLog, LoggingMachine), StorageError<Types>> {
        Ok(((), DenseLog(machine().await.log), LoggingMachine(machine().await)))
    }
}

impl ApplicationStoreBuilder<Types, DenseLog, LoggingMachine> for Stores {
    /// Each topic's name and queue count.
    type State = Vec<(String, u32)>;

    fn entries(&self) -> Vec<Entry> {
        let mut sequencer = Sequencer::resume(Arc::default(), Ledger::default(), Timestamp(1));
        for (name, queues) in [("a", 1), ("b", 2), ("c", 3)] {
            let settings = v1::TopicSettings { queues: Some(queues), ..Default::default() };
            sequencer.create_topic(name, settings).unwrap();
        }
        sequencer.delete_topic("b").unwrap();
        sequencer.ensure_topic("b").unwrap();

        let id = |index| LogId::new(LeaderId { term: 1, node_id: 7 }, index);
        let members = std::collections::BTreeMap::from([(7, Member::default())]);
        let opening =
            [Entry::new_membership(id(0), Membership::from(members)), Entry::new_blank(id(1))];
        let proposed = sequencer.take_entries().into_iter().zip(2..).map(|(entry, index)| {
            Entry::new_normal(id(index), Proposal { time: entry.time, payload: entry.payload })
        });
        opening.into_iter().chain(proposed).collect()
    }

    fn expected_responses(&self) -> Vec<()> {
        vec![(); 7]
    }

    fn expected_state(&self) -> Self::State {
        vec![("a".into(), 1), ("b".into(), 1), ("c".into(), 3)]
    }

    async fn read_state(&self, machine: &mut LoggingMachine) -> io::Result<Self::State> {
        let ledger = machine.0.stage.ledger.read();
        Ok(ledger.topics().map(|topic| (topic.spec.name.clone(), topic.spec.queues)).collect())
    }
}

#[tokio::test]
async fn the_log_and_the_ledger_pass_openrafts_storage_suite() {
    Suite::test_all(Stores).await.unwrap();
}

#[tokio::test]
async fn the_ledger_passes_openrafts_application_suite() {
    ApplicationSuite::test_all(&Stores).await.unwrap();
}

#[tokio::test]
async fn an_entry_that_cannot_be_applied_is_left_for_the_version_that_can() {
    let mut machine = machine().await;
    let mut entries = Stores.entries();
    let id = LogId::new(LeaderId { term: 1, node_id: 7 }, entries.len() as u64);
    let payload = Payload::Control([0xff].as_slice().into());
    entries.push(Entry::new_normal(id, Proposal { time: Timestamp(1), payload }));
    machine.log.blocking_append(entries.clone()).await.unwrap();
    let applied = machine.apply(stream::iter(entries).map(|entry| Ok((entry, None)))).await;
    assert!(applied.is_err());
    machine.stage.close();
    machine.log.run(Chore::Close).await.unwrap();

    let (opened, _) = machine.stage.source.open().unwrap();
    assert_eq!(opened.unpublished.entries().last().map(|last| last.id.index.0), Some(id.index));
}

#[tokio::test]
async fn a_change_of_role_does_not_wait_for_a_cleaner_that_waits_for_the_disk() {
    let disk = FaultyDisk::new();
    let Machine { log, stage, .. } = machine_on(disk.clone()).await;
    // This holds the manifest, with which each cleaner begins.
    let (stall, store) = (disk.stall_syncs(), log.store());
    std::thread::spawn(move || store.save_seat(Seat::default()));
    stall.wait_for_sync();
    let changes = tokio::task::spawn_blocking(move || {
        for term in 1..50 {
            stage.lead(
                LeaderId { term, node_id: 7 },
                crate::node::Mandate { lease_end: Instant::now(), witness: None },
            );
            std::thread::sleep(Duration::from_millis(1));
            stage.follow();
        }
        stage
    });
    let stage = tokio::time::timeout(Duration::from_secs(30), changes).await;
    drop(stall);
    stage.unwrap().unwrap().close();
}

/// Raft draws a follower's timeout anew only when it stands. So if the one follower that could win
/// drew a timeout too long for the silence, the set would have no leader for as long as that lasts.
#[test]
fn a_deaf_leader_falls_silent_for_long_enough_that_the_slowest_follower_can_win() {
    let raft = Config {
        node: 1,
        peers: Default::default(),
        secret: None,
        tls: Default::default(),
        connect: tonic::transport::Endpoint::connect_lazy,
        election_timeout: std::time::Duration::from_millis(500),
        remoting_address: String::new(),
        http_address: String::new(),
    }
    .raft();
    let (lease, trip) = (raft.election_timeout_max, raft.heartbeat_interval);
    // The last heartbeat must arrive, and there are two ballots.
    let wins_by = lease + raft.election_timeout_max + 3 * trip;
    assert!(raft.quorum_loss_probe_interval >= Some(wins_by));
}
