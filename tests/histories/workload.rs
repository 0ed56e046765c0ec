//! One topic with its clients: from its creation, through the last drain, to the verdict.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use fastrand::Rng;
use tokio::task::JoinSet;

use super::{
    checker::{Terms, check},
    clients::{QUEUES, Scene, grpc, native, produce, remoting},
    history::{BURYING, Event, History, Outcome, PROTOCOLS, Place, Protocol, Reader, Tick},
};
use crate::{
    harness::{DEADLINE, eventually, in_time},
    replication::{
        network::BACKGROUND,
        rig::{Set, is_outage, read_through},
    },
    wire::*,
};

const ROCKETMQ: [Protocol; 2] = [Protocol::Remoting, Protocol::Grpc];

/// How often each thing happened, by name.
pub type Tally = BTreeMap<String, u64>;

pub struct Workload {
    scene: Scene,
    terms: Terms,
    producers: JoinSet<()>,
    consumers: JoinSet<()>,
    is_drained: bool,
}

impl Workload {
    /// One topic keeps all, so that the audit sees it. The other has large messages that go once
    /// they are finished, so that segments roll and the cleaner rewrites those of the first.
    pub async fn start(set: &Set, keeps_all: bool, random: &mut Rng) -> Self {
        let addresses =
            |of: fn(&Set, u64) -> String| set.peers.iter().map(|&it| of(set, it)).collect();
        let scene = Scene {
            topic: if keeps_all { "kept" } else { "brief" },
            history: History::default(),
            grpc_addresses: addresses(Set::address),
            remoting_addresses: addresses(Set::remoting_address),
            words_max: if keeps_all { 40 } else { 1200 },
            is_patient: keeps_all,
            last_id: Default::default(),
        };
        let terms = Terms { keeps_all, has_dedup_window: !keeps_all };
        create(set, &scene, terms).await;

        let sender = BACKGROUND.spawn(native::Sender::new(scene.clone()));
        let sender = in_time("the SDK connects", sender).await.unwrap();
        let (_runtime, own) = (BACKGROUND.enter(), || scene.clone());
        let (mut producers, mut consumers) = (JoinSet::new(), JoinSet::new());
        producers.spawn(produce(sender, own(), random.fork()));
        producers.spawn(produce(remoting::Link::new(own()), own(), random.fork()));
        producers.spawn(produce(grpc::Link::new(own()), own(), random.fork()));
        consumers.spawn(native::consume(own(), random.fork()));
        consumers.spawn(remoting::consume(own(), random.fork()));
        consumers.spawn(grpc::consume(own(), random.fork()));
        Self { scene, terms, producers, consumers, is_drained: false }
    }

    pub fn history(&self) -> &History {
        &self.scene.history
    }

    /// Waits until, since `start`, every protocol has had a send and an ack confirmed.
    pub async fn flows(&mut self, start: Tick) {
        // On a slow machine, an SDK that is not patient may time out every time.
        let producers = if self.scene.is_patient { &PROTOCOLS[..] } else { &ROCKETMQ };
        self.await_each(producers, "has a send confirmed", start, |event| match *event {
            Event::Sent { protocol, began, outcome: Outcome::Ok(_), .. } if began >= start => {
                Some(protocol)
            }
            _ => None,
        })
        .await;
        self.await_each(&PROTOCOLS, "has an ack confirmed", start, |event| match *event {
            Event::Acked { group, began, .. } if began >= start => Some(group),
            _ => None,
        })
        .await;
    }

    /// Waits until, since `start`, both RocketMQ producers have given up waiting for an answer.
    pub async fn doubts(&mut self, start: Tick) {
        self.await_each(&ROCKETMQ, "has a send time out", start, |event| match *event {
            Event::Sent { protocol, outcome: Outcome::Unknown, .. } => Some(protocol),
            _ => None,
        })
        .await;
    }

    async fn await_each(
        &mut self,
        protocols: &[Protocol],
        what: &str,
        start: Tick,
        whose: impl Fn(&Event) -> Option<Protocol>,
    ) {
        for &protocol in protocols {
            let mut tick = start;
            eventually(&format!("{} {what}", self.scene.group(protocol)), async || {
                self.assert_alive();
                let events = self.scene.history.events();
                let news = &events[std::mem::replace(&mut tick, events.len())..];
                news.iter().any(|event| whose(event) == Some(protocol))
            })
            .await;
        }
    }

    fn assert_alive(&mut self) {
        for clients in [&mut self.producers, &mut self.consumers] {
            clients.try_join_next().transpose().unwrap();
        }
    }

    pub async fn stop_sending(&mut self) {
        self.producers.shutdown().await;
    }

    /// Commits what is open, and lets the groups finish. If they never do, the checker is likely to
    /// say why, so that fails the test only after the checker has spoken.
    pub async fn drain(&mut self, set: &Set) {
        let (scene, started) = (self.scene.clone(), Instant::now());
        while !self.is_drained && started.elapsed() < DEADLINE {
            self.assert_alive();
            tokio::time::sleep(Duration::from_millis(200)).await;
            self.is_drained = set.ask(async |api| is_drained(&api, &scene).await).await.unwrap();
        }
        println!("{} took {:.1?} to drain", scene.topic, started.elapsed());
        self.consumers.shutdown().await;
        for group in BURYING {
            let topic = format!("%DLQ%{}", scene.group(group));
            let letters = set.ask(async |api| read_through(&api, &topic, 0).await).await;
            let absent = |error: &Error| error.code() == ErrorCode::NotFound;
            for letter in
                if letters.as_ref().is_err_and(absent) { vec![] } else { letters.unwrap().0 }
            {
                let Origin { queue, offset, .. } = letter.message.origin.unwrap();
                scene.history.record(Event::Letter { group, place: Place { queue, offset } });
            }
        }
    }

    /// Reads all that `node` holds, which it must lead for.
    pub async fn audit(&self, set: &Set, node: u64) {
        let Scene { topic, history, .. } = &self.scene;
        for queue in 0..QUEUES {
            let (began, what) = (history.now(), format!("node {node} serves {topic}"));
            let read = eventually(&what, async || {
                set.lead(node).await;
                Some(read_through(&set.api(node), topic, queue).await).filter(|it| !is_outage(it))
            });
            let (items, offsets) = read.await.unwrap();
            for Item { offset, message, .. } in items {
                let place = Place { queue, offset };
                history.read(Reader::Audit(node), began, place, &message.id, &message.body);
            }
            history.record(Event::Audited { node, queue, offsets });
        }
    }

    /// Fails the test if the history has an anomaly, and leaves the history in a file.
    pub fn judge(self, seed: u64, tally: &mut Tally) {
        let events = self.scene.history.events();
        let anomalies = check(&events, self.terms);
        if !anomalies.is_empty() {
            let name = format!("history-{seed}-{}-{}.txt", self.scene.topic, now_ms());
            let (path, mut text) =
                (Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), String::new());
            events.iter().enumerate().for_each(|(tick, it)| _ = writeln!(text, "{tick} {it:?}"));
            fs::write(&path, text).unwrap();
            let mut kinds = BTreeMap::new();
            for (anomaly, case) in &anomalies {
                kinds.entry(anomaly).or_insert((0, case)).0 += 1;
            }
            let lines =
                kinds.iter().map(|(kind, (count, first))| format!("\n{count} {kind:?}: {first}"));
            panic!("seed {seed} has anomalies; see {}{}", path.display(), String::from_iter(lines));
        }
        assert!(self.is_drained, "seed {seed}: {} was never drained", self.scene.topic);
        for event in events.iter() {
            let name = match event {
                Event::Sent { protocol, outcome: Outcome::Ok(_), .. } => {
                    format!("sends ok, {protocol:?}")
                }
                Event::Sent { protocol, outcome, .. } => format!("sends {outcome:?}, {protocol:?}"),
                Event::Acked { group, .. } => format!("acks ok, {group:?}"),
                Event::Decided { stands, .. } => format!("decisions answered, {stands:?}"),
                Event::Letter { .. } => "dead letters".into(),
                _ => continue,
            };
            *tally.entry(name.to_lowercase()).or_default() += 1;
        }
    }
}

/// The groups are given a place before anything is sent, so that nothing goes before they read it.
async fn create(set: &Set, scene: &Scene, terms: Terms) {
    let made = |reply: Reply<()>| match reply {
        Err(error) if error.code() != ErrorCode::AlreadyExists => panic!("{error}"),
        _ => {}
    };
    let settings = TopicSettings {
        queues: Some(QUEUES),
        retention_ms: (!terms.keeps_all).then_some(1),
        dedup_window_ms: terms.has_dedup_window.then_some(60_000),
        ..Default::default()
    };
    let topic = PutTopicRequest { name: scene.topic.into(), settings: Some(settings) };
    made(
        set.ask(async |api| answer(api.admin().create_topic(topic.clone()).await).map(drop)).await,
    );
    for name in PROTOCOLS.map(|protocol| scene.group(protocol)) {
        let settings =
            GroupSettings { max_attempts: Some(0), backoff_ms: vec![1], ..Default::default() };
        let group = PutGroupRequest { name: name.clone(), settings: Some(settings) };
        made(
            set.ask(async |api| answer(api.admin().create_group(group.clone()).await).map(drop))
                .await,
        );
        let cursors = (0..QUEUES).map(|queue| Cursor { queue, offset: 0 }).collect();
        let start =
            CommitRequest { topic: scene.topic.into(), group: name, cursors, ..Default::default() };
        made(set.ask(async |api| answer(api.broker().commit(start.clone()).await).map(drop)).await);
    }
}

async fn is_drained(api: &Api, scene: &Scene) -> Reply<bool> {
    let (topic, history) = (scene.topic.to_owned(), &scene.history);
    let listing = ListTransactionsRequest { topic: topic.clone(), only_parked: false, limit: 1000 };
    for open in answer(api.admin().list_transactions(listing).await)?.transactions {
        let id = open.message.unwrap().id.parse().unwrap();
        history.record(Event::Open { id });
        let began = history.record(Event::Deciding { id, verdict: Verdict::Commit });
        if api.decide(open.transaction, Verdict::Commit).await.is_ok() {
            history.record(Event::Decided { id, began, stands: Verdict::Commit });
        }
    }
    let topic = answer(api.admin().get_topic(TopicRequest { name: topic }).await)?;
    let mut waiting = topic.pending_timers + topic.open_transactions;
    for name in PROTOCOLS.map(|protocol| scene.group(protocol)) {
        let group = answer(api.admin().get_group(GroupRequest { name }).await)?;
        waiting += group.subscriptions.iter().map(|subscription| subscription.lag).sum::<u64>();
    }
    Ok(waiting == 0)
}
