//! The kept stores hold every kind of record. Whoever adds a kind must keep a store that has it.

use std::{collections::BTreeSet, mem::discriminant, sync::Arc};

use apogee_broker::engine::{
    QueueKind, index,
    record::{EventKind, Item, Record},
};
use apogee_storage::{Entry, FileDisk, Payload, QueueId, Replay};
use prost::{
    Message as _,
    encoding::{WireType, decode_key, encode_key},
};

#[derive(Default)]
struct Kinds(BTreeSet<String>);

fn queue_kind(queue: QueueId) -> String {
    format!("a queue of the kind {:?}", discriminant(&QueueKind::of(queue)))
}

impl Kinds {
    /// All that this version can read.
    fn known() -> Self {
        let is_change = |&tag: &u32| {
            [WireType::Varint, WireType::LengthDelimited].into_iter().any(|kind| {
                let mut empty = Vec::new();
                encode_key(tag, kind, &mut empty);
                empty.push(0);
                Item::decode(&empty[..]).is_ok_and(|item| item.change.is_some())
            })
        };
        let changes = (1..2048).filter(is_change).map(|tag| format!("the change {tag}"));
        let events = (0..2048_i32).flat_map(EventKind::try_from).map(|kind| format!("{kind:?}"));
        let queues = (0..16).map(|bits| queue_kind(QueueId(bits << 28)));
        let entries = ["blank", "membership", "control", "runs"].map(String::from);
        Self(changes.chain(events).chain(queues).chain(entries).collect())
    }
}

impl Replay for Kinds {
    fn restore(&mut self, record: &[u8]) -> Result<(), String> {
        for item in Record::decode(record).unwrap().changes {
            let (tag, _) = decode_key(&mut &item.encode_to_vec()[..]).unwrap();
            self.0.insert(format!("the change {tag}"));
        }
        Ok(())
    }

    fn apply(&mut self, entry: &Entry) -> Result<(), String> {
        // A kind of entry that is added here belongs among the known ones too.
        let (kind, record, runs): (_, &[u8], &[_]) = match &entry.payload {
            Payload::Blank => ("blank", &[], &[]),
            Payload::Membership(_) => ("membership", &[], &[]),
            Payload::Control(record) => ("control", record, &[]),
            Payload::Runs { note, runs, .. } => ("runs", note, runs),
        };
        self.0.insert(kind.into());
        self.0.extend(runs.iter().map(|run| queue_kind(run.queue)));
        let journal = runs.iter().filter(|run| QueueKind::of(run.queue) == QueueKind::Journal);
        let events = journal.flat_map(|run| index::encodings(&run.bytes)).map(index::event);
        self.0.extend(events.map(|event| format!("{:?}", event.kind())));
        self.restore(record)
    }
}

#[test]
fn the_kept_stores_hold_every_kind_of_record() {
    let mut kept = Kinds::default();
    // Without its checkpoint, all of the first store's log is replayed.
    let bare = super::first_store();
    std::fs::remove_file(bare.data_dir().join("00000000000000000175.checkpoint")).unwrap();
    for broker in [bare, super::first_store(), super::unpack(super::replica::ARCHIVE, "node")] {
        let disk = Arc::new(FileDisk::open_read_only(broker.data_dir()).unwrap());
        assert_eq!(apogee_storage::verify(disk, &mut kept, &mut |_| ()).unwrap().findings, []);
    }
    let known = Kinds::known();
    assert_eq!(Vec::from_iter(known.0.symmetric_difference(&kept.0)), [""; 0]);
}
