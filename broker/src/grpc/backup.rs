//! The call `Admin.Backup`. Its snapshot lasts as long as its client keeps asking and reading.

use std::time::Duration;

use apogee_proto::v1::{BackupRequest, BackupResponse};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::streams::Outgoing;
use crate::{
    engine::{Error, access::Need},
    node::Caller,
};

/// A client that is stopped must not keep the space of cleaned segments for good.
const PATIENCE: Duration = Duration::from_secs(10 * 60);

pub fn serve(caller: Caller, requests: Streaming<BackupRequest>) -> Outgoing<BackupResponse> {
    let (outbox, responses) = mpsc::channel(1);
    tokio::spawn(async move {
        let ended = tokio::select! {
            ended = answer(&caller, requests, &outbox) => ended,
            error = caller.ended() => Err(error.into()),
            error = caller.revoked(Need::Admin) => Err(error.into()),
            () = outbox.closed() => Ok(()),
        };
        drop(caller);
        if let Err(status) = ended {
            outbox.send(Err(status)).await.ok();
        }
    });
    Box::pin(ReceiverStream::new(responses))
}

async fn answer(
    caller: &Caller,
    mut requests: Streaming<BackupRequest>,
    outbox: &mpsc::Sender<Result<BackupResponse, Status>>,
) -> Result<(), Status> {
    let stalled = || {
        let patience = humantime::format_duration(PATIENCE);
        Status::from(Error::InvalidArgument(format!(
            "the backup made no progress for {patience}; repeat it, and it goes on where it stopped"
        )))
    };
    let mut next = async || timeout(PATIENCE, requests.message()).await.map_err(|_| stalled())?;
    let send = async |bytes| {
        let response = Ok(BackupResponse { bytes });
        outbox.send_timeout(response, PATIENCE).await.map_err(|_| stalled())
    };

    let Some(first) = next().await? else { return Ok(()) };
    let mut backup = caller.admin()?.backup(first.busy_bytes_per_second).await?;
    tracing::info!(user = caller.name(), "a backup began");
    send(backup.catalog()).await?;
    while let Some(BackupRequest { file, mut start, end, .. }) = next().await? {
        while start != end {
            let bytes = backup.read(&file, start..end).await?;
            start += bytes.len() as u64;
            send(bytes).await?;
        }
    }
    Ok(())
}
