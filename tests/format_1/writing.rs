//! How the store was made. Only version 0.1.0 may write it, so it is never made anew for a change.

use std::{path::Path, process::Command};

use serde_json::json;

use super::*;
use crate::{
    harness::{Process, Signal, eventually, in_time},
    wire::start::At,
};

impl Half {
    async fn keep_note(&self, id: &str, note: impl ToString) {
        self.api.send(&self.name("notes"), [Message { id: id.into(), ..text(note) }]).await;
    }

    async fn write_topics(&mut self) {
        let (api, name) = (self.api.clone(), self.name("orders"));
        api.add_queues(&name, 2).await;
        let update = PutTopicRequest { name: name.clone(), settings: Some(order_settings()) };
        api.admin().update_topic(update).await.unwrap();
        api.try_send(SendRequest { queue: Some(2), ..sending(&name, [full_message()]) })
            .await
            .unwrap();
        let numbered = api.try_send(self.numbered_send("once")).await.unwrap();
        self.keep_note("numbered", numbered.placements[0].number).await;
        let seen = self.socket.send(&name, "seen", "UNIQ_KEY=s-1");
        self.keep_note("seen", seen).await;

        api.send(&self.name("purged"), (0..2).map(text)).await;
        api.purge(&self.name("purged")).await;
        api.send(&self.name("purged"), [text("after")]).await;

        let name = self.name("deleted");
        api.send(&name, [text("gone")]).await;
        api.drain(&self.receiving("deleted"), 1).await;
        api.admin().delete_topic(TopicRequest { name: name.clone() }).await.unwrap();
        api.admin().delete_group(DeleteGroupRequest { name, ..Default::default() }).await.unwrap();
    }

    async fn write_progress(&self) {
        let (api, name) = (&self.api, self.name("work"));
        let settings = GroupSettings {
            order: Order::None.into(),
            lease_ms: Some(45_000),
            max_attempts: Some(5),
            backoff_ms: vec![HOURS_12_MS],
        };
        api.admin()
            .create_group(PutGroupRequest { name: name.clone(), settings: Some(settings) })
            .await
            .unwrap();
        let expired = Message { expiry: Some(message::Expiry::ExpireAtMs(1)), ..named("expired") };
        let ids = ["unanswered", "acked", "resting", "retried", "dead", "redriven", "cleared"];
        api.send(&name, ids.map(named).into_iter().chain([expired])).await;
        let held = api.take(&self.receiving("work"), ids.len()).await;
        api.ack(&held[1..2]).await.unwrap();
        api.nack(&held[2..3], None).await;
        api.nack(&held[3..4], Some(0)).await;
        api.reject(&held[4..]).await;
        api.dead_letters(&name, 3).await;
        let letter =
            |id: &str| DeadLettersRequest { group: name.clone(), ids: vec![id.into()], all: false };
        api.admin().redrive(letter("redriven")).await.unwrap();
        api.admin().purge_dead_letters(letter("cleared")).await.unwrap();
        api.await_lag(&name, 4).await;

        let (topic, group) = (self.name("prices"), self.name("caches"));
        let price = |(id, qty): (&str, &str)| Message {
            properties: [("qty".into(), qty.into())].into(),
            ..named(id)
        };
        api.send(&topic, [("1", "5"), ("2", "1"), ("3", "5")].map(price)).await;
        for member in ["east", "west"] {
            let filter = sql("qty > 1");
            let request =
                ReceiveRequest { member: member.into(), filter, ..receiving(&topic, &group) };
            api.take(&request, 2).await;
        }
        let west =
            DeleteGroupRequest { name: group.clone(), topic: topic.clone(), member: "west".into() };
        api.admin().delete_group(west).await.unwrap();
        let seek =
            SeekRequest { group, topic, member: "east".into(), to: at(At::Offset(1)), queue: None };
        api.admin().seek(seek).await.unwrap();
    }

    async fn write_keys(&self) {
        let (api, request) = (&self.api, self.receiving("keys"));
        api.send(&request.topic, ["leased", "behind the lease"].map(|body| keyed("lent", body)))
            .await;
        let one = ReceiveRequest { max_messages: 1, lease_ms: HOURS_12_MS, ..request.clone() };
        self.keep_note("receipt", &api.take(&one, 1).await[0].receipt).await;

        api.send(&request.topic, (0..HOT_MESSAGES).map(|nth| keyed("hot", nth))).await;
        let mut acked = 0;
        while acked < HOT_ACKED {
            let max_messages = (HOT_ACKED - acked) as u32;
            let some = ReceiveRequest { max_messages, wait_ms: LONG_MS, ..request.clone() };
            let held = api.try_receive(&some).await.unwrap();
            api.ack(&held).await.unwrap();
            acked += held.len() as u64;
        }
        api.nack(&api.take(&one, 1).await, Some(0)).await;
    }

    async fn write_timers(&self) {
        let (api, topic) = (&self.api, self.name("timers"));
        let timers = [(YEAR_MS, "far"), (YEAR_MS, "cancelled"), (1, "fired")];
        api.send(&topic, timers.map(|(delay_ms, id)| delayed(delay_ms, named(id)))).await;
        let cancel = CancelTimerRequest { id: "cancelled".into(), topic: topic.clone() };
        api.admin().cancel_timer(cancel).await.unwrap();
        eventually("a timer fires", async || api.topic(&topic).await.messages == 1).await;
    }

    async fn write_transactions(&self) {
        let (api, topic) = (&self.api, self.name("halves"));
        let prepare = async |id, check_after_ms| {
            let transaction = Some(Transaction { producer_group: topic.clone(), check_after_ms });
            let request = SendRequest { transaction, ..sending(&topic, [named(id)]) };
            api.try_send(request).await.unwrap().placements[0].number
        };
        for (id, verdict) in [("committed", Verdict::Commit), ("rolled-back", Verdict::Rollback)] {
            let number = prepare(id, 0).await;
            api.decide(number, verdict).await.unwrap();
            self.keep_note(id, number).await;
        }
        prepare("open", 1).await;
        let request = ChecksRequest { producer_group: topic.clone() };
        let mut checks = answer(api.broker().checks(request).await).unwrap();
        in_time("a check", checks.message()).await.unwrap();
    }

    async fn write_classic(&mut self) {
        let name = self.name("classic");
        let numbers = ["0", "1", "2"].map(|body| self.socket.send(&name, body, ""));
        let back = json!({"offset": numbers[0], "group": name, "maxReconsumeTimes": "5", "delayLevel": "1"});
        self.socket.call(36, back, b"").succeeded();
        let retries = format!("%RETRY%{name}");
        eventually("the retry is due", async || self.api.topic(&retries).await.messages == 1).await;
        self.socket
            .call(15, with(self.classic_queue(), json!({"commitOffset": "2"})), b"")
            .succeeded();
        assert!(self.lock("holder"));
        let topic = json!({
            "topic": name, "readQueueNums": "8", "writeQueueNums": "2", "perm": "4",
            "order": "true", "attributes": "+message.type=FIFO",
        });
        self.socket.call(17, topic, b"").succeeded();
        let group = json!({"groupName": self.name("closed"), "consumeEnable": false});
        self.socket.call(200, json!({}), group.to_string().as_bytes()).succeeded();
    }
}

/// Sets a broker's clock a hundred years ahead.
pub const FUTURE: [(&str, &str); 3] = [
    ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"),
    ("FAKETIME", "+100y"),
    ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
];

fn serve(program: &str, data: &Path, prefix: &'static str) -> (Process, Half) {
    let mut command = Command::new(program);
    command.args(["serve", "--grpc=127.0.0.1:0", "--remoting=127.0.0.1:0", "--segment-size=1MiB"]);
    command.arg("--data").arg(data).envs(FUTURE);
    let mut process = Process::spawn(&mut command);
    let ready = process.read_line().unwrap();
    let address = |name| ready.split(' ').find_map(|part| part.strip_prefix(name)).unwrap();
    (
        process,
        Half { prefix, api: Api::to(address("grpc=")), socket: Socket::at(address("remoting=")) },
    )
}

#[tokio::test]
#[ignore = "needs libfaketime, and the path of the binary of version 0.1.0 in FIRST_RELEASE"]
async fn write_the_store() {
    let (program, data) = (std::env::var("FIRST_RELEASE").unwrap(), tempfile::tempdir().unwrap());
    // A stop writes a checkpoint, and a kill does not.
    for (prefix, signal) in [("old", Signal::TERM), ("new", Signal::KILL)] {
        let (process, mut half) = serve(&program, data.path(), prefix);
        half.write_classic().await;
        half.write_topics().await;
        half.write_progress().await;
        half.write_keys().await;
        half.write_timers().await;
        half.write_transactions().await;
        process.signal(signal);
        tokio::task::spawn_blocking(|| process.wait()).await.unwrap();
    }
    pack(data.path(), ARCHIVE);
}

pub fn pack(folder: &Path, archive: &str) {
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "--mtime=@0", "--sort=name"]);
    run(tar.args(["-czf", archive, "-C"]).arg(folder).arg("."), "").succeeds();
}
