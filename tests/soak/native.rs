//! Steady traffic through the SDK, in every mode of delivery.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use apogee_client::{Check, Client, Delivery, Filter, Message, Order, SubscribeBuilder, Verdict};

use super::{
    Soak,
    books::{Account, Book, Wants, body, number_of, order_key},
};
use crate::wire::{self, TopicSettings, now_ms};

pub const WORK: &str = "work";
pub const KEYED: &str = "keyed";
/// The group on both of those topics in which members also come and go.
pub const CREW: &str = "crew";
const ATTEMPTS: u32 = 3;

pub async fn start(soak: &mut Soak) {
    shared_and_filtered(soak).await;
    ordered(soak).await;
    broadcast(soak).await;
    timers(soak).await;
    transactions(soak).await;
    retries(soak).await;
}

fn all(_: u64) -> bool {
    true
}

/// Sends `count` messages as one batch, four times a second.
async fn feed(soak: &mut Soak, book: Arc<Book>, count: u64, dress: fn(u64, Message) -> Message) {
    let client = soak.broker.client().await;
    soak.repeat(Duration::from_millis(250), move || {
        let messages = book.take_numbers(count).map(|number| dress(number, body(number).into()));
        let (client, topic, messages) = (client.clone(), book.topic, messages.collect::<Vec<_>>());
        async move { drop(client.send_batch(topic, messages).await.unwrap()) }
    });
}

/// Acks each delivery once `handle` has seen it, and then rests for `pause`.
async fn consume(
    soak: &mut Soak,
    joining: SubscribeBuilder,
    pause: Duration,
    handle: impl Fn(&Delivery) + Send + 'static,
) {
    let mut subscription = joining.await.unwrap();
    soak.readers.spawn(async move {
        loop {
            let delivery = subscription.next().await.unwrap().unwrap();
            handle(&delivery);
            delivery.ack().await.unwrap();
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
        }
    });
}

async fn tally(soak: &mut Soak, joining: SubscribeBuilder, account: Arc<Account>) {
    consume(soak, joining, Duration::ZERO, move |it| _ = account.finish(it.body())).await;
}

async fn shared_and_filtered(soak: &mut Soak) {
    let (book, client) = (soak.book(WORK), soak.broker.client().await);
    soak.broker.api().add_queues(WORK, 4).await;
    let crew = book.account(CREW, all);
    tally(soak, client.subscribe(WORK, CREW), crew.clone()).await;
    tally(soak, client.subscribe(WORK, CREW), crew.clone()).await;
    let slow = client.subscribe(WORK, CREW).prefetch(2);
    consume(soak, slow, Duration::from_millis(500), move |it| _ = crew.finish(it.body())).await;

    let filters: [(_, _, Wants); 3] = [
        ("by-tag", Filter::tags("kind.0 || kind.1"), |number| number % 16 < 2),
        ("by-pattern", Filter::tag_pattern("*.5"), |number| number % 16 == 5),
        ("by-sql", Filter::sql("amount >= 90"), |number| number % 100 >= 90),
    ];
    for (group, filter, wants) in filters {
        tally(soak, client.subscribe(WORK, group).filter(filter), book.account(group, wants)).await;
    }

    let (mut puller, account) =
        (client.puller(WORK, "puller").await.unwrap(), book.account("puller", all));
    // From its first commit on, the group holds back what it has not read.
    puller.commit().await.unwrap();
    soak.readers.spawn(async move {
        loop {
            puller.poll().await.unwrap().iter().for_each(|it| _ = account.finish(it.body()));
            puller.commit().await.unwrap();
        }
    });

    feed(soak, book, 150, |number, message| {
        let message = message.id(format!("work-{number}")).key(format!("customer-{}", number / 5));
        message.tag(format!("kind.{}", number % 16)).property("amount", (number % 100).to_string())
    })
    .await;
}

async fn ordered(soak: &mut Soak) {
    let (book, client) = (soak.book(KEYED), soak.broker.client().await);
    soak.broker.api().add_queues(KEYED, 4).await;
    for (group, order) in [(CREW, Order::Key), ("by-queue", Order::Queue)] {
        let account = book.account(group, all);
        for account in [account.clone(), account] {
            let joining = client.subscribe(KEYED, group).order(order);
            consume(soak, joining, Duration::ZERO, move |it| account.finish_in_order(it.body()))
                .await;
        }
    }
    feed(soak, book, 30, |number, message| message.order_key(order_key(number))).await;
}

async fn broadcast(soak: &mut Soak) {
    let (book, client) = (soak.book("prices"), soak.broker.client().await);
    // These readers hold nothing back.
    let settings = TopicSettings { retention_ms: Some(30_000), ..Default::default() };
    soak.broker.api().add_topic(book.topic, settings).await;
    for member in ["east", "west"] {
        let joining = client.subscribe(book.topic, "caches").member(member);
        tally(soak, joining, book.account(member, all)).await;
    }
    let (mut reader, account) = (client.read(book.topic).await.unwrap(), book.account("look", all));
    soak.readers.spawn(async move {
        loop {
            account.finish(reader.next().await.unwrap().unwrap().body());
        }
    });
    feed(soak, book, 10, |_, message| message).await;
}

async fn timers(soak: &mut Soak) {
    let (book, client) = (soak.book("reminders"), soak.broker.client().await);
    let account = book.account("waker", all);
    consume(soak, client.subscribe(book.topic, "waker"), Duration::ZERO, move |it| {
        let (number, due_ms) = (account.finish(it.body()), it.property("due").unwrap());
        assert!(now_ms() >= due_ms.parse().unwrap(), "reminder {number} came early");
    })
    .await;
    feed(soak, book, 20, |number, message| {
        let due_ms = now_ms() + number % 4 * 600;
        let due = UNIX_EPOCH + Duration::from_millis(due_ms);
        message.deliver_at(due).property("due", due_ms.to_string())
    })
    .await;
}

/// A third are rolled back, and some of each kind are left to the checker.
async fn transactions(soak: &mut Soak) {
    let (book, client) = (soak.book("deals"), soak.broker.client().await);
    let commits = |number: u64| !number.is_multiple_of(3);
    tally(soak, client.subscribe(book.topic, "closer"), book.account("closer", commits)).await;
    let verdict = move |number| if commits(number) { Verdict::Commit } else { Verdict::Rollback };
    let checker = move |check: Check| async move { verdict(number_of(check.body())) };
    let producer = client.transactions("dealers", checker).await.unwrap();
    let producer = producer.check_after(Duration::from_secs(1));
    // The checker outlives the sends, to settle the last of them.
    let checking = producer.clone();
    soak.readers.spawn(async move {
        let _checking = checking;
        std::future::pending().await
    });
    soak.repeat(Duration::from_millis(250), move || {
        let (producer, topic) = (producer.clone(), book.topic);
        let number = book.take_numbers(1).start;
        let local = if number.is_multiple_of(5) { Verdict::Unknown } else { verdict(number) };
        async move { _ = producer.send(topic, body(number), async |_| local).await.unwrap() }
    });
}

/// Messages with priorities, of which some fail once and some every time.
async fn retries(soak: &mut Soak) {
    let (book, client) = (soak.book("jobs"), soak.broker.client().await);
    soak.broker.api().add_group("workers", ATTEMPTS, &[300]).await;
    let is_poison = |number: u64| number.is_multiple_of(25);
    let done = book.account("workers", |number| !number.is_multiple_of(25));
    let mut jobs = client.subscribe(book.topic, "workers").await.unwrap();
    soak.readers.spawn(async move {
        loop {
            let job = jobs.next().await.unwrap().unwrap();
            let number = number_of(job.body());
            if is_poison(number) || number.is_multiple_of(7) && job.attempt() == 1 {
                job.nack().await.unwrap();
            } else {
                assert_eq!(
                    job.attempt(),
                    if number.is_multiple_of(7) { 2 } else { 1 },
                    "job {number}"
                );
                done.finish(job.body());
                job.ack().await.unwrap();
            }
        }
    });
    let letters = client.subscribe("%DLQ%workers", "undertakers");
    tally(soak, letters, book.account("undertakers", is_poison)).await;
    feed(soak, book, 20, |number, message| message.priority((number % 10) as u32)).await;
}

/// A slow topic that is read only after the run, so that the cleaner must move its messages.
pub async fn start_archive(soak: &mut Soak) -> impl AsyncFnOnce(Client) + use<> {
    let (book, api) = (soak.book("archive"), soak.broker.api());
    let account = book.account("historian", all);
    let topic = book.topic;
    soak.repeat(Duration::from_secs(2), move || {
        let (api, number) = (api.clone(), book.take_numbers(1).start);
        async move { api.send(topic, [wire::text(body(number))]).await }
    });
    async move |client| {
        let mut offset = 0;
        loop {
            let page = client.pull(topic, 0, offset).await.unwrap();
            page.messages.iter().for_each(|it| _ = account.finish(it.body()));
            offset = page.next_offset;
            if offset == page.end_offset {
                return;
            }
        }
    }
}
