//! As much of the kernel's FUSE protocol (`linux/fuse.h`, 7.31) as one file of a fixed size needs.

use std::{
    fs::File,
    io::{Read, Write},
    sync::Arc,
    thread,
    time::Duration,
};

use bytes::{Buf, BufMut};
use rustix::io::Errno;

const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const FSYNC: u32 = 20;
const INIT: u32 = 26;
/// The two kinds of forgetting, and an interrupt.
const UNANSWERED: [u32; 3] = [2, 42, 36];

const BIG_WRITES: u32 = 1 << 5;
/// Lets the loop device go on while a request is unanswered.
const ASYNC_DIRECT_IO: u32 = 1 << 15;
/// Keeps the kernel from caching the file.
const OPEN_DIRECT: u32 = 1;
const REGULAR_FILE: u32 = 0o100_600;
const WRITE_BYTES_MAX: u32 = 128 << 10;

#[derive(Debug)]
pub enum Request<'a> {
    Read { position: u64, length: usize },
    Write { position: u64, bytes: &'a [u8] },
    Sync,
}

/// The duty to answer one request, from any thread.
#[derive(Debug)]
pub struct Reply {
    connection: Arc<File>,
    unique: u64,
    /// What a success says unless it has data.
    plain: Vec<u8>,
}

impl Reply {
    pub fn done(self) {
        self.send(0, &self.plain);
    }

    pub fn data(self, bytes: &[u8]) {
        self.send(0, bytes);
    }

    pub fn fail(self, error: Errno) {
        self.send(-error.raw_os_error(), &[]);
    }

    fn send(&self, error: i32, body: &[u8]) {
        let mut frame = Vec::new();
        frame.put_u32_ne(16 + body.len() as u32);
        frame.put_i32_ne(error);
        frame.put_u64_ne(self.unique);
        frame.put_slice(body);
        // It fails once the file is unmounted.
        _ = (&*self.connection).write(&frame);
    }
}

/// Serves `connection`, an open `/dev/fuse`, from its mount until it is unmounted.
pub fn serve(connection: File, size: u64, mut handle: impl FnMut(Request<'_>, Reply)) {
    let (connection, mut buffer) = (Arc::new(connection), vec![0; 2 * WRITE_BYTES_MAX as usize]);
    loop {
        let length = match (&*connection).read(&mut buffer).map_err(|it| Errno::from_io_error(&it))
        {
            Ok(length) => length,
            // It is not mounted yet, or the request was withdrawn.
            Err(Some(Errno::PERM | Errno::NOENT | Errno::INTR)) => {
                thread::sleep(Duration::from_millis(1));
                continue;
            }
            Err(_) => return,
        };
        let (mut header, body) = (&buffer[4..], &buffer[40..length]);
        let (operation, unique) = (header.get_u32_ne(), header.get_u64_ne());
        let mut reply = Reply { connection: connection.clone(), unique, plain: Vec::new() };
        let (position, count) = (|| (&body[8..]).get_u64_ne(), || (&body[16..]).get_u32_ne());
        match operation {
            INIT => reply.data(&terms()),
            GETATTR => reply.data(&attributes(size)),
            OPEN => reply.data(&[0, 0, OPEN_DIRECT, 0].map(u32::to_ne_bytes).concat()),
            READ => handle(Request::Read { position: position(), length: count() as usize }, reply),
            WRITE => {
                reply.plain = [count(), 0].map(u32::to_ne_bytes).concat();
                handle(Request::Write { position: position(), bytes: &body[40..] }, reply);
            }
            FSYNC => handle(Request::Sync, reply),
            _ if UNANSWERED.contains(&operation) => {}
            _ => reply.fail(Errno::NOSYS),
        }
    }
}

/// A `fuse_init_out`.
fn terms() -> Vec<u8> {
    let (version, read_ahead, requests_max) = ([7, 31], 0, 1024);
    let mut terms = [version[0], version[1], read_ahead, BIG_WRITES | ASYNC_DIRECT_IO]
        .map(u32::to_ne_bytes)
        .concat();
    terms.put_u16_ne(requests_max);
    terms.put_u16_ne(requests_max);
    terms.put_u32_ne(WRITE_BYTES_MAX);
    terms.resize(64, 0);
    terms
}

/// A `fuse_attr_out`.
fn attributes(size: u64) -> Vec<u8> {
    let (valid_seconds, inode, links) = (3600, 1, 1);
    let mut attributes = [valid_seconds, 0, inode, size].map(u64::to_ne_bytes).concat();
    attributes.resize(76, 0);
    attributes.put_u32_ne(REGULAR_FILE);
    attributes.put_u32_ne(links);
    attributes.resize(104, 0);
    attributes
}
