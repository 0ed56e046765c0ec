//! Listing, redriving and purging a group's dead letters.

use std::collections::{BTreeMap, BTreeSet};

use apogee_proto::v1::{self, redrive_response::Skipped};
use apogee_storage::{QueueId, Timestamp, TopicId};
use prost::Message as _;

use super::{Node, reads, search};
use crate::engine::{
    Error, Ledger, QueueKind, Result,
    copies::Copies,
    excerpt::{Freshness, Room, Single, singles},
    index,
    ledger::{SubscriptionName, Topic},
    limits::{self, LISTED_BYTES_MAX, LISTED_DEFAULT, LISTED_MAX},
    pulling::retry,
    push_range,
};

const REDRIVEN_AT_ONCE_MAX: usize = 4096;
const REDRIVEN_BYTES_MAX: usize = 4 << 20;
const QUEUE: QueueId = QueueId(0);

impl Node {
    pub async fn list_dead_letters(
        &self,
        request: v1::ListDeadLettersRequest,
    ) -> Result<v1::ListDeadLettersResponse> {
        let limit =
            limits::check_count("the limit", request.limit.into(), LISTED_DEFAULT, LISTED_MAX)?
                as usize;
        self.log.catch_up().await?;
        let (topic, name, total, offsets) = {
            let ledger = self.log.ledger();
            let Some(topic) = letters_of(&ledger, &request.group)? else {
                return Ok(Default::default());
            };
            let offsets: Vec<_> = topic
                .letters_from(request.from_offset)
                .into_iter()
                .flatten()
                .take(limit + 1)
                .collect();
            (topic.id(), topic.spec.name.clone(), topic.letter_count(), offsets)
        };
        let job = move |store: &_| {
            let places = offsets.iter().take(limit).map(|&offset| (QUEUE, offset));
            let runs = reads::fetch(store, topic, places, &mut Room::new(LISTED_BYTES_MAX))?;
            let letters: Vec<_> = singles(&runs).map(|letter| letter.stored(&name)).collect();
            Ok(v1::ListDeadLettersResponse {
                total,
                next_offset: offsets.get(letters.len()).copied(),
                letters,
            })
        };
        self.log.read_cold(job).await
    }

    pub async fn redrive(&self, request: v1::DeadLettersRequest) -> Result<v1::RedriveResponse> {
        let mut response = v1::RedriveResponse::default();
        let skip = |response: &mut v1::RedriveResponse, id: String, reason: String| {
            response.skipped_count += 1;
            response
                .skipped
                .extend((response.skipped_count <= LISTED_MAX).then_some(Skipped { id, reason }));
        };
        let (chosen, missing) = self.choose_letters(&request).await?;
        missing
            .into_iter()
            .for_each(|id| skip(&mut response, id, "the group has no such dead letter".into()));
        let Some((letters, mut offsets)) = chosen else { return Ok(response) };
        let by_offsets = self.reads_by_offsets(&request.group);

        while !offsets.is_empty() {
            let places: Vec<_> = offsets
                .iter()
                .cloned()
                .flatten()
                .take(REDRIVEN_AT_ONCE_MAX)
                .map(|offset| (QUEUE, offset))
                .collect();
            let runs = self
                .log
                .read_cold(move |store| {
                    reads::fetch(store, letters, places, &mut Room::new(REDRIVEN_BYTES_MAX))
                })
                .await?;
            self.log.check_room_for_copies(runs.iter().map(|run| run.batch.len()).sum())?;
            // The copies are made under the sequencer's lock, so that each letter is redriven once.
            self.log
                .perform(|sequencer| {
                    let mut returns = BTreeMap::<TopicId, (Vec<_>, Copies)>::new();
                    for letter in singles(&runs) {
                        offsets.remove(letter.offset..letter.offset + 1);
                        if !sequencer
                            .ledger()
                            .topic(letters)
                            .is_some_and(|topic| topic.is_letter(letter.offset))
                        {
                            continue;
                        }
                        match way_back(sequencer.ledger(), letter, by_offsets, sequencer.time()) {
                            Ok((topic, queue)) => {
                                let (cleared, copies) = returns.entry(topic).or_default();
                                push_range(cleared, letter.offset..letter.offset + 1);
                                let view = letter.view();
                                let count = if view.retries > 0 { retry::FRESH_COUNT } else { &[] };
                                copies.push(
                                    queue,
                                    &[letter.encoded, count],
                                    index::traits_of(&view),
                                );
                                response.redriven += 1;
                            }
                            Err(reason) => skip(&mut response, letter.id(), reason),
                        }
                    }
                    for (topic, (cleared, copies)) in returns {
                        sequencer.clear_letters(
                            letters,
                            cleared,
                            Some((topic, copies.into_runs())),
                        );
                    }
                    Ok(())
                })
                .await
                .map_err(Error::midway)?;
        }
        Ok(response)
    }

    pub async fn purge_dead_letters(&self, request: v1::DeadLettersRequest) -> Result<u64> {
        let (chosen, missing) = self.choose_letters(&request).await?;
        if let Some(id) = missing.first() {
            return Err(Error::NoLetter { group: request.group, id: limits::abridged(id) });
        }
        let Some((letters, chosen)) = chosen else { return Ok(0) };
        self.log
            .perform(|sequencer| {
                let Some(topic) = sequencer.ledger().topic(letters) else { return Ok(0) };
                if request.all {
                    let (name, count) = (topic.spec.name.clone(), topic.letter_count());
                    return sequencer.purge_topic(&name).map(|_| count);
                }
                let offsets: Vec<_> =
                    chosen.intersection(&topic.letters_from(0).into_iter().collect()).collect();
                let count = offsets.iter().map(|offsets| offsets.end - offsets.start).sum();
                sequencer.clear_letters(letters, offsets, None);
                Ok(count)
            })
            .await
    }

    /// Whether a group's present members read by offsets, if it has any.
    fn reads_by_offsets(&self, group: &str) -> Option<bool> {
        if self.rosters(|rosters| rosters.members(group).any(|(.., waits)| waits.is_none())) {
            return Some(true);
        }
        (!self.dispatches_of(group).is_empty()).then_some(false)
    }

    /// The topic and offsets of the letters that `request` names, and the ids that name none.
    async fn choose_letters(
        &self,
        request: &v1::DeadLettersRequest,
    ) -> Result<(Option<(TopicId, rangemap::RangeSet<u64>)>, Vec<String>)> {
        if request.all != request.ids.is_empty() {
            return Err(Error::InvalidArgument(
                "name some dead letters by id, or ask for all, but not both".into(),
            ));
        }
        self.log.catch_up().await?;
        let all = letters_of(&self.log.ledger(), &request.group)?
            .map(|topic| (topic.id(), topic.letters_from(0)));
        let Some((topic, all)) = all else { return Ok((None, request.ids.clone())) };
        let all: rangemap::RangeSet<u64> = all.into_iter().collect();
        if request.all {
            return Ok((Some((topic, all)), Vec::new()));
        }
        let ids: BTreeSet<_> = request.ids.iter().cloned().collect();
        let job = move |store: &_| {
            let (mut chosen, mut missing) = (rangemap::RangeSet::new(), Vec::new());
            for id in ids {
                let is_letter = |_, queue, offset| queue == QUEUE && all.contains(&offset);
                let offsets: Vec<_> = search::with_id(store, &[topic], &id, &is_letter)
                    .map(|found| found.map(|(_, run)| run.offset..run.offset + 1))
                    .collect::<Result<_>>()?;
                missing.extend(offsets.is_empty().then_some(id));
                chosen.extend(offsets);
            }
            Ok((Some((topic, chosen)), missing))
        };
        self.log.read_cold(job).await
    }
}

/// A group's dead-letter topic, which may outlive the group.
fn letters_of<'a>(ledger: &'a Ledger, group: &str) -> Result<Option<&'a Topic>> {
    ledger
        .dead_letters(group)
        .map_or_else(|| ledger.group_named(group).map(|_| None), |topic| Ok(Some(topic)))
}

/// The topic and queue that return a letter to its group alone, or why it cannot go back.
fn way_back(
    ledger: &Ledger,
    letter: Single<'_>,
    by_offsets: Option<bool>,
    now: Timestamp,
) -> std::result::Result<(TopicId, QueueId), String> {
    let message = letter.view();
    let origin = message
        .origin
        .and_then(|origin| v1::Origin::decode(origin).ok())
        .expect("a letter has an origin");
    let name =
        SubscriptionName { group: &origin.group, topic: &origin.topic, member: &origin.member };
    let subscription = ledger
        .find_subscription(name)
        .ok_or_else(|| format!("the group no longer reads topic {:?}", origin.topic))?;
    let stored_at = Timestamp(origin.stored_at_ms);
    let freshness = Freshness { now, ttl_ms: ledger.topic_of(subscription).spec.ttl_ms };
    if freshness.topic_has_expired(stored_at) || index::has_expired(message.expiry, stored_at, now)
    {
        return Err("it has expired".into());
    }
    // With no member to go by, a letter goes back the way that it came.
    if by_offsets.unwrap_or(message.retries > 0)
        && origin.member.is_empty()
        && let Some(retries) =
            ledger.find_topic(&format!("{}{}", limits::RETRY_PREFIX, origin.group))
    {
        return Ok((retries.id(), QUEUE));
    }
    Ok((subscription.topic, QueueKind::Redriven(subscription.id).id()))
}
