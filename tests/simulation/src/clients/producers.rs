//! Sending: plain, keyed, urgent, delayed and transactional messages, and what follows a send.

use apogee_broker::{
    engine::{Error, Result},
    node::Caller,
};
use apogee_proto::{
    batch,
    v1::{self, ErrorCode, Verdict, message::Delay},
};
use tokio::time::sleep;
use tracing::info;

use super::{Client, by_chance, is_passing, rest};
use crate::{
    model::{Fate, Id},
    plan::{ORDERS, one_of},
    scheduler::{self, dice},
    trace::tally,
    world::{millis, world},
};

const PRODUCER_GROUP: &str = "checkout";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Plain,
    Delayed,
    Transactional,
}

fn draft(producer: usize, kind: Kind) -> v1::Message {
    let colour = one_of(&["red", "blue"]);
    let mut body = vec![0; dice().usize(..=world().plan.body_bytes_max)];
    dice().fill(&mut body);
    let mut message = v1::Message {
        body: body.into(),
        tag: colour.into(),
        properties: [("colour".into(), colour.into())].into(),
        ..v1::Message::default()
    };
    match (kind, dice().u8(..8)) {
        (Kind::Delayed, _) => {
            let due = scheduler::wall_time() + millis(0..2000);
            message.delay = Some(Delay::DeliverAtMs(due.as_millis() as u64));
        }
        (_, 0) => message.priority = Some(dice().u32(..10)),
        (_, 1..5) => message.order_key = format!("key-{producer}-{}", dice().u8(..3)),
        _ => {}
    }
    message
}

pub async fn produce(producer: usize) {
    let (plan, mut client) = (&world().plan, Client::default());
    let gap_ms_max = 2 * plan.storm.as_millis() as u64 / u64::from(plan.requests);
    for number in 1..=u64::from(plan.requests) {
        // Sends come in bursts, so that they share syncs, and not at all once the storm is over.
        if dice().bool() && !world().is_calm() {
            sleep(millis(0..gap_ms_max * 3 / 2)).await;
        }
        let topic = one_of(&[ORDERS, one_of(&plan.topics())]);
        let kind = one_of(&[Kind::Plain, Kind::Plain, Kind::Delayed, Kind::Transactional]);
        let verdict =
            || (kind == Kind::Transactional).then(|| one_of(&[Verdict::Commit, Verdict::Rollback]));
        let add = |_| world().model().add(topic, draft(producer, kind), verdict());
        let ids: Vec<_> = (0..one_of(&[1, 1, 2, 6])).map(add).collect();
        let mut messages = Vec::new();
        ids.iter().for_each(|&id| batch::push(&mut messages, &world().model().message(id).content));
        let request = v1::SendRequest {
            topic: topic.into(),
            batch: messages.into(),
            sequence: Some(v1::Sequence {
                producer: format!("producer-{producer}"),
                number,
                oldest_unconfirmed: number,
            }),
            transaction: verdict().map(|_| v1::Transaction {
                producer_group: PRODUCER_GROUP.into(),
                check_after_ms: 0,
            }),
            ..v1::SendRequest::default()
        };
        info!("producer {producer} sends {ids:?} to {topic}, {kind:?}");
        let Some(numbers) = send_surely(&mut client, request, &ids).await else { continue };
        match kind {
            Kind::Delayed if dice().u8(..3) == 0 => cancel(&mut client, ids[0]).await,
            // The rest are left to the checker.
            Kind::Transactional if dice().u8(..4) > 0 => {
                conclude(&mut client, ids[0], numbers[0]).await
            }
            _ => {}
        }
    }
}

/// Sends until that is confirmed, and gives the messages' numbers, or until it has surely failed.
async fn send_surely(
    client: &mut Client,
    request: v1::SendRequest,
    ids: &[Id],
) -> Option<Vec<u64>> {
    let mut may_be_stored = false;
    loop {
        let (request, own_ids) = (request.clone(), ids.to_vec());
        match client.call(|caller| send(caller, request, own_ids)).await {
            Ok(_) if by_chance(0.1) => tally("replies dropped", 1),
            Ok(numbers) => {
                tally("messages confirmed", ids.len() as u64);
                return Some(numbers);
            }
            Err(error) if !is_passing(&error) => panic!("the send of {ids:?} was refused: {error}"),
            Err(error) if error.code() == ErrorCode::Unavailable => {}
            Err(error) if !may_be_stored && by_chance(0.2) => {
                info!("{ids:?} are given up, as {error}");
                tally("sends that failed for certain", 1);
                ids.iter().for_each(|&id| world().model().set_fate(id, Fate::Hidden));
                return None;
            }
            Err(_) => {
                rest().await;
                continue;
            }
        }
        may_be_stored = true;
        rest().await;
    }
}

async fn send(caller: Caller, request: v1::SendRequest, ids: Vec<Id>) -> Result<Vec<u64>> {
    let is_half = request.transaction.is_some();
    let sent = caller.confirm(caller.send(request).await?).await?;
    let places = sent.placements.iter().flat_map(|run| {
        (0..run.count.into())
            .map(|nth: u64| (run.number + nth, run.offset.map(|first| (run.queue, first + nth))))
    });
    let (numbers, places): (Vec<_>, Vec<_>) = places.unzip();
    info!("{ids:?} are confirmed at {places:?}");
    assert_eq!(places.len(), ids.len(), "each message has its place");
    let mut model = world().model();
    for (id, place) in ids.into_iter().zip(places).filter(|_| !is_half) {
        model.set_fate(id, Fate::Owed);
        place.inspect(|&place| model.place(id, place));
    }
    Ok(numbers)
}

async fn cancel(client: &mut Client, id: Id) {
    world().model().set_fate(id, Fate::Open);
    let cancel = move |caller: Caller| async move {
        let topic = world().model().message(id).topic.into();
        let cancelled =
            caller.cancel_timer(v1::CancelTimerRequest { id: id.to_string(), topic }).await;
        info!("the cancelling of {id} gives {cancelled:?}");
        match cancelled {
            Ok(()) => world().model().set_fate(id, Fate::Hidden),
            Err(Error::AlreadyDue(_)) => world().model().set_fate(id, Fate::Owed),
            Err(error) if is_passing(&error) => return Err(error),
            Err(error) => assert_eq!(error.code(), ErrorCode::NotFound, "{error}"),
        }
        tally("timers cancelled", 1);
        Ok(())
    };
    _ = client.insist(cancel).await;
}

async fn decide(caller: &Caller, transaction: u64, verdict: Verdict) -> Result<Option<ErrorCode>> {
    let decisions = vec![v1::Decision { transaction, verdict: verdict.into() }];
    let refusals = caller.decide(v1::DecideRequest { decisions }).await?.refusals;
    Ok(refusals.first().and_then(|refusal| refusal.error.as_ref()).map(v1::Error::code))
}

/// Decides as the producer's database says.
async fn decide_rightly(caller: Caller, id: Id, transaction: u64) -> Result<Verdict> {
    let verdict = world().model().message(id).verdict.expect("it is a half message");
    let commits = verdict == Verdict::Commit;
    if commits {
        world().model().reveal(id);
    }
    let refusal = decide(&caller, transaction, verdict).await?;
    info!("{verdict:?} of {id} is answered, refused with {refusal:?}");
    match refusal {
        None if commits => world().model().set_fate(id, Fate::Owed),
        // It was decided long ago, or lost with what async flush had not synced.
        None | Some(ErrorCode::NotFound) => {}
        Some(ErrorCode::NoRoom) => return Err(Error::Stopping),
        Some(code) => panic!("{verdict:?} of message {id} was refused with {code:?}"),
    }
    tally("transactions decided", 1);
    Ok(verdict)
}

/// Decides, and then tries the opposite, as a late or confused producer might.
async fn conclude(client: &mut Client, id: Id, transaction: u64) {
    let verdict = client.insist(move |caller| decide_rightly(caller, id, transaction)).await;
    let verdict = verdict.expect("a decision is refused by item");
    if !world().plan.is_async() && dice().bool() {
        let opposite = if verdict == Verdict::Commit { Verdict::Rollback } else { Verdict::Commit };
        let overturned = client
            .call(move |caller| async move { decide(&caller, transaction, opposite).await })
            .await;
        assert_ne!(overturned, Ok(None), "message {id} was decided both ways");
    }
}

pub async fn answer_checks() {
    let mut client = Client::default();
    loop {
        let answer = async |_, caller: Caller| -> Result<()> {
            let mut checker = caller.checker(PRODUCER_GROUP.into())?;
            loop {
                let check = checker.next().await?;
                let half =
                    check.message.and_then(|stored| stored.message).expect("it has a message");
                let id = half.id.parse().expect("it is the model's");
                if !by_chance(0.2) {
                    decide_rightly(caller.clone(), id, check.transaction).await?;
                }
            }
        };
        _ = client.session(answer).await;
        rest().await;
    }
}
