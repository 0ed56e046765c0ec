//! The front end for RocketMQ 5's SDKs: `apache.rocketmq.v2`, on the port of the native API.
//!
//! It only translates. Every rule is the engine's, and every wait is the node's.
//!
//! These SDKs make a call for each send and each ack, so a call's own cost is most of a message's.
//! The service therefore reads and writes gRPC's frames itself, with one buffer each way.

mod answers;
mod call;
mod clients;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handles;
mod inbound;
mod outbound;
mod pacing;
mod receive;
mod routes;
mod send;
mod signature;
mod status;
mod telemetry;
mod transactions;
mod wire;

use std::sync::Arc;

use apogee_proto::rocketmq::Code;
use tonic::{body::Body, codegen::http};

use self::{
    call::Call,
    clients::Clients,
    status::{Answer, Refusal},
    wire::{Budget, Frames, Reply},
};
use crate::{engine::limits::abridged, node::Gate};

/// The gRPC service `apache.rocketmq.v2.MessagingService`.
#[derive(Clone, Debug)]
pub struct Service(Arc<Front>);

/// What all calls share.
#[derive(Debug)]
struct Front {
    gate: Gate,
    clients: Clients,
    askers: transactions::Askers,
    sends: Budget,
    others: Budget,
}

impl Service {
    /// Serves the node until it stops. Call it within a tokio runtime.
    pub fn new(gate: Gate) -> Self {
        let front = Arc::new(Front {
            sends: Budget::for_sends(gate.settings().request_bytes_max()),
            others: Budget::for_others(),
            gate,
            askers: Default::default(),
            clients: Clients::default(),
        });
        let own = front.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = own.clients.forget_the_silent() => {}
                _ = own.gate.stopping() => {}
            }
        });
        Self(front)
    }

    /// Answers a call to any of its methods.
    pub fn answer(
        &self,
        request: http::Request<Body>,
    ) -> impl Future<Output = http::Response<Reply>> + use<> {
        let front = self.0.clone();
        Box::pin(async move { answer(&front, request).await.unwrap_or_else(Reply::from).into() })
    }
}

async fn answer(front: &Arc<Front>, request: http::Request<Body>) -> Answer<Reply> {
    let (head, body) = request.into_parts();
    let method = head.uri.path().rsplit('/').next().unwrap_or_default();
    let is_send = method == "SendMessage";
    let frames = Frames::new(body, if is_send { &front.sends } else { &front.others }.clone());
    if method == "Telemetry" {
        return telemetry::open(Call::new(front, head)?, frames);
    }
    let leads = match method {
        "QueryRoute" | "QueryAssignment" | "Heartbeat" | "NotifyClientTermination" => Ok(()),
        _ => front.gate.check_leads().map_err(Refusal::from),
    };
    let uri = head.uri.clone();
    let call = match leads.and_then(|()| Call::new(front, head)) {
        // A stranger's send is not read.
        Err(refusal) if is_send => return Err(refusal),
        call => call,
    };
    let request = frames.only().await?;
    // The rarer calls are boxed, as every call's future is as large as the largest.
    match uri.path().rsplit('/').next().unwrap_or_default() {
        "SendMessage" => send::send(&call?, request).await,
        "AckMessage" => answers::ack(&call?, wire::decode(request)?).await,
        "ReceiveMessage" => Box::pin(receive::receive(&call?, wire::decode(request)?)).await,
        "ChangeInvisibleDuration" => Ok(answers::change(call, wire::decode(request)?).await),
        "ForwardMessageToDeadLetterQueue" => answers::forward(&call?, wire::decode(request)?).await,
        "EndTransaction" => Box::pin(transactions::end(&call?, wire::decode(request)?)).await,
        "RecallMessage" => Box::pin(send::recall(&call?, wire::decode(request)?)).await,
        "QueryRoute" => routes::route(&call?, wire::decode(request)?),
        "QueryAssignment" => routes::assignment(&call?, wire::decode(request)?),
        "Heartbeat" => clients::heartbeat(&call?, wire::decode(request)?),
        "NotifyClientTermination" => clients::terminate(&call?, wire::decode(request)?),
        "SyncLiteSubscription" => Err(Refusal::lite()),
        other => Err(Refusal::new(
            Code::Unsupported,
            format!("Apogee does not support the call {:?}", abridged(other)),
        )),
    }
}
