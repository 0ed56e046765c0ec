//! The checker finds each anomaly in a made-up history, and passes the nearest one that is sound.

use std::{collections::BTreeSet, ops::Range};

use super::{
    checker::{Anomaly, Anomaly::*, Terms, check},
    history::{Protocol::*, *},
};
use crate::wire::Verdict::{self, Commit, Rollback};

const PLAIN: Terms = Terms { keeps_all: true, has_dedup_window: false };

/// Writes the history of one queue.
#[derive(Default)]
struct Script(History);

fn at(offset: u64) -> Place {
    Place { queue: 0, offset }
}

fn draft(id: Id, protocol: Protocol, kind: Kind) -> Draft {
    Draft { id, protocol, kind, words: 1 }
}

fn plain(id: Id) -> Draft {
    draft(id, Native, Kind::Plain)
}

fn script() -> Script {
    Script::default()
}

impl Script {
    fn then(self, event: Event) -> Self {
        self.0.record(event);
        self
    }

    fn send(self, draft: Draft, outcome: Outcome<Option<u64>>) -> Self {
        let began = self.0.record(Event::Sending(draft));
        self.then(Event::Sent { id: draft.id, protocol: draft.protocol, began, outcome })
    }

    fn sent(self, draft: Draft, offset: u64) -> Self {
        self.send(draft, Outcome::Ok(Some(offset)))
    }

    fn decide(self, id: Id, verdict: Verdict, stands: Option<Verdict>) -> Self {
        let began = self.0.record(Event::Deciding { id, verdict });
        stands.map(|stands| self.0.record(Event::Decided { id, began, stands }));
        self
    }

    fn read(self, reader: Reader, draft: Draft, offset: u64) -> Self {
        let (id, body) = (draft.id.to_string(), draft.body());
        self.0.read(reader, self.0.now(), at(offset), &id, body.as_bytes());
        self
    }

    fn ack(self, group: Protocol, offset: u64) -> Self {
        let began = self.0.record(Event::Acking { group, place: at(offset) });
        self.then(Event::Acked { group, began, place: at(offset) })
    }

    /// Each of `groups` reads `log`, and its acks go unanswered.
    fn deliver(mut self, groups: &[Protocol], log: &[Draft]) -> Self {
        for (&group, (offset, &draft)) in
            groups.iter().flat_map(|it| [it].into_iter().cycle().zip((0..).zip(log)))
        {
            self = self.read(Reader::Group(group), draft, offset);
            self = self.then(Event::Acking { group, place: at(offset) });
        }
        self
    }

    fn audit(mut self, node: u64, log: &[Draft], offsets: Range<u64>) -> Self {
        for (offset, &draft) in offsets.clone().zip(log) {
            self = self.read(Reader::Audit(node), draft, offset);
        }
        self.then(Event::Audited { node, queue: 0, offsets })
    }

    /// Every group gets `log`, and the audit finds it.
    fn ends_with(self, log: &[Draft]) -> Self {
        self.deliver(&PROTOCOLS, log).audit(1, log, 0..log.len() as u64)
    }

    #[track_caller]
    fn shows(self, anomalies: &[Anomaly]) {
        self.shows_under(PLAIN, anomalies);
    }

    #[track_caller]
    fn shows_under(self, terms: Terms, anomalies: &[Anomaly]) {
        let found = check(&self.0.events(), terms);
        let kinds: BTreeSet<_> = found.iter().map(|&(anomaly, _)| anomaly).collect();
        assert_eq!(kinds, anomalies.iter().copied().collect(), "{found:#?}");
    }
}

#[test]
fn a_confirmed_send_must_be_stored_a_failed_one_must_not_and_an_unknown_one_may() {
    let cases: [(_, &[_], &[_]); 3] = [
        (Outcome::Ok(Some(0)), &[], &[Lost]),
        (Outcome::Failed, &[FailedYetRead], &[]),
        (Outcome::Unknown, &[], &[]),
    ];
    for (outcome, if_stored, if_not) in cases {
        script().send(plain(1), outcome).ends_with(&[plain(1)]).shows(if_stored);
        script().send(plain(1), outcome).ends_with(&[]).shows(if_not);
    }
}

#[test]
fn what_was_read_must_be_on_every_node_without_a_gap_unless_the_topic_may_drop_it() {
    let log = [plain(1), plain(2)];
    let read = || script().sent(log[0], 0).sent(log[1], 1).deliver(&PROTOCOLS, &log);
    read().audit(1, &log, 0..2).audit(2, &log, 0..2).shows(&[]);
    read().audit(1, &log, 0..2).audit(2, &log, 0..1).shows(&[Lost]);
    read().audit(1, &log, 0..3).shows(&[Lost]);
    read().audit(1, &log[1..], 1..2).shows(&[Lost]);
    let brief = Terms { keeps_all: false, ..PLAIN };
    read().audit(1, &log[1..], 1..2).shows_under(brief, &[]);
    read().audit(1, &[], 3..3).shows_under(brief, &[Lost]);
}

#[test]
fn every_group_must_get_every_message() {
    let log = [plain(1)];
    script().sent(log[0], 0).deliver(&[Native, Grpc], &log).audit(1, &log, 0..1).shows(&[Skipped]);
}

#[test]
fn only_remoting_without_a_window_may_store_a_resend_and_only_once_for_each_attempt() {
    let resent = |protocol, first, copies| {
        let message = draft(1, protocol, Kind::Plain);
        script().send(message, first).sent(message, 1).ends_with(&vec![message; copies])
    };
    resent(Remoting, Outcome::Unknown, 2).shows(&[]);
    resent(Remoting, Outcome::Unknown, 3).shows(&[Doubled]);
    resent(Remoting, Outcome::Failed, 2).shows(&[Doubled]);
    let windowed = Terms { has_dedup_window: true, ..PLAIN };
    resent(Remoting, Outcome::Unknown, 2).shows_under(windowed, &[Doubled]);
    resent(Grpc, Outcome::Unknown, 2).shows(&[Doubled]);
    resent(Native, Outcome::Unknown, 2).shows(&[Doubled]);
}

#[test]
fn an_offset_holds_one_message_which_is_the_one_that_was_confirmed_there() {
    let (one, two) = (plain(1), draft(2, Grpc, Kind::Plain));
    let unknown = script().send(one, Outcome::Unknown).send(two, Outcome::Unknown);
    unknown.deliver(&[Native], &[two]).ends_with(&[one]).shows(&[TwoAtOneOffset]);
    script().sent(one, 0).sent(two, 0).ends_with(&[one, two]).shows(&[Misplaced]);
}

#[test]
fn one_producers_sends_are_stored_in_order() {
    let swapped = |protocol| {
        let (one, two) = (plain(1), draft(2, protocol, Kind::Plain));
        script().sent(one, 1).sent(two, 0).ends_with(&[two, one])
    };
    swapped(Native).shows(&[StoredOutOfOrder]);
    swapped(Grpc).shows(&[]);
}

#[test]
fn a_message_waits_until_the_one_before_it_of_its_key_is_finished() {
    let overlapping = |key| {
        let log = [draft(1, Native, Kind::Keyed(0)), draft(2, Native, Kind::Keyed(key))];
        let (sent, group) = (script().sent(log[0], 0).sent(log[1], 1), Reader::Group(Grpc));
        sent.read(group, log[0], 0).read(group, log[1], 1).ends_with(&log)
    };
    overlapping(0).shows(&[DeliveredOutOfOrder]);
    overlapping(1).shows(&[]);
}

#[test]
fn a_timer_is_not_read_before_it_is_due() {
    for (due_ms, anomalies) in [(1, &[][..]), (u64::MAX, &[Early])] {
        let timer = draft(1, Native, Kind::Timer { due_ms });
        script().send(timer, Outcome::Ok(None)).ends_with(&[timer]).shows(anomalies);
    }
}

#[test]
fn a_half_message_is_read_only_after_a_commit_and_the_first_verdict_stands() {
    let half = draft(1, Native, Kind::Half);
    let open = || script().send(half, Outcome::Ok(None));
    let decided = |verdict| open().decide(1, verdict, Some(verdict));
    decided(Commit).ends_with(&[half]).shows(&[]);
    decided(Commit).ends_with(&[]).shows(&[Lost]);
    decided(Commit).decide(1, Commit, Some(Commit)).ends_with(&[half, half]).shows(&[Doubled]);
    decided(Commit).decide(1, Rollback, Some(Commit)).ends_with(&[]).shows(&[Lost]);
    decided(Commit).decide(1, Rollback, Some(Rollback)).ends_with(&[half]).shows(&[Contradicted]);
    decided(Rollback).ends_with(&[]).shows(&[]);
    decided(Rollback).decide(1, Commit, None).ends_with(&[half]).shows(&[Uncommitted]);
    decided(Rollback).then(Event::Open { id: 1 }).ends_with(&[]).shows(&[Contradicted]);
    open().ends_with(&[]).shows(&[Lost]);
    open().ends_with(&[half]).decide(1, Commit, Some(Commit)).shows(&[Uncommitted]);
    open().decide(1, Rollback, Some(Commit)).ends_with(&[]).shows(&[Contradicted, Lost]);
    open().decide(1, Rollback, None).decide(1, Commit, None).ends_with(&[half]).shows(&[]);
}

#[test]
fn nothing_is_read_that_was_not_sent() {
    script().read(Reader::Group(Native), plain(1), 0).shows(&[Invented]);
    script().sent(plain(1), 0).ends_with(&[Draft { words: 2, ..plain(1) }]).shows(&[Invented]);
}

#[test]
fn a_message_does_not_come_to_a_request_that_began_after_its_ack_was_confirmed() {
    let log = [plain(1)];
    let acked = || script().sent(log[0], 0).ends_with(&log).ack(Grpc, 0);
    acked().deliver(&[Grpc], &log).shows(&[AckUndone]);
    acked().deliver(&[Native], &log).shows(&[]);
    let prefetched = acked();
    prefetched.0.read(Reader::Group(Grpc), 2, at(0), "1", log[0].body().as_bytes());
    prefetched.shows(&[]);
}

#[test]
fn each_poisoned_message_leaves_one_dead_letter_in_each_group_that_buries() {
    let lettered = |kind, groups: &[Protocol]| {
        let message = draft(1, Native, kind);
        let letter = |script: Script, &group| script.then(Event::Letter { group, place: at(0) });
        groups.iter().fold(script().sent(message, 0).ends_with(&[message]), letter)
    };
    lettered(Kind::Poison, &[Native, Grpc]).shows(&[]);
    lettered(Kind::Poison, &[Native]).shows(&[Lost]);
    lettered(Kind::Poison, &[Native, Grpc, Grpc]).shows(&[Doubled]);
    lettered(Kind::Plain, &[Native]).shows(&[Invented]);
}

#[test]
fn a_power_cut_under_async_flush_may_undo_only_what_came_before_it_and_was_not_read() {
    let (one, two) = (plain(1), plain(2));
    let cut = || script().sent(one, 0).then(Event::Amnesty);
    cut().sent(two, 0).ends_with(&[two]).shows(&[]);
    cut().sent(two, 0).ends_with(&[]).shows(&[Lost]);
    let seen =
        || script().sent(one, 0).deliver(&PROTOCOLS, &[one]).ack(Grpc, 0).then(Event::Amnesty);
    seen().ends_with(&[one]).shows(&[]);
    seen().ends_with(&[]).shows(&[Lost]);
    seen().ack(Grpc, 0).ends_with(&[one]).shows(&[AckUndone]);
}
