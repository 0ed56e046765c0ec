use apogee_client::{ErrorCode, proto as v1};
use prost::Message as _;

use super::{Secured, code_of};
use crate::harness::{Process, eventually, in_time};

/// `shop` sends orders, and `bill` consumes them. Neither has any right to `pay` or `payroll`.
fn start(flags: &[&str]) -> Secured {
    let own = Secured::start(flags);
    own.add("shop", "--send orders*");
    own.add("bill", "--consume orders --group bill*");
    own.cli("ada", "send pay salary --key k").succeeds();
    own.cli("shop", "send orders first --key k").succeeds();
    own.cli("ada", "consume orders --group payroll --count 1").succeeds();
    own
}

fn receive(topic: &str, group: &str) -> v1::ReceiveRequest {
    let (topic, group) = (topic.into(), group.into());
    v1::ReceiveRequest { topic, group, wait_ms: 60_000, ..Default::default() }
}

#[tokio::test]
async fn every_call_needs_credentials() {
    let own = Secured::start(&[]);
    let files = prost_types::FileDescriptorSet::decode(apogee_proto::DESCRIPTORS).unwrap().file;
    let native = files.iter().filter(|file| file.package() == "apogee.v1");
    let (mut grpc, mut calls) = (tonic::client::Grpc::new(own.broker.channel().await), 0);
    for service in native.flat_map(|file| &file.service) {
        for method in &service.method {
            let path = format!("/apogee.v1.{}/{}", service.name(), method.name());
            grpc.ready().await.unwrap();
            let codec = tonic_prost::ProstCodec::<(), ()>::default();
            let call = grpc.unary(tonic::Request::new(()), path.parse().unwrap(), codec);
            match call.await.map(drop).map_err(|status| status.code()) {
                Err(tonic::Code::Unauthenticated) => calls += 1,
                // A lone broker has no peers.
                Err(tonic::Code::Unimplemented) => {}
                answer => panic!("{path}: {answer:?}"),
            }
        }
    }
    assert!(calls > 35);
}

#[test]
fn a_user_may_do_what_its_rights_name_and_nothing_else() {
    let own = start(&[]);
    own.add("keeper", "--admin-topic orders* --admin-group bill*");
    own.add("watcher", "--monitor");
    let commands = [
        ("send orders-eu x", "shop keeper"),
        ("send pay x", ""),
        ("consume orders --count 1", "bill keeper"),
        ("consume pay --count 1", ""),
        ("consume orders --group billing --idle 1ms", "bill keeper"),
        ("consume orders --group payroll --idle 1ms", ""),
        ("consume pay --group billing --idle 1ms", ""),
        ("consume %DLQ%payroll --idle 1ms", ""),
        ("message find orders --key k", "bill keeper"),
        ("message find --key k", ""),
        ("topic info orders", "shop bill keeper watcher"),
        ("topic info pay", "watcher"),
        ("topic edit orders --queues 2", "keeper"),
        ("topic purge pay --force", ""),
        ("topic add other", ""),
        ("group info payroll", "watcher"),
        ("group edit billing --lease 1m", "keeper"),
        ("group seek billing orders --to earliest --force", "bill keeper"),
        ("group seek payroll orders --to latest --force", ""),
        ("group rm payroll --force", ""),
        ("timer ls orders", "bill keeper"),
        ("timer ls", ""),
        ("transaction ls", ""),
        ("dlq ls billing", "bill keeper"),
        ("dlq ls payroll", ""),
        ("dlq redrive billing --all", "keeper"),
        ("topic rm orders-eu --force", "keeper"),
    ];
    for (command, allowed) in commands {
        for user in ["shop", "bill", "watcher", "keeper"] {
            match own.cli(user, command) {
                done if allowed.contains(user) => done.succeeds(),
                done => done.fails_with("may not"),
            };
        }
    }
}

#[test]
fn listings_and_refusals_show_nothing_of_other_topics_and_groups() {
    let own = start(&[]);
    own.cli("ada", "consume pay --group billing --count 1").succeeds();
    assert_eq!(own.cli("bill", "topic ls --names").succeeds().lines(), ["orders"]);
    assert_eq!(own.cli("bill", "group ls --names").succeeds().lines(), ["billing"]);
    for listing in [
        "topic ls",
        "topic info orders",
        "group ls",
        "group info billing",
        "message find orders --key k",
    ] {
        let shown =
            |user| own.cli(user, &format!("{listing} --json")).succeeds().text().contains("pay");
        assert!(shown("ada") && !shown("bill"), "{listing}");
    }
    let refusal =
        |topic: &str| own.cli("bill", &format!("topic info {topic}")).stderr.replace(topic, "");
    assert_eq!(refusal("pay"), refusal("absent"));
}

#[test]
fn a_refusal_for_lack_of_room_names_who_holds_it_only_to_a_monitor() {
    let own = start(&[]);
    own.cli("ada", "topic edit orders --quota 64KiB").succeeds();
    let send = format!("send orders {}", "x".repeat(40_000));
    own.cli("shop", &send).succeeds();
    own.cli("ada", &send).fails_with("payroll");
    let refusal = own.cli("shop", &send).stderr;
    assert!(refusal.contains("quota is 64.0 KiB") && !refusal.contains("payroll"), "{refusal}");
}

#[tokio::test]
async fn dead_letters_need_the_right_to_where_they_came_from() {
    let own = start(&[]);
    let mut broker = own.client("ada").await.broker();
    let leased = broker.receive(receive("pay", "billing")).await.unwrap().into_inner().messages;
    let receipts = vec![leased[0].receipt.clone()];

    let ack = v1::AckRequest { receipts: receipts.clone() };
    assert_eq!(
        code_of(own.client("bill").await.broker().ack(ack).await),
        ErrorCode::UnknownReceipt
    );
    broker.nack(v1::NackRequest { receipts, reject: true, ..Default::default() }).await.unwrap();
    assert_eq!(own.cli("ada", "consume %DLQ%billing --count 1").succeeds().lines(), ["salary"]);
    for change in ["topic ls", "topic rm pay --force", "group rm billing --force"] {
        own.cli("ada", change).succeeds();
        own.cli("bill", "dlq ls billing").fails_with("may not");
        own.cli("bill", "consume %DLQ%billing --count 1").fails_with("may not");
    }
    own.cli("ada", "user edit bill --consume orders,pay").succeeds();
    assert_eq!(own.cli("bill", "consume %DLQ%billing --count 1").succeeds().lines(), ["salary"]);
}

#[tokio::test]
async fn only_its_sender_is_asked_about_a_transaction_or_may_decide_it() {
    let mut own = start(&["--check-after=1ms", "--check-interval=10ms", "--max-checks=100000"]);
    own.add("rival", "--send orders");
    let mut numbers = Vec::new();
    for user in ["shop", "rival"] {
        let message = v1::Message { body: user.into(), ..Default::default() };
        let request = v1::SendRequest {
            topic: "orders".into(),
            batch: v1::Batch { messages: vec![message] }.encode_to_vec().into(),
            transaction: Some(v1::Transaction { producer_group: "p".into(), check_after_ms: 0 }),
            ..Default::default()
        };
        let sent = own.client(user).await.broker().send(request).await.unwrap();
        numbers.push(sent.get_ref().placements[0].number);
    }
    own.broker.stop();
    own.broker.restart();
    let mut rival = own.client("rival").await.broker();
    let checks = rival.checks(v1::ChecksRequest { producer_group: "p".into() }).await;
    let mut checks = checks.unwrap().into_inner();
    for _ in 0..3 {
        let check = in_time("a check", checks.message()).await.unwrap().unwrap();
        assert_eq!(check.transaction, numbers[1]);
    }
    let verdict = v1::Verdict::Commit.into();
    let decisions = numbers.iter().map(|&transaction| v1::Decision { transaction, verdict });
    let request = v1::DecideRequest { decisions: decisions.collect() };
    let refusals = rival.decide(request.clone()).await.unwrap().into_inner().refusals;
    assert_eq!(refusals.iter().map(|refusal| refusal.index).collect::<Vec<_>>(), [0]);
    let decided = own.client("shop").await.broker().decide(request).await.unwrap();
    assert_eq!(decided.get_ref().refusals, []);
}

#[tokio::test]
async fn streams_and_polls_end_with_their_right_and_their_messages_go_to_others() {
    for (change, code) in [
        ("user edit bill --consume news", ErrorCode::PermissionDenied),
        ("user edit bill --new-secret", ErrorCode::Unauthenticated),
        ("user rm bill --force", ErrorCode::Unauthenticated),
    ] {
        let own = start(&[]);
        let bill = own.client("bill").await;
        let mut looking = Process::spawn(&mut own.command("bill", "consume orders"));
        let mut subscription = bill.subscribe("orders", "billing").await.unwrap();
        let _held = subscription.next().await.unwrap().unwrap();
        assert_eq!(looking.read_line().unwrap(), "first");

        own.cli("ada", "user edit bill --consume orders,news").succeeds();
        own.cli("shop", "send orders second").succeeds();
        let _held = in_time("a delivery", subscription.next()).await.unwrap().unwrap();
        assert_eq!(looking.read_line().unwrap(), "second");

        let mut broker = bill.broker();
        let poll = tokio::spawn(async move { broker.receive(receive("orders", "billing")).await });
        eventually("the poll", async || {
            let group = own.cli("ada", "group info billing --json").succeeds().json();
            group["subscriptions"][0]["members"].as_array().unwrap().len() == 2
        })
        .await;
        own.cli("ada", change).succeeds();
        assert_eq!(code_of(in_time("the poll", poll).await.unwrap()), code);
        assert_eq!(code_of(in_time("the end", subscription.next()).await.unwrap()), code);
        assert!(!looking.wait().status.success());
        own.cli("ada", "consume orders --group billing --count 2").succeeds();
    }
}

#[tokio::test]
async fn a_send_stream_outlives_a_refusal_and_ends_with_its_user() {
    let own = start(&[]);
    let shop = own.client("shop").await;
    assert_eq!(code_of(shop.send("pay", "x").await), ErrorCode::PermissionDenied);
    shop.send("orders", "x").await.unwrap();
    own.cli("ada", "user rm shop --force").succeeds();
    let began = std::time::Instant::now();
    for _ in 0..2 {
        let error = shop.send("orders", "x").await.unwrap_err().to_string();
        assert!(error.contains("secret"), "{error}");
    }
    assert!(began.elapsed().as_secs() < 25, "it was tried until the timeout");
    assert_eq!(own.cli("ada", "topic info orders --json").json()["messages"], 2);
}
