//! Watches a broker from outside, and judges whether its costs stay level.

use std::{
    fmt::Write,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use crate::{harness::Broker, wire::*};

/// The last is judged against the first that begins after the warm-up.
const WINDOWS: usize = 6;
/// Until then the broker's caches, and what it remembers for a time, are still filling.
const WARM_UP_SECONDS: u64 = 150;
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
const PROBES_A_SAMPLE: u32 = 10;
const MIB: f64 = (1 << 20) as f64;

/// What is measured, and when.
#[derive(Debug, Default)]
struct Series(Vec<(Duration, f64)>);

#[derive(Debug, Default)]
pub struct Gauges {
    heap_mib: Series,
    descriptors: Series,
    threads: Series,
    mappings: Series,
    disk_mib: Series,
    files: Series,
    cpu_percent: Series,
    send_ms: Series,
    delivery_ms: Series,
}

/// A quantile of a series, which may grow by a factor and then by an allowance.
struct Row<'a> {
    name: &'a str,
    series: &'a Series,
    quantile: f64,
    factor: f64,
    allowance: f64,
}

impl Series {
    fn quantile(&self, window: usize, length: Duration, quantile: f64) -> f64 {
        let span = length / WINDOWS as u32;
        let times = span * window as u32..span * (window + 1) as u32;
        let within = self.0.iter().filter(|(time, _)| times.contains(time));
        let mut values: Vec<_> = within.map(|&(_, value)| value).collect();
        values.sort_by(f64::total_cmp);
        values.get((values.len() as f64 * quantile) as usize).copied().unwrap_or(f64::NAN)
    }
}

impl Gauges {
    /// Measures until `ending`. It wants a thread to itself, or it would time the other clients.
    #[tokio::main(flavor = "current_thread")]
    pub async fn watch(broker: Arc<Broker>, ending: CancellationToken) -> Self {
        let (api, mut gauges, started) = (broker.api(), Self::default(), Instant::now());
        let mut member = api.join(joining("probe", "probe")).await.unwrap();
        let mut last_cpu = (Instant::now(), cpu_time(&broker));
        while !ending.is_cancelled() {
            for _ in 0..PROBES_A_SAMPLE {
                tokio::time::sleep(PROBE_INTERVAL).await;
                let sent = Instant::now();
                let since = || (started.elapsed(), sent.elapsed().as_secs_f64() * 1000.0);
                api.send("probe", [text("probe")]).await;
                gauges.send_ms.0.push(since());
                let probe = member.take(1).await;
                gauges.delivery_ms.0.push(since());
                member.answer(&probe, Outcome::Ack).await.unwrap();
            }
            let (then, before) = last_cpu;
            last_cpu = (Instant::now(), cpu_time(&broker));
            let busy = last_cpu.1.saturating_sub(before).div_duration_f64(then.elapsed());
            gauges.cpu_percent.0.push((started.elapsed(), busy * 100.0));
            gauges.sample(&broker, started.elapsed());
        }
        gauges
    }

    fn sample(&mut self, broker: &Broker, time: Duration) {
        let own = |name| format!("/proc/{}/{name}", broker.pid());
        let entries = |name| fs::read_dir(own(name)).unwrap().count() as f64;
        // The cleaner may delete a file between the listing and the look.
        let files = fs::read_dir(broker.data_dir()).unwrap();
        let sizes: Vec<_> = files.filter_map(|it| Some(it.ok()?.metadata().ok()?.len())).collect();
        let mappings = fs::read_to_string(own("maps")).unwrap().lines().count();
        for (series, value) in [
            (&mut self.heap_mib, broker.anonymous_memory_bytes() as f64 / MIB),
            (&mut self.descriptors, entries("fd")),
            (&mut self.threads, entries("task")),
            (&mut self.mappings, mappings as f64),
            (&mut self.disk_mib, sizes.iter().sum::<u64>() as f64 / MIB),
            (&mut self.files, sizes.len() as f64),
        ] {
            series.0.push((time, value));
        }
    }

    /// A table of every window, and the names of the rows that did not stay level.
    pub fn judge(&self, length: Duration) -> (String, Vec<&str>) {
        let row = |name, series, quantile, factor, allowance| Row {
            name,
            series,
            quantile,
            factor,
            allowance,
        };
        let rows = [
            row("Heap, MiB", &self.heap_mib, 0.5, 1.05, 2.0),
            row("Open files and sockets", &self.descriptors, 0.5, 1.0, 3.0),
            row("Threads", &self.threads, 0.5, 1.0, 3.0),
            row("Mappings", &self.mappings, 0.5, 1.1, 10.0),
            row("Data folder, MiB", &self.disk_mib, 0.5, 1.1, 16.0),
            row("Files in it", &self.files, 0.5, 1.1, 6.0),
            row("CPU, % of a core", &self.cpu_percent, 0.5, 1.5, 0.5),
            row("Send p50, ms", &self.send_ms, 0.5, 1.5, 1.0),
            row("Send p99, ms", &self.send_ms, 0.99, 2.0, 25.0),
            row("Send to delivery p50, ms", &self.delivery_ms, 0.5, 1.5, 1.0),
            row("Send to delivery p99, ms", &self.delivery_ms, 0.99, 2.0, 25.0),
        ];
        let mut table = String::from("| Until second |");
        for window in 1..=WINDOWS {
            write!(table, " {} |", length.as_secs() * window as u64 / WINDOWS as u64).unwrap();
        }
        writeln!(table, " Limit |\n|---|{}", "--:|".repeat(WINDOWS + 1)).unwrap();
        let warm = (WARM_UP_SECONDS * WINDOWS as u64).div_ceil(length.as_secs().max(1)) as usize;
        let mut risen = Vec::new();
        for Row { name, series, quantile, factor, allowance } in rows {
            let values: [_; WINDOWS] =
                std::array::from_fn(|window| series.quantile(window, length, quantile));
            let limit = values[warm.min(WINDOWS - 2)] * factor + allowance;
            let cells = values.map(|value| format!("{value:.1}")).join(" | ");
            writeln!(table, "| {name} | {cells} | {limit:.1} |").unwrap();
            // A window without a sample is no number, and is not level either.
            let is_level = values[WINDOWS - 1] <= limit;
            risen.extend((!is_level).then_some(name));
        }
        (table, risen)
    }
}

/// Of the threads that live now. It is far finer than the process's own count of ticks.
fn cpu_time(broker: &Broker) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", broker.pid())).unwrap();
    let nanoseconds = threads.filter_map(|thread| {
        let counts = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        counts.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.sum())
}

#[test]
fn a_cost_that_keeps_rising_is_named_and_one_that_only_warms_up_is_not() {
    let series = |value: fn(f64) -> f64| {
        Series((0..600).map(|second| (Duration::from_secs(second), value(second as f64))).collect())
    };
    let level = || series(|second| second.min(90.0));
    let gauges = Gauges {
        heap_mib: series(|second| 40.0 + second / 40.0),
        descriptors: level(),
        threads: level(),
        mappings: level(),
        disk_mib: level(),
        files: Series::default(),
        cpu_percent: level(),
        send_ms: level(),
        delivery_ms: level(),
    };
    assert_eq!(gauges.judge(Duration::from_secs(600)).1, ["Heap, MiB", "Files in it"]);
}
