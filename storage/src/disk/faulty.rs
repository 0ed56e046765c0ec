//! A disk in memory that fails, fills up and forgets, as badly as a real one may.
//!
//! Each file is a durable image plus the sectors written since its last sync. A failed sync loses
//! those sectors for good, yet cached reads still return them, as on Linux.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Access, BLOCK_BYTES, Disk, DiskFile, Mapping};

const SECTOR_BYTES: usize = 512;

type Sectors = BTreeMap<u64, Arc<[u8; SECTOR_BYTES]>>;
type Names = BTreeMap<String, Arc<Mutex<Content>>>;

#[derive(Debug, Default)]
struct Content {
    length: u64,
    durable_length: u64,
    cached: Sectors,
    unsynced: Sectors,
    durable: Sectors,
}

impl Content {
    fn write(&mut self, position: u64, bytes: &[u8]) {
        for (number, inside, outside) in pieces(position, bytes.len()) {
            let is_hole = !self.cached.contains_key(&number) && !self.durable.contains_key(&number);
            if is_hole && bytes[outside.clone()] == [0; SECTOR_BYTES][inside.clone()] {
                continue;
            }
            let sector = self.cached.entry(number).or_insert_with(|| Arc::new([0; SECTOR_BYTES]));
            Arc::make_mut(sector)[inside].copy_from_slice(&bytes[outside]);
            self.unsynced.insert(number, sector.clone());
        }
        self.length = self.length.max(position + bytes.len() as u64);
    }

    fn read(&self, layers: &[&Sectors], position: u64, bytes: &mut [u8]) -> io::Result<()> {
        if position + bytes.len() as u64 > self.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for (number, inside, outside) in pieces(position, bytes.len()) {
            let sector = layers.iter().find_map(|layer| layer.get(&number));
            bytes[outside].copy_from_slice(&sector.map_or(&[0; SECTOR_BYTES], |it| it)[inside]);
        }
        Ok(())
    }

    fn after_crash(&self, keep: &mut dyn FnMut() -> bool) -> Content {
        let length = if keep() { self.length } else { self.durable_length };
        let mut durable = self.durable.clone();
        durable.extend(self.unsynced.clone().into_iter().filter(|_| keep()));
        drop_beyond(&mut durable, length);
        let (cached, unsynced) = (durable.clone(), Sectors::new());
        Content { length, durable_length: length, cached, unsynced, durable }
    }
}

fn drop_beyond(sectors: &mut Sectors, length: u64) {
    sectors.split_off(&length.div_ceil(SECTOR_BYTES as u64));
}

/// Splits a transfer into each sector's number, range within it, and range in the caller's buffer.
fn pieces(position: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let (start, end) = (position as usize, position as usize + length);
    (start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES)).map(move |number| {
        let base = number * SECTOR_BYTES;
        let (from, to) = (start.max(base), end.min(base + SECTOR_BYTES));
        (number as u64, from - base..to - base, from - start..to - start)
    })
}

/// One atomic change to the folder.
#[derive(Debug)]
struct Change {
    removed: Option<String>,
    added: Option<(String, Arc<Mutex<Content>>)>,
}

impl Change {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.removed {
            names.remove(name);
        }
        names.extend(self.added.clone());
    }
}

/// Counts operations of one kind, and fails those in a range.
#[derive(Debug, Default)]
struct Trigger {
    count: u64,
    failing: Range<u64>,
}

impl Trigger {
    fn arm(&mut self, nth: u64, how_many: u64) {
        let first = self.count + nth;
        self.failing = first..first.saturating_add(how_many);
    }

    fn pass(&mut self) -> io::Result<()> {
        self.count += 1;
        if self.failing.contains(&self.count) { Err(rustix::io::Errno::IO.into()) } else { Ok(()) }
    }
}

#[derive(Debug)]
struct State {
    names: Names,
    durable_names: Names,
    changes: Vec<Change>,
    capacity_bytes: u64,
    steps: Trigger,
    writes: Trigger,
    syncs: Trigger,
    reads: Trigger,
    stalls: usize,
    stalled_syncs: usize,
    random: Rng,
}

impl State {
    fn free_bytes(&self) -> u64 {
        let used: u64 = self.names.values().map(|content| content.lock().length).sum();
        self.capacity_bytes.saturating_sub(used)
    }

    fn find(&self, name: &str) -> io::Result<Arc<Mutex<Content>>> {
        self.names.get(name).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    fn change(&mut self, change: Change) -> io::Result<()> {
        self.steps.pass()?;
        change.apply(&mut self.names);
        self.changes.push(change);
        Ok(())
    }
}

/// A [`Disk`] for tests. Clones share one disk, so opening a clone is a restart after `kill -9`.
#[derive(Clone, Debug)]
pub struct FaultyDisk {
    state: Arc<Mutex<State>>,
    changed: Arc<Condvar>,
}

impl Default for FaultyDisk {
    fn default() -> FaultyDisk {
        FaultyDisk::new()
    }
}

impl FaultyDisk {
    pub fn new() -> FaultyDisk {
        FaultyDisk::holding(Names::new(), u64::MAX, Rng::with_seed(0))
    }

    fn holding(names: Names, capacity_bytes: u64, random: Rng) -> FaultyDisk {
        let state = State {
            durable_names: names.clone(),
            names,
            changes: Vec::new(),
            capacity_bytes,
            steps: Trigger::default(),
            writes: Trigger::default(),
            syncs: Trigger::default(),
            reads: Trigger::default(),
            stalls: 0,
            stalled_syncs: 0,
            random,
        };
        FaultyDisk { state: Arc::new(Mutex::new(state)), changed: Arc::default() }
    }

    /// A healthy copy of this disk after a power cut that loses everything unsynced.
    pub fn crash(&self) -> FaultyDisk {
        self.crash_keeping(|| false)
    }

    /// The same, but the seed picks unsynced sectors and changes of names that survive.
    pub fn crash_with_seed(&self, seed: u64) -> FaultyDisk {
        let mut random = Rng::with_seed(seed);
        let share = [0.1, 0.5, 0.9, 0.99][random.usize(..4)];
        self.crash_keeping(|| random.f64() < share)
    }

    /// The same, but `keep` is asked about each unsynced name, length and sector.
    pub fn crash_keeping(&self, mut keep: impl FnMut() -> bool) -> FaultyDisk {
        let mut state = self.state.lock();
        let mut names = state.durable_names.clone();
        state.changes.iter().filter(|_| keep()).for_each(|change| change.apply(&mut names));
        for content in names.values_mut() {
            let survivor = content.lock().after_crash(&mut keep);
            *content = Arc::new(Mutex::new(survivor));
        }
        FaultyDisk::holding(names, state.capacity_bytes, Rng::with_seed(state.random.u64(..)))
    }

    /// Fails one write: the next when `nth` is 1. Half of its bytes still land.
    pub fn fail_nth_write(&self, nth: u64) {
        self.state.lock().writes.arm(nth, 1);
    }

    /// Fails one sync of a file or of the names: the next when `nth` is 1.
    pub fn fail_nth_sync(&self, nth: u64) {
        self.state.lock().syncs.arm(nth, 1);
    }

    /// Fails every write from now on.
    pub fn fail_writes(&self) {
        self.state.lock().writes.arm(1, u64::MAX);
    }

    /// Fails every sync from now on.
    pub fn fail_syncs(&self) {
        self.state.lock().syncs.arm(1, u64::MAX);
    }

    /// Fails every read from now on.
    pub fn fail_reads(&self) {
        self.state.lock().reads.arm(1, u64::MAX);
    }

    /// Lets `steps` more changes of any kind through and then refuses all, as if the process died.
    pub fn halt_after(&self, steps: u64) {
        self.state.lock().steps.arm(steps + 1, u64::MAX);
    }

    /// How many changes of any kind were attempted.
    pub fn steps(&self) -> u64 {
        self.state.lock().steps.count
    }

    /// Ends all failures.
    pub fn heal(&self) {
        let state = &mut *self.state.lock();
        for trigger in [&mut state.steps, &mut state.writes, &mut state.syncs, &mut state.reads] {
            trigger.failing = 0..0;
        }
    }

    /// Limits the sum of the lengths of all files.
    pub fn set_capacity(&self, bytes: u64) {
        self.state.lock().capacity_bytes = bytes;
    }

    /// Blocks every sync until the guard is dropped.
    pub fn stall_syncs(&self) -> Stall {
        self.state.lock().stalls += 1;
        Stall(self.clone())
    }

    fn begin_sync(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        state.stalled_syncs += 1;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.stalls > 0);
        state.stalled_syncs -= 1;
        state.steps.pass()?;
        Ok(state)
    }
}

/// Holds up the syncs of a [`FaultyDisk`].
#[derive(Debug)]
#[must_use = "syncs resume when this is dropped"]
pub struct Stall(FaultyDisk);

impl Stall {
    /// Blocks until some thread is held up.
    pub fn wait_for_sync(&self) {
        self.0.changed.wait_while(&mut self.0.state.lock(), |state| state.stalled_syncs == 0);
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.state.lock().stalls -= 1;
        self.0.changed.notify_all();
    }
}

impl Disk for FaultyDisk {
    fn path(&self) -> &Path {
        Path::new("faulty-disk")
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state.lock().names.keys().cloned().collect())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.state.lock();
        if state.names.contains_key(name) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let content = Arc::<Mutex<Content>>::default();
        state.change(Change { removed: None, added: Some((name.to_owned(), content.clone())) })?;
        Ok(Box::new(FaultyFile { disk: self.clone(), content }))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(FaultyFile { disk: self.clone(), content: self.state.lock().find(name)? }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state.lock();
        let added = Some((to.to_owned(), state.find(from)?));
        state.change(Change { removed: Some(from.to_owned()), added })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state.lock();
        state.find(name)?;
        state.change(Change { removed: Some(name.to_owned()), added: None })
    }

    fn sync_names(&self) -> io::Result<()> {
        let mut state = self.begin_sync()?;
        state.syncs.pass()?;
        state.durable_names = state.names.clone();
        state.changes.clear();
        Ok(())
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(self.state.lock().free_bytes())
    }

    fn random(&self) -> u64 {
        self.state.lock().random.u64(..)
    }
}

#[derive(Clone, Debug)]
struct FaultyFile {
    disk: FaultyDisk,
    content: Arc<Mutex<Content>>,
}

impl FaultyFile {
    fn begin_write(&self, end: u64) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.disk.state.lock();
        state.steps.pass()?;
        let growth = end.saturating_sub(self.content.lock().length);
        if growth > 0 && growth > state.free_bytes() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(state)
    }
}

fn assert_aligned(position: u64, blocks: &[u8]) {
    let all = position | blocks.len() as u64 | blocks.as_ptr().addr() as u64;
    assert!(all.is_multiple_of(BLOCK_BYTES), "direct transfers are aligned");
}

impl DiskFile for FaultyFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.content.lock().length)
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        let _state = self.begin_write(length)?;
        self.content.lock().length = length;
        Ok(())
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        let _state = self.begin_write(length)?;
        let content = &mut *self.content.lock();
        content.length = length;
        drop_beyond(&mut content.cached, length);
        drop_beyond(&mut content.unsynced, length);
        Ok(())
    }

    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.begin_write(position + bytes.len() as u64)?;
        let result = state.writes.pass();
        let landed = if result.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        self.content.lock().write(position, landed);
        result
    }

    fn write_direct(&self, position: u64, blocks: &[u8]) -> io::Result<()> {
        assert_aligned(position, blocks);
        self.write(position, blocks)
    }

    fn write_mapped(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        assert!(position + bytes.len() as u64 <= self.length()?, "a mapping cannot grow a file");
        self.write(position, bytes)
    }

    fn read(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.disk.state.lock().reads.pass()?;
        let content = self.content.lock();
        content.read(&[&content.cached], position, bytes)
    }

    fn read_direct(&self, position: u64, blocks: &mut [u8]) -> io::Result<()> {
        assert_aligned(position, blocks);
        self.disk.state.lock().reads.pass()?;
        let content = self.content.lock();
        content.read(&[&content.unsynced, &content.durable], position, blocks)
    }

    fn next_data(&self, position: u64) -> io::Result<Option<Range<u64>>> {
        let content = self.content.lock();
        let sectors = content.cached.last_key_value().map_or(0, |(number, _)| number + 1);
        let end = content.length.min(sectors * SECTOR_BYTES as u64);
        Ok((position < end).then_some(position..end))
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.begin_sync()?;
        let content = &mut *self.content.lock();
        let unsynced = std::mem::take(&mut content.unsynced);
        state.syncs.pass()?;
        content.durable.extend(unsynced);
        content.durable_length = content.length;
        drop_beyond(&mut content.durable, content.length);
        Ok(())
    }

    fn prefetch(&self, _: Range<u64>) {}

    fn evict(&self, _: Range<u64>) {}

    fn map(&self, _: Access) -> io::Result<Arc<dyn Mapping>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Mapping for FaultyFile {
    fn prefetch(&self, _: Range<u64>) {}

    fn load(&self, range: Range<u64>) -> io::Result<()> {
        self.read(range.end, &mut [])
    }

    fn view(self: Arc<Self>, range: Range<u64>) -> io::Result<Bytes> {
        let length = (range.end - range.start) as usize;
        let mut copy = vec![0; length + 8];
        let skip = (range.start as usize).wrapping_sub(copy.as_ptr().addr()) % 8;
        self.read(range.start, &mut copy[skip..skip + length])?;
        Ok(Bytes::from(copy).slice(skip..skip + length))
    }

    fn unload(&self) {}
}
