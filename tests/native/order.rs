//! Order by key and by queue, also around failures.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use futures_util::future::join_all;

use crate::{
    harness::{Broker, eventually},
    wire::*,
};

/// Checks deliveries of the numbers `0..`, where a number's key is its remainder by `keys`.
struct Referee {
    keys: u64,
    /// How many of each key are acked.
    finished: BTreeMap<u64, u64>,
    held: BTreeSet<u64>,
}

impl Referee {
    fn new(keys: u64) -> RefCell<Self> {
        RefCell::new(Self { keys, finished: BTreeMap::new(), held: BTreeSet::new() })
    }

    fn hold(&mut self, delivery: &[Item]) {
        let mut next = BTreeMap::new();
        for number in numbers(delivery) {
            let key = number % self.keys;
            let next = next.entry(key).or_insert_with(|| {
                assert!(self.held.insert(key), "key {key} is in two deliveries at once");
                self.finished.get(&key).copied().unwrap_or(0)
            });
            assert_eq!(number / self.keys, *next, "key {key} is out of order");
            *next += 1;
        }
    }

    /// Call it before the broker can learn of the delivery's end.
    fn let_go(&mut self, delivery: &[Item], acked: bool) {
        for number in numbers(delivery) {
            self.held.remove(&(number % self.keys));
            *self.finished.entry(number % self.keys).or_default() += u64::from(acked);
        }
    }

    fn total(&self) -> u64 {
        self.finished.values().sum()
    }
}

fn spread(keys: u64, count: u64) -> impl Iterator<Item = Message> {
    (0..count).map(move |number| keyed(number % keys, number))
}

#[tokio::test]
async fn sixteen_members_share_one_queue_and_each_key_keeps_its_order() {
    let broker = Broker::start();
    let (api, referee) = (broker.api(), Referee::new(500));
    let join = Join { prefetch: 20, ..joining("t", "g") };
    let members = join_all((0..16).map(|_| api.join(join.clone()))).await;
    api.send("t", spread(500, 10_000)).await;

    let busy = RefCell::new(BTreeSet::new());
    let work = async |(name, member): (usize, Reply<Member>)| {
        let mut member = member.unwrap();
        loop {
            let delivery = member.next().await.unwrap();
            referee.borrow_mut().hold(&delivery);
            busy.borrow_mut().insert(name);
            // A round trip, in which the others get their deliveries.
            member.settle(Vec::new(), Vec::new()).await.unwrap();
            referee.borrow_mut().let_go(&delivery, true);
            member.answer(&delivery, Outcome::Ack).await.unwrap();
        }
    };
    tokio::select! {
        _ = join_all(members.into_iter().enumerate().map(work)) => unreachable!(),
        () = eventually("all are acked", async || referee.borrow().total() == 10_000) => {}
    }
    assert_eq!(busy.borrow().len(), 16);
}

#[tokio::test]
async fn no_key_repeats_or_goes_back_while_members_come_and_go() {
    let broker = Broker::start();
    let (api, referee) = (broker.api(), Referee::new(40));
    api.add_queues("t", 3).await;
    api.send("t", spread(40, 3000)).await;

    let work = async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            let join = Join { prefetch: random.u32(1..40), ..joining("t", "g") };
            let mut member = broker.api().join(join).await.unwrap();
            loop {
                let delivery = member.next().await.unwrap();
                assert!(delivery.iter().all(|item| item.attempt == 1), "leaving counts no attempt");
                referee.borrow_mut().hold(&delivery);
                member.settle(Vec::new(), Vec::new()).await.unwrap();
                let dies = random.u8(..6) == 0;
                referee.borrow_mut().let_go(&delivery, !dies);
                if dies {
                    break;
                }
                member.answer(&delivery, Outcome::Ack).await.unwrap();
            }
        }
    };
    tokio::select! {
        _ = join_all((0..5).map(work)) => unreachable!(),
        () = async {
            eventually("all are acked", async || referee.borrow().total() == 3000).await;
            api.await_lag("g", 0).await;
        } => {}
    }
}

#[tokio::test]
async fn a_failing_key_with_a_long_backlog_holds_up_no_other_and_stays_in_order() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.add_group("g", 0, &[0]).await;
    api.send("t", (0..=50_000).map(|number| keyed("stuck", number))).await;
    api.send("t", spread(20, 400)).await;
    let memory_bytes = broker.anonymous_memory_bytes();

    let (mut member, referee) = (api.join(joining("t", "g")).await.unwrap(), Referee::new(20));
    let mut failures = 0;
    while referee.borrow().total() < 400 || failures < 3 {
        let (stuck, others): (Vec<_>, Vec<_>) = member
            .next()
            .await
            .unwrap()
            .into_iter()
            .partition(|it| it.message.order_key == "stuck");
        failures += stuck.len() as u32;
        assert!(stuck.iter().all(|item| (item.number(), item.attempt) == (0, failures)));
        referee.borrow_mut().hold(&others);
        referee.borrow_mut().let_go(&others, true);
        member.answer(&stuck, Outcome::Nack).await.unwrap();
        member.answer(&others, Outcome::Ack).await.unwrap();
    }
    assert_eq!(api.progress("g").await.lag, 50_001);
    assert!(broker.anonymous_memory_bytes() < memory_bytes + (16 << 20));

    broker.restart();
    let api = broker.api();
    let mut member = api.join(Join { prefetch: 8192, ..joining("t", "g") }).await.unwrap();
    assert!(numbers(&member.drain(50_001).await).into_iter().eq(0..=50_000));
    api.await_lag("g", 0).await;
}

#[tokio::test]
async fn a_new_group_keeps_key_order_unless_it_asks_for_none() {
    let broker = Broker::start();
    let api = broker.api();
    api.send("t", [keyed("a", "a1"), keyed("a", "a2"), keyed("b", "b1"), text("free")]).await;

    let ordered = receiving("t", "default");
    assert_eq!(bodies(&api.take(&ordered, 3).await), ["a1", "b1", "free"]);
    api.assert_dry(&ordered).await;

    let unordered = ReceiveRequest { order: Order::None.into(), ..receiving("t", "unordered") };
    assert_eq!(bodies(&api.take(&unordered, 4).await), ["a1", "a2", "b1", "free"]);
    let by_key = Join { order: Order::Key.into(), ..joining("t", "unordered") };
    assert_refused(api.join(by_key).await, ErrorCode::GroupConflict, &["\"none\"", "\"key\""]);
}

/// Acks messages of the key "a" until one delivery holds several, and returns that one.
async fn several_of_a_key(api: &Api) -> Vec<Item> {
    api.send("t", (0..50).map(|number| keyed("a", number))).await;
    loop {
        let delivery = api.try_receive(&receiving("t", "g")).await.unwrap();
        if delivery.len() >= 3 {
            return delivery;
        }
        api.ack(&delivery).await.unwrap();
    }
}

#[tokio::test]
async fn a_nack_takes_back_the_later_messages_of_its_key_and_other_keys_go_on() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    let held = several_of_a_key(&api).await;
    api.nack(&held[..1], Some(LONG_MS)).await;

    assert_refused(api.ack(&held[1..2]).await, ErrorCode::LeaseLost, &["delivered again"]);
    api.send("t", [keyed("b", "b1"), keyed("b", "b2")]).await;
    assert_eq!(bodies(&api.drain(&request, 2).await), ["b1", "b2"]);
}

#[tokio::test]
async fn a_key_goes_on_only_once_its_failed_message_is_dead_lettered() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.add_group("g", 2, &[10]).await;
    let held = several_of_a_key(&api).await;
    api.nack(&held[..1], None).await;

    let again = api.take(&request, 1).await;
    assert_eq!((again[0].number(), again[0].attempt), (held[0].number(), 2));
    api.nack(&again, None).await;
    let rest = api.drain(&request, 49 - held[0].number() as usize).await;
    assert!(numbers(&rest).into_iter().eq(held[1].number()..50));
    assert!(rest.iter().all(|item| item.attempt == 1), "being taken back counts no attempt");
    assert_eq!(api.dead_letters("g", 1).await[0].body, held[0].message.body);
}

#[tokio::test]
async fn an_ack_of_a_later_message_takes_effect_only_with_the_earlier_ones_of_its_key() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    let held = several_of_a_key(&api).await;
    let lag = api.progress("g").await.lag;

    api.ack(&held[1..2]).await.unwrap();
    assert_eq!(api.progress("g").await.lag, lag);
    api.ack(&held[..1]).await.unwrap();
    assert_eq!(api.progress("g").await.lag, lag - 2);

    api.ack(&held[3..]).await.unwrap();
    api.nack(&held[2..3], Some(0)).await;
    let rest = api.drain(&request, lag as usize - 2).await;
    assert!(numbers(&rest).into_iter().eq(held[2].number()..50));
}

#[tokio::test]
async fn a_purge_frees_no_key_before_its_lease_ends() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [keyed("a", "held"), keyed("a", "purged")]).await;
    let held = api.take(&request, 1).await;
    assert_eq!(api.purge("t").await, 2);

    api.send("t", [keyed("a", "next"), keyed("b", "other")]).await;
    assert_eq!(bodies(&api.drain(&request, 1).await), ["other"]);
    api.renew(&held, 10).await.unwrap();
    assert_eq!(bodies(&api.drain(&request, 1).await), ["next"]);
}

#[tokio::test]
async fn an_expiry_frees_no_key_before_its_lease_ends() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    let held = eventually("a message is leased before it expires", async || {
        api.send("t", [expiring(500, keyed("a", "held"))]).await;
        api.try_receive(&request).await.unwrap().pop()
    });
    let held = [held.await];
    pass(held[0].stored_at_ms + 500).await;

    api.send("t", [keyed("a", "next"), keyed("b", "other")]).await;
    assert_eq!(bodies(&api.drain(&request, 1).await), ["other"]);
    api.nack(&held, Some(0)).await;
    assert_eq!(bodies(&api.drain(&request, 1).await), ["next"]);
}

#[tokio::test]
async fn a_key_that_a_call_leased_stays_held_across_a_kill() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [keyed("a", "a1"), keyed("a", "a2")]).await;
    let held = api.take(&request, 1).await;

    broker.restart();
    let api = broker.api();
    api.send("t", [keyed("b", "b1")]).await;
    assert_eq!(bodies(&api.drain(&request, 1).await), ["b1"]);
    api.ack(&held).await.unwrap();
    assert_eq!(bodies(&api.drain(&request, 1).await), ["a2"]);
}

#[tokio::test]
async fn a_key_held_across_a_kill_comes_back_when_its_lease_would_have_ended() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [keyed("a", "a1"), keyed("a", "a2")]).await;
    let held = api.take(&request, 1).await;
    let ends_ms = now_ms() + 1000;
    api.renew(&held, 1000).await.unwrap();

    broker.restart();
    assert_eq!(bodies(&broker.api().take(&request, 1).await), ["a1"]);
    assert!(now_ms() >= ends_ms);
}

#[tokio::test]
async fn a_purge_and_a_restart_free_no_key_before_its_lease_ends() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [keyed("a", "held")]).await;
    let held = api.take(&request, 1).await;
    api.purge("t").await;
    api.send("t", [keyed("a", "next"), keyed("b", "other")]).await;

    broker.restart();
    let api = broker.api();
    assert_eq!(bodies(&api.drain(&request, 1).await), ["other"]);
    api.ack(&held).await.unwrap();
    assert_eq!(bodies(&api.drain(&request, 1).await), ["next"]);
}

#[tokio::test]
async fn a_nack_after_a_kill_frees_a_key_that_a_call_leased() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [keyed("a", "a1"), keyed("a", "a2")]).await;
    let held = api.take(&request, 1).await;

    broker.restart();
    let api = broker.api();
    api.nack(&held, Some(0)).await;
    assert_eq!(bodies(&api.drain(&request, 2).await), ["a1", "a2"]);
}

#[tokio::test]
async fn after_a_kill_only_the_current_receipt_of_a_key_counts() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.send("t", [keyed("a", "a1"), keyed("a", "a2")]).await;
    let outdated = api.take(&ReceiveRequest { lease_ms: 10, ..request.clone() }, 1).await;
    let current = api.take(&request, 1).await;

    for stop in [Broker::kill, Broker::stop] {
        stop(&mut broker);
        broker.restart();
        let api = broker.api();
        assert_refused(api.ack(&outdated).await, ErrorCode::LeaseLost, &[]);
        api.nack(&outdated, Some(0)).await;
        api.renew(&current, LONG_MS).await.unwrap();
        api.assert_dry(&request).await;
        assert_eq!(api.progress("g").await.leased, 1);
    }
    broker.api().ack(&current).await.unwrap();
    broker.restart();
    assert_eq!(bodies(&broker.api().drain(&request, 1).await), ["a2"]);
}

#[tokio::test]
async fn a_long_backlog_of_a_key_leased_across_kills_keeps_its_order() {
    let (mut broker, request) = (Broker::start(), receiving("t", "g"));
    broker.api().send("t", spread(3, 6000)).await;
    let (referee, mut random) = (Referee::new(3), fastrand::Rng::with_seed(1));
    while referee.borrow().total() < 6000 {
        let waiting = ReceiveRequest { wait_ms: LONG_MS, ..request.clone() };
        let held = broker.api().try_receive(&waiting).await.unwrap();
        referee.borrow_mut().hold(&held);
        if held.len() > 1 && random.u8(..3) == 0 {
            broker.restart();
        }
        let (acked, rest) = held.split_at(held.len() - usize::from(random.u8(..8) == 0));
        referee.borrow_mut().let_go(acked, true);
        referee.borrow_mut().let_go(rest, false);
        if !acked.is_empty() {
            broker.api().ack(acked).await.unwrap();
        }
        if !rest.is_empty() {
            broker.api().nack(rest, Some(0)).await;
        }
    }
    assert_eq!(broker.api().progress("g").await.lag, 0);
}

#[tokio::test]
async fn a_seek_ends_the_leases_of_keys_in_every_queue() {
    let mut broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    api.add_queues("t", 2).await;
    api.send("t", spread(20, 20)).await;
    api.take(&request, 20).await;
    let (topic, group, to) = ("t".into(), "g".into(), at(start::At::Earliest(true)));
    let one_queue = SeekRequest { topic, group, to, queue: Some(0), ..Default::default() };
    api.admin().seek(one_queue).await.unwrap();
    broker.stop();
    broker.restart();
    broker.api().drain(&request, 20).await;
}

#[tokio::test]
async fn under_order_by_queue_one_member_holds_a_queue_at_a_time() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 2).await;
    for queue in 0..2 {
        let request = SendRequest { queue: Some(queue), ..sending("t", (0..6).map(text)) };
        api.try_send(request).await.unwrap();
    }
    let order = Order::Queue.into();
    let request = ReceiveRequest { order, max_messages: 3, ..receiving("t", "g") };
    let (first, second) = (api.take(&request, 3).await, api.take(&request, 3).await);
    assert_eq!([numbers(&first), numbers(&second)], [[0, 1, 2]; 2]);
    assert!(first.iter().all(|item| item.queue != second[0].queue));
    api.assert_dry(&request).await;

    api.ack(&first[..1]).await.unwrap();
    api.nack(&first[1..2], Some(0)).await;
    let rest = api.drain(&request, 5).await;
    assert_eq!(numbers(&rest), [1, 2, 3, 4, 5]);
    assert!(rest.iter().all(|item| item.queue == first[0].queue));
}

#[tokio::test]
async fn adding_queues_moves_no_key() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 3).await;
    api.send("t", spread(30, 30)).await;
    let settings = Some(TopicSettings { queues: Some(8), ..Default::default() });
    api.admin().update_topic(PutTopicRequest { name: "t".into(), settings }).await.unwrap();
    api.send("t", spread(30, 30)).await;

    let drained = api.drain(&receiving("t", "g"), 60).await;
    let homes: BTreeSet<_> = drained.iter().map(|item| (item.number(), item.queue)).collect();
    assert_eq!(homes.len(), 30);
    assert_eq!(homes.iter().map(|&(_, queue)| queue).collect::<BTreeSet<_>>(), [0, 1, 2].into());
}

#[tokio::test]
async fn a_keyed_delivery_fits_the_limit_that_grpc_clients_have_by_default() {
    let broker = Broker::start();
    let api = broker.api();
    // Tiny messages first, so that the broker expects many of the larger ones to fit.
    let body = |nth: u32| if nth < 2000 { String::new() } else { "x".repeat(180) };
    api.send("t", (0..40_000).map(|nth| keyed(nth, body(nth)))).await;
    let mut member = api.join(Join { prefetch: 65_536, ..joining("t", "g") }).await.unwrap();
    let (mut count, mut largest_bytes) = (0, 0);
    while count < 40_000 {
        let delivery = member.next().await.unwrap();
        // At worst each message has an envelope of its own.
        let bytes = |item: &Item| prost::Message::encoded_len(&item.message) + 53;
        largest_bytes = largest_bytes.max(delivery.iter().map(bytes).sum());
        count += delivery.len();
    }
    assert!((2 << 20..4 << 20).contains(&largest_bytes), "{largest_bytes} bytes");
}
