//! The least that one confirmed send can take on this machine: a sync and a round trip.
//!
//! The sync is the cheapest of the ways to make a message durable. Each appends to a file whose
//! blocks are already written, so no metadata changes. The round trip is a body and a one-byte
//! answer between two processes, over blocking TCP sockets on loopback. `floor` is the sum of the
//! two medians. `floor-server` is a real process that does both, and so pays for waking up as well.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::{
    Load,
    figures::{Figures, Work},
};
use crate::cli::output;

const BLOCK_BYTES: usize = 4096;
const FILE_BYTES: usize = 4 << 20;
/// Linux's `O_DSYNC`. rustix gives that name to `O_SYNC`, which also waits for the file's times.
const DSYNC: OFlags = OFlags::from_bits_retain(0o10_000);
/// How a write is made durable: by `fdatasync`, unless the flags have `DSYNC`.
#[cfg(target_os = "linux")]
const WAYS: &[OFlags] = &[OFlags::empty(), OFlags::DIRECT, OFlags::DIRECT.union(DSYNC)];
#[cfg(not(target_os = "linux"))]
const WAYS: &[OFlags] = &[OFlags::empty()];
/// In a request's first byte, in place of an index into [`WAYS`].
const NO_SYNC: u8 = u8::MAX;

pub fn measure(folder: &Path, load: Load) -> Result<[Figures; 4]> {
    let mut syncs = Vec::new();
    for (way, &flags) in WAYS.iter().enumerate() {
        match Log::create(folder, flags, load.size_bytes) {
            Ok(mut log) => syncs.push((way as u8, time("floor-sync", load, || log.append())?)),
            // The file system has no direct writes.
            Err(error) if way > 0 && error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) => Err(error).with_context(|| {
                format!("cannot write in {folder:?}; give --folder, on the broker's disk")
            })?,
        }
    }
    let median_us = |(_, figures): &(u8, Figures)| figures.median_us.unwrap_or_default();
    let cheapest = syncs.into_iter().min_by(|a, b| median_us(a).total_cmp(&median_us(b)));
    let (way, sync) = cheapest.expect("the first way works or fails the run");
    let trip = round_trips("floor-trip", folder, load, NO_SYNC)?;
    let server = round_trips("floor-server", folder, load, way)?;
    let floor = Figures::sum("floor", &sync, &trip);
    Ok([sync, trip, floor, server])
}

/// The far end. It prints its port, and answers one connection until that closes.
pub fn answer(folder: &Path, load: Load) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    output::line(listener.local_addr()?.port())?;
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    let (mut request, mut log) = (vec![0; load.size_bytes], None);
    while socket.read_exact(&mut request).is_ok() {
        if let Some(&flags) = WAYS.get(usize::from(request[0])) {
            match &mut log {
                None => log.insert(Log::create(folder, flags, load.size_bytes)?),
                Some(log) => log,
            }
            .append()?;
        }
        socket.write_all(&[0])?;
    }
    Ok(())
}

fn round_trips(name: &str, folder: &Path, load: Load, way: u8) -> Result<Figures> {
    let mut far_end = Command::new(std::env::current_exe()?)
        .args(["bench", "floor", "--answer", &format!("--size={}", load.size_bytes), "--folder"])
        .arg(folder)
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start the far end of the round trip")?;
    let mut port = String::new();
    BufReader::new(far_end.stdout.take().expect("it is piped")).read_line(&mut port)?;
    let port = port.trim().parse().context("the far end of the round trip did not listen")?;
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_nodelay(true)?;
    let request = vec![way; load.size_bytes];
    let figures = time(name, load, move || {
        socket.write_all(&request)?;
        socket.read_exact(&mut [0])
    });
    ensure!(far_end.wait()?.success(), "the far end of the round trip failed");
    figures
}

/// A tenth as many steps come first, off the clock.
fn time(name: &str, load: Load, mut step: impl FnMut() -> io::Result<()>) -> Result<Figures> {
    (0..load.count.div_ceil(10)).try_for_each(|_| step())?;
    let (mut work, began) = (Work::of(load.count), Instant::now());
    for _ in 0..load.count {
        let began = Instant::now();
        step()?;
        work.latencies.record(began.elapsed());
    }
    Ok(Figures::new(name, work, began.elapsed()))
}

/// A file without a name, which is appended to in whole blocks and starts over when it is full.
struct Log {
    file: File,
    flags: OFlags,
    /// A block longer than a write, so that it holds one that is aligned.
    noise: Vec<u8>,
    position: usize,
}

impl Log {
    fn create(folder: &Path, flags: OFlags, size_bytes: usize) -> io::Result<Self> {
        let path = folder.join(format!("bench-{:016x}", fastrand::u64(..)));
        File::create_new(&path)?;
        let file = OpenOptions::new().write(true).custom_flags(flags.bits() as i32).open(&path);
        fs::remove_file(&path)?;
        let mut noise = vec![0; size_bytes.next_multiple_of(BLOCK_BYTES) + BLOCK_BYTES];
        fastrand::Rng::new().fill(&mut noise);
        let mut log = Self { file: file?, flags, noise, position: 0 };
        // In writes of the size to come: larger ones would leave large folios, which sync whole.
        log.write()?;
        while log.position > 0 {
            log.write()?;
        }
        log.file.sync_all()?;
        Ok(log)
    }

    fn append(&mut self) -> io::Result<()> {
        self.write()?;
        if self.flags.contains(DSYNC) { Ok(()) } else { self.file.sync_data() }
    }

    fn write(&mut self) -> io::Result<()> {
        let aligned = &self.noise[self.noise.as_ptr().align_offset(BLOCK_BYTES)..];
        let blocks = &aligned[..self.noise.len() - BLOCK_BYTES];
        self.file.write_all_at(blocks, self.position as u64)?;
        self.position += blocks.len();
        if self.position >= FILE_BYTES {
            self.position = 0;
        }
        Ok(())
    }
}
