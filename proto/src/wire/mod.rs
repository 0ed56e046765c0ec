//! gRPC's framing for the streams that carry batches, shared by the broker and the SDK.
//!
//! Tonic copies each message into a buffer of its own, on the way out and again on the way in. Here
//! a large batch goes to HTTP/2 as the bytes that it is, and arrives as a slice of the frame that
//! brought it. On the wire nothing differs, so either end may be any gRPC library.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;

use prost::Message;
use tonic::{
    Code, Status,
    body::Body,
    client::GrpcService,
    codegen::{
        http,
        tokio_stream::{Stream, StreamExt as _},
    },
    metadata::GRPC_CONTENT_TYPE,
};

pub use self::incoming::Incoming;
use self::outgoing::Outgoing;
pub use crate::codec::Lists;

pub const SEND_STREAM: &str = "/apogee.v1.Broker/SendStream";
pub const SUBSCRIBE: &str = "/apogee.v1.Broker/Subscribe";
pub const READ: &str = "/apogee.v1.Broker/Read";

/// A message follows a byte that says whether it is compressed, and its length.
const HEADER_BYTES: usize = 5;

/// Calls the method at `path`. The broker bounds its own answers, so any size is taken.
pub async fn call<T: Message + 'static, U>(
    mut transport: impl GrpcService<
        Body,
        ResponseBody: tonic::codegen::Body<
            Data = bytes::Bytes,
            Error: Into<tonic::codegen::StdError>,
        > + Send
                          + 'static,
    >,
    path: &'static str,
    requests: impl Stream<Item = T> + Send + 'static,
) -> Result<Incoming<U>, Status> {
    let request = http::Request::post(path)
        .version(http::Version::HTTP_2)
        .header(http::header::TE, "trailers")
        .header(http::header::CONTENT_TYPE, GRPC_CONTENT_TYPE)
        .body(Body::new(Outgoing::requests(requests.map(Ok))))
        .expect("the path and the headers are valid");
    let ready = std::future::poll_fn(|context| transport.poll_ready(context)).await;
    ready.map_err(|error| Status::from_error(error.into()))?;
    let response =
        transport.call(request).await.map_err(|error| Status::from_error(error.into()))?;
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() != Code::Ok => Err(status),
        _ if response.status() != http::StatusCode::OK => {
            Err(Status::unavailable(format!("a proxy answered with {}", response.status())))
        }
        _ => Ok(Incoming::responses(Body::new(response.into_body()))),
    }
}

/// The answer to a call. The first error among `responses` ends it, as its status.
pub fn respond<T: Message>(
    responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> http::Response<Body> {
    let mut response = http::Response::new(Body::new(Outgoing::responses(responses)));
    response.headers_mut().insert(http::header::CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}
