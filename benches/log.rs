//! Measures the commit log alone: `cargo bench -p apogee-storage -- [write] [read] [index]`.
//!
//! It works in a temporary folder under `target/`, needs 6 GB there, and reads its figures from
//! `/proc`, so it runs on Linux. Run bodies are checksummed beforehand, as the broker's are.

use std::error::Error;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use apogee_storage::*;
use bytes::Bytes;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const TOPIC: TopicId = TopicId(1);
const QUEUE: QueueId = QueueId(0);
const TAGGED: u16 = 1;
const TIMED: u16 = 2;

fn describe(run: &Run, _: Timestamp, out: &mut Description<'_>) {
    for offset in run.offsets() {
        out.message(if offset % 1000 == 0 { "rare" } else { "common" }, 0);
        if run.traits == TIMED {
            out.posting(offset.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32);
        }
    }
}

struct Ignore;

impl Replay for Ignore {
    fn restore(&mut self, _: &[u8]) -> std::result::Result<(), String> {
        Ok(())
    }

    fn apply(&mut self, _: &Entry) -> std::result::Result<(), String> {
        Ok(())
    }
}

fn open_in(folder: &Path, flush: FlushMode) -> Result<Opened> {
    let options = Options { flush, ..Options::default() };
    Ok(open(Arc::new(FileDisk::open(folder)?), options, describe, &mut Ignore)?)
}

fn folder() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

fn proc_figure(file: &str, label: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
    let line = text.lines().find_map(|line| line.strip_prefix(label));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(f64::NAN)
}

fn cpu_seconds() -> f64 {
    let text = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let ticks = text.split_whitespace().skip(13).take(2).flat_map(str::parse::<f64>);
    ticks.sum::<f64>() / 100.0
}

/// Measures from its creation to its report.
struct Meter {
    start: Instant,
    cpu_seconds: f64,
    device_bytes: f64,
}

impl Meter {
    fn start() -> Meter {
        let device_bytes = proc_figure("io", "write_bytes:") + proc_figure("io", "read_bytes:");
        Meter { cpu_seconds: cpu_seconds(), device_bytes, start: Instant::now() }
    }

    fn report(self, name: &str, bytes: u64, mut times: Vec<Duration>) {
        let (seconds, now, bytes) =
            (self.start.elapsed().as_secs_f64(), Meter::start(), bytes as f64);
        times.sort();
        let micros = |percent: usize| times[times.len() * percent / 100].as_micros();
        println!(
            "{name:<34} {:>6.0} MB/s  median {:>5} µs  p99 {:>5} µs  device {:>5.2}x  \
             CPU {:>5.2} s/GB  heap {:>3.0} MiB  mapped {:>3.0} MiB",
            bytes / seconds / 1e6,
            micros(50),
            micros(99),
            (now.device_bytes - self.device_bytes) / bytes,
            (now.cpu_seconds - self.cpu_seconds) / bytes * 1e9,
            proc_figure("status", "RssAnon:") / 1024.0,
            proc_figure("status", "RssFile:") / 1024.0,
        );
    }
}

/// Groups of equal runs.
#[derive(Clone, Copy)]
struct Load {
    flush: FlushMode,
    /// Whether each group waits for the flush of the one before.
    waits: bool,
    runs: usize,
    run_bytes: usize,
    messages_per_run: u32,
    traits: u16,
    groups: u64,
}

impl Load {
    fn new(flush: FlushMode, runs: usize, run_bytes: usize, total_bytes: usize) -> Load {
        let groups = (total_bytes / (runs * run_bytes)) as u64;
        let waits = flush == FlushMode::Sync;
        Load { flush, waits, runs, run_bytes, messages_per_run: 1, traits: 0, groups }
    }

    fn messages(&self) -> u64 {
        self.groups * self.runs as u64 * u64::from(self.messages_per_run)
    }

    fn group(&self, run: &Run, index: u64) -> Vec<Entry> {
        let runs = (0..self.runs as u64).map(|at| {
            let offset = (index * self.runs as u64 + at) * u64::from(run.count);
            Run { offset, number: MessageNumber(offset), ..run.clone() }
        });
        let payload = Payload::Runs { topic: TOPIC, note: Bytes::new(), runs: runs.collect() };
        let id = LogId { term: 1, leader: 1, index: LogIndex(index) };
        vec![Entry { id, time: Timestamp(index), payload }]
    }

    /// Fills a new store as the broker would, and leaves it as a kill would.
    fn write(self, name: &str) -> Result<tempfile::TempDir> {
        const UNFLUSHED_BYTES_MAX: usize = 16 << 20;
        let folder = folder()?;
        let Opened { store, mut writer, mut flusher, .. } = open_in(folder.path(), self.flush)?;
        let body: Bytes =
            std::iter::repeat_with(|| fastrand::u8(..)).take(self.run_bytes).collect();
        let run = Run::new(QUEUE, self.messages_per_run, self.traits, body);
        let group_bytes = self.runs * self.run_bytes;
        let (store, flushed_groups) = (&store, &AtomicU64::new(0));
        let (cuts, waiting_cuts) = mpsc::sync_channel(1);
        let mut flush = move || {
            let flushed = flusher.flush().expect("a flush");
            store.publish(&flushed);
            flushed_groups.fetch_add(flushed.entries().len() as u64, Relaxed);
            if store.checkpoint_due() {
                cuts.send(store.cut().expect("a cut")).expect("a checkpoint thread");
            }
        };
        let (meter, mut times) = (Meter::start(), Vec::new());
        thread::scope(|scope| -> Result {
            scope.spawn(move || {
                waiting_cuts
                    .iter()
                    .for_each(|cut| store.checkpoint(cut, &[]).expect("a checkpoint"))
            });
            let mut after_append: Box<dyn FnMut(u64)> = if self.waits {
                Box::new(move |_| flush())
            } else {
                let ((wake, woken), writing) = (mpsc::sync_channel(1), thread::current());
                scope.spawn(move || {
                    for () in woken {
                        flush();
                        writing.unpark();
                    }
                });
                let ahead = (UNFLUSHED_BYTES_MAX / group_bytes) as u64;
                Box::new(move |index| {
                    let _ = wake.try_send(());
                    while index > flushed_groups.load(Relaxed) + ahead {
                        thread::park();
                    }
                })
            };
            for index in 0..self.groups {
                let (entries, start) = (self.group(&run, index), Instant::now());
                writer.append(entries)?;
                after_append(index);
                times.push(start.elapsed());
            }
            Ok(())
        })?;
        meter.report(name, self.groups * group_bytes as u64, times);
        Ok(folder)
    }
}

fn write() -> Result {
    for (mode, flush) in [("sync", FlushMode::Sync), ("async", FlushMode::Async)] {
        Load { waits: true, ..Load::new(flush, 1, 1100, 6 << 20) }
            .write(&format!("{mode} 1.1 KB"))?;
        for (size, runs, run_bytes, total_mib) in [
            ("35 KB", 32, 1100, 128),
            ("70 KB", 64, 1100, 256),
            ("140 KB", 128, 1100, 256),
            ("1 MiB", 16, 64 << 10, 1200),
            ("8 MiB", 128, 64 << 10, 1200),
        ] {
            Load::new(flush, runs, run_bytes, total_mib << 20).write(&format!("{mode} {size}"))?;
        }
    }
    Ok(())
}

/// Reads up to `end`, about `max_bytes` at a time, and leaves out `skipped` offsets after each read.
fn drain(name: &str, store: &Store, end: u64, skipped: u64, max_bytes: usize) -> Result {
    let (meter, mut times, mut bytes, mut rest) = (Meter::start(), Vec::new(), 0, 0..end);
    while !rest.is_empty() {
        let start = Instant::now();
        let runs = store.read(TOPIC, QUEUE, std::slice::from_ref(&rest), max_bytes)?;
        bytes += runs.iter().map(|stored| stored.run.bytes.len() as u64).sum::<u64>();
        rest.start = runs[runs.len() - 1].run.offsets().end + skipped;
        drop(runs);
        times.push(start.elapsed());
    }
    meter.report(name, bytes, times);
    Ok(())
}

fn timed<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let result = work()?;
    println!("{name:<34} {:>9.2?}", start.elapsed());
    Ok(result)
}

fn read() -> Result {
    let empty = folder()?;
    timed("open an empty folder, append once", || {
        let mut opened = open_in(empty.path(), FlushMode::Sync)?;
        let blank = Entry { id: LogId::default(), time: Timestamp(0), payload: Payload::Blank };
        opened.writer.append(vec![blank])?;
        Ok(opened.flusher.flush()?)
    })?;
    for (name, runs, run_bytes, total_mib) in
        [("64 KiB runs", 64, 64 << 10, 4090), ("1 KiB runs", 1024, 1 << 10, 2040)]
    {
        let load = Load::new(FlushMode::Sync, runs, run_bytes, total_mib << 20);
        let folder = load.write(&format!("{name}: fill {total_mib} MiB"))?;
        let Opened { store, .. } =
            timed("  open after a kill", || open_in(folder.path(), load.flush))?;
        let end = load.messages();
        drain("  first drain", &store, end, 0, 1 << 20)?;
        drain("  one run in 1,000, cold", &store, end, 999, 1)?;
        drain("  second drain of a quarter", &store, end / 4, 0, 1 << 20)?;
        drain("  third drain of a quarter", &store, end / 4, 0, 1 << 20)?;
    }
    Ok(())
}

fn index() -> Result {
    let plain = Load::new(FlushMode::Sync, 16, 64_000, 1_024_000_000);
    let load = Load { messages_per_run: 640, traits: TAGGED, ..plain };
    let folder = load.write("10 million tagged messages")?;
    let Opened { store, .. } = open_in(folder.path(), load.flush)?;
    let (mut found, is_rare) = (0, |tag: &str| tag == "rare");
    timed("  scan for 1 in 1,000", || {
        Ok(store.scan(TOPIC, QUEUE, 0..u64::MAX, Some(&is_rare), &mut |_| {
            found += 1;
            ControlFlow::Continue(())
        })?)
    })?;
    let counted =
        timed("  count them", || Ok(store.count(TOPIC, QUEUE, 0..u64::MAX, &is_rare)?))?;
    assert_eq!([found, counted], [load.messages() / 1000; 2]);
    drop((store, folder));

    let folder = Load { traits: TIMED, ..load }.write("10 million postings")?;
    let Opened { store, .. } = timed("  open after a kill", || open_in(folder.path(), load.flush))?;
    timed("  1,000 queries for the next 10", || {
        let mut from = Posting::default();
        for _ in 0..1000 {
            from = store.postings(TOPIC, from, u64::MAX, 11)?[10];
        }
        Ok(())
    })
}

fn main() -> Result {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (name, run) in [("write", write as fn() -> Result), ("read", read), ("index", index)] {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run()?;
        }
    }
    Ok(())
}
