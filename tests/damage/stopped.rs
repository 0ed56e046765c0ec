//! Harm to the files of a stopped broker whose store has every kind of message and progress.
//!
//! `DAMAGE_CASES` says how many of each kind of harm to try, and `DAMAGE_SEED` which.

use std::fs;

use super::{harm::Harm, *};
use crate::{
    format_1,
    harness::{Process, setting},
    wire::find_messages_request::By,
};

/// Its messages only push the log on, so that what comes before them is known to be synced.
const SPARE: &str = "spare";

/// Reads all that the store holds, and changes nothing.
async fn ask(api: &Api) -> Answers {
    fn shown<T: std::fmt::Debug>(items: Vec<T>) -> Vec<String> {
        items.iter().map(|item| format!("{item:?}")).collect()
    }
    let (mut answers, mut admin) = (Answers::new(), api.admin());
    let topics = answer(admin.list_topics(ListTopicsRequest {}).await).unwrap().topics;
    for Topic { name, settings, .. } in topics.into_iter().filter(|topic| topic.name != SPARE) {
        for queue in 0..settings.unwrap().queues() {
            answers.insert(format!("queue {queue} of {name}"), queue_of(api, &name, queue).await);
        }
        let timers = admin.list_timers(ListTimersRequest { topic: name.clone(), limit: 10 }).await;
        answers.insert(format!("timers of {name}"), answer(timers).map(|it| shown(it.timers)));
        let open = ListTransactionsRequest { topic: name.clone(), only_parked: false, limit: 10 };
        let open = answer(admin.list_transactions(open).await);
        answers.insert(format!("transactions of {name}"), open.map(|it| shown(it.transactions)));
        let ids: &[_] =
            if name.ends_with("-work") { &["acked", "resting", "dead"] } else { &["o-7"] };
        for &id in ids {
            let by = Some(By::Id(id.into()));
            let request = FindMessagesRequest { topic: name.clone(), by, ..Default::default() };
            let found = answer(admin.find_messages(request).await).map(|it| shown(it.messages));
            answers.insert(format!("{id} in {name}"), found);
        }
    }
    let lags = |group: Group| {
        let lags = group.subscriptions.iter().map(|it| (it.lag, it.retrying, it.expired));
        (group.name.clone(), lags.collect::<Vec<_>>())
    };
    let groups = answer(admin.list_groups(ListGroupsRequest {}).await);
    answers
        .insert("groups".into(), groups.map(|it| shown(it.groups.into_iter().map(lags).collect())));
    answers
}

/// Two checkpoints and their indexes, a sealed segment after them, and an open one.
async fn sample() -> (Broker, Answers) {
    let mut broker = format_1::first_store();
    broker.restart();
    broker.stop();
    for topic in ["sealed", "open"] {
        broker.restart();
        broker.api().send(topic, [named("o-7"), tagged("paid", topic)]).await;
        broker.api().send(SPARE, [text("")]).await;
    }
    let answers = ask(&broker.api()).await;
    assert!(answers.values().all(Result::is_ok) && answers.len() > 100, "{answers:?}");
    broker.kill();
    (broker, answers)
}

/// A salvage gives a sound store. It holds no message that is wrong, and owns up to any it lacks.
async fn apply_remedy(damaged: &Broker, saved: &mut Broker, suspects: &[String], truth: &Answers) {
    let findings = store("verify", &[damaged.data_dir()]).fails_with("`apogee store salvage`");
    assert!(suspects.iter().any(|name| findings.text().contains(name)), "{}", findings.text());
    paths(saved, "").into_iter().for_each(|path| fs::remove_file(path).unwrap());
    let report = store("salvage", &[damaged.data_dir(), saved.data_dir()]).succeeds().json();
    let owns_up = report["more_may_be_lost"] == true || report["lost_messages"][0].is_object();
    store("verify", &[saved.data_dir()]).succeeds();
    saved.restart();
    let answers = ask(&saved.api()).await;
    saved.kill();
    answers.iter().for_each(|(question, answer)| _ = answer.as_ref().expect(question));
    for (question, all) in truth.iter().filter(|(question, _)| question.starts_with("queue")) {
        let (all, kept) = (all.as_ref().unwrap(), answers.get(question));
        let kept = kept.map_or(&[][..], |kept| kept.as_ref().unwrap());
        let mut rest = all.iter();
        assert!(kept.iter().all(|message| rest.any(|own| own == message)), "{question}");
        assert!(kept.len() == all.len() || owns_up, "{question}: {report}");
    }
}

/// Tries some of the harms that `is_chosen`, spread over the kinds of file.
async fn harm_some(cases: u64, is_chosen: fn(&Harm) -> bool) {
    let (sound, truth) = sample().await;
    let mut random = fastrand::Rng::with_seed(setting("DAMAGE_SEED", 0));
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (name, harm) in harm::harms(&disk_of(&sound)).into_iter().filter(|it| is_chosen(&it.1)) {
        by_kind.entry(name.rsplit('.').next().unwrap().to_owned()).or_default().push((name, harm));
    }
    by_kind.values_mut().for_each(|harms| random.shuffle(harms));
    // Every other case is the log's.
    let kinds = by_kind.keys().filter(|kind| *kind != "log").flat_map(|kind| ["log", kind]);
    let kinds: Vec<String> = kinds.map(String::from).collect();
    let (mut broker, mut saved, mut counts) = (Broker::start(), Broker::start(), BTreeMap::new());
    saved.kill();
    for kind in kinds.iter().cycle().take(setting("DAMAGE_CASES", cases) as usize) {
        let Some((name, harm)) = by_kind.get_mut(kind).unwrap().pop() else { continue };
        println!("{harm:?} of {name}");
        broker.kill();
        paths(&broker, "").into_iter().for_each(|path| fs::remove_file(path).unwrap());
        for path in paths(&sound, "") {
            fs::copy(&path, broker.data_dir().join(path.file_name().unwrap())).unwrap();
        }
        let suspects = harm.inflict(&disk_of(&broker), &name);
        let outcome = meet(&mut broker, &suspects, &truth).await;
        if outcome != "right" {
            apply_remedy(&broker, &mut saved, &suspects, &truth).await;
        }
        *counts.entry((kind, outcome)).or_insert(0) += 1;
    }
    println!("{counts:?}");
    assert!(counts.keys().any(|(_, outcome)| *outcome != "right"), "no harm was noticed");
}

/// Starts the broker, asks it everything and kills it. Says how that went.
async fn meet(broker: &mut Broker, suspects: &[String], truth: &Answers) -> &'static str {
    let mut process = Process::spawn(&mut broker.serve_command());
    if process.read_line().is_none() {
        assert_names(&process.wait().fails_with("error: ").stderr, suspects);
        return "refused at the start";
    }
    let answers = ask(&broker.api()).await;
    assert!(answers.keys().eq(truth.keys()));
    let mut outcome = "right";
    for (question, answer) in &answers {
        match answer {
            Ok(answer) => assert_eq!(answer, truth[question].as_ref().unwrap(), "{question}"),
            Err(error) => {
                assert_names(&error.message, suspects);
                outcome = "refused a read";
            }
        }
    }
    outcome
}

#[tokio::test]
async fn a_flipped_byte_gives_the_right_data_or_an_error_whose_remedy_works() {
    harm_some(8, |harm| matches!(harm, Harm::Flip(_))).await;
}

#[tokio::test]
async fn a_shortened_swapped_or_deleted_file_gives_the_right_data_or_an_error_whose_remedy_works() {
    harm_some(8, |harm| !matches!(harm, Harm::Flip(_))).await;
}
