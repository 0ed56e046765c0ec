//! How much memory this process may take, and how much it has taken.

use std::{fs, path::Path};

/// Where the system does not say.
const ASSUMED_BYTES: usize = 4 << 30;

/// The least of the machine's memory and the limits of the control groups that hold the process.
pub fn memory_bytes() -> usize {
    least_limit(Path::new("/")).unwrap_or(ASSUMED_BYTES)
}

/// Resident memory that no file backs, or 0 where the system does not say.
pub(super) fn heap_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    figure_bytes(&status, "RssAnon:").unwrap_or(0)
}

fn figure_bytes(text: &str, label: &str) -> Option<usize> {
    let figure = text.lines().find_map(|line| line.strip_prefix(label))?;
    figure.trim_end_matches("kB").trim().parse::<usize>().ok()?.checked_mul(1024)
}

pub(super) fn least_limit(root: &Path) -> Option<usize> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut limits = Vec::from_iter(figure_bytes(&read("proc/meminfo".as_ref()), "MemTotal:"));
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        // A container may see its own group as the root, under the name that it has outside.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            limits.extend(read(&Path::new(mount).join(group).join(file)).trim().parse::<usize>());
        }
    }
    limits.into_iter().min()
}
