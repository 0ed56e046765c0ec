//! Routes, settings, sends and transactions.

use apogee_proto::rocketmq::{
    TransactionResolution::{Commit, Rollback, Unspecified},
    retry_policy::Strategy,
};

use super::*;

fn half(body: &str) -> Message {
    message(body, |own| own.message_type = MessageType::Transaction.into())
}

fn due_in(seconds: i64) -> Option<prost_types::Timestamp> {
    let now = prost_types::Timestamp::from(std::time::SystemTime::now());
    Some(prost_types::Timestamp { seconds: now.seconds + seconds, nanos: 0 })
}

#[tokio::test]
async fn a_route_leads_to_the_address_that_the_client_used() {
    let (broker, sdk) = start(&[]).await;
    let address = |host: &str, port| Address { host: host.into(), port };
    let routed = async |asked| {
        let queue = sdk.route(TOPIC, asked).await.message_queues.remove(0);
        assert_eq!(queue.permission(), Permission::ReadWrite);
        queue.broker.unwrap().endpoints.unwrap()
    };
    let addresses = vec![address("mq.example.com", 18081), address("other.example.com", 1)];
    let mapped = routed(Some(Endpoints { scheme: 0, addresses: addresses.clone() })).await;
    assert_eq!(
        (mapped.scheme(), &mapped.addresses[..]),
        (AddressScheme::DomainName, &addresses[..1])
    );
    let (host, port) = broker.address().split_once(':').unwrap();
    let own = routed(None).await;
    assert_eq!(own.scheme(), AddressScheme::IPv4);
    assert_eq!(own.addresses, [address(host, port.parse().unwrap())]);

    for (topic, expected) in [
        ("absent", Code::TopicNotFound),
        ("a b", Code::IllegalTopic),
        ("", Code::IllegalTopic),
        ("rmq_sys_own", Code::IllegalTopic),
    ] {
        assert_eq!(code(&sdk.route(topic, None).await.status), expected, "{topic}");
    }
    let nameless = Sdk { headers: Vec::new(), ..sdk.clone() };
    assert_eq!(code(&nameless.route(TOPIC, None).await.status), Code::ClientIdRequired);
}

#[tokio::test]
async fn each_sdk_is_told_the_groups_settings_in_a_form_that_it_reads() {
    let (broker, sdk) = start(&["--max-message-size=1MiB"]).await;
    let policy = json!({"type": "CUSTOMIZED", "customizedRetryPolicy": {"next": [3000, 7000]}});
    let settings =
        json!({"consumeMessageOrderly": true, "retryMaxTimes": 2, "groupRetryPolicy": policy});
    put_group(&broker, settings);

    let (_, told) = sdk.introduce(producing()).await;
    let Some(PubSub::Publishing(publishing)) = told.pub_sub else { panic!() };
    assert_eq!((publishing.max_body_size, publishing.validate_message_type), (1 << 20, true));
    assert!(matches!(told.backoff_policy.unwrap().strategy, Some(Strategy::ExponentialBackoff(_))));

    let (_, told) = sdk.introduce(consuming()).await;
    let Some(PubSub::Subscription(own)) = told.pub_sub else { panic!() };
    assert_eq!(
        (own.fifo(), own.receive_batch_size(), own.long_polling_timeout),
        (true, 32, seconds(20))
    );
    let next = [3, 7].into_iter().filter_map(seconds).collect();
    let strategy = Some(Strategy::CustomizedBackoff(CustomizedBackoff { next }));
    assert_eq!(told.backoff_policy, Some(RetryPolicy { max_attempts: 3, strategy }));

    let node = Sdk::new(&broker, "node").await.with("x-mq-language", "HTTP");
    let (mut telemetry, told) = node.introduce(consuming()).await;
    let doubling = ExponentialBackoff { initial: seconds(3), max: seconds(7), multiplier: 2.0 };
    let strategy = told.backoff_policy.clone().unwrap().strategy;
    assert_eq!(strategy, Some(Strategy::ExponentialBackoff(doubling)));
    node.route(TOPIC, None).await;
    assert_eq!(telemetry.next().await.command, Some(Command::Settings(told)), "it is told again");
}

#[tokio::test]
async fn each_faulty_message_is_refused_under_its_own_code_and_takes_its_batch_with_it() {
    let (_broker, sdk) = start(&["--max-message-size=1KiB"]).await;
    let with = |edit: fn(&mut SystemProperties)| message("m", edit);
    let properties = |pairs: Vec<(String, String)>| Message {
        user_properties: pairs.into_iter().collect(),
        ..with(|_| {})
    };
    let property = |name: &str, value: &str| properties(vec![(name.into(), value.into())]);
    let body = |bytes| Message { body: vec![0; bytes].into(), ..with(|_| {}) };
    let faults = [
        (Code::MessageBodyEmpty, body(0)),
        (Code::MessageBodyTooLarge, body(1025)),
        (Code::IllegalMessageId, with(|own| own.message_id = " ".into())),
        (Code::IllegalMessageTag, with(|own| own.tag = Some("a|b".into()))),
        (Code::IllegalMessageTag, with(|own| own.tag = Some("a\n".into()))),
        (Code::IllegalMessageKey, with(|own| own.keys = vec![String::new()])),
        (Code::IllegalMessageGroup, with(|own| own.message_group = Some("g".repeat(64)))),
        (Code::IllegalMessagePropertyKey, property("TAGS", "x")),
        (Code::IllegalMessagePropertyKey, property("__SHARDINGKEY", "x")),
        (Code::IllegalMessagePropertyKey, property("note", "\u{1}")),
        (Code::MessagePropertiesTooLarge, property("note", &"x".repeat(16 << 10))),
        (
            Code::MessagePropertiesTooLarge,
            properties((0..129).map(|n| (n.to_string(), "x".into())).collect()),
        ),
        (Code::MessagePropertiesTooLarge, with(|own| own.keys = vec![String::new(); 100_000])),
        (Code::IllegalDeliveryTime, with(|own| own.delivery_timestamp = due_in(1 << 40))),
        (Code::BadRequest, with(|own| own.priority = Some(-1))),
        (Code::BadRequest, Message { topic: resource("other"), ..with(|_| {}) }),
        (Code::Unsupported, with(|own| own.lite_topic = Some("session".into()))),
    ];
    for (nth, (expected, faulty)) in faults.into_iter().enumerate() {
        let refused = sdk.send_all(vec![message("good", |_| {}), faulty]).await;
        assert_eq!(code(&refused.status), expected, "fault {nth}: {refused:?}");
    }
    assert_eq!(code(&sdk.send_all(Vec::new()).await.status), Code::BadRequest);
    let astray = Message { topic: resource("absent"), ..with(|_| {}) };
    assert_eq!(code(&sdk.send_all(vec![astray]).await.status), Code::TopicNotFound);
    assert_eq!(sdk.receive(poll()).await, []);
}

#[tokio::test]
async fn a_topic_takes_the_type_that_mqadmin_gave_it() {
    use MessageType::{Delay, Fifo, Normal, Priority, Transaction};
    let (broker, sdk) = start(&[]).await;
    let samples = [
        (Normal, message("m", |_| {})),
        (Fifo, message("m", |own| own.message_group = Some("k".into()))),
        (Delay, message("m", |own| own.delivery_timestamp = due_in(60))),
        (Transaction, half("m")),
        (Priority, message("m", |own| own.priority = Some(3))),
    ];
    for (topic, attributes, accepted) in [
        ("plain", "", &[Normal][..]),
        ("fifo", "+message.type=FIFO", &[Fifo]),
        ("ranked", "+message.type=PRIORITY", &[Priority]),
        ("mixed", "+message.type=MIXED", &[Normal, Fifo, Delay, Transaction]),
        (TOPIC, "", &[Normal, Fifo, Delay, Transaction, Priority]),
    ] {
        put_topic(&broker, topic, attributes);
        let queues = sdk.route(topic, None).await.message_queues;
        assert_eq!(queues[3].accept_message_types().collect::<Vec<_>>(), accepted);
        for (kind, sample) in samples.clone() {
            let sent = sdk.send_all(vec![Message { topic: resource(topic), ..sample }]).await;
            let expected = if accepted.contains(&kind) {
                Code::Ok
            } else {
                Code::MessagePropertyConflictWithType
            };
            assert_eq!(code(&sent.status), expected, "{kind:?} to {topic}");
        }
    }
    let older = sdk.with("x-mq-language", "JAVA").with("x-mq-client-version", "5.0.7");
    assert_eq!(older.route(TOPIC, None).await.message_queues[0].accept_message_types.len(), 4);
    let sharp = sdk.with("x-mq-language", "DOTNET").with("x-mq-client-version", "5.2.0");
    assert_eq!(sharp.route(TOPIC, None).await.message_queues[0].accept_message_types.len(), 4);
    let told = sharp.introduce(producing()).await.1.pub_sub;
    assert!(matches!(told, Some(PubSub::Publishing(own)) if !own.validate_message_type));
    put_topic(&broker, "lite", "+message.type=LITE");
    assert!(sdk.route("lite", None).await.status.unwrap().message.contains("lite topics"));
}

#[tokio::test]
async fn a_retried_send_is_stored_once_even_across_a_kill() {
    let (mut broker, sdk) = start(&[]).await;
    let batch = || vec![message("a", |_| {}), message("b", |_| {})];
    let (first, opened) = (sdk.send_all(batch()).await, sdk.send(half("c")).await);
    let entries: Vec<_> = first.entries.iter().map(|own| (&*own.message_id, own.offset)).collect();
    assert_eq!(entries, [("a", 0), ("b", 1)]);
    broker.restart();
    let sdk = Sdk::new(&broker, "first").await;
    assert_eq!((sdk.send_all(batch()).await, sdk.send(half("c")).await), (first, opened.clone()));
    assert_eq!(sdk.end(&opened.transaction_id, Commit).await, Code::Ok);
    assert_eq!(bodies(&sdk.receive(poll()).await), ["a", "b", "c"]);
}

#[tokio::test]
async fn only_a_pending_message_is_recalled_and_only_by_its_own_handle() {
    let (broker, sdk) = start(&[]).await;
    broker.cli(&["topic", "add", "other"]).succeeds();
    let recall = async |topic, handle: &str| {
        let request = RecallMessageRequest { topic: resource(topic), recall_handle: handle.into() };
        sdk.calls.clone().recall_message(sdk.request(request)).await.unwrap().into_inner()
    };
    let pending =
        || broker.cli(&["topic", "info", TOPIC, "--json"]).json()["pending_timers"].clone();
    let later = sdk.send(message("later", |own| own.delivery_timestamp = due_in(3600))).await;
    assert_eq!(code(&recall("other", &later.recall_handle).await.status), Code::BadRequest);
    assert_eq!(code(&recall(TOPIC, "later").await.status), Code::BadRequest);
    assert_eq!(pending(), 1);
    assert_eq!(recall(TOPIC, &later.recall_handle).await.message_id, "later");
    assert_eq!(pending(), 0);

    let past = due_in(-5);
    assert_eq!(
        sdk.send(message("past", |own| own.delivery_timestamp = past)).await.recall_handle,
        ""
    );
    assert_eq!(system(&sdk.await_some(poll()).await[0]).delivery_timestamp, past);
}

#[tokio::test]
async fn the_first_decision_is_final_and_an_unknown_one_is_none() {
    let (_broker, sdk) = start(&[]).await;
    let (kept, dropped) = (sdk.send(half("kept")).await, sdk.send(half("dropped")).await);
    for (id, resolution, expected) in [
        (&*kept.transaction_id, Unspecified, Code::Ok),
        (&kept.transaction_id, Commit, Code::Ok),
        (&kept.transaction_id, Commit, Code::Ok),
        (&dropped.transaction_id, Rollback, Code::Ok),
        (&dropped.transaction_id, Commit, Code::BadRequest),
        ("kept", Commit, Code::InvalidTransactionId),
    ] {
        assert_eq!(sdk.end(id, resolution).await, expected);
    }
    assert_eq!(bodies(&sdk.receive(poll()).await), ["kept"]);
}

#[tokio::test]
async fn the_sender_is_asked_first_and_no_check_is_spent_while_nobody_listens() {
    let flags = ["--check-after=10ms", "--check-interval=10ms", "--max-checks=1"];
    let (broker, sender) = start(&flags).await;
    let (mut bystander, _) = Sdk::new(&broker, "bystander").await.introduce(producing()).await;
    let (mut own, _) = sender.introduce(producing()).await;
    for nth in 0..8 {
        let sent = sender.send(half(&format!("own {nth}"))).await;
        assert_eq!(own.question().await.transaction_id, sent.transaction_id);
    }
    sender.terminate().await;
    let orphan = Sdk::new(&broker, "gone").await.send(half("orphan")).await;
    assert_eq!(bystander.question().await.transaction_id, orphan.transaction_id);

    // By the time another topic's later transaction is asked about, this one was passed over.
    broker.cli(&["topic", "add", "unheard"]).succeeds();
    let gone = Sdk::new(&broker, "gone").await;
    gone.send(Message { topic: resource("unheard"), ..half("unheard") }).await;
    gone.send(half("marker")).await;
    assert_eq!(bodies(&[bystander.question().await.message.unwrap()]), ["marker"]);
    let topics = resource("unheard").into_iter().collect();
    bystander.state(Settings {
        pub_sub: Some(PubSub::Publishing(Publishing { topics, ..Default::default() })),
        ..Default::default()
    });
    bystander.next().await;
    assert_eq!(bodies(&[bystander.question().await.message.unwrap()]), ["unheard"]);
}

#[tokio::test]
async fn a_namespace_is_the_prefix_that_classic_clients_use() {
    let (broker, sdk) = start(&[]).await;
    broker.cli(&["topic", "add", "shop%orders"]).succeeds();
    let topic = Some(Resource { resource_namespace: "shop".into(), name: TOPIC.into() });
    sdk.send(Message { topic, ..message("m", |_| {}) }).await;
    assert_eq!(sdk.receive(poll()).await, []);
    let received = sdk.with("x-mq-namespace", "shop").receive(poll()).await;
    assert_eq!((bodies(&received), &received[0].topic), (vec!["m"], &resource(TOPIC)));
    broker.cli(&["group", "info", "shop%g"]).succeeds();
}
