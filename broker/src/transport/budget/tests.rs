use std::{fs, pin::pin, task::Context};

use futures_util::{FutureExt, task::noop_waker_ref};

use super::*;

const MIB: usize = 1 << 20;

/// With 16 MiB for requests, 8 MiB for what is unread, and 32 MiB for answers.
fn accounts<const N: usize>() -> [Arc<Account>; N] {
    let budget = Budget::new(256 * MIB);
    [(); N].map(|()| budget.open(Protocol::Grpc).unwrap())
}

fn is_cut_off(account: &Account) -> bool {
    account.cut_off().now_or_never().is_some()
}

#[tokio::test(start_paused = true)]
async fn only_a_stalled_reader_is_cut_off_and_only_once_others_wait() {
    let [stalled, slow, waiting] = accounts();
    stalled.note_unsent(20 * MIB);
    slow.note_unsent(20 * MIB);
    tokio::time::sleep(Duration::from_secs(600)).await;
    assert!(!is_cut_off(&stalled));
    assert!(waiting.has_room(false) && !waiting.has_room(true) && !slow.has_room(false));

    let reads_slowly = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            slow.note_sent(MIB / 8);
        }
    };
    tokio::select! {
        _ = stalled.cut_off() => {}
        () = waiting.room(true) => panic!("there is no room"),
        () = reads_slowly => {}
    }
    assert!(!is_cut_off(&slow) && !is_cut_off(&waiting));
    drop(stalled);
    waiting.room(true).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_holds_the_loaded_messages_must_take_them_briskly_while_others_wait() {
    let budget = Budget::new(256 * MIB);
    let [slow, brisk] = [(); 2].map(|()| budget.open(Protocol::Grpc).unwrap());
    assert!(slow.may_read_ahead());
    let _all = budget.loads().take(usize::MAX).await;
    assert!(!slow.may_read_ahead());
    [&slow, &brisk].iter().for_each(|account| account.note_unsent(4 * MIB));
    let read = async {
        for _ in 0..10 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            for (account, bytes) in [(&slow, MIB / 4), (&brisk, 3 * MIB)] {
                account.note_unsent(bytes);
                account.note_sent(bytes);
            }
        }
    };
    tokio::select! {
        _ = budget.loads().take(1) => panic!("there is no room"),
        () = read => assert!(is_cut_off(&slow) && !is_cut_off(&brisk)),
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_stops_arriving_gives_way_and_one_that_awaits_the_disk_does_not() {
    let [stalled, whole, waiting] = accounts();
    let (held, mut kept) = (stalled.try_reserve(8 * MIB), whole.try_reserve(8 * MIB).unwrap());
    kept.note_arrived(8 * MIB, true);
    assert!(waiting.try_reserve(1).is_none());
    let mut reserving = pin!(waiting.clone().reserve(8 * MIB));
    tokio::select! {
        _ = stalled.cut_off() => drop(held),
        _ = &mut reserving => panic!("there is no room"),
    }
    assert!(!is_cut_off(&whole) && !is_cut_off(&waiting));
    drop((reserving.await, kept));
    assert!(waiting.try_reserve(128 * MIB).is_some(), "the largest request fits by itself");
}

#[tokio::test]
async fn a_socket_rests_only_while_memory_is_short_and_a_call_has_bytes_to_take() {
    let [first, second] = accounts();
    let reads =
        |it: &Account| it.poll_readable(&mut Context::from_waker(noop_waker_ref())).is_ready();
    for account in [&first, &second] {
        account.note_busy();
        account.note_read(5 * MIB);
        assert!(reads(account));
    }
    assert!(!reads(&first) && !reads(&second));
    first.note_ready();
    assert!(reads(&first) && reads(&second));
}

#[test]
fn a_connection_past_the_limit_is_let_in_once_another_has_ended() {
    let budget = Budget::new(3 * MIB);
    let mut open: Vec<_> = std::iter::from_fn(|| budget.open(Protocol::Grpc)).collect();
    assert_eq!(open.len(), 64);
    open.pop();
    assert!(budget.open(Protocol::Remoting).is_some());
}

#[test]
fn the_memory_is_the_least_limit_above_the_process() {
    let least = |files: &[(&str, &str)]| {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal:    8 kB\n")].iter().chain(files) {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        machine::least_limit(root.path()).unwrap()
    };
    assert_eq!(least(&[]), 8192);
    let nested = [
        ("proc/self/cgroup", "0::/a/b\n"),
        ("sys/fs/cgroup/a/b/memory.max", "max\n"),
        ("sys/fs/cgroup/a/memory.max", "500\n"),
    ];
    assert_eq!(least(&nested), 500);
    let contained = [
        ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/1\n"),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
    ];
    assert_eq!(least(&contained), 700);
}
