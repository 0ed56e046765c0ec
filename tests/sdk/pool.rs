//! The SDK's worker pool.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use apogee_client::{Error, ErrorCode, Message, Received, proto};
use parking_lot::Mutex;
use tokio::sync::{Barrier, Notify, mpsc, oneshot};

use crate::{harness::in_time, sdk_support::*};

fn steps(keys: usize, steps: usize) -> impl Iterator<Item = Message> {
    (0..keys * steps)
        .map(move |n| Message::new((n / keys).to_string()).order_key((n % keys).to_string()))
}

#[tokio::test(flavor = "multi_thread")]
async fn pools_keep_each_key_in_order_through_errors_and_panics() {
    #[derive(Default)]
    struct Seen {
        running: HashSet<String>,
        done: HashMap<String, Vec<String>>,
        overlaps: usize,
    }
    let (_broker, client) = start().await;
    create_hasty_group(&client).await;
    client.send_batch(TOPIC, steps(50, 40)).await.unwrap();
    let seen = Arc::new(Mutex::new(Seen::default()));
    let handler = {
        let seen = seen.clone();
        move |message: Received| {
            let seen = seen.clone();
            async move {
                let key = message.order_key().unwrap().to_owned();
                let overlaps = !seen.lock().running.insert(key.clone());
                tokio::task::yield_now().await;
                let mut seen = seen.lock();
                seen.overlaps += usize::from(overlaps);
                seen.running.remove(&key);
                match (message.attempt(), message.offset() % 97) {
                    (1, 0) => std::panic::resume_unwind(Box::new("a bug")),
                    (1, 1..10) => return Err("a failure"),
                    _ => seen.done.entry(key).or_default().push(message.text().unwrap().into()),
                }
                Ok(())
            }
        }
    };
    let pool = async || {
        let orders = client.subscribe(TOPIC, GROUP).prefetch(100).await.unwrap();
        let (stop, stopped) = oneshot::channel();
        let pool = orders.run(16, handler.clone()).until(stopped).into_future();
        let (ended, ()) = tokio::join!(pool, async {
            wait_for_progress(&client, |group| group.lag == 0).await;
            stop.send(()).unwrap();
        });
        ended.unwrap();
    };
    tokio::join!(pool(), pool());
    let seen = seen.lock();
    assert_eq!((seen.overlaps, seen.done.len()), (0, 50));
    seen.done.values().for_each(|steps| assert_eq!(*steps, numbers(0..40)));
}

#[tokio::test]
async fn every_worker_is_busy_at_once_even_beyond_the_default_prefetch() {
    let (_broker, client) = start().await;
    client.send_batch(TOPIC, steps(1500, 1)).await.unwrap();
    let everyone = Arc::new(Barrier::new(1500));
    let orders = client.subscribe(TOPIC, GROUP).limit(1500).await.unwrap();
    let pool = orders.run(1500, move |_| {
        let everyone = everyone.clone();
        async move {
            everyone.wait().await;
            Ok::<_, Error>(())
        }
    });
    in_time("all handlers meet", pool).await.unwrap();
    assert_eq!(progress(&client).await.lag, 0);
}

#[tokio::test]
async fn a_stopped_pool_finishes_its_running_handlers_and_hands_back_the_rest() {
    let (_broker, client) = start().await;
    client.send_batch(TOPIC, ["running", "buffered"]).await.unwrap();
    let (started, stopping) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let signals = (started.clone(), stopping.clone());
    let pool = client.subscribe(TOPIC, GROUP).await.unwrap().run(1, move |_| {
        let (started, stopping) = signals.clone();
        async move {
            started.notify_one();
            stopping.notified().await;
            Ok::<_, Error>(())
        }
    });
    let stop = async {
        started.notified().await;
        stopping.notify_one();
    };
    in_time("the pool stops", pool.until(stop)).await.unwrap();
    let mut orders = client.subscribe(TOPIC, GROUP).await.unwrap();
    let _buffered = expect(&mut orders, "buffered", 1).await;
}

#[tokio::test]
async fn a_handler_that_hangs_is_cancelled_before_its_key_runs_again() {
    let (_broker, client) = start().await;
    create_hasty_group(&client).await;
    client.send(TOPIC, keyed("a1")).await.unwrap();
    let (report, mut reports) = mpsc::unbounded_channel();
    let running = Arc::new(tokio::sync::Mutex::new(()));
    let orders = client.subscribe(TOPIC, GROUP).max_age(Duration::from_millis(300)).limit(2);
    let pool = orders.await.unwrap().run(4, move |message| {
        let (running, report) = (running.clone(), report.clone());
        async move {
            let alone = running.try_lock();
            report.send((message.attempt(), alone.is_ok())).unwrap();
            if message.attempt() == 1 {
                std::future::pending::<()>().await;
            }
            Ok::<_, Error>(())
        }
    });
    in_time("the retry", pool).await.unwrap();
    assert_eq!([reports.recv().await, reports.recv().await], [Some((1, true)), Some((2, true))]);
}

#[tokio::test]
async fn a_pool_ends_with_the_error_that_ends_its_subscription() {
    let (_broker, client) = start().await;
    let pool = client.subscribe(TOPIC, GROUP).await.unwrap().run(4, async |_| Ok::<_, Error>(()));
    client.admin().delete_topic(proto::TopicRequest { name: TOPIC.into() }).await.unwrap();
    assert_eq!(in_time("the end", pool).await.unwrap_err().code(), Some(ErrorCode::NotFound));
}
