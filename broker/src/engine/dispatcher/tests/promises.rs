//! What the model must show.

use super::*;
use crate::engine::Error;

#[test]
fn every_order_keeps_its_promise_and_all_work_finishes() {
    let (mut most_behind, mut dead, mut overtakes, mut convictions) = (0, 0, 0, 0);
    for seed in 0..40 {
        println!("seed {seed}");
        let mut world = World::new(
            seed,
            [Order::Key, Order::Key, Order::Queue, Order::None][seed as usize % 4],
        );
        (0..2500).for_each(|_| world.step());
        world.drain(None);

        assert_eq!(world.unfinished, BTreeMap::new());
        let ledger = world.sequencer.ledger();
        let subscription = ledger.generation(world.generation).unwrap();
        for (queue, bounds) in ledger.topic_of(subscription).plain_queues() {
            assert_eq!(subscription.floor(queue), bounds.end);
        }
        assert_eq!(
            ledger.dead_letters(NAME.group).map_or(0, |topic| topic.letter_count()),
            world.dead.len() as u64
        );
        most_behind = most_behind.max(world.most_behind);
        dead += world.dead.len();
        overtakes += world.overtakes;
        convictions += world.convictions;
    }
    assert!(
        overtakes >= 300 && convictions >= 10,
        "{overtakes} overtakes, {convictions} convictions"
    );
    assert!(
        most_behind >= 3 && dead >= 100,
        "the seeds reach too little: {most_behind} keys behind, {dead} letters"
    );
}

#[test]
fn a_stuck_key_is_remembered_by_one_offset_while_the_others_drain() {
    let mut world = World::new(1, Order::Key);
    world.send(
        (0..4000).map(|nth| if nth % 2 == 0 { "stuck".into() } else { (nth % 11).to_string() }),
    );
    let stuck = world
        .unfinished
        .values()
        .copied()
        .max_by_key(|line| world.unfinished.values().filter(|&other| other == line).count());
    let stuck = stuck.unwrap();
    world.drain(stuck);

    assert!(world.unfinished.len() > 1500 && world.unfinished.values().all(|&line| line == stuck));
    let progress = &world.dispatcher.lanes.get(QueueId(stuck.unwrap().0)).unwrap().progress;
    assert!(progress.behind.len() == 1 && progress.passed.ranges().count() <= 130, "{progress:?}");

    world.restart();
    world.drain(None);
    assert_eq!(world.unfinished, BTreeMap::new());
}

#[test]
fn an_ack_out_of_key_order_shares_the_fate_of_the_earlier_message() {
    let mut world = World::new(2, Order::Queue);
    world.send((0..20).map(|_| "key".into()));
    world.join();
    world.scan();
    world.take(world.members[0]);
    let [first, second] = [world.held[0], world.held[1]];
    let early = v1::Answer {
        lease: second.lease,
        queue: second.place.0,
        offset: second.place.1,
        count: 1,
        ..Default::default()
    };
    assert_eq!(world.dispatcher.answer(&[early], world.now), []);
    world.answer(0, Outcome::Nack);

    // The model still counts both as unfinished, and insists on their order.
    assert!(
        world.unfinished.contains_key(&first.place) && world.unfinished.contains_key(&second.place)
    );
    world.drain(None);
    assert_eq!(world.unfinished, BTreeMap::new());
}

#[test]
fn a_group_that_stopped_at_a_cap_goes_on_after_a_restart() {
    let mut world = World::new(1, Order::Key);
    let count = lanes::RANGES_MAX as u64;
    let run = apogee_storage::Run::new(QueueId(0), count as u32, 0, Default::default());
    world.sequencer.send(world.topic, vec![run], false, None, None).unwrap();
    let mut delta = crate::engine::ledger::Delta::default();
    for offset in 0..count {
        let failures = 1 + offset as u32 % 2;
        let retry = crate::engine::ledger::Retry { failures, ..Default::default() };
        delta.retries.insert(offset..offset + 1, retry);
    }
    let changes = vec![delta.into_record(world.generation, QueueId(0))];
    let proposal = Proposal { changes, events: Vec::new() };
    world.sequencer.advance(world.generation, proposal, Vec::new()).unwrap();

    let ledger = world.sequencer.ledger();
    world.dispatcher =
        Dispatcher::new(ledger, ledger.generation(world.generation).unwrap(), world.now);
    world.dispatcher.refresh(ledger, world.now);
    world.join();
    assert!(world.dispatcher.report(world.now).stalled.is_some());
    while let Some(mut scan) = world.dispatcher.poll_scans(world.now).pop() {
        let _ = scan.found(scan.offsets.clone(), &[]);
        world.dispatcher.scanned(scan, world.now);
    }
    assert_eq!(world.dispatcher.ready_units(0), count);
}

#[test]
fn a_late_ack_and_a_dead_letter_exclude_each_other() {
    let mut world = World::new(3, Order::None);
    world.send((0..12).map(|_| "key".into()));
    world.join();
    world.scan();
    world.take(world.members[0]);
    let [acked, buried] = [world.held[0], world.held[1]].map(|Held { lease, place, .. }| {
        v1::Answer { lease, queue: place.0, offset: place.1, count: 1, ..Default::default() }
    });
    world.answer(0, Outcome::Reject);
    world.answer(0, Outcome::Reject);

    let burial = world.dispatcher.poll_burial(world.now).unwrap();
    assert_eq!(world.dispatcher.answer(&[acked], world.now), []);
    assert!(!world.dispatcher.buried(burial, world.now));
    world.bury();
    assert_eq!(world.dead, [(buried.queue, buried.offset)].into());
    assert_eq!(world.dispatcher.answer(&[buried], world.now), [(0, Error::DeadLettered)]);
}

#[test]
fn a_restart_takes_no_backlog_in_hand_because_a_priority_overtook_it() {
    let mut world = World::new(4, Order::Key);
    for queue in 0..QUEUES {
        world.send((0..2000).map(|nth| (nth % 5).to_string()));
        world.send((0..10 + queue).map(|_| String::new()));
    }
    world.join();
    for _ in 0..20 {
        world.scan();
        world.take(world.members[0]);
        while let Some(nth) = world.held.iter().position(|held| held.line.is_none()) {
            world.answer(nth, Outcome::Ack);
        }
    }
    world.propose(Vec::new());
    assert!(world.overtakes > 0);

    world.restart();
    world.join();
    (0..200).for_each(|_| world.scan());
    let ready = world.dispatcher.ready_units(0);
    assert!((1..=5).contains(&ready), "the keys' heads alone are in hand, not {ready} units");
    world.drain(None);
    assert_eq!(world.unfinished, BTreeMap::new());
}

#[test]
fn levels_that_have_left_too_many_gaps_let_the_cursor_close_them() {
    let mut world = World::new(5, Order::Key);
    let count = 100 * lanes::RANGES_MAX as u64;
    let run = apogee_storage::Run::new(
        QueueId(0),
        count as u32,
        priority::run_trait(9),
        Default::default(),
    );
    world.sequencer.send(world.topic, vec![run], false, None, None).unwrap();
    world.dispatcher.refresh(world.sequencer.ledger(), world.now);
    world.join();
    let (dispatcher, now) = (&mut world.dispatcher, world.now);
    let (mut finished, mut hindered) = (0, false);
    while finished < count {
        for mut scan in dispatcher.poll_scans(now) {
            let Range { start, end } = scan.offsets;
            // Every 64th message is urgent.
            let found = scan.level().map_or(start..end, |_| {
                let next = start.next_multiple_of(64);
                scan.offsets.end = end.min(next + 1);
                next..next + 1
            });
            let _ = (found.start < end).then(|| scan.found(found, &[]));
            dispatcher.scanned(scan, now);
        }
        hindered |= dispatcher.report(now).stalled.is_some();
        dispatcher.poll_call();
        let grants = dispatcher.take(world.members[0], now).map(|offer| offer.grants);
        assert!(grants.is_some() || dispatcher.has_chores(), "stuck after {finished}");
        for Grant { lease, portions, .. } in grants.into_iter().flatten() {
            for Portion { offsets, .. } in portions {
                finished += offsets.end - offsets.start;
                dispatcher.edit_lease(lease, now, |lane, hold, context| {
                    lane.ack(hold, offsets, context).unwrap()
                });
            }
        }
    }
    assert!(hindered && finished == count);
}

#[test]
fn lease_ids_rise_across_a_restart_with_the_clock_set_back() {
    let World { mut sequencer, generation, now, .. } = World::new(1, Order::None);
    let first_lease = |ledger: &Ledger, now| {
        Dispatcher::new(ledger, ledger.generation(generation).unwrap(), now).next_lease()
    };
    let an_hour_on = Now { time: now.after(Duration::from_hours(1)), ..now };
    let last = sequencer.take_entries().last().map(|entry| entry.id);
    let restarted = Sequencer::new(Arc::default(), sequencer.ledger().clone(), last, now.time);
    assert!(first_lease(restarted.ledger(), now) > first_lease(sequencer.ledger(), an_hour_on));
}
