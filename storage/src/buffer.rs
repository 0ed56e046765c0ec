//! Page-aligned buffers, as direct reads and writes need them.
//!
//! Fresh memory costs a fault for each page, which is more than the copy that fills it. So a
//! dropped buffer returns to its pool, which keeps a bounded amount. Large buffers are whole huge
//! pages, which reach the device as a few long pieces and not as hundreds of short ones.

use std::alloc::{Layout, handle_alloc_error};
use std::collections::VecDeque;
use std::sync::Arc;

use memmap2::MmapMut;
use parking_lot::Mutex;

const SMALLEST_BYTES: usize = 128 << 10;
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
const SPARE_BYTES_MAX: usize = 16 << 20;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    spares: Mutex<VecDeque<MmapMut>>,
}

impl Pool {
    /// A buffer of at least `bytes`, which holds whatever its last user left.
    pub fn take(self: &Arc<Pool>, bytes: usize) -> Buffer {
        let wanted = bytes.max(SMALLEST_BYTES);
        let least_step = if wanted > HUGE_PAGE_BYTES / 2 { HUGE_PAGE_BYTES } else { 0 };
        let wanted = wanted.next_multiple_of(least_step.max(wanted.next_power_of_two() / 8));
        let mut spares = self.spares.lock();
        let fitting = spares.iter().rposition(|spare| (wanted..wanted * 2).contains(&spare.len()));
        let spare = fitting.and_then(|at| spares.remove(at));
        drop(spares);
        Buffer { memory: Some(spare.unwrap_or_else(|| zeroed(wanted))), pool: self.clone() }
    }
}

/// Aligned zeros, which take no memory until they are written to.
pub(crate) fn zeroed(bytes: usize) -> MmapMut {
    let memory = MmapMut::map_anon(bytes).unwrap_or_else(|_| {
        handle_alloc_error(Layout::array::<u8>(bytes).expect("a buffer fits the address space"))
    });
    #[cfg(target_os = "linux")]
    if bytes >= HUGE_PAGE_BYTES {
        // A kernel without huge pages refuses, and is only slower.
        let _ = memory.advise(memmap2::Advice::HugePage);
    }
    memory
}

#[derive(Debug)]
pub(crate) struct Buffer {
    memory: Option<MmapMut>,
    pool: Arc<Pool>,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_deref().unwrap_or_default()
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self.memory.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut spares = self.pool.spares.lock();
        spares.extend(self.memory.take().filter(|memory| memory.len() <= SPARE_BYTES_MAX));
        while spares.iter().map(|spare| spare.len()).sum::<usize>() > SPARE_BYTES_MAX {
            spares.pop_front();
        }
    }
}
