use std::time::Duration;

use apogee_proto::v1;
use apogee_storage::{Replay as _, Timestamp};
use base64::{Engine as _, engine::general_purpose::STANDARD};
use prost::Message as _;

use super::{
    throttle::{FAILURES_AT_ONCE, REMEMBERED_MAX},
    *,
};
use crate::engine::{Sequencer, ledger::SubscriptionName};

const STRONG: &str = "0123456789abcdef0123456789abcdef";
const WEAK: &str = "password";

fn ends(peer: &str, tls: bool) -> Ends {
    Ends { peer: peer.parse().unwrap(), local: "192.0.2.1:8081".parse().unwrap(), tls }
}

fn with_users(users: &[(&str, &str, Rights)]) -> Sequencer {
    let mut sequencer = Sequencer::new(Arc::default(), Ledger::default(), None, Timestamp(1));
    for (name, secret, rights) in users {
        let (rights, secret) = (Some(rights.clone()), Some(Secret { text: secret.to_string() }));
        let request = v1::PutUserRequest { name: name.to_string(), rights, secret };
        sequencer.create_user(request, ROOT).unwrap();
    }
    sequencer
}

/// `pair` is `user:secret`, or empty for no credentials. Says whether the client is an admin.
fn enter(
    access: &Access,
    ledger: &Ledger,
    ends: Ends,
    pair: &str,
    now: Instant,
) -> std::result::Result<bool, SignIn> {
    let credentials =
        Credentials::from_basic(format!("Basic {}", STANDARD.encode(pair)).as_bytes());
    let claim = access.claim(ledger, credentials.user()).filter(|_| !pair.is_empty());
    let principal = access.sign_in(ends, claim.map(|claim| (claim, &credentials)), || now);
    let admin = principal.and_then(|own| Ok(access.grant(ledger, &own)?.allows(Need::Admin)));
    admin.map_err(|error| match error {
        Error::SignIn(reason) => reason,
        error => panic!("{error}"),
    })
}

#[test]
fn who_gets_in_follows_the_users_the_flags_and_the_connection() {
    use SignIn::*;
    let (none, some) = (with_users(&[]), with_users(&[("ada", STRONG, ADMIN.clone())]));
    let (local, same_host) = (ends("127.0.0.1:1", false), ends("192.0.2.1:1", false));
    let (remote, tls) = (ends("192.0.2.2:1", false), ends("192.0.2.2:1", true));
    let default = Policy::default;
    let open = || Policy { allow_anonymous: true, ..default() };
    let plaintext = |plaintext| Policy { plaintext, ..default() };
    let rooted = || Policy { root_secret: Some(Secret { text: STRONG.into() }), ..default() };
    let (ada, root) = (&*format!("ada:{STRONG}"), &*format!("root:{STRONG}"));
    let cases = [
        (default(), &none, local, "", Ok(true)),
        (default(), &none, local, "left:over", Ok(true)),
        (default(), &none, tls, "", Err(Required)),
        (default(), &none, tls, ada, Err(Required)),
        (default(), &some, local, "", Err(Required)),
        (default(), &some, local, ada, Ok(true)),
        (default(), &some, same_host, ada, Ok(true)),
        (default(), &some, tls, ada, Ok(true)),
        (default(), &some, remote, ada, Err(Exposed)),
        (default(), &some, remote, "nobody:wrong", Err(Exposed)),
        (default(), &some, tls, "ada:wrong", Err(Wrong)),
        (default(), &some, tls, "nobody:", Err(Wrong)),
        (default(), &some, tls, "root:", Err(Wrong)),
        (default(), &some, tls, "no colon", Err(Wrong)),
        (open(), &none, remote, "left:over", Ok(false)),
        (open(), &none, local, "", Ok(true)),
        (open(), &some, local, "", Ok(false)),
        (open(), &some, tls, "ada:wrong", Err(Wrong)),
        (plaintext(Plaintext::Anything), &some, remote, ada, Ok(true)),
        (plaintext(Plaintext::Nothing), &some, local, ada, Err(TlsRequired)),
        (plaintext(Plaintext::Nothing), &none, local, "", Err(TlsRequired)),
        (rooted(), &none, local, "", Err(Required)),
        (rooted(), &none, tls, root, Ok(true)),
        (rooted(), &some, tls, "root:wrong", Err(Wrong)),
    ];
    for (case, (policy, users, ends, pair, expected)) in cases.into_iter().enumerate() {
        let entered = enter(&Access::new(policy), users.ledger(), ends, pair, Instant::now());
        assert_eq!(entered, expected, "case {case}");
    }
}

#[test]
fn guessing_is_slowed_and_tells_nothing_while_good_clients_still_get_in() {
    let users = with_users(&[("ada", STRONG, ADMIN.clone()), ("bo", WEAK, Rights::default())]);
    let (access, start) = (Access::default(), Instant::now());
    let enter = |peer, pair: &str, seconds| {
        enter(&access, users.ledger(), ends(peer, true), pair, start + Duration::from_secs(seconds))
    };
    assert_eq!(enter("[2001:db8::1]:1", "bo:password", 0), Ok(false));
    for _ in 0..FAILURES_AT_ONCE {
        assert_eq!(enter("[2001:db8::2]:2", "bo:guess", 0), Err(SignIn::Wrong));
    }
    for pair in ["bo:guess", "bo:password", "nobody:guess", "ada:guess"] {
        assert_eq!(enter("[2001:db8::3]:3", pair, 0), Err(SignIn::Throttled), "{pair}");
    }
    assert_eq!(enter("[2001:db8::1]:1", "bo:password", 0), Ok(false), "it had signed in");
    assert_eq!(enter("[2001:db8::3]:3", &format!("ada:{STRONG}"), 0), Ok(true));
    assert_eq!(enter("[2001:db8:1::1]:1", "bo:password", 0), Ok(false), "another network");
    assert_eq!(enter("[2001:db8::3]:3", "bo:guess", 1), Err(SignIn::Wrong));
    assert_eq!(enter("[2001:db8::3]:3", "bo:password", 1), Err(SignIn::Throttled));
    assert_eq!(enter("[2001:db8::3]:3", "bo:password", 2), Ok(false));
}

#[test]
fn failures_from_any_number_of_addresses_take_bounded_memory() {
    let (mut throttle, now) = (Throttle::default(), Instant::now());
    for address in 0..3 * REMEMBERED_MAX as u32 {
        throttle.judge((address.to_be_bytes(), 1).into(), "", None, now).unwrap_err();
        assert!(throttle.debts.len() <= REMEMBERED_MAX);
    }
}

#[test]
fn a_signature_is_the_hmac_sha1_of_its_pieces() {
    let mac = 0xb8233e003c697c8c4218a6afc2bc397a_u128.to_be_bytes();
    let mac = [&mac[..], &0x08e8f645_u32.to_be_bytes()].concat();
    let pieces: &[&[u8]] = &[b"20260102", b"T030405Z"];
    assert!(Credentials::signed("ada", pieces, &mac).prove("secret"));
    assert!(!Credentials::signed("ada", pieces, &mac).prove("secrets"));
    assert!(!Credentials::signed("ada", pieces, &mac[..19]).prove("secret"));
    assert!(!Credentials::signed("ada", pieces, &[]).prove("secret"));
}

#[test]
fn a_star_stands_for_any_run_of_characters() {
    fn slowly(pattern: &[u8], name: &[u8]) -> bool {
        match pattern {
            [] => name.is_empty(),
            [b'*', rest @ ..] => (0..=name.len()).any(|skipped| slowly(rest, &name[skipped..])),
            [first, rest @ ..] => name.first() == Some(first) && slowly(rest, &name[1..]),
        }
    }
    let mut random = fastrand::Rng::with_seed(7);
    let mut word = |letters: &str| -> String {
        (0..random.usize(..7))
            .map(|_| *random.choice(letters.as_bytes()).unwrap() as char)
            .collect()
    };
    for _ in 0..20_000 {
        let (pattern, name) = (word("ab*"), word("ab"));
        let expected = slowly(pattern.as_bytes(), name.as_bytes());
        assert_eq!(rights::matches(&pattern, &name), expected, "{pattern} {name}");
    }
}

#[test]
fn a_groups_failures_need_every_topic_that_it_has_read_even_after_a_checkpoint() {
    let rights = |consume: &[&str], groups: &[&str]| Rights {
        consume: consume.iter().map(|&own| own.into()).collect(),
        groups: groups.iter().map(|&own| own.into()).collect(),
        ..Rights::default()
    };
    let reads = |ledger: &Ledger, rights: Rights, topic| {
        Grant { ledger, user: "bo", rights: &rights }.allows(Need::Read(topic))
    };
    let endings: [fn(&mut Sequencer) -> Result<()>; 4] = [
        |_| Ok(()),
        |own| own.unsubscribe(SubscriptionName { group: "g", topic: "pay", member: "" }),
        |own| own.delete_topic("pay"),
        |own| own.delete_group("g"),
    ];
    for end in endings {
        let mut sequencer = with_users(&[("ada", STRONG, ADMIN.clone())]);
        for (group, topic) in [("g", "news"), ("g", "pay"), ("g", "%DLQ%h"), ("h", "%RETRY%g")] {
            let name = SubscriptionName { group, topic, member: "" };
            sequencer.subscribe(name, v1::Order::Unspecified, None, Vec::new()).unwrap();
        }
        end(&mut sequencer).unwrap();
        let mut ledger = Ledger::default();
        ledger.restore(&sequencer.ledger().snapshot().encode_to_vec()).unwrap();
        assert_eq!(ledger.users(), sequencer.ledger().users());
        assert!(!format!("{ledger:?}").contains(STRONG));
        for topic in ["%RETRY%g", "%DLQ%g", "%DLQ%h"] {
            assert!(reads(&ledger, rights(&["news", "pay"], &["g", "h"]), topic));
            assert!(!reads(&ledger, rights(&["news"], &["g", "h"]), topic));
            assert!(!reads(&ledger, rights(&["*"], &["g"]), topic));
        }
        assert!(!reads(&ledger, rights(&["*"], &["g", "h"]), ""));
        assert!(reads(&ledger, rights(&["*"], &["*"]), ""));
    }
}

#[test]
fn dead_letters_keep_the_history_of_retries_that_were_deleted() {
    let mut sequencer = with_users(&[]);
    let name = SubscriptionName { group: "g", topic: "pay", member: "" };
    sequencer.subscribe(name, v1::Order::Unspecified, None, Vec::new()).unwrap();
    sequencer.ensure_retry_topic("g").unwrap();
    sequencer.delete_topic("pay").unwrap();
    sequencer.ensure_topic("%DLQ%g").unwrap();
    sequencer.delete_topic("%RETRY%g").unwrap();
    assert!(sequencer.ledger().sources("g").any(|source| source == "pay"));
    sequencer.delete_topic("%DLQ%g").unwrap();
    assert_eq!(sequencer.ledger().sources("g").count(), 0);
}
