//! Who may be a node: strangers, mistaken flags, the shared secret and TLS.

use apogee_client::Client;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use super::{
    members::insist,
    rig::{ALL, Set, files},
    traffic::Traffic,
};
use crate::{
    harness::{Broker, apogee, eventually, run},
    security::write_private,
    wire::*,
};

async fn await_problem(set: &Set, node: u64, words: &str) {
    eventually(&format!("node {node} says {words:?}"), async || {
        let status = set.status(node).await;
        status.problem.contains(words) || status.nodes.iter().any(|it| it.problem.contains(words))
    })
    .await;
}

#[test]
fn flags_that_cannot_make_a_safe_set_are_refused_before_the_folder_is_made() {
    let (set, folder) = (Set::plan(&[]), tempfile::tempdir().unwrap());
    let (data, one, two) = (folder.path().join("data"), set.member(1), set.member(2));
    // A loopback address, but as one number, which the broker does not take for one.
    let second: std::net::SocketAddrV4 = set.address(2).parse().unwrap();
    let unsure = format!("{}:{}", second.ip().to_bits(), second.port());
    for (flags, cause) in [
        (format!("--peers {one}"), "needs --node"),
        (format!("--node 3 --peers {one},{two}"), "must list this node"),
        (format!("--node 1 --peers {one},1={}", set.address(2)), "its own id and address"),
        (format!("--node 1 --peers {one},2={}", set.address(1)), "its own id and address"),
        (format!("--node 1 --peers {one} --flush async"), "leave out --flush async"),
        (format!("--node 1 --peers {one},2={unsure}"), "--peer-secret-file"),
        ("--node 1 --peers 1=nowhere".into(), "ID=HOST:PORT"),
    ] {
        let mut command = apogee(&["serve", "--http", "off", "--remoting", "off", "--data"]);
        run(command.arg(&data).args(flags.split(' ')), "").fails_with(cause);
        assert!(!data.exists(), "{flags}");
    }
}

#[tokio::test]
async fn peer_lists_that_disagree_found_no_set_and_leave_a_lone_brokers_data_as_it_was() {
    let (mut set, lone) = (Set::plan(&[]), Broker::start());
    lone.api().send("t", [text("kept")]).await;
    set.adopt(1, lone);
    set.up(1);
    set.up(2);
    set.peers.push(4);
    set.up(3);
    for node in [1, 2] {
        await_problem(&set, node, "give every node the same list").await;
    }
    set.cli(1, "send t more --timeout 5s").fails_with("--peers");
    assert_eq!(set.status(1).await.set, "");

    let mut lone = set.wipe(1);
    lone.restart_with(&[]);
    assert_eq!(bodies(&lone.api().stored("t").await), ["kept"]);
}

#[tokio::test]
async fn a_node_of_another_set_is_refused_and_neither_sets_data_is_touched() {
    let small = ["--segment-size=128KiB"];
    let (mut ours, mut theirs) = (Set::start(&small).await, Set::start(&small).await);
    ours.client(1).await.send("t", "ours").await.unwrap();
    theirs.client(1).await.send("t", "theirs").await.unwrap();
    theirs.settle().await;
    let own = ours.wipe(3);
    ours.adopt(3, theirs.wipe(3));
    ours.up(3);

    await_problem(&ours, 1, "a store that is not the set's").await;
    insist(&ours, 1, "cluster replace 3 --force").await.fails_with("another set's data");
    ours.client(1).await.send("t", "only ours").await.unwrap();
    let stray = ours.wipe(3);
    let holds = |file: &Vec<u8>| file.windows(9).any(|bytes| bytes == b"only ours");
    assert!(!files(&stray).values().any(holds));

    for (set, broker) in [(&mut ours, own), (&mut theirs, stray)] {
        set.adopt(3, broker);
        set.up(3);
    }
    assert_eq!(bodies(&ours.agreed("t").await), ["ours", "only ours"]);
    assert_eq!(bodies(&theirs.agreed("t").await), ["theirs"]);
}

#[tokio::test]
async fn a_members_folder_opens_under_no_other_id_and_not_alone_and_a_used_id_is_not_added() {
    let mut set = Set::start(&["--segment-size=128KiB"]).await;
    set.client(1).await.send("t", "kept").await.unwrap();
    set.stop(3);
    let before = files(set.broker(3));
    let peers = format!("--peers={}", ALL.map(|node| set.member(node)).join(","));
    for (flags, cause) in [(&["--node=2", &peers][..], "pass --node 3"), (&[], "--node 3")] {
        let mut command = apogee(&["serve", "--http=off", "--remoting=off", "--grpc"]);
        command.arg(set.address(5)).arg("--data").arg(set.broker(3).data_dir());
        run(command.args(flags), "").fails_with(cause);
        assert!(files(set.broker(3)) == before, "{flags:?} changed the folder");
    }

    let twin = format!("2={}", set.address(4));
    let flags = ["--node=2".into(), format!("--peers={},{twin}", set.member(1))];
    let twin = Broker::start_with(&[&flags[0], &flags[1]]);
    let add = format!("cluster add 2={}", twin.address());
    insist(&set, 1, &add).await.fails_with("the set already has node 2");
    set.up(3);
    assert_eq!(bodies(&set.agreed("t").await), ["kept"]);
}

#[tokio::test]
async fn a_node_with_the_wrong_secret_or_none_is_kept_out_until_it_has_the_right_one() {
    let folder = tempfile::tempdir().unwrap();
    let flag = |name: &str, secret: &str| {
        write_private(&folder.path().join(name), secret);
        format!("--peer-secret-file={}", folder.path().join(name).display())
    };
    let mut set = Set::start(&[&flag("right", "0123456789abcdef")]).await;
    let client = set.client(1).await;
    let wrong = vec![flag("wrong", "fedcba9876543210")];
    for (flags, cause) in [(wrong, "secret or the node id is wrong"), (vec![], "no shared secret")]
    {
        set.stop(3);
        set.flags = flags;
        set.up(3);
        client.send("t", "while it was out").await.unwrap();
        await_problem(&set, 1, cause).await;
        let holds = |file: &Vec<u8>| file.windows(16).any(|bytes| bytes == b"while it was out");
        assert!(!files(set.broker(3)).values().any(holds));
    }
    set.flags = vec![flag("saved on Windows", "\u{feff}0123456789abcdef\r\n")];
    set.up(3);
    assert_eq!(set.agreed("t").await.len(), 2);
}

#[tokio::test]
async fn peers_use_tls_and_a_client_with_tls_keeps_it_even_where_the_peers_have_none() {
    let (mut set, folder) = (Set::plan(&[]), tempfile::tempdir().unwrap());
    let authority = || {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap()
    };
    let (ours, key) = (authority(), KeyPair::generate().unwrap());
    let hosts = ALL.map(|node| set.address(node).split(':').next().unwrap().to_owned());
    let certificate = CertificateParams::new(hosts).unwrap().signed_by(&key, &ours).unwrap();
    let flag = |name: &str, pem: String| {
        write_private(&folder.path().join(name), pem);
        format!("--{name}={}", folder.path().join(name).display())
    };
    let serving = [flag("tls-cert", certificate.pem()), flag("tls-key", key.serialize_pem())];
    set.scheme = "https://";
    set.flags = [&serving[..], &[flag("peer-ca", authority().pem())]].concat();
    ALL.into_iter().for_each(|node| set.up(node));
    await_problem(&set, 1, "certificate").await;

    set.flags = [&serving[..], &[flag("peer-ca", ours.pem())]].concat();
    ALL.into_iter().for_each(|node| set.up(node));
    let (leader, [follower, _]) = set.roles().await;
    let secure = |set: &Set, node| Client::builder(set.address(node)).tls_ca(ours.pem());
    let mut traffic = Traffic::start_with(secure(&set, follower)).await;
    set.stop(leader);
    traffic.flows().await;
    set.up(leader);
    traffic.verify(&set).await;

    // This set's peers are plain, and its leader's certificate is for other hosts.
    let mut plain = Set::plan(&[]);
    let host = plain.address(2).split(':').next().unwrap().to_owned();
    let certificate = CertificateParams::new([host]).unwrap().signed_by(&key, &ours).unwrap();
    plain.flags = vec![flag("tls-cert", certificate.pem()), serving[1].clone()];
    ALL.into_iter().for_each(|node| plain.up(node));
    eventually("the client refuses the leader", async || {
        plain.lead(1).await;
        let client = secure(&plain, 2).timeout(std::time::Duration::from_secs(1)).connect().await;
        assert!(!client.as_ref().is_ok_and(|client| client.description().node != 2));
        matches!(client, Err(apogee_client::Error::Tls(_)))
    })
    .await;
}
