//! Many connections at once: first idle, then each waiting for a message and sending one.

use std::process::Command;

use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use super::*;
use crate::{
    harness::{Process, eventually},
    remoting_wire::{self, Socket, with},
    wire::*,
};

fn count() -> usize {
    setting("CONNECTIONS", 300) as usize
}

fn ample_bytes() -> usize {
    memory_bytes().max(count() * (128 << 10))
}

/// Asserts that all are open, and prints what they cost.
fn report(broker: &Broker, protocol: &str, state: &str, before_bytes: u64) {
    let metrics = broker.get("/metrics").body;
    let name = format!("apogee_connections{{protocol=\"{protocol}\"}} ");
    let open = metrics.lines().find_map(|line| line.strip_prefix(&name)).unwrap();
    assert!(open.parse::<usize>().unwrap() >= count(), "{open} are open");
    let each_bytes = broker.anonymous_memory_bytes().saturating_sub(before_bytes) / count() as u64;
    println!("{} {state} {protocol} connections: {each_bytes} B each", count());
}

#[tokio::test]
async fn a_crowd_of_grpc_connections_is_served() {
    let small = Small::watch(start_with(ample_bytes()));
    let (broker, before_bytes) = (&*small.broker, small.broker.anonymous_memory_bytes());
    let apis: Vec<_> = (0..count()).map(|_| broker.api()).collect();
    join_all(apis.iter().map(async |api| api.broker().describe(DescribeRequest {}).await.unwrap()))
        .await;
    report(broker, "grpc", "idle", before_bytes);

    let join = Join { prefetch: 1, limit: 1, ..joining("t", "g") };
    let members = join_all(apis.iter().map(async |api| api.join(join.clone()).await.unwrap()));
    let mut members = members.await;
    let body = text("x".repeat(1 << 10));
    let work = async |(number, (api, member)): (usize, (&Api, &mut crate::wire::Member))| {
        api.send("t", [Message { id: number.to_string(), ..body.clone() }]).await;
        member.drain(1).await.remove(0).message.id.parse::<usize>().unwrap()
    };
    let received = join_all(apis.iter().zip(&mut members).enumerate().map(work)).await;
    assert_eq!(sorted(received), Vec::from_iter(0..count()));
    report(broker, "grpc", "active", before_bytes);
    small.assert_within(ample_bytes(), "gRPC connections");
}

#[test]
fn a_crowd_of_remoting_connections_is_served() {
    let small = Small::watch(start_with(ample_bytes()));
    let (broker, before_bytes) = (&*small.broker, small.broker.anonymous_memory_bytes());
    broker.cli(&["topic", "add", "t"]).succeeds();
    let mut sockets: Vec<_> = (0..count()).map(|_| Socket::to(broker)).collect();
    for socket in &mut sockets {
        socket.call(105, json!({"topic": "t"}), b"").succeeded();
    }
    report(broker, "remoting", "idle", before_bytes);

    let held = json!({"sysFlag": "6", "suspendTimeoutMillis": "25000", "maxMsgNums": "1"});
    let pull = with(remoting_wire::pulling("t", 0), held);
    let pulls: Vec<_> = sockets.iter_mut().map(|it| it.post(11, 0, pull.clone(), b"")).collect();
    let (send, body) = (json!({"a": "p", "b": "t", "d": "1", "e": "0"}), "x".repeat(1 << 10));
    let sends: Vec<_> =
        sockets.iter_mut().map(|it| it.post(310, 0, send.clone(), body.as_bytes())).collect();
    let mut offsets = Vec::<usize>::new();
    for ((socket, pull), send) in sockets.iter_mut().zip(pulls).zip(sends) {
        offsets.push(socket.response(send).succeeded().field("queueOffset").parse().unwrap());
        assert_eq!(socket.response(pull).succeeded().bodies(), [body.as_str()]);
    }
    assert_eq!(sorted(offsets), Vec::from_iter(0..count()));
    report(broker, "remoting", "active", before_bytes);
    small.assert_within(ample_bytes(), "Remoting connections");
}

#[test]
fn a_low_soft_limit_on_open_files_does_not_limit_connections() {
    let mut broker = start_broker();
    broker.kill();
    let (serve, mut shell) = (broker.serve_command(), Command::new("sh"));
    shell.args(["-c", r#"ulimit -S -n 50 && exec "$@""#, "sh"]);
    let mut process = Process::spawn(shell.arg(serve.get_program()).args(serve.get_args()));
    process.read_line().unwrap();
    let mut sockets: Vec<_> = (0..100).map(|_| Socket::to(&broker)).collect();
    for socket in &mut sockets {
        socket.call(106, json!({}), b"").succeeded();
    }
}

#[tokio::test]
async fn connections_that_the_memory_cannot_hold_are_refused_until_others_leave() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let memory_bytes = setting("OVERLOAD_MIB", 96) as usize * MIB;
    let small = Small::watch(start_with(memory_bytes));
    let apis: Vec<_> = (0..memory_bytes / (40 << 10)).map(|_| small.broker.api()).collect();
    let visit = async |(number, api): (usize, &Api)| -> Reply<_> {
        let member = api.join(joining("quiet", "g")).await?;
        api.try_send(sending("t", [named(number)])).await?;
        Ok((number as u64, member))
    };
    // The first comes ahead of the crowd, and so is surely served.
    let first = visit((apis.len(), &apis[0])).await.unwrap();
    let mut confirmed = vec![first.0];
    let visits = join_all(apis.iter().enumerate().map(visit)).await;
    for visit in &visits {
        match visit {
            Ok((number, _)) => confirmed.push(*number),
            // A connection that is refused is only closed.
            Err(error) if error.code() == ErrorCode::Unspecified => {}
            Err(error) => assert!(error.message.contains("no memory to spare"), "{error}"),
        }
    }
    assert!(small.broker.stderr().contains("refusing connections"));
    let what = format!("{} of {} connections served", confirmed.len(), apis.len());
    drop((first, visits, apis));

    let api = small.broker.api();
    eventually("a newcomer is served", async || api.pull(pulling("t", 0)).await.is_ok()).await;
    let stored = sorted(numbers(&api.stored("t").await));
    assert!(stored.is_sorted_by(|one, next| one < next), "a send was stored twice");
    assert!(confirmed.iter().all(|number| stored.binary_search(number).is_ok()), "one was lost");
    small.assert_within(memory_bytes, &what);
}
