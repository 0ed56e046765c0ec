use bytes::Bytes;
use futures_util::{FutureExt as _, stream};
use http_body::Frame;
use http_body_util::{BodyExt as _, StreamBody};
use tonic::codec::{Codec as _, EncodeBody};

use super::*;
use crate::{codec::Codec, v1};

fn response(sizes: &[usize]) -> v1::ReadResponse {
    let run = |&size| {
        let mut batch = vec![0; size];
        fastrand::Rng::with_seed(size as u64).fill(&mut batch);
        v1::Run { offset: size as u64, batch: batch.into(), ..Default::default() }
    };
    v1::ReadResponse { runs: sizes.iter().map(run).collect(), cursors: Vec::new() }
}

fn samples() -> Vec<v1::ReadResponse> {
    [&[][..], &[1], &[200_000], &[9, 131_072, 70_000, 131_071, 300_000, 0], &[], &[40_000]]
        .map(response)
        .into()
}

fn now<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never().expect("nothing here waits")
}

fn body(frames: impl IntoIterator<Item = Bytes>) -> Body {
    let frames: Vec<_> =
        frames.into_iter().map(|data| Ok::<_, Status>(Frame::data(data))).collect();
    Body::new(StreamBody::new(stream::iter(frames)))
}

fn encoded(messages: Vec<v1::ReadResponse>) -> Bytes {
    now(respond(stream::iter(messages).map(Ok)).into_body().collect()).unwrap().to_bytes()
}

fn read_all(mut incoming: Incoming<v1::ReadResponse>) -> (Vec<v1::ReadResponse>, Code) {
    let mut messages = Vec::new();
    loop {
        match now(incoming.message()) {
            Ok(Some(message)) => messages.push(message),
            Ok(None) => return (messages, Code::Ok),
            Err(status) => return (messages, status.code()),
        }
    }
}

#[test]
fn the_bytes_are_those_that_tonic_writes() {
    let encoder = Codec::<v1::ReadResponse, v1::ReadRequest>::default().encoder();
    let tonic = EncodeBody::new_client(encoder, stream::iter(samples()).map(Ok), None, None);
    assert!(encoded(samples()) == now(tonic.collect()).unwrap().to_bytes());
}

#[test]
fn messages_arrive_whole_however_the_frames_are_cut() {
    let mut random = fastrand::Rng::with_seed(3);
    for longest in [3, 100, 20_000, 70_000, 1 << 20] {
        let mut rest = encoded(samples());
        let frames = std::iter::from_fn(|| {
            (!rest.is_empty()).then(|| rest.split_to(random.usize(..longest).min(rest.len())))
        });
        assert!(read_all(Incoming::responses(body(frames))) == (samples(), Code::Ok), "{longest}");
    }
}

#[test]
fn a_large_batch_is_never_copied_and_an_error_follows_the_messages_before_it() {
    let sent = response(&[10, 200_000, 10]);
    let responses = stream::iter([Ok(sent.clone()), Err(Status::aborted("")), Ok(sent.clone())]);
    let (got, code) = read_all(Incoming::responses(respond(responses).into_body()));
    assert_eq!((got.len(), code), (1, Code::Aborted));
    assert_eq!(got[0].runs[1].batch.as_ptr(), sent.runs[1].batch.as_ptr());
}

#[test]
fn a_request_that_is_too_large_cut_short_or_compressed_is_refused() {
    let outcome =
        |bytes: &[u8]| read_all(Incoming::requests(body([Bytes::copy_from_slice(bytes)]), 2)).1;
    assert_eq!(outcome(b"\0\0\0\0\x02\x0A\0"), Code::Ok);
    assert_eq!(outcome(b"\0\0\0\0\x03"), Code::OutOfRange);
    assert_eq!(outcome(b"\x01\0\0\0\x02\x0A\0"), Code::Unimplemented);
    for bad in [&b"\0\0"[..], b"\0\0\0\0\x02", b"\0\0\0\0\x02\x0A", b"\0\0\0\0\x02\x0A\x01"] {
        assert_eq!(outcome(bad), Code::Internal, "{bad:?}");
    }
}
