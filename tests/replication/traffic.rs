//! One SDK client that sends, subscribes and reads all the while, and must never see an error.
//!
//! The messages are numbered and share one key. So in the end the topic must hold each once and in
//! order, the reader must have seen just that, and the subscriber may have seen repeats but no gap.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use apogee_client::{Client, ClientBuilder, Message, Received};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::{network::BACKGROUND, rig::Set};
use crate::{
    harness::{DEADLINE, eventually, in_time},
    wire::numbers,
};

const TOPIC: &str = "traffic";
/// How many sends are under way, each a request of its own, and the pause between two.
const WINDOW: usize = 4;
const PAUSE: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub struct Traffic {
    counts: Arc<Counts>,
    tasks: JoinSet<()>,
}

#[derive(Debug, Default)]
struct Counts {
    confirmed: AtomicU64,
    received: AtomicU64,
    read: AtomicU64,
    longest_wait: Mutex<Duration>,
    is_ending: AtomicBool,
}

impl Traffic {
    /// Its client is given the address of `node` alone.
    pub async fn start(set: &Set, node: u64) -> Self {
        Self::start_with(Client::builder(set.address(node))).await
    }

    pub async fn start_with(builder: ClientBuilder) -> Self {
        let client = BACKGROUND.spawn(builder.timeout(DEADLINE).connect()).await.unwrap().unwrap();
        let (counts, mut tasks) = (Arc::<Counts>::default(), JoinSet::new());
        tasks.spawn_on(send(client.clone(), counts.clone()), BACKGROUND.handle());
        tasks.spawn_on(subscribe(client.clone(), counts.clone()), BACKGROUND.handle());
        tasks.spawn_on(read(client, counts.clone()), BACKGROUND.handle());
        let mut traffic = Self { counts, tasks };
        traffic.flows().await;
        traffic
    }

    /// Waits until messages that are not yet sent have been confirmed, received and read.
    pub async fn flows(&mut self) {
        self.reach(self.counts.confirmed.load(SeqCst) + 3 * WINDOW as u64).await;
    }

    async fn reach(&mut self, goal: u64) {
        let Counts { confirmed, received, read, .. } = &*self.counts;
        for (count, what) in [(confirmed, "confirmed"), (received, "received"), (read, "read")] {
            eventually(&format!("{goal} messages are {what}"), async || {
                self.tasks.try_join_next().transpose().unwrap();
                count.load(SeqCst) >= goal
            })
            .await;
        }
    }

    /// The longest that sends have stood still since this was last called.
    pub fn longest_wait(&self) -> Duration {
        std::mem::take(&mut self.counts.longest_wait.lock())
    }

    /// Stops sending, and checks what every node holds.
    pub async fn verify(mut self, set: &Set) {
        let sent = self.finish().await;
        assert!(numbers(&set.agreed(TOPIC).await).into_iter().eq(0..sent));
    }

    /// Stops sending, waits until all has arrived, and returns how many messages that is.
    pub async fn finish(&mut self) -> u64 {
        self.counts.is_ending.store(true, SeqCst);
        in_time("the last sends", self.tasks.join_next()).await.unwrap().unwrap();
        let sent = self.counts.confirmed.load(SeqCst);
        self.reach(sent).await;
        sent
    }
}

async fn send(client: Client, counts: Arc<Counts>) {
    let (mut pending, mut numbers, mut last) = (VecDeque::new(), 0u64.., Instant::now());
    loop {
        while pending.len() < WINDOW && !counts.is_ending.load(SeqCst) {
            let message = Message::new(numbers.next().unwrap().to_string()).order_key("k");
            pending.push_back(client.submit_batch(TOPIC, [message]).await.unwrap());
            tokio::time::sleep(PAUSE).await;
        }
        let Some(oldest) = pending.pop_front() else { return };
        let offset = oldest.await.unwrap().iter().next().unwrap().offset;
        assert_eq!(offset, Some(counts.confirmed.fetch_add(1, SeqCst)));
        let mut longest = counts.longest_wait.lock();
        (*longest, last) = (last.elapsed().max(*longest), Instant::now());
    }
}

fn number(message: &Received) -> u64 {
    message.text().unwrap().parse().unwrap()
}

async fn subscribe(client: Client, counts: Arc<Counts>) {
    let mut subscription = client.subscribe(TOPIC, "all").await.unwrap();
    loop {
        let delivery = subscription.next().await.unwrap().unwrap();
        let number = number(&delivery);
        assert!(number <= counts.received.fetch_max(number + 1, SeqCst), "{number} came early");
        delivery.ack().await.unwrap();
    }
}

async fn read(client: Client, counts: Arc<Counts>) {
    while counts.confirmed.load(SeqCst) == 0 {
        tokio::time::sleep(PAUSE).await;
    }
    let mut reader = client.read(TOPIC).start(apogee_client::Start::Earliest).await.unwrap();
    loop {
        let message = reader.next().await.unwrap().unwrap();
        assert_eq!(number(&message), counts.read.fetch_add(1, SeqCst));
    }
}
