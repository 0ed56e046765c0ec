use crate::{
    harness::{Broker, eventually},
    wire::*,
};

async fn unacked(api: &Api, group: &str) -> ListUnackedResponse {
    let request = ListUnackedRequest { group: group.into(), topic: "t".into(), member: "".into() };
    answer(api.admin().list_unacked(request).await).unwrap()
}

fn id(unacked: &Unacked) -> &str {
    &unacked.message.as_ref().unwrap().id
}

#[tokio::test]
async fn the_oldest_unacked_message_is_the_oldest_that_matches_the_filter_in_any_queue() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.add_queues("t", 2).await;
    let groups = [("tag", tags("rare")), ("sql", sql("TAGS = 'rare'"))];
    for (group, filter) in groups.clone() {
        api.assert_dry(&ReceiveRequest { filter, ..receiving("t", group) }).await;
        api.await_empty(group).await;
    }
    broker.restart();
    let api = broker.api();
    api.send("t", (0..2000).map(|number| tagged("common", number))).await;
    pass(now_ms() + 200).await;
    assert_eq!(api.progress("tag").await.oldest_age_ms, 0);

    let rare_ms = now_ms();
    for (queue, name) in [(1, "first"), (0, "second"), (1, "third")] {
        let message = Message { tag: "rare".into(), ..named(name) };
        api.try_send(SendRequest { queue: Some(queue), ..sending("t", [message]) }).await.unwrap();
        pass(now_ms() + 2).await;
    }
    for (group, _) in groups {
        api.await_lag(group, 3).await;
        let age_ms = api.progress(group).await.oldest_age_ms;
        assert!((1..=now_ms() - rare_ms + 5).contains(&age_ms), "{group}: {age_ms}");
        assert!(unacked(&api, group).await.oldest.iter().map(id).eq(["first", "second", "third"]));
    }
}

#[tokio::test]
async fn a_stuck_key_is_named_with_its_first_message_and_all_that_waits_behind_it() {
    let broker = Broker::start();
    let (api, request) = (broker.api(), receiving("t", "g"));
    let message =
        |key: &str, number| Message { id: format!("{key}{number}"), ..keyed(key, number) };
    api.send("t", [message("held", 0), message("failing", 0), message("also", 0)]).await;
    let firsts = api.take(&request, 3).await;
    api.nack(&firsts[1..2], Some(LONG_MS)).await;
    api.send("t", (1..=20_000).map(|number| message("failing", number))).await;
    api.send("t", [message("held", 1), message("free", 0)]).await;
    api.drain(&request, 1).await;

    let all = async || Some(unacked(&api, "g").await).filter(|own| own.stuck_keys.len() == 3);
    let counted = async || all().await.filter(|own| !own.stuck_keys[0].waiting_at_least);
    let ListUnackedResponse { oldest, stuck_keys } =
        eventually("all three are stuck", counted).await;
    let [failing, held] = [0, 1].map(|place| stuck_keys[place].first.clone().unwrap());
    assert_eq!((id(&failing), failing.failures, stuck_keys[0].waiting), ("failing0", 1, 20_000));
    assert!(failing.retry_at_ms > now_ms() && failing.holder.is_empty());
    assert_eq!((id(&held), held.failures, stuck_keys[1].waiting), ("held0", 0, 1));
    assert!(!held.holder.is_empty());
    assert_eq!(oldest.len(), 20);
    assert!(oldest.iter().map(id).take(4).eq(["held0", "failing0", "also0", "failing1"]));
}
