//! Consuming by stream, by `Receive` and by pull, with every kind of answer and with none.

use std::sync::Arc;

use apogee_broker::{
    engine::{Generation, Result, dispatcher::LeaseId, excerpt::singles},
    node::{Caller, Gate, Receipt},
};
use apogee_proto::v1::{self, ErrorCode, Outcome};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::{Client, by_chance, is_passing, rest};
use crate::{
    model::{Asked, Id, Tick},
    plan::{Mode, Reader, one_of},
    scheduler::dice,
    world::{millis, world},
};

/// Acks that were sent and not confirmed. The next session, on whatever node, sends them again.
type Unconfirmed = Arc<Mutex<Option<(Generation, Vec<(Id, v1::Answer)>)>>>;

fn reader(nth: usize) -> &'static Reader {
    &world().plan.readers[nth]
}

fn is_mischievous() -> bool {
    by_chance(world().plan.mischief)
}

pub async fn consume(nth: usize) {
    let (mut client, streams) = (Client::default(), dice().bool());
    let unconfirmed = Unconfirmed::default();
    loop {
        let unconfirmed = unconfirmed.clone();
        let session = move |gate, caller| async move {
            confirm(nth, &caller, &unconfirmed).await?;
            match reader(nth).mode {
                Mode::Pull => pull(nth, caller).await,
                _ if streams => stream(nth, gate, caller, unconfirmed).await,
                _ => receive(nth, gate, caller, unconfirmed).await,
            }
        };
        if let Err(error) = client.session(session).await {
            let is_expected = is_passing(&error) || error.code() == ErrorCode::Moved;
            assert!(is_expected, "{} was refused: {error}", reader(nth).name());
        }
        rest().await;
    }
}

fn join(nth: usize) -> v1::Join {
    let Reader { topic, group, member, filter, .. } = reader(nth);
    v1::Join {
        topic: (*topic).into(),
        group: group.clone(),
        member: member.clone(),
        filter: filter.clone(),
        prefetch: one_of(&[1, 4, 100]),
        ..v1::Join::default()
    }
}

/// A delivery in a consumer's hands.
struct InHand {
    nth: usize,
    name: Tick,
    messages: Vec<(Id, v1::Answer)>,
}

impl Drop for InHand {
    fn drop(&mut self) {
        world().model().let_go(self.nth, self.name);
    }
}

impl InHand {
    fn take(nth: usize, asked: Asked, gate: &Gate, delivery: &v1::Delivery) -> Self {
        let (name, ids) = world().model().deliver(nth, asked, Some(gate), &delivery.runs);
        let answers = singles(&delivery.runs).map(|single| v1::Answer {
            lease: delivery.lease,
            queue: single.run.queue,
            offset: single.offset,
            count: 1,
            ..v1::Answer::default()
        });
        Self { nth, name, messages: ids.into_iter().zip(answers).collect() }
    }

    /// Works on the messages in order. Gives those to ack, and the answer that ended that, if any.
    async fn handle(mut self) -> (Vec<(Id, v1::Answer)>, Option<v1::Answer>) {
        let Reader { lease, member, .. } = reader(self.nth);
        if is_mischievous() {
            sleep(one_of(&[millis(1..30), millis(1..30), *lease + millis(1..100)])).await;
        }
        let mut acks = std::mem::take(&mut self.messages);
        let failed = acks.iter().position(|_| is_mischievous()).map(|at| acks.split_off(at)[0]);
        let outcomes = [Outcome::Nack, Outcome::Nack, Outcome::Release, Outcome::Reject];
        // Members would share their dead letters.
        let outcome = one_of(if member.is_empty() { &outcomes } else { &outcomes[..3] });
        info!(
            "delivery {} is answered up to {:?}, which gets {outcome:?}",
            self.name,
            failed.map(|it| it.0)
        );
        let mut model = world().model();
        acks.iter().for_each(|(id, _)| model.begin_answer(self.nth, *id, Outcome::Ack));
        failed.inspect(|(id, _)| model.begin_answer(self.nth, *id, outcome));
        drop(model);
        (acks, failed.map(|(_, answer)| v1::Answer { outcome: outcome.into(), ..answer }))
    }
}

async fn stream(nth: usize, gate: Gate, caller: Caller, unconfirmed: Unconfirmed) -> Result<()> {
    let member = caller.subscribe(&join(nth), String::new()).await?;
    let generation = member.joined()?.generation;
    loop {
        let asked = world().model().ask();
        let deliveries = member.next(async {}).await?;
        let in_hand: Vec<_> =
            deliveries.iter().map(|it| InHand::take(nth, asked, &gate, it)).collect();
        for delivery in in_hand {
            if is_mischievous() && dice().bool() {
                dice().bool().then(|| member.part());
                return Ok(());
            }
            let (acks, last) = delivery.handle().await;
            *unconfirmed.lock() = Some((Generation(generation), acks.clone()));
            let (ids, mut answers): (Vec<_>, Vec<_>) = acks.into_iter().unzip();
            answers.extend(last);
            let settle = v1::Settle { id: 1, generation, answers, renew: Vec::new() };
            if caller.confirm(member.settle(&settle).await?).await?.refusals.is_empty() {
                world().model().confirm_acks(nth, &ids);
            }
            unconfirmed.lock().take_if(|_| !by_chance(0.5));
        }
    }
}

async fn receive(nth: usize, gate: Gate, caller: Caller, unconfirmed: Unconfirmed) -> Result<()> {
    loop {
        let asked = world().model().ask();
        let (generation, deliveries) = caller.receive(&join(nth), String::new(), 5000).await?;
        let in_hand: Vec<_> =
            deliveries.iter().map(|it| InHand::take(nth, asked, &gate, it)).collect();
        for delivery in in_hand {
            let (acks, last) = delivery.handle().await;
            *unconfirmed.lock() = Some((generation, acks));
            confirm(nth, &caller, &unconfirmed).await?;
            answer(&caller, generation, last.as_slice()).await?;
        }
    }
}

async fn confirm(nth: usize, caller: &Caller, unconfirmed: &Unconfirmed) -> Result<()> {
    let Some((generation, acks)) = unconfirmed.lock().clone() else { return Ok(()) };
    let (ids, acks): (Vec<_>, Vec<_>) = acks.into_iter().unzip();
    if answer(caller, generation, &acks).await? {
        world().model().confirm_acks(nth, &ids);
    }
    unconfirmed.lock().take();
    Ok(())
}

/// Gives answers with one outcome by receipt. False if a lease was lost or the group moved.
async fn answer(caller: &Caller, generation: Generation, answers: &[v1::Answer]) -> Result<bool> {
    let Some(&like) = answers.first() else { return Ok(false) };
    let receipt = |it: &v1::Answer| Receipt {
        generation,
        lease: LeaseId(it.lease),
        queue: it.queue,
        offset: it.offset,
    };
    match caller.answer(answers.iter().map(receipt).collect(), like).await {
        Err(error) if [ErrorCode::LeaseLost, ErrorCode::Moved].contains(&error.code()) => Ok(false),
        answered => answered.map(|()| true),
    }
}

async fn pull(nth: usize, caller: Caller) -> Result<()> {
    let v1::Join { topic, group, filter, .. } = join(nth);
    let request = v1::GetOffsetsRequest { topic: topic.clone(), group: group.clone(), start: None };
    let asked = world().model().ask();
    let queues = caller.offsets(request).await?.queues;
    let follow =
        queues.into_iter().map(async |v1::QueueOffsets { queue, mut offset, .. }| -> Result<()> {
            loop {
                let (max_messages, wait_ms, filter) = (one_of(&[1, 3, 100]), 1000, filter.clone());
                let request = v1::PullRequest {
                    topic: topic.clone(),
                    queue,
                    offset,
                    filter,
                    max_messages,
                    wait_ms,
                    max_bytes: 0,
                };
                let pulled = caller.pull(request.clone()).await?;
                if std::mem::replace(&mut offset, pulled.next_offset) == pulled.next_offset {
                    continue;
                }
                let (_, ids) = world().model().deliver(nth, asked, None, &pulled.runs);
                ids.iter().for_each(|&id| world().model().begin_answer(nth, id, Outcome::Ack));
                let cursors = vec![v1::Cursor { queue, offset }];
                let commit = v1::CommitRequest {
                    topic: request.topic,
                    group: group.clone(),
                    cursors,
                    generation: 0,
                    filter: request.filter,
                };
                caller.commit(commit).await?;
                world().model().confirm_acks(nth, &ids);
            }
        });
    // It starts again from its commits now and then, as a restarted consumer would.
    let followed = timeout(millis(300..3000), futures_util::future::try_join_all(follow)).await;
    followed.map_or(Ok(()), |followed| followed.map(drop))
}
