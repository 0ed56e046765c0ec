//! The process's own metrics, under Prometheus's usual names. Without `/proc` there are none.

use std::fs;

use super::exposition::Page;

/// The unit of times in `/proc`, whatever the kernel's own tick.
const TICKS_A_SECOND: f64 = 100.0;

pub fn write(page: &mut Page) {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let (stat, status, limits) = (read("stat"), read("status"), read("limits"));
    let after = |text: &str, label: &str| -> Option<f64> {
        text.lines()
            .find_map(|line| line.strip_prefix(label))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    let bytes = |label| after(&status, label).map(|kibibytes| kibibytes * 1024.0);
    // The user and the system time are the 12th and 13th fields after the program's name.
    let cpu_seconds = stat.rsplit_once(") ").and_then(|(_, fields)| {
        let ticks = fields.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<f64>().ok());
        Some(ticks.sum::<Option<f64>>()? / TICKS_A_SECOND)
    });
    let files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64);
    for (name, help, value) in [
        ("process_cpu_seconds_total", "User and system CPU time.", cpu_seconds),
        ("process_resident_memory_bytes", "Resident memory, with the mapped log.", bytes("VmRSS:")),
        ("apogee_heap_bytes", "Resident memory that no file backs.", bytes("RssAnon:")),
        ("process_threads", "Threads.", after(&status, "Threads:")),
        ("process_open_fds", "Open files and sockets.", files),
        (
            "process_max_fds",
            "The limit on open files and sockets.",
            after(&limits, "Max open files"),
        ),
    ] {
        value.inspect(|value| page.one(name, help, value));
    }
}
