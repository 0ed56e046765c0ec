//! Bad requests get an error with cause and remedy, store nothing, and leave the broker serving.

use futures_util::stream;

use crate::{
    harness::{Broker, in_time},
    wire::{ErrorCode::*, *},
};

fn sized(bytes: usize) -> Message {
    text("x".repeat(bytes))
}

async fn topic_names(api: &Api) -> Vec<String> {
    let topics = answer(api.admin().list_topics(ListTopicsRequest {}).await).unwrap().topics;
    topics.into_iter().map(|topic| topic.name).collect()
}

#[tokio::test]
async fn a_message_may_be_4_mib_unless_the_broker_is_told_otherwise() {
    let mut broker = Broker::start();
    let api = broker.api();
    let too_large = sending("t", [text("innocent"), sized((4 << 20) + 1)]);
    let words = ["4194305", "4194304", "--max-message-size"];
    assert_refused(api.try_send(too_large.clone()).await, TooLarge, &words);
    let unreadable = api.try_send(sending("t", [sized(17 << 20)])).await;
    assert_refused(unreadable, TooLarge, &["16777216", "--max-message-size"]);
    api.send("t", [sized(4 << 20)]).await;
    assert_eq!(api.drain(&receiving("t", "g"), 1).await[0].message, sized(4 << 20));

    broker.restart_with(&["--max-message-size", "5MiB"]);
    broker.api().try_send(too_large).await.unwrap();
    assert_eq!(broker.api().topic("t").await.messages, 3);
}

#[tokio::test]
async fn a_bad_name_is_refused_with_the_rule_and_creates_nothing() {
    let broker = Broker::start();
    let api = broker.api();
    for name in ["", "a b", "a.b", "../up", "é", "a\0", &"n".repeat(128), &"n".repeat(100_000)] {
        let refused = api.try_send(sending(name, [text("x")])).await;
        assert_refused(refused, InvalidName, &["topic name", "1 to 127"]);
        assert_refused(api.join(joining(name, "g")).await, InvalidName, &["topic name"]);
        assert_refused(
            api.join(joining("t", name)).await,
            InvalidName,
            &["group name", "1 to 120"],
        );
    }
    let forged = api.try_send(sending("%DLQ%g", [text("x")])).await;
    assert_refused(forged, InvalidArgument, &["only the broker"]);
    assert_eq!(topic_names(&api).await, [""; 0]);

    let (topic, group) = ("t".repeat(127), "g".repeat(120));
    api.send(&topic, [text("x")]).await;
    api.reject(&api.take(&receiving(&topic, &group), 1).await).await;
    api.dead_letters(&group, 1).await;
}

#[tokio::test]
async fn an_error_that_quotes_huge_input_still_reaches_the_client() {
    let broker = Broker::start();
    let (api, huge) = (broker.api(), "é".repeat(100_000));
    let mut admin = api.admin();
    let name = || huge.clone();
    let seek = SeekRequest {
        group: name(),
        topic: name(),
        to: at(start::At::Latest(true)),
        ..Default::default()
    };
    let leave = DeleteGroupRequest { name: name(), topic: name(), member: name() };
    for result in [
        api.pull(pulling(&huge, 0)).await.map(drop),
        answer(admin.get_topic(TopicRequest { name: name() }).await).map(drop),
        answer(admin.get_group(GroupRequest { name: name() }).await).map(drop),
        answer(admin.seek(seek).await).map(drop),
        answer(admin.delete_group(leave).await).map(drop),
        answer(admin.cancel_timer(CancelTimerRequest { id: name(), topic: String::new() }).await)
            .map(drop),
        answer(admin.redrive(DeadLettersRequest { group: name(), ids: vec![], all: true }).await)
            .map(drop),
    ] {
        assert_refused(result, NotFound, &["éé..."]);
    }
}

#[tokio::test]
async fn a_message_that_breaks_a_rule_refuses_its_batch_or_only_itself_if_independent() {
    let broker = Broker::start();
    let api = broker.api();
    let with_properties = |count: usize, bytes: usize| Message {
        properties: (0..count).map(|name| (name.to_string(), "v".repeat(bytes))).collect(),
        ..text("bad")
    };
    let bad = [
        (named("i".repeat(129)), "128"),
        (keyed("k".repeat(256), "bad"), "255"),
        (tagged("a|b", "bad"), "leave out '|'"),
        (tagged("a\nb", "bad"), "control character"),
        (Message { keys: vec![String::new()], ..text("bad") }, "empty"),
        (with_properties(129, 1), "128"),
        (with_properties(2, 16_000), "30720"),
        (Message { origin: Some(Origin::default()), ..text("bad") }, "only the broker"),
    ];
    for (message, word) in bad.clone() {
        let refused = api.try_send(sending("t", [text("innocent"), message])).await;
        assert_refused(refused, InvalidMessage, &[word]);
    }
    assert_eq!(topic_names(&api).await, [""; 0]);

    let mixed = bad.into_iter().enumerate().flat_map(|(index, (bad, _))| [bad, text(index)]);
    let stored =
        api.try_send(SendRequest { independent: true, ..sending("t", mixed) }).await.unwrap();
    assert!(stored.refusals.iter().map(|refusal| refusal.index).eq((0..16).step_by(2)));
    assert!(numbers(&api.stored("t").await).into_iter().eq(0..8));
}

#[tokio::test]
async fn a_malformed_batch_is_refused_whole_and_its_stream_stays_open() {
    let broker = Broker::start();
    let api = broker.api();
    let good = sending("t", [text("good")]);
    let after_good = |tail: &[u8]| SendRequest {
        batch: [&good.batch[..], tail].concat().into(),
        independent: true,
        ..good.clone()
    };
    let bad = [
        (after_good(b"\x0a\x05ab"), MalformedBatch),
        (after_good(b"\x12\x00"), MalformedBatch),
        (after_good(b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"), MalformedBatch),
        (after_good(b"\x0a\x03\x1a\x01\xff"), MalformedBatch),
        (after_good(&b"\x0a\x00".repeat(100_000)), TooLarge),
        (sending("t", []), InvalidArgument),
        (SendRequest { queue: Some(1), ..good.clone() }, NotFound),
        (SendRequest { queues: vec![1], ..good.clone() }, NotFound),
        (SendRequest { queues: vec![0, 0], ..good.clone() }, InvalidArgument),
        (SendRequest { queues: vec![0], queue: Some(0), ..good.clone() }, InvalidArgument),
    ];
    let requests: Vec<_> = bad.iter().map(|(bad, _)| bad.clone()).chain([good.clone()]).collect();
    let mut replies = answer(api.broker().send_stream(stream::iter(requests)).await).unwrap();
    let mut next =
        async || match in_time("a reply", replies.message()).await.unwrap().unwrap().result {
            Some(send_reply::Result::Error(error)) => Err(error),
            _ => Ok(()),
        };
    for (_, code) in bad {
        assert_refused(next().await, code, &["; "]);
    }
    next().await.unwrap();
    assert_eq!(bodies(&api.stored("t").await), ["good"]);
}

#[tokio::test]
async fn a_garbled_batch_is_refused_or_else_can_be_delivered_and_dead_lettered() {
    let mut broker = Broker::start();
    let api = broker.api();
    let full = Message {
        tag: "tag".into(),
        keys: vec!["key".into()],
        properties: [("name".into(), "value".into())].into(),
        flag: -1,
        born_at_ms: 1,
        ..named("id")
    };
    let (whole, mut random) = (sending("t", [full.clone(), full]), fastrand::Rng::with_seed(1));
    let garbled = (0..1500).map(|_| {
        let mut batch = whole.batch.to_vec();
        for _ in 0..random.u8(1..3) {
            let place = random.usize(..batch.len());
            batch[place] =
                if random.bool() { random.u8(..) } else { batch[place] ^ 1 << random.u8(..8) };
        }
        SendRequest { batch: batch.into(), ..whole.clone() }
    });
    let requests = stream::iter(garbled.collect::<Vec<_>>());
    let mut replies = answer(api.broker().send_stream(requests).await).unwrap();
    let mut refused = 0;
    while let Some(reply) = in_time("a reply", replies.message()).await.unwrap() {
        refused += usize::from(matches!(reply.result, Some(send_reply::Result::Error(_))));
    }
    assert!((100..1400).contains(&refused), "{refused} were refused");

    broker.restart();
    let api = broker.api();
    let request = ReceiveRequest {
        order: Order::None.into(),
        filter: sql("id IS NULL"),
        ..receiving("t", "g")
    };
    let received = api.try_receive(&ReceiveRequest { wait_ms: LONG_MS, ..request }).await.unwrap();
    api.reject(&received).await;
    api.dead_letters("g", received.len() as u64).await;
    assert!(api.stored("t").await.len() >= received.len());
}

#[tokio::test]
async fn an_unknown_receipt_is_refused_and_finishes_nothing() {
    let (broker, other) = (Broker::start(), Broker::start());
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", (0..3).map(text)).await;
    let mut member = api.join(Join { prefetch: 1, ..joining("t", "g") }).await.unwrap();
    let streamed = member.take(1).await.remove(0).answer(Outcome::Ack);
    let held = api.take(&request, 2).await;

    let receipt = &held[1].receipt;
    for garbled in ["", "nonsense", &receipt[1..], &receipt.to_lowercase(), &receipt.repeat(2)] {
        let items = [held[0].clone(), Item { receipt: garbled.into(), ..Item::default() }];
        assert_refused(api.ack(&items).await, UnknownReceipt, &["exactly as it was received"]);
        assert_refused(api.renew(&items, 0).await, UnknownReceipt, &[]);
    }
    assert_refused(api.ack(&[]).await, InvalidArgument, &["no receipts"]);
    other.api().send("t", (0..3).map(text)).await;
    let foreign = other.api().take(&request, 3).await;
    api.ack(&foreign).await.unwrap_err();

    for invented in [
        Answer { lease: 7, ..streamed },
        Answer { lease: u64::MAX, ..streamed },
        Answer { queue: 1, ..streamed },
        Answer { count: 0, ..streamed },
        Answer { count: u32::MAX, ..streamed },
        Answer { offset: u64::MAX, ..streamed },
    ] {
        assert_refused(member.settle(vec![invented], vec![]).await, UnknownReceipt, &[]);
    }
    let unknown_outcome = Answer { outcome: 99, ..streamed };
    assert_refused(member.settle(vec![unknown_outcome], vec![]).await, InvalidArgument, &["99"]);
    assert_eq!(api.progress("g").await.lag, 3);
}

#[tokio::test]
async fn a_setting_out_of_range_is_refused_with_the_range_and_creates_nothing() {
    let broker = Broker::start();
    let (api, join) = (broker.api(), joining("t", "g"));
    for (join, word) in [
        (Join { lease_ms: 9, ..join.clone() }, "10ms to 12h"),
        (Join { lease_ms: u64::MAX, ..join.clone() }, "10ms to 12h"),
        (Join { prefetch: 65_537, ..join.clone() }, "65536"),
        (Join { prefetch_bytes: u64::MAX, ..join.clone() }, "268435456"),
        (Join { client: "c".repeat(256), ..join.clone() }, "255"),
        (Join { order: 99, ..join.clone() }, "99"),
    ] {
        assert_refused(api.join(join).await, InvalidArgument, &[word]);
    }
    let patient = ReceiveRequest { wait_ms: u64::MAX, ..receiving("t", "g") };
    assert_refused(api.try_receive(&patient).await, InvalidArgument, &["5m"]);
    for queues in [0, 65_537] {
        let settings = Some(TopicSettings { queues: Some(queues), ..Default::default() });
        let created =
            api.admin().create_topic(PutTopicRequest { name: "t".into(), settings }).await;
        assert_refused(answer(created), InvalidArgument, &["1 to 65536"]);
    }
    for (settings, word) in [
        (GroupSettings { backoff_ms: vec![1; 65], ..Default::default() }, "64"),
        (GroupSettings { backoff_ms: vec![u64::MAX], ..Default::default() }, "12h"),
        (GroupSettings { order: 99, ..Default::default() }, "99"),
    ] {
        let request = PutGroupRequest { name: "g".into(), settings: Some(settings) };
        assert_refused(answer(api.admin().create_group(request).await), InvalidArgument, &[word]);
    }
    assert_eq!(topic_names(&api).await, [""; 0]);
}

#[tokio::test]
async fn the_largest_times_mean_never_and_break_nothing() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.add_topic("t", TopicSettings { ttl_ms: Some(u64::MAX), ..Default::default() }).await;
    let at_the_end = Message { expiry: Some(message::Expiry::ExpireAtMs(u64::MAX)), ..text(1) };
    api.send("t", [expiring(u64::MAX, text(0)), at_the_end]).await;
    let transaction = Some(Transaction { producer_group: "p".into(), check_after_ms: u64::MAX });
    let sequence =
        Some(Sequence { producer: "p".into(), number: u64::MAX, oldest_unconfirmed: u64::MAX });
    api.try_send(SendRequest { transaction, sequence, ..sending("t", [text(2)]) }).await.unwrap();

    broker.restart();
    let api = broker.api();
    assert_eq!(numbers(&api.drain(&receiving("t", "g"), 2).await), [0, 1]);
    assert_eq!(api.topic("t").await.open_transactions, 1);
}

#[tokio::test]
async fn a_subscription_must_begin_with_one_join() {
    let broker = Broker::start();
    let api = broker.api();
    let join = subscribe_request::Kind::Join(joining("t", "g"));
    let settle = subscribe_request::Kind::Settle(Settle::default());
    for (kinds, word) in [(vec![settle], "must be a join"), (vec![join.clone(), join], "once")] {
        let requests =
            stream::iter(kinds.into_iter().map(|kind| SubscribeRequest { kind: Some(kind) }));
        let read_all = async {
            let mut responses = answer(api.broker().subscribe(requests).await)?;
            while responses.message().await.map_err(failure)?.is_some() {}
            Ok(())
        };
        assert_refused(in_time("the stream ends", read_all).await, InvalidArgument, &[word]);
    }
}
