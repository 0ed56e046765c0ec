//! `apogee store backup` and `restore`: one snapshot, from a broker or from a backup.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use apogee_client::proto::{BackupRequest, BackupResponse};
use apogee_storage::{FileDisk, Purpose, Receiver, Snapshot, Summary, Wanted, open_to_inspect};
use bytes::Bytes;
use bytesize::ByteSize;
use serde_json::json;
use tokio::{runtime::Handle, sync::mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::{opened, showing};
use crate::cli::{
    Session,
    output::{self, Format},
    progress::Progress,
};

const READ_BYTES: u64 = 4 << 20;

pub async fn backup(
    session: &Session,
    folder: &Path,
    rate: Option<u64>,
    format: Format,
) -> Result<()> {
    let (requests, outgoing) = mpsc::unbounded_channel();
    requests
        .send(BackupRequest { busy_bytes_per_second: rate.unwrap_or(0), ..Default::default() })?;
    let mut admin = session.client.admin();
    let mut responses = session.call(admin.backup(UnboundedReceiverStream::new(outgoing))).await?;
    let catalog = next(&mut responses).await?;
    let disk = Arc::new(opened(FileDisk::open(folder))?);

    let (runtime, progress) = (Handle::current(), Progress::bytes("copied"));
    let copy = move || {
        let mut receiver = Receiver::begin(disk, &catalog, Purpose::Backup)?;
        let mut copied_bytes = 0;
        let mut fetch = || {
            while let Some(Wanted { name, mut range }) = receiver.wanted()? {
                let (start, end) = (range.start, range.end);
                // If the call has ended, the responses say why.
                requests.send(BackupRequest { file: name, start, end, ..Default::default() }).ok();
                while !range.is_empty() {
                    let bytes = runtime.block_on(next(&mut responses))?;
                    receiver.write(&bytes)?;
                    progress.add(0, bytes.len());
                    range.start += bytes.len() as u64;
                }
                copied_bytes += end - start;
            }
            anyhow::Ok(())
        };
        fetch().context(
            "the backup stopped; any earlier one is whole, and repeating it goes on from here",
        )?;
        let summary = receiver.summary();
        receiver.install()?;
        anyhow::Ok((summary, copied_bytes))
    };
    let (summary, copied_bytes) = tokio::task::spawn_blocking(copy).await??;
    report("backed up", folder, summary, copied_bytes, format)
}

async fn next(responses: &mut Streaming<BackupResponse>) -> Result<Bytes> {
    match responses.message().await.map_err(apogee_client::Error::from)? {
        Some(response) => Ok(response.bytes),
        None => bail!("the broker ended the call early"),
    }
}

pub fn restore(backup: &Path, data: &Path, format: Format) -> Result<()> {
    let snapshot = Snapshot::of_backup(opened(open_to_inspect(backup))?)?;
    let disk = Arc::new(opened(FileDisk::open(data))?);
    let mut receiver = Receiver::begin(disk, &snapshot.catalog(), Purpose::Restore)?;
    let copied_bytes = showing("copied", |progress| {
        let mut copied_bytes = 0;
        while let Some(Wanted { name, range }) = receiver.wanted()? {
            let bytes =
                snapshot.read(&name, range.start..range.end.min(range.start + READ_BYTES))?;
            receiver.write(&bytes)?;
            progress(bytes.len() as u64);
            copied_bytes += bytes.len() as u64;
        }
        anyhow::Ok(copied_bytes)
    })??;
    receiver.install()?;
    report("restored", data, snapshot.summary(), copied_bytes, format)
}

fn report(
    verb: &str,
    folder: &Path,
    summary: Summary,
    copied_bytes: u64,
    format: Format,
) -> Result<()> {
    let Summary { time, files, bytes, .. } = summary;
    format.report(
        format_args!(
            "{verb} the store as of {} into {}: {}, of which {} had to be copied",
            output::time(time.0),
            folder.display(),
            ByteSize(bytes),
            ByteSize(copied_bytes),
        ),
        json!({"as_of_ms": time.0, "files": files, "bytes": bytes, "copied_bytes": copied_bytes}),
    )
}
