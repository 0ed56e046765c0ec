//! Polls, receipts, order and dead letters.

use std::time::{Duration, Instant};

use apogee_proto::v1;
use prost::Message as _;

use super::*;

async fn send_plain(sdk: &Sdk, bodies: &[&str]) {
    let sent = sdk.send_all(bodies.iter().map(|body| message(body, |_| {})).collect()).await;
    assert_eq!(code(&sent.status), Code::Ok);
}

fn attempts(messages: &[Message]) -> Vec<i32> {
    messages.iter().map(|message| system(message).delivery_attempt()).collect()
}

#[tokio::test]
async fn a_stale_or_made_up_receipt_never_settles_the_delivery_of_another() {
    let (broker, sdk) = start(&[]).await;
    send_plain(&sdk, &["m"]).await;
    let stale = sdk.receive(poll()).await.remove(0);
    assert_eq!(sdk.change(&stale, 0).await, Code::Ok);
    assert_eq!(sdk.ack(&stale).await, Code::InvalidReceiptHandle, "even before it is out again");
    let other = Sdk::new(&broker, "other").await;
    let live = other.receive(poll()).await.remove(0);
    assert_eq!(system(&live).delivery_attempt(), 2);

    assert_eq!(sdk.ack(&stale).await, Code::InvalidReceiptHandle);
    assert_eq!(sdk.change(&stale, 0).await, Code::InvalidReceiptHandle);
    assert_eq!(sdk.forward(&stale).await, Code::Ok, "SDKs would repeat a refused one for ever");
    let handle = system(&live).receipt_handle();
    let mistyped = format!("{}{}", if handle.starts_with('A') { "B" } else { "A" }, &handle[1..]);
    for made_up in ["", "x", &handle[1..], &mistyped] {
        assert_eq!(sdk.ack_as(GROUP, made_up).await, Code::InvalidReceiptHandle);
    }
    assert_eq!(sdk.ack_as("another-group", handle).await, Code::InvalidReceiptHandle);

    assert_eq!(other.change(&live, 0).await, Code::Ok, "it still holds the message");
    let last = other.receive(poll()).await.remove(0);
    for _ in 0..2 {
        assert_eq!(other.ack(&last).await, Code::Ok);
    }
    assert_eq!(sdk.receive(poll()).await, []);
}

#[tokio::test]
async fn rusts_push_consumer_is_told_that_a_stale_ack_went_well_and_its_message_comes_again() {
    let (_broker, sdk) = start(&[]).await;
    let rust = sdk.with("x-mq-language", "RUST");
    send_plain(&sdk, &["m"]).await;
    let stale = rust.receive(push_poll()).await.remove(0);
    assert_eq!([rust.change(&stale, 0).await, rust.ack(&stale).await], [Code::Ok; 2]);
    assert_eq!(bodies(&rust.receive(push_poll()).await), ["m"]);
}

#[tokio::test]
async fn each_message_of_a_batch_keeps_its_own_invisible_time_and_its_first_handle() {
    let (_broker, sdk) = start(&[]).await;
    send_plain(&sdk, &["kept", "lapsing", "longer"]).await;
    let batch = sdk.receive(poll()).await;
    assert_eq!([sdk.change(&batch[2], 7200).await, sdk.change(&batch[1], 1).await], [Code::Ok; 2]);
    let again = sdk.await_some(poll()).await;
    assert_eq!((bodies(&again), attempts(&again)), (vec!["lapsing"], vec![2]));
    assert_eq!([sdk.ack(&batch[0]).await, sdk.ack(&batch[2]).await], [Code::Ok; 2]);
    for refused in [-1, 12 * 3600 + 1] {
        assert_eq!(sdk.change(&again[0], refused).await, Code::IllegalInvisibleTime);
    }
}

#[tokio::test]
async fn an_ack_counts_after_a_kill_unless_the_message_has_gone_to_another() {
    let (mut broker, sdk) = start(&[]).await;
    send_plain(&sdk, &["acked", "late", "taken"]).await;
    let batch = sdk.receive(poll()).await;
    assert_eq!(sdk.ack(&batch[0]).await, Code::Ok);
    broker.restart();
    let sdk = Sdk::new(&broker, "first").await;
    assert_eq!(sdk.ack(&batch[1]).await, Code::Ok);
    assert_eq!(bodies(&sdk.receive(poll()).await), ["taken"]);
    assert_eq!(sdk.ack(&batch[2]).await, Code::InvalidReceiptHandle);
}

#[tokio::test]
async fn acks_that_wait_for_each_other_are_durable_once_they_are_confirmed() {
    let (mut broker, sdk) = start(&[]).await;
    let java = sdk.with("x-mq-language", "JAVA");
    send_plain(&sdk, &["a", "b", "c", "unacked"]).await;
    let batch = java.receive(push_poll()).await;
    let acks = batch[..3].iter().map(|message| java.ack(message));
    assert_eq!(futures_util::future::join_all(acks).await, [Code::Ok; 3]);
    broker.restart();
    assert_eq!(bodies(&Sdk::new(&broker, "next").await.receive(poll()).await), ["unacked"]);
}

#[tokio::test]
async fn a_batch_holds_of_each_message_group_what_its_consumer_can_keep_in_order() {
    let (broker, sdk) = start(&[]).await;
    sdk.send_keyed(&["a1", "b1", "a2", "b2", "a3"]).await;
    let as_group = |name| ReceiveMessageRequest { group: resource(name), ..poll() };
    assert_eq!(bodies(&sdk.receive(as_group("unordered")).await), ["a1", "b1"]);
    assert_eq!(sdk.receive(as_group("unordered")).await, []);
    put_group(&broker, json!({"groupName": "simple", "consumeMessageOrderly": true}));
    assert_eq!(bodies(&sdk.receive(as_group("simple")).await), ["a1", "b1", "a2", "b2", "a3"]);

    put_group(&broker, json!({"consumeMessageOrderly": true}));
    let (slow, quick) = (sdk.receive(push_poll()).await, sdk.receive(push_poll()).await);
    assert_eq!((bodies(&slow), bodies(&quick)), (vec!["a1"], vec!["b1"]));
    assert_eq!(sdk.receive(push_poll()).await, []);
    assert_eq!(sdk.ack(&quick[0]).await, Code::Ok);
    assert_eq!(bodies(&sdk.receive(push_poll()).await), ["b2"]);
    assert_eq!(sdk.change(&slow[0], 3600).await, Code::Ok);
    assert_eq!(sdk.receive(push_poll()).await, [], "a nack keeps its message group blocked");
}

#[tokio::test]
async fn forwarding_a_message_leaves_the_rest_of_its_group_with_their_consumer() {
    let (broker, sdk) = start(&[]).await;
    put_group(&broker, json!({"consumeMessageOrderly": true}));
    sdk.send_keyed(&["a1", "a2"]).await;
    let batch = sdk.receive(poll()).await;
    sdk.send_keyed(&["a3"]).await;
    assert_eq!([sdk.forward(&batch[0]).await, sdk.forward(&batch[0]).await], [Code::Ok; 2]);
    assert_eq!(sdk.receive(poll()).await, []);
    assert_eq!(sdk.ack(&batch[1]).await, Code::Ok);
    assert_eq!(bodies(&sdk.receive(poll()).await), ["a3"]);

    let queue = MessageQueue { topic: resource("%DLQ%g"), ..Default::default() };
    let reading =
        ReceiveMessageRequest { message_queue: Some(queue), group: resource("audit"), ..poll() };
    let letters = sdk.receive(reading).await;
    assert_eq!((bodies(&letters), attempts(&letters)), (vec!["a1"], vec![1]));
    assert_eq!(system(&letters[0]).dead_letter_queue.as_ref().unwrap().topic, TOPIC);
}

#[tokio::test]
async fn nodes_nack_waits_as_the_group_says_and_not_as_it_asks() {
    let (_broker, sdk) = start(&[]).await;
    let node = sdk.with("x-mq-language", "HTTP");
    send_plain(&sdk, &["m"]).await;
    let (first, began) = (node.receive(push_poll()).await, Instant::now());
    assert_eq!(node.change(&first[0], 0).await, Code::Ok);
    assert_eq!(attempts(&node.await_some(push_poll()).await), [2]);
    assert!(began.elapsed() >= Duration::from_millis(990));
}

#[tokio::test]
async fn a_poll_that_is_repeated_gets_the_batch_whose_answer_was_lost() {
    let (_broker, sdk) = start(&[]).await;
    let attempt = |id: &str| ReceiveMessageRequest { attempt_id: Some(id.into()), ..push_poll() };
    assert_eq!(sdk.receive(attempt("one")).await, []);
    sdk.send_keyed(&["a1"]).await;
    assert_eq!(bodies(&sdk.receive(attempt("one")).await), ["a1"]);
    assert_eq!(sdk.receive(attempt("two")).await, []);
    let again = sdk.receive(attempt("one")).await;
    assert_eq!((bodies(&again), attempts(&again)), (vec!["a1"], vec![1]));
}

#[tokio::test]
async fn a_push_consumer_that_leaves_or_vanishes_gives_back_its_messages() {
    let (broker, leaving) = start(&[]).await;
    send_plain(&leaving, &["m"]).await;
    assert_eq!(attempts(&leaving.receive(push_poll()).await), [1]);
    leaving.terminate().await;

    let (address, (held, is_held)) = (broker.address().to_owned(), std::sync::mpsc::channel());
    // Its runtime ends with the thread, which closes its connection without a word.
    let vanishing = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _open = runtime.block_on(async {
            let channel = Channel::from_shared(format!("http://{address}")).unwrap();
            let calls = MessagingServiceClient::new(channel.connect().await.unwrap());
            let sdk = Sdk { calls, headers: vec![("x-mq-client-id", "vanishing".into())] };
            let open = sdk.introduce(consuming()).await;
            held.send(attempts(&sdk.receive(push_poll()).await)).unwrap();
            open
        });
        drop(runtime);
    });
    vanishing.join().unwrap();
    assert_eq!(is_held.recv().unwrap(), [1]);
    let began = Instant::now();
    assert_eq!(attempts(&leaving.await_some(push_poll()).await), [2]);
    assert!(began.elapsed() < Duration::from_secs(55), "its lease was not shortened");
}

#[tokio::test]
async fn a_poll_ends_before_its_deadline_and_a_faulty_one_says_what_is_wrong() {
    let (broker, sdk) = start(&[]).await;
    let hurried = sdk.with("grpc-timeout", "8S");
    let long = ReceiveMessageRequest { long_polling_timeout: seconds(8), ..poll() };
    assert_eq!(hurried.receive(long).await, []);

    let sql = |expression: &str| {
        let filter =
            FilterExpression { r#type: FilterType::Sql.into(), expression: expression.into() };
        ReceiveMessageRequest { filter_expression: Some(filter), ..poll() }
    };
    let invisible = |time| ReceiveMessageRequest { invisible_duration: seconds(time), ..poll() };
    put_group(&broker, json!({"groupName": "closed", "consumeEnable": false}));
    let group = |name| ReceiveMessageRequest { group: resource(name), ..poll() };
    let other = Sdk::new(&broker, "other").await;
    for (faulty, expected, words) in [
        (invisible(9), Code::IllegalInvisibleTime, "the invisibleTime is too small"),
        (invisible(13 * 3600), Code::IllegalInvisibleTime, "the invisibleTime is too large"),
        (sql("qty != 3"), Code::IllegalFilterExpression, "character 5"),
        (group("a b"), Code::IllegalConsumerGroup, "a b"),
        (group("closed"), Code::Forbidden, "closed for consuming"),
    ] {
        let (status, _) = other.try_receive(faulty).await;
        assert!(status.code() == expected && status.message.contains(words), "{status:?}");
    }

    assert_eq!(sdk.receive(sql("qty = 3")).await, [], "a lone consumer may change its filter");
    send_plain(&sdk, &["unwanted"]).await;
    let three = [("qty".into(), "3".into())].into();
    sdk.send(Message { user_properties: three, ..message("wanted", |_| {}) }).await;
    assert_eq!(bodies(&sdk.receive(sql("qty = 3")).await), ["wanted"]);
    let (status, _) = other.try_receive(sql("qty = 4")).await;
    assert!(status.code() == Code::BadRequest && status.message.contains("qty = 3"), "{status:?}");
}

#[tokio::test]
async fn messages_cross_to_the_other_protocols_and_back_with_every_field() {
    let (broker, sdk) = start(&[]).await;
    let born = prost_types::Timestamp { seconds: 1_700_000_000, nanos: 5_000_000 };
    let sent = Message {
        user_properties: [("region".into(), "华东".into())].into(),
        ..message("paid", |own| {
            own.tag = Some("t".into());
            own.keys = vec!["k1".into(), "k2".into()];
            own.priority = Some(4);
            own.trace_context = Some("00-trace".into());
            (own.born_timestamp, own.born_host) = (Some(born), "shop-1".into());
        })
    };
    sdk.send(sent.clone()).await;

    let mut native = broker.grpc().await;
    let pull = v1::PullRequest { topic: TOPIC.into(), ..Default::default() };
    let batch = native.pull(pull).await.unwrap().into_inner().runs.remove(0).batch;
    let properties = [("region", "华东"), ("TRACE_CONTEXT", "00-trace")];
    let expected = v1::Message {
        body: "paid".into(),
        id: "paid".into(),
        tag: "t".into(),
        keys: vec!["k1".into(), "k2".into()],
        priority: Some(4),
        properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
        born_at_ms: 1_700_000_000_005,
        born_host: "shop-1".into(),
        ..Default::default()
    };
    assert_eq!(v1::Batch::decode(batch.clone()).unwrap().messages, std::slice::from_ref(&expected));
    native
        .send(v1::SendRequest { topic: TOPIC.into(), batch, ..Default::default() })
        .await
        .unwrap();

    let mut classic = Socket::to(&broker);
    let record = classic.await_records(TOPIC, 0).remove(0).properties;
    let names =
        ["UNIQ_KEY", "TAGS", "KEYS", "_SYS_MSG_PRIORITY_", "TRACE_CONTEXT", "region", "__BORNHOST"];
    let values = names.map(|name| record[name].as_str());
    assert_eq!(values, ["paid", "t", "k1 k2", "4", "00-trace", "华东", "shop-1"]);
    let written: Vec<_> =
        names[..6].iter().map(|name| format!("{name}={}", record[*name])).collect();
    classic.send(TOPIC, "paid", &written.join(";"));

    let copies = sdk.receive(poll()).await;
    assert_eq!(copies.len(), 3);
    for (nth, copy) in copies.iter().enumerate() {
        let (own, first) = (system(copy), system(&sent));
        assert_eq!((&copy.body, &copy.user_properties), (&sent.body, &expected.properties));
        assert_eq!(
            (&own.message_id, &own.tag, &own.keys),
            (&first.message_id, &first.tag, &first.keys)
        );
        assert_eq!((own.priority, &own.trace_context), (first.priority, &first.trace_context));
        assert!(nth == 2 || (own.born_timestamp, &*own.born_host) == (Some(born), "shop-1"));
        assert_eq!(own.body_digest.as_ref().unwrap().checksum, "76E084771E78C194EFD0E2D5B8920BEA");
    }
}

#[tokio::test]
async fn a_compressed_body_arrives_plain_unless_it_is_damaged_or_swells_past_the_limit() {
    use std::io::Write;
    let (broker, sdk) = start(&["--max-message-size=64KiB"]).await;
    let zlib = |plain: &[u8]| {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };
    let labelled = message("zlib", |own| own.body_encoding = Encoding::Gzip.into());
    sdk.send(Message { body: zlib(b"text").into(), ..labelled }).await;
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(b"text").unwrap();
    let zstd = b"\x28\xb5\x2f\xfd\x20\x04\x21\x00\x00text".to_vec();
    let messages = [
        (v1::Codec::Lz4, lz4.finish().unwrap()),
        (v1::Codec::Zstd, zstd),
        (v1::Codec::Gzip, b"damaged".to_vec()),
        (v1::Codec::Zlib, zlib(&[0; 1 << 20])),
    ]
    .map(|(codec, body)| v1::Message {
        codec: codec.into(),
        body: body.into(),
        ..Default::default()
    });
    let batch = v1::Batch { messages: messages.to_vec() }.encode_to_vec().into();
    let send = v1::SendRequest { topic: TOPIC.into(), batch, ..Default::default() };
    broker.grpc().await.send(send).await.unwrap();

    let received = sdk.receive(poll()).await;
    assert_eq!(bodies(&received[..4]), ["text", "text", "text", "damaged"]);
    assert_eq!(received[4].body, messages[3].body);
    let marks = received.iter().filter_map(|own| own.user_properties.get("APOGEE_CODEC"));
    assert_eq!(marks.collect::<Vec<_>>(), ["gzip", "zlib"]);
    assert!(received.iter().all(|own| system(own).body_encoding() == Encoding::Identity));
}

#[tokio::test]
async fn a_higher_priority_goes_first() {
    let (_broker, sdk) = start(&[]).await;
    for (body, priority) in [("low", 0), ("top", 500), ("middle", 3)] {
        sdk.send(message(body, |own| own.priority = Some(priority))).await;
    }
    for (body, priority) in [("top", 500), ("middle", 3), ("low", 0)] {
        let one = sdk.receive(ReceiveMessageRequest { batch_size: 1, ..poll() }).await;
        assert_eq!((bodies(&one), system(&one[0]).priority), (vec![body], Some(priority)));
    }
}

/// Several SDKs replace their handle with the answer's, whatever its status.
#[tokio::test]
async fn a_node_that_does_not_lead_hands_the_receipt_back() {
    let host = crate::harness::own_loopback();
    let peers = format!("1={host}:7001,2={host}:7002,3={host}:7003");
    let broker = Broker::start_with(&["--node", "1", "--peers", &peers]);
    let held = message("a", |own| own.receipt_handle = Some("handle".into()));
    assert_eq!(Sdk::new(&broker, "first").await.change(&held, 30).await, Code::InternalServerError);
}
