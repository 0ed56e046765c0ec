//! `POST /api/SERVICE/METHOD`: any unary call of `apogee.v1`, in protobuf's standard JSON.
//!
//! A request is turned into its gRPC form by the descriptors, and handed to the gRPC services
//! within this process with its credentials. So a new call or field needs no code here.

use std::sync::LazyLock;

use apogee_proto::v1::{self, ErrorCode};
use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::{self, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, Full};
use prost::Message as _;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, SerializeOptions, Value};
use tokio::sync::Semaphore;
use tonic::{Code, Status, service::Routes};
use tower::ServiceExt;

use super::REQUEST_TIME_MAX;
use crate::{engine::limits::abridged, grpc, node::Gate, transport::Ends};

/// The API is for operating a broker. Messages in bulk go by gRPC.
const REQUEST_BYTES_MAX: usize = 1 << 20;
/// Anything longer is translated off the threads that serve connections, a few at a time.
const INLINE_BYTES_MAX: usize = 4 << 10;
static TRANSLATIONS: Semaphore = Semaphore::const_new(2);
const NOT_POST: (StatusCode, &str) =
    (StatusCode::METHOD_NOT_ALLOWED, "every call is a POST of JSON, as with `curl --json {}`\n");
const OMITTED_MAX: usize = 16;
/// gRPC puts a flag and a length before each message.
const PREFIX_BYTES: usize = 5;

static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(apogee_proto::DESCRIPTORS).expect("the descriptors are valid")
});

pub fn routes(gate: &Gate) -> Router {
    let answer = async |State((gate, services)): State<(Gate, Routes)>, path, request| {
        call(services, path, request).await.unwrap_or_else(|status| refuse(&gate, &status))
    };
    let state = (gate.clone(), grpc::routes(gate));
    Router::new()
        .route("/api/{service}/{method}", post(answer).fallback(NOT_POST))
        .with_state(state)
}

async fn call(
    services: Routes,
    Path((service, method)): Path<(String, String)>,
    request: Request,
) -> Result<Response, Status> {
    let method = find_method(&service, &method)?;
    let (head, body) = request.into_parts();
    let omitted = match head.uri.query().map(|query| query.strip_prefix("omit=")) {
        Some(None) => {
            return Err(invalid("the only parameter is omit, as in ?omit=defaults".into()));
        }
        query => query.flatten().unwrap_or_default().to_owned(),
    };
    // No form can send this type, and a script elsewhere needs a leave that is never given.
    let kind = head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    if !kind.is_some_and(|kind| kind.to_ascii_lowercase().starts_with("application/json")) {
        return Err(invalid("send the request with `Content-Type: application/json`".into()));
    }
    let json =
        tokio::time::timeout(REQUEST_TIME_MAX, axum::body::to_bytes(body, REQUEST_BYTES_MAX));
    let json =
        json.await.map_err(|_| invalid("the request came too slowly; send it again".into()))?;
    let json = json.map_err(|_| {
        let cause = format!(
            "the request is cut short or over {REQUEST_BYTES_MAX} bytes; send large ones by gRPC"
        );
        Status::from(v1::Error::new(ErrorCode::TooLarge, cause))
    })?;

    let own = method.clone();
    let frame = translate(json, move |json| from_json(&own, json)).await?;
    let frame = forward(services, &method, &head, frame).await?;
    let json = translate(frame, move |frame| to_json(&method, frame, &omitted)).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

fn find_method(service: &str, name: &str) -> Result<MethodDescriptor, Status> {
    let found = DESCRIPTORS.get_service_by_name(&format!("apogee.v1.{service}"));
    let found = found.and_then(|service| service.methods().find(|method| method.name() == name));
    found.filter(|own| !own.is_client_streaming() && !own.is_server_streaming()).ok_or_else(|| {
        let name = abridged(&format!("{service}/{name}"));
        let cause = format!("{name:?} is no unary call; name one such as Admin/ListTopics");
        v1::Error::new(ErrorCode::NotFound, cause).into()
    })
}

async fn translate(
    input: Bytes,
    work: impl FnOnce(Bytes) -> Result<Bytes, Status> + Send + 'static,
) -> Result<Bytes, Status> {
    if input.len() <= INLINE_BYTES_MAX {
        return work(input);
    }
    let turn = TRANSLATIONS.acquire().await;
    let work = tokio::task::spawn_blocking(move || (work(input), turn).0);
    work.await.unwrap_or_else(|_| Err(crate::engine::Error::Stopping.into()))
}

fn from_json(method: &MethodDescriptor, json: Bytes) -> Result<Bytes, Status> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json).trim_ascii();
    let mut reader =
        serde_json::Deserializer::from_slice(if json.is_empty() { b"{}" } else { json });
    let message = DynamicMessage::deserialize(method.input(), &mut reader)
        .and_then(|message| reader.end().map(|()| message))
        .map_err(|cause| {
            let (cause, kind) = (abridged(&cause.to_string()), method.input());
            invalid(format!("{cause}; write the request as a {} in JSON", kind.full_name()))
        })?;
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len() as u32);
    message.encode(&mut frame).expect("a vector grows");
    Ok(frame.into())
}

/// `omitted` lists what to leave out: fields by name, and with `defaults` all that are not set.
fn to_json(method: &MethodDescriptor, frame: Bytes, omitted: &str) -> Result<Bytes, Status> {
    let mut message = DynamicMessage::decode(method.output(), frame.slice(PREFIX_BYTES..))
        .map_err(|cause| Status::internal(format!("the answer has no JSON form: {cause}")))?;
    let mut writer = serde_json::Serializer::new(Vec::new());
    let omitted: Vec<_> =
        omitted.split(',').filter(|name| !name.is_empty()).take(OMITTED_MAX).collect();
    if !omitted.is_empty() {
        clear(&mut message, &omitted);
    }
    let options = SerializeOptions::new().skip_default_fields(omitted.contains(&"defaults"));
    message.serialize_with_options(&mut writer, &options).expect("every message has a JSON form");
    Ok(writer.into_inner().into())
}

fn clear(message: &mut DynamicMessage, names: &[&str]) {
    names.iter().for_each(|name| message.clear_field_by_name(name));
    for (_, value) in message.fields_mut() {
        let values = match value {
            Value::List(values) => values.as_mut_slice(),
            value => std::slice::from_mut(value),
        };
        values.iter_mut().filter_map(Value::as_message_mut).for_each(|inner| clear(inner, names));
    }
}

async fn forward(
    services: Routes,
    method: &MethodDescriptor,
    head: &Parts,
    frame: Bytes,
) -> Result<Bytes, Status> {
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let mut request = http::Request::post(path)
        .header(header::CONTENT_TYPE, "application/grpc")
        .extension(*head.extensions.get::<Ends>().expect("the accept loop adds them"));
    if let Some(credentials) = head.headers.get(header::AUTHORIZATION) {
        request = request.header(header::AUTHORIZATION, credentials);
    }
    let request = request.body(Full::new(frame)).expect("the path is a descriptor's");
    let Ok(response) = services.oneshot(request).await;
    let (head, body) = response.into_parts();
    let body = body.collect().await?;
    match Status::from_header_map(body.trailers().unwrap_or(&head.headers)) {
        Some(status) if status.code() != Code::Ok => Err(status),
        _ => Ok(body.to_bytes()),
    }
}

fn invalid(cause: String) -> Status {
    v1::Error::new(ErrorCode::InvalidArgument, cause).into()
}

/// The nearest HTTP status to a gRPC one.
pub fn http_status(status: &Status) -> StatusCode {
    match status.code() {
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound | Code::Unimplemented => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::FailedPrecondition | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn refuse(gate: &Gate, status: &Status) -> Response {
    let code = v1::Error::from_status(status).unwrap_or_default().code();
    let mut error = serde_json::json!({"code": code.as_str_name(), "message": status.message()});
    if code == ErrorCode::NotLeader
        && let (Ok(Some(leader)), Some(own)) = (gate.leader(), gate.whereabouts())
        && leader.node != own.node
    {
        error["leaderHttpAddress"] = leader.http.as_str().into();
        error["httpAddress"] = own.http.as_str().into();
    }
    (http_status(status), Json(error)).into_response()
}
