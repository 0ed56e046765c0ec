use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    sync::Arc,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, pki_types::pem::PemObject,
};
use serde_json::json;

use super::write_private;
use crate::{
    harness::{Broker, DEADLINE, run, wait_for},
    remoting_wire::{Socket, frame, pulling},
};

/// A broker with a certificate for its own address, which the CA in `ca.pem` has signed.
struct Certified {
    broker: Broker,
    folder: tempfile::TempDir,
}

/// Writes `ca.pem`, `cert.pem` and `key.pem`, as Windows would save them.
fn issue(folder: &Path, address: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (key, host) = (KeyPair::generate().unwrap(), address.split(':').next().unwrap());
    let own = CertificateParams::new([host.into()]).unwrap().signed_by(&key, &authority).unwrap();
    let files = [("ca", authority.pem()), ("cert", own.pem()), ("key", key.serialize_pem())];
    for (name, pem) in files {
        let saved = format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        write_private(&folder.join(name).with_extension("pem"), saved);
    }
}

impl Certified {
    fn start(flags: &[&str]) -> Self {
        let mut own = Self { broker: Broker::start(), folder: tempfile::tempdir().unwrap() };
        issue(own.folder.path(), own.broker.address());
        let files = ["--tls-cert", &own.file("cert"), "--tls-key", &own.file("key")];
        own.broker.restart_with(&[&files, flags].concat());
        own
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}.pem", self.folder.path().display())
    }

    fn cli(&self, authority: &str, words: &[&str]) -> crate::harness::Finished {
        let server = format!("https://{}", self.broker.address());
        self.broker
            .cli(&[words, &["--server", &server, "--tls-ca", &self.file(authority)]].concat())
    }

    fn connect(&self, address: &str) -> StreamOwned<ClientConnection, TcpStream> {
        let (mut roots, pem) = (RootCertStore::empty(), fs::read(self.file("ca")).unwrap());
        roots.add(PemObject::from_pem_slice(&pem[3..]).unwrap()).unwrap();
        #[expect(deprecated, reason = "the process has one provider, which the broker chose")]
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let name = socket.peer_addr().unwrap().ip().into();
        StreamOwned::new(ClientConnection::new(Arc::new(config), name).unwrap(), socket)
    }
}

#[test]
fn without_a_certificate_the_broker_makes_one_that_only_a_client_that_does_not_verify_takes() {
    let broker = Broker::start();
    let mut grpcurl = std::process::Command::new("grpcurl");
    grpcurl.args(["-insecure", broker.address(), "apogee.v1.Broker/Describe"]);
    assert_eq!(run(&mut grpcurl, "").succeeds().json()["syncFlush"], true);
    let server = format!("https://{}", broker.address());
    broker.cli(&["topic", "ls", "--server", &server]).fails_with("certificate");
    broker.cli(&["topic", "ls"]).succeeds();
}

#[test]
fn a_self_signed_certificate_is_its_own_ca_unless_it_is_marked_as_one() {
    let mut own = Certified::start(&[]);
    let host = own.broker.address().split(':').next().unwrap().to_owned();
    for is_ca in [IsCa::ExplicitNoCa, IsCa::Ca(BasicConstraints::Unconstrained)] {
        let mut params = CertificateParams::new([host.clone()]).unwrap();
        params.is_ca = is_ca;
        let (key, [cert_file, key_file]) =
            (KeyPair::generate().unwrap(), ["cert", "key"].map(|name| own.file(name)));
        fs::write(&cert_file, params.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(&key_file, key.serialize_pem()).unwrap();
        own.broker.restart_with(&["--tls-cert", &cert_file, "--tls-key", &key_file]);
        let listed = own.cli("cert", &["topic", "ls"]);
        match params.is_ca {
            IsCa::Ca(_) => listed.fails_with("CA:FALSE"),
            _ => listed.succeeds(),
        };
    }
}

#[test]
fn every_port_takes_tls_and_plaintext_and_carries_large_messages_whole() {
    let own = Certified::start(&[]);
    let body = "x".repeat(100_000);
    (0..20).for_each(|_| drop(own.cli("ca", &["send", "t", &body]).succeeds()));
    assert_eq!(own.cli("ca", &["consume", "t", "--count=20"]).succeeds().lines(), [&body; 20]);

    // The client reads nothing until it has asked for far more than the socket holds.
    let mut remoting = own.connect(own.broker.remoting_address());
    let plain = Socket::to(&own.broker).call(11, pulling("t", 0), b"").succeeded();
    let request = frame(&json!({"code": 11, "extFields": pulling("t", 0)}), b"");
    remoting.write_all(&request.repeat(100)).unwrap();
    for _ in 0..100 {
        let mut length = [0; 4];
        remoting.read_exact(&mut length).unwrap();
        let mut answer = vec![0; u32::from_be_bytes(length) as usize];
        remoting.read_exact(&mut answer).unwrap();
        assert!(plain.body.len() > body.len() && answer.ends_with(&plain.body));
    }

    let (address, mut page) = (own.broker.http_address(), String::new());
    let mut http = own.connect(address);
    write!(http, "GET /livez HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").unwrap();
    http.read_to_string(&mut page).unwrap();
    assert!(page.starts_with("HTTP/1.1 200"), "{page}");
}

#[test]
fn a_renewed_certificate_serves_without_a_restart_and_a_broken_one_leaves_the_old() {
    let own = Certified::start(&[]);
    fs::copy(own.file("ca"), own.file("old")).unwrap();
    let mut open = own.connect(own.broker.remoting_address());
    open.conn.complete_io(&mut open.sock).unwrap();

    fs::write(own.file("key"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    wait_for("a warning", || own.broker.stderr().contains("keeping the old TLS certificate"));
    own.cli("old", &["topic", "ls"]).succeeds();

    issue(own.folder.path(), own.broker.address());
    wait_for("the renewal", || own.cli("ca", &["topic", "ls"]).status.success());
    own.cli("old", &["topic", "ls"]).fails_with("certificate");
    open.write_all(&frame(&json!({"code": 106}), b"")).unwrap();
    open.read_exact(&mut [0; 8]).unwrap();
}

#[test]
fn a_broker_that_requires_tls_tells_plaintext_clients_so() {
    let own = Certified::start(&["--require-tls"]);
    own.cli("ca", &["send", "t", "x"]).succeeds();
    own.broker.cli(&["send", "t", "x"]).fails_with("takes only TLS");
    Socket::to(&own.broker).call(11, pulling("t", 0), b"").ended(16, &["takes only TLS"]);
}

#[test]
fn files_that_make_no_certificate_are_named_and_not_quoted() {
    let mut own = Certified::start(&[]);
    own.broker.stop();
    let (cert, key, ca) = (own.file("cert"), own.file("key"), own.file("ca"));
    let key_text = fs::read_to_string(&key).unwrap();
    for (cert, key, expected) in [
        (&key, &key, "holds no certificate"),
        (&cert, &cert, "holds no private key"),
        (&ca, &key, "cannot serve the first certificate"),
        (&own.file("none"), &key, "cannot read"),
    ] {
        let mut serve = crate::harness::apogee(&["serve", "--tls-cert", cert, "--tls-key", key]);
        serve.args(["--grpc", own.broker.address(), "--remoting=off", "--http=off", "--data"]);
        let failed = run(serve.arg(own.broker.data_dir()), "").fails_with(expected);
        assert!(!failed.stderr.contains(key_text.lines().nth(1).unwrap()));
    }
    own.cli("key", &["topic", "ls"]).fails_with("holds no certificate");
}
