//! Kills of the real process, and damage to its files.

use std::{fs, path::PathBuf};

use crate::{harness::Broker, wire::*};

#[tokio::test]
async fn a_retried_send_gets_its_first_answer_and_is_stored_once_across_a_kill_or_a_stop() {
    for flush in ["sync", "async"] {
        let mut broker = Broker::start_with(&["--flush", flush]);
        broker.api().add_queues("t", 4).await;
        let request = |number, messages: &[Message]| SendRequest {
            sequence: Some(Sequence { producer: "p".into(), number, oldest_unconfirmed: 0 }),
            ..sending("t", messages.to_vec())
        };
        let mixed = [keyed("a", 1), keyed("b", 2), keyed("c", 3), delayed(LONG_MS, text(4))];
        let requests = [request(1, &mixed), request(2, &[text(5)]), request(3, &[text(5)])];
        let mut answers = Vec::new();
        for request in requests.clone() {
            answers.push(broker.api().try_send(request).await.unwrap());
        }

        for stop in [Broker::kill, Broker::stop] {
            stop(&mut broker);
            broker.restart();
            let api = broker.api();
            for (request, first) in requests.iter().zip(&answers).rev() {
                assert_eq!(&api.try_send(request.clone()).await.unwrap(), first);
            }
            let reused = api.try_send(request(2, &[text("other")])).await;
            assert_refused(reused, ErrorCode::SequenceConflict, &["already used"]);
            let topic = api.topic("t").await;
            assert_eq!((topic.messages, topic.pending_timers), (5, 1));
        }
    }
}

/// The broker's files of one kind, oldest first.
fn files(broker: &Broker, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(broker.data_dir()).unwrap().map(|entry| entry.unwrap().path());
    sorted(paths.filter(|path| path.extension().is_some_and(|own| own == extension)))
}

#[tokio::test]
async fn a_short_or_missing_index_is_rebuilt_unaided() {
    let mut broker = Broker::start();
    for life in 0..2 {
        let numbers = life * 500..(life + 1) * 500;
        broker.api().send("t", numbers.map(|n| Message { tag: "a".into(), ..named(n) })).await;
        broker.stop();
        broker.restart();
    }
    broker.kill();
    let indexes = files(&broker, "index");
    fs::remove_file(&indexes[0]).unwrap();
    let whole = fs::read(&indexes[1]).unwrap();
    fs::write(&indexes[1], &whole[..whole.len() / 2]).unwrap();

    broker.restart();
    let api = broker.api();
    assert!(numbers(&api.matching("t", tags("a")).await).into_iter().eq(0..1000));
    assert_eq!(api.find("t", find_messages_request::By::Id("7".into())).await.len(), 1);
    assert_eq!(broker.stderr().matches("rebuilt it from the log").count(), 2);
}

#[tokio::test]
async fn an_empty_or_garbled_checkpoint_is_passed_over_with_a_notice_and_nothing_is_skipped() {
    let damages: [fn(&mut Vec<u8>); 2] = [Vec::clear, |bytes| *bytes.last_mut().unwrap() ^= 1];
    for damage in damages {
        let (mut broker, request) = (Broker::start(), receiving("t", "g"));
        broker.api().send("t", (0..10).map(text).chain([delayed(LONG_MS, text("later"))])).await;
        broker.stop();
        broker.restart();
        let api = broker.api();
        api.send("t", [delayed(1, text(10))]).await;
        api.ack(&api.take(&request, 11).await[..6]).await.unwrap();
        broker.stop();

        let newest = files(&broker, "checkpoint").pop().unwrap();
        let mut bytes = fs::read(&newest).unwrap();
        damage(&mut bytes);
        fs::write(&newest, bytes).unwrap();
        broker.restart();
        assert!(broker.stderr().contains(&format!("skipped {}", newest.display())));
        let api = broker.api();
        assert_eq!(numbers(&api.drain(&request, 5).await), [6, 7, 8, 9, 10]);
        assert_eq!(api.topic("t").await.pending_timers, 1);
    }
}
