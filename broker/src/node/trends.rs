//! The recent past of rates, lag, latency and disk use, for charts.
//!
//! It is kept in memory at three resolutions, so its size is bounded whatever the number of topics
//! and groups: a sample has the whole broker, and the topics and groups with the most going on.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use apogee_proto::v1;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Node, lag::Effort, meters::Spread};
use crate::engine::{Error, Result};

const PERIODS: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(20), Duration::from_mins(4)];
/// At each resolution: 12 minutes, 2 hours and a day.
const SAMPLES_MAX: usize = 360;
const SUBJECTS_MAX: usize = 128;
/// A reading is followed by a rest this many times as long, up to the second period.
const REST_FACTOR: u32 = 100;

/// The hash of a topic's or a group's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Subject(u64);

#[derive(Debug, Default)]
pub(super) struct Trends(Mutex<[Ring; PERIODS.len()]>);

#[derive(Debug, Default)]
struct Ring {
    samples: VecDeque<Sample>,
    /// The two readings that the newest sample lies between.
    readings: (Option<Arc<Reading>>, Option<Arc<Reading>>),
}

/// Every counter at one moment.
#[derive(Debug)]
struct Reading {
    at: Instant,
    census: Arc<Census>,
    sent_bytes: u64,
    sends: Spread,
    syncs: Spread,
}

#[derive(Debug, Default)]
struct Census {
    /// Without those that have counted nothing.
    counts: HashMap<Subject, Counts>,
    /// Each group with each topic that it reads.
    links: Vec<(Subject, Subject)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Counts {
    is_topic: bool,
    sent: u64,
    acked: u64,
    failed: u64,
    lag: u64,
}

#[derive(Debug)]
struct Sample {
    whole: v1::Sample,
    subjects: Box<[(Subject, v1::Flow)]>,
    /// Nothing was going on in any subject that is left out.
    complete: bool,
}

impl Subject {
    pub fn topic(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), 0))
    }

    pub fn group(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), 1))
    }
}

impl Node {
    /// Takes samples until the node stops. A follower shows no charts, and takes none.
    pub async fn record_trends(self: Arc<Self>) {
        if self.follows() {
            return;
        }
        let (mut census, mut counted_at) = (Arc::default(), None);
        loop {
            let began = Instant::now();
            let applied = Some(self.log.marks.borrow().applied);
            if applied != counted_at
                && let Ok(groups) = self.show_groups(Effort::glance()).await
            {
                census = Arc::new(Census::of(&self.show_topics().await, &groups));
                let lags = groups.iter().flat_map(|group| &group.subscriptions);
                counted_at = applied.filter(|_| lags.clone().all(|each| !each.lag_at_least));
            }
            let meters = self.meters();
            let reading = Reading {
                at: Instant::now(),
                census: census.clone(),
                sent_bytes: meters.sent_bytes.get(),
                sends: meters.sends.read(),
                syncs: meters.syncs.read(),
            };
            let v1::Disk { stored_bytes, free_bytes, .. } = self.disk();
            let levels = v1::Sample {
                time_ms: self.log.now().time.0,
                stored_bytes,
                free_bytes,
                ..Default::default()
            };
            self.trends.add(Arc::new(reading), levels);
            let rest = (began.elapsed() * REST_FACTOR).clamp(PERIODS[0], PERIODS[1]);
            if tokio::time::timeout(rest, self.stopping()).await.is_ok() {
                return;
            }
        }
    }

    pub fn trend(&self, request: &v1::GetTrendRequest) -> Result<v1::Trend> {
        let subject = match (request.topic.as_str(), request.group.as_str()) {
            ("", "") => None,
            (topic, "") => {
                self.log.ledger().topic_named(topic).map(|_| Subject::topic(topic))?.into()
            }
            ("", group) => {
                self.log.ledger().group_named(group).map(|_| Subject::group(group))?.into()
            }
            _ => return Err(Error::InvalidArgument("name a topic or a group, not both".into())),
        };
        let now_ms = self.log.now().time.0;
        let from_ms = if request.span_ms == 0 { 0 } else { now_ms.saturating_sub(request.span_ms) };
        Ok(v1::Trend { now_ms, samples: self.trends.since(from_ms, subject) })
    }
}

impl Trends {
    fn add(&self, reading: Arc<Reading>, levels: v1::Sample) {
        for (ring, period) in self.0.lock().iter_mut().zip(PERIODS) {
            let (_, last) = &ring.readings;
            if last.as_ref().is_some_and(|last| reading.at < last.at + period) {
                continue;
            }
            if ring.samples.len() == SAMPLES_MAX {
                ring.samples.pop_front();
            }
            ring.samples.extend(last.as_ref().map(|last| reading.sample_since(last, levels)));
            ring.readings = (ring.readings.1.replace(reading.clone()), Some(reading.clone()));
        }
    }

    /// The samples from `from_ms` on, at the finest resolution that reaches back so far.
    fn since(&self, from_ms: u64, subject: Option<Subject>) -> Vec<v1::Sample> {
        let rings = self.0.lock();
        let reaches = |ring: &&Ring| {
            ring.samples.len() < SAMPLES_MAX || ring.samples[0].whole.time_ms <= from_ms
        };
        let ring = rings.iter().find(reaches).unwrap_or(&rings[PERIODS.len() - 1]);
        let show = |sample: &Sample| {
            let Some(subject) = subject else { return sample.whole };
            let flow = sample.subjects.iter().find(|own| own.0 == subject).map(|own| own.1);
            let flow = flow.or(sample.complete.then(v1::Flow::default));
            v1::Sample { time_ms: sample.whole.time_ms, flow, ..Default::default() }
        };
        ring.samples.iter().filter(|sample| sample.whole.time_ms >= from_ms).map(show).collect()
    }

    /// What gives any subject's rates over the newest sample.
    pub fn newest(&self) -> impl Fn(Subject) -> v1::Flow + use<> {
        let (earlier, later) = self.0.lock()[0].readings.clone();
        let readings = earlier.zip(later);
        move |subject| {
            let flow =
                |(earlier, later): &(Arc<Reading>, Arc<Reading>)| later.flow(earlier, subject);
            readings.as_ref().map(flow).unwrap_or_default()
        }
    }
}

impl Census {
    fn of(topics: &[v1::Topic], groups: &[v1::Group]) -> Self {
        let mut census = Self::default();
        for topic in topics.iter().filter(|topic| topic.sent > 0) {
            let counts = Counts { is_topic: true, sent: topic.sent, ..Counts::default() };
            census.counts.insert(Subject::topic(&topic.name), counts);
        }
        for group in groups {
            for each in &group.subscriptions {
                let link = (Subject::group(&group.name), Subject::topic(&each.topic));
                if !census.counts.contains_key(&link.1) {
                    continue;
                }
                census.links.extend(Some(link).filter(|link| census.links.last() != Some(link)));
                for subject in [link.0, link.1] {
                    let counts = census.counts.entry(subject).or_default();
                    counts.acked += each.acked;
                    counts.failed += each.failed;
                    counts.lag += each.lag;
                }
            }
        }
        census
    }
}

impl Reading {
    /// A group's `sent_rate` is left at 0.
    fn flow(&self, earlier: &Self, subject: Subject) -> v1::Flow {
        let [now, then] = [self, earlier]
            .map(|reading| reading.census.counts.get(&subject).copied().unwrap_or_default());
        let seconds = (self.at - earlier.at).as_secs_f32();
        let rate = |now: u64, then| now.saturating_sub(then) as f32 / seconds;
        v1::Flow {
            sent_rate: rate(now.sent, then.sent),
            acked_rate: rate(now.acked, then.acked),
            failed_rate: rate(now.failed, then.failed),
            lag: now.lag,
        }
    }

    fn sample_since(&self, earlier: &Self, levels: v1::Sample) -> Sample {
        let (mut total, mut flows) = (v1::Flow::default(), HashMap::default());
        for (&subject, counts) in &self.census.counts {
            let flow = self.flow(earlier, subject);
            if counts.is_topic {
                total.sent_rate += flow.sent_rate;
                total.acked_rate += flow.acked_rate;
                total.failed_rate += flow.failed_rate;
                total.lag += flow.lag;
            }
            flows.extend((flow != v1::Flow::default()).then_some((subject, flow)));
        }
        // What is sent to a group is what is sent to its topics.
        for (group, topic) in &self.census.links {
            if let Some(sent_rate) =
                flows.get(topic).map(|flow| flow.sent_rate).filter(|&rate| rate > 0.0)
            {
                flows.entry(*group).or_default().sent_rate += sent_rate;
            }
        }
        let mut subjects: Vec<(_, v1::Flow)> = flows.into_iter().collect();
        let complete = subjects.len() <= SUBJECTS_MAX;
        if !complete {
            // A minute of traffic weighs as much as a lag of that many messages.
            let weight = |flow: &v1::Flow| {
                flow.lag + (60.0 * (flow.sent_rate + flow.acked_rate + flow.failed_rate)) as u64
            };
            subjects.select_nth_unstable_by_key(SUBJECTS_MAX, |(subject, flow)| {
                (std::cmp::Reverse(weight(flow)), subject.0)
            });
            subjects.truncate(SUBJECTS_MAX);
        }
        let p99_us = |now: &Spread, then| Some(now.quantile_since(then, 0.99)?.as_micros() as u32);
        let seconds = (self.at - earlier.at).as_secs_f32();
        let whole = v1::Sample {
            flow: Some(total),
            sent_bytes_rate: (self.sent_bytes - earlier.sent_bytes) as f32 / seconds,
            send_p99_us: p99_us(&self.sends, &earlier.sends),
            sync_p99_us: p99_us(&self.syncs, &earlier.syncs),
            ..levels
        };
        Sample { whole, subjects: subjects.into(), complete }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every 2 s, topic `tN` has had N more messages, of which its group `gN` acks all but one.
    fn record(topics: u64, seconds: u64) -> Trends {
        let (trends, start) = (Trends::default(), Instant::now());
        for step in 0..=seconds / 2 {
            let topic =
                |n| v1::Topic { name: format!("t{n}"), sent: n * step, ..Default::default() };
            let group = |n| v1::Group {
                name: format!("g{n}"),
                subscriptions: vec![v1::Subscription {
                    topic: format!("t{n}"),
                    acked: (n - 1) * step,
                    lag: step,
                    ..Default::default()
                }],
                ..Default::default()
            };
            let (topics, groups): (Vec<_>, Vec<_>) =
                (1..=topics).map(|n| (topic(n), group(n))).unzip();
            let reading = Reading {
                at: start + Duration::from_secs(2 * step),
                census: Census::of(&topics, &groups).into(),
                sent_bytes: 0,
                sends: Spread::default(),
                syncs: Spread::default(),
            };
            trends.add(reading.into(), v1::Sample { time_ms: 2000 * step, ..Default::default() });
        }
        trends
    }

    #[test]
    fn a_longer_span_comes_at_a_coarser_resolution_with_the_same_rates() {
        let (hour_ms, trends) = (3_600_000, record(2, 25 * 3600));
        for (span_ms, count) in [(hour_ms / 6, 301), (hour_ms, 181), (25 * hour_ms, SAMPLES_MAX)] {
            for (subject, sent_rate) in [(None, 1.5), (Some(Subject::group("g2")), 1.0)] {
                let samples = trends.since(25 * hour_ms - span_ms, subject);
                assert_eq!(samples.len(), count);
                let mut flows = samples.iter().map(|sample| sample.flow.unwrap());
                assert!(flows.all(|flow| (flow.sent_rate, flow.acked_rate) == (sent_rate, 0.5)));
            }
        }
    }

    #[test]
    fn among_very_many_the_quiet_have_gaps_in_their_past_but_a_present_rate() {
        let trends = record(1000, 4);
        let last = |subject| trends.since(0, subject).pop().unwrap().flow;
        assert_eq!(last(Some(Subject::topic("t1000"))).unwrap().sent_rate, 500.0);
        assert_eq!(last(Some(Subject::topic("t1"))), None);
        assert_eq!(last(None).unwrap().lag, 2000);
        assert_eq!(trends.newest()(Subject::topic("t1")).sent_rate, 0.5);
    }
}
