//! A store that version 0.1.0 wrote, which every later version must open whole.
//!
//! `store.tar.gz` holds everything twice: under names that begin with `old` in a checkpoint, and
//! with `new` in the log after it. It was written on a clock set to the year 2126. A broker's time
//! waits for the clock to pass its log, so nothing in it falls due, expires or grows old.

mod kinds;
mod replica;
mod writing;

use std::process::Command;

use serde_json::json;

use crate::{
    harness::{Broker, apogee, run},
    remoting_wire::{self, Socket, with},
    wire::{find_messages_request::By, found::State, history::Fate, *},
};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/format_1/store.tar.gz");
const HOURS_12_MS: u64 = 12 * 3_600_000;
const YEAR_MS: u64 = 365 * 24 * 3_600_000;
/// More than a dispatcher keeps in hand of one key.
const HOT_MESSAGES: u64 = 2000;
const HOT_ACKED: u64 = 600;

/// A stopped broker whose folder is empty.
fn emptied() -> Broker {
    let mut broker = Broker::start();
    broker.kill();
    std::fs::remove_dir_all(broker.data_dir()).unwrap();
    std::fs::create_dir(broker.data_dir()).unwrap();
    broker
}

/// A stopped broker whose data is one folder of an archive.
fn unpack(archive: &str, folder: &str) -> Broker {
    let (broker, mut tar) = (emptied(), Command::new("tar"));
    tar.args(["-xzf", archive, "-C"]).arg(broker.data_dir());
    if !folder.is_empty() {
        tar.args(["--strip-components=2", &format!("./{folder}")]);
    }
    run(&mut tar, "").succeeds();
    broker
}

pub fn first_store() -> Broker {
    unpack(ARCHIVE, "")
}

/// One half of the store.
#[derive(Debug)]
struct Half {
    prefix: &'static str,
    api: Api,
    socket: Socket,
}

fn full_message() -> Message {
    Message {
        body: [0, 255, 1, 2, 128].to_vec().into(),
        id: "o-7".into(),
        tag: "paid".into(),
        keys: vec!["order-7".into(), "café".into()],
        order_key: "customer-12".into(),
        properties: [("region".into(), "华东".into()), ("qty".into(), "11".into())].into(),
        expiry: Some(message::Expiry::TtlMs(YEAR_MS)),
        codec: Codec::Zstd.into(),
        flag: -42,
        born_at_ms: 1_700_000_000_000,
        born_host: "shop.example:4000".into(),
        retries: 2,
        ..Default::default()
    }
}

fn order_settings() -> TopicSettings {
    TopicSettings {
        queues: Some(3),
        ttl_ms: Some(YEAR_MS),
        dead_letter_expired: Some(true),
        dedup_window_ms: Some(HOURS_12_MS),
        ..Default::default()
    }
}

impl Half {
    fn name(&self, name: &str) -> String {
        format!("{}-{name}", self.prefix)
    }

    /// Asks for the messages of a topic, as the group of the same name.
    fn receiving(&self, name: &str) -> ReceiveRequest {
        receiving(&self.name(name), &self.name(name))
    }

    fn numbered_send(&self, body: &str) -> SendRequest {
        let sequence =
            Sequence { producer: self.name("producer"), number: 7, oldest_unconfirmed: 7 };
        let request = sending(&self.name("orders"), [text(body)]);
        SendRequest { sequence: Some(sequence), queue: Some(1), ..request }
    }

    /// Names queue 0 of the topic `classic`, as its group reads it over Remoting.
    fn classic_queue(&self) -> serde_json::Value {
        json!({"consumerGroup": self.name("classic"), "topic": self.name("classic"), "queueId": "0"})
    }

    fn lock(&mut self, client: &str) -> bool {
        let queues = json!([{"brokerName": "apogee", "queueId": 0, "topic": self.name("classic")}]);
        let body =
            json!({"consumerGroup": self.name("classic"), "clientId": client, "mqSet": queues});
        self.socket.call(41, json!({}), body.to_string().as_bytes()).json()["lockOKMQSet"] == queues
    }

    /// What the writer learned and the test needs, such as a receipt. It lies in the store too.
    async fn note(&self, id: &str) -> String {
        let found = self.api.find(&self.name("notes"), By::Id(id.into())).await.remove(0);
        String::from_utf8(found.message.unwrap().message.unwrap().body.into()).unwrap()
    }

    async fn found(&self, topic: &str, id: &str) -> Found {
        self.api.find(&self.name(topic), By::Id(id.into())).await.remove(0)
    }

    async fn queue(&self, topic: &str, queue: u32) -> Vec<Item> {
        let request = PullRequest { queue, ..pulling(&self.name(topic), 0) };
        items(self.api.pull(request).await.unwrap().runs)
    }

    async fn check_topics(&mut self) {
        let topic = self.api.topic(&self.name("orders")).await;
        let TopicSettings { queues, ttl_ms, dead_letter_expired, dedup_window_ms, .. } =
            topic.settings.unwrap();
        let kept = TopicSettings {
            queues,
            ttl_ms,
            dead_letter_expired,
            dedup_window_ms,
            ..Default::default()
        };
        assert_eq!((kept, topic.order_queues, topic.messages), (order_settings(), 2, 3));
        assert_eq!(self.queue("orders", 2).await[0].message, full_message());
        for by in [By::Id("o-7".into()), By::Key("café".into())] {
            assert_eq!(self.api.find(&topic.name, by).await[0].message.as_ref().unwrap().queue, 2);
        }
        let tagged = PullRequest { queue: 2, filter: tags("paid"), ..pulling(&topic.name, 0) };
        assert_eq!(items(self.api.pull(tagged).await.unwrap().runs).len(), 1);

        // Neither repeat is stored again.
        let again = self.api.try_send(self.numbered_send("once")).await.unwrap().placements[0];
        assert_eq!(again.number.to_string(), self.note("numbered").await);
        let other = self.api.try_send(self.numbered_send("other")).await;
        assert_refused(other, ErrorCode::SequenceConflict, &[]);
        let again = self.socket.send(&topic.name, "seen", "UNIQ_KEY=s-1");
        assert_eq!(again.to_string(), self.note("seen").await);
        assert_eq!(self.api.topic(&topic.name).await.messages, 3);

        let purged = self.queue("purged", 0).await;
        assert_eq!((bodies(&purged), purged[0].offset), (vec!["after"], 2));
    }

    async fn check_progress(&self) {
        let (api, name) = (&self.api, self.name("work"));
        let GroupSettings { order, lease_ms, max_attempts, backoff_ms, .. } =
            api.group(&name).await.settings.unwrap();
        let expected = (Order::None as i32, Some(45_000), Some(5), vec![HOURS_12_MS]);
        assert_eq!((order, lease_ms, max_attempts, backoff_ms), expected);
        let progress = api.progress(&name).await;
        assert_eq!((progress.lag, progress.retrying, progress.expired), (4, 2, 1));
        for (id, fate, failures) in [
            ("acked", Fate::Acked, 0),
            ("resting", Fate::Retrying, 1),
            ("expired", Fate::Expired, 0),
            ("dead", Fate::DeadLettered, 1),
        ] {
            let history = self.found("work", id).await.groups.remove(0);
            assert_eq!((history.fate(), history.failed_at_ms.len()), (fate, failures), "{id}");
        }
        let letter = api.dead_letters(&name, 1).await.remove(0);
        let origin = letter.origin.unwrap();
        assert_eq!(
            (&*letter.id, origin.reason(), origin.attempts),
            ("dead", DeadReason::Rejected, 1)
        );
        assert_eq!((origin.topic, origin.group), (name.clone(), name));
        let rest = api.drain(&self.receiving("work"), 3).await;
        let rest = sorted(rest.iter().map(|item| (item.body(), item.attempt)));
        assert_eq!(rest, [("redriven", 1), ("retried", 2), ("unanswered", 1)]);

        // The member "west" was removed, and "east" was moved past the first message.
        let group = api.group(&self.name("caches")).await;
        let [east] = &group.subscriptions[..] else { panic!("{group:?}") };
        assert_eq!((&*east.member, &east.filter, east.lag), ("east", &sql("qty > 1"), 1));
        assert_eq!(self.found("prices", "1").await.groups[0].fate(), Fate::Skipped);
    }

    async fn check_keys(&self) {
        let (api, request) = (&self.api, self.receiving("keys"));
        let hot = api.drain(&request, (HOT_MESSAGES - HOT_ACKED) as usize).await;
        assert!(hot[0].attempt == 2 && numbers(&hot).into_iter().eq(HOT_ACKED..HOT_MESSAGES));
        // The other key is still with the caller who received it.
        assert_eq!(api.progress(&request.group).await.lag, 2);
        api.ack(&[Item { receipt: self.note("receipt").await, ..Default::default() }])
            .await
            .unwrap();
        assert_eq!(bodies(&api.drain(&request, 1).await), ["behind the lease"]);
    }

    async fn check_timers(&self) {
        let (api, topic) = (&self.api, self.name("timers"));
        let listed = ListTimersRequest { topic: topic.clone(), limit: 10 };
        let listed = answer(api.admin().list_timers(listed).await).unwrap();
        let ([timer], 1) = (&listed.timers[..], listed.pending) else { panic!("{listed:?}") };
        let stored = self.found("timers", "far").await.message.unwrap();
        assert_eq!(stored.message, Some(delayed(YEAR_MS, named("far"))));
        assert_eq!(timer.due_at_ms, stored.stored_at_ms + YEAR_MS);
        assert_eq!(self.found("timers", "cancelled").await.state(), State::TimerCancelled);
        assert_eq!(self.found("timers", "fired").await.state(), State::TimerFired);
        assert_eq!(bodies(&api.stored(&topic).await), ["fired"]);
    }

    async fn check_transactions(&self) {
        let (api, topic) = (&self.api, self.name("halves"));
        let listed =
            ListTransactionsRequest { topic: topic.clone(), only_parked: false, limit: 10 };
        let listed = answer(api.admin().list_transactions(listed).await).unwrap().transactions;
        let [open] = &listed[..] else { panic!("{listed:?}") };
        assert_eq!((&open.producer_group, open.checks), (&topic, 1));
        for (id, contrary) in [("committed", Verdict::Rollback), ("rolled-back", Verdict::Commit)] {
            let refused = api.decide(self.note(id).await.parse().unwrap(), contrary).await;
            assert_refused(refused, ErrorCode::DecisionConflict, &[]);
        }
        api.decide(open.transaction, Verdict::Commit).await.unwrap();
        assert_eq!(bodies(&api.stored(&topic).await), ["committed", "open"]);
    }

    async fn check_classic(&mut self) {
        let (name, queue) = (self.name("classic"), self.classic_queue());
        assert_eq!(self.socket.call(14, queue.clone(), b"").succeeded().field("offset"), "2");
        assert!(!self.lock("other") && self.lock("holder"));
        let pull = with(remoting_wire::pulling(&name, 0), queue);
        assert_eq!(self.socket.call(11, pull, b"").bodies(), ["0", "1", "2"]);
        let topic = self.socket.call(351, json!({"topic": name}), b"").succeeded().json();
        let shown =
            ["readQueueNums", "writeQueueNums", "perm", "order"].map(|field| topic[field].clone());
        assert_eq!(json!(shown), json!([8, 2, 4, true]));
        assert_eq!(topic["attributes"], json!({"message.type": "FIFO"}));
        let retries = self.api.stored(&format!("%RETRY%{name}")).await;
        assert_eq!((bodies(&retries), retries[0].message.retries), (vec!["0"], 1));
        let closed =
            with(remoting_wire::pulling(&name, 0), json!({"consumerGroup": self.name("closed")}));
        self.socket.call(11, closed, b"").ended(16, &["consuming"]);
    }
}

#[tokio::test]
async fn a_store_of_the_first_release_opens_whole_and_stays_so() {
    // The second round reads what this version's checkpoint has made of it.
    for rewritten in [false, true] {
        let mut broker = first_store();
        broker.restart();
        if rewritten {
            broker.stop();
            broker.restart();
        }

        let names = |noun| {
            sorted(broker.cli(&[noun, "ls", "--names"]).succeeds().text().lines().map(String::from))
        };
        let both = |names: &str| {
            sorted(
                ["old", "new"]
                    .into_iter()
                    .flat_map(|prefix| names.split(' ').map(move |name| name.replace('*', prefix))),
            )
        };
        let topics = "%DLQ%*-work %RETRY%*-classic *-classic *-halves *-keys *-notes *-orders \
                      *-prices *-purged *-timers *-work";
        assert_eq!(names("topic"), both(topics));
        assert_eq!(names("group"), both("*-caches *-classic *-closed *-keys *-work"));
        for prefix in ["old", "new"] {
            let mut half = Half { prefix, api: broker.api(), socket: Socket::to(&broker) };
            half.check_classic().await;
            half.check_topics().await;
            half.check_progress().await;
            half.check_keys().await;
            half.check_timers().await;
            half.check_transactions().await;
        }
    }
}
