//! The streaming calls. Each holds a bounded amount, whatever its client reads or leaves unread.

use std::sync::Arc;

use apogee_proto::v1::{self, ErrorCode, send_reply, subscribe_request, subscribe_response::Kind};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, codegen::BoxStream};

use super::explain;
use crate::{
    engine::Error,
    node::{Checker, Consumer, Node, Reader},
};

/// How many requests of one stream may await their confirmation.
const UNCONFIRMED_MAX: usize = 1024;

pub type Outgoing<T> = BoxStream<T>;
type Outbox<T> = mpsc::Sender<Result<T, Status>>;

/// Sequences sends in the order in which they come, and answers them in that order.
pub fn sends(node: Arc<Node>, requests: Streaming<v1::SendRequest>) -> Outgoing<v1::SendReply> {
    let sequenced = stream::unfold(Some((node, requests)), async |open| {
        let (node, mut requests) = open?;
        let request = tokio::select! {
            biased;
            error = node.stopping() => Err(error.into()),
            request = requests.message() => request.transpose()?,
        };
        let pending = match request {
            Ok(request) => Ok(node.send(request).await),
            Err(status) => Err(explain(status, node.settings().request_bytes_max())),
        };
        let open = pending.is_ok().then(|| (node.clone(), requests));
        let confirmed = async move {
            let pending = pending?;
            let result = match async { node.confirm(pending?).await }.await {
                Ok(stored) => send_reply::Result::Stored(stored),
                // The outcome is unknown, so the client must reconnect and send it again.
                Err(error) if error.code() == ErrorCode::Unavailable => return Err(error.into()),
                Err(error) => send_reply::Result::Error(error.into()),
            };
            Ok(v1::SendReply { result: Some(result) })
        };
        Some((confirmed, open))
    });
    Box::pin(sequenced.buffered(UNCONFIRMED_MAX))
}

pub fn subscription(
    node: Arc<Node>,
    address: String,
    mut requests: Streaming<v1::SubscribeRequest>,
) -> Outgoing<v1::SubscribeResponse> {
    spawn(node.clone(), |outbox| async move {
        let Some(subscribe_request::Kind::Join(join)) =
            requests.message().await?.and_then(|request| request.kind)
        else {
            return Err(Error::InvalidArgument(
                "the first request of a subscription must be a join".into(),
            )
            .into());
        };
        let consumer = node.subscribe(&join, address).await?;
        let resumed = join.resume.as_ref().map(|settle| consumer.settle(settle)).transpose()?;
        respond(&outbox, Kind::Joined(consumer.joined()?)).await;

        let (unconfirmed, mut confirmations) = mpsc::channel(UNCONFIRMED_MAX);
        if let Some(resumed) = resumed {
            unconfirmed.try_send(resumed).expect("it is empty");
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
                        .send(consumer.settle(&settle)?)
                        .await
                        .expect("confirmations outlive requests");
                }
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
                let settled = node.confirm(pending).await?;
                if settled.id != 0 {
                    respond(&outbox, Kind::Settled(settled)).await;
                }
            }
            Ok(())
        };
        let (exchanged, ()) = tokio::try_join!(async { Ok::<_, Status>(exchange.await) }, confirm)?;
        exchanged
    })
}

/// Leases nothing until the last delivery is on its way, so a client that does not read holds little.
async fn deliver(consumer: &Consumer, outbox: &Outbox<v1::SubscribeResponse>) -> Error {
    loop {
        drop(outbox.reserve().await);
        match consumer.next().await {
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

pub fn reading(
    node: Arc<Node>,
    mut reader: Reader,
    first: v1::ReadResponse,
) -> Outgoing<v1::ReadResponse> {
    spawn(node, |outbox| async move {
        put(&outbox, first).await;
        loop {
            put(&outbox, reader.next().await?).await;
        }
    })
}

pub fn checks(node: Arc<Node>, mut checker: Checker) -> Outgoing<v1::Check> {
    spawn(node, |outbox| async move {
        loop {
            drop(outbox.reserve().await);
            put(&outbox, checker.next().await?).await;
        }
    })
}

/// Runs `work` as a task of its own until it ends, its client leaves or the node stops.
fn spawn<T, F>(node: Arc<Node>, work: impl FnOnce(Outbox<T>) -> F) -> Outgoing<T>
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
            error = node.stopping() => Err(error.into()),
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
