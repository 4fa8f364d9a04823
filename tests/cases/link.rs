//! What crosses the network, and who may be at its other end.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::sys::signal::Signal;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use rig::pair::{Node, Pair};
use rig::process::sh;
use rig::tree::Tree;
use rig::{noise, patience, until_true};

#[test]
fn one_4_kib_write_into_1_gib_puts_under_16_kib_on_the_wire() {
    let mut pair = Pair::configured("");
    let mut file = File::create(pair.a.tree.join("big")).unwrap();
    let block = noise(1 << 20);
    (0..1024).for_each(|_| file.write_all(&block).unwrap());
    drop(file);
    pair.start();
    let before = pair.sandbox.wire_bytes();
    assert!(before > 1 << 30);

    let file = File::options()
        .write(true)
        .open(pair.a.tree.join("big"))
        .unwrap();
    file.write_all_at(&noise(4096), 500 << 20).unwrap();
    pair.a.wait();
    let bytes = pair.sandbox.wire_bytes() - before;
    println!("{bytes} bytes on the wire");
    assert!((4096..16 << 10).contains(&bytes), "{bytes}");
    pair.a.sh("cmp big ../../beta/tree/big");
}

#[test]
fn a_backup_resumes_where_it_was() {
    let mut pair = Pair::running();
    pair.a.sh("head -c 8M /dev/urandom >old");
    pair.a.wait();
    pair.b.stop();
    pair.a.sh("echo new >new");
    let before = pair.sandbox.wire_bytes();
    pair.b.start();
    pair.assert_equal_by_journal();
    assert!(pair.sandbox.wire_bytes() - before < 100_000);
}

/// The backup never moves while the primary writes, so the primary cannot be waiting for it.
#[test]
fn a_frozen_backup_is_reported_and_holds_no_writer_up() {
    let mut pair = Pair::running();
    pair.b.daemon().signal(Signal::SIGSTOP);
    pair.a.sh("head -c 100M /dev/urandom >big; sync big");
    pair.a
        .until_problem("peer-lost", "has not answered for 8 s");
    pair.a.run("status").exits(3);
    assert!(pair.a.figure("lag_seconds").as_f64().unwrap() > 0.0);
    pair.b.daemon().signal(Signal::SIGCONT);
    pair.assert_equal_by_journal();
}

#[test]
fn a_peer_with_another_key_is_refused() {
    let mut pair = Pair::configured("");
    pair.a.sh("echo secret >file");
    pair.b.config = pair.b.home.join("twinlog.toml");
    let text = fs::read_to_string(&pair.a.config).unwrap();
    fs::write(&pair.b.config, text.replace("'beta/", "'")).unwrap();
    pair.b.run("keygen").exits(0);
    pair.a.start();
    pair.b.start();
    pair.b.until_problem("peer-lost", "another key");
    pair.a.until_logged("another key");
    assert_eq!(Tree::read(&pair.b.tree).objects(), 1);
    assert_eq!(pair.a.figure("connected"), false);
}

fn connect() -> TcpStream {
    let socket = TcpStream::connect(Pair::PRIMARY_ADDRESS).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket
}

fn connect_with_key(pair: &Pair, show_key: bool) -> impl Read + Write {
    let pem = fs::read(pair.sandbox.top().join("twinlog.key")).unwrap();
    let certificate = CertificateDer::from_pem_slice(&pem).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.unwrap().with_root_certificates(roots);
    let secret = PrivateKeyDer::from_pem_slice(&pem).unwrap();
    let config = if show_key {
        builder
            .with_client_auth_cert(vec![certificate], secret)
            .unwrap()
    } else {
        builder.with_no_client_auth()
    };
    let session = ClientConnection::new(Arc::new(config), "twinlog".try_into().unwrap());
    StreamOwned::new(session.unwrap(), connect())
}

/// The daemon must hang up, and log why.
#[track_caller]
fn assert_refused(node: &Node, mut stream: impl Read + Write, bytes: &[&[u8]], reason: &str) {
    stream.write_all(&bytes.concat()).unwrap();
    let ended = stream.read_to_end(&mut Vec::new());
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    node.until_logged(reason);
}

#[test]
fn garbage_other_versions_and_oversized_frames_are_refused_and_change_nothing() {
    let pair = Pair::running();
    pair.a.sh("echo x >file");
    let before = pair.assert_equal();
    let a = &pair.a;
    let keyed = || connect_with_key(&pair, true);
    let greeting = b"twinlog\n\x02\0\x02\0";
    assert_refused(
        a,
        connect(),
        &[b"GET / HTTP/1.0\r\n\r\n"],
        "does not speak twinlog's",
    );
    assert_refused(
        a,
        connect_with_key(&pair, false),
        &[greeting],
        "another key",
    );
    assert_refused(
        a,
        keyed(),
        &[b"not twinlog at all"],
        "its greeting is wrong",
    );
    assert_refused(a, keyed(), &[b"twinlog\n\x07\0\x09\0"], "versions 7 to 9");
    assert_refused(a, keyed(), &[b"twinlog\n\x01\0\x01\0"], "versions 1 to 1");
    assert_refused(
        a,
        keyed(),
        &[greeting, &[0xff; 4]],
        "4294967295 bytes, and the limit",
    );
    assert_refused(
        a,
        keyed(),
        &[greeting, b"\x03\0\0\0", &[0xff; 3]],
        "malformed",
    );
    before.assert_same(&pair.assert_equal_by_journal());
}

#[test]
fn nodes_whose_files_disagree_say_so_and_go_on() {
    let mut pair = Pair::configured("");
    sh(
        pair.sandbox.top(),
        "cp twinlog.toml other.toml; echo 'workers = 3' >>other.toml",
    );
    pair.b.config.set_file_name("other.toml");
    pair.a.sh("echo x >file");
    pair.start();
    pair.a.until_problem("config-mismatch", "beta");
    pair.b.until_problem("config-mismatch", "alpha");
    assert_eq!(pair.b.sh("cat file"), "x\n");
}

#[test]
fn each_backup_goes_at_its_own_pace() {
    let mut pair = Pair::configured("");
    let text = fs::read_to_string(&pair.a.config).unwrap();
    let text = text.replace("path = {", "path = { gamma = 'gamma/tree',");
    let gamma = "nodes.gamma = { address = '127.0.0.1:7452', state_dir = 'gamma/state' }";
    fs::write(&pair.a.config, format!("{gamma}\n{text}")).unwrap();
    let mut gamma = Node::new(&pair.sandbox, "gamma");
    gamma.start();
    pair.start();
    gamma.stop();
    pair.a.sh("echo x >file");
    until_true("beta has it", || pair.b.tree.join("file").exists());
    pair.b.run("wait --timeout 0.2").exits(3);
    gamma.start();
    pair.assert_equal_by_journal()
        .assert_same(&Tree::read(&gamma.tree));
}
