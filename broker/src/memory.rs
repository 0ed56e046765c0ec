//! The allocator, and which memory comes in huge pages.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The allocator has turned huge pages off for the whole process, to keep an idle one small. The
/// log asks for them by name, as a disk moves two to three times as much through them.
pub fn allow_huge_pages_on_request() {
    #[cfg(target_os = "linux")]
    {
        const EXCEPT_ADVISED: libc::c_ulong = 1 << 1;
        // SAFETY: this option takes only numbers, and changes no memory's contents.
        let disable = |on: libc::c_ulong, flags: libc::c_ulong| unsafe {
            libc::prctl(libc::PR_SET_THP_DISABLE, on, flags, 0 as libc::c_ulong, 0 as libc::c_ulong)
        };
        // Before Linux 6.18 there is no exception, so the system's own setting decides.
        if disable(1, EXCEPT_ADVISED) != 0 {
            disable(0, 0);
        }
    }
}
