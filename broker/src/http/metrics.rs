//! `GET /metrics`. `docs/metrics.md` describes each one.
//!
//! Past the cap, those in the most trouble keep their series, so that no alert goes blind.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use apogee_proto::v1::{self, ErrorCode};
use axum::{
    Extension, Router,
    extract::State,
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
    routing::get,
};
use tonic::Status;

use super::{
    api::http_status,
    exposition::{CONTENT_TYPE, Page},
    process,
};
use crate::{
    engine::{Error, access::Credentials},
    node::{Gate, Survey, meters::Meters},
    replica::Figures,
    transport::{Ends, Protocol},
};

/// A name, its help, and where its value comes from.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const OF_TOPICS: &[Metric<v1::Topic>] = &[
    ("apogee_topic_sent_messages_total", "Messages that entered the topic's queues.", |own| own.sent as f64),
    ("apogee_topic_messages", "Messages that the topic holds.", |own| own.messages as f64),
    ("apogee_topic_stored_bytes", "The size of its messages, timers and transactions.", |own| own.stored_bytes as f64),
    ("apogee_topic_quota_bytes", "Its quota, or 0 for none.", |own| own.retention.unwrap_or_default().quota_bytes() as f64),
    ("apogee_topic_dropped_unread_messages_total", "Unread messages that a limit dropped.", |own| own.dropped_unread as f64),
    ("apogee_topic_pending_timers", "Delayed messages that are not yet due.", |own| own.pending_timers as f64),
    ("apogee_topic_open_transactions", "Undecided transactions.", |own| own.open_transactions as f64),
];

#[rustfmt::skip]
const OF_GROUPS: &[Metric<v1::Group>] = &[
    ("apogee_group_dead_letters", "Dead letters that were neither redriven nor purged.", |own| own.dead_letters as f64),
    ("apogee_group_dead_lettered_messages_total", "Messages that became dead letters.", |own| own.dead_lettered as f64),
];

#[rustfmt::skip]
const OF_SUBSCRIPTIONS: &[Metric<v1::Subscription>] = &[
    ("apogee_group_lag_messages", "Unfinished messages that match the filter.", |own| own.lag as f64),
    ("apogee_group_oldest_unacked_age_seconds", "The age of the oldest of those.", |own| own.oldest_age_ms as f64 / 1e3),
    ("apogee_group_members", "Connected consumers.", |own| own.members.len() as f64),
    ("apogee_group_leased_messages", "Messages that consumers hold.", |own| own.leased as f64),
    ("apogee_group_retrying_messages", "Unfinished messages that have failed.", |own| own.retrying as f64),
    ("apogee_group_stalled", "1 while a limit or a conflict holds delivery back.", |own| (!own.stalled.is_empty()).into()),
    ("apogee_group_delivered_messages_total", "Deliveries, with repeats.", |own| own.delivered as f64),
    ("apogee_group_acked_messages_total", "Messages acked or committed past.", |own| own.acked as f64),
    ("apogee_group_failed_messages_total", "Deliveries that failed or timed out.", |own| own.failed as f64),
    ("apogee_group_expired_messages_total", "Messages that expired unfinished.", |own| own.expired as f64),
    ("apogee_group_dropped_unread_messages_total", "Unread messages that a limit dropped.", |own| own.dropped_unread as f64),
];

/// These have a series from the start, so that `increase` sees their first refusal.
const USUAL_REFUSALS: [ErrorCode; 4] =
    [ErrorCode::NoRoom, ErrorCode::TooLarge, ErrorCode::LimitReached, ErrorCode::Unavailable];

#[derive(Debug)]
struct Scraper {
    gate: Gate,
    cap: usize,
    /// Scrapes take turns, so that many at once cost no more memory than one.
    turn: tokio::sync::Mutex<()>,
}

pub fn routes(gate: &Gate, cap: usize) -> Router {
    let scraper = Scraper { gate: gate.clone(), cap, turn: Default::default() };
    Router::new().route("/metrics", get(answer)).with_state(Arc::new(scraper))
}

async fn answer(
    State(scraper): State<Arc<Scraper>>,
    Extension(ends): Extension<Ends>,
    headers: HeaderMap,
) -> Response {
    match scraper.scrape(ends, headers).await.map_err(Status::from) {
        Ok(page) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], page.0).into_response(),
        Err(status) => (http_status(&status), format!("{}\n", status.message())).into_response(),
    }
}

impl Scraper {
    async fn scrape(&self, ends: Ends, headers: HeaderMap) -> Result<Page, Error> {
        let header = headers.get(header::AUTHORIZATION);
        let credentials = header.map(|header| Credentials::from_basic(header.as_bytes()));
        let caller = self.gate.sign_in(ends, credentials.as_ref())?;
        let (node, cap) = (caller.monitor()?.clone(), self.cap);
        let _turn = self.turn.lock().await;
        let (survey, set) = (node.survey().await?, caller.set_figures()?);
        let write = move || {
            let mut page = Page::default();
            write_broker(&mut page, &survey.status, node.meters());
            if survey.leads {
                write_totals(&mut page, &survey);
                write_each(&mut page, &survey, cap);
            }
            set.inspect(|set| write_set(&mut page, set));
            process::write(&mut page);
            page
        };
        tokio::task::spawn_blocking(write).await.map_err(|_| Error::Stopping)
    }
}

fn write_broker(page: &mut Page, status: &v1::BrokerStatus, meters: &Meters) {
    let flush = if status.sync_flush { "sync" } else { "async" };
    let labels = [("version", status.version.as_str()), ("flush", flush)];
    page.family("apogee_build_info", "Always 1.", [(labels, 1)]);
    let started = status.now_ms.saturating_sub(status.uptime_ms) / 1000;
    page.one("process_start_time_seconds", "When the broker started, as Unix time.", started);

    let disk = status.disk.unwrap_or_default();
    for (name, help, value) in [
        ("apogee_disk_stored_bytes", "The log and its indexes.", disk.stored_bytes),
        (
            "apogee_disk_free_bytes",
            "What could still be written, with the reserve.",
            disk.free_bytes,
        ),
        ("apogee_disk_reserve_bytes", "Sends are refused while less is free.", disk.reserve_bytes),
        ("apogee_disk_short", "1 while finished messages are deleted early.", disk.short.into()),
        ("apogee_disk_full", "1 while sends are refused for room.", disk.full.into()),
        ("apogee_log_segments", "Files of the log.", disk.segments),
        ("apogee_cleaner_freed_bytes_total", "Log that was given back.", disk.freed_bytes),
        ("apogee_cleaner_rewritten_bytes_total", "Log that was copied.", disk.rewritten_bytes),
        ("apogee_cleaner_segments_total", "Segments that were removed.", disk.cleaned_segments),
        ("apogee_cleaner_failures_total", "Cleanings that failed.", disk.cleaner_failures),
        ("apogee_sent_messages_total", "Messages that producers sent.", meters.sent.get()),
        ("apogee_sent_bytes_total", "The bytes of their batches.", meters.sent_bytes.get()),
    ] {
        page.one(name, help, value);
    }

    let mut refusals = meters.refusals();
    USUAL_REFUSALS.into_iter().for_each(|code| _ = refusals.entry(code).or_default());
    let name =
        |code: ErrorCode| code.as_str_name().trim_start_matches("ERROR_CODE_").to_lowercase();
    let refusals: Vec<_> = refusals.into_iter().map(|(code, count)| (name(code), count)).collect();
    let refusals = refusals.iter().map(|(code, count)| ([("code", code.as_str())], count));
    page.family("apogee_refused_sends_total", "Send requests that were refused whole.", refusals);

    let help = "From a send request's arrival to its confirmation.";
    page.histogram("apogee_send_duration_seconds", help, meters.sends.read());
    let help = "How long each group of entries took to reach the disk.";
    page.histogram("apogee_sync_duration_seconds", help, meters.syncs.read());

    let each = |count: fn(Protocol) -> u64| {
        Protocol::ALL.map(|own| ([("protocol", own.name())], count(own)))
    };
    page.family("apogee_connections", "Open connections.", each(Protocol::open_connections));
    let opened = each(Protocol::opened_connections);
    page.family("apogee_opened_connections_total", "Connections that were opened.", opened);
}

fn write_totals(page: &mut Page, Survey { status, groups, .. }: &Survey) {
    let lag = groups.iter().flat_map(|group| &group.subscriptions).map(|own| own.lag).sum();
    let letters = groups.iter().map(|group| group.dead_letters).sum();
    for (name, help, value) in [
        ("apogee_topics", "Topics.", status.topics),
        ("apogee_groups", "Groups.", status.groups),
        ("apogee_lag_messages", "The lag of all groups together.", lag),
        ("apogee_dead_letters", "The dead letters of all groups together.", letters),
        ("apogee_pending_timers", "Delayed messages that are not yet due.", status.pending_timers),
        ("apogee_open_transactions", "Undecided transactions.", status.open_transactions),
        ("apogee_parked_transactions", "Those whose checks ran out.", status.parked_transactions),
        (
            "apogee_overdue_transactions",
            "Those with no producer to ask.",
            status.overdue_transactions,
        ),
    ] {
        page.one(name, help, value);
    }
}

fn write_set(page: &mut Page, set: &Figures) {
    for (name, help, value) in [
        ("apogee_set_leads", "1 on the leader.", set.leads.into()),
        (
            "apogee_set_has_leader",
            "1 while this node leads or knows who does.",
            set.has_leader.into(),
        ),
        ("apogee_set_term", "Rises with each election.", set.term),
        ("apogee_set_voters", "Members that vote.", set.voters as u64),
        ("apogee_set_log_entries", "Entries that this node's log has had.", set.entries),
    ] {
        page.one(name, help, value);
    }
    // While a member is being replaced, two may share an id. The one that answers counts.
    let mut members = BTreeMap::new();
    for &(node, up, lag) in &set.members {
        let known = members.entry(node.to_string()).or_insert((up, lag));
        *known = if up { (up, lag) } else { *known };
    }
    let ups = members.iter().map(|(node, &(up, _))| ([("node", node.as_str())], u8::from(up)));
    page.family("apogee_set_member_up", "1 while the member answers the leader.", ups);
    let lags = members.iter().map(|(node, &(_, lag))| ([("node", node.as_str())], lag));
    page.family("apogee_set_member_lag_entries", "Entries that the member lacks.", lags);
}

fn write_each(page: &mut Page, Survey { topics, groups, .. }: &Survey, cap: usize) {
    let subscriptions = groups.iter().flat_map(|group| {
        group.subscriptions.iter().map(|own| {
            ([("group", &*group.name), ("topic", &*own.topic), ("member", &*own.member)], own)
        })
    });
    let topics = topics.iter().map(|own| ([("topic", &*own.name)], own));
    let groups = groups.iter().map(|own| ([("group", &*own.name)], own));
    let omitted = [
        ("topic", write_capped(page, OF_TOPICS, topics, cap, |own| own.stored_bytes)),
        (
            "group",
            write_capped(page, OF_GROUPS, groups, cap, |own| (own.dead_letters, own.dead_lettered)),
        ),
        (
            "subscription",
            write_capped(page, OF_SUBSCRIPTIONS, subscriptions, cap, |own| {
                (!own.stalled.is_empty(), own.oldest_age_ms, own.expired)
            }),
        ),
    ];
    let omitted = omitted.map(|(kind, count)| ([("kind", kind)], count));
    page.family("apogee_metrics_omitted", "How many have no series, for --metrics-cap.", omitted);
}

/// Writes `metrics` for the `cap` subjects in the most `trouble`. Returns how many it left out.
fn write_capped<'a, T: 'a, const LABELS: usize, Trouble: Ord>(
    page: &mut Page,
    metrics: &[Metric<T>],
    subjects: impl Iterator<Item = ([(&'a str, &'a str); LABELS], &'a T)>,
    cap: usize,
    trouble: impl Fn(&T) -> Trouble,
) -> usize {
    let mut subjects: Vec<_> = subjects.collect();
    let omitted = subjects.len().saturating_sub(cap);
    if omitted > 0 {
        // The sort is stable, so among equals the same ones stay from scrape to scrape.
        subjects.sort_by_key(|(_, own)| Reverse(trouble(own)));
        subjects.truncate(cap);
    }
    for (name, help, value) in metrics {
        page.family(name, help, subjects.iter().map(|(labels, own)| (*labels, value(own))));
    }
    omitted
}
