//! A page of a mapped file that is gone when it is touched.
//!
//! The store loads each page before it uses one, and so hears of a bad disk as an error. But a file
//! can be shortened, or its page be evicted and then fail, just after that, and the kernel then has
//! only SIGBUS. Nothing can stand in for the bytes, so the process ends, naming the file. The log
//! holds all that was confirmed.

use std::{ffi::c_void, fs};

/// Call it before any file is mapped.
pub fn explain() {
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the form that the flags name.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = (handle as *const ()).addr();
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}

/// It may allocate, since the thread was reading or writing a file's bytes, which no allocator does.
/// If it returns, the fault is repeated and takes its usual course.
extern "C" fn handle(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the details of the fault.
    let address = unsafe { (*info).si_addr() }.addr();
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    if let Some(file) = maps.lines().find_map(|line| shared_file_at(line, address)) {
        super::note(format_args!(
            "error: {file} was shortened while it was in use, or its disk failed; check the disk, \
             list any damage with `apogee store verify`, and start again"
        ));
        // SAFETY: it ends the process, and runs none of its code.
        unsafe { libc::_exit(1) }
    }
}

/// `line` is as in `7f01-7f09 r--s 00000000 fd:01 4242   /data/0000000001-0.log`.
fn shared_file_at(line: &str, address: usize) -> Option<&str> {
    let fields: Vec<_> = line.splitn(6, ' ').collect();
    let [range, access, _, _, _, file] = fields[..] else { return None };
    let (start, end) = range.split_once('-')?;
    let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
    ((start?..end?).contains(&address) && access.ends_with('s')).then_some(file.trim_start())
}
