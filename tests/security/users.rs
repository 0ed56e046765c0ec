use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use base64::{Engine as _, engine::general_purpose::STANDARD};

use super::{Secured, secret_of, write_private};
use crate::harness::{Broker, Finished, run};

fn as_user(broker: &Broker, user: &str, secret: &str, words: &[&str]) -> Finished {
    run(broker.command(words).env("APOGEE_USER", user).env("APOGEE_SECRET", secret), "")
}

#[test]
fn the_first_user_must_be_an_admin_and_closes_the_broker_to_everyone_else() {
    let mut broker = Broker::start();
    broker.cli(&["user", "add", "shop", "--send", "orders"]).fails_with("no admin");
    let added = broker.cli(&["user", "add", "ada", "--admin", "--json"]).succeeds().json();
    let secret = added["secret"].as_str().unwrap();
    // From the log, and then from a checkpoint.
    for end in [Broker::kill, Broker::stop] {
        end(&mut broker);
        broker.restart();
        broker.cli(&["send", "t", "x"]).fails_with("needs credentials");
        as_user(&broker, "ada", secret, &["send", "t", "x"]).succeeds();
    }
    as_user(&broker, "ada", secret, &["user", "rm", "ada", "--force"]).fails_with("no admin");
    as_user(&broker, "ada", secret, &["user", "edit", "ada", "--admin=false"])
        .fails_with("no admin");
}

#[test]
fn users_are_listed_edited_and_removed_and_no_secret_is_shown_or_logged() {
    let own = Secured::start(&["--log-level=debug"]);
    own.add("shop", "--send orders*,refunds");
    own.cli("ada", "user add shop").fails_with("already exists");
    own.cli("ada", "user add a:b").fails_with("cannot name a user");
    own.cli("ada", "user add root").fails_with("cannot name a user");
    own.cli("ada", "user add bo --send a.b").fails_with("not a pattern");
    own.cli("ada", "user add bo --consume %DLQ%g").fails_with("goes by its group");
    own.cli("shop", "user ls").fails_with("may not manage");
    own.cli("shop", "user edit shop --admin").fails_with("may not manage");
    own.cli("ada", "user edit shop --send= --consume news --dry-run").succeeds();
    own.cli("shop", "send refunds x").succeeds();
    own.cli("ada", "user edit shop --send= --consume news").succeeds();
    let shop = own.cli("ada", "user info shop --json").succeeds().json();
    assert_eq!((shop["send"].to_string(), &shop["consume"][0]), ("[]".into(), &"news".into()));
    assert_eq!(own.cli("ada", "user ls --names").succeeds().lines(), ["ada", "shop"]);

    let mut shown = String::new();
    for words in ["user ls", "user ls --json", "user info ada", "user add --help", "--help"] {
        shown += own.cli("ada", words).succeeds().text();
    }
    let edited = own.cli("ada", "user edit shop --new-secret --json").succeeds().json();
    let new = edited["changes"][0]["new"].as_str().unwrap();
    shown += &own.cli("shop", "topic ls").fails_with("is wrong").stderr;
    as_user(&own.broker, "shop", new, &["topic", "ls"]).succeeds();
    as_user(&own.broker, new, "swapped!", &["topic", "ls"]).fails_with("is wrong");
    own.cli("ada", "user rm shop").fails_with("remove user shop");
    own.cli("ada", "user rm shop --force").succeeds();
    as_user(&own.broker, "shop", new, &["topic", "ls"]).fails_with("is wrong");

    shown += &own.broker.stderr();
    assert!(shown.contains("removed a user"));
    assert!([&secret_of("ada"), &secret_of("shop"), new].iter().all(|own| !shown.contains(own)));
    for file in fs::read_dir(own.broker.data_dir()).unwrap().map(Result::unwrap) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?}");
    }
}

#[test]
fn wrong_credentials_all_get_one_answer_and_are_slowed_without_locking_out_the_right_ones() {
    let own = Secured::start(&[]);
    let answer = |user| as_user(&own.broker, user, "a guess!", &["topic", "ls"]).stderr;
    assert_eq!(answer("ada"), answer("nobody"));
    let mut socket = crate::remoting_wire::Socket::to(&own.broker);
    let guess = serde_json::json!({"AccessKey": "ada", "Signature": "AAAA"});
    let answers = (0..100).map(|_| socket.call(106, guess.clone(), b"").ended(16, &[]));
    assert!(answers.filter(|own| own.header.to_string().contains("too many")).count() > 50);
    own.cli("ada", "topic ls").succeeds();
}

#[test]
fn root_makes_the_first_users_and_replaces_a_lost_secret() {
    let mut own = Secured::start(&[]);
    let file = own.folder.path().join("root.secret");
    let (path, broker) = (file.to_str().unwrap(), &mut own.broker);
    broker.restart_with(&["--root-secret-file", path]);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let root = |broker: &Broker, words: &[&str]| {
        broker.cli(&[words, &["--user=root", "--secret-file", path]].concat())
    };
    let renewed = format!("{path}.ada");
    root(broker, &["user", "edit", "ada", "--new-secret-file", &renewed]).succeeds();
    broker.cli(&["user", "ls", "--user=ada", "--secret-file", &renewed]).succeeds();
    assert!(!broker.stderr().contains(fs::read_to_string(&file).unwrap().trim()));

    broker.restart_with(&[]);
    root(broker, &["user", "ls"]).fails_with("is wrong");
    broker.restart_with(&["--root-secret-file", path]);
    root(broker, &["user", "rm", "ada", "--force"]).succeeds();
    broker.cli(&["topic", "ls"]).fails_with("needs credentials");
    broker.restart_with(&[]);
    broker.cli(&["topic", "ls"]).succeeds();
}

#[test]
fn a_secret_file_is_read_as_an_editor_saves_it_and_must_be_private() {
    let own = Secured::start(&[]);
    let file = own.folder.path().join("saved");
    let list =
        || own.broker.cli(&["topic", "ls", "--user=ada", "--secret-file", file.to_str().unwrap()]);
    write_private(&file, format!("\u{feff}{} \r\n", secret_of("ada")));
    list().succeeds();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    list().fails_with("chmod 600");
    write_private(&file, b"\xff\xfea\0b\0");
    list().fails_with("not UTF-8");
    write_private(&file, "");
    list().fails_with("a secret is one line");
    own.broker.cli(&["topic", "ls", "--user=ada"]).fails_with("--secret-file");
}

#[test]
fn with_allow_anonymous_a_client_without_credentials_may_do_all_but_manage_users() {
    let own = Secured::start(&["--allow-anonymous"]);
    own.broker.cli(&["send", "t", "x"]).succeeds();
    own.broker.cli(&["topic", "rm", "t", "--force"]).succeeds();
    own.broker.cli(&["user", "add", "eve", "--admin"]).fails_with("may not manage");
}

#[test]
fn grpcurl_signs_in_with_a_header_and_needs_none_for_health() {
    let own = Secured::start(&[]);
    let grpcurl = |flags: &[&str], method| {
        let mut command = Command::new("grpcurl");
        command.env("BASIC", STANDARD.encode(format!("ada:{}", secret_of("ada"))));
        run(command.arg("-plaintext").args(flags).args([own.broker.address(), method]), "")
    };
    let header = ["-expand-headers", "-H", "authorization: Basic ${BASIC}"];
    let users = grpcurl(&header, "apogee.v1.Users/ListUsers").succeeds().json();
    assert_eq!(users["users"][0]["name"], "ada");
    assert!(grpcurl(&[], "apogee.v1.Broker/Describe").stderr.contains("Unauthenticated"));
    grpcurl(&[], "grpc.health.v1.Health/Check").succeeds();
}

#[test]
fn the_http_port_takes_the_same_credentials_and_rights() {
    let own = Secured::start(&[]);
    own.add("watcher", "--monitor");
    own.add("shop", "--send orders");
    own.cli("shop", "send orders x").succeeds();
    let ask = |user: &str, line| {
        let pair = STANDARD.encode(format!("{user}:{}", secret_of(user)));
        let headers = ["content-type: application/json", &format!("authorization: Basic {pair}")];
        let headers = if user.is_empty() { &headers[..1] } else { &headers };
        let body = r#"{"topic": "orders", "offset": {}}"#;
        let body = if line == "POST /api/Admin/FindMessages" { body } else { "" };
        crate::monitoring::request(own.broker.http_address(), line, headers, body)
    };
    for (line, statuses) in [
        ("GET /readyz", [200, 200, 200, 200, 200]),
        ("GET /", [200, 200, 200, 200, 200]),
        ("GET /metrics", [401, 401, 403, 200, 200]),
        ("POST /api/Admin/GetStatus", [401, 401, 403, 200, 200]),
        ("POST /api/Admin/GetTrend", [401, 401, 403, 200, 200]),
        ("POST /api/Admin/ListTopics", [401, 401, 200, 200, 200]),
        ("POST /api/Admin/FindMessages", [401, 401, 403, 403, 200]),
        ("POST /api/Users/ListUsers", [401, 401, 403, 403, 200]),
    ] {
        let users = ["", "nobody", "shop", "watcher", "ada"];
        assert_eq!(users.map(|user| ask(user, line).status), statuses, "{line}");
    }
}

#[tokio::test]
async fn a_web_page_cannot_drive_the_grpc_port() {
    use tonic::codegen::http;
    use tower::ServiceExt;

    let broker = Broker::start();
    let frame = bytes::Bytes::from_static(b"\0\0\0\0\x08\x0a\x06orders");
    broker.cli(&["topic", "add", "orders"]).succeeds();
    // A page can send no other type, or none, without a leave that is never given.
    for (kind, topics) in [(Some("text/plain"), 1), (None, 1), (Some("application/grpc+proto"), 0)]
    {
        let mut request = http::Request::post("/apogee.v1.Admin/DeleteTopic");
        if let Some(kind) = kind {
            request = request.header("content-type", kind);
        }
        let body = tonic::body::Body::new(http_body_util::Full::new(frame.clone()));
        broker.channel().await.oneshot(request.body(body).unwrap()).await.unwrap();
        let listed = broker.cli(&["topic", "ls", "--names"]).succeeds();
        assert_eq!(listed.lines().len(), topics, "{kind:?}");
    }
}

#[test]
fn a_secret_that_is_given_is_used_or_refused_and_never_passed_over() {
    let own = Secured::start(&[]);
    let file = own.folder.path().join("ada");
    let list = || own.command("ada", "user ls");
    run(list().env("APOGEE_SECRET_FILE", &file), "").fails_with("both APOGEE_SECRET and");
    run(list().env("APOGEE_SECRET_FILE", ""), "").succeeds();
    run(list().env("APOGEE_SECRET_FILE", &file).env("APOGEE_SECRET", ""), "").succeeds();
    run(list().env("APOGEE_SECRET", "wrong").arg("--secret-file").arg(&file), "").succeeds();
    run(list().env_remove("APOGEE_USER").arg("--secret-file").arg(&file), "").fails_with("--user");
}
