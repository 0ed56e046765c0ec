//! Requests that are not the protocol's, and clients that cost the broker more than they should.

use std::{collections::BTreeSet, convert::Infallible, future::poll_fn, pin::Pin};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use hyper::body::{Body, Frame};
use prost::Message as _;
use tonic::codegen::{Service, http};

use super::*;
use crate::harness::eventually;

/// Sends each piece as a frame of its own.
struct Pieces(mpsc::UnboundedReceiver<Bytes>);

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(context).map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    }
}

/// The status with which a call is answered. With `stall`, its request never ends.
async fn raw(mut channel: Channel, method: &str, pieces: &[&[u8]], stall: bool) -> Status {
    let (sender, body) = mpsc::unbounded_channel();
    pieces.iter().for_each(|piece| sender.send(Bytes::copy_from_slice(piece)).unwrap());
    let _open = stall.then_some(sender);
    let request = http::Request::post(format!("/apache.rocketmq.v2.MessagingService/{method}"))
        .header("content-type", "application/grpc")
        .header("x-mq-client-id", "raw")
        .body(tonic::body::Body::new(Pieces(body)));
    poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let mut answer =
        in_time("an answer", channel.call(request.unwrap())).await.unwrap().into_body();
    let frame = poll_fn(|context| Pin::new(&mut answer).poll_frame(context)).await;
    let bytes = frame.unwrap().unwrap().into_data().unwrap();
    HeartbeatResponse::decode(&bytes[5..]).unwrap().status.unwrap()
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

#[tokio::test]
async fn a_request_reads_the_same_however_it_is_cut_up() {
    let (broker, _) = start(&[]).await;
    let channel = broker.channel().await;
    let request =
        framed(&SendMessageRequest { messages: vec![message("m", |_| {})] }.encode_to_vec());
    for size in 1..=request.len() {
        let pieces: Vec<_> = request.chunks(size).collect();
        assert_eq!(raw(channel.clone(), "SendMessage", &pieces, false).await.code(), Code::Ok);
    }
}

#[tokio::test]
async fn what_is_not_the_protocol_is_refused_without_being_read_or_decoded() {
    let (broker, _) = start(&[]).await;
    let (channel, before) = (broker.channel().await, broker.process().memory_bytes("VmHWM"));
    let empty_messages = framed(&[0x0A, 0].repeat(4 << 20));
    for (method, request, stall, expected) in [
        ("SendMessage", &[0, 0xFF, 0xFF, 0xFF, 0xFF][..], true, Code::PayloadTooLarge),
        ("AckMessage", &[0, 0, 0x10, 0, 0], true, Code::PayloadTooLarge),
        ("Telemetry", &[0, 0, 0x10, 0, 0], true, Code::PayloadTooLarge),
        ("SendMessage", &[1, 0, 0, 0, 1], true, Code::Unsupported),
        ("SendMessage", &[0, 0, 0, 0, 9, 1], false, Code::BadRequest),
        ("Heartbeat", &[], false, Code::BadRequest),
        ("QueryRoute", &framed(&[0xFF; 3]), false, Code::BadRequest),
        ("SendMessage", &empty_messages, false, Code::MessageBodyEmpty),
        ("PullMessage", &framed(&[]), false, Code::Unsupported),
        ("SyncLiteSubscription", &framed(&[]), false, Code::Unsupported),
    ] {
        let status = raw(channel.clone(), method, &[request], stall).await;
        assert_eq!(status.code(), expected, "{method}: {status:?}");
    }
    assert!(broker.process().memory_bytes("VmHWM") - before < 64 << 20);
}

#[tokio::test]
async fn requests_that_stall_are_bounded_and_ended_and_hold_up_no_send_or_ack() {
    let (broker, _) = start(&[]).await;
    let (sdk, channel) = (Sdk::new(&broker, "acking").await, broker.channel().await);
    // Together they hold more than the broker allows of any requests but sends.
    let most = [&[0, 0, 4, 0, 0][..], &[0; 250 << 10]].concat();
    let stall = async |method| raw(channel.clone(), method, &[&most], true).await.code();
    let methods = ["SendMessage"].into_iter().chain(["Telemetry"; 8]).chain(["Heartbeat"; 300]);
    let mut stalled: FuturesUnordered<_> = methods.map(stall).collect();
    assert_eq!(stalled.next().await, Some(Code::TooManyRequests));
    sdk.send(message("m", |_| {})).await;
    assert_eq!(sdk.ack(&sdk.receive(poll()).await[0]).await, Code::Ok);
    let codes: BTreeSet<_> = stalled.collect().await;
    assert_eq!(codes, [Code::RequestTimeout, Code::TooManyRequests].into());
}

#[tokio::test]
async fn abandoned_polls_end_at_once_and_take_no_message() {
    let (broker, sdk) = start(&[]).await;
    sdk.receive(poll()).await;
    let admin = broker.admin().await;
    let members = async || {
        let request = apogee_proto::v1::GroupRequest { name: GROUP.into() };
        admin.clone().get_group(request).await.unwrap().into_inner().subscriptions[0].members.len()
    };
    let waiting = ReceiveMessageRequest { long_polling_timeout: seconds(20), ..push_poll() };
    let polls = join_all((0..1000).map(|_| sdk.receive(waiting.clone())));
    tokio::select! {
        _ = polls => panic!("the polls ended before they had all begun"),
        () = eventually("every poll to wait", async || members().await == 1000) => {}
    }
    eventually("every poll to end", async || members().await == 0).await;
    let sdk = Sdk::new(&broker, "other").await;
    sdk.send(message("m", |_| {})).await;
    assert_eq!(system(&sdk.receive(poll()).await[0]).delivery_attempt(), 1);
}

#[tokio::test]
async fn one_client_has_few_streams_and_the_broker_stops_with_them_open() {
    let (mut broker, sdk) = start(&[]).await;
    let mut streams = join_all((0..16).map(|_| sdk.telemetry())).await;
    assert_eq!(code(&sdk.telemetry().await.next().await.status), Code::TooManyRequests);
    let client_type = Some(ClientType::LitePushConsumer.into());
    streams[0].state(Settings { client_type, pub_sub: Some(consuming()), ..Default::default() });
    let refusal = streams[0].next().await.status.unwrap();
    assert!(refusal.code() == Code::Unsupported && refusal.message.contains("lite topics"));
    tokio::task::spawn_blocking(move || broker.stop()).await.unwrap();
    assert_eq!(streams[1].down.message().await.unwrap(), None);
}
