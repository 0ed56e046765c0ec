//! The streaming calls. Each holds a bounded amount, whatever its client reads or leaves unread.

use std::sync::Arc;

use apogee_proto::v1::{self, ErrorCode, send_reply, subscribe_request, subscribe_response::Kind};
use apogee_proto::wire::Incoming;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, codegen::BoxStream};

use super::{broker::address, caller, explain};
use crate::{
    engine::Error,
    node::{Caller, Checker, Membership, Pending},
};

/// How many requests of one stream may await their confirmation.
const UNCONFIRMED_MAX: usize = 1024;
/// How many placements and refusals their replies may hold. A reply can far outweigh its request.
const UNSENT_ITEMS_MAX: usize = 1 << 16;

pub type Outgoing<T> = BoxStream<T>;
type Opened<T> = Result<Outgoing<T>, Status>;
type Outbox<T> = mpsc::Sender<Result<T, Status>>;

/// Bounds the replies that one stream has made and not yet sent.
#[derive(Clone)]
struct Backlog(Arc<Semaphore>);

impl Backlog {
    fn new() -> Self {
        Self(Arc::new(Semaphore::new(UNSENT_ITEMS_MAX)))
    }

    /// Waits for room for a reply, which then takes that room until its permit is dropped.
    async fn admit<T>(
        &self,
        reply: Pending<T>,
        items: impl FnOnce(&T) -> usize,
    ) -> Pending<(T, OwnedSemaphorePermit)> {
        let items = items(reply.peek()).min(UNSENT_ITEMS_MAX) as u32;
        let permit = self.0.clone().acquire_many_owned(items).await.expect("it is never closed");
        reply.map(|reply| (reply, permit))
    }
}

/// Sequences sends in the order in which they come, and answers them in that order.
pub async fn sends(request: Request<Incoming<v1::SendRequest>>) -> Opened<v1::SendReply> {
    let (caller, requests) = (caller(&request), request.into_inner());
    let sequenced = stream::unfold(Some((caller, requests, Backlog::new())), async |open| {
        let (caller, mut requests, backlog) = open?;
        let request = tokio::select! {
            biased;
            error = caller.ended() => Err(error.into()),
            request = requests.message() => request.transpose()?,
        };
        let pending = match request {
            Ok(request) => Ok(match sequence(caller.clone(), request).await {
                Ok(sent) => {
                    Ok(backlog.admit(sent, |it| it.placements.len() + it.refusals.len()).await)
                }
                Err(error) => Err(error),
            }),
            Err(status) => Err(explain(status, caller.settings().request_bytes_max())),
        };
        let open = pending.is_ok().then(|| (caller.clone(), requests, backlog));
        let confirmed = async move {
            let pending = pending?;
            let (result, permit) = match async { caller.confirm(pending?).await }.await {
                Ok((stored, permit)) => (send_reply::Result::Stored(stored), Some(permit)),
                // The outcome is unknown, so the client must reconnect and send it again.
                Err(error) if error.code() == ErrorCode::Unavailable => return Err(error.into()),
                Err(error) => (send_reply::Result::Error(error.into()), None),
            };
            Ok((v1::SendReply { result: Some(result) }, permit))
        };
        Some((confirmed, open))
    });
    Ok(Box::pin(sequenced.buffered(UNCONFIRMED_MAX).map_ok(|(reply, _permit)| reply)))
}

/// A stream is not polled while its client leaves replies unread. So a send that must wait does so
/// in a task of its own, or it would keep the room in the log that it was granted from all others.
async fn sequence(
    caller: Caller,
    request: v1::SendRequest,
) -> Result<Pending<v1::SendResponse>, Error> {
    let mut send = Box::pin(async move { caller.send(request).await });
    if let Some(sent) = send.as_mut().now_or_never() {
        return sent;
    }
    let mut task = JoinSet::new();
    task.spawn(send);
    task.join_next().await.and_then(Result::ok).unwrap_or(Err(Error::Stopping))
}

pub async fn subscription(
    request: Request<Incoming<v1::SubscribeRequest>>,
) -> Opened<v1::SubscribeResponse> {
    let (caller, address, mut requests) =
        (caller(&request), address(&request), request.into_inner());
    Ok(spawn(caller.clone(), |outbox| async move {
        let Some(subscribe_request::Kind::Join(join)) =
            requests.message().await?.and_then(|request| request.kind)
        else {
            return Err(Error::InvalidArgument(
                "the first request of a subscription must be a join".into(),
            )
            .into());
        };
        let consumer = caller.subscribe(&join, address).await?;
        let resumed = match &join.resume {
            Some(settle) => Some(consumer.settle(settle).await?),
            None => None,
        };
        respond(&outbox, Kind::Joined(consumer.joined()?)).await;

        let (unconfirmed, mut confirmations) = mpsc::channel(UNCONFIRMED_MAX);
        let backlog = Backlog::new();
        let admit = |settled| backlog.admit(settled, |it: &v1::Settled| it.refusals.len());
        if let Some(resumed) = resumed {
            unconfirmed.try_send(admit(resumed).await).expect("it is empty");
        }
        // Deliveries end with the requests. The stream ends once those are confirmed.
        let exchange = async {
            let unconfirmed = unconfirmed;
            let settle = async {
                while let Some(request) = requests.message().await? {
                    let Some(subscribe_request::Kind::Settle(settle)) = request.kind else {
                        return Err(Error::InvalidArgument(
                            "a subscription joins once; open another stream".into(),
                        )
                        .into());
                    };
                    unconfirmed
                        .send(admit(consumer.settle(&settle).await?).await)
                        .await
                        .expect("confirmations outlive requests");
                }
                consumer.part();
                Ok(())
            };
            tokio::select! {
                biased;
                result = settle => result,
                error = deliver(&consumer, &outbox) => Err::<(), Status>(error.into()),
            }
        };
        let confirm = async {
            while let Some(pending) = confirmations.recv().await {
                let (settled, _permit) = caller.confirm(pending).await?;
                if settled.id != 0 {
                    respond(&outbox, Kind::Settled(settled)).await;
                }
            }
            Ok(())
        };
        let (exchanged, ()) = tokio::try_join!(async { Ok::<_, Status>(exchange.await) }, confirm)?;
        exchanged
    }))
}

/// Leases nothing until the last delivery is on its way, so a client that does not read holds little.
async fn deliver(consumer: &Membership, outbox: &Outbox<v1::SubscribeResponse>) -> Error {
    loop {
        match consumer.next(outbox.reserve()).await {
            Ok(deliveries) => {
                for delivery in deliveries {
                    respond(outbox, Kind::Delivery(delivery)).await;
                }
            }
            Err(error) => return error,
        }
    }
}

async fn respond(outbox: &Outbox<v1::SubscribeResponse>, kind: Kind) {
    put(outbox, v1::SubscribeResponse { kind: Some(kind) }).await;
}

pub async fn reading(mut request: Request<Incoming<v1::ReadRequest>>) -> Opened<v1::ReadResponse> {
    let caller = caller(&request);
    let asked = request.get_mut().message().await?;
    let asked = asked.ok_or_else(|| Status::internal("the call has no request"))?;
    let (mut reader, first) = caller.reader(asked).await?;
    Ok(spawn(caller, |outbox| async move {
        put(&outbox, first).await;
        loop {
            put(&outbox, reader.next().await?).await;
        }
    }))
}

pub fn checks(caller: Caller, mut checker: Checker) -> Outgoing<v1::Check> {
    spawn(caller, |outbox| async move {
        loop {
            drop(outbox.reserve().await);
            put(&outbox, checker.next().await?).await;
        }
    })
}

/// Runs `work` as a task of its own until it ends, its client leaves or is shut out, or the
/// node stops.
fn spawn<T, F>(caller: Caller, work: impl FnOnce(Outbox<T>) -> F) -> Outgoing<T>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (outbox, responses) = mpsc::channel(2);
    let work = work(outbox.clone());
    tokio::spawn(async move {
        let result = tokio::select! {
            biased;
            result = work => result,
            () = outbox.closed() => Ok(()),
            error = caller.ended() => Err(error.into()),
        };
        if let Err(status) = result {
            outbox.send(Err(status)).await.ok();
        }
    });
    Box::pin(ReceiverStream::new(responses))
}

/// Never returns if the client has left, as the task is then about to be dropped.
async fn put<T>(outbox: &Outbox<T>, response: T) {
    if outbox.send(Ok(response)).await.is_err() {
        std::future::pending().await
    }
}
