//! What comes and goes: topics and groups, clients that stop reading or vanish, and an operator.
//!
//! No visitor to a steady group acks, so its steady members must still get every message once.

use std::{sync::Arc, time::Duration};

use super::{
    Soak,
    native::{CREW, KEYED, WORK},
};
use crate::{sdk_support::Proxy, wire::*};

/// Longer than the broker waits for the answer to a ping.
const SILENCE: Duration = Duration::from_secs(45);

pub async fn start(soak: &mut Soak) {
    passing_topics(soak);
    vanishing_members(soak).await;
    deaf_readers(soak);
    operator(soak);
}

/// Each has a new name, and is deleted with messages leased, waiting and delayed.
fn passing_topics(soak: &mut Soak) {
    let (broker, mut visits) = (soak.broker.clone(), 0);
    soak.repeat(Duration::from_secs(1), move || {
        visits += 1;
        let (api, name) = (broker.api(), format!("passing-{visits}"));
        async move {
            api.add_queues(&name, 8).await;
            api.send(&name, (0..20).map(|number| keyed(number, number))).await;
            api.send(&name, [delayed(LONG_MS, text("never"))]).await;
            let taken = api.take(&receiving(&name, &name), 20).await;
            assert_eq!(sorted(numbers(&taken)), Vec::from_iter(0..20));
            api.ack(&taken[..10]).await.unwrap();
            api.nack(&taken[10..15], Some(LONG_MS)).await;
            let group = DeleteGroupRequest { name: name.clone(), ..Default::default() };
            api.admin().delete_group(group).await.unwrap();
            api.admin().delete_topic(TopicRequest { name }).await.unwrap();
        }
    });
}

/// Some lose their connection with messages in hand, and some fall silent and leave it open.
async fn vanishing_members(soak: &mut Soak) {
    for silence in [Duration::ZERO, SILENCE] {
        let (proxy, ending) = (Arc::new(Proxy::to(&soak.broker).await), soak.ending.clone());
        soak.repeat(Duration::from_secs(2), move || {
            let (proxy, ending) = (proxy.clone(), ending.clone());
            async move {
                let (api, mut members) = (Api::to(&proxy.address), Vec::new());
                for topic in [WORK, KEYED] {
                    let join = Join { prefetch: 10, ..joining(topic, CREW) };
                    members.push(api.join(join).await.unwrap());
                }
                ending.run_until_cancelled(members[0].next()).await.transpose().unwrap();
                proxy.drop_requests();
                proxy.drop_replies();
                ending.run_until_cancelled(tokio::time::sleep(silence)).await;
                proxy.reset().await;
            }
        });
    }
}

/// They open a stream on the busiest topic, and read none of it.
fn deaf_readers(soak: &mut Soak) {
    let (broker, ending) = (soak.broker.clone(), soak.ending.clone());
    soak.repeat(Duration::from_secs(1), move || {
        let (api, ending) = (broker.api(), ending.clone());
        async move {
            let request = ReadRequest { topic: WORK.into(), ..Default::default() };
            let _unread = api.broker().read(request).await.unwrap();
            ending.run_until_cancelled(tokio::time::sleep(Duration::from_secs(10))).await;
        }
    });
}

fn operator(soak: &mut Soak) {
    let (broker, api) = (soak.broker.clone(), soak.broker.api());
    soak.repeat(Duration::from_secs(2), move || {
        let (broker, api) = (broker.clone(), api.clone());
        async move {
            api.group(CREW).await;
            api.find(WORK, find_messages_request::By::Key("customer-1".into())).await;
            let scrape = move || {
                broker.get("/metrics").is(200, "apogee_group_lag_messages");
                broker.post("Admin/ListGroups", "{}").is(200, CREW);
            };
            tokio::task::spawn_blocking(scrape).await.unwrap();
        }
    });
}
