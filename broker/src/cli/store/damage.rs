//! `apogee store verify` and `salvage`.

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use apogee_broker::node::salvage::{self, LostMessages, Salvage};
use apogee_storage::{FileDisk, Finding, LostStretch, Verified, open_to_inspect};
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::{opened, showing};
use crate::cli::output::{self, Format, count};

/// A salvage is not repeated for the sake of its list, so the new folder keeps that.
const REPORT: &str = "salvage.json";

pub fn verify(folder: &Path, format: Format) -> Result<()> {
    let disk = opened(open_to_inspect(folder))?;
    let Verified { segments, entries, log_bytes, findings } =
        showing("checked", |progress| salvage::verify(disk, progress))??;
    let is_sound = findings.iter().all(|finding| finding.is_harmless);
    if format.json {
        let finding = |Finding { file, problem, is_harmless }| {
            json!({"file": file, "problem": problem, "harmless": is_harmless})
        };
        let findings: Value = findings.into_iter().map(finding).collect();
        output::json(&json!({
            "sound": is_sound,
            "segments": segments,
            "records": entries,
            "bytes": log_bytes,
            "findings": findings,
        }))
    } else {
        let lines = findings.iter().map(|Finding { file, problem, is_harmless }| {
            format!("{file}: {problem}{}", if *is_harmless { " (a broker mends this by itself)" } else { "" })
        });
        let (records, segments) = (count(entries, "record"), count(segments, "segment"));
        let verdict = format!("{} is sound: {records}, {}, in {segments}", folder.display(), ByteSize(log_bytes));
        lines.chain(is_sound.then_some(verdict)).try_for_each(output::line)
    }
    // A reader that has seen enough must not turn damage into success.
    .or_else(|error| if is_sound { Err(error) } else { Ok(()) })?;
    ensure!(
        is_sound,
        "{} is damaged; bring back a sound backup with `apogee store restore`, or save what is left \
         with `apogee store salvage`",
        folder.display()
    );
    Ok(())
}

pub fn salvage(damaged: &Path, data: &Path, format: Format) -> Result<()> {
    let from = opened(open_to_inspect(damaged))?;
    let to = Arc::new(opened(FileDisk::open(data))?);
    let saved = showing("saved", |progress| salvage::salvage(from, to, progress))??;
    let (value, path) = (to_json(&saved), data.join(REPORT));
    let written = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
    let written = written.and_then(|mut file| file.write_all(format!("{value:#}\n").as_bytes()));
    if format.json {
        output::json(&value)?;
    } else {
        let (messages, topics) = (count(saved.messages, "message"), count(saved.topics, "topic"));
        output::line(format_args!("saved {messages} of {topics} into {}", data.display()))?;
        let losses = losses(&saved);
        losses.iter().try_for_each(output::line)?;
        if losses.is_empty() {
            output::line("nothing is lost")?;
        }
    }
    written.with_context(|| {
        format!("the store is saved, but this list cannot be kept in {}", path.display())
    })
}

fn losses(saved: &Salvage) -> Vec<String> {
    let mut lines = Vec::new();
    for LostStretch { file, bytes, after } in &saved.log.lost {
        let what = match bytes {
            Some(bytes) => format!("bytes {} to {} of {file}", bytes.start, bytes.end),
            None => format!("all of {file}"),
        };
        let when = Some(after.0)
            .filter(|&ms| ms > 0)
            .map(|ms| format!(", written after {}", output::time(ms)));
        lines.push(format!("unreadable: {what}{}", when.unwrap_or_default()));
    }
    for LostMessages { topic, queue, offsets, unfinished_by } in &saved.lost_messages {
        let lost = offsets.end - offsets.start;
        let what = match queue {
            Some(queue) => format!(
                "{} of topic {topic}, queue {queue}, offsets {} to {}",
                count(lost, "message"),
                offsets.start,
                offsets.end - 1
            ),
            None => format!("{} of topic {topic}", count(lost, "redriven dead letter")),
        };
        lines.push(match &unfinished_by[..] {
            [] => format!("lost: {what}"),
            groups => format!("lost: {what}, not finished by {}", groups.join(", ")),
        });
    }
    for (topic, timers) in &saved.lost_timers {
        lines.push(format!("lost: {} of topic {topic}", count(*timers, "pending timer")));
    }
    for (topic, id) in &saved.lost_transactions {
        lines.push(format!("lost: the open transaction {id} of topic {topic}"));
    }
    for topic in &saved.renamed_topics {
        lines.push(format!("lost: the name and settings of a topic, which is now {topic}"));
    }
    for (group, topic) in &saved.rewound_groups {
        lines.push(format!(
            "group {group} gets again what it acked of topic {topic} after the damage"
        ));
    }
    if saved.lost_changes {
        lines.push(
            "no checkpoint covers some of the damage, so more may be lost there: the last messages of a \
             queue, acks, seeks, decisions, and changes to topics, groups and users"
                .into(),
        );
    }
    lines
}

fn to_json(saved: &Salvage) -> Value {
    fn list<T>(items: &[T], each: impl Fn(&T) -> Value) -> Value {
        items.iter().map(each).collect()
    }
    json!({
        "topics": saved.topics,
        "messages": saved.messages,
        "unreadable": list(&saved.log.lost, |LostStretch { file, bytes, after }| json!({
            "file": file,
            "start": bytes.as_ref().map(|bytes| bytes.start),
            "end": bytes.as_ref().map(|bytes| bytes.end),
            "written_after_ms": after.0,
        })),
        "lost_messages": list(&saved.lost_messages, |lost| json!({
            "topic": lost.topic,
            "queue": lost.queue,
            "offset": lost.offsets.start,
            "count": lost.offsets.end - lost.offsets.start,
            "unfinished_by": lost.unfinished_by,
        })),
        "lost_timers": list(&saved.lost_timers, |(topic, count)| json!({"topic": topic, "count": count})),
        "lost_transactions": list(&saved.lost_transactions, |(topic, id)| json!({"topic": topic, "id": id.to_string()})),
        "renamed_topics": saved.renamed_topics,
        "rewound_groups": list(&saved.rewound_groups, |(group, topic)| json!({"group": group, "topic": topic})),
        "more_may_be_lost": saved.lost_changes,
    })
}
