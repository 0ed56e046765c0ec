//! The stream on which a client states its settings, learns the broker's, and is asked questions.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use apogee_proto::rocketmq::{
    ClientType, Code, CustomizedBackoff, ExponentialBackoff, Metric, Publishing, RetryPolicy,
    Settings, Subscription, TelemetryCommand, retry_policy::Strategy, settings::PubSub,
    telemetry_command::Command,
};
use bytes::Bytes;
use tokio::{sync::mpsc, time::Instant};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    call::{Call, Sdk},
    clients::Client,
    outbound::span,
    receive::{BATCH_MAX, POLL_MAX},
    routes,
    status::{self, Answer, Refusal},
    transactions,
    wire::{self, Frames, Reply},
};
use crate::engine::access::Need;

/// How many frames may wait for a client that does not read. A question holds a whole message.
const UNSENT_MAX: usize = 2;
/// Some SDKs write nothing for five minutes after they reopen a stream.
const SILENCE_MAX: Duration = Duration::from_mins(11);
/// Node's SDK listens for its settings only once all its routes have come, so it may miss them.
const REPEATS_AFTER_ROUTE: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(100)];
const NODE_TAKES_SECONDS_FOR_MS: RangeInclusive<[u32; 3]> = [1, 0, 0]..=[1, 0, 8];

const SEND_ATTEMPTS: i32 = 3;
const SEND_BACKOFF_MS: [u64; 2] = [10, 1000];

pub(super) fn open(call: Call, frames: Frames) -> Answer<Reply> {
    let (client, (stream, unsent)) = (call.client()?, mpsc::channel(UNSENT_MAX));
    client.attach(stream.clone())?;
    tokio::spawn(async move {
        let broken = tokio::select! {
            ended = converse(&call, &client, frames, &stream) => ended
                .map_err(|refusal| stream.try_send(refuse(refusal)))
                .is_err(),
            () = stream.closed() => true,
            () = fall_silent(&client) => false,
            _ = call.caller.ended() => false,
        };
        // Rust's SDK drops streams as it goes, and may not call again for 30 s.
        if client.detach(&stream) && broken && call.sdk() != Sdk::Rust {
            call.caller.doubt(&client.attendee);
        }
    });
    Ok(Reply::stream(ReceiverStream::new(unsent)))
}

async fn fall_silent(client: &Client) {
    while let Some(left) = SILENCE_MAX.checked_sub(client.silence()) {
        tokio::time::sleep(left).await;
    }
}

/// Answers settings until the client ends its side.
async fn converse(
    call: &Call,
    client: &Arc<Client>,
    mut frames: Frames,
    stream: &mpsc::Sender<Bytes>,
) -> Answer<()> {
    let (mut last_answer, mut repeats) = (None, Vec::new());
    loop {
        let next_repeat = repeats.last().copied();
        let answer = tokio::select! {
            frame = frames.next() => {
                let Some(frame) = frame? else { return Ok(()) };
                let Some(Command::Settings(own)) = wire::decode::<TelemetryCommand>(frame)?.command
                else {
                    continue;
                };
                call.caller.hear(&call.client()?.attendee);
                let answer = settle(call, client, own).await.map_or_else(refuse, |settings| {
                    let (status, command) = (Some(status::ok()), Some(Command::Settings(settings)));
                    wire::frame(&TelemetryCommand { status, command })
                });
                last_answer = (call.sdk() == Sdk::Node).then(|| answer.clone());
                answer
            }
            () = client.routed.notified(), if last_answer.is_some() => {
                repeats = REPEATS_AFTER_ROUTE.map(|pause| Instant::now() + pause).into();
                continue;
            }
            () = tokio::time::sleep_until(next_repeat.unwrap_or_else(Instant::now)),
                if next_repeat.is_some() =>
            {
                repeats.pop();
                last_answer.clone().expect("only an answer is repeated")
            }
        };
        // The caller sees for itself that a stream has closed.
        let _ = stream.send(answer).await;
    }
}

fn refuse(refusal: Refusal) -> Bytes {
    wire::frame(&TelemetryCommand { status: Some(refusal.into()), command: None })
}

/// The client's settings, with those that are the broker's to choose filled in.
async fn settle(call: &Call, client: &Client, mut settings: Settings) -> Answer<Settings> {
    if let ClientType::LitePushConsumer | ClientType::LiteSimpleConsumer = settings.client_type() {
        return Err(Refusal::lite());
    }
    settings.backoff_policy = Some(match &mut settings.pub_sub {
        Some(PubSub::Publishing(publishing)) => settle_producer(call, publishing),
        Some(PubSub::Subscription(subscription)) => {
            settle_consumer(call, client, subscription).await?
        }
        None => {
            let cause =
                "the settings are neither a producer's nor a consumer's; fill in one of them";
            return Err(Refusal::new(Code::UnrecognizedClientType, cause));
        }
    });
    settings.metric = Some(Metric { on: false });
    Ok(settings)
}

fn settle_producer(call: &Call, publishing: &mut Publishing) -> RetryPolicy {
    for resource in &publishing.topics {
        let Ok(name) = call.topic(Some(resource)) else { continue };
        let topic = call.caller.look(Need::Send(&name), |own| Some(own.find_topic(&name)?.id()));
        if let Ok(Some(topic)) = topic {
            transactions::listen(call, topic, resource, false);
        }
    }
    publishing.max_body_size = call.caller.settings().message_bytes_max as i32;
    // C#'s routes may leave out a type that the topic takes. The broker checks in any case.
    publishing.validate_message_type = call.sdk() != Sdk::CSharp;
    RetryPolicy { max_attempts: SEND_ATTEMPTS, strategy: Some(doubling(call, &SEND_BACKOFF_MS)) }
}

async fn settle_consumer(
    call: &Call,
    client: &Client,
    subscription: &mut Subscription,
) -> Answer<RetryPolicy> {
    let name = call.group(subscription.group.as_ref())?;
    let need = Need::Member(&name);
    let group = match call.caller.look(need, |ledger| ledger.find_group(&name).cloned())? {
        Some(group) => group,
        None => {
            call.caller.perform(need, |sequencer| sequencer.ensure_group(&name).cloned()).await?
        }
    };
    // Rust's SDK does not ask the broker whether to keep order. It says whether it does.
    let own = subscription.fifo.filter(|_| call.sdk() == Sdk::Rust);
    subscription.fifo = Some(*client.fifo.get_or_init(|| own.unwrap_or(routes::is_fifo(&group))));
    subscription.receive_batch_size = Some(BATCH_MAX);
    subscription.long_polling_timeout = Some(span(POLL_MAX.as_millis() as u64));
    // Node's SDK reads only the first kind of back-off. Python's reads only the second, and drops
    // fractions of a second, which would leave a short pause none at all.
    let unit_ms = if call.sdk() == Sdk::Python { 1000 } else { 1 };
    let strategy = match call.sdk() {
        Sdk::Node => doubling(call, &group.backoff_ms),
        _ => Strategy::CustomizedBackoff(CustomizedBackoff {
            next: group.backoff_ms.iter().map(|ms| span(ms.next_multiple_of(unit_ms))).collect(),
        }),
    };
    let max_attempts = i32::try_from(group.max_attempts).ok().filter(|&limit| limit > 0);
    Ok(RetryPolicy { max_attempts: max_attempts.unwrap_or(i32::MAX), strategy: Some(strategy) })
}

/// A back-off that doubles from the first of `steps_ms` to the last.
fn doubling(call: &Call, steps_ms: &[u64]) -> Strategy {
    // A FIFO consumer of these releases would spend hours' worth of attempts in seconds.
    let misreads = call.sdk() == Sdk::Node && NODE_TAKES_SECONDS_FOR_MS.contains(&call.version());
    let scale = if misreads { 1000 } else { 1 };
    let [initial, max] = [steps_ms.first(), steps_ms.last()].map(|ms| Some(span(ms? * scale)));
    Strategy::ExponentialBackoff(ExponentialBackoff { initial, max, multiplier: 2.0 })
}
