//! The C library's threads, waits, clocks and randomness, answered by the [`scheduler`].
//!
//! The linker prefers these definitions to the library's. So std, tokio, parking_lot and openraft
//! are simulated with the broker, which needs no seam for it. Outside a simulation they pass through.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each keeps the contract of its manual page")]

use std::{
    ffi::{c_int, c_long, c_uint, c_void},
    sync::atomic::{AtomicPtr, AtomicU32, Ordering},
    time::Duration,
};

use libc::{clockid_t, pthread_attr_t, pthread_t, timespec};

use crate::scheduler::{self, Newborn, State};

/// Defines `$name` as `$simulated` for simulated threads, and `real::$name` as the library's own.
macro_rules! intercept {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $simulated:block)*) => {
        mod real {
            use super::*;
            $(pub unsafe fn $name($($argument: $type),*) -> $result {
                static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
                if FOUND.load(Ordering::Relaxed).is_null() {
                    let name = concat!(stringify!($name), "\0").as_ptr().cast();
                    FOUND.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name) }, Ordering::Relaxed);
                }
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                let found = FOUND.load(Ordering::Relaxed);
                unsafe { std::mem::transmute::<*mut c_void, Function>(found)($($argument),*) }
            })*
        }
        $(#[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            if scheduler::is_simulated() {
                unsafe { $simulated }
            } else {
                unsafe { real::$name($($argument),*) }
            }
        })*
    };
}

type Start = extern "C" fn(*mut c_void) -> *mut c_void;

intercept! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        match number {
            libc::SYS_futex => futex(a, b as c_int, c as u32, d as *const timespec),
            libc::SYS_getrandom => getrandom(a as *mut u8, b, 0) as c_long,
            _ => real::syscall(number, a, b, c, d, e, f),
        }
    }

    fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
        let now = match clock {
            libc::CLOCK_REALTIME => scheduler::wall_time(),
            _ => scheduler::steady_time(),
        };
        time.write(timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() });
        0
    }

    fn nanosleep(pause: *const timespec, left: *mut timespec) -> c_int {
        clock_nanosleep(libc::CLOCK_MONOTONIC, 0, pause, left)
    }

    fn clock_nanosleep(_clock: clockid_t, flags: c_int, time: *const timespec, _left: *mut timespec) -> c_int {
        scheduler::wait(State::Sleeping, timeout(time, flags == libc::TIMER_ABSTIME));
        0
    }

    fn sched_yield() -> c_int {
        scheduler::wait(State::Ready, None);
        0
    }

    fn getrandom(bytes: *mut u8, length: usize, _flags: c_uint) -> isize {
        (0..length).for_each(|nth| bytes.add(nth).write(scheduler::dice().u8(..)));
        length as isize
    }

    fn pthread_create(handle: *mut pthread_t, attributes: *const pthread_attr_t, start: Start, argument: *mut c_void) -> c_int {
        let newborn = scheduler::conceive();
        let id = newborn.0;
        let birth = Box::into_raw(Box::new((newborn, start, argument)));
        assert_eq!(real::pthread_create(handle, attributes, live, birth.cast()), 0);
        scheduler::name(id, *handle as usize);
        0
    }

    fn pthread_join(handle: pthread_t, _result: *mut *mut c_void) -> c_int {
        scheduler::join(handle as usize);
        0
    }
}

extern "C" fn live(birth: *mut c_void) -> *mut c_void {
    // It is not freed, as this thread may not touch the heap before its turn.
    let (newborn, start, argument) =
        unsafe { birth.cast::<(Newborn, Start, *mut c_void)>().read() };
    newborn.live(|| _ = start(argument))
}

unsafe fn timeout(time: *const timespec, is_absolute: bool) -> Option<Duration> {
    let time = unsafe { time.as_ref() }?;
    let time = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
    Some(if is_absolute { time.saturating_sub(scheduler::steady_time()) } else { time })
}

unsafe fn futex(address: usize, operation: c_int, value: u32, time: *const timespec) -> c_long {
    let operation = operation & !libc::FUTEX_PRIVATE_FLAG;
    let error = match operation {
        libc::FUTEX_WAKE => return scheduler::wake(address, value as usize) as c_long,
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET => {
            let word = unsafe { AtomicU32::from_ptr(address as *mut u32) };
            let timeout = unsafe { timeout(time, operation == libc::FUTEX_WAIT_BITSET) };
            if word.load(Ordering::Relaxed) != value {
                libc::EAGAIN
            } else if scheduler::wait(State::Waiting(address), timeout) {
                return 0;
            } else {
                libc::ETIMEDOUT
            }
        }
        _ => unreachable!("futex operation {operation} is not simulated"),
    };
    unsafe { *libc::__errno_location() = error };
    -1
}

fn real_futex(word: &AtomicU32, operation: c_int, value: usize) {
    let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as usize;
    unsafe { real::syscall(libc::SYS_futex, word.as_ptr() as usize, operation, value, 0, 0, 0) };
}

/// Sleeps, in the kernel, while `word` is 0.
pub fn real_wait(word: &AtomicU32) {
    real_futex(word, libc::FUTEX_WAIT, 0);
}

pub fn real_wake(word: &AtomicU32) {
    real_futex(word, libc::FUTEX_WAKE, 1);
}

/// Gives the programs that this one starts the same addresses each time. Hash tables draw on them.
pub fn fix_addresses() -> std::io::Result<()> {
    let failed = unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as _) } < 0;
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

/// Keeps this process to one core and one heap, which suits threads that take turns, and ends it
/// if it spins.
pub fn confine(cpu_seconds_max: u64) {
    unsafe {
        let mut cores = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        libc::sched_setaffinity(0, size_of_val(&cores), &cores);
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, c_int::MAX);
        let limit = libc::rlimit { rlim_cur: cpu_seconds_max, rlim_max: cpu_seconds_max };
        libc::setrlimit(libc::RLIMIT_CPU, &limit);
    }
}
