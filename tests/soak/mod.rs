//! Every feature at once on one broker, at a steady pace, while retention and the cleaner work.
//!
//! Each confirmed message must reach each of its readers once. A run of five minutes or more must
//! also end with the memory, files, disk and latency that it had after its warm-up:
//!
//! ```sh
//! SOAK_SECONDS=3600 cargo test --release --test e2e soak:: -- --nocapture
//! ```

mod books;
mod gauges;
mod native;
mod rocketmq;
mod visitors;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use self::{books::Book, gauges::Gauges};
use crate::harness::{Broker, DEADLINE, in_time, setting};

/// A shorter run is mostly warm-up.
const JUDGED_FROM: Duration = Duration::from_secs(300);

struct Soak {
    broker: Arc<Broker>,
    books: Vec<Arc<Book>>,
    ending: CancellationToken,
    /// These end with `ending`, each once its round is confirmed.
    senders: JoinSet<()>,
    /// These end only by failing.
    readers: JoinSet<()>,
}

impl Soak {
    fn book(&mut self, topic: &'static str) -> Arc<Book> {
        self.books.push_mut(Book::new(topic)).clone()
    }

    /// Runs `round` once in each `period`, and at least once.
    fn repeat<F>(&mut self, period: Duration, mut round: impl FnMut() -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let ending = self.ending.clone();
        self.senders.spawn(async move {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks.tick().await;
            loop {
                round().await;
                if ending.run_until_cancelled(ticks.tick()).await.is_none() {
                    return;
                }
            }
        });
    }

    /// Lets `time` pass, and fails as soon as a client does.
    async fn run_for(&mut self, time: Duration) {
        tokio::select! {
            () = tokio::time::sleep(time) => {}
            Some(end) = self.readers.join_next() => panic!("a reader ended: {end:?}"),
            Some(end) = self.senders.join_next() => panic!("a sender ended: {end:?}"),
        }
    }

    /// Waits until the senders have ended, and every reader has all of its messages.
    async fn settle(&mut self) {
        in_time("the senders end", std::mem::take(&mut self.senders).join_all()).await;
        let started = Instant::now();
        while let Some(debt) = self.books.iter().find_map(|book| book.first_debt()) {
            assert!(started.elapsed() < DEADLINE, "{debt}");
            self.run_for(Duration::from_millis(200)).await;
        }
    }
}

#[tokio::test]
async fn under_every_feature_at_once_nothing_is_lost_and_no_cost_grows() {
    let length = Duration::from_secs(setting("SOAK_SECONDS", 4));
    let mut soak = Soak {
        broker: Broker::start_with(&["--retention=1s", "--check-interval=1s", "--log-level=warn"])
            .into(),
        books: Vec::new(),
        ending: CancellationToken::new(),
        senders: JoinSet::new(),
        readers: JoinSet::new(),
    };
    // The watcher's thread must end when the test fails, too.
    let _ends_all = soak.ending.clone().drop_guard();
    native::start(&mut soak).await;
    rocketmq::start(&mut soak).await;
    visitors::start(&mut soak).await;
    let read_archive = native::start_archive(&mut soak).await;
    let archive = soak.books.pop().unwrap();
    let (broker, ending) = (soak.broker.clone(), soak.ending.clone());
    let gauges = tokio::task::spawn_blocking(move || Gauges::watch(broker, ending));

    soak.run_for(length).await;
    soak.ending.cancel();
    let gauges = gauges.await.unwrap();
    let (table, risen) = gauges.judge(length);
    println!("{table}");
    soak.settle().await;
    read_archive(soak.broker.client().await).await;
    assert_eq!(archive.first_debt(), None);

    let totals = soak.books.iter().chain([&archive]).map(|book| book.totals());
    let (sent, finished) = totals.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
    println!("{sent} messages were confirmed, and finished {finished} times in all.");
    let metrics = soak.broker.get("/metrics").is(200, "apogee_cleaner_failures_total 0").body;
    metrics
        .lines()
        .filter(|line| line.starts_with("apogee_cleaner"))
        .for_each(|it| println!("{it}"));
    assert!(length < JUDGED_FROM || risen.is_empty(), "these did not stay level: {risen:?}");
}
