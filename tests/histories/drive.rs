//! A drive that can lose its power, with a real ext4 on it.
//!
//! The drive is a file that this process serves through FUSE, under a loop device. So it sees each
//! write and each cache flush that the kernel sends, and nothing that is still in the page cache.
//! Like a real one it holds writes in a cache until a flush, and a cut keeps any subset of those.
//!
//! All is mounted in a namespace of its own, and goes with the process that holds it. Only child
//! processes use the file system, so this one can die at any time without waiting for itself.

use std::{
    collections::BTreeMap,
    fs::File,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    thread,
};

use bytes::Bytes;
use fastrand::Rng;
use memchr::memmem;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::fuse::{self, Reply, Request};
use crate::{
    harness::{Broker, Process, wait_for},
    replication::rig::{move_folder, seen_by},
};

const BLOCK_BYTES: usize = 4096;
const DATA: &str = "/mnt/volume/data";
const NEEDS: &str = "this test needs root, /dev/fuse, loop devices and mkfs.ext4; without them, \
                     leave it out with `--skip power_cuts --skip bad_drives`";

/// Its standard output is the open `/dev/fuse`. A loop device that is detached while it is mounted
/// stays until the unmount. `noauto_da_alloc` keeps ext4 from hiding a rename that lacks its sync.
const MOUNT: &str = r#"
    trap 'echo ended >&2' EXIT
    set -e
    mount -t tmpfs drive /mnt
    touch /mnt/drive
    mkdir /mnt/volume
    mount -i -t fuse -o fd=1,rootmode=100000,user_id=0,group_id=0 drive /mnt/drive
    exec >&2
    device=$(losetup --find --show --direct-io=on --sector-size 4096 /mnt/drive)
    { [ "$0" = used ] || mkfs.ext4 -q -m 0 -N 4096 -E nodiscard,lazy_itable_init=0 "$device"; } &&
        mount -t ext4 -o errors=remount-ro,noauto_da_alloc "$device" /mnt/volume || failed=1
    losetup --detach "$device"
    [ -z "$failed" ]
    [ "$0" = used ] || { mkdir /mnt/volume/data && sync -f /mnt/volume; }
    echo mounted
    read -r _
"#;

/// What goes wrong with the requests whose bytes hold some text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    WritesFail,
    /// The write is taken, and the flushes after it fail.
    FlushesFail,
    ReadsFail,
    ReadsHang,
}

#[derive(Clone, Debug, Default)]
pub struct Drive(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// By number. A block that was never written is zeros.
    medium: BTreeMap<u64, Bytes>,
    /// What was written to each block since the last flush, oldest first.
    cache: BTreeMap<u64, Vec<Bytes>>,
    /// How many more writes and flushes there is power for.
    power: Option<u64>,
    /// Those that came after the cut. They hang, so that the broker has no warning and goes on
    /// answering what it thinks it may. Once it is killed they fail, so that it can end.
    unpowered: Vec<Reply>,
    is_abandoned: bool,
    trouble: Option<(Trouble, &'static str)>,
    troubled: u64,
    hung: Vec<(Reply, Vec<u8>)>,
}

impl State {
    fn handle(&mut self, request: Request<'_>, reply: Reply) {
        let first_block = |position: u64, length: usize| {
            assert_eq!((position as usize | length) % BLOCK_BYTES, 0, "{length} at {position}");
            position / BLOCK_BYTES as u64
        };
        match request {
            Request::Read { position, length } => {
                let mut bytes = vec![0; length];
                for (number, block) in
                    (first_block(position, length)..).zip(bytes.chunks_mut(BLOCK_BYTES))
                {
                    let cached = self.cache.get(&number).and_then(|writes| writes.last());
                    cached.or(self.medium.get(&number)).inspect(|own| block.copy_from_slice(own));
                }
                match () {
                    () if self.meets(Trouble::ReadsFail, &bytes) => reply.fail(Errno::IO),
                    () if self.meets(Trouble::ReadsHang, &bytes) => self.hung.push((reply, bytes)),
                    () => reply.data(&bytes),
                }
            }
            _ if self.is_abandoned => reply.fail(Errno::IO),
            _ if !self.draw_power() => self.unpowered.push(reply),
            Request::Write { bytes, .. } if self.meets(Trouble::WritesFail, bytes) => {
                reply.fail(Errno::IO)
            }
            Request::Write { position, bytes } => {
                self.meets(Trouble::FlushesFail, bytes);
                for (number, block) in
                    (first_block(position, bytes.len())..).zip(bytes.chunks(BLOCK_BYTES))
                {
                    self.cache.entry(number).or_default().push(Bytes::copy_from_slice(block));
                }
                reply.done();
            }
            Request::Sync => match self.trouble {
                Some((Trouble::FlushesFail, _)) if self.troubled > 0 => reply.fail(Errno::IO),
                _ => {
                    for (number, mut writes) in std::mem::take(&mut self.cache) {
                        self.medium.insert(number, writes.pop().unwrap());
                    }
                    reply.done();
                }
            },
        }
    }

    fn draw_power(&mut self) -> bool {
        let had_some = self.power != Some(0);
        self.power = self.power.map(|left| left.saturating_sub(1));
        had_some
    }

    fn meets(&mut self, wanted: Trouble, bytes: &[u8]) -> bool {
        let is_met = self.trouble.is_some_and(|(trouble, text)| {
            trouble == wanted && memmem::find(bytes, text.as_bytes()).is_some()
        });
        self.troubled += u64::from(is_met);
        is_met
    }
}

impl Drive {
    /// After this many more writes and flushes, none has an effect.
    pub fn cut_after(&self, requests: u64) {
        self.0.lock().power = Some(requests);
    }

    pub fn is_dark(&self) -> bool {
        self.0.lock().power == Some(0)
    }

    /// Cuts the power, and ends the waiting of all who use the drive.
    pub fn abandon(&self) {
        self.heal();
        let mut state = self.0.lock();
        state.is_abandoned = true;
        state.unpowered.drain(..).for_each(|reply| reply.fail(Errno::IO));
    }

    pub fn cause(&self, trouble: Trouble, text: &'static str) {
        let mut state = self.0.lock();
        (state.trouble, state.troubled) = (Some((trouble, text)), 0);
    }

    /// Whether a request has met the trouble.
    pub fn is_troubled(&self) -> bool {
        self.0.lock().troubled > 0
    }

    pub fn heal(&self) {
        let mut state = self.0.lock();
        state.trouble = None;
        state.hung.drain(..).for_each(|(reply, bytes)| reply.data(&bytes));
    }

    /// The drive as it is when the power is back, and how many blocks it has lost. `keep` picks one
    /// of each cached block's writes, or none.
    fn after_cut(&self, mut keep: impl FnMut(usize) -> Option<usize>) -> (Self, usize) {
        self.abandon();
        let state = self.0.lock();
        let (mut medium, mut lost) = (state.medium.clone(), 0);
        for (&number, writes) in &state.cache {
            let kept = keep(writes.len());
            medium.extend(kept.map(|nth| (number, writes[nth].clone())));
            lost += usize::from(kept != Some(writes.len() - 1));
        }
        (Self(Arc::new(Mutex::new(State { medium, ..State::default() }))), lost)
    }
}

/// A mounted drive.
#[derive(Debug)]
pub struct Volume {
    drive: Drive,
    size: u64,
    holder: Process,
}

impl Volume {
    /// Returns it with a broker that is not running, and has an empty folder on it.
    pub fn with_broker(size: u64) -> (Self, Broker) {
        let (volume, mut broker) = (Self::mount(Drive::default(), size, "new"), Broker::start());
        broker.kill();
        move_folder(&broker, &volume.holder, DATA);
        (volume, broker)
    }

    fn mount(drive: Drive, size: u64, condition: &str) -> Self {
        assert!(rustix::process::geteuid().is_root(), "{NEEDS}");
        let connection = File::options().read(true).write(true).open("/dev/fuse").expect(NEEDS);
        let (theirs, own) = (connection.try_clone().unwrap(), drive.clone());
        thread::spawn(move || {
            fuse::serve(connection, size, |it, reply| own.0.lock().handle(it, reply))
        });
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", MOUNT, condition]);
        let holder = Process::spawn_with(&mut command, Stdio::piped(), theirs.into());
        wait_for("the drive is mounted", || {
            let said = holder.stderr();
            assert!(!said.contains("ended\n") && !said.contains("unshare:"), "{said}{NEEDS}");
            said.ends_with("mounted\n")
        });
        Self { drive, size, holder }
    }

    pub fn drive(&self) -> &Drive {
        &self.drive
    }

    pub fn data_dir(&self) -> PathBuf {
        seen_by(&self.holder, DATA)
    }

    /// Cuts the power, and gives `broker` what is left of its folder: of the drive's cache none,
    /// some or all. Returns how many of its blocks are lost.
    pub fn remount(&mut self, broker: &Broker, random: &mut Rng) -> usize {
        let share = random.choice([0.0, 0.5, 0.5, 1.0]).unwrap();
        self.remount_keeping(broker, |writes| {
            (random.f64() < share).then(|| random.usize(..writes))
        })
    }

    pub fn remount_keeping(
        &mut self,
        broker: &Broker,
        keep: impl FnMut(usize) -> Option<usize>,
    ) -> usize {
        let (drive, lost) = self.drive.after_cut(keep);
        *self = Self::mount(drive, self.size, "used");
        move_folder(broker, &self.holder, DATA);
        lost
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.drive.abandon();
    }
}
