//! Credentials and rights. `rocketmq::java` has the real SDK.

use ring::hmac;

use super::*;
use crate::security::{Secured, secret_of};

const DATE: &str = "20260102T030405Z";

fn hex(user: &str, date: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret_of(user).as_bytes());
    hmac::sign(&key, date.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn signed(sdk: &Sdk, credential: &str, date: &str, hex: &str) -> Sdk {
    let header = format!(
        "MQv2-HMAC-SHA1 Credential={credential}, SignedHeaders=x-mq-date-time, Signature={hex}"
    );
    sdk.with("x-mq-date-time", date).with("authorization", &header)
}

/// Every user's client has the same id.
async fn start(flags: &[&str], users: [(&str, &str); 2]) -> (Secured, Sdk, [Sdk; 2]) {
    let own = Secured::start(flags);
    own.cli("ada", "topic add orders").succeeds();
    let bare = Sdk::new(&own.broker, "same").await;
    let clients = users.map(|(user, rights)| {
        own.add(user, rights);
        signed(&bare, user, DATE, &hex(user, DATE))
    });
    (own, bare, clients)
}

#[tokio::test]
async fn each_sdks_way_of_signing_is_taken_and_no_other() {
    let (_own, bare, [shop, _]) = start(&[], [("shop", "--send orders"), ("bo", "")]).await;
    let (good, rust_date) = (hex("shop", DATE), "2026-01-02T03:04:05.123456789+08:00");
    let route = async |sdk: Sdk| code(&sdk.route(TOPIC, None).await.status);
    for sdk in [
        signed(&bare, "shop", DATE, &good.to_uppercase()),
        signed(&bare, "shop//Rocketmq", DATE, &good),
        signed(&bare, "shop", rust_date, &hex("shop", rust_date)),
        signed(&shop, "shop", "20260102T030406Z", &hex("shop", "20260102T030406Z")),
    ] {
        assert_eq!(route(sdk).await, Code::Ok);
    }
    for sdk in [
        bare.clone(),
        signed(&bare, "", DATE, &good),
        signed(&bare, "ada", DATE, &good),
        signed(&bare, "shop", "20260102T030406Z", &good),
        signed(&bare, "shop", DATE, &good[..38]),
        signed(&bare, "bo", DATE, &hex("bo", DATE)),
        // What a Remoting request for a route has signed.
        signed(&bare, "shop", "shoporders", &hex("shop", "shoporders")),
    ] {
        assert_eq!(route(sdk.clone()).await, Code::Unauthorized);
        assert_eq!(
            code(&sdk.send_all(vec![message("x", |_| {})]).await.status),
            Code::Unauthorized
        );
    }
}

#[tokio::test]
async fn a_receipt_or_a_client_id_gives_another_user_nothing() {
    let users = [("shop", "--send orders"), ("bill", "--consume orders --group g")];
    let (own, _, [shop, bill]) = start(&[], users).await;
    shop.send(message("a", |_| {})).await;
    assert_eq!(shop.try_receive(poll()).await.0.code(), Code::Unauthorized);
    let other = ReceiveMessageRequest { group: resource("other"), ..poll() };
    assert_eq!(bill.try_receive(other).await.0.code(), Code::Unauthorized);
    let (mut telemetry, _) = bill.introduce(consuming()).await;
    let held = &bill.await_some(push_poll()).await[0];
    let answers = [shop.ack(held).await, shop.change(held, 0).await, shop.forward(held).await];
    assert_eq!(answers, [Code::Unauthorized; 3]);
    shop.terminate().await;
    assert_eq!(bill.ack(held).await, Code::Ok);

    own.cli("ada", "user rm bill --force").succeeds();
    assert_eq!(in_time("the stream's end", telemetry.down.message()).await.unwrap(), None);
}

#[tokio::test]
async fn only_the_senders_user_is_asked_about_a_transaction() {
    let flags = ["--check-after=1ms", "--check-interval=10ms", "--max-checks=100000"];
    let users = [("shop", "--send orders"), ("rival", "--send orders")];
    let (_own, _, [shop, rival]) = start(&flags, users).await;
    let half = |body| message(body, |own| own.message_type = MessageType::Transaction.into());
    let secret = shop.send(half("secret")).await.transaction_id;
    let own = rival.send(half("own")).await.transaction_id;
    let (mut telemetry, _) = rival.introduce(producing()).await;
    for _ in 0..3 {
        assert_eq!(telemetry.question().await.transaction_id, own);
    }
    let commit = TransactionResolution::Commit;
    assert_eq!(rival.end(&secret, commit).await, Code::InvalidTransactionId);
    assert_eq!(shop.introduce(producing()).await.0.question().await.transaction_id, secret);
    assert_eq!(shop.end(&secret, commit).await, Code::Ok);
}
